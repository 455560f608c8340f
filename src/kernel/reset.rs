//! Resetting this host's end of TCP connections.
//!
//! Asked for a connection that has no socket, the kernel finds the one that listens on its port, and
//! would destroy that. So a socket is named only by the cookie with which a dump has just listed it.

use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;
use nix::sys::socket::SockProtocol;
use rustc_hash::FxHashSet;

use super::socket::Socket;
use super::sockets::LISTENING;
use crate::ruleset::wire::abi::flag;
use crate::traffic::{Family, Protocol};

const LIST: u16 = 20;
const DESTROY: u16 = 21;

/// The local and the remote end of a connection.
pub type Ends = (SocketAddr, SocketAddr);

/// An `inet_diag_sockid`: two ports, two addresses, an interface and the cookie.
type SocketId = [u8; 48];

/// Resets those of `connections` that have a socket. Otherwise its next packet could bring one back.
pub fn reset(connections: &FxHashSet<Ends>) -> nix::Result<()> {
    let mut socket = Socket::open(SockProtocol::NetlinkSockDiag, 0)?;
    for family in Family::ALL {
        let mut found = Vec::new();
        socket.ask_raw(LIST, flag::DUMP, &request(family, &[0; 48]), |answer| {
            // An `inet_diag_msg` has four bytes before the id.
            let id = answer.payload.get(4..).and_then(<[u8]>::first_chunk).copied();
            found
                .extend(id.filter(|id| ends(family, id).is_some_and(|e| connections.contains(&e))));
        })?;
        for id in found {
            match socket.ask_raw(DESTROY, flag::ACK, &request(family, &id), |_| {}) {
                Ok(_) | Err(Errno::ENOENT | Errno::ESTALE) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
    Ok(())
}

/// An `inet_diag_req_v2` for TCP sockets in any state but listening.
fn request(family: Family, id: &SocketId) -> Vec<u8> {
    let states = !(1u32 << LISTENING);
    [&[family as u8, Protocol::TCP.0, 0, 0][..], &states.to_ne_bytes(), id].concat()
}

fn ends(family: Family, id: &SocketId) -> Option<Ends> {
    let end = |port_at: usize, address_at: usize| {
        let address = match family {
            Family::V4 => IpAddr::from(*id[address_at..].first_chunk::<4>()?),
            Family::V6 => IpAddr::from(*id[address_at..].first_chunk::<16>()?),
        };
        let port = u16::from_be_bytes(*id[port_at..].first_chunk()?);
        Some(SocketAddr::new(address.to_canonical(), port))
    };
    end(0, 4).zip(end(2, 20))
}
