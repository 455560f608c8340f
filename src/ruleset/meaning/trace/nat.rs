//! What a NAT rule, from `nft` or from `iptables-nft`, makes of a packet.

use crate::ruleset::meaning::xt::{self, Target};
use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{Evaluator, Expr, Rule, number};
use crate::traffic::{Family, Field, Packet, Traffic};

const SOURCE: u32 = 0;
const DESTINATION: u32 = 1;

// The attributes of a `nat` expression. All but the first name a register.
const FAMILY: u16 = 2;
const FIRST_ADDRESS: u16 = 3;
const LAST_ADDRESS: u16 = 4;
const FIRST_PORT: u16 = 5;
const LAST_PORT: u16 = 6;

/// Where DNAT sends a packet. With no port, it keeps its own.
pub struct Destination {
    /// iptables pads an IPv4 address to the length of an IPv6 one.
    pub address: Vec<u8>,
    pub port: Option<u16>,
}

impl Destination {
    /// What holds for `packet` once it has been sent here.
    pub fn of(&self, packet: &Packet) -> Option<Traffic> {
        let (family, _) = Family::split(packet.to.or(packet.from)?);
        let port =
            self.port.or(packet.port).map_or(Traffic::EVERYTHING, |port| Field::PORT.is(port));
        Some(&Field::to(family).is(number(self.address.get(..family.address_bytes())?)) & &port)
    }
}

/// `None` unless the rule names one address, and one port at most.
pub fn destination(rule: &Rule) -> Option<Destination> {
    let at = rule.exprs().iter().position(rewrites_destination)?;
    let Expr::Other { name, attrs } = &rule.exprs()[at] else { return None };
    if name == "target" {
        return xt::destination(attrs);
    }
    // `nft` loads constant operands just ahead of their statement, and anything else otherwise.
    let loads = rule.exprs()[..at].iter().rev().map_while(|expr| match expr {
        Expr::Other { name, attrs } if name == "immediate" => Some(Attrs(attrs)),
        _ => None,
    });
    let operand = |kind| {
        let register = Attrs(attrs).u32(kind)?;
        let load = loads.clone().find(|load| load.u32(abi::immediate::INTO) == Some(register))?;
        load.nested(abi::immediate::DATA).get(abi::data::VALUE)
    };
    let single = |first, last| operand(first).filter(|value| operand(last) == Some(*value));
    let port = match Attrs(attrs).u32(FIRST_PORT) {
        Some(_) => Some(number(single(FIRST_PORT, LAST_PORT)?) as u16),
        None => None,
    };
    Some(Destination { address: single(FIRST_ADDRESS, LAST_ADDRESS)?.to_vec(), port })
}

/// The packets whose destination `rule` rewrites, if it has a `dnat` or `redirect` statement.
pub fn applies_to(evaluator: &Evaluator<'_>, rule: &Rule) -> Option<Traffic> {
    let (Expr::Other { name, attrs }, before) = rule.exprs().split_last()? else { return None };
    let family = match name.as_str() {
        "nat" => Some(Attrs(attrs).u32(FAMILY)?),
        "redir" => None,
        _ => return None,
    };
    let is_operand = |expr: &&Expr| matches!(expr, Expr::Other { name, .. } if name == "immediate");
    let tests = &before[..before.len() - before.iter().rev().take_while(is_operand).count()];
    let matching = evaluator.matching(&Rule::commented(tests.to_vec(), ""));
    // In an `inet` table, `dnat ip` lets IPv6 go on to the next rule.
    Some(match Family::ALL.into_iter().find(|known| Some(*known as u32) == family) {
        Some(family) => &matching & &Field::FAMILY.is(family as u8),
        None => matching,
    })
}

pub fn rewrites_destination(expr: &Expr) -> bool {
    rewrites(expr, "redir", DESTINATION, Target::RewritesDestination)
}

pub fn rewrites_source(expr: &Expr) -> bool {
    rewrites(expr, "masq", SOURCE, Target::RewritesSource)
}

impl Expr {
    /// A redirect stays on this host, where the inbound rules see it.
    pub fn is_redirect(&self) -> bool {
        let Self::Other { name, attrs } = self else { return false };
        name == "redir" || (name == "target" && xt::name(attrs) == "REDIRECT")
    }
}

fn rewrites(expr: &Expr, shorthand: &str, kind: u32, target: Target) -> bool {
    let Expr::Other { name, attrs } = expr else { return false };
    match name.as_str() {
        "nat" => Attrs(attrs).u32(abi::nat::TYPE) == Some(kind),
        "target" => xt::target(attrs) == target,
        other => other == shorthand,
    }
}
