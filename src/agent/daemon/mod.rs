//! The daemon: one loop that owns the kernel, with everything slow on other threads.

mod background;
pub mod control;
mod inputs;

mod metrics;
mod pacing;
mod privileges;
mod start;
mod supervisor;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::report::ApprovalState;

use super::heap;
use super::{Agent, AgentError, Needs, Report, Request, Setup, Wanted};
use crate::config::Config;

use crate::kernel::Watch;
use crate::store::{Alert, AlertKind};
use background::Done;
use control::{Call, Connection, Server};
use inputs::{Input, Inputs};
use metrics::{Metrics, Readings};
use pacing::Pacing;
use supervisor::Supervisor;

/// Who the audit log says acted, when nobody typed a command.
const BY: &str = "daemon";
/// The pins' counters and the tables are looked at this often, however rare or slow fetches are.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// How long an approval waits for the source to be read again, before it goes by the last reading.
const REREAD: Duration = Duration::from_millis(250);

const PASS: Request = Request::Apply { file: None };

type Client = (Call, Connection);

struct Daemon {
    setup: Setup,
    agent: Agent,
    config: Arc<Config>,
    inputs: Inputs<Done>,
    supervisor: Supervisor,
    metrics: Metrics,
    readings: Readings,
    /// Why passes cannot start, while they cannot.
    failure: Option<Alert>,

    wanted: Wanted,
    /// Numbers the reads of the source, so that a slow one never replaces a later one.
    reads: Arc<AtomicU64>,
    wanted_order: u64,
    /// `None` while the scheduled fetch is running.
    next_fetch: Option<Instant>,
    failed_fetches: u32,

    next_pass: Instant,
    pacing: Pacing,
    /// How many commits the daemon has made.
    changes: u64,
    has_new_approvals: bool,
    /// Whether there has been a pass since memory was last released.
    has_worked: bool,
    is_probing: bool,
    is_verifying: bool,
    last_unasked_change: Option<Report>,
    /// Clients whose change is on trial, with its report.
    awaiting_verdict: Vec<(Connection, Report)>,
}

/// Runs until SIGTERM or SIGINT, which leave the rules as they are.
pub fn run(setup: Setup) -> Result<(), AgentError> {
    heap::use_one_heap();
    let config = setup.load()?;
    crate::kernel::Kernel::open()?;
    let _claim = start::claim_host(&config)?;
    let listener = start::listen(config.metrics.listen)?;
    privileges::keep_only_net_admin()
        .map_err(|error| AgentError::Refused(format!("cannot drop privileges: {error}")))?;

    let mut agent = Agent { is_daemon: true, ..Agent::open(&setup)? };
    agent.kernel.keep_watch()?;
    let config = agent.config.clone()?;
    start::check_lock(&mut agent.kernel, &config)?;
    let mut metrics = Metrics::default();
    metrics.serve(listener).map_err(AgentError::Refused)?;
    let inputs =
        Inputs::new(&config.paths.approvals, || Server::bind(&config.paths)).map_err(|error| {
            AgentError::Refused(format!("cannot listen in {}: {error}", config.paths.run.display()))
        })?;

    let mut daemon = Daemon {
        wanted: Wanted::pins_only(Some(&config)),
        supervisor: Supervisor::new(),
        readings: Readings::default(),
        failure: None,
        reads: Arc::default(),
        wanted_order: 0,
        next_fetch: Some(Instant::now()),
        failed_fetches: 0,
        next_pass: Instant::now(),
        pacing: Pacing::default(),
        changes: 0,
        has_new_approvals: false,
        has_worked: false,
        is_probing: false,
        is_verifying: false,
        last_unasked_change: None,
        awaiting_verdict: Vec::new(),
        setup,
        agent,
        config,
        inputs,
        metrics,
    };
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        source = super::origin(&daemon.config).describe(),
        "started"
    );
    // The pins and the last seen rules come first, and wait for no git server.
    daemon.pass();
    daemon.supervisor.ready();
    daemon.pull(Needs::LastFetched, false, None);
    while daemon.turn() {}
    daemon.supervisor.stopping();
    tracing::info!("stopped; the rules stay in force");
    daemon.agent.notifier.flush(Duration::from_secs(1));
    Ok(())
}

impl Daemon {
    /// Does what is due, and waits for more. Gives `false` when it is time to stop.
    fn turn(&mut self) -> bool {
        if self.next_fetch.take_if(|due| *due <= Instant::now()).is_some() {
            self.pull(Needs::Fetch, true, None);
            self.probe();
        }
        self.listen();
        if self.next_pass <= Instant::now() {
            self.pass();
            self.listen();
        }
        if std::mem::take(&mut self.has_worked) {
            heap::release_unused();
        }
        let due = self
            .next_fetch
            .into_iter()
            .chain(self.supervisor.keep_alive())
            .fold(self.next_pass, Instant::min);
        for input in self.inputs.wait(
            self.agent.kernel.watch().map(|watch| (*watch).as_fd()),
            due.saturating_duration_since(Instant::now()),
        ) {
            match input {
                Input::Stop => return false,
                Input::Reload => self.reload_on_signal(),

                Input::Approvals => {
                    // The file may be for a commit that `fwagent plan` has fetched since.
                    (self.next_pass, self.has_new_approvals) =
                        (self.next_pass.min(Instant::now() + REREAD), true);
                    self.pull(Needs::LastFetched, false, None);
                }
                Input::Call(call, connection) => self.take_call(call, connection),
                Input::Done(done) => self.finish(done),
            }
        }
        true
    }

