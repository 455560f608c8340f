//! One turn at the host: the lock is held, the state is loaded, and the kernel has been read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::both_at_once;
use super::recent::Recent;
use super::report::{Effect, Report};
use super::{Agent, AgentError, alerts};
use crate::kernel::Generation;
use crate::kernel::Reading;
use crate::plan::{Desired, LastSeen, Ledger, Observation, distance};
use crate::progress;
use crate::ruleset::Ruleset;
use crate::store::{
    Alert, AlertKind, Boot, Entry, Hold, HoldKind, Journal, LastChange, Lock, Occasion, Seen,
    State, Store, StoreError,
};
use crate::traffic::Direction;

/// How long the daemon shows an alert about a moment, such as a table that it put back.
const LINGER: Duration = Duration::from_secs(600);
/// How long the daemon waits for a command, before it raises an alert and feeds its watchdog.
const LOCK_PATIENCE: Duration = Duration::from_secs(45);
const NO_RECORD: &str = "there is no record of the tables in the kernel; \
                         whatever the source does not state is kept, as if added by hand";

pub struct Session<'a> {
    pub agent: &'a mut Agent,
    /// Who asked.
    pub by: &'a str,
    /// A dry run changes nothing, and sends no alert.
    pub is_dry: bool,
    pub now: Timestamp,
    pub state: State,
    pub hold: Option<Hold>,
    /// The hold when this turn began.
    pub first_hold: Option<Hold>,
    pub seen: Option<Seen>,
    pub observed: Observation,
    pub generation: Generation,
    /// Whether the policy's rules come from an earlier turn's reading.
    pub has_old_counters: bool,
    /// Whether `seen` is what the kernel holds, to the last handle.
    pub has_seen_it_all: bool,
    has_failed_to_write: bool,
    /// Whether only the journal on disk shows that an approval is spent, or may be.
    is_journal_needed: bool,
    /// The process whose edit this turn is the first to see, if the daemon heard of one.
    pub culprit: Option<String>,
    pub report: Report,
    /// The alerts raised so far.
    pub alerts: Vec<Alert>,
    saved: State,
    _lock: Lock,
}

