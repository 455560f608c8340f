//! Acting on the host: one pass, rollback, alerts, and the daemon that drives them.

mod alerts;
mod approvals;
pub mod checks;
mod commit;
mod connections;
pub mod daemon;
mod emergency;
pub mod evidence;
pub mod explain;
mod feeds;
mod findings;
mod heap;
mod http;
mod notify;
mod pass;
mod pin_watch;
mod probes;
mod recent;
pub mod report;
mod request;
mod rescue;
mod rollback;
mod session;
mod setup;
mod threads;
mod undo;
mod wanted;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use report::Report;
pub use request::{Needs, Request};
pub use setup::Setup;
pub use wanted::{Fetch, Wanted, origin};

use crate::config::{Config, Paths};
use crate::input::Problem;
use crate::kernel::{Kernel, KernelError};
use crate::plan::{Desired, PlanError, check_sets};
use crate::ruleset::Ruleset;
use crate::store::{State, Store, StoreError};
use notify::Notifier;
use report::Effect;
use session::Session;
use threads::both_at_once;

/// How often a turn starts again because someone changed our tables under it.
const ATTEMPTS: usize = 8;
/// How long a single command waits for its alerts to be delivered before it exits.
const LAST_ALERTS: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Config(#[from] Problem),
    #[error(transparent)]
    Kernel(#[from] KernelError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("a rollback could not bring the hand edits back, so they stay: {0}")]
    NoWayBack(KernelError),
    #[error("{0}")]
    Refused(String),
}

pub struct Agent {
    setup: Setup,
    config: Result<Arc<Config>, Problem>,
    paths: Paths,
    store: Store,
    kernel: Kernel,
    notifier: Notifier,

    /// How each probe did when it last ran.
    probes: probes::Results,
    is_daemon: bool,
    /// The daemon's memory of the last turn, if that left the kernel and the disk alike.
    recent: Option<recent::Recent>,
    /// The state, while it cannot be written to disk.
    unsaved: Option<State>,
    /// Whether another tool keeps undoing the daemon's repairs.
    is_fought: bool,
    /// What the turn has done so far, in all its attempts.
    effects: BTreeSet<Effect>,
}

impl Agent {
    pub fn open(setup: &Setup) -> Result<Self, AgentError> {
        let (kernel, config) = (Kernel::open()?, setup.load().map(Arc::new));
        let paths = config.as_ref().map_or_else(|_| setup.paths(), |config| config.paths.clone());
        let valid = config.as_deref().ok();
        Ok(Self {
            store: Store::new(&paths),
            notifier: Notifier::new(host_name(valid), valid.map(|config| &config.alerts), &paths),
            paths,

            probes: probes::Results::new(),
            is_daemon: false,
            recent: None,
            unsaved: None,
            is_fought: false,
            effects: BTreeSet::new(),
            setup: setup.clone(),

            kernel,
            config,
        })
    }

    /// Does all of `request` here and now, with the fetch before it and the probes after it.
    pub fn run_alone(&mut self, request: &Request, by: &str) -> Report {
        let wanted = match (&self.config, request.needs()) {
            (config, Needs::Nothing) => Wanted::pins_only(config.as_deref().ok()),
            (Ok(config), Needs::LastFetched) => Wanted::load(config, Fetch::NotTried, None),
            (Ok(config), Needs::Fetch) => {
                match crate::store::create_private_dir(&config.paths.state) {
                    Ok(()) => Wanted::load(config, Fetch::run(config), None),
                    Err(error) => return Report::failure(error),
                }
            }
            (Err(problem), _) => return Report::failure(problem),
        };
        if matches!(request, Request::Sync { .. }) {
            self.retry_failing_probes();
        }
        let mut report = self.execute(request, &wanted, by);
        if let Some(config) =
            self.config.clone().ok().filter(|_| report.verifying && !request.is_dry())
        {
            let on_trial = self.probes_on_trial();
            let results =
                probes::run(&config, |name| on_trial.iter().any(|probe| probe == name), None);
            report = report.judged(&self.conclude(&results, by));
        }
        self.notifier.flush(LAST_ALERTS);
        self.notifier.finish(&mut report);
        report.warnings.extend(daemon::warnings::of_running_daemon(&self.paths));
        report
    }

    fn execute(&mut self, request: &Request, wanted: &Wanted, by: &str) -> Report {
        let is_read = !matches!(request, Request::Apply { file: None });
        let (desired, usual) = (&wanted.desired, pass::Options { is_read, ..Default::default() });
        let mut report = self.turn(by, desired, request.is_dry(), |mut session| match request {
            Request::Plan => {
                Self::pass(session, wanted, pass::Options { names_overrides: true, ..usual })
            }
            Request::Status => {
                session.report.undo = session.undo_command();
                Self::pass(session, wanted, pass::Options { names_overrides: true, ..usual })
            }
            Request::Apply { .. } => Self::pass(session, wanted, usual),
            Request::Sync { provision, require_commit } => {
                let (provision, require_commit) = (*provision, require_commit.as_deref());
                let options =
                    pass::Options { provision, require_commit, needs_fresh_source: true, ..usual };
                Self::pass(session, wanted, options)
            }
            Request::Resume { .. } => {
                session.report.notes.push(
                    match (&session.hold, session.is_dry) {
                        (None, _) if session.agent.effects.contains(&Effect::HoldEnded) => {
                            "The hold has ended."
                        }
                        (None, _) => "The host was not held.",
                        (Some(_), false) => "The hold has ended.",
                        (Some(_), true) => "This would end the hold.",
                    }
                    .into(),
                );
                if session.hold.is_some() {
                    session.end_hold("ended by hand")?;
                }
                Self::pass(session, wanted, usual)
            }
            Request::Rollback { to, exact, .. } => {
                session.roll_back(to.as_deref(), *exact, desired)
            }
            Request::Confirm => session.confirm(desired),
            Request::Hold { reason } => session.hold_by_hand(reason.as_deref()),
            Request::Restore => session.restore(desired),
            Request::Disable => session.disable(),
            Request::Emergency { action, flags, reason } => {
                session.add_by_hand(*action, flags, reason.as_deref(), desired)
            }
            Request::Revoke { items, reason } => session.revoke(items, reason.as_deref(), desired),
        });
        if matches!(request, Request::Plan | Request::Sync { .. }) {
            let failed = report
                .alerts
                .iter()
                .find(|alert| alert.kind == crate::store::AlertKind::SourceError);
            report.error = report.error.or(failed.map(|alert| alert.message.clone()));
        }
        report
    }

    fn pass(
        mut session: Session<'_>,
        wanted: &Wanted,
        options: pass::Options<'_>,
    ) -> Result<Report, AgentError> {
        let pins = Wanted::pins_only(session.agent.config.as_deref().ok());
        match session.enforce_deadline(&pins.desired) {
            Err(stale @ AgentError::Kernel(KernelError::Stale | KernelError::Unclear)) => {
                return Err(stale);
            }
            Err(error) => session.fail(&error),
            Ok(()) => {}
        }
        let desired = session.with_feeds(wanted.desired.clone());
        let wanted = &Wanted { desired, ..wanted.clone() };
        match check_sets(&session.observed.base, &wanted.desired) {
            Ok(()) => pass::run(session, wanted, options),
            Err(error) => pass::run(
                session,
                &Wanted { desired: pins.desired, error: Some(error.to_string()), ..wanted.clone() },
                options,
            ),
        }
    }

    fn conclude(&mut self, results: &probes::Results, by: &str) -> Report {
        let pins = Wanted::pins_only(self.config.as_deref().ok()).desired;
        self.turn(by, &pins, false, |session| session.conclude(results, &pins))
    }

    /// Our tables as they are, without counting rules, and everyone else's.
    fn all_tables(&mut self, wanted: &Wanted) -> Result<(Ruleset, Ruleset), AgentError> {
        let session = Session::open(self, "", &wanted.desired, true)?;
        let (ours, _) = crate::layout::up(session.observed.live.clone());
        Ok((ours, session.agent.kernel.read_others()?))
    }

    fn probes_on_trial(&self) -> Vec<String> {
        self.store
            .state()
            .ok()
            .flatten()
            .and_then(|state| state.probation)
            .into_iter()
            .flat_map(|probation| probation.probes)
            .collect()
    }

    /// Without a daemon, nothing else would notice that a probe passes again.
    fn retry_failing_probes(&mut self) {
        let failing = self.store.state().ok().flatten().unwrap_or_default().failing_probes;
        if let Ok(config) = &self.config {
            self.probes.extend(probes::run(config, |name| failing.contains_key(name), None));
        }
    }

    /// Runs `act` on a fresh reading of the host, again if that goes stale before the commit.
    fn turn(
        &mut self,
        by: &str,
        desired: &Desired,
        is_dry: bool,
        act: impl Fn(Session<'_>) -> Result<Report, AgentError>,
    ) -> Report {
        let mut attempts = 1..ATTEMPTS;
        let error = loop {
            match Session::open(self, by, desired, is_dry).and_then(&act) {
                Ok(report) => return self.with_effects(report),
                Err(AgentError::Kernel(KernelError::Stale | KernelError::Unclear))
                    if attempts.next().is_some() => {}
                Err(error) => break error,
            }
        };
        let hold = self.store.hold();
        let host = self.host_name();
        self.with_effects(Report { host, held: hold.is_some(), hold, ..Report::failure(error) })
    }

    fn with_effects(&mut self, report: Report) -> Report {
        let effects = std::mem::take(&mut self.effects);
        let has_committed =
            [Effect::Repaired, Effect::RulesChanged].iter().any(|one| effects.contains(one));
        Report { changed: report.changed || has_committed, effects, ..report }
    }

    fn host_name(&self) -> String {
        host_name(self.config.as_deref().ok())
    }
}

fn host_name(config: Option<&Config>) -> String {
    let configured = config.and_then(|config| config.labels.get("name").cloned());
    configured.unwrap_or_else(|| {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    })
}
