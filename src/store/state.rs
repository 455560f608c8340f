//! What the agent remembers between passes, apart from rulesets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Boot, Entry, Occasion};
use crate::plan::{Id, Kind, Ledger, Line};
use crate::ruleset::Digest;
use crate::traffic::Direction;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub ledger: Ledger,
    /// The commit that the last pass followed.
    pub commit: Option<String>,
    pub last_good_sync: Option<Timestamp>,
    /// Why the last fetch failed, if it did.
    pub fetch_error: Option<String>,
    pub last_change: Option<LastChange>,
    /// The last update of a feed, unless another change has come since.
    pub last_feed_update: Option<LastChange>,
    /// Whether a hand edit has been deleted by hand since the last change.
    pub has_lost_hand_edits: bool,
    /// The emergency rules that were revoked since the last apply. Undoing that must not revive them.
    pub revoked: Vec<Id>,
    /// The networks that this host is on, or was until the time given. Only kept for feeds.
    pub networks: BTreeMap<String, Option<Timestamp>>,
    /// Why each probe that failed when it last ran did so.
    pub failing_probes: BTreeMap<String, String>,
    /// Whether the run folder was given its mark, so that a missing one shows a reboot.
    pub has_marked_boot: bool,
    /// When each item that is staged now was first staged.
    pub staged: BTreeMap<Id, StagedAt>,
    pub rule_counts: BTreeMap<Direction, usize>,
    pub pins: BTreeMap<String, PinCount>,
    pub alerts: Vec<Alert>,
    pub probation: Option<Probation>,
    /// What the timers in `alerts` and `probation` go by.
    pub boot: Option<Boot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedAt {
    pub kind: Kind,
    pub line: Line,
    pub removals: usize,
    pub since: Timestamp,
    pub commit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastChange {
    pub time: Timestamp,
    pub event: String,
    pub by: String,
    pub message: String,
    /// The snapshot that undoes it.
    pub snapshot: Option<String>,
    /// The rules that `allow` or `block` added.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<Id>,
}

/// A pin's counters at the last look that found them changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinCount {
    pub arrived: u64,
    pub passed: u64,
    pub time: Timestamp,
    /// Why no connection gets through, while none does.
    pub blocked: Option<String>,
    /// Whether connections have already failed once for no reason that could be found.
    #[serde(default)]
    pub is_suspect: bool,
}

/// An apply that may yet undo itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probation {
    pub snapshot: String,
    /// The probes that passed before it, and have not been run since.
    pub probes: BTreeSet<String>,
    pub confirm_by: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    pub kind: AlertKind,
    pub message: String,
    /// Tells apart alerts of one kind that start and end on their own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub topic: String,
    /// A new subject is sent again, as when one staged plan follows another.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub subject: String,
    /// An alert about a moment rather than a condition stays until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AlertKind {
    Drift,
    ApprovalPending,
    ApprovalRejected,
    PruneThreshold,
    RuleCountDrop,
    PinBlocked,
    SourceError,
    ApplyFailed,
    Held,
    ConntrackFull,
}

impl Alert {
    pub fn new(kind: AlertKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            topic: String::new(),
            subject: String::new(),
            until: None,
        }
    }

    pub fn on(self, topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), ..self }
    }

    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: subject.to_string(), ..self }
    }
}

impl AlertKind {
    #[rustfmt::skip]
    pub const ALL: [Self; 10] = [
        Self::Drift, Self::ApprovalPending, Self::ApprovalRejected, Self::PruneThreshold,
        Self::RuleCountDrop, Self::PinBlocked, Self::SourceError, Self::ApplyFailed, Self::Held,
        Self::ConntrackFull,
    ];
}

impl fmt::Display for AlertKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub kind: HoldKind,
    /// Otherwise a rollback's hold ends once the source asks for what is live.
    pub needs_resume: bool,
    /// The sets whose members were rolled back. A feed among them must not just be updated again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub sets: BTreeSet<String>,
    pub since: Timestamp,
    pub by: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HoldKind {
    Rollback,
    /// The agent's own rollback of an apply that failed its checks.
    Undo,
    Manual,
    /// Nothing at all is written.
    Disabled,
}

/// What to record once a commit is known to have landed. It is on disk before the commit is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Journal {
    pub entry: Entry,
    pub spent: Vec<(Digest, BTreeSet<Id>)>,
    pub probation: Option<Probation>,
    pub is_repair: bool,
    /// Version 0.1.0 did not record it.
    #[serde(default)]
    pub occasion: Option<Occasion>,
    /// The hand edits that the commit adds or, if it revokes them, removes.
    #[serde(default)]
    pub hand_edits: Vec<Id>,
    /// Of the last seen tables when this was written. If that has changed, the commit came between.
    #[serde(default)]
    pub seen_before: Option<super::Stamp>,
}
