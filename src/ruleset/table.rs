//! Tables, chains, sets and objects, as the kernel holds them.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Digest, Raw, Rule, wire};
use crate::traffic::{Direction, Family, Span};

/// The table that holds the policy.
pub const POLICY_TABLE: &str = "fwagent";
/// The table that holds the pins.
pub const PROTECTED_TABLE: &str = "fwagent_protected";
/// The kernel's number for the `inet` family.
pub const INET: u8 = 1;

/// Whichever of the agent's two tables exist, or, for analysis, other programs' tables.
#[derive(Clone, Debug, Default)]
pub struct Ruleset {
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub family: u8,
    pub name: String,
    pub flags: u32,
    /// The kernel's number for this table, which changes when it is deleted and made again.
    pub handle: u64,
    pub userdata: Raw,
    pub chains: Vec<Chain>,
    pub sets: Vec<Set>,
    pub objects: Vec<Object>,
}

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub drops_by_policy: bool,
    pub userdata: Raw,
    pub rules: Vec<Rule>,
    /// Whether the agent made it.
    pub ours: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub number: u32,
    pub priority: i32,
    /// `filter`, `nat` or `route`.
    pub kind: String,
    pub devices: Raw,
}

#[derive(Clone, Debug, Default)]
pub struct Set {
    pub name: String,
    pub flags: u32,
    pub key_type: u32,
    pub key_len: u32,
    pub attrs: Raw,
    /// Those with keys come first, in order.
    pub elements: Arc<Vec<Element>>,
    pub ours: bool,
    /// The members that the host has [resolved](super::resolved) for it, in order.
    pub resolved: Arc<Vec<Element>>,
    /// Never set in the kernel's form.
    pub alias: Option<Alias>,
}

/// Makes a set a second name for a range of another set. A lookup in the alias finds that range.
/// The alias's own elements were added by hand outside it, and a lookup under either name finds them.
#[derive(Clone, Debug)]
pub struct Alias {
    pub of: String,
    pub range: Span,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    span: Span,
    keyed: bool,
    pub ours: bool,
    attrs: Raw,
}

/// A named counter, quota, limit or the like, or a flowtable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub kind: ObjectKind,
    pub name: String,
    pub attrs: Raw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ObjectKind {
    Stateful(u32),
    Flowtable,
}

impl Ruleset {
    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == name)
    }

    pub fn table_mut(&mut self, name: &str) -> Option<&mut Table> {
        self.tables.iter_mut().find(|table| table.name == name)
    }

    /// Takes the tables' handles from `live`, so that a record of what was sent names those tables.
    pub fn with_table_handles_of(mut self, live: &Self) -> Self {
        for table in &mut self.tables {
            table.handle = live.table(&table.name).map_or(0, |live| live.handle);
        }
        self
    }

    /// Keeps no second copy of the rules that `other` has too.
    pub fn share_rules_with(&mut self, other: &Self) {
        let twins =
            FxHashMap::from_iter(other.rules().map(|(.., rule)| (rule.fingerprint(), rule)));
        for rule in self.tables.iter_mut().flat_map(Table::rules_mut) {
            twins.get(&rule.fingerprint()).inspect(|twin| rule.share_with(twin));
        }
    }

    pub fn rule_count(&self) -> usize {
        self.tables.iter().map(Table::rule_count).sum()
    }

    /// Every rule outside anonymous chains, with its place.
    pub fn rules(&self) -> impl Iterator<Item = (&Table, &Chain, &Rule)> {
        self.tables
            .iter()
            .flat_map(|table| table.rules().map(move |(chain, rule)| (table, chain, rule)))
    }
}

impl Table {
    pub const DORMANT: u32 = 1;
    /// `owner` and `persist`. `owner` alone would delete the table when our socket closes.
    pub const LOCKED: u32 = 2 | 4;
    pub const OWNED: u32 = 2;

    pub fn new(name: &str) -> Self {
        Self { family: INET, name: name.into(), ..Self::default() }
    }

    pub fn is_ours(family: u8, name: &str) -> bool {
        family == INET && [POLICY_TABLE, PROTECTED_TABLE].contains(&name)
    }

    /// Whether nothing in it has been made or changed by hand.
    pub fn is_all_ours(&self) -> bool {
        self.objects.iter().all(|object| object.helper().is_some())
            && self.chains.iter().all(|chain| chain.ours && !chain.drops_by_policy)
            && self.rules().all(|(_, rule)| !rule.is_by_hand())
            && self.sets.iter().all(|set| {
                set.ours && (set.is_volatile() || set.elements.iter().all(|element| element.ours))
            })
    }

    pub fn has_nat(&self) -> bool {
        self.chains.iter().any(|chain| chain.hook.as_ref().is_some_and(Hook::is_nat))
    }

    pub fn rule_count(&self) -> usize {
        self.chains.iter().map(|chain| chain.rules.len()).sum()
    }

