//! Why a source could not be had.

use std::io;
use std::path::{Path, PathBuf};

use crate::input::{Fault, Problem};

/// No variant holds a password or a token.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    /// The files were read, and something in them is wrong.
    #[error(transparent)]
    Invalid(#[from] Problem),

    #[error("cannot {action} {}: {error}", path.display())]
    Io { action: &'static str, path: PathBuf, error: io::Error },

    /// Git ran and failed. `words` are its own.
    #[error("cannot {action}: {words}")]
    Git { action: String, words: String },

    #[error("cannot {action}: git {error}; `source.timeout` sets the limit")]
    TimedOut { action: String, error: io::Error },

    #[error("cannot run git: {0}; is it installed?")]
    NoGit(io::Error),

    /// Root fetched as the service's user, who may lack a key or a file that root has.
    #[error("as user {user}, who owns the state folder: {error}")]
    As { user: String, error: Box<Self> },

    #[error("nothing has been fetched from {0} yet")]
    NeverFetched(String),

    #[error("commit {commit} is not signed by a key in {}: {words}", signers.display())]
    Unsigned { commit: String, signers: PathBuf, words: String },

    #[error("cannot tell whether {commit:.7} has reached {ancestor}: the history is shallow")]
    Shallow { commit: String, ancestor: String },

    #[error("{needs} needs a git repository, but {} is a plain folder", path.display())]
    PlainFolder { needs: &'static str, path: PathBuf },
}

impl SourceError {
    /// For `map_err`.
    pub(super) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }
}

/// The errors that reading has gone on after.
pub struct Errors {
    pub found: Vec<Problem>,
    /// The error after this many ends the reading.
    most: usize,
    /// Whether a set or a service may be unknown only because its definition could not be read.
    pub(super) has_lost_names: bool,
}

impl Errors {
    pub fn none() -> Self {
        Self::up_to(0)
    }

    pub fn up_to(most: usize) -> Self {
        Self { found: Vec::new(), most, has_lost_names: false }
    }

    pub fn any(&self) -> bool {
        !self.found.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.found.len() >= self.most
    }

    /// Gives `None` for a problem that was noted. Fails if reading must stop.
    pub(super) fn note<T>(
        &mut self,
        result: Result<T, impl Into<SourceError>>,
    ) -> Result<Option<T>, SourceError> {
        match result.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(SourceError::Invalid(problem)) => self.add(problem).map(|()| None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn add(&mut self, problem: Problem) -> Result<(), SourceError> {
        if self.has_lost_names && problem.fault == Fault::UnknownName {
            return Ok(());
        }
        // Once the matches are too large, every later one would be too.
        if self.is_full() || problem.fault == Fault::TooLarge {
            return Err(problem.into());
        }
        self.found.push(problem);
        Ok(())
    }
}
