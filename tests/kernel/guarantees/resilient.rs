//! G7 to G10: snapshots, broken sources, restarts and other people's tables.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use crate::harness::*;

#[test]
fn g7_every_apply_leaves_a_snapshot_of_what_it_replaced() {
    scenario(|host| {
        host.deploy(Source::closed());
        let mut history = Vec::new();
        for last in 80..83 {
            let before = host.contents();
            host.deploy(Source::closed().allow_each(80..=last));
            history.push((host.snapshots().remove(0), before));
        }
        for (id, before) in history {
            host.fwagent(&format!("rollback --to {id}")).exits(0);
            host.assert_contents(&before);
        }
    });
}

#[test]
fn g7_nothing_is_applied_when_the_snapshot_cannot_be_written() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.deploy(Source::closed());
        host.commit(Source::closed().allow("web", "port: 80"));

        disk.fill();
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("disk is full"));

        disk.free();
        assert!(host.sync().settled().added("web"));
    });
}

#[test]
fn g7_rollback_needs_no_git_network_or_valid_config() {
    scenario(|host| {
        host.configure("source", json!({ "url": git_daemon(&host.network.outside) }));
        host.deploy(Source::closed().allow("web", "port: 80"));
        let before = host.contents();
        host.deploy(Source::closed());

        host.run("ip link set eth0 down").exits(0);
        write(CONFIG, "source: [");
        host.fwagent_under("env PATH=/nowhere", "rollback").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn g8_an_empty_or_invalid_source_changes_nothing() {
    scenario(|host| {
        let good = Source::closed().allow("web", "port: 80");
        host.deploy(&good);
        let half_good = good.allow("new", "port: 81").allow("typo", "prot: 82").to_string();
        let broken = [
            "",
            "# nothing\n",
            "rules:\n",
            "defaults: { inbound: deny }",
            "rules: [",
            "\0\0",
            &half_good,
        ];

        for text in broken {
            host.commit(text);
            refuses_to_sync(host);
        }
        host.git("rm --quiet policy.yaml");
        host.commit_work_tree();
        refuses_to_sync(host);

        host.commit(&good);
        assert!(host.sync().settled().alerts.is_empty());
    });
}

#[test]
fn g8_a_missing_source_changes_nothing() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        let missing = [
            json!({ "path": "/run/lab/nowhere" }),
            json!({ "path": REPO, "directory": "nowhere" }),
            json!({ "url": format!("file://{REPO}"), "branch": "nowhere" }),
            json!({ "url": format!("git://{}/repo", CLIENT.v4) }),
        ];
        for source in missing {
            host.configure("source", source);
            refuses_to_sync(host);
        }
    });
}

#[test]
fn g8_one_unreadable_file_or_folder_is_not_a_removal() {
    scenario(|host| {
        write("plain/base.yaml", Source::closed().to_string());
        write("plain/team/web.yaml", "rules: [{ name: web, match: { port: 80 } }]");
        host.configure("source.path", format!("{LAB}/plain"));
        host.approve(&host.sync());

        for path in ["plain/team/web.yaml", "plain/team"] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o000)).unwrap();
            let bound_by_modes = "setpriv --bounding-set=-dac_override,-dac_read_search";
            host.assert_untouched(|| {
                host.fwagent_under(bound_by_modes, "sync").exits(1).says("team")
            });
            assert!(host.status().staged.is_none());
        }
    });
}

#[track_caller]
fn refuses_to_sync(host: &Host) {
    let report: Report = host.assert_untouched(|| host.fwagent("sync --json").exits(1).json());
    assert!(report.error.is_some() && !report.changed, "{report:#?}");
    assert!(host.status().alerts("source-error").staged.is_none());
}

/// Leaves port 80 staged for removal and port 9000 added by hand. Returns the plan's id.
fn leave_things_waiting(host: &Host) -> String {
    host.assert_open(&[inbound(81)]);
    host.deploy(Source::closed().allow("web", "port: 80"));
    host.add_by_hand("input tcp dport 9000 accept");
    host.commit(Source::closed());
    host.sync().waits(&["drift", "remove"]).plan_id()
}

#[track_caller]
fn assert_things_still_wait(host: &Host, plan: &str) {
    host.assert_open(&[inbound(22), inbound(80), inbound(9000)]);
    host.assert_closed(&[inbound(81)]);
    assert_eq!(host.sync().plan_id(), plan);
}

#[test]
fn g9_a_flush_is_not_a_prune() {
    scenario(|host| {
        let plan = leave_things_waiting(host);
        let before = host.contents();
        host.nft("flush ruleset");

        host.sync().alerts("drift");
        host.assert_contents(&before);
        assert_things_still_wait(host, &plan);
    });
}

#[test]
fn g9_a_reboot_is_not_a_prune() {
    scenario(|host| {
        let plan = leave_things_waiting(host);
        let before = host.contents();
        host.reboot();

        host.fwagent_under("env PATH=/nowhere", "restore").exits(0);
        host.assert_contents(&before);
        assert_things_still_wait(host, &plan);
    });
}

#[test]
fn g9_a_sync_killed_at_any_moment_is_not_a_prune() {
    scenario(|host| {
        leave_things_waiting(host);
        for round in 0..16 {
            host.commit(Source::closed().allow_each(1000..=1000 + round));
            let delay = Duration::from_millis(1 + 4 * u64::from(round)).as_secs_f64();
            host.fwagent_under(&format!("timeout --signal=KILL {delay}"), "sync");
            // Neither is anything lost, nor is the agent's own new rule taken for a hand edit.
            assert_eq!(host.rules_named("web").len(), 1);
            host.sync().waits(&["drift", "remove"]);
        }
        host.assert_open(&[inbound(80), inbound(9000), inbound(1015)]);
    });
}

#[test]
fn g9_losing_the_state_folder_is_not_a_prune() {
    scenario(|host| {
        leave_things_waiting(host);
        fs::remove_dir_all(STATE).unwrap();

        assert_eq!(host.sync().items().len(), 2);
        host.assert_open(&[inbound(80), inbound(9000)]);
    });
}

#[test]
fn g10_other_tables_list_the_same_after_every_command() {
    scenario(|host| {
        for line in [
            "iptables-nft -t nat -N DOCKER",
            "iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER",
            "iptables-nft -t nat -A DOCKER -p tcp --dport 8000 -j DNAT --to 203.0.113.2:80",
            "ip6tables-nft -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT",
        ] {
            host.run(line).exits(0);
        }
        // Our names, but not our family or not quite our name.
        let lookalikes = ["ip fwagent", "ip6 fwagent_protected", "inet fwagent_old"];
        for table in lookalikes {
            host.nft(&format!("table {table} {{ chain input {{ tcp dport 80 accept; }}; }}"));
        }
        let theirs = || {
            let mut objects = host.objects();
            objects.retain(|object| {
                let (kind, fields) = object.as_object().unwrap().iter().next().unwrap();
                let table = &fields[if kind == "table" { "name" } else { "table" }];
                fields["family"] != "inet" || (table != "fwagent" && table != "fwagent_protected")
            });
            objects
        };
        let before = theirs();

        host.deploy(Source::sealed().allow("web", "port: 80"));
        host.deploy(Source::closed());
        host.nft("delete table inet fwagent");
        for command in ["restore", "rollback", "rollback --exact", "disable", "resume"] {
            host.fwagent(command).exits(0);
            assert_eq!(theirs(), before, "after {command}");
        }
    });
}
