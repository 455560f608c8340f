//! Owners, IPsec, limits, helpers, and the finer points of the matches.

use super::*;

fn outbound(rules: &str) -> Import {
    import(&[("rules.v4", &format!("*filter\n:OUTPUT DROP\n{rules}\nCOMMIT\n"))]).unwrap()
}

#[test]
fn owners_become_users_and_groups_unless_there_are_too_many() {
    let allowed = |owner| outbound(&format!("-A OUTPUT -m owner {owner} -j ACCEPT"));
    assert_exact(
        &allowed("--uid-owner shop"),
        &["outbound-user-shop match: { direction: outbound, user: shop }"],
    );
    assert_exact(
        &allowed("--gid-owner 7-8"),
        &["outbound-group-7-8 match: { direction: outbound, group: [7, 8] }"],
    );
    assert_exact(
        &allowed("! --uid-owner 0"),
        &["outbound-all match: { direction: outbound } except: { user: 0 }"],
    );
    for wide in ["--uid-owner 1000-60000", "--gid-owner 7 --suppl-groups"] {
        assert_eq!(differences(&allowed(wide)), [(3, Effect::MoreClosed)], "{wide}");
    }
}

#[test]
fn an_ipsec_policy_becomes_ipsec_and_its_details_are_listed() {
    let with =
        |more| v4("DROP", &format!("-A INPUT -m policy --dir in --pol ipsec {more} -j ACCEPT"));
    assert_exact(&with(""), &["ipsec match: { ipsec: true }"]);
    assert_eq!(rules(&with("--proto esp")), rules(&with("")));
    assert_eq!(differences(&with("--proto esp")), [(4, Effect::MoreOpen)]);
}

#[test]
fn a_limit_carries_over_whether_it_accepts_the_few_or_drops_the_rest() {
    let smtp = "-A INPUT -p tcp --dport 25";
    let capped = ["smtp match: { port: 25 } limit: { connections: 20, per: source }"];
    assert_exact(
        &v4("DROP", &format!("{smtp} -m connlimit --connlimit-upto 20 -j ACCEPT")),
        &capped,
    );
    let above = |test, target| v4("DROP", &format!("{smtp} {test} -j {target}\n{smtp} -j ACCEPT"));
    assert_exact(&above("-m connlimit --connlimit-above 20", "DROP"), &capped);
    let rate = "-m hashlimit --hashlimit-above 3/min --hashlimit-mode srcip --hashlimit-name x";
    assert_exact(
        &above(rate, "DROP"),
        &["smtp match: { port: 25 } limit: { rate: 3/minute, per: source, burst: 5 }"],
    );
    assert_eq!(
        differences(&above("-m connlimit --connlimit-above 20", "REJECT")),
        [(4, Effect::RefusedDifferently)]
    );
    assert_eq!(
        differences(&above("-m connlimit --connlimit-above 20 --connlimit-mask 24", "DROP")),
        [(4, Effect::MoreOpen)]
    );
}

#[test]
fn a_helper_becomes_a_service_and_one_that_we_lack_is_listed() {
    let with = |helper, port| {
        let raw =
            format!("*raw\n-A PREROUTING -p tcp --dport {port} -j CT --helper {helper}\nCOMMIT\n");
        let filter = format!(
            "*filter\n:INPUT DROP\n:FORWARD DROP\n-A INPUT -p tcp --dport {port} -j ACCEPT\nCOMMIT\n"
        );
        import(&[("rules.v4", &(raw + &filter))]).unwrap()
    };
    assert_exact(&with("ftp", 21), &["ftp match: { service: ftp }"]);
    assert_exact(&with("ftp", 2121), &["tcp-2121 match: { service: ftp-2121 }"]);
    assert_eq!(differences(&with("sip", 5060)), [(2, Effect::NotImported)]);
}

#[test]
fn without_nat_the_original_port_is_the_packets_own_but_not_if_it_is_untracked() {
    let accept = "-A INPUT -p udp -m conntrack --ctorigdstport 53 -j ACCEPT";
    assert_exact(&v4("DROP", accept), &["dns match: { protocol: udp, port: 53 }"]);
    let raw = "*raw\n-A PREROUTING -j NOTRACK\nCOMMIT\n".to_owned();
    assert_eq!(rules(&import(&[("rules.v4", &(raw + &filter("DROP", accept)))]).unwrap()), [""; 0]);
}

#[test]
fn a_hardware_address_is_trusted_for_one_sender_and_always_listed() {
    let import = v4(
        "DROP",
        "-A INPUT -s 192.0.2.7 -m mac --mac-source 02:00:00:00:00:07 -j ACCEPT\n\
         -A INPUT -m mac --mac-source 02:00:00:00:00:08 -j ACCEPT",
    );
    assert_eq!(rules(&import), ["from-192.0.2.7 match: { from: 192.0.2.7 }"]);
    assert_eq!(differences(&import), [(4, Effect::MoreOpen), (5, Effect::MoreClosed)]);
}

/// One rule in an input chain that drops, from its tests.
fn listed(tests: &str) -> Import {
    let at = r#""family": "inet", "table": "t""#;
    let listing = format!(
        r#"{{"nftables": [{{"table": {{"family": "inet", "name": "t"}}}},
        {{"chain": {{{at}, "name": "c", "hook": "input", "policy": "drop"}}}},
        {{"rule": {{{at}, "chain": "c", "handle": 1, "expr": [{tests}]}}}}]}}"#
    );
    import(&[("listing", &listing)]).unwrap()
}

#[test]
fn json_flags_are_read_as_the_kernel_compares_them() {
    let accepts = |operator, left, right| {
        listed(&format!(
            r#"{{"match": {{"op": "{operator}", "left": {left}, "right": {right}}}}}, {{"accept": null}}"#
        ))
    };
    let (status, flags) =
        (r#"{"ct": {"key": "status"}}"#, r#"{"payload": {"protocol": "tcp", "field": "flags"}}"#);
    assert_exact(&accepts("in", status, "\"dnat\""), &[]);
    assert!(accepts("!", status, "\"dnat\"").source.contains("inbound: allow"));
    assert_eq!(accepts("!=", status, "\"dnat\"").differences.len(), 1);
    // A client that asks for congestion notification sets two more flags.
    assert_eq!(accepts("==", flags, "\"syn\"").differences.len(), 1);
}

#[test]
fn a_json_reject_is_for_the_family_of_its_answer() {
    let import = listed(r#"{"reject": {"type": "icmp", "expr": "host-unreachable"}}"#);
    assert!(
        import.differences.is_empty() && import.source.contains("family: ipv"),
        "{}",
        import.source
    );
}
