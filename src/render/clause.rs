//! Patterns in the forms that a source can state: lists of values, and exceptions for the rest.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::{Key, Pattern, Value, term};
use crate::traffic::{Span, Traffic};

/// A rule's `match` and `except`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Clause {
    pub pattern: Pattern,
    pub except: Vec<Pattern>,
}

/// A pattern that may be joined with others of its kind.
pub struct Part<K> {
    pub kind: K,
    pub pattern: Pattern,
    /// The packets that the pattern must keep matching.
    pub wanted: Traffic,
}

/// The values of a key that a match lists (`None` for all), and those that an exception takes out.
type Selection = (Option<Vec<Value>>, Vec<Value>);

impl Clause {
    /// Clauses that state `pattern` exactly. It takes several clauses only where interface names nest.
    pub fn stating(pattern: &Pattern) -> Vec<Self> {
        let mut clauses = vec![Self { pattern: pattern.clone(), except: Vec::new() }];
        for (key, values) in pattern.entries() {
            let selections = selections(key, values);
            let each = clauses.iter().flat_map(|clause| {
                selections
                    .iter()
                    .map(|selection| clause.clone().with_selection(key, selection.clone()))
            });
            clauses = each.collect();
        }
        clauses
    }

    fn with_selection(mut self, key: Key, (listed, holes): Selection) -> Self {
        // Without its addresses, the pattern would no longer be of their family.
        if let (None, Some((Some(family), _)), Key::From | Key::To) = (&listed, holes.first(), key)
        {
            self.pattern = self.pattern.with(Key::Family, vec![(None, Span::one(*family as u8))]);
        }
        if !holes.is_empty() {
            let mut exception = Pattern::default().with(key, holes);
            if matches!(key, Key::Port | Key::SourcePort) {
                exception =
                    exception.with(Key::Protocol, self.pattern.values(Key::Protocol).into());
            }
            self.except.push(exception);
        }
        self.pattern = match listed {
            Some(values) => self.pattern.with(key, values),
            None => self.pattern.without(key),
        };
        self
    }

    pub fn traffic(&self) -> Traffic {
        &self.pattern.traffic() - &Traffic::union_of(self.except.iter().map(Pattern::traffic))
    }

    /// Roughly, how much there is to read.
    pub fn length(&self) -> usize {
        let of = |pattern: &Pattern| {
            pattern.0.values().map(Vec::len).sum::<usize>() + pattern.protocols().len() + 3
        };
        3 + of(&self.pattern) + self.except.iter().map(of).sum::<usize>()
    }

    /// Joins those that differ in one key alone.
    pub fn joined(clauses: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let part =
            |Self { pattern, except }| Part { kind: except, pattern, wanted: Traffic::NOTHING };
        let parts = joined(clauses.into_iter().map(part).collect());
        parts.into_iter().map(|part| Self { pattern: part.pattern, except: part.kind }).collect()
    }
}

/// `pattern` by lists alone, as an exception must be, if that can be done.
pub fn as_lists(pattern: &Pattern) -> Option<Pattern> {
    let list = |(key, values): (&Key, &Vec<Value>)| match (key, &selections(*key, values)[..]) {
        (_, [(Some(listed), holes)]) if holes.is_empty() => Some((*key, listed.clone())),
        (Key::InInterface | Key::OutInterface | Key::User | Key::Group, _) => None,
        (Key::Port | Key::SourcePort, _) if starts_at_zero(values) => None,
        _ => Some((*key, values.clone())),
    };
    pattern.0.iter().map(list).collect::<Option<_>>().map(Pattern)
}

/// A source cannot name port 0, and nothing can listen on it.
pub fn without_port_zero(mut pattern: Pattern) -> Pattern {
    if let Some(ports) = pattern.0.get_mut(&Key::Port).filter(|ports| starts_at_zero(ports)) {
        let is_negation = ports.last().is_some_and(|(_, span)| span.last == u16::MAX.into());
        match &mut ports[..] {
            [(_, span), ..] if span.last > 0 && !is_negation => span.first = 1,
            [_, _, ..] if !is_negation => drop(ports.remove(0)),
            _ => {}
        }
    }
    pattern
}

fn starts_at_zero(values: &[Value]) -> bool {
    values.first().is_some_and(|(_, span)| span.first == 0)
}

fn selections(key: Key, values: &[Value]) -> Vec<Selection> {
    let others = key.others(values);
    let size = |values: &[Value]| -> u128 {
        values.iter().map(|(_, span)| span.last - span.first + 1).sum()
    };
    let is_negation = match key {
        Key::InInterface | Key::OutInterface => {
            return interface_selections(&Vec::from_iter(values.iter().map(|value| value.1)));
        }
        Key::Family | Key::InIpsec | Key::OutIpsec | Key::Time | Key::FromNetwork => false,
        Key::Protocol | Key::IcmpType | Key::FromName | Key::ToName | Key::User | Key::Group => {
            size(&others) < size(values)
        }
        Key::Port | Key::SourcePort => starts_at_zero(values),
        Key::From | Key::To => {
            let ragged = |values: &[Value]| {
                values.len() + values.iter().filter(|(_, span)| span.host_bits().is_none()).count()
            };
            ragged(&others) < ragged(values)
        }
    };
    vec![if is_negation { (None, others) } else { (Some(values.into()), Vec::new()) }]
}

