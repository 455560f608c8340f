//! What the kernel does to the first packet of a connection, worked out from `nft --json` one
//! packet and one rule at a time. It shares nothing with the agent's own analysis, and panics on
//! any expression that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::Value;

use super::intent::{Circumstances, FEED};
use crate::harness::{
    Address, CONTAINER, Family, Flow, HOST, HOST_ON_LAN, Node, Protocol, RECORDER_COMMENTS,
};

/// Where DNAT sends every port of `HOST_ON_LAN`.
pub const CONTAINER_PORT: u16 = 8000;

#[derive(Clone, Default)]
pub struct Model {
    /// The hook, name and policy of each base chain of `inet fwagent`.
    hooks: Vec<(String, String, String)>,
    chains: BTreeMap<String, Vec<Value>>,
    sets: BTreeMap<String, Value>,
    /// Whether others have used up every limit that senders share.
    is_crowded: bool,
    /// Whether conntrack calls the packets invalid rather than new.
    is_invalid: bool,
    /// A later year than this one.
    year: Option<u16>,
    /// Who sends. Real packets are root's.
    uid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
}

impl Model {
    /// The protected table only counts, and the real packets would show it if it did more.
    pub fn read(node: &Node) -> Self {
        let mut model = Self::default();
        for object in node.objects() {
            let (kind, fields) = only_entry(&object);
            let text = |key: &str| fields[key].as_str().unwrap_or_default().to_owned();
            match kind {
                _ if fields["table"] != "fwagent" => {}
                "chain" => model.hooks.push((text("hook"), text("name"), text("policy"))),
                // The recorder decides nothing, and the real packets would show it if it did.
                "rule" if RECORDER_COMMENTS.contains(&&*text("comment")) => {}
                "rule" => model.chains.entry(text("chain")).or_default().push(fields.clone()),
                "set" => drop(model.sets.insert(text("name"), fields["elem"].clone())),
                other => panic!("the model does not know a {other}"),
            }
        }
        model
    }

    pub fn allows(&self, packet: Flow) -> bool {
        let path: &[&str] = match hook_of(packet) {
            "input" => &["prerouting", "input"],
            "output" => &["output", "postrouting"],
            _ => &["prerouting", "forward", "postrouting"],
        };
        let mut chains = self.hooks.iter().filter(|(hook, ..)| path.contains(&hook.as_str()));
        chains.all(|(_, name, policy)| match self.chain(name, packet) {
            Verdict::Accept => true,
            Verdict::Drop => false,
            Verdict::Return => policy == "accept",
        })
    }

    /// The verdict of every rule that would have one if it were asked, and of the default. Unlike
    /// [`Self::allows`], this notices when a rule goes that another one was hiding.
    pub fn opinions(&self, packet: Flow) -> BTreeSet<(&'static str, Verdict)> {
        let hook = hook_of(packet);
        let rules = self.rules(hook).iter().chain(self.rules(&format!("{hook}_deny")));
        let defaults = self.rules(&format!("hook_{}", hook.replace("published", "forward")));
        let defaults = defaults.iter().filter(|rule| rule["comment"] == "default");
        // The default for published traffic stands ahead of the one for all that is forwarded.
        let defaults =
            defaults.filter(|rule| rule.to_string().contains("dnat") == (hook == "published"));
        let ask = |label| move |rule| Some((label, self.rule(rule, packet)?));
        let closed =
            defaults.filter_map(ask("default")).filter(|(_, verdict)| *verdict == Verdict::Drop);
        rules.filter_map(ask("rule")).chain(closed).collect()
    }

    /// These rules, but with the members that their sets have in `other`.
    pub fn with_sets_of(&self, other: &Self) -> Self {
        let mut model = self.clone();
        model.sets.extend(other.sets.clone());
        model
    }

    /// Each member of each named set, by its first address.
    pub fn members(&self) -> Vec<(String, u128)> {
        let elements = |set: &Value| set.as_array().cloned().unwrap_or_default();
        // Packets fill the sets of the recorder and of limits, and the feed follows the source.
        self.sets
            .iter()
            .filter(|(name, _)| {
                !["_flows_", "_trial_", "rule_", FEED].iter().any(|kind| name.starts_with(kind))
            })
            .flat_map(|(name, set)| {
                elements(set).into_iter().map(|element| (name.clone(), bounds(&element).0))
            })
            .collect()
    }

