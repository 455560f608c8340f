//! Traffic taken apart into patterns, each of which lists the values of a few fields.

use std::collections::BTreeMap;

use crate::traffic::{Direction, Family, Field, Protocol, Span, State, Traffic};

/// A key of a `match`.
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
    FromName,
    ToName,
    User,
    Group,
    InIpsec,
    OutIpsec,
    /// A rule's `expires`, which is no key of its match.
    Time,
    /// The clients of a `hairpin`, which is no key of a match either.
    FromNetwork,
}

/// Addresses and ICMP types belong to one family. Other values have none.
pub type Value = (Option<Family>, Span);

/// The packets that have one of the listed values for each key. The lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern(pub BTreeMap<Key, Vec<Value>>);

/// A pattern with the directions and the conntrack states that it holds in.
pub(super) struct Region {
    pub directions: Vec<Direction>,
    pub states: Vec<State>,
    pub pattern: Pattern,
}

/// A pattern so far, and what its packets must still pass.
type Partial = (Pattern, Traffic);

/// Traffic can only be split in the order in which its diagram tests the fields: these, then `ENDS`.
const TRANSPORT: &[Key] = &[Key::Family, Key::Protocol, Key::Port, Key::SourcePort];
#[rustfmt::skip]
const ENDS: &[Key] = &[
    Key::InInterface, Key::OutInterface, Key::To, Key::From, Key::FromName, Key::ToName, Key::User,
    Key::Group, Key::InIpsec, Key::OutIpsec, Key::Time,
    Key::FromNetwork,
];

impl Key {
    /// In the order in which they are written.
    #[rustfmt::skip]
    const ALL: [Self; 17] = [
        Self::Family, Self::Protocol, Self::Port, Self::SourcePort, Self::IcmpType, Self::From,
        Self::FromName, Self::To, Self::ToName, Self::InInterface, Self::OutInterface, Self::User,
        Self::Group, Self::InIpsec, Self::OutIpsec, Self::Time, Self::FromNetwork,
    ];

    /// Its name in a source.
    pub fn name(self) -> &'static str {
        match self {
            Self::Family => "family",
            Self::Protocol => "protocol",
            Self::Port => "port",
            Self::SourcePort => "source_port",
            Self::IcmpType => "icmp_type",
            Self::From | Self::FromName => "from",
            Self::To | Self::ToName => "to",
            Self::InInterface => "interface",
            Self::OutInterface => "out_interface",
            Self::User => "user",
            Self::Group => "group",
            Self::InIpsec | Self::OutIpsec => "ipsec",
            Self::Time => "expires",
            Self::FromNetwork => "hairpin",
        }
    }

    /// Only forwarded traffic has two interfaces. A source calls any other's one `interface`.
    pub(super) fn as_stated(self, is_forwarded: bool) -> Self {
        if self == Self::OutInterface && !is_forwarded { Self::InInterface } else { self }
    }

    pub fn is_address(self) -> bool {
        matches!(self, Self::From | Self::To)
    }

    pub fn is_name(self) -> bool {
        matches!(self, Self::FromName | Self::ToName)
    }

    /// Whether its values are [symbols](Field::symbol), between which a range means nothing.
    pub fn is_symbolic(self) -> bool {
        self.is_name() || matches!(self, Self::User | Self::Group | Self::FromNetwork)
    }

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
            Self::FromName => Field::FROM_NAME,
            Self::ToName => Field::TO_NAME,
            Self::User => Field::USER,
            Self::Group => Field::GROUP,
            Self::InIpsec => Field::IN_IPSEC,
            Self::OutIpsec => Field::OUT_IPSEC,
            Self::Time => Field::TIME,
            Self::FromNetwork => Field::FROM_NETWORK,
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
        Traffic::all_of(self.entries().map(|(key, values)| key.among(values)))
    }

    pub fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    pub fn has_ports(&self) -> bool {
        self.has(Key::Port) || self.has(Key::SourcePort)
    }

    pub fn has_addresses(&self) -> bool {
        self.has(Key::From) || self.has(Key::To)
    }

    /// The keys that it has, in the order in which they are written.
    pub fn entries(&self) -> impl Iterator<Item = (Key, &[Value])> {
        Key::ALL.into_iter().filter_map(|key| Some((key, &self.0.get(&key)?[..])))
    }

    /// The one family that its `family` key admits, unless it admits both.
    pub(super) fn family(&self) -> Option<Family> {
        let spans = Vec::from_iter(self.values(Key::Family).iter().map(|value| value.1));
        let admitted = admitted(&spans, &Family::ALL, |family| family as u8);
        if let [only] = admitted[..] { Some(only) } else { None }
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
                self.with(Key::Protocol, vec![(None, Span::one(family.icmp().0))])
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

    /// Disjoint patterns, each of one family, for what may be here in `direction`.
    ///
    /// They are exact unless the traffic tells apart what no pattern can: an ICMP type goes by its
    /// code 0, and port bytes under a protocol that has no ports are left out.
    pub fn all_of(traffic: &Traffic, direction: Direction) -> Vec<Self> {
        Self::each_of(traffic, direction).collect()
    }

    /// The same, worked out only as far as they are read.
    pub fn each_of(traffic: &Traffic, direction: Direction) -> impl Iterator<Item = Self> + use<> {
        let mut rest = (traffic & &Traffic::going(direction)).possibly();
        for field in [Field::DIRECTION, Field::STATE] {
            rest = Traffic::union_of(rest.split(field).into_iter().map(|(_, rest)| rest));
        }
        let of_family = move |family| {
            split((Self::default(), &rest & &Traffic::of_family(family)), TRANSPORT)
                .flat_map(move |partial| as_ports_or_icmp(partial, family))
                .flat_map(|partial| split(partial, ENDS))
                .map(move |(pattern, _)| {
                    Key::absent_in(direction).into_iter().fold(pattern, Self::without)
                })
        };
        Family::ALL.into_iter().flat_map(of_family)
    }
}

