//! The errors and warnings of `check`, and the words of `diff`.

use super::*;
use crate::config::Config;

const INVENTORY: &str = "
---
inventory:
  web-01: { address: 192.0.2.11, labels: { role: web, env: prod } }
  web-02: { address: 192.0.2.12, labels: { role: web, env: test } }
  db-01: { address: 192.0.2.21, labels: { role: db, env: prod } }
";

fn config(text: &str) -> Config {
    Config::parse("config.yaml", &format!("source: {{ path: / }}\n{text}")).unwrap()
}

/// The errors, and the warnings.
fn findings(text: &str) -> [String; 2] {
    let Findings { errors, failures, warnings } = check(&read(text), &config("").pins, None, now());
    [[errors, failures].concat(), warnings]
        .map(|all| all.iter().map(|it| format!("{it}\n")).collect())
}

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in:\n{text}");
}

#[test]
fn a_name_may_repeat_only_on_hosts_that_never_meet() {
    let twins = |first: &str, second: &str| {
        let rule = |hosts| format!("- {{ name: a, match: {{ port: 1 }}, hosts: {{ {hosts} }} }}\n");
        let [errors, _] = findings(&format!("rules:\n{}{}", rule(first), rule(second)));
        errors
    };
    assert_eq!(twins("role: web", "role: db"), "");
    assert_eq!(twins("name: web-*", "name: db-*"), "");
    assert_eq!(twins("role: web", "role: { not: w* }"), "");
    for (first, second) in [
        ("role: web", "role: web"),
        ("role: web", "site: ams"),
        ("role: [a, b]", "role: [c, b]"),
        ("name: web-*", "name: '*-eu'"),
        ("name: web-??", "name: web-01"),
        ("name: 'a?c*'", "name: '?b*d'"),
        ("role: { not: a }", "role: { not: b }"),
    ] {
        assert_has(
            &twins(first, second),
            "a.yaml:3: duplicate rule name `a`; the first is at a.yaml:2",
        );
    }
}

#[test]
fn with_an_inventory_only_its_hosts_can_clash() {
    let twins = |second| {
        let rule = |hosts| format!("- {{ name: a, match: {{ port: 1 }}, hosts: {{ {hosts} }} }}\n");
        findings(&format!("rules:\n{}{}{INVENTORY}", rule("role: db"), rule(second)))[0].clone()
    };
    assert_eq!(twins("env: test"), "");
    assert_has(&twins("env: prod"), "the first is at a.yaml:2 (on db-01)");
}

#[test]
fn a_broken_guard_names_a_packet_the_host_and_the_rule() {
    let errors = |rule: &str, inventory: &str| {
        let guard = "{ name: private, hosts: { role: db }, expect: deny, match: { port: 5432 }, except: { from: 10.0.0.0/8 } }";
        findings(&format!("guards: [{guard}]\nrules:\n- {{ name: pg, {rule} }}{inventory}"))[0]
            .clone()
    };
    assert_eq!(errors("match: { port: 5432, from: 10.1.0.0/16 }", INVENTORY), "");
    assert_eq!(errors("match: { port: 5432 }, hosts: { role: web }", INVENTORY), "");
    assert_eq!(errors("match: { interface: lo }", INVENTORY), "");
    assert_has(
        &errors("match: { port: 5000-6000 }, limit: { rate: 1/day }", INVENTORY),
        "a.yaml:1: guard `private` is broken (on db-01): rule `pg` at a.yaml:3 (at most 1/day) allows inbound tcp 5432 from 203.0.113.1\n",
    );
    assert_has(&errors("match: { port: 5432, from: 10.0.0.0/7 }", ""), "from 11.0.0.0\n");
    assert_has(&errors("match: { interface: eth1 }", ""), "on eth1");
    assert_has(
        &errors("match: { port: 5432 }, hosts: { site: lab }", ""),
        "(on a host with role=db, site=lab)",
    );
    let open =
        errors("match: { port: 1 }", "\n---\nhosts: { env: lab }\ndefaults: { inbound: allow }");
    assert_has(&open, "the inbound default at a.yaml:6 allows");
}

#[test]
fn a_host_that_is_not_listed_checks_the_guards_on_itself_too() {
    let source = read(&format!(
        "guards: [{{ name: g, expect: deny, match: {{ port: 1 }} }}]\nrules: [{{ name: a, match: {{ port: 1 }}, hosts: {{ role: lab }} }}]{INVENTORY}"
    ));
    assert!(admit(&source, &config("host: { labels: { name: web-01 } }")).is_ok());
    for name in ["web-01", "other"] {
        let refusal =
            admit(&source, &config(&format!("host: {{ labels: {{ name: {name}, role: lab }} }}")));
        assert_has(&refusal.unwrap_err().to_string(), &format!("is broken (on {name})"));
    }
}

#[test]
fn a_config_that_disagrees_with_the_inventory_wins_and_gets_a_warning() {
    let source = read(&format!(
        "rules: [{{ name: a, match: {{ port: 1 }}, hosts: {{ role: db, env: prod }} }}]{INVENTORY}"
    ));
    let host = |labels: &str| {
        let config = config(&format!("host: {{ labels: {{ {labels} }} }}"));
        let policy = admit(&source, &config).unwrap();
        let warnings = misfits(&source, &config.labels, !policy.rules.is_empty());
        (policy.rules.len(), String::from_iter(warnings.iter().map(ToString::to_string)))
    };
    assert_eq!(host("name: DB-01, role: DB, rack: 7"), (1, String::new()));
    let (rules, warning) = host("name: web-01, role: db");
    assert_eq!(rules, 1);
    assert_has(
        &warning,
        "a.yaml:4: the config gives this host `role: db`, but the inventory has `web`",
    );
    assert_has(&host("name: db-01.example.com").1, "did you mean `db-01`?");
}

