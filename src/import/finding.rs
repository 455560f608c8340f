//! The ways in which the result is not the original.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::facts::Scope;
use super::firewall::Origin;
use super::fit::Fitter;
use crate::render::term::Term;
use crate::render::yaml::printable;
use crate::render::{Clause, Pattern, prose};
use crate::text::at_most;
use crate::traffic::{Direction, Family, Traffic};

/// How many kinds of traffic the text names. The JSON has them all.
const SHOWN: usize = 4;
/// Traffic that takes more patterns than this is named by its services, or not narrowed at all.
const MOST_PATTERNS: usize = 48;
/// How many rules the text names for one reason.
const ALIKE: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    MoreOpen,
    MoreClosed,
    /// Refused either way, but dropped where it was rejected or the reverse.
    RefusedDifferently,
    /// It gets another destination or sender than before.
    TranslatedDifferently,
    /// Something other than a verdict, which the result does not do.
    NotImported,
}

pub struct Finding {
    pub origin: Origin,
    pub effect: Effect,
    pub reason: String,
    /// All the traffic that may be affected.
    pub traffic: Vec<(Direction, Clause)>,
}

/// Collects findings, one for each rule and effect.
#[derive(Default)]
pub struct Findings(BTreeMap<(Origin, Effect), Finding>);

impl Findings {
    /// Adds the part of `traffic` that `scope` checks, if any, to the finding for `origin` and `effect`.
    pub fn add(
        &mut self,
        origin: &Origin,
        effect: Effect,
        reason: &str,
        scope: &Scope,
        traffic: &Traffic,
    ) {
        if !traffic.overlaps(&scope.checked) {
            return;
        }
        let finding = self.entry(origin, effect, reason);
        let fitter = Fitter { scope, matters: &scope.checked };
        let exact = traffic.possibly();
        let described = |traffic: Traffic| {
            Some((fitter.cover_by(MOST_PATTERNS, &traffic, &traffic, &traffic)?, traffic))
        };
        let (mut clauses, traffic) = described(exact.clone())
            .or_else(|| described(exact.by_service()))
            .unwrap_or_else(|| (vec![Clause::default()], Traffic::NOTHING));
        // No pattern is exact for an ICMP code or an odd interface name, so name what holds it.
        let icmp = Traffic::union_of(Family::ALL.map(Traffic::icmp));
        for coarse in [&icmp, &scope.all] {
            let unnamed = &traffic - &Traffic::union_of(clauses.iter().map(Clause::traffic));
            clauses.extend(fitter.cover(coarse, &unnamed, coarse));
        }
        finding.traffic.extend(clauses.into_iter().map(|clause| (scope.heading, clause)));
    }

    pub fn entry(&mut self, origin: &Origin, effect: Effect, reason: &str) -> &mut Finding {
        self.0.entry((origin.clone(), effect)).or_insert_with(|| Finding {
            origin: origin.clone(),
            effect,
            reason: reason.into(),
            traffic: Vec::new(),
        })
    }

    pub fn into_vec(self) -> Vec<Finding> {
        self.0.into_values().collect()
    }
}

impl Finding {
    fn lines(&self, heading: &str) -> String {
        let mut lines = vec![heading.to_owned()];
        lines.extend(self.origin.text.iter().map(|text| format!("    rule: {text}")));
        if !self.traffic.is_empty() {
            lines.push(format!("    for: {}", self.traffic_in_words()));
        }
        Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
    }

    fn traffic_in_words(&self) -> String {
        let shown = self.traffic.iter().take(at_most(SHOWN));
        let mut parts: Vec<_> =
            shown.map(|(direction, clause)| prose::clause(clause, *direction)).collect();
        if self.traffic.len() > parts.len() {
            parts.push(format!("and {} more, which --json lists", self.traffic.len() - SHOWN));
        }
        parts.join("; ")
    }
}

/// One paragraph for all the findings that have the same effect and reason.
pub fn grouped(findings: &[Finding]) -> Vec<String> {
    let mut groups: BTreeMap<(Effect, &str), Vec<&Finding>> = BTreeMap::new();
    findings.iter().for_each(|one| groups.entry((one.effect, &one.reason)).or_default().push(one));
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| &group[0].origin);
    let paragraph = |group: Vec<&Finding>| {
        let (shown, hidden) = group.split_at(group.len().min(at_most(ALIKE)));
        let mut lines = vec![shown[0].to_string()];
        lines.extend(
            shown[1..].iter().map(|one| one.lines(&format!("  likewise {}", one.origin.place))),
        );
        lines.extend(
            (!hidden.is_empty())
                .then(|| format!("  and {} more, which --json lists", hidden.len())),
        );
        lines.join("\n")
    };
    groups.into_iter().map(paragraph).collect()
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = match self.effect {
            Effect::MoreOpen => "more open",
            Effect::MoreClosed => "more closed",
            Effect::RefusedDifferently => "drop and reject differ",
            Effect::TranslatedDifferently => "NAT differs",
            Effect::NotImported => "not imported",
        };
        f.write_str(&self.lines(&format!("{}: {effect}: {}", self.origin.place, self.reason)))
    }
}

impl Serialize for Finding {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let matches = self.traffic.iter().map(|(direction, clause)| {
            let keys = |pattern: &Pattern| -> Map<String, Value> {
                let terms = Term::all_of(pattern, *direction).into_iter();
                terms.map(|term| (term.key.name().into(), term.values.into())).collect()
            };
            let except = Vec::from_iter(clause.except.iter().map(keys));
            json!({ "direction": direction, "match": keys(&clause.pattern), "except": except })
        });
        let mut fields = json!(self.origin.place);
        fields["rule"] = json!(self.origin.text.as_deref().unwrap_or_default());
        fields["effect"] = json!(self.effect);
        fields["reason"] = json!(self.reason);
        fields["summary"] = json!(self.traffic_in_words());
        fields["traffic"] = matches.collect();
        fields.serialize(serializer)
    }
}
