//! Who would notice if a staged item were approved.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::connections::{self, Flow};
use crate::config::init::ssh_ports;
use crate::kernel::sockets::{self, OpenSocket};
use crate::plan::{Host, Impact, Item, Kind, advice};
use crate::ruleset::Ruleset;
use crate::ruleset::tally::Counted;
use crate::store::Usage;
use crate::traffic::{Direction, Packet, Probe, Protocol, Traffic};

/// A rule that has matched a packet this recently is in use.
const RECENT: SignedDuration = SignedDuration::from_hours(24);
const MAIN_PEERS: usize = 5;
/// How many items are compared with the other tables' rules.
const MOST_COMPARED: usize = 32;

/// A field that is `None` is not known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub in_use: Option<bool>,
    pub packets: Option<u64>,
    pub last_used: Option<Timestamp>,
    pub watched_since: Option<Timestamp>,
    /// Open connections that it admitted, or would not have.
    pub connections: Option<usize>,
    pub peers: Vec<Peer>,
    pub listeners: Vec<Listener>,
    /// For a `restrict`, what its count-only rule has seen.
    pub would_drop: Option<Counted>,
    /// For a `restrict`, the rules of other tables that accept what it would cut.
    pub accepted_elsewhere: Vec<String>,
    /// The commit with which it was first staged.
    pub commit: Option<String>,
    /// For a hand edit, when it was first seen, and the process that made it.
    pub added: Option<Timestamp>,
    pub added_by: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub address: IpAddr,
    pub connections: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listener {
    pub protocol: String,
    pub address: IpAddr,
    pub port: u16,
    pub ssh: bool,
    pub process: Option<String>,
    pub pid: Option<u32>,
    pub inode: u64,
}

/// What is going on at this moment.
pub struct Surroundings {
    listeners: Vec<(Listener, Probe)>,
    /// The open connections that some item is about. `None` if conntrack cannot be read.
    flows: Option<Vec<(Flow, Probe)>>,
}

impl Surroundings {
    pub fn new(impacts: &[Impact]) -> Self {
        let concerned = Traffic::union_of(impacts.iter().map(|impact| impact.admits.clone()));
        if concerned.is_empty() {
            return Self { listeners: Vec::new(), flows: Some(Vec::new()) };
        }
        let open = sockets::list();
        let flows = connections::list(&open).ok().map(|flows| {
            let probed = flows.into_iter().map(|flow| (flow.probe(), flow));
            probed
                .filter(|(probe, _)| probe.may_be_in(&concerned))
                .map(|(probe, flow)| (flow, probe))
                .collect()
        });
        let listeners = listeners(&open, &concerned);
        Self { listeners, flows }
    }
}

/// What reaches each service that listens on this host, SSH aside.
pub fn services() -> Vec<Probe> {
    let all = listeners(&sockets::list(), &Traffic::EVERYTHING).into_iter();
    all.filter(|(listener, _)| !listener.ssh).map(|(_, probe)| probe).collect()
}

/// Those of the `open` sockets that some of `traffic` reaches from another host, SSH first.
fn listeners(open: &[OpenSocket], traffic: &Traffic) -> Vec<(Listener, Probe)> {
    let reachable =
        open.iter().filter(|socket| socket.is_listening() && !socket.local.ip().is_loopback());
    let mut listeners: Vec<_> =
        reachable.map(listener).filter(|(_, probe)| probe.may_be_in(traffic)).collect();
    let ssh = if listeners.is_empty() { Vec::new() } else { ssh_ports(sockets::tcp_listeners) };
    for (listener, _) in &mut listeners {
        listener.ssh = listener.protocol == "tcp" && ssh.contains(&listener.port);
    }
    listeners.sort_by_key(|(listener, _)| (!listener.ssh, listener.port));
    listeners
}

fn listener(socket: &OpenSocket) -> (Listener, Probe) {
    let (address, port) = (socket.local.ip(), socket.local.port());
    // A socket on `::` takes IPv4 too.
    let (to, ipv6) = (
        Some(address).filter(|address| !address.is_unspecified()),
        address.is_ipv4().then_some(false),
    );
    let probe = Probe::new(&Packet {
        to,
        ipv6,
        port: Some(port),
        ..Packet::new(Direction::Inbound, socket.protocol)
    });
    (
        Listener {
            protocol: socket.protocol.to_string(),
            address,
            port,
            ssh: false,
            process: None,
            pid: None,
            inode: socket.inode,
        },
        probe,
    )
}

/// What the pass knows of the host's past, and of its other tables.
pub(super) struct History<'a> {
    pub host: &'a Host,
    pub usage: &'a Usage,
    pub others: &'a Ruleset,
    pub now: Timestamp,
}