    /// Brings the next pass forward if someone else has edited our tables. Says whether they have.
    fn listen(&mut self) -> bool {
        let is_edited = self.agent.kernel.watch().is_some_and(Watch::has_unseen_edit);
        if is_edited {
            self.next_pass = self.next_pass.min(self.pacing.next_look(Instant::now()));
        }
        is_edited
    }

    fn take_call(&mut self, call: Call, connection: Connection) {
        // A command run alone would see an edited config, so one run here does too.
        let reloaded = self.reload();
        match (call.request.needs(), reloaded) {
            (Needs::Nothing, _) => {
                self.serve((call, connection), &Wanted::pins_only(Some(&self.config)))
            }
            (needs, Ok(())) => self.pull(needs, false, Some((call, connection))),
            (_, Err(error)) => connection.answer(Report::failure(error)),
        }
    }

    fn serve(&mut self, (call, connection): Client, wanted: &Wanted) {
        let mut report = self.execute(&call.request, wanted, &call.by);
        if let Request::Apply { file: Some(file) } = &call.request {
            // The daemon saw the file arrive, and may have acted on it before it was asked to.
            let spent_it = |earlier: &mut Report| {
                earlier.approvals.iter().any(|approval| {
                    approval.file == *file && approval.state == ApprovalState::Spent
                })
            };
            if let Some(earlier) = self.last_unasked_change.take_if(spent_it) {
                let (additions, removed) = (
                    [earlier.additions, report.additions].concat(),
                    [earlier.removed, report.removed].concat(),
                );
                report = Report {
                    changed: true,
                    additions,
                    removed,
                    error: report.error.or(earlier.error),
                    ..report
                };
            }
        }
        if call.request.needs() == Needs::Nothing {
            self.next_pass = Instant::now();
        }
        if report.verifying && report.changed {
            self.awaiting_verdict.push((connection, report))
        } else {
            connection.answer(report)
        }
    }

    fn pass(&mut self) {
        self.execute(&PASS, &self.wanted.clone(), BY);
    }

    fn execute(&mut self, request: &Request, wanted: &Wanted, by: &str) -> Report {
        let answers_an_edit = self.listen();
        self.agent.is_fought = self.pacing.is_fighting();
        // Nobody waits for the daemon's own passes, so they compare everything and read every counter.
        self.agent.recent.take_if(|_| by == BY);
        let started = Instant::now();
        let report = self.agent.execute(request, wanted, by);
        self.has_worked = true;
        self.changes += u64::from(report.changed && !request.is_dry());
        if by == BY && report.changed && !report.approvals.is_empty() && report.error.is_none() {
            self.last_unasked_change = Some(report.clone());
        }
        if report.verifying {
            self.verify();
        }
        // A command that was refused says nothing about the host.
        if request.needs() == Needs::Nothing
            || request.is_dry()
            || (by != BY && report.rules.is_empty() && report.error.is_some())
        {
            return report;
        }

        let (now, took) = (Instant::now(), started.elapsed());
        if answers_an_edit {
            // An edit that a failed pass could not deal with is retried as slowly as in a fight.
            self.pacing.looked(now, took, report.changed || report.error.is_some());
        }
        let to_deadline = report.confirm_by.map(|by| {
            by.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::from_secs(1))
        });
        self.next_pass = now
            + to_deadline
                .into_iter()
                .fold(self.config.source.interval.mul_f64(1.25).min(LONGEST_IDLE), Duration::min);
        self.inputs.watch_approvals();
        self.supervisor.report(&report);
        self.publish(&report, took);
        report
    }

    fn publish(&mut self, report: &Report, took: Duration) {
        // A pass that could not even start says nothing about the host, and has sent no alert.
        let failure =
            report.error.as_ref().filter(|_| report.rules.is_empty() && report.alerts.is_empty());
        let failure = failure.map(|error| Alert::new(AlertKind::ApplyFailed, error));
        match (&self.failure, &failure) {
            (None, Some(new)) => {
                self.agent.notifier.send(new, true);
                self.readings.report.alerts.push(new.clone());
            }
            (Some(old), None) => self.agent.notifier.send(old, false),
            _ => {}
        }
        if failure.is_none() {
            (self.readings.report, self.readings.pass) = (report.clone(), took);
        }
        self.failure = failure;
        self.metrics.publish(self.readings.clone(), self.config.metrics.textfile.as_ref());
    }

    fn reload_on_signal(&mut self) {
        self.supervisor.reloading();
        match self.reload() {
            Ok(()) => self.pull(Needs::Fetch, false, None),
            Err(error) => tracing::error!(
                "the config was not reloaded, and the old one stays in use: {error}"
            ),
        }
        self.supervisor.ready();
    }

    fn reload(&mut self) -> Result<(), AgentError> {
        let config = self.setup.load()?;
        if config == *self.config {
            return Ok(());
        }
        if config.paths != self.config.paths {
            return Err(AgentError::Refused(
                "`paths` has changed, which takes a restart of the daemon".into(),
            ));
        }
        start::check_lock(&mut self.agent.kernel, &config)?;
        if config.metrics.listen != self.metrics.address() {
            self.metrics
                .serve(start::listen(config.metrics.listen)?)
                .map_err(AgentError::Refused)?;
        }
        self.config = Arc::new(config);
        self.agent.config = Ok(self.config.clone());
        self.agent.restart_notifier();
        self.agent.probes.clear();
        // New pins go in at once. The source is read again for the new labels.
        (self.wanted, self.next_pass) = (Wanted::pins_only(Some(&self.config)), Instant::now());
        self.next_fetch = self.next_fetch.map(|_| Instant::now());
        self.pull(Needs::LastFetched, false, None);
        tracing::info!("the config was reloaded");
        Ok(())
    }
}
