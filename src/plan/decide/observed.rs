//! Everything that a decision may depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;

use super::{Attempt, Request};
use crate::plan::records::{Boot, Hold, Journal, Resolved, Snapshot, Stamp, State};
use crate::plan::{ApprovalFile, Desired, History, Seen, SignedFile};
use crate::policy::hosts::{Labels, Names};
use crate::policy::{Pin, SetName};
use crate::ruleset::{Generation, Ruleset};

/// The host at one moment, read while the state folder is locked.
pub struct Observed {
    pub now: Timestamp,
    pub boot: Option<Boot>,
    pub runner: Runner,
    /// `None` while the config is invalid, which a rescue must survive.
    pub settings: Option<Settings>,

    /// Our tables as the kernel holds them. Their rules have no owners yet.
    pub live: Ruleset,
    pub generation: Generation,
    /// Whether the policy's rules, and so their counters, come from an earlier reading.
    pub has_old_counters: bool,
    /// The process whose edit this pass is the first to see, if the daemon heard of one.
    pub culprit: Option<String>,
    /// The sets of the recorder that are to be replaced by empty ones. Their notes are on disk.
    pub full_pages: BTreeSet<String>,

    pub records: Records,
    pub snapshots: Snapshots,
    pub approvals: Vec<ApprovalFile>,
    /// The networks on this host's links, and its gateways. Only feeds need them.
    pub networks: Vec<IpNet>,
    pub resolved: Resolved,
    pub shortfall: Shortfall,
    /// What could not be read, and was done without.
    pub warnings: Vec<String>,
    /// What has failed while earlier decisions on this same observation were executed.
    pub failures: Vec<Failure>,
}

/// The kind of process that makes a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runner {
    Command,
    Daemon {
        /// Whether another tool keeps undoing its repairs.
        is_fought: bool,
    },
}

/// The part of the config that decisions depend on.
#[derive(Clone)]
pub struct Settings {
    pub pins: Vec<Pin>,
    /// Whether additions apply without approval.
    pub additions: bool,
    pub feeds: Vec<SetName>,
    pub alert_threshold: usize,
    pub approval_ttl: Duration,
    pub lock: bool,
    pub records_flows: bool,
    /// The names of the probes.
    pub probes: BTreeSet<String>,
}

/// What earlier passes have left in the state folder.
#[derive(Clone, Default)]
pub struct Records {
    pub state: Option<State>,
    /// A newer state that the daemon could not write, and goes by instead.
    pub unsaved: Option<State>,
    pub hold: Option<Hold>,
    pub seen: Option<Seen>,
    pub seen_stamp: Option<Stamp>,
    pub journal: Pending,
    /// Whether the run folder still has the mark that a pass puts there.
    pub is_boot_marked: bool,
}

/// The journal of a commit whose records were never finished.
#[derive(Clone, Default)]
pub enum Pending {
    #[default]
    None,
    Damaged,
    /// With the tables that the commit was to make.
    Found(Box<Journal>, Ruleset),
}

/// An error says why a snapshot cannot be read.
#[derive(Default)]
pub struct Snapshots {
    /// Newest first.
    pub list: Vec<Result<Snapshot, String>>,
    /// Those of [`Records::snapshots_needed`], with their tables.
    pub loaded: BTreeMap<String, Result<(Snapshot, Ruleset), String>>,
}

/// For `sync --require-commit`, why each of these has not reached that commit, if it has not.
#[derive(Default)]
pub struct Shortfall {
    pub source: Option<String>,
    /// Only worked out for a host that is held.
    pub host: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub attempt: Attempt,
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This process may not write our tables at all.
    Forbidden,
    /// The kernel objects to something in the transaction.
    Refused,
    Other,
}

/// What the host is asked to hold, read from its config and its source.
#[derive(Clone)]
pub struct Wanted {
    pub commit: Option<String>,
    /// Only the pins, if the source cannot be used.
    pub desired: Arc<Desired>,
    /// Those of the config, and those that the inventory adds.
    pub labels: Labels,
    pub names: Arc<Names>,
    /// The source's approval files, if this host takes any.
    pub signed: Arc<[SignedFile]>,
    pub history: Option<Arc<dyn History>>,
    /// Why the source cannot be used.
    pub error: Option<String>,
    pub fetch: Fetch,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fetch {
    NotTried,
    Done {
        /// The commit from before, if history was rewritten.
        forced: Option<String>,
    },
    Failed(String),
}

impl Wanted {
    /// For the commands that must work without git, and even without a config.
    pub fn only(pins: &[Pin]) -> Self {
        Self {
            commit: None,
            desired: Arc::new(Desired::new(None, pins)),
            labels: Labels::new(),
            names: Arc::default(),
            signed: Arc::default(),
            history: None,
            error: None,
            fetch: Fetch::NotTried,
            warnings: Vec::new(),
        }
    }
}

impl Observed {
    pub(super) fn pins(&self) -> &[Pin] {
        self.settings.as_ref().map_or(&[], |settings| &settings.pins)
    }

