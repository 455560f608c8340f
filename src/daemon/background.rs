//! The slow work that runs beside the loop: reading the source, the probes, and lookups.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Daemon;
use super::scheduler::{Event, Pull};
use crate::agent::{lookup, probes, wanted};
use crate::plan::{FETCH_PROBE, Fetch, Needs, ProbeResults, Wanted};

/// How many readings of the source have begun.
static READINGS: AtomicU64 = AtomicU64::new(0);

pub enum Done {
    /// With how long the fetch took.
    Pulled(Needs, Box<Pull>, Duration),
    Probed(ProbeResults),
    Verified(ProbeResults),
    LookedUp(lookup::Answers),
}

impl Daemon {
    pub(super) fn pull(&self, needs: Needs, last: Wanted) {
        let (config, reader) = (self.config.clone(), self.reader.clone());
        let work = move || {
            let started = Instant::now();
            let fetch =
                if needs == Needs::Fetch { wanted::fetch(&config) } else { Fetch::NotTried };
            let (took, order) = (started.elapsed(), READINGS.fetch_add(1, Ordering::SeqCst) + 1);
            let wanted = reader.load(&config, fetch);
            Done::Pulled(needs, Pull { wanted, order }.into(), took)
        };
        // If the work cannot be done, the last reading stands in, and a fetch counts as failed.
        self.inputs.in_background(work, move |why| {
            let fetch = match needs {
                Needs::Fetch => Fetch::Failed(format!("cannot fetch the source: {why}")),
                _ => Fetch::NotTried,
            };
            Done::Pulled(
                needs,
                Pull { wanted: Wanted { fetch, ..last }, order: 0 }.into(),
                Duration::ZERO,
            )
        });
    }

    pub(super) fn probe(&mut self) {
        if self.config.verify.is_empty() {
            return self.handle(Event::Probed);
        }
        let config = self.config.clone();
        self.inputs.in_background(
            move || Done::Probed(probes::run(&config, |name| name != FETCH_PROBE, None)),
            |_| Done::Probed(ProbeResults::new()),
        );
    }

    /// A probe that cannot be run has not passed.
    pub(super) fn verify(&self, names: BTreeSet<String>) {
        let (config, all) = (self.config.clone(), names.clone());
        self.inputs.in_background(
            move || Done::Verified(probes::run(&config, |name| names.contains(name), None)),
            move |why| {
                Done::Verified(all.into_iter().map(|name| (name, Err(why.clone()))).collect())
            },
        );
    }

    pub(super) fn take_result(&mut self, done: Done) {
        match done {
            Done::Pulled(needs, pull, took) => {
                let reached = match &pull.wanted.fetch {
                    Fetch::NotTried => None,
                    Fetch::Done { .. } => Some(Ok(())),
                    Fetch::Failed(error) => Some(Err(error.clone())),
                };
                if let Some(reached) = reached {
                    self.agent.probes.insert(FETCH_PROBE.into(), reached);
                    self.readings.fetch = took;
                }
                self.handle(Event::Pulled(needs, *pull));
            }
            Done::Probed(results) => {
                self.agent.probes.extend(results);
                self.handle(Event::Probed);
            }
            Done::Verified(results) => self.handle(Event::Verified(results)),
            Done::LookedUp(answers) => {
                self.take_answers(answers);
                self.handle(Event::LookedUp);
            }
        }
    }
}
