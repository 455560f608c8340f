//! The connections that the kernel tracks.

use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;

use super::KernelError;
use super::socket::Socket;
use crate::ruleset::Raw;
use crate::ruleset::wire::Attrs;
use crate::ruleset::wire::abi::flag;
use crate::traffic::{Family, Protocol, STATUS_DNAT};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const ZONE: u16 = 18;
/// From SYN_RECV to CLOSE_WAIT. In the others, a TCP connection has not begun or is over.
const OPEN_TCP_STATES: std::ops::RangeInclusive<u8> = 2..=5;

/// An open connection. For ICMP, the ports are 0.
pub struct Connection {
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// What the client asked for.
    pub dialled: SocketAddr,
    /// Who answers, which differs after DNAT.
    pub server: SocketAddr,
    pub is_rewritten: bool,
    pub icmp_type: Option<u8>,
    /// What identifies it to the kernel. Empty if it is known only from its socket.
    pub(super) key: Raw,
}

pub fn list() -> Result<Vec<Connection>, KernelError> {
    let mut connections = Vec::new();
    Socket::netfilter(0)?
        .ask(GET, flag::DUMP, 0, &[], |entry| connections.extend(read(entry.attrs())))?;
    Ok(connections)
}

/// Makes the kernel forget `connections`, so that their next packets are judged as new.
pub fn forget<'a>(
    connections: impl IntoIterator<Item = &'a Connection>,
) -> Result<(), KernelError> {
    let mut socket = Socket::netfilter(0)?;
    // A request without a key would flush the whole table.
    for connection in connections.into_iter().filter(|connection| !connection.key.is_empty()) {
        match socket.ask(
            DELETE,
            flag::ACK,
            Family::split(connection.client.ip()).0 as u8,
            &connection.key,
            |_| {},
        ) {
            Ok(_) | Err(Errno::ENOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// `None` for an entry that is not an open connection.
pub fn read(attrs: Attrs<'_>) -> Option<Connection> {
    let tcp_state = attrs.nested(PROTOCOL_INFO).nested(1).u8(1);
    if tcp_state.is_some_and(|state| !OPEN_TCP_STATES.contains(&state)) {
        return None;
    }
    let transport = attrs.nested(ORIGINAL).nested(2);
    let ([client, dialled], [server, _]) =
        (ends(attrs.nested(ORIGINAL))?, ends(attrs.nested(REPLY))?);
    Some(Connection {
        protocol: Protocol(transport.u8(1)?),
        is_rewritten: attrs.u32(STATUS)? & u32::from(STATUS_DNAT) != 0,
        icmp_type: transport.u8(5).or(transport.u8(8)),
        key: attrs.keeping(|kind, _| kind == ORIGINAL || kind == ZONE),
        client,
        dialled,
        server,
    })
}

/// A tuple's source and destination.
fn ends(tuple: Attrs<'_>) -> Option<[SocketAddr; 2]> {
    let (addresses, transport) = (tuple.nested(1), tuple.nested(2));
    let end = |side: u16| {
        let v4 = addresses
            .get(1 + side)
            .and_then(|bytes| <[u8; 4]>::try_from(bytes).ok())
            .map(IpAddr::from);
        let address =
            v4.or_else(|| <[u8; 16]>::try_from(addresses.get(3 + side)?).ok().map(IpAddr::from))?;
        Some(SocketAddr::new(address, transport.u16(2 + side).unwrap_or(0)))
    };
    Some([end(0)?, end(1)?])
}
