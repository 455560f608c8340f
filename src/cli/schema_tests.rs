//! Keeps the JSON Schemas in step with the parsers.
//!
//! Each map and each choice of words in a schema is given something unknown. The parser's error then
//! lists what it takes there, and that must be what the schema lists.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::config::Config;
use crate::input::Problem;
use crate::source::{Source, SourceError};
use crate::store::approvals;

const UNKNOWN: &str = "qqqqqqqqqqqq";

/// A value with one unknown key or word in it, and all that the schema knows in that place.
type Probe = (Value, BTreeSet<String>);

fn probes(node: &Value, root: &Value) -> Vec<Probe> {
    let mut found = Vec::new();
    if let Some(pointer) = node["$ref"].as_str() {
        found.extend(probes(root.pointer(&pointer[1..]).unwrap(), root));
    }
    for choice in ["anyOf", "allOf"].iter().filter_map(|key| node[key].as_array()).flatten() {
        found.extend(probes(choice, root));
    }
    if let Some(words) = node["enum"].as_array() {
        found.push((
            json!(UNKNOWN),
            words.iter().map(|it| it.to_string().replace('"', "")).collect(),
        ));
    }
    if node["items"].is_object() {
        found.extend(
            probes(&node["items"], root).into_iter().map(|(it, known)| (json!([it]), known)),
        );
    }
    let with = |key: &str, (value, known): Probe| {
        let mut map = node["examples"].get(0).cloned().unwrap_or(json!({}));
        map[key] = value;
        (map, known)
    };
    if let Some(properties) = node["properties"].as_object() {
        found.push(with(UNKNOWN, (json!(1), properties.keys().cloned().collect())));
        for (key, inner) in properties {
            found.extend(probes(inner, root).into_iter().map(|probe| with(key, probe)));
        }
    }
    if node["additionalProperties"].is_object() {
        let key = node["examples"][0].as_object().unwrap().keys().next().unwrap();
        found.extend(
            probes(&node["additionalProperties"], root).into_iter().map(|it| with(key, it)),
        );
    }
    found
}

fn assert_in_step(schema: &str, parse: impl Fn(&str) -> Option<Problem>) {
    let root: Value = serde_json::from_str(schema).unwrap();
    assert_eq!(parse(&root["examples"][0].to_string()), None);
    for (value, known) in probes(&root, &root) {
        let hint = parse(&value.to_string()).and_then(|problem| problem.hint).unwrap_or_default();
        match hint.strip_prefix("use one of: ") {
            Some(taken) => assert_eq!(
                BTreeSet::from_iter(taken.split(", ").map(String::from)),
                known,
                "{value}"
            ),
            None => {
                assert!(known.iter().all(|it| hint.contains(&format!("`{it}`"))), "{value}: {hint}")
            }
        }
    }
}

#[test]
fn the_schema_of_a_source_has_its_keys_and_words() {
    assert_in_step(include_str!("../../schemas/source.json"), |text| {
        match Source::from_files(&[("a.yaml", text.as_bytes())]) {
            Err(SourceError::Invalid(problem)) => Some(problem),
            other => other.map(|_| None).unwrap(),
        }
    });
}

#[test]
fn the_schema_of_a_config_has_its_keys_and_words() {
    assert_in_step(include_str!("../../schemas/config.json"), |text| {
        Config::parse("a.yaml", text).err()
    });
}

#[test]
fn the_schema_of_an_approval_has_its_keys() {
    assert_in_step(include_str!("../../schemas/approval.json"), |text| {
        approvals::parse("a.yaml", text.as_bytes()).err()
    });
}
