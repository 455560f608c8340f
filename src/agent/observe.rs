//! Reading all that a decision depends on. Nothing is written.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;

use super::threads::both_at_once;
use super::{Agent, AgentError, heap, origin, signatures};
use crate::config::Config;
use crate::kernel::{Depth, Known, Reading, routes, sockets};
use crate::plan::records::Stamp;
use crate::plan::{
    self, Desired, Needs, Observed, Pending, Records, Request, Seen, Settings, Shortfall,
    Snapshots, Wanted,
};
use crate::ruleset::{Generation, POLICY_TABLE, Ruleset};
use crate::store::{Lock, StoreError, approvals, boot};
use crate::{layout, progress};

/// How long the daemon waits for a command's lock, before it raises an alert and feeds its watchdog.
const LOCK_PATIENCE: Duration = Duration::from_secs(45);

/// The last seen tables, which were also the kernel's at this generation. With them, the daemon
/// need not read everything again.
pub(super) struct Recent {
    pub tables: Ruleset,
    pub generation: Generation,
    /// The stamps of the files that have them, in case anyone has touched those since.
    pub stamps: [Option<Stamp>; 2],
    /// How much of them the next pass lists all the same.
    pub depth: Depth,
    /// What that pass asked for, until the two share their rules.
    pub desired: Option<Arc<Desired>>,
}

impl Agent {
    /// What is observed stays true of the state folder for as long as the lock is kept.
    pub(super) fn observe(
        &mut self,
        request: &Request,
        wanted: &Wanted,
    ) -> Result<(Observed, Lock), AgentError> {
        let lock = self.store.lock(self.patience(LOCK_PATIENCE))?;
        let mut warnings = Vec::new();
        let state = salvage(self.store.state(), &mut warnings)?;
        if self.saved_resolved.is_none() {
            let saved = salvage(self.store.resolved(), &mut warnings)?;
            self.resume_resolving(saved.unwrap_or_default());
        }
        let (Reading { ruleset: live, generation, has_old_counters }, seen) =
            self.read_tables(&mut warnings)?;
        let culprit = self.kernel.watch().and_then(|watch| watch.culprit(generation));
        let pending = self.store.pending();
        let is_damaged = matches!(pending, Err(StoreError::Damaged { .. }));
        let journal = match salvage(pending, &mut warnings)? {
            Some((journal, next)) => Pending::Found(journal.into(), next),
            None if is_damaged => Pending::Damaged,
            None => Pending::None,
        };
        let records = Records {
            state,
            unsaved: self.unsaved.clone(),
            hold: self.store.hold(),
            seen,
            seen_stamp: self.store.seen_stamp(),
            journal,
            is_boot_marked: self.store.is_boot_marked(),
        };

        let (config, is_sync) = (self.config.as_deref().ok(), request.needs() != Needs::Nothing);
        if let Some(watch) = self.kernel.watch().filter(|_| is_sync) {
            watch.settle(generation);
        }
        let has_feeds = is_sync && config.is_some_and(|config| !config.feeds.is_empty());
        let needs_approvals = is_sync || matches!(request, Request::Emergency { .. });
        let (now, mut approvals) = (Timestamp::now(), Vec::new());
        // The ledger relies on these being read after the kernel.
        if needs_approvals {
            approvals = approvals::read_all(&self.paths.approvals);
            let signers = config.and_then(|config| config.signers.as_ref());
            approvals
                .extend(signers.into_iter().flat_map(|it| signatures::verified(wanted, it, now)));
        }
        let mut observed = Observed {
            snapshots: self.read_snapshots(request, &records),
            approvals,
            networks: if has_feeds { networks(&mut warnings) } else { Vec::new() },
            shortfall: shortfall(config, request, wanted, &records),
            now: Timestamp::now(),
            boot: boot::current(),
            runner: self.runner,
            settings: config.map(settings),
            failures: Vec::new(),
            resolved: Default::default(),
            live,
            generation,
            has_old_counters,
            culprit,
            full_pages: BTreeSet::new(),
            records,
            warnings,
        };
        self.note_resolvables(&mut observed, request, wanted);
        Ok((observed, lock))
    }

    /// Makes the next pass compare everything, and read every counter.
    pub fn look_closely(&mut self) {
        self.recent.take_if(|_| !self.store.is_seen_sound());
        self.recent.iter_mut().for_each(|recent| recent.depth = Depth::Everything);
    }

