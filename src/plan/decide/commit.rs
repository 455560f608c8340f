//! A change of the kernel, with the authority for it. Nothing outside `decide` can make one.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Attempt, Draft, Operation, Runner, Step, expiry};
use crate::layout::{self, Layout};
use crate::plan::records::{Entry, Journal, Occasion, Probation, Resolved, Snapshot, Stamp};
use crate::plan::{Id, is_same_record};
use crate::ruleset::{Digest, Generation, POLICY_TABLE, Ruleset, Set, Table, Transaction};

/// What the kernel writer takes.
pub struct Write {
    transaction: Transaction,
    generation: Generation,
    authority: Authority,
}

/// Why a change may be made. All but the first two are the exceptions to G1 and G2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Authority {
    /// It cuts no traffic and removes only what has ended, or it puts back a lost table.
    Safe,
    /// With the content of each approval that it spends, and the items that it spends it on.
    Approved(Vec<(Digest, BTreeSet<Id>)>),
    Provisioning,
    Feed,
    /// The addresses of a name follow the DNS.
    Dns,
    /// The agent takes back its own failed apply.
    Undo,
    /// A person typed `rollback`, `allow`, `block`, `revoke` or `disable`.
    Command,
}

/// A write that changes rules, with all that is recorded of it.
pub struct Commit {
    pub write: Write,
    /// The tables for its snapshot, in the kernel's form.
    pub before: Ruleset,
    pub next: Ruleset,
    /// Whether the policy had no rules, so that conntrack may start only with these.
    pub starts_conntrack: bool,
    /// The probes to run first. Those that pass must pass afterwards too.
    pub probes: BTreeSet<String>,
    bookkeeping: Bookkeeping,
}

/// A change as a command proposes it.
pub(super) struct Proposal {
    pub next: Ruleset,
    pub layout: Layout,
    pub authority: Authority,
    pub probes: BTreeSet<String>,
    pub bookkeeping: Bookkeeping,
}

/// What goes in a commit's journal and in its snapshot.
#[derive(Clone)]
pub(super) struct Bookkeeping {
    pub occasion: Occasion,
    pub entry: Entry,
    /// The source's commit that the host has followed until now.
    pub followed: Option<String>,
    /// The probation that goes on, if there is one. This commit is undone together with that one.
    pub probation: Option<Probation>,
    pub confirm_by: Option<Timestamp>,
    /// For a rollback, the snapshot that it restores.
    pub restored: Option<String>,
    /// The hand edits that it adds or, if it revokes them, removes.
    pub hand_edits: Vec<Id>,
    /// For an apply, the feeds whose members a plain rollback of it leaves.
    pub feeds: Vec<String>,
    /// Whether it also updates one of those.
    pub updates_feeds: bool,
}

/// The write that gives the `live` sets of names the addresses that they have now, unless they have those.
pub fn follow_names(live: Vec<Set>, resolved: &Resolved, generation: Generation) -> Option<Write> {
    let pairs = live.into_iter().map(|set| {
        let mut next = set.clone();
        resolved.fill_set(&mut next);
        (set, next)
    });
    let transaction = Transaction::of_members(&Vec::from_iter(pairs));
    (!transaction.is_empty()).then_some(Write {
        transaction,
        generation,
        authority: Authority::Dns,
    })
}

impl Write {
    pub fn transaction(&self) -> &Transaction {
        &self.transaction
    }

    /// The generation at which the tables were read. The kernel refuses it if they have changed.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }
}

impl Commit {
    /// Whether it must wait for its snapshot. A full disk must not stop a rollback or a repair.
    pub fn needs_its_records(&self) -> bool {
        matches!(self.bookkeeping.occasion, Occasion::Apply | Occasion::Feed)
    }

    /// Whether `next` becomes the last seen tables. A disabled host keeps the old ones, to go back to.
    pub fn is_remembered(&self) -> bool {
        self.bookkeeping.occasion != Occasion::Disable
    }

    /// Its snapshot and its journal, given the snapshot's `id` and the probes that are `passing`.
    pub fn records(
        &self,
        id: String,
        passing: BTreeSet<String>,
        seen_before: Option<Stamp>,
    ) -> (Snapshot, Journal) {
        let Bookkeeping { occasion, entry, followed, probation, confirm_by, hand_edits, .. } =
            self.bookkeeping.clone();
        let new = Probation { snapshot: id.clone(), probes: BTreeSet::new(), confirm_by: None };
        let mut probation = probation.unwrap_or(new);
        probation.probes.extend(passing);
        probation.confirm_by = probation.confirm_by.into_iter().chain(confirm_by).min();
        let is_on_probation = probation.confirm_by.is_some() || !probation.probes.is_empty();
        let snapshot = Snapshot {
            id: id.clone(),
            time: entry.time,
            commit: followed,
            reason: format!("before {}", entry.message),
            occasion,
            restored: self.bookkeeping.restored.clone(),
            feeds: self.bookkeeping.feeds.clone(),
            updates_feeds: self.bookkeeping.updates_feeds,
            revived: if occasion == Occasion::Rollback { hand_edits.clone() } else { Vec::new() },
        };
        let journal = Journal {
            entry: Entry { snapshot: Some(id), ..entry },
            spent: match &self.write.authority {
                Authority::Approved(spent) => spent.clone(),
                _ => Vec::new(),
            },
            probation: is_on_probation.then_some(probation),
            is_repair: occasion == Occasion::Repair,
            occasion: Some(occasion),
            hand_edits,
            seen_before,
        };
        (snapshot, journal)
    }
}

