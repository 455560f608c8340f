//! The ruleset that results from making some changes.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Change, Edit, HandRule};
use super::desired::Desired;
use super::member_edits::MemberEdits;
use super::ownership::absent;
use super::pins;
use crate::ruleset::names::{frame_direction, is_nat_chain};
use crate::ruleset::{
    Chain, Digest, Name, POLICY_TABLE, Rule, Ruleset, Set, Table, by_name, order,
};

#[derive(Default)]
struct Edits<'a> {
    installs: FxHashMap<Digest, Option<Digest>>,
    retired: FxHashSet<Digest>,
    hand_rules: FxHashSet<&'a HandRule>,
    named: FxHashSet<(&'a str, &'a Name)>,
    policies: FxHashSet<(&'a str, &'a str)>,
    members: FxHashMap<&'a str, (&'a Set, MemberEdits)>,
}

/// Makes the changes, and drops whatever nothing uses any more.
pub fn apply<'a>(
    current: &Ruleset,
    desired: &Desired,
    changes: impl IntoIterator<Item = &'a Change>,
) -> Ruleset {
    let mut next = apply_only(current, desired, changes);
    for table in &mut next.tables {
        tidy(table, |set| desired.has_every_member_of(set));
    }
    next
}

/// Makes the changes and drops nothing else, for a command that must do only what it names.
pub fn apply_only<'a>(
    current: &Ruleset,
    desired: &Desired,
    changes: impl IntoIterator<Item = &'a Change>,
) -> Ruleset {
    let edits = Edits::new(changes);
    let mut next = current.clone();
    for table in &mut next.tables {
        let wanted = desired.ruleset.table(&table.name);
        if let Some(wanted) = wanted {
            edits.install(table, wanted);
        }
        edits.remove(table);
        if table.name == POLICY_TABLE {
            for set in &mut table.sets {
                if let Some((wanted, edits)) = edits.members.get(&*set.name) {
                    edits.apply(set, wanted);
                }
            }
        }
        if let Some(wanted) = wanted {
            add_what_rules_need(table, wanted);
        }
        table.supply();
        order::put_limits_last(table);
    }
    pins::put_first(&mut next);
    next
}

/// Drops the agent's chains and sets that nothing uses, if they hold nothing or are `dispensable`.
pub fn tidy(table: &mut Table, dispensable: impl Fn(&Set) -> bool) {
    let used: FxHashSet<_> = table.references().into_values().flatten().collect();
    table.chains.retain(|chain| {
        // With its last NAT chain gone, the kernel would stop translating the open connections.
        let is_frame = frame_direction(&chain.name).is_some() || is_nat_chain(chain);
        let is_needed = is_frame || used.contains(&chain.as_name());
        !chain.ours || is_needed || chain.drops_by_policy || !chain.rules.is_empty()
    });
    let is_needed = |set: &&Set| {
        let is_spare = || set.is_volatile() || set.elements.is_empty() || dispensable(set);
        set.ours && (used.contains(&set.as_name()) || !is_spare())
    };
    // A set and its aliases stay or go together.
    let needed: FxHashSet<_> =
        table.sets.iter().filter(is_needed).map(|set| set.origin().to_owned()).collect();
    table.sets.retain(|set| !set.ours || needed.contains(set.origin()));
}

fn add_what_rules_need(table: &mut Table, wanted: &Table) {
    let used: FxHashSet<_> = table.rules().flat_map(|(_, rule)| rule.references()).collect();
    let present =
        table.chains.iter().map(Chain::as_name).chain(table.sets.iter().map(Set::as_name));
    let missing = &used - &present.collect();
    let chains = wanted.chains.iter().filter(|chain| missing.contains(&chain.as_name()));
    table.chains.extend(chains.map(Chain::emptied));
    table.sets.extend(wanted.sets.iter().filter(|set| missing.contains(&set.as_name())).cloned());
}

impl<'a> Edits<'a> {
    fn new(changes: impl IntoIterator<Item = &'a Change>) -> Self {
        let mut all = Self::default();
        for edit in changes.into_iter().flat_map(|change| &change.edits) {
            match edit {
                Edit::Install { version, replacing } => {
                    all.installs.extend([(*version, *replacing)])
                }
                Edit::Retire { version } => all.retired.extend([*version]),
                Edit::RemoveHandRule(rule) => all.hand_rules.extend([rule]),
                Edit::RemoveNamed { table, name } => all.named.extend([(table.as_str(), name)]),
                Edit::AcceptByPolicy { table, chain } => {
                    all.policies.extend([(table.as_str(), chain.as_str())])
                }
                Edit::AddMembers(set) => all.members_of(set).add = true,
                Edit::RemoveMembers(set) => all.members_of(set).remove_ours = true,
                Edit::RemoveHandMembers(set) => all.members_of(set).remove_hand = true,
            }
        }
        all
    }

