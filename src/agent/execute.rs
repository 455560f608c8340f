//! Carrying out a decision, step by step. No choices are left.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::books::Books;
use super::monitor::Health;
use super::notify::Notifier;
use super::observe::Recent;
use super::report::Effect;
use super::{Agent, AgentError, connections};
use crate::kernel::{Depth, KernelError};
use crate::plan::records::{Alert, Event, Hold};
use crate::plan::{
    Alerts, Attempt, Cause, Decision, Ending, Failure, Host, Observed, Operation, Request, Review,
    Routed, Runner, Step, Summary,
};
use crate::ruleset::{Generation, Ruleset};
use crate::store::StoreError;

/// How long the daemon lets a slow probe or alert receiver delay an apply.
pub(super) const DAEMON_PATIENCE: Duration = Duration::from_millis(250);
/// How long a single command waits for `prune-threshold` to go out before it acts.
const ALERT_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Executor<'a> {
    pub books: Books<'a>,
    /// What has been done that outlasts the command, in all attempts at its pass.
    pub effects: &'a mut BTreeSet<Effect>,
    pub freshness: Freshness,
    pub now: Timestamp,
    /// The last good sync before this pass.
    pub last_synced: Option<Timestamp>,
    /// Whether the report will describe what waits.
    is_read: bool,
    /// The active alerts, if some have been sent ahead of the end.
    alerted: Option<Vec<Alert>>,
}

/// How current the tables of a decision's [`Host`] are.
pub(super) struct Freshness {
    pub generation: Generation,
    pub has_old_counters: bool,
    /// The last seen tables, if they are what the kernel holds, to the last handle.
    pub exact: Option<Ruleset>,
}

pub(super) struct Outcome {
    pub host: Host,
    /// With the notes and warnings of the steps added.
    pub summary: Summary,
    pub health: Health,
    /// `false` for a dry run.
    pub is_recorded: bool,
}

pub(super) enum Interruption {
    /// An attempt has failed, and changed nothing. Another decision may find a way on.
    Failed(Failure),
    Abort(AgentError),
}

impl From<StoreError> for Interruption {
    fn from(error: StoreError) -> Self {
        Self::Abort(error.into())
    }
}

impl<'a> Executor<'a> {
    pub fn new(
        agent: &'a mut Agent,
        request: &Request,
        observed: &Observed,
        effects: &'a mut BTreeSet<Effect>,
    ) -> Self {
        let Observed { generation, has_old_counters, now, .. } = *observed;
        Self {
            books: Books::new(agent, observed.records.state.clone().unwrap_or_default()),
            freshness: Freshness { generation, has_old_counters, exact: None },
            last_synced: observed.records.latest_state().and_then(|state| state.last_good_sync),
            is_read: request.has_a_reader(),
            alerted: None,
            effects,
            now,
        }
    }

    pub fn execute(&mut self, decision: Decision) -> Result<Outcome, Interruption> {
        let Decision { steps, ending, host, summary } = decision;
        let (health, is_recorded) = (Health::default(), ending == Ending::Record);
        let mut outcome = Outcome { host, summary, health, is_recorded };
        let mut hold_before = None;
        for step in steps {
            self.perform(step, &mut outcome, &mut hold_before)?;
        }
        match ending {
            Ending::Refuse(why) => return Err(Interruption::Abort(AgentError::Refused(why))),
            Ending::Forget => drop(outcome.host.alerts.update(&mut outcome.host.state.alerts)),
            Ending::Record => self.record(&mut outcome),
        }
        outcome.summary.warnings.append(&mut self.books.warnings);
        Ok(outcome)
    }

