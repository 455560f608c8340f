//! One pass: observe, decide, execute, report.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::execute::{Executor, Interruption, Outcome};
use super::report::Effect;
use super::{Agent, AgentError, Report, host_name};
use crate::input::match_from_flags;
use crate::kernel::KernelError;
use crate::plan::{self, Invocation, Request, Wanted};
use crate::progress;

/// How often a pass is begun, if others keep changing our tables under it.
const ATTEMPTS: usize = 8;

/// What a pass means for whatever is done next. The report is for people only.
#[derive(Clone, Debug, Default)]
pub struct Aftermath {
    /// Whether the pass stopped before its end. It then says nothing about the host.
    pub is_aborted: bool,
    pub has_failed: bool,
    pub has_changed: bool,
    /// Whether it has undone an apply that was on probation.
    pub has_undone: bool,
    /// The approval files that it has spent.
    pub spent: Vec<String>,
    /// The probes that have yet to pass after the last change.
    pub probes: BTreeSet<String>,
    pub confirm_by: Option<Timestamp>,
    /// When the next rule ends.
    pub next_end: Option<Timestamp>,
    /// How often the names of the rules are to be looked up, if they have any.
    pub lookup_pause: Option<Duration>,
}

impl Agent {
    fn pass(
        &mut self,
        asked: &Invocation<'_>,
        wanted: &Wanted,
        effects: &mut BTreeSet<Effect>,
    ) -> Result<(Report, Aftermath), AgentError> {
        let (mut observed, _lock) = self.observe(asked.request, wanted)?;
        self.resolve(&mut observed, asked.request);
        let mut harvest = self.harvest(&mut observed, wanted);
        let mut executor = Executor::new(self, asked.request, &observed, effects);
        let mut outcome = loop {
            progress::step("planning");
            let decision = plan::decide(&observed, wanted, asked);
            // A rule that moves takes its count along, so the pass starts again with current ones.
            if observed.has_old_counters && decision.moves_rules() {
                return Err(KernelError::Stale.into());
            }
            match executor.execute(decision) {
                Ok(outcome) => break outcome,
                Err(Interruption::Failed(failure)) => observed.failures.push(failure),
                Err(Interruption::Abort(error)) => return Err(error),
            }
        };
        self.settle_harvest(&mut harvest, &observed, &mut outcome);
        self.settle_resolved(asked.request, &mut outcome);
        self.recent.iter_mut().for_each(|recent| recent.desired = Some(wanted.desired.clone()));
        let report = self.report(asked.request, &observed, &outcome, &harvest, effects);
        Ok((report, Aftermath { lookup_pause: self.resolved.pause(), ..Aftermath::of(outcome) }))
    }

    /// Makes a pass, and makes it again if what it observed goes stale before its commit.
    pub fn run(&mut self, request: &Request, wanted: &Wanted, by: &str) -> (Report, Aftermath) {
        let asked = self.invocation(request, by);
        let (mut effects, mut retries) = (BTreeSet::new(), 1..ATTEMPTS);
        let (report, aftermath) = loop {
            match self.pass(&asked, wanted, &mut effects) {
                Ok(finished) => break finished,
                Err(AgentError::Kernel(KernelError::Stale | KernelError::Unclear))
                    if retries.next().is_some() => {}
                Err(error) => break self.aborted(error),
            }
        };
        let has_changed =
            effects.contains(&Effect::Repaired) || effects.contains(&Effect::RulesChanged);
        let has_undone = effects.contains(&Effect::Undone);
        let report = Report { changed: report.changed || has_changed, effects, ..report };
        (report, Aftermath { has_changed, has_undone, ..aftermath })
    }

    pub(super) fn invocation<'a>(&self, request: &'a Request, by: &'a str) -> Invocation<'a> {
        Invocation {
            request,
            by,
            command_line: self.setup.command_line(),
            parse_match: |flags, sets| {
                let flags = flags.iter().map(|(key, value)| (key.as_str(), value.clone()));
                match_from_flags(&Vec::from_iter(flags), sets).map_err(|it| it.to_string())
            },
        }
    }

    fn aborted(&self, error: AgentError) -> (Report, Aftermath) {
        let (host, hold) = (host_name(self.config.as_deref().ok()), self.store.hold());
        let report = Report { host, held: hold.is_some(), hold, ..Report::failure(error) };
        (report, Aftermath { is_aborted: true, has_failed: true, ..Aftermath::default() })
    }
}

impl Aftermath {
    fn of(Outcome { host, summary, is_recorded, .. }: Outcome) -> Self {
        Self {
            has_failed: summary.error.is_some(),
            spent: summary.spent,
            probes: host.probes_due().filter(|_| is_recorded).cloned().unwrap_or_default(),
            confirm_by: host.state.deadline(),
            next_end: host.tables.base.first_end(),
            ..Self::default()
        }
    }
}
