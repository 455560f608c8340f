//! The connections that the kernel tracks.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::KernelError;
use super::socket::Socket;
use crate::ruleset::Raw;
use crate::ruleset::wire::abi::flag;
use crate::ruleset::wire::{Attrs, Writer};
use crate::traffic::{Family, Protocol, STATUS_DNAT};

const CREATE: u16 = 0x100;
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const MASTER: u16 = 14;
const ZONE: u16 = 18;
const HAS_SEEN_REPLY: u32 = 0x2;
/// The status of a confirmed entry that has seen a reply, and that the kernel does not evict.
const IN_USE: u32 = 0x2 | 0x4 | 0x8;
const TCP_ESTABLISHED: u8 = 3;
/// The TCP flags for selective acknowledgements, and for windows that are not to be checked.
const LIBERAL: u8 = 0x2 | 0x8;
/// From SYN_RECV to CLOSE_WAIT. In the others, a TCP connection has not begun or is over.
const OPEN_TCP_STATES: std::ops::RangeInclusive<u8> = 2..=5;

/// An open connection. For ICMP, the ports are 0.
#[derive(Clone)]
pub struct Connection {
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// What the client asked for.
    pub dialled: SocketAddr,
    /// Who answers, which differs after DNAT.
    pub server: SocketAddr,
    pub is_rewritten: bool,
    /// Whether the server sees another sender than the client.
    pub has_new_sender: bool,
    /// Whether the server has replied and, for TCP, the handshake is over. A scan leaves many that are not.
    pub is_answered: bool,
    pub icmp_type: Option<u8>,
    /// If a helper has let it in, the protocol, client and dialled address of the connection that announced it.
    pub control: Option<(Protocol, [SocketAddr; 2])>,
    /// What identifies it to the kernel. Empty if it is known only from its socket.
    pub(super) key: Raw,
}

impl Connection {
    /// The connection that the rules have decided on: this one or, for a transfer, the one that announced it.
    pub fn as_judged(&self) -> Self {
        let Some((protocol, [client, dialled])) = self.control else { return self.clone() };
        // DNAT sends a transfer to where it has sent the control connection.
        let is_rewritten = self.is_rewritten && dialled.ip() == self.dialled.ip();
        let server = SocketAddr::new(
            if is_rewritten { self.server.ip() } else { dialled.ip() },
            dialled.port(),
        );
        Self { protocol, client, dialled, server, is_rewritten, ..self.clone() }
    }
}

/// How full the kernel's table of connections is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Occupancy {
    pub entries: u64,
    pub limit: u64,
}

impl Occupancy {
    /// A limit of 0 means none.
    pub fn is_at_least(self, percent: u64) -> bool {
        self.limit > 0 && self.entries * 100 >= self.limit * percent
    }
}

/// `None` if conntrack is not loaded.
pub fn occupancy() -> Option<Occupancy> {
    Some(Occupancy { entries: setting("count")?, limit: setting("max")? })
}

fn setting<T: FromStr>(name: &str) -> Option<T> {
    let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn list() -> Result<Vec<Connection>, KernelError> {
    let mut connections = Vec::new();
    Socket::netfilter(0)?
        .ask(GET, flag::DUMP, 0, &[], |entry| connections.extend(read(entry.attrs())))?;
    Ok(connections)
}

/// Enters TCP `connections` as established, at most `room` of those that the kernel does not know.
/// Says whether that was all of them.
pub fn track(connections: &[Connection], mut room: u64) -> Result<bool, KernelError> {
    let mut socket = Socket::netfilter(0)?;
    let seconds = setting("tcp_timeout_established").unwrap_or(5 * 24 * 3600);
    for &Connection { client, server, .. } in connections {
        if room == 0 {
            return Ok(false);
        }
        let entry = Writer::attrs(|out| {
            out.nest(ORIGINAL, |out| write_tuple(out, [client, server]));
            out.nest(REPLY, |out| write_tuple(out, [server, client]));
            out.u32(STATUS, IN_USE);
            out.u32(TIMEOUT, seconds);
            out.nest(PROTOCOL_INFO, |out| out.nest(1, write_established));
        });
        let (flags, family) =
            (flag::ACK | flag::CREATE | flag::EXCLUSIVE, Family::split(client.ip()).0);
        match socket.ask(CREATE, flags, family as u8, &entry, |_| {}) {
            Ok(_) => room -= 1,
            Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(true)
}

/// The inverse of [`ends`], for TCP.
fn write_tuple(out: &mut Writer, ends: [SocketAddr; 2]) {
    out.nest(1, |out| {
        for (side, end) in (0..).zip(ends) {
            match end.ip() {
                IpAddr::V4(v4) => out.put(1 + side, &v4.octets()),
                IpAddr::V6(v6) => out.put(3 + side, &v6.octets()),
            }
        }
    });
    out.nest(2, |out| {
        out.put(1, &[Protocol::TCP.0]);
        (2..).zip(ends).for_each(|(kind, end)| out.put(kind, &end.port().to_be_bytes()));
    });
}

/// The handshake was not seen, so the windows of both directions are unknown.
fn write_established(out: &mut Writer) {
    out.put(1, &[TCP_ESTABLISHED]);
    [4, 5].into_iter().for_each(|direction| out.put(direction, &[LIBERAL, LIBERAL]));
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
    let ([client, dialled], [server, sender]) =
        (ends(attrs.nested(ORIGINAL))?, ends(attrs.nested(REPLY))?);
    Some(Connection {
        protocol: Protocol(transport.u8(1)?),
        is_rewritten: attrs.u32(STATUS)? & u32::from(STATUS_DNAT) != 0,
        has_new_sender: sender.ip() != client.ip(),
        is_answered: attrs.u32(STATUS)? & HAS_SEEN_REPLY != 0
            && tcp_state.is_none_or(|state| state >= TCP_ESTABLISHED),
        icmp_type: transport.u8(5).or(transport.u8(8)),
        control: attrs.nested(MASTER).nested(2).u8(1).map(Protocol).zip(ends(attrs.nested(MASTER))),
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
