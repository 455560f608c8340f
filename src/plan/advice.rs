//! Where the live rules do not do what they seem to.

use std::collections::BTreeMap;

use super::units::Units;
use crate::policy::Action;
use crate::render::flags;
use crate::render::prose::{self, Heading};
use crate::ruleset::names::{base_chain, frame_direction, rule_chain};
use crate::ruleset::{
    Cache, Chain, Evaluator, Exit, POLICY_TABLE, Role, Rule, Ruleset, Table, Translations,
    ordinary, unremarkable,
};
use crate::text::{at_most, listing};
use crate::traffic::{Direction, Traffic};

/// Each finding costs a walk through the rules, so only this many are reported.
const MOST_FINDINGS: usize = 20;

/// The ordinary new connections in every direction, from senders who are within every limit.
fn all_ordinary() -> Traffic {
    Traffic::union_of(Direction::ALL.map(ordinary)).within_limits()
}

/// Each base chain that is `chosen`, by name, with all that it drops.
pub fn drops_of(
    ruleset: &Ruleset,
    cache: &Cache,
    chosen: impl Fn(&Table, &Chain) -> bool,
) -> Vec<(String, Traffic)> {
    let mut drops = Vec::new();
    for table in &ruleset.tables {
        let evaluator = Evaluator::new(table, cache);
        let chains =
            table.chains.iter().filter(|chain| chain.hook.is_some() && chosen(table, chain));
        drops.extend(chains.map(|chain| (place(table, chain), evaluator.dropped_by(chain))));
    }
    drops
}

/// The ordinary new connections that are `dropped` whatever their unnamed fields hold.
pub fn for_certain(dropped: &Traffic) -> Traffic {
    let all = all_ordinary();
    &all - &(&all - dropped).possibly()
}

/// Our allows and pins that another table keeps from having any effect.
pub fn voided(ours: &Ruleset, others: &Ruleset) -> Vec<String> {
    let cache = Cache::of_the_moment();
    let mut drops = drops_of(others, &cache, |_, _| true);
    drops.iter_mut().for_each(|(_, dropped)| *dropped = for_certain(dropped));
    drops.retain(|(_, dropped)| !dropped.is_empty());
    let Some(table) = ours.table(POLICY_TABLE).filter(|_| !drops.is_empty()) else {
        return Vec::new();
    };
    let (evaluator, all) = (Evaluator::new(table, &cache), all_ordinary());

    let mut voided: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for present in Units::of(ours)
        .all
        .iter()
        .filter(|present| matches!(present.unit.role, Role::Rule | Role::Pin))
    {
        let typical = unremarkable(&(&present.outcome(&evaluator).accept & &all));
        for (chain, _) in drops.iter().filter(|(_, dropped)| dropped.overlaps(&typical)) {
            let kind = if present.unit.role == Role::Pin { "pin" } else { "rule" };
            voided.entry(chain).or_default().push(format!("{kind} {}", present.unit.name));
        }
    }
    let sentence = |(chain, names): (&str, Vec<String>)| {
        format!("{chain} drops traffic that is allowed here by {}", listing(names.into_iter()))
    };
    voided.into_iter().map(sentence).collect()
}

/// The inbound connections that DNAT in `ruleset` sends on, as to a container.
pub(super) fn published_ports(ruleset: &Ruleset) -> Traffic {
    let translations = Translations::of(&ruleset.tables, &Cache::of_the_moment());
    let forwarded = translations.dialling(&Traffic::going(Direction::Published));
    &forwarded.for_any_nat() & &ordinary(Direction::Inbound)
}

/// Ports that another table publishes by DNAT, and that no `published` rule or default looks at.
pub fn bypassing(ours: &Ruleset, others: &Ruleset) -> Vec<String> {
    let (cache, rewritten) = (Cache::of_the_moment(), published_ports(others));
    let Some(table) = ours.table(POLICY_TABLE).filter(|_| !rewritten.is_empty()) else {
        return Vec::new();
    };
    let (evaluator, published) = (Evaluator::new(table, &cache), ordinary(Direction::Published));
    let exits = table
        .chain(&base_chain(Direction::Published).name)
        .map(|chain| evaluator.exits(chain, &published))
        .unwrap_or_default();
    let by_default = exits.iter().filter(|exit| {
        exit.action == Some(Action::Allow)
            && exit.rule.as_ref().is_none_or(|rule| rule.role() == Some(Role::Default))
    });
    let unfiltered = Traffic::union_of(by_default.map(|exit| exit.traffic.as_dialled().possibly()));
    // The bypass misleads only where the inbound rules would have refused the connection.
    let bypassing = &(&rewritten & &unfiltered) - &cache.allowed(ours);
    let words = prose::headed(&bypassing.possibly().for_any_interface(), Heading::Nothing);
    let sentence = format!(
        "{words} is published by DNAT, as for a container, and bypasses the inbound rules; filter it with `direction: published` and `defaults: {{ published: deny }}`"
    );
    Vec::from_iter((!bypassing.is_empty()).then_some(sentence))
}

