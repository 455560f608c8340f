//! A change that breaks a probe, cuts the way to git or is never confirmed undoes itself.

use nix::sys::signal::Signal;

use super::*;

fn with_outbound(port: u16) -> Source {
    Source::sealed().allow("path", &format!("direction: outbound, port: {port}"))
}

fn probe_a_database(host: &Host, timeout: &str) {
    host.assert_open(&[outbound(5432)]);
    let database = format!("{}:5432", CLIENT.v4);
    host.configure("verify", json!([{ "name": "database", "tcp": database, "timeout": timeout }]));
}

fn approve_removal_of_the_path_by_file(host: &Host) {
    let before = host.contents();
    host.commit(Source::sealed());
    host.drop_approval("change.yaml", format!("plan: {}", wait_until_staged(host).plan_id()));

    status_when(host, "the host is held", |status| status.held).alerts("apply-failed");
    host.assert_contents(&before);
}

#[test]
fn removing_a_path_that_a_probe_needs_undoes_itself_and_holds() {
    scenario(|host| {
        probe_a_database(host, "2s");
        let _daemon = run_with(host, &with_outbound(5432));

        approve_removal_of_the_path_by_file(host);
        host.assert_open(&[outbound(5432)]);
        host.fwagent("status").says("database");
    });
}

#[test]
fn removing_the_way_to_git_undoes_itself_and_holds() {
    scenario(|host| {
        host.configure(
            "source",
            json!({ "url": git_daemon(&host.network.outside), "timeout": "3s" }),
        );
        let _daemon = run_with(host, &with_outbound(9418));
        approve_removal_of_the_path_by_file(host);
    });
}

#[test]
fn probes_also_guard_an_approval_without_a_daemon() {
    scenario(|host| {
        let health = Webhook::start(&host.network.outside, 0);
        host.configure(
            "verify",
            json!([{ "name": "health", "http": health.url, "timeout": "2s" }]),
        );
        host.deploy(with_outbound(8000));
        let before = host.contents();

        host.commit(Source::sealed());
        host.fwagent(&format!("approve {}", host.sync().plan_id())).exits(1).says("health");
        host.assert_contents(&before);
        assert!(host.status().held);
    });
}

#[test]
fn a_probe_that_already_failed_undoes_nothing() {
    scenario(|host| {
        host.configure("verify", json!([{ "name": "broken", "command": ["false"] }]));
        host.deploy(with_web());
        host.deploy(Source::closed());
        assert!(host.rules_named("web").is_empty());
    });
}

/// Removes `web` on probation. Returns what the kernel held before.
fn approve_unconfirmed(host: &Host, within: &str) -> Vec<String> {
    let before = host.contents();
    host.commit(Source::closed());
    let plan = host.sync().plan_id();
    host.fwagent(&format!("approve {plan} --confirm-within {within}")).exits(0).says("confirm");
    assert!(host.rules_named("web").is_empty());
    before
}

#[test]
fn an_unconfirmed_change_undoes_itself_and_holds() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web());
        let before = approve_unconfirmed(host, SOON);
        wait_for_contents(host, &before);
        assert!(host.status().held);
        host.fwagent("confirm").exits(1);
    });
}

#[track_caller]
fn assert_tells_of_the_undo(approve: Run) {
    approve.exits(1).says("so it was undone").never_says("with approval").never_says("Undo this");
}

#[test]
fn g13_approve_tells_of_a_deadline_that_passed_before_it_asked_the_daemon() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let before = host.contents();
        host.commit(Source::closed());
        let approve = format!("approve {} --confirm-within 1s", host.sync().plan_id());

        let earlier = host.approval_files().len();
        assert_tells_of_the_undo(host.fwagent_stepwise(&approve, |_| {
            if host.approval_files().len() > earlier {
                daemon.wait_for_log("so it was undone");
            }
            Then::Continue
        }));
        host.assert_contents(&before);
    });
}

