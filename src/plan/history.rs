//! The commits of the source, and what a host that follows every one stages at each.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use jiff::Timestamp;

use super::approval::Commits;
use super::change::Scope;
use super::records::Resolved;
use super::{Desired, Item, Plan, Unattended};
use crate::policy::{Pin, Policy};
use crate::ruleset::{Cache, Ruleset};

/// How many commits in a row are looked at one by one.
const MOST_COMMITS: usize = 64;

/// Commits never change, so the same question always gets the same answer.
pub trait History: Send + Sync {
    /// What `commit` asks of this host, and whether a host would follow it. `None` if this host
    /// does not have the commit, or cannot read it.
    fn policy(&self, commit: &str) -> Option<(Policy, bool)>;
    fn parents(&self, commit: &str) -> Vec<String>;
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
    pub now: Timestamp,
    pub resolved: &'a Resolved,
    pub known: Known,
}

/// The answers so far, by commit.
#[derive(Default)]
pub(super) struct Known {
    desired: Memo<(Arc<Desired>, bool)>,
    parents: Memo<Vec<String>>,
    staged: Memo<Rc<[Item]>>,
}

type Memo<T> = RefCell<BTreeMap<String, Option<T>>>;

/// Commits from a last one backwards, by their first parents.
pub(super) struct Way {
    commits: Vec<String>,
    /// Whether it ends at the commit that was looked for.
    pub has_arrived: bool,
}

fn recall<T: Clone>(memo: &Memo<T>, key: &str, find: impl FnOnce() -> Option<T>) -> Option<T> {
    let known = memo.borrow().get(key).cloned();
    known.unwrap_or_else(|| {
        let found = find();
        memo.borrow_mut().insert(key.into(), found.clone());
        found
    })
}

impl Replay<'_> {
    pub fn desired_at(&self, commit: &str) -> Option<Arc<Desired>> {
        Some(self.read(commit)?.0)
    }

    fn read(&self, commit: &str) -> Option<(Arc<Desired>, bool)> {
        recall(&self.known.desired, commit, || {
            let (policy, is_followed) = self.history?.policy(commit)?;
            let desired =
                Desired::new(Some(&policy), self.pins).with_feeds(self.desired.feeds.clone());
            Some((Arc::new(desired).as_of(self.now, self.resolved), is_followed))
        })
    }

    /// From `last` back to `first`, which may also be what a merge on the way has brought in.
    pub fn way_back(&self, last: &str, first: Option<&str>) -> Way {
        // Either id may be cut short.
        let is_first = |commit: &String| {
            first.is_some_and(|it| commit.starts_with(it) || it.starts_with(commit))
        };
        let mut commits = vec![last.to_owned()];
        while let Some(commit) =
            commits.last().filter(|it| !is_first(it) && commits.len() <= MOST_COMMITS)
        {
            let parents =
                recall(&self.known.parents, commit, || Some(self.history?.parents(commit)));
            let parents = parents.unwrap_or_default();
            let Some(parent) = parents.iter().find(|it| is_first(it)).or(parents.first()) else {
                break;
            };
            commits.push(parent.clone());
        }
        Way { has_arrived: commits.last().is_some_and(is_first), commits }
    }

    /// The changes that a host makes along `way`, newest first. It passes over an invalid commit.
    pub fn steps<'w>(&'w self, way: &'w Way) -> impl Iterator<Item = Commits> + 'w {
        let is_end = |at: usize| at == 0 || (way.has_arrived && at + 1 == way.commits.len());
        let numbered = way.commits.iter().enumerate();
        let mut stops =
            numbered.filter(move |(at, it)| is_end(*at) || self.read(it).is_some_and(|it| it.1));
        let last = stops.next().map(|(_, commit)| commit.clone()).unwrap_or_default();
        stops.scan(last, |to, (_, from)| {
            Some(Commits { from: from.clone(), to: std::mem::replace(to, from.clone()) })
        })
    }

    /// What waits on a host that has all of the first of `commits`, once it is asked for the second.
    pub fn staged(&self, Commits { from, to }: &Commits) -> Option<Rc<[Item]>> {
        recall(&self.known.staged, &format!("{from}..{to}"), || {
            Some(
                self.plan(&self.desired_at(from)?.ruleset, &*self.desired_at(to)?)?
                    .staged
                    .items
                    .into(),
            )
        })
    }

    pub fn plan(&self, before: &Ruleset, after: &Desired) -> Option<Plan> {
        Plan::new(before, after, self.unattended, self.cache).ok()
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