#[test]
fn a_feed_is_misused_even_inside_another_set() {
    let source =
        read("sets: { feed: [], all: [feed] }\nrules: [{ name: a, match: { from: all } }]");
    let refusal = admit(&source, &config("reconcile: { auto_apply: { feeds: [feed] } }"));
    assert_has(&refusal.unwrap_err().to_string(), "`feed` is a feed on this host");
}

#[test]
fn what_selects_no_host_or_is_overridden_by_a_pin_gets_a_warning() {
    for (text, words) in [
        ("rules: [{ name: a, match: { port: 1 }, hosts: { rol: db } }]", "the label `rol`"),
        (
            "rules: [{ name: a, match: { port: 1 }, hosts: { env: [test, prd] } }]",
            "did you mean `prod`?",
        ),
        (
            "rules: [{ name: a, match: { port: 1 }, hosts: { env: { not: tst } } }]",
            "has `env: tst`",
        ),
        (
            "rules: [{ name: a, match: { port: 1 }, hosts: { role: db, env: test } }]",
            "`a` selects no host",
        ),
        (
            "sets: { s: { hosts: { role: web }, same: site } }\nrules: [{ name: a, match: { from: s } }]",
            "`db-01` has no label `site`",
        ),
        (
            "rules: []\ntests: [{ expect: deny, port: 22 }]",
            "pin `management-access` lets its packet in",
        ),
        (
            "rules: []\nguards: [{ name: g, expect: deny, match: { port: 1-99 } }]",
            "pin `management-access` lets in",
        ),
    ] {
        let [errors, warnings] = findings(&format!("{text}{INVENTORY}"));
        assert_eq!(errors, "");
        assert_has(&warnings, words);
    }
}

#[test]
fn a_flow_that_only_one_end_allows_gets_a_warning() {
    let warnings = |rules: &str| {
        let sets =
            "sets: { web: { hosts: { role: web }, same: env }, db: { hosts: { role: db } } }";
        let closed = "---\nhosts: { role: web }\ndefaults: { outbound: reject }";
        let [_, warnings] = findings(&format!("{sets}\nrules:\n{rules}\n{closed}{INVENTORY}"));
        String::from_iter(warnings.lines().filter(|line| line.contains("a flow")))
    };
    let inbound = "- { name: in, hosts: { role: db }, match: { port: 5432, from: web } }";
    let outbound =
        "- { name: out, hosts: { env: prod }, match: { direction: outbound, port: 5432, to: db } }";
    assert_has(
        &warnings(inbound),
        "`in` allows a flow between db-01 and web-01, but on web-01 the outbound default refuses it",
    );
    assert_has(
        &warnings(outbound),
        "`out` allows a flow between web-01 and db-01, but on db-01 the inbound default refuses it",
    );
    assert_eq!(warnings(&format!("{inbound}\n{outbound}")), "");
    assert_eq!(warnings("- { name: in, match: { port: 5432, from: 192.0.2.0/24 } }"), "");
}

#[test]
fn a_change_that_differs_among_too_many_hosts_is_shown_by_its_extremes() {
    let labelled = (0..14).map(|at| {
        format!("- {{ name: r{at}, hosts: {{ l{at}: a }}, match: {{ port: {} }} }}\n", 100 + at)
    });
    let old = format!("rules:\n{}", String::from_iter(labelled));
    let new = format!("{old}- {{ name: no, action: deny, match: {{ port: 100-199 }} }}");
    let difference = diff(&read(&old), &read(&new), &View::default(), &terms()).unwrap();
    let closes = Vec::from_iter(difference.closes.iter().map(|it| (&*it.connections, it.is_exact)));
    assert_eq!(closes, [("inbound tcp 100-113", false)]);
    let plans = difference.groups.iter().map(|it| (it.plan.staged.items.len(), it.is_exact));
    assert_eq!(Vec::from_iter(plans), [(1, false), (0, false)]);
}

#[test]
fn a_guard_that_covers_less_gets_a_warning_however_that_comes_about() {
    let old = format!(
        "rules: []
sets: {{ trusted: [192.0.2.11] }}
guards:
- {{ name: g, hosts: {{ role: db }}, expect: deny, match: {{ port: 5432 }}, except: {{ from: trusted }} }}{INVENTORY}"
    );
    let warnings = |from, to| {
        let new = read(&old.replace(from, to));
        let Difference { warnings, .. } =
            diff(&read(&old), &new, &View::default(), &terms()).unwrap();
        String::from_iter(warnings.iter().map(|it| format!("{it}\n")))
    };
    assert_has(&warnings("5432", "5433"), "guard `g`, at a.yaml:4, is removed or changed");
    assert_has(
        &warnings("[192.0.2.11]", "[192.0.2.11, 10.0.0.0/8]"),
        "covers less on db-01: it no longer guards inbound tcp 5432 from 10.0.0.0/8\n",
    );
    assert_has(&warnings("role: db, env", "role: cache, env"), "covers less on db-01");
    assert_eq!(warnings("role: web, env: test", "role: db, env: test"), "");
    assert_eq!(warnings("name: g,", "name: renamed,"), "");
}
