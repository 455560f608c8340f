//! This host's routing: whom it reaches without a router, and where it sends a packet.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use nix::net::if_::if_indextoname;
use nix::sys::socket::SockProtocol;

use super::socket::Socket;
use super::sockets::from_octets;
use crate::ruleset::wire::abi::flag;
use crate::ruleset::wire::{Attrs, Writer};
use crate::ruleset::{Route, bytes};
use crate::traffic::Family;

const LIST: u16 = 26;
/// The length of an `rtmsg`, and its type for a route that leads somewhere.
const HEADER: usize = 12;
const UNICAST: u8 = 1;
const LOCAL: u8 = 2;

const DESTINATION: u16 = 1;
const INTERFACE: u16 = 4;
const GATEWAY: u16 = 5;
const SENDER: u16 = 7;
const MULTIPATH: u16 = 9;
/// A gateway of the other family.
const VIA: u16 = 18;

/// The gateways, and the networks that are routed straight onto a link.
///
/// Addresses alone do not show these: DHCPv6 gives a /128, and many clouds give a /32.
pub fn neighbours() -> nix::Result<BTreeSet<IpNet>> {
    let mut neighbours = BTreeSet::new();
    Socket::open(SockProtocol::NetlinkRoute, 0)?.ask_raw(
        LIST,
        flag::DUMP,
        &[0; HEADER],
        |route| neighbours.extend(neighbours_by(route.payload)),
    )?;
    Ok(neighbours)
}

/// Where a packet for `address` goes, and with which of this host's addresses as its sender.
pub fn to(address: IpAddr) -> Option<(Route, Option<IpAddr>)> {
    let (family, number) = Family::split(address);
    let mut request = vec![0; HEADER];
    request[..2].copy_from_slice(&[family as u8, 8 * family.address_bytes() as u8]);
    request.extend_from_slice(&Writer::attrs(|out| {
        out.put(DESTINATION, &bytes(number, family.address_bytes()))
    }));
    let mut found = None;
    let mut socket = Socket::open(SockProtocol::NetlinkRoute, 0).ok()?;
    socket.ask_raw(LIST, 0, &request, |answer| found = route(answer.payload)).ok()?;
    found
}

fn route(message: &[u8]) -> Option<(Route, Option<IpAddr>)> {
    let (&[.., kind, _, _, _, _], attrs) = message.split_first_chunk::<HEADER>()?;
    let index = u32::from_ne_bytes(Attrs(attrs).get(INTERFACE)?.try_into().ok()?);
    let route = match kind {
        LOCAL => Route::Local,
        _ => Route::OutOf(if_indextoname(index).ok()?.into_string().ok()?),
    };
    Some((route, Attrs(attrs).get(SENDER).and_then(from_octets)))
}

/// Whether some interface forwards the packets of `family`. If that cannot be read, it is taken to.
pub fn is_forwarded(family: Family) -> bool {
    let is_on = |path: PathBuf| {
        fs::read_to_string(path.join("forwarding")).map_or(true, |it| it.trim() != "0")
    };
    let Ok(interfaces) = fs::read_dir(format!("/proc/sys/net/{family}/conf")) else { return true };
    // IPv6 goes by `all` alone.
    let counts = |path: &PathBuf| {
        if family == Family::V4 { !path.ends_with("default") } else { path.ends_with("all") }
    };
    interfaces.flatten().map(|entry| entry.path()).filter(counts).any(is_on)
}

fn neighbours_by(route: &[u8]) -> Vec<IpNet> {
    let Some((&[_, prefix_len, _, _, _, _, _, UNICAST, ..], attrs)) =
        route.split_first_chunk::<HEADER>()
    else {
        return Vec::new();
    };
    let attrs = Attrs(attrs);
    // An `rtnexthop` is framed like an attribute, and has an interface's index before its own.
    let hops = attrs.nested(MULTIPATH).filter_map(|(_, hop)| hop.get(4..).map(Attrs));
    let gateways: Vec<_> = hops.chain([attrs]).filter_map(gateway).map(IpNet::from).collect();
    if !gateways.is_empty() {
        return gateways;
    }
    let destination = attrs.get(DESTINATION).and_then(from_octets);
    Vec::from_iter(
        destination.and_then(|first| IpNet::new(first, prefix_len).ok()).filter(is_a_link),
    )
}

/// A wider route with no gateway is a tunnel's way to the internet.
fn is_a_link(network: &IpNet) -> bool {
    network.prefix_len() >= if network.addr().is_ipv4() { 16 } else { 48 }
}

fn gateway(hop: Attrs<'_>) -> Option<IpAddr> {
    from_octets(hop.get(GATEWAY).or_else(|| hop.get(VIA)?.get(2..))?)
}

/// Whether some interface takes packets for 127.0.0.0/8, or that cannot be told.
pub fn is_loopback_routed() -> bool {
    let is_set = |entry: fs::DirEntry| {
        fs::read_to_string(entry.path().join("route_localnet")).map_or(true, |it| it.trim() != "0")
    };
    fs::read_dir("/proc/sys/net/ipv4/conf").map_or(true, |entries| entries.flatten().any(is_set))
}
