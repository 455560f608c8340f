//! Hand edits one by one, with no source to plan against.
//!
//! Each has the id under which it is staged, unless it must wait together with another change.

use std::collections::BTreeSet;

use super::apply::apply_only;
use super::change::{Change, Edit, Kind, Line};
use super::desired::Desired;
use super::staged::Id;
use crate::ruleset::{Cache, Rule, Ruleset, Table};

/// The rules that `allow` and `block` have made.
pub fn emergency_rules(ruleset: &Ruleset) -> Vec<(Id, Line)> {
    let made_here =
        ruleset.rules().filter(|(.., rule)| rule.is_by_hand() && rule.is_compiled_here());
    let made_here: BTreeSet<_> = made_here.map(|(.., rule)| Rule::fingerprint(rule)).collect();
    let is_made_here = |edit: &Edit| matches!(edit, Edit::RemoveHandRule(rule) if made_here.contains(&rule.fingerprint));
    changes(ruleset).filter(|change| change.edits.iter().all(is_made_here)).map(listed).collect()
}

/// The hand edits that `after` has and `before` lacks.
pub fn gained(before: &Ruleset, after: &Ruleset) -> Vec<(Id, Line)> {
    let known: BTreeSet<_> = changes(before).map(|change| change.key).collect();
    changes(after).filter(|change| !known.contains(&change.key)).map(listed).collect()
}

/// `ruleset` without the hand edits that have one of these `ids`.
pub fn without(ruleset: &Ruleset, ids: &[Id]) -> Ruleset {
    if ids.is_empty() {
        return ruleset.clone();
    }
    let going: Vec<_> = changes(ruleset).filter(|change| ids.contains(&id(change))).collect();
    apply_only(ruleset, &Desired::new(None, &[]), &going)
}

fn changes(ruleset: &Ruleset) -> impl Iterator<Item = Change> + use<> {
    // Most hosts have no hand edit, and this test is much quicker than a comparison.
    let changes = match ruleset.tables.iter().all(Table::is_all_ours) {
        true => Vec::new(),
        false => super::planner::differences(ruleset, &Desired::new(None, &[]), &Cache::default()),
    };
    changes.into_iter().filter(|change| change.waits_as == Some(Kind::Drift))
}

fn id(change: &Change) -> Id {
    Id::of([change.key])
}

fn listed(change: Change) -> (Id, Line) {
    (id(&change), change.line)
}
