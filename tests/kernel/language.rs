//! Each part of the source language does to real packets what it says.

use crate::harness::*;

/// With `source` live, `open` still passes and `closed`, which passed before, does not.
#[track_caller]
fn divides(host: &Host, source: impl std::fmt::Display, open: &[Flow], closed: &[Flow]) {
    host.assert_open(closed);
    host.deploy(source);
    host.assert_open(open);
    host.assert_closed(closed);
    host.assert_untouched(|| host.sync().settled());
}

#[test]
fn ports_ranges_and_protocols() {
    scenario(|host| {
        let source = Source::closed()
            .allow("range", "port: [80, 8000-8002]")
            .allow("both", "protocol: [tcp, 17], port: 53")
            .allow("replies", "protocol: udp, source_port: 123");
        let ntp = inbound(999).udp();
        let open = [
            inbound(80),
            inbound(8000),
            inbound(8002),
            inbound(53),
            inbound(53).udp(),
            ntp.source_port(123),
        ];
        divides(host, source, &open, &[inbound(7999), inbound(8003), inbound(80).udp(), ntp]);
    });
}

#[test]
fn addresses_networks_ranges_and_families() {
    scenario(|host| {
        let source = Source::closed()
            .allow("net", "port: 80, from: [198.51.100.0/25, \"2001:db8:1::/48\"]")
            .allow(
                "range",
                "port: 81, from: [198.51.100.8-198.51.100.200, \"2001:db8:2::1-2001:db8:2::c8\"]",
            )
            .allow("v4-address", &format!("port: 82, to: {}", HOST.v4))
            .allow("v6-only", "port: 83, family: ipv6");
        let open = [
            inbound(80).from(OFFICE),
            inbound(81).from(STRANGER),
            inbound(82).over(Family::V4),
            inbound(83).over(Family::V6),
        ];
        let closed = [
            inbound(80).from(STRANGER),
            inbound(81).from(OFFICE),
            inbound(82).over(Family::V6),
            inbound(83).over(Family::V4),
        ];
        divides(host, source, &open, &closed);
    });
}

#[test]
fn a_deny_wins_over_an_allow_except_where_it_says_so() {
    scenario(|host| {
        let block = "action: deny, match: { from: [198.51.100.0/24, \"2001:db8::/46\"] }, \
                     except: [{ from: office }, { port: 81 }]";
        let source = Source::closed().set("office", &[OFFICE]).allow("a-web", "port: 80-81");
        let open = [inbound(80), inbound(80).from(OFFICE), inbound(81).from(STRANGER)];
        // An exception to a deny is not an allow.
        let closed = [inbound(80).from(STRANGER), inbound(82).from(OFFICE)];
        divides(host, source.rule("z-block", block), &open, &closed);
    });
}

#[test]
fn an_exception_to_an_allow_is_not_a_deny() {
    scenario(|host| {
        let source = Source::closed()
            .rule("a-web", &format!("match: {{ port: 80-81 }}, except: {{ from: [{STRANGER}] }}"))
            .allow("b-public", "port: 81");
        divides(
            host,
            source,
            &[inbound(80), inbound(81).from(STRANGER)],
            &[inbound(80).from(STRANGER)],
        );
    });
}

#[test]
fn reject_answers_at_once() {
    scenario(|host| {
        let flows = [inbound(113), inbound(113).udp(), outbound(113), forwarded(113)];
        host.assert_open(&flows);
        let ident = "direction: [inbound, outbound, forward], protocol: [tcp, udp], port: 113";
        host.deploy(
            Source::sealed().rule("ident", &format!("action: reject, match: {{ {ident} }}")),
        );
        host.assert_refused(&flows);
    });
}

#[test]
fn services_built_in_and_defined() {
    scenario(|host| {
        let source = Source::closed().allow("known", "service: [https, dns, game]");
        let game =
            "services: { game: [{ protocol: udp, port: 27015 }, { protocol: tcp, port: 27016 }] }";
        let open =
            [inbound(443), inbound(53), inbound(53).udp(), inbound(27015).udp(), inbound(27016)];
        divides(host, format!("{source}{game}"), &open, &[inbound(27015), inbound(27016).udp()]);
    });
}

#[test]
fn icmp_types_in_both_families() {
    scenario(|host| {
        let ping = inbound(0).ping();
        let source =
            Source::sealed().allow("ping", &format!("icmp_type: echo-request, from: [{OFFICE}]"));
        divides(
            host,
            source,
            &[ping.from(OFFICE)],
            &[ping, outbound(0).ping(), forwarded(0).ping()],
        );
    });
}

#[test]
fn interfaces_by_name_and_by_prefix() {
    scenario(|host| {
        let source = Source::sealed()
            .allow("lan", "port: 80, interface: lan0")
            .allow("uplink", "port: 81, interface: eth*")
            .allow("to-lan", "direction: outbound, port: 82, interface: lan0")
            .allow("routed", "direction: forward, interface: eth0, out_interface: lan*");
        let open =
            [inbound(80).from(CONTAINER), inbound(81), outbound(82).to(CONTAINER), forwarded(83)];
        let closed =
            [inbound(80), inbound(81).from(CONTAINER), outbound(82), outbound(83).from(CONTAINER)];
        divides(host, source, &open, &closed);
    });
}

