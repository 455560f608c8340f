//! G5: a change is one transaction, against the state that was planned on.

use std::path::Path;
use std::thread;

use crate::harness::*;

#[test]
fn g5_a_change_to_rules_sets_pins_and_defaults_is_one_transaction() {
    scenario(|host| {
        let source = Source::closed().set("staff", &[CLIENT, OFFICE]).allow_each(80..84);
        host.commit(source.allow("db", "port: 5432, from: staff"));
        assert_eq!(host.transactions(|| host.sync()), 1);

        host.commit(
            Source::sealed().set("staff", &[OFFICE]).allow("db", "port: 5432, from: staff"),
        );
        let report = host.sync();
        assert_eq!(host.transactions(|| host.approve(&report)), 1);
        assert_eq!(host.transactions(|| host.fwagent("rollback").exits(0)), 1);

        host.reboot();
        assert_eq!(host.transactions(|| host.fwagent("restore").exits(0)), 1);
    });
}

#[test]
fn g5_no_packet_sees_half_of_a_change() {
    scenario(|host| {
        let (wanted, unwanted) = (inbound(53).udp(), inbound(53).udp().from(STRANGER));
        host.assert_open(&[wanted, unwanted]);
        // Two ways to say the same about these packets, with no rule in common.
        let by_allow = Source::closed().set("staff", &[CLIENT, OFFICE]);
        let by_allow = by_allow.allow("staff-dns", "protocol: udp, port: 53, from: staff");
        let by_deny = Source::open().deny("block", &format!("from: [{STRANGER}]"));
        host.deploy(&by_allow);

        host.throughout(&[wanted], &[unwanted], || {
            for _ in 0..3 {
                host.deploy(&by_deny);
                host.deploy(&by_allow);
                host.fwagent("rollback").exits(0);
                host.fwagent("resume").exits(0);
            }
        });
    });
}

#[test]
fn g5_a_plan_is_dropped_when_the_kernel_changes_before_its_commit() {
    scenario(|host| {
        host.deploy(Source::closed());
        // Probes run between planning and committing, so this one can keep that window open.
        let pause = format!("touch {LAB}/planned; until [ -e {LAB}/edited ]; do sleep 0.02; done");
        let probe = json!({ "name": "pause", "command": ["sh", "-c", pause], "timeout": "30s" });
        host.configure("verify", json!([probe]));
        host.commit(Source::closed().deny("harmless-when-planned", "port: 9000"));

        thread::scope(|scope| {
            scope.spawn(|| host.fwagent("sync"));
            eventually("the sync has planned", || Path::new("planned").exists());
            host.add_by_hand("input tcp dport 9000 accept");
            write("edited", "");
        });
        host.assert_open(&[inbound(9000)]);
        host.sync().waits(&["drift", "restrict"]);
    });
}

#[test]
fn g5_hand_edits_that_race_with_syncs_are_all_kept() {
    scenario(|host| {
        host.deploy(Source::closed());
        let ports = 9000..9040;
        thread::scope(|scope| {
            let editor = scope.spawn(|| {
                ports
                    .clone()
                    .for_each(|port| host.add_by_hand(&format!("input tcp dport {port} accept")));
            });
            for last in (80..100).take_while(|_| !editor.is_finished()) {
                host.commit(Source::closed().allow_each(80..=last));
                host.fwagent("sync");
            }
        });
        host.sync().waits(&["drift"; 40]);
        host.assert_open(&Vec::from_iter(ports.map(inbound)));
    });
}
