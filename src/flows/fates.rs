//! What a ruleset does with a flow, and by which rule.

use std::cell::OnceCell;

use serde::{Deserialize, Serialize};

use super::{Fit, Region};
use crate::layout::{drops_invalid, is_closed, may_drop};
use crate::ruleset::tally::Post;
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Rule, Ruleset, Table};
use crate::traffic::{Direction, Flow, FlowKind, Traffic};

/// What became of a flow's packets when they came.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    /// A rule let them pass.
    Passed,
    /// No rule was about them, and the default let them pass.
    Unmatched,
    /// They passed, and were over a limit that was staged.
    OverLimit,
    /// No rule was about them, and the default dropped them.
    Unwanted,
    /// The deny rule or the hand rule with this name dropped them.
    Denied(String),
}

impl Fate {
    pub fn is_drop(&self) -> bool {
        matches!(self, Self::Unwanted | Self::Denied(_))
    }
}

/// Judges flows by one logical ruleset. A large one is slow to evaluate, so that waits for a need.
pub struct Fates {
    rules: Ruleset,
    /// The rules from before a hand edit, which may have come at any time since the last look.
    earlier: Option<Box<Self>>,
    cache: Cache,
    dropped: OnceCell<Region>,
    /// Those of each of [`Direction::NAMED`].
    denies: [OnceCell<Vec<Deny>>; 4],
}

/// A deny rule, or a hand rule that drops.
struct Deny {
    name: String,
    dropped: Traffic,
    region: OnceCell<Region>,
}

impl Fates {
    pub fn new(rules: Ruleset) -> Self {
        let (dropped, denies) = Default::default();
        Self { rules, earlier: None, cache: Cache::of_the_moment(), dropped, denies }
    }

    /// For rules that have been edited since they were `earlier`.
    pub fn edited_from(self, earlier: Ruleset) -> Self {
        Self { earlier: Some(Self::new(earlier).into()), ..self }
    }

    pub fn rules(&self) -> &Ruleset {
        &self.rules
    }

    /// The fate of packets that were noted at `post`. `None` if another post speaks for them.
    /// Packets that may have passed count as passed, since they are evidence of use.
    pub(super) fn at(&self, post: Post, flow: &Flow) -> Option<Fate> {
        let fate = match post {
            Post::Default if self.holds(is_closed, flow) => Some(Fate::Unwanted),
            Post::Default => Some(Fate::Unmatched),
            Post::Invalid => Some(self.of(flow)),
            Post::Sieve => Some(self.of(flow)).filter(|fate| *fate != Fate::Unwanted),
            Post::Excess => (!self.of(flow).is_drop()).then_some(Fate::OverLimit),
            // The default never sees such a flow, and only the inbound deny rules see it as dialled.
            Post::Diverted => {
                let deny = self
                    .deny_of(flow, Fit::Inside)
                    .filter(|_| flow.direction == Direction::Inbound);
                Some(deny.map_or(Fate::Passed, |name| Fate::Denied(name.into())))
            }
        };
        let earlier = self.earlier.as_ref().and_then(|earlier| earlier.at(post, flow));
        earlier.filter(|fate| !fate.is_drop()).or(fate)
    }

    /// A flow counts as dropped only if that is certain.
    fn of(&self, flow: &Flow) -> Fate {
        if self.drops(flow) != Fit::Inside {
            return Fate::Passed;
        }
        let meets_no_rule = flow.kind == FlowKind::Invalid && self.holds(drops_invalid, flow);
        match self.deny_of(flow, Fit::Inside).filter(|_| !meets_no_rule) {
            Some(name) => Fate::Denied(name.into()),
            None if self.holds(is_closed, flow) => Fate::Unwanted,
            None => Fate::Denied(self.deny_of(flow, Fit::Maybe).unwrap_or("a hand edit").into()),
        }
    }

    pub fn drops(&self, flow: &Flow) -> Fit {
        self.dropped
            .get_or_init(|| Region::new(&self.cache.dropped_remotely(&self.rules)))
            .fit(flow)
    }

    /// The name of a deny rule or a hand rule that drops `flow` with at least this `certainty`.
    pub fn deny_of(&self, flow: &Flow, certainty: Fit) -> Option<&str> {
        let denies =
            self.denies[flow.direction as usize].get_or_init(|| self.denies(flow.direction));
        let probe = flow.probe();
        let drops = |deny: &&Deny| {
            probe.may_be_in(&deny.dropped)
                && deny.region.get_or_init(|| Region::new(&deny.dropped)).fit(flow) >= certainty
        };
        denies.iter().find(drops).map(|deny| deny.name.as_str())
    }

    fn holds(&self, of_the_default: fn(&Table, Direction) -> bool, flow: &Flow) -> bool {
        self.rules.table(POLICY_TABLE).is_some_and(|table| of_the_default(table, flow.direction))
    }

    fn denies(&self, direction: Direction) -> Vec<Deny> {
        let Some(table) = self.rules.table(POLICY_TABLE) else { return Vec::new() };
        let evaluator = Evaluator::new(table, &self.cache);
        let name = |rule: &Rule| match rule.unit() {
            Some(unit) => unit.name.clone(),
            None => format!("by hand: {}", evaluator.describe(rule, &[direction])),
        };
        let deny = |rule| {
            let dropped = Some(evaluator.rule(rule).drop).filter(|it| !it.is_empty())?;
            Some(Deny { name: name(rule), dropped, region: OnceCell::new() })
        };
        may_drop(table, direction).filter_map(deny).collect()
    }
}
