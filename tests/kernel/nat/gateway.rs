//! A gateway through its life: staging, evidence, rollback and restore.

use super::*;

const PORTS: &[u16] = &[22, 80, 443, 8080, 8443];

/// Connections to echo servers, which stay open.
const STREAM_OUT: Flow = outbound(81).from(CONTAINER);
const STREAM_IN: Flow = inbound(8081).served_by(CONTAINER, 81);

fn with_streams() -> Source {
    gateway().nat("stream", &to_container("port: 81, match: { interface: eth0, port: 8081 }"))
}

#[test]
fn a_gateway_masquerades_its_lan_and_forwards_a_port_from_outside_and_by_hairpin() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, &[80, 443, 8443]);
        arrivals.assert(HAIRPIN.to(HOST_ON_LAN), NEIGHBOUR, (HOST_ON_LAN, 8443));
        arrivals.assert(forwarded(443), CLIENT, (CONTAINER, 443));
        host.deploy(gateway().allow("admin", "interface: lan0, port: 8443"));
        assert_is_gateway(&arrivals);
        arrivals.assert(HAIRPIN.to(HOST_ON_LAN), NEIGHBOUR, (HOST_ON_LAN, 8443));
        arrivals.assert_none(forwarded(443));
        arrivals.assert_none(forwarded(8443));
        assert_eq!(host.status().settled().warnings, [""; 0]);
        host.assert_untouched(|| host.sync());
        host.fwagent("rules --port 8443")
            .says("app")
            .says("sent to 203.0.113.2:443")
            .never_says("lan-out");
    });
}

#[test]
fn g1_removing_nat_waits_and_shows_its_users_and_rollback_brings_it_back() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.deploy(with_streams());
        let (before, open) = (host.contents(), [STREAM_OUT, STREAM_IN].map(|it| host.connect(it)));
        assert_is_gateway(&arrivals);

        host.commit(with_streams().without("lan-out").without("stream").without("app"));
        let report = host.sync().waits(&["remove"; 3]);
        for (name, user, closes) in [
            ("lan-out", CONTAINER, "out of eth0, masqueraded"),
            ("stream", CLIENT, "inbound ipv4 tcp 8081 on eth0, sent to 203.0.113.2:81"),
        ] {
            let item = report.item(name);
            assert_eq!(
                (&item.evidence["in_use"], &item.evidence["connections"]),
                (&json!(true), &json!(2)),
                "{item:#?}"
            );
            assert!(item.evidence["peers"].to_string().contains(user.v6), "{item:#?}");
            assert!(item.closes.as_ref().unwrap().contains(closes), "{item:#?}");
        }
        assert_eq!(report.item("app").evidence["packets"], 4);
        assert_is_gateway(&arrivals);
        let seen = host.sync();
        assert!(
            seen.item("app").evidence["would_drop"].to_string().contains(CLIENT.v4),
            "{seen:#?}"
        );
        host.fwagent("flows").says("would drop").says("tcp 8443");

        host.approve(&report);
        arrivals.assert(BROWSING, CONTAINER, (CLIENT, 80));
        [VISITING, HAIRPIN].into_iter().for_each(|flow| arrivals.assert_none(flow));
        open.iter().flatten().for_each(|connection| connection.echo().unwrap());

        host.fwagent("rollback").exits(0);
        assert_is_gateway(&arrivals);
        host.assert_contents(&before);
    });
}

#[test]
fn open_connections_survive_unrelated_changes_and_end_only_when_they_are_cut() {
    scenario(|host| {
        host.deploy(with_streams());
        let [outward, inward] = [STREAM_OUT, STREAM_IN].map(|it| host.connect(it));
        let assert_alive = || outward.iter().chain(&inward).for_each(|it| it.echo().unwrap());
        let more = with_streams()
            .allow("web", "port: 80")
            .nat("tls", "action: redirect, port: 444, match: { port: 443 }");
        for source in [more.clone(), more.without("app"), with_streams()] {
            host.deploy(source);
            assert_alive();
        }
        host.fwagent("rollback").exits(0);
        assert_alive();
        host.fwagent("resume");

        host.deploy(with_streams());
        host.commit(with_streams().without("stream"));
        let plan = host.sync().plan_id();
        host.fwagent(&format!("approve {plan} --cut-connections")).exits(0).says("Cut 2 open");
        inward.iter().for_each(|connection| connection.assert_cut());
        outward.iter().for_each(|connection| connection.echo().unwrap());
    });
}

