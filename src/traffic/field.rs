//! The fields of a packet, and the traffic in which they have given values.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::diagram::{Edge, Variable};
use super::{Direction, Family, Span, Traffic, largest};

/// Up to 16 bytes of a packet, or of what the kernel knows about it, read as a big-endian number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub(super) first: Variable,
    pub(super) len: u8,
}

/// One byte of a field after `(byte & mask) ^ xor`, as the kernel holds it in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Byte {
    variable: Variable,
    mask: u8,
    xor: u8,
}

/// How conntrack sees a packet. The discriminants are the kernel's state bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Invalid = 1,
    Established = 2,
    Related = 4,
    New = 8,
    Untracked = 64,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Invalid, Self::Established, Self::Related, Self::New, Self::Untracked];
    /// Those of a packet that has a connection.
    pub const TRACKED: [Self; 3] = [Self::Established, Self::Related, Self::New];

    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::Established => "established",
            Self::Related => "related",
            Self::New => "new",
            Self::Untracked => "untracked",
        }
    }
}

/// The status bit of a connection whose destination was rewritten.
pub const STATUS_DNAT: u8 = 0x20;

/// The first variable of the fields that a source cannot match, and that descriptions leave out.
pub(super) const UNNAMED: Variable = 1 << 62;
/// The first variable of the fields that say how fast connections are being opened.
pub(super) const LOAD: Variable = 1 << 63;
/// The first variable of the fields that say which host a packet meets.
pub(super) const HOSTS: Variable = LOAD + 16;

/// One bit for `variable` and its neighbours. Later variables never have a lower one.
pub(super) fn group(variable: Variable) -> u64 {
    1 << match variable {
        ..8 => variable,
        8..104 => 7 + variable / 8,
        104..UNNAMED => 20 + (variable - 104).min(16),
        UNNAMED..LOAD => 37 + (variable - UNNAMED).min(20),
        LOAD..HOSTS => 58,
        HOSTS.. => 59,
    }
}

/// The groups of all the variables of `fields`.
pub(super) fn groups<'f>(fields: impl IntoIterator<Item = &'f Field>) -> u64 {
    fields.into_iter().flat_map(|field| field.first..field.end()).fold(0, |all, it| all | group(it))
}

impl Field {
    pub const DIRECTION: Self = Self::at(0, 1);
    pub const STATE: Self = Self::at(1, 1);
    pub const FAMILY: Self = Self::at(2, 1);
    pub const PROTOCOL: Self = Self::at(3, 1);
    pub const PORT: Self = Self::at(4, 2);
    pub const SOURCE_PORT: Self = Self::at(6, 2);
    /// The same header byte as the top of the source port.
    pub const ICMP_TYPE: Self = Self::at(6, 1);
    pub const IN_INTERFACE: Self = Self::at(8, 16);
    pub const OUT_INTERFACE: Self = Self::at(24, 16);

    /// The host name of which the sender's address is one, as a [symbol](Self::symbol), or else 0.
    ///
    /// An address can have several. Names only ever allow, so its packets pass if they would under any one.
    pub const FROM_NAME: Self = Self::at(72, 8);
    pub const TO_NAME: Self = Self::at(80, 8);
    /// The owner of the socket that sends it.
    pub const USER: Self = Self::at(88, 8);
    pub const GROUP: Self = Self::at(96, 8);
    /// Whether it has come out of IPsec, and whether it is to go into it. 0 is no.
    pub const IN_IPSEC: Self = Self::at(104, 1);
    pub const OUT_IPSEC: Self = Self::at(105, 1);
    /// When it comes, in seconds since 1970. No rule that is judged has ended yet, so 0 stands for now.
    pub const TIME: Self = Self::at(106, 5);
    /// The target of a hairpin on whose network the sender is, as a symbol, or else 0.
    pub const FROM_NETWORK: Self = Self::at(111, 8);
    /// Which end of it is [translated](super::Translated), and a symbol for the words that say how.
    pub const NAT: Self = Self::at(119, 1);
    pub const NAT_TARGET: Self = Self::at(120, 8);
    /// The named fields that are in no header.
    #[rustfmt::skip]
    pub const CIRCUMSTANCES: [Self; 8] = [
        Self::FROM_NAME, Self::TO_NAME, Self::USER, Self::GROUP, Self::IN_IPSEC, Self::OUT_IPSEC, Self::TIME,
        Self::FROM_NETWORK,
    ];
    pub const TCP_FLAGS: Self = Self::at(UNNAMED, 1);
    /// The low byte of conntrack's status bits.
    pub const STATUS: Self = Self::at(UNNAMED + 1, 1);
    /// The port that the client dialled, before any DNAT.
    pub const DIALLED_PORT: Self = Self::at(UNNAMED + 2, 2);
    /// Whether a reverse-path filter would let the packet by.
    pub const HAS_ROUTE_BACK: Self = Self::at(UNNAMED + 4, 1);

