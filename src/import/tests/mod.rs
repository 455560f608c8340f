mod forms;
mod matches;
mod nat;
mod routers;

use super::finding::Effect;
use super::*;

fn import(files: &[(&str, &str)]) -> Result<Import, Problem> {
    Import::new(read(&Vec::from_iter(files.iter().map(|(name, text)| File::new(name, text))))?, &[])
}

/// A filter table whose rules start on line 4. It has a chain `sub`.
fn filter(policy: &str, rules: &str) -> String {
    format!("*filter\n:INPUT {policy} [0:0]\n:sub - [0:0]\n{rules}\nCOMMIT\n")
}

fn v4(policy: &str, rules: &str) -> Import {
    import(&[("rules.v4", &filter(policy, rules))]).unwrap()
}

/// The rules and the entries of `nat`, each on one line.
fn rules(import: &Import) -> Vec<String> {
    let (_, rules) = import.source.split_once("\nrules:").unwrap();
    let rules = rules.replace("\nnat:", "");
    let one_line = |rule: &str| Vec::from_iter(rule.split_whitespace()).join(" ");
    rules.split("- name: ").skip(1).map(one_line).collect()
}

#[track_caller]
fn assert_exact(import: &Import, expected: &[&str]) {
    assert!(import.differences.is_empty(), "{}", import.source);
    assert_eq!(rules(import), expected);
}

fn differences(import: &Import) -> Vec<(usize, Effect)> {
    import.differences.iter().map(|one| (one.origin.place.line.unwrap(), one.effect)).collect()
}

#[test]
fn twins_and_neighbours_are_joined_and_comments_become_names() {
    let common = "-A INPUT -p tcp --dport 80 -j ACCEPT\n-A INPUT -p tcp --dport 443 -j ACCEPT";
    let with = |office| {
        let own =
            format!("-A INPUT -s {office} -p tcp --dport 22 -m comment --comment 'Office SSH'");
        filter("DROP", &format!("{common}\n{own} -j ACCEPT"))
    };
    let import = import(&[("a", &with("192.0.2.0/24")), ("b", &with("2001:db8::/32"))]).unwrap();
    assert_exact(
        &import,
        &[
            "http-https match: { port: [80, 443] }",
            r#"office-ssh description: Office SSH match: { port: 22, from: [192.0.2.0/24, "2001:db8::/32"] }"#,
        ],
    );
    assert_eq!(import.notes, [""; 0]);
}

#[test]
fn an_allow_ahead_of_a_deny_becomes_its_exception() {
    let import = v4(
        "DROP",
        "-A INPUT -p tcp --dport 22 -j ACCEPT\n-A INPUT -s 192.0.2.7 -j DROP\n\
         -A INPUT -p tcp --dport 80 -j ACCEPT",
    );
    assert_exact(
        &import,
        &[
            "ssh-http match: { port: [22, 80] }",
            "deny-from-192.0.2.7 action: deny match: { from: 192.0.2.7 } except: { port: 22 }",
        ],
    );
}

