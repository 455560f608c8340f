//! What `flows` shows. With `--json`, this is its output.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use super::{Count, Row, Verdict};
use crate::plan::Id;
use crate::policy::hosts::Names;
use crate::text::listing;
use crate::traffic::{Direction, Flow, FlowKind};

#[derive(Serialize)]
pub struct Listing {
    pub since: Option<Timestamp>,
    /// Whether some of the flows have lost their peer or their port for lack of room.
    pub overflow: bool,
    /// Connections first, and the latest first.
    pub flows: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Entry {
    pub direction: Direction,
    pub protocol: Option<String>,
    pub peer: Option<IpAddr>,
    /// For a forwarded flow, the server.
    pub to: Option<IpAddr>,
    /// The names that the inventory has for those two.
    pub peer_name: Option<String>,
    pub to_name: Option<String>,
    /// The host names that the peer had when the flow was recorded.
    pub peer_dns: Vec<String>,
    pub port: Option<u16>,
    pub icmp_type: Option<u8>,
    pub packets: u64,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    pub verdict: Verdict,
    pub rule: String,
    /// The staged item that would drop it.
    pub item: Option<Id>,
    pub process: Option<String>,
    /// Who has sent an outbound flow: the id, and its name on this host.
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub kind: FlowKind,
    #[serde(skip)]
    pub service: String,
}

impl Listing {
    /// Flows that differ only in this host's own address, or in their interface, become one entry.
    pub fn new(
        rows: &[Row],
        since: Option<Timestamp>,
        process: impl Fn(&Flow) -> Option<String>,
    ) -> Self {
        let mut joined: BTreeMap<_, (&Row, Count, BTreeSet<String>)> = BTreeMap::new();
        for row in rows {
            let Flow { direction, kind, protocol, port, icmp_type, .. } = row.flow;
            let flow =
                (direction, kind, protocol, port, icmp_type, row.flow.peer(), server(&row.flow));
            let entry = joined.entry((flow, row.flow.user, row.verdict, &row.rule));
            let entry = entry.and_modify(|(_, count, _)| count.absorb(row.count));
            let (.., names) = entry.or_insert((row, row.count, BTreeSet::new()));
            names.extend(row.flow.peer_names().iter().cloned());
        }
        let mut flows = Vec::from_iter(joined.into_values().map(|(row, count, names)| Entry {
            direction: row.flow.direction,
            protocol: row.flow.protocol.map(|protocol| protocol.to_string()),
            peer: row.flow.peer(),
            to: server(&row.flow),
            peer_name: None,
            to_name: None,
            peer_dns: names.into_iter().collect(),
            uid: row.flow.user,
            user: None,
            port: row.flow.port,
            icmp_type: row.flow.icmp_type,
            packets: count.packets,
            first_seen: count.first_seen,
            last_seen: count.last_seen,
            verdict: row.verdict,
            rule: row.rule.clone(),
            item: row.item,
            process: process(&row.flow),
            kind: row.flow.kind,
            service: row.flow.service(),
        }));
        // The lines that sum up an overflow stand for the most, and must not be the ones that are cut.
        flows.sort_by_key(|flow| (flow.kind, flow.peer.is_some(), Reverse(flow.last_seen)));
        Self { since, overflow: rows.iter().any(|row| !row.flow.is_whole()), flows }
    }

    pub fn with_users(mut self, name_of: impl Fn(u32) -> String) -> Self {
        let mut names = BTreeMap::new();
        for flow in &mut self.flows {
            flow.user = flow.uid.map(|id| names.entry(id).or_insert_with(|| name_of(id)).clone());
        }
        self
    }

    pub fn with_names(mut self, names: &Names) -> Self {
        let name = |address: Option<IpAddr>| Some(listing(names.get(&address?)?.iter().cloned()));
        for flow in &mut self.flows {
            (flow.peer_name, flow.to_name) = (name(flow.peer), name(flow.to));
        }
        self
    }
}

fn server(flow: &Flow) -> Option<IpAddr> {
    flow.to.filter(|_| flow.direction == Direction::Forward)
}
