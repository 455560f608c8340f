//! What a reading of a commit leaves for the next, so that this parses only the files that changed.
//!
//! A file is skipped only if it holds nothing but rules, and all that its rules can name is as it
//! was. In any doubt the whole source is read, which also words every error as it always is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Source;
use crate::input::Expansion;
use crate::policy::hosts::Selector;
use crate::policy::{HostName, Place, Service, SetName};
use crate::ruleset::Digest;

#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// The real paths of the YAML files and the lists.
    pub(super) inputs: BTreeSet<PathBuf>,
    /// Stands for those, and for all else that can change how a commit reads.
    pub(super) content: Option<Digest>,
    pub(super) rule_files: BTreeMap<Arc<str>, RuleFile>,
    pub(super) terms: Terms,
    /// At least what the rule files add towards the limits on a source's size.
    pub(super) values: usize,
    pub(super) expansion: Expansion,
}

/// A file with no other keys than `rules` and `hosts`, which gave no warning.
#[derive(Clone, Debug)]
pub(super) struct RuleFile {
    pub version: String,
    pub rules: usize,
    pub selectors: Vec<(Place, Selector)>,
}

/// All that the rules of one file can depend on in others, with the file that defines each thing.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Terms {
    pub sets: Vec<SetTerms>,
    pub services: Vec<(String, Arc<str>, Vec<Service>)>,
    pub scopes: Vec<(PathBuf, Selector)>,
}

/// A set without its addresses.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SetTerms {
    pub name: SetName,
    pub file: Arc<str>,
    pub nested: BTreeSet<SetName>,
    pub names: Vec<HostName>,
    pub has_addresses: bool,
}

/// How much of a source has been read. The rest is as it was at an earlier reading.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Extent {
    #[default]
    Whole,
    /// All but the rules of these files.
    Without(BTreeSet<Arc<str>>),
    Nothing,
}

impl Outline {
    /// Those of its rule files that still have their `version`.
    pub(super) fn unchanged(&self, version: impl Fn(&Path) -> Option<String>) -> Self {
        let mut rest = self.clone();
        rest.rule_files
            .retain(|name, file| version(Path::new(&**name)).as_ref() == Some(&file.version));
        rest
    }

    pub(super) fn has(&self, file: &Path) -> bool {
        file.to_str().is_some_and(|name| self.rule_files.contains_key(name))
    }

    /// Adds the `candidates` that `source` has just read, by name and version. Says whether a later
    /// reading could do without them: tests and guards are about all rules at once.
    pub(super) fn add(&mut self, source: &Source, candidates: BTreeMap<Arc<str>, String>) -> bool {
        let new = |version| RuleFile { version, rules: 0, selectors: Vec::new() };
        let mut files =
            BTreeMap::from_iter(candidates.into_iter().map(|(name, it)| (name, new(it))));
        for rule in source.rules() {
            files.get_mut(&rule.place.file).into_iter().for_each(|file| file.rules += 1);
        }
        for selector in &source.selectors {
            files
                .get_mut(&selector.0.file)
                .into_iter()
                .for_each(|it| it.selectors.push(selector.clone()));
        }
        for warning in &source.warnings {
            files.remove(&warning.file);
        }
        self.rule_files.append(&mut files);
        source.tests.is_empty()
            && source.guards.is_empty()
            && source.warnings.iter().all(|warning| !warning.file.is_empty())
            && source.rules().all(|rule| self.expansion.add_rule(rule).is_ok())
    }
}
