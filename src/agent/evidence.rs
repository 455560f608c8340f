//! Who would notice if a staged item were approved.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::connections::Census;
use super::harvest::Harvest;
use crate::config::init::ssh_ports;
use crate::flows::{Counted, Counters, Doubt, Passed, Signs};
use crate::kernel::sockets::{self, OpenSocket};
use crate::plan::records::{Blame, Resolved};
use crate::plan::{Host, Id, Impact, Item, Kind, advice};
use crate::ruleset::Ruleset;
use crate::store::Usage;
use crate::text::at_most;
use crate::traffic::{Direction, Packet, Probe, Protocol, State, Traffic, Translated};

/// How many peers of open connections are named, without `--full`.
const MOST_PEERS: usize = 512;
/// How many items are compared with the other tables' rules.
const MOST_COMPARED: usize = 32;

/// A field that is `None` is not known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub in_use: Option<bool>,
    /// Why `in_use` is not known.
    pub unknown_because: Option<Doubt>,
    pub packets: Option<u64>,
    pub last_used: Option<Timestamp>,
    pub watched_since: Option<Timestamp>,
    /// Open connections that it admitted, or would not have.
    pub connections: Option<usize>,
    pub peers: Vec<Peer>,
    pub listeners: Vec<Listener>,
    /// The recorded flows that it would have dropped.
    pub would_drop: Option<Counted>,
    /// For a `restrict`, the rules of other tables that accept what it would cut.
    pub accepted_elsewhere: Vec<String>,
    /// The commit that asked for it.
    #[serde(flatten)]
    pub blame: Blame,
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
struct Surroundings {
    listeners: Vec<(Listener, Probe)>,
    /// The open connections that some item is about, by peer. `None` if conntrack cannot be read.
    flows: Option<Vec<(IpAddr, Vec<Probe>)>>,
}

impl Surroundings {
    fn new<'c>(impacts: &[Impact], census: impl FnOnce() -> &'c Census) -> Self {
        let concerned = Traffic::union_of(impacts.iter().map(|impact| impact.admits.clone()));
        if concerned.is_empty() {
            return Self { listeners: Vec::new(), flows: Some(Vec::new()) };
        }
        let Census { sockets, answered } = census();
        let flows = answered.as_ref().ok().map(|flows| {
            let flows = flows.iter().filter(|it| it.may_be_in(&concerned));
            flows.map(|flow| (flow.peer(), flow.probes().collect())).collect()
        });
        Self { listeners: listeners(sockets, &concerned), flows }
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
    })
    .translated(Translated::Not);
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
    pub harvest: &'a Harvest,
    /// For how long a rule's last packet counts as use.
    pub keep: Duration,
    pub others: &'a Ruleset,
    pub resolved: &'a Resolved,
    pub blame: &'a BTreeMap<Id, Blame>,
    pub now: Timestamp,
}

