//! Which packets a rule or a pin is about.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::{Account, HostName, Resolvable, SetName};
use crate::traffic::{Direction, Family, Protocol, Span};

/// A packet matches when it fits one entry of every list. An empty list asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Match {
    /// Never empty. An exception that states none has its rule's.
    pub directions: Vec<Direction>,
    /// `None` for both.
    pub family: Option<Family>,
    pub services: Vec<Service>,
    pub from: Option<Endpoint>,
    pub to: Option<Endpoint>,
    /// Where a packet arrives or, if outbound, where it leaves.
    pub interfaces: Vec<Interface>,
    /// Where a forwarded packet leaves.
    pub out_interfaces: Vec<Interface>,
    /// Those of its built-in services whose answers conntrack does not take for replies.
    pub unpaired: Vec<Unpaired>,
    /// The parts of its services that need their protocol's helper.
    pub helped: Vec<Service>,
    /// Whose sockets an outbound packet comes from.
    pub users: Vec<Account>,
    pub groups: Vec<Account>,
    /// Whether a packet has come out of IPsec or, if outbound, goes into it.
    pub ipsec: Option<bool>,
}

/// A conntrack helper. Each protocol has at most one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Helper {
    Ftp,
    Tftp,
}

/// How a service answers, if not from the address and to the port of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unpaired {
    /// It is asked at these groups, and answers from its UDP port, to them or to the asker.
    Multicast { port: u16, groups: [IpAddr; 2] },
    /// Each end sends to this UDP port of the other.
    Tunnel { port: u16 },
}

/// One protocol, narrowed by ports or ICMP types. The spans are merged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Service {
    pub protocol: Protocol,
    pub ports: Vec<Span>,
    pub source_ports: Vec<Span>,
    pub icmp_types: Vec<Span>,
    /// Never set among the `services` of a match.
    pub has_helper: bool,
}

/// One end of a connection: any of these addresses, a member of any of these sets, or any of these names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub addresses: Addresses,
    pub sets: Vec<SetName>,
    /// Those in its sets, and in its `name_sets`.
    pub names: Vec<HostName>,
    /// The sets that hold nothing but names, and so need no set of their own in the kernel.
    pub name_sets: Vec<SetName>,
    /// For a hairpin, its targets. Each stands for the network of this host that it is on.
    pub networks: Vec<IpAddr>,
}

/// Sorted and disjoint. Neighbours are not merged, so that each still counts as a member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Vec<Span>,
    pub v6: Vec<Span>,
}

/// An interface's name, or the start of one followed by `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interface(String);

impl Match {
    pub fn sets(&self) -> impl Iterator<Item = &SetName> {
        self.from.iter().chain(&self.to).flat_map(|end| end.sets.iter().chain(&end.name_sets))
    }

    pub fn names(&self) -> impl Iterator<Item = &HostName> {
        self.from.iter().chain(&self.to).flat_map(|end| &end.names)
    }

    pub fn resolvables(&self) -> impl Iterator<Item = Resolvable> {
        let users = self.users.iter().cloned().map(Resolvable::User);
        let groups = self.groups.iter().cloned().map(Resolvable::Group);
        self.names().cloned().map(Resolvable::Name).chain(users).chain(groups)
    }

    /// Whether `family`, `from` and `to` leave room for packets of `family`.
    pub fn admits(&self, family: Family) -> bool {
        self.family.is_none_or(|only| only == family)
            && self.from.iter().chain(&self.to).all(|end| end.may_hold(family))
    }

    /// Whether it asks whose socket sends a packet.
    pub fn has_owner(&self) -> bool {
        !self.users.is_empty() || !self.groups.is_empty()
    }

