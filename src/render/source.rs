//! Rules and sets as the YAML of a source file.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::term::{self, Term};
use super::yaml::{map, scalar};
use super::{Clause, Key, Pattern, Value};
use crate::policy::{Action, Cap, Helper, Limit, Translation, catalog};
use crate::traffic::Direction;

/// A rule that has no name yet.
#[derive(Clone)]
pub struct Draft {
    pub directions: Vec<Direction>,
    pub action: Action,
    pub clause: Clause,
    pub comment: Option<String>,
    pub limit: Option<Limit>,
    pub cap: Option<Cap>,
    pub log: bool,
    pub expires: Option<Timestamp>,
    /// With a helper, it names a service in place of its protocol and its ports.
    pub helper: Option<Helper>,
    /// For an entry of `nat`.
    pub nat: Option<Translation>,
}

/// Sets by name. A list of exactly a set's members is written as its name.
pub type Sets = Vec<(String, Vec<Value>)>;

impl Draft {
    pub fn new(direction: Direction, action: Action, clause: Clause) -> Self {
        let (comment, limit, cap, log, expires, helper, nat) = Default::default();
        Self {
            directions: vec![direction],
            action,
            clause,
            comment,
            limit,
            cap,
            log,
            expires,
            helper,
            nat,
        }
    }

    /// The keys that a source must state for `pattern`: the rule's own, or an exception to `rule`.
    pub fn terms(&self, pattern: &Pattern, rule: Option<&Pattern>) -> Vec<Term> {
        let direction = self.directions.first().copied().filter(|_| self.nat.is_none());
        let mut terms = Term::needed(pattern, direction.unwrap_or(Direction::Forward), rule);
        // An entry's address says its family.
        terms.retain(|term| {
            term.key != Key::Family || self.nat.is_none_or(|nat| nat.address.is_none())
        });
        terms
    }

    /// The directions that a source assumes.
    fn usual_directions(&self) -> Vec<Direction> {
        match self.nat.map(|nat| nat.kind) {
            Some(kind) if !kind.rewrites_destination() || self.clause.pattern.has(Key::To) => {
                kind.directions().into()
            }
            _ => vec![Direction::Inbound],
        }
    }

    /// The name of the service that brings its helper, with a line for `services` unless it is built in.
    fn service(&self) -> Option<(String, Option<String>)> {
        let (helper, ports) = (self.helper?, self.clause.pattern.values(Key::Port));
        let built_in = catalog::service(helper.name())?.pop()?.ports;
        if ports.iter().map(|(_, span)| span).eq(&built_in) {
            return Some((helper.to_string(), None));
        }
        let ports = Vec::from_iter(ports.iter().map(|port| term::word(Key::Port, *port)));
        let name = format!("{helper}-{}", ports.join("-"));
        let (protocol, helper) = (vec![helper.protocol().to_string()], vec![helper.to_string()]);
        let line = format!(
            "  {name}: {}\n",
            map([("protocol", protocol), ("port", ports), ("helper", helper)])
        );
        Some((name, Some(line)))
    }

    /// One entry of `rules` or of `nat`.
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

        if let Some(Translation { kind, address, ports, .. }) = self.nat {
            lines.push(format!("  action: {kind}"));
            lines.extend(
                address.map(|address| format!("  address: {}", scalar(&address.to_string()))),
            );
            lines.extend(ports.map(|ports| format!("  port: {}", term::range(ports))));
        }
        let mut matches = entries(&self.clause.pattern, None);
        if let Some((service, _)) = self.service() {
            matches.retain(|(key, _)| ![Key::Protocol.name(), Key::Port.name()].contains(key));
            matches.insert(0, ("service", vec![service]));
        }
        if self.directions != self.usual_directions() || matches.is_empty() {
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
        lines.extend(limits(self.limit, self.cap).map(|limits| format!("  limit: {limits}")));
        lines.extend(self.log.then(|| "  log: true".into()));
        lines.extend(self.expires.map(|end| format!("  expires: {end}")));
        lines.iter().map(|line| format!("  {line}\n")).collect()
    }
}

/// The `rules` key, with the entries that [`Draft::written`] made.
pub fn rules(entries: &[String]) -> String {
    if entries.is_empty() { "rules: []\n".into() } else { format!("rules:\n{}", entries.concat()) }
}

/// The keys `services`, `rules` and `nat`, for what [`Draft::written`] made of each draft.
pub fn entries(written: &[(String, Draft)]) -> String {
    let services = BTreeSet::from_iter(written.iter().filter_map(|(_, draft)| draft.service()?.1));
    let [own, nat] = [false, true].map(|is_nat| {
        Vec::from_iter(
            written
                .iter()
                .filter(|(_, draft)| draft.nat.is_some() == is_nat)
                .map(|it| it.0.clone()),
        )
    });
    let section =
        |key, lines: String| if lines.is_empty() { lines } else { format!("{key}:\n{lines}") };
    section("services", String::from_iter(services)) + &rules(&own) + &section("nat", nat.concat())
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

fn limits(limit: Option<Limit>, cap: Option<Cap>) -> Option<String> {
    let per_source = limit.map(|it| it.per_source).or(cap.map(|it| it.per_source))?;
    let entries = [
        limit.map(|limit| ("rate", limit.rate())),
        cap.map(|cap| ("connections", cap.connections.to_string())),
        per_source.then(|| ("per", "source".into())),
        limit.filter(|it| it.burst != it.count).map(|limit| ("burst", limit.burst.to_string())),
    ];
    Some(map(entries.into_iter().flatten().map(|(key, value)| (key, vec![value]))))
}
