//! Who has sent an outbound flow. The kernel notes that apart from the flow itself.

use std::collections::BTreeMap;

use super::Count;
use crate::ruleset::tally::Post;
use crate::traffic::Flow;

/// By server and service, each user and group with the packets that no flow has claimed yet.
#[derive(Default)]
pub(super) struct Senders(BTreeMap<(Flow, Post), Vec<(Flow, Count)>>);

impl Senders {
    pub fn add(&mut self, note: &Flow, post: Post, count: Count) {
        self.0.entry((server(note), post)).or_default().push((note.clone(), count));
    }

    /// `flow` once for each of its senders, and as it is for the packets whose sender is not known.
    pub fn split(&mut self, flow: Flow, post: Post, mut count: Count) -> Vec<(Flow, Count)> {
        let mut parts = Vec::new();
        for (sender, sent) in self.0.get_mut(&(server(&flow), post)).into_iter().flatten() {
            let packets = sent.packets.min(count.packets);
            (sent.packets, count.packets) = (sent.packets - packets, count.packets - packets);
            let flow = Flow { user: sender.user, group: sender.group, ..flow.clone() };
            parts.push((flow, Count { packets, ..*sent }));
        }
        parts.push((flow, count));
        parts.retain(|(_, count)| count.packets > 0);
        parts
    }
}

fn server(flow: &Flow) -> Flow {
    Flow { from: None, interface: None, user: None, group: None, ..flow.clone() }
}
