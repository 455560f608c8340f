//! `rollback`, `snapshots`, `hold`, `resume`, `disable` and `restore`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

/// An approved change closes port 80. Returns what the kernel held before it.
fn make_a_mistake(host: &Host) -> Vec<String> {
    host.deploy(with_web());
    host.assert_open(&[inbound(80)]);
    let before = host.contents();
    host.deploy(Source::closed());
    before
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

#[test]
fn rollback_undoes_the_last_apply_and_later_syncs_do_not_redo_it() {
    scenario(|host| {
        let before = make_a_mistake(host);
        host.assert_closed(&[inbound(80)]);
        host.fwagent("status").says("rollback");

        host.fwagent("rollback").exits(0).says("web");
        host.assert_contents(&before);

        host.commit(Source::closed().allow("api", "port: 81"));
        assert!(host.assert_untouched(|| host.sync().alerts("held")).held);
        host.assert_open(&[inbound(80)]);
        host.fwagent("log").exits(0).says("rollback");
    });
}

#[test]
fn rollback_of_the_first_sync_keeps_the_pins() {
    scenario(|host| {
        host.commit(with_web());
        host.fwagent("sync --provision").exits(0);

        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(22), inbound(81)]);
        assert!(host.list("table inet fwagent_protected").contains("management-access"));
    });
}

#[test]
fn rollback_with_no_snapshot_fails_plainly() {
    scenario(|host| {
        host.assert_untouched(|| host.fwagent("rollback").exits(1).says("no apply"));
        assert!(host.snapshots().is_empty());
    });
}

#[test]
fn typed_twice_it_changes_nothing_more_and_says_how_to_go_further_back() {
    scenario(|host| {
        host.deploy(Source::closed());
        let oldest = host.contents();
        make_a_mistake(host);
        host.fwagent("rollback").exits(0);

        let again = host.assert_untouched(|| host.fwagent("rollback").exits(0)).output();
        let (_, hint) = again.rsplit_once("--to ").expect("no hint");
        let id = hint.split([' ', '\n', '`']).next().unwrap();
        host.fwagent(&format!("rollback --to {id}")).exits(0);
        host.assert_contents(&oldest);
    });
}

#[test]
fn a_rollback_can_be_undone() {
    scenario(|host| {
        make_a_mistake(host);
        let mistaken = host.contents();
        host.fwagent("rollback").exits(0);

        host.fwagent(&format!("rollback --to {}", host.snapshots()[0])).exits(0);
        host.assert_contents(&mistaken);
    });
}

#[test]
fn rules_added_by_hand_since_stay_and_are_listed() {
    scenario(|host| {
        make_a_mistake(host);
        host.add_by_hand("input tcp dport { 9000, 9001 } accept");
        host.fwagent("rollback").exits(0).says("9000");
        host.assert_open(&[inbound(80), inbound(9000)]);
    });
}

#[test]
fn exact_drops_rules_added_by_hand_since() {
    scenario(|host| {
        let before = make_a_mistake(host);
        host.add_by_hand("input tcp dport 9000 accept");
        host.fwagent("rollback --exact").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn a_dry_run_shows_the_change_and_does_nothing() {
    scenario(|host| {
        make_a_mistake(host);
        let snapshots = host.snapshots();
        host.assert_untouched(|| host.fwagent("rollback --dry-run").says("web"));
        assert_eq!(host.snapshots(), snapshots);
        host.status().settled();

        host.fwagent("rollback").exits(0);
        host.assert_untouched(|| host.fwagent("resume --dry-run").says("web"));
        assert!(host.status().held);
    });
}

#[test]
fn an_unknown_snapshot_is_refused() {
    scenario(|host| {
        make_a_mistake(host);
        host.assert_untouched(|| host.fwagent("rollback --to 999999").exits(1).says("999999"));
        host.status().settled();
    });
}

#[test]
fn a_full_disk_does_not_stop_a_rollback_or_its_hold() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.assert_open(&[inbound(23)]);
        host.deploy(Source::closed());
        host.deploy(Source::closed().allow("telnet", "port: 23"));

        disk.fill();
        host.fwagent("rollback").exits(0);
        host.assert_closed(&[inbound(23)]);

        disk.free();
        assert!(host.sync().held);
        host.assert_closed(&[inbound(23)]);
    });
}

