//! NAT, and the programs that manage their own.

use super::*;

/// Both policies drop. The first rule of `nat` is on line 2.
fn gateway(nat: &str, filter: &str) -> String {
    format!("*nat\n{nat}\nCOMMIT\n*filter\n:INPUT DROP\n:FORWARD DROP\n{filter}\nCOMMIT\n")
}

fn imported(nat: &str, filter: &str) -> Import {
    import(&[("rules.v4", &gateway(nat, filter))]).unwrap()
}

const WEB: &str =
    "-A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport 8443 -j DNAT --to 10.0.0.2:443";
const WEB_ENTRY: &str =
    "dnat-tcp-8443 action: dnat address: 10.0.0.2 port: 443 match: { port: 8443 }";

#[test]
fn a_forward_is_judged_by_the_address_and_port_that_it_arrives_at() {
    assert_exact(&imported(WEB, "-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT"), &[WEB_ENTRY]);
    assert_exact(
        &imported(WEB, "-A INPUT -p tcp --dport 80 -j ACCEPT"),
        &["http match: { port: 80 }"],
    );
    let by_office =
        "-A FORWARD -s 192.0.2.7 -m conntrack --ctstate DNAT --ctorigdstport 8443 -j ACCEPT";
    let narrowed = "dnat-tcp-8443-from-192.0.2.7 action: dnat address: 10.0.0.2 port: 443 \
                    match: { port: 8443, from: 192.0.2.7 }";
    assert_exact(&imported(WEB, by_office), &[narrowed]);
    assert_exact(&imported(WEB, &by_office.replace("8443", "443")), &[]);
}

#[test]
fn an_allow_of_the_dialled_port_does_not_admit_what_was_diverted_and_dropped() {
    let import = imported(WEB, "-A INPUT -p tcp --dport 8443 -j ACCEPT");
    assert_exact(&import, &[]);
}

#[test]
fn a_forward_that_passes_by_one_interface_only_gets_a_published_deny() {
    let import = imported(WEB, "-A FORWARD -o lan0 -m conntrack --ctstate DNAT -j ACCEPT");
    assert!(import.differences.is_empty(), "{}", import.source);
    let [deny, entry] = &rules(&import)[..] else { panic!("{}", import.source) };
    assert!(
        deny.contains("direction: published") && deny.contains("except: { out_interface: lan0 }"),
        "{deny}"
    );
    assert_eq!(entry, WEB_ENTRY);
}

#[test]
fn a_target_that_may_be_this_host_is_listed_where_that_would_matter() {
    let text = gateway(WEB, "-A INPUT -s 192.0.2.7 -p tcp --dport 443 -j ACCEPT")
        .replace("FORWARD DROP", "FORWARD ACCEPT");
    let import = import(&[("rules.v4", &text)]).unwrap();
    assert_eq!(differences(&import), [(2, Effect::MoreOpen)]);
    assert!(import.differences[0].reason.contains("10.0.0.2 is taken for another machine"));
}

#[test]
fn a_redirect_admits_whom_the_new_port_admitted() {
    let redirect =
        "-A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport 80 -j REDIRECT --to-ports 3128";
    assert_exact(
        &imported(redirect, "-A INPUT -i lan0 -p tcp --dport 3128 -j ACCEPT"),
        &[
            "squid-on-lan0 match: { port: 3128, interface: lan0 }",
            "redirect-http-on-lan0 action: redirect port: 3128 match: { port: 80, interface: lan0 }",
        ],
    );
}

#[test]
fn what_dials_the_target_itself_is_left_to_the_rules() {
    let redirect =
        "-A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport 80:81 -j REDIRECT --to-ports 81";
    let entry = "redirect-http action: redirect port: 81 match: { port: 80 }";
    assert_exact(
        &imported(redirect, "-A INPUT -p tcp --dport 81 -j ACCEPT"),
        &["tcp-81 match: { port: 81 }", entry],
    );
    assert_exact(&imported(redirect, "-A INPUT -m conntrack --ctstate DNAT -j ACCEPT"), &[entry]);
}

