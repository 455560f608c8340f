//! The agent's bare clone of a remote source.
//!
//! Each good fetch ends by sealing the clone: noting its commit, and the size and age of its
//! files. A clone that no longer fits its seal is not repaired. A new one is fetched beside it,
//! and takes its place only once it is whole.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::account::Account;
use super::git::{Git, is_commit_id};
use super::remote::{LOCAL_REF, Remote};
use super::{Fetched, SourceError};

const SEAL: &str = "fwagent-seal";
const DAMAGE_MARK: &str = "fwagent-damaged";
const FETCH_LOCK: &str = "fetch.lock";
/// Each fetch adds a pack. Beyond this many they are joined, and what was rewritten is dropped.
pub(super) const MAX_PACKS: usize = 20;

pub struct Mirror<'a> {
    remote: Remote<'a>,
    /// Holds the clone. Readers lock it shared, and whatever deletes objects locks it alone.
    home: PathBuf,
    /// Named after the URL and the branch, so that another source's commit is never served.
    clone: PathBuf,
    /// The service's user, when root is working in that user's state folder.
    account: Option<Account>,
    timeout: Duration,
}

/// The last fetched commit, which stays readable for as long as this lives.
pub struct Lease {
    pub git: Git,
    pub commit: String,
    _lock: File,
}

struct Seal {
    commit: String,
    fingerprint: String,
}

impl<'a> Mirror<'a> {
    pub fn new(remote: Remote<'a>, state: &Path, timeout: Duration) -> Self {
        let key = Sha256::digest(format!("{}\n{}", remote.public_url(), remote.reference()));
        let home = state.join("source");
        let clone = home.join(format!("{}.git", hex::encode(&key[..8])));
        Self { remote, home, clone, account: Account::owning(state), timeout }
    }

    pub fn lease(&self) -> Result<Lease, SourceError> {
        let _acting = self.account.map(Account::act);
        let unreadable = |error: io::Error| match error.kind() {
            ErrorKind::NotFound => SourceError::NeverFetched(self.remote.public_url()),
            _ => SourceError::io("read", &self.clone)(error),
        };
        let lock = File::open(&self.home).map_err(unreadable)?;
        lock.lock_shared().map_err(unreadable)?;
        let commit = Seal::read(&self.clone).map_err(unreadable)?.commit;
        Ok(Lease { git: self.git(&self.clone), commit, _lock: lock })
    }

    /// Makes the next fetch start afresh: a file that the seal does not know breaks it.
    pub fn mark_damaged(&self) {
        let _acting = self.account.map(Account::act);
        let _ = File::create(self.clone.join(DAMAGE_MARK));
    }

    pub fn ping(&self) -> Result<(), SourceError> {
        let _acting = self.account.map(Account::act);
        // No repository is needed, and naming a void one keeps git from finding some other.
        self.remote.ping(&self.git(Path::new("/dev/null")))
    }

    pub fn fetch(&self) -> Result<Fetched, SourceError> {
        let Some(account) = self.account else { return self.fetch_and_seal() };
        let _acting = account.act();
        self.fetch_and_seal()
            .map_err(|error| SourceError::As { user: account.name(), error: error.into() })
    }

    fn fetch_and_seal(&self) -> Result<Fetched, SourceError> {
        let _turn = self.wait_for_turn().map_err(SourceError::io("write to", &self.home))?;
        match Seal::read(&self.clone).ok() {
            Some(seal) if self.fits(&seal) => self.update(seal),
            seal => self.rebuild(seal.map(|seal| seal.commit)),
        }
    }

