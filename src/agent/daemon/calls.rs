//! Carrying out the commands that come through the control socket.

use std::time::Instant;

use super::Daemon;
use super::control::{Call, Caller};
use crate::agent::report::{ApprovalState, Effect};
use crate::agent::{Needs, Report, Request, Wanted};

/// How many clients may wait for the same thing. Each of them costs a descriptor.
pub const MOST_WAITING: usize = 32;

pub type Client = (Call, Caller);

impl Daemon {
    pub(super) fn take_call(&mut self, call: Call, caller: Caller) {
        // A command run alone would see an edited config, so one run here does too.
        let reloaded = self.reload();
        match (call.request.needs(), reloaded) {
            (Needs::Nothing, _) => {
                self.serve((call, caller), &Wanted::pins_only(Some(&self.config)))
            }
            (_, Ok(())) => self.pull_for((call, caller)),
            // The warnings would only say the same again.
            (_, Err(problem)) => self.inputs.server.answer(caller, &call.turned_away(problem)),
        }
    }

    pub(super) fn serve(&mut self, (call, caller): Client, wanted: &Wanted) {
        let mut report = self.execute(&call.request, wanted, &call.by);
        // The report of an undo says all that became of the change.
        if let Request::Apply { file: Some(file) } = &call.request
            && !report.effects.contains(&Effect::Undone)
        {
            // The daemon saw the file arrive, and may have acted on it before it was asked to.
            let spent_it = |earlier: &mut Report| {
                earlier.approvals.iter().any(|approval| {
                    approval.file == *file && approval.state == ApprovalState::Spent
                })
            };
            if let Some(earlier) = self.last_unasked_change.take_if(spent_it) {
                report = report.following(earlier);
            }
        }
        if call.request.needs() == Needs::Nothing {
            self.next_pass = Instant::now();
        }
        self.awaiting_verdict.retain(|(caller, _)| !caller.has_left());
        if report.verifying && report.changed && self.awaiting_verdict.len() < MOST_WAITING {
            self.awaiting_verdict.push((caller, report))
        } else {
            self.answer(caller, report)
        }
    }

    /// Tells the clients whose change was on trial how that ended, and any that has yet to ask.
    pub(super) fn announce(&mut self, verdict: &Report) {
        self.last_unasked_change =
            self.last_unasked_change.take().map(|applied| applied.judged(verdict));
        for (caller, applied) in std::mem::take(&mut self.awaiting_verdict) {
            self.answer(caller, applied.judged(verdict));
        }
    }

    pub(super) fn answer(&mut self, caller: Caller, mut report: Report) {
        self.update_warnings();
        report.warnings.extend_from_slice(self.warnings.current());
        if !caller.has_left() {
            self.agent.notifier.show_undelivered(&mut report);
        }
        self.inputs.server.answer(caller, &report);
    }

    /// Tells those who still wait that the daemon is stopping.
    pub(super) fn dismiss_clients(&mut self) {
        for (call, caller) in self.pulls.dismiss() {
            self.answer(caller, call.turned_away("the daemon stopped first; run this again"));
        }
        for (caller, applied) in std::mem::take(&mut self.awaiting_verdict) {
            let why = "the daemon stopped before the probes had judged the change; the next sync runs them";
            self.answer(caller, Report { error: Some(why.into()), ..applied });
        }
    }
}
