//! What holds for the first packet of an ordinary connection, beyond its addresses and ports.

use super::machine::steady;
use crate::ruleset::{ADDRESS_LOCAL, Source, TCP_SYN, number};
use crate::traffic::{Direction, Field, Protocol, Span, Traffic};

const LOOPBACK_INDEX: u32 = 1;
const ADDRESS_UNICAST: u32 = 1;

/// New connections between this host and another, for TCP with a plain SYN, whose sender has a
/// route back. Only those that are `published` have been through DNAT.
pub fn ordinary(direction: Direction) -> Traffic {
    let not_local = [
        !&is_loopback(Field::IN_INTERFACE),
        !&is_loopback(Field::OUT_INTERFACE),
        !&is(Source::IN_INDEX, LOOPBACK_INDEX),
        !&is(Source::OUT_INDEX, LOOPBACK_INDEX),
        is(
            Source::TO_TYPE,
            if direction == Direction::Inbound { ADDRESS_LOCAL } else { ADDRESS_UNICAST },
        ),
        is(
            Source::FROM_TYPE,
            if direction == Direction::Outbound { ADDRESS_LOCAL } else { ADDRESS_UNICAST },
        ),
    ];
    not_local.iter().fold(opening(direction), |all, fact| &all & fact)
}

/// The same, but to any kind of address, and over loopback too.
pub fn opening(direction: Direction) -> Traffic {
    let facts = [
        &!&Field::PROTOCOL.is(Protocol::TCP.0) | &Field::TCP_FLAGS.is(TCP_SYN),
        Traffic::reading(&steady(Source::CT_DIRECTION), &[Span::one(0u8)]),
        if direction == Direction::Published { Traffic::EVERYTHING } else { Field::STATUS.is(0u8) },
        Field::HAS_ROUTE_BACK.is(1u8),
    ];
    facts.iter().fold(Traffic::going(direction).new_connections(), |all, fact| &all & fact)
}

/// Traffic that this host sends to itself.
pub fn over_loopback(direction: Direction) -> Traffic {
    let (interface, index) = match direction {
        Direction::Outbound => (Field::OUT_INTERFACE, Source::OUT_INDEX),
        _ => (Field::IN_INTERFACE, Source::IN_INDEX),
    };
    let name = interface.is(u128::from(u16::from_be_bytes(*b"lo")) << 112);
    let facts = [
        name,
        is(index, LOOPBACK_INDEX),
        is(Source::TO_TYPE, ADDRESS_LOCAL),
        is(Source::FROM_TYPE, ADDRESS_LOCAL),
    ];
    facts.iter().fold(opening(direction), |all, fact| &all & fact)
}

/// iptables compares a name only up to its end.
fn is_loopback(interface: Field) -> Traffic {
    Traffic::reading(&Vec::from_iter(interface.bytes().take(3)), &[Span::one(number(b"lo\0"))])
}

fn is(source: Source, value: u32) -> Traffic {
    Traffic::reading(&steady(source), &[Span::one(number(&value.to_ne_bytes()))])
}
