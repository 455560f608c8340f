//! The keys of a match as command-line flags, read by the same code as a file's.

use std::collections::BTreeMap;

use super::node::{Entry, Value};
use super::{File, MATCH_KEYS, Node, Problem, Scope};
use crate::policy::{Match, Service, SetName};
use crate::traffic::Packet;

/// Reads pairs such as `("port", "80,443")`. A key that is repeated adds to its list.
pub fn match_from_flags<'a>(
    flags: &[(&str, String)],
    known_sets: impl IntoIterator<Item = &'a SetName>,
) -> Result<Match, Problem> {
    let sets = known_sets.into_iter().cloned().collect();
    let mut scope = Scope { sets, takes_host_names: true, ..Scope::default() };
    scope.read_match(&as_map(&File::default(), flags))
}

/// A match that may name a source's own `services`, but no set.
pub fn services_from_flags(
    flags: &[(&str, String)],
    services: &BTreeMap<String, Vec<Service>>,
) -> Result<Match, Problem> {
    let mut scope = Scope { services: services.clone(), ..Scope::default() };
    scope.read_match(&as_map(&File::default(), flags))
}

pub fn packet_from_flags(flags: &[(&str, String)]) -> Result<Packet, Problem> {
    Scope::default().read_packet(&as_map(&File::default(), flags).fields(MATCH_KEYS)?)
}

fn as_map<'a>(file: &'a File, flags: &'a [(&str, String)]) -> Node<'a> {
    let node = |value| Node { file, line: 0, value };
    let mut lists = BTreeMap::<String, Vec<Node>>::new();
    for (key, text) in flags {
        let items = text.split(',').map(|item| node(Value::Text(item.into())));
        lists.entry(key.to_ascii_lowercase().replace('-', "_")).or_default().extend(items);
    }
    // Only outbound packets have an owner.
    if lists.contains_key("user") || lists.contains_key("group") {
        lists.entry("direction".into()).or_insert(vec![node(Value::Text("outbound".into()))]);
    }
    let entry = |(key, items): (String, Vec<Node<'a>>)| {
        let value = match &items[..] {
            [only] => only.clone(),
            _ => node(Value::List(items.into())),
        };
        Entry::new(key.into(), 0, value)
    };
    node(Value::Map(lists.into_iter().map(entry).collect()))
}
