//! Questions to `reach` that are about more than one packet.

use super::*;
use crate::fleet::reach::{Question, reach};
use crate::input::services_from_flags;
use crate::policy::Match;
use crate::policy::Verdict::{self, Allow, Deny, Unknown};

const HOSTS: &str = "
inventory:
  client: { address: [192.0.2.2, '2001:db8::2'] }
  server: { address: [192.0.2.3, '2001:db8::3'] }
services:
  app: { port: [1001, 1000] }
";

/// The answer to `flags`, such as `port=80 family=ipv4`, when the server has these `rules`.
fn verdict(rules: &[&str], flags: &str) -> Verdict {
    let rules = rules.iter().enumerate().map(|(at, it)| format!("- {{ name: r{at}, {it} }}\n"));
    let source = read(&format!("{HOSTS}rules:\n{}", String::from_iter(rules)));
    let pairs = flags.split(' ').map(|flag| flag.split_once('=').unwrap());
    let pairs = Vec::from_iter(pairs.map(|(key, value)| (key, value.to_owned())));
    let Match { services, family, .. } = services_from_flags(&pairs, &source.services).unwrap();
    let [from, to] = ["client", "server"].map(|name| Some(name.into()));
    let question = Question { services, family, from, to, ..question() };
    reach(&source, &question, &[]).unwrap().verdict.unwrap()
}

#[test]
fn a_client_may_use_any_port_unless_the_question_gives_one() {
    let hole = ["match: { source_port: 20 }"];
    assert_eq!(verdict(&hole, "port=1000"), Unknown);
    assert_eq!(verdict(&hole, "port=1000 source_port=20"), Allow);
    assert_eq!(verdict(&hole, "port=1000 source_port=1024-65535"), Deny);
    assert_eq!(verdict(&["match: { source_port: 1-65535 }"], "port=1000"), Allow);
    let filter = ["match: { port: 1000 }", "action: deny, match: { source_port: 1-1023 }"];
    assert_eq!(verdict(&filter, "port=1000"), Unknown);
}

#[test]
fn a_service_is_asked_about_as_a_whole() {
    let ping = ["match: { service: ping, family: ipv6 }"];
    assert_eq!(verdict(&ping, "service=ping"), Allow);
    assert_eq!(verdict(&ping, "service=ping family=ipv4"), Deny);
    let udp = ["match: { protocol: udp, port: 53 }"];
    assert_eq!(verdict(&udp, "service=dns"), Unknown);
    assert_eq!(verdict(&udp, "service=dns protocol=udp"), Allow);
    assert_eq!(verdict(&["match: { port: 1000 }"], "service=app"), Unknown);
    assert_eq!(verdict(&["match: { service: app }"], "service=app"), Allow);
    assert_eq!(verdict(&udp, "service=app"), Deny);
}
