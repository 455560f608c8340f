//! What the daemon does when. Events go in and actions come out; it has no clock and no socket.

mod pacing;
mod pulls;

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::Duration;

pub use pulls::MOST_WAITING;

use crate::agent::Aftermath;
use crate::plan::{Fetch, Needs, ProbeResults, Wanted};
use pacing::{Pacing, fetch_pause};
use pulls::{Askers, Pulls};

/// The pins' counters and the tables are looked at this often, however rare or slow fetches are.
const LONGEST_IDLE: Duration = Duration::from_secs(60);
/// How long an approval waits for the source to be read again, before it goes by the last reading.
const REREAD: Duration = Duration::from_millis(250);
/// How soon an undo that has failed is tried again.
const RETRY: Duration = Duration::from_secs(5);

/// The time since the daemon started.
pub type Moment = Duration;

/// `C` is a client, with its request.
pub enum Event<C> {
    /// Time has passed.
    Tick,
    /// Someone else has edited our tables, and no pass has dealt with that.
    Edited,
    ApprovalsChanged,
    /// The daemon has started, and made its first pass.
    Started,
    /// SIGHUP has come.
    FetchAsked,
    /// A changed config is in use. `pins` is all that is known of what it asks for.
    Reconfigured {
        interval: Duration,
        pins: Wanted,
    },
    Called(C, Needs),
    Pulled(Needs, Pull),
    Passed(Pass),
    Probed,
    LookedUp,
    /// The probes that a change must pass have run.
    Verified(ProbeResults),
}

pub enum Action<C> {
    /// Read the source in the background. `previous` serves if that cannot be done.
    Pull { needs: Needs, previous: Wanted },
    /// Make a pass that nobody waits for.
    Pass(Wanted),
    /// Make a pass for a client. Without the source, it goes by the pins alone.
    Serve(C, Option<Wanted>),
    /// Tell a client that too many are waiting.
    TurnAway(C),
    /// Run the probes in the background, to know how they do when nothing is being applied.
    Probe,
    /// Look up the names of the rules in the background.
    LookUp,
    /// Run these probes in the background, for a change on probation.
    Verify(BTreeSet<String>),
    /// Keep or undo that change.
    Conclude(ProbeResults),
}

/// One reading of the source.
pub struct Pull {
    pub wanted: Wanted,
    /// Readings are numbered as they begin, so that a slow one never replaces a later one.
    pub order: u64,
}

/// A pass that has ended.
pub struct Pass {
    pub kind: PassKind,
    pub aftermath: Aftermath,
    pub took: Duration,
    /// Whether an edit of our tables was waiting when it began.
    pub answers_an_edit: bool,
    /// The time until a rule ends, or the last change undoes itself unless it is confirmed.
    pub deadline: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PassKind {
    /// A comparison of the host with the source. The daemon's own counts even if it was aborted.
    Sync,
    /// A command that needs no source, such as `rollback`.
    Rescue,
    /// The decision to keep or undo a change, by its probes.
    Verdict,
    /// A dry run, or a command that was refused. It says nothing about the host.
    Aside,
}

pub struct Scheduler<C> {
    interval: Duration,
    random: fastrand::Rng,
    /// What the daemon's own passes go by, and the number of that reading.
    wanted: (Wanted, u64),
    pulls: Pulls<C>,
    failed_fetches: u32,
    /// `None` while the scheduled fetch is running.
    next_fetch: Option<Moment>,
    next_pass: Moment,
    pacing: Pacing,
    has_new_approvals: bool,
    is_probing: bool,
    verification: Verification,
    lookups: Lookups,
}

#[derive(Default)]
struct Lookups {
    /// `None` while the rules have no names.
    pause: Option<Duration>,
    /// When the last round ended.
    last: Option<Moment>,
    is_running: bool,
}

impl Lookups {
    fn due(&self) -> Option<Moment> {
        let pause = self.pause.filter(|_| !self.is_running)?;
        Some(self.last.map_or(Moment::ZERO, |last| last + pause))
    }
}

#[derive(Default)]
struct Verification {
    /// The probes that the last change must pass.
    probes: BTreeSet<String>,
    is_running: bool,
    /// Whether the rules have changed since the running probes began.
    is_outdated: bool,
}

impl<C> Scheduler<C> {
    pub fn new(interval: Duration, pins: Wanted, random: fastrand::Rng) -> Self {
        Self {
            interval,
            random,
            wanted: (pins, 0),
            pulls: Pulls::new(),
            failed_fetches: 0,
            next_fetch: Some(Moment::ZERO),
            next_pass: Moment::ZERO,
            pacing: Pacing::default(),
            has_new_approvals: false,
            is_probing: false,
            verification: Verification::default(),
            lookups: Lookups::default(),
        }
    }

