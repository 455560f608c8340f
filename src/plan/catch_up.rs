//! Which staged items a row of approved steps adds up to, on a host that has missed commits.
//!
//! Such an item has an id that no review has shown. It is covered if nothing that it changes would
//! have waited yet when an approved step began, and no unapproved step has touched it since.

use std::cell::{LazyCell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use super::apply::apply;
use super::approval::Commits;
use super::change::{Change, Edit, Kind, Scope};
use super::history::Replay;
use super::likeness::{self, has_unit, installed, is_repeated_by, is_reverted, retired};
use super::steps::Step;
use super::{Desired, Id, Item, Plan};
use crate::policy::hosts::Labels;
use crate::ruleset::{Digest, Element, POLICY_TABLE, Ruleset, Set};
use crate::traffic::Span;

/// Items that no step bears on are followed through the history only if they are this few.
const MOST_UNREVIEWED: usize = 16;

pub(super) struct CatchUp<'a> {
    replay: &'a Replay<'a>,
    staged: &'a [Item],
    live: &'a Ruleset,
    /// Oldest first.
    steps: Vec<Link<'a>>,
    /// By commit, what would wait here if the source were still at it.
    earlier: RefCell<BTreeMap<String, Option<Vec<Change>>>>,
}

struct Link<'a> {
    step: &'a Step,
    /// What would wait here if the source were still at its start, and at its end.
    behind: [OnceCell<Option<Vec<Change>>>; 2],
}

/// What a commit asks for, and what would wait here for that.
type Start<'s> = (&'s Desired, &'s [Change]);

#[derive(Default)]
pub(super) struct Found {
    pub covered: Vec<Covered>,
    /// A file, and what an item that it bears on lacks.
    pub lacking: Vec<(usize, String)>,
}

pub(super) struct Covered {
    pub item: Id,
    /// The files, each with those of its own items that are spent with this one.
    pub by: Vec<(usize, BTreeSet<Id>)>,
}

enum Missing {
    Step(Commits),
    /// Some step up to this commit.
    Before(String),
}

