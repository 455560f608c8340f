//! Reads what we wrote as any source is read, so that the text is checked and not our intent.

use std::collections::BTreeMap;

use crate::input::Problem;
use crate::policy::Policy;
use crate::source::Source;

pub fn policy(yaml: &str, labels: &BTreeMap<String, String>) -> Result<Policy, Problem> {
    let failure = |error: &dyn std::error::Error| {
        Problem::new(format!("cannot read the result back, so it is not printed: {error}"))
    };
    let folder = tempfile::tempdir().map_err(|error| failure(&error))?;
    std::fs::write(folder.path().join("result.yaml"), yaml).map_err(|error| failure(&error))?;
    let source = Source::read(folder.path()).map_err(|error| failure(&error))?;
    source.policy_for(labels).map_err(|error| failure(&error))
}
