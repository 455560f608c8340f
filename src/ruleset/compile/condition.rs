//! One test of one field, in the expressions that `nft` would choose.

use std::sync::Arc;

use jiff::Timestamp;

use crate::ruleset::wire::abi::OWN_REGISTER;
use crate::ruleset::wire::{Writer, abi};
use crate::ruleset::{
    AddressType, Comparison, Element, Expr, Raw, Register, Set, SetRef, SetUpdate, Source, TCP_ACK,
    TCP_SYN, bytes,
};
use crate::traffic::{Family, STATUS_DNAT, Span, State};

const REGISTER: Register = 1;

/// A type of set key. `nft` needs its number to print the elements.
#[derive(Clone, Copy)]
pub struct Key {
    kind: u32,
    len: usize,
    is_address: bool,
}

impl Key {
    pub const PROTOCOL: Self = Self { kind: 12, len: 1, is_address: false };
    pub const PORT: Self = Self { kind: 13, len: 2, is_address: false };
    pub const ICMP_TYPE: Self = Self { kind: 14, len: 1, is_address: false };
    pub const ICMPV6_TYPE: Self = Self { kind: 29, len: 1, is_address: false };
    pub const USER: Self = Self { kind: 24, len: 4, is_address: false };
    pub const GROUP: Self = Self { kind: 25, len: 4, is_address: false };
    pub const INTERFACE: Self = Self { kind: 41, len: 16, is_address: false };

    /// `nft` packs the types of up to five parts into six bits each, and pads each part to 4 bytes.
    pub fn joined(parts: &[Self]) -> Self {
        if let [only] = parts {
            return *only;
        }
        Self {
            kind: parts.iter().fold(0, |kind, part| kind << 6 | part.kind),
            len: parts.iter().map(|part| part.padded()).sum(),
            is_address: false,
        }
    }

    /// The value of each of the `parts` of a joined key.
    pub fn split<'a>(parts: &[Self], mut key: &'a [u8]) -> Option<Vec<&'a [u8]>> {
        let next = |part: &Self| {
            let value = key.get(..part.len)?;
            key = key.get(part.padded()..).unwrap_or_default();
            Some(value)
        };
        parts.iter().map(next).collect()
    }

    pub fn all(self) -> Span {
        Span::all(self.len)
    }

    fn padded(self) -> usize {
        self.len.next_multiple_of(4)
    }

    pub fn address(family: Family) -> Self {
        Self {
            kind: if family == Family::V4 { 7 } else { 8 },
            len: family.address_bytes(),
            is_address: true,
        }
    }

    pub fn set(self, name: String, flags: u32, spans: &[Span]) -> Set {
        // `nft` notes in a set's user data whether the keys are in the host's order (1) or big-endian.
        let is_id = [Self::USER.kind, Self::GROUP.kind].contains(&self.kind);
        let byte_order = [&[0, 4][..], &if is_id { 1u32 } else { 2 }.to_ne_bytes()].concat();
        Set {
            name,
            flags,
            key_type: self.kind,
            key_len: self.len as u32,
            attrs: Writer::attrs(|out| out.put(abi::set::USERDATA, &byte_order)),
            elements: Arc::new(spans.iter().copied().map(Element::member).collect()),
            resolved: Arc::default(),
            ours: true,
            alias: None,
        }
    }

    /// A set that packets fill, and that holds `size` keys for `seconds` each. Without a time, a key
    /// goes with its last connection.
    pub fn dynamic_set(self, name: String, size: u32, seconds: Option<u64>) -> Set {
        let mut set = self.set(name, Set::DYNAMIC | seconds.map_or(0, |_| Set::TIMEOUT), &[]);
        set.attrs = Writer::attrs(|out| {
            seconds.iter().for_each(|seconds| out.u64(abi::set::TIMEOUT, seconds * 1000));
            out.raw(&set.attrs);
            out.nest(abi::set::DESCRIPTION, |out| out.u32(abi::set::DESCRIPTION_SIZE, size));
        });
        set
    }
}

pub fn equals(source: Source, value: &[u8]) -> Vec<Expr> {
    vec![load(source), compare(Comparison::Equal, value)]
}

pub fn differs(source: Source, value: &[u8]) -> Vec<Expr> {
    vec![load(source), compare(Comparison::NotEqual, value)]
}

pub fn family(family: Family) -> Vec<Expr> {
    equals(Source::FAMILY, &[family as u8])
}

