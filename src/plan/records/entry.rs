//! One entry of the audit log.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::plan::{Id, Line};

const VERSION: u32 = 1;
/// A first sync of 100,000 rules should not push everything else out.
const LINES_KEPT: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    pub time: Timestamp,
    pub event: Event,
    pub by: String,
    pub message: String,
    #[serde(default)]
    pub commit: Option<String>,
    /// The snapshot from just before.
    #[serde(default)]
    pub snapshot: Option<String>,
    #[serde(default)]
    pub added: Vec<Line>,
    #[serde(default)]
    pub removed: Vec<Line>,
    #[serde(default)]
    pub staged: Vec<Line>,
    #[serde(default)]
    pub approvals: Vec<Approved>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Apply,
    Feed,
    Repair,
    Restore,
    Allow,
    Block,
    Revoke,
    Rollback,
    Undo,
    Disable,
    Stage,
    Drift,
    ForcePush,
    Hold,
    Resume,
    Confirm,
    Expire,
    /// An event that a later version has logged.
    #[serde(untagged)]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approved {
    pub file: String,
    pub approver: Option<String>,
    pub reason: Option<String>,
    pub items: Vec<Id>,
}

impl Entry {
    pub fn new(event: Event, by: &str, time: Timestamp, message: impl Into<String>) -> Self {
        Self {
            version: VERSION,
            time,
            event,
            by: by.into(),
            message: message.into(),
            commit: None,
            snapshot: None,
            added: Vec::new(),
            removed: Vec::new(),
            staged: Vec::new(),
            approvals: Vec::new(),
        }
    }

    pub fn with_lines(self, added: &[Line], removed: &[Line]) -> Self {
        Self { added: abridged(added), removed: abridged(removed), ..self }
    }

    pub fn with_staged(self, staged: &[Line]) -> Self {
        Self { staged: abridged(staged), ..self }
    }
}

fn abridged(lines: &[Line]) -> Vec<Line> {
    let more = lines.len().checked_sub(LINES_KEPT).filter(|more| *more > 0);
    let more =
        more.map(|more| Line { name: Some("...".into()), summary: format!("and {more} more") });
    lines.iter().take(LINES_KEPT).cloned().chain(more).collect()
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
