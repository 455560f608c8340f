//! Each kind of NAT, and which changes of it wait.

use super::*;

const PORTS: &[u16] = &[80, 443, 7000, 7001, 7002, 8443, 9000, 9001, 9002];

fn every_kind() -> Source {
    let mail = format!(
        "action: snat, address: [{SECOND}], port: 40000-40100, match: {{ from: [{NEIGHBOUR}], port: 80 }}"
    );
    Source::with_defaults("inbound: deny, published: deny")
        .nat("mail", &mail)
        .nat("rest", &format!("action: masquerade, match: {{ direction: forward, out_interface: eth0 }}, except: {{ from: [{NEIGHBOUR}] }}"))
        .nat("https", "action: redirect, port: 8443, log: true, match: { port: 443 }")
        .nat("kept", &to_container("match: { port: 7000-7002 }, expires: 2099-01-01T00:00:00Z"))
        .nat("shifted", &to_container(&format!("port: 9000-9002, hairpin: [{LAN}], match: {{ port: 6000-6002, from: [{OFFICE}] }}")))
        .nat("proxy", &format!("action: redirect, port: 9000, match: {{ interface: lan0, to: [{STRANGER}], port: 7443 }}"))
        .nat("own", &format!("action: dnat, address: [{HOST_ON_LAN}], port: 80, match: {{ port: 81 }}"))
}

fn assert_every_kind(arrivals: &Arrivals<'_>) {
    arrivals.assert(BROWSING.from(NEIGHBOUR), SECOND, (CLIENT, 80));
    arrivals.assert(outbound(443).from(NEIGHBOUR), NEIGHBOUR, (CLIENT, 443));
    arrivals.assert(BROWSING, HOST, (CLIENT, 80));
    arrivals.assert(outbound(80).from(SECOND), SECOND, (CLIENT, 80));
    arrivals.assert(inbound(443).over(Family::V4), CLIENT, (HOST, 8443));
    arrivals.assert(forwarded(443), CLIENT, (CONTAINER, 443));
    for step in 0..3 {
        arrivals.assert(inbound(7000 + step), CLIENT, (CONTAINER, 7000 + step));
        arrivals.assert(inbound(6000 + step).from(OFFICE), OFFICE, (CONTAINER, 9000 + step));
    }
    arrivals.assert(inbound(6001).from(NEIGHBOUR), HOST_ON_LAN, (CONTAINER, 9001));
    arrivals.assert(outbound(7443).from(CONTAINER).to(STRANGER), CONTAINER, (HOST_ON_LAN, 9000));
    arrivals.assert(inbound(81), CLIENT, (HOST_ON_LAN, 80));
    [8443, 6000, 80].into_iter().for_each(|port| arrivals.assert_none(inbound(port)));
}

#[test]
fn each_kind_translates_both_families_and_admits_no_more_than_it_matches() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.deploy(every_kind());
        assert_every_kind(&arrivals);
        assert!(arrivals.of(&[inbound(443).over(Family::V6)])[0].is_some_and(|it| it.port == 8443));
        host.assert_untouched(|| host.sync().settled());
        host.spare_node().nft(&host.ruleset());
    });
}

#[test]
fn nft_loads_rendered_nat_that_does_the_same() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.commit(every_kind());
        write("rendered.json", host.fwagent(&format!("render {REPO}")).exits(0).stdout);
        host.run("nft --json --file rendered.json").exits(0);
        assert_every_kind(&arrivals);
    });
}

