//! The planner: which differences from the source may be made now, and which must wait.

use std::collections::BTreeSet;

use super::approval::Grant;
use super::change::{Change, Edit};
use super::safety::Safety;
use super::unit_changes::Compared;
use super::units::Units;
use super::{Desired, Item, Kind, Line, Staged, apply, drift, helpers, members, nat, unit_changes};
use crate::render::InWords;
use crate::ruleset::{Cache, Digest, Evaluator, POLICY_TABLE, Role, Ruleset, Translations};
use crate::traffic::Traffic;

/// Applying one change can make another safe, so planning repeats, at most this often.
const MOST_ROUNDS: usize = 4;

/// What may go ahead without approval, if it is safe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unattended {
    Additions,
    /// For `auto_apply.additions: false`.
    FrameOnly,
    /// For a held host.
    PinsOnly,
}

impl Unattended {
    /// For a host that follows its source, by its `auto_apply.additions`.
    pub fn with_additions(additions: bool) -> Self {
        if additions { Self::Additions } else { Self::FrameOnly }
    }
}

pub struct Plan {
    /// What the kernel should hold after this pass.
    pub next: Ruleset,
    /// The changes that need no approval.
    pub additions: Vec<Line>,
    /// The staged items that were granted.
    pub granted: Vec<Item>,
    pub staged: Staged,
    /// Whether anything changes besides pins, feeds and formalities.
    pub changes_policy: bool,
    /// The most traffic that the plan's updates of feeds can close. `None` if it updates none.
    pub closed_by_feeds: Option<Traffic>,
    /// The sets that gain members by themselves as an ordinary addition, not as an update of a feed.
    pub extended_sets: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(
        "a hand-made set named {0} is in the way of the source's set; delete it, or rename the source's"
    )]
    SetInTheWay(String),
    #[error(
        "the approved items alone would allow traffic that is neither allowed now nor in the source: {0}"
    )]
    Exposes(String),
}

impl Plan {
    /// `base` is a logical ruleset, such as [`super::Observation::base`].
    pub fn new(
        base: &Ruleset,
        desired: &Desired,
        unattended: Unattended,
        cache: &Cache,
    ) -> Result<Self, PlanError> {
        check_sets(base, desired)?;
        let mut plan = Self {
            next: base.clone(),
            additions: Vec::new(),
            granted: Vec::new(),
            staged: Staged::default(),
            changes_policy: false,
            closed_by_feeds: None,
            extended_sets: BTreeSet::new(),
        };
        plan.settle(desired, unattended, cache);
        Ok(plan)
    }

    /// The plan once the items of `grant` go ahead too.
    pub(super) fn with(
        &self,
        grant: &Grant,
        desired: &Desired,
        unattended: Unattended,
        cache: &Cache,
    ) -> Result<Self, PlanError> {
        let granted: Vec<_> = self
            .staged
            .items
            .iter()
            .filter(|item| grant.items().contains(&item.id))
            .cloned()
            .collect();
        let next = apply::apply(&self.next, desired, granted.iter().flat_map(|item| &item.changes));
        let safety = Safety::new(&self.next, desired, cache);
        let exposed = safety.leaked(&safety.dropped_by(&next));
        if !exposed.is_empty() {
            return Err(PlanError::Exposes(exposed.in_words()));
        }
        let changes_policy = self.changes_policy || !granted.is_empty();
        let mut plan = Self {
            next,
            additions: self.additions.clone(),
            granted,
            staged: Staged::default(),
            changes_policy,
            closed_by_feeds: self.closed_by_feeds.clone(),
            extended_sets: self.extended_sets.clone(),
        };
        plan.settle(desired, unattended, cache);
        Ok(plan)
    }

    /// What goes in and what goes out, granted items included.
    pub fn lines(&self) -> (Vec<Line>, Vec<Line>) {
        let granted = self.granted.iter().flat_map(|item| &item.changes);
        let (removed, added): (Vec<_>, Vec<_>) =
            granted.partition(|change| change.waits_as.is_some_and(Kind::removes));
        let lines = |changes: Vec<&Change>| {
            changes.into_iter().map(|change| change.line.clone()).collect::<Vec<_>>()
        };
        ([self.additions.clone(), lines(added)].concat(), lines(removed))
    }

    /// The keys of the hand edits that are staged or granted.
    pub fn hand_edits(&self) -> BTreeSet<Digest> {
        self.staged.items.iter().chain(&self.granted).flat_map(Item::hand_edits).collect()
    }

    /// The most traffic that the plan can close, by approval or by a feed.
    pub fn may_close(&self) -> Traffic {
        Traffic::union_of(
            self.granted.iter().map(Item::may_close).chain(self.closed_by_feeds.clone()),
        )
    }

    /// Whether it changes the members of this set of the source in any way but an update of a feed.
    pub fn edits_members_of(&self, set: &str) -> bool {
        let mut granted = self.granted.iter().flat_map(|item| &item.changes);
        self.extended_sets.contains(set) || granted.any(|change| change.set() == Some(set))
    }

