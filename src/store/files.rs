//! Writing files so that a crash leaves the old content or the new, and nothing between.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown, lchown};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::StoreError;

const TEMPORARY: &str = ".fwagent-writing-";

/// Creates a folder that only its owner can enter.
pub fn create_private_dir(path: &Path) -> Result<(), StoreError> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = parent_of(path);
    let created = fs::create_dir_all(parent)
        .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(path));
    created.map_err(StoreError::writing(path))
}

/// Gives a new folder to whoever owns the one around it.
pub fn create_subdir(path: &Path) -> Result<(), StoreError> {
    if !path.is_dir() {
        create_private_dir(path)?;
        let owner = fs::metadata(parent_of(path)).map_err(StoreError::writing(path))?;
        // A failure does no harm: only root can give a folder away, and only root needs to.
        let _ = lchown(path, Some(owner.uid()), Some(owner.gid()));
        sync_folder_of(path)?;
    }
    Ok(())
}

/// Replaces `path` with `parts`, durably.
pub fn write_atomically(path: &Path, mode: u32, parts: &[&[u8]]) -> Result<(), StoreError> {
    let write = || {
        let folder = File::open(parent_of(path))?;
        let mut file = tempfile::Builder::new().prefix(TEMPORARY).tempfile_in(parent_of(path))?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        hand_over(file.as_file(), &folder.metadata()?);
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        folder.sync_all()
    };
    write().map_err(StoreError::writing(path))
}

/// Replaces `path` with a second name for the file `original`.
pub fn link_atomically(original: &Path, path: &Path) -> Result<(), StoreError> {
    let link = path.with_file_name(format!("{TEMPORARY}link"));
    remove_if_there(&link)?;
    let linked = fs::hard_link(original, &link).and_then(|()| fs::rename(&link, path));
    linked.map_err(StoreError::writing(path))
}

/// Makes the name `path` last through a power cut.
pub fn sync_folder_of(path: &Path) -> Result<(), StoreError> {
    File::open(parent_of(path)).and_then(|it| it.sync_all()).map_err(StoreError::writing(path))
}

/// What root writes must stay usable by a daemon that runs as the folder's owner.
pub fn hand_over(file: &File, folder: &Metadata) {
    let _ = fchown(file, Some(folder.uid()), Some(folder.gid()));
}

pub fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(StoreError::reading(path)),
    }
}

pub fn remove_if_there(path: &Path) -> Result<(), StoreError> {
    match fs::symlink_metadata(path) {
        Err(_) => Ok(()),
        Ok(_) => fs::remove_file(path).map_err(StoreError::writing(path)),
    }
}

/// Says whether it got the lock on `file`. The kernel's own wait takes no time limit.
pub fn lock_within(file: &File, patience: Duration) -> bool {
    let asked = Instant::now();
    while file.try_lock().is_err() {
        if asked.elapsed() > patience {
            return false;
        }
        thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Clears away what a killed writer left. The caller holds the lock.
pub fn remove_leftovers(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(TEMPORARY))
    {
        let _ = fs::remove_file(entry.path());
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
