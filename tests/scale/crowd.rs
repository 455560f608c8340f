//! More rules than one chain holds, with a model of what they do to some flows.

use std::fmt;
use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::harness::*;

const SENDERS: [Address; 3] = [CLIENT, OFFICE, STRANGER];

/// Each of these even ports has a rule `lone-PORT` to itself, so a hand edit to one has a plain effect.
pub const LONE_PORTS: RangeInclusive<u16> = 3000..=3198;

/// A closed source whose rules overlap, and differ by port or only by sender.
#[derive(Clone)]
pub struct Crowd {
    /// In the order of their names.
    rules: Vec<Rule>,
    made: usize,
    flows: Vec<Flow>,
}

#[derive(Clone)]
struct Rule {
    name: String,
    protocol: Protocol,
    ports: RangeInclusive<u16>,
    sender: Sender,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Any,
    Only(Address),
    /// A network that sends nothing here.
    Absent(u8, u8),
}

impl Crowd {
    /// Also shows that all of its flows are open on `host`, which must have no firewall yet.
    pub fn new(host: &Host, rng: &mut Rng) -> Self {
        let mut crowd = Self { rules: Vec::new(), made: 0, flows: Vec::new() };
        crowd.add(rng, 'r', 1000);
        for rule in rng.choose_multiple(crowd.rules.iter(), 24) {
            let (first, last) = (*rule.ports.start(), *rule.ports.end());
            for port in [first - 1, first, last, last + 1] {
                let flow = inbound(port).from(SENDERS[rng.usize(..3)]);
                crowd.flows.push(Flow { protocol: rule.protocol, ..flow });
            }
        }
        host.assert_open(&crowd.flows);
        crowd
    }

    /// With about a tenth of the rules replaced. The first ones' names start with `r`.
    pub fn changed(&self, rng: &mut Rng, initial: char) -> Self {
        let mut next = self.clone();
        next.rules.retain(|_| rng.u8(..10) > 0);
        next.add(rng, initial, 100);
        next
    }

    #[track_caller]
    pub fn assert_on(&self, host: &Host) {
        let with = |outcome| {
            Vec::from_iter(self.flows.iter().copied().filter(|it| self.outcome(it) == outcome))
        };
        let [open, closed] = [Outcome::Answered, Outcome::Dropped].map(with);
        assert!(!open.is_empty() && !closed.is_empty());
        host.assert_open(&open);
        host.assert_closed(&closed);
        host.assert_refused(&with(Outcome::Refused));
    }

    /// The first deny or reject by name comes ahead of every allow.
    fn outcome(&self, flow: &Flow) -> Outcome {
        let matching = self.rules.iter().filter(|rule| {
            rule.protocol == flow.protocol
                && rule.ports.contains(&flow.port)
                && [Sender::Any, Sender::Only(flow.from)].contains(&rule.sender)
        });
        let outcomes = matching.map(|rule| rule.outcome);
        outcomes.min_by_key(|it| *it == Outcome::Answered).unwrap_or(Outcome::Dropped)
    }

    fn add(&mut self, rng: &mut Rng, initial: char, count: usize) {
        for number in self.made..self.made + count {
            let protocol = if rng.u8(..4) == 0 { Protocol::Udp } else { Protocol::Tcp };
            let outcome = match rng.u8(..10) {
                0 if protocol == Protocol::Tcp => Outcome::Refused,
                0..3 => Outcome::Dropped,
                _ => Outcome::Answered,
            };
            let (port, known) = (rng.u16(2001..2800), Sender::Only(SENDERS[rng.usize(..3)]));
            let (ports, sender) = match rng.u8(..40) {
                0 => (1443..=1443, known),
                1..12 => (1443..=1443, Sender::Absent(rng.u8(..), rng.u8(..))),
                12..16 => (port..=port + rng.u16(1..70), known),
                16..28 => (port..=port, known),
                _ => (port..=port, Sender::Any),
            };
            let name = format!("{initial}{:03}-{number}", rng.u16(..1000));
            self.rules.push(Rule { name, protocol, ports, sender, outcome });
        }
        self.made += count;
        self.rules.sort_by(|a, b| a.name.cmp(&b.name));
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "rules:")?;
        for port in LONE_PORTS.step_by(2) {
            writeln!(f, "- {{ name: lone-{port}, match: {{ port: {port} }} }}")?;
        }
        self.rules.iter().try_for_each(|rule| writeln!(f, "- {{ {rule} }}"))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self.outcome {
            Outcome::Answered => "allow",
            Outcome::Dropped => "deny",
            Outcome::Refused => "reject",
        };
        let protocol = if self.protocol == Protocol::Tcp { "tcp" } else { "udp" };
        let from = match self.sender {
            Sender::Any => String::new(),
            Sender::Only(address) => format!(", from: [{address}]"),
            Sender::Absent(b, c) => format!(", from: 10.{b}.{c}.0/24"),
        };
        let (name, first, last) = (&self.name, self.ports.start(), self.ports.end());
        let matching = format!("protocol: {protocol}, port: {first}-{last}{from}");
        write!(f, "name: {name}, action: {action}, match: {{ {matching} }}")
    }
}
