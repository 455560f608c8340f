//! The vocabulary of packets: directions, families, protocols, and one concrete packet.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::Span;

/// The discriminants go into the names of rules' chains, and so into ids: they must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Inbound = 0,
    Outbound = 1,
    Forward = 2,
    /// Forwarded after DNAT, and known by the address and port that the client dialled.
    Published = 3,
}

impl Direction {
    /// The ways through the kernel. Published traffic is a part of what is forwarded.
    pub const ALL: [Self; 3] = [Self::Inbound, Self::Outbound, Self::Forward];
    /// Those that a source can name.
    pub const NAMED: [Self; 4] = [Self::Inbound, Self::Outbound, Self::Forward, Self::Published];

    /// The one of [`Self::ALL`] that these packets take.
    pub fn route(self) -> Self {
        if self == Self::Published { Self::Forward } else { self }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Inbound => "inbound",
            Self::Outbound => "outbound",
            Self::Forward => "forward",
            Self::Published => "published",
        }
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The discriminants are the kernel's `NFPROTO_*` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// The family that the kernel means by `number`.
    pub fn numbered(number: impl Into<u128>) -> Option<Self> {
        let number = number.into();
        Self::ALL.into_iter().find(|family| *family as u128 == number)
    }

    /// An address as its family and number.
    pub fn split(address: IpAddr) -> (Self, u128) {
        match address {
            IpAddr::V4(address) => (Self::V4, address.to_bits().into()),
            IpAddr::V6(address) => (Self::V6, address.to_bits()),
        }
    }

    pub fn address(self, number: u128) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(number as u32).into(),
            Self::V6 => Ipv6Addr::from_bits(number).into(),
        }
    }

    /// This family's version of ICMP.
    pub fn icmp(self) -> Protocol {
        match self {
            Self::V4 => Protocol::ICMP,
            Self::V6 => Protocol::ICMPV6,
        }
    }

    pub fn address_bytes(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    /// A span as people write it: an address, a prefix or a range.
    pub fn describe(self, span: Span) -> String {
        let first = self.address(span.first);
        match span.host_bits() {
            Some(0) => first.to_string(),
            Some(free) => format!("{first}/{}", 8 * self.address_bytes() as u32 - free),
            None => format!("{first}-{}", self.address(span.last)),
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "ipv4",
            Self::V6 => "ipv6",
        })
    }
}

/// An IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Protocol(pub u8);

impl Protocol {
    pub const ICMP: Self = Self(1);
    pub const IGMP: Self = Self(2);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const ICMPV6: Self = Self(58);
    /// TCP, UDP, DCCP, SCTP and UDP-Lite.
    pub const WITH_PORTS: [u8; 5] = [6, 17, 33, 132, 136];

    /// Built in, so that a source means the same on every host. A number's first name is its own.
    #[rustfmt::skip]
    pub const NAMES: &[(&str, u8)] = &[
        ("icmp", 1), ("igmp", 2), ("ggp", 3), ("ipip", 4), ("ipencap", 4), ("st", 5), ("tcp", 6),
        ("egp", 8), ("igp", 9), ("pup", 12), ("udp", 17), ("hmp", 20), ("rdp", 27), ("dccp", 33),
        ("xtp", 36), ("ddp", 37), ("ipv6", 41), ("sit", 41), ("idrp", 45), ("rsvp", 46),
        ("gre", 47), ("esp", 50), ("ah", 51), ("skip", 57), ("icmpv6", 58), ("ipv6-icmp", 58),
        ("icmp6", 58), ("eigrp", 88), ("ospf", 89), ("ospfigp", 89), ("etherip", 97),
        ("encap", 98), ("pim", 103), ("ipcomp", 108), ("comp", 108), ("vrrp", 112), ("carp", 112),
        ("l2tp", 115), ("isis", 124), ("sctp", 132), ("fc", 133), ("mobility-header", 135),
        ("udplite", 136), ("mpls-in-ip", 137), ("manet", 138), ("hip", 139), ("shim6", 140),
        ("wesp", 141), ("rohc", 142), ("ethernet", 143),
    ];

    pub fn named(name: &str) -> Option<Self> {
        let found = Self::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, number)| Self(*number))
    }

    pub fn name(self) -> Option<&'static str> {
        Self::NAMES.iter().find(|(_, number)| *number == self.0).map(|(name, _)| *name)
    }

    pub fn has_ports(self) -> bool {
        Self::WITH_PORTS.contains(&self.0)
    }

    pub fn is_icmp(self) -> bool {
        self.family().is_some()
    }

    /// The one family that has this protocol, if it is a version of ICMP.
    pub fn family(self) -> Option<Family> {
        Family::ALL.into_iter().find(|family| family.icmp() == self)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "protocol {}", self.0),
        }
    }
}

/// The first packet of one connection. What is `None` could be anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packet {
    pub direction: Direction,
    pub protocol: Protocol,
    pub from: Option<IpAddr>,
    pub to: Option<IpAddr>,
    pub port: Option<u16>,
    pub source_port: Option<u16>,
    pub icmp_type: Option<u8>,
    /// Where it arrives or, if outbound, where it leaves.
    pub interface: Option<String>,
    pub out_interface: Option<String>,
    /// Whether it is IPv6, where no address says so.
    pub ipv6: Option<bool>,
    /// Each is a name or an id.
    pub user: Option<String>,
    pub group: Option<String>,
    pub ipsec: Option<bool>,
    pub names: PeerNames,
}

/// The host names that the two ends of a connection are known by.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerNames {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub from: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub to: Vec<String>,
}

impl PeerNames {
    /// `of` gives the names of an address.
    pub fn new(ends: [Option<IpAddr>; 2], of: impl Fn(IpAddr) -> Vec<String>) -> Self {
        let [from, to] = ends.map(|end| end.map(&of).unwrap_or_default());
        Self { from, to }
    }

    pub fn is_empty(&self) -> bool {
        self.from.is_empty() && self.to.is_empty()
    }
}
