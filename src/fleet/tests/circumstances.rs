//! Reviews of rules that depend on the time, on host names and on users.

use super::*;
use crate::fleet::reach::{Question, reach};
use crate::policy::{Service, Verdict};
use crate::traffic::{Protocol, Span};

const API: &str = "sets: { api: { dns: api.example.com } }\n";
const CALL: &str = "direction: outbound, port: 443";

fn source(rules: &[&str], rest: &str) -> Source {
    let rule = |(at, keys)| format!("{{ name: r{at}, {keys} }}");
    let rules = Vec::from_iter(rules.iter().enumerate().map(rule)).join(", ");
    read(&format!("defaults: {{ outbound: deny }}\n{API}rules: [{rules}]\n{rest}"))
}

fn closes(old: &str, new: &[&str]) -> String {
    let difference = diff(&source(&[old], ""), &source(new, ""), &View::default(), &terms());
    difference.unwrap().closes.iter().map(|it| it.connections.as_str()).collect()
}

#[test]
fn diff_says_from_when_for_whom_and_to_which_name() {
    let ending = |year| format!("match: {{ port: 1 }}, expires: {year}-01-01T00:00:00Z");
    let after = "inbound tcp 1 after 2031-01-01T00:00:00Z";
    assert_eq!(closes("match: { port: 1 }", &[&ending(2031)]), after);
    assert_eq!(closes("match: { port: 1 }", &[&ending(2029)]), "inbound tcp 1");
    assert_eq!(closes(&ending(2031), &[&ending(2032)]), "");
    assert_eq!(closes(&ending(2029), &[]), "");

    let call = |keys| format!("match: {{ {CALL}, {keys} }}");
    assert_eq!(closes(&call("user: [a, b]"), &[&call("user: a")]), "outbound tcp 443 by user b");
    assert_eq!(closes(&call("to: api"), &[]), "outbound tcp 443 to api.example.com");
    assert_eq!(closes(&call("to: api, user: a"), &[&call("to: api")]), "");
}

#[test]
fn a_guard_must_hold_at_every_time_for_every_user_and_name() {
    let is_broken = |rule: &str, guard: &str| {
        let source = source(&[rule], &format!("guards: {{ name: g, {guard} }}"));
        !check(&source, &[], None, now()).failures.is_empty()
    };
    for year in [2029, 2031] {
        let rule = format!("match: {{ port: 1 }}, expires: {year}-01-01T00:00:00Z");
        assert!(is_broken(&rule, "expect: allow, match: { port: 1 }"));
        assert!(is_broken(&rule, "expect: deny, match: { port: 1 }"));
    }
    let rule = format!("match: {{ {CALL}, to: api, user: a }}");
    let closed = |except| format!("expect: deny, match: {{ {CALL} }}, except: {{ {except} }}");
    assert!(!is_broken(&rule, &closed("user: a")) && !is_broken(&rule, &closed("to: api")));
    assert!(is_broken(&rule, &closed("user: b")) && is_broken(&rule, &closed("to: 192.0.2.1")));
}

#[test]
fn reach_goes_by_the_user_and_the_time() {
    let hosts = "inventory: { client: { address: 192.0.2.1 } }";
    let verdict = |year, user: Option<&str>| {
        let rule = format!("match: {{ {CALL}, user: a }}, expires: {year}-01-01T00:00:00Z");
        let services =
            vec![Service { ports: vec![Span::one(443u16)], ..Service::of(Protocol::TCP) }];
        let [from, to] = ["client", "192.0.2.9"].map(|it| Some(it.into()));
        let user = user.map(|it| it.parse().unwrap());
        let question = Question { services, from, to, user, ..question() };
        reach(&source(&[&rule], hosts), &question, &[]).unwrap().verdict.unwrap()
    };
    assert_eq!(verdict(2031, Some("a")), Verdict::Allow);
    assert_eq!(verdict(2031, Some("b")), Verdict::Deny);
    assert_eq!(verdict(2031, None), Verdict::Unknown);
    assert_eq!(verdict(2029, Some("a")), Verdict::Deny);
}

#[test]
fn keys_that_cannot_work_are_refused_by_name() {
    for (keys, words) in [
        ("match: { port: 1 }, expires: 2031-01-01", "is not a time"),
        ("match: { port: 1 }, expires: 2031-01-01T00:00:00", "is not a time"),
        ("match: { port: 1 }, expires: 9999-01-01T00:00:00Z", "between the years"),
        ("match: { user: a }", "`user` needs `direction: outbound`"),
        ("match: { direction: [outbound, forward], group: a }", "`group` needs"),
        ("match: { from: api }, action: deny", "only be in the `match` of an allow"),
        ("match: { port: 1 }, except: { from: api }", "only be in the `match` of an allow"),
        ("match: { port: 1 }, limit: { per: source }", "needs a `rate` or `connections`"),
        ("match: { port: 1 }, limit: { connections: 2, burst: 2 }", "`burst` needs a `rate`"),
        ("match: { port: 1 }, limit: { connections: 2 }, action: deny", "allow"),
    ] {
        let text = format!("{API}rules: [{{ name: a, {keys} }}]");
        let error = Source::from_files(&[("a.yaml", text.as_bytes())]).expect_err(keys);
        assert!(error.to_string().contains(words), "{keys}: {error}");
    }
}
