//! NAT statements, from `nft` or from `iptables-nft`.

use super::Attrs;
use super::abi::{self, nat};
use crate::ruleset::{Destination, Expr, Nat, NatKind, Translation, number};
use crate::traffic::Family;

/// `None` if the expression is no NAT. `before` is what stands ahead of it in its rule.
pub fn read(name: &str, attrs: Attrs<'_>, before: &[Expr]) -> Option<Nat> {
    let (kind, to) = match name {
        "masq" => (NatKind::Source, None),
        "redir" => (NatKind::Redirect, None),
        "nat" if attrs.u32(nat::TYPE)? == abi::SOURCE_NAT => (NatKind::Source, None),
        "nat" => (NatKind::Destination, from_registers(attrs, before)),
        "target" => (NatKind::of_iptables(&attrs.text(abi::xt::NAME)?)?, from_iptables(attrs)),
        _ => return None,
    };
    let family = attrs.u32(nat::FAMILY).filter(|_| name == "nat").and_then(Family::numbered);
    let translation = Translation { kind, to };
    Some(Nat { translation, family, name: name.into(), attrs: attrs.0.into() })
}

/// `nft` loads constant operands just ahead of their statement, and computed ones before those.
fn from_registers(attrs: Attrs<'_>, before: &[Expr]) -> Option<Destination> {
    let loads = before.iter().rev().map_while(|expr| match expr {
        Expr::Other { name, attrs } if name == "immediate" => Some(Attrs(attrs)),
        _ => None,
    });
    let operand = |kind| {
        let register = attrs.u32(kind)?;
        let load = loads.clone().find(|load| load.u32(abi::immediate::INTO) == Some(register))?;
        load.nested(abi::immediate::DATA).get(abi::data::VALUE)
    };
    let single = |first, last| operand(first).filter(|value| operand(last) == Some(*value));
    let port = match attrs.u32(nat::FIRST_PORT) {
        Some(_) => Some(number(single(nat::FIRST_PORT, nat::LAST_PORT)?) as u16),
        None => None,
    };
    Some(Destination { address: single(nat::FIRST_ADDRESS, nat::LAST_ADDRESS)?.into(), port })
}

/// Reads the `struct nf_nat_range` of a `DNAT` target: flags, two addresses and two ports.
fn from_iptables(attrs: Attrs<'_>) -> Option<Destination> {
    const NEW_ADDRESS: u32 = 1;
    const NEW_PORT: u32 = 2;
    let is_known =
        attrs.text(abi::xt::NAME)? == "DNAT" && matches!(attrs.u32(abi::xt::REVISION)?, 1 | 2);
    let range = attrs.get(abi::xt::INFO).filter(|_| is_known)?;
    let single =
        |at, len| range.get(at..at + len).filter(|first| range[at + len..].starts_with(first));
    let port = match u32::from_ne_bytes(*range.first_chunk()?) {
        NEW_ADDRESS => None,
        flags if flags == NEW_ADDRESS | NEW_PORT => Some(number(single(36, 2)?) as u16),
        _ => return None,
    };
    Some(Destination { address: single(4, 16)?.into(), port })
}