    pub fn on(&mut self, event: Event<C>, now: Moment) -> Vec<Action<C>> {
        let mut actions = Vec::new();
        match event {
            Event::Tick => self.tick(now, &mut actions),
            Event::Edited => self.next_pass = self.next_pass.min(self.pacing.next_look(now)),
            Event::ApprovalsChanged => {
                // The file may be for a commit that `fwagent plan` has fetched since.
                (self.next_pass, self.has_new_approvals) = (self.next_pass.min(now + REREAD), true);
                self.pulls.lane(Needs::LastFetched).next().daemon = true;
            }
            Event::Started => self.pulls.lane(Needs::LastFetched).next().daemon = true,
            Event::FetchAsked => self.pulls.lane(Needs::Fetch).next().daemon = true,
            Event::Reconfigured { interval, pins } => {
                // New pins go in at once. The source is read again for the new labels.
                (self.interval, self.wanted.0, self.next_pass) = (interval, pins, now);
                self.next_fetch = self.next_fetch.map(|_| now);
                self.pulls.outdate();
                self.pulls.lane(Needs::LastFetched).next().daemon = true;
            }
            Event::Called(client, Needs::Nothing) => actions.push(Action::Serve(client, None)),
            Event::Called(client, needs) => self.pulls.lane(needs).next().clients.push(client),
            Event::Pulled(needs, pull) => {
                if let Some(askers) = self.pulls.lane(needs).finish() {
                    self.pulled(pull, askers, now, &mut actions);
                }
            }
            Event::Passed(pass) => actions.extend(self.passed(pass, now)),
            Event::Probed => self.is_probing = false,
            Event::LookedUp => (self.lookups.last, self.lookups.is_running) = (Some(now), false),
            Event::Verified(results) => actions.extend(self.verified(results)),
        }
        for needs in [Needs::Fetch, Needs::LastFetched] {
            let lane = self.pulls.lane(needs);
            actions.extend(lane.overflow().into_iter().map(Action::TurnAway));
            if lane.start() {
                // A pull runs in the background, so it need not wait for the passes.
                actions.insert(0, Action::Pull { needs, previous: self.wanted.0.clone() });
            }
        }
        actions
    }

    /// When the next [`Event::Tick`] has something to do.
    pub fn next_due(&self) -> Moment {
        self.next_fetch.into_iter().chain(self.lookups.due()).fold(self.next_pass, Moment::min)
    }

    /// Whether another tool keeps undoing the daemon's repairs.
    pub fn is_fought(&self) -> bool {
        self.pacing.is_fighting()
    }

    /// If no further client could wait for what it `needs`, forgets those that have left.
    pub fn make_room(&mut self, needs: Needs, has_left: impl Fn(&C) -> bool) {
        self.pulls.lane(needs).make_room(has_left);
    }

    /// The clients that still wait for the source.
    pub fn dismiss(&mut self) -> impl Iterator<Item = C> + use<C> {
        replace(&mut self.pulls, Pulls::new()).dismiss()
    }

