//! The three nodes, their addresses and the links between them.

use std::fmt;
use std::net::IpAddr;

use super::eventually;
use super::flow::Family;
use super::node::Node;
use super::run::{read, write};
use super::sandbox::Sandbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host,
    Outside,
    Inside,
}

/// One party, with an address in each family. Displays as both, to go in a YAML list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub v4: &'static str,
    pub v6: &'static str,
    pub place: Place,
}

pub const HOST: Address = Address::new("192.0.2.1", "2001:db8:a::1", Place::Host);
pub const CLIENT: Address = Address::new("192.0.2.10", "2001:db8:a::10", Place::Outside);
pub const OFFICE: Address = Address::new("198.51.100.7", "2001:db8:1::7", Place::Outside);
pub const STRANGER: Address = Address::new("198.51.100.200", "2001:db8:2::c8", Place::Outside);
pub const CONTAINER: Address = Address::new("203.0.113.2", "2001:db8:c::2", Place::Inside);
pub const HOST_ON_LAN: Address = Address::new("203.0.113.1", "2001:db8:c::1", Place::Host);

/// These two exist once [`Arrivals`](super::Arrivals) has added them.
pub const SECOND: Address = Address::new("192.0.2.25", "2001:db8:a::25", Place::Host);
pub const NEIGHBOUR: Address = Address::new("203.0.113.3", "2001:db8:c::3", Place::Inside);

impl Address {
    const fn new(v4: &'static str, v6: &'static str, place: Place) -> Self {
        Self { v4, v6, place }
    }

    pub fn ip(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.parse().unwrap(),
            Family::V6 => self.v6.parse().unwrap(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, \"{}\"", self.v4, self.v6)
    }
}

pub struct Network {
    pub host: Node,
    pub outside: Node,
    pub inside: Node,
}

impl Network {
    pub fn new(sandbox: Sandbox) -> Self {
        let [host, outside, inside] = [(); 3].map(|()| node(sandbox));
        assert_eq!(host.ruleset(), "", "a new namespace has no firewall");
        host.sysctl("ipv4/ip_forward", "1");
        host.sysctl("ipv6/conf/all/forwarding", "1");

        let cable = |name, index: u32, peer: &Node| {
            // The kernel delays the carrier of a veth whose two ends have the same index.
            let far = format!("peer name eth0 index {} netns {}", index + 1, peer.path());
            format!("link add {name} index {index} type veth {far}\n")
        };
        let cables = cable("eth0", 20, &outside) + &cable("lan0", 30, &inside);
        ip(&host, &[cables, link("eth0", HOST), link("lan0", HOST_ON_LAN), gateway(CLIENT)]);
        ip(&outside, &[link("eth0", CLIENT), gateway(HOST), alias(OFFICE), alias(STRANGER)]);
        ip(&inside, &[link("eth0", CONTAINER), gateway(HOST_ON_LAN)]);
        for (node, links) in [(&host, 2), (&outside, 1), (&inside, 1)] {
            eventually("the links are ready", || ready_links(node) == links);
        }
        Self { host, outside, inside }
    }

    pub fn node(&self, place: Place) -> &Node {
        match place {
            Place::Host => &self.host,
            Place::Outside => &self.outside,
            Place::Inside => &self.inside,
        }
    }
}

fn node(sandbox: Sandbox) -> Node {
    let node = Node::new(sandbox);
    node.sysctl("ipv6/conf/default/accept_dad", "0");
    node.sysctl("ipv4/ping_group_range", "0 0");
    node.sysctl("ipv4/ip_unprivileged_port_start", "0");
    // The kernel limits the rate of ICMP errors, and a refusal without one looks like a drop.
    node.sysctl("ipv4/icmp_ratemask", "0");
    node.sysctl("ipv6/icmp/ratemask", "\n");
    node
}

/// How many links have their link-local address. The kernel adds it up to a second after a link comes
/// up, and until then a router cannot look up the neighbour for a packet that it forwards.
fn ready_links(node: &Node) -> usize {
    let is_ready = |line: &&str| {
        let flags = u32::from_str_radix(line.split_whitespace().nth(4).unwrap(), 16).unwrap();
        line.starts_with("fe80") && flags & nix::libc::IFA_F_TENTATIVE == 0
    };
    node.enter(|| read("/proc/thread-self/net/if_inet6")).lines().filter(is_ready).count()
}

fn ip(node: &Node, commands: &[String]) {
    write("links", format!("link set lo up\n{}", commands.concat()));
    node.run("ip -batch links").exits(0);
}

fn link(name: &str, Address { v4, v6, .. }: Address) -> String {
    format!("addr add {v4}/24 dev {name}\naddr add {v6}/64 dev {name} nodad\nlink set {name} up\n")
}

fn gateway(Address { v4, v6, .. }: Address) -> String {
    format!("route add 0.0.0.0/0 via {v4}\nroute add ::/0 via {v6}\n")
}

fn alias(Address { v4, v6, .. }: Address) -> String {
    format!("addr add {v4}/32 dev lo\naddr add {v6}/128 dev lo\n")
}
