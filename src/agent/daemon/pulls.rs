//! Reading the source in the background.
//!
//! One fetch runs at a time, and beside it one read of the last fetched commit, which a hung git
//! server must not delay. Whoever asks meanwhile shares the next one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::calls::{Client, MOST_WAITING};
use super::pacing::fetch_pause;
use super::{BY, Daemon, Done, PASS};
use crate::agent::{Fetch, Needs, Wanted, probes};
use crate::config::Config;

#[derive(Default)]
pub struct Pulls {
    fetches: Lane,
    reads: Lane,
    /// Numbers the reads of the source, so that a slow one never replaces a later one.
    counter: Arc<AtomicU64>,
    /// The number of the read that the daemon goes by.
    latest: u64,
    failed_fetches: u32,
}

#[derive(Default)]
struct Lane {
    running: Option<Askers>,
    /// They asked after the running pull began, so it may miss what they are after.
    next: Option<Askers>,
}

/// Who waits for one pull.
#[derive(Default)]
struct Askers {
    daemon: bool,
    schedule: bool,
    clients: Vec<Client>,
}

/// One read of the source.
pub struct Pull {
    needs: Needs,
    config: Arc<Config>,
    wanted: Wanted,
    order: u64,
    took: Duration,
}

impl Pulls {
    fn lane(&mut self, needs: Needs) -> &mut Lane {
        if needs == Needs::Fetch { &mut self.fetches } else { &mut self.reads }
    }

    fn next(&mut self, needs: Needs) -> &mut Askers {
        self.lane(needs).next.get_or_insert_default()
    }

    /// Takes out every client that waits.
    pub fn dismiss(&mut self) -> Vec<Client> {
        let lanes = [&mut self.fetches, &mut self.reads];
        let askers = lanes.into_iter().flat_map(|lane| [lane.running.take(), lane.next.take()]);
        askers.flatten().flat_map(|askers| askers.clients).collect()
    }
}

impl Daemon {
    pub(super) fn pull(&mut self, needs: Needs) {
        self.pulls.next(needs).daemon = true;
        self.start_pull(needs);
    }

    /// The end of this fetch sets the time of the next.
    pub(super) fn pull_on_schedule(&mut self) {
        self.pulls.next(Needs::Fetch).schedule = true;
        self.pull(Needs::Fetch);
    }

    pub(super) fn pull_for(&mut self, client: Client) {
        let needs = client.0.request.needs();
        self.queue(client);
        self.start_pull(needs);
    }

    fn queue(&mut self, (call, caller): Client) {
        let clients = &mut self.pulls.next(call.request.needs()).clients;
        if clients.len() >= MOST_WAITING {
            clients.retain(|(_, caller)| !caller.has_left());
        }
        if clients.len() >= MOST_WAITING {
            let why = "too many commands are waiting for the source; try again later";
            return self.answer(caller, call.turned_away(why));
        }
        clients.push((call, caller));
    }

    fn start_pull(&mut self, needs: Needs) {
        let lane = self.pulls.lane(needs);
        if lane.running.is_some() || lane.next.is_none() {
            return;
        }
        lane.running = lane.next.take();
        let (config, previous) = (self.config.clone(), self.wanted.clone());
        let failed = {
            let (config, previous) = (config.clone(), previous.clone());
            // The last reading stands in, and a fetch counts as failed.
            move |why| {
                let fetch = match needs {
                    Needs::Fetch => Fetch::Failed(format!("cannot fetch the source: {why}")),
                    _ => Fetch::NotTried,
                };
                let wanted = Wanted { fetch, ..previous };
                Done::Pulled(Box::new(Pull {
                    needs,
                    config,
                    wanted,
                    order: 0,
                    took: Duration::ZERO,
                }))
            }
        };
        let counter = self.pulls.counter.clone();
        let work = move || {
            let started = Instant::now();
            let fetch = if needs == Needs::Fetch { Fetch::run(&config) } else { Fetch::NotTried };
            let (took, order) = (started.elapsed(), counter.fetch_add(1, Ordering::SeqCst) + 1);
            let wanted = Wanted::load(&config, fetch, Some(&previous));
            Done::Pulled(Box::new(Pull { needs, config, wanted, order, took }))
        };
        self.inputs.in_background(work, failed);
    }

    pub(super) fn pulled(&mut self, pull: Pull) {
        let needs = pull.needs;
        let askers = self.pulls.lane(needs).running.take().unwrap_or_default();
        if Arc::ptr_eq(&pull.config, &self.config) {
            self.use_pull(pull, askers);
        } else {
            // The config has changed since the pull began, so its askers wait for another.
            let next = self.pulls.next(needs);
            next.daemon |= askers.daemon;
            next.schedule |= askers.schedule;
            let later = std::mem::take(&mut next.clients);
            askers.clients.into_iter().chain(later).for_each(|client| self.queue(client));
        }
        self.start_pull(needs);
    }

    fn use_pull(&mut self, Pull { mut wanted, order, took, .. }: Pull, askers: Askers) {
        let fetched = wanted.fetch != Fetch::NotTried;
        if fetched {
            let reached =
                if let Fetch::Failed(error) = &wanted.fetch { Err(error.clone()) } else { Ok(()) };
            self.pulls.failed_fetches =
                if reached.is_ok() { 0 } else { self.pulls.failed_fetches + 1 };
            self.agent.probes.insert(probes::FETCH.into(), reached);
            self.readings.fetch = took;
        }
        if askers.schedule {
            let pause = fetch_pause(self.config.source.interval, self.pulls.failed_fetches);
            self.next_fetch = Some(Instant::now() + pause);
        }
        // Before the first fetch there may be nothing to read, and that is no news.
        let is_readable = wanted.error.is_none() || self.wanted.desired.has_policy();
        let is_news =
            fetched || (is_readable && !Arc::ptr_eq(&wanted.desired, &self.wanted.desired));
        if order < self.pulls.latest {
            wanted = Wanted { fetch: wanted.fetch, ..self.wanted.clone() };
        } else if is_news {
            (self.wanted, self.pulls.latest) =
                (Wanted { fetch: Fetch::NotTried, ..wanted.clone() }, order);
        }

        // Clients go first, so that their reports show what the new commit changed.
        for client in askers.clients {
            self.serve(client, &wanted);
            // A force-push goes in the audit log only once.
            if let Fetch::Done { forced } = &mut wanted.fetch {
                *forced = None;
            }
        }
        if askers.daemon && is_news {
            self.execute(&PASS, &wanted, BY);
        } else if askers.daemon && std::mem::take(&mut self.has_new_approvals) {
            self.pass();
        }
    }
}
