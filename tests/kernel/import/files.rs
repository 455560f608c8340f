//! Rulesets written by hand, as files and live.

use super::{Import, survey};
use crate::harness::*;

const PORTS: &[u16] = &[53, 80, 443, 5432];

fn iptables(office: &str, stranger: &str, icmp: &str) -> String {
    format!(
        "*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
:staff - [0:0]
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -p {icmp} -j ACCEPT
-A INPUT -p tcp --dport 443 -m comment --comment \"Public site\" -j ACCEPT
-A INPUT -s {stranger} -j REJECT
-A INPUT -i eth+ -p tcp -m multiport --dports 80,5000:6000 -g staff
-A INPUT -p udp --dport 53 ! -i eth0 -j ACCEPT
-A FORWARD -m state --state ESTABLISHED -j ACCEPT
-A FORWARD -i lan0 -o eth0 -j ACCEPT
-A OUTPUT -p tcp --syn --dport 5432 -j DROP
-A staff -s {office} -j ACCEPT
-A staff -p tcp --dport 80 -j ACCEPT
COMMIT
"
    )
}

fn load(host: &Host, backend: &str) {
    write("rules.v4", iptables(OFFICE.v4, STRANGER.v4, "icmp"));
    write("rules.v6", iptables(OFFICE.v6, STRANGER.v6, "icmpv6"));
    host.run(&format!("iptables-{backend}-restore rules.v4")).exits(0);
    host.run(&format!("ip6tables-{backend}-restore rules.v6")).exits(0);
}

#[test]
fn saved_files_take_over_with_the_same_verdicts() {
    scenario(|host| {
        host.assert_open(&[inbound(80).from(STRANGER), inbound(5432)]);
        load(host, "nft");
        let import = Import::of(host, "rules.v4 rules.v6").exact();
        assert!(import.source.contains("name: public-site"));

        import.takes_over(host, &survey(PORTS), || {
            host.nft("delete table ip filter; delete table ip6 filter")
        });
        host.assert_open(&[inbound(443).from(STRANGER), inbound(5432).from(OFFICE)]);
        host.assert_refused(&[inbound(80).from(STRANGER)]);
        host.assert_closed(&[inbound(5432)]);
    });
}

#[test]
fn the_live_host_reads_like_its_files_without_our_own_tables() {
    scenario(|host| {
        host.deploy(Source::sealed().allow("ours", "port: 7777"));
        load(host, "nft");
        let saved = Import::of(host, "rules.v4 rules.v6");
        assert_eq!(Import::of(host, "").exact().body(), saved.body());

        // Without iptables to explain them, its tables are read from the kernel alone.
        write("bin/iptables-nft-save", "");
        write("bin/ip6tables-nft-save", "");
        run("chmod +x bin/iptables-nft-save bin/ip6tables-nft-save");
        let ports = |import: &Import| import.body().matches("port:").count();
        assert_eq!(ports(&Import::of(host, "").exact()), ports(&saved));
    });
}

#[test]
fn the_live_host_includes_legacy_tables() {
    scenario(|host| {
        load(host, "legacy");
        assert_eq!(
            Import::of(host, "").exact().body(),
            Import::of(host, "rules.v4 rules.v6").body()
        );
    });
}

#[test]
fn nftables_with_sets_and_maps_takes_over_from_json_and_live() {
    scenario(|host| {
        host.nft(&format!(
            "table inet old {{
                set staff {{ type ipv4_addr; flags interval; elements = {{ 198.51.100.0/25 }}; }}
                chain lan {{ udp dport 53 accept; tcp dport < 100 accept; }}
                chain input {{
                    type filter hook input priority 0; policy drop;
                    ct state vmap {{ established : accept, related : accept, invalid : drop }}
                    iif lo accept
                    meta l4proto ipv6-icmp accept
                    iif lan0 goto lan
                    ip saddr @staff tcp dport != 80 accept comment \"Staff\"
                    ip saddr . tcp dport {{ {} . 5432 }} accept
                    tcp dport vmap {{ 443 : accept, 53 : drop }}
                }}
            }}
            table ip6 late {{
                chain input {{ type filter hook input priority 9; ip6 saddr {} tcp dport 443 reject; }}
            }}",
            CLIENT.v4, STRANGER.v6
        ));
        write("listing.json", host.run("nft --json list ruleset").stdout);
        let import = Import::of(host, "listing.json").exact();
        assert_eq!(Import::of(host, "").exact().body(), import.body());
        let open = import.takes_over(host, &survey(PORTS), || {
            host.nft("delete table inet old; delete table ip6 late")
        });
        assert!(open.contains(&inbound(5432).over(Family::V4)));
        assert!(!open.contains(&inbound(5432).over(Family::V6)));
    });
}

#[test]
fn a_pool_and_a_mark_on_a_live_host_are_listed_by_handle() {
    scenario(|host| {
        host.add_foreign_chain(
            "nat hook postrouting priority 100",
            "oifname eth0 snat ip to 192.0.2.1-192.0.2.3",
        );
        host.add_foreign_chain("filter hook input priority 0", "tcp dport 80 meta mark 7 drop");
        let import = Import::of(host, "");
        let (nat, mark) = (import.difference("one address"), import.difference("mark"));
        assert_eq!((nat.table.as_deref(), nat.handle), (Some("inet other"), Some(2)));
        assert_eq!((&*mark.effect, &*mark.summary), ("more-open", "inbound tcp port 80"));
        host.fwagent("import")
            .exits(3)
            .says("# table inet other, chain")
            .says("warning: table inet other");
    });
}
