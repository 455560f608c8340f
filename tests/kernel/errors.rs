//! Bad input is refused with its place, its text and a way forward.

use std::fs;
use std::thread;

use crate::harness::*;

/// Commits each text in turn, and expects the words beside it.
fn refuses_sources(host: &Host, cases: &[(&str, &[&str])]) {
    host.deploy(Source::closed().allow("web", "port: 80"));
    for (text, words) in cases {
        host.commit(text);
        let sync = host.assert_untouched(|| host.fwagent("sync").exits(1));
        words.iter().fold(sync.says("policy.yaml").says("nothing"), |run, word| run.says(word));
        host.fwagent(&format!("check {REPO}")).exits(1);
    }
}

#[test]
fn a_typo_gets_its_line_and_a_suggestion() {
    scenario(|host| {
        refuses_sources(
            host,
            &[
                (
                    "rules:\n  - name: web\n    match:\n      prot: 80\n",
                    &["policy.yaml:4", "prot", "did you mean"],
                ),
                (
                    "rules:\n  - name: web\n    action: alow\n    match: { port: 80 }\n",
                    &["policy.yaml:3", "alow", "allow"],
                ),
                (
                    "sets: { office: [192.0.2.1] }\nrules:\n- { name: a, match: { from: ofice } }\n",
                    &["policy.yaml:3", "ofice", "office"],
                ),
                (
                    "rules:\n  - { name: web, match: { service: htps } }\n",
                    &["policy.yaml:2", "htps", "https"],
                ),
            ],
        );
    });
}

#[test]
fn an_empty_condition_is_an_error_and_never_means_anyone() {
    scenario(|host| {
        refuses_sources(
            host,
            &[
                (
                    "rules:\n  - { name: db, match: { port: 5432, from: [] } }\n",
                    &["policy.yaml:2", "from"],
                ),
                ("rules:\n  - name: db\n    match:\n      port: 5432\n      from:\n", &["from"]),
                (
                    "rules:\n  - { name: db, match: { port: 5432, from: \"\" } }\n",
                    &["policy.yaml:2"],
                ),
                ("rules:\n  - { name: db, match: {} }\n", &["policy.yaml:2"]),
                ("rules:\n  - { name: db }\n", &["policy.yaml:2"]),
            ],
        );
    });
}

#[test]
fn an_ambiguous_value_is_refused_by_name() {
    scenario(|host| {
        refuses_sources(
            host,
            &[
                ("rules: [{ name: a, match: { port: 9022:22 } }]", &["9022:22"]),
                ("rules: [{ name: a, match: { port: 022 } }]", &["022"]),
                ("rules: [{ name: a, match: { port: 65536 } }]", &["65536"]),
                ("rules: [{ name: a, match: { port: 90-80 } }]", &["90-80"]),
                ("rules: [{ name: a, match: { from: 192.0.2.012 } }]", &["192.0.2.012"]),
                ("rules: [{ name: a, match: { from: 192.0.2.0/33 } }]", &["192.0.2.0/33"]),
            ],
        );
    });
}

#[test]
fn a_name_that_looks_like_a_boolean_is_read_as_typed() {
    scenario(|host| {
        host.commit(Source::open().allow("no", "port: 80"));
        assert!(host.sync().added("no"));
    });
}

#[test]
fn a_key_or_name_given_twice_is_refused_with_both_lines() {
    scenario(|host| {
        refuses_sources(
            host,
            &[
                (
                    "\n\n\nrules:\n  - name: a\n    match:\n      port: 80\n\n      port: 81\n",
                    &["port", "7", "9"],
                ),
                (
                    "rules:\n- { name: a, match: { port: 1 } }\n- { name: a, match: { port: 2 } }",
                    &["policy.yaml:2", "policy.yaml:3"],
                ),
            ],
        );
    });
}

