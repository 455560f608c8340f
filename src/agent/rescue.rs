//! The commands for a bad day. None needs git, the network or a valid config.

use super::AgentError;
use super::commit::Commit;
use super::probes::Results;
use super::report::Report;
use super::session::Session;
use crate::plan::{
    Desired, Plan, Trials, Unattended, differs_in_policy, gained, hand_edits, roll_back,
};
use crate::ruleset::{Memory, Ruleset};
use crate::store::{Entry, HoldKind, Occasion, Snapshot};

impl Session<'_> {
    pub fn roll_back(
        mut self,
        to: Option<&str>,
        exact: bool,
        pins: &Desired,
    ) -> Result<Report, AgentError> {
        let snapshots: Vec<_> = self.agent.store.snapshots.list();
        if self.is_disabled() && to.is_none() {
            let before = self.observed.trials.added_to(&self.observed.base);
            let snapshot = snapshots
                .iter()
                .flatten()
                .next()
                .filter(|newest| newest.occasion == Occasion::Disable);
            self.restore_tables(
                &before,
                snapshot,
                exact,
                pins,
                HoldKind::Rollback,
                "rollback of `disable`".into(),
            )?;
            self.report.notes.push(format!(
                "Both tables {} back, as they were before `disable`.",
                if self.is_dry { "would come" } else { "are" }
            ));
            return Ok(self.close(|_| false));
        }
        if self.seen.is_none()
            && !self.observed.live.tables.is_empty()
            && !snapshots.is_empty()
            && !exact
        {
            let why = "the record of which rules were added by hand is lost, so all of them would stay; \
                       `fwagent rollback --exact` restores the snapshot alone";
            return Err(AgentError::Refused(why.into()));
        }
        let id = match to {
            Some(id) => id.to_owned(),
            None => last_apply(
                snapshots.iter().map(|snapshot| snapshot.as_ref().map_err(ToString::to_string)),
            )?,
        };
        let (snapshot, ruleset) = self.agent.store.snapshots.load(&id)?;
        let reason = format!("rollback to snapshot {}", snapshot.id);
        let changed = self.restore_tables(
            &ruleset,
            Some(&snapshot),
            exact,
            pins,
            HoldKind::Rollback,
            reason,
        )?;

        let what = format!("snapshot {} ({})", snapshot.id, snapshot.reason);
        self.report.notes.push(match (changed, self.is_dry) {
            (false, _) => format!("The host is already at {what}, so nothing changed."),
            (true, false) => format!("Rolled back to {what}."),
            (true, true) => format!("This would roll back to {what}."),
        });
        let number = |snapshot: &Snapshot| snapshot.id.parse::<u64>().unwrap_or(0);
        let earlier = snapshots
            .iter()
            .flatten()
            .find(|other| other.occasion == Occasion::Apply && number(other) < number(&snapshot));
        self.report.hints.extend(
            earlier
                .map(|earlier| format!("Go further back:  fwagent rollback --to {}", earlier.id)),
        );
        let undo = self
            .state
            .last_change
            .as_ref()
            .and_then(|change| change.snapshot.as_ref())
            .filter(|_| changed && !self.is_dry);
        self.report
            .hints
            .extend(undo.map(|id| format!("Undo this:        fwagent rollback --to {id}")));
        Ok(self.close(|_| false))
    }

    /// Undoes an unconfirmed change whose time is up.
    pub fn enforce_deadline(&mut self, pins: &Desired) -> Result<(), AgentError> {
        let deadline = self.state.probation.as_ref().and_then(|probation| probation.confirm_by);
        if deadline.is_some_and(|deadline| deadline <= self.now)
            && !self.is_dry
            && !self.is_disabled()
        {
            self.undo(pins, "the change was not confirmed in time")?;
        }
        Ok(())
    }

    /// Keeps or undoes the last apply, given how the probes did after it.
    pub fn conclude(mut self, results: &Results, pins: &Desired) -> Result<Report, AgentError> {
        let Some(probation) = &mut self.state.probation else { return Ok(self.close(|_| false)) };
        let on_trial = std::mem::take(&mut probation.probes);
        let failure = results
            .iter()
            .filter(|(name, _)| on_trial.contains(*name))
            .find_map(|(name, result)| Some((name, result.as_ref().err()?)));
        match failure {
            Some((name, why)) => self.undo(
                pins,
                &format!(
                    "the probe \"{}\" passed before the change and fails after it ({why})",
                    name.escape_debug()
                ),
            )?,
            None => drop(self.state.probation.take_if(|probation| probation.confirm_by.is_none())),
        }
        Ok(self.close(|_| false))
    }

    pub fn confirm(mut self, pins: &Desired) -> Result<Report, AgentError> {
        self.enforce_deadline(pins)?;
        if self.report.error.is_none() {
            let waiting =
                self.state.probation.as_mut().and_then(|probation| probation.confirm_by.take());
            waiting.ok_or_else(|| {
                AgentError::Refused("no change is waiting to be confirmed".into())
            })?;
            self.state.probation.take_if(|probation| probation.probes.is_empty());
            self.save_state()?;
            self.log(Entry::new("confirm", self.by, "the last change is confirmed"));
            self.report.notes.push("Confirmed. The change stays.".into());
        }
        Ok(self.close(|_| false))
    }

    pub fn hold_by_hand(mut self, reason: Option<&str>) -> Result<Report, AgentError> {
        if !self.is_disabled() {
            let reason = reason
                .map_or("no reason was given".into(), |reason| reason.escape_debug().to_string());
            self.set_hold(HoldKind::Manual, true, reason.clone())?;
            self.log(Entry::new("hold", self.by, reason));
        }
        Ok(self.close(|_| false))
    }

    pub fn disable(mut self) -> Result<Report, AgentError> {
        if !self.is_disabled() && !self.observed.live.tables.is_empty() {
            let saved = self.agent.store.save_seen(&self.observed.base);
            self.tolerate(saved);
        }
        self.seen = None;
        let entry = Entry::new("disable", self.by, "removing both tables");
        self.commit_and_hold(
            Commit::new(Ruleset::default(), Occasion::Disable, entry, Trials::default()),
            HoldKind::Disabled,
            false,
            "both tables are removed".into(),
        )?;
        self.state.rule_counts.clear();
        Ok(self.close(|_| true))
    }

    /// Loads the last seen tables into a kernel that has lost them.
    pub fn restore(mut self, pins: &Desired) -> Result<Report, AgentError> {
        if self.seen.is_none() {
            match self.agent.store.snapshots.list().into_iter().flatten().next() {
                Some(newest) => {
                    return Err(AgentError::Refused(format!(
                        "the last seen state is lost or damaged; `fwagent sync` loads the source, and \
                         `fwagent rollback --to {}` the newest snapshot",
                        newest.id
                    )));
                }
                None => self
                    .report
                    .notes
                    .push("No state has been saved yet, so there is nothing to restore.".into()),
            }
        } else if !self.is_disabled() {
            self.note_losses();
            self.enforce_deadline(pins)?;
            // Undoing an overdue change is part of the job, and must not fail the boot.
            self.report.warnings.extend(self.report.error.take());
            let next =
                Plan::new(&self.observed.base, pins, Unattended::PinsOnly, &Memory::default())?
                    .next;
            let commit = Commit::new(
                next,
                Occasion::Repair,
                Entry::new("restore", self.by, "a restore of the last seen state"),
                self.observed.trials.clone(),
            );
            self.commit(Commit { probation: self.state.probation.clone(), ..commit })?;
            self.report.notes.push(
                if self.report.changed {
                    "Restored the last seen state."
                } else {
                    "The last seen state is already live."
                }
                .into(),
            );
        }
        Ok(self.close(|_| false))
    }

    fn undo(&mut self, pins: &Desired, why: &str) -> Result<(), AgentError> {
        let Some(probation) = self.state.probation.clone() else { return Ok(()) };
        let reason = format!("{why}, so it was undone");
        match self.agent.store.snapshots.load(&probation.snapshot) {
            Ok((snapshot, ruleset)) => {
                self.restore_tables(
                    &ruleset,
                    Some(&snapshot),
                    false,
                    pins,
                    HoldKind::Undo,
                    reason.clone(),
                )?;
                self.report.error = Some(reason);
            }
            Err(error) => {
                let reason = format!("{why}, and it cannot be undone: {error}");
                self.state.probation = None;
                self.set_hold(HoldKind::Undo, true, reason.clone())?;
                self.report.error = Some(reason);
            }
        }
        Ok(())
    }

    fn restore_tables(
        &mut self,
        ruleset: &Ruleset,
        snapshot: Option<&Snapshot>,
        exact: bool,
        pins: &Desired,
        kind: HoldKind,
        reason: String,
    ) -> Result<bool, AgentError> {
        let current =
            Plan::new(&self.observed.base, pins, Unattended::PinsOnly, &Memory::default())?.next;
        let mut ruleset = ruleset.clone();
        let trials = Trials::take(&mut ruleset);
        let next = roll_back(&current, &ruleset, exact);
        let (added, removed) = (gained(&current, &next), gained(&next, &current));
        let in_snapshot = hand_edits(&ruleset);
        self.report.kept =
            hand_edits(&next).into_iter().filter(|edit| !in_snapshot.contains(edit)).collect();

        // An undo of only hand edits or pins leaves the source in step, which must not end its hold unseen.
        let needs_resume = kind == HoldKind::Undo && !differs_in_policy(&current, &next);
        let event = if kind == HoldKind::Undo { "undo" } else { "rollback" };
        let commit = snapshot.and_then(|snapshot| snapshot.commit.clone());
        let entry = Entry {
            commit: commit.clone(),
            ..Entry::new(event, self.by, &reason).with_lines(&added, &removed)
        };
        let restored = snapshot.map(|snapshot| snapshot.id.clone());
        let changed = self.commit_and_hold(
            Commit { restored, ..Commit::new(next, Occasion::Rollback, entry, trials) },
            kind,
            needs_resume,
            reason,
        )?;
        (self.report.additions, self.report.removed) = (added, removed);
        if snapshot.is_some() {
            self.state.commit = commit;
        }
        self.report.commit.clone_from(&self.state.commit);
        Ok(changed)
    }

    /// The hold comes first, or a crash in between would let the next pass redo the damage.
    fn commit_and_hold(
        &mut self,
        commit: Commit,
        kind: HoldKind,
        needs_resume: bool,
        reason: String,
    ) -> Result<bool, AgentError> {
        let before = self.hold.clone();
        if kind == HoldKind::Disabled
            || before.as_ref().is_none_or(|hold| hold.kind != HoldKind::Manual)
        {
            let held = self.set_hold(kind, needs_resume, reason);
            self.tolerate(held);
        }
        let committed = self.commit(commit);
        match (&committed, before) {
            (Ok(_), _) => self.state.probation = None,
            (Err(_), Some(before)) => self.agent.store.set_hold(&before)?,
            (Err(_), None) => self.agent.store.clear_hold()?,
        }
        committed
    }
}

/// The snapshot from before the last apply. After a rollback, that is the one it went to.
fn last_apply<'a>(
    newest_first: impl Iterator<Item = Result<&'a Snapshot, String>>,
) -> Result<String, AgentError> {
    for snapshot in newest_first {
        let snapshot = snapshot.map_err(|damage| {
            AgentError::Refused(format!("{damage}; choose another with `fwagent rollback --to ID`"))
        })?;
        match (snapshot.occasion, &snapshot.restored) {
            (Occasion::Apply, _) => return Ok(snapshot.id.clone()),
            (Occasion::Rollback, Some(restored)) => return Ok(restored.clone()),
            _ => {}
        }
    }
    Err(AgentError::Refused(
        "there is no apply to roll back; `fwagent disable` removes both tables".into(),
    ))
}
