//! G12: whatever a plan closes or opens is in its description.

use crate::harness::*;

const NO_EFFECT: &str = "Changes no verdict";

#[test]
fn g12_removals_that_cover_each_other_say_what_they_close_together() {
    scenario(|host| {
        host.deploy(Source::closed().allow("db", "port: 5432").allow("postgres", "port: 5432"));
        host.commit(Source::closed());
        let report = host.sync().waits(&["remove", "remove"]);
        assert_eq!(report.staged().closes.as_deref(), Some("inbound tcp 5432"));
        for item in report.items() {
            assert_eq!((&item.closes, &item.closes_together), (&None, &report.staged().closes));
        }
        let diff = "diff HEAD~ HEAD --repo repo";
        for command in ["status", "plan", "sync", diff, &format!("{diff} --markdown")] {
            host.fwagent(command)
                .says("as a whole: Closes inbound tcp 5432.")
                .says("Together with other items, closes inbound tcp 5432.")
                .never_says(NO_EFFECT);
        }

        let _open = host.connect(inbound(5432));
        write("typing", r#"echo n | script -qec "$*" /dev/null"#);
        let question = host.fwagent_under("sh typing", &format!("approve {}", report.plan_id()));
        question.exits(1).says("as a whole: Closes inbound tcp 5432.").says("[y/N]");

        host.approve_item(&report.item_id("db"));
        host.assert_open(&[inbound(5432)]);
        let report = host.sync();
        assert_eq!(report.item("postgres").closes.as_deref(), Some("inbound tcp 5432"));
        host.approve(&report);
        host.assert_closed(&[inbound(5432)]);
    });
}

#[test]
fn g12_denies_that_cover_each_other_say_what_they_open_together() {
    scenario(|host| {
        host.deploy(Source::open().deny("mail", "port: 25").deny("smtp", "port: 25"));
        host.commit(Source::open());
        let report = host.sync();
        assert_eq!(report.staged().opens.as_deref(), Some("inbound tcp 25"));
        assert_eq!(report.item("mail").opens_together, report.staged().opens);
        host.fwagent("status").never_says(NO_EFFECT);
        host.approve(&report);
        host.assert_open(&[inbound(25)]);
    });
}

#[test]
fn g12_giving_up_a_pin_says_what_it_closes_with_the_plan() {
    scenario(|host| {
        host.pin(&[22, 81]);
        host.deploy(Source::closed().allow_each([81]));
        host.pin(&[22]);
        host.commit(Source::closed());
        let report = host.sync().waits(&["remove", "unpin"]);
        assert_eq!(report.staged().closes, None);
        assert_eq!(report.item("pin-81").closes_together.as_deref(), Some("inbound tcp 81"));
    });
}

#[test]
fn g12_a_closed_default_says_that_it_drops_invalid_packets_of_allowed_flows() {
    scenario(|host| {
        host.deploy(Source::open().allow_each([80]));
        // The default can be approved while the removal of the allow still waits.
        host.commit(Source::closed());
        let drops = host.sync().item("default inbound").drops.clone();
        assert_eq!(drops.as_deref(), Some("inbound invalid tcp 80"));

        host.commit(Source::closed().allow_each([80]));
        let report = host.sync();
        assert_eq!(report.item("default inbound").drops.as_deref(), Some("inbound invalid tcp 80"));
        host.approve(&report);

        host.commit(Source::open().allow_each([80]));
        let passes = host.sync().item("default inbound").passes.clone();
        assert_eq!(passes.as_deref(), Some("inbound invalid tcp 80"));
    });
}

#[test]
fn g12_a_hand_rule_for_packets_that_open_no_connection_says_so() {
    scenario(|host| {
        host.deploy(Source::closed());
        for (port, state) in [(81, "invalid"), (82, "untracked"), (83, "established")] {
            let rule = format!("tcp dport {port} ct state {state} accept");
            host.nft(&format!("insert rule inet fwagent hook_input {rule}"));
        }
        host.add_by_hand("input tcp dport 84 tcp flags ack accept");
        let report = host.sync();
        let drops = |port| report.item(port).drops.clone().unwrap_or_default();
        assert_eq!(drops("81"), "inbound invalid tcp 81");
        assert_eq!(drops("82"), "inbound untracked tcp 82");
        assert_eq!(drops("83"), "", "the baseline accepts these anyway");
        assert!(drops("84").contains("tcp 84, with unusual TCP flags"), "{}", drops("84"));
    });
}

#[test]
fn g12_an_item_that_only_crowds_a_limit_says_so() {
    scenario(|host| {
        let limited = |from: &str, rate| {
            format!("match: {{ port: 80{from} }}, limit: {{ rate: {rate}/minute }}")
        };
        let office = limited(&format!(", from: [{OFFICE}]"), 50);
        let shared = Source::closed().rule("m", &limited("", 50));
        host.deploy(shared.rule("a", &office));
        host.commit(shared.rule("z", &office));
        host.sync().waits(&["restrict"]);
        host.fwagent("status").says("use up a shared limit").never_says(NO_EFFECT);
    });
}

#[test]
fn g12_published_traffic_is_named_beside_forwarded_traffic() {
    scenario(|host| {
        let closed = Source::with_defaults("forward: deny, published: deny");
        let routed = closed.allow("routed", "direction: forward, port: 81");
        host.deploy(routed.allow("container", "direction: published, port: 82"));
        host.commit(closed);
        let closes = host.sync().staged().closes.clone();
        assert_eq!(closes.as_deref(), Some("published tcp 82; forward tcp 81"));
    });
}

#[test]
fn g12_what_a_limited_rule_still_admits_is_closed_only_beyond_that_limit() {
    scenario(|host| {
        let anyone =
            Source::closed().rule("anyone", "match: { port: 81 }, limit: { rate: 500/second }");
        host.deploy(anyone.allow("trusted", "port: [81, 82]"));
        host.assert_open(&[inbound(81), inbound(82)]);
        host.commit(&anyone);
        let report = host.sync();
        let expected = "inbound tcp 81, beyond a limit; inbound tcp 82";
        assert_eq!(report.item("trusted").closes.as_deref(), Some(expected));
        host.approve(&report);
        host.assert_open(&[inbound(81)]);
        host.assert_closed(&[inbound(82)]);
    });
}

#[test]
fn g12_a_hand_rule_is_described_without_a_member_that_only_waits() {
    scenario(|host| {
        let with = |members: &[&str]| {
            Source::closed().set("staff", members).allow("staff", "port: 81, from: staff")
        };
        host.deploy(with(&["10.0.0.1"]));
        host.add_by_hand("input ip saddr @staff_v4 tcp dport 9000 accept");
        host.commit(with(&["10.0.0.1", "10.0.0.9"]));
        host.fwagent("sync").exits(3).says("allow inbound tcp 9000 from 10.0.0.1 (set staff_v4)");
        assert!(!host.list("set inet fwagent staff_v4").contains("10.0.0.9"));
    });
}

#[test]
fn g12_a_member_that_goes_in_several_parts_is_said_to() {
    scenario(|host| {
        let with = |member| Source::closed().set("lan", &[member]).allow("lan", "from: lan");
        host.deploy(with("10.0.0.0/24"));
        host.commit(with("10.0.0.7"));
        host.fwagent("sync").exits(3).says("parts of 1 member of set lan: 10.0.0.0-10.0.0.6, ");
    });
}
