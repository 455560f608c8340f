//! The health of the host after a pass: its probes, conntrack, the pins, and the use of its rules.

use std::borrow::Cow;
use std::time::Duration;

use jiff::SignedDuration;

use super::execute::Executor;
use super::expiring;
use super::hits::Hits;
use super::report::PinReport;
use crate::flows::LONGEST_GAP;
use crate::kernel::conntrack::{self, Occupancy};
use crate::kernel::{Depth, Known};
use crate::layout;
use crate::plan::records::{Alert, AlertKind, State};
use crate::plan::{Host, Runner, counters, drops, recall};
use crate::ruleset::{POLICY_TABLE, Ruleset};
use crate::store::Usage;

/// The percentages of conntrack's limit at which `conntrack-full` starts and ends.
const NEARLY_FULL: u64 = 90;
const ROOMY: u64 = 80;

#[derive(Default)]
pub(super) struct Health {
    pub pins: Vec<PinReport>,
    pub conntrack: Option<Occupancy>,
    pub usage: Usage,
    /// Whether `usage` differs from what is on disk.
    pub is_usage_new: bool,
}

impl Executor<'_> {
    pub(super) fn monitor(&mut self, host: &mut Host, needs_counters: bool) -> Health {
        self.note_failing_probes(&mut host.state);
        let conntrack = watch_conntrack(host);
        let pins = self.books.agent.watch_pins(host, conntrack, self.now);
        let needs_counters = needs_counters || expiring::is_any_due(&host.tables.base, self.now);
        let tables = match self.freshness.has_old_counters {
            false => Some(Cow::Borrowed(&host.tables.base)),
            true => {
                needs_counters.then(|| self.with_current_counters(host)).flatten().map(Cow::Owned)
            }
        };
        let Some(tables) = tables else { return Health { pins, conntrack, ..Health::default() } };
        let agent = &mut *self.books.agent;
        let known = agent.store.usage();
        let usage = known.updated(&counters(&tables), self.now).with_drops(&drops(&tables));
        if agent.runner != Runner::Command {
            agent.hits = Some(Hits::new(&tables, &usage));
        }
        let keep = agent.config.as_ref().map_or(Duration::MAX, |config| config.flows.keep);
        for alert in expiring::alerts(&host.tables.base, &usage, &agent.resolved, keep, self.now) {
            host.alerts.raise(alert);
        }
        Health { pins, conntrack, is_usage_new: usage != known, usage }
    }

    /// Follows a commit that has put back lost tables or a snapshot, with the counters that they were
    /// saved with.
    pub(super) fn resume_watching_use(&mut self, host: &Host) {
        if self.freshness.has_old_counters {
            return;
        }
        // The use of a rule since the last pass is lost with its table.
        let gap = match self.last_synced.map(|it| self.now.duration_since(it)) {
            _ if host.tables.lost_tables.is_empty() => SignedDuration::ZERO,
            Some(gap) if gap <= LONGEST_GAP => gap.max(SignedDuration::ZERO),
            _ => SignedDuration::MAX,
        };
        let (store, tables) = (&self.books.agent.store, &host.tables.base);
        let known = store.usage();
        let usage =
            known.clone().restored(&counters(tables), &drops(tables)).unwatched(gap, self.now);
        if usage != known {
            self.books.tolerate(store.save_usage(&usage));
        }
    }

    fn with_current_counters(&mut self, host: &Host) -> Option<Ruleset> {
        let (generation, table) =
            (self.freshness.generation, host.tables.live.table(POLICY_TABLE)?);
        let known = Known { generation, table, depth: Depth::Counters };
        let mut live = self.books.agent.kernel.read(Some(known)).ok()?.ruleset;
        recall(live.table_mut(POLICY_TABLE)?, table);
        Some(layout::up(live).0)
    }

    /// Warns of each probe that failed when it last ran, in this command or an earlier one.
    fn note_failing_probes(&mut self, state: &mut State) {
        let agent = &self.books.agent;
        let Ok(config) = &agent.config else { return };
        let mut known = std::mem::take(&mut state.failing_probes);
        let failing = config.verify.iter().filter_map(|probe| {
            let why = match agent.probes.get(&probe.name) {
                Some(result) => result.clone().err(),
                None => known.remove(&probe.name),
            };
            Some((probe.name.clone(), why?))
        });
        state.failing_probes = failing.collect();
        self.books.warnings.extend(state.failing_probes.iter().map(|(name, why)| {
            let name = name.escape_debug();
            format!("the probe \"{name}\" is failing already ({why}), so it guards no change")
        }));
    }
}

/// A full table drops new connections before any rule sees them, those to the pins too.
fn watch_conntrack(host: &mut Host) -> Option<Occupancy> {
    let table = conntrack::occupancy()?;
    let is_firing = host.state.alerts.iter().any(|alert| alert.kind == AlertKind::ConntrackFull);
    if table.is_at_least(if is_firing { ROOMY } else { NEARLY_FULL }) {
        let message = format!(
            "the conntrack table has {} of at most {} entries, and when full drops new connections, to the pins too; raise net.netfilter.nf_conntrack_max",
            table.entries, table.limit
        );
        host.alerts.raise(Alert::new(AlertKind::ConntrackFull, message));
    }
    Some(table)
}
