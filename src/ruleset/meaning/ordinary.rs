//! What holds for the first packet of an ordinary connection, beyond its addresses and ports.

use super::machine::steady;
use crate::ruleset::{ADDRESS_LOCAL, Source, TCP_SYN, number};
use crate::traffic::{Direction, Field, Protocol, Span, Traffic};

const LOOPBACK: u128 = u128::from_be_bytes(*b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
const LOOPBACK_INDEX: u32 = 1;
const ADDRESS_UNICAST: u32 = 1;

/// New connections between this host and another, without NAT, and for TCP with a plain SYN.
pub fn ordinary(direction: Direction) -> Traffic {
    let is = |source, value: &[u8]| Traffic::reading(&steady(source), &[Span::one(number(value))]);
    let address_type =
        |is_local| if is_local { ADDRESS_LOCAL } else { ADDRESS_UNICAST }.to_ne_bytes();
    let syn = Field::unnamed(("payload", Source::TRANSPORT, 13u32)).is(TCP_SYN);
    let facts = [
        &!&Field::PROTOCOL.is(Protocol::TCP.0) | &syn,
        !&Field::IN_INTERFACE.is(LOOPBACK),
        !&Field::OUT_INTERFACE.is(LOOPBACK),
        !&is(Source::IN_INDEX, &LOOPBACK_INDEX.to_ne_bytes()),
        !&is(Source::OUT_INDEX, &LOOPBACK_INDEX.to_ne_bytes()),
        is(Source::CT_DIRECTION, &[0]),
        is(Source::CT_STATUS, &[0; 4]),
        is(Source::TO_TYPE, &address_type(direction == Direction::Inbound)),
        is(Source::FROM_TYPE, &address_type(direction == Direction::Outbound)),
    ];
    facts.iter().fold(Traffic::going(direction).new_connections(), |all, fact| &all & fact)
}
