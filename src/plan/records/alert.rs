//! Something that a person should hear of.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    pub kind: AlertKind,
    pub message: String,
    /// Tells apart alerts of one kind that start and end on their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The alert is sent again when its subject changes, as when one staged plan follows another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// An alert about a moment rather than a condition stays until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// `None` once the receivers have been sent it, with this subject.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsent: Option<Unsent>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsent {
    pub since: Timestamp,
    /// The subject with which the alert was last sent, if it ever was.
    pub replaces: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    Expiring,
}

impl Alert {
    /// The topic of the `drift` alert about a table that was deleted, flushed or switched off.
    pub const LOST: &str = "lost";
    /// The subject of the `held` alert after `disable`.
    pub const DISABLED: &str = "disabled";

    pub fn new(kind: AlertKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            topic: None,
            subject: None,
            until: None,
            unsent: None,
        }
    }

    /// Whether both are about the same thing, so that one takes the other's place.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.kind, &self.topic) == (other.kind, &other.topic)
    }

    pub fn is_of_a_lost_table(&self) -> bool {
        self.kind == AlertKind::Drift && self.topic.as_deref() == Some(Self::LOST)
    }

    pub fn on(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}

impl AlertKind {
    #[rustfmt::skip]
    pub const ALL: [Self; 11] = [
        Self::Drift, Self::ApprovalPending, Self::ApprovalRejected, Self::PruneThreshold,
        Self::RuleCountDrop, Self::PinBlocked, Self::SourceError, Self::ApplyFailed, Self::Held,
        Self::ConntrackFull, Self::Expiring,
    ];
}

impl fmt::Display for AlertKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
