//! The one way into the kernel: snapshot, journal, commit, read back, record.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::report::Effect;
use super::session::Session;
use super::{AgentError, both_at_once, connections};
use crate::kernel::{Generation, KernelError, Known};
use crate::layout::{self, Layout};
use crate::plan::{Id, distance, has_landed, is_same_record, recall, rule_counts};
use crate::progress;
use crate::ruleset::{Digest, POLICY_TABLE, Ruleset, Table, Transaction};
use crate::store::{Entry, Image, Journal, Occasion, Probation, Seen, Snapshot};

/// How many snapshots are kept when there is no config to say.
const RETAIN_WITHOUT_CONFIG: usize = usize::MAX;

pub struct Commit {
    pub next: Ruleset,
    pub layout: Layout,
    pub occasion: Occasion,
    pub entry: Entry,
    pub spent: Vec<(Digest, BTreeSet<Id>)>,
    /// Its `snapshot` is filled in here, unless it has one.
    pub probation: Option<Probation>,
    /// For a rollback, the snapshot that it restores.
    pub restored: Option<String>,
    /// The hand edits that it adds or, if it revokes them, removes.
    pub hand_edits: Vec<Id>,
    /// For an apply, the feeds whose members a plain rollback of it leaves.
    pub feeds: Vec<String>,
    /// Whether it also updates one of those.
    pub updates_feeds: bool,
    /// Whether sets that have grown too large are cut into parts. A rescue leaves them as they are.
    pub splits_sets: bool,
}

impl Commit {
    pub fn new(next: Ruleset, occasion: Occasion, entry: Entry, layout: Layout) -> Self {
        Self {
            next,
            layout,
            occasion,
            entry,
            spent: Vec::new(),
            probation: None,
            restored: None,
            hand_edits: Vec::new(),
            feeds: Vec::new(),
            updates_feeds: false,
            splits_sets: false,
        }
    }
}

