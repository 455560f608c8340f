//! Ports that Docker publishes by DNAT, which never pass the input hook.

use crate::harness::*;

const WEB: Flow = inbound(8000).served_by(CONTAINER, 80);
const DATABASE: Flow = inbound(5432).served_by(CONTAINER, 5432);
const FROM_CONTAINER: Flow = outbound(443).from(CONTAINER);

/// The rules of `docker run -p 8000:80 -p 5432:5432`.
pub fn start_docker(host: &Host) {
    for (family, container, network) in [
        (Family::V4, CONTAINER.v4.to_owned(), "203.0.113.0/24"),
        (Family::V6, format!("[{}]", CONTAINER.v6), "2001:db8:c::/64"),
    ] {
        let nat = format!(
            ":DOCKER - [0:0]
            -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
            -A POSTROUTING -s {network} ! -o lan0 -j MASQUERADE
            -A DOCKER -i lan0 -j RETURN
            -A DOCKER ! -i lan0 -p tcp --dport 8000 -j DNAT --to-destination {container}:80
            -A DOCKER ! -i lan0 -p tcp --dport 5432 -j DNAT --to-destination {container}:5432"
        );
        let container = CONTAINER.ip(family);
        let filter = format!(
            ":FORWARD DROP [0:0]
            :DOCKER - [0:0]
            :DOCKER-USER - [0:0]
            -A FORWARD -j DOCKER-USER
            -A FORWARD -o lan0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
            -A FORWARD -o lan0 -j DOCKER
            -A FORWARD -i lan0 ! -o lan0 -j ACCEPT
            -A DOCKER -d {container} ! -i lan0 -o lan0 -p tcp --dport 80 -j ACCEPT
            -A DOCKER -d {container} ! -i lan0 -o lan0 -p tcp --dport 5432 -j ACCEPT
            -A DOCKER-USER -j RETURN"
        );
        host.iptables(family, "nat", &nat);
        host.iptables(family, "filter", &filter);
    }
    host.assert_open(&[WEB, WEB.from(OFFICE), DATABASE, DATABASE.from(OFFICE), FROM_CONTAINER]);
}

pub fn dockers_tables(host: &Host) -> [String; 4] {
    ["ip nat", "ip filter", "ip6 nat", "ip6 filter"].map(|name| host.list(&format!("table {name}")))
}

fn web_for_the_office() -> Source {
    Source::with_defaults("inbound: deny, published: deny")
        .allow("web", &format!("direction: published, port: 8000, from: [{OFFICE}]"))
}

#[test]
fn a_published_rule_admits_one_source_and_leaves_docker_alone() {
    scenario(|host| {
        start_docker(host);
        let before = dockers_tables(host);
        host.deploy(web_for_the_office());

        host.assert_open(&[WEB.from(OFFICE), FROM_CONTAINER, FROM_CONTAINER.udp()]);
        host.assert_closed(&[WEB, DATABASE.from(OFFICE)]);
        assert_eq!(host.status().warnings, [""; 0]);
        assert_eq!(dockers_tables(host), before);

        host.fwagent("rollback").exits(0);
        host.assert_open(&[WEB]);
        assert_eq!(dockers_tables(host), before);
    });
}

/// moby 4737
#[test]
fn status_warns_of_each_published_port_that_bypasses_a_closed_default() {
    scenario(|host| {
        start_docker(host);
        host.deploy(Source::closed());
        host.assert_open(&[WEB, DATABASE]);
        host.fwagent("status").exits(0).says("tcp 5432, 8000").says("direction: published");

        host.deploy(Source::closed().deny("database", "direction: published, port: 5432"));
        host.assert_closed(&[DATABASE]);
        let warnings = host.status().warnings.concat();
        assert!(warnings.contains("8000") && !warnings.contains("5432"), "{warnings}");
    });
}

#[test]
fn a_staged_published_default_shows_who_uses_the_containers() {
    scenario(|host| {
        start_docker(host);
        host.commit(Source::with_defaults("inbound: allow, published: deny"));
        host.sync();
        let _open = [host.connect(WEB), host.connect(FROM_CONTAINER)];

        let report = host.sync().waits(&["restrict"]);
        let evidence = &report.items()[0].evidence;
        assert_eq!(evidence["connections"], 2);
        assert_eq!(evidence["would_drop"]["packets"], 2);
        let dialled = json!([{ "protocol": "tcp", "port": 8000, "packets": 2 }]);
        assert_eq!(evidence["would_drop"]["services"], dialled);
    });
}

#[test]
fn block_stops_an_open_connection_to_a_container() {
    scenario(|host| {
        start_docker(host);
        host.deploy(Source::closed());
        let (doomed, spared) = (host.connect(WEB), host.connect(DATABASE));

        host.fwagent("block --direction published --port 8000").exits(0);
        doomed.iter().for_each(|connection| connection.assert_cut());
        spared.iter().for_each(|connection| connection.echo().unwrap());
        host.assert_closed(&[WEB]);
    });
}

#[test]
fn explain_follows_a_published_port_through_dockers_rules() {
    scenario(|host| {
        start_docker(host);
        host.deploy(web_for_the_office());
        for family in [Family::V4, Family::V6] {
            let explain = |flags, from: Address| {
                let (from, to) = (from.ip(family), HOST.ip(family));
                let packet = format!("--from {from} --to {to} --port 8000 --interface eth0");
                host.fwagent(&format!("explain {packet} {flags}")).exits(0)
            };
            let arrival = format!("arrives at {} port 80", CONTAINER.ip(family));
            explain("", OFFICE).says("allow: rule web").says(&arrival);
            explain("", CLIENT).says("deny: the default").never_says("arrives");
            let published = "--direction published --out-interface lan0";
            explain(published, OFFICE).says("allow: rule web").says("chain DOCKER");
            explain(published, CLIENT).says("deny: the default");

            let ban = format!("-A PREROUTING -s {} -p tcp --dport 8000 -j DROP", OFFICE.ip(family));
            host.iptables(family, "raw", &ban);
            explain(published, OFFICE).says("deny: table ip").says("raw");
        }
        host.assert_closed(&[WEB.from(OFFICE)]);
    });
}

#[test]
fn a_block_of_another_direction_leaves_published_ports_open_and_an_inbound_one_says_so() {
    scenario(|host| {
        start_docker(host);
        host.deploy(Source::closed());

        host.fwagent("block --direction forward --interface eth0").exits(0);
        let block = format!("block --from {},{}", CLIENT.v4, CLIENT.v6);
        host.fwagent(&block).exits(0).says("--direction inbound,published");
        host.connect(WEB).iter().for_each(|connection| connection.echo().unwrap());
        host.spare_node().nft(&host.list("table inet fwagent"));
    });
}
