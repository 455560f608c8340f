//! NAT statements, as the rules of any table hold them.

use super::wire::Writer;
use super::wire::abi::{self, immediate, masq, nat, redir};
use super::{Expr, Raw, Register, Rule, bytes};
use crate::policy::{NatKind, Translation};
use crate::traffic::Family;

/// A NAT statement of `nft`, or a NAT target of iptables.
#[derive(Clone, Debug)]
pub struct Nat {
    pub translation: Translation,
    /// The one family that it translates. In an `inet` table, the other goes on to the next rule.
    pub family: Option<Family>,
    /// The kernel's own name and attributes, which are written back as they came.
    pub name: String,
    pub attrs: Raw,
}

impl Nat {
    /// The statement for `translation`, behind the loads of its operands.
    pub fn statement(translation: Translation) -> Vec<Expr> {
        let mut exprs = Vec::new();
        let mut load = |value: Raw| {
            let register = exprs.len() as Register + 1;
            exprs.push(Expr::Other { name: "immediate".into(), attrs: operand(register, &value) });
            register
        };
        let address = translation.address.map(Family::split);
        let address = address.map(|(family, number)| load(bytes(number, family.address_bytes())));
        let ports = translation.ports.map(|ports| {
            let first = load(bytes(ports.first, 2));
            [first, if ports.is_single() { first } else { load(bytes(ports.last, 2)) }]
        });
        let [first, last] = ports.unwrap_or_default();
        let (family, address) = (translation.family(), address.unwrap_or_default());
        let (name, attrs) = match translation.kind {
            NatKind::Masquerade => ("masq", [0, first, last].into()),
            NatKind::Redirect => ("redir", [first, last, 0].into()),
            kind => {
                let side =
                    if kind == NatKind::Snat { abi::SOURCE_NAT } else { abi::DESTINATION_NAT };
                (
                    "nat",
                    vec![side, family.map_or(0, |it| it as u32), address, address, first, last, 0],
                )
            }
        };
        let attrs = in_usual_form(name, attrs);
        exprs.push(Expr::Nat(Box::new(Self { translation, family, name: name.into(), attrs })));
        exprs
    }

    /// The kind of an iptables target, if it is NAT.
    pub fn kind_of_target(target: &str) -> Option<NatKind> {
        match target {
            "MASQUERADE" => Some(NatKind::Masquerade),
            "SNAT" => Some(NatKind::Snat),
            "DNAT" | "NETMAP" => Some(NatKind::Dnat),
            "REDIRECT" => Some(NatKind::Redirect),
            _ => None,
        }
    }
}

/// The attributes of an expression that loads a constant.
pub(super) fn operand(register: Register, value: &[u8]) -> Raw {
    Writer::attrs(|out| {
        out.u32(immediate::INTO, register);
        out.value(immediate::DATA, value);
    })
}

/// The attributes of the statement `name`, whose `values` stand in the order of their numbers.
/// Kernels differ in which flags they add, so all that follow from the operands are set here.
pub(super) fn in_usual_form(name: &str, mut values: Vec<u32>) -> Raw {
    let (flags, address, port) = match name {
        "masq" => (masq::FLAGS, None, masq::FIRST_PORT),
        "redir" => (redir::FLAGS, None, redir::FIRST_PORT),
        _ => (nat::FLAGS, Some(nat::FIRST_ADDRESS), nat::FIRST_PORT),
    };
    values.resize(values.len().max(usize::from(nat::FLAGS)), 0);
    let has = |kind: u16| values[usize::from(kind) - 1] != 0;
    let implied =
        [(address.is_some_and(has), abi::NAT_HAS_ADDRESS), (has(port), abi::NAT_HAS_PORT)];
    values[usize::from(flags) - 1] |= implied.iter().filter(|it| it.0).map(|it| it.1).sum::<u32>();
    Writer::attrs(|out| {
        let is_listed =
            |(kind, value): &(u16, u32)| *value != 0 || (name, *kind) == ("nat", nat::TYPE);
        (1..).zip(values).filter(is_listed).for_each(|(kind, value)| out.u32(kind, value));
    })
}

impl Rule {
    pub fn translation(&self) -> Option<&Translation> {
        self.unusual_exprs().iter().find_map(|expr| match expr {
            Expr::Nat(nat) => Some(&nat.translation),
            _ => None,
        })
    }
}
