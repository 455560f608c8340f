//! A source rule that has been compiled, and can go into any number of tables.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Placed, TableBuilder, helpers, nat, rule};
use crate::policy::{self, Action, Place};
use crate::ruleset::{Chain, Role, Rule, Set, Unit};

pub struct Compiled {
    pub unit: Arc<Unit>,
    pub place: Place,
    /// With those of its helpers. Each has its chain, without any rules.
    rules: Box<[(Arc<Chain>, Rule)]>,
    sets: Box<[Set]>,
}

impl Compiled {
    /// `outbound` is the default for that direction.
    pub fn all<'r>(
        rules: impl IntoIterator<Item = &'r policy::Rule>,
        outbound: Action,
    ) -> Vec<Arc<Self>> {
        let mut chains = FxHashMap::default();
        rules.into_iter().map(|rule| Arc::new(Self::new(rule, outbound, &mut chains))).collect()
    }

    fn new(
        rule: &policy::Rule,
        outbound: Action,
        chains: &mut FxHashMap<String, Arc<Chain>>,
    ) -> Self {
        let (draft, helpers) = match &rule.nat {
            Some(action) => (nat::compile(rule, action), None),
            None => (rule::compile(rule, outbound), helpers::compile(rule)),
        };
        let (unit, own, sets) = draft.finish();
        let all = own.into_iter().chain(helpers.into_iter().flat_map(|draft| draft.finish().1));
        let rules = all.map(|Placed { chain, rule, .. }| {
            (chains.entry(chain.name.clone()).or_insert_with(|| chain.into()).clone(), rule)
        });
        Self { unit, place: rule.place.clone(), rules: rules.collect(), sets: sets.into() }
    }

    /// The [key](policy::Rule::key) of its rule.
    pub fn key(&self) -> (&str, bool) {
        (&self.unit.name, self.unit.role == Role::Nat)
    }

    pub(super) fn install(&self, policy: &mut TableBuilder) {
        self.rules.iter().for_each(|(chain, rule)| policy.chain(chain).rules.push(rule.clone()));
        policy.table.sets.extend_from_slice(&self.sets);
    }
}
