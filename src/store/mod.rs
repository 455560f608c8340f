//! The state folder: the last seen tables, snapshots, the hold, the ledger and the audit log.

pub mod approvals;
mod audit;
pub mod boot;
mod files;
mod image;
mod json;
mod pieces;
mod snapshots;
pub mod undelivered;
mod usage;

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc;
use serde::{Deserialize, Serialize};

pub use audit::Audit;
pub use files::{create_private_dir, write_atomically};
#[cfg(any(fuzzing, test))]
pub use image::decode as decode_image;
use pieces::Shelf;
pub use snapshots::Snapshots;
pub use usage::{Usage, Used};

use crate::config::Paths;
use crate::dns::Lookups;
use crate::flows::Record;
use crate::plan::Seen;
use crate::plan::records::{Hold, HoldKind, Journal, Resolved, Searches, Stamp, State};
use crate::ruleset::{Digest, Ruleset};

const STATE: &str = "state.json";
const BLAME: &str = "blame.json";
const FLOWS: &str = "flows.json";
const RESOLVED: &str = "resolved.json";
const LOOKUPS: &str = "lookups.json";
const HOLD: &str = "hold.json";
const LAST_SEEN: &str = "last-seen.ruleset";
const BOOT_MARK: &str = "booted";
const PENDING: &str = "pending.ruleset";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {doing} {}: {}", path.display(), plain(source))]
    Io { doing: &'static str, path: PathBuf, source: io::Error },
    #[error("{} is damaged: {why}", path.display())]
    Damaged { path: PathBuf, why: String },
    #[error("{} has format {found}, from a later fwagent; this one reads up to {known}", path.display())]
    TooNew { path: PathBuf, found: u32, known: u32 },
    #[error("there is no snapshot {0:?}; `fwagent snapshots` lists them")]
    NoSnapshot(String),
    #[error("another fwagent command keeps {} locked; is it suspended? `lslocks` names it", .0.display())]
    Busy(PathBuf),
}

impl StoreError {
    fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| match source.raw_os_error() {
            // A bad sector, or a file system's own checks.
            Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN) => Self::damaged(path, source),
            _ => Self::Io { doing: "read", path: path.into(), source },
        }
    }

    fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { doing: "write", path: path.into(), source }
    }

    fn damaged(path: &Path, why: impl ToString) -> Self {
        Self::Damaged { path: path.into(), why: why.to_string() }
    }

    fn check_version(path: &Path, found: u32, known: u32) -> Result<(), Self> {
        if found > known { Err(Self::TooNew { path: path.into(), found, known }) } else { Ok(()) }
    }
}

/// Goes by the time of the last change of any kind, which nobody can set back.
fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    Some(Stamp(file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn plain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "the disk is full".into(),
        io::ErrorKind::ReadOnlyFilesystem => "the file system is read-only".into(),
        io::ErrorKind::PermissionDenied => "permission denied; run this as root".into(),
        _ => error.to_string(),
    }
}

#[derive(Serialize, Deserialize)]
struct SeenHeader {
    /// Absent where a snapshot stands in.
    #[serde(default)]
    boot: String,
}

pub struct Store {
    folder: PathBuf,
    run: PathBuf,
    shelf: Shelf,
    pub snapshots: Snapshots,
    pub audit: Audit,
}