    fn wait_for_turn(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.home)?;
        let lock = File::create(self.home.join(FETCH_LOCK))?;
        lock.lock()?;
        Ok(lock)
    }

    fn without_readers(&self) -> Result<File, SourceError> {
        let lock = File::open(&self.home).and_then(|home| home.lock().map(|()| home));
        lock.map_err(SourceError::io("lock", &self.home))
    }

    /// Whether the clone is as the last fetch left it, once a killed one's litter is gone.
    fn fits(&self, seal: &Seal) -> bool {
        sweep(&self.clone).is_ok()
            && fingerprint(&self.clone).is_ok_and(|now| now == seal.fingerprint)
    }

    fn update(&self, seal: Seal) -> Result<Fetched, SourceError> {
        let git = self.git(&self.clone);
        if let Err(error) = self.remote.fetch(&git) {
            // The fault may be ours: a killed command's git may have been writing here too, and a
            // disk can spoil a file without changing its size or age.
            let history = git.command(["rev-list", "--objects", "--quiet", &seal.commit]);
            let damaged = matches!(error, SourceError::Git { .. })
                && (!self.fits(&seal)
                    || matches!(git.stdout("check", history, None), Err(SourceError::Git { .. })));
            return if damaged { self.rebuild(Some(seal.commit)) } else { Err(error) };
        }
        if self.fits(&seal) {
            return Ok(Fetched::default());
        }
        let Ok((commit, follows)) = git.resolve_after(LOCAL_REF, &seal.commit) else {
            return self.rebuild(Some(seal.commit));
        };
        Seal::write(&self.clone, &commit)?;
        if self.packs() > MAX_PACKS {
            let _alone = self.without_readers()?;
            let repack = git.command(["repack", "-a", "-d", "-n", "-q", "--no-write-bitmap-index"]);
            git.stdout("compact the clone", repack, None)?;
            Seal::write(&self.clone, &commit)?;
        }
        Ok(Fetched { forced: (!follows).then_some(seal.commit) })
    }

    /// `old` is the commit from before, if one is known.
    fn rebuild(&self, old: Option<String>) -> Result<Fetched, SourceError> {
        let fresh = self.home.join("new.git");
        remove(&fresh).map_err(SourceError::io("remove", &fresh))?;
        let git = self.git(&fresh);
        let init = git.command(["init", "--quiet", "--bare", "--template="]);
        git.stdout(&format!("create {}", fresh.display()), init, None)?;
        self.remote.fetch(&git)?;
        let commit = git.resolve(LOCAL_REF)?;
        let forced = match old.filter(|old| *old != commit) {
            Some(old) if !git.descends_from(&commit, &old)? => Some(old),
            _ => None,
        };
        Seal::write(&fresh, &commit)?;

        let _alone = self.without_readers()?;
        self.replace_clones_with(&fresh).map_err(SourceError::io("replace", &self.clone))?;
        Ok(Fetched { forced })
    }

    /// The clones of earlier URLs and branches go too.
    fn replace_clones_with(&self, fresh: &Path) -> io::Result<()> {
        for entry in fs::read_dir(&self.home)? {
            let path = entry?.path();
            if path != fresh && path.extension().is_some_and(|extension| extension == "git") {
                remove(&path)?;
            }
        }
        fs::rename(fresh, &self.clone)
    }

    fn packs(&self) -> usize {
        let files = files_below(&self.clone.join("objects/pack")).unwrap_or_default();
        files.iter().filter(|file| file.extension().is_some_and(|end| end == "pack")).count()
    }

    fn git(&self, repository: &Path) -> Git {
        Git::bare(repository, self.account, self.timeout)
    }
}

impl Seal {
    fn read(clone: &Path) -> io::Result<Self> {
        match fs::read_to_string(clone.join(SEAL))?.trim().split_once(' ') {
            Some((commit, fingerprint)) if is_commit_id(commit) => {
                Ok(Self { commit: commit.into(), fingerprint: fingerprint.into() })
            }
            _ => Err(io::Error::other("the clone is damaged; the next fetch replaces it")),
        }
    }

    fn write(clone: &Path, commit: &str) -> Result<(), SourceError> {
        let draft = clone.join("tmp_seal");
        fingerprint(clone)
            .and_then(|fingerprint| fs::write(&draft, format!("{commit} {fingerprint}\n")))
            .and_then(|()| fs::rename(&draft, clone.join(SEAL)))
            .map_err(SourceError::io("write to", clone))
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
    let is_litter = |file: &&PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("tmp_") || name.ends_with(".lock") || name.ends_with(".keep")
    };
    files_below(clone)?.iter().filter(is_litter).try_for_each(fs::remove_file)
}

fn files_below(folder: &Path) -> io::Result<Vec<PathBuf>> {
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

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
