//! The conntrack helpers of a source rule, as a unit of their own.
//!
//! They stand in base chains behind the policy. There they get every connection that has been
//! allowed, by whichever rule or pin, and they leave the rule's own version as it is without them.

use super::cases::{View, cases};
use super::names::helper_chain;
use super::{Draft, condition, frame};
use crate::policy::{Action, Helper, Match, Rule};
use crate::render::prose;
use crate::ruleset::{Role, helper};
use crate::traffic::{Direction, State};

/// `None` if the rule needs no helper.
pub fn compile(rule: &Rule) -> Option<Draft> {
    if rule.action != Action::Allow || rule.matches.helped.is_empty() {
        return None;
    }
    let summary = prose::helpers(rule);
    let mut draft = Draft::new(Role::Helper, rule.name.to_string(), Action::Allow, summary);
    for (service, &direction) in rule
        .matches
        .helped
        .iter()
        .flat_map(|it| rule.matches.directions.iter().map(move |way| (it, way)))
    {
        let share = match direction {
            Direction::Forward => condition::without_dnat(),
            _ => frame::share_of(direction),
        };
        let matches = Match { services: vec![service.clone()], ..rule.matches.clone() };
        for case in cases(&matches, direction, View::Request) {
            let is_new = condition::in_states(&[State::New]);
            let exprs =
                [is_new, share.clone(), case.exprs, condition::until(rule.expires)].concat();
            let assign = Helper::of(service.protocol).map(helper::assign);
            draft.add(helper_chain(direction), 0, exprs, assign, rule.name.as_str());
        }
    }
    Some(draft)
}
