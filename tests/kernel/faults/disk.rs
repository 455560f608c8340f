//! A state folder that is full or read-only, and files that must not grow for ever.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::change::{Change, Kind};
use super::*;

fn fill_at_each_step(kind: Kind, check: impl Fn(&Change<'_>, &SmallDisk, bool)) {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        let change = Change::rehearse(host, kind);
        let fill = || {
            disk.fill();
            Then::Continue
        };
        change.at_each_step(fill, |run, has_landed| {
            if !has_landed {
                run.exits(1).says("disk is full");
            }
            check(&change, &disk, has_landed);
        });
    });
}

#[test]
fn filling_up_at_each_step_of_an_approval_neither_loses_it_nor_spends_it_twice() {
    fill_at_each_step(Kind::ApprovalFile, |change, disk, has_landed| {
        if has_landed {
            change.assert_rolls_back();
            disk.free();
        } else {
            disk.free();
            change.assert_recovers();
            change.assert_rolls_back();
        }
        change.assert_approval_is_spent();
    });
}

#[test]
fn filling_up_at_each_step_of_a_rollback_does_not_stop_it() {
    fill_at_each_step(Kind::Rollback, |change, disk, has_landed| {
        assert!(has_landed);
        change.reboot();
        assert!(change.has_landed());
        disk.free();
        change.assert_recovers();
        change.assert_approval_is_spent();
    });
}

/// As on a disk with room for the journal, but not for the larger state.
#[test]
fn g6_an_approval_stays_spent_while_only_the_state_cannot_be_saved() {
    scenario(|host| {
        let state = format!("{STATE}/state.json");
        approve_by_file(host, &leave_things_waiting(host));
        let before = host.contents();
        kill_right_after_the_commit(host, "sync");
        run(&format!("mount --bind {state} {state}"));

        host.commit(without_admin().allow("api", "port: 82"));
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("state.json"));
        host.fwagent("rollback").exits(0).says("state.json");
        host.assert_contents(&before);

        run(&format!("umount {state}"));
        let report: Report = host.fwagent("resume --json").exits(0).json();
        assert_eq!(report.waits(&["drift", "remove"]).approval(".yaml").state, "spent");
        host.assert_open(&[inbound(81), inbound(82)]);
    });
}

#[test]
fn a_read_only_disk_stops_an_approval_but_no_repair_or_rollback() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        let item = leave_things_waiting(host);
        let before_api = host.contents();
        host.commit(without_admin().allow("api", "port: 82"));
        host.sync();
        let with_api = host.contents();

        disk.remount("ro");
        approve_by_file(host, &item);
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("read-only"));
        host.nft("flush ruleset");
        host.fwagent("sync").exits(1).says("read-only");
        host.assert_contents(&with_api);
        host.fwagent("rollback").exits(0).says("read-only");
        host.assert_contents(&before_api);

        disk.remount("rw");
        assert!(host.sync().waits(&["add", "drift", "remove"]).held);
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_contents(&before_api);
        host.assert_open(&[inbound(22), inbound(8080), inbound(81), inbound(9000)]);
    });
}

#[test]
fn a_killed_sync_on_a_disk_that_turns_read_only_stops_no_restore_or_rollback() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.assert_open(&[inbound(81), inbound(82)]);
        host.deploy(Source::closed());
        host.deploy(Source::closed().allow("api", "port: 82"));
        host.commit(Source::closed().allow("api", "port: 82").allow("admin", "port: 81"));
        let next = format!("{STATE}/snapshots/{:06}.ruleset", host.snapshots().len() + 1);
        let is_saved = || std::path::Path::new(&next).exists();
        host.assert_untouched(|| {
            host.fwagent_stepwise("sync", |_| if is_saved() { Then::Kill } else { Then::Continue })
        });
        assert!(is_saved());

        disk.remount("ro");
        host.reboot();
        host.fwagent("restore").exits(0).says("read-only");
        host.assert_open(&[inbound(82)]);
        host.assert_closed(&[inbound(81)]);
        host.fwagent("rollback").exits(0);
        host.assert_closed(&[inbound(81), inbound(82)]);
    });
}

