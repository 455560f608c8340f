//! Hosts that real ufw and real firewalld have set up. Both run from a private copy of their files.

use std::path::Path;
use std::process::{Command, Stdio};

use super::{Import, crossings, survey};
use crate::harness::*;

const UNPACKED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/firewalls");
const PYTHON: &str = "env PYTHONPATH=/run/lab/peer/usr/lib/python3/dist-packages /usr/bin/python3";
const PORTS: &[u16] = &[80, 23, 25, 443, 5432];
const GATEWAY_PORTS: &[u16] = &[80, 443, 8443];

fn copy_peers() {
    assert!(
        Path::new(UNPACKED).exists(),
        "ufw and firewalld are missing; run scripts/unpack-firewalls"
    );
    std::os::unix::fs::symlink(UNPACKED, "unpacked").unwrap();
    run("cp -r unpacked/ peer");
}

fn ufw(host: &Host, arguments: &str) {
    let folders = "--rootdir=/run/lab/peer --datadir=/run/lab/peer";
    host.run(&format!("{PYTHON} peer/usr/sbin/ufw {folders} {arguments}")).exits(0);
}

fn install_ufw() {
    copy_peers();
    for file in [
        "ufw.conf",
        "before.rules",
        "after.rules",
        "user.rules",
        "before6.rules",
        "after6.rules",
        "user6.rules",
    ] {
        run(&format!("cp peer/usr/share/ufw/{file} peer/etc/ufw/"));
    }
    // It would load modules and set kernel parameters, which are not this test's to change.
    let defaults = read("peer/etc/default/ufw") + "IPT_SYSCTL=\nIPT_MODULES=\n";
    write("peer/etc/default/ufw", defaults);
}

#[test]
fn a_ufw_host_moves_over_with_no_gap() {
    scenario(|host| {
        install_ufw();
        let (stranger, office) = (STRANGER.v4, OFFICE.v6);
        ufw(host, "allow 443/tcp");
        ufw(host, &format!("deny from {stranger}"));
        ufw(host, "allow 80");
        ufw(host, "reject 23/tcp");
        ufw(host, &format!("allow from {office} to any port 5432 proto tcp"));
        ufw(host, "limit 2222/tcp");
        ufw(host, "deny out 25/tcp");
        ufw(host, "route allow in on eth0 to any port 443 proto tcp");
        ufw(host, "--force enable");

        let import = Import::of(host, "");
        let limit = import.difference("recent");
        assert_eq!(limit.effect, "more-open");
        assert!(limit.summary.contains("2222"), "{limit:?}");
        let open = import.takes_over(host, &survey(PORTS), || ufw(host, "disable"));
        let from_stranger = |port| inbound(port).from(STRANGER).over(Family::V4);
        assert!(open.contains(&from_stranger(443)) && !open.contains(&from_stranger(80)));
    });
}

#[test]
fn a_ufw_gateway_moves_over_from_its_files_as_from_the_live_host() {
    scenario(|host| {
        install_ufw();
        let arrivals = Arrivals::on(host, GATEWAY_PORTS);
        for (file, target) in
            [("before", CONTAINER.v4.to_owned()), ("before6", format!("[{}]", CONTAINER.v6))]
        {
            let file = format!("peer/etc/ufw/{file}.rules");
            let nat = format!(
                "*nat\n-A PREROUTING -i eth0 -p tcp --dport 8443 -j DNAT --to-destination {target}:443\n\
                 -A POSTROUTING -o eth0 -j MASQUERADE\nCOMMIT\n"
            );
            write(&file, nat + &read(&file));
        }
        ufw(host, "allow 80/tcp");
        ufw(host, "route allow in on lan0 out on eth0");
        ufw(host, "route allow in on eth0 to any port 443 proto tcp");
        ufw(host, "--force enable");
        arrivals.assert(inbound(8443), CLIENT, (CONTAINER, 443));
        arrivals.assert(outbound(80).from(CONTAINER), HOST, (CLIENT, 80));

        let import = Import::of(host, "peer/etc/ufw");
        assert_eq!(Import::of(host, "").body(), import.body());
        import.takes_over_nat(host, &arrivals, &crossings(GATEWAY_PORTS), || {
            ufw(host, "disable");
            host.nft("delete table ip nat; delete table ip6 nat");
        });
    });
}

