//! Any kernel rule in plain words. `render` words its traffic, and this adds what only nf_tables has.

use super::{
    ChainRef, Comparison, Evaluator, Expr, Rule, SetRef, Source, VERDICT_REGISTER, Verdict,
    resolved, xt,
};
use crate::policy::Period;
use crate::render::InWords;
use crate::traffic::{Direction, Traffic};

const DIALLED: [Source; 3] = [Source::DIALLED_PORT, Source::DIALLED_TO_V4, Source::DIALLED_TO_V6];

impl Evaluator<'_> {
    /// For example `allow inbound tcp 9000 (limit 5/second)`. `directions` are those of its chain.
    pub fn describe(&self, rule: &Rule, directions: &[Direction]) -> String {
        let directions = if directions.is_empty() { &Direction::ALL } else { directions };
        // Any other rule in the chains for published traffic sees the address and port after DNAT.
        let is_dialled = directions == [Direction::Published]
            && rule
                .exprs()
                .iter()
                .any(|expr| matches!(expr, Expr::Load { source, .. } if DIALLED.contains(source)));
        let is_rewritten = rule.exprs().iter().any(|expr| {
            matches!(expr, Expr::Load { source: Source::PORT | Source::TO_V4 | Source::TO_V6, .. })
        });
        let way = |direction: &Direction| {
            if is_rewritten && !is_dialled { direction.route() } else { *direction }
        };
        let mut passing = Traffic::union_of(directions.iter().map(way).map(Traffic::going));
        if let Some(family) = self.family() {
            passing = &passing & &Traffic::of_family(family);
        }
        let mut words = format!("{} {}", verb(rule), (&self.matching(rule) & &passing).in_words());
        let details = details(rule, if is_dialled { &DIALLED } else { &[] });
        if !details.is_empty() {
            words += &format!(" ({})", details.join(", "));
        }
        match rule.comment().filter(|_| rule.is_by_hand()) {
            Some(comment) => format!("{words} {comment:?}"),
            None => words,
        }
    }
}

fn verb(rule: &Rule) -> String {
    match rule.exprs().last() {
        Some(Expr::Verdict(Verdict::Accept)) => "allow".into(),
        Some(Expr::Verdict(Verdict::Drop)) => "deny".into(),
        Some(Expr::Reject { .. }) => "reject".into(),
        Some(Expr::Nat(nat)) => nat.translation.kind.to_string(),
        Some(last) if last.iptables_target() == Some(xt::Target::Reject) => "reject".into(),
        Some(Expr::Verdict(Verdict::Return)) => "return".into(),
        Some(Expr::Verdict(Verdict::Jump(target) | Verdict::Goto(target))) => match target {
            ChainRef::Named(name) => format!("send to chain {}:", name.escape_debug()),
            ChainRef::Inline(_) => "send to an anonymous chain:".into(),
        },
        Some(Expr::Lookup { into: Some(VERDICT_REGISTER), .. }) => "decide by a map:".into(),
        _ => "match".into(),
    }
}

/// What the rule tests or does beyond the fields that [`InWords`] covers.
fn details(rule: &Rule, described: &[Source]) -> Vec<String> {
    let mut details: Vec<String> = Vec::new();
    let mut subject = None;
    for expr in rule.exprs() {
        if rule.is_compiled_here() && is_named(expr) {
            subject = None;
            continue;
        }
        match expr {
            Expr::Load { source, .. } => {
                subject = field_name(*source).filter(|_| !described.contains(source)).map(|name| {
                    details.push(name);
                    *source
                });
            }
            Expr::Compare { op, value, .. } => {
                if let Some((source, detail)) = subject.zip(details.last_mut()) {
                    *detail += &format!(" {}{}", operator(*op), constant(source, value));
                }
            }
            Expr::Limit(limit) => {
                let period = Period::of_seconds(limit.seconds);
                let over = if limit.flags == 0 { "" } else { "over " };
                details.push(format!(
                    "limit {over}{}/{}",
                    limit.count,
                    period.map_or("week", Period::name)
                ));
            }
            _ if expr.helper().is_some() => {
                details.extend(expr.helper().map(|it| format!("{it} helper")))
            }
            Expr::Object { name, .. } => details.push(format!("object {}", name.escape_debug())),
            Expr::Log { .. } => details.push("log".into()),
            Expr::Nat(nat) => details.push(nat.translation.to_string()),
            Expr::Other { name, .. } if name == "immediate" || name == "byteorder" => {}
            Expr::Other { name, attrs } => details.push(kernel_name(name, attrs)),
            _ => {}
        }
        match expr.set() {
            Some(SetRef::Named(name)) => details.push(format!("set {}", name.escape_debug())),
            Some(SetRef::Inline(set)) if set.is_volatile() => details.push("meter".into()),
            _ => {}
        }
    }
    details.dedup();
    details
}

