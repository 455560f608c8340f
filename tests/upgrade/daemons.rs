//! What the old daemon has begun, and what it is asked by new commands until it is restarted.

use nix::sys::signal::Signal;

use crate::harness::*;
use crate::machine::{Release, install, reboot, reinstall, web, with_admin, without_a_gap};
use crate::takeover::across_upgrades;

/// Leaves a removal that waits to be confirmed, and no daemon.
fn remove_admin_unconfirmed(host: &Host, within: &str) {
    host.deploy(with_admin());
    host.assert_open(&[inbound(81)]);
    host.commit(web());
    let plan = host.sync().plan_id();
    let daemon = host.start_daemon();
    host.fwagent(&format!("approve {plan} --confirm-within {within}")).exits(0);
    assert!(daemon.stop(Signal::SIGTERM).success());
    host.assert_closed(&[inbound(81)]);
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn a_pending_change_can_be_confirmed() {
    scenario(|host| {
        let before = || remove_admin_unconfirmed(host, "1h");
        across_upgrades(host, before, |()| {
            host.fwagent("status").exits(3).says("confirm");
            host.fwagent("confirm").exits(0);
            host.status().settled();
            host.assert_closed(&[inbound(81)]);
        });
    });
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn a_change_that_nobody_confirms_is_undone_by_the_new_daemon() {
    scenario(|host| {
        reinstall(host, Release::New);
        host.deploy(with_admin());
        let fresh = host.contents();

        for reboots in [false, true] {
            reinstall(host, Release::Old);
            remove_admin_unconfirmed(host, SOON);
            install(host, Release::New);
            if reboots {
                reboot(host);
                host.fwagent("restore").exits(0);
            }
            without_a_gap(host, || {
                let _daemon = host.start_daemon();
                eventually("the removal is undone", || host.reaches(inbound(81)));
                assert!(host.sync().held);
            });
            host.assert_contents(&fresh);
        }
    });
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn new_commands_work_through_the_old_daemon_and_its_lock_passes_to_the_new_one() {
    scenario(|host| {
        let (admin, stranger) = (inbound(81), inbound(80).from(STRANGER).over(Family::V4));
        reinstall(host, Release::Old);
        host.assert_open(&[admin, stranger]);
        host.deploy(with_admin());
        // With the tables locked, a command can change them only through the daemon.
        let start_daemon = || {
            host.start_locking_daemon().unwrap_or_else(|| {
                host.configure("reconcile.lock", false);
                host.start_daemon()
            })
        };
        let old_daemon = start_daemon();
        install(host, Release::New);

        without_a_gap(host, || {
            host.commit(web());
            let plan = host.plan().waits(&["remove"]).plan_id();
            host.sync().waits(&["remove"]);
            host.fwagent(&format!("approve {plan} --confirm-within 1h")).exits(0);
            host.fwagent("confirm").exits(0);
            host.assert_closed(&[admin]);
            host.fwagent("rollback").exits(0);
            host.assert_open(&[admin]);
            host.fwagent("resume").exits(0);
            host.fwagent("allow --port 9000").exits(0);
            host.fwagent(&format!("block --from {}", STRANGER.v4)).exits(0);
            host.fwagent("hold").exits(0);
            host.fwagent("resume").exits(0);
            let old = host.sync();

            assert!(old_daemon.stop(Signal::SIGTERM).success());
            let _daemon = start_daemon();
            host.assert_open(&[admin, inbound(9000)]);
            host.assert_closed(&[stranger]);
            host.approve(&old);
            host.sync().settled();
            host.assert_closed(&[admin, inbound(9000)]);
            host.assert_open(&[stranger]);
        });
    });
}
