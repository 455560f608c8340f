//! A ruleset seen as the rules, pins and defaults that people name.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ruleset::names::frame_direction;
use crate::ruleset::{
    Chain, Digest, Evaluator, Outcome, POLICY_TABLE, Role, Rule, Ruleset, Table, Unit,
};
use crate::traffic::Traffic;

/// A unit and those of its kernel rules that a ruleset has.
pub struct UnitRules<'a> {
    pub unit: &'a Arc<Unit>,
    pub rules: Vec<(&'a Table, &'a Chain, &'a Rule)>,
}

pub struct Units<'a> {
    /// In the order of the ruleset.
    pub all: Vec<UnitRules<'a>>,
    by_version: FxHashMap<Digest, usize>,
}

impl<'a> Units<'a> {
    pub fn of(ruleset: &'a Ruleset) -> Self {
        let (mut all, mut by_version) = (Vec::new(), FxHashMap::default());
        for (table, chain, rule) in ruleset.rules() {
            let Some(unit) =
                rule.unit().filter(|unit| !matches!(unit.role, Role::Guard | Role::Counting))
            else {
                continue;
            };
            let at = *by_version.entry(unit.version).or_insert(all.len());
            if at == all.len() {
                all.push(UnitRules { unit, rules: Vec::new() });
            }
            all[at].rules.push((table, chain, rule));
        }
        Self { all, by_version }
    }

    pub fn get(&self, version: Digest) -> Option<&UnitRules<'a>> {
        self.by_version.get(&version).map(|at| &self.all[*at])
    }
}

impl UnitRules<'_> {
    /// What the unit does to the traffic that reaches it. `evaluator` is the policy table's.
    pub fn outcome(&self, evaluator: &Evaluator<'_>) -> Outcome {
        let entries = self
            .rules
            .iter()
            .filter(|(table, ..)| table.name == POLICY_TABLE)
            .filter_map(|(_, chain, rule)| {
                Some(evaluator.rule(rule).within(&Traffic::going(frame_direction(&chain.name)?)))
            });
        let outcome = Outcome::of_all(entries);
        // An open default accepts only what the chain's policy would accept anyway.
        if self.unit.role == Role::Default {
            Outcome { accept: Traffic::NOTHING, ..outcome }
        } else {
            outcome
        }
    }

    /// Whether no kernel rule of `other`, which is the same unit in another ruleset, is missing.
    pub fn has_all_of(&self, other: &UnitRules<'_>) -> bool {
        let count =
            |unit: &UnitRules<'_>| unit.rules.iter().filter(|(.., rule)| !rule.is_partial).count();
        count(self) >= count(other)
    }
}