    /// The outbound traffic with which the host answers this inbound traffic, replies aside.
    pub fn answers(&self) -> Vec<Self> {
        let udp = Service::of(Protocol::UDP);
        let answer = |service| Self { services: vec![service], ..self.turned_outbound() };
        let mut answers = Vec::new();
        for unpaired in
            self.unpaired.iter().filter(|_| self.directions.contains(&Direction::Inbound))
        {
            match *unpaired {
                Unpaired::Tunnel { port } => {
                    let service = Service { ports: vec![Span::one(port)], ..udp.clone() };
                    answers.push(answer(service));
                }
                Unpaired::Multicast { port, groups } => {
                    let service = Service { source_ports: vec![Span::one(port)], ..udp.clone() };
                    let to_asker = Self { from: None, ..answer(service) };
                    let addresses = groups.into_iter().map(IpNet::from).collect();
                    let groups = Endpoint { addresses, ..Endpoint::default() };
                    let to_groups = Self { to: Some(groups), ..to_asker.clone() };
                    answers.extend(
                        [to_asker].into_iter().chain(self.from.is_some().then_some(to_groups)),
                    );
                }
            }
        }
        answers
    }

    /// The same services, from this host to the senders of this inbound traffic.
    pub fn turned_outbound(&self) -> Self {
        let (from, to) = (self.to.clone(), self.from.clone());
        Self {
            directions: vec![Direction::Outbound],
            from,
            to,
            unpaired: Vec::new(),
            helped: Vec::new(),
            ..self.clone()
        }
    }
}

impl Endpoint {
    /// A set counts for both families, so that editing its members never changes how a rule reads.
    pub fn may_hold(&self, family: Family) -> bool {
        !self.sets.is_empty() || !self.names.is_empty() || !self.addresses.of(family).is_empty()
    }
}

impl Service {
    /// All traffic of `protocol`.
    pub fn of(protocol: Protocol) -> Self {
        let (ports, source_ports, icmp_types) = Default::default();
        Self { protocol, ports, source_ports, icmp_types, has_helper: false }
    }
}

impl Helper {
    pub const ALL: [Self; 2] = [Self::Ftp, Self::Tftp];

    pub fn of(protocol: Protocol) -> Option<Self> {
        Self::ALL.into_iter().find(|helper| helper.protocol() == protocol)
    }

    /// The kernel's name for it, and that of its built-in service.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ftp => "ftp",
            Self::Tftp => "tftp",
        }
    }

    pub fn protocol(self) -> Protocol {
        match self {
            Self::Ftp => Protocol::TCP,
            Self::Tftp => Protocol::UDP,
        }
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Addresses {
    pub fn of(&self, family: Family) -> &[Span] {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = (Family, Span)> {
        Family::ALL
            .into_iter()
            .flat_map(|family| self.of(family).iter().map(move |it| (family, *it)))
    }
}

impl FromIterator<(Family, Span)> for Addresses {
    fn from_iter<I: IntoIterator<Item = (Family, Span)>>(members: I) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for (family, span) in members {
            match family {
                Family::V4 => v4.push(span),
                Family::V6 => v6.push(span),
            }
        }
        Self { v4: Span::disjoint(v4), v6: Span::disjoint(v6) }
    }
}

impl FromIterator<IpNet> for Addresses {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let span = |network: IpNet| {
            let (family, address) = Family::split(network.addr());
            (family, Span::prefix(family, address, network.prefix_len().into()))
        };
        networks.into_iter().map(span).collect()
    }
}

impl Interface {
    /// What the kernel compares: a prefix, or a whole name padded with zeros.
    pub fn pattern(&self) -> Vec<u8> {
        match self.0.strip_suffix('*') {
            Some(prefix) => prefix.into(),
            None => self.0.bytes().chain(std::iter::repeat(0)).take(16).collect(),
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for Interface {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let stem = text.strip_suffix('*').unwrap_or(text);
        let plain = |c: char| c.is_ascii_graphic() && !"\"\\/:*$".contains(c);
        if (1..=15).contains(&text.len()) && !stem.is_empty() && stem.chars().all(plain) {
            Ok(Self(text.to_owned()))
        } else {
            Err(
                "an interface is a name of at most 15 characters, such as `eth0`, or a prefix such as `eth*`",
            )
        }
    }
}
