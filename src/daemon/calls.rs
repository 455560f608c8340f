//! Carrying out the commands that come through the control socket.

use super::Daemon;
use super::control::{Call, Caller};
use super::scheduler::{Event, MOST_WAITING};
use crate::agent::{Aftermath, Report};
use crate::plan::{Needs, Request, Wanted};

pub type Client = (Call, Caller);

/// Reports that have yet to reach their clients.
#[derive(Default)]
pub struct Waiting {
    /// The last pass that spent approvals unasked, with their files. The daemon acts on a file as soon
    /// as it sees it, which may be before `approve` has asked it to.
    unasked: Option<(Vec<String>, Report)>,
    /// The clients whose change is on probation, each with its report.
    for_verdict: Vec<(Caller, Report)>,
}

impl Waiting {
    pub fn remember_unasked(&mut self, report: Report, aftermath: Aftermath) {
        if !aftermath.spent.is_empty() && !aftermath.has_failed {
            self.unasked = Some((aftermath.spent, report));
        }
    }
}

impl Daemon {
    pub(super) fn take_call(&mut self, call: Call, caller: Caller) {
        let needs = call.request.needs();
        // A command run alone would see an edited config, so one run here does too.
        if let Some(problem) = self.reload().err().filter(|_| needs != Needs::Nothing) {
            // The warnings would only say the same again.
            return self.inputs.server.answer(caller, &call.turned_away(problem));
        }
        self.scheduler.make_room(needs, |(_, caller)| caller.has_left());
        self.handle(Event::Called((call, caller), needs));
    }

    pub(super) fn serve(&mut self, (call, caller): Client, wanted: &Wanted) {
        let (mut report, aftermath) = self.pass(&call.request, wanted, Some(&call.by));
        let mut has_changed = aftermath.has_changed;
        // The report of an undo says all that became of the change.
        if let Request::Apply { file: Some(file) } = &call.request
            && !aftermath.has_undone
            && let Some((_, earlier)) =
                self.waiting.unasked.take_if(|(spent, _)| spent.contains(file))
        {
            (report, has_changed) = (report.following(earlier), true);
        }
        let waiting = &mut self.waiting.for_verdict;
        waiting.retain(|(caller, _)| !caller.has_left());
        if has_changed && !aftermath.probes.is_empty() && waiting.len() < MOST_WAITING {
            waiting.push((caller, report))
        } else {
            self.answer(caller, report)
        }
    }

    /// Tells the clients whose change was on probation how that ended, and any that has yet to ask.
    pub(super) fn announce(&mut self, verdict: &Report) {
        let unasked = self.waiting.unasked.take();
        self.waiting.unasked = unasked.map(|(spent, applied)| (spent, applied.judged(verdict)));
        for (caller, applied) in std::mem::take(&mut self.waiting.for_verdict) {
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
        for (call, caller) in self.scheduler.dismiss() {
            self.answer(caller, call.turned_away("the daemon stopped first; run this again"));
        }
        for (caller, applied) in std::mem::take(&mut self.waiting.for_verdict) {
            let why = "the daemon stopped before the probes had judged the change; the next sync runs them";
            self.answer(caller, Report { error: Some(why.into()), ..applied });
        }
    }
}
