//! `hold`, `disable` and `restore`. None needs git, the network or a valid config.

use super::AgentError;
use super::commit::Commit;
use super::report::{Effect, Report};
use super::session::Session;
use crate::kernel::KernelError;
use crate::plan::{Desired, Plan, Unattended};
use crate::ruleset::{Cache, Ruleset};
use crate::store::{Entry, Hold, HoldKind, Occasion};

impl Session<'_> {
    pub fn hold_by_hand(mut self, reason: Option<&str>) -> Result<Report, AgentError> {
        let reason =
            reason.map_or("no reason was given".into(), |reason| reason.escape_debug().to_string());
        let hold = match self.hold.clone().filter(|_| self.is_disabled()) {
            Some(disabled) => {
                let note = "The host stays disabled. After a `rollback` it is held until `resume`.";
                self.report.notes.push(note.into());
                Hold { needs_resume: true, ..disabled }
            }
            None => self.new_hold(HoldKind::Manual, reason.clone()),
        };
        self.set_hold(hold)?;
        self.log(Entry::new("hold", self.by, reason));
        Ok(self.close(|_| false))
    }

    /// A change that has yet to be confirmed comes back with the tables, so its deadline stays.
    pub fn disable(mut self) -> Result<Report, AgentError> {
        if !self.is_disabled() && !self.observed.live.tables.is_empty() {
            let layout = self.observed.layout.counting_like(&Default::default());
            let saved = self.agent.store.save_seen(&layout.down(&self.observed.base));
            self.tolerate(saved);
        }
        self.seen = None;
        let entry = Entry::new("disable", self.by, "removing both tables");
        let commit = Commit::new(Ruleset::default(), Occasion::Disable, entry, Default::default());
        self.commit_and_hold(
            Commit { probation: self.state.probation.clone(), ..commit },
            self.new_hold(HoldKind::Disabled, "both tables are removed".into()),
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
                        "the last seen state is lost or damaged; `{}` loads the source, and `{}` the newest snapshot",
                        self.agent.setup.command("sync"),
                        self.agent.setup.command(&format!("rollback --to {}", newest.id)),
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
            let next = self.repaired(pins)?;
            let commit = Commit::new(
                next,
                Occasion::Repair,
                Entry::new("restore", self.by, "a restore of the last seen state"),
                self.observed.layout.clone(),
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

    /// The host's tables with only `pins` and what was lost put right, which is where a rescue starts.
    pub(super) fn repaired(&self, pins: &Desired) -> Result<Ruleset, AgentError> {
        Ok(Plan::new(&self.observed.base, pins, Unattended::PinsOnly, &Cache::default())?.next)
    }

    /// The hold comes first, or a crash in between would let the next pass redo the damage.
    pub(super) fn commit_and_hold(
        &mut self,
        commit: Commit,
        hold: Hold,
    ) -> Result<bool, AgentError> {
        let (before, probation) = (self.hold.clone(), commit.probation.clone());
        if hold.kind == HoldKind::Disabled
            || before.as_ref().is_none_or(|old| old.kind != HoldKind::Manual)
        {
            let held = self.set_hold(hold);
            self.tolerate(held);
        }
        let committed = self.commit(commit);
        match &committed {
            Ok(_) => self.state.probation = probation,
            // The commit may have been made, and then only the hold keeps it.
            Err(AgentError::Kernel(KernelError::Unclear)) => {}
            Err(_) => {
                let store = &self.agent.store;
                before.as_ref().map_or_else(|| store.clear_hold(), |old| store.set_hold(old))?;
                self.agent.effects.remove(&Effect::HoldSet);
                self.hold = before;
            }
        }
        committed
    }
}
