//! G1 to G4, G6 and G11: what may happen unattended, and what an approval covers.

use crate::harness::*;

#[test]
fn g1_rules_added_by_hand_outlive_any_number_of_syncs() {
    scenario(|host| {
        let emergency = [outbound(5432), inbound(9000), inbound(9001).udp()];
        host.assert_open(&emergency);
        host.deploy(Source::sealed());
        host.assert_closed(&emergency);

        host.add_by_hand("output tcp dport 5432 accept");
        host.add_by_hand("input tcp dport 9000 accept");
        host.add_by_hand("input udp dport 9001 accept");
        for port in 80..83 {
            host.commit(Source::sealed().allow_each(80..=port));
            host.sync().waits(&["drift"; 3]).alerts("drift");
            host.assert_open(&emergency);
        }

        host.approve(&host.status());
        host.assert_closed(&emergency);
    });
}

#[test]
fn g1_no_rule_member_or_pin_goes_without_approval() {
    scenario(|host| {
        let source = Source::closed().set("staff", &[CLIENT, OFFICE]);
        let source = source.allow("db", "port: 5432, from: staff").allow("web", "port: 80");
        host.deploy(&source);
        let before = host.contents();

        host.commit(source.without("web").set("staff", &[OFFICE]));
        host.pin(&[22]);
        let report = host.sync();

        assert!(report.removed.is_empty());
        assert!(report.items().iter().any(|item| item.kind == "unpin"));
        host.assert_open(&[inbound(80), inbound(5432), inbound(8080)]);
        let kept = |block: &&String| block.contains("staff") || block.contains("\"web\"");
        assert!(before.iter().filter(kept).all(|block| host.contents().contains(block)));
    });
}

#[test]
fn g1_a_hand_rule_is_not_taken_for_ours_by_its_comment() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.add_by_hand("input tcp dport 9000 counter accept comment \"web\"");

        host.sync().waits(&["drift"]);
        host.assert_open(&[inbound(80), inbound(9000)]);
    });
}

#[test]
fn g1_a_member_added_by_hand_stays_in_our_set() {
    scenario(|host| {
        let source = Source::closed().allow("db", "port: 5432, from: staff");
        host.deploy(source.set("staff", &[OFFICE]));
        host.nft(&format!("add element inet fwagent staff_v4 {{ {} }}", STRANGER.v4));
        host.nft(&format!("add element inet fwagent staff_v6 {{ {} }}", STRANGER.v6));

        host.commit(source.set("staff", &[OFFICE, CLIENT]));
        let report = host.sync().alerts("drift");
        host.assert_open(&[inbound(5432), inbound(5432).from(STRANGER)]);

        host.approve(&report);
        host.assert_closed(&[inbound(5432).from(STRANGER)]);
    });
}

#[test]
fn g2_a_deny_waits_if_it_cuts_only_what_a_hand_rule_allows() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.add_by_hand("input tcp dport 9000 accept");

        host.commit(Source::closed().deny("high-ports", "port: 8900-9100"));
        let report = host.sync().waits(&["drift", "restrict"]);
        host.assert_open(&[inbound(9000)]);

        host.approve_item(&report.item_id("high-ports"));
        host.assert_closed(&[inbound(9000)]);
    });
}

#[test]
fn g2_a_new_member_of_a_block_list_waits() {
    scenario(|host| {
        let source = Source::closed().allow("web", "port: 80").deny("block", "from: abusers");
        host.deploy(source.set("abusers", &[STRANGER]));

        host.commit(source.set("abusers", &[STRANGER, OFFICE]));
        let report = host.sync();
        assert!(report.items().iter().all(|item| item.kind == "restrict"));
        host.assert_open(&[inbound(80).from(OFFICE)]);

        host.approve(&report);
        host.assert_closed(&[inbound(80).from(OFFICE)]);
    });
}

#[test]
fn g2_a_new_exception_to_an_allow_waits() {
    scenario(|host| {
        let source = Source::closed().rule("web", "match: { port: 80 }, except: { from: banned }");
        host.deploy(source.set("banned", &[STRANGER]));

        host.commit(source.set("banned", &[STRANGER, OFFICE]));
        let report = host.sync();
        host.assert_open(&[inbound(80).from(OFFICE)]);

        host.approve(&report);
        host.assert_closed(&[inbound(80).from(OFFICE)]);
    });
}

