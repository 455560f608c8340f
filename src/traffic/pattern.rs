//! Traffic taken apart into patterns, each of which lists the values of a few fields.

use std::collections::BTreeMap;

use super::{Direction, Family, Field, Protocol, Span, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Family,
    Protocol,
    Port,
    SourcePort,
    /// Implies the protocol.
    IcmpType,
    From,
    To,
    InInterface,
    OutInterface,
}

/// Addresses and ICMP types belong to one family. Other values have none.
pub type Value = (Option<Family>, Span);

/// The packets that have one of the listed values for each key. The lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern(pub BTreeMap<Key, Vec<Value>>);

/// A pattern so far, and what its packets must still pass.
type Partial = (Pattern, Traffic);

impl Key {
    pub fn field(self, family: Option<Family>) -> Field {
        let family = family.unwrap_or(Family::V6);
        match self {
            Self::Family => Field::FAMILY,
            Self::Protocol => Field::PROTOCOL,
            Self::Port => Field::PORT,
            Self::SourcePort => Field::SOURCE_PORT,
            Self::IcmpType => Field::ICMP_TYPE,
            Self::From => Field::from(family),
            Self::To => Field::to(family),
            Self::InInterface => Field::IN_INTERFACE,
            Self::OutInterface => Field::OUT_INTERFACE,
        }
    }

    /// The packets in which this key has one of `values`.
    pub fn among(self, values: &[Value]) -> Traffic {
        Traffic::union_of([None, Some(Family::V4), Some(Family::V6)].map(|family| {
            let spans = values.iter().filter(|value| value.0 == family).map(|value| value.1);
            let listed = self.field(family).within(&Span::merged(spans.collect()));
            match family {
                None => listed,
                Some(family) if self == Self::IcmpType => &listed & &Traffic::icmp(family),
                Some(family) => &listed & &Traffic::of_family(family),
            }
        }))
    }

    /// What `values`, which are all of one family, leave out.
    pub fn others(self, values: &[Value]) -> Vec<Value> {
        let family = values.first().and_then(|value| value.0);
        let spans = Vec::from_iter(values.iter().map(|value| value.1));
        self.field(family).all().without(&spans).into_iter().map(|span| (family, span)).collect()
    }

    /// The interface that packets in `direction` do not have.
    pub fn absent_in(direction: Direction) -> Option<Self> {
        match direction {
            Direction::Inbound => Some(Self::OutInterface),
            Direction::Outbound => Some(Self::InInterface),
            _ => None,
        }
    }
}

impl Pattern {
    pub fn traffic(&self) -> Traffic {
        self.0.iter().fold(Traffic::EVERYTHING, |all, (key, values)| &all & &key.among(values))
    }

    pub fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    pub fn values(&self, key: Key) -> &[Value] {
        self.0.get(&key).map_or(&[], Vec::as_slice)
    }

    #[must_use]
    pub fn with(mut self, key: Key, values: Vec<Value>) -> Self {
        self.0.insert(key, values);
        self
    }

    /// The same for any value of `key`. Without its ICMP types, a pattern still is about ICMP.
    #[must_use]
    pub fn without(mut self, key: Key) -> Self {
        match self.0.remove(&key).and_then(|values| values.first()?.0) {
            Some(family) if key == Key::IcmpType => {
                self.with(Key::Protocol, vec![(None, Span::one(icmp_of(family).0))])
            }
            _ => self,
        }
    }

    pub fn protocols(&self) -> Vec<Protocol> {
        let numbers =
            self.values(Key::Protocol).iter().flat_map(|(_, span)| span.first..=span.last);
        numbers.map(|number| Protocol(number as u8)).collect()
    }

    fn narrowed(&self, key: Key, family: Option<Family>, spans: Vec<Span>) -> Self {
        if spans == [key.field(family).all()] {
            return self.clone();
        }
        self.clone().with(key, spans.into_iter().map(|span| (family, span)).collect())
    }
}

impl Traffic {
    pub fn of_family(family: Family) -> Self {
        Field::FAMILY.is(family as u8)
    }

    /// The family's own version of ICMP.
    pub fn icmp(family: Family) -> Self {
        &Self::of_family(family) & &Field::PROTOCOL.is(icmp_of(family).0)
    }

