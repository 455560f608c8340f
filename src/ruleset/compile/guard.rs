//! The rules that keep the pins open ahead of a drop that someone has added by hand.

use super::condition;
use super::frame::{MLD, NEIGHBOUR_DISCOVERY, ROUTER_DISCOVERY, conditions, icmp, udp};
use crate::ruleset::{Expr, Hook, Rule, Source};
use crate::traffic::{Direction, Family, Protocol, State};

/// The comment of the rules that [`support`] gives.
pub const SUPPORT_COMMENT: &str = "needed by the pins";

/// A pin's rule for `direction`, as it has to be written at `hook`. `None` if it cannot match there.
pub fn for_pin(pin: &Rule, hook: &Hook, direction: Direction) -> Option<Rule> {
    if hook.is_before_conntrack() && pin.exprs().iter().any(|expr| expr.loads(Source::CT_STATUS)) {
        return None;
    }
    // These two hooks also see traffic that only passes through. So does ingress, which has no `fib`.
    let of_this_host = match (hook.number, direction) {
        (Hook::PREROUTING, Direction::Inbound) => condition::is_local(Source::TO_TYPE),
        (Hook::POSTROUTING, Direction::Outbound) => condition::is_local(Source::FROM_TYPE),
        _ => Vec::new(),
    };
    let mut exprs = [&of_this_host, pin.exprs()].concat();
    before_routing(&mut exprs, hook);
    Some(Rule::new(exprs, pin.userdata().into()))
}

/// Takes out the test of where a packet leaves, if `hook` cannot tell that yet.
pub(super) fn before_routing(exprs: &mut Vec<Expr>, hook: &Hook) {
    let out_interface = exprs.iter().position(|expr| expr.loads(Source::OUT_INTERFACE));
    if let Some(at) = out_interface.filter(|_| hook.is_before_routing()) {
        exprs.drain(at..exprs.len().min(at + 2));
    }
}

/// What a pinned connection needs besides its own packets, each with its conntrack state at `hook`.
pub fn support(hook: &Hook) -> Vec<(State, Rule)> {
    let (mut needed, is_tracked) = (Vec::new(), !hook.is_before_conntrack());
    let state = |state| if is_tracked { state } else { State::Invalid };
    if hook.number != Hook::FORWARD {
        // A switch that hears no MLD stops passing on neighbour solicitations.
        let neighbours = icmp(Protocol::ICMPV6, &[MLD[0], MLD[1], NEIGHBOUR_DISCOVERY]);
        needed.push((state(State::Untracked), conditions(Family::V6, neighbours, None)));
    }
    let unreachable = conditions(Family::V4, icmp(Protocol::ICMP, &[(3, 3)]), None);
    let needs_fragmenting = [unreachable, condition::equals(Source::ICMP_CODE, &[4])].concat();
    let too_big = conditions(Family::V6, icmp(Protocol::ICMPV6, &[(2, 2)]), None);
    for mut exprs in [needs_fragmenting, too_big] {
        exprs.extend(if is_tracked { condition::in_states(&[State::Related]) } else { Vec::new() });
        needed.push((state(State::Related), exprs));
    }
    if hook.sees_fragments() {
        needed.extend(
            Family::ALL.map(|family| (State::Invalid, condition::is_later_fragment(family))),
        );
    }
    let accepting = |exprs| [exprs, vec![Expr::COUNTER, Expr::ACCEPT]].concat();
    needed
        .into_iter()
        .map(|(state, exprs)| (state, Rule::commented(accepting(exprs), SUPPORT_COMMENT)))
        .collect()
}

/// The answers by which a host keeps its address and its route, each with its name. They get no
/// guard, because people drop them on purpose to shut out a rogue server.
pub fn autoconfiguration() -> [(&'static str, Rule); 3] {
    let advertisement = (ROUTER_DISCOVERY.1, ROUTER_DISCOVERY.1);
    [
        ("DHCP", conditions(Family::V4, udp(67, 68), None)),
        ("DHCPv6", conditions(Family::V6, udp(547, 546), None)),
        (
            "router advertisements",
            conditions(Family::V6, icmp(Protocol::ICMPV6, &[advertisement]), None),
        ),
    ]
    .map(|(name, exprs)| (name, Rule::commented(exprs, name)))
}
