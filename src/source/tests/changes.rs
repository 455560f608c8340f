//! A reading that leaves out the unchanged files gives what a whole one gives.

use fastrand::Rng;

use super::*;
use crate::agent::wanted::{self, Reader};
use crate::config::Config;
use crate::plan::{Fetch, Wanted};
use crate::ruleset::Digest;

/// A file, and all that it may come to hold. The first is what it starts with.
const FILES: [(&str, &[&str]); 9] = [
    ("README.md", &["one", "two"]),
    ("list.txt", &["10.1.0.0/16", "10.2.0.0/16\n2001:db8::/32", "10.3.0.0/16", "no address"]),
    (
        "terms.yaml",
        &[
            "sets: { some: { file: list.txt } }\nservices: { shop: { port: 8080 } }",
            "sets: { some: [10.9.0.0/16] }\nservices: { shop: { port: 8080 } }",
            "sets: { some: { dns: db.example.org } }\nservices: { shop: { port: 8081 } }",
            "sets: { some: { file: list.txt } }",
        ],
    ),
    ("defaults.yaml", &["defaults: { outbound: allow }", "defaults: { outbound: deny }"]),
    (
        "a.yaml",
        &[
            "rules: [{ name: a, match: { from: some, service: shop } }]",
            "\n\nrules: [{ name: a, match: { from: some, service: shop } }]",
            "rules: [{ name: a, match: { direction: outbound, port: 53 }, limit: { rate: 9/second } }]",
        ],
    ),
    (
        "b.yaml",
        &[
            "rules: [{ name: b, match: { port: 81 } }]",
            "rules: [{ name: b, action: deny, match: { port: 82, from: some } }]",
            "hosts: { role: db }\nrules: [{ name: b, match: { port: 81 } }]",
            "rules: [{ name: a, match: { port: 81 } }]",
            "rules: []",
        ],
    ),
    ("web/c.yaml", &["rules: [{ name: c, match: { port: 83 } }]", "rules: [{ name: c", ""]),
    (
        "web/d.yaml",
        &["rules: [{ name: d, match: { port: 84 } }]", "rules: [{ name: d, match: {} }]"],
    ),
    (
        "hosts.yaml",
        &["inventory: { h1: { labels: { role: web } } }", "inventory: { h1: { role: db } }"],
    ),
];

fn outcome(wanted: &Wanted) -> impl PartialEq + Debug + use<> {
    let desired = &wanted.desired;
    let places =
        Vec::from_iter(desired.places().into_iter().map(|(key, at)| format!("{key} {at}")));
    let tables = Digest::of([crate::ruleset::wire::store(&desired.ruleset)]).to_string();
    (wanted.error.clone(), wanted.warnings.clone(), wanted.labels.clone(), places, tables)
}

fn project() -> Project {
    let project = Project::with(&FILES.map(|(name, texts)| (name, texts[0])));
    project.commit();
    project
}

#[test]
fn one_commit_after_another_reads_as_each_does_alone() {
    let (project, state) = (project(), tempdir().unwrap());
    let (path, state) = (project.path().display(), state.path().display());
    let text = format!(
        "source: {{ path: {path} }}\npaths: {{ state: {state} }}\nhost: {{ labels: {{ name: h1 }} }}"
    );
    let config = Config::parse("config.yaml", &text).unwrap();
    let (mut rng, reader, mut usable) = (Rng::with_seed(5), Reader::default(), 0);
    for step in 0..80 {
        let (name, texts) = FILES[rng.usize(..FILES.len())];
        match rng.u8(..8) {
            0 => drop(fs::remove_file(project.path().join(name))),
            _ => project.write(name, texts[rng.usize(..texts.len())]),
        }
        project.commit();
        let whole = wanted::load(&config, Fetch::NotTried);
        assert_eq!(outcome(&reader.load(&config, Fetch::NotTried)), outcome(&whole), "step {step}");
        match whole.error {
            None => usable += 1,
            Some(_) => project.write(name, texts[0]),
        }
    }
    assert!(usable > 40, "{usable}");
}

#[test]
fn only_the_files_that_a_commit_touches_are_parsed() {
    let (project, state) = (project(), tempdir().unwrap());
    let origin = Origin::new(&project.as_path(), state.path());
    let outline = origin.load().unwrap().source.outline;
    let after = |name: &str, text: &str| {
        project.write(name, text);
        project.commit();
        origin.load_changes(Some(&outline)).unwrap().source
    };
    assert_eq!(after("README.md", "three").extent, Extent::Nothing);
    assert_eq!(names(after("b.yaml", &one_rule("new")).rules()), "new");
    assert_eq!(names(after("list.txt", "10.4.0.0/16").rules()), "new");
    assert_eq!(after("terms.yaml", FILES[2].1[2]).extent, Extent::Whole);
}