#[test]
fn with_a_broken_config_and_an_empty_kernel_the_saved_pins_are_used() {
    scenario(|host| {
        host.pin(&[22]);
        host.deploy(Source::closed());
        host.pin(&[22, 2222]);
        host.deploy(with_web());
        host.assert_open(&[inbound(80)]);

        fs::remove_file(CONFIG).unwrap();
        host.reboot();
        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(22), inbound(2222)]);
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_damaged_snapshot_is_refused() {
    scenario(|host| {
        make_a_mistake(host);
        let snapshots = files_below(&Path::new(STATE).join("snapshots"));
        assert!(!snapshots.is_empty());
        for file in snapshots {
            let mut bytes = fs::read(&file).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(file, bytes).unwrap();
        }
        host.assert_untouched(|| host.fwagent("rollback").exits(1).says("snapshot"));
    });
}

#[test]
fn the_state_is_private() {
    scenario(|host| {
        make_a_mistake(host);
        assert_eq!(fs::metadata(STATE).unwrap().mode() & 0o077, 0);
    });
}

#[test]
fn old_snapshots_go_but_repairs_and_idle_passes_push_none_out() {
    scenario(|host| {
        host.configure("reconcile.snapshot.retain", 3);
        for last in 81..=85 {
            host.deploy(Source::closed().allow_each(81..=last));
        }
        host.assert_open(&[inbound(85)]);
        let kept = host.snapshots();
        assert_eq!(kept.len(), 3);

        for _ in 0..3 {
            host.nft("flush ruleset");
            host.sync();
            host.delete_rules_named("port-81");
            host.sync();
            host.sync();
        }
        let now = host.snapshots();
        assert!(kept.iter().all(|id| now.contains(id)), "{kept:?} became {now:?}");

        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(81), inbound(84)]);
        host.assert_closed(&[inbound(85)]);
    });
}

#[test]
fn while_held_only_pins_and_a_lost_table_are_repaired() {
    scenario(|host| {
        host.assert_open(&[inbound(81)]);
        make_a_mistake(host);
        host.fwagent("rollback").exits(0);

        host.commit(Source::closed().allow("api", "port: 81"));
        host.pin(&[22, 2222, 8080]);
        host.reboot();
        assert!(host.sync().held);
        host.assert_open(&[inbound(80), inbound(2222)]);
        host.assert_closed(&[inbound(81)]);
    });
}

#[test]
fn while_held_no_approval_is_acted_on() {
    scenario(|host| {
        host.deploy(with_web());
        host.commit(Source::closed());
        let plan = host.sync().plan_id();
        host.fwagent("hold").exits(0);

        host.assert_untouched(|| {
            host.fwagent(&format!("approve {plan}")).exits(1).says("resume");
            host.drop_approval("change.yaml", format!("plan: {plan}"));
            host.sync();
        });
    });
}

