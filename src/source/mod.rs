//! The source: every host's rules, read from a folder or from a git commit.
//!
//! A rule that went missing would look like a removal, so whatever cannot be read is an error.

mod account;
mod commit;
mod defaults;
mod error;
mod folder;
mod git;
mod history;
mod inventory;
mod list;
mod local;
mod memory;
mod mirror;
mod nat;
mod origin;
mod outline;
mod past;
mod read;
mod reference;
mod remote;
mod rule;
mod scopes;
mod seal;
mod sets;
mod signature;
mod signed;
mod tree;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use defaults::{Setting, StatedDefault};
pub use error::{Errors, SourceError};
pub use inventory::Inventory;
pub use origin::{Fetched, Origin, Revision};
pub use outline::{Extent, Outline};
pub use past::{Past, Version};
pub use sets::Set;
pub use signed::FOLDER as SIGNED_FOLDER;

use crate::input::{Expansion, File, Problem};
use crate::plan::SignedFile;
use crate::policy::hosts::{Labels, Selector};
use crate::policy::{Action, Addresses, Place, Policy, Rule, Service, SetName};
use crate::traffic::Packet;

/// For one run of git in the repository of whoever reviews a change.
const GIT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Source {
    /// With the entries of `nat`, and sorted by [key](Rule::key).
    pub rules: Vec<Scoped<Arc<Rule>>>,
    /// What must happen to every packet that they match, as the rules that would do that.
    pub guards: Vec<Scoped<Arc<Rule>>>,
    pub tests: Vec<Expectation>,
    pub sets: BTreeMap<SetName, Set>,
    /// The services that it defines for all files, by name.
    pub services: BTreeMap<String, Vec<Service>>,
    pub inventory: Inventory,
    /// Every selector, as it is written.
    pub selectors: Vec<(Place, Selector)>,
    pub approvals: Vec<SignedFile>,
    pub warnings: Vec<Problem>,
    /// The commit that [`Source::at_revision`] has read.
    pub commit: Option<String>,
    pub outline: Outline,
    /// Only [`Origin::load_changes`] leaves anything out.
    pub extent: Extent,
    defaults: Vec<Scoped<StatedDefault>>,
    /// The YAML files, kept to quote from.
    files: Vec<File>,
    /// Where the list files that were read really are.
    lists: BTreeSet<PathBuf>,
}

/// One of a source's `tests`: what should happen to a packet on a host with these labels.
#[derive(Clone, Debug, PartialEq)]
pub struct Expectation {
    pub expect: Action,
    pub packet: Packet,
    pub labels: Labels,
    pub place: Place,
}

/// Something that holds only on some hosts.
#[derive(Debug)]
pub struct Scoped<T> {
    pub hosts: Selector,
    pub item: T,
}

impl Source {
    /// Reads the files in a folder as they are, committed or not.
    pub fn read(location: &Path) -> Result<Self, SourceError> {
        read::source(&folder::Folder::open(location)?)
    }

    /// Like [`read`](Self::read), but leaves out what is wrong, and notes that in `errors`.
    pub fn read_noting(location: &Path, errors: &mut Errors) -> Result<Self, SourceError> {
        read::noting(&folder::Folder::open(location)?, errors)
    }

    /// Reads files that are given by name and content.
    pub fn from_files(files: &[(&str, &[u8])]) -> Result<Self, SourceError> {
        read::source(&memory::InMemory(files))
    }

    /// Reads `directory`, which is relative to `repo`, as it is in a git revision.
    pub fn at_revision(repo: &Path, revision: &str, directory: &Path) -> Result<Self, SourceError> {
        let git = git::Git::around(repo, GIT_PATIENCE);
        let commit = git.resolve(revision)?;
        let source = read::source(&commit::Commit::open(&git, &commit, directory)?)?;
        Ok(Self { commit: Some(commit), ..source })
    }

    pub fn is_revision(repo: &Path, name: &str) -> bool {
        git::Git::around(repo, GIT_PATIENCE).find(name).is_ok_and(|found| found.is_some())
    }

    /// Whether each of two commits has one before it that the other lacks.
    pub fn has_diverged(repo: &Path, one: &str, other: &str) -> bool {
        let git = git::Git::around(repo, GIT_PATIENCE);
        let lacks = |a, b| matches!(history::descent(&git, a, b), Ok(history::Descent::No));
        lacks(one, other) && lacks(other, one)
    }

    /// What the source asks of a host with these labels. The inventory supplies those that it lacks.
    pub fn policy_for(&self, labels: &Labels) -> Result<Policy, Problem> {
        let labels = &self.inventory.complete(labels);
        let rules: Vec<_> = selected(&self.rules, labels).cloned().collect();
        if let Some([first, second]) = rules.windows(2).find(|pair| pair[0].key() == pair[1].key())
        {
            return Err(self.duplicate(first, second));
        }
        let mut expansion = Expansion::default();
        for rule in &rules {
            let added = expansion.add_rule(rule);
            added.map_err(|excess| Expansion::refusal(self.problem(&rule.place, excess)))?;
        }
        let mut keeps = BTreeMap::new();
        for set in self.sets.values().filter(|set| set.hosts.selects(labels)) {
            sets::keep_longest(&mut keeps, set.names.clone());
        }
        Ok(Policy {
            defaults: self.defaults_for(labels)?,
            sets: self.sets_for(labels),
            keeps,
            rules,
        })
    }

    /// `labels` are all that the host has, with those of the inventory.
    pub fn sets_for(&self, labels: &Labels) -> BTreeMap<SetName, Arc<Addresses>> {
        let known = self.sets.iter().filter(|(_, set)| set.hosts.selects(labels));
        known.map(|(name, set)| (name.clone(), set.members_on(labels))).collect()
    }

    /// `name`, and the sets that it holds.
    pub fn with_nested<'a>(&'a self, name: &'a SetName) -> impl Iterator<Item = &'a SetName> {
        [name].into_iter().chain(self.sets.get(name).into_iter().flat_map(|set| &set.nested))
    }

    /// The error for a host that gets both of two rules with one name.
    pub fn duplicate(&self, first: &Rule, second: &Rule) -> Problem {
        let message =
            format!("duplicate rule name `{}`; the first is at {}", first.name, first.place);
        self.problem(&second.place, message)
            .hint("rename one, or give them `hosts` that never select the same host")
    }

    /// The rules of all hosts, by name.
    pub fn rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter().map(|rule| &rule.item)
    }

    /// How many YAML files were read.
    pub fn files(&self) -> usize {
        self.files.len()
    }

    /// A problem that quotes a line of the source.
    pub fn problem(&self, place: &Place, message: impl Into<String>) -> Problem {
        let problem = Problem { line: place.line, ..Problem::in_file(&place.file, message) };
        match self.files.iter().find(|file| file.name() == &*place.file) {
            // The file has been read, so its spaces are not the cause.
            Some(file) => Problem { no_break_space: None, ..file.locate(place.line, problem) },
            None => problem,
        }
    }
}

fn selected<'a, T>(all: &'a [Scoped<T>], labels: &Labels) -> impl Iterator<Item = &'a T> {
    all.iter().filter(|scoped| scoped.hosts.selects(labels)).map(|scoped| &scoped.item)
}
