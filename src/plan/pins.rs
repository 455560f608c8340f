//! Keeping the pins ahead of anything in our tables that could drop them.

use std::sync::Arc;

pub use super::pin_health::{Tally, obstacles, tallies};
use crate::policy::Action;
use crate::ruleset::names::{Slot, base_chain, frame_direction, is_nat_chain};
use crate::ruleset::{
    Cache, Chain, Digest, Evaluator, Exit, Hook, Owner, POLICY_TABLE, Role, Rule, Ruleset, Table,
    Unit, guard, pair, spare_pins,
};
use crate::traffic::{Direction, Traffic};

/// Moves the pins to the head of their chains, and guards them in any base chain that needs it.
pub fn put_first(ruleset: &mut Ruleset) {
    for chain in ruleset
        .tables
        .iter_mut()
        .flat_map(|table| &mut table.chains)
        .filter(|chain| chain.hook.is_some())
    {
        chain.rules.sort_by_key(|rule| rule.role() != Some(Role::Pin));
    }
    ruleset.table_mut(POLICY_TABLE).into_iter().for_each(spare_pins);
    let cache = Cache::default();
    let mut updates = Vec::new();
    for (table_at, table) in ruleset.tables.iter().enumerate() {
        for (chain_at, chain) in table.chains.iter().enumerate() {
            if let Some(hook) = chain.hook.as_ref().filter(|_| may_need_guards(chain)) {
                updates.push((table_at, chain_at, guarded(ruleset, table, chain, hook, &cache)));
            }
        }
    }
    for (table_at, chain_at, rules) in updates {
        ruleset.tables[table_at].chains[chain_at].rules = rules;
    }
}

/// Everything that the pins of `ruleset` accept.
pub fn traffic(ruleset: &Ruleset, cache: &Cache) -> Traffic {
    Traffic::union_of(each(ruleset, cache).into_iter().map(|(_, accepted)| accepted))
}

/// Each pin of `ruleset`, and what it accepts.
pub fn each(ruleset: &Ruleset, cache: &Cache) -> Vec<(Arc<Unit>, Traffic)> {
    let Some(table) = ruleset.table(POLICY_TABLE) else { return Vec::new() };
    let evaluator = Evaluator::new(table, cache);
    let mut pins: Vec<(Arc<Unit>, Traffic)> = Vec::new();
    for direction in Direction::ALL {
        for (rule, unit) in rules_of(table, direction).filter_map(|rule| Some((rule, rule.unit()?)))
        {
            let accepted = &evaluator.rule(rule).accept & &Traffic::going(direction);
            match pins.iter_mut().find(|(known, _)| known.version == unit.version) {
                Some((_, all)) => *all = &*all | &accepted,
                None => pins.push((unit.clone(), accepted)),
            }
        }
    }
    pins
}

fn rules_of(policy: &Table, direction: Direction) -> impl Iterator<Item = &Rule> {
    let chain = policy.chain(&base_chain(direction).name);
    chain.into_iter().flat_map(|chain| &chain.rules).filter(|rule| rule.role() == Some(Role::Pin))
}

fn may_need_guards(chain: &Chain) -> bool {
    let is_unknown = |rule: &Rule| rule.role().is_none_or(|role| role == Role::Guard);
    !is_nat_chain(chain) && (chain.drops_by_policy || chain.rules.iter().any(is_unknown))
}

/// The rules of a base chain, with the guards that it needs now in place of those that it had.
fn guarded(
    ruleset: &Ruleset,
    table: &Table,
    chain: &Chain,
    hook: &Hook,
    cache: &Cache,
) -> Vec<Rule> {
    let (old, rules): (Vec<_>, Vec<_>) =
        chain.rules.iter().cloned().partition(|rule| rule.role() == Some(Role::Guard));
    let unguarded = Chain { rules, ..chain.emptied() };
    let (evaluator, pinned) = (Evaluator::new(table, cache), traffic(ruleset, cache));

    let mut wanted = Vec::new();
    let has_the_pins = table.name == POLICY_TABLE && frame_direction(&chain.name).is_some();
    if !has_the_pins && evaluator.dropped_by(&unguarded).overlaps(&pinned) {
        let copies = |policy| {
            hook.directions().flat_map(move |direction| {
                rules_of(policy, direction)
                    .filter_map(move |pin| guard::for_pin(pin, hook, direction))
            })
        };
        wanted.extend(ruleset.table(POLICY_TABLE).into_iter().flat_map(copies));
    }
    if !hook.is_nat() && !pinned.is_empty() {
        wanted.extend(guard::support(hook).into_iter().filter_map(|(state, rule)| {
            let packets = &evaluator.matching(&rule) & &Traffic::in_states(&[state]);
            let exits = evaluator.exits(&unguarded, &packets);
            exits.iter().any(|exit| exit.action != Some(Action::Allow)).then_some(rule)
        }));
    }

    let (mut places, owner) = (vec![Vec::new(); unguarded.rules.len() + 1], guard_owner());
    let after_pins = unguarded.rules.partition_point(|rule| rule.role() == Some(Role::Pin));
    for (twin, mut new) in pair(&wanted, &old).into_iter().zip(wanted) {
        // A guard's accept ends the chain, so it goes behind any NAT that the pin needs.
        let at = hook.is_nat().then(|| last_translation(&evaluator, &unguarded, &new)).flatten();
        new.owner = Some(owner.clone());
        places[at.map_or(after_pins, |at| at + 1)].push(twin.map_or(new, |twin| old[twin].clone()));
    }
    places.iter_mut().zip(unguarded.rules).for_each(|(place, rule)| place.push(rule));
    places.concat()
}

/// The last rule of a NAT chain that may translate what `guard` accepts.
fn last_translation(evaluator: &Evaluator<'_>, chain: &Chain, guard: &Rule) -> Option<usize> {
    let packets = evaluator.matching(guard);
    chain.rules.iter().rposition(|rule| {
        let alone = Chain { rules: vec![rule.clone()], ..chain.emptied() };
        evaluator.exits(&alone, &packets).iter().any(Exit::is_translated)
    })
}

pub(super) fn guard_owner() -> Owner {
    let unit = Unit {
        role: Role::Guard,
        name: "pin guard".into(),
        version: Digest::of(["guard"]),
        action: Action::Allow,
        summary: "the pins, ahead of a hand-added drop".into(),
    };
    Owner { unit: Arc::new(unit), slot: Slot::Guard as u32 }
}
