//! What another firewall does with invalid packets, which one-way routing makes of sound ones.

use super::facts::Scope;
use super::firewall::Rule;
use super::walk::Ways;
use crate::input::Problem;
use crate::policy::Action;
use crate::traffic::{Direction, Field, Protocol, State, Traffic};

/// Whether a rule of `direction` accepts them by name, or a router's rules do along with all others.
pub fn passes(ways: &Ways<'_>, direction: Direction) -> Result<bool, Problem> {
    if direction != Direction::Forward && !ways.firewall.rules().any(names_them) {
        return Ok(false);
    }
    let scope = Scope::invalid(ways.firewall, direction);
    let packets = &scope.checked & &Field::PROTOCOL.is(Protocol::TCP.0);
    let walk = ways.walk(direction, &packets, &|_, test| scope.assumed(test))?;
    let mut passing = walk.visits.iter().filter(|it| it.taken.overlaps(&walk.verdicts.allow));
    Ok(passing.any(|visit| direction == Direction::Forward || names_them(visit.rule)))
}

/// Whether `rule` accepts packets in some states only, and invalid ones among them.
fn names_them(rule: &Rule) -> bool {
    let matches = |state| rule.matches.overlaps(&Traffic::in_states(&[state]));
    rule.action() == Some(Action::Allow)
        && matches(State::Invalid)
        && !State::ALL.into_iter().all(matches)
}
