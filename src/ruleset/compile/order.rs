//! The order of the source's rules in their chains.
//!
//! No rule passes a hand edit, because there the order may decide a verdict.

use rustc_hash::{FxHashMap, FxHashSet};

use super::names::frame_direction;
use crate::ruleset::{Chain, Digest, Rule, Table};

/// The rules that are, or jump to, a hand rule.
pub struct HandEdits {
    chains: FxHashSet<String>,
}

impl HandEdits {
    pub fn of(table: &Table) -> Self {
        let edited = table.chains.iter().filter(|chain| chain.rules.iter().any(Rule::is_by_hand));
        Self { chains: names(edited) }
    }

    pub fn include(&self, rule: &Rule) -> bool {
        rule.is_by_hand() || leads_to(rule, &self.chains)
    }
}

impl Rule {
    /// What identifies it in its chain. The rules of one unit share a place.
    pub fn place(&self) -> Digest {
        self.unit().map_or_else(|| self.fingerprint(), |unit| unit.version)
    }
}

/// Moves each rule with a limit behind those without one, so that traffic which those allow uses up
/// none of it. Says whether any moved.
pub fn put_limits_last(table: &mut Table) -> bool {
    let limiting = limiting_chains(table);
    if limiting.is_empty() {
        return false;
    }
    let (hand_edits, mut has_moved) = (HandEdits::of(table), false);
    for chain in table.chains.iter_mut().filter(|chain| holds_source_rules(chain)) {
        for run in chain.rules.split_mut(|rule| hand_edits.include(rule)) {
            if !run.is_sorted_by_key(|rule| leads_to(rule, &limiting)) {
                run.sort_by_key(|rule| leads_to(rule, &limiting));
                has_moved = true;
            }
        }
    }
    has_moved
}

/// Sorts the rules by name, so that hosts with one source have the same chains whatever their history.
/// In a chain with a hand edit, the rules without a limit stay where they are.
///
/// The order of rules with a limit decides who draws on which. So the live ones keep theirs, and only
/// one that `is_new`, and is judged for it, finds its place by name.
pub fn sort_by_name(
    chain: &mut Chain,
    limiting: &FxHashSet<String>,
    hand_edits: &HandEdits,
    is_new: impl Fn(&Rule) -> bool,
) {
    if !holds_source_rules(chain) {
        return;
    }
    let is_edited = chain.rules.iter().any(|rule| hand_edits.include(rule));
    fn name(rule: &Rule) -> Option<&str> {
        rule.unit().map(|unit| &*unit.name)
    }
    for run in chain.rules.split_mut(|rule| hand_edits.include(rule)) {
        let live_limits = run.iter().filter(|rule| leads_to(rule, limiting) && !is_new(rule));
        let (mut ranks, mut highest) = (FxHashMap::default(), None);
        for (at, rule) in live_limits.enumerate() {
            highest = highest.max(name(rule));
            ranks.entry(name(rule)).or_insert((highest, at));
        }
        let keys = run.iter().map(|rule| match leads_to(rule, limiting) {
            true => (true, ranks.get(&name(rule)).copied().unwrap_or((name(rule), 0))),
            false => (false, (name(rule).filter(|_| !is_edited), 0)),
        });
        let mut sorted = Vec::from_iter(keys.zip(&*run));
        sorted.sort_by_key(|(key, _)| *key);
        let sorted = Vec::from_iter(sorted.into_iter().map(|(_, rule)| rule.clone()));
        run.iter_mut().zip(sorted).for_each(|(place, rule)| *place = rule);
    }
}

/// The names of the rules' own chains that accept within a limit, shared or for each sender.
pub fn limiting_chains(table: &Table) -> FxHashSet<String> {
    let own = table.chains.iter().filter(|chain| frame_direction(&chain.name).is_none());
    names(own.filter(|chain| chain.rules.iter().any(|rule| rule.accepts_within().is_some())))
}

pub fn holds_source_rules(chain: &Chain) -> bool {
    chain.hook.is_none() && frame_direction(&chain.name).is_some()
}

fn leads_to(rule: &Rule, chains: &FxHashSet<String>) -> bool {
    rule.target().is_some_and(|target| chains.contains(target))
}

fn names<'a>(chains: impl Iterator<Item = &'a Chain>) -> FxHashSet<String> {
    chains.map(|chain| chain.name.clone()).collect()
}