/// Keeps every other command waiting until it is dropped.
pub struct Lock(#[expect(dead_code, reason = "closing it releases the lock")] File);

impl Store {
    pub fn new(paths: &Paths) -> Self {
        let folder = paths.state.clone();
        let (snapshots, audit) =
            (Snapshots::in_folder(folder.join("snapshots")), Audit { folder: folder.clone() });
        Self { shelf: Shelf::in_folder(&folder), folder, run: paths.run.clone(), snapshots, audit }
    }

    /// Locks the folder itself, which needs no space and no write. Without `patience`, it waits for
    /// as long as another command takes.
    pub fn lock(&self, patience: Option<Duration>) -> Result<Lock, StoreError> {
        files::create_private_dir(&self.folder)?;
        let folder = File::open(&self.folder).map_err(StoreError::reading(&self.folder))?;
        if folder.try_lock().is_err() {
            tracing::info!("waiting for another fwagent command to finish");
            match patience {
                None => folder.lock().map_err(StoreError::reading(&self.folder))?,
                Some(patience) if files::lock_within(&folder, patience) => {}
                Some(_) => return Err(StoreError::Busy(self.folder.clone())),
            }
        }
        files::remove_leftovers(&self.folder);
        Ok(Lock(folder))
    }

    /// Fails if the folder is there but closed to this user.
    pub fn check_readable(&self) -> Result<(), StoreError> {
        match fs::read_dir(&self.folder) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(StoreError::reading(&self.folder)(error))
            }
            _ => Ok(()),
        }
    }

    pub fn state(&self) -> Result<Option<State>, StoreError> {
        json::read(&self.folder.join(STATE))
    }

    pub fn save_state(&self, state: &State) -> Result<(), StoreError> {
        json::write(&self.folder.join(STATE), state)
    }

    /// Use that cannot be read is use that is not known.
    pub fn usage(&self) -> Usage {
        let read = Usage::read(&self.folder);
        let read = read.inspect_err(|error| tracing::warn!("{error}; use is counted afresh"));
        read.ok().flatten().unwrap_or_default()
    }

    pub fn save_usage(&self, usage: &Usage) -> Result<(), StoreError> {
        usage.write(&self.folder)
    }

    /// Searches that cannot be read are made again.
    pub fn searches(&self) -> Searches {
        json::read(&self.folder.join(BLAME)).ok().flatten().unwrap_or_default()
    }

    pub fn save_searches(&self, searches: &Searches) -> Result<(), StoreError> {
        json::write(&self.folder.join(BLAME), searches)
    }

    pub fn flows(&self) -> Result<Option<Record>, StoreError> {
        json::read(&self.folder.join(FLOWS))
    }

    pub fn save_flows(&self, record: &Record) -> Result<(), StoreError> {
        json::write(&self.folder.join(FLOWS), record)
    }

    pub fn resolved(&self) -> Result<Option<Resolved>, StoreError> {
        json::read(&self.folder.join(RESOLVED))
    }

    pub fn save_resolved(&self, resolved: &Resolved) -> Result<(), StoreError> {
        json::write(&self.folder.join(RESOLVED), resolved)
    }

    /// Lookups that cannot be read leave flows without names, and no more.
    pub fn lookups(&self) -> Lookups {
        json::read(&self.run.join(LOOKUPS)).ok().flatten().unwrap_or_default()
    }

    pub fn save_lookups(&self, lookups: &Lookups) -> Result<(), StoreError> {
        json::write(&self.run.join(LOOKUPS), lookups)
    }

    /// A hold that cannot be read still holds.
    pub fn hold(&self) -> Option<Hold> {
        [&self.run, &self.folder].into_iter().find_map(|folder| {
            json::read(&folder.join(HOLD)).unwrap_or_else(|error| {
                let (since, by) = (jiff::Timestamp::UNIX_EPOCH, "unknown".into());
                Some(Hold {
                    kind: HoldKind::Manual,
                    needs_resume: true,
                    sets: Default::default(),
                    since,
                    by,
                    reason: error.to_string(),
                })
            })
        })
    }

    /// With the disk full, a hold goes to the run folder, or else is an empty file.
    pub fn set_hold(&self, hold: &Hold) -> Result<(), StoreError> {
        let (lasting, fallback) = (self.folder.join(HOLD), self.run.join(HOLD));
        let Err(error) = json::write(&lasting, hold) else {
            return files::remove_if_there(&fallback);
        };
        let marked = File::create(&lasting).is_ok();
        let noted = files::create_private_dir(&self.run)
            .and_then(|()| json::write(&fallback, hold))
            .is_ok();
        if marked || noted { Ok(()) } else { Err(error) }
    }

    pub fn clear_hold(&self) -> Result<(), StoreError> {
        [&self.folder, &self.run]
            .into_iter()
            .try_for_each(|folder| files::remove_if_there(&folder.join(HOLD)))
    }

    pub fn seen(&self) -> Result<Option<Seen>, StoreError> {
        let found = match image::read::<SeenHeader>(&self.spare_seen()) {
            Ok(Some(spare)) => Some(spare),
            _ => image::read(&self.folder.join(LAST_SEEN))?,
        };
        Ok(found.map(|(header, ruleset)| Seen { ruleset, same_boot: header.boot == boot::id() }))
    }

    pub fn seen_stamp(&self) -> Option<Stamp> {
        stamp(&self.folder.join(LAST_SEEN)).filter(|_| !self.is_seen_only_spare())
    }

    /// That, and the stamp of the pack that large tables are in.
    pub fn seen_stamps(&self) -> Option<[Option<Stamp>; 2]> {
        Some([Some(self.seen_stamp()?), stamp(&self.shelf.path)])
    }

    /// If this fails, a spare copy in the run folder serves until the disk takes it or the host stops.
    pub fn save_seen(&self, ruleset: &Ruleset) -> Result<(), StoreError> {
        let (header, spare) = (SeenHeader { boot: boot::id() }, self.spare_seen());
        let save_spare = || {
            files::create_private_dir(&self.run)
                .and_then(|()| image::write(&spare, &header, ruleset, None))
        };
        // The spare is read first, so at no moment may it be the older one.
        if self.is_seen_only_spare() && save_spare().is_err() {
            files::remove_if_there(&spare)?;
        }
        match image::write(&self.folder.join(LAST_SEEN), &header, ruleset, Some(&self.shelf)) {
            Ok(()) => {
                // If this fails, the next snapshot only has more to write.
                let _ = image::is_large(ruleset).then(|| self.snapshots.prepare(&self.shelf));
                files::remove_if_there(&spare)
            }
            Err(error) => {
                let _ = save_spare();
                Err(error)
            }
        }
    }

    /// Checks the last seen tables on disk, and has the packs checked before their next use.
    pub fn is_seen_sound(&self) -> bool {
        [&self.shelf, &self.snapshots.shelf].into_iter().for_each(Shelf::doubt);
        image::is_sound(&self.folder.join(LAST_SEEN))
    }

    /// Whether a reboot would lose the last seen state.
    pub fn is_seen_only_spare(&self) -> bool {
        self.spare_seen().exists()
    }

    /// Moves the spare copy, if there is one, to the disk. A damaged one is only dropped.
    pub fn secure_seen(&self) -> Result<(), StoreError> {
        let spare = self.spare_seen();
        let Ok(bytes) = fs::read(&spare) else { return Ok(()) };
        if image::read::<SeenHeader>(&spare).is_ok() {
            files::write_atomically(&self.folder.join(LAST_SEEN), 0o600, &[&bytes])?;
        }
        files::remove_if_there(&spare)
    }

    fn spare_seen(&self) -> PathBuf {
        self.in_run_folder(LAST_SEEN)
    }

    /// Named after the state folder, in case two configs share a run folder.
    fn in_run_folder(&self, name: &str) -> PathBuf {
        let folder: PathBuf = self.folder.components().collect();
        self.run.join(format!("{:.8}-{name}", Digest::of([folder.as_os_str().as_bytes()])))
    }

    /// Whether the run folder still has its mark. A container keeps the boot id of the machine
    /// under it, so only this shows that it was restarted.
    pub fn is_boot_marked(&self) -> bool {
        self.in_run_folder(BOOT_MARK).exists()
    }

    /// Says whether the mark is there now.
    pub fn mark_boot(&self) -> bool {
        let mark = || write_atomically(&self.in_run_folder(BOOT_MARK), 0o600, &[]);
        self.is_boot_marked() || files::create_private_dir(&self.run).and_then(|()| mark()).is_ok()
    }

    /// Makes a snapshot the last seen state. A second name for a file takes no space.
    pub fn link_seen_to(&self, snapshot: &str) -> Result<(), StoreError> {
        image::link(&self.snapshots.path_of(snapshot)?, &self.folder.join(LAST_SEEN))
    }

    /// The commit that was being made when the last command died, if one was.
    pub fn pending(&self) -> Result<Option<(Journal, Ruleset)>, StoreError> {
        image::read(&self.folder.join(PENDING))
    }

    pub fn save_pending(&self, journal: &Journal, next: &Ruleset) -> Result<(), StoreError> {
        image::write(&self.folder.join(PENDING), journal, next, Some(&self.shelf))
    }

    pub fn clear_pending(&self) -> Result<(), StoreError> {
        image::remove(&self.folder.join(PENDING))
    }
}