#[test]
fn after_resume_the_undone_removal_needs_a_new_approval() {
    scenario(|host| {
        make_a_mistake(host);
        host.fwagent("rollback").exits(0);
        host.fwagent("resume").exits(0);

        assert!(!host.sync().waits(&["remove"]).held);
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn the_hold_ends_once_the_source_asks_for_what_is_live_hand_rules_aside() {
    scenario(|host| {
        make_a_mistake(host);
        host.fwagent("rollback").exits(0);
        host.add_by_hand("input tcp dport 9000 accept");
        assert!(host.sync().held);

        host.git("revert --no-edit HEAD");
        assert!(!host.sync().waits(&["drift"]).held);
    });
}

#[test]
fn a_hold_set_by_hand_ends_only_with_resume() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.fwagent("hold").exits(0);
        assert!(host.sync().held);
        host.commit(with_web());
        assert!(host.assert_untouched(|| host.sync()).held);

        host.fwagent("resume").exits(0);
        host.sync().settled();
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn a_disabled_host_stays_bare_even_at_boot_until_resume_or_rollback() {
    scenario(|host| {
        host.deploy(with_web());
        host.add_by_hand("input tcp dport 9000 accept");
        let before = host.contents();

        for ending in ["rollback", "resume"] {
            host.fwagent("disable").exits(0);
            assert_eq!(host.ruleset(), "");
            host.reboot();
            host.assert_untouched(|| {
                host.fwagent("restore").exits(0);
                host.fwagent("sync").exits(3).says("disabled");
            });

            host.fwagent(ending).exits(0);
            host.sync();
            host.assert_contents(&before);
        }
    });
}

#[test]
fn restore_needs_no_valid_config_and_leaves_live_tables_alone() {
    scenario(|host| {
        host.deploy(with_web());
        let before = host.contents();
        write(CONFIG, "source: [");
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_contents(&before);

        host.add_by_hand("input tcp dport 9000 accept");
        host.assert_untouched(|| host.fwagent("restore").exits(0));
    });
}

#[test]
fn restore_on_a_host_that_never_synced_succeeds_and_cuts_nothing() {
    scenario(|host| {
        host.fwagent("restore").exits(0);
        host.assert_open(&[inbound(22), inbound(80)]);
    });
}

#[test]
fn a_hold_that_is_set_on_a_disabled_host_outlasts_the_rollback() {
    scenario(|host| {
        host.deploy(with_web());
        host.fwagent("disable").exits(0);
        host.fwagent("hold --reason freeze").exits(0).says("stays disabled");
        assert_eq!(host.ruleset(), "");

        host.fwagent("rollback").exits(0);
        host.assert_untouched(|| assert!(host.sync().held));
        host.fwagent("log").says("freeze");
        host.fwagent("resume").exits(0);
        host.sync().settled();
    });
}

#[test]
fn a_rollback_keeps_an_allow_that_was_typed_again_after_an_undo_took_it_out() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.fwagent("allow --port 9000").exits(0);
        host.approve(&host.sync());
        host.paste(&host.fwagent("rollback").exits(0).stdout, "Undo this").exits(0);

        host.fwagent("allow --port 9000").exits(0).says("Added");
        host.assert_untouched(|| host.fwagent("rollback").exits(0));
        host.assert_open(&[inbound(9000)]);
    });
}

#[test]
fn g7_a_flushed_counting_chain_stops_neither_an_emergency_rule_nor_a_rollback() {
    scenario(|host| {
        host.assert_open(&[inbound(81), inbound(9000)]);
        let source = Source::closed().allow("web", "port: 80").deny("ban", "port: 25");
        host.deploy(source.allow("old", "port: 82"));
        host.commit(source.allow("admin", "port: 81"));
        host.sync().waits(&["remove"]);
        let listing = host.run("nft list table inet fwagent").stdout;
        let chains = listing.lines().filter_map(|line| line.strip_prefix("\tchain "));
        let chains = chains.map(|line| line.trim_end_matches(" {"));
        let counting = Vec::from_iter(chains.filter(|name| name.starts_with('_')));
        assert!(["_trial_", "_flows_"].iter().all(|it| counting.concat().contains(it)));

        for chain in counting {
            host.nft(&format!("flush chain inet fwagent {chain}"));
            host.fwagent("allow --port 9000").exits(0);
            host.assert_open(&[inbound(81), inbound(9000)]);

            // The snapshot that the rule has left is of the tables with the flushed chain.
            let snapshot = host.snapshots().remove(0);
            host.fwagent(&format!("rollback --to {snapshot} --exact")).exits(0);
            host.assert_closed(&[inbound(9000)]);
            assert!(host.ruleset().contains("chain _flows_"), "the rest of the recorder stays");
            host.fwagent("resume").exits(0);
            assert!(host.list(&format!("chain inet fwagent {chain}")).contains("comment"));
        }
    });
}

#[test]
fn an_exact_rollback_drops_a_hand_set_policy_of_a_chain_that_its_snapshot_lacks() {
    scenario(|host| {
        host.assert_open(&[inbound(80)]);
        let source = Source::closed().allow("web", "port: 80");
        host.deploy(&source);
        // The ftp helper brings one base chain, and the host name brings those of the DNS tap.
        let more = "rules:
- { name: files, match: { service: ftp } }
- { name: api, match: { direction: outbound, port: 443, to: api } }
sets: { api: { dns: [api.example.com] } }";

        for chain in ["helpers_input", "_flows_dns_replies"] {
            host.commit(format!("{source}\n---\n{more}"));
            host.fwagent("resume").exits(0);
            host.nft(&format!("chain inet fwagent {chain} {{ policy drop; }}"));
            host.assert_closed(&[inbound(80)]);

            host.fwagent("rollback --exact").exits(0).never_says("Kept");
            host.assert_open(&[inbound(80)]);
        }
    });
}
