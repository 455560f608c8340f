//! The change that an approval was made for, as it is on this host.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::approval::{Approval, Commits, Grant};
use super::change::Scope;
use super::history::Replay;
use super::likeness::is_repeated_by;
use super::{Desired, Id, Item, Staged};

pub(super) struct Step {
    /// The approval's place among the files.
    pub file: usize,
    pub spent_on: BTreeSet<Id>,
    /// After a squash merge, the second is the commit in which the change has landed.
    pub commits: Commits,
    pub before: Arc<Desired>,
    pub after: Arc<Desired>,
    /// Its items that the approval names, and has not been spent on.
    pub approved: Vec<Item>,
    pub spent: Vec<Item>,
    pub unapproved: Vec<Item>,
    /// What the items that it names do to packets. The review showed no less.
    pub shown: Scope,
}

impl Step {
    /// `None` if this host cannot tell what the change started from. If it cannot tell what that
    /// came to, the step is empty.
    pub fn new(
        file: usize,
        approval: &Approval,
        spent_on: BTreeSet<Id>,
        replay: &Replay<'_>,
    ) -> Option<Self> {
        let reviewed = approval.commits.as_ref()?;
        let before = replay.desired_at(&reviewed.from)?;
        let to = landing(approval, reviewed, replay).unwrap_or_else(|| reviewed.to.clone());
        let after = replay.desired_at(&reviewed.to).or_else(|| replay.desired_at(&to));
        let after = after.unwrap_or_else(|| before.clone());

        let plan = replay.plan(&before.ruleset, &after)?;
        let (id, items) = (plan.staged.id(), plan.staged.items.iter().cloned());
        let (named, unapproved): (Vec<_>, Vec<_>) =
            items.partition(|item| approval.target.covers(id, item.id, item.kind));
        let grant = Grant::of(named.iter().map(|item| item.id));
        let shown = match plan.with(&grant, &after, replay.unattended, replay.cache) {
            Ok(granted) if !named.is_empty() => replay.effect(&before.ruleset, &granted.next),
            _ => Scope::default(),
        };
        let (spent, approved) = named.into_iter().partition(|item| spent_on.contains(&item.id));
        let commits = Commits { from: reviewed.from.clone(), to };
        Some(Self { file, spent_on, commits, before, after, approved, spent, unapproved, shown })
    }

    /// Whether `item` waits because of this step, and not because a later commit asks for it anew.
    pub fn has_caused(&self, item: &Item, replay: &Replay<'_>) -> bool {
        let is_redone = |head| {
            let way = replay.way_back(head, Some(&self.commits.to));
            let mut later = replay.steps(&way).filter_map(|commits| replay.staged(&commits));
            later.any(|staged| staged.iter().any(|again| is_repeated_by(item, again)))
        };
        self.approved.iter().any(|own| own.id == item.id) && !replay.head.is_some_and(is_redone)
    }
}

/// If the reviewed commit is not on the way to the head, the first one there that stages any of the
/// approval's items.
fn landing(approval: &Approval, reviewed: &Commits, replay: &Replay<'_>) -> Option<String> {
    if replay.way_back(replay.head?, Some(&reviewed.to)).has_arrived {
        return None;
    }
    let way =
        Some(replay.way_back(replay.head?, Some(&reviewed.from))).filter(|it| it.has_arrived)?;
    let has_landed = |commits: &Commits| {
        let staged = Staged { items: replay.staged(commits).as_deref().unwrap_or_default().into() };
        staged.items.iter().any(|item| approval.target.covers(staged.id(), item.id, item.kind))
    };
    Vec::from_iter(replay.steps(&way)).into_iter().rev().find(has_landed).map(|commits| commits.to)
}
