//! The keys and values of a `match`, as a source writes them.

use std::collections::BTreeSet;

use super::{Key, Pattern, Value};
use crate::policy::{Interface, catalog};
use crate::traffic::{Direction, Family, Protocol, Span};

/// One key of a `match` with its values.
pub struct Term {
    /// As in a source, [`Key::InInterface`] is also where an outbound packet leaves.
    pub key: Key,
    pub values: Vec<String>,
}

impl Term {
    /// Every key of `pattern`, whether or not a source would assume it.
    pub fn all_of(pattern: &Pattern, direction: Direction) -> Vec<Self> {
        let mut terms = Vec::new();
        for (key, values) in pattern.entries() {
            let values = match key {
                Key::Protocol => pattern.protocols().iter().map(protocol).collect(),
                Key::IcmpType => {
                    let versions = BTreeSet::from_iter(each_type(values).map(|(of, _)| of));
                    let names = versions.iter().map(protocol).collect();
                    terms.push(Self { key: Key::Protocol, values: names });
                    match versions.len() {
                        1 => values.iter().flat_map(icmp_names).collect(),
                        _ => shared_icmp_names(values).unwrap_or_default(),
                    }
                }
                Key::InInterface | Key::OutInterface => {
                    values.iter().filter_map(|(_, span)| interface(*span)).collect()
                }
                _ if key.is_symbolic() => symbols(key, values),
                _ => values.iter().map(|value| word(key, *value)).collect(),
            };
            terms
                .push(Self { key: key.as_stated(direction.route() == Direction::Forward), values });
        }
        terms
    }

    /// The keys that a source must state. `rule` is the pattern that this one is an exception to.
    pub fn needed(pattern: &Pattern, direction: Direction, rule: Option<&Pattern>) -> Vec<Self> {
        let mut terms = Self::all_of(pattern, direction);
        let inherited = rule.map(Pattern::protocols).filter(|protocols| !protocols.is_empty());
        if pattern.has_ports() && pattern.protocols() == inherited.unwrap_or(vec![Protocol::TCP]) {
            terms.retain(|term| term.key != Key::Protocol);
        }
        // Beside a set or an IPv6 address, `icmp` would stand for ICMPv6 too. Its number never does.
        let is_v4 = |pattern: &Pattern| {
            let only =
                |key| pattern.values(key).last().is_some_and(|value| value.0 == Some(Family::V4));
            only(Key::From) || only(Key::To)
        };
        let both = || std::iter::once(pattern).chain(rule);
        if both().any(Pattern::has_addresses) && !both().any(is_v4) {
            let lists = terms.iter_mut().filter(|term| term.key == Key::Protocol);
            for term in lists.filter(|term| !term.values.iter().any(|name| name == "icmpv6")) {
                let names = term.values.iter_mut().filter(|name| *name == "icmp");
                names.for_each(|name| *name = Protocol::ICMP.0.to_string());
            }
        }
        terms
    }
}

/// One value of `key` in its plainest form: an address, a name, or a range of numbers.
pub fn word(key: Key, (family, span): Value) -> String {
    match (key, family) {
        (Key::From | Key::To, Some(family)) => family.describe(span),
        (Key::Family, _) => Family::numbered(span.first).map_or(range(span), |it| it.to_string()),
        (Key::InInterface | Key::OutInterface, _) => {
            interface_name(span).escape_ascii().to_string()
        }
        (Key::InIpsec | Key::OutIpsec, _) => (span.first > 0).to_string(),
        _ => range(span),
    }
}

/// The names or ids that a few `values` of a symbolic key stand for.
pub fn symbols(key: Key, values: &[Value]) -> Vec<String> {
    let each = values.iter().flat_map(|(_, span)| span.first..=span.last);
    let mut labels = Vec::from_iter(each.map(|value| key.field(None).label(value as u64)));
    labels.sort();
    labels
}

pub(super) fn range(span: Span) -> String {
    if span.is_single() { span.first.to_string() } else { format!("{}-{}", span.first, span.last) }
}

fn protocol(protocol: &Protocol) -> String {
    protocol.name().map_or(protocol.0.to_string(), String::from)
}

/// `None` for a name that a source cannot state.
pub(super) fn interface(span: Span) -> Option<String> {
    let name = String::from_utf8(interface_name(span)).ok()?;
    // A whole name that ends in `*` would read as a prefix.
    (name.parse::<Interface>().is_ok() && name.ends_with('*') != span.is_single()).then_some(name)
}

/// A whole name, or a prefix followed by `*`.
fn interface_name(span: Span) -> Vec<u8> {
    let name = span.first.to_be_bytes().into_iter().take_while(|byte| *byte != 0);
    name.chain((!span.is_single()).then_some(b'*')).collect()
}

/// The names of these ICMP types, if each has one that both families know.
pub(super) fn shared_icmp_names(types: &[Value]) -> Option<Vec<String>> {
    let is_shared =
        |name: &&str| Family::ALL.iter().all(|of| catalog::icmp_type(name, of.icmp()).is_some());
    let names = each_type(types).map(|(of, number)| icmp_name(of, number).filter(is_shared));
    let names: BTreeSet<_> = names.collect::<Option<_>>()?;
    Some(names.into_iter().map(String::from).collect())
}

/// The names of a range of types, or its numbers unless each has a name.
fn icmp_names(types: &Value) -> Vec<String> {
    let each = each_type(std::slice::from_ref(types));
    let names = each.map(|(of, number)| icmp_name(of, number).map(String::from));
    names.collect::<Option<_>>().unwrap_or_else(|| vec![range(types.1)])
}

fn each_type(types: &[Value]) -> impl Iterator<Item = (Protocol, u8)> {
    types.iter().flat_map(|(family, span)| {
        let version = family.unwrap_or(Family::V6).icmp();
        (span.first..=span.last).map(move |number| (version, number as u8))
    })
}

fn icmp_name(version: Protocol, number: u8) -> Option<&'static str> {
    catalog::icmp_type_names().find(|name| catalog::icmp_type(name, version) == Some(number))
}