#[test]
fn g1_a_rule_gives_way_to_another_version_only_once_it_matches_nothing_more() {
    scenario(|host| {
        let web = |matching: &str| {
            let rule = format!("match: {{ {matching} }}, except: {{ from: banned }}");
            Source::closed().rule("web", &rule)
        };
        host.deploy(web(&format!("port: 80, from: [{OFFICE}]")).set("banned", &[STRANGER]));

        // The ban would leave the old version with nobody to match, but it waits.
        let moved = web(&format!("port: 81, from: [{CLIENT}]"));
        host.commit(moved.set("banned", &[STRANGER, OFFICE]));
        let report = host.sync().waits(&["remove", "restrict"]);
        host.assert_open(&[inbound(80).from(OFFICE), inbound(81)]);

        host.approve_item(&report.item_id("into set banned"));
        host.sync().settled();
        host.assert_closed(&[inbound(80).from(OFFICE)]);
        assert!(!host.list("table inet fwagent").contains("dport 80 "));
    });
}

#[test]
fn g1_a_rule_that_matches_nothing_waits_if_the_source_drops_it() {
    scenario(|host| {
        let source = Source::closed().allow("api", "port: 81").set("staff", &[""; 0]);
        host.deploy(source.allow("web", "port: 80, from: staff"));

        host.commit(source);
        host.assert_untouched(|| host.sync().waits(&["remove"]));
    });
}

#[test]
fn g2_a_deny_waits_when_its_effect_cannot_be_worked_out() {
    scenario(|host| {
        host.deploy(Source::closed());
        // Lets in everything, by way of expressions that no analysis follows.
        host.add_by_hand("input numgen inc mod 2 vmap { 0 : accept, 1 : accept }");

        host.commit(Source::closed().deny("no-telnet", "port: 23"));
        host.sync().waits(&["drift", "restrict"]);
        host.assert_open(&[inbound(23)]);
    });
}

#[test]
fn g3_an_allow_waits_with_the_deny_that_narrows_it() {
    scenario(|host| {
        let (web, admin) = (inbound(80).from(STRANGER), inbound(8443).from(STRANGER));
        host.assert_open(&[web, admin, inbound(8443)]);
        let source = Source::closed().allow("web", "port: 80");
        host.deploy(&source);

        host.commit(
            source.deny("block", &format!("from: [{STRANGER}]")).allow("admin", "port: 8443"),
        );
        let report = host.sync().waits(&["restrict"]);
        host.assert_open(&[web]);
        host.assert_closed(&[admin]);

        host.approve_item(&report.items()[0].id);
        host.assert_open(&[inbound(8443)]);
        host.assert_closed(&[web, admin]);
    });
}

#[test]
fn g3_a_new_member_waits_for_the_departing_rule_that_would_use_it() {
    scenario(|host| {
        host.assert_open(&[inbound(8443)]);
        let source = Source::closed().set("staff", &[OFFICE]);
        let source = source.allow("wiki", "port: 80, from: staff");
        host.deploy(source.allow("admin", "port: 8443, from: staff"));

        host.commit(source.set("staff", &[OFFICE, CLIENT]));
        let report = host.sync().waits(&["remove"]);
        host.assert_closed(&[inbound(8443)]);

        host.approve(&report);
        host.assert_open(&[inbound(80)]);
        host.assert_closed(&[inbound(8443)]);
    });
}

#[test]
fn g3_no_single_item_opens_what_both_old_and_new_source_close() {
    scenario(|host| {
        let banned = inbound(80).from(STRANGER);
        host.assert_open(&[banned]);
        let old = Source::closed().allow("web", "port: 80");
        let old = old.deny("block", &format!("from: [{STRANGER}]"));
        host.deploy(&old);

        // The deny goes, and so does the allow that it guarded.
        host.commit(Source::closed());
        for index in 0..host.sync().items().len() {
            host.approve_item(&host.sync().items()[index].id);
            host.assert_closed(&[banned]);
            host.fwagent("rollback").exits(0);
            host.fwagent("resume").exits(0);
        }
        assert!(host.sync().staged.is_some());
    });
}

