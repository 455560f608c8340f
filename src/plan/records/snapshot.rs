//! What is known of a snapshot, apart from its tables.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::plan::Id;

/// What was about to happen when a snapshot was taken. A plain rollback undoes only an `Apply`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Occasion {
    Apply,
    /// Putting back pins, a lost table or a deleted rule.
    Repair,
    /// An update of feeds alone.
    Feed,
    /// `allow` or `block`.
    Emergency,
    Revoke,
    Rollback,
    Disable,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// A number that grows, so that order does not depend on the clock.
    pub id: String,
    pub time: Timestamp,
    /// The commit that the host had followed until then.
    pub commit: Option<String>,
    pub reason: String,
    pub occasion: Occasion,
    /// For a rollback, the snapshot that it restored.
    pub restored: Option<String>,
    /// For an apply, the feeds that it at most updated. Undoing it leaves their members.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feeds: Vec<String>,
    /// Whether that apply also updated one of those feeds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub updates_feeds: bool,
    /// For a rollback, the hand edits that it brought back. Undoing it takes them out again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revived: Vec<Id>,
}

impl Snapshot {
    /// Where a plain rollback goes, if this is the newest snapshot that has such a target. After a
    /// rollback, that is where it went.
    pub fn rollback_target(&self) -> Option<&String> {
        match self.occasion {
            Occasion::Apply => Some(&self.id),
            Occasion::Rollback => self.restored.as_ref(),
            _ => None,
        }
    }

    /// Whether it was taken after the snapshot with this `id`.
    pub fn is_later_than(&self, id: &str) -> bool {
        self.id.parse::<u64>().ok() > id.parse().ok()
    }
}
