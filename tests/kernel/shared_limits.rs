//! More senders on a limit that all share can use it up, so letting them in waits.

use crate::harness::*;

fn limited(senders: &str, per: &str) -> Source {
    Source::closed().rule(
        "web",
        &format!("match: {{ port: 80, from: [{senders}] }}, limit: {{ rate: 4/hour{per} }}"),
    )
}

/// After `change`, the stranger still gets nowhere, and so takes nothing from the client.
fn assert_waits(host: &Host, before: Source, change: Source) {
    host.assert_open(&[inbound(80).from(STRANGER)]);
    host.deploy(before);
    host.commit(change);
    let report = host.sync().waits(&["restrict"]);
    report.item("would share a limit");

    host.assert_closed(&[inbound(80).from(STRANGER); 3]);
    host.assert_open(&[inbound(80)]);
    host.approve(&report);
    host.assert_open(&[inbound(80).from(STRANGER)]);
}

#[test]
fn g2_widening_a_rule_with_a_shared_limit_waits() {
    scenario(|host| {
        assert_waits(
            host,
            limited(&CLIENT.to_string(), ""),
            limited(&format!("{CLIENT}, {STRANGER}"), ""),
        );
    });
}

#[test]
fn g2_a_new_member_of_its_set_waits() {
    scenario(|host| {
        let with = |members: &[Address]| limited("users", "").set("users", members);
        assert_waits(host, with(&[CLIENT]), with(&[CLIENT, STRANGER]));
    });
}

#[test]
fn g2_a_new_exception_to_a_deny_ahead_of_it_waits() {
    scenario(|host| {
        let with = |friends: &[Address]| {
            let source = limited(&format!("{CLIENT}, {STRANGER}"), "").set("friends", friends);
            source.rule("ban", "action: deny, match: { port: 80 }, except: { from: friends }")
        };
        assert_waits(host, with(&[CLIENT]), with(&[CLIENT, STRANGER]));
    });
}

#[test]
fn what_takes_nothing_from_a_limits_users_applies() {
    scenario(|host| {
        let (client, both) = (CLIENT.to_string(), format!("{CLIENT}, {STRANGER}"));
        let own_limit = format!("match: {{ port: 80, from: [{both}] }}, limit: {{ rate: 1/hour }}");
        for (before, after) in [
            (limited(&client, ", per: source"), limited(&both, ", per: source")),
            (limited(&client, ""), limited(&both, ", per: source")),
            (limited(&client, ""), limited(&client, "").rule("others", &own_limit)),
            (
                limited(&client, ""),
                limited(&both, "").allow("client", &format!("port: 80, from: [{client}]")),
            ),
        ] {
            host.deploy(before);
            host.commit(after);
            assert!(host.sync().settled().changed);
        }
    });
}

/// A limit that all share, and a rule called `name` for the stranger alone.
fn beside_the_strangers_rule(name: &str, limit: &str) -> Source {
    Source::closed()
        .rule("m", "match: { port: 80 }, limit: { rate: 4/hour }")
        .rule(name, &format!("match: {{ port: 80, from: [{STRANGER}] }}{limit}"))
}

#[test]
fn g2_what_a_rule_allows_freely_uses_up_no_limit_whatever_its_name() {
    scenario(|host| {
        host.deploy(beside_the_strangers_rule("a", ""));
        host.commit(beside_the_strangers_rule("z", ""));
        assert!(host.sync().settled().changed);

        host.assert_open(&[inbound(80).from(STRANGER); 5]);
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn g2_a_new_name_that_sends_a_rules_senders_to_another_limit_first_waits() {
    scenario(|host| {
        for own in [", limit: { rate: 100/hour }", ", limit: { rate: 100/hour, per: source }"] {
            host.deploy(beside_the_strangers_rule("a", own));
            host.commit(beside_the_strangers_rule("z", own).allow("other", "port: 81"));
            let report = host.sync().waits(&["restrict"]);
            report.item("would share a limit");

            host.assert_open(&[inbound(80).from(STRANGER); 5]);
            host.assert_open(&[inbound(80), inbound(81)]);
        }
    });
}

#[test]
fn a_new_name_that_takes_senders_off_a_shared_limit_applies() {
    scenario(|host| {
        let own = ", limit: { rate: 100/hour }";
        host.deploy(beside_the_strangers_rule("z", own));
        host.commit(beside_the_strangers_rule("a", own));
        assert!(host.sync().settled().changed);
    });
}