/// Names and prefixes, less the names and prefixes within them, and again for what those hold.
fn interface_selections(spans: &[Span]) -> Vec<Selection> {
    let outer = outermost_names(spans, &[]);
    if outer.is_empty() {
        return Vec::new();
    }
    let gaps = Vec::from_iter(outer.iter().flat_map(|name| name.without(spans)));
    let holes = outermost_names(&gaps, &[]);
    let beside_holes = Span::all(16).without(&holes);
    let within_holes = Vec::from_iter(spans.iter().flat_map(|span| span.without(&beside_holes)));

    let values = |names: &[Span]| {
        let writable = names.iter().filter(|name| term::interface(**name).is_some());
        Vec::from_iter(writable.map(|name| (None, *name)))
    };
    let listed = (outer != [Span::all(16)]).then(|| values(&outer));
    let selection =
        listed.as_ref().is_none_or(|names| !names.is_empty()).then(|| (listed, values(&holes)));
    selection.into_iter().chain(interface_selections(&within_holes)).collect()
}

/// The widest names and prefixes below `prefix` that `spans` are made of. A prefix counts if the
/// last name under it does, since no rule names that one.
fn outermost_names(spans: &[Span], prefix: &[u8]) -> Vec<Span> {
    let block = Span::interfaces(prefix, true);
    let spans = block.overlaps(spans);
    let holds = |value: u128| !Span::one(value).overlaps(spans).is_empty();
    if spans.is_empty() {
        return Vec::new();
    } else if holds(block.last) {
        return vec![block];
    }
    let exact = holds(block.first).then(|| Span::one(block.first));
    let next_byte =
        |value: u128| u128::from(value.clamp(block.first, block.last).to_be_bytes()[prefix.len()]);
    let bytes = Span::merged(
        spans.iter().map(|span| Span::new(next_byte(span.first), next_byte(span.last))).collect(),
    );
    let bytes = bytes.into_iter().flat_map(|span| span.first.max(1) as u8..=span.last as u8);
    let longer = bytes.flat_map(|byte| outermost_names(spans, &[prefix, &[byte]].concat()));
    exact.into_iter().chain(longer).collect()
}

/// Joins parts of one kind that differ in one key alone. Each stands where its first did.
pub fn joined<K: Clone + Eq + Hash>(parts: Vec<Part<K>>) -> Vec<Part<K>> {
    use Key::*;
    let family = |value: Option<&Value>| value.and_then(|value| value.0);
    // One list of ICMP types covers both families only by the names that they share.
    let by_names =
        |values: &[Value]| term::shared_icmp_names(values).ok_or_else(|| values.to_vec());
    let by_families = |values: &[Value]| (family(values.first()), family(values.last()));
    let mut parts = join_on(join_on(parts, IcmpType, by_names), IcmpType, by_families);
    let headers = [Family, Protocol, From, To, Port, SourcePort, InInterface, OutInterface];
    for key in headers.into_iter().chain([FromName, ToName, User, Group]) {
        parts = join_on(parts, key, |_| ());
    }
    parts
}

/// `class` keeps apart the values that one list cannot hold together.
fn join_on<K: Clone + Eq + Hash, C: Eq + Hash>(
    parts: Vec<Part<K>>,
    key: Key,
    class: impl Fn(&[Value]) -> C,
) -> Vec<Part<K>> {
    let mut positions = FxHashMap::default();
    let mut groups: Vec<Vec<Part<K>>> = Vec::new();
    for part in parts {
        let mut rest = part.pattern.clone();
        let position = rest.0.remove(&key).map_or(groups.len(), |values| {
            *positions.entry((part.kind.clone(), rest, class(&values))).or_insert(groups.len())
        });
        match groups.get_mut(position) {
            Some(group) => group.push(part),
            None => groups.push(vec![part]),
        }
    }
    let join = |mut group: Vec<Part<K>>| {
        if group.len() == 1 {
            return group.pop();
        }
        let values =
            tidy(group.iter().flat_map(|part| part.pattern.values(key)).copied().collect());
        let wanted = Traffic::union_of(group.iter().map(|part| part.wanted.clone()));
        let Part { kind, pattern, .. } = group.pop()?;
        let is_both = key == Key::Family && values.len() > 1;
        let pattern = if is_both { pattern.without(key) } else { pattern.with(key, values) };
        Some(Part { kind, pattern, wanted })
    };
    groups.into_iter().filter_map(join).collect()
}

/// Sorted and disjoint. Neighbours stay apart, as they were written.
fn tidy(mut values: Vec<Value>) -> Vec<Value> {
    values.sort_unstable();
    let families = values.chunk_by(|a, b| a.0 == b.0).flat_map(|same| {
        let spans = Span::disjoint(same.iter().map(|value| value.1).collect());
        spans.into_iter().map(|span| (same[0].0, span))
    });
    families.collect()
}
