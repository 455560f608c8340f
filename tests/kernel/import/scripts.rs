//! Scripts for `nft -f`, and what they, their JSON and the live host have in common.

use super::Import;
use crate::harness::*;

/// Imports `script` as a file, from its JSON and from the live host, which must all agree.
#[track_caller]
fn in_every_form(host: &Host, script: &str) -> Import {
    write("nftables.conf", format!("#!/usr/sbin/nft -f\nflush ruleset\n{script}\n"));
    host.run("nft -f nftables.conf").exits(0);
    write("listing.json", host.run("nft --json list ruleset").stdout);
    let [file, listed, live] =
        ["nftables.conf", "listing.json", ""].map(|form| Import::of(host, form));
    let told = |import: &Import| {
        let differences =
            import.differences.iter().map(|it| format!("{} {}\n", it.effect, it.summary));
        String::from_iter(differences) + import.body()
    };
    assert_eq!([told(&listed), told(&live)], [told(&file), told(&file)], "{script}");
    assert!(!live.source.contains(" key "), "{}", live.source);
    live
}

#[test]
fn each_idiom_means_the_same_as_a_script_as_json_and_live() {
    scenario(|host| {
        for (hook, rule, expected) in [
            ("input", "meta protocol vmap { ip : jump web, ip6 : drop }", "family: ipv4"),
            ("input", "ip6 nexthdr tcp jump web", "family: ipv6"),
            (
                "input",
                "iifname . tcp dport vmap { eth0 . 443 : accept }",
                "port: 443, interface: eth0",
            ),
            ("input", "ip6 saddr . tcp dport { 2001:db8::/32 . 80-90 } accept", "port: 80-90"),
            ("input", "meta pkttype multicast udp dport 5353 accept", "224.0.0.0/4"),
            ("input", "meta ipsec exists accept", "ipsec: true"),
            ("input", "tcp dport 25 ct count 20 accept", "connections: 20"),
            (
                "input",
                "tcp dport 25 add @senders { ip saddr ct count over 3 } drop; tcp dport 25 accept",
                "per: source",
            ),
            (
                "input",
                "tcp dport 25 meter fast { ip saddr limit rate 3/minute } accept",
                "rate: 3/minute, per: source",
            ),
            ("input", "tcp dport 21 ct helper set files accept", "service: ftp"),
            ("input", "meta l4proto tcp ct original proto-dst 80 accept", "port: 80"),
            ("input", "ct status ! dnat ct direction original tcp dport 80 accept", "port: 80"),
            ("output", "meta skuid { 33, 1000 } accept", "user: [1000, 33]"),
            ("output", "meta skgid < 3 accept", "group: [0, 1, 2]"),
            ("output", "rt ipsec exists accept", "ipsec: true"),
        ] {
            let import = in_every_form(host, &table(hook, rule)).exact();
            assert!(import.body().contains(expected), "{rule}\n{}", import.source);
        }
        for (hook, rule, effect) in [
            ("input", "ip saddr 192.0.2.7 ether saddr 02:00:00:00:00:07 accept", "more-open"),
            ("input", "fib saddr . iif oif missing drop; accept", "more-open"),
            ("input", "meta protocol ip meta length 100 accept", "more-closed"),
            ("output", "meta skuid != 0 drop; accept", "more-closed"),
        ] {
            assert_eq!(
                in_every_form(host, &table(hook, rule)).differences[0].effect,
                effect,
                "{rule}"
            );
        }
    });
}

fn table(hook: &str, rule: &str) -> String {
    format!(
        "table inet old {{
            set senders {{ type ipv4_addr; flags dynamic; }}
            ct helper files {{ type \"ftp\" protocol tcp; }}
            chain web {{ tcp dport 443 accept; }}
            chain base {{ type filter hook {hook} priority 0; policy drop; {rule}; }}
        }}"
    )
}

#[test]
fn a_script_is_loaded_apart_with_its_includes_and_the_interfaces_that_it_needs() {
    scenario(|host| {
        host.deploy(Source::closed());
        write("conf/ports.nft", "define web = { 80, 443 }\n");
        let script = format!(
            "include \"ports.nft\"\nflush ruleset\n{}\n",
            table("input", "iif wan7 tcp dport $web accept")
        );
        write("conf/main.nft", format!("\u{feff}{}", script.replace('\n', "\r\n")));
        assert!(
            Import::of(host, "conf/main.nft")
                .exact()
                .body()
                .contains("port: [80, 443], interface: wan7")
        );
        assert!(!host.run("ip link").stdout.contains("wan7"));

        write("conf/main.nft", script.replace("accept;", "acept;"));
        host.fwagent("import conf/main.nft")
            .exits(1)
            .says("conf/main.nft:6")
            .says("`nft` refuses this");
    });
}

#[test]
fn differences_are_printed_once_where_both_streams_go_to_one_place() {
    scenario(|host| {
        host.add_foreign_chain("filter hook input priority 0", "meta mark 7 drop");
        write("joined", "exec \"$@\" 2>&1");
        let count = |wrapper| {
            host.fwagent_under(wrapper, "import").exits(3).output().matches("more open").count()
        };
        assert_eq!([count(""), count("sh joined")], [2, 1]);
    });
}
