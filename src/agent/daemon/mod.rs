//! The daemon: one loop that owns the kernel, with everything slow on other threads.

mod calls;
pub mod control;
mod inputs;
mod listener;
pub mod log;
mod metrics;
mod outbox;
mod pacing;
mod privileges;
mod probing;
mod pulls;
mod reload;
mod start;
mod supervisor;
pub(super) mod warnings;

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::report::Effect;
use super::{Agent, AgentError, Needs, Report, Request, Setup, Wanted, heap, probes};
use crate::config::Config;
use crate::kernel::Watch;
use crate::store::{Alert, AlertKind};
use control::Caller;
use inputs::{Input, Inputs};
use metrics::{Metrics, Readings};
use pacing::Pacing;
use pulls::{Pull, Pulls};
use supervisor::Supervisor;
use warnings::Warnings;

/// Who the audit log says acted, when nobody typed a command.
const BY: &str = "daemon";
/// The pins' counters and the tables are looked at this often, however rare or slow fetches are.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// How long an approval waits for the source to be read again, before it goes by the last reading.
const REREAD: Duration = Duration::from_millis(250);

/// How long a stopping daemon waits for each of those that it still has something to tell.
const LAST_WORDS: Duration = Duration::from_secs(1);

const PASS: Request = Request::Apply { file: None };

/// The result of work done in the background.
enum Done {
    Pulled(Box<Pull>),
    Probed(probes::Results),
    Verified { results: probes::Results, after_changes: u64 },
}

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
    /// What the last reload could not apply, in words.
    unapplied: Vec<String>,
    warnings: Warnings,

    wanted: Wanted,
    pulls: Pulls,
    /// `None` while the scheduled fetch is running.
    next_fetch: Option<Instant>,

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
    awaiting_verdict: Vec<(Caller, Report)>,
}

/// Runs until SIGTERM or SIGINT, which leave the rules as they are.
pub fn run(setup: Setup) -> Result<(), AgentError> {
    heap::use_one_heap();
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    let config = setup.load()?;
    crate::kernel::Kernel::open()?;
    let _claim = start::claim_host(&config)?;
    // A port below 1024 can be had only before the privileges go.
    let bound = config.metrics.listen.map(|address| (address, TcpListener::bind(address)));
    privileges::keep_only_net_admin()
        .map_err(|error| AgentError::Refused(format!("cannot drop privileges: {error}")))?;

    let mut agent = Agent { is_daemon: true, ..Agent::open(&setup)? };
    agent.kernel.keep_watch()?;
    let config = agent.config.clone()?;
    start::check_lock(&mut agent.kernel, &config)?;
    let mut metrics = Metrics::default();
    if let Some((address, bound)) = bound {
        metrics.serve(address, bound);
    }
    let inputs = Inputs::new(&config.paths, hostname).map_err(|error| {
        AgentError::Refused(format!("cannot listen in {}: {error}", config.paths.run.display()))
    })?;
    let supervisor = log::move_to_a_thread()
        .and_then(|()| Supervisor::start())
        .map_err(|error| AgentError::Refused(format!("cannot start a thread: {error}")))?;

    let mut daemon = Daemon {
        wanted: Wanted::pins_only(Some(&config)),
        readings: Readings::default(),
        failure: None,
        unapplied: Vec::new(),
        warnings: Warnings::new(&config.paths),
        pulls: Pulls::default(),
        next_fetch: Some(Instant::now()),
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
        supervisor,
    };
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        source = super::origin(&daemon.config).describe(),
        "started"
    );
    // The pins and the last seen rules come first, and wait for no git server.
    daemon.pass();
    daemon.update_warnings();
    daemon.supervisor.ready();
    daemon.pull(Needs::LastFetched);
    while daemon.turn() {}
    daemon.stop();
    Ok(())
}

impl Daemon {
    /// Does what is due, and waits for more. Gives `false` when it is time to stop.
    fn turn(&mut self) -> bool {
        if self.next_fetch.take_if(|due| *due <= Instant::now()).is_some() {
            self.pull_on_schedule();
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
        let next_bind = self.metrics.keep_serving(self.config.metrics.listen);
        self.update_warnings();
        let due = [self.next_fetch, next_bind, self.supervisor.keep_alive()];
        let due = due.into_iter().flatten().fold(self.next_pass, Instant::min);
        let kernel = self.agent.kernel.watch().map(|watch| (*watch).as_fd());
        for input in self.inputs.wait(kernel, due) {
            match input {
                Input::Stop => return false,
                Input::Reload => self.reload_on_signal(),
                Input::Renamed(old) => self.follow_hostname(&old),
                Input::Approvals => {
                    // The file may be for a commit that `fwagent plan` has fetched since.
                    (self.next_pass, self.has_new_approvals) =
                        (self.next_pass.min(Instant::now() + REREAD), true);
                    self.pull(Needs::LastFetched);
                }
                Input::Call(call, caller) => self.take_call(call, caller),
                Input::Done(Done::Pulled(pull)) => self.pulled(*pull),
                Input::Done(Done::Probed(results)) => self.probed(results),
                Input::Done(Done::Verified { results, after_changes }) => {
                    self.verified(results, after_changes)
                }
            }
        }
        true
    }

    fn stop(mut self) {
        self.supervisor.stopping(LAST_WORDS);
        self.dismiss_clients();
        self.inputs.server.flush(LAST_WORDS);
        self.agent.notifier.flush(LAST_WORDS);
        self.agent.notifier.abandon();
        tracing::info!("stopped; the rules stay in force");
        log::flush(LAST_WORDS);
    }

    fn update_warnings(&mut self) {
        self.warnings.set(self.unapplied.iter().cloned().chain(self.metrics.warnings()).collect());
    }

    /// Brings the next pass forward if someone else has edited our tables. Says whether they have.
    fn listen(&mut self) -> bool {
        let is_edited = self.agent.kernel.watch().is_some_and(Watch::has_unseen_edit);
        if is_edited {
            self.next_pass = self.next_pass.min(self.pacing.next_look(Instant::now()));
        }
        is_edited
    }

    fn pass(&mut self) {
        self.execute(&PASS, &self.wanted.clone(), BY);
    }

    fn execute(&mut self, request: &Request, wanted: &Wanted, by: &str) -> Report {
        // One turn may serve many clients, and outlast the watchdog.
        self.supervisor.keep_alive();
        let answers_an_edit = self.listen();
        self.agent.is_fought = self.pacing.is_fighting();
        // Nobody waits for the daemon's own passes, so they compare everything and read every counter.
        self.agent.recent.take_if(|_| by == BY);
        let started = Instant::now();
        let report = self.agent.execute(request, wanted, by);
        self.has_worked = true;
        self.changes += u64::from(report.changed && !request.is_dry());
        // Any pass or command may be the one that finds a deadline has passed.
        if report.effects.contains(&Effect::Undone) {
            self.announce(&report);
        }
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
        self.readings.undelivered = self.agent.notifier.count_undelivered();
        self.metrics.publish(self.readings.clone(), self.config.metrics.textfile.as_deref());
    }
}
