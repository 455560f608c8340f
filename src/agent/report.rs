//! What a command has to say about the host. With `--json`, this is its output.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::execute::Outcome;
use crate::kernel::conntrack::Occupancy;
use crate::plan::records::{Alert, AlertKind, Hold, LastChange};
use crate::plan::{ApprovalReport, Besides, Id, Impacts, Item, Kind, Line, Observed, Staged};
use crate::traffic::Direction;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub host: String,
    pub commit: Option<String>,
    pub held: bool,
    pub hold: Option<Hold>,
    /// Whether the kernel was changed or, in a dry run, would be.
    pub changed: bool,
    /// What the command has done, even if it then failed.
    pub effects: BTreeSet<Effect>,
    pub additions: Vec<Line>,
    pub removed: Vec<Line>,
    /// Hand edits that a rollback left in place.
    pub kept: Vec<Line>,
    pub approvals: Vec<ApprovalReport>,
    pub staged: Option<StagedReport>,
    /// `false` while the source cannot be used. What is staged is then partly from the record.
    pub can_approve: bool,
    pub alerts: Vec<Alert>,
    pub warnings: Vec<String>,
    /// What was done.
    pub notes: Vec<String>,
    /// Commands to type next.
    pub hints: Vec<String>,
    pub pins: Vec<PinReport>,
    /// `None` while the kernel tracks no connections.
    pub conntrack: Option<Occupancy>,
    pub rules: BTreeMap<Direction, usize>,
    /// How many hand edits are in the tables.
    pub drift: usize,
    pub last_change: Option<LastChange>,
    /// The command that undoes the last change and nothing else, if there is one.
    pub undo: Option<String>,
    /// Whether going back to the last snapshot would also revive a hand edit that has been deleted since.
    pub has_lost_hand_edits: bool,
    pub last_feed_update: Option<LastChange>,
    pub last_good_sync: Option<Timestamp>,
    /// When the last change undoes itself, unless it is confirmed.
    pub confirm_by: Option<Timestamp>,
    /// Whether probes have yet to pass judgement on the last change.
    pub verifying: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Something that outlasts the command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// Pins or lost tables were put right.
    Repaired,
    RulesChanged,
    /// Rules whose time was up were taken out.
    RulesEnded,
    /// The agent took back an apply that failed a probe, or was not confirmed.
    Undone,
    HoldSet,
    HoldEnded,
    /// The kernel or the daemon did not say what became of the request.
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedReport {
    pub plan: Id,
    pub suspect: bool,
    pub removals: usize,
    /// The most removals that an approval may make without `max_removals`.
    pub threshold: usize,
    /// The new connections that approving the plan's id would close, in words.
    pub closes: Option<String>,
    pub opens: Option<String>,
    #[serde(flatten)]
    pub besides: Besides,
    /// Whether the effect of the whole plan has been worked out.
    #[serde(default)]
    pub is_described: bool,
    pub items: Vec<ItemReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ItemReport {
    pub id: Id,
    pub kind: Kind,
    #[serde(flatten)]
    pub line: Line,
    pub removals: usize,
    /// Whether it is several changes that wait together.
    #[serde(default)]
    pub is_group: bool,
    pub since: Option<Timestamp>,
    /// The new connections that approving it alone would close, in words.
    pub closes: Option<String>,
    pub opens: Option<String>,
    #[serde(flatten)]
    pub besides: Besides,
    /// Whether `closes` and `opens` have been worked out.
    pub is_described: bool,
    /// `None` where there is no host to look at.
    pub evidence: Option<Evidence>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PinReport {
    pub name: String,
    /// The pin's ports, or its name if it has none.
    pub label: String,
    pub arrived: u64,
    pub passed: u64,
    pub blocked: bool,
}

impl Report {
    pub(super) fn new(host: String, observed: &Observed, outcome: &Outcome) -> Self {
        let (summary, state, hold) = (&outcome.summary, &outcome.host.state, &outcome.host.hold);
        Self {
            host,
            commit: summary.commit.clone(),
            held: hold.is_some(),
            hold: hold.clone(),
            changed: summary.changed,
            additions: summary.additions.clone(),
            removed: summary.removed.clone(),
            kept: summary.kept.clone(),
            approvals: summary.approvals.clone(),
            alerts: state.alerts.clone(),
            warnings: [&observed.warnings[..], &summary.warnings].concat(),
            notes: summary.notes.clone(),
            hints: summary.hints.clone(),
            pins: outcome.health.pins.clone(),
            conntrack: outcome.health.conntrack,
            rules: state.rule_counts.clone(),
            drift: summary.drift,
            last_change: state.last_change.clone(),
            undo: summary.undo.clone(),
            has_lost_hand_edits: state.has_lost_hand_edits,
            last_feed_update: state.last_feed_update.clone(),
            last_good_sync: state.last_good_sync,
            confirm_by: state.deadline(),
            verifying: outcome.host.probes_due().is_some(),
            error: summary.error.clone(),
            ..Self::default()
        }
    }

    pub fn failure(error: impl ToString) -> Self {
        Self { error: Some(error.to_string()), ..Self::default() }
    }

    /// For a request that was sent and may have been carried out, though no answer came.
    pub fn unanswered(error: impl ToString) -> Self {
        Self { effects: [Effect::Unknown].into(), ..Self::failure(error) }
    }

    /// This report, together with the change that an `earlier` pass made for the same request.
    pub fn following(self, earlier: Self) -> Self {
        Self {
            changed: true,
            effects: &earlier.effects | &self.effects,
            notes: [earlier.notes, self.notes].concat(),
            additions: [earlier.additions, self.additions].concat(),
            removed: [earlier.removed, self.removed].concat(),
            error: self.error.or(earlier.error),
            ..self
        }
    }

    /// This report of an apply, once its probes or its deadline have given a `verdict`.
    pub fn judged(self, verdict: &Self) -> Self {
        if verdict.error.is_none() {
            return Self { verifying: false, ..self };
        }
        let effects = &self.effects | &verdict.effects;
        let (approvals, warnings) =
            (self.approvals, [self.warnings, verdict.warnings.clone()].concat());
        Self {
            changed: self.changed || verdict.changed,
            effects,
            approvals,
            warnings,
            ..verdict.clone()
        }
    }

    /// Whether something waits, has drifted, is held or is failing.
    pub fn needs_a_person(&self) -> bool {
        use AlertKind::*;
        let lasts = |alert: &Alert| {
            alert.until.is_none()
                && matches!(alert.kind, Drift | PinBlocked | SourceError | ApplyFailed)
        };
        self.held
            || self.staged.is_some()
            || self.confirm_by.is_some()
            || self.alerts.iter().any(lasts)
    }
}

impl ItemReport {
    /// Whether it closes connections, alone or together with other items.
    pub fn may_close(&self) -> bool {
        self.closes.is_some() || self.besides.closes_together.is_some()
    }

    /// Whether approving it would cut off SSH, or anything else that is being used.
    pub fn is_risky(&self) -> bool {
        self.evidence.as_ref().is_some_and(|evidence| {
            evidence.in_use == Some(true) || (evidence.cuts_ssh() && self.may_close())
        })
    }
}

impl StagedReport {
    /// Items that are only recalled from the record come last, and have no impact. The effect of a
    /// plan that has any is not known.
    pub fn describe(&mut self, Impacts { items, whole }: &Impacts) {
        for (item, impact) in self.items.iter_mut().zip(items) {
            ([item.closes, item.opens], item.is_described) = (impact.words.clone(), true);
            item.besides = impact.besides.clone();
        }
        if items.len() == self.items.len() {
            ([self.closes, self.opens], self.is_described) = (whole.words.clone(), true);
            self.besides = whole.besides.clone();
        }
    }

    pub(super) fn add_evidence(&mut self, evidence: Vec<Evidence>) {
        self.items
            .iter_mut()
            .zip(evidence)
            .for_each(|(item, evidence)| item.evidence = Some(evidence));
    }

    /// Names the listeners' processes, and puts first what would hurt most.
    pub fn finish(&mut self) {
        Evidence::name_listeners(self.items.iter_mut().filter_map(|item| item.evidence.as_mut()));
        self.items.sort_by_key(|item| {
            (
                !(item.is_risky() && item.evidence.as_ref().is_some_and(Evidence::cuts_ssh)),
                !item.is_risky(),
            )
        });
    }

    pub fn of(
        staged: &Staged,
        threshold: usize,
        since: impl Fn(&Item) -> Option<Timestamp>,
    ) -> Option<Self> {
        let items = staged.items.iter().map(|item| ItemReport {
            id: item.id,
            kind: item.kind,
            line: item.line.clone(),
            removals: item.removals,
            is_group: item.is_group(),
            since: since(item),
            closes: None,
            opens: None,
            besides: Besides::default(),
            is_described: false,
            evidence: None,
        });
        let removals = staged.removals();
        (!staged.is_empty()).then(|| Self {
            plan: staged.id(),
            suspect: removals > threshold,
            removals,
            threshold,
            closes: None,
            opens: None,
            besides: Besides::default(),
            is_described: false,
            items: items.collect(),
        })
    }
}
