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

/// A limit on nearly every port, and a rule without one for `ports`.
fn beside_a_wide_limit(ports: &str) -> Source {
    Source::closed()
        .rule("rest", "match: { port: 1-9999 }, limit: { rate: 4/hour }")
        .allow("web", &format!("port: [{ports}]"))
}

fn assert_web_is_free(host: &Host) {
    host.assert_open(&[inbound(443); 5]);
    host.assert_open(&[inbound(9000)]);
}

#[test]
fn g2_a_wider_rule_stays_ahead_of_a_limit_beside_hand_rules() {
    scenario(|host| {
        host.deploy(beside_a_wide_limit("443"));
        host.fwagent(&format!("block --from {}", STRANGER.v4)).exits(0);
        host.add_by_hand("input tcp dport 12345 accept");
        host.commit(beside_a_wide_limit("443, 10443"));
        host.sync().waits(&["drift"]);
        host.assert_open(&[inbound(10443)]);
        assert_web_is_free(host);
    });
}

#[test]
fn g2_a_wider_rule_waits_if_a_hand_drop_puts_it_behind_a_limit() {
    scenario(|host| {
        host.deploy(beside_a_wide_limit("443"));
        host.add_by_hand(&format!("input ip saddr {} drop", STRANGER.v4));
        host.commit(beside_a_wide_limit("443, 10443").allow("other", "port: 10080"));
        host.sync().waits(&["drift", "restrict"]).item("would share a limit");
        host.assert_open(&[inbound(10080)]);
        assert_web_is_free(host);
    });
}

#[test]
fn a_new_rule_goes_ahead_of_a_limit_beside_an_emergency_allow() {
    scenario(|host| {
        host.deploy(
            Source::closed().rule("rest", "match: { port: 1-9999 }, limit: { rate: 4/hour }"),
        );
        host.fwagent("allow --port 12345").exits(0);
        host.commit(beside_a_wide_limit("443"));
        host.sync().waits(&["drift"]);
        assert_web_is_free(host);
    });
}

#[test]
fn g2_a_harmful_new_name_waits_beside_an_emergency_allow_too() {
    scenario(|host| {
        let own = ", limit: { rate: 100/hour }";
        host.deploy(beside_the_strangers_rule("a", own));
        host.fwagent("allow --port 12345").exits(0);
        host.commit(beside_the_strangers_rule("z", own));
        host.sync().waits(&["drift", "restrict"]).item("would share a limit");
    });
}

#[test]
fn g2_an_unrelated_rule_leaves_the_order_of_limits_alone() {
    scenario(|host| {
        let named = |name| beside_the_strangers_rule(name, ", limit: { rate: 100/hour }");
        host.deploy(named("a"));
        let second = &host.rules_named("m")[0];
        let (chain, handle) = (second["chain"].as_str().unwrap(), &second["handle"]);
        host.nft(&format!("insert rule inet fwagent {chain} handle {handle} counter comment mine"));
        host.commit(named("z"));
        host.sync().waits(&["drift"]);
        host.delete_rules_named("mine");

        let own_limit = "match: { port: 82 }, limit: { rate: 9/hour }";
        host.commit(named("z").allow("other", "port: 81").rule("another", own_limit));
        host.sync().settled();
        host.assert_open(&[inbound(80).from(STRANGER); 5]);
        host.assert_open(&[inbound(80), inbound(81)]);
    });
}

#[test]
fn g2_a_wider_limit_waits_though_another_rule_spares_it_the_newcomers_for_now() {
    scenario(|host| {
        let limit_on = |ports| {
            let keys = format!("match: {{ port: [{ports}] }}, limit: {{ rate: 4/hour }}");
            Source::closed().rule("rest", &keys)
        };
        host.deploy(limit_on("9000").allow("web", "port: 443"));
        host.commit(limit_on("9000, 443"));
        host.sync().waits(&["remove", "restrict"]).item("would share a limit");
    });
}

#[test]
fn g2_a_hand_allow_that_spares_a_limit_is_not_adopted_unseen_and_holds_up_nothing() {
    scenario(|host| {
        host.deploy(
            Source::closed().rule("rest", "match: { port: 1-9999 }, limit: { rate: 4/hour }"),
        );
        host.add_by_hand("input tcp dport 12345 accept");
        host.commit(beside_a_wide_limit("443"));
        host.sync();
        host.fwagent("allow --port 443").exits(0);

        host.commit(beside_a_wide_limit("443").allow("other", "port: 10080"));
        host.sync().waits(&["drift", "restrict"]).item("would share a limit");
        host.assert_open(&[inbound(10080)]);
        assert_web_is_free(host);
    });
}

#[test]
fn a_wider_rule_keeps_its_place_if_that_passes_no_hand_drop() {
    scenario(|host| {
        host.deploy(beside_a_wide_limit("443"));
        host.add_by_hand("input tcp dport 12345 accept");
        host.add_by_hand(&format!("output ip daddr {} drop", STRANGER.v4));
        host.nft(&format!("insert rule inet fwagent input ip saddr {} drop", OFFICE.v4));
        host.commit(beside_a_wide_limit("443, 10443"));
        assert!(host.sync().items().iter().all(|item| item.kind == "drift"));
        host.assert_open(&[inbound(10443)]);
        assert_web_is_free(host);
    });
}

#[test]
fn a_new_rule_does_not_pass_a_hand_drop_in_another_rules_own_chain() {
    scenario(|host| {
        let stranger = [inbound(443).from(STRANGER).over(Family::V4)];
        host.deploy(
            Source::closed().rule("rest", "match: { port: 1-9999 }, limit: { rate: 4/hour }"),
        );
        host.assert_open(&stranger);
        let rules = host.rules_named("rest");
        let own =
            rules.iter().filter_map(|rule| rule["chain"].as_str()).find(|name| *name != "input");
        host.nft(&format!(
            "insert rule inet fwagent {} ip saddr {} drop",
            own.unwrap(),
            STRANGER.v4
        ));

        host.commit(beside_a_wide_limit("443"));
        host.sync().waits(&["drift"]);
        host.assert_closed(&stranger);
    });
}
