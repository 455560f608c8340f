//! What the host is asked to hold, read from its config and its source.

use std::sync::Arc;

use super::checks;
use crate::config::Config;
use crate::plan::{Desired, Feeds};
use crate::progress;
use crate::source::{Origin, SourceError};

#[derive(Clone)]
pub struct Wanted {
    pub commit: Option<String>,
    /// Only the pins, if the source cannot be used.
    pub desired: Arc<Desired>,
    /// Why it cannot.
    pub error: Option<String>,
    pub fetch: Fetch,
    pub warnings: Vec<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Fetch {
    NotTried,
    /// With the commit from before, if history was rewritten.
    Done {
        forced: Option<String>,
    },
    Failed(String),
}

impl Fetch {
    pub fn run(config: &Config) -> Self {
        progress::step("fetching the source");
        match origin(config).fetch() {
            Ok(fetched) => Self::Done { forced: fetched.forced },
            Err(error) => Self::Failed(error.to_string()),
        }
    }
}

impl Wanted {
    /// For the commands that must work without git, and even without a config.
    pub fn pins_only(config: Option<&Config>) -> Self {
        let desired = Arc::new(Desired::new(None, config.map_or(&[], |config| &config.pins)));
        Self { commit: None, desired, error: None, fetch: Fetch::NotTried, warnings: Vec::new() }
    }

    /// Reads the last fetched commit. `previous` is reused if it was made from that one.
    pub fn load(config: &Config, fetch: Fetch, previous: Option<&Self>) -> Self {
        let is_current = |previous: &&Self| {
            previous.commit.is_some() && origin(config).head().ok() == Some(previous.commit.clone())
        };
        let wanted = previous.filter(is_current).cloned().map_or_else(|| Self::read(config), Ok);
        let wanted = wanted.unwrap_or_else(|error| Self {
            error: Some(error.to_string()),
            ..Self::pins_only(Some(config))
        });
        Self { fetch, ..wanted }
    }

    fn read(config: &Config) -> Result<Self, SourceError> {
        progress::step("reading the source");
        let revision = origin(config).load()?;
        let policy = revision.source.policy_for(&config.labels)?;
        checks::run_tests(&revision.source)?;
        if let Some((rule, feed)) = Feeds::new(&config.feeds, []).misuse(&policy) {
            let message = format!(
                "`{feed}` is a feed on this host, so it may appear only in the `match` of a deny rule"
            );
            return Err(revision
                .source
                .problem(&rule.place, message)
                .hint("or take it out of `auto_apply.feeds`")
                .into());
        }

        let problems =
            config.warnings.iter().chain(&revision.source.warnings).map(ToString::to_string);
        let mut warnings: Vec<_> = revision.warnings.into_iter().chain(problems).collect();
        if policy.rules.is_empty() && revision.source.rules().next().is_some() {
            let labels: Vec<_> = config
                .labels
                .iter()
                .map(|(key, value)| format!("{key}={value}").escape_debug().to_string())
                .collect();
            warnings.push(format!(
                "this host's labels ({}) select no rule of the source",
                labels.join(", ")
            ));
        }
        let desired = Arc::new(Desired::new(Some(&policy), &config.pins));
        Ok(Self { commit: revision.commit, desired, error: None, fetch: Fetch::NotTried, warnings })
    }
}

pub fn origin(config: &Config) -> Origin {
    Origin::new(&config.source, &config.paths.state)
}
