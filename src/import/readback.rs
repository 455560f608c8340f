//! Reads what we wrote as any source is read, so that the text is checked and not our intent.

use std::collections::BTreeMap;

use crate::input::Problem;
use crate::policy::Policy;
use crate::source::Source;

pub const FAILURE: &str = "cannot read the result back, so it is not printed";

pub fn policy(yaml: &str, labels: &BTreeMap<String, String>) -> Result<Policy, Problem> {
    Source::from_files(&[("result.yaml", yaml.as_bytes())])
        .and_then(|source| Ok(source.policy_for(labels)?))
        .map_err(|error| Problem::new(format!("{FAILURE}: {error}")))
}
