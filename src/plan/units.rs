//! A ruleset seen as the rules, pins and defaults that people name.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::render::InWords;
use crate::ruleset::names::{Slot, frame_direction, is_hairpin};
use crate::ruleset::{
    Chain, Digest, Evaluator, Outcome, POLICY_TABLE, Role, Rule, Ruleset, Table, Unit,
};
use crate::text;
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
        let most = ruleset.rule_count();
        let (mut all, mut by_version) = (Vec::with_capacity(most), FxHashMap::default());
        by_version.reserve(most);
        for (table, chain, rule) in ruleset.rules() {
            let Some(unit) =
                rule.unit().filter(|unit| !matches!(unit.role, Role::Guard | Role::Counting))
            else {
                continue;
            };
            let at = *by_version.entry(unit.version).or_insert(all.len());
            if at == all.len() {
                all.push(UnitRules { unit, rules: Vec::with_capacity(1) });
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
    /// NAT accepts what it admits, and leaves the deny rules that it asks out of account.
    /// A helper decides nothing, and is taken to accept the connections that it helps.
    pub fn outcome(&self, evaluator: &Evaluator<'_>) -> Outcome {
        if self.unit.role == Role::Helper {
            let each = self.rules.iter();
            let helped =
                each.map(|(_, chain, rule)| &evaluator.matching(rule) & &evaluator.passing(chain));
            return Outcome { accept: Traffic::union_of(helped), ..Outcome::default() };
        }
        let entries = self
            .rules
            .iter()
            .filter(|(table, ..)| table.name == POLICY_TABLE)
            .filter_map(|(_, chain, rule)| {
                Some(evaluator.rule(rule).within(&Traffic::going(frame_direction(&chain.name)?)))
            });
        let outcome = Outcome::of_all(entries);
        if self.unit.role == Role::Nat {
            return Outcome { translated: self.translated(evaluator), ..outcome };
        }
        // An open default accepts only what the chain's policy would accept anyway.
        if self.unit.role == Role::Default {
            Outcome { accept: Traffic::NOTHING, ..outcome }
        } else {
            outcome
        }
    }

    /// What an entry of `nat` translates. Its hairpin is told by what the clients dial.
    fn translated(&self, evaluator: &Evaluator<'_>) -> Traffic {
        let entries = self.rules.iter().filter(|(_, chain, _)| chain.hook.is_some());
        let (hairpins, own): (Vec<_>, Vec<_>) =
            entries.partition(|(_, chain, rule)| is_hairpin(chain, rule));
        let own = own.iter().map(|(_, chain, rule)| evaluator.translated_alone(chain, rule));
        let hairpins = hairpins.iter().map(|(.., rule)| evaluator.matching(rule).before_dnat());
        Traffic::union_of(own).with_hairpin(&Traffic::union_of(hairpins))
    }

    /// Its summary. The stored one may be cut short, so `--full` works it out from the rules.
    pub fn summary(&self, evaluator: &Evaluator<'_>) -> String {
        let Unit { summary, action, .. } = &**self.unit;
        if !text::is_everything_shown() || !text::is_cut(summary) || self.unit.role == Role::Helper
        {
            return summary.clone();
        }
        let Outcome { accept, drop, translated, .. } = self.outcome(evaluator);
        if self.unit.role == Role::Nat {
            return format!("translate {}", translated.in_words());
        }
        let limit = summary.find(", at most ").map_or("", |at| &summary[at..]);
        format!("{action} {}{limit}", (&accept | &drop).in_words())
    }

    /// What a default drops ahead of every rule. Its outcome does not show this, because it drops
    /// the same packets again at the end.
    pub fn early_drops(&self, evaluator: &Evaluator<'_>) -> Traffic {
        let early = self.rules.iter().filter(|(.., rule)| {
            self.unit.role == Role::Default && rule.slot() == Some(Slot::Invalid as u32)
        });
        Traffic::union_of(early.filter_map(|(_, chain, rule)| {
            Some(&evaluator.rule(rule).drop & &Traffic::going(frame_direction(&chain.name)?))
        }))
    }

    /// Whether no kernel rule of `other`, which is the same unit in another ruleset, is missing.
    pub fn has_all_of(&self, other: &UnitRules<'_>) -> bool {
        let count =
            |unit: &UnitRules<'_>| unit.rules.iter().filter(|(.., rule)| !rule.is_partial).count();
        count(self) >= count(other)
    }
}
