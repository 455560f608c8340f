//! `check` and `render`, which need neither root nor a kernel.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::args::Labels;
use super::output::{Failure, Output, green};
use crate::agent::{Setup, checks, origin};
use crate::config::Config;
use crate::layout::Layout;
use crate::ruleset::{compile, to_json};
use crate::source::Source;
use crate::text::count;

pub fn check(setup: &Setup, dir: &Path) -> Result<Output, Failure> {
    let source = Source::read(dir)?;
    // `check` needs no config, so a broken one is no reason to stop.
    let config = config_or_defaults(setup).or_else(|_| default_config())?;
    let warnings: Vec<_> =
        checks::check(&source, &config.pins)?.iter().map(ToString::to_string).collect();
    let (rules, files, tests) = (source.rules().count(), source.files(), source.tests.len());
    let text = format!(
        "{} {} in {}, {} passed\n",
        green("ok:"),
        count(rules, "rule"),
        count(files, "file"),
        count(tests, "test")
    );
    let output = Output::new(
        text,
        &json!({ "rules": rules, "files": files, "tests": tests, "warnings": warnings }),
    );
    Ok(Output { warnings, ..output })
}

/// The config that `--config` names, or else the defaults.
///
/// The machine that reviews a source is rarely one of the hosts that it is for.
pub fn config_or_defaults(setup: &Setup) -> Result<Config, Failure> {
    let is_named = setup.config != Path::new(Setup::DEFAULT_CONFIG);
    if is_named { Ok(setup.load()?) } else { default_config() }
}

/// The default config has no labels, not even this machine's name.
fn default_config() -> Result<Config, Failure> {
    Ok(Config { labels: BTreeMap::new(), ..Config::parse("", "source: { path: / }")? })
}

pub fn render(setup: &Setup, dir: Option<&Path>, labels: Labels) -> Result<Output, Failure> {
    let (source, config) = match dir {
        Some(dir) => (Source::read(dir)?, config_or_defaults(setup)?),
        None => {
            let config = setup.load()?;
            (origin(&config).load_or_fetch()?.source, config)
        }
    };
    let policy = source.policy_for(&labels_of(&config, labels))?;
    let ruleset = compile(Some(&policy), &config.pins);
    let json = to_json(&Layout::default().splitting_large_sets().down(&ruleset));
    let output = Output::new(String::new(), &json);
    Ok(Output { text: output.json.clone() + "\n", ..output })
}

/// The config's labels, overridden by those on the command line.
pub fn labels_of(config: &Config, labels: Labels) -> BTreeMap<String, String> {
    config.labels.clone().into_iter().chain(labels.pairs).collect()
}
