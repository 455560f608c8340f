//! Alerts are sent when they start and when they end.

use std::fs;

use super::*;

#[test]
fn each_alert_is_sent_once_when_it_starts_and_once_when_it_ends() {
    scenario(|host| {
        let many = Source::closed().allow_each(80..87);
        host.deploy(&many);
        let alerts = host.record_alerts();
        let _daemon = run_with(host, &many);
        let starts_and_ends = |kinds: &[&str], start: &dyn Fn(), end: &dyn Fn()| {
            start();
            kinds.iter().for_each(|kind| drop(alerts.wait_for(kind, "firing")));
            // Further passes must not send it again.
            host.fwagent("sync");
            host.fwagent("sync");
            end();
            for kind in kinds {
                alerts.wait_for(kind, "resolved");
                assert_eq!(alerts.states(kind), ["firing", "resolved"], "{kind}");
            }
        };

        let revert = || host.commit(&many);
        let prune = || host.commit(Source::closed());
        starts_and_ends(&["approval-pending", "prune-threshold"], &prune, &revert);
        starts_and_ends(&["source-error"], &|| host.commit("rules: ["), &revert);

        let edit = || host.add_by_hand("input tcp dport 9000 accept comment mine");
        starts_and_ends(&["drift"], &edit, &|| host.delete_rules_named("mine"));

        let bad_file = || host.drop_approval("bad.yaml", "plan: [");
        let tidy_up = || fs::remove_file(format!("{APPROVALS}/bad.yaml")).unwrap();
        starts_and_ends(&["approval-rejected"], &bad_file, &tidy_up);

        let command = |line| drop(host.fwagent(line).exits(0));
        starts_and_ends(&["held"], &|| command("hold"), &|| command("resume"));
    });
}

#[test]
fn the_threshold_alert_goes_out_even_when_an_approval_is_already_there() {
    scenario(|host| {
        let many = Source::closed().allow_each(1000..1040);
        let fewer = Source::closed().allow_each(1000..1034);
        host.deploy(&many);
        host.commit(&fewer);
        host.drop_approval(
            "early.yaml",
            format!("plan: {}\nmax_removals: 6", host.plan().plan_id()),
        );
        host.commit(&many);
        let alerts = host.record_alerts();
        let _daemon = run_with(host, &many);

        host.commit(&fewer);
        alerts.wait_for("rule-count-drop", "firing");
        let kinds = Vec::from_iter(alerts.all().into_iter().map(|alert| alert["kind"].clone()));
        let position = |kind: &str| kinds.iter().position(|sent| sent == kind).expect(kind);
        assert!(position("prune-threshold") < position("rule-count-drop"));
    });
}

#[test]
fn a_webhook_that_fails_twice_still_gets_the_alert() {
    scenario(|host| {
        host.deploy(with_web());
        let webhook = Webhook::start(&host.network.outside, 2);
        host.configure("alerts.webhook", &*webhook.url);
        let _daemon = host.start_daemon();

        host.fwagent("hold").exits(0);
        eventually("the webhook succeeds", || !webhook.answered(200).is_empty());
        let alert = &webhook.answered(200)[0];
        assert_eq!(webhook.answered(503), [alert.clone(), alert.clone()]);
        assert_eq!([&alert["host"], &alert["kind"], &alert["state"]], ["web-03", "held", "firing"]);
        assert!(["text", "message", "time"].iter().all(|key| alert[key].is_string()));
    });
}

/// Keeps dialling port 22 until the daemon reports it, then lifts the block.
fn reports_a_blocked_pin(host: &Host, block: impl Fn(), lift: impl Fn()) {
    host.deploy(with_web());
    let alerts = host.record_alerts();
    let _daemon = run_with(host, &with_web());
    host.assert_open(&[inbound(22)]);

    block();
    eventually("pin-blocked fires", || {
        !host.reaches(inbound(22)) && alerts.states("pin-blocked") == ["firing"]
    });
    host.fwagent("status").exits(3).says("management-access");

    lift();
    eventually("pin-blocked ends", || {
        host.reaches(inbound(22)) && alerts.states("pin-blocked") == ["firing", "resolved"]
    });
}

#[test]
fn a_drop_in_another_table_raises_pin_blocked() {
    scenario(|host| {
        let block = || host.add_foreign_chain("filter hook input priority 50", "tcp dport 22 drop");
        reports_a_blocked_pin(host, block, || host.nft("delete table inet other"));
    });
}

#[test]
fn a_drop_in_iptables_legacy_raises_pin_blocked() {
    scenario(|host| {
        let legacy = |action| {
            for tool in ["iptables-legacy", "ip6tables-legacy"] {
                host.run(&format!("{tool} {action} INPUT -p tcp --dport 22 -j DROP")).exits(0);
            }
        };
        reports_a_blocked_pin(host, || legacy("-A"), || legacy("-D"));
    });
}

#[test]
fn a_ban_on_one_address_does_not_raise_pin_blocked() {
    scenario(|host| {
        let banned = inbound(22).from(STRANGER).over(Family::V4);
        host.assert_open(&[banned]);
        let alerts = host.record_alerts();
        let _daemon = run_with(host, &with_web());
        host.nft(&format!(
            "table inet f2b-table {{
                set addr-set-sshd {{ type ipv4_addr; elements = {{ {} }}; }}
                chain f2b-chain {{
                    type filter hook input priority -1
                    tcp dport 22 ip saddr @addr-set-sshd reject
                }}
            }}",
            STRANGER.v4
        ));

        for _ in 0..3 {
            (0..10).for_each(|_| host.assert_refused(&[banned]));
            host.assert_open(&[inbound(22)]);
            wait_for_a_pass(host);
        }
        assert!(alerts.states("pin-blocked").is_empty());
        assert!(host.status().alert("pin-blocked").is_none());
    });
}
