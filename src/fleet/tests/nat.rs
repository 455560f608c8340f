//! Reviews of NAT.

use super::*;
use crate::fleet::reach::{Question, reach};
use crate::policy::{Service, Verdict};
use crate::traffic::{Protocol, Span};

const APP: &str =
    "{ name: app, action: dnat, address: 10.0.0.2, port: 5432, match: { port: 8443 } }";

fn source(entries: &str, rest: &str) -> Source {
    read(&format!(
        "defaults: {{ forward: deny, published: deny }}\nrules: []\nnat: [{entries}]\n{rest}"
    ))
}

#[test]
fn an_exposed_port_is_an_opening_and_a_new_target_closes_the_old_one() {
    let told = |old: &str, new: &str| {
        let difference =
            diff(&source(old, ""), &source(new, ""), &View::default(), &terms()).unwrap();
        [difference.opens, difference.closes]
            .map(|all| String::from_iter(all.into_iter().map(|it| it.connections)))
    };
    let exposed = "inbound ipv4 tcp 8443, sent to 10.0.0.2:5432";
    assert_eq!(told("", APP), [exposed, ""]);
    assert_eq!(told(APP, &APP.replace(".2,", ".3,")), [&exposed.replace(".2:", ".3:"), exposed]);
}

#[test]
fn a_guard_sees_a_forwarded_port_as_it_is_dialled_and_as_it_arrives() {
    let is_broken = |keys: &str, rules: &str| {
        let source = source(
            APP,
            &format!("guards: {{ name: g, expect: deny, match: {{ {keys} }} }}\n{rules}"),
        );
        !check(&source, &[], None, now()).failures.is_empty()
    };
    assert!(is_broken("port: 8443", "") && is_broken("direction: forward, port: 5432", ""));
    assert!(!is_broken("port: 8444", "") && !is_broken("direction: forward, port: 5433", ""));
    assert!(!is_broken(
        "port: 8443",
        "---\nrules: [{ name: no, action: deny, match: { port: 8443 } }]"
    ));
}

#[test]
fn a_guard_knows_from_the_inventory_that_a_target_is_the_host_itself() {
    let is_broken = |address: &str, rules: &str| {
        let guard = "guards: { name: g, expect: deny, match: { port: 5432 } }";
        let source = source(
            APP,
            &format!("inventory: {{ gate: {{ address: {address} }} }}\n{guard}\n{rules}"),
        );
        !check(&source, &[], None, now()).failures.is_empty()
    };
    assert!(is_broken("10.0.0.2", "") && !is_broken("10.0.0.1", ""));
    assert!(!is_broken(
        "10.0.0.2",
        "---\nrules: [{ name: no, action: deny, match: { port: 5432 } }]"
    ));
}

#[test]
fn reach_follows_a_forward_to_the_rules_of_its_target() {
    let verdict = |port: u16| {
        let text = format!(
            "inventory: {{ gate: {{ address: 192.0.2.1 }}, db: {{ address: 10.0.0.2 }} }}\n\
             rules: [{{ name: db, hosts: {{ name: db }}, match: {{ port: {port} }} }}]\n\
             ---\nhosts: {{ name: gate }}\nnat: [{APP}]"
        );
        let services =
            vec![Service { ports: vec![Span::one(8443u16)], ..Service::of(Protocol::TCP) }];
        let [from, to] = ["198.51.100.7", "gate"].map(|it| Some(it.into()));
        reach(&read(&text), &Question { services, from, to, ..question() }, &[])
            .unwrap()
            .verdict
            .unwrap()
    };
    assert_eq!([verdict(5432), verdict(8443)], [Verdict::Allow, Verdict::Deny]);
}

#[test]
fn entries_that_cannot_work_are_refused_by_name() {
    for (keys, words) in [
        ("action: dnat, match: { port: 1 }", "needs an `address`"),
        ("action: dnat, to: 10.0.0.2, match: { port: 1 }", "the new address is `address`"),
        ("action: dnat, address: '10.0.0.2:80', match: { port: 1 }", "a port goes under `port`"),
        ("action: dnat, address: 10.0.0.2, match: { from: '::1' }", "keeps a packet's family"),
        ("action: dnat, address: 10.0.0.2, port: 1-3, match: { port: 1-2 }", "the same length"),
        ("action: dnat, address: 10.0.0.2, port: 80, match: { interface: eth0 }", "all have ports"),
        ("action: redirect, match: { port: 1 }", "needs a `port`"),
        ("action: redirect, port: 2, match: { out_interface: eth0, port: 1 }", "before routing"),
        ("action: masquerade, address: 10.0.0.2, match: { port: 1 }", "did you mean `snat`"),
        ("action: masquerade, hairpin: true, match: { port: 1 }", "only `dnat`"),
        ("action: masquerade, match: { direction: inbound }", "cannot take inbound"),
    ] {
        let text = format!("nat: [{{ name: n, {keys} }}]");
        let error = Source::from_files(&[("a.yaml", text.as_bytes())]).expect_err(keys).to_string();
        assert!(error.contains("a.yaml:1") && error.contains(words), "{keys}: {error}");
    }
}