impl Draft<'_> {
    /// A change to `next` that leaves the recorder, the parts of sets and any probation as they are.
    pub(super) fn propose(
        &self,
        next: Ruleset,
        authority: Authority,
        occasion: Occasion,
        entry: Entry,
    ) -> Proposal {
        let bookkeeping = Bookkeeping {
            occasion,
            entry,
            followed: self.state.commit.clone(),
            probation: self.state.probation.clone(),
            confirm_by: None,
            restored: None,
            hand_edits: Vec::new(),
            feeds: Vec::new(),
            updates_feeds: false,
        };
        Proposal {
            next,
            layout: self.tables.layout.clone().dispatching_long_chains(),
            authority,
            probes: [].into(),
            bookkeeping,
        }
    }

    /// The kernel's form of `next`, locked or not as it should be, and the way there.
    pub(super) fn transaction(&self, next: &Ruleset, layout: &Layout) -> (Ruleset, Transaction) {
        let (mut next, live) = (layout.down(next), &self.tables.live);
        self.observed.resolved.fill(&mut next);
        let wants_lock = self.observed.settings.as_ref().map(|settings| settings.lock);
        for table in &mut next.tables {
            let lock = live.table(&table.name).map_or(0, |live| live.flags & Table::LOCKED);
            table.flags = match (self.observed.runner, wants_lock) {
                (Runner::Daemon { .. }, Some(true)) => Table::LOCKED,
                (Runner::Daemon { .. }, _) => 0,
                // A lock ends with its socket, so a single command neither takes one nor breaks one.
                (Runner::Command, Some(false)) if lock & Table::OWNED == 0 => 0,
                (Runner::Command, _) => lock,
            };
        }
        let transaction = Transaction::between(live, &next);
        (next, transaction)
    }

    /// Whether a step writes to the kernel. A decision has at most one such step, since a second
    /// would need the handles that the first has yet to get.
    pub(super) fn writes(&self) -> bool {
        let writes = |step: &Step| {
            matches!(step, Step::Try(_, Operation::Commit(_) | Operation::Upkeep(..)))
        };
        self.steps.iter().any(writes)
    }

    /// Adds the step that makes the kernel hold what is proposed. Says whether any rule changes.
    pub(super) fn commit(&mut self, attempt: Attempt, proposal: Proposal) -> Result<bool, String> {
        let Proposal { next: logical, layout, authority, probes, bookkeeping } = proposal;
        let (attempt, layout) = match self.next_try(attempt)? {
            first if first == attempt => (first, layout),
            bare => (bare, layout.without_counting()),
        };
        let (next, transaction) = self.transaction(&logical, &layout);
        if transaction.is_empty() {
            self.remember(next);
            return Ok(false);
        }
        let old = &self.tables.layout;
        let is_upkeep = layout::differ_only_in_upkeep(&self.tables.live, &next, self.observed.now);
        let write = Write { transaction, generation: self.observed.generation, authority };
        let operation = if is_upkeep {
            Operation::Upkeep(write, next)
        } else {
            let policy = self.tables.live.table(POLICY_TABLE);
            let starts_conntrack = policy.is_none_or(|table| table.rules().next().is_none());
            let before = old.down(&self.tables.base);
            Operation::Commit(Box::new(Commit {
                write,
                before,
                next,
                starts_conntrack,
                probes,
                bookkeeping,
            }))
        };
        self.steps.push(Step::Try(attempt, operation));
        (self.tables.base, self.tables.layout) = (logical, layout);
        expiry::conclude(self);
        self.summary.changed = !is_upkeep;
        Ok(!is_upkeep)
    }

    /// Records tables that need no change, since hand edits in them must survive a flush too.
    fn remember(&mut self, tables: Ruleset) {
        if tables.tables.is_empty() {
            return;
        }
        let tables = tables.with_table_handles_of(&self.tables.live);
        let seen = self.seen.as_deref().filter(|seen| seen.same_boot);
        if seen.is_none_or(|seen| !is_same_record(&seen.ruleset, &tables)) {
            self.steps.push(Step::SaveSeen(tables.clone()));
        }
        self.steps.push(Step::Unchanged(tables));
    }
}
