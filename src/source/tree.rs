//! The files of a source, wherever they are kept. Links are followed here and nowhere else, so a
//! folder and a commit with the same content read the same.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use super::SourceError;
use crate::input::Problem;
use crate::ruleset::Digest;

pub const MAX_FILE_BYTES: u64 = 64 << 20;
/// A list file counts each time that it is named.
const MAX_TOTAL_BYTES: u64 = 256 << 20;
const MAX_LINKS: usize = 40;

/// Paths are relative to the source's `directory`, and lead through no link.
pub trait Tree {
    /// Where the tree is, for messages.
    fn describe(&self) -> String;
    fn kind(&self, path: &Path) -> Result<Option<Kind>, SourceError>;
    fn children(&self, folder: &Path) -> Result<Vec<OsString>, SourceError>;
    fn size(&self, file: &Path) -> Result<u64, SourceError>;
    fn read(&self, file: &Path) -> Result<Vec<u8>, SourceError>;
    fn link_target(&self, link: &Path) -> Result<PathBuf, SourceError>;

    /// Gets ready to read the files that are `needed`, if that is quicker than one by one.
    fn read_ahead(&self, _needed: impl Fn(&Path) -> bool) -> Result<(), SourceError> {
        Ok(())
    }

    /// What tells a file's content from any other without reading it, if the tree has that.
    fn version(&self, _file: &Path) -> Option<String> {
        None
    }

    /// The same for all that a source can depend on, given the files that are its `inputs`.
    fn content(&self, _inputs: &BTreeSet<PathBuf>) -> Option<Digest> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Link,
    Submodule,
    /// A pipe, a socket or a device.
    Special,
}

/// Why a path leads to nothing in the tree.
#[derive(Clone, Copy, Debug)]
pub enum DeadEnd {
    Missing,
    Outside,
    Loop,
}

impl DeadEnd {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Missing => "does not exist",
            Self::Outside => "is outside the source",
            Self::Loop => "is a loop of links",
        }
    }
}

/// Follows `path` to what it really names, without ever leaving the tree.
pub fn resolve(
    tree: &impl Tree,
    path: &Path,
) -> Result<Result<(PathBuf, Kind), DeadEnd>, SourceError> {
    let (mut real, mut kind) = (PathBuf::new(), Kind::Folder);
    let mut rest = path.to_owned();
    let mut links = 0;
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(Ok((real, kind))) };
        let mut after = parts.as_path().to_owned();
        match part {
            _ if kind != Kind::Folder => return Ok(Err(DeadEnd::Missing)),
            Component::CurDir => {}
            Component::ParentDir if real.pop() => {}
            Component::Normal(name) => match tree.kind(&real.join(name))? {
                None => return Ok(Err(DeadEnd::Missing)),
                Some(Kind::Link) if links == MAX_LINKS => return Ok(Err(DeadEnd::Loop)),
                Some(Kind::Link) => {
                    links += 1;
                    after = tree.link_target(&real.join(name))?.join(after);
                }
                Some(found) => {
                    real.push(name);
                    kind = found;
                }
            },
            _ => return Ok(Err(DeadEnd::Outside)),
        }
        rest = after;
    }
}

/// What a source is made of.
pub struct Listing {
    /// The real paths of all YAML files, each once however many links lead to it.
    pub files: BTreeSet<PathBuf>,
    /// The links to those and to folders, and where each leads.
    pub links: Vec<(PathBuf, PathBuf)>,
}

pub fn yaml_files(tree: &impl Tree) -> Result<BTreeSet<PathBuf>, SourceError> {
    Ok(list(tree)?.files)
}

pub fn list(tree: &impl Tree) -> Result<Listing, SourceError> {
    let (mut files, mut links) = (BTreeSet::new(), Vec::new());
    let mut seen = BTreeSet::from([PathBuf::new()]);
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for name in tree.children(&folder)? {
            if name.as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let path = folder.join(name);
            let refuse = |message: String, hint| {
                Err(Problem::in_file(&path.to_string_lossy(), message).hint(hint).into())
            };
            let found = resolve(tree, &path)?;
            if let Ok((real, kind)) = &found
                && *real != path
                && (*kind == Kind::Folder || is_yaml(&path))
            {
                links.push((path.clone(), real.clone()));
            }
            match found {
                Ok((real, Kind::Folder)) => {
                    folders.extend(seen.insert(real.clone()).then_some(real))
                }
                Ok((real, Kind::File)) => files.extend(is_yaml(&path).then_some(real)),
                Ok((_, Kind::Submodule)) => {
                    return refuse(
                        "this is a git submodule, whose files are not in the commit".into(),
                        "copy its files in, or move it out of the source's `directory`",
                    );
                }
                Ok(_) if is_yaml(&path) => {
                    return refuse("this is not a regular file".into(), "remove or rename it");
                }
                // Any other name might be that of a folder full of rules.
                Err(dead_end) if !has_extension(&path, &["md", "rst", "txt"]) => {
                    return refuse(
                        format!("cannot follow this link: its target {}", dead_end.reason()),
                        "a link must be relative, and stay inside the source's `directory`",
                    );
                }
                _ => {}
            }
        }
    }
    Ok(Listing { files, links })
}

pub fn is_yaml(path: &Path) -> bool {
    has_extension(path, &["yaml", "yml"])
}

fn has_extension(path: &Path, wanted: &[&str]) -> bool {
    path.extension().is_some_and(|found| wanted.iter().any(|one| found.eq_ignore_ascii_case(one)))
}

/// Counts the bytes that are about to be read.
#[derive(Default)]
pub struct Allowance {
    used: u64,
}

impl Allowance {
    pub fn admit(&mut self, tree: &impl Tree, file: &Path) -> Result<(), SourceError> {
        let size = tree.size(file)?;
        self.used = self.used.saturating_add(size);
        let message = if size > MAX_FILE_BYTES {
            format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20)
        } else if self.used > MAX_TOTAL_BYTES {
            format!("with this file, the source is larger than {} MiB", MAX_TOTAL_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Problem::in_file(&file.to_string_lossy(), message).into())
    }
}
