//! The harness itself: it sees what it claims to see.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::harness::*;

fn fails(check: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(check)).is_err()
}

fn filter(hook: &str, rules: &str) -> String {
    format!("table inet t {{ chain {hook} {{ type filter hook {hook} priority 0; {rules}; }}; }}")
}

#[test]
fn every_protocol_is_seen_to_pass_and_to_be_dropped_in_every_direction() {
    scenario(|host| {
        let ways = [("input", inbound(80)), ("output", outbound(80)), ("forward", forwarded(80))];
        for (hook, flow) in ways {
            let flows = [flow, flow.udp(), flow.ping()];
            host.assert_open(&flows);
            host.nft(&filter(hook, "drop"));
            host.assert_closed(&flows);
            host.nft("flush ruleset");
        }
    });
}

#[test]
fn a_leak_in_one_family_is_noticed() {
    scenario(|host| {
        host.assert_open(&[inbound(80)]);
        host.nft(&filter("input", "meta nfproto ipv4 drop"));
        host.assert_closed(&[inbound(80).over(Family::V4)]);
        assert!(fails(|| host.assert_closed(&[inbound(80)])));
    });
}

#[test]
fn a_refusal_is_told_from_a_drop() {
    scenario(|host| {
        host.assert_open(&[inbound(80)]);
        host.nft(&filter("input", "tcp dport 80 reject"));
        host.assert_refused(&[inbound(80)]);
        assert!(fails(|| host.assert_closed(&[inbound(80)])));
    });
}

#[test]
fn every_refusal_of_a_burst_is_seen() {
    scenario(|host| {
        let burst =
            Vec::from_iter((2000..2060).flat_map(|port| [inbound(port), inbound(port).udp()]));
        host.assert_open(&burst);
        host.nft(&filter("input", "th dport 2000-2059 reject"));
        host.assert_refused(&burst);
    });
}

#[test]
fn a_port_never_seen_open_cannot_be_called_closed() {
    scenario(|host| {
        host.nft(&filter("input", "drop"));
        assert!(fails(|| host.assert_closed(&[inbound(80)])));
    });
}

#[test]
fn a_gap_between_two_transactions_is_noticed() {
    scenario(|host| {
        let (flow, block) = (inbound(53).udp(), filter("input", "udp dport 53 drop"));
        host.assert_open(&[flow]);
        host.nft(&block);
        let reload = |script: &str| assert_eq!(host.transactions(|| host.nft(script)), 1);

        host.throughout(&[], &[flow], || reload(&format!("flush ruleset\n{block}")));
        let in_two_steps =
            || (0..20).for_each(|_| ["flush ruleset", &block].into_iter().for_each(reload));
        assert!(fails(|| host.throughout(&[], &[flow], in_two_steps)));
    });
}

#[test]
fn packets_change_no_listing_of_the_rules_but_a_new_member_does() {
    scenario(|host| {
        let web = "match: { port: 80, from: staff }, limit: { rate: 1000/second, per: source }";
        let source =
            Source::closed().set("staff", &[CLIENT]).rule("web", &format!("action: allow, {web}"));
        host.deploy(&source);
        host.commit(source.deny("ban", "port: 80"));
        host.sync().waits(&["restrict"]);
        let before = host.contents();

        host.assert_open(&[inbound(22), inbound(80)]);
        let listing = host.run("nft list ruleset").exits(0).stdout;
        for stem in ["arrived_", "passed_", "rule_", "_flows_"] {
            let mut sets = listing.split("\tset ").filter(|set| set.starts_with(stem));
            assert!(sets.any(|set| set.contains("expires")), "no packet is noted in {stem}*");
        }
        host.assert_contents(&before);

        host.nft(&format!("add element inet fwagent staff_v4 {{ {} }}", STRANGER.v4));
        assert!(fails(|| host.assert_contents(&before)));
    });
}

#[test]
fn a_test_sees_neither_the_processes_nor_the_links_of_the_machine() {
    scenario(|host| {
        assert_eq!(std::process::id(), 1);
        assert_eq!(read("/proc/self/uid_map").split_whitespace().last(), Some("1"));
        assert_eq!(run("ip -oneline address"), "");
        host.nft("add table inet t");
        assert_eq!(run("nft list ruleset"), "");
    });
}
