//! `explain` against the kernel itself, with real packets through random firewalls.

use std::collections::BTreeMap;
use std::{fs, thread};

use fastrand::Rng;

use super::explain;
use super::firewalls::{self, PORTS, PUBLISHED_PORT, pick};
use crate::harness::*;

const QUESTIONS_PER_FIREWALL: usize = 40;
/// They differ in their source port or ping id, which the question leaves out.
const PACKETS_PER_QUESTION: usize = 12;

struct Question {
    flow: Flow,
    flags: &'static str,
}

fn question(rng: &mut Rng) -> Question {
    let (outsider, port) = (pick(rng, &[CLIENT, OFFICE, STRANGER]), pick(rng, &PORTS));
    let published = inbound(PUBLISHED_PORT).served_by(CONTAINER, 80);
    let ways = [
        (inbound(port).from(outsider), "--interface eth0"),
        (inbound(port).from(outsider), "--interface eth0"),
        (inbound(port).from(CONTAINER), "--interface lan0"),
        (outbound(port).to(outsider), "--interface eth0"),
        (outbound(port).to(CONTAINER), "--interface lan0"),
        (forwarded(port).from(outsider), "--interface eth0 --out-interface lan0"),
        (outbound(port).from(CONTAINER).to(outsider), "--interface lan0 --out-interface eth0"),
        (published.from(outsider), "--interface eth0 --out-interface lan0 --direction published"),
    ];
    let (flow, flags) = pick(rng, &ways);
    let portless = if flow.port == PUBLISHED_PORT { flow } else { flow.ping() };
    let flow = pick(rng, &[flow, flow, flow.udp(), flow.udp(), portless]);
    Question { flow: flow.over(pick(rng, &[Family::V4, Family::V6])), flags }
}

fn ask(host: &Host, questions: &[Question]) -> Vec<String> {
    let verdict = |question: &Question| {
        explain(host, question.flow, question.flags)["verdict"].as_str().unwrap().to_owned()
    };
    thread::scope(|scope| {
        let start = |half| scope.spawn(move || Vec::from_iter(<[_]>::iter(half).map(verdict)));
        let halves = Vec::from_iter(questions.chunks(questions.len() / 2).map(start));
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    })
}

/// What the sender must see, if `verdict` is right.
fn foretold(verdict: &str, flow: Flow) -> Option<Outcome> {
    match verdict {
        "allow" => Some(Outcome::Answered),
        "reject" if !is_own_datagram(flow) => Some(Outcome::Refused),
        "reject" | "deny" => Some(Outcome::Dropped),
        "unknown" => None,
        other => panic!("{other} is no verdict"),
    }
}

/// Its sender cannot tell a reject from a drop, as either may fail the send with EPERM.
fn is_own_datagram(flow: Flow) -> bool {
    flow.from == HOST && flow.protocol != Protocol::Tcp
}

#[test]
fn explain_is_never_wrong_about_real_packets_through_random_firewalls() {
    scenario(|host| {
        host.sysctl("ipv4/icmp_ratemask", "0");
        host.sysctl("ipv6/icmp/ratemask", "\n");
        // With a port that was used before, a packet could ride on an old conntrack entry.
        let mut source_ports = 32768..61000;
        let (mut verdicts, mut packets) = (BTreeMap::<String, usize>::new(), 0);

        for seed in seeds(0..13) {
            eprintln!("# seed {seed}");
            let rng = &mut Rng::with_seed(seed);
            host.reboot();
            let _ = fs::remove_dir_all(STATE);
            firewalls::install(host, rng);

            let questions = Vec::from_iter((0..QUESTIONS_PER_FIREWALL).map(|_| question(rng)));
            let mut flows =
                [Outcome::Answered, Outcome::Refused, Outcome::Dropped].map(|it| (it, vec![]));
            for (Question { flow, .. }, verdict) in questions.iter().zip(ask(host, &questions)) {
                let outcome = foretold(&verdict, *flow);
                if let Some((_, alike)) = flows.iter_mut().find(|(it, _)| Some(*it) == outcome) {
                    let ports = source_ports.by_ref().take(PACKETS_PER_QUESTION);
                    alike.extend(ports.map(|port| flow.source_port(port)));
                }
                *verdicts.entry(verdict).or_default() += 1;
            }
            assert!(!source_ports.is_empty(), "too many seeds for one run");
            for (outcome, flows) in flows {
                for flows in flows.chunks(150) {
                    let mut wrong = host.surprises(flows, outcome);
                    wrong.retain(|(flow, seen)| {
                        !(is_own_datagram(*flow)
                            && outcome == Outcome::Dropped
                            && *seen == Outcome::Refused)
                    });
                    assert!(wrong.is_empty(), "seed {seed}: not {outcome:?}: {wrong:?}");
                    packets += flows.len();
                }
            }
        }

        let (asked, unknown) = (verdicts.values().sum::<usize>(), verdicts["unknown"]);
        let share = 100.0 * unknown as f64 / asked as f64;
        eprintln!(
            "{packets} packets fared as explained. {share:.1}% of {asked} answers were unknown: {verdicts:?}"
        );
        assert!(packets >= 5000 && verdicts.len() == 4);
    });
}