impl History<'_> {
    /// The evidence for each of `items`.
    pub fn evidence(&self, items: &[Item], impacts: &[Impact]) -> Vec<Evidence> {
        let surroundings = Surroundings::new(impacts);
        let gather = |(at, (item, impact)): (usize, (&Item, &Impact))| {
            let mut evidence = self.of(item, impact);
            evidence.look_around(&impact.admits, &surroundings);
            if item.has(Kind::Restrict) && at < MOST_COMPARED {
                evidence.accepted_elsewhere =
                    advice::accepted_elsewhere(self.others, &impact.closes.without_loopback());
            }
            evidence.in_use = evidence.is_in_use(item, impact, self.now);
            evidence
        };
        items.iter().zip(impacts).enumerate().map(gather).collect()
    }

    fn of(&self, item: &Item, impact: &Impact) -> Evidence {
        let staged = self.host.state.staged.get(&item.id);
        let sighting = item.hand_edits().find_map(|key| self.host.state.ledger.drift.get(&key));
        let mut evidence = Evidence {
            commit: staged
                .and_then(|staged| staged.commit.clone())
                .filter(|_| item.kind.is_from_source()),
            added: sighting.map(|sighting| sighting.time),
            added_by: sighting.and_then(|sighting| sighting.by.clone()),
            // Counting that began in this very pass has seen nothing yet.
            would_drop: self
                .host
                .tables
                .layout
                .counted(item.id)
                .filter(|_| staged.is_none_or(|staged| staged.since != self.now)),
            ..Evidence::default()
        };
        let counters = impact.counters.as_ref().filter(|_| item.kind.removes());
        if let Some(uses) = counters
            .and_then(|keys| keys.iter().map(|key| self.usage.of(*key)).collect::<Option<Vec<_>>>())
        {
            evidence.packets = Some(uses.iter().map(|used| used.packets).sum());
            evidence.last_used = uses.iter().filter_map(|used| used.last_used).max();
            evidence.watched_since = uses.iter().map(|used| used.since).max();
        } else if evidence.would_drop.is_some() {
            evidence.watched_since = staged.map(|staged| staged.since);
        }
        evidence
    }
}

impl Evidence {
    fn look_around(&mut self, admitted: &Traffic, surroundings: &Surroundings) {
        let listeners =
            surroundings.listeners.iter().filter(|(_, probe)| probe.may_be_in(admitted));
        self.listeners = listeners.map(|(listener, _)| listener.clone()).collect();

        let Some(flows) = &surroundings.flows else { return };
        let mut peers: BTreeMap<IpAddr, usize> = BTreeMap::new();
        flows
            .iter()
            .filter(|(_, probe)| probe.may_be_in(admitted))
            .for_each(|(flow, _)| *peers.entry(flow.peer()).or_default() += 1);
        self.connections = Some(peers.values().sum());
        self.peers =
            peers.into_iter().map(|(address, connections)| Peer { address, connections }).collect();
        self.peers.sort_by_key(|peer| std::cmp::Reverse(peer.connections));
        self.peers.truncate(MAIN_PEERS);
    }

    /// An item counts as unused only if a counter has been watching it.
    fn is_in_use(&self, item: &Item, impact: &Impact, now: Timestamp) -> Option<bool> {
        let would_drop = self.would_drop.as_ref().map(|counted| counted.packets > 0);
        if self.connections.is_some_and(|open| open > 0) || would_drop == Some(true) {
            return Some(true);
        }
        let is_recent = self
            .packets
            .map(|_| self.last_used.is_some_and(|last| now.duration_since(last) < RECENT));
        match (item.kind, is_recent) {
            (Kind::Restrict, _) => would_drop,
            // The packets may all belong to the part of the rule that stays.
            (_, Some(true)) if impact.is_partial => None,
            _ => is_recent,
        }
        .filter(|in_use| *in_use || self.connections.is_some())
    }

    /// Whether approving it would cut off SSH.
    pub fn cuts_ssh(&self) -> bool {
        self.listeners.iter().any(|listener| listener.ssh)
    }

    /// The daemon cannot see other users' processes, so the command that shows the report does this.
    pub fn name_listeners<'a>(all: impl Iterator<Item = &'a mut Self>) {
        let mut listeners: Vec<_> = all.flat_map(|evidence| &mut evidence.listeners).collect();
        let owners = if listeners.is_empty() { BTreeMap::new() } else { sockets::owners() };
        for listener in &mut listeners {
            (listener.process, listener.pid) = owners.get(&listener.inode).cloned().unzip();
            listener.ssh |= listener.protocol == Protocol::TCP.to_string()
                && listener.process.as_deref() == Some("sshd");
        }
    }
}
