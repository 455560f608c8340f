//! Rules of a policy that do less than they say.

use rustc_hash::FxHashMap;

use super::pins;
use super::units::Units;
use crate::policy::{Action, Pin, Policy, Rule};
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Role, compile, opening};
use crate::text::listing;
use crate::traffic::{Direction, Traffic};

/// Naming the rules that cover another takes a look at every rule, so only this many findings do.
const MOST_NAMED: usize = 100;

/// Each finding with the rule that it is about.
pub fn lint<'p>(policy: &'p Policy, pins: &[Pin]) -> Vec<(&'p Rule, String)> {
    let (ruleset, cache) = (compile(Some(policy), pins), Cache::default());
    let Some(table) = ruleset.table(POLICY_TABLE) else { return Vec::new() };
    let (evaluator, units) = (Evaluator::new(table, &cache), Units::of(&ruleset));
    let outcomes: FxHashMap<_, _> = units
        .all
        .iter()
        .filter(|present| present.unit.role == Role::Rule)
        .map(|present| (present.unit.name.as_str(), present.outcome(&evaluator)))
        .collect();
    let new = Traffic::union_of(Direction::NAMED.map(opening));
    let rules = policy.rules.iter().map(|rule| {
        let outcome = outcomes.get(rule.name.as_str()).cloned().unwrap_or_default();
        (&**rule, &(&outcome.accept | &outcome.drop) & &reach(rule, &new))
    });
    let (allows, denies): (Vec<_>, Vec<_>) =
        rules.partition(|(rule, _)| rule.action == Action::Allow);

    let denied = Traffic::union_of(denies.iter().map(|(_, traffic)| traffic.clone()));
    let open = Direction::NAMED
        .into_iter()
        .filter(|direction| policy.defaults.of(*direction) == Action::Allow);
    let open_by_default = Traffic::union_of(open.map(opening));
    let pinned = pins::each(&ruleset, &cache);

    let mut findings = Vec::new();
    for group in [&allows, &denies] {
        for ((rule, traffic), others) in group.iter().zip(all_but_each(group)) {
            let names = |among: &[(&Rule, Traffic)], traffic: &Traffic| {
                let overlapping = among.iter().filter(|(other, theirs)| {
                    findings.len() < MOST_NAMED
                        && other.name != rule.name
                        && theirs.overlaps(traffic)
                });
                let names: Vec<_> =
                    overlapping.map(|(other, _)| format!("`{}`", other.name)).collect();
                if names.is_empty() { "other rules".into() } else { listing(names.into_iter()) }
            };
            let excess = &traffic.ignoring_limits() - traffic;
            let refused = if rule.action == Action::Allow { &excess } else { traffic };
            let finding = if traffic.is_empty() {
                Some(
                    "never matches: its sets are empty, or its `except` takes out everything"
                        .into(),
                )
            } else if rule.action == Action::Allow && traffic.is_within(&denied) {
                Some(format!(
                    "never matches: all of its traffic is denied by {}",
                    names(&denies, traffic)
                ))
            } else if !excess.is_empty() && excess.is_within(&open_by_default) {
                Some("has a limit that does nothing: the excess falls to the default, which allows it".into())
            } else if !excess.is_empty() && excess.is_within(&others) {
                Some(format!(
                    "has a limit that does nothing: the excess is allowed by {}",
                    names(group, &excess)
                ))
            } else if traffic.is_within(&others) {
                Some(format!("is covered by {}", names(group, traffic)))
            } else {
                // A broad deny is meant to spare the pins. One that lies wholly within them is not.
                let pin = pinned
                    .iter()
                    .find(|(_, accepted)| !refused.is_empty() && refused.is_within(accepted));
                pin.map(|(pin, _)| format!("has no effect: pin `{}` overrides it", pin.name))
            };
            findings
                .extend(finding.map(|finding| (*rule, format!("rule `{}` {finding}", rule.name))));
        }
    }
    findings
}

/// The part of `new` that can get to `rule`. A `forward` rule never sees published traffic.
fn reach(rule: &Rule, new: &Traffic) -> Traffic {
    if rule.matches.directions.contains(&Direction::Published) {
        new.clone()
    } else {
        new - &Traffic::after_dnat()
    }
}

/// For each entry, the traffic of all the others.
fn all_but_each(rules: &[(&Rule, Traffic)]) -> Vec<Traffic> {
    // `twice` is what two or more rules match. Within a rule's own traffic, that is what the others match.
    let overlap = |(all_a, twice_a): (Traffic, Traffic), (all_b, twice_b): (Traffic, Traffic)| {
        (&all_a | &all_b, &(&twice_a | &twice_b) | &(&all_a & &all_b))
    };
    let (all, twice) = crate::traffic::fold_balanced(
        rules.iter().map(|(_, traffic)| (traffic.clone(), Traffic::NOTHING)),
        overlap,
    );
    rules
        .iter()
        .map(|(_, traffic)| &(&twice & traffic) | &(&(&all & &traffic.ignoring_limits()) - traffic))
        .collect()
}
