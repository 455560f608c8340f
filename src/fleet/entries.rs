//! What each rule of a source matches, and on which hosts.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use super::{Fleet, Hosts};
use crate::policy::{Action, Addresses, Rule, SetName};
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Cache, Digest, Evaluator, Set, Translations, address_set, compile_alone};
use crate::source::Scoped;
use crate::traffic::{Direction, Family, Traffic};

pub type Sets = BTreeMap<SetName, Arc<Addresses>>;

/// A rule on those of its hosts where it comes to the same. Most rules have one entry.
pub struct Entry<'s> {
    pub rule: &'s Arc<Rule>,
    pub hosts: Hosts,
    /// The members that its sets have there.
    pub sets: Sets,
    /// The kernel's sets that it looks in.
    pub lookups: Vec<(SetName, Family)>,
    /// Stands for its units.
    pub version: Digest,
    /// What it decides on, of the packets that get to it. For NAT, also what it translates.
    pub traffic: Traffic,
    /// For an entry of `nat`, what it would do if it were alone.
    pub translations: Translations,
}

/// Work that the rules of a fleet share.
#[derive(Default)]
pub struct Meanings {
    cache: Cache,
    /// By the address of the members, which the source keeps alive.
    compiled: RefCell<BTreeMap<(SetName, *const Addresses, Family), Set>>,
    partitions: RefCell<BTreeMap<Vec<String>, Rc<[Hosts]>>>,
}

impl<'s> Fleet<'s> {
    /// In the order of `rules`. One that selects no host has no entry.
    pub(super) fn entries(
        &self,
        rules: impl IntoIterator<Item = &'s Scoped<Arc<Rule>>>,
    ) -> Vec<Entry<'s>> {
        let open = self.with_default(Direction::Outbound, Action::Allow);
        let mut entries = Vec::new();
        for Scoped { hosts, item: rule } in rules {
            let hosts = self.population.select(hosts);
            // Under a closed outbound default, some services get rules for their answers.
            let by_default = match rule.matches.unpaired.is_empty() {
                true => vec![(hosts, Action::Allow)],
                false => vec![(&hosts & &open, Action::Allow), (&hosts - &open, Action::Deny)],
            };
            for (hosts, outbound) in by_default {
                let parts = self.by_members(rule.sets());
                let parts = parts.iter().map(|part| part & &hosts).filter(|it| !it.is_empty());
                entries.extend(parts.map(|hosts| self.entry(rule, hosts, outbound)));
            }
        }
        entries
    }

    /// All hosts, in parts that agree on the members of these sets.
    pub(super) fn by_members<'n>(&self, sets: impl Iterator<Item = &'n SetName>) -> Rc<[Hosts]> {
        let sets = sets.filter_map(|name| self.source.sets.get(name));
        let labels = BTreeSet::from_iter(sets.flat_map(|set| set.depends_on()));
        let mut known = self.meanings.partitions.borrow_mut();
        let parts = known.entry(labels.iter().copied().cloned().collect()).or_insert_with(|| {
            match labels.is_empty() || !self.population.is_listed() {
                true => [Traffic::EVERYTHING].into(),
                false => self.population.by_values(&labels).into(),
            }
        });
        parts.clone()
    }

    /// `hosts` agree on the members of the rule's sets.
    pub(super) fn entry<'r>(
        &self,
        rule: &'r Arc<Rule>,
        hosts: Hosts,
        outbound: Action,
    ) -> Entry<'r> {
        let named = Vec::from_iter(rule.sets().filter_map(|it| self.source.sets.get_key_value(it)));
        let labels =
            if named.is_empty() { Default::default() } else { self.population.first(&hosts).1 };
        let sets = Sets::from_iter(
            named.iter().map(|(name, set)| ((*name).clone(), set.members_on(&labels))),
        );

        let mut lookups = Vec::new();
        let table = compile_alone(rule, outbound, |name, family| {
            let (members, mut compiled) = (sets.get(name)?, self.meanings.compiled.borrow_mut());
            lookups.push((name.clone(), family));
            let set = compiled.entry((name.clone(), Arc::as_ptr(members), family));
            Some(set.or_insert_with(|| address_set(name, members.of(family), family)).clone())
        });
        let evaluator = Evaluator::new(&table, &self.meanings.cache);
        let traffic = Traffic::union_of(table.rules().filter_map(|(chain, rule)| {
            let (share, outcome) = (share_of(frame_direction(&chain.name)?), evaluator.rule(rule));
            Some(&(&outcome.accept | &outcome.drop) & &share)
        }));
        let translations = Translations::of([&table], &self.meanings.cache);
        let traffic =
            Traffic::union_of([traffic, translations.touched(), translations.hairpinned.clone()]);
        let units = table.rules().filter_map(|(_, rule)| Some(rule.unit()?.version));
        Entry {
            rule,
            hosts,
            sets,
            lookups,
            version: Digest::of(BTreeSet::from_iter(units)),
            traffic,
            translations,
        }
    }
}

/// The packets that the rules of `direction` get to see. Those for `forward` see no published one.
pub fn share_of(direction: Direction) -> Traffic {
    match direction {
        Direction::Forward => &Traffic::going(direction) - &Traffic::after_dnat(),
        _ => Traffic::going(direction),
    }
}