#[test]
fn negations_old_and_new_become_exceptions() {
    for negation in ["! -s 10.0.0.0/255.0.0.0 ! -i wg+", "-s ! 10.0.0.0/8 -i ! wg+"] {
        let import =
            v4("DROP", &format!("[3:180] -A INPUT {negation} -p tcp --dport 25 -j ACCEPT"));
        assert_exact(
            &import,
            &[r#"smtp match: { port: 25 } except: - { from: 10.0.0.0/8 } - { interface: "wg*" }"#],
        );
    }
}

#[test]
fn a_goto_does_not_come_back_and_a_return_does() {
    let rest =
        "-A INPUT -p tcp --dport 80 -j ACCEPT\n-A sub -s 192.0.2.7 -j RETURN\n-A sub -j REJECT";
    let by = |way| v4("DROP", &format!("-A INPUT -i eth1 {way} sub\n{rest}"));
    let reject =
        "reject-on-eth1 action: reject match: { interface: eth1 } except: { from: 192.0.2.7 }";
    assert_exact(&by("-j"), &["http match: { port: 80 }", reject]);
    assert_exact(&by("-g"), &["http match: { port: 80 } except: { interface: eth1 }", reject]);
}

#[test]
fn a_drop_in_an_earlier_table_wins() {
    let raw = "*raw\n-A PREROUTING -s 192.0.2.7 -j DROP\nCOMMIT\n";
    let text = filter("DROP", "-A INPUT -p tcp --dport 80 -j ACCEPT") + raw;
    assert_exact(
        &import(&[("rules", &text)]).unwrap(),
        &[
            "http match: { port: 80 }",
            "deny-from-192.0.2.7 action: deny match: { direction: [inbound, forward], from: 192.0.2.7 }",
        ],
    );
}

#[test]
fn a_limit_is_kept_only_where_its_excess_falls_to_the_default() {
    let limited = "-A INPUT -p udp --dport 53 -m limit --limit 9/min -j ACCEPT";
    assert_exact(
        &v4("DROP", limited),
        &["dns match: { protocol: udp, port: 53 } limit: { rate: 9/minute, burst: 5 }"],
    );
    let lifted = v4("DROP", &format!("{limited}\n-A INPUT -p udp --dport 53 -j ACCEPT"));
    assert_exact(&lifted, &["dns match: { protocol: udp, port: 53 }"]);
    let open = v4("ACCEPT", &format!("{limited}\n-A INPUT -p udp -j DROP"));
    assert_eq!(differences(&open), [(4, Effect::MoreOpen)]);
}

#[test]
fn what_cannot_be_stated_is_listed_with_its_line_and_its_traffic() {
    let import = v4(
        "DROP",
        "-A INPUT -p tcp --dport 22 -m recent --update --hitcount 4 -j DROP\n\
         -A INPUT -p tcp --dport 22 -j ACCEPT\n\
         -A INPUT -p udp -m mark --mark 1 -j ACCEPT\n\
         -A INPUT -p tcp --dport 23 -m mark --mark 2 -j DROP\n\
         -A INPUT -p tcp --dport 24 -j NFQUEUE --queue-num 1\n\
         -A INPUT -j CONNMARK --save-mark",
    );
    use Effect::*;
    let expected = [(4, MoreOpen), (6, MoreClosed), (8, MoreClosed), (9, NotImported)];
    assert_eq!(differences(&import), expected);
    assert!(import.source.contains("# rules.v4:4: more open: a source cannot state `-m recent`"));
    assert!(import.source.contains("#     for: inbound tcp port 22\n"));
}

#[test]
fn an_icmp_code_goes_with_its_whole_type_and_the_rest_is_listed() {
    let import = v4("DROP", "-A INPUT -p icmp --icmp-type 8/0 -j ACCEPT");
    assert_eq!(differences(&import), [(2, Effect::MoreOpen)]);
    assert!(import.source.contains("codes") && import.source.contains("for: inbound icmp\n"));
}

#[test]
fn an_early_catch_all_accept_is_the_default() {
    let import = v4("DROP", "-A INPUT -s 192.0.2.7 -g sub\n-A INPUT -j ACCEPT");
    assert!(import.source.contains("inbound: allow"));
    assert_exact(&import, &["deny-from-192.0.2.7 action: deny match: { from: 192.0.2.7 }"]);
}

#[test]
fn a_missing_family_is_noted_and_an_unfiltered_one_stays_open() {
    let closed = filter("DROP", "");
    assert!(v4("DROP", "").notes[0].contains("nothing about IPv6"));
    let both = import(&[("rules.v4", &closed), ("rules.v6", "")]).unwrap();
    assert_exact(&both, &["ipv6 match: { family: ipv6 }"]);
}

#[test]
fn replies_that_were_dropped_are_noted() {
    let import = v4("ACCEPT", "-A INPUT -s 192.0.2.7 -j DROP");
    assert!(import.differences.is_empty());
    assert!(import.source.contains("for: outbound to 192.0.2.7\n"), "{}", import.source);
}

#[test]
fn a_comment_stays_text() {
    for comment in
        ["no", "a: b # c", "- [x", "\\\"q\\\" \\\\ $y", "\u{2028}rules: []\u{1b}[2J", "日本", "-j"]
    {
        let rule =
            format!("-A INPUT -p tcp --dport 1 -m comment --comment \"{comment}\" -j ACCEPT");
        let import = import(&[(
            "rules",
            &format!("\u{feff}{}", filter("DROP", &rule).replace('\n', "\r\n")),
        )])
        .unwrap();
        let policy = readback::policy(&import.source, &BTreeMap::new()).unwrap();
        let [rule] = &policy.rules[..] else { panic!("{}", import.source) };
        let kept = rule.description.clone().unwrap_or(rule.name.to_string());
        assert_eq!(kept, comment.replace("\\\"", "\"").replace("\\\\", "\\").trim());
    }
}

#[test]
fn bad_input_is_refused_with_its_line() {
    let bad = [
        "-A INPUT -p tcp --dport 70000 -j ACCEPT",
        "-A INPUT -p tcp --dprot 22 -j ACCEPT",
        "-A INPUT --dport 22 -j ACCEPT",
        "-A INPUT -s 192.0.2.0/33 -j ACCEPT",
        "-A INPUT -m conntrack --ctorig 1 -j ACCEPT",
        "-A INPUT -j MASQUERADE",
        "-D INPUT -j ACCEPT",
        "-A INPUT -j ACEPT",
        "-A nowhere -j ACCEPT",
        "-A INPUT -m comment --comment \"open",
        "-I INPUT 7 -j ACCEPT",
        "-A INPUT -j",
        "-A sub -j sub\n-A INPUT -j sub",
        "iptables -A INPUT -j ACCEPT",
        "*nat",
    ];
    for rule in bad {
        let problem = import(&[("rules", &filter("DROP", rule))]).err().expect(rule);
        assert_eq!((&*problem.file, problem.line), ("rules", 4), "{problem}");
    }
    for text in ["", "# nothing\n", "*filter\n:INPUT DROP\n", "{\"nftables\": [", "{}"] {
        assert!(import(&[("rules", text)]).is_err(), "{text:?} was taken for a ruleset");
    }
}

#[test]
fn damaged_input_is_imported_or_refused_and_a_refusal_names_the_file() {
    let text = filter(
        "DROP",
        "-A INPUT ! -i eth+ -s 192.0.2.0/24 -p tcp -m multiport --dports 1:9,22 -j sub\n\
         -A sub -p icmp --icmp-type 3/4 -m limit --limit 3/min --limit-burst 9 -g RETURN\n\
         -A sub -p tcp --tcp-flags ALL SYN -m comment --comment \"é\" -j ACCEPT",
    );
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..150 {
        let mut chars = Vec::from_iter(text.chars());
        let at = rng.usize(..chars.len());
        chars[at] = rng.choice("09 !-/:,+\"'\\\né".chars().collect::<Vec<_>>()).unwrap();
        if let Err(problem) = import(&[("rules", &String::from_iter(chars))]) {
            assert_eq!(&*problem.file, "rules", "{problem}");
        }
    }
}

#[test]
fn nested_interface_names_are_kept_apart() {
    let import = v4(
        "DROP",
        "-A INPUT -i eth0.1 -j ACCEPT\n-A INPUT -i eth0+ -j RETURN\n-A INPUT -i eth+ -j ACCEPT",
    );
    assert!(import.differences.is_empty(), "{}", import.source);
    assert_eq!(rules(&import).len(), 2);
}

#[test]
fn a_json_statement_that_is_not_known_is_listed() {
    let listing = r#"{"nftables": [
        {"table": {"family": "inet", "name": "t"}},
        {"chain": {"family": "inet", "table": "t", "name": "c", "hook": "input", "policy": "drop"}},
        {"rule": {"family": "inet", "table": "t", "chain": "c", "handle": 7, "expr": [
            {"match": {"op": "==", "left": {"payload": {"protocol": "tcp", "field": "dport"}}, "right": 22}},
            {"novelty": {}}, {"accept": null}]}}]}"#;
    let import = import(&[("listing", listing)]).unwrap();
    let listed = import.differences[0].to_string();
    assert!(listed.starts_with("listing, table inet t, chain c, handle 7: more open"), "{listed}");
}