    pub(super) fn failure(&self, attempt: Attempt) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.attempt == attempt)
    }

    /// `attempt` or, if the kernel has refused that, its [bare](Attempt::bare) form. With neither
    /// left, it gives the last failure.
    pub(super) fn next_try(&self, attempt: Attempt) -> Result<Attempt, &Failure> {
        match (self.failure(attempt), attempt.bare()) {
            (None, _) => Ok(attempt),
            (Some(failure), Some(bare)) if failure.cause == Cause::Refused => self.next_try(bare),
            (Some(failure), _) => Err(failure),
        }
    }
}

impl Runner {
    pub fn is_fought(self) -> bool {
        self == Self::Daemon { is_fought: true }
    }
}

impl Records {
    pub fn latest_state(&self) -> Option<&State> {
        self.unsaved.as_ref().or(self.state.as_ref())
    }

    /// The snapshots whose tables a decision on `request` may need. They are too large to read all.
    pub fn snapshots_needed(&self, request: &Request, list: &Snapshots) -> BTreeSet<String> {
        let journal = match &self.journal {
            Pending::Found(journal, _) => Some(journal),
            Pending::None | Pending::Damaged => None,
        };
        let probations =
            (self.latest_state().and_then(|state| state.probation.as_ref()).into_iter())
                .chain(journal.and_then(|journal| journal.probation.as_ref()));
        let has_failed_probe =
            matches!(request, Request::Verify(results) if results.values().any(Result::is_err));
        let undoable =
            probations.filter(|probation| has_failed_probe || probation.confirm_by.is_some());
        let interrupted = journal.and_then(|journal| journal.entry.snapshot.as_ref());
        let targets = match request {
            Request::Rollback { to: Some(id), .. } => vec![id.clone()],
            // Which apply is the last depends on whether the interrupted commit has landed.
            Request::Rollback { .. } => [None, interrupted]
                .into_iter()
                .flat_map(|it| list.without(it).last_apply())
                .collect(),
            _ => Vec::new(),
        };
        undoable.map(|it| it.snapshot.clone()).chain(interrupted.cloned()).chain(targets).collect()
    }
}

impl Snapshots {
    /// All but the snapshot with this id, whose commit was never made.
    pub(super) fn without<'a>(&'a self, unmade: Option<&'a String>) -> UsableSnapshots<'a> {
        UsableSnapshots { all: self, unmade }
    }
}

/// The snapshots of changes that were really made.
#[derive(Clone, Copy)]
pub(super) struct UsableSnapshots<'a> {
    all: &'a Snapshots,
    unmade: Option<&'a String>,
}

impl<'a> UsableSnapshots<'a> {
    /// Newest first. An error says why one cannot be read.
    pub fn list(self) -> impl Iterator<Item = &'a Result<Snapshot, String>> {
        let list = self.all.list.iter();
        list.filter(move |it| !it.as_ref().is_ok_and(|it| Some(&it.id) == self.unmade))
    }

    /// Those that can be read, newest first.
    pub fn sound(self) -> impl Iterator<Item = &'a Snapshot> {
        self.list().flatten()
    }

    pub fn get(self, id: &str) -> Result<&'a (Snapshot, Ruleset), String> {
        match self.all.loaded.get(id) {
            Some(Ok(found)) if Some(&found.0.id) != self.unmade => Ok(found),
            Some(Err(error)) => Err(error.clone()),
            _ => Err(format!("there is no snapshot {id:?}; `fwagent snapshots` lists them")),
        }
    }

    /// The snapshot from before the last apply. After a rollback, that is the one it went to.
    pub fn last_apply(self) -> Result<String, String> {
        for snapshot in self.list() {
            let snapshot = snapshot.as_ref().map_err(|damage| {
                format!("{damage}; choose another with `fwagent rollback --to ID`")
            })?;
            if let Some(id) = snapshot.rollback_target() {
                return Ok(id.clone());
            }
        }
        Err("there is no apply to roll back; `fwagent disable` removes both tables".into())
    }
}
