//! `learn`: from the flows that a default drops, or would, to a source file that allows them.

mod groups;
mod names;
mod peers;
mod scanners;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use super::{Count, Fates, Fit, Row, Verdict};
use crate::policy::{Policy, Service, hosts};
use crate::traffic::{Direction, Flow, FlowKind, Protocol};
use scanners::Scanners;

/// The most peers, or ports, that one rule lists.
pub const MOST_LISTED: usize = 32;
/// From here on, the kernel picks the ports of clients' own sockets.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The host, as `learn` finds it.
pub struct Host<'a> {
    pub name: &'a str,
    pub policy: &'a Policy,
    /// The services that the source defines.
    pub services: &'a BTreeMap<String, Vec<Service>>,
    /// Judges by the rules that the source asks for.
    pub source: &'a Fates,
    pub inventory: &'a [&'a hosts::Host],
    /// The source's sets that hold only host names, with those.
    pub name_sets: BTreeMap<String, BTreeSet<String>>,
    pub user_name: &'a dyn Fn(u32) -> String,
    /// The names that the source's rules and sets have, on any host.
    pub taken: BTreeSet<String>,
    /// For a flow, the process at this host's end. `Some(None)` is a socket whose owner is not known.
    pub process: &'a dyn Fn(&Flow) -> Option<Option<String>>,
    pub since: Option<Timestamp>,
    pub now: Timestamp,
}

#[derive(Serialize)]
pub struct Lesson {
    pub source: String,
    pub left_out: Vec<Omission>,
    #[serde(skip)]
    pub rules: usize,
}

/// Flows that the file does not allow, all for one reason.
#[derive(Serialize)]
pub struct Omission {
    pub reason: String,
    pub flows: usize,
    pub packets: u64,
    /// The first few of their services and peers.
    pub examples: Vec<String>,
}

/// A protocol with its port or its ICMP type. A ping is ICMP's, whatever its family.
type Endpoint = (Protocol, Option<u16>);
const PING: Endpoint = (Protocol::ICMP, Some(8));

/// All that one service was used by.
#[derive(Clone, Default)]
struct Use {
    peers: BTreeSet<IpAddr>,
    /// The servers of outbound flows that were looked up, each with its names.
    named: BTreeMap<IpAddr, BTreeSet<String>>,
    users: BTreeSet<u32>,
    /// For forwarded flows, the servers.
    servers: BTreeSet<IpAddr>,
    count: Option<Count>,
    verdicts: BTreeSet<Verdict>,
    processes: BTreeSet<String>,
    /// Whether it is not known that anything takes these packets.
    is_unheard: bool,
}

impl Lesson {
    /// For the chosen `rows`. Scanners are known from `all` of them.
    pub fn new(rows: &[Row], all: &[Row], host: &Host<'_>) -> Self {
        let scanners = Scanners::among(all);
        let mut uses: BTreeMap<(Direction, Endpoint), Use> = BTreeMap::new();
        let (mut omitted, mut unnamed) = (Omitted::default(), Vec::new());
        for row in rows.iter().filter(|row| host.lacks_a_rule_for(&row.flow)) {
            match (host.objection(row, &scanners), endpoint(&row.flow), row.flow.peer()) {
                (Some(reason), ..) => omitted.add(reason, row),
                (None, Some(endpoint), Some(peer)) => {
                    uses.entry((row.flow.direction, endpoint)).or_default().add(row, peer, host)
                }
                (None, ..) => unnamed.push(row),
            }
        }
        for row in unnamed {
            let known = endpoint(&row.flow).and_then(|it| uses.get_mut(&(row.flow.direction, it)));
            match known.filter(|known| known.peers.len() > MOST_LISTED) {
                Some(known) => known.count.iter_mut().for_each(|count| count.absorb(row.count)),
                None => {
                    omitted.add("the record overflowed, so their peers are not known".into(), row)
                }
            }
        }
        // An answer that is too long for UDP makes the resolver ask again over TCP, which is rare
        // enough to have gone unseen.
        let dns = |protocol| (Direction::Outbound, (protocol, Some(53)));
        if let Some(over_udp) = uses.get(&dns(Protocol::UDP)).map(|it| it.peers.clone()) {
            uses.entry(dns(Protocol::TCP)).or_default().peers.extend(over_udp);
        }
        write::lesson(uses, omitted, host, &scanners)
    }
}

