//! Keeping the record small. A flow that has to make room loses detail, and none of its packets.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Record;
use crate::traffic::{Flow, FlowKind};

/// How many connections are kept with their peers, and how many with only their service.
pub(super) const MOST_CONNECTIONS: [usize; 2] = [12_288, 2048];
/// How many probes and invalid flows are kept whole, and how many with only their peer.
pub(super) const MOST_STRAYS: [usize; 2] = [4096, 2048];

impl Record {
    /// The largest groups give way first, so a scan crowds out only its own probes, and a flood on
    /// one port only that port's peers.
    pub(super) fn trim(&mut self) {
        let is_connection = |flow: &Flow| flow.kind == FlowKind::Connection;
        let bare = |flow: &Flow| Flow::new(flow.direction, flow.kind);
        let service = |flow: &Flow| {
            let Flow { protocol, port, icmp_type, .. } = *flow;
            Flow { protocol, port, icmp_type, ..bare(flow) }
        };
        let peer = |flow: &Flow| bare(flow).with_peer(flow.peer());

        self.fold(MOST_CONNECTIONS[0], |flow| is_connection(flow) && flow.is_whole(), service);
        self.fold(MOST_CONNECTIONS[1], |flow| is_connection(flow) && !flow.is_whole(), bare);
        self.fold(MOST_STRAYS[0], |flow| !is_connection(flow) && flow.is_whole(), peer);
        self.fold(MOST_STRAYS[1], |flow| !is_connection(flow) && !flow.is_whole(), bare);
    }

    /// Leaves at most `most` of the flows that `is_counted`, and adds each other one to its `outline`.
    fn fold(
        &mut self,
        most: usize,
        is_counted: impl Fn(&Flow) -> bool,
        outline: impl Fn(&Flow) -> Flow,
    ) {
        let counted = || self.flows.iter().filter(|((flow, _), _)| is_counted(flow));
        if counted().count() <= most {
            return;
        }
        let mut ranked = Vec::from_iter(counted().map(|(key, count)| (0, count, key)));
        ranked.sort_by_key(|(_, count, _)| Reverse((count.packets, count.last_seen)));
        // A flow's rank is its place among those of its service or of its peer, whichever is later.
        let (mut services, mut peers) = (BTreeMap::new(), BTreeMap::new());
        for (rank, _, (flow, _)) in &mut ranked {
            let places: [&mut usize; 2] = [
                services.entry((flow.direction, flow.protocol, flow.port)).or_default(),
                peers.entry((flow.direction, flow.peer())).or_default(),
            ];
            for place in places {
                *place += 1;
                *rank = (*rank).max(*place);
            }
        }
        ranked.sort_by_key(|(rank, count, _)| (*rank, Reverse(count.last_seen)));
        let surplus = Vec::from_iter(ranked.into_iter().skip(most).map(|(.., key)| key.clone()));
        for key in surplus {
            if let Some(count) = self.flows.remove(&key) {
                self.overflowed += if key.0.is_whole() { count.packets } else { 0 };
                count.add_to(&mut self.flows, (outline(&key.0), key.1));
            }
        }
    }
}
