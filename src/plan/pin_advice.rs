//! Where a pin does more than the source says, and where it cannot do all that it promises.

use super::advice::{place, published_ports};
use super::pins;
use super::units::Units;
use crate::policy::Action;
use crate::render::prose::{self, Heading, InWords};
use crate::ruleset::names::base_chain;
use crate::ruleset::{
    Cache, Chain, Evaluator, Exit, Hook, POLICY_TABLE, Role, Rule, Ruleset, Table, guard, openings,
    ordinary, unremarkable,
};
use crate::text::listing;
use crate::traffic::{Direction, Probe, Traffic};

/// A sentence for each rule of `desired` that a pin keeps from doing all that it says.
pub fn overridden(desired: &Ruleset, cache: &Cache) -> Vec<String> {
    let Some(table) = desired.table(POLICY_TABLE) else { return Vec::new() };
    let evaluator = Evaluator::new(table, cache);
    let pinned: Vec<_> = pins::each(desired, cache)
        .into_iter()
        .map(|(pin, accepted)| (pin, accepted.surely().new_connections()))
        .collect();
    let units =
        Units::of(desired).all.into_iter().filter(|present| present.unit.role.is_named_in_source());
    let may_refuse = units.filter(|present| {
        present.unit.action != Action::Allow
            || present.rules.iter().any(|(.., rule)| rule.target().is_some())
    });

    let mut sentences = Vec::new();
    for present in may_refuse {
        let outcome = present.outcome(&evaluator);
        let limited = &outcome.accept.ignoring_limits() - &outcome.accept;
        // Source NAT does take a pin that is forwarded.
        let spared = &(&Traffic::diverted() | &Traffic::going(Direction::Outbound)) & &openings();
        let refused = Traffic::union_of([
            outcome.drop,
            limited,
            (&outcome.translated & &spared).for_any_nat(),
        ]);
        let kind = if present.unit.role == Role::Nat { "nat" } else { "rule" };
        for (pin, accepted) in pinned.iter().filter(|(_, accepted)| accepted.overlaps(&refused)) {
            let what = (accepted & &refused).in_words();
            sentences.push(format!(
                "pin {} overrides {kind} {} for {what}",
                pin.name, present.unit.name
            ));
        }
    }
    sentences
}

/// A sentence for each pin that admits what a default of `desired` closes, where that looks unmeant:
/// the port leads to a container, the source allows it to some, or one of `listeners` is behind it.
pub fn opened(
    desired: &Ruleset,
    others: &Ruleset,
    listeners: &[Probe],
    cache: &Cache,
) -> Vec<String> {
    let Some(table) = desired.table(POLICY_TABLE) else { return Vec::new() };
    let evaluator = Evaluator::new(table, cache);
    let unpinned = |direction, packets: &Traffic| {
        let Some(chain) = table.chain(&base_chain(direction).name) else { return Vec::new() };
        let rules = chain.rules.iter().filter(|rule| rule.role() != Some(Role::Pin)).cloned();
        evaluator.exits(&Chain { rules: rules.collect(), ..chain.emptied() }, packets)
    };
    let decided = |exits: &[Exit], role, allows| {
        let fits = |exit: &&Exit| {
            exit.rule.as_ref().and_then(Rule::role) == Some(role)
                && (exit.action == Some(Action::Allow)) == allows
        };
        Traffic::union_of(exits.iter().filter(fits).map(|exit| exit.traffic.clone()))
    };
    let published = published_ports(others).possibly();

    let mut sentences = Vec::new();
    for (pin, accepted) in pins::each(desired, cache) {
        let within = |direction| (&accepted & &ordinary(direction)).within_limits();
        let exits = unpinned(Direction::Inbound, &within(Direction::Inbound));
        let closed = decided(&exits, Role::Default, false).possibly();
        let is_partly_allowed = !decided(&exits, Role::Rule, true).is_empty();
        // A pin that names its senders is surely meant. One for everyone may be an unedited default.
        let is_for_everyone = closed.for_any_sender() == closed;
        let is_served = listeners.iter().any(|listener| listener.may_be_in(&closed));
        let on_host = if is_partly_allowed || (is_for_everyone && is_served) {
            closed
        } else {
            Traffic::NOTHING
        };

        let exits = unpinned(Direction::Published, &within(Direction::Published));
        let in_container =
            &decided(&exits, Role::Default, false).as_dialled().possibly() & &published;

        let opened = [(on_host, Direction::Inbound), (in_container, Direction::Published)];
        for (traffic, direction) in opened.iter().filter(|(traffic, _)| !traffic.is_empty()) {
            let what = prose::headed(&traffic.for_any_interface(), Heading::Direction(*direction));
            sentences.push(format!(
                "pin {} opens {what}, which the source closes; allow that in the source too, or narrow the pin in `reconcile.protect`",
                pin.name
            ));
        }
    }
    sentences
}

/// A sentence for each hand edit in `ours` from which no guard can protect the pins.
pub fn unguarded(ours: &Ruleset, others: &Ruleset, cache: &Cache) -> Vec<String> {
    let pinned = &pins::traffic(ours, cache) & &ordinary(Direction::Inbound);
    let mut sentences = Vec::new();
    for table in &ours.tables {
        let is_edited =
            |chain: &&Chain| chain.drops_by_policy || chain.rules.iter().any(Rule::is_by_hand);
        for chain in table.chains.iter().filter(is_edited) {
            let Some(hook) = &chain.hook else { continue };
            let is_published =
                || [ours, others].iter().any(|all| published_ports(all).overlaps(&pinned));
            let dangers = dangers(table, chain, hook, &pinned, is_published, cache);
            sentences.extend(
                dangers
                    .iter()
                    .map(|danger| format!("a hand edit in {} {danger}", place(table, chain))),
            );
        }
    }
    sentences
}

fn dangers(
    table: &Table,
    chain: &Chain,
    hook: &Hook,
    pinned: &Traffic,
    is_published: impl Fn() -> bool,
    cache: &Cache,
) -> Vec<String> {
    let evaluator = Evaluator::new(table, cache);
    let drops = |packets: &Traffic| {
        let exits = evaluator.exits(chain, &unremarkable(packets));
        exits.iter().any(|exit| exit.action.is_some_and(|action| action != Action::Allow))
    };
    if hook.is_nat() {
        let danger = |exit: Exit| {
            let what = exit.traffic.possibly().for_any_interface().in_words();
            match exit.action {
                _ if exit.is_translated() => Some(format!(
                    "translates {what}, so that pin answers only if the new address does"
                )),
                Some(Action::Deny | Action::Reject) => Some(format!(
                    "drops {what}; a guard ahead of that would skip the pin's NAT, so move the drop to a filter chain"
                )),
                _ => None,
            }
        };
        return evaluator.exits(chain, pinned).into_iter().filter_map(danger).collect();
    }
    let mut dangers = Vec::new();
    let answers = guard::autoconfiguration().into_iter();
    let dropped: Vec<_> = answers
        .filter(|(_, answer)| drops(&(&evaluator.matching(answer) & &ordinary(Direction::Inbound))))
        .map(|(name, _)| name.to_owned())
        .collect();
    if !dropped.is_empty() {
        let what = listing(dropped.into_iter());
        dangers.push(format!("drops {what}; if this host gets its address or route that way, the pins close when that runs out"));
    }
    if hook.is_before_routing()
        && hook.is_before_conntrack()
        && drops(&ordinary(Direction::Forward))
        && is_published()
    {
        dangers.push("drops forwarded packets before conntrack has seen them, so it cannot spare the replies of a pin that DNAT sends to a container".into());
    }
    dangers
}