impl<'a> CatchUp<'a> {
    pub fn new(replay: &'a Replay<'a>, plan: &'a Plan, steps: &[&'a Step]) -> Self {
        let link = |step: &&'a Step| Link { step, behind: Default::default() };
        let mut steps = Vec::from_iter(steps.iter().map(link));
        let depth = |commit: &str| replay.history.and_then(|history| history.depth(commit));
        steps.sort_by_cached_key(|Link { step, .. }| {
            (depth(&step.commits.to), std::cmp::Reverse(depth(&step.commits.from)))
        });
        let (staged, live) = (&plan.staged.items, &plan.next);
        Self { replay, staged, live, steps, earlier: RefCell::default() }
    }

    /// Looks at the staged items that are not `named` by any file.
    pub fn find(&self, named: &BTreeSet<Id>, labels: &Labels) -> Found {
        let steps = || self.steps.iter().map(|link| link.step);
        let waiting = self.staged.iter().filter(|item| !named.contains(&item.id));
        let is_open = |item: &&Item| {
            item.is_only_from_source() && steps().all(|step| !step.spent_on.contains(&item.id))
        };
        let (reviewed, unreviewed): (Vec<_>, Vec<_>) =
            waiting.filter(is_open).partition(|item| steps().any(|it| self.bears_on(it, item)));
        let (mut found, mut covered) = (Found::default(), Vec::new());
        for item in reviewed {
            match self.cover(item) {
                Ok(steps) => covered.push((item, steps)),
                Err(missing) => {
                    let bearing = steps().filter(|step| self.bears_on(step, item));
                    found
                        .lacking
                        .extend(bearing.map(|step| (step.file, missing.for_item(item, labels))));
                }
            }
        }
        // Most such items wait for a review of their own, and following them costs in every pass.
        let is_moving = !covered.is_empty() || !named.is_empty();
        for item in unreviewed.iter().filter(|_| unreviewed.len() <= MOST_UNREVIEWED) {
            if is_moving || self.effect(item).closes.is_empty() {
                covered.extend(self.cover(item).ok().map(|steps| (*item, steps)));
            }
        }

        let goes =
            |item: &&Item| named.contains(&item.id) || covered.iter().any(|it| it.0.id == item.id);
        let (going, staying): (Vec<_>, Vec<_>) = self.staged.iter().partition(goes);
        for (item, steps) in &covered {
            let spent = |step: &&Step| {
                let own = step.approved.iter().filter(|own| self.are_alike(own, item));
                let done = own.filter(|own| self.is_done(own, &going, &staying));
                (step.file, done.map(|own| own.id).collect())
            };
            found.covered.push(Covered { item: item.id, by: steps.iter().map(spent).collect() });
        }
        found
    }

    /// Whether nothing is left to do of a step's `own` item, once those that are `going` have gone.
    fn is_done(&self, own: &Item, going: &[&Item], staying: &[&Item]) -> bool {
        let versions = |item: &Item| Vec::from_iter(item.changes.iter().flat_map(retired));
        let stays_live = |version: &Digest| {
            has_unit(self.live, *version) && !going.iter().any(|it| versions(it).contains(version))
        };
        !staying.iter().any(|item| self.are_alike(own, item))
            && !versions(own).iter().any(stays_live)
    }

    /// The steps that together cover `item`. If none approves anything like it, commits that each
    /// apply by themselves may add up to it, as a new name and then a wider match do. It then goes
    /// with the last step.
    fn cover(&self, item: &Item) -> Result<Vec<&'a Step>, Missing> {
        // A spent approval must not cut again after a rollback. But what is left over from one, such
        // as a rule under its old name, changes no verdict.
        let has_effect = LazyCell::new(|| {
            let Scope { opens, closes } = self.effect(item);
            !opens.is_empty() || !closes.is_empty()
        });
        let (first, interruption) =
            self.uninterrupted(item, |spent| is_repeated_by(spent, item) && *has_effect);
        let links = &self.steps[first..];
        let steps = links.iter().map(|link| link.step);
        let mut covering = Vec::from_iter(steps.clone().filter(|step| self.bears_on(step, item)));
        let mut spent = steps.clone().flat_map(|step| &step.spent);
        if covering.is_empty()
            && interruption.is_none()
            && !spent.any(|spent| self.are_alike(spent, item) && *has_effect)
        {
            covering.extend(steps.clone().next_back());
        }
        let mut starts = Vec::new();
        for Link { step, behind, .. } in links.iter().filter(|_| !covering.is_empty()) {
            for (desired, behind) in [&*step.before, &*step.after].into_iter().zip(behind) {
                let behind = behind.get_or_init(|| self.waiting_at(desired));
                starts.extend(behind.as_deref().map(|behind| (desired, behind)));
                if self.came_after(item, &starts) {
                    return Ok(covering);
                }
            }
        }
        let from = self.steps.first().map_or("", |link| &link.step.commits.from);
        match interruption {
            Some(interruption) => Err(Missing::Step(interruption)),
            None if covering.is_empty() => Err(Missing::Before(from.into())),
            None => {
                let recent = || self.look_back(item, self.replay.head?, &starts);
                let found = self.look_back(item, from, &starts).or_else(recent);
                found.unwrap_or(Err(Missing::Before(from.into()))).map(|()| covering)
            }
        }
    }

    fn effect(&self, item: &Item) -> Scope {
        self.replay.effect(self.live, &apply(self.live, self.replay.desired, &item.changes))
    }

    /// Whether `step` approves something like `item`.
    fn bears_on(&self, step: &Step, item: &Item) -> bool {
        step.approved.iter().any(|approved| self.are_alike(approved, item))
    }

    fn are_alike(&self, one: &Item, other: &Item) -> bool {
        likeness::are_alike(one, other, &self.replay.desired.feeds)
    }

    /// The first of the steps since which nothing like `item` has gone unapproved, and what did last.
    fn uninterrupted(
        &self,
        item: &Item,
        is_replayed: impl Fn(&Item) -> bool,
    ) -> (usize, Option<Commits>) {
        let has_like = |items: &[Item]| items.iter().any(|other| self.are_alike(other, item));
        for (at, Link { step, .. }) in self.steps.iter().enumerate().rev() {
            let next = self.steps.get(at + 1).map(|next| &*next.step.commits.from);
            let to = next.or(self.replay.head).unwrap_or_default().into();
            let gap = Commits { from: step.commits.to.clone(), to };
            if let Some(missing) = self.missing_within(item, gap) {
                return (at + 1, Some(missing));
            }
            if has_like(&step.unapproved) || step.spent.iter().any(&is_replayed) {
                return (at + 1, Some(step.commits.clone()));
            }
        }
        (0, None)
    }

    fn waiting_at(&self, desired: &Desired) -> Option<Vec<Change>> {
        let items = self.replay.plan(self.live, desired)?.staged.items;
        Some(items.into_iter().flat_map(|item| item.changes).collect())
    }

    /// Whether each thing that `item` changes would not yet wait at one of `starts`.
    fn came_after(&self, item: &Item, starts: &[Start<'_>]) -> bool {
        let never_asked = |is_asked: &dyn Fn(&Change) -> bool| {
            starts.iter().any(|(_, behind)| !behind.iter().any(is_asked))
        };
        item.changes.iter().all(|change| {
            let removes = |change: &Change| change.waits_as.is_some_and(Kind::removes);
            change.edits.iter().all(|edit| match edit {
                Edit::Retire { version } if removes(change) => {
                    never_asked(&|other| removes(other) && retired(other).any(|it| it == *version))
                }
                Edit::Install { version, .. } if !removes(change) => {
                    never_asked(&|other| installed(other) == Some(*version))
                }
                Edit::Retire { .. } | Edit::Install { .. } => true,
                Edit::RemoveMembers(wanted) => self.members_came_after(wanted, true, starts),
                Edit::AddMembers(wanted) => self.members_came_after(wanted, false, starts),
                _ => false,
            })
        })
    }

    /// The same for each member that the set loses, or else gains.
    fn members_came_after(&self, wanted: &Set, loses: bool, starts: &[Start<'_>]) -> bool {
        let Some(live) = self.live.table(POLICY_TABLE).and_then(|it| it.set(&wanted.name)) else {
            return false;
        };
        let ours = Vec::from_iter(live.our_members().iter().filter_map(Element::span));
        let [have, want] = [ours, wanted.spans()].map(Span::merged);
        let mut changed = if loses { without(&have, &want) } else { without(&want, &have) };
        let waits = |change: &Change| {
            change
                .edits
                .iter()
                .any(|it| matches!(it, Edit::AddMembers(set) if set.name == wanted.name))
        };
        if !loses && starts.iter().any(|(_, behind)| !behind.iter().any(waits)) {
            return true;
        }
        for (start, _) in starts {
            let absent = without(&changed, &start.version_of(live).spans());
            changed = if loses { absent } else { without(&changed, &absent) };
        }
        changed.is_empty()
    }

    /// Whether a host that followed `commits` needed an approval for something like `item`, which
    /// the commit `until` has not taken back.
    fn stages_like(&self, commits: &Commits, item: &Item, until: &str) -> bool {
        let ends = self.replay.desired_at(&commits.from).zip(self.replay.desired_at(until));
        let stands = |other: &Item| ends.as_ref().is_none_or(|(a, b)| !is_reverted(other, a, b));
        let staged = self.replay.staged(commits);
        staged.is_none_or(|all| all.iter().any(|it| self.are_alike(it, item) && stands(it)))
    }

    /// The last commit within `gap` that needs an approval for something like `item`, or else the
    /// whole gap, if its commits cannot be told one by one.
    fn missing_within(&self, item: &Item, gap: Commits) -> Option<Commits> {
        let way = self.replay.way_back(&gap.to, Some(&gap.from));
        if way.has_arrived {
            return self
                .replay
                .steps(&way)
                .find(|commits| self.stages_like(commits, item, &gap.to));
        }
        // What came and went within the gap is unknown. Only a closing is held to the reviews later.
        (self.stages_like(&gap, item, &gap.to) || !self.effect(item).opens.is_empty())
            .then_some(gap)
    }

    /// Follows `item` back from the commit `last` to where it began. That fails if a commit on the
    /// way lacks its approval, and gives `None` if the beginning is not found.
    fn look_back(
        &self,
        item: &Item,
        last: &str,
        starts: &[Start<'_>],
    ) -> Option<Result<(), Missing>> {
        let mut missing = None;
        let way = self.replay.way_back(last, None);
        for commits in self.replay.steps(&way) {
            let desired = self.replay.desired_at(&commits.from)?;
            let mut known = self.earlier.borrow_mut();
            let behind =
                known.entry(commits.from.clone()).or_insert_with(|| self.waiting_at(&desired));
            let behind = behind.as_deref()?;
            let is_approved = self.steps.iter().any(|link| link.step.commits == commits);
            missing = missing.or_else(|| {
                (!is_approved && self.stages_like(&commits, item, last)).then_some(commits)
            });
            if self.came_after(item, &[starts, &[(&desired, behind)]].concat()) {
                return Some(missing.map_or(Ok(()), |commits| Err(Missing::Step(commits))));
            }
        }
        None
    }
}

impl Missing {
    /// The command that it offers makes an approval for no more than hosts with these `labels`.
    fn for_item(&self, item: &Item, labels: &Labels) -> String {
        let rule = item.line.name.as_deref().unwrap_or_default();
        match self {
            Self::Step(commits @ Commits { from, to }) => {
                let word = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
                let flag = |(label, value): (&String, &String)| {
                    format!(" --label {}={}", word(label), word(value))
                };
                let labels = String::from_iter(labels.iter().map(flag));
                format!(
                    "`{rule}` also needs an approval for {commits}; in the folder of the rules, `fwagent diff {from:.12} {to:.12} --print-approval{labels}` makes one"
                )
            }
            Self::Before(commit) => {
                format!("`{rule}` also needs an approval for a change up to commit {commit:.7}")
            }
        }
    }
}

fn without(spans: &[Span], cover: &[Span]) -> Vec<Span> {
    spans.iter().flat_map(|span| span.without(cover)).collect()
}
