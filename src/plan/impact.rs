//! What approving the plan or one of its items would do, and which counters speak for it.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::apply::{apply, apply_only};
use super::change::{Edit, HandRule, Scope};
use super::description::{Besides, connections, other_packets};
use super::desired::Desired;
use super::neighbours::Reach;
use super::shares::{Share, Shares};
use super::staged::Item;
use super::{Passing, Plan, pins};
use crate::render::InWords;
use crate::ruleset::names::{Slot, frame_direction, is_hairpin, is_nat_chain};
use crate::ruleset::{
    Cache, Digest, Evaluator, POLICY_TABLE, Role, Rule, Ruleset, Table, Translations, openings,
    spare_pins,
};
use crate::traffic::Traffic;

pub struct Impacts {
    /// One for each staged item.
    pub items: Vec<Impact>,
    /// The effect of all the items that the plan's id covers.
    pub whole: Impact,
}

/// The effect of an approval. An item's traffic is what it affects alone or with other items.
#[derive(Clone)]
pub struct Impact {
    /// The new connections that it closes.
    pub closes: Traffic,
    /// Every packet from or to another host, in any conntrack state, that passes now and would be
    /// dropped. What the baseline goes on accepting is not among them.
    pub stops: Traffic,
    /// What it closes and what it opens by itself, in words.
    pub words: [Option<String>; 2],
    pub besides: Besides,
    /// What the item closes or, if other rules keep all of that open, what its rules accept.
    pub admits: Traffic,
    /// The [`counters`] of the rules that it removes. `None` if it removes anything without one.
    pub counters: Option<Vec<Digest>>,
    /// Whether those rules also count traffic that stays allowed under the same name.
    pub is_partial: bool,
}

/// What the impacts of one plan have in common.
struct Background<'a> {
    /// The first packets of ordinary connections.
    new: Traffic,
    baseline: Traffic,
    /// The part of the baseline that yields to a deny rule, though not to a default.
    deniable: Traffic,
    /// Both of those, and the new connections of the baseline that a deny rule can close.
    whole_baseline: Traffic,
    denied_at_most: Traffic,
    pinned: Traffic,
    counted: BTreeMap<Digest, u64>,
    /// The versions of the live helpers.
    helpers: FxHashSet<Digest>,
    /// The names of the units that the source asks for.
    staying: FxHashSet<&'a String>,
}

impl Plan {
    /// The `stops` of the whole plan, for much less work than all its [impacts](Self::impacts).
    pub fn stops(&self, desired: &Desired, cache: &Cache) -> Traffic {
        let changes = self.staged.in_plan().flat_map(|item| &item.changes);
        let after = Passing::remotely(&apply(&self.next, desired, changes), cache);
        Passing::remotely(&self.next, cache)
            .change_to(&after, &Traffic::NOTHING)
            .closes
            .without_loopback()
    }

    pub fn impacts(&self, desired: &Desired, cache: &Cache) -> Impacts {
        // The baseline is set aside, or every description would be full of its holes.
        let (bare, [baseline, deniable]) = without_baseline(&self.next, cache);
        let (new, reach) = (openings(), LazyCell::new(|| Reach::of(self, desired, cache)));
        let touched = Translations::of(&desired.ruleset.tables, cache).touched();
        let shares = |start: &Ruleset, among: &Traffic, passing: &dyn Fn(Ruleset) -> Passing| {
            let before = passing(start.clone());
            let whole = |items: &[&Item]| {
                let changes = items.iter().flat_map(|item| &item.changes);
                before.change_to(&passing(apply(start, desired, changes)), &touched).within(among)
            };
            let alone = |item: &Item| {
                let Scope { opens, closes } = item.scope();
                let scope = &opens | &closes;
                let near = reach.around(item, &scope, start)?;
                let [after, before] =
                    [apply_only(&near, desired, &item.changes), near].map(passing);
                Some(before.change_to(&after, &touched).within(among))
            };
            Shares::of(self, whole, alone)
        };
        let opening = shares(&bare, &new, &|ruleset| {
            let ruleset = without_own_guards(ruleset);
            Passing::new(&ruleset, cache.allowed(&ruleset), cache)
        });
        // The same for packets in any state, with the baseline in its place.
        let packets = shares(&self.next, &Traffic::EVERYTHING, &|it| Passing::remotely(&it, cache));
        let units = desired.ruleset.rules().filter_map(|(.., rule)| rule.unit());
        let live = self.next.rules().filter_map(|(.., rule)| rule.unit());
        let background = Background {
            denied_at_most: &(&deniable - &baseline) & &new,
            whole_baseline: &baseline | &deniable,
            new,
            baseline,
            deniable,
            pinned: pins::traffic(&self.next, cache),
            counted: counters(&self.next),
            helpers: live
                .filter(|unit| unit.role == Role::Helper)
                .map(|unit| unit.version)
                .collect(),
            staying: units.map(|unit| &unit.name).collect(),
        };

        let shares = self.staged.items.iter().zip(opening.items).zip(packets.items);
        let items = shares.map(|((item, opening), packets)| {
            background.impact(&[item], opening.alone.as_ref(), &opening.at_most, packets)
        });
        let (in_plan, whole) = (Vec::from_iter(self.staged.in_plan()), &opening.whole);
        let items = Vec::from_iter(items);
        let whole = match &items[..] {
            [only] if in_plan.len() == 1 => only.clone(),
            _ => background.impact(
                &in_plan,
                Some(whole),
                whole,
                Share { alone: None, at_most: packets.whole },
            ),
        };
        Impacts { items, whole }
    }
}