#[test]
fn a_fetch_that_cannot_write_says_why_and_the_next_one_works() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.configure("source", json!({ "url": format!("file://{REPO}") }));
        leave_things_waiting(host);
        host.commit(without_admin().allow("api", "port: 82"));

        host.assert_untouched(|| {
            disk.fill();
            host.fwagent("sync").exits(1).says("cannot fetch").says("space");
            disk.free();
            disk.remount("ro");
            host.fwagent("sync").exits(1).says("read-only");
            disk.remount("rw");
        });
        assert!(host.sync().waits(&["drift", "remove"]).added("api"));
    });
}

#[test]
fn g9_a_hand_rule_added_while_the_disk_is_full_outlasts_a_flush() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.deploy(with_admin());
        disk.fill();
        host.add_by_hand("input tcp dport 9000 accept");
        host.fwagent("sync").exits(3).says("disk is full");
        let before = host.contents();

        host.nft("flush ruleset");
        host.fwagent("sync").exits(3);
        host.assert_contents(&before);

        disk.free();
        host.sync().waits(&["drift"]);
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_contents(&before);
    });
}

/// Each pass lists the approvals once. A busy machine can only make this count lower.
fn passes_within(window: Duration) -> usize {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
    // With the closes in between, the kernel cannot merge two opens into one event.
    inotify.add_watch(APPROVALS, AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_NOWRITE).unwrap();
    thread::sleep(window);
    let events = std::iter::from_fn(|| inotify.read_events().ok()).flatten();
    events.filter(|event| event.mask == AddWatchFlags::IN_OPEN | AddWatchFlags::IN_ISDIR).count()
}

#[test]
fn the_daemon_does_not_spin_on_a_full_disk_and_catches_up_afterwards() {
    scenario(|host| {
        let (disk, alerts) = (SmallDisk::mount(STATE), host.record_alerts());
        host.configure("source.interval", "1s");
        host.configure("verify", json!([{ "name": "fine", "command": ["true"] }]));
        let item = leave_things_waiting(host);
        let daemon = host.start_daemon();

        // An edit to record, and an addition and an approval to apply: none of them can be.
        disk.fill();
        host.add_by_hand("input tcp dport 9001 accept");
        let before = host.contents();
        host.commit(without_admin().allow("api", "port: 82"));
        approve_by_file(host, &item);
        let message = alerts.wait_for("apply-failed", "firing")["message"].to_string();
        assert!(message.contains("disk is full"), "{message}");
        daemon.wait_for_log("disk is full");

        eventually("the daemon tries again", || passes_within(Duration::from_millis(500)) > 0);
        let started = Instant::now();
        let passes = passes_within(Duration::from_secs(2));
        assert!(passes as u64 <= 3 * started.elapsed().as_secs(), "{passes} passes");
        assert_eq!(alerts.states("apply-failed"), ["firing"]);
        host.assert_contents(&before);

        disk.free();
        alerts.wait_for("apply-failed", "resolved");
        assert!(host.rules_named("admin").is_empty());
        host.assert_open(&[inbound(22), inbound(82), inbound(9000), inbound(9001)]);
    });
}

#[test]
fn the_audit_log_stays_bounded_and_keeps_its_newest_entries() {
    const LIMIT: usize = 8 << 20;
    scenario(|host| {
        host.deploy(with_admin());
        let log = format!("{STATE}/audit.jsonl");
        for reason in ["first", "second", "third"] {
            write(&log, read(&log) + &"x".repeat(LIMIT - fs::read(&log).unwrap().len()));
            host.fwagent(&format!("hold --reason {reason}")).exits(0);
        }
        let sizes = run(&format!("find {STATE} -name audit* -printf %s\\n"));
        let size: usize = sizes.lines().map(|size| size.parse::<usize>().unwrap()).sum();
        assert!(size < 2 * LIMIT, "{sizes}");
        host.fwagent("log").exits(0).never_says("first").says("second").says("third");
    });
}
