//! All that is wrong or doubtful in a source, on any host.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::admit::{misfits, misused_feeds};
use super::expectations::{failed_tests, overridden_tests};
use super::{Fleet, Population};
use crate::config::Config;
use crate::input::Problem;
use crate::policy::{Action, Pin, Rule};
use crate::source::{Setting, Source, StatedDefault};

#[derive(Default)]
pub struct Findings {
    /// What makes some host refuse the source.
    pub errors: Vec<Problem>,
    /// The tests and guards that fail. They are errors too.
    pub failures: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// With a `host`, also finds what a sync would refuse there.
pub fn check(source: &Source, pins: &[Pin], host: Option<&Config>, now: Timestamp) -> Findings {
    let fleet = Fleet::new(source, Population::of(source, None));
    let mut entries = fleet.entries(&source.rules);
    // Whether a source is valid must not depend on the day, so its guards see every rule.
    let failures = failed_tests(source).chain(fleet.broken_guards(&entries)).collect();
    entries.retain(|entry| !entry.rule.has_ended(now));
    let mut findings = Findings {
        errors: fleet.clashes().into_iter().map(|(problem, _)| problem).collect(),
        failures,
        warnings: [
            source.warnings.clone(),
            fleet.blurred(),
            fleet.idle_selectors(),
            fleet.lint(&entries, pins),
            fleet.idle_settings(),
            unused_sets(source),
            ended_rules(source, now),
            overridden_tests(source, pins),
            fleet.overridden_guards(pins),
            fleet.one_sided(&entries, pins),
        ]
        .concat(),
    };
    host.into_iter().for_each(|config| findings.add_those_of(source, config));

    // Several hosts, and the tests for them, can run into the same fault.
    let mut seen = BTreeSet::new();
    for problems in [&mut findings.errors, &mut findings.failures, &mut findings.warnings] {
        problems.retain(|it| {
            let fault = it.message.split(" (on ").next().unwrap_or_default().to_owned();
            seen.insert((it.file.clone(), it.line, fault))
        });
    }
    findings
}

impl Findings {
    fn add_those_of(&mut self, source: &Source, config: &Config) {
        self.warnings.extend_from_slice(&config.warnings);
        let policy = match source.policy_for(&config.labels) {
            Ok(policy) => policy,
            Err(problem) => return self.errors.push(problem),
        };
        self.errors.extend(misused_feeds(source, &policy.rules, &config.feeds));
        self.failures.extend(super::admit(source, config).err());
        // A config that names no host stands for many, and the machine that reads it is none of them.
        if config.is_named_by_machine {
            self.warnings.extend(misused_feeds(source, source.rules(), &config.feeds));
        } else {
            self.warnings.extend(misfits(source, &config.labels, !policy.rules.is_empty()));
        }
    }
}

impl Fleet<'_> {
    pub(super) fn blurred(&self) -> Vec<Problem> {
        let warning = |label| {
            Problem::new(format!("the globs for `{label}` can meet in too many ways, so some kinds of host were left out"))
                .hint("list the hosts in an `inventory`")
        };
        self.population.blurred.iter().map(warning).collect()
    }

    fn idle_settings(&self) -> Vec<Problem> {
        let warnings = self.source.defaults().filter_map(|stated| {
            let StatedDefault { direction, setting, place } = &stated.item;
            let key = match setting {
                Setting::Log => "log",
                Setting::Invalid { goes_to_rules: true } => "invalid",
                _ => return None,
            };
            let hosts = self.population.select(&stated.hosts);
            let finding = format!("`{key}` has no effect: the {direction} default drops nothing");
            let is_idle =
                !hosts.is_empty() && hosts.is_within(&self.with_default(*direction, Action::Allow));
            is_idle.then(|| self.source.problem(place, finding))
        });
        warnings.collect()
    }
}

fn ended_rules(source: &Source, now: Timestamp) -> Vec<Problem> {
    let ended = source.rules().filter(|rule| rule.has_ended(now));
    let warning = |rule: &Arc<Rule>| {
        let problem = source.problem(&rule.place, format!("{} has ended", rule.title()));
        problem.hint("take it out; on a host that has it with this end, that needs no approval")
    };
    ended.map(warning).collect()
}

fn unused_sets(source: &Source) -> Vec<Problem> {
    let named = source.rules.iter().chain(&source.guards).flat_map(|it| it.item.sets());
    let used = BTreeSet::from_iter(
        BTreeSet::from_iter(named).into_iter().flat_map(|it| source.with_nested(it)),
    );
    let unused = source.sets.iter().filter(|(name, _)| !used.contains(name));
    unused
        .map(|(name, set)| source.problem(&set.place, format!("set `{name}` is unused")))
        .collect()
}
