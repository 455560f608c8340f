//! What every base chain has around the source's rules: the baseline, the jumps and the default.

use super::cases::{View, cases};
use super::layout::{Slot, base_chain, default_slot, rule_chain};
use super::{Draft, condition, verdict};
use crate::policy::{Action, Match, Service};
use crate::ruleset::{ChainRef, Expr, Role, Source, Verdict};
use crate::traffic::{Direction, Family, Protocol, Span, State};

const COMMENT: &str = "baseline";

pub fn baseline(direction: Direction) -> Draft {
    let summary = format!("allow {direction} replies and what IP needs to stay up");
    let mut draft =
        Draft::new(Role::Frame, format!("baseline {direction}"), Action::Allow, summary);
    let mut accept = |exprs| {
        draft.add(base_chain(direction), Slot::Baseline as u32, exprs, [Expr::ACCEPT], COMMENT)
    };

    accept(condition::in_states(&[State::Established, State::Related]));
    match direction {
        Direction::Inbound => accept(condition::equals(Source::IN_INTERFACE, &super::LOOPBACK)),
        Direction::Outbound => accept(condition::equals(Source::OUT_INTERFACE, &super::LOOPBACK)),
        Direction::Forward | Direction::Published => {}
    }
    for (family, service) in essentials(direction) {
        let matches = Match { family: Some(family), services: vec![service], ..Match::default() };
        cases(&matches, direction, View::Request).into_iter().for_each(|case| accept(case.exprs));
    }
    draft
}

fn essentials(direction: Direction) -> Vec<(Family, Service)> {
    let icmp = |protocol, types: &[(u8, u8)]| Service {
        icmp_types: types.iter().map(|&(first, last)| Span::new(first, last)).collect(),
        ..Service::of(protocol)
    };
    let dhcp = |client: u16, server: u16| {
        let (from, to) =
            if direction == Direction::Inbound { (server, client) } else { (client, server) };
        Service {
            source_ports: vec![Span::one(from)],
            ports: vec![Span::one(to)],
            ..Service::of(Protocol::UDP)
        }
    };
    let mut services = vec![
        // Errors: unreachable, too big, time exceeded, parameter problem.
        (Family::V4, icmp(Protocol::ICMP, &[(3, 3), (11, 12)])),
        (Family::V6, icmp(Protocol::ICMPV6, &[(1, 4)])),
    ];
    if direction != Direction::Forward {
        services.extend([
            // MLD and neighbour discovery.
            (Family::V6, icmp(Protocol::ICMPV6, &[(130, 136), (143, 143)])),
            (Family::V4, Service::of(Protocol::IGMP)),
            (Family::V4, dhcp(68, 67)),
            (Family::V6, dhcp(546, 547)),
        ]);
    }
    services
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
    let jump = Expr::Verdict(Verdict::Jump(ChainRef::Named(target)));
    draft.add(base_chain(direction), slot as u32, share_of(direction), [jump], COMMENT);
    draft
}

pub fn default(direction: Direction, action: Action) -> Draft {
    let summary = format!("{action} all other {direction} traffic");
    let mut draft = Draft::new(Role::Default, format!("default {direction}"), action, summary);
    if action != Action::Allow && direction != Direction::Published {
        let invalid = condition::in_states(&[State::Invalid]);
        draft.add(
            base_chain(direction),
            Slot::Invalid as u32,
            invalid,
            [verdict(Action::Deny, None)],
            COMMENT,
        );
    }
    draft.add(
        base_chain(direction),
        default_slot(direction) as u32,
        share_of(direction),
        [verdict(action, None)],
        "default",
    );
    draft
}

/// Picks a direction's packets from those that pass its base chain.
pub fn share_of(direction: Direction) -> Vec<Expr> {
    if direction == Direction::Published { condition::after_dnat() } else { Vec::new() }
}
