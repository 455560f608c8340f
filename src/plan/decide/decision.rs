//! What a pass is to do, and what it has to say.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::{ApprovalReport, Commit, Write};
use crate::plan::counting::Watching;
use crate::plan::records::{Entry, Hold, State};
use crate::plan::{Alerts, Desired, Emergency, Impacts, Ledger, Line, Observation, Plan, Staged};
use crate::policy::Match;
use crate::ruleset::{Cache, Ruleset, Transaction};
use crate::traffic::Traffic;

#[must_use]
pub struct Decision {
    /// To be done in this order.
    pub steps: Vec<Step>,
    pub ending: Ending,
    pub host: Host,
    pub summary: Summary,
}

impl Decision {
    pub fn moves_rules(&self) -> bool {
        self.steps.iter().any(|step| match step {
            Step::Try(_, Operation::Commit(commit)) => commit.write.transaction().moves_rules(),
            _ => false,
        })
    }
}

/// What follows the steps.
#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    /// Send the alerts and save the state.
    Record,
    /// Leave no trace, as a dry run must.
    Forget,
    /// Fail with this message.
    Refuse(String),
}

/// The host as the steps leave it. Only the records of a [`Commit`] are added later, because they
/// depend on its probes and its snapshot.
pub struct Host {
    pub state: State,
    pub hold: Option<Hold>,
    pub tables: Observation,
    pub alerts: Alerts,
}

impl Host {
    /// The probes that have yet to pass after the last change. They show nothing on a disabled host.
    pub fn probes_due(&self) -> Option<&BTreeSet<String>> {
        let probes = &self.state.probation.as_ref()?.probes;
        (!probes.is_empty() && !self.hold.as_ref().is_some_and(Hold::is_disabled)).then_some(probes)
    }
}

/// A step whose comment does not say otherwise goes on after a failure, with a warning: bookkeeping
/// must not stand in the way of a rollback or a repair.
pub enum Step {
    /// Moves last seen tables that a full disk kept in the run folder to the state folder.
    SecureSeen,
    /// Drops the journal of a commit that was never made, and its snapshot.
    DiscardJournal {
        snapshot: Option<String>,
    },
    /// Saves what a journal stands for, and only then drops it.
    FinishJournal(Box<Recovered>),
    /// Saves which hand edits and approvals have been seen. Even a dry run does, because their order
    /// decides which approvals count.
    SaveLedger(Ledger),
    /// A failure ends the pass.
    SaveState(Box<State>),
    /// Saves our tables as the last seen ones.
    SaveSeen(Ruleset),
    /// Takes note that the kernel holds exactly these tables.
    Unchanged(Ruleset),
    Log(Entry),
    /// Sends these alerts, and waits a moment for their delivery.
    AlertFirst(Alerts),
    /// Sets the hold that goes with the next attempt. If that fails, the `previous` one comes back.
    HoldFirst {
        hold: Hold,
        previous: Option<Hold>,
    },
    /// Saves the ledger first: otherwise a rolled-back approval could be spent again. A failure
    /// ends the pass.
    EndHold(Ledger),
    /// A failure is added to what was observed, and the request is decided again.
    Try(Attempt, Operation),
    /// Tells conntrack of open connections that it has not seen, so that a change does not cut them.
    TrackConnections,
    CutConnections(Cut),
    /// Takes note that an apply on probation has been undone.
    Undone,
    /// See [`State::offer_no_undo`].
    OfferNoUndo,
    /// Looks at the pins' counters, conntrack, the probes and the use of rules.
    Monitor {
        needs_counters: bool,
    },
}

/// The open connections to end: those in `closed`, apart from any that may be `spared` or `pinned`.
pub struct Cut {
    pub closed: Traffic,
    pub spared: Traffic,
    pub pinned: Traffic,
    /// What our NAT has been sending elsewhere. Such a connection also counts as it was dialled.
    pub diverted: Traffic,
}

/// What an interrupted commit has left to record.
pub struct Recovered {
    pub state: State,
    pub seen: Option<Ruleset>,
    /// It may be in the log already.
    pub entry: Option<Entry>,
    /// Whether only the journal shows that an approval is spent, or may be, until `state` is saved.
    pub guards_approvals: bool,
}

pub enum Operation {
    /// Has the kernel validate a change, and perhaps the way back from it, without making either.
    Check {
        change: Transaction,
        way_back: Option<Transaction>,
    },
    SetHold(Hold),
    /// Changes only counting rules, ended rules and resolved members, giving these tables. That needs
    /// no snapshot.
    Upkeep(Write, Ruleset),
    Commit(Box<Commit>),
}

/// Names a step that may fail. No decision repeats one that has failed, so deciding again ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Undo,
    BareUndo,
    Check,
    Change,
    BareChange,
    /// Only the pins and what was lost, after the change has failed.
    Repair,
    BareRepair,
}

impl Attempt {
    /// The same without counting rules. They are a convenience, and must not stand in the way of a change.
    pub(super) fn bare(self) -> Option<Self> {
        match self {
            Self::Undo => Some(Self::BareUndo),
            Self::Change => Some(Self::BareChange),
            Self::Repair => Some(Self::BareRepair),
            Self::Check | Self::BareUndo | Self::BareChange | Self::BareRepair => None,
        }
    }
}

/// The decision's part of the report.
#[derive(Default)]
pub struct Summary {
    pub commit: Option<String>,
    /// Whether the rules change or, in a dry run, would.
    pub changed: bool,
    pub additions: Vec<Line>,
    pub removed: Vec<Line>,
    /// Hand edits that a rollback leaves in place.
    pub kept: Vec<Line>,
    pub approvals: Vec<ApprovalReport>,
    /// The approval files that the commit spends.
    pub spent: Vec<String>,
    /// How many hand edits are in the tables.
    pub drift: usize,
    /// The command that undoes the last change and nothing else.
    pub undo: Option<String>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    pub hints: Vec<String>,
    /// Why the request fails, although the pass goes on to its end.
    pub error: Option<String>,
    /// What the recorder watches from now on, if the decision brings it up to date.
    pub watching: Option<Watching>,
    pub review: Option<Box<Review>>,
}

/// What a report's advice and evidence are about.
pub enum Review {
    Plan {
        plan: Plan,
        /// What waits, if the source cannot be used. It is then partly from the record.
        recalled: Option<Staged>,
        desired: Arc<Desired>,
        cache: Cache,
        impacts: OnceCell<Impacts>,
    },
    Emergency {
        rule: Emergency,
        matches: Match,
        is_new: bool,
    },
}

impl Review {
    /// The effect of what waits, if anything does. It is worked out once.
    pub fn impacts(&self) -> Option<&Impacts> {
        let Self::Plan { plan, recalled, desired, cache, impacts } = self else { return None };
        let waiting = recalled.as_ref().unwrap_or(&plan.staged);
        (!waiting.is_empty()).then(|| impacts.get_or_init(|| plan.impacts(desired, cache)))
    }
}