/// Gives what stops it.
fn start_firewalld(host: &Host) -> impl FnOnce() {
    write(
        "bus.conf",
        r#"<busconfig><listen>unix:path=/run/lab/bus</listen><policy context="default">
            <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#,
    );

    let start = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/lab/bus");
        host.enter(|| command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap())
    };
    let mut bus = start("dbus-daemon --config-file=bus.conf");
    eventually("the bus is up", || Path::new("bus").exists());
    let mut firewalld = start(&format!(
        "{PYTHON} peer/usr/sbin/firewalld --nofork --nopid --log-target console \
             --system-config /run/lab/peer/etc/firewalld --default-config /run/lab/peer/usr/lib/firewalld"
    ));
    let state = format!("{PYTHON} peer/usr/bin/firewall-cmd --state");
    eventually("firewalld runs", || start(&state).wait().unwrap().success());

    move || {
        run(&format!("kill {}", firewalld.id()));
        firewalld.wait().unwrap();
        bus.kill().and_then(|()| bus.wait()).unwrap();
        assert!(!host.ruleset().contains("firewalld"));
    }
}

fn zone(name: &str, body: String) {
    write(format!("peer/etc/firewalld/zones/{name}.xml"), format!("<zone>{body}</zone>"));
}

#[test]
fn a_firewalld_gateway_moves_over_with_its_masquerade_and_its_forwarded_port() {
    scenario(|host| {
        copy_peers();
        let arrivals = Arrivals::on(host, GATEWAY_PORTS);
        let forward = |(family, target)| {
            format!(
                r#"<rule family="{family}"><masquerade/></rule>
                <rule family="{family}"><forward-port port="8443" protocol="tcp" to-port="443" to-addr="{target}"/></rule>"#
            )
        };
        let nat = [("ipv4", CONTAINER.v4), ("ipv6", CONTAINER.v6)].map(forward).concat();
        zone("public", format!(r#"<interface name="eth0"/><service name="http"/>{nat}"#));
        write(
            "peer/etc/firewalld/zones/trusted.xml",
            r#"<zone target="ACCEPT"><interface name="lan0"/></zone>"#,
        );
        let stop = start_firewalld(host);
        arrivals.assert(inbound(8443), CLIENT, (CONTAINER, 443));
        arrivals.assert(outbound(80).from(CONTAINER), HOST, (CLIENT, 80));

        let import = Import::of(host, "");
        write("listing.json", host.run("nft --json list ruleset").stdout);
        assert_eq!(Import::of(host, "listing.json").body(), import.body());
        import.takes_over_nat(host, &arrivals, &crossings(GATEWAY_PORTS), stop);
    });
}

#[test]
fn a_firewalld_host_moves_over_with_no_gap() {
    scenario(|host| {
        copy_peers();
        let (stranger, office) = (STRANGER.v4, OFFICE.v6);
        zone(
            "public",
            format!(
                r#"<service name="http"/><port port="80" protocol="udp"/>
            <rule family="ipv4"><source address="{stranger}"/><drop/></rule>"#
            ),
        );
        zone("work", format!(r#"<source address="{office}"/><service name="postgresql"/>"#));
        write(
            "peer/etc/firewalld/zones/trusted.xml",
            r#"<zone target="ACCEPT"><interface name="lan0"/></zone>"#,
        );
        let stop = start_firewalld(host);

        let import = Import::of(host, "");
        assert_eq!(import.difference("reverse path").table.as_deref(), Some("inet firewalld"));
        write("listing.json", host.run("nft --json list ruleset").stdout);
        assert_eq!(Import::of(host, "listing.json").body(), import.body());

        let open = import.takes_over(host, &survey(PORTS), stop);
        let database = |from| inbound(5432).from(from).over(Family::V6);
        assert!(open.contains(&database(OFFICE)) && !open.contains(&database(CLIENT)));
    });
}
