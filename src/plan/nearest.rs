//! The allow rule that misses a packet by least.

use std::sync::Arc;

use super::units::Units;
use crate::policy::Action;
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Role, Ruleset, Unit, first_packet};
use crate::traffic::{Direction, Family, Field, Packet, Protocol, Span, Traffic};

pub struct Nearest {
    /// `None` for a hand rule.
    pub unit: Option<Arc<Unit>>,
    pub summary: String,
    /// The keys of the packet that it does not fit. With none, something overrules it.
    pub differs_in: Vec<&'static str>,
}

/// One thing in which a packet can miss a rule. A rule for the same service is nearer than one for
/// the same peer, so the order is that of growing distance.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aspect {
    From,
    To,
    Interface,
    User,
    Group,
    Ipsec,
    OutInterface,
    Family,
    SourcePort,
    Protocol,
    Direction,
    Port,
    IcmpType,
}

/// A rule that differs in more than this has nothing to do with the packet.
const MOST_DIFFERENCES: usize = 3;

/// A live allow or pin, and the new connections that it accepts.
struct Candidate {
    unit: Option<Arc<Unit>>,
    summary: String,
    accepts: Traffic,
}

pub fn nearest_allow(ruleset: &Ruleset, packet: &Packet, cache: &Cache) -> Option<Nearest> {
    let mut candidates = candidates(ruleset, packet, cache);
    let asked = outline(&first_packet(packet), packet);
    let at = choices(packet).into_iter().find_map(|aspects| {
        let relaxed = aspects.iter().fold(asked.clone(), |all, aspect| aspect.relax(&all, packet));
        let fitting = candidates.iter().enumerate().map(|(at, it)| (at, &it.accepts & &relaxed));
        let fitting = Vec::from_iter(fitting.filter(|(_, traffic)| !traffic.is_empty()));
        let (first, _) = fitting.first()?;
        let mut circles = aspects.last().into_iter().flat_map(|aspect| aspect.circles(packet));
        let closest =
            circles.find_map(|circle| fitting.iter().find(|(_, it)| it.overlaps(&circle)));
        Some((closest.map_or(*first, |(at, _)| *at), aspects))
    });
    at.map(|(at, aspects)| {
        let Candidate { unit, summary, .. } = candidates.swap_remove(at);
        Nearest { unit, summary, differs_in: aspects.into_iter().map(Aspect::key).collect() }
    })
}

/// The source's rules come first, then hand rules, then pins.
fn candidates(ruleset: &Ruleset, packet: &Packet, cache: &Cache) -> Vec<Candidate> {
    let Some(table) = ruleset.table(POLICY_TABLE) else { return Vec::new() };
    let (evaluator, units) = (Evaluator::new(table, cache), Units::of(ruleset));
    let of_role = |role| {
        let allows = units
            .all
            .iter()
            .filter(move |it| (it.unit.role, it.unit.action) == (role, Action::Allow));
        allows.map(|rules| Candidate {
            unit: Some(rules.unit.clone()),
            summary: rules.summary(&evaluator),
            accepts: outline(&rules.outcome(&evaluator).accept, packet),
        })
    };
    let by_hand =
        table.rules().filter(|(_, rule)| rule.is_by_hand()).filter_map(|(chain, rule)| {
            let direction = frame_direction(&chain.name)?;
            Some(Candidate {
                unit: None,
                summary: evaluator.describe(rule, &[direction]),
                accepts: outline(
                    &(&evaluator.rule(rule).accept & &Traffic::going(direction)),
                    packet,
                ),
            })
        });
    of_role(Role::Rule).chain(by_hand).chain(of_role(Role::Pin)).collect()
}

/// The new connections of `traffic` by the keys of a match, if they are published like `packet`.
fn outline(traffic: &Traffic, packet: &Packet) -> Traffic {
    match packet.direction {
        Direction::Published => traffic.new_connections().as_dialled().possibly(),
        _ => traffic.new_connections().possibly_without_dnat(),
    }
}

/// The sets of aspects in which `packet` could differ from a rule, nearest first.
fn choices(packet: &Packet) -> Vec<Vec<Aspect>> {
    use Aspect::*;
    let all = [
        From,
        To,
        Interface,
        User,
        Group,
        Ipsec,
        OutInterface,
        Family,
        SourcePort,
        Protocol,
        Direction,
        Port,
        IcmpType,
    ];
    let stated = Vec::from_iter(all.into_iter().filter(|aspect| aspect.is_part_of(packet)));
    let chosen = |bits: u32| {
        Vec::from_iter((0..stated.len()).filter(|at| bits >> at & 1 == 1).map(|at| stated[at]))
    };
    let mut choices = Vec::from_iter((0..1 << stated.len()).map(chosen));
    choices.retain(|aspects| aspects.len() <= MOST_DIFFERENCES);
    choices.sort_by_key(Vec::len);
    choices
}

