//! The hand-added rules in the agent's tables, as a source file that takes their place.
//!
//! The planner has the last word: a rule is printed only if a sync would swap it in unasked.

mod hand_rule;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::firewall::Place;
use super::names::Names;
use super::readback;
use crate::input::Problem;
use crate::plan::records::Resolved;
use crate::plan::{Desired, Kind, Plan, Unattended};
use crate::policy::{Action, Pin, Policy, SetName};
use crate::render::source::{self, Draft, Sets};
use crate::render::{term, yaml};
use crate::ruleset::names::{frame_direction, source_set_name};
use crate::ruleset::{
    Cache, Chain, Element, Evaluator, Name, Outcome, POLICY_TABLE, Rule, Ruleset, Table,
};
use crate::source::Source;
use crate::text::free_name;
use crate::traffic::Traffic;
use hand_rule::UNSTATED;

const ORDERED: &str =
    "its place in the chain matters: as a source rule it would open or cut other traffic";

/// The host, as `adopt` finds it.
pub struct Host<'a> {
    /// The agent's tables, with their owners, and without ended rules and resolved members.
    pub live: &'a Ruleset,
    pub source: &'a Source,
    pub policy: &'a Policy,
    pub pins: &'a [Pin],
    pub labels: &'a BTreeMap<String, String>,
    pub now: Timestamp,
}

#[derive(Serialize)]
pub struct Adoption {
    pub source: String,
    /// The names of the new rules.
    pub adopted: Vec<String>,
    /// What stays drift once the file is committed.
    pub left: Vec<Leftover>,
}

#[derive(Serialize)]
pub struct Leftover {
    #[serde(flatten)]
    place: Place,
    summary: String,
    reason: String,
}

/// A hand-added rule, and the source rule that would replace it.
struct Candidate<'a> {
    table: &'a Table,
    chain: &'a Chain,
    rule: &'a Rule,
    /// The source rule, or why there is none.
    draft: Result<(Draft, Sets), &'static str>,
}

impl Adoption {
    pub fn new(host: &Host<'_>) -> Result<Self, Problem> {
        let cache = Cache::default();
        let without_adopting = host.plan(host.policy, &cache)?;
        let mut candidates = Vec::new();
        for table in &host.live.tables {
            let evaluator = Evaluator::new(table, &cache);
            for (chain, rule) in
                table.rules().filter(|(_, rule)| rule.is_by_hand() && rule.twin_of().is_none())
            {
                let candidate = Candidate {
                    table,
                    chain,
                    rule,
                    draft: hand_rule::draft(table, chain, rule, &evaluator),
                };
                // A rule that the source states already needs no adopting: the next sync replaces it.
                candidates.extend(candidate.is_in(&without_adopting.next).then_some(candidate));
            }
        }

        // Leaving one rule as a hand rule can keep another from being replaced, so this repeats.
        let (body, mut adopted) = loop {
            let (body, adopted, policy) = host.with(&candidates)?;
            let plan = host.plan(&policy, &cache)?;
            let is_staged = |name: &String| {
                plan.staged
                    .items
                    .iter()
                    .any(|item| item.kind != Kind::Drift && item.line.name.as_ref() == Some(name))
            };
            let drafted = candidates.iter_mut().filter(|one| one.draft.is_ok()).zip(&adopted);
            let mut stuck = Vec::from_iter(
                drafted.filter(|(one, name)| one.is_in(&plan.next) || is_staged(name)),
            );
            if stuck.is_empty() {
                break (body, adopted);
            }
            // An allow may be waiting only for a deny that overlaps it.
            if stuck.iter().any(|(one, _)| !one.allows()) {
                stuck.retain(|(one, _)| !one.allows());
            }
            for (candidate, name) in stuck {
                let is_exact = candidate.is_stated_by(name, &policy, &cache);
                candidate.draft = Err(if is_exact { ORDERED } else { UNSTATED });
            }
        };

        adopted.dedup();

        let mut left = Vec::from_iter(candidates.iter().filter_map(|one| one.leftover(&cache)));
        left.extend(
            without_adopting
                .next
                .tables
                .iter()
                .flat_map(|table| other_leftovers(table, host.source)),
        );
        let mut header =
            vec!["Made by `fwagent adopt` from rules that were added by hand.".to_owned()];
        header.extend(left.iter().map(Leftover::to_string));
        Ok(Self { source: yaml::comment(&header.join("\n\n")) + &body, adopted, left })
    }
}

