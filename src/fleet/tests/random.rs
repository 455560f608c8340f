//! Small fleets whose rules overlap a lot, and random edits of them.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::policy::hosts::Labels;
use crate::source::Source;

const ROLES: [&str; 3] = ["web", "db", "lab"];
const ENVS: [&str; 2] = ["prod", "test"];
const SELECTORS: [&str; 7] = [
    "role: web",
    "role: [db, lab]",
    "env: prod",
    "role: { not: lab }",
    "role: db, env: { not: prod }",
    "name: h1",
    "name: ['h*', { not: h2 }]",
];
const PORTS: [&str; 5] = ["80", "81", "82", "80-81", "80-83"];
const SENDERS: [&str; 7] =
    ["10.0.0.0/24", "10.0.0.0/30", "10.0.0.1", "10.0.0.2", "office", "peers", "internal"];

#[derive(Clone)]
pub struct Model {
    has_inventory: bool,
    /// Each one's role and environment. Host `h3` has the address 10.0.0.3.
    hosts: Vec<[&'static str; 2]>,
    rules: BTreeMap<String, Draft>,
    office: Vec<u8>,
    /// By role.
    defaults: BTreeMap<&'static str, &'static str>,
}

#[derive(Clone)]
struct Draft {
    hosts: Option<&'static str>,
    /// With any `limit` or `except`.
    action: &'static str,
    port: &'static str,
    from: Option<&'static str>,
    is_outbound: bool,
}

pub fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

impl Model {
    pub fn new(rng: &mut Rng, has_inventory: bool) -> Self {
        let hosts = (0..rng.usize(3..6)).map(|_| [pick(rng, &ROLES), pick(rng, &ENVS)]).collect();
        let rules = (0..rng.usize(3..9)).map(|at| (format!("r{at}"), Draft::new(rng))).collect();
        let mut model =
            Self { has_inventory, hosts, rules, office: vec![1, 9], defaults: BTreeMap::new() };
        model.edit_defaults(rng);
        model
    }

    /// What each host's config says.
    pub fn configs(&self) -> Vec<Labels> {
        let config = |(at, [role, env]): (usize, &[&str; 2])| {
            let labels = [("name", &*format!("h{at}")), ("role", role), ("env", env)];
            let stated = labels.into_iter().take(if self.has_inventory { 1 } else { 3 });
            stated.map(|(label, value)| (label.into(), value.into())).collect()
        };
        self.hosts.iter().enumerate().map(config).collect()
    }

    pub fn edit(&mut self, rng: &mut Rng) {
        let name = format!("r{}", rng.usize(..9));
        let (kind, fresh) = (rng.u8(..12), Draft::new(rng));
        let edited = match (kind, self.rules.remove(&name)) {
            (0..2, _) => None,
            (2, Some(rule)) => return self.rules.extend([(format!("r{}", rng.usize(..9)), rule)]),
            (3..5, Some(rule)) => Some(Draft { from: fresh.from, ..rule }),
            (5, Some(rule)) => Some(Draft { port: fresh.port, ..rule }),
            (6, Some(rule)) => Some(Draft { hosts: fresh.hosts, ..rule }),
            (..8, _) => Some(fresh),
            (_, rule) => rule,
        };
        self.rules.extend(edited.map(|rule| (name, rule)));
        let host = rng.usize(..self.hosts.len());
        match kind {
            ..8 => {}
            8 => self.edit_defaults(rng),
            9 if self.has_inventory => self.hosts[host] = [pick(rng, &ROLES), pick(rng, &ENVS)],
            _ => self.office = [1, 2, 3, 9].into_iter().filter(|_| rng.bool()).collect(),
        }
    }

    fn edit_defaults(&mut self, rng: &mut Rng) {
        let stated = ["inbound: deny", "inbound: allow", "inbound: reject", "outbound: deny"];
        self.defaults.insert(pick(rng, &ROLES), pick(rng, &stated));
    }

    pub fn yaml(&self) -> String {
        let office = Vec::from_iter(self.office.iter().map(|last| format!("10.0.0.{last}")));
        let peers =
            if self.has_inventory { "{ hosts: { role: web }, same: env }" } else { "[10.0.0.3]" };
        let mut text = format!(
            "sets: {{ office: [{}], peers: {peers}, internal: [office, peers] }}\nrules: [\n",
            office.join(", ")
        );
        text.extend(self.rules.iter().map(|(name, rule)| rule.yaml(name)));
        text += "  ]\n";
        for (at, [role, env]) in self.hosts.iter().enumerate().filter(|_| self.has_inventory) {
            let labels = format!("{{ role: {role}, env: {env} }}");
            text += &format!(
                "---\ninventory: {{ h{at}: {{ address: 10.0.0.{at}, labels: {labels} }} }}\n"
            );
        }
        for (role, stated) in &self.defaults {
            text += &format!("---\n{{ hosts: {{ role: {role} }}, defaults: {{ {stated} }} }}\n");
        }
        text
    }

    pub fn source(&self) -> Source {
        Source::from_files(&[("a.yaml", self.yaml().as_bytes())]).unwrap()
    }
}

impl Draft {
    fn new(rng: &mut Rng) -> Self {
        let actions = [
            "action: allow",
            "action: allow",
            "action: allow",
            "action: allow",
            "action: deny",
            "action: reject",
            "action: deny, except: { from: office }",
            "except: { from: 10.0.0.2 }",
            "limit: { rate: 5/second }",
        ];
        Self {
            hosts: Some(pick(rng, &SELECTORS)).filter(|_| rng.bool()),
            action: pick(rng, &actions),
            port: pick(rng, &PORTS),
            from: Some(pick(rng, &SENDERS)).filter(|_| rng.u8(..4) > 0),
            is_outbound: rng.u8(..6) == 0,
        }
    }

    fn yaml(&self, name: &str) -> String {
        let Self { action, port, .. } = self;
        let (way, peer) = if self.is_outbound { ("outbound", "to") } else { ("inbound", "from") };
        let peer = self.from.map_or(String::new(), |it| format!(", {peer}: {it}"));
        let hosts = self.hosts.map_or(String::new(), |it| format!(", hosts: {{ {it} }}"));
        format!(
            "  {{ name: {name}, {action}, match: {{ direction: {way}, port: {port}{peer} }}{hosts} }},\n"
        )
    }
}

/// `usual` seeds, or with `FWAGENT_TEST_SEEDS=100..5000` those.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    let stated = std::env::var("FWAGENT_TEST_SEEDS").ok();
    let stated = stated.as_deref().map(|range| range.split_once("..").unwrap());
    stated.map_or(0..usual, |(first, end)| first.parse().unwrap()..end.parse().unwrap())
}
