//! NAT statements, from `nft` or from `iptables-nft`.

use std::net::IpAddr;

use super::Attrs;
use super::abi::{self, masq, nat, redir};
use crate::policy::{NatKind, Translation};
use crate::ruleset::{Expr, Nat, number};
use crate::traffic::{Family, Span};

/// `None` if the expression is no NAT. `before` is what stands ahead of it in its rule, in a table
/// of `table_family`.
pub fn read(
    name: &str,
    attrs: Attrs<'_>,
    before: &[Expr],
    table_family: Option<Family>,
) -> Option<Nat> {
    let is_source = attrs.u32(nat::TYPE).unwrap_or(abi::SOURCE_NAT) == abi::SOURCE_NAT;
    let kind = match name {
        "masq" => NatKind::Masquerade,
        "redir" => NatKind::Redirect,
        "nat" if is_source => NatKind::Snat,
        "nat" => NatKind::Dnat,
        "target" => Nat::kind_of_target(&attrs.text(abi::xt::NAME)?)?,
        _ => return None,
    };
    let known = match name {
        "target" => table_family.and_then(|family| from_iptables(kind, attrs, family)),
        _ => from_registers(kind, attrs, before),
    };
    let family = attrs.u32(nat::FAMILY).filter(|_| name == "nat").and_then(Family::numbered);
    let translation = known.unwrap_or(Translation::unknown(kind));
    Some(Nat { translation, family, name: name.into(), attrs: attrs.0.into() })
}

/// `nft` loads constant operands just ahead of their statement, and computed ones before those.
fn from_registers(kind: NatKind, attrs: Attrs<'_>, before: &[Expr]) -> Option<Translation> {
    let loads = before.iter().rev().map_while(|expr| match expr {
        Expr::Other { name, attrs } if name == "immediate" => Some(Attrs(attrs)),
        _ => None,
    });
    let operand = |register| {
        let load = loads.clone().find(|load| load.u32(abi::immediate::INTO) == Some(register))?;
        load.nested(abi::immediate::DATA).get(abi::data::VALUE)
    };
    // The attribute for the end of a range follows that for its start.
    let range = |first: u16| match attrs.u32(first).filter(|register| *register != 0) {
        Some(start) => {
            Some(Some([operand(start)?, operand(attrs.u32(first + 1).unwrap_or(start))?]))
        }
        None => Some(None),
    };
    let (addresses, ports) = match kind {
        NatKind::Masquerade => (None, range(masq::FIRST_PORT)?),
        NatKind::Redirect => (None, range(redir::FIRST_PORT)?),
        _ => (range(nat::FIRST_ADDRESS)?, range(nat::FIRST_PORT)?),
    };
    translation(kind, addresses, ports)
}

/// Reads a `struct nf_nat_range`: flags, two addresses and two ports. The first revision of an IPv4
/// target has a count ahead of those, and no room for IPv6.
fn from_iptables(kind: NatKind, attrs: Attrs<'_>, family: Family) -> Option<Translation> {
    const SHIFTS_PORTS: u32 = 0x20;
    let info = attrs.get(abi::xt::INFO)?;
    let is_short = family == Family::V4 && attrs.u32(abi::xt::REVISION).unwrap_or(0) == 0;
    let (range, width) = if is_short { (info.get(4..)?, 4) } else { (info, 16) };
    let flags = u32::from_ne_bytes(*range.first_chunk()?);
    if flags & SHIFTS_PORTS != 0 || attrs.text(abi::xt::NAME)? == "NETMAP" {
        return None;
    }
    let pair = |at: usize, step, len| {
        Some([range.get(at..at + len)?, range.get(at + step..)?.get(..len)?])
    };
    let addresses = pair(4, width, family.address_bytes())?;
    let ports = pair(4 + 2 * width, 2, 2)?;
    let has_address = kind.needs_address() && flags & abi::NAT_HAS_ADDRESS != 0;
    translation(
        kind,
        has_address.then_some(addresses),
        (flags & abi::NAT_HAS_PORT != 0).then_some(ports),
    )
}

/// `None` for a pool of addresses.
fn translation(
    kind: NatKind,
    addresses: Option<[&[u8]; 2]>,
    ports: Option<[&[u8]; 2]>,
) -> Option<Translation> {
    let one = |[first, last]: [&[u8]; 2]| {
        let v4 = <[u8; 4]>::try_from(first).map(IpAddr::from);
        v4.or(<[u8; 16]>::try_from(first).map(IpAddr::from)).ok().filter(|_| first == last)
    };
    let address = addresses.map_or(Some(None), |addresses| one(addresses).map(Some))?;
    let ports = ports.map(|ports| ports.map(|port| number(port.get(..2).unwrap_or(port))));
    Some(Translation::new(
        kind,
        address,
        ports.map(|[first, last]| Span::new(first, last.max(first))),
    ))
}
