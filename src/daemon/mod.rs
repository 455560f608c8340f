//! The daemon: one loop that owns the kernel, and does what its scheduler says.

mod background;
mod calls;
pub mod control;
mod inputs;
mod listener;
pub mod log;
mod metrics;
mod names;
mod outbox;
mod privileges;
mod reload;
mod scheduler;
mod start;
mod supervisor;
pub mod warnings;

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::agent::{Aftermath, Agent, AgentError, Report, Setup, heap, origin, wanted};
use crate::config::Config;
use crate::kernel::Watch;
use crate::plan::records::{Alert, AlertKind};
use crate::plan::{Needs, Request, Runner, Wanted};
use background::Done;
use calls::{Client, Waiting};
use inputs::{Input, Inputs};
use metrics::{Metrics, Readings};
use names::Names;
use scheduler::{Action, Event, Pass, PassKind, Scheduler};
use supervisor::Supervisor;
use warnings::Warnings;

/// How long a stopping daemon waits for each of those that it still has something to tell.
const LAST_WORDS: Duration = Duration::from_secs(1);

struct Daemon {
    agent: Agent,
    config: Arc<Config>,
    /// It is replaced along with the config.
    reader: Arc<wanted::Reader>,
    scheduler: Scheduler<Client>,
    started: Instant,
    inputs: Inputs<Done>,
    waiting: Waiting,
    names: Names,
    supervisor: Supervisor,
    metrics: Metrics,
    readings: Readings,
    /// Why passes cannot start, while they cannot.
    failure: Option<Alert>,
    /// What the last reload could not apply, in words.
    unapplied: Vec<String>,
    warnings: Warnings,
    /// Whether there has been a pass since memory was last released.
    has_worked: bool,
}

/// Runs until SIGTERM or SIGINT, which leave the rules as they are.
pub fn run(setup: Setup) -> Result<(), AgentError> {
    heap::trim_every_heap();
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    let config = setup.load()?;
    crate::kernel::Kernel::open()?;
    let _claim = start::claim_host(&config)?;
    // A port below 1024 can be had only before the privileges go.
    let bound = config.metrics.listen.map(|address| (address, TcpListener::bind(address)));
    privileges::keep_only_net_admin()
        .map_err(|error| AgentError::Refused(format!("cannot drop privileges: {error}")))?;

    let mut agent = Agent::open(&setup)?;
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

    let pins = Wanted::only(&config.pins);
    let mut daemon = Daemon {
        scheduler: Scheduler::new(config.source.interval, pins.clone(), fastrand::Rng::new()),
        started: Instant::now(),
        waiting: Waiting::default(),
        names: Names::open(),
        readings: Readings::default(),
        failure: None,
        unapplied: Vec::new(),
        warnings: Warnings::new(&config.paths),
        has_worked: false,
        reader: Arc::default(),
        agent,
        config,
        inputs,
        metrics,
        supervisor,
    };
    let source = origin(&daemon.config).describe();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), source, "started");
    // The pins and the last seen rules come first, and wait for no git server.
    daemon.perform(Action::Pass(pins));
    daemon.update_warnings();
    daemon.supervisor.ready();
    daemon.handle(Event::Started);
    while daemon.turn() {}
    daemon.stop();
    Ok(())
}

impl Daemon {
    /// Does what is due, and waits for more. Gives `false` when it is time to stop.
    fn turn(&mut self) -> bool {
        self.listen();
        self.handle(Event::Tick);
        self.listen();
        if std::mem::take(&mut self.has_worked) {
            self.agent.rest();
        }
        let next_bind = self.metrics.keep_serving(self.config.metrics.listen);
        self.update_warnings();
        let next_write = self.names.write(&mut self.agent);
        let due = next_bind.into_iter().chain(next_write).chain(self.supervisor.keep_alive());
        let due = due.fold(self.started + self.scheduler.next_due(), Instant::min);
        let kernel = self.agent.kernel.watch().map(|watch| (*watch).as_fd());
        let inputs = self.inputs.wait(kernel.into_iter().chain(self.names.tap()), due);
        // A program that has got a reply is about to connect, so this comes before all else.
        self.names.hear(&mut self.agent);
        for input in inputs {
            match input {
                Input::Stop => return false,
                Input::Reload => self.reload_on_signal(),
                Input::Renamed(old) => self.follow_hostname(&old),
                Input::Approvals => self.handle(Event::ApprovalsChanged),
                Input::Call(call, caller) => self.take_call(call, caller),
                Input::Done(done) => self.take_result(done),
            }
        }
        true
    }

    fn handle(&mut self, event: Event<Client>) {
        for action in self.scheduler.on(event, self.started.elapsed()) {
            self.perform(action);
        }
    }

