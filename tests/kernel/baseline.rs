//! Under closed defaults IP keeps working: for a client, a server, a router and a bridge.

use std::io::{Read, Write};
use std::net::Ipv6Addr;

use crate::harness::*;

const MESSAGE: &[u8] = b"....some datagram";

fn add_link_local_addresses(host: &Host) {
    host.run("ip addr add fe80::1/64 dev eth0 nodad").exits(0);
    host.network.outside.run("ip addr add fe80::2/64 dev eth0 nodad").exits(0);
}

#[test]
fn a_dhcpv6_answer_may_come_from_any_port_but_only_over_the_link() {
    scenario(|host| {
        add_link_local_addresses(host);
        let client = host.udp("::", 546);
        let [near, far] = ["fe80::2", CLIENT.v6].map(|from| host.network.outside.udp(from, 0));
        let from_afar = Datagram::new(MESSAGE, &far, (HOST.v6, 546));
        from_afar.assert_reaches(&client);

        host.deploy(Source::sealed());
        Datagram::new(MESSAGE, &near, ("fe80::1", 546)).assert_reaches(&client);
        from_afar.assert_misses(&client);
    });
}

#[test]
fn a_dhcp_server_answers_under_a_closed_outbound_default_unless_a_rule_denies_it() {
    scenario(|host| {
        add_link_local_addresses(host);
        let outside = &host.network.outside;
        let (server, client) = (host.udp("0.0.0.0", 67), outside.udp("0.0.0.0", 68));
        let (server6, client6) = (host.udp("::", 547), outside.udp("fe80::2", 546));
        server6.join_multicast_v6(&"ff02::1:2".parse().unwrap(), 20).unwrap();
        let serving = Source::sealed().allow("dhcp", "service: [dhcp, dhcpv6]");
        host.deploy(&serving);

        Datagram::new(MESSAGE, &client, ("255.255.255.255", 67)).assert_reaches(&server);
        Datagram::new(MESSAGE, &client6, ("ff02::1:2", 547)).assert_reaches(&server6);
        Datagram::new(MESSAGE, &server6, ("fe80::2", 546)).assert_reaches(&client6);
        let offer = Datagram::new(MESSAGE, &server, ("255.255.255.255", 68));
        offer.assert_reaches(&client);

        host.commit(serving.deny("no-offers", "direction: outbound, protocol: udp, port: 68"));
        let report = host.sync().waits(&["restrict"]);
        assert!(report.items()[0].closes.as_ref().unwrap().contains("udp 68"), "{report:#?}");
        host.approve(&report);
        offer.assert_misses(&client);
    });
}

#[test]
fn mdns_answers_the_group_and_a_single_asker() {
    scenario(|host| {
        let outside = &host.network.outside;
        let mut exchanges = Vec::new();
        for (any, group, client) in
            [("0.0.0.0", "224.0.0.251", CLIENT.v4), ("::", "ff02::fb", CLIENT.v6)]
        {
            let [server, member] = [(&**host, 20), (outside, 21)].map(|(node, interface)| {
                let socket = node.udp(any, 5353);
                match group.parse::<Ipv6Addr>() {
                    Ok(group) => socket.join_multicast_v6(&group, interface),
                    Err(_) => socket.join_multicast_v4_n(
                        &group.parse().unwrap(),
                        &socket2::InterfaceIndexOrAddress::Index(interface),
                    ),
                }
                .unwrap();
                socket
            });
            exchanges.push((server, member, outside.udp(client, 40_000), group, client));
        }
        host.deploy(Source::sealed().allow("mdns", &format!("service: mdns, from: [{CLIENT}]")));

        for (server, member, asker, group, client) in &exchanges {
            Datagram::new(b"....question", asker, (group, 5353)).assert_reaches(server);
            Datagram::new(b"....answer", server, (group, 5353)).assert_reaches(member);
            Datagram::new(b"....answer", server, (client, 40_000)).assert_reaches(asker);
        }
    });
}

#[test]
fn a_tunnel_answers_only_the_peers_that_it_admits() {
    scenario(|host| {
        let to = |peer| [4789, 6081].map(|port| outbound(port).udp().to(peer));
        host.assert_open(&[to(CLIENT), to(OFFICE), to(STRANGER)].concat());
        let peers = format!("service: [vxlan, geneve], from: [{OFFICE}, {STRANGER}]");
        host.deploy(
            Source::sealed().rule(
                "overlay",
                &format!("match: {{ {peers} }}, except: {{ from: [{STRANGER}] }}"),
            ),
        );
        host.fwagent(&format!(
            "allow --service vxlan --service geneve --from {},{}",
            CLIENT.v4, CLIENT.v6
        ))
        .exits(0);

        host.assert_open(&[to(OFFICE), to(CLIENT)].concat());
        host.assert_closed(&to(STRANGER));
    });
}

