//! The `scopes` key: folders whose files reach only some hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::SourceError;
use super::tree::{self, DeadEnd, Kind, Tree};
use crate::input::{Entry, Problem};
use crate::policy::Place;
use crate::policy::hosts::Selector;

#[derive(Default)]
pub struct Scopes {
    /// By the folder's real path.
    folders: BTreeMap<PathBuf, (Place, Selector)>,
    /// Each folder that does not exist, and the problem with that.
    missing: Vec<(String, Problem)>,
}

impl Scopes {
    pub fn add(
        &mut self,
        entry: &Entry,
        hosts: Selector,
        tree: &impl Tree,
    ) -> Result<(), SourceError> {
        let name = entry.key();
        let problem = |why: &str| entry.problem(format!("the scoped folder `{name}` {why}"));
        let hint = "the path starts at the source's `directory`, and has no wildcards";
        let folder = match tree::resolve(tree, Path::new(name))? {
            Ok((folder, Kind::Folder)) => folder,
            Ok(_) => return Err(problem("is not a folder").hint(hint).into()),
            Err(DeadEnd::Missing) if !name.contains(['*', '?', '\\']) => {
                self.missing.push((name.into(), problem("does not exist")));
                return Ok(());
            }
            Err(dead_end) => return Err(problem(dead_end.reason()).hint(hint).into()),
        };
        match self.folders.insert(folder, (entry.place(), hosts)) {
            Some((first, _)) => Err(entry
                .problem(format!("duplicate scope `{name}`; the first is at {first}"))
                .into()),
            None => Ok(()),
        }
    }

    /// A warning for each folder that does not exist, since git keeps no empty one. It is an error
    /// if an unscoped folder of `files` has nearly that name: that one would reach every host.
    pub fn missing<'f>(
        &self,
        files: impl Iterator<Item = &'f Path>,
    ) -> Vec<Result<Problem, Problem>> {
        let folders = BTreeSet::from_iter(files.flat_map(|file| file.ancestors().skip(1)));
        let unscoped = folders.into_iter().filter(|folder| !self.folders.contains_key(*folder));
        let unscoped =
            Vec::from_iter(unscoped.filter_map(Path::to_str).filter(|it| !it.is_empty()));
        let judge = |(name, problem): &(String, Problem)| {
            let depth = |path: &str| Path::new(path).components().count();
            let peers = unscoped.iter().copied().filter(|it| depth(it) == depth(name));
            let problem = problem.clone().suggest(name, peers);
            if problem.hint.is_some() { Err(problem) } else { Ok(problem) }
        };
        self.missing.iter().map(judge).collect()
    }

    pub fn all(&self) -> Vec<(PathBuf, Selector)> {
        self.folders.iter().map(|(folder, (_, hosts))| (folder.clone(), hosts.clone())).collect()
    }

    /// The hosts that `file` may reach.
    pub fn hosts_of(&self, file: &Path) -> Selector {
        let around = file.ancestors().filter_map(|folder| self.folders.get(folder));
        around.fold(Selector::default(), |all, (_, hosts)| hosts.and(&all))
    }

    /// The innermost scoped folder that holds `file`.
    pub fn folder_of<'p>(&self, file: &'p Path) -> Option<&'p Path> {
        file.ancestors().find(|folder| self.folders.contains_key(*folder))
    }

    /// The scoped folder that holds `owner` but not `user`, and so keeps its content from that file.
    pub fn wall_between<'p>(&self, owner: &'p Path, user: &Path) -> Option<&'p Path> {
        self.folder_of(owner).filter(|folder| !user.starts_with(folder))
    }
}

/// `what` is defined in a scoped folder, and is used outside it.
pub fn trespass(what: &str, folder: &Path) -> Problem {
    Problem::new(format!("{what} belongs to the scoped folder `{}`", folder.display()))
        .hint("that folder's files reach only its own hosts; move it out to share it")
}
