//! Acting on the host: observing it, executing a decision, and reporting what came of that.

mod advise;
pub mod arrival;
mod blame;
mod books;
mod commit;
mod connections;
pub mod evidence;
mod execute;
mod expiring;
pub mod explain;
mod harvest;
pub mod heap;
pub mod hits;
mod http;
pub mod last_allowed;
pub mod lookup;
mod monitor;
mod notify;
mod observe;
pub mod owners;
mod pass;
mod pin_watch;
pub mod probes;
pub mod report;
mod resolve;
pub mod rules;
mod setup;
pub mod signatures;
pub mod survey;
pub mod threads;
pub mod wanted;

use std::sync::Arc;
use std::time::Duration;

pub use pass::Aftermath;
pub use report::Report;
pub use setup::Setup;
pub use wanted::origin;

use crate::config::{Config, Paths};
use crate::dns::Lookups;
use crate::input::Problem;
use crate::kernel::{Kernel, KernelError};
use crate::plan::records::{Resolved, State};
use crate::plan::{Fetch, Needs, ProbeResults, Request, Runner};
use crate::store::{Store, StoreError};
use notify::Notifier;

/// How long a single command waits for its alerts to be delivered before it exits.
const LAST_ALERTS: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Config(#[from] Problem),
    #[error(transparent)]
    Kernel(#[from] KernelError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a rollback could not bring the hand edits back, so they stay: {0}")]
    NoWayBack(KernelError),
    #[error("{0}")]
    Refused(String),
}

pub struct Agent {
    pub setup: Setup,
    pub config: Result<Arc<Config>, Problem>,
    pub runner: Runner,
    pub kernel: Kernel,
    pub notifier: Notifier,
    /// How each probe did when it last ran.
    pub probes: ProbeResults,
    /// In the daemon, what the rules had counted when a pass last read that.
    pub hits: Option<hits::Hits>,
    /// How many packets the record of flows has had no room for, as of the last pass.
    pub overflowed: u64,
    pub resolved: Resolved,
    /// What is on disk of that. `None` until it has been read.
    saved_resolved: Option<Resolved>,
    lookups: Lookups,
    paths: Paths,
    store: Store,
    /// The daemon's memory of the last pass, if that left the kernel and the disk alike.
    recent: Option<observe::Recent>,
    /// The state, while it cannot be written to disk.
    unsaved: Option<State>,
}

impl Agent {
    pub fn open(setup: &Setup) -> Result<Self, AgentError> {
        let (kernel, config) = (Kernel::open()?, setup.load().map(Arc::new));
        let paths = config.as_ref().map_or_else(|_| setup.paths(), |config| config.paths.clone());
        let valid = config.as_deref().ok();
        Ok(Self {
            setup: setup.clone(),
            runner: Runner::Command,
            notifier: Notifier::new(host_name(valid), valid.map(|config| &config.alerts), &paths),
            probes: ProbeResults::new(),
            store: Store::new(&paths),
            hits: None,
            overflowed: 0,
            resolved: Resolved::default(),
            saved_resolved: None,
            lookups: Lookups::default(),
            recent: None,
            unsaved: None,
            kernel,
            config,
            paths,
        })
    }

    /// Takes a changed config into use. Its state folder and run folder must be the old ones.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.notifier.reconfigure(host_name(Some(&config)), &config.alerts);
        self.probes.clear();
        (self.paths, self.config) = (config.paths.clone(), Ok(config));
    }

    /// Does all of `request` here and now, with the fetch before it and the probes after it.
    pub fn run_alone(&mut self, request: &Request, by: &str) -> Report {
        let wanted = match (&self.config, request.needs()) {
            (config, Needs::Nothing) => wanted::pins_only(config.as_deref().ok()),
            (Ok(config), Needs::LastFetched) => wanted::load(config, Fetch::NotTried),
            (Ok(config), Needs::Fetch) => {
                match crate::store::create_private_dir(&config.paths.state) {
                    Ok(()) => wanted::load(config, wanted::fetch(config)),
                    Err(error) => return Report::failure(error),
                }
            }
            (Err(problem), _) => return Report::failure(problem),
        };
        if matches!(request, Request::Sync { .. }) {
            self.retry_failing_probes();
        }
        let (mut report, Aftermath { probes: required, .. }) = self.run(request, &wanted, by);
        if let Some(config) = self.config.clone().ok().filter(|_| !required.is_empty()) {
            let results = probes::run(&config, |name| required.contains(name), None);
            let pins = wanted::pins_only(Some(&config));
            report = report.judged(&self.run(&Request::Verify(results), &pins, by).0);
        }
        self.notifier.flush(LAST_ALERTS);
        self.notifier.finish(&mut report);
        report
    }

    /// Without a daemon, nothing else would notice that a probe passes again.
    fn retry_failing_probes(&mut self) {
        let failing = self.store.state().ok().flatten().unwrap_or_default().failing_probes;
        if let Ok(config) = &self.config {
            self.probes.extend(probes::run(config, |name| failing.contains_key(name), None));
        }
    }

    /// How long to wait for something slow: the `daemon` has other work, and a command has none.
    fn patience(&self, daemon: Duration) -> Option<Duration> {
        (self.runner != Runner::Command).then_some(daemon)
    }
}

fn host_name(config: Option<&Config>) -> String {
    let configured = config.and_then(|config| config.labels.get("name").cloned());
    configured.unwrap_or_else(|| {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    })
}
