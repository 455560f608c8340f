//! What verdicts mean. Both the walker and the planner's summaries of chains are built from this.

use crate::policy::{Action, Translation};
use crate::ruleset::{ChainRef, Verdict};
use crate::traffic::{Traffic, fold_balanced};

/// What a rule does with the packets that it matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Decide(Action),
    /// NAT, which ends the base chain as an accept does.
    Translate(Translation),
    Jump(String),
    Goto(String),
    Return,
    Continue,
}

/// How a rule or a chain divides traffic. What it neither accepts, drops nor lets leave goes on to
/// the next rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outcome {
    pub accept: Traffic,
    pub drop: Traffic,
    /// Leaves the chain undecided, by `return` or `goto`.
    pub leave: Traffic,
    /// What NAT translates unless it is dropped first, [marked](Translation::mark) with how. So an
    /// entry of `nat` means the same whichever deny rules it asks.
    pub translated: Traffic,
}

impl Step {
    /// The verdict, if this step gives one itself.
    pub fn action(&self) -> Option<Action> {
        match self {
            Self::Decide(action) => Some(*action),
            Self::Translate(_) => Some(Action::Allow),
            Self::Jump(_) | Self::Goto(_) | Self::Return | Self::Continue => None,
        }
    }

    pub fn translation(&self) -> Option<&Translation> {
        if let Self::Translate(translation) = self { Some(translation) } else { None }
    }

    /// The name of the chain that this step calls.
    pub fn target(&self) -> Option<&str> {
        if let Self::Jump(name) | Self::Goto(name) = self { Some(name) } else { None }
    }
}

impl From<&Verdict> for Step {
    fn from(verdict: &Verdict) -> Self {
        let name = |target: &ChainRef| match target {
            ChainRef::Named(name) => name.clone(),
            ChainRef::Inline(chain) => chain.name.clone(),
        };
        match verdict {
            Verdict::Accept => Self::Decide(Action::Allow),
            Verdict::Drop => Self::Decide(Action::Deny),
            Verdict::Continue => Self::Continue,
            Verdict::Return => Self::Return,
            Verdict::Jump(target) => Self::Jump(name(target)),
            Verdict::Goto(target) => Self::Goto(name(target)),
        }
    }
}

impl Outcome {
    /// What `step` does with `packets`. `called` is what the step's target, if any, does with them.
    pub(super) fn of_step(step: &Step, packets: Traffic, called: Self) -> Self {
        match step {
            Step::Translate(translation) => Self {
                translated: &packets & &translation.mark(),
                accept: packets,
                ..Self::default()
            },
            Step::Decide(Action::Allow) => Self { accept: packets, ..Self::default() },
            Step::Decide(Action::Deny | Action::Reject) => {
                Self { drop: packets, ..Self::default() }
            }
            Step::Return => Self { leave: packets, ..Self::default() },
            Step::Continue => Self::default(),
            Step::Jump(_) => Self { leave: Traffic::NOTHING, ..called },
            Step::Goto(_) => Self { leave: called.undecided(&packets), ..called },
        }
    }

    /// The outcome of rules that stand in this order.
    pub fn of_all(outcomes: impl IntoIterator<Item = Self>) -> Self {
        fold_balanced(outcomes, Self::then)
    }

    pub fn within(&self, traffic: &Traffic) -> Self {
        Self {
            accept: &self.accept & traffic,
            drop: &self.drop & traffic,
            leave: &self.leave & traffic,
            translated: &self.translated & traffic,
        }
    }

    /// Those of `packets` that get no verdict here. In a base chain, they fall to its policy.
    pub(super) fn undecided(&self, packets: &Traffic) -> Traffic {
        &(packets - &self.accept) - &self.drop
    }

    /// Those of `packets` that go on to the next rule.
    pub(super) fn passed_on(&self, packets: &Traffic) -> Traffic {
        &self.undecided(packets) - &self.leave
    }

    /// This outcome, and then `next` for the packets that are left.
    fn then(self, next: Self) -> Self {
        Self {
            accept: &self.accept | &(&(&next.accept - &self.drop) - &self.leave),
            drop: &self.drop | &(&(&next.drop - &self.accept) - &self.leave),
            leave: &self.leave | &self.undecided(&next.leave),
            translated: &self.translated | &(&(&next.translated - &self.accept) - &self.leave),
        }
    }

    /// What a base chain of `rules` drops. The rules are taken from last to first, because that
    /// spares the work of finding out what the chain accepts.
    pub(super) fn dropped_by_base_chain(rules: &[Self], drops_by_policy: bool) -> Traffic {
        let mut dropped = if drops_by_policy { Traffic::EVERYTHING } else { Traffic::NOTHING };
        for run in rules.chunk_by(|a, b| a.drop.is_empty() == b.drop.is_empty()).rev() {
            if dropped.is_empty()
                && run.iter().all(|rule| rule.drop.is_empty() && rule.leave.is_empty())
            {
                continue;
            }
            let Self { accept, drop, leave, .. } = Self::of_all(run.iter().cloned());
            dropped = match drops_by_policy {
                true => &(&(&dropped - &accept) | &drop) | &leave,
                false => &(&(&dropped - &accept) - &leave) | &drop,
            };
        }
        dropped
    }
}