    /// How many connections a week the sender is opening, for limits.
    pub const RATE: Self = Self::at(LOAD, 7);
    /// How many it is opening at once.
    pub const BURST: Self = Self::at(LOAD + 7, 4);
    /// Whether other senders have used up a limit that all share.
    pub const CROWDED: Self = Self::at(LOAD + 11, 1);
    /// How many connections the sender has open.
    pub const OPEN: Self = Self::at(LOAD + 12, 4);
    /// All that limits go by.
    pub(super) const LOADS: [Self; 4] = [Self::RATE, Self::BURST, Self::CROWDED, Self::OPEN];

    const fn at(first: Variable, len: u8) -> Self {
        Self { first, len }
    }

    pub fn to(family: Family) -> Self {
        Self::at(40, family.address_bytes() as u8)
    }

    /// Tested last of the header's fields, because it is where the large sets are.
    pub fn from(family: Family) -> Self {
        Self::at(56, family.address_bytes() as u8)
    }

    /// The address that the client dialled, before any DNAT.
    pub fn dialled(family: Family) -> Self {
        Self::at(UNNAMED + 16, family.address_bytes() as u8)
    }

    /// One of the numbers that tell the hosts of a fleet apart.
    pub fn of_hosts(index: usize) -> Self {
        Self::at(HOSTS + 4 * index as Variable, 4)
    }

    /// A byte that has no name here, such as part of a packet's mark. Equal keys are one byte.
    pub fn unnamed(key: impl Hash) -> Self {
        Self::unnamed_run(key, 1)
    }

    /// Up to 16 such bytes in a row.
    pub fn unnamed_run(key: impl Hash, len: u8) -> Self {
        Self::at(
            UNNAMED | (BuildHasherDefault::<DefaultHasher>::default().hash_one(key) >> 6 << 4),
            len.min(16),
        )
    }

    /// A field of the same length that has no name, for where a source cannot test this one.
    pub fn unnamed_twin(self) -> Self {
        Self::unnamed_run(("twin", self.first), self.len)
    }

    pub fn bytes(self) -> impl Iterator<Item = Byte> {
        (self.first..self.end()).map(|variable| Byte { variable, mask: 0xff, xor: 0 })
    }

    pub fn is(self, value: impl Into<u128>) -> Traffic {
        self.within(&[Span::one(value)])
    }

    /// The packets in which this field of one byte is not 0 or, without `is_set`, is 0.
    pub fn flag(self, is_set: bool) -> Traffic {
        if is_set { !&self.is(0u8) } else { self.is(0u8) }
    }

    /// The packets in which the bits of `mask` are exactly `value`. The field is one byte long.
    pub fn masked_is(self, mask: u8, value: u8) -> Traffic {
        let byte = Vec::from_iter(self.bytes().map(|byte| byte.masked(mask, 0)));
        Traffic::reading(&byte, &[Span::one(value)])
    }

    /// `spans` are sorted and disjoint.
    pub fn within(self, spans: &[Span]) -> Traffic {
        Traffic::reading(&self.bytes().collect::<Vec<_>>(), spans)
    }

    /// Which of its bytes `variable` is.
    pub(super) fn position(self, variable: Variable) -> Option<usize> {
        (self.first..self.end()).contains(&variable).then(|| (variable - self.first) as usize)
    }