#[test]
fn defaults_that_conflict_are_refused_with_both_files() {
    scenario(|host| {
        write(format!("{REPO}/team.yaml"), "defaults: { inbound: allow }");
        host.commit(Source::closed());
        host.fwagent("sync").exits(1).says("team.yaml").says("policy.yaml");
    });
}

#[test]
fn the_documented_reconcile_block_loads() {
    scenario(|host| {
        let reconcile = "
reconcile:
  auto_apply:
    additions: true       # false: additions wait too, as kind `add`
    removals: false
    feeds: []
  prune:
    require_approval: true
    dry_run_first: true
    alert_threshold: 5
    approval_ttl: 24h
  protect:
    - name: management-access
      match: { port: 22, direction: inbound }
    - name: health-check
      match: { port: 8080, direction: inbound }
  snapshot:
    before_apply: true
    retain: 10
  lock: false
verify: []
alerts: {}
metrics: {}
";
        host.deploy(Source::closed());
        let paths = format!("paths: {{ approvals: {APPROVALS} }}");
        write(CONFIG, format!("source: {{ path: {REPO} }}\n{paths}{reconcile}"));
        host.assert_untouched(|| host.sync().settled());
    });
}

#[test]
fn a_config_cannot_turn_a_guarantee_off_or_hold_a_typo() {
    scenario(|host| {
        host.commit(Source::closed());
        let good = read(CONFIG);
        for (key, value, word) in [
            ("reconcile.auto_apply.removals", json!(true), "removals"),
            ("reconcile.prune.require_approval", json!(false), "require_approval"),
            ("reconcile.prune.dry_run_first", json!(false), "dry_run_first"),
            ("reconcile.snapshot.before_apply", json!(false), "before_apply"),
            ("reconcile.protect", json!([]), "protect"),
            ("reconcile.prune.alert_treshold", json!(9), "alert_threshold"),
            ("source.url", json!("file:///run/lab/repo"), "url"),
        ] {
            write(CONFIG, &good);
            host.configure(key, value);
            host.assert_untouched(|| host.fwagent("sync").exits(1).says("config.yaml").says(word));
        }
    });
}

#[test]
fn a_missing_config_points_to_init_in_text_and_in_json() {
    scenario(|host| {
        fs::remove_file(CONFIG).unwrap();
        host.fwagent("sync").exits(1).says(CONFIG).says("init");
        let report: Report = host.fwagent("sync --json").exits(1).json();
        assert!(report.error.unwrap().contains(CONFIG));
    });
}

#[test]
fn missing_privileges_get_a_plain_message() {
    scenario(|host| {
        host.commit(Source::closed());
        for command in ["sync", "plan", "status"] {
            host.fwagent_under("setpriv --bounding-set=-net_admin", command).exits(1).says("root");
        }
    });
}

#[test]
fn check_and_render_need_no_privileges_or_config() {
    scenario(|host| {
        host.commit(Source::closed().allow("web", "port: 80"));
        host.run("setpriv --bounding-set=-all ./fwagent check repo").exits(0);
        host.run("setpriv --bounding-set=-all ./fwagent render repo").exits(0).says("\"web\"");
    });
}

#[test]
fn misuse_exits_with_2() {
    scenario(|host| {
        host.fwagent("snyc").exits(2).says("sync");
        host.fwagent("rollback --exactly").exits(2);
    });
}

#[test]
fn commands_started_at_once_take_turns() {
    scenario(|host| {
        host.deploy(Source::closed());
        let snapshots = host.snapshots().len();
        host.commit(Source::closed().allow("web", "port: 80"));

        let changes = thread::scope(|scope| {
            let syncs = [(); 6].map(|()| scope.spawn(|| host.sync().settled().changed));
            syncs.into_iter().map(|sync| sync.join().unwrap()).filter(|changed| *changed).count()
        });
        assert_eq!(changes, 1);
        assert_eq!(host.rules_named("web").len(), 1);
        assert_eq!(host.snapshots().len(), snapshots + 1);
    });
}
