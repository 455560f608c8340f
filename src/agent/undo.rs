//! Keeping or undoing an apply that is on probation, by its probes or its deadline.

use super::AgentError;
use super::probes::Results;
use super::report::{Effect, Report};
use super::rollback::Extent;
use super::session::Session;
use crate::plan::Desired;
use crate::store::{Entry, Hold, HoldKind, Probation};

impl Session<'_> {
    /// Undoes an unconfirmed change whose time is up.
    pub fn enforce_deadline(&mut self, pins: &Desired) -> Result<(), AgentError> {
        if self.overdue().is_none() || self.is_dry || self.is_disabled() {
            return Ok(());
        }
        self.undo(pins, Extent::Apply, "the change was not confirmed in time")
    }

    /// The snapshot from before a change whose time to be confirmed is up.
    pub(super) fn overdue(&self) -> Option<String> {
        let probation = self.state.probation.as_ref()?;
        (probation.confirm_by? <= self.now).then(|| probation.snapshot.clone())
    }

    /// Keeps or undoes the last apply, given how the probes did after it.
    pub fn conclude(mut self, results: &Results, pins: &Desired) -> Result<Report, AgentError> {
        let is_disabled = self.is_disabled();
        let Some(probation) = self.state.probation.as_mut().filter(|_| !is_disabled) else {
            return Ok(self.close(|_| false));
        };
        let on_trial = std::mem::take(&mut probation.probes);
        let failure = results
            .iter()
            .filter(|(name, _)| on_trial.contains(*name))
            .find_map(|(name, result)| Some((name.escape_debug(), result.as_ref().err()?)));
        match failure {
            Some((name, why)) => {
                let why = format!(
                    "the probe \"{name}\" passed before the change and fails after it ({why})"
                );
                self.undo(pins, Extent::ApplyAndFeeds, &why)?;
            }
            None => drop(self.state.probation.take_if(|probation| probation.confirm_by.is_none())),
        }
        Ok(self.close(|_| false))
    }

    pub fn confirm(mut self, pins: &Desired) -> Result<Report, AgentError> {
        self.enforce_deadline(pins)?;
        if self.report.error.is_some() {
            return Ok(self.close(|_| false));
        }
        let Some(waiting) =
            self.state.probation.take_if(|probation| probation.confirm_by.is_some())
        else {
            return Err(AgentError::Refused("no change is waiting to be confirmed".into()));
        };
        if self.is_disabled() {
            let why = "the host is disabled, so a login shows nothing about the change; `fwagent rollback` loads it again";
            return Err(AgentError::Refused(why.into()));
        }
        let confirmed = Probation { confirm_by: None, ..waiting.clone() };
        self.state.probation = Some(confirmed).filter(|probation| !probation.probes.is_empty());
        if let Err(error) = self.save_state() {
            // A daemon would go on from memory, and so keep a change that was not confirmed on disk.
            self.state.probation = Some(waiting);
            let _ = self.save_state();
            return Err(error.into());
        }
        self.log(Entry::new("confirm", self.by, "the last change is confirmed"));
        self.report.notes.push("Confirmed. The change stays.".into());
        Ok(self.close(|_| false))
    }

    fn undo(&mut self, pins: &Desired, extent: Extent, why: &str) -> Result<(), AgentError> {
        let Some(probation) = self.state.probation.clone() else { return Ok(()) };
        let hold = match self.agent.store.snapshots.load(&probation.snapshot) {
            Ok((snapshot, ruleset)) => {
                let hold = self.new_hold(HoldKind::Undo, format!("{why}, so it was undone"));
                self.restore_tables(&ruleset, Some(&snapshot), extent, false, pins, hold.clone())?;
                self.agent.effects.insert(Effect::Undone);
                hold
            }
            Err(error) => {
                let reason = format!("{why}, and it cannot be undone: {error}");
                let hold = Hold { needs_resume: true, ..self.new_hold(HoldKind::Undo, reason) };
                self.state.probation = None;
                self.set_hold(hold.clone())?;
                hold
            }
        };
        self.report.error = Some(hold.reason);
        Ok(())
    }
}
