//! The way of some packets through every table, rule by rule, and through NAT to its end.

use std::net::IpAddr;

use super::exit::Walkable;
use super::walk::Turn;
use super::{Cache, Evaluator, Exit, Walker, first_packet, shared_field, unremarkable};
use crate::policy::{Action, NatKind, Translation};
use crate::ruleset::names::frame_direction;
use crate::ruleset::{AddressType, Chain, Expr, Hook, Source, Table};
use crate::traffic::{Direction, Family, Field, Packet, Span, Traffic};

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

/// What the host knows of the places that DNAT sends packets to. By default that is nothing.
#[derive(Default)]
pub struct Routes<'a> {
    pub to: Option<&'a dyn Fn(IpAddr) -> Option<Route>>,
    /// The address that a redirect gives the packets: that of the interface where they arrive.
    pub redirected_to: Option<IpAddr>,
}

pub enum Route {
    /// To one of this host's own addresses.
    Local,
    OutOf(String),
}

/// A trace that is under way.
struct Tracer<'c, 't> {
    cache: &'c Cache,
    tables: Vec<&'t Table>,
    routes: &'c Routes<'c>,
    walker: Walker,
    is_opaque: fn(&Expr) -> bool,
    stops: Vec<Stop<'t>>,
    typical: Traffic,
    is_any_delivered: bool,
}

/// A base chain, with its turn and its table.
type Placed<'t> = (Turn, &'t Table, &'t Chain);

/// The packets that DNAT has taken, each part with its translation.
type Diverted = Vec<(Translation, Traffic)>;

impl<'t> Trace<'t> {
    /// The way of `packets`, which every hook is taken to see alike until NAT changes them.
    pub fn new(
        tables: impl IntoIterator<Item = &'t Table>,
        direction: Direction,
        packets: &Traffic,
        cache: &Cache,
    ) -> Self {
        let routes = Routes::default();
        let mut tracer = Tracer::new(tables, cache, &routes);
        tracer.typical = unremarkable(packets);
        let (early, late) = tracer.around_dnat(direction);
        let (rest, diverted) = tracer.pass(&early, packets.clone());
        tracer.deliver(&late, rest);
        tracer.follow(diverted, direction, None);
        tracer.finish()
    }

    /// The way of a connection's first packet, as each hook sees it.
    pub fn of_packet(
        tables: impl IntoIterator<Item = &'t Table>,
        packet: &Packet,
        routes: &Routes<'_>,
        cache: &Cache,
    ) -> Self {
        let mut tracer = Tracer::new(tables, cache, routes);
        let is_published = packet.direction == Direction::Published;
        if is_published {
            // DNAT needs conntrack, so a packet that meets `notrack` cannot be followed through it.
            tracer.is_opaque = |expr| expr.rewrites_packet() || expr.stops_tracking();
        }
        let direction = if is_published { Direction::Inbound } else { packet.direction };
        let dialled = match direction {
            Direction::Outbound => &first_packet(packet) & &Field::IN_INTERFACE.is(0u8),
            _ => unrouted(packet, direction),
        };
        tracer.typical = unremarkable(&dialled);
        let (early, _) = tracer.around_dnat(direction);
        let (rest, diverted) = tracer.pass(&early, dialled);
        if !rest.is_empty() {
            // A port that nothing publishes yet could come to lead anywhere.
            let rest = if is_published { unrouted(packet, packet.direction) } else { rest };
            let leaving = out_of(packet.out_interface.as_deref());
            tracer.go_on(packet.direction.route(), rest, &leaving);
        }
        tracer.follow(diverted, direction, packet.out_interface.as_deref());
        tracer.finish()
    }

    /// Whether some chain treats packets differently that differ only in `fields`.
    pub fn depends_on(&self, fields: &[Field]) -> bool {
        self.stops.iter().any(|stop| {
            let mut parts = Vec::<(_, Traffic)>::new();
            for exit in &stop.exits {
                let fate = (exit.action, exit.diversion());
                match parts.iter_mut().find(|(known, _)| *known == fate) {
                    Some((_, part)) => *part = &*part | &exit.traffic,
                    None => parts.push((fate, exit.traffic.clone())),
                }
            }
            (1..parts.len()).any(|at| {
                let widened = parts[at].1.for_any(fields);
                parts[..at].iter().any(|(_, other)| other.overlaps(&widened))
            })
        })
    }

