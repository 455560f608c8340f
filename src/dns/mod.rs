//! What this host's resolvers tell its programs, read from copies of their packets.
//!
//! A reply counts only if it answers a query that this host has sent to one of its own resolvers: from
//! that server, to that socket, with that id and that question, and only once.

mod lookups;
mod message;
mod reassembly;
mod recent;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
pub use lookups::Lookups;
pub use message::Reply;

use message::Question;
use reassembly::Reassembly;
use recent::Recent;

/// Queries that are never answered, and connections that never close, must not use up the memory.
const MOST_QUERIES: usize = 8192;
const MOST_STREAMS: usize = 64;

/// Which way a packet went.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Way {
    Sent,
    Received,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Connection {
    client: (IpAddr, u16),
    server: IpAddr,
    is_tcp: bool,
}

pub struct Exchanges {
    unanswered: Recent<(Connection, Question), ()>,
    streams: Recent<(Connection, Way), Reassembly>,
}

impl Default for Exchanges {
    fn default() -> Self {
        Self { unanswered: Recent::new(MOST_QUERIES), streams: Recent::new(MOST_STREAMS) }
    }
}

impl Exchanges {
    /// Reads one IP packet, and gives the replies that it completes.
    pub fn read(&mut self, way: Way, packet: &[u8], resolvers: &[IpAddr]) -> Vec<Reply> {
        let Ok(SlicedPacket { net: Some(net), transport: Some(transport), .. }) =
            SlicedPacket::from_ip(packet)
        else {
            return Vec::new();
        };
        let Some(connection) =
            Connection::of(way, &net, &transport).filter(|it| resolvers.contains(&it.server))
        else {
            return Vec::new();
        };
        let messages = match &transport {
            TransportSlice::Tcp(segment) => {
                let mut stream = self.streams.remove(&(connection, way)).unwrap_or_default();
                let messages = stream.read(segment);
                if !segment.fin() && !segment.rst() {
                    self.streams.insert((connection, way), stream);
                }
                messages
            }
            TransportSlice::Udp(datagram) => vec![datagram.payload().into()],
            _ => Vec::new(),
        };
        messages.iter().filter_map(|message| self.message(way, connection, message)).collect()
    }

    fn message(&mut self, way: Way, connection: Connection, bytes: &[u8]) -> Option<Reply> {
        if way == Way::Sent {
            self.unanswered.insert((connection, message::query(bytes)?), ());
            return None;
        }
        let (question, reply) = message::reply(bytes)?;
        self.unanswered.remove(&(connection, question))?;
        Some(reply).filter(|reply| !reply.addresses.is_empty())
    }
}

impl Connection {
    fn of(way: Way, net: &NetSlice<'_>, transport: &TransportSlice<'_>) -> Option<Self> {
        let (from, to): (IpAddr, IpAddr) = match net {
            NetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
            NetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
            _ => return None,
        };
        let (source_port, port, is_tcp) = match transport {
            TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port(), false),
            TransportSlice::Tcp(tcp) => (tcp.source_port(), tcp.destination_port(), true),
            _ => return None,
        };
        Some(match way {
            Way::Sent => Self { client: (from, source_port), server: to, is_tcp },
            Way::Received => Self { client: (to, port), server: from, is_tcp },
        })
    }
}
