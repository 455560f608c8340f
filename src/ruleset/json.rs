//! A compiled ruleset as libnftables JSON, which `nft -j -f` loads.
//!
//! It covers what [`compile`](super::compile()) produces, and nothing more.

use serde_json::{Value, json};

use super::wire::{Attrs, abi};
use super::{
    Chain, ChainRef, Comparison, Expr, RateLimit, Rule, Ruleset, Set, SetRef, SetUpdate, Source,
    Table, Verdict, number,
};
use crate::policy::{Period, Resolvable, Translation};
use crate::traffic::{Family, Protocol, STATUS_DNAT, Span, State, largest};

pub fn to_json(ruleset: &Ruleset) -> Value {
    let mut objects = Vec::new();
    for table in &ruleset.tables {
        objects.push(json!({ "table": { "family": "inet", "name": table.name } }));
        objects
            .extend(table.chains.iter().map(|of_table| json!({ "chain": chain(table, of_table) })));
        objects.extend(table.sets.iter().map(|of_table| json!({ "set": set(table, of_table) })));
        objects.extend(table.objects.iter().filter_map(|object| {
            let helper = object.helper()?;
            Some(json!({ "ct helper": {
                "family": "inet", "table": table.name, "name": object.name,
                "type": helper.name(), "protocol": helper.protocol().to_string(), "l3proto": "inet",
            }}))
        }));
        objects.extend(table.rules().map(|(chain, rule)| {
            json!({ "rule": {
                "family": "inet", "table": table.name, "chain": chain.name,
                "comment": rule.comment(), "expr": statements(rule),
            }})
        }));
    }
    json!({ "nftables": objects })
}

fn chain(table: &Table, chain: &Chain) -> Value {
    let mut value = json!({ "family": "inet", "table": table.name, "name": chain.name });
    if let Some(hook) = &chain.hook {
        value["type"] = json!(hook.kind);
        value["hook"] = json!(
            ["prerouting", "input", "forward", "output", "postrouting"].get(hook.number as usize)
        );
        value["prio"] = json!(hook.priority);
        value["policy"] = json!("accept");
    }
    value
}

fn set(table: &Table, set: &Set) -> Value {
    let (kind, source) = match set.family() {
        Family::V4 => ("ipv4_addr", Source::FROM_V4),
        Family::V6 => ("ipv6_addr", Source::FROM_V6),
    };
    let subject = set.subject();
    let kind = match subject {
        Some(Resolvable::User(_)) => "uid",
        Some(Resolvable::Group(_)) => "gid",
        _ => kind,
    };
    let mut value =
        json!({ "family": "inet", "table": table.name, "name": set.name, "type": kind });
    if set.is_volatile() {
        let attrs = Attrs(&set.attrs);
        value["size"] = json!(attrs.nested(abi::set::DESCRIPTION).u32(abi::set::DESCRIPTION_SIZE));
        // `nft` adds `dynamic` by itself, and before 1.0.7 refuses to read it.
        if let Some(milliseconds) = attrs.u64(abi::set::TIMEOUT) {
            (value["flags"], value["timeout"]) = (json!(["timeout"]), json!(milliseconds / 1000));
        }
    } else if set.has(Set::INTERVAL) {
        value["flags"] = json!(["interval"]);
    }
    if !set.elements.is_empty() {
        value["elem"] = elements(source, set);
    }
    value
}

fn statements(rule: &Rule) -> Vec<Value> {
    let (mut rest, mut protocol, mut statements) = (rule.exprs(), Protocol(0), Vec::new());
    while let [first, tail @ ..] = rest {
        let (statement, tail) = match first {
            Expr::Load { source, .. } => {
                if let (Source::PROTOCOL, [Expr::Compare { value, .. }, ..]) = (*source, tail) {
                    protocol = Protocol(number(value) as u8);
                }
                test(*source, field(*source, protocol), tail)
            }
            _ if first.loads_ipsec_route() => {
                test(Source::FROM_IPSEC, json!({ "rt": { "key": "ipsec" } }), tail)
            }
            // The NAT statement that follows has its operands.
            Expr::Other { name, .. } if name == "immediate" => {
                rest = tail;
                continue;
            }
            other => (action(other), tail),
        };
        statements.push(statement);
        rest = tail;
    }
    statements
}

