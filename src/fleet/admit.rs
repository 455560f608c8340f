//! What one host demands of a source before it follows it.

use std::sync::Arc;

use super::expectations::failed_tests;
use super::{Fleet, Population, nat};
use crate::config::Config;
use crate::input::Problem;
use crate::policy::hosts::{Labels, NAME, Selector};
use crate::policy::{Action, Policy, Rule, SetName};
use crate::source::Source;

/// The host's part of `source`. A test or a guard that fails for any host makes all refuse it.
pub fn admit(source: &Source, config: &Config) -> Result<Policy, Problem> {
    let policy = source.policy_for(&config.labels)?;
    let broken_guard = || broken_guard(source, Some(&config.labels));
    let misuse = || misused_feeds(source, &policy.rules, &config.feeds).next();
    let error = nat::first_overlap(source, &policy)
        .or_else(|| failed_tests(source).next())
        .or_else(broken_guard)
        .or_else(misuse);
    error.map_or(Ok(policy), Err)
}

/// What makes any host refuse `source`, whatever its config.
pub(super) fn first_error(source: &Source) -> Option<Problem> {
    let clash = Fleet::new(source, Population::of(source, None)).clashes().into_iter().next();
    let clash = clash.map(|(problem, _)| problem);
    clash.or_else(|| failed_tests(source).next()).or_else(|| broken_guard(source, None))
}

fn broken_guard(source: &Source, also: Option<&Labels>) -> Option<Problem> {
    source.guards.first()?;
    let fleet = Fleet::new(source, Population::of(source, also));
    fleet.broken_guards(&fleet.entries(&source.rules)).into_iter().next()
}

/// An error for each of `rules` that uses one of `feeds` other than in the `match` of a deny.
pub(super) fn misused_feeds<'a>(
    source: &'a Source,
    rules: impl IntoIterator<Item = &'a Arc<Rule>>,
    feeds: &'a [SetName],
) -> impl Iterator<Item = Problem> {
    rules.into_iter().filter_map(move |rule| {
        let allowing = (rule.action == Action::Allow).then_some(&rule.matches);
        let named = allowing.into_iter().chain(&rule.except).flat_map(|matches| matches.sets());
        let mut used = named.flat_map(|name| source.with_nested(name));
        let feed = used.find(|set| feeds.contains(set))?;
        let message = format!(
            "`{feed}` is a feed on this host, so it may appear only in the `match` of a deny rule"
        );
        Some(source.problem(&rule.place, message).hint("or take it out of `auto_apply.feeds`"))
    })
}

/// Warnings for a host whose `own` labels do not fit the source.
pub fn misfits(source: &Source, own: &Labels, gets_rules: bool) -> Vec<Problem> {
    let mut warnings = Vec::new();
    let name = own.get(NAME).map_or("", String::as_str);
    match source.inventory.find(name) {
        _ if source.inventory.is_empty() => {}
        Err(problem) => {
            let message = problem.message + ", so `check` and `diff` leave this host out";
            warnings.push(Problem { message, ..problem });
        }
        Ok(listed) => {
            let is_selected_by = |label: &String| {
                source
                    .selectors
                    .iter()
                    .flat_map(|(_, it)| it.conditions())
                    .any(|it| it.label == *label)
            };
            for (label, value) in own {
                let there = match listed.labels.get(label) {
                    Some(other) if !other.eq_ignore_ascii_case(value) => format!("`{other}`"),
                    None if is_selected_by(label) => "none".into(),
                    _ => continue,
                };
                let message = format!(
                    "the config gives this host `{label}: {value}`, but the inventory has {there}"
                );
                let hint = "the config wins on this host, but reviews and sets of hosts go by the inventory";
                warnings.push(source.problem(&listed.place, message).hint(hint));
            }
        }
    }
    if !gets_rules && !source.rules.is_empty() {
        let labels = Selector::of_labels(&source.inventory.complete(own));
        warnings.push(Problem::new(format!(
            "this host's labels ({labels}) select no rule of the source"
        )));
    }
    warnings
}
