//! Patterns as the keys and values of a `match`.

use std::collections::BTreeSet;

use super::clause::Clause;
use crate::input::catalog;
use crate::policy::Interface;
use crate::text::listing;
use crate::traffic::{Direction, Family, Key, Pattern, Protocol, Span, Value};

/// The keys of a `match` with their values, in the order that they are written.
pub type Entries = Vec<(&'static str, Vec<String>)>;

/// Every key, whether or not a source would assume it.
pub fn explicit_entries(pattern: &Pattern, direction: Direction) -> Entries {
    let mut entries = Entries::new();
    for (key, values) in &pattern.0 {
        let each =
            |word: &dyn Fn(&Value) -> Option<String>| values.iter().filter_map(word).collect();
        let numbers = || each(&|(_, span)| Some(range(*span)));
        let addresses = || each(&|(family, span)| Some(family.as_ref()?.describe(*span)));
        let interfaces = || each(&|(_, span)| interface(*span));
        match key {
            Key::Family => {
                entries.push(("family", each(&|(_, span)| Some(family(*span)?.to_string()))))
            }
            Key::Protocol => {
                entries.push(("protocol", pattern.protocols().iter().map(protocol).collect()))
            }
            Key::Port => entries.push(("port", numbers())),
            Key::SourcePort => entries.push(("source_port", numbers())),
            Key::IcmpType => entries.extend(icmp(values)),
            Key::From => entries.push(("from", addresses())),
            Key::To => entries.push(("to", addresses())),
            Key::OutInterface if direction == Direction::Forward => {
                entries.push(("out_interface", interfaces()));
            }
            Key::InInterface | Key::OutInterface => entries.push(("interface", interfaces())),
        }
    }
    entries
}

/// As a source states it. `rule` is the pattern that this one is an exception to.
pub fn entries(pattern: &Pattern, direction: Direction, rule: Option<&Pattern>) -> Entries {
    let mut entries = explicit_entries(pattern, direction);
    let inherited = rule.map(Pattern::protocols).filter(|protocols| !protocols.is_empty());
    let has_ports = pattern.has(Key::Port) || pattern.has(Key::SourcePort);
    if has_ports && pattern.protocols() == inherited.unwrap_or(vec![Protocol::TCP]) {
        entries.retain(|(key, _)| *key != "protocol");
    }
    // Beside a set or an IPv6 address, `icmp` would stand for ICMPv6 too. Its number never does.
    let has_addresses = |pattern: &Pattern| pattern.has(Key::From) || pattern.has(Key::To);
    let is_v4 = |pattern: &Pattern| {
        let only =
            |key| pattern.values(key).last().is_some_and(|value| value.0 == Some(Family::V4));
        only(Key::From) || only(Key::To)
    };
    let both = || std::iter::once(pattern).chain(rule);
    if both().any(has_addresses) && !both().any(is_v4) {
        let lists = entries.iter_mut().filter(|(key, _)| *key == "protocol");
        for (_, names) in lists.filter(|(_, names)| !names.iter().any(|name| name == "icmpv6")) {
            names.iter_mut().filter(|name| *name == "icmp").for_each(|name| *name = "1".into());
        }
    }
    entries
}

/// For example `inbound tcp port 22 except from 192.0.2.0/24`.
pub fn sentence(clause: &Clause, direction: Direction) -> String {
    let words = |pattern: &Pattern| {
        let words = explicit_entries(pattern, direction).into_iter().map(|(key, values)| {
            let label = match key {
                "family" | "protocol" => "",
                "icmp_type" => "type",
                "interface" => "on",
                "out_interface" => "out of",
                other => other,
            };
            format!("{} {}", label.replace('_', " "), listing(values.into_iter())).trim().to_owned()
        });
        Vec::from_iter(words).join(" ")
    };
    let own = if clause.pattern.0.is_empty() { "anything".into() } else { words(&clause.pattern) };
    let except = clause.except.iter().map(|pattern| format!(" except {}", words(pattern)));
    format!("{direction} {own}{}", String::from_iter(except))
}

/// `None` for a name that a source cannot state.
pub fn interface(span: Span) -> Option<String> {
    let name = span.first.to_be_bytes().into_iter().take_while(|byte| *byte != 0).collect();
    let name = String::from_utf8(name).ok().filter(|name| !name.ends_with('*'))?;
    let name = if span.is_single() { name } else { name + "*" };
    name.parse::<Interface>().is_ok().then_some(name)
}

/// The names of these ICMP types, if each has one that both families know.
pub fn shared_icmp_names(types: &[Value]) -> Option<Vec<String>> {
    let is_shared = |name: &&str| {
        [Protocol::ICMP, Protocol::ICMPV6].iter().all(|of| catalog::icmp_type(name, *of).is_some())
    };
    let names = each_type(types).map(|(of, number)| icmp_name(of, number).filter(is_shared));
    let names: BTreeSet<_> = names.collect::<Option<_>>()?;
    Some(names.into_iter().map(String::from).collect())
}

fn each_type(types: &[Value]) -> impl Iterator<Item = (Protocol, u8)> {
    types.iter().flat_map(|(family, span)| {
        let version = if *family == Some(Family::V4) { Protocol::ICMP } else { Protocol::ICMPV6 };
        (span.first..=span.last).map(move |number| (version, number as u8))
    })
}

fn icmp_name(version: Protocol, number: u8) -> Option<&'static str> {
    catalog::icmp_type_names().find(|name| catalog::icmp_type(name, version) == Some(number))
}

fn icmp(types: &[Value]) -> Entries {
    let versions: BTreeSet<_> = each_type(types).map(|(version, _)| version).collect();
    let names = if versions.len() > 1 {
        shared_icmp_names(types).unwrap_or_default()
    } else {
        let named = |value: &Value| {
            let names = each_type(&[*value])
                .map(|(of, number)| icmp_name(of, number).map(String::from))
                .collect::<Option<Vec<_>>>();
            names.unwrap_or_else(|| vec![range(value.1)])
        };
        types.iter().flat_map(named).collect()
    };
    vec![("protocol", versions.iter().map(Protocol::to_string).collect()), ("icmp_type", names)]
}

fn protocol(protocol: &Protocol) -> String {
    protocol.to_string().replace("protocol ", "")
}

fn family(span: Span) -> Option<Family> {
    Family::ALL.into_iter().find(|family| *family as u128 == span.first)
}

fn range(span: Span) -> String {
    if span.is_single() { span.first.to_string() } else { format!("{}-{}", span.first, span.last) }
}