/// The statement that a load starts, and the expressions after it.
fn test(source: Source, left: Value, exprs: &[Expr]) -> (Value, &[Expr]) {
    use {Comparison::*, Expr::*};
    let matching = |op, left, right| json!({ "match": { "op": op, "left": left, "right": right } });
    let symbol = |op| if op == Equal { "==" } else { "!=" };
    match exprs {
        [Mask { mask, .. }, Compare { op, value, .. }, rest @ ..] => match source {
            Source::CT_STATUS if *op == Equal => {
                (matching("==", json!({ "&": [left, bit_names(source, mask)] }), json!(0)), rest)
            }
            Source::CT_STATE | Source::CT_STATUS => {
                (matching("in", left, bit_names(source, mask)), rest)
            }
            Source::TCP_FLAGS => {
                // nft 0.9.8 takes no list here.
                let flags = json!({ "&": [left, { "|": ["syn", "ack"] }] });
                (matching(symbol(*op), flags, json!("syn")), rest)
            }
            _ => {
                let block =
                    Span::new(number(value), number(value) | (!number(mask) & largest(mask.len())));
                (matching("==", left, span(source, block)), rest)
            }
        },
        [Other { .. }, Compare { value: nanoseconds, .. }, rest @ ..] => {
            (matching("<", left, json!((number(nanoseconds) / 1_000_000_000) as u64)), rest)
        }
        [Compare { op: AtLeast, value: first, .. }, Compare { value: last, .. }, rest @ ..] => {
            (matching("==", left, span(source, Span::new(number(first), number(last)))), rest)
        }
        [Compare { op, value, .. }, rest @ ..] => {
            (matching(symbol(*op), left, constant(source, value)), rest)
        }
        [Lookup { set: SetRef::Inline(set), .. }, rest @ ..] => {
            (matching("==", left, json!({ "set": elements(source, set) })), rest)
        }
        [Lookup { set, .. }, rest @ ..] => (matching("==", left, set_name(set)), rest),
        [SetUpdate(update), rest @ ..] => (set_update(left, update), rest),
        rest => (Value::Null, rest),
    }
}

fn set_update(key: Value, update: &SetUpdate) -> Value {
    let op = match update.op {
        SetUpdate::ADD => "add",
        SetUpdate::DELETE => "delete",
        _ => "update",
    };
    let mut value = json!({ "op": op, "elem": key, "set": set_name(&update.set) });
    if !update.exprs.is_empty() {
        value["stmt"] = update.exprs.iter().map(action).collect();
    }
    json!({ "set": value })
}

fn action(expr: &Expr) -> Value {
    match expr {
        Expr::Counter { packets, bytes } => {
            json!({ "counter": { "packets": packets, "bytes": bytes } })
        }
        Expr::Limit(RateLimit { count, seconds, burst, .. }) => {
            let period = Period::of_seconds(*seconds).map(Period::name);
            json!({ "limit": { "rate": count, "per": period, "burst": burst } })
        }
        Expr::Log { prefix } => json!({ "log": { "prefix": prefix } }),
        Expr::Reject { code, .. } => {
            let family = match code {
                Some(3) => "icmp",
                Some(4) => "icmpv6",
                _ => "icmpx",
            };
            json!({ "reject": { "type": family, "expr": "port-unreachable" } })
        }
        Expr::Verdict(Verdict::Accept) => json!({ "accept": null }),
        Expr::Verdict(Verdict::Drop) => json!({ "drop": null }),
        Expr::Verdict(Verdict::Return) => json!({ "return": null }),
        Expr::Verdict(Verdict::Jump(ChainRef::Named(target))) => {
            json!({ "jump": { "target": target } })
        }
        Expr::Nat(nat) => translation(&nat.translation),
        Expr::Object { name, .. } => json!({ "ct helper": name }),
        _ => expr.cap().map_or(Value::Null, |count| json!({ "ct count": { "val": count } })),
    }
}

fn translation(Translation { kind, address, ports, .. }: &Translation) -> Value {
    let mut body = json!({});
    if let Some(address) = address {
        body = json!({ "addr": address, "family": if address.is_ipv4() { "ip" } else { "ip6" } });
    }
    if let Some(ports) = ports {
        body["port"] = span(Source::PORT, *ports);
    }
    json!({ kind.name(): body })
}

