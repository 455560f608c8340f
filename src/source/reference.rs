//! The branch or tag that a host follows, and what it points at.

use super::SourceError;
use super::git::{Git, is_object_id};

/// A full name such as `refs/heads/main`, or `HEAD`. It cannot be mistaken for an option.
pub struct Reference {
    name: String,
    /// Whether the config gave only the part after `refs/heads/`.
    is_short: bool,
}

/// What a reference points at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tip {
    pub commit: String,
    /// The annotated tag that leads to the commit. Of nested tags, this is the outermost.
    pub tag: Option<String>,
}

impl Reference {
    /// A short name is always a branch. Otherwise, whoever may push tags could take the place of a
    /// deleted branch.
    pub fn new(branch: Option<&str>) -> Self {
        match branch.unwrap_or("HEAD") {
            full if full == "HEAD" || full.starts_with("refs/") => {
                Self { name: full.into(), is_short: false }
            }
            short => Self { name: format!("refs/heads/{short}"), is_short: true },
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn tag_name(&self) -> Option<&str> {
        self.name.strip_prefix("refs/tags/")
    }

    /// Where a clone keeps this. Git stores only commits under `refs/heads`.
    pub fn in_clone(&self) -> &'static str {
        let is_branch = self.name == "HEAD" || self.name.starts_with("refs/heads/");
        if is_branch { "refs/heads/source" } else { "refs/tags/source" }
    }

    /// Looks up exactly this name. `rev-parse` would also take a tag called `refs/heads/main`.
    pub fn tip_in(&self, git: &Git) -> Result<Tip, SourceError> {
        let action = git.reading(&self.name);
        match git.stdout(&action, git.command(["show-ref", "--verify", "-s", &self.name]), None) {
            Ok(id) => self.peel(git, String::from_utf8_lossy(&id).trim()),
            Err(SourceError::Git { words, .. }) if words.contains("not a valid ref") => {
                let words = self.with_hint("there is no such commit".into());
                Err(SourceError::Git { action, words })
            }
            Err(error) => Err(error),
        }
    }

    /// Follows `object`, which stands for this reference, through any tags to a commit.
    pub fn peel(&self, git: &Git, object: &str) -> Result<Tip, SourceError> {
        let action = format!("read `{}`", self.name);
        let question = format!("{object}\n{object}^{{}}\n");
        let command = git.command(["cat-file", "--batch-check=%(objectname) %(objecttype)"]);
        let answer = git.stdout(&action, command, Some(question.as_bytes()))?;
        let answer = String::from_utf8_lossy(&answer);
        let words = match Vec::from_iter(answer.split_whitespace())[..] {
            [outer, _, commit, "commit"] if is_object_id(outer) && is_object_id(commit) => {
                let tag = (outer != commit).then(|| outer.into());
                return Ok(Tip { commit: commit.into(), tag });
            }
            [_, _, _, kind @ ("tree" | "blob")] => format!("it names a {kind}, not a commit"),
            _ => "there is no such commit".into(),
        };
        Err(SourceError::Git { action, words })
    }

    /// Adds advice to `words`, which say that this reference does not exist.
    pub fn with_hint(&self, words: String) -> String {
        match self.name.strip_prefix("refs/heads/").filter(|_| self.is_short) {
            Some(short) => {
                format!("{words}; if `{short}` is a tag, write `branch: refs/tags/{short}`")
            }
            None => words,
        }
    }
}

impl Tip {
    /// The id that the reference itself holds.
    pub fn object(&self) -> &str {
        self.tag.as_ref().unwrap_or(&self.commit)
    }
}
