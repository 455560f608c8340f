//! Keeping the pins ahead of anything in our tables that could drop them.

use std::sync::Arc;

use super::ownership::pair;
pub use super::pin_health::{Tally, obstacles, overridden, tallies};
use crate::policy::Action;
use crate::ruleset::layout::{Slot, base_chain};
use crate::ruleset::{
    Chain, Digest, Hook, Judge, Memory, Owner, POLICY_TABLE, Role, Rule, Ruleset, Source, Table,
    Unit, is_local,
};
use crate::traffic::{Direction, Traffic};

/// Moves the pins to the head of their chains, and copies them to any other base chain that needs it.
pub fn put_first(ruleset: &mut Ruleset) {
    for chain in ruleset
        .tables
        .iter_mut()
        .flat_map(|table| &mut table.chains)
        .filter(|chain| chain.hook.is_some())
    {
        chain.rules.sort_by_key(|rule| {
            rule.role().filter(|role| *role <= Role::Guard).unwrap_or(Role::Rule)
        });
    }
    let Some(policy) = ruleset.table(POLICY_TABLE) else { return };
    let memory = Memory::default();
    let mut updates = Vec::new();
    for (table_at, table) in ruleset.tables.iter().enumerate() {
        for (chain_at, chain) in
            table.chains.iter().enumerate().filter(|(_, chain)| may_need_guards(table, chain))
        {
            let (old, mut rules): (Vec<_>, Vec<_>) =
                chain.rules.iter().cloned().partition(|rule| rule.role() == Some(Role::Guard));
            let unguarded = Chain { rules: rules.clone(), ..chain.emptied() };
            if Judge::new(table, &memory)
                .dropped_by(&unguarded)
                .overlaps(&traffic(ruleset, &memory))
            {
                let wanted = guards(policy, chain);
                let kept = pair(&wanted, &old)
                    .into_iter()
                    .zip(wanted)
                    .map(|(at, new)| at.map_or(new, |at| old[at].clone()));
                let after_pins = rules.partition_point(|rule| rule.role() == Some(Role::Pin));
                rules.splice(after_pins..after_pins, kept);
            }
            updates.push((table_at, chain_at, rules));
        }
    }
    for (table_at, chain_at, rules) in updates {
        ruleset.tables[table_at].chains[chain_at].rules = rules;
    }
}

/// Everything that the pins of `ruleset` accept.
pub fn traffic(ruleset: &Ruleset, memory: &Memory) -> Traffic {
    Traffic::union_of(each(ruleset, memory).into_iter().map(|(_, accepted)| accepted))
}

/// Each pin of `ruleset`, and what it accepts.
pub fn each(ruleset: &Ruleset, memory: &Memory) -> Vec<(Arc<Unit>, Traffic)> {
    let Some(table) = ruleset.table(POLICY_TABLE) else { return Vec::new() };
    let judge = Judge::new(table, memory);
    let mut pins: Vec<(Arc<Unit>, Traffic)> = Vec::new();
    for direction in Direction::ALL {
        for (rule, unit) in rules(table, direction).filter_map(|rule| Some((rule, rule.unit()?))) {
            let accepted = &judge.rule(rule).accept & &Traffic::going(direction);
            match pins.iter_mut().find(|(known, _)| known.version == unit.version) {
                Some((_, all)) => *all = &*all | &accepted,
                None => pins.push((unit.clone(), accepted)),
            }
        }
    }
    pins
}

fn rules(policy: &Table, direction: Direction) -> impl Iterator<Item = &Rule> {
    let chain = policy.chain(&base_chain(direction).name);
    chain.into_iter().flat_map(|chain| &chain.rules).filter(|rule| rule.role() == Some(Role::Pin))
}

fn may_need_guards(table: &Table, chain: &Chain) -> bool {
    let starts_with_pins = table.name == POLICY_TABLE && chain.ours;
    let edited =
        chain.drops_by_policy || chain.rules.iter().any(|rule| rule.role() != Some(Role::Pin));
    !starts_with_pins
        && edited
        && chain
            .hook
            .as_ref()
            .is_some_and(|hook| hook.kind != "nat" && hook.number != Hook::INGRESS)
}

fn guards(policy: &Table, chain: &Chain) -> Vec<Rule> {
    let summary = "the pins, ahead of a hand-added drop".into();
    let unit = Unit {
        role: Role::Guard,
        name: "pin guard".into(),
        version: Digest::of(["guard"]),
        action: Action::Allow,
        summary,
    };
    let owner = Owner { unit: Arc::new(unit), slot: Slot::Guard as u32 };
    let mut guards = Vec::new();
    for (hook, direction) in
        chain.hook.iter().flat_map(|hook| hook.directions().map(move |direction| (hook, direction)))
    {
        // These two hooks also see traffic that only passes through.
        let of_this_host = match (hook.number, direction) {
            (Hook::PREROUTING, Direction::Inbound) => is_local(Source::TO_TYPE),
            (Hook::POSTROUTING, Direction::Outbound) => is_local(Source::FROM_TYPE),
            _ => Vec::new(),
        };
        for pin in rules(policy, direction) {
            let mut guard = Rule::new([&of_this_host, pin.exprs()].concat(), pin.userdata().into());
            guard.owner = Some(owner.clone());
            guards.push(guard);
        }
    }
    guards
}
