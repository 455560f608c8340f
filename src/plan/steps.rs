//! The change between two commits, as it is for a host that has followed every one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::approval::{Approval, Commits, Grant};
use super::change::Scope;
use super::{Desired, Id, Item, Plan, Unattended};
use crate::policy::{Pin, Policy};
use crate::ruleset::{Cache, Ruleset};

/// The commits of the source. They never change, so the same question always gets the same answer.
/// That is `None` for a commit that this host does not have, or cannot use.
pub trait History: Send + Sync {
    /// What `commit` asks of this host.
    fn policy(&self, commit: &str) -> Option<Policy>;
    fn first_parent(&self, commit: &str) -> Option<String>;
    /// How many commits lead to it. That is more than for any of them.
    fn depth(&self, commit: &str) -> Option<usize>;
}

/// Plans between commits on the terms of one pass.
pub(super) struct Replay<'a> {
    pub history: Option<&'a dyn History>,
    pub pins: &'a [Pin],
    pub head: Option<&'a str>,
    /// What the head asks for.
    pub desired: &'a Desired,
    pub unattended: Unattended,
    pub cache: &'a Cache,
    pub known: RefCell<Known>,
}

/// The answers of the history so far, by commit.
#[derive(Default)]
pub(super) struct Known {
    desired: BTreeMap<String, Option<Rc<Desired>>>,
    parents: BTreeMap<String, Option<String>>,
}

/// The change that an approval was made for.
pub(super) struct Step {
    /// The approval's place among the files.
    pub file: usize,
    pub spent_on: BTreeSet<Id>,
    pub commits: Commits,
    pub before: Rc<Desired>,
    pub after: Rc<Desired>,
    /// Its items that the approval names, and has not been spent on.
    pub approved: Vec<Item>,
    pub spent: Vec<Item>,
    pub unapproved: Vec<Item>,
    /// What the items that it names do to packets. The review showed no less.
    pub shown: Scope,
}

impl Replay<'_> {
    pub fn desired_at(&self, commit: &str) -> Option<Rc<Desired>> {
        let read = || {
            let desired = Desired::new(Some(&self.history?.policy(commit)?), self.pins);
            Some(Rc::new(desired.with_feeds(self.desired.feeds.clone())))
        };
        self.known.borrow_mut().desired.entry(commit.into()).or_insert_with(read).clone()
    }

    pub fn first_parent(&self, commit: &str) -> Option<String> {
        let read = || self.history?.first_parent(commit);
        self.known.borrow_mut().parents.entry(commit.into()).or_insert_with(read).clone()
    }

    pub fn plan(&self, before: &Ruleset, after: &Desired) -> Option<Plan> {
        Plan::new(before, after, self.unattended, self.cache).ok()
    }

    /// `None` if this host cannot tell what the change started from. The head stands in for a last
    /// commit that it lacks, as after a squash merge.
    pub fn step(&self, file: usize, approval: &Approval, spent_on: BTreeSet<Id>) -> Option<Step> {
        let mut commits = approval.commits.clone()?;
        let before = self.desired_at(&commits.from)?;
        let after = self.desired_at(&commits.to).or_else(|| {
            commits.to = self.head?.into();
            Some(Rc::new(self.desired.clone()))
        })?;
        let plan = self.plan(&before.ruleset, &after)?;
        let (id, items) = (plan.staged.id(), plan.staged.items.iter().cloned());
        let (named, unapproved): (Vec<_>, Vec<_>) =
            items.partition(|item| approval.target.covers(id, item.id, item.kind));
        let grant = Grant::of(named.iter().map(|item| item.id));
        let shown = match plan.with(&grant, &after, self.unattended, self.cache) {
            Ok(granted) if !named.is_empty() => self.effect(&before.ruleset, &granted.next),
            _ => Scope::default(),
        };
        let (spent, approved) = named.into_iter().partition(|item| spent_on.contains(&item.id));
        Some(Step { file, spent_on, commits, before, after, approved, spent, unapproved, shown })
    }

    /// What going from one ruleset to the other does to packets of other hosts.
    pub fn effect(&self, before: &Ruleset, after: &Ruleset) -> Scope {
        let [before, after] = [before, after].map(|it| self.cache.dropped_remotely(it));
        Scope {
            opens: (&before - &after).without_loopback(),
            closes: (&after - &before).without_loopback(),
        }
    }
}
