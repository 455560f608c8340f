//! NAT, as the rules of any table state it.

use super::{Expr, Raw, Rule};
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

/// What NAT makes of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    pub kind: NatKind,
    /// Known only for DNAT to one address, and to one port at most.
    pub to: Option<Destination>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NatKind {
    /// SNAT or masquerading.
    Source,
    Destination,
    /// DNAT to this host, where the inbound rules see the packet.
    Redirect,
}

/// Where DNAT sends a packet. With no port, the packet keeps its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// iptables pads an IPv4 address to the length of an IPv6 one.
    pub address: Raw,
    pub port: Option<u16>,
}

impl NatKind {
    pub fn of_iptables(target: &str) -> Option<Self> {
        match target {
            "SNAT" | "MASQUERADE" => Some(Self::Source),
            "DNAT" | "NETMAP" => Some(Self::Destination),
            "REDIRECT" => Some(Self::Redirect),
            _ => None,
        }
    }

    pub fn rewrites_destination(self) -> bool {
        self != Self::Source
    }

    /// Whether it sends packets to another address, such as a container's.
    pub fn diverts(self) -> bool {
        self == Self::Destination
    }
}

impl Rule {
    pub fn translation(&self) -> Option<&Translation> {
        self.exprs().iter().find_map(|expr| match expr {
            Expr::Nat(nat) => Some(&nat.translation),
            _ => None,
        })
    }
}
