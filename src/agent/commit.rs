//! The way into the kernel: journal, snapshot, commit, read back, record.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::execute::{DAEMON_PATIENCE, Executor};
use super::report::Effect;
use super::threads::both_at_once;
use super::{AgentError, connections, heap, probes};
use crate::kernel::{Depth, Kernel, KernelError, Known};
use crate::plan::records::{Journal, Snapshot, State};
use crate::plan::{Commit, Host, Review, Write, distance, has_landed, recall, rule_counts};
use crate::ruleset::{Generation, POLICY_TABLE, Rule, Ruleset, Table, by_name};
use crate::store::StoreError;
use crate::{layout, progress};

/// How long the daemon waits, once, for a probe that has no earlier result to go by.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

/// If a commit leaves fewer rules alone than this, those are read back too, for their counters.
const MOST_LISTED_AGAIN: usize = 1000;

/// Ahead of a transaction with more bytes, what planning has freed is given back, to lower the peak.
const TRIM_HEAP_FROM: usize = 1 << 20;

impl Executor<'_> {
    pub(super) fn commit(
        &mut self,
        commit: Commit,
        host: &mut Host,
        review: Option<&Review>,
    ) -> Result<(), AgentError> {
        if commit.write.transaction().messages().len() > TRIM_HEAP_FROM {
            heap::release_unused();
        }
        let passing = self.passing(&commit.probes);
        let store = &self.books.agent.store;
        let (snapshot, mut journal) =
            commit.records(store.snapshots.next_id(), passing, store.seen_stamp());
        match self.write_ahead(&commit, &snapshot, &mut journal) {
            Err(error) if commit.needs_its_records() => {
                self.books.discard_journal(Some(snapshot.id));
                return Err(error.into());
            }
            written => self.books.tolerate(written),
        }

        progress::step("committing");
        let is_remembered = commit.is_remembered();
        let Commit { write, next, starts_conntrack, .. } = commit;
        let review = review.filter(|_| write.transaction().is_large());
        let (kernel, live) = (&mut self.books.agent.kernel, &host.tables.live);
        // Conntrack hears of the idle connections at once, before a closed default can meet one.
        let make = || {
            let generation = send(kernel, write, &next, live)?;
            Ok((generation, starts_conntrack.then(connections::track_older)))
        };
        let made = match review {
            Some(review) => while_describing(review, make),
            None => make(),
        };
        let (generation, tracked) = match made {
            Ok(made) => made,
            // The next pass finds out from the journal.
            Err(error @ KernelError::Unclear) => {
                self.effects.insert(Effect::Unknown);
                return Err(error.into());
            }
            Err(error) => {
                self.books.discard_journal(Some(snapshot.id));
                return Err(error.into());
            }
        };
        // The change is in the kernel, so nothing from here on may fail it.
        self.effects.insert(if journal.is_repair {
            Effect::Repaired
        } else {
            Effect::RulesChanged
        });
        self.books.warn(tracked.and_then(Result::err));
        let seen = is_remembered.then(|| self.read_back(next, generation, host));
        host.state.record(&journal);
        self.books.finish_journal(&host.state, seen.as_ref(), Some(journal.entry));
        if let Some((restored, seen)) = snapshot.restored.as_ref().zip(seen) {
            self.secure_rollback(restored, &seen);
        }
        if is_remembered && (snapshot.restored.is_some() || !host.tables.lost_tables.is_empty()) {
            self.resume_watching_use(host);
        }
        self.prune_snapshots(&snapshot, &host.state);
        Ok(())
    }

    pub(super) fn keep_up(
        &mut self,
        write: Write,
        next: Ruleset,
        host: &mut Host,
    ) -> Result<(), AgentError> {
        let generation = send(&mut self.books.agent.kernel, write, &next, &host.tables.live)?;
        let seen = self.read_back(next, generation, host);
        self.books.tolerate(self.books.agent.store.save_seen(&seen));
        Ok(())
    }

    /// Runs the probes with these `names`. In the daemon, one that is slow now goes by its last result.
    fn passing(&mut self, names: &BTreeSet<String>) -> BTreeSet<String> {
        let agent = &mut *self.books.agent;
        let Ok(config) = &agent.config else { return BTreeSet::new() };
        let all_known = names.iter().all(|name| agent.probes.contains_key(name));
        let patience = agent.patience(if all_known { DAEMON_PATIENCE } else { FIRST_PATIENCE });
        agent.probes.extend(probes::run(config, |name| names.contains(name), patience));
        let passes = |name: &&String| {
            agent.probes.entry(name.to_string()).or_insert(Err("it did not answer".into())).is_ok()
        };
        names.iter().filter(passes).cloned().collect()
    }

    /// Saves the journal, and then the snapshot. In the other order, a crash could leave the snapshot
    /// of a change that was never made, and `rollback` would go back to that.
    fn write_ahead(
        &mut self,
        commit: &Commit,
        snapshot: &Snapshot,
        journal: &mut Journal,
    ) -> Result<(), StoreError> {
        progress::step("saving a snapshot");
        let (released, store) = (self.books.release_journal(), &self.books.agent.store);
        let noted = match released {
            Ok(()) if commit.is_remembered() => store.save_pending(journal, &commit.next),
            other => other,
        };
        let saved = store.snapshots.save(snapshot, &commit.before);
        journal.entry.snapshot.take_if(|_| saved.is_err());
        saved.and(noted)
    }

    /// Brings `host` up to date with the kernel, and gives the tables to keep as last seen.
    fn read_back(&mut self, next: Ruleset, generation: Generation, host: &mut Host) -> Ruleset {
        progress::step("reading back");
        let untouched = untouched(&host.tables.live, &next);
        let known = untouched.as_ref().map(|table| {
            let is_large = table.rule_count() >= MOST_LISTED_AGAIN;
            Known {
                generation,
                table,
                depth: if is_large { Depth::Changes } else { Depth::Counters },
            }
        });
        self.freshness.generation = generation;
        let mut live = match self.books.agent.kernel.read(known) {
            Ok(reading) => {
                self.freshness.generation = reading.generation;
                self.freshness.has_old_counters &= reading.has_old_counters;
                reading.ruleset
            }
            Err(error) => {
                self.books.warnings.push(format!("the change could not be read back: {error}"));
                Ruleset::default()
            }
        };
        for table in &mut live.tables {
            if let Some(next) = next.table(&table.name) {
                recall(table, next);
            }
        }
        let seen = if distance(&live, &next) == 0 {
            self.freshness.exact.insert(live.clone()).clone()
        } else {
            // Someone has been quicker, and the next pass takes their change for what it is: drift.
            self.books.warnings.push("the tables differ from what was just committed".into());
            next.with_table_handles_of(&live)
        };
        host.alerts.count_rules(&mut host.state, rule_counts(&seen));
        (host.tables.base, host.tables.layout) =
            layout::up_expecting(seen.clone(), &host.tables.base);
        host.tables.live = live;
        seen
    }

    /// If the tables could not be saved, the snapshot that was `restored` stands in for them.
    /// Otherwise the next boot would bring back what has just been rolled back.
    fn secure_rollback(&mut self, restored: &str, seen: &Ruleset) {
        let store = &self.books.agent.store;
        let is_saved = || {
            let saved = store.seen().ok().flatten().filter(|_| !store.is_seen_only_spare());
            saved.is_some_and(|saved| distance(&saved.ruleset, seen) == 0)
        };
        if self.books.has_failed_to_write && !is_saved() {
            self.books.tolerate(store.link_seen_to(restored));
        }
    }

    /// Without a config to say how many to keep, those from before applies and commands all stay.
    fn prune_snapshots(&mut self, newest: &Snapshot, state: &State) {
        let agent = &self.books.agent;
        let retain = agent.config.as_ref().map_or(usize::MAX, |config| config.retain);
        let on_probation = state.probation.iter().map(|probation| &probation.snapshot);
        let needed: Vec<_> = on_probation.chain(&newest.restored).collect();
        self.books.tolerate(agent.store.snapshots.prune(retain, &needed));
    }
}