    /// A whole set may go with the last rule that used it; the kernel lets it go no sooner.
    pub fn lost_member(&self, set: &str, address: u128) -> bool {
        self.sets.get(set).is_some_and(|elements| !self.contains(elements, address))
    }

    /// Whether the feed lists the packet's peer. `None` while no rule uses it.
    pub fn feed_lists(&self, packet: Flow) -> Option<bool> {
        let family = packet.family.unwrap();
        let members = self.sets.get(&format!("{FEED}_{}", format!("{family:?}").to_lowercase()))?;
        Some(self.contains(members, address(peer_of(packet).ip(family))))
    }

    pub fn hand_chains(&self) -> BTreeSet<&str> {
        self.chains.keys().map(String::as_str).filter(|name| name.starts_with("mine")).collect()
    }

    pub fn crowded(&self) -> Self {
        Self { is_crowded: true, ..self.clone() }
    }

    pub fn under(&self, Circumstances { year, uid }: Circumstances) -> Self {
        Self { year, uid, ..self.clone() }
    }

    pub fn for_invalid_packets(&self) -> Self {
        Self { is_invalid: true, ..self.clone() }
    }

    /// For each limit that senders share, those of the allowed `packets` that draw on it.
    pub fn limits(&self, packets: &[Flow]) -> Vec<BTreeSet<Flow>> {
        let (crowded, mut limits) = (self.crowded(), BTreeMap::<_, BTreeSet<_>>::new());
        for &packet in packets.iter().filter(|packet| self.allows(**packet)) {
            for rule in self.rules(hook_of(packet)) {
                if self.rule(rule, packet) != crowded.rule(rule, packet) {
                    let jump = rule["expr"].as_array().unwrap().last().unwrap();
                    limits.entry(jump.to_string()).or_default().insert(packet);
                }
            }
        }
        limits.into_values().collect()
    }

    fn rules(&self, chain: &str) -> &[Value] {
        self.chains.get(chain).map_or(&[], Vec::as_slice)
    }

    fn chain(&self, name: &str, packet: Flow) -> Verdict {
        let verdict = self.rules(name).iter().find_map(|rule| self.rule(rule, packet));
        verdict.unwrap_or(Verdict::Return)
    }

    fn rule(&self, rule: &Value, packet: Flow) -> Option<Verdict> {
        for statement in rule["expr"].as_array().unwrap() {
            match only_entry(statement) {
                ("match", test) if !self.holds(test, packet) => return None,
                ("limit", _) if self.is_crowded => return None,
                ("match" | "counter" | "log" | "limit" | "set", _) => {}
                ("accept", _) => return Some(Verdict::Accept),
                ("drop" | "reject", _) => return Some(Verdict::Drop),
                ("return", _) => return Some(Verdict::Return),
                ("jump", to) => {
                    let verdict = self.chain(to["target"].as_str().unwrap(), packet);
                    return (verdict != Verdict::Return).then_some(verdict);
                }
                _ => panic!("the model does not know {statement}"),
            }
        }
        None
    }

    fn holds(&self, test: &Value, packet: Flow) -> bool {
        let right = &test["right"];
        match test["left"]["meta"]["key"].as_str() {
            Some("time") if test["op"] == "<" => {
                let end: u16 = right.as_str().unwrap()[..4].parse().unwrap();
                return self.year.unwrap_or(2100) < end;
            }
            Some("skuid") => return self.contains(right, self.uid.into()) == (test["op"] == "=="),
            _ => {}
        }
        // A packet without the field, such as UDP asked for its TCP port, fails either way.
        let Some(field) = field(&test["left"], packet) else { return false };
        let is_state = test["left"]["ct"]["key"] == "state";
        let field = if is_state && self.is_invalid { symbol("invalid") } else { field };
        match test["op"].as_str().unwrap() {
            "==" => self.contains(right, field),
            "!=" => !self.contains(right, field),
            "in" => field & number(right) != 0,
            _ => panic!("the model does not know {test}"),
        }
    }

