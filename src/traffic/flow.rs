//! A flow: the connections that have the same two addresses and the same service.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Direction, Packet, PeerNames, Probe, Protocol, State};

/// What is `None` does not apply to the protocol, or was lost when the recorder overflowed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Flow {
    pub direction: Direction,
    pub kind: FlowKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub icmp_type: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<IpAddr>,
    /// Where it arrives or, if outbound, where it leaves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// The ids of the socket that has sent an outbound flow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<u32>,
    /// As they were when it was recorded.
    #[serde(default, skip_serializing_if = "PeerNames::is_empty")]
    pub names: PeerNames,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlowKind {
    Connection,
    /// To a TCP or UDP port of this host where nothing was listening.
    Probe,
    /// Packets that conntrack could not fit into any connection.
    Invalid,
}

impl Flow {
    pub fn new(direction: Direction, kind: FlowKind) -> Self {
        let (protocol, port, icmp_type, from, to, interface, user, group, names) =
            Default::default();
        Self { direction, kind, protocol, port, icmp_type, from, to, interface, user, group, names }
    }

    /// The other party. For what is forwarded, that is the client.
    pub fn peer(&self) -> Option<IpAddr> {
        if self.direction == Direction::Outbound { self.to } else { self.from }
    }

    pub fn peer_names(&self) -> &[String] {
        if self.direction == Direction::Outbound { &self.names.to } else { &self.names.from }
    }

    pub fn with_peer(self, peer: Option<IpAddr>) -> Self {
        match self.direction {
            Direction::Outbound => Self { to: peer, ..self },
            _ => Self { from: peer, ..self },
        }
    }

    /// Whether nothing about it was lost.
    pub fn is_whole(&self) -> bool {
        self.protocol.is_some() && self.from.is_some() && self.to.is_some()
    }

    /// `tcp 5432`, `icmp type 8`, `vrrp`.
    pub fn service(&self) -> String {
        match (self.protocol, self.port, self.icmp_type) {
            (Some(protocol), Some(port), _) => format!("{protocol} {port}"),
            (Some(protocol), _, Some(kind)) => format!("{protocol} type {kind}"),
            (Some(protocol), ..) if !protocol.has_ports() => protocol.to_string(),
            (Some(protocol), ..) => format!("{protocol}, unlisted ports"),
            (None, ..) => "unlisted ports".into(),
        }
    }

    /// Its first packet, or for invalid packets any of them.
    pub fn probe(&self) -> Probe {
        let probe = Probe::new(&Packet {
            from: self.from,
            to: self.to,
            port: self.port,
            icmp_type: self.icmp_type,
            interface: self.interface.clone(),
            user: self.user.map(|id| id.to_string()),
            group: self.group.map(|id| id.to_string()),
            names: self.names.clone(),
            ..Packet::new(self.direction, self.protocol.unwrap_or(Protocol::TCP))
        });
        let probe = if self.protocol.is_some() { probe } else { probe.of_any_protocol() };
        if self.kind == FlowKind::Invalid { probe.in_state(State::Invalid) } else { probe }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.direction, self.service())?;
        let preposition = if self.direction == Direction::Outbound { "to" } else { "from" };
        self.peer().map_or(Ok(()), |peer| write!(f, " {preposition} {peer}"))
    }
}

impl From<&Packet> for Flow {
    fn from(packet: &Packet) -> Self {
        let Packet { direction, protocol, from, to, port, icmp_type, ref interface, .. } = *packet;
        let (protocol, interface) = (Some(protocol), interface.clone());
        Self {
            direction,
            kind: FlowKind::Connection,
            protocol,
            port,
            icmp_type,
            from,
            to,
            interface,
            user: packet.user.as_ref().and_then(|id| id.parse().ok()),
            group: packet.group.as_ref().and_then(|id| id.parse().ok()),
            names: packet.names.clone(),
        }
    }
}