    /// Each way out of a base chain that some of the packets take.
    pub fn exits(&self) -> impl Iterator<Item = (&Stop<'t>, &Exit)> + Clone {
        self.stops.iter().flat_map(|stop| stop.exits.iter().map(move |exit| (stop, exit)))
    }

    /// The exit that gives the verdict or, without one, that stands in the way of it.
    pub fn reason(&self) -> Option<(&Stop<'t>, &Exit)> {
        let mut typical = self.exits().filter(|(_, exit)| exit.traffic.overlaps(&self.typical));
        match self.verdict {
            Some(Action::Allow) => typical.find(|(stop, _)| {
                frame_direction(&stop.chain.name).is_some()
                    && Table::is_ours(stop.table.family, &stop.table.name)
            }),
            Some(_) => typical.find(|(_, exit)| exit.action == self.verdict),
            None => {
                let is_mixed = |(stop, exit): &(&Stop<'t>, &Exit)| {
                    let differs = |other: &Exit| {
                        other.action != exit.action
                            || (exit.diversion().is_some() && other.translation.is_none())
                    };
                    stop.exits.last().is_some_and(differs)
                };
                self.exits()
                    .find(|found| found.1.action.is_none() || is_mixed(found))
                    .or_else(|| self.exits().find(|(_, exit)| exit.action != Some(Action::Allow)))
            }
        }
    }
}

impl<'c, 't> Tracer<'c, 't> {
    fn new(
        tables: impl IntoIterator<Item = &'t Table>,
        cache: &'c Cache,
        routes: &'c Routes<'c>,
    ) -> Self {
        Self {
            cache,
            tables: tables.into_iter().collect(),
            routes,
            walker: Walker::default(),
            is_opaque: Expr::rewrites_packet,
            stops: Vec::new(),
            typical: Traffic::NOTHING,
            is_any_delivered: false,
        }
    }