#[test]
fn g4_an_approved_source_that_denies_everything_leaves_the_pins_open() {
    scenario(|host| {
        host.assert_open(&[inbound(80)]);
        let source = Source::sealed().deny("no-ssh", "port: 22");
        let source = source.deny("nobody", "from: [0.0.0.0/0, \"::/0\"]");
        host.commit(source.deny("no-replies", "direction: outbound, source_port: [22, 8080]"));
        host.fwagent("plan").exits(3).says("no-ssh").says("management-access");

        host.approve(&host.sync());
        host.assert_open(&[inbound(22), inbound(8080), inbound(22).from(STRANGER)]);
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn g4_approving_a_plan_does_not_remove_a_pin() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.commit(Source::closed());
        host.configure(
            "reconcile.protect",
            json!([{ "name": "health-check", "match": { "port": 8080 } }]),
        );

        host.approve(&host.sync().waits(&["remove", "unpin"]));
        host.sync().waits(&["unpin"]);
        host.assert_open(&[inbound(22)]);
    });
}

#[test]
fn g4_a_rollback_keeps_a_pin_that_is_newer_than_the_snapshot() {
    scenario(|host| {
        host.assert_open(&[inbound(80), inbound(2222)]);
        host.deploy(Source::closed());
        host.assert_closed(&[inbound(2222)]);
        host.configure(
            "reconcile.protect",
            json!([{ "name": "new-ssh", "match": { "port": 2222 } }]),
        );
        host.commit(Source::closed().allow("web", "port: 80"));
        host.sync();

        host.fwagent("rollback --exact").exits(0);
        host.assert_closed(&[inbound(80)]);
        host.assert_open(&[inbound(2222)]);
    });
}

#[test]
fn g6_an_item_approval_removes_that_item_only() {
    scenario(|host| {
        host.assert_open(&[inbound(81)]);
        host.deploy(Source::closed().allow_each(80..=82));
        host.commit(Source::closed());

        host.approve_item(&host.sync().item_id("port-81"));
        host.sync().waits(&["remove"; 2]);
        host.assert_open(&[inbound(80), inbound(82)]);
        host.assert_closed(&[inbound(81)]);
    });
}

#[test]
fn g6_a_plan_approval_does_not_cover_a_plan_that_grew() {
    scenario(|host| {
        host.deploy(Source::closed().allow_each(80..=81));
        host.commit(Source::closed().allow_each([81]));
        let reviewed = host.sync().plan_id();

        host.commit(Source::closed());
        host.drop_approval("change.yaml", format!("plan: {reviewed}"));
        host.sync().waits(&["remove"; 2]);
        host.fwagent(&format!("approve {reviewed}")).exits(1);
        host.assert_open(&[inbound(80), inbound(81)]);
    });
}

#[test]
fn g6_an_old_approval_does_not_approve_the_same_removal_again() {
    scenario(|host| {
        let with_web = Source::closed().allow("web", "port: 80");
        host.deploy(&with_web);
        host.commit(Source::closed());
        let plan = host.sync().plan_id();
        host.drop_approval("change.yaml", format!("plan: {plan}"));
        host.sync().settled();

        host.deploy(&with_web);
        host.commit(Source::closed());
        assert_eq!(host.sync().plan_id(), plan);

        // Config management writes it again, renames it and adds a comment.
        host.drop_approval("change.yaml", format!("plan: {plan}"));
        host.drop_approval("renamed.yaml", format!("# managed\nplan: \"{plan}\"\n"));
        host.sync().waits(&["remove"]);
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn g11_success_is_never_plain_while_something_waits_has_drifted_or_is_held() {
    scenario(|host| {
        let both_report = |code, text| {
            host.fwagent("sync").exits(code).says(text);
            host.fwagent("status").exits(code).says(text);
        };
        host.deploy(Source::closed().allow("web", "port: 80"));
        both_report(0, "web-03");

        host.commit(Source::closed());
        both_report(3, "waiting for approval");
        host.approve(&host.status());
        both_report(0, "web-03");

        host.add_by_hand("input tcp dport 9000 accept");
        both_report(3, "added by hand");
        host.approve(&host.status());
        both_report(0, "web-03");

        host.fwagent("hold").exits(0);
        both_report(3, "held");
    });
}

#[test]
fn g11_status_sees_drift_that_no_sync_has_seen() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.add_by_hand("input tcp dport 9000 accept");
        host.assert_untouched(|| host.status().waits(&["drift"]).alerts("drift"));
    });
}

#[test]
fn g11_status_does_not_report_success_when_the_firewall_is_gone() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.nft("flush ruleset");
        let status = host.fwagent("status --json").exits(3);
        status.json::<Report>().alerts("drift");
    });
}