    fn members_of(&mut self, wanted: &'a Set) -> &mut MemberEdits {
        &mut self.members.entry(&wanted.name).or_insert((wanted, MemberEdits::default())).1
    }

    fn install(&self, table: &mut Table, wanted: &Table) {
        let present = by_name(&table.chains, |chain| &chain.name);
        let (mut arriving, mut new_chains) = (FxHashMap::default(), Vec::new());
        for chain in &wanted.chains {
            let old = present.get(&*chain.name);
            let [wanted, live] = [Some(chain), old.copied()].map(|it| self.to_install(it));
            let rules = Vec::from_iter(absent(&wanted, &live).cloned());
            if !rules.is_empty() {
                new_chains.extend(old.is_none().then(|| chain.emptied()));
                arriving.insert(&chain.name, rules);
            }
        }
        table.chains.extend(new_chains);
        let limiting = &order::limiting_chains(table) | &order::limiting_chains(wanted);
        let hand_edits = order::HandEdits::of(table);
        for chain in &mut table.chains {
            if let Some(rules) = arriving.remove(&chain.name) {
                self.insert(chain, rules);
                let is_new = |rule: &Rule| self.installs.contains_key(&rule.place());
                order::sort_by_name(chain, &limiting, &hand_edits, is_new);
            }
        }
    }

    /// The rules of `chain` whose units are being installed.
    fn to_install(&self, chain: Option<&Chain>) -> Vec<Rule> {
        let is_installed = |rule: &&Rule| {
            rule.unit().is_some_and(|unit| self.installs.contains_key(&unit.version))
        };
        chain.into_iter().flat_map(|chain| &chain.rules).filter(is_installed).cloned().collect()
    }

    fn insert(&self, chain: &mut Chain, arriving: Vec<Rule>) {
        let places = LazyCell::new(|| FxHashSet::from_iter(chain.rules.iter().map(Rule::place)));
        let mut in_place: FxHashMap<Digest, Vec<Rule>> = FxHashMap::default();
        let mut by_slot: BTreeMap<u32, Vec<Rule>> = BTreeMap::new();
        for (rule, owner) in arriving.iter().filter_map(|rule| Some((rule, rule.owner.as_ref()?))) {
            let replacing = self.installs.get(&owner.unit.version).copied().flatten();
            match replacing.filter(|old| owner.slot == 0 && places.contains(old)) {
                Some(old) => in_place.entry(old).or_default().push(rule.clone()),
                None => by_slot.entry(owner.slot).or_default().push(rule.clone()),
            }
        }
        drop(places);
        for old in std::mem::take(&mut chain.rules) {
            chain.rules.extend(in_place.remove(&old.place()).unwrap_or_default());
            chain.rules.push(old);
        }
        for (slot, rules) in by_slot {
            // A new default takes the old one's place, so that dead rules behind it stay dead.
            let comes_later = |old: &Rule| {
                old.owner.as_ref().is_some_and(|owner| {
                    owner.slot > slot || (slot > 0 && owner.slot == slot && self.is_retired(old))
                })
            };
            let at = chain.rules.iter().position(comes_later).unwrap_or(chain.rules.len());
            chain.rules.splice(at..at, rules);
        }
    }

    fn remove(&self, table: &mut Table) {
        let table_name = table.name.as_str();
        let removed =
            self.hand_rules.iter().map(|rule| (frame_direction(&rule.chain), rule.fingerprint));
        let removed: FxHashSet<_> = removed.collect();
        let stays = |name: Name| !self.named.contains(&(table_name, &name));
        table.chains.retain(|chain| stays(chain.as_name()));
        table.sets.retain(|set| stays(set.as_name()));
        table.objects.retain(|object| stays(Name::Object(object.kind, object.name.clone())));
        for chain in &mut table.chains {
            chain.drops_by_policy &= !self.policies.contains(&(table_name, &chain.name));
            chain.rules.retain(|rule| {
                let as_hand_rule = || HandRule::new(table_name, &chain.name, rule);
                // Blocks of two directions can have one fingerprint, so a twin goes only with the
                // block of its own direction.
                let has_lost_its_block = |block| {
                    let direction =
                        frame_direction(&chain.name).map(|way| rule.twin_direction(way));
                    removed.contains(&(direction, block))
                };
                if rule.is_by_hand() {
                    !self.hand_rules.contains(&as_hand_rule())
                        && !rule.twin_of().is_some_and(has_lost_its_block)
                } else {
                    !self.is_retired(rule)
                }
            });
        }
    }

    fn is_retired(&self, rule: &Rule) -> bool {
        rule.unit().is_some_and(|unit| self.retired.contains(&unit.version))
    }
}
