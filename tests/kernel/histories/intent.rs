//! A random source, and what it asks for, straight from the language's definition.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::model::{hook_of, peer_of};
use crate::harness::*;

pub const PEERS: [Address; 3] = [CLIENT, OFFICE, STRANGER];
pub const PORTS: [u16; 5] = [22, 80, 443, 5432, 8080];
pub const HOOKS: [&str; 6] = ["input", "input", "input", "output", "forward", "published"];
pub const FEED: &str = "feed";
const SETS: [&str; 2] = ["red", "blue"];
/// The name of `OFFICE`.
pub const NAME: &str = "office.example.org";
/// The years in which rules end. Real packets come after the first.
const ENDS: [Option<u16>; 6] = [None, None, None, Some(2001), Some(2400), Some(2450)];
const USERS: [Option<(&str, u32)>; 3] = [None, Some(("root", 0)), Some(("git", 1000))];

/// What a packet's fate depends on beside its headers. By default, those of a real packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    pub year: Option<u16>,
    pub uid: u32,
}

impl Circumstances {
    pub const OTHERS: [Self; 3] = [
        Self { year: None, uid: 1000 },
        Self { year: Some(2425), uid: 0 },
        Self { year: Some(2475), uid: 7 },
    ];
}

#[derive(Default)]
pub struct Intent {
    closed: usize,
    /// The `log` key of the defaults, and whether their `invalid` key leaves packets to the rules.
    log: &'static str,
    spares_invalid: bool,
    sets: [Vec<Address>; 2],
    /// The peers that the feed lists. One rule denies them a few inbound ports.
    feed: Vec<Address>,
    rules: BTreeMap<String, Rule>,
}

#[derive(Clone)]
struct Rule {
    allow: bool,
    hook: &'static str,
    protocol: Protocol,
    ports: Vec<u16>,
    peers: Option<Peers>,
    except: Option<Peers>,
    log: bool,
    /// Too high for the histories' own packets to reach.
    limit: &'static str,
    end: Option<u16>,
    /// Only for outbound rules.
    user: Option<(&'static str, u32)>,
    /// Whether an allow rule has `NAME` in place of its peers.
    is_by_name: bool,
}

#[derive(Clone)]
enum Peers {
    Listed(Vec<Address>),
    Set(usize),
    Named,
}

/// Each entry closes one more of input, output, forward and published.
const DEFAULTS: [&str; 5] = [
    "inbound: allow",
    "inbound: deny",
    "inbound: deny, outbound: deny",
    "inbound: deny, outbound: deny, forward: deny",
    "inbound: deny, outbound: deny, forward: deny, published: deny",
];
const LOGS: [&str; 3] = ["", ", log: [inbound]", ", log: [inbound, outbound, forward, published]"];
const INVALID: &str = ", invalid: { inbound: rules, outbound: rules, forward: rules }";
const LIMITS: [&str; 4] =
    ["", "", ", limit: { rate: 10000/second }", ", limit: { rate: 10000/second, per: source }"];
const FEED_PORTS: [u16; 3] = [22, 80, 443];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn some<T: Copy>(rng: &mut Rng, choices: &[T]) -> Vec<T> {
    (0..rng.usize(1..=3)).map(|_| pick(rng, choices)).collect()
}

fn toggle(set: &mut Vec<Address>, peer: Address) {
    match set.iter().position(|member| *member == peer) {
        Some(index) => drop(set.remove(index)),
        None => set.push(peer),
    }
}

impl Intent {
    pub fn random(rng: &mut Rng) -> Self {
        let mut intent = Self { closed: rng.usize(1..5), ..Self::default() };
        (0..10).for_each(|_| intent.edit(rng));
        intent
    }

    pub fn edit(&mut self, rng: &mut Rng) {
        let name = format!("r{}", rng.u8(..7));
        match (rng.u8(..17), self.rules.get_mut(&name)) {
            (0, _) => self.closed = rng.usize(..5),
            (1..=3, _) => toggle(&mut self.sets[rng.usize(..2)], pick(rng, &PEERS)),
            (4..=5, Some(_)) => drop(self.rules.remove(&name)),
            (6, Some(rule)) => rule.ports = some(rng, &PORTS),
            (7, Some(rule)) => rule.peers = Peers::random(rng),
            (8, Some(rule)) => rule.allow ^= true,
            (9, Some(rule)) => {
                let renamed = rule.clone();
                self.rules.remove(&name);
                self.rules.insert(format!("r{}", rng.u8(..7)), renamed);
            }
            (12, _) => self.log = pick(rng, &LOGS),
            (13, _) => self.spares_invalid ^= true,
            (14, Some(rule)) => rule.end = pick(rng, &ENDS),
            (15, Some(rule)) => (rule.hook, rule.user) = ("output", pick(rng, &USERS)),
            (16, Some(rule)) => rule.is_by_name ^= true,
            _ => drop(self.rules.insert(name, Rule::random(rng))),
        }
    }

    pub fn edit_feed(&mut self, rng: &mut Rng) {
        toggle(&mut self.feed, pick(rng, &PEERS));
    }