#[test]
fn source_nat_in_order_becomes_entries_that_do_not_overlap() {
    let nat = "-A POSTROUTING -m policy --dir out --pol ipsec -j ACCEPT\n\
               -A POSTROUTING -s 10.0.0.5 -o eth0 -j SNAT --to-source 192.0.2.25\n\
               -A POSTROUTING -o eth0 -j MASQUERADE";
    let import = imported(nat, "");
    assert!(import.differences.is_empty(), "{}", import.source);
    let [snat, masquerade] = &rules(&import)[..] else { panic!("{}", import.source) };
    assert!(
        snat.contains("action: snat address: 192.0.2.25") && snat.contains("ipsec: false"),
        "{snat}"
    );
    assert!(
        masquerade.contains("from: 10.0.0.5") && !masquerade.contains("direction"),
        "{masquerade}"
    );
}

#[test]
fn nat_that_a_source_cannot_state_is_listed() {
    for rule in [
        "-A PREROUTING -p tcp -j DNAT --to-destination 10.0.0.2-10.0.0.9",
        "-A PREROUTING -p tcp --dport 1:9 -j DNAT --to-destination 10.0.0.2:11-19",
        "-A PREROUTING -d 192.0.2.0/24 -j NETMAP --to 10.0.0.0/24",
        "-A OUTPUT -p tcp --dport 80 -j REDIRECT --to-ports 8080",
        "-A INPUT -j SNAT --to-source 10.0.0.1",
    ] {
        assert!(differences(&imported(rule, "")).contains(&(2, Effect::NotImported)), "{rule}");
    }
    let marked = imported("-A POSTROUTING -m mark --mark 1 -j MASQUERADE", "");
    assert_eq!(differences(&marked), [(2, Effect::TranslatedDifferently)]);
}

const DOCKER: &str = "*nat
:DOCKER - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
-A POSTROUTING -s 172.17.0.2/32 -d 172.17.0.2/32 -p tcp --dport 80 -j MASQUERADE
-A DOCKER ! -i docker0 -p tcp --dport 8000 -j DNAT --to-destination 172.17.0.2:80
COMMIT
*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
:DOCKER - [0:0]
:DOCKER-USER - [0:0]
:f2b-sshd - [0:0]
-A INPUT -p tcp --dport 22 -j f2b-sshd
-A INPUT -p tcp --dport 22 -j ACCEPT
-A FORWARD -j DOCKER-USER
-A FORWARD -o docker0 -j DOCKER
-A FORWARD -i docker0 -j ACCEPT
-A DOCKER -d 172.17.0.2/32 ! -i docker0 -o docker0 -p tcp --dport 80 -j ACCEPT
-A DOCKER-USER -s 192.0.2.9 -m conntrack --ctstate DNAT --ctorigdstport 8000 --ctproto tcp -j DROP
-A f2b-sshd -s 198.51.100.1 -j REJECT
COMMIT
";

#[test]
fn what_others_manage_is_left_out_on_request_but_not_the_administrators_own_chain() {
    let without = |managers: &[Manager]| {
        Import::new(read(&[File::new("rules.v4", DOCKER)]).unwrap(), managers).unwrap()
    };
    let whole = without(&[]);
    assert!(whole.source.contains("address: 172.17.0.2") && whole.source.contains("198.51.100.1"));
    assert!(whole.notes.concat().contains("--without docker,fail2ban"));
    assert_exact(
        &without(&[Manager::Docker, Manager::Fail2ban]),
        &[
            "ssh match: { port: 22 }",
            "forward-on-docker0 match: { direction: forward, interface: docker0 }",
            "deny-published-tcp-8000-from-192.0.2.9 action: deny \
             match: { direction: published, port: 8000, from: 192.0.2.9 }",
        ],
    );
}

