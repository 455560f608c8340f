//! Random histories of all that can happen to a host. G1 to G4 and G13 are checked after every step,
//! and that every listener still listens. G12 is checked around each approval.
//! `FWAGENT_TEST_SEEDS=100..200` runs other seeds.

mod checks;
mod commands;
mod edits;
mod evidence;
mod intent;
mod model;
mod reader;

use std::fs;
use std::net::TcpListener;
use std::ops::Range;

use fastrand::Rng;

use crate::harness::*;
use intent::{FEED, Intent, NAME, PEERS, PORTS};
use model::{CONTAINER_PORT, Model};

const STEPS: usize = 40;

#[test]
fn g1_to_g4_hold_through_random_histories() {
    live_through(0..2);
}

#[test]
fn g1_to_g4_hold_through_more_random_histories() {
    live_through(2..4);
}

#[test]
fn g13_holds_through_yet_more_random_histories() {
    live_through(4..6);
}

fn live_through(usual_seeds: Range<u64>) {
    scenario(|host| {
        host.configure("reconcile.auto_apply.feeds", json!([FEED]));
        host.name_locally(NAME, OFFICE);
        let mut packets = Vec::new();
        for (peer, port) in PEERS.into_iter().flat_map(|peer| PORTS.map(|port| (peer, port))) {
            let published = inbound(port).to(HOST_ON_LAN).served_by(CONTAINER, CONTAINER_PORT);
            for flow in [inbound(port), forwarded(port), published].map(|flow| flow.from(peer)) {
                packets.extend(flow.each_family().chain(flow.udp().each_family()));
            }
            let call = outbound(port).to(peer);
            packets.extend(call.each_family().chain(call.udp().each_family()));
        }
        publish_the_container(host);
        host.assert_open(&packets);
        let service = host.listen(7000);
        let listeners = host.listeners();

        for seed in seeds(usual_seeds) {
            eprintln!("# seed {seed}");
            let mut rng = Rng::with_seed(seed);
            let intent = Intent::random(&mut rng);
            History { host, packets: &packets, listeners: &listeners, intent, rng }.live(&service);
            host.reboot();
            publish_the_container(host);
            fs::remove_dir_all(STATE).unwrap();
            fs::remove_dir_all(APPROVALS).unwrap();
            fs::create_dir(APPROVALS).unwrap();
        }
    });
}

/// Sends on whatever comes for the host's second address.
fn publish_the_container(host: &Host) {
    let (Address { v4, v6, .. }, to) = (HOST_ON_LAN, CONTAINER);
    let rules = [
        format!("ip daddr {v4} meta l4proto {{ tcp, udp }} dnat ip to {}:{CONTAINER_PORT}", to.v4),
        format!(
            "ip6 daddr {v6} meta l4proto {{ tcp, udp }} dnat ip6 to [{}]:{CONTAINER_PORT}",
            to.v6
        ),
    ];
    host.nft("table inet other; delete table inet other");
    host.add_foreign_chain("nat hook prerouting priority -100", &rules.join("; "));
}

struct History<'a> {
    host: &'a Host,
    packets: &'a [Flow],
    listeners: &'a [String],
    intent: Intent,
    rng: Rng,
}

impl History<'_> {
    fn live(&mut self, service: &TcpListener) {
        // Whoever cuts one of these must not take the listener for its socket.
        PEERS.into_iter().for_each(|peer| self.host.abandon_connections(service, peer));
        self.commit();
        self.sync();
        self.approve_everything();
        for step in 1..=STEPS {
            match self.rng.u8(..26) {
                0..=6 => self.commit(),
                7..=8 => self.update_the_feed(),
                9..=10 => self.add_by_hand(),
                11..=12 => self.add_a_chain_by_hand(),
                13 => self.delete_by_hand(),
                14 => self.flush(),
                15..=17 => self.approve_one_item(),
                18..=19 => self.approve_everything(),
                20 => self.commit_and_roll_back(),
                21 => self.hold_and_resume(),
                22 => self.disable_and_come_back(),
                23 => self.approve_on_probation(),
                _ => self.add_an_emergency_rule(),
            }
            self.sync();
            self.fail_at_something();
            assert_eq!(self.host.listeners(), self.listeners);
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

    fn update_the_feed(&mut self) {
        self.intent.edit_feed(&mut self.rng);
        self.host.commit(self.intent.source());
    }

    fn sync(&self) -> Report {
        let before = Model::read(self.host);
        let report = self.host.sync();
        self.check_unattended(&before);
        report
    }
}
