//! The daemon's slow work, which runs on other threads: reading the source, and the probes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::pacing::fetch_pause;
use super::{BY, Client, Daemon, PASS};
use crate::agent::{Fetch, Needs, Wanted, probes};
use crate::config::Config;

const RETRY: Duration = Duration::from_secs(5);

/// The result of work done in the background.
pub enum Done {
    Pulled(Box<Pull>),
    /// The probes, run to know how they do when nothing is being applied.
    Probed(probes::Results),
    Verified {
        results: probes::Results,
        after_changes: u64,
    },
}

/// One read of the source.
pub struct Pull {
    config: Arc<Config>,
    wanted: Wanted,
    order: u64,
    took: Duration,
    is_scheduled: bool,
    client: Option<Client>,
}

impl Daemon {
    pub(super) fn pull(&self, needs: Needs, is_scheduled: bool, client: Option<Client>) {
        let (config, previous, reads) =
            (self.config.clone(), self.wanted.clone(), self.reads.clone());
        self.inputs.in_background(move || {
            let started = Instant::now();
            let fetch = if needs == Needs::Fetch { Fetch::run(&config) } else { Fetch::NotTried };
            let (took, order) = (started.elapsed(), reads.fetch_add(1, Ordering::SeqCst) + 1);
            Done::Pulled(Box::new(Pull {
                wanted: Wanted::load(&config, fetch, Some(&previous)),
                config,
                order,
                took,
                is_scheduled,
                client,
            }))
        });
    }

    pub(super) fn probe(&mut self) {
        if !self.config.verify.is_empty() && !std::mem::replace(&mut self.is_probing, true) {
            let config = self.config.clone();
            self.inputs.in_background(move || {
                Done::Probed(probes::run(&config, |name| name != probes::FETCH, None))
            });
        }
    }

    pub(super) fn verify(&mut self) {
        if !std::mem::replace(&mut self.is_verifying, true) {
            let (config, on_trial, after_changes) =
                (self.config.clone(), self.agent.probes_on_trial(), self.changes);
            self.inputs.in_background(move || Done::Verified {
                results: probes::run(
                    &config,
                    |name| on_trial.iter().any(|probe| probe == name),
                    None,
                ),
                after_changes,
            });
        }
    }

    pub(super) fn finish(&mut self, done: Done) {
        match done {
            Done::Pulled(pull) => self.pulled(*pull),
            Done::Probed(results) => {
                self.is_probing = false;
                self.agent.probes.extend(results);
            }
            Done::Verified { results, after_changes } => {
                self.is_verifying = false;
                if after_changes != self.changes && results.values().all(Result::is_ok) {
                    return self.verify();
                }
                let verdict = self.agent.conclude(&results, BY);
                self.agent.probes.extend(results);
                self.last_unasked_change =
                    self.last_unasked_change.take().map(|applied| applied.judged(&verdict));
                for (connection, applied) in self.awaiting_verdict.drain(..) {
                    connection.answer(applied.judged(&verdict));
                }
                // An undo that failed is tried again, but not back to back.
                self.next_pass = Instant::now()
                    + if verdict.error.is_some() && !verdict.changed {
                        RETRY
                    } else {
                        Duration::ZERO
                    };
            }
        }
    }

    fn pulled(&mut self, Pull { config, mut wanted, order, took, is_scheduled, client }: Pull) {
        let fetched = wanted.fetch != Fetch::NotTried;
        if !Arc::ptr_eq(&config, &self.config) {
            return self.pull(
                if fetched { Needs::Fetch } else { Needs::LastFetched },
                is_scheduled,
                client,
            );
        }
        if fetched {
            let reached =
                if let Fetch::Failed(error) = &wanted.fetch { Err(error.clone()) } else { Ok(()) };
            self.failed_fetches = if reached.is_ok() { 0 } else { self.failed_fetches + 1 };
            self.agent.probes.insert(probes::FETCH.into(), reached);
            self.readings.fetch = took;
        }
        if is_scheduled {
            self.next_fetch = Some(
                Instant::now() + fetch_pause(self.config.source.interval, self.failed_fetches),
            );
        }
        // Before the first fetch there may be nothing to read, and that is no news.
        let is_readable = wanted.error.is_none() || self.wanted.desired.has_policy();
        let is_news =
            fetched || (is_readable && !Arc::ptr_eq(&wanted.desired, &self.wanted.desired));
        if order < self.wanted_order {
            wanted = Wanted { fetch: wanted.fetch, ..self.wanted.clone() };
        } else if is_news {
            (self.wanted, self.wanted_order) =
                (Wanted { fetch: Fetch::NotTried, ..wanted.clone() }, order);
        }
        match client {
            Some(client) => self.serve(client, &wanted),
            None if is_news => drop(self.execute(&PASS, &wanted, BY)),
            None if std::mem::take(&mut self.has_new_approvals) => self.pass(),
            None => {}
        }
    }
}