    pub fn is_dormant(&self) -> bool {
        self.flags & Self::DORMANT != 0
    }

    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.iter().find(|chain| chain.name == name)
    }

    pub fn set(&self, name: &str) -> Option<&Set> {
        self.sets.iter().find(|set| set.name == name)
    }

    /// The sets whose elements are a source's addresses, or none at all if the host resolves them.
    pub fn address_sets(&self) -> impl Iterator<Item = &Set> + Clone {
        self.sets.iter().filter(|set| set.ours && !set.is_volatile())
    }

    pub fn rules(&self) -> impl Iterator<Item = (&Chain, &Rule)> {
        self.chains.iter().flat_map(|chain| chain.rules.iter().map(move |rule| (chain, rule)))
    }

    pub fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.chains.iter_mut().flat_map(|chain| &mut chain.rules)
    }

    /// As `nft` names it: `inet fwagent`.
    pub fn title(&self) -> String {
        let family = match self.family {
            INET => "inet",
            2 => "ip",
            3 => "arp",
            5 => "netdev",
            7 => "bridge",
            10 => "ip6",
            _ => "other",
        };
        format!("{family} {}", self.name)
    }
}

impl Chain {
    /// The chain without its rules.
    pub fn emptied(&self) -> Self {
        let Self { name, hook, drops_by_policy, userdata, rules: _, ours } = self;
        Self {
            name: name.clone(),
            hook: hook.clone(),
            drops_by_policy: *drops_by_policy,
            userdata: userdata.clone(),
            rules: Vec::new(),
            ours: *ours,
        }
    }
}

impl Hook {
    pub const PREROUTING: u32 = 0;
    pub const INPUT: u32 = 1;
    pub const FORWARD: u32 = 2;
    pub const OUTPUT: u32 = 3;
    pub const POSTROUTING: u32 = 4;
    pub const INGRESS: u32 = 5;

    const DEFRAG_PRIORITY: i32 = -400;
    const CONNTRACK_PRIORITY: i32 = -200;

    pub fn filter(number: u32, priority: i32) -> Self {
        Self { number, priority, kind: "filter".into(), devices: Raw::default() }
    }

    pub fn is_nat(&self) -> bool {
        self.kind == "nat"
    }

    pub fn is_before_routing(&self) -> bool {
        [Self::INGRESS, Self::PREROUTING].contains(&self.number)
    }

    /// Whether conntrack may not have looked at the packet yet.
    pub fn is_before_conntrack(&self) -> bool {
        let has_conntrack = [Self::PREROUTING, Self::OUTPUT].contains(&self.number);
        self.number == Self::INGRESS
            || (has_conntrack && !self.is_nat() && self.priority <= Self::CONNTRACK_PRIORITY)
    }

    /// Whether the kernel may not have joined the fragments of a packet yet.
    pub fn sees_fragments(&self) -> bool {
        self.is_before_routing()
            && self.is_before_conntrack()
            && (self.number == Self::INGRESS || self.priority <= Self::DEFRAG_PRIORITY)
    }

    /// The hooks that a packet passes, in order.
    pub fn path(direction: Direction) -> &'static [u32] {
        match direction {
            Direction::Inbound => &[Self::INGRESS, Self::PREROUTING, Self::INPUT],
            Direction::Outbound => &[Self::OUTPUT, Self::POSTROUTING],
            Direction::Published => &[Self::FORWARD, Self::POSTROUTING],
            Direction::Forward => {
                &[Self::INGRESS, Self::PREROUTING, Self::FORWARD, Self::POSTROUTING]
            }
        }
    }

    pub fn directions(&self) -> impl Iterator<Item = Direction> {
        Direction::ALL.into_iter().filter(|direction| Self::path(*direction).contains(&self.number))
    }
}

impl Set {
    pub const ANONYMOUS: u32 = 0x1;
    pub const CONSTANT: u32 = 0x2;
    pub const INTERVAL: u32 = 0x4;
    pub const TIMEOUT: u32 = 0x10;
    pub const DYNAMIC: u32 = 0x20;
    pub const CONCATENATED_RANGES: u32 = 0x80;

    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Whether packets or time change its elements, so that they are not drift.
    pub fn is_volatile(&self) -> bool {
        self.has(Self::TIMEOUT | Self::DYNAMIC)
    }

    /// Whether packets may have filled it, so that adding anything could be refused.
    pub fn can_fill_up(&self) -> bool {
        self.is_volatile()
            && wire::Attrs(&self.attrs)
                .nested(wire::abi::set::DESCRIPTION)
                .get(wire::abi::set::DESCRIPTION_SIZE)
                .is_some()
    }

    /// The name of the set that this one is an alias of, or else its own.
    pub fn origin(&self) -> &str {
        self.alias.as_ref().map_or(&self.name, |alias| &alias.of)
    }

