//! Whatever `nft` can add to our table is shown, kept, snapshotted and restored.

use crate::harness::*;

const OBJECTS: &str = r#"
table inet fwagent {
    set blocked { type ipv4_addr; flags interval; auto-merge; elements = { 10.0.0.0/8, 172.16.0.1-172.16.0.9 }; }
    set blocked6 { type ipv6_addr; flags interval; comment "by hand"; elements = { 2001:db8:bad::/48 comment "noisy" }; }
    set pairs { type ipv4_addr . inet_service; elements = { 10.1.1.1 . 25, 10.1.1.2 . 587 }; }
    set spans { type ipv4_addr . inet_service; flags interval; elements = { 10.2.0.0/16 . 1000-2000 }; }
    set guests { type ipv4_addr; flags timeout; timeout 2h; elements = { 10.3.0.1, 10.3.0.2 timeout 1d }; }
    set knockers { type ipv4_addr; size 1000; flags dynamic,timeout; timeout 1m; }
    set crowd { type ipv4_addr; size 1000; flags dynamic; }
    set counted { typeof ip saddr; counter; elements = { 10.4.0.1 }; }
    set links { type ifname; elements = { "wg0", "tun1" }; }
    map verdicts { type inet_service : verdict; elements = { 7001 : accept, 7002 : jump audit }; }
    map marks { type ipv4_addr : mark; elements = { 10.5.0.1 : 0x10 }; }
    map tallies { type inet_service : counter; elements = { 7003 : "hits" }; }
    counter hits { comment "by hand"; }
    quota monthly { over 500 mbytes; }
    limit gentle { rate 5/second burst 10 packets; }
    ct helper ftp-data { type "ftp" protocol tcp; }
    ct timeout brief { protocol udp; l3proto ip; policy = { unreplied : 10, replied : 20 }; }
    ct expectation callback { protocol tcp; dport 7004; timeout 1m; size 4; l3proto ip; }
    synproxy shield { mss 1460; wscale 7; timestamp sack-perm; }
    chain audit { log prefix "audit " level info; goto verdict; }
    chain verdict { comment "by hand"; tcp dport 7005 return; counter accept; }
    chain marking { type filter hook prerouting priority -150; udp dport 7006 meta mark set 0x1; }
    chain redirecting { type nat hook prerouting priority -100; tcp dport 7007 redirect to :7008; }
}"#;

const RULES: [&str; 46] = [
    "input tcp dport 9000 accept",
    "input tcp dport { 9001, 9003-9005 } counter accept comment \"ticket 4711\"",
    "input tcp dport 9006 limit rate 10/minute burst 3 packets accept",
    "input udp dport 9007 limit rate over 1 mbytes/second drop",
    "input tcp dport 9008 limit name \"gentle\" accept",
    "input tcp dport 9009 meter flood size 128 { ip saddr limit rate 5/second } accept",
    "input tcp dport 9010 ct count over 20 reject with tcp reset",
    "input tcp dport 9011 add @crowd { ip saddr ct count over 2 } drop",
    "input tcp dport 9012 update @knockers { ip saddr timeout 30s }",
    "input tcp dport 9013 ip saddr @guests accept",
    "input tcp dport vmap { 9014 : accept, 9015 : drop, 9016 : jump audit }",
    "input tcp dport vmap @verdicts",
    "input ip saddr . tcp dport @pairs accept",
    "input ip saddr . udp dport @spans accept",
    "input ip6 saddr . tcp dport { 2001:db8:5::1 . 9017, 2001:db8:5::2 . 9018 } accept",
    "input tcp dport 9019 jump audit",
    "input tcp dport 9020 jump { ip saddr 10.6.0.1 accept; counter drop; }",
    "input tcp dport 9021 quota until 10 mbytes accept",
    "input tcp dport 9022 quota name \"monthly\" drop",
    "input tcp dport 9023 counter name \"hits\"",
    "input counter name tcp dport map @tallies",
    "input tcp dport 9024 ct helper set \"ftp-data\"",
    "input udp dport 9025 ct timeout set \"brief\"",
    "input tcp dport 9026 ct expectation set \"callback\"",
    "input tcp dport 9027 synproxy name \"shield\"",
    "input tcp dport 9028 tcp option maxseg size 1-535 drop",
    "input tcp dport 9029 tcp flags & (syn | ack) == syn tcp option maxseg size set 1400",
    "input tcp dport 9030 reset tcp option sack-perm",
    "input tcp dport 9031 osf name \"Linux\" accept",
    "input tcp dport 9032 meta hour \"09:00\"-\"17:00\" meta day \"Monday\" accept",
    "input tcp dport 9033 numgen random mod 10 < 3 drop",
    "input tcp dport 9034 meta mark set jhash ip saddr mod 4 seed 0x1",
    "input tcp dport 9035 meta mark set ip saddr map @marks",
    "input tcp dport 9036 ct mark set ct mark | 0x4",
    "input udp dport 9037 @th,64,16 0xbeef drop",
    "input udp dport 9038 ip saddr != @counted reject with icmpx type admin-prohibited",
    "input iifname @links meta pkttype multicast accept",
    "input tcp dport 9039 socket transparent 1 accept",
    "input_deny ip saddr @blocked log prefix \"blocked \" flags all drop",
    "input_deny ip6 saddr @blocked6 drop",
    "input_deny fib saddr . iif oif missing drop",
    "input_deny ether saddr 02:00:00:00:00:01 drop",
    "input_deny exthdr rt exists ip6 hoplimit < 2 drop",
    "output meta skuid 0 tcp dport 9040 meta priority set 1:2",
    "forward ct status dnat meta l4proto tcp ct original proto-dst 9041 accept",
    "forward tcp flags syn tcp option maxseg size set rt mtu",
];

