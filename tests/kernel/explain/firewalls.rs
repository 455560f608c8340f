//! Random firewalls: a source, hand rules, and other tables from `nft` and `iptables-nft`.
//!
//! Every chain lets replies and neighbour discovery by, so the first packet decides each exchange.

use fastrand::Rng;

use crate::harness::*;

pub const PORTS: [u16; 6] = [22, 53, 80, 443, 5000, 5005];
/// Dialled on the host, this leads to the container's port 80.
pub const PUBLISHED_PORT: u16 = 5001;
const PARTIES: [Address; 5] = [HOST, CLIENT, OFFICE, STRANGER, CONTAINER];
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

pub fn install(host: &Host, rng: &mut Rng) {
    host.commit(source(rng));
    host.fwagent("sync --provision").exits(0);

    let hand_rule = |_| {
        let chain = pick(rng, &["input", "output", "forward", "input_deny", "output_deny"]);
        format!("add rule inet fwagent {chain} {} {}\n", nft_match(rng), nft_verdict(rng))
    };
    host.nft(&String::from_iter((0..4).map(hand_rule)));
    host.nft(&nft_table(rng));
    for family in FAMILIES {
        host.iptables(family, "filter", &iptables_filter(rng, family));
    }
}

fn source(rng: &mut Rng) -> Source {
    let defaults = [
        "inbound: deny",
        "inbound: allow, published: deny",
        "inbound: deny, outbound: deny",
        "inbound: allow, forward: deny",
    ];
    let source = Source::with_defaults(pick(rng, &defaults)).set("staff", &[OFFICE, CONTAINER]);
    (0..12).fold(source, |source, index| {
        let action = pick(rng, &["allow", "allow", "allow", "allow", "deny", "reject"]);
        let direction = pick(rng, &["inbound", "inbound", "outbound", "forward", "published"]);
        let (port, party) = (pick(rng, &PORTS), pick(rng, &PARTIES));
        let service = [
            format!("port: {port}"),
            format!("protocol: udp, port: [{port}, 443]"),
            "protocol: [tcp, udp], port: 5000-5004".into(),
            "protocol: [icmp, icmpv6]".into(),
            "protocol: [tcp, udp]".into(),
        ];
        let more = [
            " }".into(),
            " }, log: true".into(),
            format!(", from: [{party}] }}"),
            format!(", to: [{party}] }}"),
            ", from: staff }".into(),
            ", interface: \"eth*\" }".into(),
            ", family: ipv6 }".into(),
            format!(" }}, except: {{ from: [{party}] }}"),
        ];
        let matching = pick(rng, &service) + &pick(rng, &more);
        let keys = format!("action: {action}, match: {{ direction: {direction}, {matching}");
        source.rule(&format!("rule-{index}"), &keys)
    })
}

fn nft_match(rng: &mut Rng) -> String {
    let (port, Address { v4, v6, .. }) = (pick(rng, &PORTS), pick(rng, &PARTIES));
    let not = pick(rng, &["", "", "", "!="]);
    let who = [
        String::new(),
        String::new(),
        format!("ip saddr {not} {v4}"),
        format!("ip6 saddr {not} {v6}"),
        format!("ip daddr {not} {{ {v4}, 198.51.100.0/25 }}"),
        format!("ip6 daddr {not} {v6}/48"),
        format!("iifname {not} \"eth*\""),
        format!("oifname {not} lan0"),
        "ct state new".into(),
        format!("fib daddr type {not} local"),
    ];
    let what = [
        format!("tcp dport {not} {port}"),
        format!("udp dport {not} {port}"),
        format!("tcp dport {not} {{ {port}, 5001-5004 }}"),
        format!("meta l4proto {{ tcp, udp }} th dport {port}"),
        format!("tcp flags & (syn | ack) == syn tcp dport {port}"),
        format!("meta l4proto . th dport {{ tcp . {port}, udp . 53 }}"),
        format!("udp sport >= 1024 udp dport < {port}"),
        "meta l4proto { icmp, ipv6-icmp }".into(),
    ];
    // Few real rules depend on what no flag of `explain` can state.
    let unstated = ["meta length > 50", "meta mark 1", "th sport < 40000", "iif eth0"];
    let rarely = if rng.u8(..12) == 0 { pick(rng, &unstated) } else { "" };
    format!("{} {} {rarely}", pick(rng, &who), pick(rng, &what))
}

fn nft_verdict(rng: &mut Rng) -> &'static str {
    pick(rng, &["accept", "counter accept", "drop", "log drop", "reject"])
}