impl Region {
    /// Disjoint regions that make up `traffic`, worked out only as far as they are read.
    pub fn all_of(traffic: &Traffic) -> impl Iterator<Item = Self> {
        let by_direction = traffic.split(Field::DIRECTION).into_iter();
        by_direction.flat_map(|(directions, rest)| {
            rest.split(Field::STATE).into_iter().flat_map(move |(states, rest)| {
                let directions =
                    admitted(&directions, &Direction::ALL, |direction| direction as u8);
                let states = admitted(&states, &State::ALL, |state| state as u8);
                let partials = split((Pattern::default(), rest), TRANSPORT);
                partials.flat_map(|partial| split(partial, ENDS)).map(move |(mut pattern, _)| {
                    // Loopback is always open, so leaving it out is not worth a word.
                    pattern.0.retain(|key, values| !is_all_but_loopback(*key, values));
                    Self { directions: directions.clone(), states: states.clone(), pattern }
                })
            })
        })
    }
}

/// Splits `partial` by each of `keys` in turn, into parts whose packets differ in no other way.
fn split(partial: Partial, keys: &'static [Key]) -> Box<dyn Iterator<Item = Partial>> {
    let next = keys.split_first().filter(|_| partial.1 != Traffic::EVERYTHING);
    let Some((&key, later)) = next else { return Box::new(std::iter::once(partial)) };
    let (pattern, traffic) = partial;
    let family = key.is_address().then(|| pattern.family().unwrap_or(Family::V6));
    let groups = traffic.split(key.field(family)).into_iter();
    let narrowed = groups.map(move |(spans, rest)| (pattern.narrowed(key, family, spans), rest));
    Box::new(narrowed.flat_map(move |partial| split(partial, later)))
}

/// Those of `all` whose numbers are within `spans`.
fn admitted<T: Copy>(spans: &[Span], all: &[T], number: fn(T) -> u8) -> Vec<T> {
    all.iter().copied().filter(|one| !Span::one(number(*one)).overlaps(spans).is_empty()).collect()
}

fn is_all_but_loopback(key: Key, values: &[Value]) -> bool {
    let loopback = Span::interfaces(b"lo\0", true);
    matches!(key, Key::InInterface | Key::OutInterface)
        && matches!(key.others(values)[..], [(_, only)] if only.within(loopback) == Some(only))
}

/// The same header bytes are ports under some protocols, and a type and a code under ICMP.
fn as_ports_or_icmp((pattern, rest): Partial, family: Family) -> Vec<Partial> {
    let protocols = match pattern.protocols() {
        any if any.is_empty() => (0..=u8::MAX).map(Protocol).collect(),
        listed => listed,
    };
    let only = |wanted: &dyn Fn(Protocol) -> bool| {
        let kept = protocols.iter().filter(|protocol| wanted(**protocol));
        let spans = Span::merged(kept.map(|protocol| Span::one(protocol.0)).collect());
        (!spans.is_empty()).then(|| (pattern.narrowed(Key::Protocol, None, spans), rest.clone()))
    };
    if !pattern.has_ports() {
        let is_foreign = |protocol: Protocol| protocol.is_icmp() && protocol != family.icmp();
        let is_list = protocols.len() <= usize::from(u8::MAX / 2);
        return Vec::from_iter(only(&|protocol| !(is_list && is_foreign(protocol))));
    }
    let mut partials = Vec::from_iter(only(&Protocol::has_ports));
    let types = pattern.values(Key::SourcePort).iter().filter_map(|(_, span)| {
        let types = Span::new(span.first.div_ceil(256), span.last / 256);
        (types.first <= types.last).then_some(types)
    });
    let types = Span::merged(types.collect());
    if protocols.contains(&family.icmp()) && !pattern.has(Key::Port) && !types.is_empty() {
        let typed = pattern.without(Key::SourcePort).without(Key::Protocol);
        let types = types.into_iter().map(|span| (Some(family), span)).collect();
        partials.push((typed.with(Key::IcmpType, types), rest));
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
            let patterns = Pattern::all_of(&traffic, Direction::Forward);
            let whole = Traffic::union_of(patterns.iter().map(Pattern::traffic));
            assert_eq!(&whole & &forward, traffic);
        }
    }
}