/// All but two on Linux 5.10. Its `nft` cannot reset an option, and it checks a reverse path only
/// before routing.
fn rules() -> Vec<&'static str> {
    let is_old = read("/proc/sys/kernel/osrelease").starts_with("5.10.");
    let is_newer = |rule: &str| rule.contains("reset tcp option") || rule.contains("fib saddr");
    RULES.into_iter().filter(|rule| !(is_old && is_newer(rule))).collect()
}

/// Returns the contents without and with the hand-written rules.
fn write_by_hand(host: &Host) -> (Vec<String>, Vec<String>) {
    host.deploy(Source::closed().allow("web", "port: 80"));
    let clean = host.contents();
    host.nft(OBJECTS);
    let add = |rule| format!("add rule inet fwagent {rule}\n");
    host.nft(&String::from_iter(rules().into_iter().map(add)));
    (clean, host.contents())
}

#[test]
fn hand_written_rules_list_the_same_after_a_prune_and_a_rollback() {
    scenario(|host| {
        let (clean, written) = write_by_hand(host);
        let report = host.sync();
        host.assert_contents(&written);
        assert!(report.staged().removals >= rules().len());
        assert!(report.items().iter().all(|item| item.kind == "drift" && !item.summary.is_empty()));

        host.approve(&report);
        host.assert_contents(&clean);

        host.fwagent("rollback").exits(0);
        host.assert_contents(&written);
        host.assert_open(&[inbound(22), inbound(9000), inbound(9014), inbound(9019)]);
    });
}

#[test]
fn hand_written_rules_list_the_same_and_keep_their_ids_after_a_reboot() {
    scenario(|host| {
        let (_, written) = write_by_hand(host);
        let plan = host.sync().plan_id();
        // Counters, quotas and timeouts move on.
        host.assert_open(&[inbound(9001), inbound(9006), inbound(9021)]);
        assert_eq!(host.assert_untouched(|| host.sync()).plan_id(), plan);

        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_contents(&written);
        assert_eq!(host.assert_untouched(|| host.sync()).plan_id(), plan);
    });
}

#[test]
fn hand_written_rules_newer_than_the_snapshot_survive_a_rollback() {
    scenario(|host| {
        let (clean, written) = write_by_hand(host);
        host.fwagent("rollback").exits(0);

        let now = host.contents();
        let lines = |blocks: &[String]| Vec::from_iter(blocks.join("\n").lines().map(String::from));
        let (clean, now) = (lines(&clean), lines(&now));
        for line in lines(&written).iter().filter(|line| !clean.contains(line)) {
            assert!(now.contains(line), "lost: {line}");
        }
    });
}

#[test]
fn an_item_takes_along_the_chains_and_sets_that_only_it_uses() {
    scenario(|host| {
        host.deploy(Source::closed());
        let clean = host.contents();
        host.nft(
            "table inet fwagent {
                set friends { type ipv4_addr; elements = { 192.0.2.10 }; }
                chain vetted { ip saddr @friends accept; }
                chain input { tcp dport 9000 jump vetted; tcp dport 9001 accept; }
            }",
        );
        host.approve_item(&host.sync().item_id("9000"));
        host.assert_open(&[inbound(9001)]);
        assert!(!host.ruleset().contains("friends"));

        host.approve(&host.sync());
        host.assert_contents(&clean);
    });
}

#[test]
fn members_that_packets_add_to_a_set_change_no_plan() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.nft(
            "add set inet fwagent seen { type ipv4_addr; flags dynamic,timeout; timeout 1h; }",
        );
        host.add_by_hand("input tcp dport 9000 add @seen { ip saddr } accept");
        let plan = host.sync().plan_id();

        host.assert_open(&[inbound(9000).over(Family::V4)]);
        assert!(host.list("set inet fwagent seen").contains(CLIENT.v4));
        assert_eq!(host.sync().plan_id(), plan);
    });
}

#[test]
fn a_connection_outlives_the_removal_of_its_rule() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.add_by_hand("input tcp dport 9000 accept");
        host.assert_open(&[inbound(9000)]);
        let connections = host.connect(inbound(9000));

        host.approve(&host.sync());
        host.assert_closed(&[inbound(9000)]);
        connections.iter().for_each(|connection| connection.echo().unwrap());
    });
}
