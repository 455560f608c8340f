//! Dividing the effect of a plan among its items.

use super::Plan;
use super::change::{Kind, Scope};
use super::staged::Item;
use crate::traffic::Traffic;

/// Once items times rules exceeds this, judging each item alone is too slow.
const WORK_FOR_EXACTNESS: usize = 200_000;

pub(super) struct Shares {
    /// What approving the plan's id does.
    pub whole: Scope,
    /// One for each staged item.
    pub items: Vec<Share>,
}

pub(super) struct Share {
    /// What the item does by itself. `None` in a plan that is too large to work that out.
    pub alone: Option<Scope>,
    /// What it does by itself or together with other items.
    pub at_most: Scope,
}

impl Shares {
    /// `effect` says what approving just the given items does, and `effect_alone` may know a
    /// quicker way for one.
    pub fn of(
        plan: &Plan,
        effect: impl Fn(&[&Item]) -> Scope,
        effect_alone: impl Fn(&Item) -> Option<Scope>,
    ) -> Self {
        let all = Vec::from_iter(&plan.staged.items);
        let in_plan = Vec::from_iter(plan.staged.in_plan());
        let whole = if in_plan.is_empty() { Scope::default() } else { effect(&in_plan) };
        let of_plan = widest(&in_plan, whole.clone(), &effect);
        // A pin is no part of the plan, but the plan may remove the last rule that stands behind it.
        let with_pins = (all.len() > in_plan.len()).then(|| widest(&all, effect(&all), &effect));
        let is_small = all.len() * plan.next.rules().count() <= WORK_FOR_EXACTNESS;

        let share = |item: &&Item| {
            let (peers, joint) = match &with_pins {
                Some(joint) if item.kind == Kind::Unpin => (&all, joint),
                _ => (&in_plan, &of_plan),
            };
            if peers.len() == 1 {
                return Share { alone: Some(joint.clone()), at_most: joint.clone() };
            }
            let (scope, alone) = (
                item.scope(),
                is_small.then(|| effect_alone(item).unwrap_or_else(|| effect(&[item]))),
            );
            let part =
                Scope { opens: &joint.opens & &scope.opens, closes: &joint.closes & &scope.closes };
            Share { at_most: Scope::of_all(alone.iter().cloned().chain([part])), alone }
        };
        Self { items: all.iter().map(share).collect(), whole }
    }
}

/// The effect of `all` of `items`, and what they do besides if those that only open, or those that
/// only close, are left waiting.
fn widest(items: &[&Item], all: Scope, effect: impl Fn(&[&Item]) -> Scope) -> Scope {
    let among = |side: fn(Scope) -> Traffic| {
        let some = Vec::from_iter(items.iter().copied().filter(|it| !side(it.scope()).is_empty()));
        let is_new_choice = some.len() > 1 && some.len() < items.len();
        if is_new_choice { side(effect(&some)) } else { Traffic::NOTHING }
    };
    Scope {
        opens: &all.opens | &among(|it| it.opens),
        closes: &all.closes | &among(|it| it.closes),
    }
}
