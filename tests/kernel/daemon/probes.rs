//! A probe tests the host's own way to its target, and ends in time.

use std::net::UdpSocket;

use super::*;

#[test]
fn a_probe_uses_no_proxy_and_a_webhook_does() {
    scenario(|host| {
        host.deploy(with_web());
        let server = Webhook::start(&host.network.outside, 0);
        let proxied = format!("env ALL_PROXY=http://{}:8000", CLIENT.v4);
        host.configure("verify", json!([{ "name": "health", "http": server.url }]));
        host.commit(with_web().allow("api", "port: 81"));
        host.fwagent_under(&proxied, "sync").exits(0);
        let lines = || Vec::from_iter(server.requests().into_iter().map(|request| request.line));
        assert_eq!(lines(), ["GET /hook"; 2]);

        host.configure("alerts.webhook", &*server.url);
        host.fwagent_under(&proxied, "hold").exits(0);
        assert_eq!(lines()[2], format!("CONNECT {}:8000", CLIENT.v4));
    });
}

#[test]
fn a_silent_name_server_cannot_hold_a_tcp_probe_past_its_timeout() {
    scenario(|host| {
        host.deploy(with_web());
        let _silent = host.enter(|| UdpSocket::bind("127.0.0.1:53").unwrap());
        write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
        run("mount --bind resolv.conf /etc/resolv.conf");
        host.configure("verify", json!([{ "name": "db", "tcp": "db.test:5432", "timeout": "1s" }]));
        host.commit(with_web().allow("api", "port: 81"));
        host.fwagent_under("timeout 100", "sync").exits(0);
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn a_hung_probe_is_not_started_again_for_each_apply() {
    scenario(|host| {
        host.configure("source.interval", "1h");
        host.deploy(with_web());
        let hang = json!(["sh", "-c", format!("echo >> {LAB}/runs; sleep 3600")]);
        host.configure("verify", json!([{ "name": "slow", "command": hang, "timeout": "1h" }]));
        let _daemon = host.start_daemon();
        for last in 1001..1007 {
            host.commit(with_web().allow_each(1000..last));
            host.sync().settled();
        }
        // One run is the daemon's regular one, and one came before the first apply.
        assert_eq!(read("runs").len(), 2);
    });
}