#[test]
fn g4_a_forward_of_every_port_leaves_the_pins_even_one_that_comes_later() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.deploy(Source::closed().nat("dmz", &to_container("match: { interface: eth0 }")));
        arrivals.assert(inbound(80), CLIENT, (CONTAINER, 80));
        [22, 8080]
            .into_iter()
            .for_each(|port| arrivals.assert(inbound(port), CLIENT, (HOST, port)));
        host.status().warns("overrides nat dmz for inbound tcp 22");

        host.pin(&[22, 80]);
        let report = host.sync().waits(&["unpin"]);
        arrivals.assert(inbound(80), CLIENT, (HOST, 80));
        assert!(report.items()[0].opens.as_ref().unwrap().contains("8080 on eth0, sent to"));
        host.approve_item(&report.items()[0].id);
        arrivals.assert(inbound(8080), CLIENT, (CONTAINER, 8080));

        host.add_by_hand(&format!("nat_destination tcp dport 22 dnat ip to {}", CONTAINER.v4));
        host.sync().waits(&["drift"]);
        arrivals.assert(inbound(22), CLIENT, (HOST, 22));
    });
}

#[test]
fn g4_source_nat_leaves_an_outbound_pin_its_sender() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.configure(
            "reconcile.protect",
            json!([{ "name": "git", "match": { "direction": "outbound", "port": 22 } }]),
        );
        host.deploy(Source::open().nat(
            "all",
            &format!("action: snat, address: [{SECOND}], match: {{ out_interface: eth0 }}"),
        ));
        arrivals.assert(outbound(80), SECOND, (CLIENT, 80));
        arrivals.assert(outbound(22), HOST, (CLIENT, 22));
    });
}

#[test]
fn g9_nat_comes_back_after_a_reboot_a_flush_and_a_reload_of_its_listing() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.deploy(gateway());
        let before = host.contents();
        host.reboot();
        host.fwagent("restore").exits(0);
        assert_is_gateway(&arrivals);

        host.delete_rules_named("app");
        host.sync().settled();
        assert_is_gateway(&arrivals);

        host.nft(&format!("flush ruleset\n{}", host.ruleset()));
        assert_is_gateway(&arrivals);
        host.sync().settled();
        host.assert_contents(&before);
        host.fwagent("disable").says("NAT goes with the tables");
    });
}

#[test]
fn deny_rules_and_blocks_win_over_a_forwarded_port_as_it_is_dialled() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        let source = with_streams()
            .deny("abusers", &format!("from: [{STRANGER}]"))
            .rule(
                "no-office",
                &format!("action: reject, match: {{ port: 8081, from: [{OFFICE}] }}"),
            )
            .deny("not-by-hairpin", "direction: published, interface: lan0");
        host.deploy(with_streams());
        host.assert_open(&[STREAM_IN.from(OFFICE)]);
        host.commit(&source);
        let report = host.sync().waits(&["restrict"; 3]);
        assert!(report.item("no-office").closes.as_ref().unwrap().contains("sent to"));
        host.approve(&report);

        arrivals.assert(VISITING, CLIENT, (CONTAINER, 443));
        [VISITING.from(STRANGER), HAIRPIN].into_iter().for_each(|flow| arrivals.assert_none(flow));
        host.assert_refused(&[STREAM_IN.from(OFFICE)]);
        host.fwagent("flows").says(STRANGER.v4).says("abusers");

        let open = host.connect(STREAM_IN);
        host.fwagent(&format!("block --from {},{}", CLIENT.v4, CLIENT.v6))
            .exits(0)
            .never_says("stay open");
        open.iter().for_each(|connection| connection.assert_cut());
        arrivals.assert_none(VISITING);
    });
}
