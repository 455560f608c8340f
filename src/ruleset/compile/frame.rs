//! What every base chain has around the source's rules: the baseline, the jumps and the default.

use ipnet::IpNet;

use super::cases::{View, cases};
use super::condition::Key;
use super::names::{Slot, base_chain, default_slot, plain_chain, rule_chain};
use super::{Draft, condition, rule, verdict};
use crate::policy::{Action, Defaults, Endpoint, Match, Service};
use crate::ruleset::{Expr, Hash, Role, Source};
use crate::traffic::{Direction, Family, Protocol, Span, State};

const COMMENT: &str = "baseline";

pub(super) const NEIGHBOUR_DISCOVERY: (u8, u8) = (135, 136);
pub(super) const ROUTER_DISCOVERY: (u8, u8) = (133, 134);
pub(super) const MLD: [(u8, u8); 2] = [(130, 132), (143, 143)];

pub fn baseline(direction: Direction) -> Draft {
    let summary = format!("allow {direction} replies and what IP needs to stay up");
    let mut draft =
        Draft::new(Role::Frame, format!("baseline {direction}"), Action::Allow, summary);
    let mut add = |slot: Slot, exprs, then| {
        draft.add(base_chain(direction), slot as u32, exprs, [then], COMMENT)
    };
    let mut accept = |exprs| add(Slot::Baseline, exprs, Expr::ACCEPT);

    accept(condition::in_states(&[State::Established, State::Related]));
    match direction {
        Direction::Inbound => accept(condition::equals(Source::IN_INTERFACE, &super::LOOPBACK)),
        Direction::Outbound => accept(condition::equals(Source::OUT_INTERFACE, &super::LOOPBACK)),
        Direction::Forward | Direction::Published => {}
    }
    for (family, service) in essentials(direction) {
        accept(conditions(family, service, None));
    }
    // Conntrack calls every ICMP type that it does not track invalid, and a closed default drops
    // invalid packets before any rule sees them.
    let icmp = [Protocol::ICMP, Protocol::ICMPV6].map(|protocol| Span::one(protocol.0));
    let untracked = [
        condition::in_states(&[State::Invalid]),
        condition::among(Source::PROTOCOL, Key::PROTOCOL, &icmp),
    ];
    for action in [Action::Deny, Action::Allow] {
        add(Slot::Baseline, untracked.concat(), jump_to(direction, action));
    }
    for exprs in unless_denied(direction) {
        add(Slot::Allows, exprs, Expr::ACCEPT);
    }
    draft
}

/// What passes even the deny rules.
fn essentials(direction: Direction) -> Vec<(Family, Service)> {
    let dhcp = |client, server| {
        if direction == Direction::Inbound { udp(server, client) } else { udp(client, server) }
    };
    let mut services = vec![
        // Errors: unreachable, too big, time exceeded, parameter problem.
        (Family::V4, icmp(Protocol::ICMP, &[(3, 3), (11, 12)])),
        (Family::V6, icmp(Protocol::ICMPV6, &[(1, 4)])),
    ];
    if direction != Direction::Forward {
        services.extend([
            (
                Family::V6,
                icmp(Protocol::ICMPV6, &[MLD[0], MLD[1], ROUTER_DISCOVERY, NEIGHBOUR_DISCOVERY]),
            ),
            (Family::V4, Service::of(Protocol::IGMP)),
            (Family::V4, dhcp(68, 67)),
            (Family::V6, dhcp(546, 547)),
        ]);
    }
    services
}

/// What passes a closed default, but not a deny rule. None of it is a reply that conntrack knows,
/// because the request went to a group or a broadcast address.
fn unless_denied(direction: Direction) -> Vec<Vec<Expr>> {
    match direction {
        // A DHCPv6 server may answer from any port.
        Direction::Inbound => {
            let answer = Service { source_ports: Vec::new(), ..udp(547, 546) };
            vec![conditions(Family::V6, answer, Some("fe80::/10"))]
        }
        // The answers of this host's own DHCP server or relay.
        Direction::Outbound => vec![
            conditions(Family::V4, udp(67, 68), None),
            conditions(Family::V6, udp(547, 546), None),
        ],
        // With br_netfilter, a bridge's own link passes here. A router forwards none of this: it
        // lowers the hop limit first.
        Direction::Forward | Direction::Published => {
            let discovery = icmp(Protocol::ICMPV6, &[ROUTER_DISCOVERY, NEIGHBOUR_DISCOVERY]);
            let is_on_link = condition::equals(Source::HOP_LIMIT, &[255]);
            vec![
                [conditions(Family::V6, discovery, None), is_on_link].concat(),
                conditions(Family::V6, icmp(Protocol::ICMPV6, &MLD), Some("ff00::/8")),
                conditions(Family::V4, Service::of(Protocol::IGMP), Some("224.0.0.0/4")),
            ]
        }
    }
}

