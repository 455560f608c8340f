//! What stood behind an allow that has gone, and so never saw the packets that it took.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::impact::counted_rules;
use crate::policy::Action;
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Cache, Chain, Digest, Evaluator, Name, Role, Rule, Set, Table, by_name};
use crate::traffic::Traffic;

/// The connections that rules allowed in the policy table `before`, and that go on to later rules in
/// `after`. It makes no difference whether an approval, a rollback or a person took those out.
pub fn freed(before: &Table, after: &Table) -> Traffic {
    let lost = accepted_only_in(before, after);
    if lost.is_empty() {
        lost
    } else {
        (&lost - &accepted_only_in(after, before)).new_connections()
    }
}

/// Whether `after` has all the rules and members of `before`, so that nothing can have been freed.
pub fn keeps_all_of(before: &Table, after: &Table) -> bool {
    let chains = by_name(&after.chains, |chain| &chain.name);
    let keeps = |chain: &Chain| {
        let mut rest = chains.get(&*chain.name).into_iter().flat_map(|twin| &twin.rules);
        chain.rules.iter().all(|rule| rest.any(|twin| twin.fingerprint() == rule.fingerprint()))
    };
    before.chains.iter().all(keeps)
        && !before.sets.iter().any(|set| has_more_than(set, after.set(&set.name)))
}

/// The keys of the [counters](super::counters) of the rules that accept some of `traffic`.
pub fn counters_accepting(table: &Table, traffic: &Traffic) -> Vec<Digest> {
    let cache = Cache::of_the_moment();
    let evaluator = Evaluator::new(table, &cache);
    let accepts = |rule: &Rule| may_accept(rule) && evaluator.rule(rule).accept.overlaps(traffic);
    counted_rules(table).filter(|(_, rule)| accepts(rule)).map(|(key, _)| key).collect()
}

/// What the rules of `table` accept that `other` lacks, or has with fewer members in their sets.
fn accepted_only_in(table: &Table, other: &Table) -> Traffic {
    let (cache, mut accepted) = (Cache::of_the_moment(), Vec::new());
    let [here, there] = [table, other].map(|table| Evaluator::new(table, &cache));
    let changed = table.sets.iter().filter(|set| has_more_than(set, other.set(&set.name)));
    let changed = FxHashSet::from_iter(changed.map(Set::as_name));
    for chain in &table.chains {
        let Some(direction) = frame_direction(&chain.name) else { continue };
        let twins = other.chain(&chain.name).map_or(&[][..], |twin| &twin.rules);
        if changed.is_empty() && Rule::are_the_same(&chain.rules, twins) {
            continue;
        }
        let twins = FxHashSet::from_iter(twins.iter().map(Rule::fingerprint));
        let uses_a_changed_set =
            |rule: &Rule| rule.references().iter().any(|name: &Name| changed.contains(name));
        let of_rule = |rule: &Rule| match twins.contains(&rule.fingerprint()) {
            false => Some(here.rule(rule).accept),
            true if changed.is_empty() || !uses_a_changed_set(rule) => None,
            true => Some(&here.rule(rule).accept - &there.rule(rule).accept),
        };
        let allows = chain.rules.iter().filter(|rule| may_accept(rule));
        accepted.push(&Traffic::union_of(allows.filter_map(of_rule)) & &Traffic::going(direction));
    }
    Traffic::union_of(accepted)
}

/// An open default is no such rule, since nothing stands behind it.
fn may_accept(rule: &Rule) -> bool {
    rule.unit().is_none_or(|it| {
        matches!(it.role, Role::Rule | Role::Nat | Role::Pin) && it.action == Action::Allow
    })
}

fn has_more_than(set: &Set, twin: Option<&Set>) -> bool {
    let Some(twin) = twin.filter(|twin| !Arc::ptr_eq(&set.elements, &twin.elements)) else {
        return false;
    };
    let mut rest = twin.elements.iter();
    !set.is_volatile() && !set.elements.iter().all(|it| rest.any(|twin| twin.span() == it.span()))
}
