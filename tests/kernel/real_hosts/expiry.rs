//! Rules that end.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::harness::*;

const FAR: &str = "2400-01-01T00:00:00Z";
const FURTHER: &str = "2450-01-01T00:00:00Z";

/// Leaves a busy machine the time to act first.
fn soon() -> Timestamp {
    let second = Timestamp::now().as_second() + patiently(Duration::from_secs(5)).as_secs() as i64;
    Timestamp::from_second(second).unwrap()
}

fn wait_until(time: Timestamp) {
    std::thread::sleep(time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
}

fn vendor(end: impl std::fmt::Display) -> Source {
    Source::closed().rule("vendor", &format!("match: {{ port: 8443 }}, expires: {end}"))
}

#[test]
fn a_rule_ends_on_time_with_no_daemon_and_no_rescue_revives_it() {
    scenario(|host| {
        host.deploy(Source::closed());
        let end = soon();
        host.commit(vendor(end));
        assert!(host.sync().settled().added("vendor"));
        host.commit(vendor(end).allow("web", "port: 80"));
        host.sync().settled();
        wait_until(end - SignedDuration::from_secs(1));
        host.assert_open(&[inbound(8443)]);

        host.assert_untouched(|| {
            wait_until(end);
            host.assert_closed(&[inbound(8443)]);
        });
        host.status().settled();
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_open(&[inbound(80)]);
        host.assert_closed(&[inbound(8443)]);
        host.fwagent("rollback").exits(0);
        host.assert_closed(&[inbound(80), inbound(8443)]);
        host.fwagent("resume").exits(0);
        host.assert_closed(&[inbound(8443)]);

        host.fwagent(&format!("check {REPO}")).exits(0).says("rule `vendor` has ended");
        host.commit(Source::closed().allow("web", "port: 80"));
        host.sync().settled();
        assert!(host.rules_named("vendor").is_empty());
    });
}

#[test]
fn the_daemon_warns_of_the_end_and_then_ends_only_that_rules_connections() {
    scenario(|host| {
        let alerts = host.record_alerts();
        let office = |source: Source| source.allow("office", &format!("from: [{OFFICE}]"));
        host.deploy(office(Source::closed()));
        let (_daemon, end) = (host.start_daemon(), soon());
        host.commit(office(vendor(end)));
        host.sync().settled();
        let [ending, staying] = [CLIENT, OFFICE].map(|it| host.connect(inbound(8443).from(it)));
        host.sync().alerts("expiring");
        alerts.wait_for("expiring", "firing");

        wait_until(end);
        eventually("the rule is gone", || host.rules_named("vendor").is_empty());
        host.sync().settled();
        ending.iter().for_each(|connection| connection.assert_cut());
        staying.iter().for_each(|connection| connection.echo().unwrap());
        alerts.wait_for("expiring", "resolved");
        host.fwagent("log").says("vendor has reached its end");
    });
}

#[test]
fn an_end_or_an_earlier_one_waits_and_a_later_one_applies() {
    scenario(|host| {
        host.deploy(Source::closed().allow("vendor", "port: 8443"));
        for end in [FURTHER, FAR] {
            host.commit(vendor(end));
            let report = host.sync();
            let closes = report.staged().closes.as_ref().unwrap();
            assert!(closes.starts_with(&format!("inbound tcp 8443 after {end}")), "{closes}");
            host.approve(&report);
            host.assert_open(&[inbound(8443)]);
        }
        host.commit(vendor(FURTHER));
        host.sync().settled();
        host.fwagent("rules").says(&format!("until {FURTHER}"));
        host.commit(Source::closed().allow("vendor", "port: 8443"));
        host.sync().settled();
        host.fwagent("rules").never_says("until");
    });
}

#[test]
fn an_end_that_nobody_approves_closes_nothing_and_keeps_its_id() {
    scenario(|host| {
        host.deploy(Source::closed().allow("vendor", "port: 8443"));
        let end = soon();
        host.commit(vendor(end));
        let id = host.sync().item_id("vendor");
        wait_until(end);
        assert_eq!(host.sync().item_id("vendor"), id);
        host.assert_open(&[inbound(8443)]);
        host.approve_item(&id);
        host.assert_closed(&[inbound(8443)]);
        host.sync().settled();
    });
}

#[test]
fn a_rule_that_ends_does_not_cover_a_permanent_one() {
    scenario(|host| {
        host.deploy(vendor(FAR).allow("always", "port: 8443"));
        host.commit(vendor(FAR));
        let report = host.sync().waits(&["remove"]);
        assert_eq!(report.item("always").closes, Some(format!("inbound tcp 8443 after {FAR}")));
    });
}

#[test]
fn a_deny_that_would_last_longer_waits() {
    scenario(|host| {
        let ban = |end| {
            Source::open()
                .rule("ban", &format!("action: deny, match: {{ port: 80 }}, expires: {end}"))
        };
        host.deploy(ban(FAR));
        host.commit(ban(FURTHER));
        let closes = host.sync().staged().closes.clone();
        assert_eq!(closes, Some(format!("inbound tcp 80 after {FAR} until {FURTHER}")));
    });
}

#[test]
fn emergency_rules_for_a_while_end_by_themselves() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.assert_open(&[inbound(80)]);
        let seconds = soon().duration_since(Timestamp::now()).as_secs() + 1;
        host.fwagent(&format!("allow --port 8443 --for {seconds}s")).exits(0).says("until");
        host.fwagent(&format!("block --port 80 --for {seconds}s")).exits(0).says("until");
        host.assert_open(&[inbound(8443)]);
        host.assert_closed(&[inbound(80)]);
        host.fwagent("adopt").says("expires: ");

        eventually("the block ends", || host.reaches(inbound(80)));
        host.assert_closed(&[inbound(8443)]);
        host.sync().settled();
        let rules: Value = host.fwagent("rules --json").json();
        assert!(!rules.to_string().contains("8443"), "{rules}");
    });
}

#[test]
fn a_sync_that_fails_still_tells_of_the_rule_that_it_took_out_and_the_connection_that_it_left() {
    scenario(|host| {
        let branch = |source: Source| source.allow("branch", "port: 8443, ipsec: true");
        host.deploy(branch(Source::closed()));
        let end = soon();
        host.deploy(branch(vendor(end)));
        let _open = host.connect(inbound(8443));
        host.commit("junk");
        wait_until(end);
        let sync = host.fwagent("sync").exits(1).never_says("Nothing was changed");
        sync.says("Ended: vendor.").says("Did not reset 2 open connections");
    });
}