#[test]
fn g13_approve_tells_of_a_deadline_that_passed_while_the_probes_ran() {
    scenario(|host| {
        probe_a_database(host, "8s");
        let _daemon = run_idle_with(host, &with_outbound(5432));
        let before = host.contents();
        host.commit(Source::sealed());

        let approve = format!("approve {} --confirm-within 1s", host.sync().plan_id());
        assert_tells_of_the_undo(host.fwagent(&approve));
        host.assert_contents(&before);
    });
}

#[test]
fn a_confirmed_change_stays() {
    scenario(|host| {
        let _daemon = run_with(host, &with_web());
        approve_unconfirmed(host, SOON);
        host.assert_untouched(|| {
            host.fwagent("confirm").exits(0);
            std::thread::sleep(humantime::parse_duration(SOON).unwrap());
            wait_for_a_pass(host);
        });
        host.status().settled();
    });
}

#[test]
fn an_unconfirmed_change_is_undone_by_the_next_daemon_if_this_one_is_killed() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let before = approve_unconfirmed(host, SOON);
        daemon.stop(Signal::SIGKILL);

        let _daemon = host.start_daemon();
        wait_for_contents(host, &before);
        assert!(host.status().held);
    });
}

#[test]
fn an_unconfirmed_change_is_undone_by_restore_after_a_reboot() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let before = approve_unconfirmed(host, SOON);
        daemon.stop(Signal::SIGKILL);

        eventually("restore undoes it", || {
            host.reboot();
            host.fwagent("restore").exits(0);
            host.contents() == before
        });
        assert!(host.status().held);
    });
}

#[test]
fn confirm_within_is_refused_without_a_daemon() {
    scenario(|host| {
        host.deploy(with_web());
        host.commit(Source::closed());
        let approve = format!("approve {} --confirm-within 60s", host.sync().plan_id());
        host.assert_untouched(|| host.fwagent(&approve).exits(1).says("daemon"));
        host.sync().waits(&["remove"]);
    });
}

#[test]
fn status_says_that_a_failing_probe_guards_nothing_until_it_passes() {
    scenario(|host| {
        host.configure(
            "verify",
            json!([{ "name": "flag", "command": ["test", "-e", format!("{LAB}/flag")] }]),
        );
        host.deploy(with_web());
        host.status().warns("the probe \"flag\" is failing already");

        write("flag", "");
        host.sync();
        assert_eq!(host.status().warnings, [""; 0]);
    });
}

#[test]
fn a_deadline_outlasts_disable() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web());
        for back in ["rollback", "resume"] {
            approve_unconfirmed(host, "1h");
            host.fwagent("disable").exits(0);
            host.fwagent("confirm").exits(1).says("disabled");
            host.paste(&host.fwagent(back).exits(0).stdout, "undoes itself").exits(0);
            host.deploy(with_web());
        }
    });
}

#[test]
fn tables_that_come_back_after_the_deadline_are_without_the_unconfirmed_change() {
    scenario(|host| {
        host.deploy(with_web());
        for back in ["rollback", "resume", "rollback --to NEWEST"] {
            let daemon = host.start_daemon();
            let before = approve_unconfirmed(host, SOON);
            daemon.stop(Signal::SIGTERM);
            host.fwagent("disable").exits(0);
            eventually("the deadline passes", || {
                host.fwagent("status").stdout.contains("has 0 s left")
            });
            std::thread::sleep(std::time::Duration::from_secs(1));

            host.fwagent(&back.replace("NEWEST", &host.snapshots()[0]))
                .says("not confirmed in time");
            host.assert_contents(&before);
            host.fwagent("resume").exits(0);
        }
    });
}

#[test]
fn a_rollback_keeps_the_deadline_of_a_change_that_it_leaves_in() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web());
        approve_unconfirmed(host, "1h");
        host.commit(Source::closed().allow("api", "port: 81"));
        host.fwagent("sync").exits(3);

        let rollback = host.fwagent("rollback").exits(0).says("undoes itself");
        host.paste(&rollback.stdout, "Go further back")
            .exits(0)
            .never_says("undoes itself")
            .never_says("Undo this");
    });
}
