//! The rulesets that a rollback can go back to.

use std::fs;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Image;
use super::{StoreError, files, image};
use crate::plan::Id;
use crate::ruleset::Ruleset;

/// How many snapshots are kept from before repairs, and as many from before updates of feeds.
const ROUTINE_KEPT: usize = 3;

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

pub struct Snapshots {
    pub(super) folder: PathBuf,
}

impl Snapshots {
    pub fn next_id(&self) -> String {
        self.numbers().first().map_or(1, |newest| newest.saturating_add(1)).to_string()
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Result<Snapshot, StoreError>> {
        self.numbers().into_iter().map(|number| image::read_header(&self.path(number))).collect()
    }

    /// The header of `image` is a [`Snapshot`].
    pub fn save(&self, id: &str, image: Image) -> Result<(), StoreError> {
        files::create_subdir(&self.folder)?;
        files::remove_leftovers(&self.folder);
        image.write(&self.path_of(id)?)
    }

    pub fn load(&self, id: &str) -> Result<(Snapshot, Ruleset), StoreError> {
        image::read(&self.path_of(id)?)?.ok_or_else(|| StoreError::NoSnapshot(id.into()))
    }

    pub fn discard(&self, id: &str) -> Result<(), StoreError> {
        files::remove_if_there(&self.path_of(id)?)
    }

    /// Keeps the newest `retain` from before applies, as many of people's own, those in `needed`, and
    /// the one that a plain rollback would go back to.
    pub fn prune(&self, retain: usize, needed: &[&str]) -> Result<(), StoreError> {
        let (mut applies, mut others) = (retain, retain);
        let (mut repairs, mut feeds) = (ROUTINE_KEPT, ROUTINE_KEPT);
        let mut last_undoable: Option<String> = None;
        for number in self.numbers() {
            let snapshot = image::read_header::<Snapshot>(&self.path(number));
            last_undoable =
                last_undoable.or_else(|| snapshot.as_ref().ok()?.rollback_target().cloned());
            let room = match snapshot {
                Ok(snapshot) if needed.contains(&snapshot.id.as_str()) => continue,
                Ok(snapshot)
                    if snapshot.occasion != Occasion::Apply
                        && last_undoable.as_ref() == Some(&snapshot.id) =>
                {
                    continue;
                }
                Ok(Snapshot { occasion: Occasion::Apply, .. }) => &mut applies,
                Ok(Snapshot { occasion: Occasion::Repair, .. }) => &mut repairs,
                Ok(Snapshot { occasion: Occasion::Feed, .. }) => &mut feeds,
                _ => &mut others,
            };
            match room.checked_sub(1) {
                Some(left) => *room = left,
                None => files::remove_if_there(&self.path(number))?,
            }
        }
        Ok(())
    }

    fn numbers(&self) -> Vec<u64> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut numbers: Vec<u64> = entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".ruleset")?.parse().ok())
            .collect();
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        numbers
    }

    pub(super) fn path_of(&self, id: &str) -> Result<PathBuf, StoreError> {
        id.parse().map(|number| self.path(number)).map_err(|_| StoreError::NoSnapshot(id.into()))
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:06}.ruleset"))
    }
}
