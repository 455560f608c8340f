//! `adopt`: from a hand-added rule to a rule in the source, with no approval and no gap.

use crate::harness::*;

/// Runs `adopt`, and commits what it prints as a file of its own.
#[track_caller]
fn adopt(host: &Host, exit: i32) -> String {
    let source = host.assert_untouched(|| host.fwagent("adopt")).exits(exit).stdout;
    write(format!("{REPO}/web-03.yaml"), &source);
    host.commit_work_tree();
    source
}

#[test]
fn hand_rule_adopt_commit_and_sync_end_at_exit_0_with_no_gap() {
    scenario(|host| {
        let (dns, blocked) = (inbound(53).udp(), inbound(53).udp().from(STRANGER));
        host.assert_open(&[blocked]);
        host.deploy(Source::sealed());
        host.add_by_hand("input udp dport 53 accept comment \"Resolver for the lab\"");
        host.add_by_hand(&format!(
            "output ip daddr {} tcp dport {{ 5432, 6432 }} accept",
            CLIENT.v4
        ));
        let (v4, v6) = (STRANGER.v4, STRANGER.v6);
        host.fwagent(&format!("block --from {v4} --from {v6} --reason scanner")).exits(0);
        assert!(!host.sync().items().is_empty());

        let open = [dns, inbound(9000), outbound(5432).over(Family::V4)];
        host.fwagent("allow --port 9000 --reason INC-7").exits(0);
        host.throughout(&open, &[blocked], || {
            let source = adopt(host, 0);
            assert!(source.contains("hosts: { name: web-03 }"));
            host.sync().settled();
        });
        for name in ["resolver-for-the-lab", "scanner", "inc-7"] {
            assert!(!host.rules_named(name).is_empty(), "no rule is named {name}");
        }
        assert!(!host.ruleset().contains("block: ") && !host.ruleset().contains("scanner-2"));
        host.fwagent("adopt").exits(0).says("no hand-added rule");
    });
}

#[test]
fn every_kind_of_rule_that_a_source_can_state_is_adopted() {
    scenario(|host| {
        host.deploy(
            Source::sealed().set("staff", &[OFFICE]).allow("http", "port: 81, from: staff"),
        );
        for rule in [
            "input tcp dport 80 accept",
            "input tcp dport 90 ip saddr @staff_v4 accept",
            "input tcp dport < 20 ip6 saddr != 2001:db8::/32 counter accept",
            "input iifname \"wg*\" meta l4proto { tcp, udp } th dport 100-200 accept",
            "input iifname != \"eth0\" tcp dport 91 ct state new accept",
            "input icmp type echo-request limit rate 5/second accept",
            "input ip protocol vrrp log prefix \"vrrp \" accept comment \"no\"",
            "input_deny ip saddr 192.0.2.99 tcp dport 80 reject",
            "forward iifname lan0 oifname eth0 accept comment \"a: b # [c\"",
            "output_deny oifname eth0 udp dport 19 drop",
        ] {
            host.add_by_hand(rule);
        }
        host.fwagent("block --direction published --port 8443 --reason leak").exits(0);
        let source = adopt(host, 0);
        assert!(source.contains("name: http-2") && source.contains("from: staff"), "{source}");
        host.sync().settled();
    });
}

#[test]
fn what_cannot_be_stated_is_named_and_stays() {
    scenario(|host| {
        host.deploy(Source::closed().set("staff", &[OFFICE]).allow("web", "port: 80, from: staff"));
        host.add_by_hand("input tcp dport 9000 accept");
        host.add_by_hand("input tcp dport 9001 meta mark 7 accept");
        host.add_by_hand("input_deny tcp dport 9002 reject with tcp reset");
        host.add_by_hand(&format!("input ip saddr {} drop", OFFICE.v4));
        host.nft("add element inet fwagent staff_v4 { 192.0.2.77 }");

        let source = adopt(host, 3);
        let (remarks, rules) = source.split_once("\nhosts:").unwrap();
        for remark in [
            "9001",
            "9002",
            "its place in the chain matters",
            "192.0.2.77",
            "`staff`, at policy.yaml:3",
        ] {
            assert!(remarks.contains(remark), "{remark} is missing from:\n{source}");
        }
        assert_eq!(rules.matches("- name:").count(), 1, "{source}");
        host.sync().waits(&["drift"; 4]);
        host.assert_open(&[inbound(9000), inbound(80).from(OFFICE)]);
    });
}

#[test]
fn nat_that_was_added_by_hand_becomes_an_entry() {
    scenario(|host| {
        let arrivals = Arrivals::on(host, &[80]);
        host.deploy(
            Source::open().nat("other", "action: masquerade, match: { out_interface: wan9 }"),
        );
        host.add_by_hand("nat_source ip saddr 203.0.113.0/24 oifname eth0 masquerade");
        host.sync().waits(&["drift"]);
        assert!(adopt(host, 0).contains("action: masquerade"));
        host.sync().settled();
        arrivals.assert(outbound(80).from(CONTAINER).over(Family::V4), HOST, (CLIENT, 80));
    });
}
