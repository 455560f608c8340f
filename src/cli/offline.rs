//! `check` and `render`, which need neither root nor a kernel.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::args::Labels;
use super::output::{Failure, Output, green};
use crate::agent::{Setup, origin};
use crate::config::Config;
use crate::ruleset::{compile, to_json};
use crate::source::{Source, SourceError};
use crate::traffic::words::count;

pub fn check(dir: &Path) -> Result<Output, Failure> {
    let source = Source::read(dir)?;
    for labels in source.label_combinations() {
        source.policy_for(&labels)?;
    }
    let (rules, files) = (source.rules().count(), source.files());
    let warnings: Vec<_> = source.warnings.iter().map(ToString::to_string).collect();
    let text = format!("{} {} in {}\n", green("ok:"), count(rules, "rule"), count(files, "file"));
    let output =
        Output::new(text, &json!({ "rules": rules, "files": files, "warnings": warnings }));
    Ok(Output { warnings, ..output })
}

pub fn render(setup: &Setup, dir: Option<&Path>, labels: Labels) -> Result<Output, Failure> {
    let (source, config) = match dir {
        Some(dir) => (Source::read(dir)?, optional_config(setup)?),
        None => {
            let config = setup.load()?;
            let origin = origin(&config);
            let revision = match origin.load() {
                Err(SourceError::NeverFetched(_)) => origin.fetch().and_then(|_| origin.load()),
                other => other,
            };
            (revision?.source, Some(config))
        }
    };
    let policy = source.policy_for(&labels_of(config.as_ref(), labels))?;
    let json = to_json(&compile(Some(&policy), config.as_ref().map_or(&[], |config| &config.pins)));
    let output = Output::new(String::new(), &json);
    Ok(Output { text: output.json.clone() + "\n", ..output })
}

/// The host's config, unless there is none and none was asked for.
pub fn optional_config(setup: &Setup) -> Result<Option<Config>, Failure> {
    let is_asked_for = setup.config != Path::new(super::DEFAULT_CONFIG);
    Ok(if is_asked_for { Some(setup.load()?) } else { setup.load().ok() })
}

/// The config's labels, overridden by those on the command line.
pub fn labels_of(config: Option<&Config>, labels: Labels) -> BTreeMap<String, String> {
    config.into_iter().flat_map(|config| config.labels.clone()).chain(labels.pairs).collect()
}
