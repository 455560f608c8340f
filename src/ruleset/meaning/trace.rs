//! The way of some packets through every table, rule by rule.

pub(super) mod nat;

pub use nat::rewrites_destination;

use super::xt::{self, Target};
use super::{Cache, Effect, Evaluator, first_packet, unremarkable};
use crate::policy::Action;
use crate::ruleset::{Chain, Expr, Hook, Rule, Table, Verdict};
use crate::traffic::{Direction, Field, Packet, Traffic};

/// The kernel allows no deeper nesting of chains.
const DEEPEST: usize = 16;
const DNAT_PRIORITY: i32 = -100;
const SNAT_PRIORITY: i32 = 100;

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
        cache: &Cache,
    ) -> Self {
        let mut stops = Vec::new();
        let delivered = pass(&in_order(tables, direction), packets.clone(), cache, &mut stops);
        Self::ending(stops, &delivered, unremarkable(packets))
    }

    /// The way of a connection's first packet, as each hook sees it.
    pub fn of_packet(
        tables: impl IntoIterator<Item = &'t Table>,
        packet: &Packet,
        cache: &Cache,
    ) -> Self {
        match packet.direction {
            Direction::Inbound => {
                Self::new(tables, packet.direction, &unrouted(packet, packet.direction), cache)
            }
            Direction::Outbound => {
                let packets = &first_packet(packet) & &Field::IN_INTERFACE.is(0u8);
                Self::new(tables, packet.direction, &packets, cache)
            }
            Direction::Forward | Direction::Published => {
                Self::forwarded(&in_order(tables, Direction::Forward), packet, cache)
            }
        }
    }

    fn forwarded(mut chains: &[Placed<'t>], packet: &Packet, cache: &Cache) -> Self {
        let (mut stops, mut typical) = (Vec::new(), Traffic::NOTHING);
        let mut arriving = unrouted(packet, packet.direction);
        if packet.direction == Direction::Published {
            let (before, after) = split_prerouting(chains, DNAT_PRIORITY);
            let dialled = unrouted(packet, Direction::Inbound);
            typical = unremarkable(&dialled);
            // A port that nothing publishes yet could come to lead anywhere.
            let is_unpublished = !pass(before, dialled, cache, &mut stops).is_empty();
            let targets = follow_dnat(&mut stops, packet);
            (chains, arriving) =
                (after, if is_unpublished { arriving } else { &arriving & &targets });
        }
        let (before, after) = split_prerouting(chains, i32::MAX);
        typical = &typical | &unremarkable(&arriving);
        let routed =
            &first_packet(packet) & &pass(before, arriving, cache, &mut stops).for_any_interface();
        typical = &typical | &unremarkable(&routed);
        let delivered = pass(after, routed, cache, &mut stops);
        Self::ending(stops, &delivered, typical)
    }

    fn ending(stops: Vec<Stop<'t>>, delivered: &Traffic, typical: Traffic) -> Self {
        let refusals = stops
            .iter()
            .flat_map(|stop| &stop.exits)
            .map(|exit| exit.action)
            .filter(|action| *action != Some(Action::Allow));
        let mut fates = refusals.chain((!delivered.is_empty()).then_some(Some(Action::Allow)));
        let first = fates.next().flatten();
        Self { verdict: first.filter(|_| fates.all(|fate| fate == first)), stops, typical }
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

/// A base chain, after what it is sorted by: its hook's turn, and its priority.
type Placed<'t> = ((usize, i32, i32), &'t Table, &'t Chain);

fn in_order<'t>(
    tables: impl IntoIterator<Item = &'t Table>,
    direction: Direction,
) -> Vec<Placed<'t>> {
    let place = |hook: &Hook| {
        let turn = Hook::path(direction).iter().position(|number| *number == hook.number)?;
        Some((turn, runs_at(hook), hook.priority))
    };
    let chains =
        tables.into_iter().flat_map(|table| table.chains.iter().map(move |chain| (table, chain)));
    let mut chains: Vec<_> = chains
        .filter_map(|(table, chain)| Some((place(chain.hook.as_ref()?)?, table, chain)))
        .collect();
    chains.sort_by_key(|(place, ..)| *place);
    chains
}