/// Tests for any of `spans`. With none there is nothing to test.
pub fn among(source: Source, key: Key, spans: &[Span]) -> Vec<Expr> {
    let spans = Span::merged(spans.to_vec());
    let value = |number| bytes(number, key.len);
    match spans[..] {
        [] => Vec::new(),
        [span] => match span.host_bits() {
            Some(0) => equals(source, &value(span.first)),
            Some(_) if key.is_address => masked(
                source,
                &value(!(span.first ^ span.last)),
                Comparison::Equal,
                &value(span.first),
            ),
            _ => vec![
                load(source),
                compare(Comparison::AtLeast, &value(span.first)),
                compare(Comparison::AtMost, &value(span.last)),
            ],
        },
        _ => {
            let interval =
                if spans.iter().all(|span| span.is_single()) { 0 } else { Set::INTERVAL };
            lookup(
                source,
                SetRef::Inline(Box::new(key.set(
                    String::new(),
                    Set::ANONYMOUS | Set::CONSTANT | interval,
                    &spans,
                ))),
            )
        }
    }
}

/// Tests for none of `spans`, of which there are several.
pub fn not_among(source: Source, key: Key, spans: &[Span]) -> Vec<Expr> {
    let mut exprs = among(source, key, spans);
    if let Some(Expr::Lookup { negated, .. }) = exprs.last_mut() {
        *negated = true;
    }
    exprs
}

/// Whether a socket of this host would take the packet. Without one, the load itself fails.
pub fn has_socket() -> Vec<Expr> {
    const IS_TRANSPARENT: u32 = 0;
    let attrs = Writer::attrs(|out| {
        out.u32(abi::socket::KEY, IS_TRANSPARENT);
        out.u32(abi::socket::INTO, REGISTER);
    });
    vec![Expr::Other { name: "socket".into(), attrs }, compare(Comparison::AtMost, &[1])]
}

/// Whether the packet comes before `end`. Without one there is nothing to test.
pub fn until(end: Option<Timestamp>) -> Vec<Expr> {
    let Some(end) = end else { return Vec::new() };
    let attrs = Writer::attrs(|out| {
        out.u32(abi::byteorder::FROM, OWN_REGISTER);
        out.u32(abi::byteorder::INTO, OWN_REGISTER);
        out.u32(abi::byteorder::OP, abi::TO_NETWORK_ORDER);
        out.u32(abi::byteorder::LEN, 8);
        out.u32(abi::byteorder::SIZE, 8);
    });
    let nanoseconds = u64::try_from(end.as_nanosecond().max(0)).unwrap_or(u64::MAX);
    let in_order = Expr::Other { name: "byteorder".into(), attrs };
    let (op, value) = (Comparison::Less, nanoseconds.to_be_bytes()[..].into());
    let time = Expr::Load { source: Source::TIME, into: OWN_REGISTER };
    vec![time, in_order, Expr::Compare { register: OWN_REGISTER, op, value }]
}

/// Whether the packet has come out of IPsec or, if it `is_leaving`, is routed into it.
pub fn ipsec(is_leaving: bool, is_set: bool) -> Vec<Expr> {
    let attrs = Writer::attrs(|out| {
        out.u32(abi::rt::KEY, abi::ROUTE_IS_IPSEC);
        out.u32(abi::rt::INTO, OWN_REGISTER);
    });
    let by_route = Expr::Other { name: "rt".into(), attrs };
    let by_path = Expr::Load { source: Source::FROM_IPSEC, into: OWN_REGISTER };
    let (op, value) = (Comparison::Equal, [is_set.into()][..].into());
    vec![
        if is_leaving { by_route } else { by_path },
        Expr::Compare { register: OWN_REGISTER, op, value },
    ]
}

/// Whether at most `count` of the connections that have passed it are open, this one included.
pub fn cap(count: u32) -> Expr {
    let attrs = Writer::attrs(|out| {
        out.u32(abi::connlimit::COUNT, count);
        out.u32(abi::connlimit::FLAGS, 0);
    });
    Expr::Other { name: "connlimit".into(), attrs }
}

pub fn lookup(source: Source, set: SetRef) -> Vec<Expr> {
    vec![load(source), Expr::Lookup { register: REGISTER, set, negated: false, into: None }]
}

pub fn after_dnat() -> Vec<Expr> {
    any_bit(Source::CT_STATUS, STATUS_DNAT.into())
}

pub fn without_dnat() -> Vec<Expr> {
    masked(Source::CT_STATUS, &u32::from(STATUS_DNAT).to_ne_bytes(), Comparison::Equal, &[0; 4])
}

