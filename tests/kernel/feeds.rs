//! Block lists that the host lets follow the source unattended.

use crate::harness::*;

/// A host that takes `abusers` as a feed, with [`usual`] live.
fn subscribe(host: &Host) {
    host.configure("reconcile.auto_apply.feeds", json!(["abusers"]));
    write(format!("{REPO}/abusers.txt"), usual(0));
    host.deploy(with_rule("action: deny, match: { from: abusers }"));
}

fn with_rule(keys: &str) -> String {
    let rules = Source::open().rule("ban", keys);
    format!("sets: {{ abusers: {{ file: abusers.txt }} }}\n{rules}")
}

/// Twenty addresses in each family. Each round drops the oldest pair and brings a new one.
fn usual(round: u32) -> String {
    let pair = |n| format!("198.18.0.{}\n2001:db8:bad:{n}::1\n", n * 2);
    (round..round + 20).map(pair).collect()
}

fn publish(host: &Host, list: &str) -> Report {
    write(format!("{REPO}/abusers.txt"), list);
    host.commit_work_tree();
    host.sync()
}

fn naming(Address { v4, v6, .. }: Address) -> String {
    format!("{v4}\n{v6}\n")
}

#[test]
fn a_feed_changes_fifty_times_unattended_and_rollback_undoes_the_last_real_change() {
    scenario(|host| {
        subscribe(host);
        let web = "  - { name: web, match: { port: 80 } }\n";
        host.deploy(with_rule("action: deny, match: { from: abusers }") + web);
        let snapshots = host.snapshots();

        for round in 1..=50 {
            assert!(publish(host, &usual(round)).settled().changed);
        }
        let live = host.ruleset();
        assert!(live.contains("2001:db8:bad:69::1") && !live.contains("2001:db8:bad:49::1"));
        assert!(snapshots.iter().all(|id| host.snapshots().contains(id)));

        host.fwagent("rollback").exits(0);
        assert!(host.rules_named("web").is_empty() && !host.rules_named("ban").is_empty());
    });
}

#[test]
fn a_list_as_published_blocks_and_frees_with_no_approval() {
    scenario(|host| {
        subscribe(host);
        host.assert_open(&[inbound(80).from(STRANGER)]);

        let Address { v4, v6, .. } = STRANGER;
        let extra = format!("; A header\n\n# A comment\n{v4} ; SBL1\n198.51.100.192/26\r\n{v6}\n");
        publish(host, &(usual(0) + &extra)).settled();
        host.assert_closed(&[inbound(80).from(STRANGER)]);
        host.assert_open(&[inbound(22).from(STRANGER), inbound(80).from(OFFICE)]);

        publish(host, &usual(0)).settled();
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn a_truncated_feed_waits_until_it_is_whole_again() {
    scenario(|host| {
        subscribe(host);
        let first_lines: String = usual(0).split_inclusive('\n').take(18).collect();
        for damaged in [first_lines.as_str(), ""] {
            host.assert_untouched(|| publish(host, damaged).waits(&["remove"]));
        }
        assert!(publish(host, &usual(1)).settled().changed);
    });
}

#[test]
fn a_feed_that_covers_a_private_or_connected_range_waits() {
    scenario(|host| {
        subscribe(host);
        for near in ["10.1.0.0/16", "fd00::/8", "0.0.0.0/0", CLIENT.v4, CLIENT.v6] {
            publish(host, &format!("{}{near}\n", usual(0))).waits(&["restrict"]);
            host.assert_open(&[inbound(80)]);
        }
        host.approve(&publish(host, &(usual(0) + &naming(CLIENT))));
        host.assert_closed(&[inbound(80)]);
        publish(host, &(usual(1) + &naming(CLIENT))).settled();
    });
}

#[test]
fn a_list_that_the_host_does_not_name_as_a_feed_waits() {
    scenario(|host| {
        subscribe(host);
        host.configure("reconcile.auto_apply.feeds", json!([]));
        publish(host, &(usual(0) + &naming(STRANGER))).waits(&["restrict"]);
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn a_feed_in_an_allow_rule_or_an_exception_is_refused() {
    scenario(|host| {
        subscribe(host);
        for misuse in [
            "match: { from: abusers }",
            "match: { port: 80 }, except: { from: abusers }",
            "action: deny, match: { port: 80 }, except: { from: abusers }",
        ] {
            host.commit(with_rule(misuse));
            let sync = host.assert_untouched(|| host.fwagent("sync"));
            sync.exits(1).says("`abusers` is a feed").says("policy.yaml:4");
        }
    });
}

#[test]
fn g2_a_deny_does_not_slip_in_beside_a_feed_update() {
    scenario(|host| {
        subscribe(host);
        let sly = Source::open()
            .deny("ban", "from: abusers")
            .deny("no-calls", "direction: outbound, to: abusers")
            .deny("no-calls-to-one", "direction: outbound, to: 198.19.0.9");
        host.commit(format!("sets: {{ abusers: {{ file: abusers.txt }} }}\n{sly}"));
        let report = publish(host, &(usual(0) + "198.19.0.9\n")).waits(&["restrict"; 2]);
        assert!(report.added("abusers"));
    });
}
