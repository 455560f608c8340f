//! For random policies, `nft` loading `render` and the agent's own netlink agree.

use fastrand::Rng;

use crate::harness::*;

const ADDRESSES: &[&str] = &[
    "192.0.2.7",
    "192.0.2.8",
    "192.0.2.0/25",
    "10.0.0.0/8",
    "10.16.0.0/12",
    "0.0.0.0/0",
    "203.0.113.10-203.0.113.20",
    "255.255.255.255",
    "\"2001:db8::1\"",
    "\"2001:db8:1::/48\"",
    "\"2001:db8:2::/61\"",
    "\"::/0\"",
    "\"2001:db8::10-2001:db8::1f0\"",
];
const SETS: &[&str] = &["office", "partners", "nobody"];
const PORTS: &[&str] = &["1", "53", "80", "81", "443", "8000-8100", "1024-65535", "256-511"];

#[test]
fn render_loaded_by_nft_lists_the_same_as_a_sync() {
    scenario(|host| {
        for seed in seeds(0..25) {
            eprintln!("# seed {seed}");
            host.reboot();
            let _ = std::fs::remove_dir_all(STATE);
            host.commit(policy(&mut Rng::with_seed(seed)));
            host.fwagent("sync --provision").exits(0);
            host.assert_untouched(|| host.sync().settled());
            let synced = host.contents();

            let rendered = host.spare_node();
            write("rendered.json", host.fwagent("render").exits(0).stdout);
            rendered.run("nft --json --file rendered.json").exits(0);
            rendered.assert_contents(&synced);

            let reloaded = host.spare_node();
            reloaded.nft(&host.ruleset());
            reloaded.assert_contents(&synced);
        }
    });
}

#[test]
fn render_takes_a_folder_and_labels() {
    scenario(|host| {
        let db = "hosts: { role: db }, match: { port: 5432 }";
        write("plain/db.yaml", Source::closed().rule("postgres", db).to_string());
        host.fwagent("render plain --label role=db").exits(0).says("postgres");
        assert!(
            !host.fwagent("render plain --label role=web").exits(0).stdout.contains("postgres")
        );
    });
}

fn policy(rng: &mut Rng) -> String {
    let logging = Source::with_defaults(
        "inbound: reject, forward: deny, published: deny, log: [inbound, forward, published], \
         invalid: { forward: rules }",
    );
    let mut source = [Source::open(), Source::closed(), Source::sealed(), logging][rng.usize(..4)]
        .set("office", &some(rng, ADDRESSES, 6))
        .set("partners", &some(rng, ADDRESSES, 2))
        .set("nobody", &[""; 0]);
    for index in 0..rng.usize(4..12) {
        source = source.rule(&format!("rule-{index}"), &rule(rng));
    }
    let game = "[{ protocol: udp, port: 27015-27020 }, { protocol: tcp, port: 27015 }]";
    format!("{source}services: {{ game: {game} }}\n")
}

fn rule(rng: &mut Rng) -> String {
    let action = one(rng, &["allow", "allow", "deny", "reject"]);
    let direction = one(rng, &["inbound", "inbound", "outbound", "forward", "[inbound, forward]"]);
    let mut keys = vec![
        format!("action: {action}"),
        format!("match: {{ direction: {direction}, {} }}", conditions(rng, direction)),
    ];
    // An exception in the other family could never match, and would be refused.
    if rng.u8(..4) == 0 && !keys[1].contains("family") {
        let count = rng.usize(1..=2);
        let exceptions =
            Vec::from_iter((0..count).map(|_| format!("{{ {} }}", conditions(rng, direction))));
        keys.push(format!("except: [{}]", exceptions.join(", ")));
    }
    if action == "allow" && rng.u8(..3) == 0 {
        let rate = one(rng, &["5/second", "10/minute", "100/hour", "1/day"]);
        let (cap, per) = (one(rng, &["", ", connections: 20"]), one(rng, &["", ", per: source"]));
        keys.push(format!("limit: {{ rate: {rate}{cap}{per} }}"));
    }
    if rng.u8(..5) == 0 {
        keys.push("expires: 2400-01-01T00:00:00Z".into());
    }
    if rng.u8(..5) == 0 {
        keys.push("log: true".into());
    }
    keys.join(", ")
}

/// Never empty, and never a contradiction, which a source may not hold.
fn conditions(rng: &mut Rng, direction: &str) -> String {
    let mut keys = Vec::new();
    let kind = rng.u8(..8);
    match kind {
        0 => keys.push(list(rng, "port", PORTS)),
        1 => {
            keys.extend([list(rng, "protocol", &["tcp", "udp", "sctp"]), list(rng, "port", PORTS)])
        }
        2 => keys.extend([list(rng, "port", PORTS), list(rng, "source_port", PORTS)]),
        3 => keys.push(list(rng, "protocol", &["vrrp", "esp", "47", "udp", "tcp"])),
        4 => keys.push(list(rng, "service", &["ssh", "https", "dns", "game", "ftp", "tftp"])),
        5 => keys.push(list(rng, "icmp_type", &["echo-request", "echo-reply", "time-exceeded"])),
        _ => {}
    }
    match rng.u8(..if keys.is_empty() { 4 } else { 7 }) {
        0 => keys.push(list(rng, "from", ADDRESSES)),
        1 => keys.push(list(rng, "to", &[ADDRESSES, SETS].concat())),
        2 => keys.push(list(rng, "from", SETS)),
        3 => keys.extend([list(rng, "from", SETS), "to: [192.0.2.0/24, \"2001:db8::/32\"]".into()]),
        4 => keys.push(format!("family: {}", one(rng, &["ipv4", "ipv6"]))),
        _ => {}
    }
    if rng.u8(..4) == 0 {
        keys.push(list(rng, "interface", &["eth0", "lan0", "wg*", "br-*"]));
    }
    if rng.u8(..6) == 0 {
        keys.push(format!("ipsec: {}", rng.bool()));
    }
    if direction == "outbound" && rng.u8(..3) == 0 {
        let key = one(rng, &["user", "group"]);
        keys.push(list(rng, key, &["nobody-here", "no-one"]));
    }
    if direction == "forward" && rng.bool() {
        keys.push(list(rng, "out_interface", &["eth1", "veth*"]));
    }
    keys.join(", ")
}

fn one<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn some<'a>(rng: &mut Rng, choices: &[&'a str], most: usize) -> Vec<&'a str> {
    (0..rng.usize(1..=most)).map(|_| one(rng, choices)).collect()
}

fn list(rng: &mut Rng, key: &str, choices: &[&str]) -> String {
    format!("{key}: [{}]", some(rng, choices, 3).join(", "))
}