#[test]
fn a_rule_on_the_containers_own_port_is_listed() {
    let text = DOCKER.replace(
        "-m conntrack --ctstate DNAT --ctorigdstport 8000 --ctproto tcp",
        "-p tcp --dport 80",
    );
    let import =
        Import::new(read(&[File::new("rules.v4", &text)]).unwrap(), &[Manager::Docker]).unwrap();
    assert_eq!(differences(&import), [(21, Effect::MoreOpen)]);
}

/// Each of `chains` is a type, a hook, a priority and the statements of one rule.
fn listed(chains: &[(&str, &str, i32, &str)]) -> Import {
    let at = r#""family": "ip", "table": "t""#;
    let chains = chains.iter().enumerate().map(|(name, (kind, hook, priority, rule))| {
        format!(
            r#", {{"chain": {{{at}, "name": "{name}", "type": "{kind}", "hook": "{hook}", "prio": {priority}}}}},
            {{"rule": {{{at}, "chain": "{name}", "expr": [{rule}]}}}}"#
        )
    });
    let text = format!(
        r#"{{"nftables": [{{"table": {{"family": "ip", "name": "t"}}}}{}]}}"#,
        String::from_iter(chains)
    );
    import(&[("listing", &text)]).unwrap()
}

#[test]
fn a_test_of_the_sender_behind_source_nat_is_listed_and_not_imported() {
    let drop = r#"{"match": {"op": "==", "left": {"payload": {"protocol": "ip", "field": "saddr"}}, "right": "10.0.0.2"}},
        {"drop": null}"#;
    let at = |priority| {
        listed(&[
            ("nat", "postrouting", 100, r#"{"masquerade": null}"#),
            ("filter", "postrouting", priority, drop),
        ])
    };
    assert!(at(0).differences.is_empty() && at(0).source.contains("action: deny"));
    assert!(!at(200).differences.is_empty() && !at(200).source.contains("action: deny"));
}

#[test]
fn nat_chains_of_one_priority_that_disagree_are_listed() {
    let effects = |priority, address: &str| {
        let dnat = |address| format!(r#"{{"dnat": {{"addr": "{address}"}}}}"#);
        let import = listed(&[
            ("nat", "prerouting", -100, &dnat("10.0.0.2")),
            ("nat", "prerouting", priority, &dnat(address)),
        ]);
        assert!(import.notes.concat().contains("port 22"));
        Vec::from_iter(import.differences.iter().map(|it| it.effect))
    };
    assert_eq!(effects(-100, "10.0.0.3"), [Effect::TranslatedDifferently]);
    assert_eq!([effects(-100, "10.0.0.2"), effects(-99, "10.0.0.3")], [[]; 2]);
}

#[test]
fn nat_where_no_kernel_takes_it_is_refused_with_its_line() {
    let targets = [
        ("SNAT --to-source 192.0.2.25", &["INPUT", "POSTROUTING"][..]),
        ("MASQUERADE", &["POSTROUTING"]),
        ("DNAT --to-destination 10.0.0.2", &["PREROUTING", "OUTPUT"]),
        ("REDIRECT --to-ports 81", &["PREROUTING", "OUTPUT"]),
    ];
    for (target, possible) in targets {
        for chain in ["PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"] {
            let rules = format!("-A sub -p tcp --dport 80 -j {target}\n-A {chain} -j sub");
            let file = format!("*nat\n:sub - [0:0]\n{rules}\nCOMMIT\n");
            let refusal = import(&[("rules.v4", &file)]).err().map(|it| it.to_string());
            match possible.contains(&chain) {
                true => assert_eq!(refusal, None, "{file}"),
                false => {
                    let is_clear = |it: String| it.contains("rules.v4:3: the kernel takes");
                    assert!(refusal.is_some_and(is_clear), "{file}");
                }
            }
        }
    }
}