pub(super) fn icmp(protocol: Protocol, types: &[(u8, u8)]) -> Service {
    let types = types.iter().map(|&(first, last)| Span::new(first, last));
    Service { icmp_types: Span::merged(types.collect()), ..Service::of(protocol) }
}

pub(super) fn udp(from: u16, to: u16) -> Service {
    let (source_ports, ports) = (vec![Span::one(from)], vec![Span::one(to)]);
    Service { source_ports, ports, ..Service::of(Protocol::UDP) }
}

/// The tests for one service in one family, perhaps only `to` one network.
pub(super) fn conditions(family: Family, service: Service, to: Option<&str>) -> Vec<Expr> {
    let to = to.map(|network| Endpoint {
        addresses: network.parse::<IpNet>().into_iter().collect(),
        ..Endpoint::default()
    });
    let matches = Match { family: Some(family), services: vec![service], to, ..Match::default() };
    let cases = cases(&matches, Direction::Inbound, View::Request);
    cases.into_iter().flat_map(|case| case.exprs).collect()
}

fn jump_to(direction: Direction, action: Action) -> Expr {
    Expr::jump(&rule_chain(direction, action).name)
}

/// The jump to a direction's deny rules or allow rules.
pub fn jump(direction: Direction, action: Action) -> Draft {
    let target = rule_chain(direction, action).name;
    let summary = format!("consult the {direction} {action} rules");
    let mut draft = Draft::new(Role::Frame, format!("jump {target}"), action, summary);
    let slot = match (direction, action) {
        (Direction::Published, Action::Allow) => Slot::PublishedAllows,
        (Direction::Published, _) => Slot::PublishedDenies,
        (_, Action::Allow) => Slot::Allows,
        _ => Slot::Denies,
    };
    let jump = jump_to(direction, action);
    draft.add(base_chain(direction), slot as u32, share_of(direction), [jump], COMMENT);
    draft
}

/// Without `defaults`, it is open.
pub fn default(direction: Direction, defaults: Option<&Defaults>) -> Draft {
    let closed = defaults.filter(|defaults| defaults.of(direction) != Action::Allow);
    let action = closed.map_or(Action::Allow, |defaults| defaults.of(direction));
    let logs = closed.is_some_and(|defaults| defaults.logged.contains(direction));
    let spares_invalid = closed.is_some_and(|it| it.invalid_to_rules.contains(direction));
    let summary = format!(
        "{action} all other {direction} traffic{}{}",
        if logs { ", logged" } else { "" },
        if spares_invalid { "; invalid packets go to the rules" } else { "" }
    );
    let mut draft = Draft::new(Role::Default, format!("default {direction}"), action, summary);
    let content = Hash::<5>::of([&draft.unit.summary]);
    let mut decide = |slot: Slot, conditions, action, label: &str, comment| {
        let mut then = verdict(action, None);
        if logs {
            // A chain of its own keeps the default at one rule, and one counter, in the base chain.
            let own = plain_chain(format!("{label}_{direction}_{content}"));
            let (limit, log) = rule::logging(&format!("{label} {direction}"));
            draft.add(own.clone(), 0, limit, [log], comment);
            draft.add(own.clone(), 1, Vec::new(), [then], comment);
            then = Expr::jump(&own.name);
        }
        draft.add(base_chain(direction), slot as u32, conditions, [then], comment);
    };
    if closed.is_some() && !spares_invalid && direction != Direction::Published {
        let invalid = condition::in_states(&[State::Invalid]);
        decide(Slot::Invalid, invalid, Action::Deny, "invalid", COMMENT);
    }
    decide(default_slot(direction), share_of(direction), action, "default", "default");
    draft
}

/// Picks a direction's packets from those that pass its base chain.
pub fn share_of(direction: Direction) -> Vec<Expr> {
    if direction == Direction::Published { condition::after_dnat() } else { Vec::new() }
}
