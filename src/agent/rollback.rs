//! Going back to a snapshot. It needs no git, network or valid config.

use super::AgentError;
use super::commit::Commit;
use super::report::Report;
use super::session::Session;
use crate::plan::{Desired, Id, changed_sets, differs_in_policy, gained, hand_edits, roll_back};
use crate::ruleset::Ruleset;
use crate::store::{Entry, Hold, HoldKind, Occasion, Snapshot, StoreError};

/// How much of what has happened since a snapshot is taken back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// Updates of feeds stay, and so does each `revoke`.
    Apply,
    /// A probe cannot tell which of the two it fails by.
    ApplyAndFeeds,
    Everything,
}

impl Session<'_> {
    pub fn roll_back(
        mut self,
        to: Option<&str>,
        exact: bool,
        pins: &Desired,
    ) -> Result<Report, AgentError> {
        let snapshots = self.agent.store.snapshots.list();
        let overdue = self.overdue();
        let dry_run = if self.is_dry { " --dry-run" } else { "" };
        if self.is_disabled() && to.is_none() && overdue.is_none() {
            return self.enable(snapshots.iter().flatten().next(), exact, pins);
        }
        if self.seen.is_none()
            && !self.observed.live.tables.is_empty()
            && !snapshots.is_empty()
            && !exact
        {
            let target = to.map_or(String::new(), |id| format!(" --to {}", id.escape_debug()));
            return Err(AgentError::Refused(format!(
                "the record of which rules were added by hand is lost, so all of them would stay; `{}` restores the snapshot alone",
                self.agent.setup.command(&format!("rollback --exact{target}{dry_run}"))
            )));
        }
        let (id, mut extent) = match (to, &overdue) {
            (Some(id), _) => (id.to_owned(), Extent::Everything),
            (None, Some(unconfirmed)) => (unconfirmed.clone(), Extent::Apply),
            (None, None) => (last_apply(&snapshots)?, Extent::Apply),
        };
        let (mut snapshot, mut ruleset) = self.agent.store.snapshots.load(&id)?;
        if let Some(unconfirmed) =
            overdue.filter(|before| snapshot.id == *before || snapshot.is_later_than(before))
        {
            self.report
                .notes
                .push("A change was not confirmed in time, so this goes back to before it.".into());
            if snapshot.id != unconfirmed {
                ((snapshot, ruleset), extent) =
                    (self.agent.store.snapshots.load(&unconfirmed)?, Extent::Apply);
            }
        }
        let has_deadline = |session: &Self| {
            session.state.probation.as_ref().is_some_and(|probation| probation.confirm_by.is_some())
        };
        let had_deadline = has_deadline(&self);
        let hold =
            self.new_hold(HoldKind::Rollback, format!("rollback to snapshot {}", snapshot.id));
        let changed = self.restore_tables(&ruleset, Some(&snapshot), extent, exact, pins, hold)?;

        // The unconfirmed change would come back with no deadline.
        if had_deadline && !has_deadline(&self) {
            self.offer_no_undo();
        }

        let what = format!("snapshot {} ({})", snapshot.id, snapshot.reason);
        self.report.notes.push(match (changed, self.is_dry) {
            (false, _) => format!("The rules are already at {what}."),
            (true, false) => format!("Rolled back to {what}."),
            (true, true) => format!("This would roll back to {what}, and hold the host."),
        });
        let differ = || changed_sets(&self.observed.base, &crate::layout::up(ruleset.clone()).0);
        if extent == Extent::Apply
            && snapshot.updates_feeds
            && differ().iter().any(|set| snapshot.feeds.contains(set))
        {
            let all = self.agent.setup.command(&format!("rollback --to {}{dry_run}", snapshot.id));
            self.report.notes.push("That change also updated a feed, whose members stay.".into());
            self.report.hints.push(format!("Feeds back too:   {all}"));
        }
        let is_earlier = |other: &&Snapshot| {
            other.occasion == Occasion::Apply && snapshot.is_later_than(&other.id)
        };
        let further = snapshots.iter().flatten().find(is_earlier).map(|earlier| {
            self.agent.setup.command(&format!("rollback --to {}{dry_run}", earlier.id))
        });
        self.report.hints.extend(further.map(|command| format!("Go further back:  {command}")));
        let undo = if changed && !self.is_dry { self.undo_command() } else { None };
        self.report.hints.extend(undo.map(|command| format!("Undo this:        {command}")));
        Ok(self.close(|_| false))
    }

    /// Brings back the tables that `disable` removed.
    fn enable(
        mut self,
        newest: Option<&Snapshot>,
        exact: bool,
        pins: &Desired,
    ) -> Result<Report, AgentError> {
        let before = self.observed.layout.down(&self.observed.base);
        let snapshot = newest.filter(|newest| newest.occasion == Occasion::Disable);
        let hold = self.new_hold(HoldKind::Rollback, "rollback of `disable`".into());
        self.restore_tables(&before, snapshot, Extent::Everything, exact, pins, hold)?;
        // No snapshot is of a host without tables, so none undoes this.
        self.offer_no_undo();
        let tense = if self.is_dry { "would come" } else { "are" };
        self.report.notes.push(format!("Both tables {tense} back, as they were before `disable`."));
        Ok(self.close(|_| false))
    }

    fn offer_no_undo(&mut self) {
        self.state.last_change.iter_mut().for_each(|change| change.snapshot = None);
    }

    /// The command that undoes the last change and nothing else, if there is one.
    pub fn undo_command(&self) -> Option<String> {
        let change = self.state.last_change.as_ref()?;
        let snapshots = self.agent.store.snapshots.list();
        let saved =
            snapshots.iter().flatten().find(|saved| Some(&saved.id) == change.snapshot.as_ref());
        let arguments = match (change.event.as_str(), saved) {
            ("disable", _) if self.is_disabled() => "rollback".into(),
            ("allow" | "block", _) => return self.revoke_command(&change.items),
            // A plain rollback would leave the part of the change that updated a feed.
            ("apply", Some(saved))
                if !saved.updates_feeds
                    && last_apply(&snapshots).is_ok_and(|id| id == saved.id) =>
            {
                "rollback".into()
            }
            // Going back to a snapshot by its id would take a later update of a feed with it.
            ("apply" | "rollback", Some(saved)) if self.state.last_feed_update.is_none() => {
                format!("rollback --to {}", saved.id)
            }
            _ => return None,
        };
        Some(self.agent.setup.command(&arguments))
    }

    /// The feeds that a plain rollback to `snapshot` leaves alone, and the hand edits that any takes out.
    fn particulars_of(&self, snapshot: &Snapshot) -> (Vec<String>, Vec<Id>) {
        let all: Vec<_> = self.agent.store.snapshots.list().into_iter().flatten().collect();
        if all.iter().all(|later| later.restored.as_ref() != Some(&snapshot.id)) {
            // Later applies are undone with it, and so is what they did to a feed's members.
            let mut feeds = snapshot.feeds.clone();
            for later in all.iter().filter(|later| {
                later.occasion == Occasion::Apply && later.is_later_than(&snapshot.id)
            }) {
                feeds.retain(|feed| later.feeds.contains(feed));
            }
            return (feeds, snapshot.revived.clone());
        }
        // Its change has been undone already, so whatever feeds and people did since is no part of it.
        let feeds = match &self.agent.config {
            Ok(config) => config.feeds.iter().map(ToString::to_string).collect(),
            Err(_) => all.into_iter().flat_map(|snapshot| snapshot.feeds).collect(),
        };
        (feeds, Vec::new())
    }

    /// Commits `ruleset` and sets `hold`. Says whether any rule changed.
    pub(super) fn restore_tables(
        &mut self,
        ruleset: &Ruleset,
        snapshot: Option<&Snapshot>,
        extent: Extent,
        exact: bool,
        pins: &Desired,
        mut hold: Hold,
    ) -> Result<bool, AgentError> {
        let current = self.repaired(pins)?;
        let (mut ruleset, saved) = crate::layout::up(ruleset.clone());
        let layout = self.observed.layout.rolled_back_to(&saved);
        if extent != Extent::Everything {
            ruleset = hand_edits::without(&ruleset, &self.state.revoked);
        }
        let (mut feeds, revived) =
            snapshot.map(|snapshot| self.particulars_of(snapshot)).unwrap_or_default();
        feeds.retain(|_| extent == Extent::Apply);
        let next = roll_back(&hand_edits::without(&current, &revived), &ruleset, exact, &feeds);

        let (added, removed) = (gained(&current, &next), gained(&next, &current));
        let kept = hand_edits::gained(&ruleset, &next);
        self.report.kept = kept.into_iter().map(|(_, line)| line).collect();
        // An undo of only hand edits or pins leaves the source in step, which must not end its hold unseen.
        hold.needs_resume |= hold.kind == HoldKind::Undo && !differs_in_policy(&current, &next);
        hold.sets.extend(changed_sets(&current, &next));

        let event = if hold.kind == HoldKind::Undo { "undo" } else { "rollback" };
        let commit = snapshot.and_then(|snapshot| snapshot.commit.clone());
        let entry = Entry::new(event, self.by, &hold.reason).with_lines(&added, &removed);
        // A snapshot from after an unconfirmed change has that change in it.
        let probation = self.state.probation.clone().filter(|probation| {
            snapshot.is_none_or(|snapshot| snapshot.is_later_than(&probation.snapshot))
        });
        let rollback = Commit {
            restored: snapshot.map(|snapshot| snapshot.id.clone()),
            hand_edits: hand_edits::gained(&current, &next).into_iter().map(|(id, _)| id).collect(),
            probation,
            ..Commit::new(
                next,
                Occasion::Rollback,
                Entry { commit: commit.clone(), ..entry },
                layout,
            )
        };
        let changed = self.commit_and_hold(rollback, hold)?;
        self.recheck_drift(pins);
        (self.report.additions, self.report.removed) = (added, removed);
        if snapshot.is_some() {
            self.state.commit = commit;
        }
        self.report.commit.clone_from(&self.state.commit);
        Ok(changed)
    }
}

/// The snapshot from before the last apply. After a rollback, that is the one it went to.
fn last_apply(newest_first: &[Result<Snapshot, StoreError>]) -> Result<String, AgentError> {
    for snapshot in newest_first {
        let snapshot = snapshot.as_ref().map_err(|damage| {
            AgentError::Refused(format!("{damage}; choose another with `fwagent rollback --to ID`"))
        })?;
        if let Some(id) = snapshot.rollback_target() {
            return Ok(id.clone());
        }
    }
    Err(AgentError::Refused(
        "there is no apply to roll back; `fwagent disable` removes both tables".into(),
    ))
}