    /// Its byte at `index`, counted from the highest.
    pub fn byte(self, index: u8) -> Self {
        Self::at(self.first + Variable::from(index), 1)
    }

    pub fn all(self) -> Span {
        Span::all(self.len.into())
    }

    pub(super) fn end(self) -> Variable {
        self.first + Variable::from(self.len)
    }
}

impl Byte {
    pub fn constant(value: u8) -> Self {
        Self { variable: 0, mask: 0, xor: value }
    }

    pub fn masked(self, mask: u8, xor: u8) -> Self {
        Self { mask: self.mask & mask, xor: (self.xor & mask) ^ xor, ..self }
    }

    /// Branches on this byte, given the edges for its masked value.
    fn select(self, edges: Vec<Edge>) -> Traffic {
        let then = |raw: u8| {
            let taken = edges.iter().find(|(last, _)| *last >= (raw & self.mask) ^ self.xor);
            taken.map(|(_, then)| then.clone()).unwrap_or_default()
        };
        match (self.mask, self.xor) {
            (0, _) => then(0),
            (0xff, 0) => Traffic::select(self.variable, edges),
            _ => Traffic::select(self.variable, (0..=255).map(|raw| (raw, then(raw))).collect()),
        }
    }
}

impl Traffic {
    /// The packets in which at most 16 `bytes`, read as one number, fall within sorted `spans`.
    pub fn reading(bytes: &[Byte], spans: &[Span]) -> Self {
        Self::EVERYTHING.with_reading(bytes, spans)
    }

    /// The same among the packets here. It is quickest if only later bytes matter here.
    pub fn with_reading(&self, bytes: &[Byte], spans: &[Span]) -> Self {
        if bytes.iter().any(|byte| byte.mask != 0 && byte.variable >= self.variable()) {
            return self & &Self::reading(bytes, spans);
        }
        below(bytes, Span::all(bytes.len()).overlaps(spans), 0, self)
    }

    /// A condition that cannot be worked out, and so may hold or fail for any packet.
    pub fn undecided(key: impl Hash) -> Self {
        Field::unnamed(key).is(1u8)
    }

    pub fn of_family(family: Family) -> Self {
        Field::FAMILY.is(family as u8)
    }

    /// The family's own version of ICMP.
    pub fn icmp(family: Family) -> Self {
        &Self::of_family(family) & &Field::PROTOCOL.is(family.icmp().0)
    }

    pub fn in_states(states: &[State]) -> Self {
        Field::STATE
            .within(&Span::merged(states.iter().map(|state| Span::one(*state as u8)).collect()))
    }

    /// Every packet that can exist in `direction`.
    pub fn going(direction: Direction) -> Self {
        thread_local! {
            static GOING: FxHashMap<Direction, Traffic> =
                Direction::NAMED.into_iter().map(|one| (one, all_going(one))).collect();
        }
        GOING.with(|going| going.get(&direction).cloned().unwrap_or_default())
    }

    /// The packets of connections whose destination has been rewritten.
    pub fn after_dnat() -> Self {
        thread_local! {
            static AFTER_DNAT: Traffic = &Traffic::in_states(&State::TRACKED)
                & &Field::STATUS.masked_is(STATUS_DNAT, STATUS_DNAT);
        }
        AFTER_DNAT.with(Self::clone)
    }

    /// The packets that a limit of `count` in `seconds`, with `burst` at once, lets by.
    pub fn below_limit(count: u64, seconds: u64, burst: u32, per_source: bool) -> Self {
        const SECONDS_PER_WEEK: u64 = 7 * 24 * 3600;
        let weekly = count.saturating_mul(SECONDS_PER_WEEK) / seconds.max(1);
        Self::all_of([
            Field::RATE.within(&[Span::new(0u8, weekly)]),
            Field::BURST.within(&[Span::new(0u8, burst)]),
            if per_source { Self::EVERYTHING } else { Field::CROWDED.is(0u8) },
        ])
    }

    /// The packets that a cap of `count` open connections lets by.
    pub fn below_cap(count: u32, per_source: bool) -> Self {
        let own = Field::OPEN.within(&[Span::new(0u8, count)]);
        if per_source { own } else { &own & &Field::CROWDED.is(0u8) }
    }

