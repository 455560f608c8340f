//! What holds for the first packet of an ordinary connection, beyond its addresses and ports.

use std::net::{IpAddr, Ipv4Addr};

use super::machine::shared_bytes;
use crate::ruleset::AddressType::{Local, Unicast};
use crate::ruleset::{Source, TCP_SYN, number};
use crate::traffic::{Direction, Family, Field, Packet, Protocol, Span, Traffic};

const EPHEMERAL_PORTS: Span = Span { first: 32768, last: 60999 };
const LOOPBACK_INDEX: u32 = 1;

/// New connections between this host and another, for TCP with a plain SYN, whose sender has a
/// route back. Only those that are `published` have been through DNAT.
pub fn ordinary(direction: Direction) -> Traffic {
    let to = if direction == Direction::Inbound { Local } else { Unicast };
    &remote(direction) & &Source::TO_TYPE.is_type(to)
}

/// Like [`ordinary`], but to any kind of address.
fn remote(direction: Direction) -> Traffic {
    Traffic::all_of([
        opening(direction).without_loopback(),
        !&Source::IN_INDEX.is(LOOPBACK_INDEX),
        !&Source::OUT_INDEX.is(LOOPBACK_INDEX),
        Source::FROM_TYPE.is_type(if direction == Direction::Outbound { Local } else { Unicast }),
    ])
}

/// Like [`ordinary`], but between any addresses and over loopback too.
pub fn opening(direction: Direction) -> Traffic {
    Traffic::all_of([
        Traffic::going(direction).new_connections(),
        &!&Field::PROTOCOL.is(Protocol::TCP.0) | &Field::TCP_FLAGS.is(TCP_SYN),
        Traffic::reading(&shared_bytes(Source::CT_DIRECTION), &[Span::one(0u8)]),
        if direction == Direction::Published { Traffic::EVERYTHING } else { Field::STATUS.is(0u8) },
        Field::HAS_ROUTE_BACK.is(1u8),
    ])
}

/// The [`opening`] packets of every direction.
pub fn openings() -> Traffic {
    Traffic::union_of(Direction::NAMED.map(opening))
}

/// Traffic that this host sends to itself.
fn over_loopback(direction: Direction) -> Traffic {
    let (interface, index) = match direction {
        Direction::Outbound => (Field::OUT_INTERFACE, Source::OUT_INDEX),
        _ => (Field::IN_INTERFACE, Source::IN_INDEX),
    };
    Traffic::all_of([
        opening(direction),
        interface.within(&[Span::interfaces(b"lo", false)]),
        index.is(LOOPBACK_INDEX),
        Source::TO_TYPE.is_type(Local),
        Source::FROM_TYPE.is_type(Local),
    ])
}

/// `packet` as the first of an ordinary connection, from a sender who is within every limit.
///
/// Unless stated, its source port is one that Linux would pick, and its ICMP type is a ping.
pub fn first_packet(packet: &Packet) -> Traffic {
    let is_loopback = [packet.from, packet.to].iter().flatten().any(IpAddr::is_loopback)
        || packet.interface.as_deref() == Some("lo");
    let is_for_many = packet.to.is_some_and(|to| to.is_multicast() || to == Ipv4Addr::BROADCAST);
    let circumstances = match (is_loopback, is_for_many) {
        (true, _) => over_loopback(packet.direction),
        (_, true) => remote(packet.direction),
        _ => ordinary(packet.direction),
    };
    let unstated = match (packet.protocol, packet.source_port, packet.icmp_type) {
        (protocol, None, _) if protocol.has_ports() => {
            Field::SOURCE_PORT.within(&[EPHEMERAL_PORTS])
        }
        (Protocol::ICMP, _, kind) => Field::SOURCE_PORT.is(u16::from(kind.unwrap_or(8)) << 8),
        (Protocol::ICMPV6, _, kind) => Field::SOURCE_PORT.is(u16::from(kind.unwrap_or(128)) << 8),
        _ => Traffic::EVERYTHING,
    };
    (&(&Traffic::from(packet) & &circumstances) & &unstated).within_limits()
}

/// The part of `traffic` that has nothing special about it: where a field is free to be a value
/// that no rule would single out, it is.
pub fn unremarkable(traffic: &Traffic) -> Traffic {
    let name = number(b"unnamed-by-rule\0");
    let address = |field: fn(Family) -> Field| {
        // From the ranges that are reserved for protocol assignments and for discarding.
        let in_family = |family: Family, address: u128| {
            &Traffic::of_family(family) & &field(family).is(address)
        };
        &in_family(Family::V4, 0xc000_0077) | &in_family(Family::V6, 0x100 << 112 | 0x77)
    };
    let plain = [
        Field::IN_INTERFACE.is(name),
        Field::OUT_INTERFACE.is(name),
        address(Field::from),
        address(Field::to),
        address(Field::dialled),
        Field::SOURCE_PORT.is(EPHEMERAL_PORTS.last - 7),
        Field::FROM_NAME.is(0u8),
        Field::TO_NAME.is(0u8),
        Field::FROM_NETWORK.is(0u8),
        Field::USER.is(u32::MAX),
        Field::GROUP.is(u32::MAX),
        Field::IN_IPSEC.is(0u8),
        Field::OUT_IPSEC.is(0u8),
    ];
    plain.iter().fold(traffic.clone(), |traffic, plain| {
        if traffic.overlaps(plain) { &traffic & plain } else { traffic }
    })
}

/// The packets that can exist. An interface's name ends at its first zero.
pub fn sendable() -> Traffic {
    let pairs = [Field::IN_INTERFACE, Field::OUT_INTERFACE].into_iter().flat_map(|field| {
        (0..15).map(move |at| &field.byte(at).is(0u8) & &field.byte(at + 1).flag(true))
    });
    &sendable_by_header() - &Traffic::union_of(pairs)
}

/// The packets that can exist, by their headers. Nothing listens on port 0, and each family has its own ICMP.
pub fn sendable_by_header() -> Traffic {
    let protocol = |protocol: Protocol| Field::PROTOCOL.is(protocol.0);
    let ported = (0..=u8::MAX).map(Protocol).filter(|protocol| protocol.has_ports());
    let impossible = [
        &Traffic::union_of(ported.map(protocol)) & &Field::PORT.is(0u8),
        &protocol(Protocol::ICMP) & &Traffic::of_family(Family::V6),
        &protocol(Protocol::ICMPV6) & &Traffic::of_family(Family::V4),
    ];
    !&Traffic::union_of(impossible)
}