impl History<'_> {
    /// The evidence for each of `items`.
    pub fn evidence(&self, items: &[Item], impacts: &[Impact]) -> Vec<Evidence> {
        let take = || Census::take(self.resolved, &self.host.tables.base);
        let surroundings = Surroundings::new(impacts, || self.harvest.census.get_or_init(take));
        let passed = self
            .harvest
            .record
            .passed(&Traffic::union_of(impacts.iter().map(|it| it.stops.clone())));
        let gather = |(at, (item, impact)): (usize, (&Item, &Impact))| {
            let mut evidence = self.of(item, impact);
            evidence.look_around(&impact.admits, &surroundings);
            if item.has(Kind::Restrict) && at < MOST_COMPARED && !self.others.tables.is_empty() {
                evidence.accepted_elsewhere =
                    advice::accepted_elsewhere(self.others, &impact.closes.without_loopback());
            }
            self.weigh(&mut evidence, item, impact, &passed);
            evidence
        };
        let mut all = Vec::from_iter(items.iter().zip(impacts).enumerate().map(gather));
        // Where items close something together, only one of them may have seen its packets.
        let others = all.iter().zip(impacts).filter(|(evidence, _)| evidence.in_use != Some(false));
        let undecided = Traffic::union_of(others.map(|(_, impact)| impact.stops.clone()));
        for (evidence, impact) in all.iter_mut().zip(impacts) {
            let is_shared = impact.besides.closes_together.is_some() || impact.besides.is_share;
            if evidence.in_use == Some(false) && is_shared && impact.stops.overlaps(&undecided) {
                (evidence.in_use, evidence.unknown_because) = (None, Some(Doubt::OtherItem));
            }
        }
        all
    }

    fn of(&self, item: &Item, impact: &Impact) -> Evidence {
        let sighting = item.hand_edits().find_map(|key| self.host.state.ledger.drift.get(&key));
        let mut evidence = Evidence {
            blame: self.blame.get(&item.id).cloned().unwrap_or_default(),
            added: sighting.map(|sighting| sighting.time),
            added_by: sighting.and_then(|sighting| sighting.by.clone()),
            ..Evidence::default()
        };
        // The counters of what goes say nothing about a restriction that comes with it.
        let counters =
            impact.counters.as_ref().filter(|_| item.kind.removes() && !item.has(Kind::Restrict));
        if let Some(uses) = counters
            .and_then(|keys| keys.iter().map(|key| self.usage.of(*key)).collect::<Option<Vec<_>>>())
        {
            evidence.packets = Some(uses.iter().map(|used| used.packets).sum());
            evidence.last_used = uses.iter().filter_map(|used| used.last_used).max();
            let unshadowed = counters
                .into_iter()
                .flatten()
                .filter_map(|key| self.harvest.record.unshadowed_since(*key));
            evidence.watched_since = uses.iter().map(|used| used.since).chain(unshadowed).max();
        }
        evidence
    }

    /// Adds the recorded flows, and what all the evidence comes to.
    fn weigh(&self, evidence: &mut Evidence, item: &Item, impact: &Impact, passed: &Passed<'_>) {
        let age = |time| Duration::try_from(self.now.duration_since(time)).unwrap_or_default();
        // The recorder shows only what an item would stop, so not the use of one that only opens.
        let can_stop = !impact.stops.is_empty() || !impact.admits.is_empty();
        let watched = self.harvest.record.watched(item.id).filter(|_| can_stop);
        let closeness = watched.map(|it| it.closeness);
        let mut sightings = passed.sightings(&impact.stops, item.is_default(), closeness);
        sightings.counted = self.harvest.record.with_inherited(item.id, sightings.counted);
        let signs = Signs {
            open_connections: evidence.connections,
            counters: evidence.watched_since.map(|since| Counters {
                watched: age(since),
                has_recent_packets: evidence.last_used.is_some_and(|last| age(last) < self.keep),
                is_partial: impact.is_partial,
            }),
            sightings: &sightings,
            watched: watched.map(|it| Duration::from_secs(it.seconds)),
            stops_established: impact.stops.overlaps(&Traffic::in_states(&[State::Established])),
        };
        let in_use = signs.is_in_use();
        (evidence.in_use, evidence.unknown_because) = (in_use.ok(), in_use.err());
        evidence.watched_since = evidence.watched_since.or(watched.map(|it| it.since));
        // A watch that began in this very pass has seen nothing yet.
        let has_looked = watched.is_some_and(|it| it.since != self.now);
        evidence.would_drop = Some(sightings.counted).filter(|it| has_looked || it.packets > 0);
    }
}

impl Evidence {
    fn look_around(&mut self, admitted: &Traffic, surroundings: &Surroundings) {
        let listeners =
            surroundings.listeners.iter().filter(|(_, probe)| probe.may_be_in(admitted));
        self.listeners = listeners.map(|(listener, _)| listener.clone()).collect();

        let Some(flows) = &surroundings.flows else { return };
        let mut peers: BTreeMap<IpAddr, usize> = BTreeMap::new();
        let admitted =
            flows.iter().filter(|(_, probes)| probes.iter().any(|it| it.may_be_in(admitted)));
        admitted.for_each(|(peer, _)| *peers.entry(*peer).or_default() += 1);
        self.connections = Some(peers.values().sum());
        self.peers =
            peers.into_iter().map(|(address, connections)| Peer { address, connections }).collect();
        self.peers.sort_by_key(|peer| std::cmp::Reverse(peer.connections));
        self.peers.truncate(at_most(MOST_PEERS));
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
