//! A source in a plain folder.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::SourceError;
use super::tree::{Kind, Tree};

pub struct Folder(PathBuf);

impl Folder {
    /// A link to the folder is followed once, so that a deploy that swaps it is never half seen.
    pub fn open(path: &Path) -> Result<Self, SourceError> {
        path.canonicalize().map(Self).map_err(SourceError::io("read the source at", path))
    }
}

impl Tree for Folder {
    fn describe(&self) -> String {
        self.0.display().to_string()
    }

    fn kind(&self, path: &Path) -> Result<Option<Kind>, SourceError> {
        let path = self.0.join(path);
        match path.symlink_metadata() {
            Ok(found) if found.is_file() => Ok(Some(Kind::File)),
            Ok(found) if found.is_dir() => Ok(Some(Kind::Folder)),
            Ok(found) if found.is_symlink() => Ok(Some(Kind::Link)),
            Ok(_) => Ok(Some(Kind::Special)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(SourceError::io("read", &path)(error)),
        }
    }

    fn children(&self, folder: &Path) -> Result<Vec<OsString>, SourceError> {
        let folder: PathBuf = self.0.join(folder).components().collect();
        fs::read_dir(&folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            .map_err(SourceError::io("list the folder", &folder))
    }

    fn size(&self, file: &Path) -> Result<u64, SourceError> {
        let path = self.0.join(file);
        Ok(path.metadata().map_err(SourceError::io("read", &path))?.len())
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>, SourceError> {
        let path = self.0.join(file);
        fs::read(&path).map_err(SourceError::io("read", &path))
    }

    fn link_target(&self, link: &Path) -> Result<PathBuf, SourceError> {
        let path = self.0.join(link);
        fs::read_link(&path).map_err(SourceError::io("read", &path))
    }
}
