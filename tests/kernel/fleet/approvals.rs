//! Approvals with `hosts`, `commits` and `not_before`.

use super::*;

fn admin(senders: &str) -> Source {
    Source::closed().allow("admin", &format!("port: 8443, from: [{senders}]"))
}

#[test]
fn g14_an_approval_for_some_hosts_does_nothing_on_another_that_has_the_same_item() {
    scenario(|host| {
        host.configure("host.labels", json!({ "role": "db", "env": "prod" }));
        host.deploy(Source::open());
        host.assert_open(&[inbound(5432)]);
        host.commit(Source::closed());
        host.drop_approval("staging.yaml", printed_approval(host, "--label env=staging"));

        let report = host.sync().waits(&["restrict"]);
        assert_eq!(report.approval("staging.yaml").state, "not-for-this-host");
        assert!(report.alert("approval-rejected").is_none());
        host.assert_open(&[inbound(5432)]);

        host.drop_approval("prod.yaml", printed_approval(host, "--label env=prod"));
        host.sync().settled();
        host.assert_closed(&[inbound(5432)]);
    });
}

#[test]
fn g14_a_host_that_missed_a_commit_says_so_and_catches_up_with_the_command_that_it_offers() {
    scenario(|host| {
        let [client, office, stranger] =
            [CLIENT, OFFICE, STRANGER].map(|it| inbound(8443).from(it));
        host.deploy(admin(&format!("{CLIENT}, {OFFICE}, {STRANGER}")));
        host.commit(admin(&format!("{CLIENT}, {OFFICE}")));
        host.commit(admin(&CLIENT.to_string()));
        host.drop_approval("second.yaml", printed_approval(host, ""));

        let report = host.sync().waits(&["remove"]);
        host.assert_open(&[client, office, stranger]);
        let reason = report.approval("second.yaml").reason.clone().unwrap();
        assert!(reason.contains(&host.git("rev-parse --short=7 HEAD~")), "{reason}");
        let offered = reason.split('`').find(|part| part.starts_with("fwagent diff")).unwrap();
        host.drop_approval(
            "first.yaml",
            host.run(&format!("./{offered} --repo {REPO}")).exits(0).stdout,
        );

        let report = host.sync().settled();
        assert!(report.approvals.iter().all(|file| file.state == "spent"));
        host.assert_open(&[client]);
        host.assert_closed(&[office, stranger]);
    });
}

#[test]
fn an_approval_of_a_pull_request_holds_after_a_squash_merge() {
    scenario(|host| {
        let kept = Source::closed().allow("web", "port: 80");
        host.deploy(kept.allow_each([81, 82]));
        host.assert_open(&[inbound(81), inbound(82)]);
        host.commit(kept.allow_each([82]));
        host.commit(kept);
        let approval =
            printed_approval(host, "").replace(&host.git("rev-parse HEAD"), &"0".repeat(40));
        host.drop_approval("merged.yaml", approval);

        assert_eq!(host.sync().waits(&["remove"]).items()[0].name.as_deref(), Some("port-81"));
        host.assert_open(&[inbound(81)]);
        host.assert_closed(&[inbound(82)]);
    });
}

#[test]
fn an_approval_waits_for_its_window_and_then_cuts_the_connections_that_it_says() {
    scenario(|host| {
        let clock = host.fake_clock();
        host.deploy(admin(&CLIENT.to_string()));
        host.assert_open(&[inbound(8443)]);
        let open = host.connect(inbound(8443));
        host.commit(Source::closed());
        let start = run("date -u -d +2hours +%FT%TZ");
        let flags = format!("--not-before {start} --valid-for 1h --cut-connections");
        host.drop_approval("window.yaml", printed_approval(host, &flags));

        assert_eq!(host.sync().waits(&["remove"]).approval("window.yaml").state, "waiting");
        clock.set("+150m");
        host.sync().settled();
        host.assert_closed(&[inbound(8443)]);
        open.iter().for_each(|connection| connection.assert_cut());
    });
}

fn app(ports: &str) -> Source {
    Source::closed().allow("app", &format!("port: [{ports}]"))
}

/// From `start`, a step with `cut_connections` closes port 82, and then one without closes port 81.
fn assert_only_the_first_step_cuts(host: &Host, start: Source) {
    host.deploy(start);
    host.assert_open(&[inbound(81), inbound(82)]);
    let [kept, cut] = [81, 82].map(|port| host.connect(inbound(port)));
    host.commit(app("80, 81"));
    host.drop_approval("first.yaml", printed_approval(host, "--cut-connections"));
    host.commit(app("80"));
    host.drop_approval("second.yaml", printed_approval(host, ""));

    host.sync().settled();
    host.assert_closed(&[inbound(81), inbound(82)]);
    cut.iter().for_each(|connection| connection.assert_cut());
    kept.iter().for_each(|connection| connection.echo().unwrap());
}

#[test]
fn g14_an_item_that_adds_up_two_steps_cuts_only_the_connections_of_the_one_that_asked() {
    scenario(|host| assert_only_the_first_step_cuts(host, app("80, 81, 82")));
}

#[test]
fn g14_a_removed_rule_cuts_no_connection_that_only_a_later_step_closes() {
    scenario(|host| {
        assert_only_the_first_step_cuts(host, app("80, 81").allow("old", "port: [81, 82]"));
    });
}

#[test]
fn flows_name_the_hosts_of_the_inventory_and_learn_makes_a_set_of_them() {
    scenario(|host| {
        host.configure("host.labels.name", "db-01");
        let entry = |name, address: Address, env| {
            format!("  {name}: {{ address: [{address}], labels: {{ role: web, env: {env} }} }}\n")
        };
        let entries = [
            entry("web-01", CLIENT, "prod"),
            entry("web-02", OFFICE, "prod"),
            entry("web-03", STRANGER, "lab"),
        ];
        write(
            format!("{REPO}/inventory.yaml"),
            format!("inventory:\n  db-01:\n{}", entries.concat()),
        );
        host.deploy(Source::open());
        host.commit(Source::closed());
        host.sync();
        let [first, second, third] = [CLIENT, OFFICE, STRANGER].map(|it| inbound(5432).from(it));
        host.assert_open(&[first, second]);
        host.fwagent("flows").says(&format!("from {} (web-02)", OFFICE.v4));

        let learnt = host.fwagent("learn").exits(0).says("{ hosts: { env: prod } }");
        host.assert_open(&[third]);
        write(format!("{REPO}/learnt.yaml"), learnt.stdout);
        host.deploy(Source::closed());
        host.assert_open(&[first, second]);
        host.assert_closed(&[third]);
    });
}
