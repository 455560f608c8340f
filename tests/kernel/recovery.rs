//! Two things go wrong at once, and the guarantees still hold.

use std::fs;

use crate::harness::*;

fn web() -> Source {
    Source::closed().allow("web", "port: 80")
}

fn web_and_admin() -> Source {
    web().allow("admin", "port: 81")
}

/// Leaves the removal of `admin` as the last apply, approved by `change.yaml`.
fn remove_admin(host: &Host) {
    host.deploy(web_and_admin());
    host.assert_open(&[inbound(22), inbound(81)]);
    host.commit(web());
    host.drop_approval("change.yaml", format!("plan: \"{}\"", host.sync().plan_id()));
    host.sync().settled();
}

#[test]
fn g9_a_lost_table_comes_back_although_no_plan_can_be_made() {
    scenario(|host| {
        host.deploy(web());
        host.nft("add set inet fwagent office_v4 { type ipv4_addr; }");
        host.sync().waits(&["drift"]);
        let before = host.contents();

        host.commit(web().set("office", &[OFFICE.v4]).allow("admin", "port: 81, from: office"));
        host.nft("flush ruleset");
        host.fwagent("sync").exits(1).says("office_v4 is in the way");
        host.assert_contents(&before);
    });
}

#[test]
fn g6_a_spent_approval_stays_spent_when_its_record_is_lost_over_a_reboot() {
    scenario(|host| {
        remove_admin(host);
        host.deploy(web_and_admin());
        host.commit(web());
        host.sync().waits(&["remove"]);

        write(format!("{STATE}/state.json"), "{");
        host.reboot();
        host.fwagent("restore").exits(0);
        host.sync().waits(&["remove"]);
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn g4_a_rollback_brings_the_pins_into_a_flushed_chain_without_a_config() {
    scenario(|host| {
        remove_admin(host);
        host.nft("flush chain inet fwagent hook_input");
        write(CONFIG, "source: [");

        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(22), inbound(81)]);
    });
}

#[test]
fn g7_a_dynamic_set_that_has_filled_up_does_not_stop_a_rollback() {
    scenario(|host| {
        host.deploy(web());
        host.nft("add set inet fwagent seen { type ipv4_addr; flags dynamic; size 2; elements = { 192.0.2.1 }; }");
        host.commit(web_and_admin());
        host.sync().waits(&["drift"]);
        host.assert_open(&[inbound(81)]);
        host.nft("flush set inet fwagent seen");
        host.nft("add element inet fwagent seen { 192.0.2.2, 192.0.2.3 }");

        host.fwagent("rollback").exits(0);
        host.assert_closed(&[inbound(81)]);
    });
}

#[test]
fn g9_a_rollback_on_a_full_disk_outlasts_a_reboot() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        remove_admin(host);
        disk.fill();
        host.fwagent("rollback").exits(0);

        host.reboot();
        host.fwagent("restore").exits(0);
        assert_eq!(host.rules_named("admin").len(), 1);
    });
}

#[test]
fn a_rollback_says_so_when_it_cannot_tell_hand_rules_from_ours() {
    scenario(|host| {
        host.deploy(web());
        host.deploy(web_and_admin());
        host.assert_open(&[inbound(81)]);
        fs::remove_file(format!("{STATE}/last-seen.ruleset")).unwrap();

        host.assert_untouched(|| host.fwagent("rollback").exits(1).says("--exact"));
        host.fwagent("rollback --exact").exits(0);
        host.assert_closed(&[inbound(81)]);
        host.assert_open(&[inbound(22), inbound(80)]);
    });
}

#[test]
fn a_second_rollback_after_disable_goes_no_further_and_a_hold_by_hand_lasts() {
    scenario(|host| {
        remove_admin(host);
        for command in ["hold", "disable", "rollback"] {
            host.fwagent(command).exits(0);
        }
        host.assert_untouched(|| host.fwagent("rollback").exits(0));
        assert!(host.sync().held);
    });
}

#[test]
fn an_unconfirmed_unpin_is_undone_and_holds() {
    scenario(|host| {
        host.pin(&[22, 2222]);
        host.deploy(web());
        host.pin(&[22]);
        let item = host.sync().waits(&["unpin"]).item_id("pin-2222");
        let _daemon = host.start_daemon();

        host.fwagent(&format!("approve --item {item} --confirm-within 1s"));
        eventually("the host is held", || host.fwagent("status --json").json::<Report>().held);
        host.assert_open(&[inbound(2222)]);
        assert!(host.sync().held);
    });
}

#[test]
fn g3_a_starting_daemon_spends_no_approval_before_it_has_read_the_source() {
    scenario(|host| {
        host.deploy(web_and_admin());
        host.assert_open(&[inbound(81)]);
        host.add_by_hand("input_deny tcp dport 81 drop");
        let alone = host.sync().item_id("tcp 81");
        host.commit(web());
        host.sync().waits(&["drift"]);
        host.drop_approval("change.yaml", format!("items: [\"{alone}\"]"));

        let _daemon = host.start_daemon();
        assert_eq!(host.sync().approval("change.yaml").state, "waiting");
        host.assert_closed(&[inbound(81)]);
    });
}

#[test]
fn a_slow_probe_guards_the_first_apply_after_a_start() {
    scenario(|host| {
        host.deploy(web_and_admin());
        host.commit(web());
        host.drop_approval("change.yaml", format!("plan: \"{}\"", host.plan().plan_id()));
        write_script("probe", &format!("sleep 0.5; grep -q admin {STATE}/last-seen.ruleset"));
        host.configure("verify", json!([{ "name": "slow", "command": [format!("{LAB}/probe")] }]));

        let _daemon = host.start_daemon();
        eventually("the host is held", || host.fwagent("status --json").json::<Report>().held);
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn a_loss_waits_with_the_gain_that_keeps_the_rest_of_its_rule_open() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: [80, 443]"));
        let banning = format!("from: {}", STRANGER.v4);
        host.commit(Source::closed().allow("web", "port: [443, 444]").deny("ban", &banning));

        host.approve_item(&host.sync().waits(&["remove"]).item_id("web"));
        host.assert_open(&[inbound(443), inbound(444)]);
    });
}

#[test]
fn a_clean_reboot_is_not_drift_but_a_flush_is() {
    scenario(|host| {
        let alerts = host.record_alerts();
        host.deploy(Source::closed().allow_each(80..90));
        let (before, sent) = (host.contents(), alerts.all());
        for command in ["restore", "sync"] {
            host.reboot();
            host.fwagent(command).exits(0);
            host.assert_contents(&before);
        }
        assert_eq!(alerts.all(), sent);

        host.nft("flush ruleset");
        host.fwagent("restore").exits(0);
        assert_eq!(alerts.states("drift"), ["firing"]);
    });
}
