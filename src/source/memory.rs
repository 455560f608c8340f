//! A source whose files are in memory, all in one folder.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::SourceError;
use super::tree::{Kind, Tree};
use crate::input::Problem;

/// Each file's name and content.
pub struct InMemory<'a>(pub &'a [(&'a str, &'a [u8])]);

impl InMemory<'_> {
    fn find(&self, path: &Path) -> Result<&[u8], Problem> {
        let found = self.0.iter().find(|(name, _)| Path::new(name) == path);
        let missing = || Problem::in_file(&path.to_string_lossy(), "there is no such file");
        found.map(|(_, content)| *content).ok_or_else(missing)
    }
}

impl Tree for InMemory<'_> {
    fn describe(&self) -> String {
        String::new()
    }

    fn kind(&self, path: &Path) -> Result<Option<Kind>, SourceError> {
        Ok(self.find(path).ok().map(|_| Kind::File))
    }

    fn children(&self, _folder: &Path) -> Result<Vec<OsString>, SourceError> {
        Ok(self.0.iter().map(|(name, _)| name.into()).collect())
    }

    fn size(&self, file: &Path) -> Result<u64, SourceError> {
        Ok(self.find(file)?.len() as u64)
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>, SourceError> {
        Ok(self.find(file)?.to_vec())
    }

    fn link_target(&self, link: &Path) -> Result<PathBuf, SourceError> {
        Err(Problem::in_file(&link.to_string_lossy(), "this is not a link").into())
    }
}
