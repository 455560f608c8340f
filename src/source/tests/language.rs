use super::*;
use crate::policy::{Limit, Period};

fn read(text: &str) -> Result<Source, SourceError> {
    Source::read(Project::with(&[("a.yaml", text)]).path())
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

#[test]
fn the_example_gives_each_host_its_part() {
    fn shareable(_: &(impl Send + Sync)) {}
    let source = Source::read(Path::new("examples/source")).unwrap();
    shareable(&source);
    assert_eq!((source.files(), source.tests.len(), source.warnings.len()), (3, 7, 0));

    let policy = |pairs| source.policy_for(&labels(pairs)).unwrap();
    assert_eq!(names(&policy(&[("name", "edge-1")]).rules), "block-abusers metrics ping");
    let edge = policy(&[("role", "web"), ("name", "EDGE-1")]);
    assert_eq!(names(&edge.rules), "admin-panel block-abusers failover metrics ping web");
    assert_eq!(edge.defaults.outbound, Action::Allow);
    assert_eq!(policy(&[("role", "db")]).defaults.outbound, Action::Reject);
    let abusers = &edge.sets[&"abusers".parse().unwrap()];
    assert_eq!((abusers.v4.len(), abusers.v6.len()), (2, 1));
}

#[test]
fn the_manuals_source_loads() {
    let manual = include_str!("../../../docs/source.md");
    let block = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let project = Project::with(&[("a.yaml", block), ("lists/abusers.txt", "")]);
    assert_eq!(Source::read(project.path()).unwrap().rules().count(), 4);
}

#[test]
fn every_document_of_a_file_counts_and_has_its_own_hosts() {
    let text =
        format!("---\nhosts: {{ role: [a, b] }}\n{}---\n{}---\n", one_rule("no"), one_rule("010"));
    let source = read(&text).unwrap();
    assert_eq!(names(&source.policy_for(&labels(&[("role", "b")])).unwrap().rules), "010 no");
    assert_eq!(names(&source.policy_for(&labels(&[])).unwrap().rules), "010");
}

#[test]
fn a_burst_defaults_to_the_count() {
    let source = read("rules: [{ name: a, match: { port: 1 }, limit: { rate: 9 / Minute } }]");
    let expected = Limit { count: 9, period: Period::Minute, burst: 9, per_source: false };
    assert_eq!(source.unwrap().rules().next().unwrap().limit, Some(expected));
}

#[test]
fn an_empty_set_still_narrows_its_rule() {
    let source = read("sets: { none: [] }\nrules: [{ name: a, match: { from: none } }]").unwrap();
    let policy = source.policy_for(&labels(&[])).unwrap();
    assert_eq!(*policy.sets[policy.rules[0].sets().next().unwrap()], Addresses::default());
}

#[test]
fn defaults_conflict_only_on_a_host_that_gets_both() {
    let text = "rules: []\ndefaults: { inbound: deny }\n---\n\
                hosts: { role: lab }\ndefaults: { inbound: allow }";
    let source = read(text).unwrap();
    assert_eq!(source.policy_for(&labels(&[])).unwrap().defaults, Defaults::default());
    let conflict = source.policy_for(&labels(&[("role", "lab")]));
    assert_fails(
        conflict,
        "a.yaml:5: conflicting defaults: inbound is allow here, but deny at a.yaml:2",
    );
}

#[test]
fn bad_sources_are_refused_by_name() {
    for (text, words) in [
        ("", "no file has a `rules` key"),
        ("sets: {}", "no file has a `rules` key"),
        ("rules:\n# - name: a\n", "a.yaml:1: `rules` has no value"),
        ("rules: { name: a }", "must be a list"),
        ("rule: []", "did you mean `rules`?"),
        ("rules: [{ match: { port: 1 } }]", "`name` is missing"),
        ("rules: [{ name: a }]", "nothing to match on"),
        ("rules: [{ name: a, port: 1 }]", "`port` belongs under `match`"),
        ("rules: [{ name: 'a\"b', match: { port: 1 } }]", "cannot hold"),
        ("sets: { a: }", "an empty set is written `[]`"),
        ("sets: { 1a: [] }", "starts with a letter"),
        ("sets: { a: [] }\n---\nsets: { a: [] }", "duplicate set `a`; the first is at a.yaml:1"),
        ("services: { a: { port: 1 } }\n---\nservices: { A: { port: 1 } }", "duplicate service"),
        ("services: { a: {} }", "a service needs"),
        ("tests: [{ port: 1 }]", "`expect` is missing"),
    ] {
        assert_fails(read(text), words);
    }
    for (keys, words) in [
        ("action: drop", "did you mean `deny`?"),
        ("action: ", "`action` has no value"),
        ("except: []", "empty"),
        ("except: {}", "nothing to match on"),
        ("hosts: ", "`hosts` has no value"),
        ("hosts: {}", "takes labels"),
        ("hosts: { role: [] }", "empty"),
        ("hosts: { name: 'web[12]' }", "only wildcards"),
        ("limit: 1/s", "needs a `rate`"),
        ("limit: { rate: 10 }", "not a rate"),
        ("limit: { rate: 0/s }", "lets nothing through"),
        ("limit: { rate: 1/s, per: host }", "source"),
        ("limit: { rate: 1/s }, action: deny", "cannot have a `limit`"),
    ] {
        assert_fails(read(&format!("rules: [{{ name: a, match: {{ port: 1 }}, {keys} }}]")), words);
    }
}

#[test]
fn a_list_files_faults_have_their_lines_and_its_warnings_are_few() {
    let project = Project::with(&[("a.yaml", "rules: []\nsets: { a: { file: l } }")]);
    project.write("l", "\u{feff}# fine\r\n192.0.2.1\r\n192.0.2.012 # not fine\r\n");
    assert_fails(Source::read(project.path()), "l:3: `192.0.2.012` is ambiguous");
    project.write("l", &"192.0.2.7/24\n".repeat(1000));
    let warnings = Source::read(project.path()).unwrap().warnings;
    assert_eq!(
        (warnings.len(), &*warnings[50].message),
        (51, "and 950 more warnings are not shown")
    );
}

#[test]
fn logged_directions_add_up_and_mistakes_in_defaults_name_their_line() {
    let defaults = |first: &str, second: &str| {
        let [a, b] = [first, second].map(|keys| format!("rules: []\ndefaults: {{ {keys} }}"));
        let source = Source::from_files(&[("a.yaml", a.as_bytes()), ("b.yaml", b.as_bytes())]);
        let policy = source.and_then(|source| Ok(source.policy_for(&labels(&[]))?));
        policy.map(|policy| policy.defaults).map_err(|error| error.to_string())
    };
    let both = defaults("log: Inbound, invalid: { forward: rules }", "log: [forward]").unwrap();
    assert_eq!(Direction::ALL.map(|it| both.logged.contains(it)), [true, false, true]);
    assert_eq!(Direction::ALL.map(|it| both.invalid_to_rules.contains(it)), [false, false, true]);
    assert_eq!(defaults("log: []", "invalid: { inbound: deny }"), Ok(Defaults::default()));

    for (keys, expected) in [
        ("log: true", "write `log: [inbound]`"),
        ("log: [inbond]", "`inbound`"),
        ("invalid: allow", "write `invalid: { forward: rules }`"),
        ("invalid: { forward: allow }", "write `rules`"),
        ("invalid: { published: rules }", "unknown key `published`"),
        ("invalid: { forward: deny }", "is deny here, but rules at a.yaml:2"),
    ] {
        let error = defaults("invalid: { forward: rules }", keys).unwrap_err();
        assert!(error.contains("b.yaml:2") && error.contains(expected), "{error}");
    }
}