impl Host<'_> {
    /// If only a deny rule makes its fate unclear, a flow has its allow rule already.
    fn lacks_a_rule_for(&self, flow: &Flow) -> bool {
        match self.source.drops(flow) {
            Fit::Inside => true,
            Fit::Maybe => self.source.deny_of(flow, Fit::Maybe).is_none(),
            Fit::UnderLoad | Fit::Outside => false,
        }
    }

    /// Why `row` is not to be allowed, if there is a reason.
    fn objection(&self, row: &Row, scanners: &Scanners) -> Option<String> {
        let flow = &row.flow;
        // A client's UDP socket takes packets from anyone, for as long as it happens to be open.
        let was_a_client = flow.direction == Direction::Inbound
            && flow.port.is_some_and(|port| port >= FIRST_EPHEMERAL_PORT)
            && (self.process)(flow).is_none();
        if flow.kind == FlowKind::Invalid {
            return Some(
                "conntrack calls them invalid; if routing is one-way, see `defaults.invalid`"
                    .into(),
            );
        }
        if flow.kind == FlowKind::Probe || was_a_client || flow.port == Some(0) {
            return Some("nothing listens there".into());
        }
        let deny = self.source.deny_of(flow, Fit::Inside);
        if let Some(rule) = deny.or(row.was_denied.then_some(&row.rule)) {
            return Some(format!("a deny rule stops them: {rule}"));
        }
        scanners.explains(row).then(|| "their senders are scanners".into())
    }
}

impl Use {
    fn add(&mut self, row: &Row, peer: IpAddr, host: &Host<'_>) {
        let flow = &row.flow;
        let names = BTreeSet::from_iter(flow.peer_names().iter().cloned());
        // A resolver that was allowed only by its name could never be asked for that name.
        let is_named =
            flow.direction == Direction::Outbound && flow.port != Some(53) && !names.is_empty();
        self.absorb(Self {
            peers: [peer].into(),
            named: is_named.then_some((peer, names)).into_iter().collect(),
            users: flow.user.into_iter().collect(),
            servers: flow.to.filter(|_| flow.direction == Direction::Forward).into_iter().collect(),
            count: Some(row.count),
            verdicts: [row.verdict].into(),
            is_unheard: may_be_a_probe(flow),
            processes: (host.process)(flow).flatten().into_iter().collect(),
        });
    }

    fn absorb(&mut self, other: Self) {
        self.peers.extend(other.peers);
        other
            .named
            .into_iter()
            .for_each(|(peer, names)| self.named.entry(peer).or_default().extend(names));
        self.users.extend(other.users);
        self.servers.extend(other.servers);
        self.verdicts.extend(other.verdicts);
        self.processes.extend(other.processes);
        self.is_unheard |= other.is_unheard;
        match (&mut self.count, other.count) {
            (Some(count), Some(more)) => count.absorb(more),
            (count, more) => *count = count.or(more),
        }
    }
}

/// Whether the recorder has taken `flow` for a connection without knowing that something listens.
fn may_be_a_probe(flow: &Flow) -> bool {
    let is_known = |protocol: Protocol| {
        [Protocol::TCP, Protocol::UDP].contains(&protocol) || protocol.is_icmp()
    };
    flow.kind == FlowKind::Connection
        && match flow.direction {
            Direction::Inbound => flow.protocol.is_some_and(|protocol| !is_known(protocol)),
            Direction::Forward => true,
            Direction::Outbound | Direction::Published => false,
        }
}

/// `None` if the record has lost the flow's service.
fn endpoint(flow: &Flow) -> Option<Endpoint> {
    let (protocol, number) = (flow.protocol?, flow.port.or(flow.icmp_type.map(u16::from)));
    match (protocol, number) {
        (Protocol::ICMPV6, Some(128)) => Some(PING),
        (_, None) if protocol.has_ports() || protocol.is_icmp() => None,
        endpoint => Some(endpoint),
    }
}

/// What is left out, by reason.
#[derive(Default)]
struct Omitted(BTreeMap<String, Omission>);

impl Omitted {
    const EXAMPLES: usize = 4;

    fn add(&mut self, reason: String, row: &Row) {
        self.add_many(reason, 1, row.count.packets, row.flow.to_string());
    }

    fn add_many(&mut self, reason: String, flows: usize, packets: u64, example: String) {
        let new = Omission { reason: reason.clone(), flows: 0, packets: 0, examples: Vec::new() };
        let omission = self.0.entry(reason).or_insert(new);
        (omission.flows, omission.packets) = (omission.flows + flows, omission.packets + packets);
        if omission.examples.len() < Self::EXAMPLES && !omission.examples.contains(&example) {
            omission.examples.push(example);
        }
    }
}
