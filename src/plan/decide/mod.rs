//! From all that was observed, the source and a request, to the steps of one pass.

mod apply;
mod commit;
mod decision;
mod emergency;
mod expiry;
mod findings;
mod holds;
mod networks;
mod observed;
mod probation;
mod recovery;
mod request;
mod rollback;
mod rulings;
mod sync;

#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use commit::{Commit, Write, follow_names};
pub use decision::{
    Attempt, Cut, Decision, Ending, Host, Operation, Recovered, Review, Step, Summary,
};
pub use observed::{
    Cause, Failure, Fetch, Observed, Pending, Records, Runner, Settings, Shortfall, Snapshots,
    Wanted,
};
pub use probation::FETCH_PROBE;
pub use recovery::{has_landed, owned_tables};
pub use request::{CommandLine, Invocation, Needs, ProbeResults, Request};
pub use rulings::{ApprovalReport, ApprovalState};

use super::records::{Entry, Event, Hold, State};
use super::{Alerts, Desired, Observation, Plan, Seen, Unattended};
use crate::ruleset::Cache;
use commit::{Authority, Proposal};
use observed::UsableSnapshots;

/// Decides what a pass does. The same arguments always give the same decision.
pub fn decide(observed: &Observed, wanted: &Wanted, asked: &Invocation<'_>) -> Decision {
    let mut draft = recovery::recover(observed, &wanted.desired, asked);
    let result = match asked.request {
        Request::Plan | Request::Status => sync::look(&mut draft, wanted),
        Request::Sync { .. } | Request::Apply { .. } => sync::sync(&mut draft, wanted),
        Request::Resume { dry_run } => {
            holds::end(&mut draft, "ended by hand");
            if *dry_run { sync::look(&mut draft, wanted) } else { sync::sync(&mut draft, wanted) }
        }
        Request::Rollback { to, exact, dry_run } => {
            rollback::roll_back(&mut draft, to.as_deref(), *exact, *dry_run)
        }
        Request::Confirm => probation::confirm(&mut draft),
        Request::Verify(results) => probation::verify(&mut draft, results),
        Request::Hold { reason } => holds::hold(&mut draft, reason.as_deref()),
        Request::Disable => holds::disable(&mut draft),
        Request::Restore => recovery::restore(&mut draft),
        Request::Emergency { action, flags, reason } => {
            emergency::add(&mut draft, *action, flags, reason.as_deref())
        }
        Request::Revoke { items, reason } => {
            emergency::revoke(&mut draft, items, reason.as_deref())
        }
    };
    draft.finish(result)
}

/// A decision in the making. The functions that add to it fail with the message for the user.
struct Draft<'a> {
    observed: &'a Observed,
    asked: &'a Invocation<'a>,
    /// The last seen tables, once any interrupted commit has been accounted for.
    seen: Option<Cow<'a, Seen>>,
    snapshots: UsableSnapshots<'a>,
    state: State,
    hold: Option<Hold>,
    tables: Observation,
    /// What has been taken out of `tables`, and is still in the kernel.
    ended: expiry::Ended,
    alerts: Alerts,
    steps: Vec<Step>,
    summary: Summary,
}

impl Draft<'_> {
    fn finish(self, result: Result<(), String>) -> Decision {
        let Self {
            observed, asked, state, mut hold, tables, mut alerts, mut steps, summary, ..
        } = self;
        let mut ending = Ending::Record;
        if asked.request.is_dry() {
            steps.retain(|step| matches!(step, Step::SaveLedger(_) | Step::Monitor { .. }));
            (hold, ending) = (observed.records.hold.clone(), Ending::Forget);
        }
        alerts.follow_hold(&state, hold.as_ref());
        let ending = result.map_or_else(Ending::Refuse, |()| ending);
        Decision { steps, ending, host: Host { state, hold, tables, alerts }, summary }
    }

    fn is_disabled(&self) -> bool {
        self.hold.as_ref().is_some_and(Hold::is_disabled)
    }

    /// [What is left to try](Observed::next_try) of `attempt`, or else why it has failed.
    fn next_try(&self, attempt: Attempt) -> Result<Attempt, String> {
        self.observed.next_try(attempt).map_err(|failure| failure.message.clone())
    }

    /// The plan that puts right only the pins and what was lost. Every rescue starts from it.
    fn repairs(&self) -> Result<Plan, String> {
        let pins = Desired::new(None, self.observed.pins());
        Plan::new(&self.tables.base, &pins, Unattended::PinsOnly, &Cache::default())
            .map_err(|error| error.to_string())
    }

    fn entry(&self, event: Event, message: impl Into<String>) -> Entry {
        Entry::new(event, self.asked.by, self.observed.now, message)
    }

    fn log(&mut self, event: Event, message: impl Into<String>) {
        self.steps.push(Step::Log(self.entry(event, message)));
    }

    fn note(&mut self, note: impl Into<String>) {
        self.summary.notes.push(note.into());
    }

    /// A whole command line that a person can paste.
    fn command(&self, arguments: &str) -> String {
        self.asked.command_line.of(arguments)
    }
}
