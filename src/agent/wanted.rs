//! Reading what the host is asked to hold from its config and its source.

use std::sync::Arc;

use super::Agent;
use crate::config::Config;
use crate::fleet;
use crate::plan::{Desired, Fetch, History, Wanted};
use crate::policy::Policy;
use crate::progress;
use crate::source::{Origin, SourceError, Version};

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
            Ok(config) => load(config, Fetch::NotTried, None),
            Err(_) => pins_only(None),
        }
    }
}

pub fn pins_only(config: Option<&Config>) -> Wanted {
    let labels = config.map(|config| config.labels.clone()).unwrap_or_default();
    Wanted { labels, ..Wanted::only(config.map_or(&[], |config| &config.pins)) }
}

/// Reads the last fetched commit. `previous` is reused if it was made from that one.
pub fn load(config: &Config, fetch: Fetch, previous: Option<&Wanted>) -> Wanted {
    let is_current = |previous: &&Wanted| {
        previous.commit.is_some() && origin(config).head().ok() == Some(previous.commit.clone())
    };
    let wanted = previous.filter(is_current).cloned().map_or_else(|| read(config), Ok);
    let wanted = wanted.unwrap_or_else(|error| Wanted {
        error: Some(error.to_string()),
        ..pins_only(Some(config))
    });
    Wanted { fetch, ..wanted }
}

fn read(config: &Config) -> Result<Wanted, SourceError> {
    progress::step("reading the source");
    let revision = origin(config).load()?;
    let source = revision.source;
    let policy = fleet::admit(&source, config)?;
    let problems = config.warnings.iter().chain(&source.warnings).cloned();
    let problems = problems.chain(fleet::misfits(&source, &config.labels, &policy));
    Ok(Wanted {
        desired: Arc::new(Desired::new(Some(&policy), &config.pins)),
        labels: source.inventory.complete(&config.labels),
        names: Arc::new(source.inventory.names()),
        warnings: revision.warnings.into_iter().chain(problems.map(|it| it.to_string())).collect(),
        signed: config.signers.as_ref().map(|_| source.approvals.into()).unwrap_or_default(),
        history: Some(Arc::new(Fetched(config.clone()))),
        commit: revision.commit,
        error: None,
        fetch: Fetch::NotTried,
    })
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
