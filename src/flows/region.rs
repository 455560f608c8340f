//! Whether a flow lies in some traffic. A flow keeps no source port, mark or rate, so it may not be known.

use crate::ruleset::opening;
use crate::traffic::{Direction, Field, Flow, FlowKind, State, Traffic};

/// Some traffic, ready to be searched for many flows.
pub struct Region {
    inside: Traffic,
    /// The packets of senders who keep within every limit, inside and outside.
    slow: [Traffic; 2],
}

/// The order is that of growing certainty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Outside,
    /// Inside only if its sender is over a limit, or others have used that up.
    UnderLoad,
    Maybe,
    Inside,
}

impl Region {
    /// A flow is inside if it is at any time, so what closes when a rule ends counts as closed.
    pub fn new(traffic: &Traffic) -> Self {
        let traffic = &traffic.for_any(&[Field::TIME, Field::NAT, Field::NAT_TARGET]);
        let invalid =
            |direction| &Traffic::going(direction) & &Traffic::in_states(&[State::Invalid]);
        let noted = Direction::NAMED.map(opening).into_iter().chain(Direction::ALL.map(invalid));
        let slow = Traffic::union_of(noted).without_loopback().within_limits();
        let untracked = (traffic & &Traffic::in_states(&[State::Untracked])).within_limits();
        Self { inside: traffic.clone(), slow: [&(&slow & traffic) | &untracked, &slow - traffic] }
    }

    pub fn fit(&self, flow: &Flow) -> Fit {
        let (probe, [inside, outside]) = (flow.probe(), &self.slow);
        // The recorder notes a packet that bypasses conntrack as it does a new connection.
        let may_be_untracked = || {
            flow.kind != FlowKind::Invalid
                && flow.direction != Direction::Published
                && flow.probe().in_state(State::Untracked).may_be_in(inside)
        };
        match probe.may_be_in(inside) {
            true if !probe.may_be_in(outside) => Fit::Inside,
            true => Fit::Maybe,
            false if may_be_untracked() => Fit::Maybe,
            false if probe.may_be_in(&self.inside) => Fit::UnderLoad,
            false => Fit::Outside,
        }
    }
}