fn field(source: Source, protocol: Protocol) -> Value {
    let meta = |key| json!({ "meta": { "key": key } });
    let payload =
        |protocol: &str, field| json!({ "payload": { "protocol": protocol, "field": field } });
    let transport = |field| payload(&protocol.to_string(), field);
    let ct = |key| json!({ "ct": { "key": key } });
    let dialled = |key| json!({ "ct": { "key": key, "dir": "original" } });
    match source {
        Source::IN_INTERFACE => meta("iifname"),
        Source::IN_INDEX => meta("iif"),
        Source::OUT_INTERFACE => meta("oifname"),
        Source::FAMILY => meta("nfproto"),
        Source::PROTOCOL => meta("l4proto"),
        Source::USER => meta("skuid"),
        Source::GROUP => meta("skgid"),
        Source::FROM_IPSEC => meta("ipsec"),
        Source::TIME => meta("time"),
        Source::FROM_V4 => payload("ip", "saddr"),
        Source::TO_V4 => payload("ip", "daddr"),
        Source::FROM_V6 => payload("ip6", "saddr"),
        Source::TO_V6 => payload("ip6", "daddr"),
        Source::HOP_LIMIT => payload("ip6", "hoplimit"),
        Source::SOURCE_PORT => transport("sport"),
        Source::PORT => transport("dport"),
        Source::ICMP_TYPE => transport("type"),
        Source::TCP_FLAGS => transport("flags"),
        Source::CT_STATE => ct("state"),
        Source::CT_DIRECTION => ct("direction"),
        Source::CT_STATUS => ct("status"),
        Source::DIALLED_SOURCE_PORT => dialled("proto-src"),
        Source::DIALLED_PORT => dialled("proto-dst"),
        Source::DIALLED_FROM_V4 => dialled("ip saddr"),
        Source::DIALLED_TO_V4 => dialled("ip daddr"),
        Source::DIALLED_FROM_V6 => dialled("ip6 saddr"),
        Source::DIALLED_TO_V6 => dialled("ip6 daddr"),
        Source::TO_TYPE => json!({ "fib": { "result": "type", "flags": ["daddr"] } }),
        _ => Value::Null,
    }
}

fn constant(source: Source, value: &[u8]) -> Value {
    match source {
        Source::IN_INTERFACE | Source::OUT_INTERFACE => {
            json!(super::wire::text(value) + if value.contains(&0) { "" } else { "*" })
        }
        Source::FAMILY => json!(if value == [Family::V4 as u8] { "ipv4" } else { "ipv6" }),
        Source::CT_DIRECTION => json!(if value == [0] { "original" } else { "reply" }),
        Source::TO_TYPE => json!("local"),
        Source::IN_INDEX => json!("0"),
        Source::FROM_IPSEC => json!(value != [0]),
        _ => span(source, Span::one(number(value))),
    }
}

fn span(source: Source, span: Span) -> Value {
    let family = source.family();
    let one = |number: u128| {
        family.map_or_else(|| json!(number as u64), |family| json!(family.address(number)))
    };
    match (span.host_bits(), family) {
        (Some(0), _) => one(span.first),
        (Some(free), Some(family)) => {
            json!({ "prefix": { "addr": one(span.first), "len": 8 * family.address_bytes() as u32 - free } })
        }
        _ => json!({ "range": [one(span.first), one(span.last)] }),
    }
}

fn elements(source: Source, set: &Set) -> Value {
    set.spans().into_iter().map(|member| span(source, member)).collect()
}

fn set_name(set: &SetRef) -> Value {
    match set {
        SetRef::Named(name) => json!(format!("@{name}")),
        SetRef::Inline(_) => Value::Null,
    }
}

fn bit_names(source: Source, mask: &[u8]) -> Value {
    let bits = mask.try_into().map_or(0, u32::from_ne_bytes);
    let names: &[_] = match source {
        Source::CT_STATUS => &[(STATUS_DNAT, "dnat")],
        _ => &State::ALL.map(|state| (state as u8, state.name())),
    };
    let set = names.iter().filter(|(bit, _)| bits & u32::from(*bit) != 0);
    match &Vec::from_iter(set.map(|(_, name)| *name))[..] {
        [only] => json!(only),
        several => json!(several),
    }
}