    /// Whether the source asks for what is live, apart from hand edits and from updates of feeds
    /// that are not among the `rolled_back` sets.
    pub fn is_in_step(&self, rolled_back: &BTreeSet<String>) -> bool {
        let mut waiting = self.staged.items.iter().flat_map(|item| &item.changes);
        let may_differ = |change: &Change| {
            (change.is_feed && change.set().is_none_or(|set| !rolled_back.contains(set)))
                || change.waits_as.is_some_and(|kind| !kind.is_from_source())
        };
        !self.changes_policy && waiting.all(may_differ)
    }

    /// Makes every change that is safe, and stages the rest.
    fn settle(&mut self, desired: &Desired, unattended: Unattended, cache: &Cache) {
        for round in 1.. {
            let mut changes = differences(&self.next, desired, cache);
            if unattended != Unattended::PinsOnly {
                changes
                    .iter_mut()
                    .filter(|change| change.is_feed)
                    .for_each(|update| update.waits_as = None);
            }
            let may_go = |change: &Change| match unattended {
                Unattended::Additions => true,
                Unattended::FrameOnly => {
                    change.is_formality
                        || change.is_feed
                        || matches!(change.role, Some(Role::Pin | Role::Frame))
                }
                Unattended::PinsOnly => change.role == Some(Role::Pin),
            };
            let safety = Safety::new(&self.next, desired, cache);
            // Changes that may not go unattended are judged too, so that one which cuts traffic is
            // staged as `restrict` rather than as `add`.
            let mut next = safety.settle(&mut changes);
            let mut kept_back = changes
                .iter_mut()
                .filter(|change| {
                    change.waits_as.is_none() && (!may_go(change) || round > MOST_ROUNDS)
                })
                .peekable();
            if kept_back.peek().is_some() {
                kept_back.for_each(|change| change.waits_as = Some(Kind::Add));
                next = safety.settle(&mut changes);
            }

            let (made, mut waiting): (Vec<_>, Vec<_>) =
                changes.into_iter().partition(|change| change.waits_as.is_none());
            let Some(next) = next else {
                waiting.retain(|change| !change.is_formality);
                self.staged.items = safety.group(waiting).into_iter().map(Item::new).collect();
                return self
                    .staged
                    .items
                    .sort_by_key(|item| (item.kind.rank(), !item.is_default()));
            };
            self.next = next;
            let shown = made.into_iter().filter(|change| !change.is_formality);
            for change in shown {
                self.changes_policy |= change.role != Some(Role::Pin) && !change.is_feed;
                if change.is_feed {
                    let closed = self.closed_by_feeds.get_or_insert_default();
                    *closed = &*closed | &change.scope.closes;
                } else {
                    self.extended_sets.extend(change.set().map(String::from));
                }
                self.additions.push(change.line);
            }
            if waiting.is_empty() {
                return;
            }
        }
    }
}

/// Every difference between `current` and `desired`. Without a policy, only pins and drift.
pub(super) fn differences(current: &Ruleset, desired: &Desired, cache: &Cache) -> Vec<Change> {
    let (Some(live_table), Some(desired_table)) =
        (current.table(POLICY_TABLE), desired.stated().table(POLICY_TABLE))
    else {
        return Vec::new();
    };
    let sets = members::Differences::new(live_table, desired);
    let compared = |ruleset, table| Compared {
        units: Units::of(ruleset),
        table,
        evaluator: Evaluator::assuming(table, cache, sets.assumptions()),
    };
    let (live, wanted) = (compared(current, live_table), compared(desired.stated(), desired_table));

    let considers = |role| role == Role::Pin || desired.has_policy();
    let changes = unit_changes::changes(&live, &wanted, considers, |unit| desired.has_ended(unit));
    let mut changes = helpers::join_their_rules(changes);
    changes.extend(sets.changes([live_table, desired_table], &desired.feeds, cache));
    let adopted = changes.iter().flat_map(|change| &change.edits).filter_map(|edit| match edit {
        Edit::RemoveHandRule(rule) => Some(rule),
        _ => None,
    });
    let adopted = adopted.collect();
    let drift = current.tables.iter().flat_map(|table| match table.name == POLICY_TABLE {
        true => drift::changes(table, &live.evaluator, cache, &adopted),
        false => drift::changes(table, &Evaluator::new(table, cache), cache, &adopted),
    });
    let drift: Vec<_> = drift.collect();
    changes.extend(drift);
    nat::widen_scopes(
        &mut changes,
        &[current, desired.stated()].map(|it| Translations::of(&it.tables, cache)),
    );
    changes
}

/// Fails if a hand-made set has the name of one that `desired` needs. No plan can be made then.
pub fn check_sets(base: &Ruleset, desired: &Desired) -> Result<(), PlanError> {
    let hand_made =
        base.table(POLICY_TABLE).into_iter().flat_map(|table| &table.sets).filter(|set| !set.ours);
    let mut clashing = hand_made.filter(|set| {
        desired.ruleset.table(POLICY_TABLE).is_some_and(|table| table.set(&set.name).is_some())
    });
    clashing.next().map_or(Ok(()), |set| Err(PlanError::SetInTheWay(set.name.clone())))
}
