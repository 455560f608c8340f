//! Our NAT beside that of other tables, and what `status` and `explain` say of both.

use super::*;
use crate::published::{dockers_tables, start_docker};

#[test]
fn g10_dockers_rules_and_ours_both_work_and_its_tables_list_the_same() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, &[444, 8443]);
        start_docker(host);
        // Docker drops what it has not published, unless its user's chain says otherwise.
        Family::ALL.into_iter().for_each(|it| {
            host.iptables(it, "filter", "-I DOCKER-USER -p tcp --dport 444 -j ACCEPT")
        });
        let (before, dockers) = (dockers_tables(host), inbound(8000).served_by(CONTAINER, 80));
        let source = Source::closed().nat(
            "app",
            &to_container("port: 444, hairpin: true, match: { interface: eth0, port: 8443 }"),
        );
        host.deploy(source.nat("out", "action: masquerade, match: { out_interface: eth0 }"));
        arrivals.assert(VISITING, CLIENT, (CONTAINER, 444));
        arrivals.assert(HAIRPIN, HOST_ON_LAN, (CONTAINER, 444));
        host.assert_open(&[dockers]);
        host.fwagent("status").never_says("gets ahead");

        host.deploy(source.nat("late", "action: redirect, port: 8443, match: { port: 8000 }"));
        host.assert_open(&[dockers]);
        host.status()
            .warns("table ip nat, chain PREROUTING gets ahead of nat late")
            .warns("sent to 203.0.113.2:80");
        host.fwagent("rollback").exits(0);
        host.assert_open(&[dockers]);
        assert_eq!(dockers_tables(host), before);
    });
}

#[test]
fn status_warns_of_an_allow_that_another_tables_redirect_voids_and_its_remedy_works() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, &[8443]);
        let https = inbound(443).over(Family::V4);
        host.iptables(
            Family::V4,
            "nat",
            "-A PREROUTING -p tcp --dport 443 -j REDIRECT --to-ports 8443",
        );
        arrivals.assert(https, CLIENT, (HOST, 8443));
        let source = Source::closed().allow("web", "port: 443");
        host.deploy(&source);
        arrivals.assert_none(https);
        host.status()
            .warns("voids rule web")
            .warns("redirected to port 8443")
            .warns("allow tcp 8443");
        host.fwagent(&format!("explain --port 443 --from {}", CLIENT.v4))
            .says("deny: the default")
            .says("redirected to port 8443");

        host.deploy(source.allow("behind", "port: 8443"));
        arrivals.assert(https, CLIENT, (HOST, 8443));
        assert_eq!(host.status().warnings, [""; 0]);
    });
}

#[test]
fn status_warns_while_forwarding_is_off_and_fwagent_leaves_it_off() {
    scenario(|host| {
        host.sysctl("ipv6/conf/all/forwarding", "0");
        let any_family =
            Source::closed().nat("out", "action: masquerade, match: { out_interface: eth0 }");
        host.deploy(any_family.nat("tls", "action: redirect, port: 8443, match: { port: 443 }"));
        assert_eq!(host.status().warnings, [""; 0]);
        host.sysctl("ipv4/ip_forward", "0");
        host.deploy(gateway());
        host.status()
            .warns("nat app, lan-out; set the sysctl net.ipv4.ip_forward")
            .warns("net.ipv6.conf.all.forwarding");
        assert_eq!(host.run("cat /proc/sys/net/ipv4/ip_forward").stdout, "0\n");
    });
}

#[test]
fn g2_another_tables_nat_keeps_its_port_at_any_priority() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, &[22, 443]);
        host.add_foreign_chain(
            "nat hook prerouting priority 30000",
            "tcp dport 8443 redirect to :22",
        );
        host.deploy(Source::closed());
        host.commit(Source::closed().nat("app", &to_container("port: 443, match: { port: 8443 }")));
        host.sync().warns("gets ahead of nat app");
        arrivals.assert(VISITING.over(Family::V4), CLIENT, (HOST, 22));
    });
}

#[test]
fn status_warns_of_a_forward_to_loopback_until_its_remedy_is_made() {
    scenario(|host| {
        let _service = host.enter(|| std::net::TcpListener::bind("127.0.0.1:443").unwrap());
        host.deploy(
            Source::closed()
                .nat("app", "action: dnat, address: 127.0.0.1, port: 443, match: { port: 8443 }"),
        );
        host.status().warns("route_localnet");
        host.sysctl("ipv4/conf/eth0/route_localnet", "1");
        assert_eq!(host.status().warnings, [""; 0]);
        host.network.outside.enter(|| std::net::TcpStream::connect((HOST.v4, 8443)).unwrap());
    });
}
