//! The fields of a packet, and the traffic in which they have given values.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use rustc_hash::FxHashMap;

use super::diagram::{Edge, Variable};
use super::{Direction, Family, Span, Traffic, largest};

/// Up to 16 bytes of a packet, or of what the kernel knows about it, read as a big-endian number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    first: Variable,
    len: u8,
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
const UNNAMED: Variable = 1 << 62;
/// The first variable of the fields that say how fast connections are being opened.
const LOAD: Variable = 1 << 63;
/// The first variable of the fields that say which host a packet meets.
const HOSTS: Variable = LOAD + 16;

/// The bytes of one packet of some traffic, as far as they matter there.
pub struct Sample(Vec<(Variable, u8)>);

impl Sample {
    /// `None` if no byte of `field` matters. Those that do not are 0.
    pub fn value(&self, field: Field) -> Option<u128> {
        let bytes = self.0.iter().filter_map(|&(variable, byte)| {
            Some(
                u128::from(byte)
                    << (8 * (usize::from(field.len) - 1 - field.position(variable)?)),
            )
        });
        bytes.reduce(|all, byte| all | byte)
    }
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

    const fn at(first: Variable, len: u8) -> Self {
        Self { first, len }
    }

    pub fn to(family: Family) -> Self {
        Self::at(40, family.address_bytes() as u8)
    }

    /// Tested last of the named fields, because it is where the large sets are.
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

    pub fn bytes(self) -> impl Iterator<Item = Byte> {
        (self.first..self.end()).map(|variable| Byte { variable, mask: 0xff, xor: 0 })
    }

