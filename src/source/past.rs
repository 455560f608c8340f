//! The earlier commits of a source, as far as they are on this host. Nothing here uses the network.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use super::commit::Commit;
use super::git::{Git, is_object_id};
use super::tree::{self, Tree};
use super::{Source, SourceError, read};
use crate::text::printable;

/// The most characters of an author or a subject that are shown.
const LONGEST_TEXT: usize = 200;

/// Every answer is `None` if git cannot give it.
pub struct Past {
    pub(super) git: Git,
    pub(super) directory: PathBuf,
    /// Keeps a fetch from deleting the clone's objects.
    pub(super) _lock: Option<File>,
}

impl Past {
    /// `commit`, or else its newest ancestor, that changed a YAML file or, `with_lists`, any file
    /// that could be a list.
    pub fn last_edit(&self, commit: &str, with_lists: bool) -> Option<String> {
        let pattern = |magic: &str, glob: &str| {
            let mut pattern = OsString::from(format!(":({magic})"));
            pattern.push(self.directory.join(glob));
            pattern
        };
        let patterns = match with_lists {
            true => [pattern("icase", "*"), pattern("exclude", "*.md")],
            false => [pattern("icase", "*.yaml"), pattern("icase", "*.yml")],
        };
        let mut command = self.git.command(["rev-list", "--max-count=1", commit, "--"]);
        command.args(patterns).env_remove("GIT_LITERAL_PATHSPECS");
        self.git.ask("read the history", command).ok()?.filter(|id| is_object_id(id))
    }

    /// The raw object also names the parents that a shallow repository lacks.
    pub fn parents(&self, commit: &str) -> Option<Vec<String>> {
        let command = self.git.command(["cat-file", "commit", commit]);
        let object = self.git.ask("read the history", command).ok()??;
        let header = object.lines().take_while(|line| !line.is_empty());
        let parents = header.filter_map(|line| line.strip_prefix("parent "));
        Some(parents.filter(|id| is_object_id(id)).map(String::from).collect())
    }

    /// How many commits lead to `commit`.
    pub fn depth(&self, commit: &str) -> Option<usize> {
        let command = self.git.command(["rev-list", "--count", commit, "--"]);
        self.git.ask("read the history", command).ok()??.parse().ok()
    }

    /// What `commit` holds, and how many bytes were read to find that out.
    pub fn read(&self, commit: &str) -> (Version, usize) {
        let tree = Commit::open(&self.git, commit, &self.directory);
        match tree.and_then(|tree| tree.read_ahead(|_| true).map(|()| tree)) {
            Err(SourceError::Invalid(_)) => (Version::Absent, 0),
            Err(_) => (Version::Unavailable, 0),
            Ok(tree) if tree::yaml_files(&tree).is_ok_and(|files| files.is_empty()) => {
                (Version::Absent, tree.bytes_read())
            }
            Ok(tree) => {
                let source = read::source(&tree).map(Box::new);
                (source.map_or(Version::Invalid, Version::Valid), tree.bytes_read())
            }
        }
    }

    /// The author's name and the subject, safe to print.
    pub fn byline(&self, commit: &str) -> Option<[String; 2]> {
        let format = ["--encoding=UTF-8", "--format=%an%n%s"];
        let mut command = self.git.command(["rev-list", "--max-count=1"]);
        command.args(format).args([commit, "--"]);
        let text = self.git.ask("read the history", command).ok()??;
        // The first line repeats the id.
        let mut lines = text.split('\n').skip(1);
        Some([(); 2].map(|()| printable(lines.next().unwrap_or_default(), LONGEST_TEXT)))
    }
}

/// The source in an earlier commit.
pub enum Version {
    Valid(Box<Source>),
    Invalid,
    /// The commit has no source at all.
    Absent,
    /// The commit is not in this repository, or git cannot read it.
    Unavailable,
}
