//! Judging a change before any host takes it: a source's tests, `check` and `diff`.

use serde_json::Value;

use crate::harness::*;

/// Runs fwagent as on a laptop: with no config, and no power over any network namespace.
fn offline(host: &Host, arguments: &str) -> Run {
    let run = host.run(&format!("unshare --user ./fwagent {arguments}"));
    eprintln!("{}", run.output());
    run
}

fn warnings(host: &Host, source: impl std::fmt::Display) -> Vec<String> {
    write("draft/policy.yaml", source.to_string());
    let mut result: Value = offline(host, "check draft --json").exits(0).json();
    serde_json::from_value(result["warnings"].take()).unwrap()
}

fn tested(source: &Source) -> String {
    let test = |expect, from| format!("  - {{ expect: {expect}, from: \"{from}\", port: 5432 }}\n");
    let tests = [
        test("allow", OFFICE.v4),
        test("allow", OFFICE.v6),
        test("deny", STRANGER.v4),
        test("deny", STRANGER.v6),
    ];
    format!("tests:\n{}{source}", tests.concat())
}

#[test]
fn a_source_that_fails_its_own_test_changes_nothing() {
    scenario(|host| {
        host.deploy(tested(
            &Source::closed().allow("db", &format!("port: 5432, from: [{OFFICE}]")),
        ));
        offline(host, "check repo").exits(0).says("4 tests passed");

        host.commit(tested(&Source::closed().allow("db", "port: 5432")));
        let sync = host.assert_untouched(|| host.fwagent("sync"));
        for run in [sync, offline(host, "check repo"), offline(host, "diff HEAD~ HEAD --repo repo")]
        {
            run.exits(1).says("policy.yaml:4").says("expected deny").says("`db`");
        }
        host.status().alerts("source-error");
    });
}

#[test]
fn a_test_runs_with_its_own_labels_whatever_the_host_has() {
    scenario(|host| {
        let source = Source::closed().rule("db", "hosts: { role: db }, match: { port: 5432 }");
        let test =
            |role| format!("tests: [{{ expect: allow, port: 5432, labels: {{ role: {role} }} }}]");
        host.deploy(format!("{source}{}", test("db")));
        host.commit(format!("{source}{}", test("web")));
        host.fwagent("sync").exits(1).says("expected allow");
    });
}

#[test]
fn check_warns_of_each_rule_that_does_less_than_it_says() {
    scenario(|host| {
        let web = Source::closed().allow("web", "port: [80, 443]");
        let limited = |port| format!("match: {{ port: {port} }}, limit: {{ rate: 5/minute }}");
        assert_eq!(warnings(host, web.rule("api", &limited(81))), [""; 0]);

        let (office, nobody) = (format!("port: 80, from: [{OFFICE}]"), [""; 0]);
        for (source, expected) in [
            (web.allow("x", &office), "`x` is covered by `web`"),
            (web.allow("x", "port: 25").deny("mail", "port: 20-30"), "denied by `mail`"),
            (web.allow("x", "from: nobody").set("nobody", &nobody), "`x` never matches"),
            (web.deny("x", "port: 22"), "pin `management-access` overrides it"),
            (web.rule("x", &limited(80)), "the excess is allowed by `web`"),
            (Source::open().rule("x", &limited(80)), "limit that does nothing"),
            (web.set("spare", &[OFFICE]), "set `spare` is unused"),
        ] {
            let found = warnings(host, source);
            let fits = |warning: &String| warning.contains(expected) && warning.contains(".yaml:");
            assert!(found.iter().any(fits), "{expected:?} is missing from {found:?}");
        }
    });
}

#[test]
fn check_looks_at_every_combination_of_labels() {
    scenario(|host| {
        let source = Source::closed().rule("db", "hosts: { role: db }, match: { port: 5432 }");
        let beside =
            |hosts| source.rule("x", &format!("hosts: {hosts}, match: {{ port: 5000-6000 }}"));
        assert_eq!(warnings(host, beside("{ role: web }")), [""; 0]);

        let found = warnings(host, beside("{ site: lab }")).concat();
        assert!(found.contains("`db` is covered by `x`"), "{found}");
        assert!(found.contains("role=db, site=lab"), "{found}");
    });
}