    pub fn is(self, value: impl Into<u128>) -> Traffic {
        self.within(&[Span::one(value)])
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

    pub fn all(self) -> Span {
        Span::all(self.len.into())
    }

    fn end(self) -> Variable {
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

    /// The published packets here, as inbound ones with the address and port that the client dialled.
    pub fn as_dialled(&self) -> Self {
        let moves = [
            (Field::DIALLED_PORT, Field::PORT),
            (Field::dialled(Family::V6), Field::to(Family::V6)),
        ];
        let rename = |variable| {
            let moved = moves
                .iter()
                .find_map(|(from, to)| Some(to.first + from.position(variable)? as Variable));
            let is_rewritten =
                [Field::DIRECTION, Field::STATUS, Field::OUT_INTERFACE, moves[0].1, moves[1].1];
            moved.or(is_rewritten
                .iter()
                .all(|field| field.position(variable).is_none())
                .then_some(variable))
        };
        &(self & &Self::going(Direction::Published)).renamed(&rename, &mut FxHashMap::default())
            & &Self::going(Direction::Inbound)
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

    /// The packets here that would open a connection.
    pub fn new_connections(&self) -> Self {
        self & &Self::in_states(&[State::New])
    }

    /// The packets that are here if their sender is slow enough.
    pub fn ignoring_limits(&self) -> Self {
        self.for_any_from(LOAD)
    }

    /// The packets that may be here, judging by the named fields alone.
    pub fn possibly(&self) -> Self {
        self.for_any_from(UNNAMED)
    }

    /// The packets here whose senders are slower than any limit.
    pub fn within_limits(&self) -> Self {
        thread_local! {
            static SLOW: Traffic =
                Traffic::all_of([Field::RATE, Field::BURST, Field::CROWDED].map(|it| it.is(0u8)));
        }
        SLOW.with(|slow| self & slow)
    }

    /// The packets here that do not go over loopback. iptables compares a name only up to its end.
    pub fn without_loopback(&self) -> Self {
        thread_local! {
            static LOOPBACK: [Traffic; 2] = [Field::IN_INTERFACE, Field::OUT_INTERFACE]
                .map(|field| field.within(&[Span::interfaces(b"lo\0", true)]));
        }
        LOOPBACK.with(|[arriving, leaving]| &(self - arriving) - leaving)
    }

    /// The packets that may be here on some interface.
    pub fn for_any_interface(&self) -> Self {
        self.for_any(&[Field::IN_INTERFACE, Field::OUT_INTERFACE])
    }

    /// The packets that may be here with some value of `fields`.
    pub fn for_any(&self, fields: &[Field]) -> Self {
        let is_kept = |variable| fields.iter().all(|field| field.position(variable).is_none());
        self.renamed(&|variable| is_kept(variable).then_some(variable), &mut FxHashMap::default())
    }

    /// The packets that may be here, judging by `fields` alone.
    pub fn in_fields(&self, fields: &[Field]) -> Self {
        let is_kept = |variable| fields.iter().any(|field| field.position(variable).is_some());
        self.renamed(&|variable| is_kept(variable).then_some(variable), &mut FxHashMap::default())
    }

    /// The hosts that some packet here meets.
    pub fn hosts(&self) -> Self {
        self.renamed(&|variable| (variable >= HOSTS).then_some(variable), &mut FxHashMap::default())
    }

    /// The packets that are here for some host.
    pub fn packets(&self) -> Self {
        self.for_any_from(HOSTS)
    }

    /// The lowest packet here.
    pub fn sample(&self) -> Sample {
        let (mut bytes, mut rest) = (Vec::new(), self);
        while let Some(edges) = rest.edges(rest.variable())
            && let Some(at) = edges.iter().position(|(_, then)| !then.is_empty())
        {
            bytes.push((rest.variable(), at.checked_sub(1).map_or(0, |it| edges[it].0 + 1)));
            rest = &edges[at].1;
        }
        Sample(bytes)
    }

    /// The packets that may be here if someone else sent them.
    pub fn for_any_sender(&self) -> Self {
        self.for_any_from(Field::from(Family::V6).first)
    }

    /// The packets that are here whatever their unnamed fields hold.
    pub fn surely(&self) -> Self {
        !&(!self).possibly()
    }

    /// Groups the values of `field` by what remains to be tested. No earlier field may matter.
    pub fn split(&self, field: Field) -> Vec<(Vec<Span>, Traffic)> {
        let mut pieces = Vec::new();
        self.pieces(field.first, field.end(), 0, &mut pieces);
        let mut groups: FxHashMap<Traffic, Vec<Span>> = FxHashMap::default();
        for (span, rest) in pieces {
            groups.entry(rest).or_default().push(span);
        }
        let mut groups: Vec<_> =
            groups.into_iter().map(|(rest, spans)| (Span::merged(spans), rest)).collect();
        groups.sort_by_key(|(spans, _)| spans.first().copied());
        groups
    }

    fn pieces(
        &self,
        variable: Variable,
        end: Variable,
        base: u128,
        out: &mut Vec<(Span, Traffic)>,
    ) {
        // A mask on only the low bits of an address has more spans than anyone could list.
        const ENOUGH: usize = 4_000_000;
        let width = (end - variable) as usize;
        if self.is_empty() || out.len() > ENOUGH {
            return;
        }
        if self.variable() >= end {
            return out.push((Span::new(base, base + largest(width)), self.clone()));
        }
        let (shift, whole) = (8 * (width - 1), [(255, self.clone())]);
        let mut first = 0u128;
        for (last, then) in self.edges(variable).unwrap_or(&whole) {
            let last = u128::from(*last);
            if then.variable() < end {
                (first..=last)
                    .for_each(|value| then.pieces(variable + 1, end, base + (value << shift), out));
            } else if !then.is_empty() {
                let span =
                    Span::new(base + (first << shift), base + (last << shift) + largest(width - 1));
                out.push((span, then.clone()));
            }
            first = last + 1;
        }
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
    fn splitting_gives_back_the_spans_that_went_in() {
        let mut rng = fastrand::Rng::with_seed(4);
        for family in Family::ALL.repeat(100) {
            let top = largest(family.address_bytes());
            let spans = (0..rng.usize(1..6)).map(|_| {
                let first = if rng.u8(..8) == 0 { 0 } else { rng.u128(..=top) };
                Span::new(first, first.saturating_add(rng.u128(..=top) >> rng.u32(..128)).min(top))
            });
            let spans = Span::merged(spans.collect());
            let field = Field::from(family);
            assert_eq!(field.within(&spans).split(field), [(spans, Traffic::EVERYTHING)]);
        }
    }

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
