//! This host's addresses and sockets, and the processes that own them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;

use super::conntrack::Connection;
use crate::traffic::Family;
use crate::traffic::Protocol;

const ESTABLISHED: u8 = 1;
const UNCONNECTED: u8 = 7;
pub(super) const LISTENING: u8 = 10;

pub struct OpenSocket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    state: u8,
    pub inode: u64,
    pub user: u32,
}

impl OpenSocket {
    pub fn is_listening(&self) -> bool {
        self.state == if self.protocol == Protocol::TCP { LISTENING } else { UNCONNECTED }
    }
}

/// The address and network of every interface.
pub fn networks() -> Vec<IpNet> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| {
            IpNet::with_netmask(ip(interface.address)?, ip(interface.netmask)?).ok()
        })
        .collect()
}

/// The first address that the interface with this `name` has in `family`, link-local ones aside.
pub fn first_address(name: &str, family: Family) -> Option<IpAddr> {
    let own = nix::ifaddrs::getifaddrs().ok()?.filter(|it| it.interface_name == name);
    let is_local = |it: &IpAddr| matches!(it, IpAddr::V6(v6) if v6.is_unicast_link_local());
    own.filter_map(|it| ip(it.address)).find(|it| Family::split(*it).0 == family && !is_local(it))
}

fn ip(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address?;
    let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
    v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

pub fn list() -> Vec<OpenSocket> {
    let tables = [
        ("tcp", Protocol::TCP),
        ("tcp6", Protocol::TCP),
        ("udp", Protocol::UDP),
        ("udp6", Protocol::UDP),
    ];
    let read = |(name, protocol)| {
        // Each read makes the kernel walk its whole table of connections, so none may be a small one.
        let table = File::open(format!("/proc/self/net/{name}")).map(BufReader::new);
        let lines = table.into_iter().flat_map(|table| table.lines().map_while(Result::ok));
        lines.filter_map(move |line| parse(&line, protocol))
    };
    tables.into_iter().flat_map(read).collect()
}

/// The addresses on which programs of these names listen for TCP.
pub fn tcp_listeners(programs: &[&str]) -> Vec<SocketAddr> {
    let held = owners_named(|name| programs.contains(&name));
    let is_wanted = |socket: &OpenSocket| {
        socket.protocol == Protocol::TCP
            && socket.is_listening()
            && held.contains_key(&socket.inode)
    };
    list().into_iter().filter(is_wanted).map(|socket| socket.local).collect()
}

/// The TCP connections among `sockets`. Conntrack misses those that were idle since it was turned on.
pub fn connections(sockets: &[OpenSocket]) -> Vec<Connection> {
    let tcp = || sockets.iter().filter(|socket| socket.protocol == Protocol::TCP);
    let served: rustc_hash::FxHashSet<_> =
        tcp().filter(|socket| socket.is_listening()).map(|socket| socket.local.port()).collect();
    let connections = tcp().filter(|socket| socket.state == ESTABLISHED).map(|socket| {
        let (client, server) = if served.contains(&socket.local.port()) {
            (socket.remote, socket.local)
        } else {
            (socket.local, socket.remote)
        };
        Connection {
            protocol: Protocol::TCP,
            client,
            dialled: server,
            server,
            is_rewritten: false,
            has_new_sender: false,
            is_answered: true,
            icmp_type: None,
            control: None,
            key: Default::default(),
        }
    });
    connections.collect()
}

/// The name and id of the process that holds each socket. It takes root to see other users'.
pub fn owners() -> BTreeMap<u64, (String, u32)> {
    owners_named(|_| true)
}

fn owners_named(is_wanted: impl Fn(&str) -> bool) -> BTreeMap<u64, (String, u32)> {
    let mut owners = BTreeMap::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let name = fs::read_to_string(process.path().join("comm"))
            .unwrap_or_default()
            .trim_end()
            .escape_debug()
            .to_string();
        if !is_wanted(&name) {
            continue;
        }
        let links = fs::read_dir(process.path().join("fd"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|fd| fs::read_link(fd.path()).ok());
        for inode in links.filter_map(|link| {
            link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        }) {
            // With socket activation systemd holds it too, and is the less telling name.
            let owner = owners.entry(inode).or_insert((name.clone(), pid));
            if owner.1 == 1 {
                *owner = (name.clone(), pid);
            }
        }
    }
    owners
}

fn parse(line: &str, protocol: Protocol) -> Option<OpenSocket> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    Some(OpenSocket {
        protocol,
        local: address(local)?,
        remote: address(remote)?,
        state: u8::from_str_radix(state, 16).ok()?,
        inode: inode.parse().ok()?,
        user: user.parse().ok()?,
    })
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let bytes = hex::decode(words).ok()?;
    let bytes: Vec<_> = bytes
        .as_chunks()
        .0
        .iter()
        .flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes())
        .collect();
    Some(SocketAddr::new(from_octets(&bytes)?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// An address of whichever family has this many bytes.
pub(super) fn from_octets(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Whether iptables-legacy has tables here. Their rules cannot be read over netlink.
pub fn has_legacy_tables() -> bool {
    let loaded = |file| {
        fs::read_to_string(format!("/proc/self/net/{file}")).is_ok_and(|names| !names.is_empty())
    };
    loaded("ip_tables_names") || loaded("ip6_tables_names")
}
