//! Which bytes of a packet each load puts in a register.

use super::Machine;
use crate::ruleset::{AddressType, Source, number};
use crate::traffic::{Byte, Direction, Family, Field, Span, State, Traffic};

const FIB_INTERFACE: u32 = 1;
/// Look up the sender, and give only whether there is a route.
const FIB_ROUTE_BACK: u32 = 0x01 | 0x20;

impl Machine<'_, '_> {
    pub(super) fn load(&mut self, source: Source) -> Vec<Byte> {
        let field = |field: Field| field.bytes().collect();
        match source {
            Source::IN_INTERFACE => field(Field::IN_INTERFACE),
            Source::OUT_INTERFACE => field(Field::OUT_INTERFACE),
            Source::FAMILY => field(Field::FAMILY),
            Source::PROTOCOL => field(Field::PROTOCOL),
            Source::FROM_IPSEC if self.rule.is_compiled_here() => field(Field::IN_IPSEC),
            // Our NAT tells directions apart by these. At one moment, a broadcast is known not to be local.
            Source::TO_TYPE
                if self.rule.is_for_our_nat() && !self.evaluator.cache.is_of_the_moment =>
            {
                direction_as(Direction::Inbound, AddressType::Local as u8)
            }
            Source::IN_INDEX if self.rule.is_for_our_nat() => direction_as(Direction::Outbound, 0),
            Source::Payload { base, offset, len } => (offset..offset.saturating_add(len.min(64)))
                .filter_map(|offset| self.header_byte(base, offset))
                .collect(),
            Source::CT_STATE => low_byte(Field::STATE, || Byte::constant(0)),
            Source::Conntrack { key, .. } => {
                self.require(&Traffic::in_states(&State::TRACKED));
                if let Some(family) = source.family() {
                    self.require(&Traffic::of_family(family));
                }
                if source == Source::CT_STATUS {
                    let mut others = shared_bytes(source).into_iter();
                    return low_byte(Field::STATUS, || others.next().unwrap_or(Byte::constant(0)));
                }
                // The direction, status and addresses stay put while rules run. Marks and labels do not.
                if matches!(key, 1 | 2 | 7..=12 | 19..=22) {
                    shared_bytes(source)
                } else {
                    self.unknown(16)
                }
            }
            Source::Fib { result: FIB_INTERFACE, flags }
                if flags & FIB_ROUTE_BACK == FIB_ROUTE_BACK =>
            {
                field(Field::HAS_ROUTE_BACK)
            }
            Source::Fib { .. } | Source::IN_INDEX | Source::OUT_INDEX => shared_bytes(source),
            Source::ETHER_TYPE | Source::PACKET_TYPE | Source::FROM_IPSEC
                if self.evaluator.cache.is_for_import =>
            {
                shared_bytes(source)
            }
            Source::USER | Source::GROUP if self.evaluator.cache.is_for_import => {
                shared_bytes(source)
            }
            Source::Meta(_) => self.unknown(16),
        }
    }

    fn header_byte(&self, base: u32, offset: u32) -> Option<Byte> {
        let (field, start) = match (base, self.family, offset) {
            (Source::TRANSPORT, _, 0..2) => (Field::SOURCE_PORT, 0),
            (Source::TRANSPORT, _, 2..4) => (Field::PORT, 2),
            (Source::TRANSPORT, _, 13) => (Field::TCP_FLAGS, 13),
            (Source::NETWORK, Some(Family::V4), 9) => (Field::PROTOCOL, 9),
            (Source::NETWORK, Some(Family::V6), 6) if self.evaluator.cache.is_for_import => {
                (Field::PROTOCOL, 6)
            }
            (Source::NETWORK, Some(Family::V4), 12..16) => (Field::from(Family::V4), 12),
            (Source::NETWORK, Some(Family::V4), 16..20) => (Field::to(Family::V4), 16),
            (Source::NETWORK, Some(Family::V6), 8..24) => (Field::from(Family::V6), 8),
            (Source::NETWORK, Some(Family::V6), 24..40) => (Field::to(Family::V6), 24),
            _ => (Field::unnamed(("payload", base, offset)), offset),
        };
        field.bytes().nth((offset - start) as usize)
    }
}

/// Bytes that have no name in [`Field`], but are the same for every rule that reads them.
pub fn shared_bytes(source: Source) -> Vec<Byte> {
    shared_field(source).bytes().collect()
}

pub fn shared_field(source: Source) -> Field {
    match source {
        Source::DIALLED_PORT => Field::DIALLED_PORT,
        Source::DIALLED_TO_V4 => Field::dialled(Family::V4),
        Source::DIALLED_TO_V6 => Field::dialled(Family::V6),
        Source::CT_DIRECTION | Source::Conntrack { key: 7 | 10, .. } => Field::unnamed(source),
        Source::PACKET_TYPE | Source::FROM_IPSEC => Field::unnamed(source),
        Source::ETHER_TYPE => Field::unnamed_run(source, 2),
        Source::Conntrack { key: 11 | 12, .. } => Field::unnamed_run(source, 2),
        Source::Conntrack { key: 8 | 9 | 21 | 22, .. } | Source::Fib { result: 2, .. } => {
            Field::unnamed_run(source, 16)
        }
        _ => Field::unnamed_run(source, 4),
    }
}

impl Source {
    /// The packets for which this reads as `value`, a 32-bit number in the host's byte order.
    pub fn is(self, value: u32) -> Traffic {
        Traffic::reading(&shared_bytes(self), &[Span::one(number(&value.to_ne_bytes()))])
    }

    /// The same for [`Self::FROM_TYPE`] and [`Self::TO_TYPE`].
    pub fn is_type(self, kind: AddressType) -> Traffic {
        self.is(kind as u32)
    }
}

/// A 32-bit number that is `value` for just the packets of `direction`.
fn direction_as(direction: Direction, value: u8) -> Vec<Byte> {
    let bytes =
        low_byte(Field::DIRECTION, || Byte::constant(0)).into_iter().zip(1u32.to_ne_bytes());
    bytes.map(|(byte, is_low)| byte.masked(0xff, is_low * (direction as u8 ^ value))).collect()
}

/// A 32-bit number in the host's byte order, of which `field` is the low byte.
fn low_byte(field: Field, mut other: impl FnMut() -> Byte) -> Vec<Byte> {
    1u32.to_ne_bytes()
        .map(|marker| field.bytes().find(|_| marker == 1).unwrap_or_else(&mut other))
        .into()
}