impl Aspect {
    fn key(self) -> &'static str {
        match self {
            Self::From => "from",
            Self::To => "to",
            Self::Interface => "interface",
            Self::User => "user",
            Self::Group => "group",
            Self::Ipsec => "ipsec",
            Self::OutInterface => "out_interface",
            Self::Family => "family",
            Self::SourcePort => "source_port",
            Self::Protocol => "protocol",
            Self::Direction => "direction",
            Self::Port => "port",
            Self::IcmpType => "icmp_type",
        }
    }

    fn is_part_of(self, packet: &Packet) -> bool {
        match self {
            Self::From => packet.from.is_some(),
            Self::To => packet.to.is_some(),
            Self::Interface => packet.interface.is_some(),
            Self::User => packet.user.is_some(),
            Self::Group => packet.group.is_some(),
            Self::Ipsec => packet.ipsec.is_some(),
            Self::OutInterface => packet.out_interface.is_some(),
            Self::Family => packet.family().is_some(),
            Self::SourcePort | Self::Protocol => packet.protocol.has_ports(),
            Self::Direction => packet.direction != Direction::Published,
            Self::Port => packet.port.is_some(),
            Self::IcmpType => packet.protocol.is_icmp(),
        }
    }

    /// `traffic` with any value for this aspect.
    fn relax(self, traffic: &Traffic, packet: &Packet) -> Traffic {
        let (from, to) = (Field::from(Family::V6), Field::to(Family::V6));
        match self {
            Self::From => traffic.for_any(&[from, Field::FROM_NAME]),
            Self::To => traffic.for_any(&[to, Field::TO_NAME]),
            Self::User => traffic.for_any(&[Field::USER]),
            Self::Group => traffic.for_any(&[Field::GROUP]),
            Self::Ipsec => traffic.for_any(&[Field::IN_IPSEC, Field::OUT_IPSEC]),
            Self::Family => traffic.for_any(&[Field::FAMILY, from, to]),
            Self::Interface if packet.direction != Direction::Outbound => {
                traffic.for_any(&[Field::IN_INTERFACE])
            }
            Self::Interface | Self::OutInterface => traffic.for_any(&[Field::OUT_INTERFACE]),
            Self::SourcePort | Self::IcmpType => traffic.for_any(&[Field::SOURCE_PORT]),
            Self::Protocol => {
                let ported = Field::PROTOCOL.within(&Protocol::WITH_PORTS.map(Span::one));
                &traffic.for_any(&[Field::PROTOCOL]) & &ported
            }
            Self::Direction => traffic.for_any(&[Field::DIRECTION]),
            Self::Port => traffic.for_any(&[Field::PORT]),
        }
    }

    /// Ever wider surroundings of the packet's value, to choose among rules that miss alike.
    fn circles(self, packet: &Packet) -> Vec<Traffic> {
        let networks = |field: fn(Family) -> Field, address| {
            let (family, number) = Family::split(address);
            let lengths = (0..8 * family.address_bytes() as u32).step_by(4).rev();
            Vec::from_iter(
                lengths.map(|length| field(family).within(&[Span::prefix(family, number, length)])),
            )
        };
        let ports = |port: u16| {
            let around = |reach| Span::new(port.saturating_sub(reach), port.saturating_add(reach));
            Vec::from_iter((0..16).map(|bits| Field::PORT.within(&[around(1 << bits)])))
        };
        let circles = match self {
            Self::From => packet.from.map(|address| networks(Field::from, address)),
            Self::To => packet.to.map(|address| networks(Field::to, address)),
            Self::Port => packet.port.map(ports),
            _ => None,
        };
        circles.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ruleset::compile;
    use crate::source::Source;

    #[test]
    fn the_nearest_rule_differs_in_fewest_keys_and_then_by_least() {
        let yaml = "rules:
          - { name: a-far, match: { port: 5432, from: 10.0.0.0/8 } }
          - { name: b-near, match: { port: 5432, from: 192.0.2.0/28 } }
          - { name: dns, match: { protocol: udp, port: 53 } }
          - { name: ping, match: { service: ping } }
          - { name: relay, match: { direction: outbound, port: 25 } }
          - { name: v6, match: { port: 7000, from: '2001:db8::1' } }
          - { name: web, match: { port: 80 } }
          - { name: web-alt, match: { port: 8443 } }";
        let source = Source::from_files(&[("a.yaml", yaml.as_bytes())]).unwrap();
        let ruleset = compile(Some(&source.policy_for(&Default::default()).unwrap()), &[]);
        let nearest = |port| {
            let (from, port) = ("192.0.2.77".parse().ok(), Some(port));
            let packet = Packet { from, port, ..Packet::new(Direction::Inbound, Protocol::TCP) };
            let found = nearest_allow(&ruleset, &packet, &Cache::default()).unwrap();
            format!("{} {}", found.unit.unwrap().name, found.differs_in.join(" "))
        };
        let expected =
            ["b-near from", "dns protocol", "relay direction", "v6 family", "web-alt port", "web "];
        assert_eq!([5432, 53, 25, 7000, 8444, 80].map(nearest), expected);
    }
}
