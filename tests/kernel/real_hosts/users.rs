//! Rules for users and groups. Every packet here is root's, so the tests change who has uid 0.

use crate::harness::*;

const BACKUP: Flow = outbound(873);

fn users(backup_uid: u32) {
    let backup = format!("backup:x:{backup_uid}:0::{LAB}:/bin/sh\n");
    std::fs::write("/etc/passwd", format!("root:x:0:0::{LAB}:/bin/sh\n{backup}")).unwrap();
}

fn only(who: &str) -> Source {
    Source::sealed().allow("backup", &format!("direction: outbound, port: 873, {who}"))
}

#[test]
fn a_user_gets_out_and_another_does_not() {
    scenario(|host| {
        users(0);
        host.deploy(only("user: backup"));
        host.assert_open(&[BACKUP]);
        let explain = "explain --port 873 --to 192.0.2.10 --user";
        host.fwagent(&format!("{explain} backup")).exits(0).says("by user backup");

        users(34);
        host.sync().settled();
        host.assert_closed(&[BACKUP]);
        host.fwagent(&format!("{explain} root")).says("default");
    });
}

#[test]
fn groups_numbers_and_exceptions_match() {
    scenario(|host| {
        host.assert_open(&[BACKUP, BACKUP.udp()]);
        for (who, is_root) in [
            ("group: root", true),
            ("group: 7", false),
            ("user: [5, 0]", true),
            ("user: 0, group: 7", false),
        ] {
            host.deploy(only(who));
            assert_eq!(host.reaches(BACKUP), is_root, "{who}");
            let ban = "action: deny, match: { direction: outbound, protocol: udp }, except:";
            host.deploy(Source::open().rule("ban", &format!("{ban} {{ {who} }}")));
            assert_eq!(host.reaches(BACKUP.udp()), is_root, "except {who}");
        }
    });
}

#[test]
fn hosts_with_different_uids_stage_the_same_ids() {
    scenario(|host| {
        let staged = [0, 34].map(|uid| {
            users(uid);
            host.reboot();
            let _ = std::fs::remove_dir_all(STATE);
            host.commit(only("user: backup"));
            host.fwagent("sync --provision").exits(0);
            assert!(host.list("set inet fwagent _user_backup_id").contains(&format!("{{ {uid} ")));
            host.commit(Source::sealed());
            let report = host.sync();
            (report.plan_id(), report.item_id("backup"), report.staged().closes.clone())
        });
        assert_eq!(staged[0], staged[1]);
        assert_eq!(staged[0].2.as_deref(), Some("outbound tcp 873 by user backup"));
    });
}

#[test]
fn a_user_who_does_not_exist_matches_nothing_until_created() {
    scenario(|host| {
        host.assert_open(&[BACKUP]);
        host.deploy(only("user: backup"));
        host.sync().settled().warns("backup");
        host.assert_closed(&[BACKUP]);
        users(0);
        host.status().settled();
        let report = host.sync().settled();
        assert!(report.warnings.is_empty() && report.alert("drift").is_none(), "{report:#?}");
        host.assert_open(&[BACKUP]);

        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_open(&[BACKUP]);
    });
}

#[test]
fn narrowing_a_rule_to_one_user_waits_and_shows_who_is_cut() {
    scenario(|host| {
        users(34);
        host.deploy(only("protocol: tcp"));
        let open = host.connect(BACKUP);
        for (user, cut) in [("root", 0), ("backup", open.len())] {
            host.commit(only(&format!("user: {user}")));
            let report = host.sync();
            assert_eq!(report.item("backup").evidence["connections"], cut, "{user}");
        }
        host.assert_open(&[BACKUP]);
    });
}

#[test]
fn emptying_the_set_of_a_user_by_hand_is_reported_and_repaired() {
    scenario(|host| {
        host.assert_open(&[BACKUP]);
        host.deploy(Source::open().deny("ban", "direction: outbound, user: root"));
        host.nft("flush set inet fwagent _user_root_id");
        host.assert_open(&[BACKUP]);
        host.fwagent("status").exits(3).says("_user_root_id");
        host.sync().alerts("drift");
        host.assert_closed(&[BACKUP]);
    });
}