fn any_bit(source: Source, bits: u32) -> Vec<Expr> {
    masked(source, &bits.to_ne_bytes(), Comparison::NotEqual, &[0; 4])
}

pub fn in_states(states: &[State]) -> Vec<Expr> {
    any_bit(Source::CT_STATE, states.iter().map(|state| *state as u32).sum())
}

/// Whether a TCP packet is, or is not, the one that opens a connection.
pub fn opens_tcp(opens: bool) -> Vec<Expr> {
    let op = if opens { Comparison::Equal } else { Comparison::NotEqual };
    masked(Source::TCP_FLAGS, &[TCP_SYN | TCP_ACK], op, &[TCP_SYN])
}

/// Whether an address, given by its `fib` type, is this host's own.
pub fn is_local(address_type: Source) -> Vec<Expr> {
    equals(address_type, &(AddressType::Local as u32).to_ne_bytes())
}

pub fn is_remote(address_type: Source) -> Vec<Expr> {
    differs(address_type, &(AddressType::Local as u32).to_ne_bytes())
}

/// Whether a packet that leaves has come in by some interface, or else is this host's own.
pub fn has_arrived(is_set: bool) -> Vec<Expr> {
    if is_set { differs(Source::IN_INDEX, &[0; 4]) } else { equals(Source::IN_INDEX, &[0; 4]) }
}

/// Whether a packet is a fragment other than the first, and so has no ports.
pub fn is_later_fragment(family: Family) -> Vec<Expr> {
    let (offset, mask) = match family {
        Family::V4 => (load(Source::FRAGMENT_V4), [0x1f, 0xff]),
        Family::V6 => (load_ipv6_fragment_offset(), [0xff, 0xf8]),
    };
    [self::family(family), vec![offset, keep_bits(&mask), compare(Comparison::NotEqual, &[0; 2])]]
        .concat()
}

/// The attributes stand as the kernel lists them, or the rule would not read back as itself.
fn load_ipv6_fragment_offset() -> Expr {
    const FRAGMENT_HEADER: u8 = 44;
    let attrs = Writer::attrs(|out| {
        out.u32(abi::exthdr::INTO, REGISTER);
        out.put(abi::exthdr::TYPE, &[FRAGMENT_HEADER]);
        out.u32(abi::exthdr::OFFSET, 2);
        out.u32(abi::exthdr::LEN, 2);
        out.u32(abi::exthdr::FLAGS, 0);
        out.u32(abi::exthdr::OP, 0);
    });
    Expr::Other { name: "exthdr".into(), attrs }
}

/// Applies `op` to the sender's address in a dynamic set.
pub fn note_sender(family: Family, set: &str, op: u32, exprs: Vec<Expr>) -> Vec<Expr> {
    vec![
        load(if family == Family::V4 { Source::FROM_V4 } else { Source::FROM_V6 }),
        update(set, op, exprs),
    ]
}

/// Counts the packet in a dynamic set, under the joined `key`.
pub fn count_by(key: &[(Source, Key)], set: &str) -> Vec<Expr> {
    let mut words = 0;
    let loads = key.iter().map(|(source, part)| {
        // The kernel lists a word that starts a 16-byte register under that register's number.
        let into = if words % 4 == 0 { REGISTER + words / 4 } else { 8 + words };
        words += part.padded() as Register / 4;
        Expr::Load { source: *source, into }
    });
    loads.chain([update(set, SetUpdate::UPDATE, vec![Expr::COUNTER])]).collect()
}

fn update(set: &str, op: u32, exprs: Vec<Expr>) -> Expr {
    let set = SetRef::Named(set.into());
    Expr::SetUpdate(Box::new(SetUpdate {
        set,
        op,
        key: REGISTER,
        negated: false,
        exprs,
        attrs: Raw::default(),
    }))
}

fn masked(source: Source, mask: &[u8], op: Comparison, value: &[u8]) -> Vec<Expr> {
    vec![load(source), keep_bits(mask), compare(op, value)]
}

fn keep_bits(mask: &[u8]) -> Expr {
    Expr::Mask {
        from: REGISTER,
        into: REGISTER,
        mask: mask.into(),
        xor: vec![0; mask.len()].into(),
    }
}

fn load(source: Source) -> Expr {
    Expr::Load { source, into: REGISTER }
}

fn compare(op: Comparison, value: &[u8]) -> Expr {
    Expr::Compare { register: REGISTER, op, value: value.into() }
}
