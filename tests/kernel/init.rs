//! `init` writes a config that works and that pins the way in.

use std::fs;

use crate::harness::*;

fn init(host: &Host, options: &str) {
    fs::remove_dir_all("etc").unwrap();
    host.fwagent(&format!("init --source {REPO} {options}")).exits(0).says(CONFIG);
}

#[test]
fn init_pins_the_port_that_sshd_really_listens_on() {
    scenario(|host| {
        // The port is on its command line only, and in no config file.
        sshd(host, 2222);
        host.assert_untouched(|| init(host, ""));
        host.assert_open(&[inbound(81)]);
        host.deploy(Source::closed());

        host.assert_closed(&[inbound(81)]);
        for family in [Family::V4, Family::V6] {
            let login = format!(
                "ssh -i deploy_key -o UserKnownHostsFile=known_hosts \
                 -o ConnectTimeout=8 -p 2222 git@{} echo in",
                HOST.ip(family)
            );
            assert_eq!(host.network.outside.run(&login).exits(0).stdout, "in\n");
        }
    });
}

#[test]
fn init_pins_port_22_when_no_sshd_runs() {
    scenario(|host| {
        init(host, "");
        host.deploy(Source::closed());
        host.assert_open(&[inbound(22)]);
    });
}

#[test]
fn init_takes_labels_a_health_port_and_who_may_use_the_pins() {
    scenario(|host| {
        host.assert_open(&[inbound(22)]);
        let pin_from = format!("--pin-from {} --pin-from {}", OFFICE.v4, OFFICE.v6);
        init(host, &format!("--label role=web --health-port 9090 {pin_from}"));
        host.deploy(Source::closed().rule("web", "hosts: { role: web }, match: { port: 80 }"));

        host.assert_open(&[inbound(80), inbound(22).from(OFFICE), inbound(9090).from(OFFICE)]);
        host.assert_closed(&[inbound(22)]);
    });
}

#[test]
fn init_does_not_overwrite_a_config() {
    scenario(|host| {
        let before = read(CONFIG);
        host.fwagent("init --source /run/lab/other").exits(1).says(CONFIG);
        assert_eq!(read(CONFIG), before);
    });
}

#[test]
fn closing_a_port_that_sshd_listens_on_unpinned_is_called_out_first() {
    scenario(|host| {
        sshd(host, 2222);
        host.commit(Source::closed());
        host.fwagent("sync").exits(3).says("2222").says("ssh");
    });
}

#[test]
fn init_can_leave_the_health_pin_out() {
    scenario(|host| {
        host.assert_open(&[inbound(8080)]);
        init(host, "--no-health-pin");
        host.deploy(Source::closed());
        host.assert_open(&[inbound(22)]);
        host.assert_closed(&[inbound(8080)]);
    });
}