/// Whether, in one of our own rules, `expr` is about a field that [`InWords`] covers.
fn is_named(expr: &Expr) -> bool {
    match expr {
        Expr::Load { source, .. } => {
            matches!(*source, Source::TIME | Source::USER | Source::GROUP | Source::FROM_IPSEC)
        }
        Expr::Lookup { set: SetRef::Named(name), .. } => resolved::subject(name).is_some(),
        Expr::Other { name, .. } => name == "byteorder" || expr.loads_ipsec_route(),
        _ => false,
    }
}

/// An iptables extension goes by its own name, and any other expression by its type's.
fn kernel_name(name: &str, attrs: &[u8]) -> String {
    match name {
        "match" | "target" => xt::name(attrs).escape_debug().to_string(),
        _ => name.into(),
    }
}

/// The name of what `source` reads, unless [`InWords`] covers that field.
fn field_name(source: Source) -> Option<String> {
    let name = match source {
        Source::IN_INTERFACE
        | Source::OUT_INTERFACE
        | Source::FAMILY
        | Source::PROTOCOL
        | Source::CT_STATE => return None,
        Source::Payload { base: Source::TRANSPORT, offset: 0..4, .. } => return None,
        Source::Payload { base: Source::NETWORK, offset: 8.., .. } if source != TTL => return None,
        TTL => "ttl",
        Source::TCP_FLAGS => "tcp flags",
        Source::HOP_LIMIT => "hop limit",
        Source::Payload { base: Source::NETWORK, offset: 6, len: 1 } => "next header",
        Source::FRAGMENT_V4 => "fragment offset",
        Source::Payload { base: 0, offset: 0, len: 6 } => "destination MAC",
        Source::Payload { base: 0, offset: 6, len: 6 } => "source MAC",
        Source::Payload { offset, .. } => return Some(format!("header byte {offset}")),
        Source::Meta(key) => META_KEYS.get(key as usize).unwrap_or(&"a property of the packet"),
        Source::Conntrack { key, direction } => {
            let side = direction.map_or("", |it| if it == 0 { "original " } else { "reply " });
            return Some(format!("ct {side}{}", CT_KEYS.get(key as usize).unwrap_or(&"property")));
        }
        Source::Fib { .. } => "fib",
    };
    Some(name.into())
}

/// By the kernel's numbers.
#[rustfmt::skip]
const META_KEYS: [&str; 35] = [
    "length", "ether type", "priority", "mark", "interface index", "interface index", "interface", "interface",
    "interface type", "interface type", "user", "group", "trace", "routing realm", "security mark", "family",
    "protocol", "bridge", "bridge", "packet type", "cpu", "interface group", "interface group", "cgroup",
    "random number", "ipsec", "interface kind", "interface kind", "bridge vlan", "bridge vlan protocol",
    "time", "time", "time", "vrf port", "vrf port",
];

#[rustfmt::skip]
const CT_KEYS: [&str; 24] = [
    "state", "direction", "status", "mark", "security mark", "expiration", "helper", "family", "sender",
    "destination", "protocol", "source port", "port", "label", "packets", "bytes", "packet size", "zone",
    "events", "sender", "destination", "sender", "destination", "id",
];

const TTL: Source = Source::Payload { base: Source::NETWORK, offset: 8, len: 1 };

fn operator(op: Comparison) -> &'static str {
    match op {
        Comparison::Equal => "",
        Comparison::NotEqual => "!= ",
        Comparison::Less => "< ",
        Comparison::AtMost => "<= ",
        Comparison::Greater => "> ",
        Comparison::AtLeast => ">= ",
    }
}

fn constant(source: Source, value: &[u8]) -> String {
    match (source, value.try_into()) {
        (Source::ETHER_TYPE, _) if value == [0x08, 0] => "ipv4".into(),
        (Source::ETHER_TYPE, _) if value == [0x86, 0xdd] => "ipv6".into(),
        (Source::Meta(_) | Source::CT_STATUS | Source::CT_MARK | Source::Fib { .. }, Ok(word)) => {
            u32::from_ne_bytes(word).to_string()
        }
        _ => format!("0x{}", hex::encode(value)),
    }
}