    fn tick(&mut self, now: Moment, actions: &mut Vec<Action<C>>) {
        if self.next_fetch.take_if(|due| *due <= now).is_some() {
            let askers = self.pulls.lane(Needs::Fetch).next();
            (askers.daemon, askers.schedule) = (true, true);
            actions.extend((!replace(&mut self.is_probing, true)).then_some(Action::Probe));
        }
        if self.lookups.due().is_some_and(|due| due <= now) {
            self.lookups.is_running = true;
            actions.push(Action::LookUp);
        }
        if self.next_pass <= now {
            actions.push(Action::Pass(self.wanted.0.clone()));
        }
    }

    fn pulled(&mut self, pull: Pull, askers: Askers<C>, now: Moment, actions: &mut Vec<Action<C>>) {
        let (Pull { mut wanted, order }, (known, latest)) = (pull, &mut self.wanted);
        match wanted.fetch {
            Fetch::NotTried => {}
            Fetch::Done { .. } => self.failed_fetches = 0,
            Fetch::Failed(_) => self.failed_fetches += 1,
        }
        if askers.schedule {
            self.next_fetch =
                Some(now + fetch_pause(self.interval, self.failed_fetches, &mut self.random));
        }
        // Before the first fetch there may be nothing to read, and that is no news.
        let is_readable = wanted.error.is_none() || known.desired.has_policy();
        let is_another =
            wanted.commit != known.commit || !Arc::ptr_eq(&wanted.desired, &known.desired);
        let is_news = wanted.fetch != Fetch::NotTried || (is_readable && is_another);
        if order < *latest {
            wanted = Wanted { fetch: wanted.fetch, ..known.clone() };
        } else if is_news {
            (*known, *latest) = (Wanted { fetch: Fetch::NotTried, ..wanted.clone() }, order);
        }

        // Clients go first, so that their reports show what the new commit changed.
        for client in askers.clients {
            actions.push(Action::Serve(client, Some(wanted.clone())));
            // A force-push goes in the audit log only once.
            if let Fetch::Done { forced } = &mut wanted.fetch {
                *forced = None;
            }
        }
        if askers.daemon && is_news {
            actions.push(Action::Pass(wanted));
        } else if askers.daemon && take(&mut self.has_new_approvals) {
            actions.push(Action::Pass(known.clone()));
        }
    }

    fn passed(&mut self, pass: Pass, now: Moment) -> Option<Action<C>> {
        let Aftermath { is_aborted, has_changed, has_failed, probes, lookup_pause, .. } =
            pass.aftermath;
        if !is_aborted {
            self.lookups.pause = lookup_pause;
        }
        match pass.kind {
            PassKind::Sync => {
                if pass.answers_an_edit {
                    // An edit that a failed pass could not deal with is retried as slowly as in a fight.
                    self.pacing.looked(now, pass.took, has_changed || has_failed);
                }
                let idle = self.interval.mul_f64(1.25).min(LONGEST_IDLE);
                self.next_pass = now + pass.deadline.map_or(idle, |left| left.min(idle));
            }
            PassKind::Verdict if has_failed && !has_changed => self.next_pass = now + RETRY,
            PassKind::Rescue | PassKind::Verdict => self.next_pass = now,
            PassKind::Aside => {}
        }
        self.verification.is_outdated |= has_changed;
        self.verification.probes = Some(probes).filter(|_| !is_aborted)?;
        self.verify()
    }

    fn verify(&mut self) -> Option<Action<C>> {
        let Verification { probes, is_running, is_outdated } = &mut self.verification;
        if probes.is_empty() || replace(is_running, true) {
            return None;
        }
        *is_outdated = false;
        Some(Action::Verify(probes.clone()))
    }

    /// A probe that passed says nothing about rules that came after it began, so it runs again.
    fn verified(&mut self, results: ProbeResults) -> Option<Action<C>> {
        self.verification.is_running = false;
        let is_moot = self.verification.is_outdated && results.values().all(Result::is_ok);
        is_moot.then(|| self.verify()).flatten().or(Some(Action::Conclude(results)))
    }
}