#[test]
fn an_interface_may_appear_after_its_rule() {
    scenario(|host| {
        host.assert_open(&[inbound(80)]);
        host.deploy(Source::closed().allow("vpn", "port: 80, interface: wg0"));
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_closed(&[inbound(80)]);

        // Linux 6.1 renames only a link that is down already.
        host.run("ip link set lan0 down").exits(0);
        host.run("ip link set lan0 name wg0").exits(0);
        host.run("ip link set wg0 up").exits(0);
        host.assert_open(&[inbound(80).from(CONTAINER).over(Family::V4)]);
    });
}

#[test]
fn a_limit_per_source_cuts_off_only_the_source_that_exceeds_it() {
    scenario(|host| {
        let limited = "match: { port: 80 }, limit: { rate: 2/hour, per: source }";
        host.deploy(Source::closed().rule("web", limited));
        let first = host.connect(inbound(80));
        host.assert_open(&[inbound(80)]);

        host.assert_closed(&[inbound(80)]);
        host.assert_open(&[inbound(80).from(OFFICE)]);
        first.iter().for_each(|connection| connection.echo().unwrap());
        // The kernel's own record of each source is not drift.
        host.assert_untouched(|| host.sync().settled());
    });
}

#[test]
fn a_plain_limit_is_shared_by_all_sources_and_families() {
    scenario(|host| {
        host.assert_open(&[inbound(80).from(OFFICE)]);
        host.deploy(Source::closed().rule("web", "match: { port: 80 }, limit: { rate: 2/hour }"));
        host.assert_open(&[inbound(80)]);
        host.assert_closed(&[inbound(80).from(OFFICE)]);
    });
}

#[test]
fn an_empty_set_matches_nobody() {
    scenario(|host| {
        let source = Source::closed().set("nobody", &[""; 0]).allow("web", "port: 80");
        let source = source.allow("db", "port: 5432, from: nobody").deny("block", "from: nobody");
        divides(host, source, &[inbound(80)], &[inbound(5432)]);
    });
}

#[test]
fn files_are_merged_and_chosen_by_host_labels() {
    scenario(|host| {
        host.configure("host.labels", json!({ "role": "web", "site": "ams-2" }));
        let file = |path: &str, text: &str| write(format!("{REPO}/{path}"), text);
        file(
            "teams/web.yml",
            "hosts: { role: [api, web] }\nrules: [{ name: web, match: { port: 80 } }]",
        );
        file("teams/db.yaml", "hosts: { role: db }\nrules: [{ name: db, match: { port: 81 } }]");
        file(".drafts/x.yaml", "rules: [{ name: draft, match: { port: 82 } }]");
        file("sets.yaml", "sets: { staff: { file: lists/staff.txt } }");
        file("lists/staff.txt", &format!("# staff\n{}\n\n{} # desk\n", OFFICE.v4, OFFICE.v6));
        let source = Source::closed()
            .rule("mine", "hosts: { name: web-*, site: ams-? }, match: { port: 83, from: staff }")
            .rule("elsewhere", "hosts: { role: web, site: fra-* }, match: { port: 84 }");
        let closed = [inbound(81), inbound(82), inbound(83), inbound(84)];
        divides(host, source, &[inbound(80), inbound(83).from(OFFICE)], &closed);
    });
}

#[test]
fn loopback_and_neighbour_discovery_work_under_closed_defaults() {
    scenario(|host| {
        host.deploy(Source::sealed().allow("web", "port: 80"));
        for node in [&host.network.host, &host.network.outside] {
            node.run("ip neighbour flush all").exits(0);
        }
        host.assert_open(&[inbound(80), inbound(81).from(HOST), inbound(81).from(HOST).udp()]);
    });
}

#[test]
fn dhcp_renewals_work_under_closed_defaults() {
    scenario(|host| {
        host.deploy(Source::sealed());
        let (v4, v6) = (Family::V4, Family::V6);
        host.assert_open(&[
            outbound(67).udp().source_port(68).over(v4),
            outbound(547).udp().source_port(546).over(v6),
        ]);
    });
}

#[test]
fn a_dhcp_server_may_answer_from_another_address_than_was_asked() {
    scenario(|host| {
        host.deploy(Source::closed());
        // To conntrack, the answer to a broadcast is a new exchange.
        host.assert_open(&[inbound(68).udp().source_port(67).over(Family::V4)]);
    });
}

#[test]
fn untidy_spellings_mean_the_same_as_tidy_ones() {
    scenario(|host| {
        let tidy = Source::closed().allow("web", "port: [80, 443], from: 192.0.2.0/24");
        host.deploy(tidy.deny("block", "protocol: udp, from: \"2001:db8::/32\""));

        host.commit(
            "\u{feff}defaults: { inbound: DENY }\r\nrules:  \r\n\
             - { name: block, action: Deny, match: { protocol: UDP, \
                 from: \"2001:0DB8:0::/32\" } }\r\n\
             - { name: web, match: { port: [443, \"80\", \" 80 \"], from: 192.0.2.7/24 } }\r\n",
        );
        host.assert_untouched(|| host.fwagent("sync").exits(0).says("192.0.2.7/24"));
    });
}

#[test]
fn whole_address_spaces_and_overlapping_members_settle_at_once() {
    scenario(|host| {
        let overlapping =
            ["10.0.0.0/8", "10.1.0.0/16", "11.0.0.0/8", "255.255.255.255", "0.0.0.0", "\"::/0\""];
        let source =
            Source::closed().set("many", &overlapping).allow("some", "port: 81, from: many");
        let source = source.allow("anyone", "port: [80, 65535], from: 0.0.0.0/0");
        let open = [inbound(65535).over(Family::V4), inbound(81).over(Family::V6)];
        divides(host, source, &open, &[inbound(80).over(Family::V6), inbound(81).over(Family::V4)]);
    });
}