impl Host<'_> {
    fn plan(&self, policy: &Policy, cache: &Cache) -> Result<Plan, Problem> {
        let desired =
            Arc::new(Desired::new(Some(policy), self.pins)).as_of(self.now, &Resolved::default());
        Plan::new(self.live, &desired, Unattended::Additions, cache)
            .map_err(|error| Problem::new(error.to_string()))
    }

    /// The file for the candidates that have a draft, each one's name in it, and the policy with it.
    fn with(&self, candidates: &[Candidate<'_>]) -> Result<(String, Vec<String>, Policy), Problem> {
        let drafts = Vec::from_iter(candidates.iter().filter_map(|one| one.draft.as_ref().ok()));
        let mut names = Names(self.source.rules().map(|rule| rule.name.to_string()).collect());
        let (mut adopted, mut rules, mut used) = (Vec::new(), Vec::new(), BTreeMap::new());
        let (host, mut name_sets) =
            (self.labels.get("name").map_or("", String::as_str), Vec::new());
        for (count, (draft, mut sets)) in hand_rule::joined(&drafts) {
            let name = names.for_rule(&draft);
            used.extend(sets.iter().map(|(name, _)| (name.clone(), format!("  {name}: []\n"))));
            for (key, values) in draft.clause.pattern.entries().filter(|(key, _)| key.is_name()) {
                let host_names = term::symbols(key, values);
                let wish = SetName::like(&format!("{}-for-{host}", host_names.concat()));
                let set = self.free_set_name(wish, &name_sets);
                sets.push((set.clone(), values.into()));
                name_sets.push((set, host_names));
            }
            rules.push((draft.written(&name, &sets), draft));
            adopted.extend(std::iter::repeat_n(name, count));
        }
        let name_sets = name_sets.iter().map(|(set, names)| source::name_set(set, names));
        let (sets, rules) =
            (source::sets_of(&String::from_iter(name_sets)), source::entries(&rules));
        let body = format!("hosts: {{ name: {} }}\n{sets}{rules}", yaml::scalar(host));
        // The sets are defined elsewhere in the source. To read the rules, their names will do.
        let stubs = format!("---\nsets:\n{}", String::from_iter(used.into_values()));
        let mut policy = self.policy.clone();
        policy.rules.extend(readback::policy(&(body.clone() + &stubs), self.labels)?.rules);
        policy.rules.sort_by(|a, b| a.key().cmp(&b.key()));
        Ok((body, adopted, policy))
    }

    /// `wish`, with a number if the source or the `new` file has a set of that name.
    fn free_set_name(&self, wish: String, new: &[(String, Vec<String>)]) -> String {
        let is_free = |name: &String| {
            new.iter().all(|(set, _)| set != name)
                && name.parse().is_ok_and(|name: SetName| !self.source.sets.contains_key(&name))
        };
        free_name(wish, |name| !is_free(name))
    }
}

impl Candidate<'_> {
    fn allows(&self) -> bool {
        self.draft.as_ref().is_ok_and(|(draft, _)| draft.action == Action::Allow)
    }

    fn is_in(&self, ruleset: &Ruleset) -> bool {
        let chain = ruleset.table(&self.table.name).and_then(|table| table.chain(&self.chain.name));
        let mut rules = chain.into_iter().flat_map(|chain| &chain.rules);
        rules.any(|rule| rule.is_by_hand() && rule.fingerprint() == self.rule.fingerprint())
    }

    /// Whether the rule `name` of `policy` does to new connections all that this one does.
    fn is_stated_by(&self, name: &str, policy: &Policy, cache: &Cache) -> bool {
        let desired = Desired::new(Some(policy), &[]);
        let Some(table) = desired.ruleset.table(POLICY_TABLE) else { return false };
        let evaluator = Evaluator::new(table, cache);
        let own = table.rules().filter(|(chain, rule)| {
            frame_direction(&chain.name).is_some()
                && rule.unit().is_some_and(|unit| unit.name == name)
        });
        let stated = Outcome::of_all(own.map(|(_, rule)| evaluator.rule(rule)));
        let opening = Traffic::union_of(frame_direction(&self.chain.name).map(Traffic::going))
            .new_connections();
        let by_hand = Evaluator::new(self.table, cache).rule(self.rule).within(&opening);
        by_hand.accept.is_within(&stated.accept) && by_hand.drop.is_within(&stated.drop)
    }

    fn leftover(&self, cache: &Cache) -> Option<Leftover> {
        let reason = (*self.draft.as_ref().err()?).into();
        let directions = self.table.chain_directions().remove(&self.chain.name).unwrap_or_default();
        Some(Leftover {
            place: Place::in_chain(&self.table.title(), &self.chain.name, self.rule.handle),
            summary: Evaluator::new(self.table, cache).describe(self.rule, &directions),
            reason,
        })
    }
}

/// The hand edits that are not rules.
fn other_leftovers(table: &Table, source: &Source) -> Vec<Leftover> {
    let place = Place { table: Some(table.title()), ..Place::default() };
    let leftover =
        |summary: String, reason: String| Leftover { place: place.clone(), summary, reason };
    let chains = table
        .chains
        .iter()
        .filter(|chain| !chain.ours)
        .map(|chain| Name::Chain(chain.name.clone()));
    let sets = table.sets.iter().filter(|set| !set.ours).map(|set| Name::Set(set.name.clone()));
    let objects = table.objects.iter().filter(|object| object.helper().is_none());
    let objects = objects.map(|object| Name::Object(object.kind, object.name.clone()));
    let mut left: Vec<_> = (chains.chain(sets).chain(objects))
        .map(|name| leftover(name.to_string(), "a source has nothing that takes its place".into()))
        .collect();
    for chain in table.chains.iter().filter(|chain| chain.ours && chain.drops_by_policy) {
        let reason = "state it under `defaults`, then approve its removal";
        left.push(leftover(format!("policy drop on chain {}", chain.name), reason.into()));
    }
    for set in table.sets.iter().filter(|set| set.ours && !set.is_volatile()) {
        let added = set.elements.iter().filter(|element| !element.ours).filter_map(Element::span);
        let added = Vec::from_iter(added.map(|span| set.describe(span)));
        let name = source_set_name(&set.name);
        let defined = source.sets.iter().find(|(known, _)| known.to_string() == name);
        let at = defined.map_or("which the source no longer has".into(), |(_, set)| {
            format!("at {}", set.place)
        });
        if !added.is_empty() {
            let summary = format!("members {}", added.join(", "));
            let advice = match set.subject() {
                Some(subject) => {
                    format!("state them beside {subject}, wherever the source names that")
                }
                None => format!("add them to the set `{name}`, {at}"),
            };
            left.push(leftover(summary, advice));
        }
    }
    left
}

impl std::fmt::Display for Leftover {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (place, summary) =
            (yaml::printable(&self.place.to_string()), yaml::printable(&self.summary));
        write!(f, "{place}: not adopted: {summary}\n    {}", self.reason)
    }
}
