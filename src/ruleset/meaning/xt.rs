//! The iptables extensions that `iptables-nft` puts in its rules, read from their C structures.

use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{Source, number};
use crate::traffic::{Family, Field, Span, State, Traffic};

/// What an iptables target does, other than NAT.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Reject,
    StopsTracking,
    /// Logs, marks or the like, and goes on to the next rule.
    Harmless,
    Unknown,
}

pub fn name(attrs: &[u8]) -> String {
    Attrs(attrs).text(abi::xt::NAME).unwrap_or_default()
}

pub fn target(attrs: &[u8]) -> Target {
    /// The flag of `-j CT --notrack`. Without it, `CT` only picks a helper or the like.
    const NOTRACK: u16 = 1;
    let flags = || Info(Attrs(attrs).get(abi::xt::INFO)?).u16(0);
    match name(attrs).as_str() {
        "REJECT" => Target::Reject,
        "NOTRACK" => Target::StopsTracking,
        "CT" if flags().is_some_and(|flags| flags & NOTRACK != 0) => Target::StopsTracking,
        "LOG" | "NFLOG" | "MARK" | "CONNMARK" | "TCPMSS" | "TRACE" | "CHECKSUM" | "TOS"
        | "DSCP" | "CLASSIFY" | "AUDIT" | "SET" | "CT" => Target::Harmless,
        _ => Target::Unknown,
    }
}

/// The traffic that an iptables match accepts, if it is one that we understand in full.
pub fn matching(attrs: &[u8], family: Option<Family>) -> Option<Traffic> {
    let info = Info(Attrs(attrs).get(abi::xt::INFO)?);
    match (name(attrs).as_str(), Attrs(attrs).u32(abi::xt::REVISION)?) {
        ("comment", _) => Some(Traffic::EVERYTHING),
        ("state", 0) => Some(states(info.u32(0)?, 1 << 6)),
        ("conntrack", 2 | 3) => conntrack(info),
        ("tcp", 0) => tcp(info),
        ("udp", 0) => ports(info, info.u8(8)?),
        ("multiport", 1) => multiport(info),
        ("icmp", 0) if info.u8(0)? == 0xff => {
            Some(unless(info.u8(3)? & 1 != 0, Traffic::EVERYTHING))
        }
        ("icmp" | "icmp6", 0) => {
            // The type and the code lie where a source port would.
            let with_code = |at| Some(u16::from_be_bytes([info.u8(0)?, info.u8(at)?]));
            Some(unless(
                info.u8(3)? & 1 != 0,
                between(Field::SOURCE_PORT, with_code(1)?, with_code(2)?),
            ))
        }
        ("addrtype", 1) => address_types(info),
        ("iprange", 1) => address_ranges(info, family?),
        _ => None,
    }
}

/// A C structure, in the host's byte order.
#[derive(Clone, Copy)]
struct Info<'a>(&'a [u8]);

impl Info<'_> {
    fn u8(self, at: usize) -> Option<u8> {
        self.0.get(at).copied()
    }

    fn u16(self, at: usize) -> Option<u16> {
        self.0.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
    }

    fn u32(self, at: usize) -> Option<u32> {
        self.0.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }
}

fn conntrack(info: Info<'_>) -> Option<Traffic> {
    const BY_STATE: u16 = 1;
    const WRITTEN_AS_STATE: u16 = 1 << 13;
    const SNAT: u32 = 1 << 6;
    const DNAT: u32 = 1 << 7;
    let (tests, inverted, mask) = (info.u16(146)?, info.u16(148)?, u32::from(info.u16(150)?));
    if tests & !WRITTEN_AS_STATE != BY_STATE || mask & SNAT != 0 {
        return None;
    }
    let rewritten = if mask & DNAT != 0 { Traffic::after_dnat() } else { Traffic::NOTHING };
    Some(unless(inverted & BY_STATE != 0, &states(mask, 1 << 8) | &rewritten))
}

fn states(mask: u32, untracked: u32) -> Traffic {
    use State::*;
    let bits = [(Invalid, 1), (Established, 2), (Related, 4), (New, 8), (Untracked, untracked)];
    Traffic::in_states(&Vec::from_iter(
        bits.into_iter().filter(|(_, bit)| mask & bit != 0).map(|(state, _)| state),
    ))
}

fn tcp(info: Info<'_>) -> Option<Traffic> {
    let (option, mask, wanted, inverted) = (info.u8(8)?, info.u8(9)?, info.u8(10)?, info.u8(11)?);
    let flags = unless(inverted & 4 != 0, Field::TCP_FLAGS.masked_is(mask, wanted));
    (option == 0).then_some(&ports(info, inverted)? & &flags)
}

fn ports(info: Info<'_>, inverted: u8) -> Option<Traffic> {
    let source = unless(inverted & 1 != 0, between(Field::SOURCE_PORT, info.u16(0)?, info.u16(2)?));
    Some(&source & &unless(inverted & 2 != 0, between(Field::PORT, info.u16(4)?, info.u16(6)?)))
}

fn multiport(info: Info<'_>) -> Option<Traffic> {
    let fields: &[Field] = match info.u8(0)? {
        0 => &[Field::SOURCE_PORT],
        1 => &[Field::PORT],
        _ => &[Field::SOURCE_PORT, Field::PORT],
    };
    let (mut listed, mut at) = (Traffic::NOTHING, 0);
    while at < usize::from(info.u8(1)?.min(15)) {
        let last = at + usize::from(info.u8(32 + at)? != 0);
        for field in fields {
            listed = &listed | &between(*field, info.u16(2 + 2 * at)?, info.u16(2 + 2 * last)?);
        }
        at = last + 1;
    }
    Some(unless(info.u8(47)? != 0, listed))
}

fn address_types(info: Info<'_>) -> Option<Traffic> {
    let flags = info.u32(4).filter(|flags| flags & !3 == 0)?;
    let of_type = |source: Source, mask: u16, inverted: u32| {
        let types = (0..16).filter(|kind| mask & (1 << kind) != 0);
        let listed = Traffic::union_of(types.map(|kind| source.is(kind)));
        if mask == 0 { Traffic::EVERYTHING } else { unless(flags & inverted != 0, listed) }
    };
    Some(&of_type(Source::FROM_TYPE, info.u16(0)?, 1) & &of_type(Source::TO_TYPE, info.u16(2)?, 2))
}

fn address_ranges(info: Info<'_>, family: Family) -> Option<Traffic> {
    let flags = info.u8(64)?;
    let address = |at: usize| info.0.get(at..at + family.address_bytes()).map(number);
    let range = |field, at, bit: u8| match flags & bit {
        0 => Some(Traffic::EVERYTHING),
        _ => Some(unless(flags & (bit << 4) != 0, between(field, address(at)?, address(at + 16)?))),
    };
    Some(&range(Field::from(family), 0, 1)? & &range(Field::to(family), 32, 2)?)
}

fn between<T: Into<u128> + PartialOrd>(field: Field, first: T, last: T) -> Traffic {
    if first <= last { field.within(&[Span::new(first, last)]) } else { Traffic::NOTHING }
}

fn unless(inverted: bool, traffic: Traffic) -> Traffic {
    if inverted { !&traffic } else { traffic }
}