    /// Gives back the memory that the daemon does not need between passes.
    pub fn rest(&mut self) {
        if let Some(Recent { tables, desired, .. }) = &mut self.recent {
            desired.take().inspect(|desired| tables.share_rules_with(&desired.ruleset));
        }
        heap::release_unused();
    }

    /// Our tables as they are, without counting rules and ended rules, and everyone else's.
    pub(super) fn all_tables(&mut self, wanted: &Wanted) -> Result<(Ruleset, Ruleset), AgentError> {
        // Of all requests, `confirm` needs the least beyond the tables and the records.
        let (observed, _lock) = self.observe(&Request::Confirm, wanted)?;
        let (ours, _) = layout::up(plan::owned_tables(&observed, &wanted.desired));
        Ok((ours.without_ended(observed.now), self.kernel.read_others()?))
    }

    /// The kernel's tables, and the last seen ones.
    fn read_tables(
        &mut self,
        warnings: &mut Vec<String>,
    ) -> Result<(Reading, Option<Seen>), AgentError> {
        progress::step("reading the kernel");
        let recent = self.recent.take().filter(|it| self.store.seen_stamps() == Some(it.stamps));
        let Some(Recent { tables, generation, depth, .. }) = recent else {
            let (reading, seen) = both_at_once(|| self.kernel.read(None), || self.store.seen());
            return Ok((reading?, salvage(seen, warnings)?));
        };
        let known = tables.table(POLICY_TABLE).map(|table| Known { generation, table, depth });
        Ok((self.kernel.read(known)?, Some(Seen { ruleset: tables, same_boot: true })))
    }

    fn read_snapshots(&self, request: &Request, records: &Records) -> Snapshots {
        let mut snapshots = Snapshots::default();
        let names_one =
            matches!(request, Request::Rollback { .. } | Request::Status | Request::Restore);
        if names_one || !records.snapshots_needed(request, &snapshots).is_empty() {
            let list = self.store.snapshots.list().into_iter();
            snapshots.list = list.map(|header| header.map_err(|it| it.to_string())).collect();
        }
        for id in records.snapshots_needed(request, &snapshots) {
            let loaded = self.store.snapshots.load(&id).map_err(|error| error.to_string());
            snapshots.loaded.insert(id, loaded);
        }
        snapshots
    }
}

fn settings(config: &Config) -> Settings {
    Settings {
        pins: config.pins.clone(),
        additions: config.additions,
        feeds: config.feeds.clone(),
        alert_threshold: config.alert_threshold,
        approval_ttl: config.approval_ttl,
        lock: config.lock,
        records_flows: config.flows.record,
        probes: config.verify.iter().map(|probe| probe.name.clone()).collect(),
    }
}

fn networks(warnings: &mut Vec<String>) -> Vec<IpNet> {
    let neighbours = routes::neighbours().unwrap_or_else(|errno| {
        warnings.push(format!(
            "the routes could not be read ({}), so a feed may cover a new gateway or link",
            errno.desc()
        ));
        BTreeSet::new()
    });
    sockets::networks().into_iter().chain(neighbours).collect()
}

fn shortfall(
    config: Option<&Config>,
    request: &Request,
    wanted: &Wanted,
    records: &Records,
) -> Shortfall {
    let (Some(config), Request::Sync { require_commit: Some(required), .. }) = (config, request)
    else {
        return Shortfall::default();
    };
    let why_not = |place: &str, commit: Option<&str>| {
        // Without a commit there is still something to say: a plain folder never has one.
        match origin(config).descends_from(commit.unwrap_or(required), required) {
            Ok(true) if commit.is_some() => None,
            Ok(_) => {
                let commit = commit.map_or("no commit".into(), |commit| format!("{commit:.7}"));
                Some(format!("{place} {commit}, and has not reached {}", required.escape_debug()))
            }
            Err(error) => Some(error.to_string()),
        }
    };
    let host = records.hold.as_ref().and_then(|hold| {
        let place =
            if hold.is_disabled() { "the host is disabled at" } else { "the host is held at" };
        why_not(place, records.latest_state().and_then(|state| state.commit.as_deref()))
    });
    Shortfall { source: why_not("the source is at", wanted.commit.as_deref()), host }
}

/// A damaged record is reported and done without. One from a later version is never overwritten.
fn salvage<T>(
    read: Result<Option<T>, StoreError>,
    warnings: &mut Vec<String>,
) -> Result<Option<T>, StoreError> {
    match read {
        Err(error @ StoreError::Damaged { .. }) => {
            warnings.push(format!("{error}; going on without it"));
            Ok(None)
        }
        other => other,
    }
}
