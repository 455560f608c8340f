//! What the source and the config ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::feeds::Feeds;
use super::records::Resolved;
use crate::policy::{Addresses, HostName, Pin, Place, Policy, Resolvable, SetName};
use crate::ruleset::names::{set_name, source_set_name};
use crate::ruleset::{Digest, Element, POLICY_TABLE, Role, Ruleset, Set, Unit, compile};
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
    /// Where each rule is written, by its name and by whether it is an entry of `nat`.
    places: Arc<BTreeMap<(String, bool), Place>>,
    /// `None` without a usable source. Then only the pins are known.
    sets: Option<BTreeMap<SetName, Arc<Addresses>>>,
}

impl Desired {
    pub fn new(policy: Option<&Policy>, pins: &[Pin]) -> Self {
        let places = policy
            .iter()
            .flat_map(|policy| &policy.rules)
            .map(|rule| ((rule.name.to_string(), rule.nat.is_some()), rule.place.clone()));
        let sets = policy.map(|policy| policy.sets.clone());
        Self {
            ruleset: compile(policy, pins),
            feeds: Feeds::default(),
            keeps: Arc::new(policy.map(|policy| policy.keeps.clone()).unwrap_or_default()),
            ended: None,
            places: Arc::new(places.collect()),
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
        self.places().get(&unit.version).copied()
    }

    /// Where the source states each of its rules, by the version that it asks for.
    pub fn places(&self) -> BTreeMap<Digest, &Place> {
        let units = self.ruleset.rules().filter_map(|(.., rule)| rule.unit());
        let place = |unit: &Unit| self.places.get(&(unit.name.clone(), unit.role == Role::Nat));
        let rules = units.filter(|unit| unit.role.is_named_in_source());
        rules.filter_map(|unit| Some((unit.version, place(unit)?))).collect()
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
