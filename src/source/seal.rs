//! The record of what a clone held after its last good fetch.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

use super::SourceError;
use super::git::is_object_id;
use super::reference::Tip;

const SEAL: &str = "fwagent-seal";

/// Stored as one line: the commit, the fingerprint, and the annotated tag if there is one.
pub struct Seal {
    pub tip: Tip,
    fingerprint: String,
}

impl Seal {
    pub fn read(clone: &Path) -> io::Result<Self> {
        let text = fs::read_to_string(clone.join(SEAL))?;
        match Vec::from_iter(text.split_whitespace())[..] {
            [commit, fingerprint, ref tag @ ..]
                if is_object_id(commit) && tag.iter().all(|tag| is_object_id(tag)) =>
            {
                let tip = Tip { commit: commit.into(), tag: tag.first().map(|&tag| tag.into()) };
                Ok(Self { tip, fingerprint: fingerprint.into() })
            }
            _ => Err(io::Error::other("the clone is damaged; the next fetch replaces it")),
        }
    }

    pub fn write(clone: &Path, Tip { commit, tag }: &Tip) -> Result<(), SourceError> {
        let draft = clone.join("tmp_seal");
        let tag = tag.as_ref().map(|tag| format!(" {tag}")).unwrap_or_default();
        fingerprint(clone)
            .and_then(|fingerprint| fs::write(&draft, format!("{commit} {fingerprint}{tag}\n")))
            .and_then(|()| fs::rename(&draft, clone.join(SEAL)))
            .map_err(SourceError::io("write to", clone))
    }

    /// Whether the clone is as the last fetch left it, after removing what a killed fetch left behind.
    pub fn fits(&self, clone: &Path) -> bool {
        sweep(clone).is_ok() && fingerprint(clone).is_ok_and(|now| now == self.fingerprint)
    }
}

fn fingerprint(clone: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    for file in files_below(clone)? {
        // Git rewrites `FETCH_HEAD` on every attempt.
        if !file.ends_with(SEAL) && !file.ends_with("FETCH_HEAD") {
            let (name, about) =
                (file.strip_prefix(clone).unwrap_or(&file), file.symlink_metadata()?);
            let (size, seconds, nanos) = (about.len(), about.mtime(), about.mtime_nsec());
            hash.update(format!("{} {size} {seconds} {nanos}\n", name.display()));
        }
    }
    Ok(hex::encode(hash.finalize()))
}

/// Removes the locks and half-written files of a git that was killed.
fn sweep(clone: &Path) -> io::Result<()> {
    let is_leftover = |file: &&PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("tmp_") || name.ends_with(".lock") || name.ends_with(".keep")
    };
    files_below(clone)?.iter().filter(is_leftover).try_for_each(fs::remove_file)
}

pub fn files_below(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            files.extend(files_below(&entry.path())?);
        } else {
            files.push(entry.path());
        }
    }
    files.sort_unstable();
    Ok(files)
}
