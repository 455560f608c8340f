//! What the source and the config ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustc_hash::FxHashSet;

use super::feeds::Feeds;
use super::records::Resolved;
use crate::policy::{Action, Addresses, HostName, Pin, Place, Policy, Resolvable, SetName};
use crate::ruleset::names::{set_name, source_set_name};
use crate::ruleset::{
    Compiled, Digest, Element, POLICY_TABLE, Ruleset, Set, Unit, assemble, compile_rules,
};
use crate::traffic::Family;
use crate::traffic::Span;

#[derive(Clone)]
pub struct Desired {
    pub ruleset: Ruleset,
    pub feeds: Feeds,
    /// For how long each host name keeps an address.
    pub keeps: Arc<BTreeMap<HostName, Duration>>,
    /// `ruleset` with the rules that have ended, if any has, and their versions.
    ended: Option<Arc<(Ruleset, BTreeSet<Digest>)>>,
    /// The source's rules, in the order of their keys.
    rules: Arc<[Arc<Compiled>]>,
    /// The outbound default that they were compiled for.
    outbound: Option<Action>,
    /// `None` without a usable source. Then only the pins are known.
    sets: Option<BTreeMap<SetName, Arc<Addresses>>>,
}

impl Desired {
    pub fn new(policy: Option<&Policy>, pins: &[Pin]) -> Self {
        Self::of(policy, policy.map(compile_rules).unwrap_or_default(), pins)
    }

    /// For a `policy` that lacks the rules of the `unchanged` files, which are taken from here.
    /// `None` if they would compile differently now, or if two rules have one name.
    pub fn updated(
        &self,
        policy: &Policy,
        unchanged: &BTreeSet<Arc<str>>,
        pins: &[Pin],
    ) -> Option<Self> {
        self.outbound.filter(|outbound| *outbound == policy.defaults.outbound)?;
        let unchanged = FxHashSet::from_iter(unchanged);
        let kept = self.rules.iter().filter(|rule| unchanged.contains(&rule.place.file));
        let mut rules = Vec::from_iter(kept.cloned().chain(compile_rules(policy)));
        rules.sort_by(|a, b| a.key().cmp(&b.key()));
        rules.is_sorted_by(|a, b| a.key() < b.key()).then(|| Self::of(Some(policy), rules, pins))
    }

    fn of(policy: Option<&Policy>, rules: Vec<Arc<Compiled>>, pins: &[Pin]) -> Self {
        let sets = policy.map(|policy| policy.sets.clone());
        Self {
            ruleset: assemble(policy, &rules, pins),
            feeds: Feeds::default(),
            keeps: Arc::new(policy.map(|policy| policy.keeps.clone()).unwrap_or_default()),
            ended: None,
            rules: rules.into(),
            outbound: policy.map(|policy| policy.defaults.outbound),
            sets,
        }
    }

    pub fn with_feeds(self, feeds: Feeds) -> Self {
        Self { feeds, ..self }
    }

    /// What is asked for at `now`, on a host that has `resolved` this.
    pub fn as_of(self: &Arc<Self>, now: Timestamp, resolved: &Resolved) -> Arc<Self> {
        let has_ended = self.ruleset.first_end().is_some_and(|end| end <= now);
        if !has_ended && self.ruleset.resolvables().is_empty() {
            return self.clone();
        }
        let mut current = Self::clone(self);
        resolved.fill(&mut current.ruleset);
        if has_ended {
            let ended = current.ruleset.rules().filter(|(.., rule)| rule.has_ended(now));
            let versions = ended.filter_map(|(.., rule)| Some(rule.unit()?.version)).collect();
            current.ended = Some(Arc::new((current.ruleset.clone(), versions)));
            current.ruleset = current.ruleset.without_ended(now);
        }
        Arc::new(current)
    }

    /// All that the source states, whether it has ended or not.
    pub(super) fn stated(&self) -> &Ruleset {
        self.ended.as_ref().map_or(&self.ruleset, |ended| &ended.0)
    }

    pub(super) fn has_ended(&self, unit: &Unit) -> bool {
        self.ended.as_ref().is_some_and(|ended| ended.1.contains(&unit.version))
    }

    /// The names, users and groups of the rules that have not ended by `now`.
    pub fn resolvables(&self, now: Timestamp) -> BTreeSet<Resolvable> {
        match self.ruleset.resolvables() {
            none if none.is_empty() => none,
            _ => self.ruleset.clone().without_ended(now).resolvables(),
        }
    }

    /// Where the source states `unit`, if it still does.
    pub fn place_of(&self, unit: &Unit) -> Option<&Place> {
        self.stating().find(|rule| rule.unit.version == unit.version).map(|rule| &rule.place)
    }

    /// Where the source states each of its rules, by the version that it asks for.
    pub fn places(&self) -> BTreeMap<Digest, &Place> {
        self.stating().map(|rule| (rule.unit.version, &rule.place)).collect()
    }

    fn stating(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.rules.iter().filter(|rule| !self.has_ended(&rule.unit))
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn has_policy(&self) -> bool {
        self.sets.is_some()
    }

    /// The source's version of a live set, whether or not a rule here still uses it.
    pub(super) fn version_of(&self, live: &Set) -> Set {
        let compiled = self.ruleset.table(POLICY_TABLE).and_then(|table| table.set(&live.name));
        compiled.cloned().unwrap_or_else(|| {
            let members = self.members_of(live).iter().copied().map(Element::member);
            Set { elements: Arc::new(members.collect()), ..live.clone() }
        })
    }

    /// What the source has in the set `live`. An alias has no members of its own there.
    fn members_of(&self, live: &Set) -> &[Span] {
        let defined = || {
            let name = source_set_name(&live.name).parse().ok()?;
            let is_it = |family: &Family| set_name(&name, *family) == live.name;
            Some(self.sets.as_ref()?.get(&name)?.of(Family::ALL.into_iter().find(is_it)?))
        };
        defined().unwrap_or_default()
    }

    /// Whether dropping `live` from the kernel would lose nothing that the source does not have.
    pub(super) fn has_every_member_of(&self, live: &Set) -> bool {
        let members = self.members_of(live);
        live.elements.iter().all(|element| {
            element.ours && element.span().is_some_and(|span| span.without(members).is_empty())
        })
    }
}
