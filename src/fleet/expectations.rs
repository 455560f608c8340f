//! A source's own tests.

use std::collections::BTreeMap;

use super::chain::pinned;
use super::guards::PIN_HINT;
use crate::input::Problem;
use crate::policy::{Action, Pin};
use crate::ruleset::{Cache, Ruleset, Trace, compile, first_packet, unremarkable};
use crate::source::{Expectation, Source};

/// An error for each test that fails. They run without any host's pins, so that they give the same
/// result everywhere.
pub fn failed_tests(source: &Source) -> impl Iterator<Item = Problem> {
    // One host at a time, since a ruleset for each would multiply the memory.
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    source.tests.iter().for_each(|test| hosts.entry(&test.labels).or_default().push(test));
    // They see every rule as it is before its end, so that the result is the same on every day.
    let cache = Cache::of_the_moment();
    hosts.into_iter().flat_map(move |(labels, tests)| match source.policy_for(labels) {
        Ok(policy) => {
            let ruleset = compile(Some(&policy), &[]);
            let failure = |test: &Expectation| {
                Some(source.problem(&test.place, run(test, &ruleset, &cache)?))
            };
            tests.into_iter().filter_map(failure).collect()
        }
        Err(problem) => vec![problem],
    })
}

/// A warning for each test that expects a refusal of what a pin lets in.
pub fn overridden_tests(source: &Source, pins: &[Pin]) -> Vec<Problem> {
    let pinned = pinned(pins);
    let refusing = source.tests.iter().filter(|test| test.expect != Action::Allow);
    let warnings = refusing.filter_map(|test| {
        let packets = unremarkable(&first_packet(&test.packet));
        let (pin, _) = pinned.iter().find(|(_, traffic)| traffic.overlaps(&packets))?;
        let message = format!("this test is overridden: on a host, pin `{pin}` lets its packet in");
        Some(source.problem(&test.place, message).hint(PIN_HINT))
    });
    warnings.collect()
}

/// Why the test fails, if it does.
fn run(test: &Expectation, ruleset: &Ruleset, cache: &Cache) -> Option<String> {
    let packets = unremarkable(&first_packet(&test.packet));
    let trace = Trace::new(&ruleset.tables, test.packet.direction, &packets, cache);
    let got = match trace.verdict {
        Some(action) if test.expect.is_met_by(action) => return None,
        Some(action) => format!("got {action}"),
        None => "it depends on what the test leaves out".into(),
    };
    let unit = trace.reason().and_then(|(_, exit)| exit.rule.as_ref()?.unit().cloned());
    let because = unit
        .map_or(String::new(), |unit| format!(", because of `{}` ({})", unit.name, unit.summary));
    Some(format!("test failed: expected {}, but {got}{because}", test.expect))
}
