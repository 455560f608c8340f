//! G12: what is shown before an approval, against what real packets then meet.

use std::collections::BTreeSet;

use serde_json::Value;

use super::intent::Circumstances;
use super::model::peer_of;
use super::reader::{covers, direction};
use super::{History, Model};
use crate::harness::*;

impl History<'_> {
    /// Sends some allowed packets, and then has `approve` approve the item with this id, or else the plan.
    pub fn check_g12(&mut self, item: Option<&str>, approve: impl FnOnce(&Host)) {
        self.host.sync();
        self.host.fwagent("flows --reset").exits(0);
        let before = Model::read(self.host);
        let allowed = self.packets.iter().copied().filter(|packet| before.allows(*packet));
        // A generator of its own keeps the histories of a seed the same whatever is allowed.
        let mut rng = self.rng.fork();
        let sent = Vec::from_iter(allowed.filter(|_| rng.bool()));
        self.host.assert_open(&sent);
        let (report, would_drop) =
            (self.host.fwagent("plan --json --full").json::<Report>(), self.listed("would-drop"));

        approve(self.host);
        let after = Model::read(self.host);
        let is_cut = |packet: Flow| before.allows(packet) && !after.allows(packet);
        let cut = Vec::from_iter(sent.into_iter().filter(|packet| is_cut(*packet)));
        self.host.assert_closed(&cut);

        let items = report.items().iter().filter(|it| item.is_none_or(|id| id == it.id));
        let uses = Vec::from_iter(items.map(|it| it.evidence["in_use"].as_bool()));
        assert!(!uses.contains(&Some(false)), "G12: unused within a day");
        assert!(cut.is_empty() || uses.contains(&Some(true)), "G12: not IN USE, and cuts {cut:#?}");
        let (closes, opens) =
            match item.map(|id| report.items().iter().find(|it| it.id == id).unwrap()) {
                Some(item) => (&item.closes, &item.opens),
                None => (&report.staged().closes, &report.staged().opens),
            };
        self.check("G12: it says what closes", |packet| {
            !is_cut(packet) || describes(closes, packet)
        });
        if item.is_none() {
            self.check("G12: it says what opens", |packet| {
                before.allows(packet) || !after.allows(packet) || describes(opens, packet)
            });
            let dropped = self.listed("dropped");
            self.check("G12: `flows` foretells a drop, and then shows it", |packet| {
                !cut.contains(&packet)
                    || (would_drop.contains(&key(packet)) && dropped.contains(&key(packet)))
            });
            let later = [2425, 2475].map(|year| Circumstances { year: Some(year), uid: 0 });
            let later = later.map(|then| (before.under(then), after.under(then)));
            self.check("G12: `flows` foretells no other", |packet| {
                is_cut(packet)
                    || later.iter().any(|(was, is)| was.allows(packet) && !is.allows(packet))
                    || !would_drop.contains(&key(packet))
            });
        }
    }

    fn listed(&self, verdict: &str) -> BTreeSet<String> {
        let listing: Value = self.host.fwagent("flows --json").exits(0).json();
        let flows = listing["flows"].as_array().unwrap().iter();
        let words = |flow: &Value| {
            ["direction", "protocol", "port", "peer"].map(|key| flow[key].to_string()).join(" ")
        };
        let chosen =
            flows.filter(|flow| flow["verdict"] == verdict && flow["kind"] == "connection");
        chosen.map(|flow| words(flow).replace('"', "")).collect()
    }
}

fn key(packet: Flow) -> String {
    let (protocol, peer) = (format!("{:?}", packet.protocol).to_lowercase(), peer_of(packet));
    format!("{} {protocol} {} {}", direction(packet), packet.port, peer.ip(packet.family.unwrap()))
}

fn describes(words: &Option<String>, packet: Flow) -> bool {
    words.as_ref().is_some_and(|words| covers(words, packet))
}
