//! Running the probes in the background, and acting on their verdict.

use std::time::{Duration, Instant};

use super::{BY, Daemon, Done};
use crate::agent::probes::{self, Results};

const RETRY: Duration = Duration::from_secs(5);

impl Daemon {
    /// Runs the probes, to know how they do when nothing is being applied.
    pub(super) fn probe(&mut self) {
        if !self.config.verify.is_empty() && !std::mem::replace(&mut self.is_probing, true) {
            let config = self.config.clone();
            self.inputs.in_background(
                move || Done::Probed(probes::run(&config, |name| name != probes::FETCH, None)),
                |_| Done::Probed(Results::new()),
            );
        }
    }

    pub(super) fn probed(&mut self, results: Results) {
        self.is_probing = false;
        self.agent.probes.extend(results);
    }

    /// Runs the probes that the last change must pass. One that cannot be run has not passed.
    pub(super) fn verify(&mut self) {
        if std::mem::replace(&mut self.is_verifying, true) {
            return;
        }
        let (config, on_trial, after_changes) =
            (self.config.clone(), self.agent.probes_on_trial(), self.changes);
        let (names, done) =
            (on_trial.clone(), move |results| Done::Verified { results, after_changes });
        self.inputs.in_background(
            move || done(probes::run(&config, |name| on_trial.iter().any(|it| it == name), None)),
            move |why| done(names.into_iter().map(|name| (name, Err(why.clone()))).collect()),
        );
    }

    pub(super) fn verified(&mut self, results: Results, after_changes: u64) {
        self.is_verifying = false;
        if after_changes != self.changes && results.values().all(Result::is_ok) {
            return self.verify();
        }
        let verdict = self.agent.conclude(&results, BY);
        self.agent.probes.extend(results);
        self.announce(&verdict);
        // An undo that failed is tried again, but not back to back.
        let has_failed = verdict.error.is_some() && !verdict.changed;
        self.next_pass = Instant::now() + if has_failed { RETRY } else { Duration::ZERO };
    }
}