impl<'a> Session<'a> {
    pub fn open(
        agent: &'a mut Agent,
        by: &'a str,
        desired: &Desired,
        is_dry: bool,
    ) -> Result<Self, AgentError> {
        let lock = agent.store.lock(agent.is_daemon.then_some(LOCK_PATIENCE))?;
        let mut report = Report { host: agent.host_name(), ..Report::default() };
        let saved = salvage(agent.store.state(), &mut report)?;
        let recent =
            agent.recent.take().filter(|recent| agent.store.seen_stamp() == Some(recent.stamp));
        progress::step("reading the kernel");
        let (reading, seen) = match recent {
            Some(recent) => (agent.kernel.read(recent.known()), Ok(Some(recent.seen))),
            None => both_at_once(|| agent.kernel.read(None), || agent.store.seen()),
        };
        let Reading { ruleset: live, generation, has_old_counters } = reading?;
        let mut seen = salvage(seen, &mut report)?;
        let is_marked = saved.as_ref().is_some_and(|state| state.has_marked_boot);
        if live.tables.is_empty() && is_marked && !agent.store.is_boot_marked() {
            seen.iter_mut().for_each(|seen| seen.same_boot = false);
        }
        let culprit = agent.kernel.watch().and_then(|watch| watch.culprit(generation));

        let (mut landed, hold, pending) = (None, agent.store.hold(), agent.store.pending());
        let is_journal_lost = matches!(pending, Err(StoreError::Damaged { .. }));
        if let Some((journal, next)) = salvage(pending, &mut report)? {
            if !journal.is_repair
                && journal.seen_before != agent.store.seen_stamp()
                && seen.as_ref().is_some_and(|seen| distance(&seen.ruleset, &next) == 0)
            {
                landed = Some(journal);
            } else if has_landed(&agent.store, &journal, &next, &live) {
                seen = Some(Seen { ruleset: next.with_table_handles_of(&live), same_boot: true });
                landed = Some(journal);
            } else if hold.is_some() && !journal.spent.is_empty() {
                // No approval counts while held, so this landed, and was rolled back on a full disk.
                landed = Some(Journal { probation: None, ..journal });
            } else if !is_dry {
                journal
                    .entry
                    .snapshot
                    .iter()
                    .try_for_each(|id| agent.store.snapshots.discard(id))?;
                agent.store.clear_pending()?;
            }
        }

        let is_new_host = seen.is_none() && live.tables.is_empty();
        let ledger = if is_new_host { Ledger::default() } else { Ledger::replacing_a_lost_one() };
        let was_unsaved = agent.unsaved.is_some();
        let mut state = agent
            .unsaved
            .clone()
            .or_else(|| saved.clone())
            .unwrap_or(State { ledger, ..State::default() });
        if is_journal_lost {
            state.ledger = Ledger::replacing_a_lost_one();
        }
        let now = Timestamp::now();
        if let Some(jump) = Boot::current().and_then(|boot| state.follow_clock(boot, now)) {
            let way = if jump.is_negative() { "back" } else { "forward" };
            let far = Duration::from_secs(jump.as_secs().unsigned_abs());
            let far = humantime::format_duration(far);
            report.warnings.push(format!("the clock has jumped {way} by {far}"));
        }
        if seen.is_none() && !is_new_host {
            report.warnings.push(NO_RECORD.into());
        }
        let last = seen
            .as_ref()
            .map(|seen| LastSeen { ruleset: &seen.ruleset, same_boot: seen.same_boot });
        let mut session = Self {
            observed: Observation::new(live, last, &desired.ruleset),
            now,
            first_hold: hold.clone(),
            saved: saved.unwrap_or_default(),
            alerts: Vec::new(),
            has_seen_it_all: false,
            has_failed_to_write: false,
            is_journal_needed: is_journal_lost,
            has_old_counters,
            _lock: lock,
            agent,
            by,
            is_dry,
            state,
            hold,
            seen,
            generation,
            culprit,
            report,
        };
        if !is_dry {
            let secured = session.agent.store.secure_seen();
            session.tolerate(secured);
        }
        match landed {
            Some(journal) if was_unsaved => session.persist(journal, true),
            Some(journal) => {
                tracing::warn!(
                    "finishing the records of a change that was interrupted: {}",
                    journal.entry.message
                );
                session.take_in(&journal);
                session.persist(journal, true);
            }
            None if is_journal_lost && !is_dry => {
                let cleared =
                    session.save_ledger().and_then(|()| session.agent.store.clear_pending());
                session.tolerate(cleared);
            }
            None => {}
        }
        Ok(session)
    }

