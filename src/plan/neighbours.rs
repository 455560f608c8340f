//! The rules that can bear on one item, so that judging it alone costs little in a large policy.

use rustc_hash::FxHashMap;

use super::change::{Change, Edit};
use super::members::Differences;
use super::units::Units;
use super::{Desired, Item, Plan};
use crate::ruleset::order::holds_source_rules;
use crate::ruleset::{Cache, Digest, Evaluator, POLICY_TABLE, Role, Rule, Ruleset, Table};
use crate::traffic::Traffic;

/// The most that each live source rule can decide, whichever members come or go, by its version.
/// `None` where there is NAT, through which a rule bears on other packets than those it matches.
pub(super) struct Reach(Option<FxHashMap<Digest, Traffic>>);

impl Reach {
    pub fn of(plan: &Plan, desired: &Desired, cache: &Cache) -> Self {
        let has_nat =
            [&plan.next, &desired.ruleset].iter().flat_map(|it| &it.tables).any(Table::has_nat);
        let is_useful = !has_nat && plan.staged.items.len() > 1;
        Self(plan.next.table(POLICY_TABLE).filter(|_| is_useful).map(|table| {
            let members = Differences::new(table, desired).assumptions();
            let evaluator = Evaluator::assuming(table, cache, members);
            let units =
                Units::of(&plan.next).all.into_iter().filter(|it| it.unit.role == Role::Rule);
            let reach = units.map(|rules| {
                let outcome = rules.outcome(&evaluator);
                (rules.unit.version, (&outcome.accept | &outcome.drop).possibly())
            });
            reach.collect()
        }))
    }

    /// `ruleset` without the source rules that decide none of `scope`, which is all that `item` can
    /// affect. `None` for an item whose scope is less sure.
    pub fn around(&self, item: &Item, scope: &Traffic, ruleset: &Ruleset) -> Option<Ruleset> {
        let is_plain = |change: &Change| {
            change.role.is_none_or(|role| role == Role::Rule) && !change.touches_hand_edits()
        };
        let reach = self.0.as_ref().filter(|_| item.changes.iter().all(is_plain))?;
        let edits = item.changes.iter().flat_map(|change| &change.edits);
        let named = Vec::from_iter(edits.filter_map(|edit| match edit {
            Edit::Install { version, .. } | Edit::Retire { version } => Some(*version),
            _ => None,
        }));
        let stays = |rule: &Rule| {
            named.contains(&rule.place())
                || reach.get(&rule.place()).is_none_or(|it| it.overlaps(scope))
        };
        let mut near = ruleset.clone();
        let chains = near.table_mut(POLICY_TABLE)?.chains.iter_mut();
        chains
            .filter(|chain| holds_source_rules(chain))
            .for_each(|chain| chain.rules.retain(stays));
        Some(near)
    }
}
