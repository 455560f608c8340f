//! Describes traffic to try. A flow stands for both IPv4 and IPv6 unless it is narrowed.

use std::fmt;

use super::network::{Address, CLIENT, CONTAINER, HOST};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    Ping,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub from: Address,
    pub to: Address,
    pub protocol: Protocol,
    pub port: u16,
    pub source_port: Option<u16>,
    pub family: Option<Family>,
    /// Who answers, where NAT makes that someone other than `to`.
    pub server: Option<(Address, u16)>,
}

/// TCP from `CLIENT` to the host.
pub const fn inbound(port: u16) -> Flow {
    let (from, to, protocol) = (CLIENT, HOST, Protocol::Tcp);
    Flow { from, to, protocol, port, source_port: None, family: None, server: None }
}

/// TCP from the host to `CLIENT`.
pub const fn outbound(port: u16) -> Flow {
    inbound(port).from(HOST).to(CLIENT)
}

/// TCP from `CLIENT`, through the host, to `CONTAINER`.
pub const fn forwarded(port: u16) -> Flow {
    inbound(port).to(CONTAINER)
}

impl Flow {
    pub const fn from(self, from: Address) -> Self {
        Self { from, ..self }
    }

    pub const fn to(self, to: Address) -> Self {
        Self { to, ..self }
    }

    pub const fn udp(self) -> Self {
        Self { protocol: Protocol::Udp, ..self }
    }

    pub const fn ping(self) -> Self {
        Self { protocol: Protocol::Ping, port: 0, ..self }
    }

    pub const fn source_port(self, port: u16) -> Self {
        Self { source_port: Some(port), ..self }
    }

    pub const fn over(self, family: Family) -> Self {
        Self { family: Some(family), ..self }
    }

    pub const fn served_by(self, server: Address, port: u16) -> Self {
        Self { server: Some((server, port)), ..self }
    }

    pub fn each_family(self) -> impl Iterator<Item = Self> {
        [Family::V4, Family::V6]
            .into_iter()
            .filter(move |family| self.family.is_none_or(|only| only == *family))
            .map(move |family| self.over(family))
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = self.family.unwrap_or(Family::V4);
        let (from, to) = (self.from.ip(family), self.to.ip(family));
        write!(f, "{:?} from {from} to {to} port {}", self.protocol, self.port)
    }
}