    pub fn allows(&self, packet: Flow) -> bool {
        self.allows_under(Circumstances::default(), packet)
    }

    pub fn allows_under(&self, Circumstances { year, uid }: Circumstances, packet: Flow) -> bool {
        let rules = self.rules.values().filter(|rule| {
            rule.end.is_none_or(|end| year.unwrap_or(2100) < end)
                && rule.user.is_none_or(|(_, own)| own == uid)
        });
        let says =
            |allow| rules.clone().any(|rule| rule.allow == allow && rule.matches(self, packet));
        let is_listed = (hook_of(packet), packet.protocol) == ("input", Protocol::Tcp)
            && FEED_PORTS.contains(&packet.port)
            && self.feed.contains(&packet.from);
        !is_listed && !says(false) && (says(true) || !self.is_closed_to(packet))
    }

    /// The same for an invalid packet of the flow, which is not a published one.
    pub fn allows_invalid(&self, packet: Flow) -> bool {
        self.allows(packet) && (self.spares_invalid || !self.is_closed_to(packet))
    }

    fn is_closed_to(&self, packet: Flow) -> bool {
        ["input", "output", "forward", "published"][..self.closed].contains(&hook_of(packet))
    }

    pub fn source(&self) -> Source {
        let invalid = if self.spares_invalid { INVALID } else { "" };
        let mut source =
            Source::with_defaults(&[DEFAULTS[self.closed], self.log, invalid].concat());
        for (name, members) in SETS.iter().zip(&self.sets) {
            source = source.set(name, members);
        }
        // These keep any one update from losing half of the feed.
        let others = (1..9).map(|number| format!("198.18.{number}.1"));
        let listed = Vec::from_iter(self.feed.iter().map(Address::to_string).chain(others));
        source = source
            .set(FEED, &listed)
            .names("named", &format!("dns: {NAME}"))
            .deny("listed", &format!("from: {FEED}, port: {FEED_PORTS:?}"));
        self.rules.iter().fold(source, |source, (name, rule)| source.rule(name, &rule.yaml()))
    }
}

impl Rule {
    fn random(rng: &mut Rng) -> Self {
        let hook = pick(rng, &HOOKS);
        Self {
            allow: rng.u8(..3) > 0,
            hook,
            protocol: pick(rng, &[Protocol::Tcp, Protocol::Tcp, Protocol::Udp]),
            ports: some(rng, &PORTS),
            peers: Peers::random(rng),
            except: Peers::random(rng).filter(|_| rng.u8(..3) == 0),
            log: rng.u8(..8) == 0,
            limit: pick(rng, &LIMITS),
            end: pick(rng, &ENDS),
            user: pick(rng, &USERS).filter(|_| hook == "output"),
            is_by_name: rng.u8(..4) == 0,
        }
    }

    fn peers(&self) -> Option<&Peers> {
        if self.allow && self.is_by_name { Some(&Peers::Named) } else { self.peers.as_ref() }
    }

    fn matches(&self, intent: &Intent, packet: Flow) -> bool {
        let peer = peer_of(packet);
        let includes = |peers: &Peers| match peers {
            Peers::Listed(list) => list.contains(&peer),
            Peers::Set(index) => intent.sets[*index].contains(&peer),
            Peers::Named => peer == OFFICE,
        };
        (self.hook, self.protocol) == (hook_of(packet), packet.protocol)
            && self.ports.contains(&packet.port)
            && self.peers().is_none_or(includes)
            && !self.except.as_ref().is_some_and(includes)
    }

    fn yaml(&self) -> String {
        let (direction, end) = match self.hook {
            "input" => ("inbound", "from"),
            "output" => ("outbound", "to"),
            other => (other, "from"),
        };
        let Self { protocol, ports, log, .. } = self;
        let action = if self.allow { "allow" } else { "deny" };
        let peers = self.peers().map(|peers| format!(", {end}: {}", peers.yaml()));
        let except =
            self.except.as_ref().map(|peers| format!(", except: {{ {end}: {} }}", peers.yaml()));
        let (peers, except) = (peers.unwrap_or_default(), except.unwrap_or_default());
        let user = self.user.map_or(String::new(), |(name, _)| format!(", user: {name}"));
        let end =
            self.end.map_or(String::new(), |year| format!(", expires: {year}-06-01T00:00:00Z"));
        let matching =
            format!("direction: {direction}, protocol: {protocol:?}, port: {ports:?}{peers}{user}");
        let limit = if self.allow { self.limit } else { "" };
        format!("action: {action}, log: {log}, match: {{ {matching} }}{except}{limit}{end}")
    }
}

impl Peers {
    fn random(rng: &mut Rng) -> Option<Self> {
        match rng.u8(..4) {
            0 => None,
            1 => Some(Self::Listed(some(rng, &PEERS))),
            _ => Some(Self::Set(rng.usize(..2))),
        }
    }

    fn yaml(&self) -> String {
        match self {
            Self::Listed(list) => {
                format!("[{}]", Vec::from_iter(list.iter().map(Address::to_string)).join(", "))
            }
            Self::Set(index) => SETS[*index].into(),
            Self::Named => "named".into(),
        }
    }
}