    /// `hold_before` is the hold to go back to if the next attempt fails, once there is one.
    fn perform(
        &mut self,
        step: Step,
        Outcome { host, summary, health, .. }: &mut Outcome,
        hold_before: &mut Option<Option<Hold>>,
    ) -> Result<(), Interruption> {
        let books = &mut self.books;
        let store = &books.agent.store;
        match step {
            Step::SecureSeen => books.tolerate(store.secure_seen()),
            Step::DiscardJournal { snapshot } => books.discard_journal(snapshot),
            Step::FinishJournal(recovered) => books.recover(*recovered),
            Step::SaveLedger(ledger) => {
                let saved = books.save_ledger(ledger);
                books.tolerate(saved);
            }
            Step::SaveState(state) => books.save_state(&state)?,
            Step::SaveSeen(tables) => books.tolerate(store.save_seen(&tables)),
            Step::Unchanged(tables) => self.freshness.exact = Some(tables),
            Step::Log(entry) => {
                self.effects.extend((entry.event == Event::Expire).then_some(Effect::RulesEnded));
                books.log(entry);
            }
            Step::AlertFirst(alerts) => {
                self.alerted = Some(self.send(&alerts, &host.state.alerts));
                let agent = &self.books.agent;
                agent.notifier.flush(agent.patience(DAEMON_PATIENCE).unwrap_or(ALERT_PATIENCE));
            }
            Step::HoldFirst { hold, previous } => {
                *hold_before = Some(previous);
                let held = self.set_hold(&hold);
                self.books.tolerate(held);
            }
            Step::EndHold(ledger) => {
                books.save_ledger(ledger)?;
                books.agent.store.clear_hold()?;
                self.effects.insert(Effect::HoldEnded);
            }
            Step::Try(attempt, operation) => {
                let previous = hold_before.take();
                let review = summary.review.as_deref().filter(|_| self.is_read);
                if let Err(error) = self.attempt(operation, host, review) {
                    return Err(self.give_up(attempt, error, previous)?);
                }
            }
            Step::TrackConnections => books.warn(connections::track_older().err()),
            Step::CutConnections(cut) => match connections::cut(&cut, &books.agent.resolved) {
                Ok(note) => summary.notes.push(note),
                Err(warning) => books.warnings.push(warning),
            },
            Step::Undone => drop(self.effects.insert(Effect::Undone)),
            Step::OfferNoUndo => host.state.offer_no_undo(),
            Step::Monitor { needs_counters } => *health = self.monitor(host, needs_counters),
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        operation: Operation,
        host: &mut Host,
        review: Option<&Review>,
    ) -> Result<(), AgentError> {
        match operation {
            Operation::Check { change, way_back } => {
                let kernel = &mut self.books.agent.kernel;
                kernel.check(&change)?;
                way_back.iter().try_for_each(|it| kernel.check(it)).map_err(AgentError::NoWayBack)
            }
            Operation::SetHold(hold) => Ok(self.set_hold(&hold)?),
            Operation::Upkeep(write, next) => self.keep_up(write, next, host),
            Operation::Commit(commit) => self.commit(*commit, host, review),
        }
    }

    /// Takes back the hold that was set for a failed attempt, and says how the pass goes on.
    fn give_up(
        &mut self,
        attempt: Attempt,
        error: AgentError,
        hold_before: Option<Option<Hold>>,
    ) -> Result<Interruption, StoreError> {
        // After no answer the commit may have been made, and then only the hold keeps it.
        let is_unclear = matches!(error, AgentError::Kernel(KernelError::Unclear));
        if let Some(previous) = hold_before.filter(|_| !is_unclear) {
            let store = &self.books.agent.store;
            previous.map_or_else(|| store.clear_hold(), |hold| store.set_hold(&hold))?;
            self.effects.remove(&Effect::HoldSet);
        }
        let cause = match &error {
            AgentError::Kernel(KernelError::Stale | KernelError::Unclear)
                if attempt != Attempt::Check =>
            {
                return Ok(Interruption::Abort(error));
            }
            AgentError::Kernel(KernelError::Locked | KernelError::NotPermitted) => Cause::Forbidden,
            AgentError::Kernel(KernelError::Refused { .. }) => Cause::Refused,
            _ => Cause::Other,
        };
        Ok(Interruption::Failed(Failure { attempt, cause, message: error.to_string() }))
    }

    fn set_hold(&mut self, hold: &Hold) -> Result<(), StoreError> {
        self.books.agent.store.set_hold(hold)?;
        self.effects.insert(Effect::HoldSet);
        Ok(())
    }

    /// Sends the alerts that start or end, and gives those that are then active.
    fn send(&mut self, alerts: &Alerts, active: &[Alert]) -> Vec<Alert> {
        let mut active = self.alerted.take().unwrap_or_else(|| active.to_vec());
        let notifier = &self.books.agent.notifier;
        let Routed { to_log, to_send } = notifier.routing().route(alerts, &mut active, self.now);
        to_log.iter().for_each(|(alert, is_firing)| Notifier::log(alert, *is_firing));
        to_send.iter().for_each(|(alert, is_firing)| notifier.send(alert, *is_firing));
        active
    }

    fn record(&mut self, Outcome { host, health, .. }: &mut Outcome) {
        host.state.alerts = self.send(&host.alerts, &host.state.alerts);
        let books = &mut self.books;
        if health.is_usage_new {
            books.tolerate(books.agent.store.save_usage(&health.usage));
        }
        if !host.tables.live.tables.is_empty() {
            host.state.has_marked_boot = books.agent.store.mark_boot();
        }
        let saved = books.keep_state(&host.state);
        // No later command could tell how long these alerts have lasted, so it would never send them.
        if saved.is_err() && books.agent.runner == Runner::Command {
            let waiting = host.state.alerts.iter().filter(|alert| alert.unsent.is_some());
            waiting.for_each(|alert| books.agent.notifier.send(alert, true));
        }
        books.tolerate(saved);
        if books.agent.runner != Runner::Command && !books.has_failed_to_write {
            let on_disk = self.freshness.exact.take().zip(books.agent.store.seen_stamps());
            let generation = self.freshness.generation;
            books.agent.recent = on_disk.map(|(tables, stamps)| Recent {
                tables,
                generation,
                stamps,
                depth: Depth::Changes,
                desired: None,
            });
        }
    }
}