/// Those of `chains` that run up to `priority` in prerouting, and the rest.
fn split_prerouting<'c, 't>(
    chains: &'c [Placed<'t>],
    priority: i32,
) -> (&'c [Placed<'t>], &'c [Placed<'t>]) {
    let is_before = |hook: &Hook| {
        hook.number == Hook::INGRESS
            || (hook.number == Hook::PREROUTING && runs_at(hook) <= priority)
    };
    chains
        .split_at(chains.partition_point(|(.., chain)| chain.hook.as_ref().is_some_and(is_before)))
}

/// Until a packet is routed onward, the name of its out interface reads as empty.
fn unrouted(packet: &Packet, direction: Direction) -> Traffic {
    first_packet(&Packet { direction, out_interface: Some(String::new()), ..packet.clone() })
}

/// Lets the exits by DNAT pass, and gives what holds for `packet` after any of them.
fn follow_dnat(stops: &mut [Stop<'_>], packet: &Packet) -> Traffic {
    let exits = stops.iter_mut().flat_map(|stop| &mut stop.exits);
    Traffic::union_of(exits.filter(|exit| exit.is_published()).map(|exit| {
        exit.action = Some(Action::Allow);
        let target = exit.rule.as_ref().and_then(nat::destination);
        target.and_then(|target| target.of(packet)).unwrap_or(Traffic::EVERYTHING)
    }))
}

/// The kernel runs all NAT chains from one fixed place. Their own priorities only order them there.
fn runs_at(hook: &Hook) -> i32 {
    match (hook.kind.as_str(), hook.number) {
        ("nat", Hook::PREROUTING | Hook::OUTPUT) => DNAT_PRIORITY,
        ("nat", _) => SNAT_PRIORITY,
        _ => hook.priority,
    }
}

/// Gives those of `packets` that get past all of `chains`.
fn pass<'t>(
    chains: &[Placed<'t>],
    mut packets: Traffic,
    cache: &Cache,
    stops: &mut Vec<Stop<'t>>,
) -> Traffic {
    // Chains of equal priority run in an order that cannot be read, so each gets the same packets.
    for equals in chains.chunk_by(|a, b| a.0 == b.0) {
        let (arriving, mut disguised) = (packets.clone(), Traffic::NOTHING);
        for (_, table, chain) in equals {
            let exits = Evaluator::new(table, cache).exits(chain, &arriving);
            for exit in &exits {
                if exit.action != Some(Action::Allow) {
                    packets = &packets - &exit.traffic;
                } else if exit.rule.iter().flat_map(Rule::exprs).any(nat::rewrites_source) {
                    disguised = &disguised | &exit.traffic;
                }
            }
            stops.extend((!exits.is_empty()).then_some(Stop { table, chain, exits }));
        }
        packets = &packets | &(&packets & &disguised).for_any_sender();
    }
    packets
}

impl Exit {
    /// Whether the packets leave by NAT of any kind.
    pub fn is_translated(&self) -> bool {
        let mut exprs = self.rule.iter().flat_map(Rule::exprs);
        exprs.any(|expr| rewrites_destination(expr) || nat::rewrites_source(expr))
    }

    /// Whether the packets leave by DNAT, for another host or a container.
    pub fn is_published(&self) -> bool {
        let mut exprs = self.rule.iter().flat_map(Rule::exprs);
        exprs.any(|expr| rewrites_destination(expr) && !expr.is_redirect())
    }
}

impl Evaluator<'_> {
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
                let matching = nat::applies_to(self, rule).unwrap_or_else(|| self.matching(rule));
                let changed = &packets & &matching;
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
