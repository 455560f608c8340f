//! Whether one commit comes before another, in a history that may be shallow.

use std::collections::BTreeSet;

use super::SourceError;
use super::git::{Git, is_object_id};

/// Each fetch from a mirror of depth 1 adds a cut, and looking behind one takes two runs of git.
const MAX_CUTS: usize = 64;
/// The length to which git abbreviates an id. A shorter one is too likely to fit some other commit.
const SHORTEST_ID: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descent {
    Yes,
    No,
    /// The answer lies in a part of the history that a shallow repository has left out.
    Unknown,
}

/// Whether `ancestor` is `commit` or comes before it.
pub fn descent(git: &Git, commit: &str, ancestor: &str) -> Result<Descent, SourceError> {
    // After nearly every fetch, one run of git is enough.
    if is_object_id(ancestor) && is_ancestor(git, ancestor, commit).is_ok_and(|is| is) {
        return Ok(Descent::Yes);
    }
    let found = git.find(ancestor)?;
    let leads_to =
        |commit: &str| found.as_ref().map_or(Ok(false), |it| is_ancestor(git, it, commit));
    if leads_to(commit)? {
        return Ok(Descent::Yes);
    }

    let cuts = Cuts::behind(git, commit)?;
    for parent in &cuts.present {
        if leads_to(parent)? {
            return Ok(Descent::Yes);
        }
    }
    if ancestor.len() >= SHORTEST_ID && cuts.absent.iter().any(|id| id.starts_with(ancestor)) {
        return Ok(Descent::Yes);
    }
    // What lies behind the ancestor itself cannot hide it.
    let older = match found.filter(|_| !cuts.absent.is_empty()) {
        Some(ancestor) => Cuts::behind(git, &ancestor)?.absent,
        None => BTreeSet::new(),
    };
    Ok(if cuts.absent.is_subset(&older) { Descent::No } else { Descent::Unknown })
}

fn is_ancestor(git: &Git, ancestor: &str, commit: &str) -> Result<bool, SourceError> {
    let command = git.command(["merge-base", "--is-ancestor", ancestor, commit]);
    Ok(git.ask("compare two commits", command)?.is_some())
}

/// The parents that git does not walk to, because their children came from a shallow repository.
#[derive(Default)]
struct Cuts {
    /// An earlier fetch has brought these, so the history goes on behind them.
    present: BTreeSet<String>,
    absent: BTreeSet<String>,
}

impl Cuts {
    fn behind(git: &Git, commit: &str) -> Result<Self, SourceError> {
        let mut cuts = Self::default();
        let mut parents = hidden_parents(git, commit)?;
        while let Some(parent) = parents.pop() {
            if cuts.present.contains(&parent) {
                continue;
            }
            if cuts.present.len() < MAX_CUTS && git.find(&parent)?.is_some() {
                parents.extend(hidden_parents(git, &parent)?);
                cuts.present.insert(parent);
            } else {
                cuts.absent.insert(parent);
            }
        }
        Ok(cuts)
    }
}

/// Git takes a commit at a cut for a root, but the raw format still shows its parents.
fn hidden_parents(git: &Git, commit: &str) -> Result<Vec<String>, SourceError> {
    let command = git.command(["rev-list", "--max-parents=0", "--pretty=raw", commit, "--"]);
    let roots = git.stdout("compare two commits", command, None)?;
    let roots = String::from_utf8_lossy(&roots);
    let parents = roots.lines().filter_map(|line| line.strip_prefix("parent "));
    Ok(parents.filter(|id| is_object_id(id)).map(String::from).collect())
}