    fn perform(&mut self, action: Action<Client>) {
        match action {
            Action::Pull { needs, previous } => self.pull(needs, previous),
            Action::Pass(wanted) => {
                // Unless a repair waits for this pass, it has the time to compare everything.
                if !self.agent.kernel.watch().is_some_and(Watch::has_unseen_edit) {
                    self.agent.look_closely();
                }
                let (report, aftermath) = self.pass(&Request::Apply { file: None }, &wanted, None);
                self.waiting.remember_unasked(report, aftermath);
            }
            Action::Serve(client, wanted) => {
                self.serve(client, &wanted.unwrap_or_else(|| Wanted::only(&self.config.pins)))
            }
            Action::TurnAway((call, caller)) => {
                let why = "too many commands are waiting for the source; try again later";
                self.answer(caller, call.turned_away(why));
            }
            Action::Probe => self.probe(),
            Action::LookUp => self.look_up(),
            Action::Verify(names) => self.verify(names),
            Action::Conclude(results) => {
                let pins = Wanted::only(&self.config.pins);
                self.pass(&Request::Verify(results.clone()), &pins, None);
                self.agent.probes.extend(results);
            }
        }
    }

    fn stop(mut self) {
        self.supervisor.stopping(LAST_WORDS);
        self.dismiss_clients();
        self.inputs.server.flush(LAST_WORDS);
        if let Err(error) = self.agent.save_flows(false) {
            tracing::warn!("the last flows were not saved: {error}");
        }
        if let Err(error) = self.agent.save_resolved() {
            tracing::warn!("the last addresses were not saved: {error}");
        }
        self.agent.notifier.flush(LAST_WORDS);
        self.agent.notifier.abandon();
        tracing::info!("stopped; the rules stay in force");
        log::flush(LAST_WORDS);
    }

    fn update_warnings(&mut self) {
        let others = self.metrics.warnings().chain(self.names.warning(&self.agent));
        self.warnings.set(self.unapplied.iter().cloned().chain(others).collect());
    }

    /// Tells the scheduler if someone else has edited our tables. Says whether they have.
    fn listen(&mut self) -> bool {
        let is_edited = self.agent.kernel.watch().is_some_and(Watch::has_unseen_edit);
        if is_edited {
            self.handle(Event::Edited);
        }
        is_edited
    }

    /// `client` is the person who has asked, if one has.
    fn pass(
        &mut self,
        request: &Request,
        wanted: &Wanted,
        client: Option<&str>,
    ) -> (Report, Aftermath) {
        // One turn may serve many clients, and outlast the watchdog.
        self.supervisor.keep_alive();
        let answers_an_edit = self.listen();
        self.agent.runner = Runner::Daemon { is_fought: self.scheduler.is_fought() };
        let started = Instant::now();
        let (report, aftermath) = self.agent.run(request, wanted, client.unwrap_or("daemon"));
        let took = started.elapsed();
        self.has_worked = true;

        let kind = match request {
            Request::Verify(_) => PassKind::Verdict,
            _ if request.needs() == Needs::Nothing => PassKind::Rescue,
            _ if request.is_dry() || (client.is_some() && aftermath.is_aborted) => PassKind::Aside,
            _ => PassKind::Sync,
        };
        // Any pass or command may be the one that finds a deadline has passed.
        if kind == PassKind::Verdict || aftermath.has_undone {
            self.announce(&report);
        }
        if kind == PassKind::Sync {
            self.inputs.watch_approvals();
            self.supervisor.report(&report);
            self.publish(&report, aftermath.is_aborted, took);
        }
        // A deadline that has passed and is still there could not be enforced, and is tried again.
        let left = |end: Timestamp| end.duration_since(Timestamp::now()).try_into();
        let deadline = aftermath
            .confirm_by
            .into_iter()
            .chain(aftermath.next_end)
            .min()
            .map(|end| left(end).unwrap_or(Duration::from_secs(1)));
        let pass = Pass { kind, aftermath: aftermath.clone(), took, answers_an_edit, deadline };
        self.handle(Event::Passed(pass));
        (report, aftermath)
    }

    fn publish(&mut self, report: &Report, is_aborted: bool, took: Duration) {
        // A pass that was aborted says nothing about the host, and has sent no alert.
        let failure = report.error.as_ref().filter(|_| is_aborted);
        let failure = failure.map(|error| Alert::new(AlertKind::ApplyFailed, error));
        match (&self.failure, &failure) {
            (None, Some(new)) => {
                self.agent.notifier.announce(new, true);
                self.readings.report.alerts.push(new.clone());
            }
            (Some(old), None) => self.agent.notifier.announce(old, false),
            _ => {}
        }
        if failure.is_none() {
            (self.readings.report, self.readings.pass) = (report.clone(), took);
        }
        self.failure = failure;
        self.readings.hits.clone_from(&self.agent.hits);
        self.readings.overflowed = self.agent.overflowed;
        self.readings.undelivered = self.agent.notifier.count_undelivered();
        self.metrics.publish(self.readings.clone(), self.config.metrics.textfile.as_deref());
    }
}