#[test]
fn a_packet_that_met_notrack_is_not_new_to_later_rules() {
    let rules = "-A INPUT -p udp -m multiport --dports 53,123 -m state --state NEW -j ACCEPT";
    let after = |target| {
        let raw = format!("*raw\n-A PREROUTING -p udp --dport 53 -j {target}\nCOMMIT\n");
        self::rules(&import(&[("rules.v4", &(raw + &filter("DROP", rules)))]).unwrap())
    };
    assert_eq!(after("NOTRACK"), ["ntp match: { protocol: udp, port: 123 }"]);
    assert_eq!(after("CT --notrack"), after("NOTRACK"));
    assert_eq!(after("CT --zone 1"), ["dns-ntp match: { protocol: udp, port: [53, 123] }"]);
}

#[test]
fn a_nat_chain_runs_ahead_of_a_filter_chain_whatever_its_own_priority() {
    let chain = |name: &str, priority: i32, verdict: &str| {
        let at = r#""family": "inet", "table": "t""#;
        format!(
            r#"{{"chain": {{{at}, "name": "{name}", "type": "{name}", "hook": "output", "prio": {priority}}}}},
               {{"rule": {{{at}, "chain": "{name}", "expr": [{{"{verdict}": null}}]}}}}"#
        )
    };
    let listing = format!(
        r#"{{"nftables": [{{"table": {{"family": "inet", "name": "t"}}}}, {}, {}]}}"#,
        chain("filter", -50, "reject"),
        chain("nat", 0, "drop")
    );
    let source = import(&[("listing", &listing)]).unwrap().source;
    assert!(source.contains("outbound: deny"), "{source}");
}

#[test]
fn a_logged_default_and_invalid_packets_that_are_accepted_by_name_carry_over() {
    let defaults = |rules: &str| {
        let import = v4("DROP", &format!("-A INPUT -p tcp --dport 80 -j ACCEPT\n{rules}"));
        let (_, rest) = import.source.split_once("forward: allow").unwrap();
        rest.lines().next().unwrap().to_owned()
    };
    assert_eq!(defaults("-A INPUT -p udp -j LOG"), " }");
    assert_eq!(defaults("-A INPUT -m limit --limit 5/min -j LOG"), ", log: [inbound] }");
    let invalid = |target| format!("-A INPUT -m conntrack --ctstate INVALID -j {target}");
    assert_eq!(defaults(&invalid("ACCEPT")), ", invalid: { inbound: rules } }");
    assert_eq!(defaults(&invalid("DROP")), " }");

    let notes = |state: &str| {
        let rules =
            format!("*filter\n:FORWARD DROP [0:0]\n-A FORWARD -p tcp {state} -j ACCEPT\nCOMMIT\n");
        import(&[("rules.v4", &rules)]).unwrap().notes.concat()
    };
    assert!(notes("").contains("`invalid: { forward: rules }`"));
    assert!(!notes("-m conntrack --ctstate NEW").contains("invalid"));
}