    /// The family of an address set.
    pub fn family(&self) -> Family {
        if self.key_len == 4 { Family::V4 } else { Family::V6 }
    }

    /// For an `element` that has no [span](Element::span), the place and the range of each part of its key.
    pub fn joined_key(&self, element: &Element) -> Option<Vec<(Range<usize>, Span)>> {
        use wire::abi::{data, element};
        let end = |kind| wire::Attrs(element.attrs()).nested(kind).get(data::VALUE);
        let first = end(element::KEY)?;
        let last = end(element::KEY_END).unwrap_or(first);
        // `nft` gives each part's type six bits. These are IPv6 addresses, interfaces and MACs.
        let types =
            (0..6).rev().map(|part| self.key_type >> (6 * part) & 63).skip_while(|it| *it == 0);
        let (mut parts, mut at) = (Vec::new(), 0);
        for len in types.map(|kind| match kind {
            8 | 41 => 16,
            9 => 8,
            _ => 4,
        }) {
            let [first, last] = [first, last].map(|key| key.get(at..at + len).map(super::number));
            parts.push((at..at + len, Span::new(first?, last?)));
            at += len;
        }
        (at == first.len()).then_some(parts)
    }

    pub fn spans(&self) -> Vec<Span> {
        self.elements.iter().filter_map(Element::span).collect()
    }

    /// The addresses of its members, apart from those added by hand.
    pub fn our_spans(&self) -> impl Iterator<Item = Span> {
        self.elements.iter().filter(|element| element.ours).filter_map(Element::span)
    }

    /// Its elements without those added by hand. They are shared if possible, because a set that
    /// shares its elements with the live one is neither compared nor read back.
    pub fn our_members(&self) -> Arc<Vec<Element>> {
        if self.elements.iter().all(|element| element.ours) {
            return self.elements.clone();
        }
        Arc::new(self.elements.iter().filter(|element| element.ours).cloned().collect())
    }

    pub fn element(&self, span: Option<Span>) -> Option<&Element> {
        let found = self.elements.binary_search_by_key(&(false, span), Element::order);
        self.elements.get(found.ok()?)
    }

    /// Adds as much of `others` as it does not cover yet.
    pub fn absorb<'a>(&mut self, others: impl Iterator<Item = &'a Element>) {
        let mut others = others.peekable();
        if others.peek().is_none() {
            return;
        }
        let (covered, mut extra) = (self.spans(), Vec::new());
        let unkeyed = self.elements.iter().filter(|element| element.span().is_none());
        let unkeyed: FxHashSet<_> = unkeyed.map(wire::element_settings).collect();
        for other in others {
            match other.span() {
                Some(span) => {
                    extra.extend(span.without(&covered).into_iter().map(|gap| other.narrowed(gap)))
                }
                None if unkeyed.contains(&wire::element_settings(other)) => {}
                None => extra.push(other.clone()),
            }
        }
        if !extra.is_empty() {
            let elements = Arc::make_mut(&mut self.elements);
            elements.extend(extra);
            elements.sort_by_key(Element::order);
        }
    }

    /// Covers its definition and, unless it is volatile, its elements.
    pub fn fingerprint(&self) -> Digest {
        wire::fingerprint(|encoder| encoder.set(self))
    }

    /// Whether a rule written for `other` could use this set instead.
    pub fn can_stand_for(&self, other: &Set) -> bool {
        (self.flags, self.key_type, self.key_len) == (other.flags, other.key_type, other.key_len)
    }
}

impl Object {
    pub fn fingerprint(&self) -> Digest {
        wire::fingerprint(|encoder| encoder.object(self))
    }
}

impl Element {
    /// A member that the agent puts in one of its sets.
    pub fn member(span: Span) -> Self {
        Self { span, keyed: true, ours: true, attrs: Raw::default() }
    }

    /// Without a `span`, the key is among the attributes.
    pub fn new(span: Option<Span>, attrs: Raw) -> Self {
        Self { span: span.unwrap_or(Span::one(0u8)), keyed: span.is_some(), ours: false, attrs }
    }

    /// The keys that it covers, unless they are wider than 16 bytes or not a plain range.
    pub fn span(&self) -> Option<Span> {
        self.keyed.then_some(self.span)
    }

    /// Its place among a set's elements.
    pub fn order(&self) -> (bool, Option<Span>) {
        (!self.keyed, self.span())
    }

    pub fn attrs(&self) -> &[u8] {
        &self.attrs
    }

    /// What its counter has seen, if it has one.
    pub fn packets(&self) -> Option<u64> {
        use wire::abi::{counter, element, expr};
        wire::Attrs(self.attrs())
            .nested(element::EXPRESSION)
            .nested(expr::DATA)
            .u64(counter::PACKETS)
    }

    pub fn into_ours(self) -> Self {
        Self { ours: true, ..self }
    }

    pub fn narrowed(&self, span: Span) -> Self {
        Self { span, ..self.clone() }
    }
}
