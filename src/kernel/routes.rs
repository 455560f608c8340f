//! Whom this host reaches without a router, by its routing tables.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use nix::sys::socket::SockProtocol;

use super::socket::Socket;
use super::sockets::from_octets;
use crate::ruleset::wire::Attrs;
use crate::ruleset::wire::abi::flag;

const LIST: u16 = 26;
/// The length of an `rtmsg`, and its type for a route that leads somewhere.
const HEADER: usize = 12;
const UNICAST: u8 = 1;

const DESTINATION: u16 = 1;
const GATEWAY: u16 = 5;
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
