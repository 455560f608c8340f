//! Reading what the host is asked to hold from its config and its source.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Agent, heap};
use crate::config::Config;
use crate::fleet;
use crate::plan::{Desired, Fetch, History, Wanted};
use crate::policy::Policy;
use crate::progress;
use crate::source::{Extent, Origin, Outline, Revision, SourceError, Version};

/// The commits that this host has fetched, as they are under its config.
struct Fetched(Config);

pub fn fetch(config: &Config) -> Fetch {
    progress::step("fetching the source");
    match origin(config).fetch() {
        Ok(fetched) => Fetch::Done { forced: fetched.forced },
        Err(error) => Fetch::Failed(error.to_string()),
    }
}

impl Agent {
    /// For a command that only looks: it uses no network, and needs no valid config.
    pub(super) fn last_fetched(&self) -> Wanted {
        match &self.config {
            Ok(config) => load(config, Fetch::NotTried),
            Err(_) => pins_only(None),
        }
    }
}

pub fn pins_only(config: Option<&Config>) -> Wanted {
    let labels = config.map(|config| config.labels.clone()).unwrap_or_default();
    Wanted { labels, ..Wanted::only(config.map_or(&[], |config| &config.pins)) }
}

/// Reads all of the last fetched commit.
pub fn load(config: &Config, fetch: Fetch) -> Wanted {
    Reader::default().load(config, fetch)
}

/// Reads one commit after another under one config, and parses and compiles only what has changed.
#[derive(Default)]
pub struct Reader {
    /// Held while reading, or two threads would each compile a copy of the same commit.
    last: Mutex<Option<Reading>>,
}

/// A commit that could be used.
struct Reading {
    wanted: Wanted,
    outline: Outline,
    /// Those of the warnings that are about the config and the files.
    problems: Vec<String>,
}

impl Reader {
    pub fn load(&self, config: &Config, fetch: Fetch) -> Wanted {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let is_current = |it: &&Reading| {
            it.wanted.commit.is_some()
                && origin(config).head().ok().as_ref() == Some(&it.wanted.commit)
        };
        if let Some(current) = last.as_ref().filter(is_current) {
            return Wanted { fetch, ..current.wanted.clone() };
        }
        progress::step("reading the source");
        match read(config, last.as_ref()) {
            Ok(reading) => Wanted { fetch, ..last.insert(reading).wanted.clone() },
            Err(error) => {
                Wanted { fetch, error: Some(error.to_string()), ..pins_only(Some(config)) }
            }
        }
    }
}

fn read(config: &Config, earlier: Option<&Reading>) -> Result<Reading, SourceError> {
    let Revision { commit, source, warnings } =
        origin(config).load_changes(earlier.map(|it| &it.outline))?;
    let labels = source.inventory.complete(&config.labels);
    let desired = match (&source.extent, earlier) {
        (Extent::Nothing, Some(Reading { wanted, problems, .. })) => {
            let warnings = [&warnings[..], problems].concat();
            let wanted = Wanted { commit, warnings, ..wanted.clone() };
            return Ok(Reading { wanted, outline: source.outline, problems: problems.clone() });
        }
        (Extent::Without(unchanged), Some(Reading { wanted, .. })) => {
            let policy = fleet::admit(&source, config).ok().filter(|_| labels == wanted.labels);
            let desired =
                policy.and_then(|it| wanted.desired.updated(&it, unchanged, &config.pins));
            // Only the whole source can say what is wrong.
            let Some(desired) = desired.filter(Desired::has_rules) else {
                return read(config, None);
            };
            desired
        }
        _ => {
            let policy = fleet::admit(&source, config)?;
            heap::apart(|| Desired::new(Some(&policy), &config.pins))
        }
    };
    let problems = config.warnings.iter().chain(&source.warnings).cloned();
    let problems = problems.chain(fleet::misfits(&source, &config.labels, desired.has_rules()));
    let problems = Vec::from_iter(problems.map(|problem| problem.to_string()));
    let wanted = Wanted {
        desired: Arc::new(desired),
        names: Arc::new(source.inventory.names()),
        warnings: [&warnings[..], &problems].concat(),
        signed: config.signers.as_ref().map(|_| source.approvals.into()).unwrap_or_default(),
        history: Some(Arc::new(Fetched(config.clone()))),
        error: None,
        fetch: Fetch::NotTried,
        labels,
        commit,
    };
    Ok(Reading { wanted, outline: source.outline, problems })
}

impl History for Fetched {
    fn policy(&self, commit: &str) -> Option<(Policy, bool)> {
        let (Version::Valid(source), _) = origin(&self.0).past()?.read(commit) else { return None };
        match fleet::admit(&source, &self.0) {
            Ok(policy) => Some((policy, true)),
            Err(_) => Some((source.policy_for(&self.0.labels).ok()?, false)),
        }
    }

    fn parents(&self, commit: &str) -> Vec<String> {
        origin(&self.0).past().and_then(|past| past.parents(commit)).unwrap_or_default()
    }

    fn depth(&self, commit: &str) -> Option<usize> {
        origin(&self.0).past()?.depth(commit)
    }
}

pub fn origin(config: &Config) -> Origin {
    Origin::new(&config.source, &config.paths.state)
}