/// If the kernel gives no answer, its tables show whether the commit from `live` was made. If it
/// was not, the pass starts again.
fn send(
    kernel: &mut Kernel,
    write: Write,
    next: &Ruleset,
    live: &Ruleset,
) -> Result<Generation, KernelError> {
    let read_at = write.generation();
    let reading = match kernel.commit(write) {
        Err(KernelError::Unclear) => kernel.read(None).map_err(|_| KernelError::Unclear)?,
        answer => return answer,
    };
    let was_made = match next.tables.is_empty() {
        true => reading.ruleset.tables.is_empty(),
        false => has_landed(Some(live), next, &reading.ruleset, false),
    };
    (was_made && reading.generation != read_at)
        .then_some(reading.generation)
        .ok_or(KernelError::Stale)
}

/// The kernel takes about as long over a large transaction as it takes to describe what waits.
fn while_describing<T: Send>(
    review: &Review,
    commit: impl FnOnce() -> Result<T, KernelError> + Send,
) -> Result<T, KernelError> {
    let commit = Mutex::new(Some(commit));
    let once = || commit.lock().ok()?.take().map(|commit| commit());
    both_at_once(|| review.impacts(), once).1.unwrap_or(Err(KernelError::Unclear))
}

/// The policy table of `next`, with only those chains and sets that the commit has not touched.
fn untouched(before: &Ruleset, next: &Ruleset) -> Option<Table> {
    let (before, mut after) = (before.table(POLICY_TABLE)?, next.table(POLICY_TABLE)?.clone());
    let (chains, sets) =
        (by_name(&before.chains, |it| &it.name), by_name(&before.sets, |it| &it.name));
    after.chains.retain(|chain| {
        chains.get(&*chain.name).is_some_and(|old| Rule::are_the_same(&old.rules, &chain.rules))
    });
    after.sets.retain(|set| {
        sets.get(&*set.name).is_some_and(|old| Arc::ptr_eq(&old.elements, &set.elements))
    });
    Some(after)
}
