//! What approving a staged item would do, and which counters speak for it.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::apply::apply;
use super::change::{Edit, HandRule, Kind, Scope};
use super::desired::Desired;
use super::staged::Item;
use super::{Plan, pins};
use crate::render::prose;
use crate::ruleset::names::{Slot, frame_direction};
use crate::ruleset::{Cache, Digest, Evaluator, POLICY_TABLE, Role, Ruleset, opening};
use crate::traffic::{Direction, Traffic};

/// Once items times rules exceeds this, judging each item alone is too slow, so they go together.
const WORK_FOR_EXACTNESS: usize = 200_000;

/// The effect of approving one item on new connections.
pub struct Impact {
    pub closes: Traffic,
    /// What it closes and what it opens, in words.
    pub words: [Option<String>; 2],
    /// What the item closes or, if other rules keep all of that open, what its rules accept.
    pub admits: Traffic,
    /// The [`counters`] of the rules that it removes. `None` if it removes anything without one.
    pub counters: Option<Vec<Digest>>,
    /// Whether those rules also count traffic that stays allowed under the same name.
    pub is_partial: bool,
}

impl Plan {
    /// One for each staged item.
    pub fn impacts(&self, desired: &Desired, cache: &Cache) -> Vec<Impact> {
        // The baseline is set aside, or every description would be full of its holes.
        let (bare, [baseline, deniable]) = without_baseline(&self.next, cache);
        let (items, before) = (&self.staged.items, cache.allowed(&bare));
        let new = Traffic::union_of(Direction::NAMED.map(opening));
        let effect = |items: &[Item]| {
            let after = apply(&bare, desired, items.iter().flat_map(|item| &item.changes));
            let after = cache.allowed(&without_own_guards(after));
            Scope { opens: &(&after - &before) & &new, closes: &(&before - &after) & &new }
        };
        let together = (items.len() > 1
            && items.len() * self.next.rules().count() > WORK_FOR_EXACTNESS)
            .then(|| effect(items));
        let (pinned, counted) = (pins::traffic(&self.next, cache), counters(&self.next));
        let staying: FxHashSet<_> =
            desired.ruleset.rules().filter_map(|(.., rule)| Some(&rule.unit()?.name)).collect();

        let impacts = items.iter().map(|item| {
            let scope = Scope::of_all(item.changes.iter().map(|change| change.scope.clone()));
            let Scope { opens, closes } = match &together {
                Some(all) => {
                    Scope { opens: &all.opens & &scope.opens, closes: &all.closes & &scope.closes }
                }
                None => effect(std::slice::from_ref(item)),
            };
            // Part of the baseline yields to a deny rule, though not to a default.
            let denied = match item.has(Kind::Restrict) && !item.is_default() {
                true => &(&(&deniable - &baseline) & &new) & &scope.closes,
                false => Traffic::NOTHING,
            };
            let closes = &closes | &denied;
            let baseline = &baseline | &(&deniable - &denied);
            let words = [(&closes, &scope.closes), (&opens, &scope.opens)].map(|(exact, most)| {
                let spares =
                    if exact.overlaps(&baseline) { ", apart from the baseline" } else { "" };
                (!exact.is_within(&baseline)).then(|| prose::within(exact, &(most & &new)) + spares)
            });
            let closes = &closes - &baseline;
            let keys =
                item.changes.iter().flat_map(|change| &change.edits).filter_map(
                    |edit| match edit {
                        Edit::Install { .. } => None,
                        Edit::Retire { version } => Some(Some(*version)),
                        Edit::RemoveHandRule(rule) => Some(Some(hand_key(rule))),
                        _ => Some(None),
                    },
                );
            let counters = keys
                .map(|key| key.filter(|key| counted.contains_key(key)))
                .collect::<Option<Vec<_>>>();
            Impact {
                admits: if closes.is_empty() {
                    &(&scope.closes & &new) - &pinned
                } else {
                    closes.clone()
                },
                counters: counters.filter(|keys| !keys.is_empty()),
                is_partial: item.line.name.as_ref().is_some_and(|name| staying.contains(name)),
                closes,
                words,
            }
        });
        impacts.collect()
    }
}

/// `ruleset` without its baseline, and what the baseline accepts from other hosts: ahead of the
/// deny rules, and behind them.
fn without_baseline(ruleset: &Ruleset, cache: &Cache) -> (Ruleset, [Traffic; 2]) {
    let (mut bare, mut accepted) = (ruleset.clone(), [Traffic::NOTHING; 2]);
    let (Some(table), Some(whole)) = (bare.table_mut(POLICY_TABLE), ruleset.table(POLICY_TABLE))
    else {
        return (bare, accepted);
    };
    let evaluator = Evaluator::new(whole, cache);
    for (direction, chain) in
        table.chains.iter_mut().filter_map(|chain| Some((frame_direction(&chain.name)?, chain)))
    {
        for rule in chain
            .rules
            .extract_if(.., |rule| rule.role() == Some(Role::Frame) && rule.target().is_none())
        {
            if !rule.accepts_loopback() {
                let is_late = rule.slot().is_some_and(|slot| slot > Slot::Baseline as u32);
                let accepted = &mut accepted[usize::from(is_late)];
                *accepted =
                    &*accepted | &(&evaluator.rule(&rule).accept & &Traffic::going(direction));
            }
        }
    }
    (without_own_guards(bare), accepted)
}

/// In the agent's own base chains, the guards stand in for parts of the baseline.
fn without_own_guards(mut ruleset: Ruleset) -> Ruleset {
    let chains = ruleset.table_mut(POLICY_TABLE).into_iter().flat_map(|table| &mut table.chains);
    for chain in
        chains.filter(|chain| chain.hook.is_some() && frame_direction(&chain.name).is_some())
    {
        chain.rules.retain(|rule| rule.role() != Some(Role::Guard));
    }
    ruleset
}

/// The packets that each of our rules, and each hand rule with a counter, has matched.
pub fn counters(ruleset: &Ruleset) -> BTreeMap<Digest, u64> {
    let mut counters: BTreeMap<Digest, u64> = BTreeMap::new();
    let Some(table) = ruleset.table(POLICY_TABLE) else { return counters };
    for (chain, rule) in table.rules().filter(|(chain, _)| frame_direction(&chain.name).is_some()) {
        let key = match rule.unit() {
            Some(unit) if matches!(unit.role, Role::Rule | Role::Pin | Role::Default) => {
                unit.version
            }
            Some(_) => continue,
            None => hand_key(&HandRule::new(&table.name, &chain.name, rule)),
        };
        if let Some(packets) = rule.packets() {
            let total = counters.entry(key).or_default();
            *total = total.saturating_add(packets);
        }
    }
    counters
}

fn hand_key(rule: &HandRule) -> Digest {
    Digest::of([rule.chain.as_bytes(), &rule.fingerprint.0])
}