#[test]
fn g2_nat_applies_by_itself_only_where_it_touches_nothing_that_passes() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        let base =
            Source::with_defaults("inbound: deny, outbound: deny, forward: deny, published: deny")
                .allow("web", "port: 80");
        host.deploy(&base);
        let forwarded = "direction: forward, from: lan, out_interface: eth0";
        let gateway = gateway()
            .allow("web", "port: 80")
            .nat("lan-out", &format!("action: masquerade, match: {{ {forwarded} }}"));
        host.commit(
            gateway.to_string().replace("inbound: deny,", "inbound: deny, outbound: deny,"),
        );
        host.sync().settled();
        assert_is_gateway(&arrivals);

        let live = Source::closed()
            .allow("web", "port: 80")
            .nat("app", &to_container("port: 443, match: { port: 8443 }"));
        host.deploy(&live);
        for (changed, closes) in [
            (
                live.nat("tls", "action: redirect, port: 443, match: { port: 80 }"),
                "tcp 80 without NAT",
            ),
            (
                live.nat("out", "action: masquerade, match: { out_interface: eth0 }"),
                "out of eth0 without NAT",
            ),
            (
                live.nat("app", &to_container("port: 80, match: { port: 8443 }")),
                "sent to 203.0.113.2:443",
            ),
            (
                live.nat("app", &to_container("port: 443, hairpin: true, match: { port: 8443 }")),
                "from the network of",
            ),
        ] {
            host.commit(changed);
            let report = host.sync().waits(&["restrict"]);
            assert!(report.items()[0].closes.as_ref().unwrap().contains(closes), "{report:#?}");
            arrivals.assert(inbound(80), CLIENT, (HOST, 80));
            arrivals.assert(BROWSING, CONTAINER, (CLIENT, 80));
            arrivals.assert(VISITING, CLIENT, (CONTAINER, 443));
        }
        host.commit(
            live.without("app").nat("renamed", &to_container("port: 443, match: { port: 8443 }")),
        );
        host.sync().settled();
        host.commit(live.without("app").nat(
            "renamed",
            &to_container("port: 443, hairpin: true, match: { port: 7443, interface: eth0 }"),
        ));
        host.sync().waits(&["remove"]);
        arrivals.assert(inbound(7443), CLIENT, (CONTAINER, 443));
    });
}

#[test]
fn g3_removing_a_forward_waits_with_the_deny_for_the_port_that_it_hid() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        host.deploy(Source::open().nat("app", &to_container("port: 443, match: { port: 8443 }")));
        host.commit(Source::open().deny("hidden", "port: 8443"));
        let report = host.sync().waits(&["remove"]);
        assert!(report.items()[0].summary.contains("together with adding hidden"));
        host.approve(&report);
        arrivals.assert_none(VISITING);
    });
}

#[test]
fn a_member_that_would_be_diverted_waits_like_the_rule_would() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, PORTS);
        let source = Source::open().nat("app", &to_container("match: { port: 80, from: testers }"));
        host.deploy(source.set("testers", &[OFFICE]));
        host.commit(source.set("testers", &[OFFICE, CLIENT]));
        let report = host.sync().waits(&["restrict"]);
        arrivals.assert(inbound(80), CLIENT, (HOST, 80));
        host.approve(&report);
        arrivals.assert(inbound(80), CLIENT, (CONTAINER, 80));
    });
}

#[test]
fn entries_that_overlap_are_an_invalid_source() {
    scenario(|host| {
        host.deploy(gateway());
        host.commit(
            gateway().nat("tls", "action: redirect, port: 443, match: { port: 8000-9000 }"),
        );
        for command in ["sync".into(), format!("check {REPO}")] {
            host.assert_untouched(|| host.fwagent(&command))
                .exits(1)
                .says("nat `tls` overlaps nat `app` at policy.yaml:");
        }
    });
}

#[test]
fn a_forward_that_has_ended_takes_its_connections_with_it() {
    scenario(|host| {
        let stream = inbound(8081).served_by(CONTAINER, 81);
        host.deploy(Source::closed());
        let end = jiff::Timestamp::now() + patiently(std::time::Duration::from_secs(4));
        host.deploy(Source::closed().nat(
            "brief",
            &to_container(&format!("port: 81, match: {{ port: 8081 }}, expires: {end:.0}")),
        ));
        host.assert_open(&[stream]);
        let open = host.connect(stream);
        eventually("the forward has ended", || jiff::Timestamp::now() > end);
        host.assert_closed(&[stream]);
        host.sync().settled();
        open.iter().for_each(|connection| connection.assert_cut());
        assert_eq!(host.rules_named("brief").len(), 0);
    });
}