    /// Disjoint patterns, each of one family, for what may be here in `direction`.
    ///
    /// They are exact unless the traffic tells apart what no pattern can: an ICMP type goes by its
    /// code 0, and port bytes under a protocol that has no ports are left out.
    pub fn patterns(&self, direction: Direction) -> Vec<Pattern> {
        let mut rest = (self & &Self::going(direction)).possibly();
        for field in [Field::DIRECTION, Field::STATE] {
            rest = Self::union_of(rest.split(field).into_iter().map(|(_, rest)| rest));
        }
        let mut patterns = Vec::new();
        for family in Family::ALL {
            let own = (&rest & &Self::of_family(family)).split(Field::FAMILY);
            let start =
                |(spans, rest)| (Pattern::default().narrowed(Key::Family, None, spans), rest);
            let partials = by(own.into_iter().map(start).collect(), Key::Protocol, None);
            let mut partials: Vec<_> =
                partials.into_iter().flat_map(|partial| by_transport(partial, family)).collect();
            for key in [Key::InInterface, Key::OutInterface] {
                partials = by(partials, key, None);
            }
            for key in [Key::To, Key::From] {
                partials = by(partials, key, Some(family));
            }
            patterns.extend(partials.into_iter().map(|(pattern, _)| {
                Key::absent_in(direction).into_iter().fold(pattern, Pattern::without)
            }));
        }
        patterns
    }
}

fn icmp_of(family: Family) -> Protocol {
    if family == Family::V4 { Protocol::ICMP } else { Protocol::ICMPV6 }
}

fn by(partials: Vec<Partial>, key: Key, family: Option<Family>) -> Vec<Partial> {
    let each = partials.into_iter().flat_map(|(pattern, traffic)| {
        let groups = traffic.split(key.field(family)).into_iter();
        groups.map(move |(spans, rest)| (pattern.narrowed(key, family, spans), rest))
    });
    each.collect()
}

/// The same header bytes are ports under some protocols, and a type and a code under ICMP.
fn by_transport(partial: Partial, family: Family) -> Vec<Partial> {
    let protocols = match partial.0.protocols() {
        any if any.is_empty() => (0..=u8::MAX).map(Protocol).collect(),
        listed => listed,
    };
    let only = |pattern: &Pattern, wanted: &dyn Fn(Protocol) -> bool| {
        let kept = protocols.iter().filter(|protocol| wanted(**protocol));
        let spans = Span::merged(kept.map(|protocol| Span::one(protocol.0)).collect());
        (!spans.is_empty()).then(|| pattern.narrowed(Key::Protocol, None, spans))
    };
    let mut partials = Vec::new();
    for (pattern, rest) in by(by(vec![partial], Key::Port, None), Key::SourcePort, None) {
        if !pattern.has(Key::Port) && !pattern.has(Key::SourcePort) {
            let is_foreign = |protocol: Protocol| protocol.is_icmp() && protocol != icmp_of(family);
            let is_list = protocols.len() <= usize::from(u8::MAX / 2);
            let kept = only(&pattern, &|protocol| !(is_list && is_foreign(protocol)));
            partials.extend(kept.map(|pattern| (pattern, rest)));
            continue;
        }
        partials.extend(only(&pattern, &Protocol::has_ports).map(|ported| (ported, rest.clone())));
        let types = pattern.values(Key::SourcePort).iter().filter_map(|(_, span)| {
            let types = Span::new(span.first.div_ceil(256), span.last / 256);
            (types.first <= types.last).then_some(types)
        });
        let types = Span::merged(types.collect());
        if protocols.contains(&icmp_of(family)) && !pattern.has(Key::Port) && !types.is_empty() {
            let typed = pattern.without(Key::SourcePort).without(Key::Protocol);
            let types = types.into_iter().map(|span| (Some(family), span)).collect();
            partials.push((typed.with(Key::IcmpType, types), rest));
        }
    }
    partials
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_add_up_to_the_traffic_that_they_came_from() {
        let mut rng = fastrand::Rng::with_seed(6);
        let forward = Traffic::going(Direction::Forward);
        for _ in 0..100 {
            let mut part = || {
                let mut span = |family| (family, Span::new(rng.u8(..20), rng.u8(20..40)));
                let tcp = &Field::PROTOCOL.is(Protocol::TCP.0) & &Key::Port.among(&[span(None)]);
                let icmp = Key::IcmpType.among(&[span(Some(Family::V4))]);
                let from = Key::From.among(&[span(Some(Family::V4)), span(Some(Family::V6))]);
                &(&tcp | &icmp) & &from
            };
            let traffic = &(&(&part() | &part()) - &part()) & &forward;
            let patterns = traffic.patterns(Direction::Forward);
            let whole = Traffic::union_of(patterns.iter().map(Pattern::traffic));
            assert_eq!(&whole & &forward, traffic);
        }
    }
}
