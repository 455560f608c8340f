//! Random histories of commits, hand edits, flushes, approvals and rollbacks, with G1 to G4
//! checked after every step. `FWAGENT_TEST_SEEDS=100..200` runs other seeds.

mod intent;
mod model;

use std::fs;
use std::ops::Range;

use fastrand::Rng;

use crate::harness::*;
use intent::{HOOKS, Intent, PEERS, PORTS, pick};
use model::Model;

const STEPS: usize = 40;

#[test]
fn g1_to_g4_hold_through_random_histories() {
    live_through(0..3);
}

#[test]
fn g1_to_g4_hold_through_more_random_histories() {
    live_through(3..6);
}

fn live_through(usual_seeds: Range<u64>) {
    scenario(|host| {
        let mut packets = Vec::new();
        for (peer, port) in PEERS.into_iter().flat_map(|peer| PORTS.map(|port| (peer, port))) {
            for flow in
                [inbound(port).from(peer), outbound(port).to(peer), forwarded(port).from(peer)]
            {
                packets.extend(flow.each_family().chain(flow.udp().each_family()));
            }
        }
        host.assert_open(&packets);

        for seed in seeds(usual_seeds) {
            eprintln!("# seed {seed}");
            let mut rng = Rng::with_seed(seed);
            History { host, packets: &packets, intent: Intent::random(&mut rng), rng }.live();
            host.reboot();
            fs::remove_dir_all(STATE).unwrap();
            fs::remove_dir_all(APPROVALS).unwrap();
            fs::create_dir(APPROVALS).unwrap();
        }
    });
}

struct History<'a> {
    host: &'a Host,
    packets: &'a [Flow],
    intent: Intent,
    rng: Rng,
}

fn is_pinned(packet: Flow) -> bool {
    packet.to == HOST && packet.protocol == Protocol::Tcp && [22, 8080].contains(&packet.port)
}

impl History<'_> {
    fn live(&mut self) {
        self.commit();
        self.sync();
        self.approve_everything();
        for step in 1..=STEPS {
            match self.rng.u8(..14) {
                0..=4 => self.commit(),
                5..=6 => self.add_by_hand(),
                7 => self.delete_by_hand(),
                8 => self.flush(),
                9..=11 => self.approve_one_item(),
                12 => self.approve_everything(),
                _ => self.commit_and_roll_back(),
            }
            self.sync();
            if step % 20 == 0 {
                self.compare_with_real_packets();
            }
        }
        self.approve_everything();
    }

    fn commit(&mut self) {
        (0..self.rng.u8(1..=3)).for_each(|_| self.intent.edit(&mut self.rng));
        self.host.commit(self.intent.source());
    }

    fn add_by_hand(&mut self) {
        let rng = &mut self.rng;
        let (hook, port, peer) = (pick(rng, &HOOKS), pick(rng, &PORTS), pick(rng, &PEERS));
        let end = if hook == "output" { "daddr" } else { "saddr" };
        let who =
            [String::new(), format!("ip {end} {}", peer.v4), format!("ip6 {end} {}", peer.v6)];
        let (command, chain) = (pick(rng, &["add", "insert"]), pick(rng, &["", "", "_deny"]));
        let (protocol, verdict) =
            (pick(rng, &["tcp", "udp"]), pick(rng, &["accept", "accept", "drop"]));
        let rule = format!("{} {protocol} dport {port} {verdict}", who[rng.usize(..3)]);
        self.host.nft(&format!("{command} rule inet fwagent {hook}{chain} {rule}"));
    }

    fn delete_by_hand(&mut self) {
        let name = format!("r{}", self.rng.u8(..7));
        if !self.host.rules_named(&name).is_empty() {
            self.host.delete_rules_named(&name);
        }
    }

    fn flush(&mut self) {
        let before = Model::read(self.host);
        self.host.nft(pick(
            &mut self.rng,
            &["flush ruleset", "flush table inet fwagent", "delete table inet fwagent"],
        ));
        self.host.sync().alerts("drift");
        self.check_unattended(&before);
    }

    fn sync(&self) -> Report {
        let before = Model::read(self.host);
        let report = self.host.sync();
        self.check_unattended(&before);
        report
    }

    fn approve_one_item(&mut self) {
        let report = self.host.plan();
        if let Some(item) = self.rng.choice(report.items()) {
            let before = Model::read(self.host);
            self.host.fwagent(&format!("approve --item {} --max-removals 1000", item.id)).exits(0);
            self.check_g3_and_g4(&before, &Model::read(self.host));
        }
    }

    fn approve_everything(&self) {
        let report = self.host.plan();
        if report.staged.is_some() {
            self.host.approve(&report);
        }
        self.host.assert_untouched(|| self.host.sync().settled());
        let model = Model::read(self.host);
        self.check("the source is live", |packet| {
            model.allows(packet) == (self.intent.allows(packet) || is_pinned(packet))
        });
    }

    fn commit_and_roll_back(&mut self) {
        let (before, snapshots) = (Model::read(self.host), self.host.snapshots());
        self.commit();
        self.sync();
        let applied = self.host.snapshots() != snapshots;
        self.host.fwagent("rollback").exits(0);

        let after = Model::read(self.host);
        self.check("G4", |packet| after.allows(packet) || !is_pinned(packet));
        if applied {
            self.check("the commit is undone", |packet| {
                after.allows(packet) == before.allows(packet)
            });
        }
        self.host.assert_untouched(|| self.host.sync());
        self.host.fwagent("resume").exits(0);
        self.check_unattended(&after);
    }

    fn check_unattended(&self, before: &Model) {
        let after = Model::read(self.host);
        // A new member may widen the exception of a deny, which removes nothing.
        let rules_only = after.with_sets_of(before);
        self.check("G1", |packet| {
            (&after.opinions(packet) | &rules_only.opinions(packet))
                .is_superset(&before.opinions(packet))
        });
        for (set, member) in before.members() {
            assert!(!after.lost_member(&set, member), "G1: {set} lost {member:x}");
        }
        self.check("G2", |packet| after.allows(packet) || !before.allows(packet));
        self.check_g3_and_g4(before, &after);
    }

    fn check_g3_and_g4(&self, before: &Model, after: &Model) {
        self.check("G3", |packet| {
            !after.allows(packet)
                || before.allows(packet)
                || self.intent.allows(packet)
                || is_pinned(packet)
        });
        self.check("G4", |packet| after.allows(packet) || !is_pinned(packet));
    }

    fn check(&self, promise: &str, holds: impl Fn(Flow) -> bool) {
        let broken = Vec::from_iter(self.packets.iter().filter(|packet| !holds(**packet)));
        assert!(
            broken.is_empty(),
            "{promise} fails for {broken:#?}\n{}",
            self.host.list("table inet fwagent")
        );
    }

    fn compare_with_real_packets(&self) {
        let model = Model::read(self.host);
        let (open, closed): (Vec<_>, Vec<_>) =
            self.packets.iter().partition(|packet| model.allows(**packet));
        self.host.assert_open(&open);
        self.host.assert_closed(&closed);
    }
}
