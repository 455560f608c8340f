//! The forms that input takes, and input with a part missing.

use super::*;

#[test]
fn every_spelling_that_iptables_takes_means_the_same() {
    let expected = ["ssh-from-10.1.0.0-16 match: { port: 22, from: 10.1.0.0/16 }"];
    for rule in [
        "-A INPUT -s 10.1/16 -p 6 --dport 026 -j ACCEPT",
        "--app INPUT --sou 10.1.0.0/255.255.0.0 --proto TCP --destination-p=0x16 --jump ACCEPT",
        "-s10.1.0.0/16 -ptcp --dpo ssh -jACCEPT -A INPUT",
        "-A INPUT -j DROP\n-R INPUT 1 -s 10.1.0.0/16 -p tcp --dport 22 -j ACCEPT",
        "-A INPUT -s 10.1.0.0/16,10.2.0.0/16 -p tcp --dport 22 -j ACCEPT\n-D INPUT 2",
        "-A INPUT -p udp -j ACCEPT\n-A sub -p tcp --dport 22 -j ACCEPT\n-A INPUT -s 10.1.0.0/16 -j sub\n\
         -E sub other\n-D INPUT --protocol udp -j ACCEPT",
    ] {
        assert_exact(&v4("DROP", rule), &expected);
    }
}

#[test]
fn a_host_name_is_not_looked_up_but_listed() {
    assert_eq!(
        differences(&v4("DROP", "-A INPUT -s example.org -j ACCEPT")),
        [(4, Effect::MoreClosed)]
    );
}

#[test]
fn a_missing_part_is_never_a_plain_success() {
    let closed = filter("DROP", "");
    for (text, line) in [
        ("# Table `filter' is incompatible, use 'nft' tool.\n*mangle\nCOMMIT\n".to_owned(), 1),
        (
            format!(
                "# Warning: iptables-legacy tables present, use iptables-legacy-save to see them\n{closed}"
            ),
            1,
        ),
        (filter("ACCEPT", "-A sub -s 192.0.2.7 -j DROP"), 4),
        (closed.clone() + &closed, 6),
    ] {
        assert_eq!(
            differences(&import(&[("rules", &text)]).unwrap()),
            [(line, Effect::NotImported)],
            "{text}"
        );
    }
    let commands = r#"{"nftables": [{"insert": {"rule": {}}}]}"#;
    assert_eq!(import(&[("listing", commands)]).unwrap().differences.len(), 1);
}

#[test]
fn ufws_files_are_one_firewall_and_those_that_are_missing_are_named() {
    let part = |name: &str, rule: &str| {
        format!("*filter\n:ufw-{name}-input - [0:0]\n-A ufw-{name}-input {rule}\nCOMMIT\n")
    };
    let user = part("user", "-p tcp --dport 443 -j ACCEPT");
    let (before, after) = (
        part("before", "-s 192.0.2.7 -j DROP"),
        part("after", "-p udp -j ufw-skip-to-policy-input"),
    );
    let defaults = "IPV6=no\nDEFAULT_INPUT_POLICY=\"REJECT\"\n";
    let whole = import(&[("a", &user), ("b", &after), ("c", defaults), ("d", &before)]).unwrap();
    assert!(whole.differences.is_empty(), "{}", whole.source);
    assert!(
        whole.source.contains("port: 443") && whole.source.contains("192.0.2.7"),
        "{}",
        whole.source
    );

    let alone = import(&[("user.rules", &user)]).unwrap();
    assert_eq!(rules(&alone), ["https match: { port: 443 }"]);
    assert!(alone.differences[0].reason.contains("/etc/default/ufw, before.rules, after.rules"));
}

#[test]
fn differences_with_one_reason_are_one_paragraph() {
    let rules = Vec::from_iter(
        (1..=12).map(|port| format!("-A INPUT -p tcp --dport {port} -m mark --mark 1 -j ACCEPT")),
    );
    let import = v4("DROP", &rules.join("\n"));
    assert_eq!(import.differences.len(), 12);
    assert_eq!(import.source.matches("more closed").count(), 1);
    assert!(import.source.contains("likewise rules.v4:5") && import.source.contains("and 2 more"));
}

#[test]
fn too_many_rules_are_refused() {
    let problem =
        import(&[("rules", &filter("DROP", &"-A INPUT -j sub\n".repeat(MOST_RULES + 1)))])
            .err()
            .unwrap();
    assert_eq!(
        (problem.line, &*problem.message),
        (MOST_RULES + 4, "there are more than 20000 rules")
    );
}