#[test]
fn an_icmp_type_that_conntrack_does_not_track_follows_the_rules() {
    scenario(|host| {
        // An IPv4 router advertisement with its checksum, and an RPL message.
        let messages = [
            (Family::V4, [9, 0, 0xf2, 0xf9, 1, 2, 3, 4]),
            (Family::V6, [155, 0, 0, 0, 1, 2, 3, 4]),
        ];
        let passes = |expected: [bool; 2]| {
            for (family, message) in messages {
                let (ours, theirs) = (host.icmp(family), host.network.outside.icmp(family));
                let ways = [(&theirs, HOST, &ours), (&ours, CLIENT, &theirs)];
                for ((sender, to, receiver), passes) in ways.into_iter().zip(expected) {
                    let datagram = Datagram::new(&message, sender, (&to.ip(family).to_string(), 0));
                    if passes {
                        datagram.assert_reaches(receiver);
                    } else {
                        datagram.assert_misses(receiver);
                    }
                }
            }
        };
        let both_ways = |protocol, kind| {
            format!("direction: [inbound, outbound], protocol: {protocol}, icmp_type: {kind}")
        };
        let allowed = Source::sealed()
            .allow("v4", &both_ways("icmp", 9))
            .allow("v6", &both_ways("icmpv6", 155));

        host.deploy(&allowed);
        passes([true, true]);
        host.deploy(allowed.deny("ban", &format!("from: [{CLIENT}]")));
        passes([false, true]);
        host.deploy(Source::sealed());
        passes([false, false]);
    });
}

#[test]
fn a_bridge_carries_allowed_ipv6_under_a_closed_forward_default() {
    scenario(|host| {
        let (outside, inside) = (&host.network.outside, &host.network.inside);
        let guest = "2001:db8:a::2";
        for line in [
            "link add br0 type bridge",
            "link set eth0 master br0",
            "link set lan0 master br0",
            "link set br0 up",
        ] {
            host.run(&format!("ip {line}")).exits(0);
        }
        let is_filtered = host.enter(|| std::fs::exists("/proc/sys/net/bridge").unwrap());
        assert!(is_filtered, "this test needs `modprobe br_netfilter`");
        host.sysctl("bridge/bridge-nf-call-ip6tables", "1");
        inside.run(&format!("ip addr add {guest}/64 dev eth0 nodad")).exits(0);
        let ports = || host.run("ip -details link show master br0").stdout;
        eventually("both ports forward", || ports().matches("state forwarding").count() == 2);
        let sender = outside.udp(CLIENT.v6, 0);
        let to = |port| Datagram::new(MESSAGE, &sender, (guest, port));
        to(81).assert_reaches(&inside.udp(guest, 81));

        host.deploy(
            Source::sealed().allow("guests", "direction: forward, protocol: udp, port: 80"),
        );
        for node in [outside, inside] {
            node.run("ip neigh flush all").exits(0);
        }
        to(80).assert_reaches(&inside.udp(guest, 80));
        to(81).assert_misses(&inside.udp(guest, 81));
    });
}

#[test]
fn a_router_forwards_no_neighbour_discovery() {
    scenario(|host| {
        let (sender, receiver) =
            (host.network.outside.icmp(Family::V6), host.network.inside.icmp(Family::V6));
        sender.set_unicast_hops_v6(255).unwrap();
        let solicitation = Datagram::new(&[135, 0, 0, 0, 1, 2, 3, 4], &sender, (CONTAINER.v6, 0));
        solicitation.assert_reaches(&receiver);
        host.deploy(Source::sealed());
        solicitation.assert_misses(&receiver);
    });
}

/// Opens connections while nothing tracks any. Once `close` has run, either end of one may speak first.
fn assert_idle_connections_survive(host: &Host, close: impl Fn()) {
    let (ours, theirs) = (host.listen(7000), host.network.outside.listen(7000));
    let mut connections = Vec::new();
    for family in [Family::V4, Family::V6].repeat(2) {
        let outbound =
            host.enter(|| std::net::TcpStream::connect((CLIENT.ip(family), 7000)).unwrap());
        connections.extend([
            host.accept_from(&ours, CLIENT, family),
            [outbound, theirs.accept().unwrap().0],
        ]);
    }
    connections[4..].iter_mut().for_each(|ends| ends.reverse());
    close();
    for [speaker, hearer] in &mut connections {
        hearer.set_read_timeout(Some(ANSWER)).unwrap();
        speaker.write_all(b"x").unwrap();
        hearer.read_exact(&mut [0]).unwrap_or_else(|error| panic!("{speaker:?}: {error}"));
    }
}

#[test]
fn connections_older_than_conntrack_survive_the_first_closed_default() {
    scenario(|host| assert_idle_connections_survive(host, || host.deploy(Source::sealed())));
}

#[test]
fn connections_older_than_conntrack_survive_provisioning() {
    scenario(|host| {
        host.commit(Source::sealed());
        assert_idle_connections_survive(host, || drop(host.fwagent("sync --provision").exits(0)));
    });
}

#[test]
fn connections_made_while_the_host_was_disabled_survive_its_return() {
    scenario(|host| {
        host.deploy(Source::sealed());
        host.fwagent("disable").exits(0);
        assert_idle_connections_survive(host, || drop(host.fwagent("resume").exits(0)));
    });
}