#[test]
fn sync_warns_when_the_labels_select_no_rule() {
    scenario(|host| {
        host.commit(Source::open().rule("web", "hosts: { role: web }, match: { port: 80 }"));
        host.configure("host.labels.role", "wbe");
        host.fwagent("sync").says("no rule").says("role=wbe");
        host.configure("host.labels.role", "web");
        assert_eq!(host.sync().warnings, [""; 0]);
    });
}

#[test]
fn diff_shows_the_items_that_a_host_will_stage() {
    scenario(|host| {
        host.configure("host.labels.role", "web");
        let base = Source::closed().allow("db", "port: 5432, from: staff");
        let old = base.set("staff", &[OFFICE, CLIENT]).allow("web", "port: [80, 443]");
        host.deploy(old.rule("admin", "hosts: { role: web }, match: { port: 8443 }"));
        let new = base.set("staff", &[OFFICE]).allow("web", "port: [443, 444]");
        host.commit(
            new.deny("ban", &format!("port: 443, from: [{STRANGER}]")).allow("dns", "service: dns"),
        );

        let diff = "diff HEAD~ HEAD --repo repo --label role=web";
        let predicted: Report = offline(host, &format!("{diff} --json")).exits(3).json();
        assert!(predicted.added("dns"));
        assert_eq!(predicted.plan_id(), host.sync().plan_id());

        let markdown = offline(host, &format!("{diff} --markdown")).exits(3);
        markdown.says("| remove | admin |").says(&format!("`{}`", predicted.item_id("admin")));
        offline(host, "diff HEAD~ HEAD --repo repo").exits(3).says("role=web").says("8443");
        offline(host, "diff HEAD repo --repo repo").exits(0).says("No differences");
    });
}

#[test]
fn one_printed_approval_serves_two_hosts_and_leaves_a_hand_rule_alone() {
    scenario(|host| {
        let second = host.spare_node();
        let paths = json!({ "state": "/run/lab/b", "approvals": APPROVALS, "run": "/run/b" });
        let config = json!({ "source": { "path": REPO }, "host": { "labels": { "name": "web-04" } }, "paths": paths });
        write("second.yaml", config.to_string());
        let sync_second =
            |flags| second.run(&format!("./fwagent sync --config second.yaml {flags}"));

        let kept = Source::closed().allow("web", "port: 80");
        host.deploy(kept.allow("admin", "port: 8443"));
        sync_second("--provision").exits(0);
        host.add_by_hand("input tcp dport 9000 accept");
        host.assert_open(&[inbound(8443)]);

        host.commit(kept);
        let diff = offline(host, "diff HEAD~ HEAD --repo repo --print-approval --reason CHG-1");
        host.drop_approval("CHG-1.yaml", diff.exits(0).stdout);

        let reports = [host.sync().waits(&["drift"]), sync_second("--json").exits(0).json()];
        for report in reports {
            let removed = Vec::from_iter(report.removed.iter().map(|line| line.name.as_deref()));
            assert_eq!(removed, [Some("admin")]);
            assert_eq!(report.approval("CHG-1.yaml").state, "spent");
        }
        assert!(second.rules_named("admin").is_empty() && !second.rules_named("web").is_empty());
        host.assert_open(&[inbound(80), inbound(9000)]);
        host.assert_closed(&[inbound(8443)]);
    });
}

#[test]
fn g14_diff_puts_openings_first_and_never_hides_a_host_that_changes() {
    scenario(|host| {
        let web = Source::closed().allow("web", "port: 80");
        host.commit(web.rule("admin", "hosts: { role: web }, match: { port: 8443 }"));
        host.commit(web.rule("oops", "hosts: { role: db, env: prod }, match: { port: 5432 }"));
        let diff = |flags| offline(host, &format!("diff HEAD~ HEAD --repo repo {flags}"));

        let opening = "### Opens\n\n| Hosts | Connections |\n|---|---|\n| hosts with env=prod, role=db | inbound tcp 5432 |\n";
        assert!(diff("--markdown").exits(3).stdout.starts_with(opening));
        diff("--label role=web")
            .exits(3)
            .never_says("5432")
            .says("not shown: hosts with env=prod, role=db");
        diff("--label role=lab")
            .exits(0)
            .says("Other hosts change too")
            .never_says("No differences");
        let all: Report = diff("--json").exits(3).json();
        assert!(all.added("oops") && all.item("admin").kind == "remove");
    });
}