fn nft_table(rng: &mut Rng) -> String {
    let mut rules = |count, others: &[&str]| {
        let rule = |_| {
            let verdict = if rng.bool() { nft_verdict(rng) } else { pick(rng, others) };
            format!("{} {verdict}\n", nft_match(rng))
        };
        String::from_iter((0..count).map(rule))
    };
    let mut table = format!("chain zone {{\n{}}}\n", rules(3, &["return", "meta mark set 1"]));
    let onward = ["jump zone", "goto zone", "meta nfproto vmap { ipv4 : jump zone, ipv6 : drop }"];
    let hooks = ["input", "output", "forward"].map(|hook| (hook, rules(3, &onward)));
    // Not every kernel can reject this early, and none this late.
    let mut drop = || format!("{} drop\n", nft_match(rng));
    let outer = [("prerouting", drop()), ("postrouting", drop())];
    for (hook, rules) in hooks.into_iter().chain(outer) {
        let priority = pick(rng, &[-150, -10, 10, 150]);
        table += &format!(
            "chain {hook} {{
                type filter hook {hook} priority {priority}
                ct state established,related accept
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
                {rules}
            }}\n"
        );
    }
    let (dialled, Address { v4, v6, .. }) = (format!("th dport {PUBLISHED_PORT}"), CONTAINER);
    format!(
        "table inet other {{
            {table}
            chain publish {{
                type nat hook prerouting priority -100
                fib daddr type local meta l4proto {{ tcp, udp }} {dialled} dnat ip to {v4}:80
                fib daddr type local meta l4proto {{ tcp, udp }} {dialled} dnat ip6 to [{v6}]:80
            }}
            chain hide {{
                type nat hook postrouting priority 100
                iifname lan0 tcp dport {{ 80, 443 }} masquerade
            }}
        }}"
    )
}

fn iptables_filter(rng: &mut Rng, family: Family) -> String {
    let mut lines = vec![":user - [0:0]".to_owned()];
    for chain in ["INPUT", "OUTPUT", "FORWARD"] {
        let policy = pick(rng, &["ACCEPT", "ACCEPT", "ACCEPT", "ACCEPT", "DROP"]);
        let state = pick(rng, &["conntrack --ctstate", "state --state"]);
        lines.insert(0, format!(":{chain} {policy} [0:0]"));
        lines.push(format!("-A {chain} -m {state} RELATED,ESTABLISHED -j ACCEPT"));
        for kind in [135, 136].into_iter().filter(|_| family == Family::V6) {
            lines.push(format!("-A {chain} -p icmpv6 --icmpv6-type {kind} -j ACCEPT"));
        }
    }
    for chain in ["INPUT", "OUTPUT", "FORWARD", "user"].repeat(3) {
        let onward = if chain == "user" { ["-j RETURN"; 2] } else { ["-j user", "-g user"] };
        let targets =
            ["-j ACCEPT", "-j ACCEPT", "-j DROP", "-j REJECT", "-j LOG", "-j MARK --set-mark 1"];
        let matching = iptables_match(rng, family, chain);
        let target = match pick(rng, &[&targets[..], &onward].concat()) {
            "-j REJECT" if matching.contains(" -p tcp") && !matching.contains("! -p") => {
                "-j REJECT --reject-with tcp-reset"
            }
            target => target,
        };
        lines.push(format!("-A {chain} {matching} {target}"));
    }
    lines.join("\n")
}

fn iptables_match(rng: &mut Rng, family: Family, chain: &str) -> String {
    let (port, address) = (pick(rng, &PORTS), pick(rng, &PARTIES).ip(family));
    let (first, last) = (CLIENT.ip(family), CONTAINER.ip(family));
    let mut not = || pick(rng, &["", "", "", "!"]);
    let (not, nor) = (not(), not());
    let who = [
        String::new(),
        format!("{not} -s {address}"),
        format!("{not} -d {address}/{}", if family == Family::V4 { 25 } else { 48 }),
        format!("{not} {} eth+", if chain == "OUTPUT" { "-o" } else { "-i" }),
        format!("-m iprange {not} --src-range {first}-{last}"),
        format!("-m addrtype {not} --dst-type LOCAL"),
        format!("-m conntrack {not} --ctstate {}", pick(rng, &["NEW", "INVALID", "DNAT"])),
        "-m comment --comment ticket".into(),
    ];
    let ping = if family == Family::V4 { "icmp --icmp-type" } else { "icmpv6 --icmpv6-type" };
    let what = [
        format!("-p tcp {nor} --dport {port}"),
        format!("-p udp {nor} --dport {port}:5004").replace("5005:", ""),
        format!("-p tcp -m multiport {nor} --dports {port},5001:5004"),
        format!("-p udp -m multiport {nor} --ports 53,{port}"),
        format!("-p tcp {nor} --syn --dport {port}"),
        "-p udp --sport 1024:65535".into(),
        format!("-p {ping} {}", pick(rng, &["echo-request", "echo-reply"])),
        format!("{nor} -p udp"),
    ];
    let unstated = ["-m mark --mark 1", "-m length --length 0:50", "-m pkttype --pkt-type unicast"];
    let rarely = if rng.u8(..12) == 0 { pick(rng, &unstated) } else { "" };
    format!("{} {} {rarely}", pick(rng, &who), pick(rng, &what))
}