impl Background<'_> {
    /// The impact of `items`, which do `alone` and `at_most` to new connections. What they do to
    /// all `packets` counts the baseline in.
    fn impact(
        &self,
        items: &[&Item],
        alone: Option<&Scope>,
        at_most: &Scope,
        Share { alone: own_packets, at_most: packets }: Share,
    ) -> Impact {
        let scope = Scope::of_all(items.iter().map(|item| item.scope()));
        // NAT spares the baseline, so none of that is closed as one translation and not as another.
        let denied = &self.denied_at_most & &packets.closes;
        let denied = &denied - &denied.with_other_nat().for_any_nat();
        let baseline = match denied.is_empty() {
            true => self.whole_baseline.clone(),
            false => &self.baseline | &(&self.deniable - &denied),
        };
        let words = |exact: &Traffic, most: &Traffic| {
            (!exact.is_within(&baseline))
                .then(|| connections(exact, &(most & &self.new), &baseline))
        };
        let own = alone.unwrap_or(at_most);
        let closes = &at_most.closes | &denied;
        let own_closes =
            if own.closes == at_most.closes { closes.clone() } else { &own.closes | &denied };
        let own_packets = own_packets.as_ref().unwrap_or(&packets);
        let others = |effects: [[&Traffic; 2]; 2]| {
            let distinct = if effects[0] == effects[1] { &effects[..1] } else { &effects };
            other_packets(distinct, &self.deniable)
        };
        let changes = items.iter().flat_map(|item| &item.changes);
        let unhelped = Traffic::union_of(changes.map(|change| change.unhelped.clone()));
        // A helper's counter speaks for the connections that pass still, but without it.
        let only_unhelps = !unhelped.is_empty() && closes.is_within(&baseline);
        let besides = Besides {
            closes_together: words(&(&closes - &own_closes), &scope.closes),
            opens_together: words(&(&at_most.opens - &own.opens), &scope.opens),
            drops: others([[&own_packets.closes, &own_closes], [&packets.closes, &closes]]),
            passes: others([[&own_packets.opens, &own.opens], [&packets.opens, &at_most.opens]]),
            unhelps: (!unhelped.is_empty()).then(|| unhelped.in_words()),
            crowds_a_limit: items.iter().any(|item| item.crowds_a_limit()),
            is_share: alone.is_none(),
            is_diverted: closes.depends_on_nat()
                && !(&closes & &Traffic::diverted())
                    .for_any_nat()
                    .is_within(&(&closes - &Traffic::diverted()).for_any_nat()),
        };
        let closes = &closes - &baseline;
        let mut names = items.iter().filter_map(|item| item.line.name.as_ref());
        Impact {
            stops: packets.closes.without_loopback(),
            words: [words(&own_closes, &scope.closes), words(&own.opens, &scope.opens)],
            besides,
            admits: match closes.is_empty() {
                true => &(&scope.closes & &self.new) - &self.pinned,
                false => closes.clone(),
            },
            counters: self.counters_of(items, only_unhelps),
            is_partial: !only_unhelps && names.any(|name| self.staying.contains(name)),
            closes,
        }
    }

    fn counters_of(&self, items: &[&Item], of_helpers: bool) -> Option<Vec<Digest>> {
        let edits = items.iter().flat_map(|item| &item.changes).flat_map(|change| &change.edits);
        let keys = edits.filter_map(|edit| match edit {
            Edit::Install { .. } => None,
            Edit::Retire { version } if self.helpers.contains(version) != of_helpers => None,
            Edit::Retire { version } => Some(Some(*version)),
            Edit::RemoveHandRule(rule) => Some(Some(hand_key(rule))),
            _ => Some(None),
        });
        let keys = keys.map(|key| key.filter(|key| self.counted.contains_key(key)));
        keys.collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty())
    }
}

/// What going from one ruleset to the other does to new connections, with the baseline set aside.
pub fn effect_on_connections(before: &Ruleset, after: &Ruleset, cache: &Cache) -> Scope {
    let [before, after] = [before, after].map(|ruleset| {
        let (bare, _) = without_baseline(ruleset, cache);
        Passing::new(&bare, cache.allowed(&bare), cache)
    });
    before.change_to(&after, &Traffic::NOTHING).within(&openings())
}

/// What the baseline of `ruleset` accepts from other hosts: ahead of the deny rules, and behind them.
pub fn baseline(ruleset: &Ruleset, cache: &Cache) -> [Traffic; 2] {
    without_baseline(ruleset, cache).1
}

/// `ruleset` without its baseline, and what that [accepts](baseline).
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
    spare_pins(table);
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
    for (key, rule) in ruleset.table(POLICY_TABLE).into_iter().flat_map(counted_rules) {
        if let Some(packets) = rule.packets() {
            let total = counters.entry(key).or_default();
            *total = total.saturating_add(packets);
        }
    }
    counters
}

pub(super) fn counted_rules(table: &Table) -> impl Iterator<Item = (Digest, &Rule)> {
    let framed = table.rules().filter(|(chain, rule)| match rule.role() {
        Some(Role::Nat) => chain.hook.is_some() && !is_hairpin(chain, rule),
        Some(Role::Helper) => true,
        _ => frame_direction(&chain.name).is_some() || is_nat_chain(chain),
    });
    framed.filter_map(|(chain, rule)| match rule.unit() {
        Some(unit)
            if matches!(
                unit.role,
                Role::Rule | Role::Nat | Role::Helper | Role::Pin | Role::Default
            ) =>
        {
            Some((unit.version, rule))
        }
        Some(_) => None,
        None => Some((hand_key(&HandRule::new(&table.name, &chain.name, rule)), rule)),
    })
}

pub(super) fn hand_key(rule: &HandRule) -> Digest {
    Digest::of([rule.chain.as_bytes(), &rule.fingerprint.0])
}