impl Session<'_> {
    /// What it takes to get from the kernel's tables to `next`, locked or not as they should be.
    pub fn transaction(&self, next: &mut Ruleset) -> Transaction {
        let wants_lock = self.agent.config.as_ref().ok().map(|config| config.lock);
        for table in &mut next.tables {
            let live =
                self.observed.live.table(&table.name).map_or(0, |live| live.flags & Table::LOCKED);
            table.flags = match (self.agent.is_daemon, wants_lock) {
                (true, Some(true)) => Table::LOCKED,
                (true, _) => 0,
                // A lock ends with its socket, so a single command neither takes one nor breaks one.
                (false, Some(false)) if live & Table::OWNED == 0 => 0,
                (false, _) => live,
            };
        }
        Transaction::between(&self.observed.live, next)
    }

    /// Makes the kernel hold `commit.next`, and says whether that took a change.
    pub fn commit(&mut self, commit: Commit) -> Result<bool, AgentError> {
        let Commit {
            next,
            layout,
            occasion,
            mut entry,
            spent,
            mut probation,
            restored,
            hand_edits,
            feeds,
            updates_feeds,
            splits_sets,
        } = commit;
        let with = |layout: Layout| {
            if splits_sets { layout.splitting_large_sets() } else { layout }.down(&next)
        };
        let has_trials = layout.has_counting_rules() || self.observed.layout.has_counting_rules();
        let (as_counted, mut next) =
            (has_trials.then(|| with(layout.counting_like(&self.observed.layout))), with(layout));
        let transaction = self.transaction(&mut next);
        let only_counts = transaction.is_empty()
            || as_counted.is_some_and(|mut next| self.transaction(&mut next).is_empty());
        if self.is_dry {
            self.report.changed |= !only_counts;
            return Ok(!only_counts);
        }
        if only_counts {
            return self.adjust_trials(next, &transaction).map(|()| false);
        }

        progress::step("saving a snapshot");

        let (id, commit) = (self.agent.store.snapshots.next_id(), self.state.commit.clone());
        let snapshot = Snapshot {
            id,
            time: self.now,
            commit,
            reason: format!("before {}", entry.message),
            occasion,
            restored,
            feeds,
            updates_feeds,
            revived: if occasion == Occasion::Rollback { hand_edits.clone() } else { Vec::new() },
        };
        entry.snapshot = Some(snapshot.id.clone());
        if let Some(new) = probation.as_mut().filter(|new| new.snapshot.is_empty()) {
            new.snapshot = snapshot.id.clone();
        }
        let (is_repair, seen_before) =
            (occasion == Occasion::Repair, self.agent.store.seen_stamp());
        let mut journal = Journal {
            entry,
            spent,
            probation,
            is_repair,
            occasion: Some(occasion),
            hand_edits,
            seen_before,
        };
        // A disabled host keeps its last seen tables, to go back to.
        let records_tables = occasion != Occasion::Disable;
        let released = self.release_journal();
        // The journal comes first: without it, the snapshot of a change that was never made would
        // stay, and be what `rollback` goes back to.
        let store = &self.agent.store;
        let before = self.observed.layout.down(&self.observed.base);
        let (noted, image) = both_at_once(
            || match released {
                Ok(()) if records_tables => store.save_pending(&journal, &next),
                other => other,
            },
            || Image::new(&snapshot, &before),
        );
        let saved = store.snapshots.save(&snapshot.id, image);
        journal.entry.snapshot.take_if(|_| saved.is_err());
        match saved.and(noted) {
            Err(error) if matches!(occasion, Occasion::Apply | Occasion::Feed) => {
                return Err(self.abandon(&snapshot, error.into()));
            }
            // A full disk must not stop a rollback or a repair.
            other => self.tolerate(other),
        }

        progress::step("committing");
        let had_no_rules = self
            .observed
            .live
            .table(POLICY_TABLE)
            .is_none_or(|table| table.rules().next().is_none());
        let is_confirmed = match self.send(&transaction, &mut next) {
            Ok(is_confirmed) => is_confirmed,
            // The next turn finds out from the journal.
            Err(error @ KernelError::Unclear) => {
                self.agent.effects.insert(Effect::Unknown);
                return Err(error.into());
            }
            Err(error) => return Err(self.abandon(&snapshot, error.into())),
        };
        drop(transaction);
        self.report.changed = true;
        self.agent.effects.insert(if is_repair { Effect::Repaired } else { Effect::RulesChanged });
        if records_tables {
            // Conntrack may have started only with these rules.
            self.report
                .warnings
                .extend(had_no_rules.then(connections::track_older).and_then(Result::err));
            self.read_back(next, is_confirmed);
        }
        self.settle(journal);
        // Otherwise the next boot would bring back what has just been rolled back.
        if let Some(restored) = snapshot
            .restored
            .as_ref()
            .filter(|_| !self.report.warnings.is_empty() && !self.is_seen_saved())
        {
            let linked = self.agent.store.link_seen_to(restored);
            self.tolerate(linked);
        }
        let retain =
            self.agent.config.as_ref().map_or(RETAIN_WITHOUT_CONFIG, |config| config.retain);
        let on_probation = self.state.probation.iter().map(|probation| &probation.snapshot);
        let needed: Vec<_> = on_probation.chain(&snapshot.restored).map(String::as_str).collect();
        let pruned = self.agent.store.snapshots.prune(retain, &needed);
        self.tolerate(pruned);
        Ok(true)
    }

    /// Count-only rules decide nothing, so changing only them takes no snapshot and no log entry.
    fn adjust_trials(
        &mut self,
        mut next: Ruleset,
        transaction: &Transaction,
    ) -> Result<(), AgentError> {
        if !transaction.is_empty() {
            let is_confirmed = self.send(transaction, &mut next)?;
            self.read_back(next, is_confirmed);
            let saved =
                self.seen.iter().try_for_each(|seen| self.agent.store.save_seen(&seen.ruleset));
            self.tolerate(saved);
        } else if !next.tables.is_empty() {
            self.remember(next);
        }
        Ok(())
    }

    fn is_seen_saved(&self) -> bool {
        let saved = self.agent.store.seen().ok().flatten();
        saved
            .filter(|_| !self.agent.store.is_seen_only_spare())
            .zip(self.seen.as_ref())
            .is_some_and(|(saved, seen)| distance(&saved.ruleset, &seen.ruleset) == 0)
    }

    /// Says whether the kernel's answer confirms the policy's rules, so that they need no listing.
    fn send(&mut self, transaction: &Transaction, next: &mut Ruleset) -> Result<bool, KernelError> {
        let echoes;
        (self.generation, echoes) = match self.agent.kernel.commit(transaction, self.generation) {
            Err(KernelError::Unclear) => (self.look_for(next)?, Vec::new()),
            answer => answer?,
        };
        Ok(next.table_mut(POLICY_TABLE).is_some_and(|table| transaction.confirm(table, &echoes)))
    }

    /// Finds out from the tables whether a commit that got no answer was made. If it was, gives their
    /// generation. If not, the turn starts again.
    fn look_for(&mut self, next: &Ruleset) -> Result<Generation, KernelError> {
        let reading = self.agent.kernel.read(None).map_err(|_| KernelError::Unclear)?;
        let was_made = match next.tables.is_empty() {
            true => reading.ruleset.tables.is_empty(),
            false => has_landed(Some(&self.observed.live), next, &reading.ruleset, false),
        };
        if was_made && reading.generation != self.generation {
            Ok(reading.generation)
        } else {
            Err(KernelError::Stale)
        }
    }

    /// The policy table of `next`, with only those sets that the commit has not touched.
    fn untouched(&self, next: &Ruleset) -> Option<Table> {
        let (before, mut after) =
            (self.observed.live.table(POLICY_TABLE)?, next.table(POLICY_TABLE)?.clone());
        after.sets.retain(|set| {
            before.set(&set.name).is_some_and(|old| Arc::ptr_eq(&old.elements, &set.elements))
        });
        Some(after)
    }

    fn read_back(&mut self, next: Ruleset, is_confirmed: bool) {
        progress::step("reading back");
        let untouched = self.untouched(&next);
        let known = untouched.as_ref().map(|table| Known {
            generation: self.generation,
            table,
            with_rules: is_confirmed,
        });
        let mut live = match self.agent.kernel.read(known) {
            Ok(reading) => {
                self.generation = reading.generation;
                self.has_old_counters &= reading.has_old_counters;
                reading.ruleset
            }
            Err(error) => {
                self.report.warnings.push(format!("the change could not be read back: {error}"));
                Ruleset::default()
            }
        };
        for table in &mut live.tables {
            if let Some(next) = next.table(&table.name) {
                recall(table, next);
            }
        }
        let is_as_sent = distance(&live, &next) == 0;
        self.observed.live = live.clone();
        // If someone has been quicker, the next pass takes their change for what it is: drift.
        let ruleset = if is_as_sent { live } else { next.with_table_handles_of(&live) };
        if !is_as_sent {
            self.report.warnings.push("the tables differ from what was just committed".into());
        }
        self.count_rules(rule_counts(&ruleset));
        self.has_seen_it_all = is_as_sent;
        (self.observed.base, self.observed.layout) = layout::up(ruleset.clone());
        self.seen = Some(Seen { ruleset, same_boot: true });
    }

    /// Records tables that needed no change, since hand edits in them must survive a flush too.
    fn remember(&mut self, ruleset: Ruleset) {
        let ruleset = ruleset.with_table_handles_of(&self.observed.live);
        if self
            .seen
            .as_ref()
            .is_none_or(|seen| !seen.same_boot || !is_same_record(&seen.ruleset, &ruleset))
        {
            let saved = self.agent.store.save_seen(&ruleset);
            self.tolerate(saved);
        }
        (self.seen, self.has_seen_it_all) = (Some(Seen { ruleset, same_boot: true }), true);
    }

    fn abandon(&mut self, snapshot: &Snapshot, error: AgentError) -> AgentError {
        let cleared = (self.agent.store.snapshots.discard(&snapshot.id))
            .and_then(|()| self.release_journal())
            .and_then(|()| self.agent.store.clear_pending());
        self.tolerate(cleared);
        error
    }
}
