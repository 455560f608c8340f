//! The log of who changed what, when and why: one JSON object to a line.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{StoreError, files};
use crate::plan::{Id, Line};
use crate::text::count;

const VERSION: u32 = 1;
/// At this size the log starts again, and the one before it is kept.
const ROTATE_AT: u64 = 8 << 20;
/// A first sync of 100,000 rules should not push everything else out.
const LINES_KEPT: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    pub time: Timestamp,
    /// `apply`, `repair`, `stage`, `drift`, `rollback`, `undo`, `hold`, `resume` and so on.
    pub event: String,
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
pub struct Approved {
    pub file: String,
    pub approver: Option<String>,
    pub reason: Option<String>,
    pub items: Vec<Id>,
}

impl Entry {
    pub fn new(event: &str, by: &str, message: impl Into<String>) -> Self {
        Self {
            version: VERSION,
            time: Timestamp::now(),
            event: event.into(),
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