    fn contains(&self, values: &Value, field: u128) -> bool {
        if let Some(name) = values.as_str().and_then(|text| text.strip_prefix('@')) {
            return self.contains(&self.sets[name], field);
        }
        match values.get("set").unwrap_or(values) {
            Value::Null => false,
            Value::Array(list) => list.iter().any(|value| self.contains(value, field)),
            value => (bounds(value).0..=bounds(value).1).contains(&field),
        }
    }
}

pub fn hook_of(packet: Flow) -> &'static str {
    match (packet.from, packet.to) {
        (HOST, _) => "output",
        (_, HOST) => "input",
        (_, HOST_ON_LAN) => "published",
        _ => "forward",
    }
}

pub fn peer_of(packet: Flow) -> Address {
    if packet.from == HOST { packet.to } else { packet.from }
}

/// Every chain in these histories comes after DNAT.
fn field(left: &Value, packet: Flow) -> Option<u128> {
    let family = packet.family.unwrap();
    let network = if family == Family::V4 { "ip" } else { "ip6" };
    let transport = if packet.protocol == Protocol::Tcp { "tcp" } else { "udp" };
    let is_published = hook_of(packet) == "published";
    let (to, port) =
        if is_published { (CONTAINER, CONTAINER_PORT) } else { (packet.to, packet.port) };
    let (kind, detail) = only_entry(left);
    let text = |key: &str| detail[key].as_str().unwrap_or_default();

    let name = match kind {
        "&" => return Some(field(&detail[0], packet)? & number(&detail[1])),
        "payload" if ![network, transport, "th"].contains(&text("protocol")) => return None,
        "payload" => text("field"),
        "meta" | "ct" => text("key"),
        "fib" => {
            let end = if detail["flags"][0] == "daddr" { to } else { packet.from };
            return Some(symbol(if end == HOST { "local" } else { "unicast" }));
        }
        _ => panic!("the model does not know {left}"),
    };
    Some(match name {
        "saddr" => address(packet.from.ip(family)),
        "daddr" => address(to.ip(family)),
        "dport" => port.into(),
        "proto-dst" => packet.port.into(),
        "sport" | "proto-src" => 12_345,
        "l4proto" | "protocol" => symbol(transport),
        "nfproto" => symbol(if family == Family::V4 { "ipv4" } else { "ipv6" }),
        "iifname" | "oifname" | "iif" | "oif" => symbol("eth0"),
        "flags" => symbol("syn"),
        "state" => symbol("new"),
        "direction" => symbol("original"),
        "status" => u128::from(is_published) * symbol("dnat"),
        _ => panic!("the model does not know {left}"),
    })
}

fn bounds(value: &Value) -> (u128, u128) {
    let value = value.pointer("/elem/val").unwrap_or(value);
    if let Some(range) = value.get("range") {
        return (number(&range[0]), number(&range[1]));
    }
    let Some(prefix) = value.get("prefix") else { return (number(value), number(value)) };
    let width = if prefix["addr"].as_str().unwrap().contains(':') { 128 } else { 32 };
    let host_bits = width - prefix["len"].as_u64().unwrap() as u32;
    let first = number(&prefix["addr"]);
    (first, first | u128::MAX.unbounded_shr(128 - host_bits))
}

/// A list is taken as flags.
fn number(value: &Value) -> u128 {
    match value {
        Value::Number(number) => number.as_u64().unwrap().into(),
        Value::String(text) => text.parse().map_or_else(|_| symbol(text), address),
        Value::Array(flags) => flags.iter().map(number).sum(),
        _ => number(value.get("|").unwrap_or_else(|| panic!("the model does not know {value}"))),
    }
}

fn symbol(name: &str) -> u128 {
    match name {
        "original" | "eth0" => 0,
        "reply" | "invalid" | "lo" | "unicast" => 1,
        "established" | "syn" | "ipv4" | "local" => 2,
        "related" => 4,
        "tcp" => 6,
        "new" => 8,
        "ipv6" => 10,
        "ack" => 16,
        "udp" => 17,
        "dnat" => 32,
        "untracked" => 64,
        _ => panic!("the model does not know {name}"),
    }
}

fn address(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

fn only_entry(object: &Value) -> (&str, &Value) {
    let (key, value) = object.as_object().unwrap().iter().next().unwrap();
    (key, value)
}
