//! A change that breaks a probe, cuts the way to git or is never confirmed undoes itself.

use nix::sys::signal::Signal;

use super::*;

fn with_outbound(port: u16) -> Source {
    Source::sealed().allow("path", &format!("direction: outbound, port: {port}"))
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
        host.assert_open(&[outbound(5432)]);
        let database = format!("{}:5432", CLIENT.v4);
        host.configure("verify", json!([{ "name": "database", "tcp": database, "timeout": "2s" }]));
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
        let before = approve_unconfirmed(host, "3s");
        wait_for_contents(host, &before);
        assert!(host.status().held);
        host.fwagent("confirm").exits(1);
    });
}

#[test]
fn a_confirmed_change_stays() {
    scenario(|host| {
        let _daemon = run_with(host, &with_web());
        approve_unconfirmed(host, "3s");
        host.assert_untouched(|| {
            host.fwagent("confirm").exits(0);
            std::thread::sleep(std::time::Duration::from_secs(4));
            wait_for_a_pass(host);
        });
        host.status().settled();
    });
}

#[test]
fn an_unconfirmed_change_is_undone_by_the_next_daemon_if_this_one_is_killed() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let before = approve_unconfirmed(host, "3s");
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
        let before = approve_unconfirmed(host, "3s");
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
