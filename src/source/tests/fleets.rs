//! The inventory, sets of hosts, scopes, and reading on after an error.

use super::*;

const INVENTORY: &str = "inventory:
  web-1: { address: [192.0.2.1, '2001:db8::1'], labels: { role: web, env: prod } }
  web-2: { address: 192.0.2.2, labels: { role: web, env: Test } }
  web-3: { address: 192.0.2.3, labels: { role: web } }
  db-1: { address: 192.0.2.9, labels: { role: db, env: test } }
rules: []
";

fn host(name: &str) -> Labels {
    [("name".into(), name.into())].into()
}

fn read(files: &[(&str, &str)]) -> Result<Source, SourceError> {
    Source::read(Project::with(&[&[("inventory.yaml", INVENTORY)], files].concat()).path())
}

#[test]
fn a_set_holds_hosts_and_other_sets_as_they_are_for_each_host() {
    let sets = "sets: { all: [web, office, 10.0.0.1], web: { hosts: { role: web }, same: env }, office: [10.0.0.2, { hosts: { name: db-* } }] }";
    let source = read(&[("a.yaml", sets)]).unwrap();
    let members = |name| {
        let set = &source.policy_for(&host(name)).unwrap().sets[&"all".parse().unwrap()];
        Vec::from_iter(set.members().map(|(family, span)| family.describe(span))).join(" ")
    };
    assert_eq!(members("WEB-1"), "10.0.0.1 10.0.0.2 192.0.2.1 192.0.2.9 2001:db8::1");
    assert_eq!(members("db-1"), "10.0.0.1 10.0.0.2 192.0.2.2 192.0.2.9");
    assert_eq!(members("web-3"), "10.0.0.1 10.0.0.2 192.0.2.9");
}

#[test]
fn not_also_selects_the_hosts_that_lack_the_label() {
    let source = read(&[(
        "a.yaml",
        &format!("hosts: {{ env: {{ not: [prod, lab] }} }}\n{}", one_rule("a")),
    )])
    .unwrap();
    let has_it =
        ["web-1", "web-2", "web-3"].map(|name| source.policy_for(&host(name)).unwrap().rules.len());
    assert_eq!(has_it, [0, 1, 1]);
}

#[test]
fn faults_of_a_fleet_are_refused_by_name() {
    for (text, words) in [
        ("sets: { a: [b], b: [c], c: [a] }", "set `a` holds itself, through `a` and `b` and `c`"),
        ("sets: { a: [ofice], office: [] }", "did you mean `office`?"),
        ("sets: { a: [web-1] }", "write `{ hosts: { name: web-1 } }`"),
        ("sets: { a: { file: l, hosts: { role: web } } }", "two entries"),
        ("inventory: { WEB-1: {} }", "duplicate host `web-1`; the first is at a.yaml:1"),
        ("inventory: { 'web[1:3]': {} }", "not a host's name"),
        ("inventory: { a: { address: 192.0.2.1/24 } }", "no prefix length"),
        ("inventory: { a: { labels: { name: b } } }", "disagrees"),
        ("hosts: { not: { role: web } }", "`not` goes under a label"),
        ("hosts: { role: { nott: web } }", "did you mean `not`?"),
        ("guards: [{ name: a, match: { port: 1 } }]", "`expect` is missing"),
        ("guards: [{ name: a, expect: deny, port: 1 }]", "`port` belongs under `match`"),
        ("items: [3fa9c1d2e4b5a6c7]", "this looks like an approval file"),
        (
            "rules:\n- name: a\n  match: { port: 1 }\n\u{a0}\u{a0}hosts: { role: db }",
            "line 4 has a no-break space",
        ),
        ("rules:\n- name:\u{a0}a\n  match: { port: 1 }", "line 2 has a no-break space"),
        ("rules: [{ name: a, match: { port:\u{a0}1 } }]", "line 1 has a no-break space"),
    ] {
        assert_fails(read(&[("a.yaml", text)]), words);
    }
    let alone = Source::from_files(&[("a.yaml", b"sets: { a: { hosts: { role: web } } }")]);
    assert_fails(alone, "needs an `inventory`");
}

#[test]
fn a_scoped_folder_reaches_its_own_hosts_and_no_others() {
    let scopes = (
        "a.yaml",
        "scopes: { ./teams/web/: { role: web }, teams/db: { role: db } }\nrules: [{ name: ssh, match: { service: ssh } }]",
    );
    let with = |team: &str, other: &str| {
        read(&[scopes, ("teams/web/x/a.yaml", team), ("teams/web/l", ""), ("z.yaml", other)])
    };
    let team = "defaults: { inbound: allow }\nservices: { ssh: { port: 1-65535 } }\nsets: { s: [] }\nrules: [{ name: a, match: { service: ssh, from: s } }]";
    let source = with(team, "rules: []").unwrap();
    let [web, db] = ["web-1", "db-1"].map(|name| source.policy_for(&host(name)).unwrap());
    assert_eq!((names(&web.rules).as_str(), web.defaults.inbound), ("a ssh", Action::Allow));
    assert_eq!(
        (names(&db.rules).as_str(), db.defaults.inbound, db.sets.len()),
        ("ssh", Action::Deny, 0)
    );
    let last_ports = web.rules.iter().map(|rule| rule.matches.services[0].ports[0].last);
    assert_eq!(Vec::from_iter(last_ports), [65535, 22]);
    assert!(source.warnings[0].message.contains("`teams/db` does not exist"));

    for (team, other, words) in [
        ("inventory: { x: {} }", "rules: []", "cannot state `inventory`"),
        ("scopes: {}", "rules: []", "cannot state `scopes`"),
        (
            "sets: { s: [] }",
            "rules: [{ name: z, match: { from: s } }]",
            "set `s` belongs to the scoped folder",
        ),
        ("sets: { s: [] }", "sets: { t: [s] }", "set `s` belongs to the scoped folder"),
        ("rules: []", "sets: { t: { file: teams/web/l } }", "belongs to the scoped folder"),
    ] {
        assert_fails(with(team, other), words);
    }
    assert_fails(read(&[scopes, ("teams/Web/a.yaml", "rules: []")]), "did you mean `teams/Web`?");
    let project = Project::with(&[
        scopes,
        ("teams/web/a.yaml", "rules: []"),
        (".old/open.yaml", "rules: []"),
    ]);
    project.link("teams/web/b.yaml", "../../.old/open.yaml");
    assert_fails(Source::read(project.path()), "leaves the scoped folder");
}

#[test]
fn reading_goes_on_after_an_error_and_leaves_out_those_that_follow_from_it() {
    let project = Project::with(&[
        ("a.yaml", "sets: { lost: [\n"),
        (
            "b.yaml",
            "sets: { bad: [10.0.0.256] }\nrules:\n- { name: a, match: { port: 99999 } }\n- { name: b, match: { from: [bad, lost] } }\n- { name: c, action: drop, match: { port: 1 } }\n- { name: d, match: { from: bad } }",
        ),
        ("c.yaml", "rule: []"),
    ]);
    let mut errors = Errors::up_to(10);
    let source = Source::read_noting(project.path(), &mut errors).unwrap();
    let places = errors.found.iter().map(|it| format!("{}:{}", it.file, it.line));
    assert_eq!(
        Vec::from_iter(places),
        ["a.yaml:1", "c.yaml:1", "b.yaml:1", "b.yaml:3", "b.yaml:5"]
    );
    assert_eq!(source.rules.len(), 1);
}
