//! The daemon applies what it can of a changed config, and warns of the rest.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use super::*;

#[test]
fn a_taken_metrics_port_is_a_warning_until_it_is_free() {
    scenario(|host| {
        let squatter = host.enter(|| TcpListener::bind(METRICS).unwrap());
        host.configure("metrics.listen", METRICS);
        let _daemon = run_idle_with(host, &with_web());
        assert!(warns(&host.sync(), METRICS) && warns(&host.status(), METRICS));

        drop(squatter);
        status_when(host, "the warning ends", |status| !warns(status, METRICS));
        assert!(scrape(host).contains("fwagent_held"));
    });
}

#[test]
fn the_metrics_move_to_a_wider_address_and_a_taken_one_blocks_no_command() {
    scenario(|host| {
        host.configure("metrics.listen", METRICS);
        let daemon = run_idle_with(host, &with_web());
        scrape(host);
        host.configure("metrics.listen", "0.0.0.0:9733");
        host.sync().settled();
        eventually("the new address serves", || try_scrape(host, "127.0.0.2:9733").is_ok());

        let _squatter = host.enter(|| TcpListener::bind("127.0.0.1:9734").unwrap());
        host.configure("metrics.listen", "127.0.0.1:9734");
        host.pin(&[22, 2222, 8080]);
        assert!(warns(&host.sync(), "127.0.0.1:9734"));
        host.assert_open(&[inbound(2222)]);

        daemon.stop(Signal::SIGKILL);
        assert!(!warns(&host.status(), "127.0.0.1:9734"));
    });
}

#[test]
fn a_moved_approvals_folder_is_used_at_once() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web().allow("api", "port: 81"));
        host.configure("paths.approvals", format!("{LAB}/moved"));
        host.deploy(with_web());
        assert!(host.rules_named("api").is_empty());

        host.commit(Source::closed());
        write("moved/change.yaml", format!("plan: {}", host.sync().plan_id()));
        eventually("the file is acted on", || host.rules_named("web").is_empty());
    });
}

#[test]
fn a_moved_run_folder_is_a_warning_and_the_rest_of_the_config_applies() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        std::os::unix::fs::symlink("/run/fwagent", "alias").unwrap();
        host.configure("paths.run", format!("{LAB}/alias"));
        host.pin(&[22, 2222, 8080]);
        daemon.signal(Signal::SIGHUP);
        eventually("the new pin is live", || host.reaches(inbound(2222)));
        assert!(warns(&host.sync(), "`paths.run`") && warns(&host.status(), "`paths.run`"));

        host.configure("paths.run", "/run/fwagent");
        assert!(!warns(&host.sync(), "`paths.run`"));
    });
}

#[test]
fn turning_the_lock_on_works_or_is_a_warning() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &Source::closed());
        host.configure("reconcile.lock", true);
        host.commit(with_web());
        assert_eq!(warns(&host.sync(), "6.9"), !host.can_lock());
        host.assert_open(&[inbound(80)]);
        host.try_nft("add rule inet fwagent input counter").exits(host.can_lock().into());
    });
}

#[test]
fn a_broken_config_is_a_warning_to_a_command_that_can_do_without() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web());
        host.configure("reconcile.protekt", json!([]));
        host.fwagent("hold").exits(0).says("protekt");
        host.fwagent("sync").exits(1).says("protekt");
    });
}

#[test]
fn a_new_hostname_selects_its_rules_without_a_reload() {
    scenario(|host| {
        let rule = "{ name: db, action: allow, hosts: { name: db-01 }, match: { port: 5432 } }";
        write(format!("{REPO}/db.yaml"), format!("rules: [{rule}]"));
        let _daemon = run_idle_with(host, &with_web());
        host.sync().settled();
        assert!(host.rules_named("db").is_empty());
        nix::unistd::sethostname("db-01").unwrap();
        eventually("the rule for the new name is live", || host.reaches(inbound(5432)));
    });
}
