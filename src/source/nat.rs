//! Reads one entry of `nat`.

use std::net::IpAddr;

use super::rule;
use crate::input::{Fields, Node, Problem, Scope, read_port};
use crate::policy::{Action, Endpoint, Match, NatAction, NatKind, Rule, Translation};
use crate::traffic::{Direction, Family, Span};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "name", "description", "action", "address", "port", "hairpin", "match", "except", "hosts", "log",
    "expires",
];

/// Each port that is shifted takes a kernel rule.
const MOST_SHIFTED: u128 = 1024;

/// Also gives its keys, among which `hosts` is left to read.
pub fn entry<'a>(node: &'a Node<'a>, scope: &mut Scope) -> Result<(Rule, Fields<'a>), Problem> {
    let fields = rule::fields(node, KEYS).map_err(|problem| {
        let has_to = node.entries().unwrap_or_default().iter().any(|entry| entry.is("to"));
        if has_to {
            problem.hint("the new address is `address`; `to` belongs under `match`")
        } else {
            problem
        }
    })?;
    let kinds = NatKind::ALL.map(|kind| (kind.name(), kind));
    let kind = fields.required("action", |node| node.keyword("kind of NAT", &kinds))?;
    scope.nat = Some(kind);
    let rule = rule::read("nat", Action::Allow, &fields, scope);
    scope.nat = None;
    let mut rule = rule?;

    let addresses = addresses(&fields, kind, &mut rule.matches)?;
    let ports = ports(&fields, kind, &rule.matches)?;
    let hairpin = fields.optional("hairpin", |node| hairpin(node, &addresses, scope))?.flatten();
    if hairpin.is_some() && kind != NatKind::Dnat {
        return Err(fields.problem_at("hairpin", "only `dnat` has a `hairpin`"));
    }
    let clients = hairpin.iter().flat_map(|clients| &clients.names);
    let matches = [&rule.matches].into_iter().chain(&rule.except);
    if let Some(name) = matches.flat_map(Match::names).chain(clients).next() {
        let message = format!("NAT cannot go by a host name such as `{name}`");
        return Err(fields.problem_at("match", message).hint("give addresses"));
    }
    rule.nat = Some(NatAction { kind, addresses, ports, hairpin });
    Ok((rule, fields))
}

/// With one address, `matches` is narrowed to its family.
fn addresses(fields: &Fields, kind: NatKind, matches: &mut Match) -> Result<Vec<IpAddr>, Problem> {
    let refusal = |message: String| Err(fields.problem_at("address", message));
    let mut addresses = fields.optional("address", |node| node.each(address))?.unwrap_or_default();
    addresses.sort_unstable();
    let families = Vec::from_iter(addresses.iter().map(|address| Family::split(*address).0));
    match families[..] {
        [] if kind.needs_address() => return refusal(format!("`{kind}` needs an `address`")),
        [] => {}
        _ if !kind.needs_address() => {
            let other = if kind == NatKind::Redirect { NatKind::Dnat } else { NatKind::Snat };
            return refusal(format!("`{kind}` takes no `address`; did you mean `{other}`?"));
        }
        [_] | [Family::V4, Family::V6] => {}
        _ => return refusal("`address` is one address, or one of each family".into()),
    }
    if let Some(family) = families.iter().find(|family| !matches.admits(**family)) {
        return refusal(format!(
            "the match has no {family} traffic, and NAT keeps a packet's family"
        ));
    }
    if let [only] = families[..] {
        matches.family = Some(only);
    }
    Ok(addresses)
}

fn address(node: &Node) -> Result<IpAddr, Problem> {
    let text = node.text()?;
    text.parse().ok().filter(Translation::can_name).ok_or_else(|| {
        node.problem(format!(
            "`{text}` is not the address of one host that packets can be routed to"
        ))
        .hint("write it as in 192.0.2.1 or 2001:db8::1; a port goes under `port`")
    })
}

/// `None` if each connection keeps its port.
fn ports(fields: &Fields, kind: NatKind, matches: &Match) -> Result<Option<Span>, Problem> {
    let refusal = |message: &str, hint: &str| Err(fields.problem_at("port", message).hint(hint));
    let Some(ports) = fields.optional("port", read_port)? else {
        if kind == NatKind::Redirect && matches.directions == [Direction::Inbound] {
            return refusal(
                "`redirect` needs a `port`",
                "give the one that the service listens on",
            );
        }
        return Ok(None);
    };
    let services = &matches.services;
    if services.is_empty() || services.iter().any(|service| !service.protocol.has_ports()) {
        let hint = "give the match a `port`, or a `protocol` such as `[tcp, udp]`";
        return refusal("a new `port` needs a match whose protocols all have ports", hint);
    }
    if ports.is_single() || !kind.rewrites_destination() {
        return Ok(Some(ports));
    }
    let len = |span: &Span| span.last - span.first + 1;
    match &services[0].ports[..] {
        [dialled]
            if len(dialled) == len(&ports) && services.iter().all(|it| it.ports == [*dialled]) =>
        {
            if *dialled != ports && len(&ports) > MOST_SHIFTED {
                let message = format!("at most {MOST_SHIFTED} ports can be shifted to others");
                return refusal(&message, "without `port`, any number keep their own");
            }
            Ok(Some(ports).filter(|ports| ports != dialled))
        }
        _ => refusal(
            "a range of new ports needs a match with one range of the same length",
            "they are mapped one to one; without `port`, each keeps its own",
        ),
    }
}

/// `true`, `false`, or the clients as `from` would list them.
fn hairpin(
    node: &Node,
    targets: &[IpAddr],
    scope: &mut Scope,
) -> Result<Option<Endpoint>, Problem> {
    match node.boolean() {
        Ok(is_set) => {
            Ok(is_set.then(|| Endpoint { networks: targets.into(), ..Endpoint::default() }))
        }
        Err(_) => node.each(|_| Ok(())).and_then(|_| scope.endpoint(node)).map(Some),
    }
}
