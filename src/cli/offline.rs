//! `render`, and what it shares with the other commands that need neither root nor a kernel.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;

use super::args::Labels;
use super::output::{Failure, Output};
use crate::agent::{Setup, origin};
use crate::config::Config;
use crate::layout::Layout;
use crate::ruleset::{compile, to_json};
use crate::source::Source;
use crate::text::listing;

/// The config that `--config` names, or else the defaults.
///
/// The machine that reviews a source is rarely one of the hosts that it is for.
pub fn config_or_defaults(setup: &Setup) -> Result<Config, Failure> {
    if setup.names_a_config() { Ok(setup.load()?) } else { default_config() }
}

/// The default config has no labels, not even this machine's name.
fn default_config() -> Result<Config, Failure> {
    Ok(Config { labels: BTreeMap::new(), ..Config::parse("", "source: { path: / }")? })
}

/// The source in `dir` or, without one, the host's own.
pub fn source_and_config(setup: &Setup, dir: Option<&Path>) -> Result<(Source, Config), Failure> {
    let Some(dir) = dir else {
        let config = setup.load()?;
        return Ok((origin(&config).load_or_fetch()?.source, config));
    };
    Ok((Source::read(dir)?, config_or_defaults(setup)?))
}

/// `labels` override those of the config.
pub fn render(setup: &Setup, dir: Option<&Path>, labels: Labels) -> Result<Output, Failure> {
    let (source, config) = source_and_config(setup, dir)?;
    let policy = source.policy_for(&config.labels.into_iter().chain(labels.pairs).collect())?;
    let ruleset = compile(Some(&policy), &config.pins).without_ended(Timestamp::now());
    let unresolved = ruleset.resolvables();
    let warnings = Vec::from_iter((!unresolved.is_empty()).then(|| {
        let all = listing(unresolved.iter().map(ToString::to_string));
        format!("the agent fills the sets for {all} on each host, so here they are empty")
    }));
    let json = to_json(&Layout::default().splitting_large_sets().down(&ruleset));
    let output = Output::new(String::new(), &json);
    Ok(Output { text: output.json.clone() + "\n", warnings, ..output })
}
