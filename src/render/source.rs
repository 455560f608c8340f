//! Rules and sets as the YAML of a source file.

use jiff::Timestamp;

use super::term::{self, Term};
use super::yaml::{map, scalar};
use super::{Clause, Key, Pattern, Value};
use crate::policy::{Action, Helper, Limit};
use crate::traffic::Direction;

/// A rule that has no name yet.
#[derive(Clone)]
pub struct Draft {
    pub directions: Vec<Direction>,
    pub action: Action,
    pub clause: Clause,
    pub comment: Option<String>,
    pub limit: Option<Limit>,
    pub log: bool,
    pub expires: Option<Timestamp>,
    /// Whether its protocol and port are those of this helper's built-in service, which it names instead.
    pub helper: Option<Helper>,
}

/// Sets by name. A list of exactly a set's members is written as its name.
pub type Sets = Vec<(String, Vec<Value>)>;

impl Draft {
    pub fn new(direction: Direction, action: Action, clause: Clause) -> Self {
        let (comment, limit, log, expires, helper) = Default::default();
        Self { directions: vec![direction], action, clause, comment, limit, log, expires, helper }
    }

    /// The keys that a source must state for `pattern`: the rule's own, or an exception to `rule`.
    pub fn terms(&self, pattern: &Pattern, rule: Option<&Pattern>) -> Vec<Term> {
        Term::needed(pattern, self.directions.first().copied().unwrap_or(Direction::Inbound), rule)
    }

    /// One entry of `rules`.
    pub fn written(&self, name: &str, sets: &Sets) -> String {
        let entries = |pattern: &Pattern, rule| {
            Vec::from_iter(self.terms(pattern, rule).into_iter().map(|Term { key, values }| {
                let is_it = |members: &[Value]| {
                    (key.is_address() || key.is_name()) && members == pattern.values(key)
                };
                let set = sets.iter().find(|(_, members)| is_it(members));
                (key.name(), set.map_or(values, |(name, _)| vec![name.clone()]))
            }))
        };
        let mut lines = vec![format!("- name: {}", scalar(name))];
        let description =
            self.comment.as_deref().filter(|text| !text.trim().is_empty() && *text != name);
        lines.extend(description.map(|text| format!("  description: {}", scalar(text))));
        lines.extend((self.action != Action::Allow).then(|| format!("  action: {}", self.action)));

        let mut matches = entries(&self.clause.pattern, None);
        if let Some(helper) = self.helper {
            matches.retain(|(key, _)| ![Key::Protocol.name(), Key::Port.name()].contains(key));
            matches.insert(0, ("service", vec![helper.to_string()]));
        }
        if self.directions != [Direction::Inbound] || matches.is_empty() {
            let directions = self.directions.iter().map(Direction::to_string);
            matches.insert(0, ("direction", directions.collect()));
        }
        lines.push(format!("  match: {}", map(matches)));
        let exception = |pattern| map(entries(pattern, Some(&self.clause.pattern)));
        match &self.clause.except[..] {
            [] => {}
            [only] => lines.push(format!("  except: {}", exception(only))),
            many => {
                lines.push("  except:".into());
                lines.extend(many.iter().map(|pattern| format!("    - {}", exception(pattern))));
            }
        }
        lines.extend(self.limit.map(|limit| format!("  limit: {}", limit_map(limit))));
        lines.extend(self.log.then(|| "  log: true".into()));
        lines.extend(self.expires.map(|end| format!("  expires: {end}")));
        lines.iter().map(|line| format!("  {line}\n")).collect()
    }
}

/// The `rules` key, with the entries that [`Draft::written`] made.
pub fn rules(entries: &[String]) -> String {
    if entries.is_empty() { "rules: []\n".into() } else { format!("rules:\n{}", entries.concat()) }
}

/// The `sets` key, or nothing if there are none.
pub fn sets(sets: &Sets) -> String {
    let member = |value: &Value| format!("    - {}\n", scalar(&term::word(Key::From, *value)));
    let each = sets.iter().map(|(name, members)| {
        format!("  {name}:\n{}", String::from_iter(members.iter().map(member)))
    });
    sets_of(&String::from_iter(each))
}

/// The `sets` key with these `lines`, or nothing if there are none.
pub fn sets_of(lines: &str) -> String {
    if lines.is_empty() { String::new() } else { format!("sets:\n{lines}") }
}

/// The line under `sets` for a set of host names.
pub fn name_set(set: &str, names: &[String]) -> String {
    format!("  {set}: {}\n", map([("dns", names.to_vec())]))
}

fn limit_map(limit: Limit) -> String {
    let entries = [
        Some(("rate", limit.rate())),
        limit.per_source.then(|| ("per", "source".into())),
        (limit.burst != limit.count).then(|| ("burst", limit.burst.to_string())),
    ];
    map(entries.into_iter().flatten().map(|(key, value)| (key, vec![value])))
}
