//! The fleet of `examples/fleet`, with each host in a namespace of its own.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::*;

/// Each one's name, and the last part of both of its addresses.
const HOSTS: [(&str, u8); 7] = [
    ("bastion-01", 2),
    ("mon-01", 3),
    ("web-01", 11),
    ("web-02", 12),
    ("db-01", 21),
    ("web-51", 51),
    ("db-61", 61),
];
/// All that the example and its change name, and one that they do not.
const PORTS: [u16; 12] = [22, 53, 80, 443, 3000, 5432, 6379, 8080, 8443, 9100, 9187, 9999];
const FAMILIES: [&str; 2] = ["ipv4", "ipv6"];

/// Client, server, port and family.
type Connection = (usize, usize, u16, &'static str);

struct Fleet<'h> {
    host: &'h Host,
    nodes: Vec<Node>,
}

fn address(host: usize, family: &str) -> IpAddr {
    let network = if family == "ipv4" { "192.0.2." } else { "2001:db8::" };
    format!("{network}{}", HOSTS[host].1).parse().unwrap()
}

fn every_connection() -> impl Iterator<Item = Connection> {
    let pairs = (0..HOSTS.len()).flat_map(|from| (0..HOSTS.len()).map(move |to| (from, to)));
    let pairs = pairs.filter(|(from, to)| from != to);
    pairs.flat_map(|(from, to)| PORTS.map(|port| FAMILIES.map(|it| (from, to, port, it)))).flatten()
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

impl<'h> Fleet<'h> {
    /// The hosts are on one bridge, and listen on every port.
    fn new(host: &'h Host, switch: &Node) -> Self {
        switch.run("ip link add br0 up type bridge mcast_snooping 0").exits(0);
        let node = |(at, (name, _)): (usize, &(&str, u8))| {
            let node = host.spare_node();
            node.sysctl("ipv6/conf/default/accept_dad", "0");
            let peer = format!("peer name eth0 index {} netns {}", 200 + at, node.path());
            switch
                .run(&format!(
                    "ip link add p{at} index {} up master br0 type veth {peer}",
                    100 + at
                ))
                .exits(0);
            let [v4, v6] = FAMILIES.map(|family| address(at, family));
            write(
                "links",
                format!(
                    "link set lo up\naddr add {v4}/24 dev eth0\naddr add {v6}/64 dev eth0 nodad\nlink set eth0 up\n"
                ),
            );
            node.run("ip -batch links").exits(0);
            for port in PORTS {
                let listener = node.enter(|| TcpListener::bind(("::", port)).unwrap());
                thread::spawn(move || listener.incoming().for_each(drop));
            }
            let paths = json!({ "state": format!("{LAB}/{name}"), "approvals": APPROVALS, "run": format!("/run/{name}") });
            let config = json!({ "source": { "path": REPO }, "host": { "labels": { "name": name } }, "paths": paths, "reconcile": Self::pins() });
            write(format!("{name}.yaml"), config.to_string());
            node
        };
        host.configure("reconcile", Self::pins());
        Self { host, nodes: HOSTS.iter().enumerate().map(node).collect() }
    }

    fn pins() -> Value {
        json!({ "protect": [{ "name": "health", "match": { "port": 8080, "from": "192.0.2.3" } }] })
    }

    fn sync(&self, flags: &str) -> Vec<Value> {
        let sync = |(node, (name, _)): (&Node, (&str, u8))| {
            node.run(&format!("./fwagent sync --json --config {name}.yaml {flags}")).json()
        };
        self.nodes.iter().zip(HOSTS).map(sync).collect()
    }

    /// As on a laptop, without any power over a network namespace.
    fn offline(&self, arguments: &str) -> Run {
        self.host.fwagent_under("unshare --user", arguments)
    }

    fn by_reach(&self) -> BTreeSet<Connection> {
        let mut open = BTreeSet::new();
        for (port, family) in PORTS.into_iter().flat_map(|port| FAMILIES.map(|it| (port, it))) {
            let answer: Value = self
                .offline(&format!("reach {REPO} --json --port {port} --family {family}"))
                .json();
            for (from, to, ..) in every_connection().filter(|it| (it.2, it.3) == (port, family)) {
                let hosts = answer["hosts"].as_array().unwrap();
                let server = hosts.iter().find(|it| it["name"] == HOSTS[to].0).unwrap();
                let is_let_in = texts(&server["from_hosts"]).contains(&HOSTS[from].0)
                    || texts(&server["from"]).iter().any(|it| it.ends_with("/0"));
                open.extend(is_let_in.then_some((from, to, port, family)));
            }
        }
        open
    }

    #[track_caller]
    fn assert_open_just(&self, open: &BTreeSet<Connection>) {
        let is_surprise = |it @ (_, to, port, family): Connection| {
            let wait = if open.contains(&it) { ANSWER } else { Duration::from_millis(150) };
            let stream =
                TcpStream::connect_timeout(&SocketAddr::new(address(to, family), port), wait);
            (stream.is_ok() != open.contains(&it)).then_some(it)
        };
        for (from, node) in self.nodes.iter().enumerate() {
            let surprises = node.enter(|| {
                thread::scope(|scope| {
                    let own = every_connection().filter(|it| it.0 == from);
                    let tries = Vec::from_iter(own.map(|it| scope.spawn(move || is_surprise(it))));
                    Vec::from_iter(tries.into_iter().filter_map(|thread| thread.join().unwrap()))
                })
            });
            assert_eq!(surprises, []);
        }
    }
}

fn edit(file: &str, old: &str, new: &str) {
    let (path, text) = (format!("{REPO}/{file}"), read(format!("{REPO}/{file}")));
    assert!(text.contains(old), "{old}");
    write(path, text.replace(old, new));
}

#[test]
fn g14_real_connections_agree_with_reach_and_a_commit_does_what_diff_said() {
    scenario(|host| {
        let switch = host.spare_node();
        let fleet = Fleet::new(host, &switch);
        fleet.assert_open_just(&every_connection().collect());
        std::os::unix::fs::symlink(
            concat!(env!("CARGO_MANIFEST_DIR"), "/examples/fleet"),
            "example",
        )
        .unwrap();
        run(&format!("cp -r example/. {REPO}"));
        host.commit_work_tree();
        fleet
            .offline(&format!("check {REPO}"))
            .exits(0)
            .says("3 guards passed")
            .never_says("warning");
        assert!(
            fleet
                .sync("--provision")
                .iter()
                .all(|it| it["staged"].is_null() && it["warnings"] == json!([]))
        );

        let before = fleet.by_reach();
        fleet.assert_open_just(&before);
        for (from, to, port) in [(2, 4, 5432), (5, 4, 5432), (4, 2, 80), (0, 6, 5432), (1, 4, 8080)]
        {
            let question = format!("--from {} --to {} --port {port}", HOSTS[from].0, HOSTS[to].0);
            let answer: Value = fleet.offline(&format!("reach {REPO} --json {question}")).json();
            assert_eq!(answer["verdict"] == "allow", before.contains(&(from, to, port, "ipv4")));
            assert_eq!(
                [&answer["hosts"][0]["direction"], &answer["hosts"][1]["direction"]],
                ["outbound", "inbound"]
            );
        }

        edit(
            "teams/web/site.yaml",
            "old-admin, match: { port: 8443, from: staff",
            "stats, match: { port: 9187, from: monitors",
        );
        edit(
            "inventory.yaml",
            "12\"], labels: { role: web, env: prod",
            "12\"], labels: { role: web, env: staging",
        );
        host.commit_work_tree();
        let diff = format!("diff HEAD~ HEAD --repo {REPO}");
        let review: Value = fleet.offline(&format!("{diff} --json")).exits(3).json();
        let has =
            |entry: &&Value, at: usize| texts(&entry["hosts"]["names"]).contains(&HOSTS[at].0);
        let part = |key: &str, at| review[key].as_array().unwrap().iter().find(|it| has(it, at));
        for (at, report) in fleet.sync("").iter().enumerate() {
            let said = part("plans", at).cloned().unwrap_or(json!({ "additions": [] }));
            let outline = |it: &Value| {
                ["/additions", "/staged/plan", "/staged/closes"].map(|key| it.pointer(key).cloned())
            };
            assert_eq!(outline(report), outline(&said), "{}", HOSTS[at].0);
        }
        let after = fleet.by_reach();
        fleet.assert_open_just(&(&before | &after));

        host.drop_approval(
            "change.yaml",
            fleet.offline(&format!("{diff} --print-approval")).exits(0).stdout,
        );
        assert!(fleet.sync("").iter().all(|report| report["staged"].is_null()));
        fleet.assert_open_just(&after);
        for (key, changed) in [("opens", &after - &before), ("closes", &before - &after)] {
            for (at, (name, _)) in HOSTS.iter().enumerate() {
                let words = part(key, at).map_or("", |it| it["connections"].as_str().unwrap());
                let ports =
                    BTreeSet::from_iter(changed.iter().filter(|it| it.1 == at).map(|it| it.2));
                let named = words.split([' ', ',', ';']).filter_map(|word| word.parse().ok());
                assert_eq!(ports, named.collect(), "{key} on {name}: {words}");
            }
        }
    });
}
