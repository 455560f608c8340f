//! The rulesets that a rollback can go back to.

use std::fs;
use std::path::PathBuf;

use super::pieces::Shelf;
use super::{StoreError, files, image};
use crate::plan::records::{Occasion, Snapshot};
use crate::ruleset::Ruleset;

/// How many snapshots are kept from before repairs, and as many from before updates of feeds.
const ROUTINE_KEPT: usize = 3;

pub struct Snapshots {
    folder: PathBuf,
    pub(super) shelf: Shelf,
}

impl Snapshots {
    pub(super) fn in_folder(folder: PathBuf) -> Self {
        Self { shelf: Shelf::in_folder(&folder), folder }
    }

    pub fn next_id(&self) -> String {
        self.numbers().first().map_or(1, |newest| newest.saturating_add(1)).to_string()
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Result<Snapshot, StoreError>> {
        self.numbers().into_iter().map(|number| image::read_header(&self.path(number))).collect()
    }

    pub fn save(&self, snapshot: &Snapshot, tables: &Ruleset) -> Result<(), StoreError> {
        files::create_subdir(&self.folder)?;
        files::remove_leftovers(&self.folder);
        image::write(&self.path_of(&snapshot.id)?, snapshot, tables, Some(&self.shelf))
    }

    /// Takes in the pieces of a first large ruleset, so that its snapshot has little to write.
    pub(super) fn prepare(&self, other: &Shelf) -> Result<(), StoreError> {
        files::create_subdir(&self.folder)?;
        self.shelf.start_like(other)
    }

    pub fn load(&self, id: &str) -> Result<(Snapshot, Ruleset), StoreError> {
        image::read(&self.path_of(id)?)?.ok_or_else(|| StoreError::NoSnapshot(id.into()))
    }

    pub fn discard(&self, id: &str) -> Result<(), StoreError> {
        image::remove(&self.path_of(id)?)
    }

    /// Keeps the newest `retain` from before applies, as many of people's own, those in `needed`, and
    /// the one that a plain rollback would go back to.
    pub fn prune(&self, retain: usize, needed: &[&String]) -> Result<(), StoreError> {
        let (mut applies, mut others) = (retain, retain);
        let (mut repairs, mut feeds) = (ROUTINE_KEPT, ROUTINE_KEPT);
        let mut last_undoable: Option<String> = None;
        for number in self.numbers() {
            let snapshot = image::read_header::<Snapshot>(&self.path(number));
            last_undoable =
                last_undoable.or_else(|| snapshot.as_ref().ok()?.rollback_target().cloned());
            let room = match snapshot {
                Ok(snapshot) if needed.contains(&&snapshot.id) => continue,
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
                None => image::remove(&self.path(number))?,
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
