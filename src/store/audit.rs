//! The log of who changed what, when and why: one JSON object to a line.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use super::{StoreError, files};
use crate::plan::records::Entry;
use crate::text::count;

/// At this size the log starts again, and the one before it is kept.
const ROTATE_AT: u64 = 8 << 20;

pub struct Audit {
    pub(super) folder: PathBuf,
}

impl Audit {
    pub fn append(&self, entry: &Entry) -> Result<(), StoreError> {
        let [previous, current] = self.paths();
        let append = || {
            if fs::metadata(&current).is_ok_and(|log| log.len() >= ROTATE_AT) {
                fs::rename(&current, previous)?;
            }
            let mut options = OpenOptions::new();
            let mut log = options
                .read(true)
                .append(true)
                .create(true)
                .mode(0o600)
                .custom_flags(nix::libc::O_NOFOLLOW)
                .open(&current)?;
            let (mut last, len) = ([b'\n'], log.metadata()?.len());
            match len.checked_sub(1) {
                Some(end) => log.read_exact_at(&mut last, end)?,
                None => files::hand_over(&log, &fs::metadata(&self.folder)?),
            }
            // A line that a crash cut short must not swallow this one.
            let start = if last == [b'\n'] { "" } else { "\n" };
            log.write_all(format!("{start}{}\n", serde_json::to_string(entry)?).as_bytes())?;
            log.sync_data()
        };
        append().map_err(StoreError::writing(&current))
    }

    pub fn contains(&self, entry: &Entry) -> bool {
        let Ok(wanted) = serde_json::to_vec(entry) else { return false };
        let mut logs = self.paths().into_iter().rev().flat_map(fs::read);
        logs.any(|log| log.rsplit(|byte| *byte == b'\n').any(|line| line == wanted))
    }

    /// Oldest first. Lines that were cut short are left out.
    pub fn entries(&self) -> Result<Vec<Entry>, StoreError> {
        let mut entries = Vec::new();
        for path in self.paths() {
            let bytes = files::read_if_there(&path)?.unwrap_or_default();
            let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
            let expected = entries.len() + lines.clone().count();
            entries.extend(lines.filter_map(|line| serde_json::from_slice::<Entry>(line).ok()));
            if entries.len() < expected {
                let lost = count(expected - entries.len(), "line");
                tracing::warn!("{} is damaged: {lost} cannot be read", path.display());
            }
        }
        Ok(entries)
    }

    fn paths(&self) -> [PathBuf; 2] {
        ["audit.1.jsonl", "audit.jsonl"].map(|name| self.folder.join(name))
    }
}