    fn finish(self) -> Trace<'t> {
        let exits = self.stops.iter().flat_map(|stop| &stop.exits);
        let refusals = exits.map(|exit| exit.action).filter(|it| *it != Some(Action::Allow));
        let mut fates = refusals.chain(self.is_any_delivered.then_some(Some(Action::Allow)));
        let first = fates.next().flatten();
        let verdict = first.filter(|_| fates.all(|fate| fate == first));
        Trace { verdict, stops: self.stops, typical: self.typical }
    }

    /// The chains of `direction` in their order: those up to and with its DNAT, and the rest.
    fn around_dnat(&self, direction: Direction) -> (Vec<Placed<'t>>, Vec<Placed<'t>>) {
        let chains =
            self.tables.iter().flat_map(|table| table.chains.iter().map(|it| (*table, it)));
        let placed = |(table, chain): (_, &'t Chain)| {
            Some((chain.hook.as_ref()?.turn(direction)?, table, chain))
        };
        let mut chains = Vec::from_iter(chains.filter_map(placed));
        chains.sort_by_key(|(turn, ..)| *turn);
        chains
            .into_iter()
            .partition(|(.., chain)| chain.hook.as_ref().is_some_and(Hook::sees_as_dialled))
    }

    /// Takes `packets` from behind DNAT to their end. Forwarded ones are then `leaving`.
    fn go_on(&mut self, direction: Direction, mut packets: Traffic, leaving: &Traffic) {
        let (_, mut chains) = self.around_dnat(direction);
        self.typical = &self.typical | &unremarkable(&packets);
        if direction != Direction::Inbound {
            // The rest of the first hook still sees where the packet was to leave before its DNAT.
            let is_first = |(.., chain): &mut Placed<'_>| {
                chain
                    .hook
                    .as_ref()
                    .is_some_and(|it| it.is_before_routing() || it.number == Hook::OUTPUT)
            };
            let first = Vec::from_iter(chains.extract_if(.., is_first));
            packets = self.pass(&first, packets).0;
            if direction == Direction::Forward || packets.is_within(&Traffic::after_dnat()) {
                packets = &packets.for_any(&[Field::OUT_INTERFACE]) & leaving;
                self.walker.untracked = self.walker.untracked.for_any(&[Field::OUT_INTERFACE]);
                self.typical = &self.typical | &unremarkable(&packets);
            }
        }
        self.deliver(&chains, packets);
    }

    /// Follows what was dialled in `direction` to where DNAT sends it. `stated` is where it leaves.
    fn follow(&mut self, diverted: Diverted, direction: Direction, stated: Option<&str>) {
        for (translation, dialled) in diverted {
            let Translation { kind, address, ports, is_known } = translation;
            let route = match (kind, address) {
                (NatKind::Redirect, _) => Some(Route::Local),
                (_, Some(address)) if address.is_loopback() => Some(Route::Local),
                (_, Some(address)) => self.routes.to.and_then(|route| route(address)),
                (_, None) => (is_known && direction == Direction::Inbound).then_some(Route::Local),
            };
            let (onward, leaving) = match (direction, &route, stated) {
                (Direction::Outbound, Some(Route::Local), _) => (direction, out_of(Some("lo"))),
                (_, Some(Route::Local), _) => (Direction::Inbound, Traffic::EVERYTHING),
                (_, route, stated) => {
                    let routed = route.iter().find_map(Route::interface);
                    let onward = if direction == Direction::Outbound {
                        direction
                    } else {
                        Direction::Forward
                    };
                    (onward, out_of(stated.or(routed)))
                }
            };
            let kept =
                |field, is_kept: bool| is_kept.then(|| dialled.in_fields(&[Field::FAMILY, field]));
            let address = match kind {
                NatKind::Redirect => self
                    .routes
                    .redirected_to
                    .map(Family::split)
                    .map(|(of, it)| Field::to(of).is(it)),
                _ => kept(Field::to(Family::V6), is_known && address.is_none()),
            };
            let is_local = matches!(route, Some(Route::Local));
            let facts = [
                dialled.for_any(&[shared_field(Source::TO_TYPE)]).past_dnat(),
                translation.destination(),
                Field::DIRECTION.is(onward as u8),
                Source::TO_TYPE.is_type(if is_local {
                    AddressType::Local
                } else {
                    AddressType::Unicast
                }),
            ];
            let kept = address.into_iter().chain(kept(Field::PORT, is_known && ports.is_none()));
            self.go_on(onward, Traffic::all_of(facts.into_iter().chain(kept)), &leaving);
        }
    }

    fn deliver(&mut self, chains: &[Placed<'t>], packets: Traffic) {
        self.is_any_delivered |= !self.pass(chains, packets).0.is_empty();
    }

    /// Gives those of `packets` that get past all of `chains`, and those that DNAT takes from them.
    fn pass(&mut self, chains: &[Placed<'t>], mut packets: Traffic) -> (Traffic, Diverted) {
        let (mut diverted, mut after_snat) = (Diverted::new(), Traffic::NOTHING);
        // Chains of equal priority run in an order that cannot be read, so each gets the same packets.
        for equals in chains.chunk_by(|a, b| a.0 == b.0) {
            // The first NAT chain that translates a packet is the last to see it.
            if equals.iter().any(|(.., chain)| !chain.hook.as_ref().is_some_and(Hook::is_nat)) {
                packets = &packets | &std::mem::take(&mut after_snat).for_any_sender();
            }
            let arriving = packets.clone();
            for (_, table, chain) in equals {
                let evaluator = &Evaluator::new(table, self.cache);
                let walkable = Walkable { evaluator, is_opaque: self.is_opaque };
                let exits = walkable.exits(&mut self.walker, chain, &arriving);
                for exit in
                    exits.iter().filter(|it| it.action != Some(Action::Allow) || it.is_translated())
                {
                    packets = &packets - &exit.traffic;
                    match (exit.action, exit.diversion()) {
                        (Some(Action::Allow), Some(to)) => {
                            diverted.push((to, exit.traffic.clone()))
                        }
                        (Some(Action::Allow), None) => after_snat = &after_snat | &exit.traffic,
                        _ => {}
                    }
                }
                self.stops.extend((!exits.is_empty()).then_some(Stop { table, chain, exits }));
            }
        }
        (&packets | &after_snat, diverted)
    }
}

impl Route {
    pub fn interface(&self) -> Option<&str> {
        if let Self::OutOf(name) = self { Some(name) } else { None }
    }
}

/// The packets that leave by the interface with this name or, without one, for another host.
fn out_of(name: Option<&str>) -> Traffic {
    let named =
        |name: &str| Field::OUT_INTERFACE.within(&[Span::interfaces(name.as_bytes(), false)]);
    name.map_or_else(|| Traffic::EVERYTHING.without_loopback(), named)
}

/// Until a packet is routed onward, the name of its out interface reads as empty.
fn unrouted(packet: &Packet, direction: Direction) -> Traffic {
    first_packet(&Packet { direction, out_interface: Some(String::new()), ..packet.clone() })
}