#[test]
fn a_comment_on_a_change_to_every_host_of_a_large_fleet_fits_a_pull_request() {
    scenario(|host| {
        let hosts = String::from_iter((0..40).map(|at| format!("  host-{at}: {{}}\n")));
        let name = "n".repeat(90);
        let rules = (0..40 * 15).map(|at| {
            format!(
                "- {{ name: {name}{at}, hosts: {{ name: host-{} }}, match: {{ port: {} }} }}\n",
                at % 40,
                1000 + at
            )
        });
        write("old/a.yaml", format!("inventory:\n{hosts}rules: []"));
        write("new/a.yaml", format!("inventory:\n{hosts}rules:\n{}", String::from_iter(rules)));
        let comment = host
            .run("./fwagent diff old new --markdown")
            .exits(3)
            .says("more plans")
            .says("--full");
        assert!(comment.stdout.len() < 60_000, "{}", comment.stdout.len());
    });
}

#[test]
fn check_gives_every_error_at_once_and_with_a_config_those_of_that_host() {
    scenario(|host| {
        let twins = "rules: [{ name: a, match: { port: 1 } }, { name: a, match: { port: 2 } }]";
        write(
            "draft/a.yaml",
            format!("{twins}\ntests: [{{ expect: allow, port: 3, labels: {{}} }}]"),
        );
        write("draft/b.yaml", "rules: [{ name: b, match: { port: 0x } }]");
        write("draft/c.yaml", "guards: [{ name: g, expect: deny, match: { port: 2 } }]");
        let result: Value = offline(host, "check draft --json").exits(1).json();
        let files =
            result["errors"].as_array().unwrap().iter().map(|it| &it.as_str().unwrap()[..6]);
        assert_eq!(Vec::from_iter(files), ["b.yaml", "a.yaml", "c.yaml"]);

        host.commit(Source::closed().set("feed", &[OFFICE]).allow("api", "port: 443, from: feed"));
        host.configure("reconcile.auto_apply.feeds", json!(["feed"]));
        offline(host, "check repo").exits(0);
        for command in ["sync", "check repo"] {
            host.fwagent(command).exits(1).says("`feed` is a feed on this host");
        }
        host.configure("reconcile.lock", "perhaps");
        host.fwagent("check repo").exits(1).says("config.yaml");
    });
}

#[test]
fn a_broken_guard_keeps_a_port_from_opening() {
    scenario(|host| {
        let office = Source::closed().allow("db", &format!("port: 5432, from: [{OFFICE}]"));
        host.deploy(Source::open());
        host.assert_open(&[inbound(5432)]);
        let guard = format!(
            "{{ name: private, expect: deny, match: {{ port: 5432 }}, except: {{ from: [{OFFICE}] }} }}"
        );
        write(format!("{REPO}/guards.yaml"), format!("guards: [{guard}]"));
        host.deploy(&office);

        host.commit(office.allow("wide", "port: 5000-6000"));
        let sync = host.assert_untouched(|| host.fwagent("sync"));
        for run in [sync, offline(host, "check repo"), offline(host, "diff HEAD~ HEAD --repo repo")]
        {
            run.exits(1)
                .says("guards.yaml:1")
                .says("rule `wide` at policy.yaml:4 allows inbound tcp 5432");
        }
        host.assert_closed(&[inbound(5432)]);
    });
}

#[test]
fn diff_refuses_a_folder_that_poses_as_a_revision_and_warns_of_what_it_cannot_show() {
    scenario(|host| {
        let health = Source::closed().allow("health", "port: 8080");
        host.commit(format!(
            "{health}guards: [{{ name: g, expect: deny, match: {{ port: 23 }} }}]"
        ));
        host.git("branch old");
        host.commit(&health);
        host.git("checkout --quiet old");
        host.commit(Source::closed());
        let diff = |ends| offline(host, &format!("diff {ends} --repo repo"));
        diff("main~ main").exits(0).says("guard `g`, at policy.yaml:4, is removed");
        diff("main old").exits(3).says("main has commits that old lacks").says("8080 to be pinned");
        write("main/a.yaml", Source::closed().to_string());
        diff("main old").exits(1).says("both a folder and a revision");
        diff("./main old").exits(0);
    });
}