/// Hand rules that no packet gets to, each with what would work instead. `command` makes a whole
/// command line of some arguments.
pub fn dead_hand_rules(
    ours: &Ruleset,
    cache: &Cache,
    command: impl Fn(&str) -> String,
) -> Vec<String> {
    let Some(table) = ours.table(POLICY_TABLE) else { return Vec::new() };
    let evaluator = Evaluator::new(table, cache);
    let placed =
        table.rules().filter_map(|(chain, rule)| Some((frame_direction(&chain.name)?, rule)));
    let findings = placed
        .filter(|(_, rule)| rule.is_by_hand())
        .take(at_most(MOST_FINDINGS))
        .filter_map(|(direction, rule)| {
            let outcome = evaluator.rule(rule).within(&ordinary(direction));
            let (meant, allows) = (&outcome.accept | &outcome.drop, outcome.drop.is_empty());
            let exits = evaluator.exits(table.chain(&base_chain(direction).name)?, &meant);
            let is_beaten =
                |exit: &Exit| exit.action.is_some_and(|action| (action == Action::Allow) != allows);
            let first = exits
                .first()
                .filter(|_| exits.iter().all(is_beaten) && (allows || outcome.accept.is_empty()))?;

            let action = if allows { Action::Allow } else { Action::Deny };
            let remedy = obstacle(&exits, direction, action).map_or_else(
                || match (exact_flags(&evaluator, rule, direction), allows) {
                    (Some(flags), true) => {
                        format!("this would work: {}", command(&format!("allow {flags}")))
                    }
                    (Some(flags), false) => format!(
                        "this would work, and would end such connections that are open: {}",
                        command(&format!("block {flags}"))
                    ),
                    (None, _) => format!(
                        "it would work at the head of chain {}",
                        rule_chain(direction, action).name
                    ),
                },
                String::from,
            );
            let winner = first.rule.as_ref().and_then(Rule::unit);
            let winner = winner.map_or("another hand rule".into(), |unit| unit.name.clone());
            Some(format!(
                "the hand rule \"{}\" never matches, because {winner} comes first; {remedy}",
                evaluator.describe(rule, &[direction])
            ))
        });
    findings.collect()
}

/// Why a rule with `action` would not help even at the head of its chain, if it would not.
fn obstacle(exits: &[Exit], direction: Direction, action: Action) -> Option<&'static str> {
    exits.iter().find_map(|exit| match exit.rule.as_ref()?.role() {
        Some(Role::Pin | Role::Guard | Role::Frame) => Some("nothing can override that"),
        Some(Role::Rule) | None
            if action == Action::Allow && exit.chain != rule_chain(direction, action).name =>
        {
            Some("denies always win, so that one has to be narrowed")
        }
        None if exit.chain == base_chain(direction).name => Some("that one has to be narrowed"),
        _ => None,
    })
}

/// The flags of `allow` or `block` for exactly what `rule` does, if there are such.
fn exact_flags(evaluator: &Evaluator<'_>, rule: &Rule, direction: Direction) -> Option<String> {
    let outcome = evaluator.rule(rule).within(&Traffic::going(direction));
    let decided = &outcome.accept | &outcome.drop;
    let is_exact = (&decided.possibly() & &ordinary(direction)).is_within(&decided);
    // A hand rule sees a published connection after DNAT, and the flags are about what was dialled.
    flags::of(&decided, direction).filter(|_| is_exact && direction != Direction::Published)
}

/// Rules of other tables that accept some particular part of `traffic`.
pub fn accepted_elsewhere(others: &Ruleset, traffic: &Traffic) -> Vec<String> {
    let cache = Cache::of_the_moment();
    let mut found = Vec::new();
    for table in &others.tables {
        let (evaluator, directions) = (Evaluator::new(table, &cache), table.chain_directions());
        let filters =
            |chain: &&Chain| chain.hook.as_ref().is_some_and(|hook| hook.kind == "filter");
        let exits =
            table.chains.iter().filter(filters).flat_map(|chain| evaluator.exits(chain, traffic));
        for exit in exits.filter(|exit| exit.action == Some(Action::Allow)) {
            let is_particular =
                |rule: &Rule| evaluator.matching(rule).possibly() != Traffic::EVERYTHING;
            let Some(rule) = exit.rule.filter(is_particular) else { continue };
            let words =
                evaluator.describe(&rule, directions.get(&exit.chain).map_or(&[], Vec::as_slice));
            found.push(format!("table {}: {words}", table.title()));
        }
    }
    found.dedup();
    found.truncate(at_most(MOST_FINDINGS));
    found
}

pub fn place(table: &Table, chain: &Chain) -> String {
    format!("table {}, chain {}", table.title(), chain.name.escape_debug())
}
