//! A source whose files are in memory, all in one folder.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::SourceError;
use super::tree::{Kind, Tree, check_size};
use crate::input::Problem;

/// Each file's name and content.
pub struct InMemory<'a>(pub &'a [(&'a str, &'a [u8])]);

impl InMemory<'_> {
    fn find(&self, path: &Path) -> Option<&[u8]> {
        self.0.iter().find(|(name, _)| Path::new(name) == path).map(|(_, content)| *content)
    }
}

impl Tree for InMemory<'_> {
    fn describe(&self) -> String {
        String::new()
    }

    fn kind(&self, path: &Path) -> Result<Option<Kind>, SourceError> {
        Ok(self.find(path).map(|_| Kind::File))
    }

    fn children(&self, _folder: &Path) -> Result<Vec<OsString>, SourceError> {
        Ok(self.0.iter().map(|(name, _)| name.into()).collect())
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>, SourceError> {
        let missing = || Problem::in_file(&file.to_string_lossy(), "there is no such file");
        let content = self.find(file).ok_or_else(missing)?;
        check_size(file, content.len() as u64)?;
        Ok(content.to_vec())
    }

    fn link_target(&self, link: &Path) -> Result<PathBuf, SourceError> {
        Err(Problem::in_file(&link.to_string_lossy(), "this is not a link").into())
    }
}
