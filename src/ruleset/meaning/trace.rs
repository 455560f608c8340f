//! The way of some packets through every table, rule by rule.

use super::xt::{self, Target};
use super::{Effect, Judge, Memory};
use crate::policy::Action;
use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{Chain, Expr, Hook, Rule, Table, Verdict};
use crate::traffic::{Direction, Traffic};

/// The kernel allows no deeper nesting of chains.
const DEEPEST: usize = 16;
const NAT_DESTINATION: u32 = 1;

/// Where some of the packets leave a base chain.
#[derive(Clone)]
pub struct Exit {
    pub traffic: Traffic,
    /// `None` if the rule changes the packet, so that what follows cannot be told.
    pub action: Option<Action>,
    pub chain: String,
    /// `None` for the chain's policy.
    pub rule: Option<Rule>,
}

/// What one base chain does with the packets that get to it.
pub struct Stop<'t> {
    pub table: &'t Table,
    pub chain: &'t Chain,
    pub exits: Vec<Exit>,
}

pub struct Trace<'t> {
    /// In the order of the hooks, up to the last one that any of the packets gets to.
    pub stops: Vec<Stop<'t>>,
    /// `None` unless all the packets fare the same.
    pub verdict: Option<Action>,
    /// Where several rules give the verdict, the one for these packets is the reason.
    typical: Traffic,
}

impl<'t> Trace<'t> {
    pub fn new(
        tables: impl IntoIterator<Item = &'t Table>,
        direction: Direction,
        packets: &Traffic,
        memory: &Memory,
    ) -> Self {
        let place = |hook: &Hook| {
            Some((
                Hook::path(direction).iter().position(|number| *number == hook.number)?,
                hook.priority,
            ))
        };
        let chains = tables
            .into_iter()
            .flat_map(|table| table.chains.iter().map(move |chain| (table, chain)));
        let mut chains: Vec<_> = chains
            .filter_map(|(table, chain)| Some((place(chain.hook.as_ref()?)?, table, chain)))
            .collect();
        chains.sort_by_key(|(place, ..)| *place);

        let (mut stops, mut going_on) = (Vec::new(), packets.clone());
        // Chains of equal priority run in an order that cannot be read, so each gets the same packets.
        for equals in chains.chunk_by(|a, b| a.0 == b.0) {
            let arriving = going_on.clone();
            for (_, table, chain) in equals {
                let exits = Judge::new(table, memory).exits(chain, &arriving);
                let stopped = exits.iter().filter(|exit| exit.action != Some(Action::Allow));
                going_on = stopped.fold(going_on, |rest, exit| &rest - &exit.traffic);
                stops.extend((!exits.is_empty()).then_some(Stop { table, chain, exits }));
            }
        }
        let refusals = stops
            .iter()
            .flat_map(|stop| &stop.exits)
            .map(|exit| exit.action)
            .filter(|action| *action != Some(Action::Allow));
        let mut fates = refusals.chain((!going_on.is_empty()).then_some(Some(Action::Allow)));
        let first = fates.next().flatten();
        Self {
            verdict: first.filter(|_| fates.all(|fate| fate == first)),
            stops,
            typical: super::unremarkable(packets),
        }
    }

    /// The exit that gives the verdict or, without one, that stands in the way of it.
    pub fn reason(&self) -> Option<(&Stop<'t>, &Exit)> {
        let mut exits =
            self.stops.iter().flat_map(|stop| stop.exits.iter().map(move |exit| (stop, exit)));
        let mut typical = exits.clone().filter(|(_, exit)| exit.traffic.overlaps(&self.typical));
        match self.verdict {
            Some(Action::Allow) => typical.find(|(stop, _)| {
                stop.chain.name.starts_with("hook_")
                    && Table::is_ours(stop.table.family, &stop.table.name)
            }),
            Some(_) => typical.find(|(_, exit)| exit.action == self.verdict),
            None => {
                let is_mixed = |(stop, exit): &(&Stop<'t>, &Exit)| {
                    stop.exits.last().is_some_and(|last| last.action != exit.action)
                };
                exits
                    .clone()
                    .find(|found| found.1.action.is_none() || is_mixed(found))
                    .or_else(|| exits.find(|(_, exit)| exit.action != Some(Action::Allow)))
            }
        }
    }
}

impl Judge<'_> {
    /// Where `packets` leave the base chain `chain`.
    pub fn exits(&self, chain: &Chain, packets: &Traffic) -> Vec<Exit> {
        let mut exits = Vec::new();
        let undecided = self.walk(chain, packets & &self.passing(chain), 0, &mut exits);
        if !undecided.is_empty() {
            let action = Some(if chain.drops_by_policy { Action::Deny } else { Action::Allow });
            exits.push(Exit { traffic: undecided, action, chain: chain.name.clone(), rule: None });
        }
        exits
    }

    /// Gives the packets that come back from `chain` undecided.
    fn walk(
        &self,
        chain: &Chain,
        mut packets: Traffic,
        depth: usize,
        exits: &mut Vec<Exit>,
    ) -> Traffic {
        let mut returned = Traffic::NOTHING;
        for rule in &chain.rules {
            if packets.is_empty() {
                break;
            }
            let exit = |traffic, action| Exit {
                traffic,
                action,
                chain: chain.name.clone(),
                rule: Some(rule.clone()),
            };
            if rule.exprs().iter().any(changes_the_packet) || depth > DEEPEST {
                let changed = &packets & &self.matching(rule);
                packets = &packets - &changed;
                exits.extend((!changed.is_empty()).then(|| exit(changed, None)));
                continue;
            }
            let arriving = packets.clone();
            for (matching, effect) in self.branches(rule) {
                let taken = &arriving & &matching;
                if taken.is_empty() {
                    continue;
                }
                packets = &packets - &taken;
                match &effect {
                    Effect::Reject => exits.push(exit(taken, Some(Action::Reject))),
                    Effect::Verdict(Verdict::Accept) => {
                        exits.push(exit(taken, Some(Action::Allow)))
                    }
                    Effect::Verdict(Verdict::Drop) => exits.push(exit(taken, Some(Action::Deny))),
                    Effect::Verdict(Verdict::Return) => returned = &returned | &taken,
                    Effect::Verdict(Verdict::Continue) => packets = &packets | &taken,
                    Effect::Verdict(verdict @ (Verdict::Jump(target) | Verdict::Goto(target))) => {
                        let back = self.target(target).map_or(taken.clone(), |target| {
                            self.walk(target, taken, depth + 1, exits)
                        });
                        let goes_on = if matches!(verdict, Verdict::Jump(_)) {
                            &mut packets
                        } else {
                            &mut returned
                        };
                        *goes_on = &*goes_on | &back;
                    }
                }
            }
        }
        &packets | &returned
    }
}

/// Whether later rules would see another destination, header or tracking state.
fn changes_the_packet(expr: &Expr) -> bool {
    match expr {
        Expr::Other { name, attrs }
            if name == "target" && xt::target(attrs) == Target::StopsTracking =>
        {
            true
        }
        Expr::Other { name, .. } if ["notrack", "tproxy", "payload"].contains(&name.as_str()) => {
            true
        }
        other => rewrites_destination(other),
    }
}

pub fn rewrites_destination(expr: &Expr) -> bool {
    let Expr::Other { name, attrs } = expr else { return false };
    match name.as_str() {
        "nat" => Attrs(attrs).u32(abi::nat::TYPE) == Some(NAT_DESTINATION),
        "target" => xt::target(attrs) == Target::RewritesDestination,
        other => other == "redir",
    }
}
