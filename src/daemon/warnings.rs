//! What is wrong with the daemon itself, such as a part of the config that it could not apply.
//!
//! `status` does not ask the daemon, so the daemon posts these in the run folder. It keeps the file
//! locked, which tells its warnings from those that a killed daemon left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;

use crate::config::Paths;
use crate::store::write_atomically;

const NAME: &str = "daemon.warnings";

pub(super) struct Warnings {
    path: PathBuf,
    current: Vec<String>,
    lock: Option<File>,
}

impl Warnings {
    pub fn new(paths: &Paths) -> Self {
        Self { path: paths.run.join(NAME), current: Vec::new(), lock: None }
    }

    pub fn current(&self) -> &[String] {
        &self.current
    }

    /// Logs those that are new, and posts them all.
    pub fn set(&mut self, warnings: Vec<String>) {
        if warnings == self.current {
            return;
        }
        for warning in warnings.iter().filter(|warning| !self.current.contains(warning)) {
            tracing::warn!("{warning}");
        }
        (self.current, self.lock) = (warnings, None);
        if self.current.is_empty() {
            let _ = fs::remove_file(&self.path);
        } else if let Err(error) = self.post() {
            tracing::warn!("`fwagent status` will not show the daemon's warnings: {error}");
        }
    }

    fn post(&mut self) -> io::Result<()> {
        // The file is locked under another name, so that a reader never gets the lock first.
        let draft = self.path.with_extension("draft");
        write_atomically(&draft, 0o600, &[&serde_json::to_vec(&self.current)?])
            .map_err(io::Error::other)?;
        self.lock.insert(File::open(&draft)?).try_lock()?;
        fs::rename(draft, &self.path)
    }
}

pub fn of_running_daemon(paths: &Paths) -> Vec<String> {
    let is_posted = |file: &File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let file = File::open(paths.run.join(NAME)).ok().filter(is_posted);
    file.and_then(|file| serde_json::from_reader(io::BufReader::new(file)).ok()).unwrap_or_default()
}
