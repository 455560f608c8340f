//! Where a host's source comes from: a remote repository, a checkout or a plain folder.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::commit::Commit;
use super::folder::Folder;
use super::git::Git;
use super::history::{Descent, descent};
use super::mirror::Mirror;
use super::reference::{Reference, Tip};
use super::tree::{self, Tree};
use super::{Outline, Past, Source, SourceError, read, signature};
use crate::config::{Location, SourceConfig};
use crate::input::without_credentials;

/// Only the methods that fetch, and [`reachable`](Self::reachable), use the network. The others are
/// safe while any thread or process fetches.
#[derive(Clone)]
pub struct Origin {
    config: SourceConfig,
    state: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fetched {
    /// The commit from before, if the branch no longer contains it.
    pub forced: Option<String>,
}

#[derive(Debug)]
pub struct Revision {
    /// `None` for a plain folder.
    pub commit: Option<String>,
    pub source: Source,
    /// About the location. Those about the files are in `source.warnings`.
    pub warnings: Vec<String>,
}

enum Storage<'a> {
    Mirror(Mirror<'a>),
    Checkout(Git, &'a Path),
    Folder(&'a Path),
}

impl Origin {
    pub fn new(config: &SourceConfig, state_dir: &Path) -> Self {
        Self { config: config.clone(), state: state_dir.to_owned() }
    }

    /// The location, without credentials.
    pub fn describe(&self) -> String {
        match &self.config.location {
            Location::Url(url) => without_credentials(url),
            Location::Path(path) => path.display().to_string(),
        }
    }

    /// Brings the clone up to date. If that fails, the last fetched commit stays readable.
    pub fn fetch(&self) -> Result<Fetched, SourceError> {
        match &self.config.location {
            Location::Url(url) => self.mirror(url).fetch(),
            Location::Path(_) => Ok(Fetched::default()),
        }
    }

    /// Opens a new connection to the server, and changes nothing here.
    pub fn reachable(&self) -> Result<(), SourceError> {
        match &self.config.location {
            Location::Url(url) => self.mirror(url).ping(),
            Location::Path(_) => Ok(()),
        }
    }

    /// The commit that [`load`](Self::load) would read, or `None` for a plain folder.
    pub fn head(&self) -> Result<Option<String>, SourceError> {
        match self.storage()? {
            Storage::Mirror(mirror) => Ok(Some(mirror.lease()?.tip.commit)),
            Storage::Checkout(git, _) => Ok(Some(self.reference().tip_in(&git)?.commit)),
            Storage::Folder(_) => Ok(None),
        }
    }

    /// Whether `commit` is `ancestor`, or a descendant of it. It is an error if the history is too
    /// shallow to tell.
    pub fn descends_from(&self, commit: &str, ancestor: &str) -> Result<bool, SourceError> {
        let descent = match self.storage()? {
            Storage::Mirror(mirror) => descent(&mirror.lease()?.git, commit, ancestor)?,
            Storage::Checkout(git, _) => descent(&git, commit, ancestor)?,
            Storage::Folder(path) => {
                let needs = "requiring a commit";
                return Err(SourceError::PlainFolder { needs, path: path.into() });
            }
        };
        match descent {
            Descent::Yes => Ok(true),
            Descent::No => Ok(false),
            Descent::Unknown => Err(SourceError::Shallow {
                commit: commit.into(),
                ancestor: ancestor.escape_debug().to_string(),
            }),
        }
    }

    /// The earlier commits. A plain folder has none.
    pub fn past(&self) -> Option<Past> {
        let (git, _lock) = match self.storage().ok()? {
            Storage::Mirror(mirror) => mirror.lease().ok().map(|it| (it.git, Some(it.lock)))?,
            Storage::Checkout(git, _) => (git, None),
            Storage::Folder(_) => return None,
        };
        Some(Past { git, directory: self.config.directory.clone(), _lock })
    }

    pub fn load(&self) -> Result<Revision, SourceError> {
        self.load_changes(None)
    }

    /// The source's [extent](Source::extent) tells what is left out, because it is as it was `earlier`.
    pub fn load_changes(&self, earlier: Option<&Outline>) -> Result<Revision, SourceError> {
        match self.storage()? {
            Storage::Mirror(mirror) => self.load_mirror(&mirror, earlier),
            Storage::Checkout(git, path) => self.load_checkout(&git, path, earlier),
            Storage::Folder(path) => self.load_folder(path),
        }
    }

    /// Like [`load`](Self::load), but fetches first if that has never been done.
    pub fn load_or_fetch(&self) -> Result<Revision, SourceError> {
        match self.load() {
            Err(SourceError::NeverFetched(_)) => self.fetch().and_then(|_| self.load()),
            loaded => loaded,
        }
    }

    fn load_mirror(
        &self,
        mirror: &Mirror,
        earlier: Option<&Outline>,
    ) -> Result<Revision, SourceError> {
        let lease = mirror.lease()?;
        let source =
            self.open(&lease.git, &lease.tip).and_then(|commit| read::changes(&commit, earlier));
        if let Err(SourceError::Git { .. }) = source {
            mirror.mark_damaged();
        }
        Ok(Revision { source: source?, commit: Some(lease.tip.commit), warnings: Vec::new() })
    }

    fn load_checkout(
        &self,
        git: &Git,
        path: &Path,
        earlier: Option<&Outline>,
    ) -> Result<Revision, SourceError> {
        let tip = self.reference().tip_in(git)?;
        let commit = self.open(git, &tip)?;
        let source = read::changes(&commit, earlier)?;
        let edits = match uncommitted(&commit, &source, &path.join(&self.config.directory)) {
            Ok(edited) if edited.is_empty() => None,
            Ok(edited) => Some(edited.join(", ")),
            Err(error) => Some(error.to_string()),
        };
        let warning = edits.map(|edits| {
            format!("{} has uncommitted edits, which are ignored: {edits}", path.display())
        });
        Ok(Revision { commit: Some(tip.commit), source, warnings: warning.into_iter().collect() })
    }

    fn load_folder(&self, path: &Path) -> Result<Revision, SourceError> {
        if self.config.allowed_signers.is_some() {
            return Err(SourceError::PlainFolder { needs: "`allowed_signers`", path: path.into() });
        }
        let directory: PathBuf = path.join(&self.config.directory).components().collect();
        let unused = |_| format!("`branch` has no effect: {} is a plain folder", path.display());
        let warnings = self.config.branch.iter().map(unused).collect();
        Ok(Revision { commit: None, source: Source::read(&directory)?, warnings })
    }

    /// Nothing of a commit is read before its signature has passed.
    fn open<'a>(&self, git: &'a Git, tip: &Tip) -> Result<Commit<'a>, SourceError> {
        if let Some(signers) = &self.config.allowed_signers {
            signature::verify(git, &self.reference(), tip, signers)?;
        }
        Commit::open(git, &tip.commit, &self.config.directory)
    }

    fn reference(&self) -> Reference {
        Reference::new(self.config.branch.as_deref())
    }

    fn mirror<'a>(&'a self, url: &'a str) -> Mirror<'a> {
        Mirror::new(url, &self.config, &self.state)
    }

    fn storage(&self) -> Result<Storage<'_>, SourceError> {
        match &self.config.location {
            Location::Url(url) => Ok(Storage::Mirror(self.mirror(url))),
            Location::Path(path) => match path.join(".git").symlink_metadata() {
                Ok(_) => Ok(Storage::Checkout(Git::checkout(path, self.config.timeout), path)),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(Storage::Folder(path)),
                Err(error) => Err(SourceError::io("read the source at", path)(error)),
            },
        }
    }
}

/// The source's files that differ in the work tree. `git status` would tell too, but it runs the
/// repository's filter programs.
fn uncommitted(
    commit: &Commit,
    source: &Source,
    folder: &Path,
) -> Result<Vec<String>, SourceError> {
    let folder = Folder::open(folder)?;
    let paths = &source.outline.inputs | &tree::yaml_files(&folder)?;
    commit.read_ahead(|file| paths.contains(file))?;
    // A checkout may have converted the line ends.
    let text = |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != b'\r'));
    let present = |path: &Path| {
        tree::Allowance::default().admit(&folder, path)?;
        folder.read(path)
    };
    let differs = |path: &&PathBuf| match (commit.read(path), present(path)) {
        (Ok(committed), Ok(present)) => committed != present && text(&committed) != text(&present),
        _ => true,
    };
    Ok(paths.iter().filter(differs).map(|path| path.display().to_string()).collect())
}
