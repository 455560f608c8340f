//! Random rulesets with jumps, gotos, returns and negations, all of which a source can state.

use fastrand::Rng;

use super::{Import, forget, survey};
use crate::harness::*;

const PORTS: &[u16] = &[53, 80, 443];
const HOOKS: [&str; 3] = ["INPUT", "FORWARD", "OUTPUT"];
/// A chain calls only later ones.
const CHAINS: [&str; 3] = ["first", "second", "third"];

#[test]
fn random_rulesets_import_exactly_from_every_form() {
    scenario(|host| {
        let (flows, mut open) = (survey(PORTS), 0);
        host.assert_open(&flows);
        for seed in seeds(0..5) {
            eprintln!("# seed {seed}");
            let (v4, v6) = (ruleset(seed, Family::V4), ruleset(seed, Family::V6));
            eprintln!("{v4}{v6}");
            write("rules.v4", v4);
            write("rules.v6", v6);
            host.run("iptables-nft-restore rules.v4").exits(0);
            host.run("ip6tables-nft-restore rules.v6").exits(0);

            let import = Import::of(host, ["rules.v4 rules.v6", ""][seed as usize % 2]).exact();
            let retire = || host.nft("delete table ip filter; delete table ip6 filter");
            open += import.takes_over(host, &flows, retire).len();
            forget(host);

            // The same rules in nft's own words, through the other two readers.
            host.nft(&host.run("iptables-restore-translate -f rules.v4").stdout);
            host.nft(&host.run("ip6tables-restore-translate -f rules.v6").stdout);
            write("listing.json", host.run("nft --json list ruleset").stdout);
            assert_eq!(Import::of(host, "listing.json").exact().body(), import.body());
            assert_eq!(Import::of(host, "").exact().body(), import.body());
            host.nft("flush ruleset");
        }
        assert!(open > 0, "every ruleset was closed to everything");
    });
}

/// The families get the same rules, save that each lacks a few.
fn ruleset(seed: u64, family: Family) -> String {
    let (mut rng, mut own) = (Rng::with_seed(seed), Rng::with_seed(!seed ^ family as u64));
    let mut lines = vec!["*filter".to_owned()];
    lines
        .extend(HOOKS.map(|hook| format!(":{hook} {} [0:0]", pick(&mut rng, &["ACCEPT", "DROP"]))));
    lines.extend(CHAINS.map(|chain| format!(":{chain} - [0:0]")));
    for hook in HOOKS {
        lines.push(format!("-A {hook} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"));
        if family == Family::V6 && hook != "FORWARD" {
            let discovery = |kind| format!("-A {hook} -p icmpv6 --icmpv6-type {kind} -j ACCEPT");
            lines.extend([135, 136].map(discovery));
        }
    }
    let callees = HOOKS.map(|hook| (hook, &CHAINS[..])).into_iter();
    for (chain, callees) in callees.chain((1..).zip(CHAINS).map(|(at, name)| (name, &CHAINS[at..])))
    {
        for _ in 0..rng.usize(2..6) {
            let rule = format!(
                "-A {chain} {} {}",
                tests(&mut rng, chain, family),
                target(&mut rng, callees)
            );
            lines.extend((own.u8(..8) > 0).then_some(rule));
        }
    }
    lines.join("\n") + "\nCOMMIT\n"
}

fn tests(rng: &mut Rng, chain: &str, family: Family) -> String {
    let (addresses, ping) = match family {
        Family::V4 => (
            [CLIENT.v4, OFFICE.v4, "198.51.100.0/24", "192.0.2.0/24", CONTAINER.v4],
            "-p icmp --icmp-type 8",
        ),
        Family::V6 => (
            [CLIENT.v6, OFFICE.v6, "2001:db8::/46", "2001:db8:a::/64", CONTAINER.v6],
            "-p icmpv6 --icmpv6-type 128",
        ),
    };
    let interfaces = ["eth0", "lan0", "eth+", "l+"];
    let services = [
        "-p tcp --dport 80",
        "-p tcp --dport 443",
        "-p tcp ! --dport 53",
        "-p tcp --dport 1:100",
        "-p tcp -m multiport --dports 53,443",
        "-p udp --dport 53",
        "-p udp",
        "! -p tcp",
        ping,
        "",
        "",
    ];
    let mut words = Vec::new();
    let options = [
        ("-s", &addresses[..], 2),
        ("-d", &addresses, 5),
        ("-i", &interfaces, 4),
        ("-o", &interfaces, 6),
    ];
    for (option, values, rarity) in options {
        let (is_used, not, value) =
            (rng.u8(..rarity) == 0, pick(rng, &["", "", "", "!"]), pick(rng, values));
        if is_used && !matches!((chain, option), ("INPUT", "-o") | ("OUTPUT", "-i")) {
            words.extend([not, option, value]);
        }
    }
    words.push(pick(rng, &services));
    words.join(" ")
}

fn target(rng: &mut Rng, callees: &[&'static str]) -> String {
    match rng.u8(..10) {
        0..3 if !callees.is_empty() => {
            format!("{} {}", pick(rng, &["-j", "-j", "-g"]), pick(rng, callees))
        }
        _ => format!(
            "-j {}",
            pick(rng, &["ACCEPT", "ACCEPT", "ACCEPT", "DROP", "DROP", "REJECT", "RETURN"])
        ),
    }
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}
