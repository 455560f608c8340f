//! `fwagent rules`.

use serde_json::Value;

use crate::harness::*;

const SOURCE: &str = "\
defaults: { inbound: deny }
sets: { office: [198.51.100.0/24] }
rules:
  - { name: web, match: { port: 80 } }
  - { name: db, match: { port: 5432, from: office }, except: { from: 198.51.100.9 } }
  - { name: no-mail, action: reject, match: { direction: [outbound, forward], port: 25 } }
";

fn rules(host: &Host, flags: &str) -> Vec<Value> {
    host.fwagent(&format!("rules --json {flags}")).exits(0).json()
}

/// A rule without a name goes by its summary.
fn label(rule: &Value) -> &str {
    rule["name"].as_str().or(rule["summary"].as_str()).unwrap()
}

fn names(host: &Host, flags: &str) -> Vec<String> {
    rules(host, flags).iter().map(|rule| label(rule).into()).collect()
}

#[track_caller]
fn rule(host: &Host, text: &str) -> Value {
    rules(host, "").into_iter().find(|rule| label(rule).contains(text)).unwrap()
}

#[test]
fn every_kind_of_rule_is_listed_with_its_use_and_origin() {
    scenario(|host| {
        host.fwagent("rules").exits(0).says("no rules of fwagent are live");
        host.deploy(SOURCE);
        host.add_by_hand("input tcp dport 9000 accept");
        host.add_by_hand("input tcp dport 9001 counter accept");
        host.nft("table inet fwagent { chain mine { tcp dport 9002 counter drop; }; }");
        host.fwagent("block --port 9003 --reason INC-1").exits(0);
        host.assert_open(&[inbound(80), inbound(9000), inbound(9001)]);

        let mut web = host.assert_untouched(|| rule(host, "web"));
        assert!(web["last_used"].take().is_string());
        let expected = json!({
            "name": "web", "kind": "rule", "action": "allow", "direction": "inbound",
            "summary": "allow inbound tcp 80", "packets": 2, "last_used": null,
            "file": "policy.yaml", "line": 4, "expires": null, "resolved": {},
        });
        assert_eq!(web, expected);
        for (text, expected) in [
            ("no-mail", json!(["rule", "reject", "outbound,forward", 0])),
            ("management-access", json!(["pin", "allow", "inbound", 0])),
            ("default inbound", json!(["default", "deny", "inbound", 0])),
            ("default published", json!(["default", "allow", "published", 0])),
            ("9000", json!(["hand", "allow", "inbound", null])),
            ("9001", json!(["hand", "allow", "inbound", 2])),
            ("in chain mine", json!(["hand", "deny", null, 0])),
            ("INC-1", json!(["emergency", "deny", "inbound", 0])),
        ] {
            let rule = rule(host, text);
            assert_eq!(
                json!(["kind", "action", "direction", "packets"].map(|it| &rule[it])),
                expected
            );
        }
        assert!(rule(host, "9001")["last_used"].is_string());
        assert_eq!(rules(host, "").len(), 2 + 3 + 4 + 4);
        host.fwagent("rules").exits(0).says("policy.yaml:4").says("fwagent block");
    });
}

#[test]
fn the_flags_of_a_match_keep_the_rules_that_can_match_it() {
    scenario(|host| {
        host.deploy(SOURCE);
        host.add_by_hand("input tcp dport 9000 accept");
        let default = "default inbound";
        for (flags, expected) in [
            ("--port 80", &["web", default][..]),
            ("--service ssh", &["management-access", default]),
            ("--port 5432 --from office", &["db", default]),
            ("--port 5432 --from 198.51.100.9", &[default]),
            ("--port 5432 --family ipv6", &[default]),
            ("--port 8500-9500", &["allow inbound tcp 9000", default]),
            ("--protocol udp", &[default]),
            ("--direction outbound", &["no-mail", "default outbound"]),
        ] {
            assert_eq!(names(host, flags), expected, "{flags}");
        }
        host.fwagent("rules --from ofice").exits(1).says("office");
    });
}

#[test]
fn unused_lists_only_what_was_watched_for_that_long() {
    scenario(|host| {
        let clock = host.fake_clock();
        host.pin(&[22]);
        host.deploy(SOURCE);
        host.assert_open(&[inbound(80)]);
        host.sync().settled();
        assert!(names(host, "--unused 30d").is_empty());

        clock.set("+20d");
        host.deploy(format!("{SOURCE}  - {{ name: young, match: {{ port: 81 }} }}"));
        host.assert_open(&[inbound(22)]);
        host.sync().settled();
        clock.set("+31d");
        host.sync().settled();
        host.reboot();
        host.sync().settled();
        host.add_by_hand("input tcp dport 9000 accept");
        assert_eq!(names(host, "--unused 30d"), ["db", "web", "no-mail"]);
        host.fwagent("rules --unused 30d").says("2 rules could not be judged: 1 watched for less");
        assert_eq!(rule(host, "web")["packets"], 2);

        // No pass has seen these packets yet.
        host.assert_open(&[inbound(80)]);
        assert_eq!(names(host, "--unused 30d"), ["db", "no-mail"]);

        host.fwagent("disable").exits(0);
        clock.set("+90d");
        host.fwagent("resume").exits(0);
        assert!(names(host, "--unused 30d").is_empty(), "nothing watched a disabled host");
    });
}

#[test]
fn counters_that_come_back_with_a_lost_table_are_not_taken_for_use() {
    scenario(|host| {
        host.deploy(SOURCE);
        host.assert_open(&[inbound(80)]);
        // This change saves the tables, with the first two packets in their counters.
        host.deploy(format!("{SOURCE}  - {{ name: api, match: {{ port: 81 }} }}"));
        host.assert_open(&[inbound(80)]);
        host.sync().settled();
        let before = rule(host, "web");
        assert_eq!(before["packets"], 4);

        host.reboot();
        host.fwagent("restore").exits(0);
        assert_eq!(rule(host, "web"), before);
        host.assert_open(&[inbound(80)]);
        assert_eq!(rule(host, "web")["packets"], 6);
    });
}

#[test]
fn the_daemon_keeps_use_while_nothing_is_staged() {
    scenario(|host| {
        host.configure("source.interval", "1s");
        host.deploy(SOURCE);
        let daemon = host.start_daemon();
        host.assert_open(&[inbound(80)]);
        eventually("a pass has seen the packets", || {
            let text = host.fwagent("rules --port 80").exits(0).stdout;
            text.lines().any(|line| line.starts_with("web") && line.contains(" s ago"))
        });
        drop(daemon);
        host.reboot();
        host.fwagent("restore").exits(0);
        assert_eq!(rule(host, "web")["packets"], 2);
    });
}

#[test]
fn rules_needs_no_usable_source_or_config_and_reads_snapshots() {
    scenario(|host| {
        host.deploy(SOURCE);
        host.deploy(SOURCE.replace("port: 80", "port: 443"));
        let flags = format!("--snapshot {} --port 80", host.snapshots()[0]);
        let old = &rules(host, &flags)[0];
        assert_eq!(json!([old["name"], old["packets"], old["file"]]), json!(["web", null, null]));
        assert_eq!(names(host, "--port 80"), ["default inbound"]);
        host.fwagent("rules --snapshot 99").exits(1).says("no snapshot");
        host.fwagent("rules --snapshot 1 --unused 1d").exits(2);

        let live = names(host, "");
        host.commit("rules: [");
        host.fwagent("rules").exits(0).says("no rule's file and line are known");
        assert_eq!(names(host, ""), live);
        write(CONFIG, "source: [");
        assert_eq!(names(host, ""), live);
    });
}