    /// The packets that come before `end`.
    pub fn until(end: Timestamp) -> Self {
        let last = u64::try_from(end.as_second() - 1).ok();
        Field::TIME.within(&Vec::from_iter(last.map(|last| Span::new(0u8, last))))
    }

    /// The packets here that come now, before any rule has ended.
    pub fn at_present(&self) -> Self {
        self & &Field::TIME.is(0u8)
    }

    /// The packets here that would open a connection.
    pub fn new_connections(&self) -> Self {
        self & &Self::in_states(&[State::New])
    }

    /// The packets here whose senders are slower than any limit.
    pub fn within_limits(&self) -> Self {
        thread_local! {
            static SLOW: Traffic = Traffic::all_of(Field::LOADS.map(|it| it.is(0u8)));
        }
        SLOW.with(|slow| self & slow)
    }

    /// The packets here that do not go over loopback. iptables compares a name only up to its end.
    pub fn without_loopback(&self) -> Self {
        thread_local! {
            static LOOPBACK: Traffic = Traffic::union_of([Field::IN_INTERFACE, Field::OUT_INTERFACE]
                .map(|field| field.within(&[Span::interfaces(b"lo\0", true)])));
        }
        LOOPBACK.with(|loopback| self - loopback)
    }
}

fn all_going(direction: Direction) -> Traffic {
    if direction == Direction::Published {
        return &all_going(Direction::Forward) & &Traffic::after_dnat();
    }
    let families = Field::FAMILY.within(&Family::ALL.map(|family| Span::one(family as u8)));
    let states = Traffic::in_states(&State::ALL);
    &Field::DIRECTION.is(direction as u8) & &(&states & &families)
}

/// The diagram for the values that start with `base`, all of which `spans` overlap. Those
/// within a span lead to `inside`.
fn below(bytes: &[Byte], mut spans: &[Span], base: u128, inside: &Traffic) -> Traffic {
    let top = base + largest(bytes.len());
    let (byte, rest) = match (spans.first(), bytes.split_first()) {
        (None, _) => return Traffic::NOTHING,
        (Some(span), Some(split)) if span.first > base || span.last < top => split,
        _ => return inside.clone(),
    };
    let shift = 8 * rest.len();
    let before = |value: u128| (((value - base) >> shift) - 1) as u8;
    let (mut edges, mut next) = (Vec::with_capacity(3), Some(0u8));
    while let Some(value) = next {
        let low = base + (u128::from(value) << shift);
        let block = Span::new(low, low + largest(rest.len()));
        spans = &spans[spans.partition_point(|span| span.last < low)..];
        let edge = match spans.first() {
            None => (255, Traffic::NOTHING),
            Some(span) if span.first > block.last => (before(span.first), Traffic::NOTHING),
            Some(span) if span.first <= low && span.last >= top => (255, inside.clone()),
            Some(span) if span.first <= low && span.last >= block.last => {
                (before(span.last + 1), inside.clone())
            }
            Some(_) => (value, below(rest, block.overlaps(spans), low, inside)),
        };
        next = edge.0.checked_add(1);
        edges.push(edge);
    }
    byte.select(edges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_and_a_range_can_be_the_same_traffic() {
        let masked: Vec<_> = Field::PORT
            .bytes()
            .zip([0xff, 0xf0])
            .map(|(byte, mask)| byte.masked(mask, 0))
            .collect();
        assert_eq!(
            Traffic::reading(&masked, &[Span::one(0x120u16)]),
            Field::PORT.within(&[Span::new(0x120u16, 0x12fu16)])
        );
    }

    #[test]
    fn bytes_can_be_read_in_any_order() {
        let bytes: Vec<_> = Field::PORT.bytes().chain(Field::PROTOCOL.bytes()).collect();
        let found = Traffic::reading(&bytes, &[Span::one(22u32 << 8 | 6)]);
        assert_eq!(found, &Field::PROTOCOL.is(6u8) & &Field::PORT.is(22u8));
    }
}