    pub fn is_disabled(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Disabled)
    }

    /// Records a change that is in the kernel. Nothing here may fail it any more.
    pub fn settle(&mut self, journal: Journal) {
        self.take_in(&journal);
        self.persist(journal, false);
    }

    fn take_in(
        &mut self,
        Journal { entry, spent, probation, is_repair, occasion, hand_edits, .. }: &Journal,
    ) {
        let state = &mut self.state;
        spent.iter().for_each(|(content, items)| state.ledger.spend(*content, items));
        match occasion {
            Some(Occasion::Revoke) => state.revoked.extend(hand_edits),
            Some(Occasion::Apply) if state.probation.is_none() => state.revoked.clear(),
            _ => state.revoked.retain(|id| !hand_edits.contains(id)),
        }
        state.probation.clone_from(probation);

        let Entry { time, event, by, message, snapshot, .. } = entry.clone();
        let items =
            if *occasion == Some(Occasion::Emergency) { hand_edits.clone() } else { Vec::new() };
        let change = Some(LastChange { time, event, by, message, snapshot, items });
        state.has_lost_hand_edits &= is_repair;
        if *occasion == Some(Occasion::Feed) {
            state.last_feed_update = change;
        } else if !is_repair {
            (state.last_change, state.last_feed_update) = (change, None);
        }
    }

    /// The journal goes only once all that it says is on disk elsewhere.
    fn persist(&mut self, Journal { entry, spent, .. }: Journal, may_be_logged: bool) {
        if self.is_dry {
            return;
        }
        self.is_journal_needed |= !spent.is_empty();
        let seen = self.seen.iter().try_for_each(|seen| self.agent.store.save_seen(&seen.ruleset));
        let saved = self.save_state().and(seen);
        if !(may_be_logged && self.agent.store.audit.contains(&entry)) {
            self.log(entry);
        }
        let cleared = saved.and_then(|()| self.agent.store.clear_pending());
        self.tolerate(cleared);
    }

    /// Comes before the journal is replaced or dropped, or an approval could be spent again.
    pub fn release_journal(&mut self) -> Result<(), StoreError> {
        if self.is_journal_needed { self.save_state() } else { Ok(()) }
    }

    /// If this fails, a daemon goes on from memory.
    pub fn save_state(&mut self) -> Result<(), StoreError> {
        let result = if self.state == self.saved {
            Ok(())
        } else {
            self.agent.store.save_state(&self.state)
        };
        self.is_journal_needed &= result.is_err();
        self.agent.unsaved = result.is_err().then(|| self.state.clone());
        result.map(|()| self.saved = self.state.clone())
    }

    /// Even a dry run notes which hand edits and approvals it saw: their order decides later.
    pub fn save_ledger(&mut self) -> Result<(), StoreError> {
        if self.state.ledger != self.saved.ledger {
            let noted = State { ledger: self.state.ledger.clone(), ..self.saved.clone() };
            self.agent.store.save_state(&noted)?;
            self.saved = noted;
        }
        Ok(())
    }

    /// A hold of this `kind` by whoever asked, which ends no sooner than the one that there is.
    pub fn new_hold(&self, kind: HoldKind, reason: String) -> Hold {
        let needs_resume =
            kind == HoldKind::Manual || self.hold.as_ref().is_some_and(|hold| hold.needs_resume);
        let sets = self.hold.as_ref().map_or_else(BTreeSet::new, |hold| hold.sets.clone());
        Hold { kind, needs_resume, sets, since: self.now, by: self.by.into(), reason }
    }

    pub fn set_hold(&mut self, hold: Hold) -> Result<(), StoreError> {
        if !self.is_dry {
            self.agent.store.set_hold(&hold)?;
            self.agent.effects.insert(Effect::HoldSet);
        }
        self.hold = Some(hold);
        Ok(())
    }

    pub fn end_hold(&mut self, why: &str) -> Result<(), StoreError> {
        if !self.is_dry {
            // Or an approval that was rolled back could be spent again.
            self.save_ledger()?;
            self.agent.store.clear_hold()?;
            self.agent.effects.insert(Effect::HoldEnded);
        }
        self.hold = None;
        self.log(Entry::new("resume", self.by, why));
        Ok(())
    }

    pub fn log(&mut self, entry: Entry) {
        if !self.is_dry {
            tracing::info!(target: "audit", event = %entry.event, by = %entry.by, commit = entry.commit, "{} by {}: {}", entry.event, entry.by, entry.message);
            let appended = self.agent.store.audit.append(&entry);
            self.tolerate(appended);
        }
    }

    /// For bookkeeping that must not stand in the way of a rollback or a repair.
    pub fn tolerate(&mut self, result: Result<(), StoreError>) {
        self.has_failed_to_write |= result.is_err();
        if let Err(error) = result.map_err(|error| error.to_string())
            && !self.report.warnings.contains(&error)
        {
            self.report.warnings.push(error);
        }
    }

    /// Raises an alert about something that happened, rather than something that lasts.
    pub fn happened(&mut self, alert: Alert) {
        let until = if self.agent.is_daemon {
            self.now.checked_add(LINGER).unwrap_or(self.now)
        } else {
            self.now
        };
        let alert = if alert.subject.is_empty() { alert.about(self.now) } else { alert };
        self.alerts.push(Alert { until: Some(until), ..alert });
    }

    /// Takes note of how many rules there are, and alerts on a sharp fall.
    pub fn count_rules(&mut self, counts: BTreeMap<Direction, usize>) {
        let threshold =
            self.agent.config.as_ref().map_or(usize::MAX, |config| config.alert_threshold);

        for (direction, before) in std::mem::replace(&mut self.state.rule_counts, counts.clone()) {
            let now = counts.get(&direction).copied().unwrap_or(0);
            if before.saturating_sub(now) > threshold {
                let message = format!("{direction} rules fell from {before} to {now}");
                let subject = if self.agent.is_fought { "fight" } else { "" };
                self.happened(
                    Alert::new(AlertKind::RuleCountDrop, message)
                        .on(direction.to_string())
                        .about(subject),
                );
            }
        }
    }

    /// Sends the alerts raised so far that are new.
    pub fn send_alerts(&mut self) {
        self.update_alerts(|_| false);
    }

    /// Ends the turn. Alerts that `was_checked` accepts, and that were not raised again, end.
    pub fn close(mut self, was_checked: impl Fn(&Alert) -> bool) -> Report {
        if self.is_dry {
            self.hold = self.first_hold.take();
        } else if !self.observed.live.tables.is_empty() {
            self.state.has_marked_boot = self.agent.store.mark_boot();
        }
        // Probes say nothing about a change while no table is loaded.
        let can_verify = !self.is_disabled();
        self.alerts.extend(self.hold.iter().flat_map(alerts::for_hold));
        self.update_alerts(|alert| alerts::is_for_hold(alert) || was_checked(alert));
        if !self.is_dry {
            let saved = self.save_state();
            self.tolerate(saved);
        }
        if self.agent.is_daemon && self.has_seen_it_all && !self.has_failed_to_write {
            let on_disk = self.seen.zip(self.agent.store.seen_stamp());
            self.agent.recent =
                on_disk.map(|(seen, stamp)| Recent { seen, stamp, generation: self.generation });
        }
        let probation = self.state.probation;
        Report {
            held: self.hold.is_some(),
            hold: self.hold,
            alerts: self.state.alerts,
            rules: self.state.rule_counts,
            last_change: self.state.last_change,
            has_lost_hand_edits: self.state.has_lost_hand_edits,
            last_feed_update: self.state.last_feed_update,
            last_good_sync: self.state.last_good_sync,
            confirm_by: probation.as_ref().and_then(|probation| probation.confirm_by),
            verifying: can_verify
                && probation.is_some_and(|probation| !probation.probes.is_empty()),
            ..self.report
        }
    }

    pub fn update_alerts(&mut self, was_checked: impl Fn(&Alert) -> bool) {
        for (alert, firing) in
            alerts::update(&mut self.state.alerts, &self.alerts, self.now, was_checked)
        {
            if !self.is_dry {
                self.agent.notifier.send(&alert, firing);
            }
        }
    }
}

fn has_landed(store: &Store, journal: &Journal, next: &Ruleset, live: &Ruleset) -> bool {
    let before = journal.entry.snapshot.as_ref().and_then(|id| store.snapshots.load(id).ok());
    crate::plan::has_landed(
        before.as_ref().map(|(_, before)| before),
        next,
        live,
        store.hold().is_some(),
    )
}

/// A damaged record is reported and done without. One from a later version is never overwritten.
fn salvage<T>(
    read: Result<Option<T>, StoreError>,
    report: &mut Report,
) -> Result<Option<T>, StoreError> {
    match read {
        Err(error @ StoreError::Damaged { .. }) => {
            report.warnings.push(format!("{error}; going on without it"));
            Ok(None)
        }
        other => other,
    }
}
