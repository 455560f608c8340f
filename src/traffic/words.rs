//! Traffic in plain words.

use std::fmt;

use super::{Direction, Family, Field, Protocol, Span, State, Traffic};
use crate::text::listing;

/// Ports or ICMP types: `80, 8000-8100`.
pub fn numbers(spans: &[Span]) -> String {
    listing(spans.iter().map(|span| match span.is_single() {
        true => span.first.to_string(),
        false => format!("{}-{}", span.first, span.last),
    }))
}

/// How many separate kinds of traffic one description names.
const CLAUSES: usize = 5;
/// How many are looked at, since IPv4 and IPv6 often make one between them.
const BOXES: usize = 24;

/// The fields in the order of the diagram.
#[derive(Clone, Copy)]
enum Step {
    Direction,
    State,
    Family,
    Protocol,
    Port,
    SourcePort,
    InInterface,
    OutInterface,
    To,
    From,
}

/// One box of packets: the values of each field so far, or `None` where any will do.
#[derive(Clone, Default)]
struct Clause([Option<Vec<Span>>; 10]);

impl Traffic {
    /// For example `inbound tcp 80, 443 from 192.0.2.0/24`. Only the named fields are described.
    pub fn in_words(&self) -> String {
        let plain = self - &Traffic::after_dnat();
        // Published traffic gets words of its own only where it differs from what is forwarded anyway.
        let published = self & &Traffic::going(Direction::Published);
        if published.is_empty() {
            return if plain.is_empty() { self } else { &plain }.clauses();
        }
        let published = published.as_dialled().clauses().replace("inbound", "published");
        if plain.is_empty() {
            published
        } else if plain.overlaps(&Traffic::going(Direction::Forward)) {
            plain.clauses()
        } else {
            format!("{}; {published}", plain.clauses())
        }
    }

    /// The same, but as `whole` with exceptions if that is shorter.
    pub fn in_words_within(&self, whole: &Traffic) -> String {
        let plain = |traffic: &Traffic| traffic - &Traffic::after_dnat();
        let (direct, rest) = (self.in_words(), &plain(whole).possibly() - &plain(self).possibly());
        if rest.is_empty() || !self.is_within(whole) || plain(self).is_empty() {
            return direct;
        }
        let by_exception = format!("{}, except {}", whole.in_words(), rest.in_words());
        if by_exception.len() < direct.len() || direct.ends_with("and more") {
            by_exception
        } else {
            direct
        }
    }

    /// The flags of `allow` or `block` for this traffic, if one command can say it.
    pub fn as_flags(&self, direction: Direction) -> Option<String> {
        let [clause] = &Clause::all_of(&self.new_connections().possibly())[..] else { return None };
        let family = clause.family().unwrap_or(Family::V6);
        let flag = |step: Step, name: &str, value: &dyn Fn(Span) -> String| {
            clause.0[step as usize].as_ref().map(|spans| {
                format!(
                    "--{name} {}",
                    spans.iter().map(|span| value(*span)).collect::<Vec<_>>().join(",")
                )
            })
        };
        let values = |step: Step| clause.0[step as usize].as_deref();
        let protocols = values(Step::Protocol).unwrap_or_default();
        let mut each = protocols.iter().map(|span| Protocol(span.first as u8));
        let has_addresses = values(Step::From).or(values(Step::To)).is_some();
        // A port needs a protocol that has ports, and beside IPv6, `icmp` stands for ICMPv6.
        let can_be_said = protocols.iter().all(|span| span.is_single())
            && match values(Step::Port) {
                Some(ports) => {
                    !protocols.is_empty()
                        && each.all(Protocol::has_ports)
                        && ports.iter().all(|span| span.first > 0)
                }
                None => {
                    clause.family() != Some(Family::V6)
                        || each.all(|protocol| protocol != Protocol::ICMP)
                }
            }
            && [Step::SourcePort, Step::InInterface, Step::OutInterface]
                .into_iter()
                .all(|step| values(step).is_none());
        let flags = [
            clause.family().filter(|_| !has_addresses).map(|family| format!("--family {family}")),
            flag(Step::Protocol, "protocol", &|span| {
                Protocol(span.first as u8).to_string().replace("protocol ", "")
            }),
            flag(Step::Port, "port", &|span| numbers(&[span])),
            flag(Step::From, "from", &|span| family.describe(span)),
            flag(Step::To, "to", &|span| family.describe(span)),
        ];
        let mut flags: Vec<_> = flags.into_iter().flatten().collect();
        if direction != Direction::Inbound || flags.is_empty() {
            flags.insert(0, format!("--direction {direction}"));
        }
        can_be_said.then(|| flags.join(" "))
    }

    fn clauses(&self) -> String {
        let opening = self.new_connections();
        let traffic = if opening.is_empty() { self } else { &opening }.possibly();
        let mut phrases: Vec<Phrase> = Vec::new();
        for phrase in Clause::all_of(&traffic).iter().map(Clause::phrase) {
            if !phrases.iter_mut().any(|earlier| earlier.absorb(&phrase)) {
                phrases.push(phrase);
            }
        }
        let clauses: Vec<_> = phrases.iter().map(Phrase::to_string).collect();
        match clauses.len() {
            0 => "nothing".into(),
            1..=CLAUSES => clauses.join("; "),
            _ => format!("{}; and more", clauses[..CLAUSES].join("; ")),
        }
    }
}

impl Step {
    #[rustfmt::skip]
    const ALL: [Self; 10] = [
        Self::Direction, Self::State, Self::Family, Self::Protocol, Self::Port, Self::SourcePort,
        Self::InInterface, Self::OutInterface, Self::To, Self::From,
    ];
}

impl Clause {
    /// The first few boxes of `traffic`.
    fn all_of(traffic: &Traffic) -> Vec<Self> {
        let mut clauses = Vec::new();
        Self::default().complete(traffic, &Step::ALL, &mut clauses);
        clauses
    }

    fn complete(&self, traffic: &Traffic, steps: &[Step], clauses: &mut Vec<Self>) {
        let Some((step, later)) = steps.split_first() else {
            return clauses.push(self.clone());
        };
        let field = self.field(*step);
        for (values, rest) in traffic.split(field) {
            if clauses.len() > BOXES {
                return;
            }
            let mut longer = self.clone();
            // Everyone knows that loopback is always open.
            let is_any = values == [field.all()]
                || (matches!(step, Step::InInterface | Step::OutInterface)
                    && is_all_but_loopback(&values));
            longer.0[*step as usize] = (!is_any).then_some(values);
            longer.complete(&rest, later, clauses);
        }
    }

    fn field(&self, step: Step) -> Field {
        let family = self.family().unwrap_or(Family::V6);
        match step {
            Step::Direction => Field::DIRECTION,
            Step::State => Field::STATE,
            Step::Family => Field::FAMILY,
            Step::Protocol => Field::PROTOCOL,
            Step::Port => Field::PORT,
            Step::SourcePort => Field::SOURCE_PORT,
            Step::InInterface => Field::IN_INTERFACE,
            Step::OutInterface => Field::OUT_INTERFACE,
            Step::To => Field::to(family),
            Step::From => Field::from(family),
        }
    }

    fn has(&self, step: Step, value: u8) -> bool {
        self.0[step as usize]
            .as_ref()
            .is_none_or(|spans| !Span::one(value).overlaps(spans).is_empty())
    }

    fn family(&self) -> Option<Family> {
        match Family::ALL.map(|family| self.has(Step::Family, family as u8)) {
            [true, false] => Some(Family::V4),
            [false, true] => Some(Family::V6),
            _ => None,
        }
    }

    /// A field's values after `label`, or the values that it lacks if those are fewer.
    fn values(&self, step: Step, label: &str, name: impl Fn(&[Span]) -> String) -> Option<String> {
        let spans = self.0[step as usize].as_ref()?;
        let missing = self.field(step).all().without(spans);
        Some(match missing.len() < spans.len() {
            true => format!("{label}any but {}", name(&missing)),
            false => format!("{label}{}", name(spans)),
        })
    }

    fn phrase(&self) -> Phrase {
        use State::*;
        let directions = Direction::ALL
            .into_iter()
            .filter(|direction| self.has(Step::Direction, *direction as u8));
        let directions =
            directions.map(|direction| direction.to_string()).collect::<Vec<_>>().join(", ");
        let states = [
            (Invalid, "invalid"),
            (Established, "established"),
            (Related, "related"),
            (Untracked, "untracked"),
        ];
        let states: Vec<_> = states
            .iter()
            .filter(|(state, _)| self.has(Step::State, *state as u8))
            .map(|s| s.1)
            .collect();

        let family = self.family().unwrap_or(Family::V6);
        let addresses = |spans: &[Span]| listing(spans.iter().map(|span| family.describe(*span)));
        let (from, to) =
            (self.values(Step::From, "from ", addresses), self.values(Step::To, "to ", addresses));
        let only = |protocol: Protocol| {
            self.0[Step::Protocol as usize] == Some(vec![Span::one(protocol.0)])
        };
        let icmp = only(Protocol::ICMP) || only(Protocol::ICMPV6);
        let icmp_types = |spans: &[Span]| {
            numbers(&Vec::from_iter(
                spans.iter().map(|span| Span::new(span.first >> 8, span.last >> 8)),
            ))
        };
        let outbound = !self.has(Step::Direction, Direction::Forward as u8);

        let what = [
            (!states.is_empty()).then(|| states.join(" and ")),
            self.values(Step::Protocol, "", protocols),
            self.values(Step::Port, "", numbers),
            match icmp {
                true => self.values(Step::SourcePort, "type ", icmp_types),
                false => self.values(Step::SourcePort, "source port ", numbers),
            },
        ];
        let interfaces = [
            self.values(Step::InInterface, "on ", interfaces),
            self.values(Step::OutInterface, if outbound { "on " } else { "out of " }, interfaces),
        ];
        let family = self.family().filter(|_| !icmp && from.is_none() && to.is_none());
        Phrase { directions, family, what, ends: [from, to], interfaces }
    }
}

/// A clause in words, part by part.
struct Phrase {
    directions: String,
    /// Only where nothing else implies it.
    family: Option<Family>,
    what: [Option<String>; 4],
    ends: [Option<String>; 2],
    interfaces: [Option<String>; 2],
}

impl Phrase {
    /// Takes in the other family's clause, if the two differ only in their addresses at one end.
    fn absorb(&mut self, other: &Self) -> bool {
        if (&self.directions, &self.what, &self.interfaces)
            != (&other.directions, &other.what, &other.interfaces)
        {
            return false;
        }
        match (&mut self.ends, &other.ends) {
            ([None, None], [None, None]) => self.family = None,
            ([Some(ours), None], [Some(theirs), None])
            | ([None, Some(ours)], [None, Some(theirs)]) => {
                let is_negated = |words: &str| words.contains("any but ");
                let Some((_, addresses)) =
                    theirs.rsplit_once("any but ").or(theirs.split_once(' '))
                else {
                    return false;
                };
                if is_negated(ours) != is_negated(theirs)
                    || ours.contains(':') == theirs.contains(':')
                {
                    return false;
                }
                *ours += &format!(", {addresses}");
            }
            _ => return false,
        }
        true
    }
}

impl fmt::Display for Phrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = self.family.map(|family| family.to_string());
        let words: Vec<_> = std::iter::once(&family)
            .chain(&self.what)
            .chain(&self.ends)
            .chain(&self.interfaces)
            .flatten()
            .cloned()
            .collect();
        write!(
            f,
            "{} {}",
            self.directions,
            if words.is_empty() { "anything".into() } else { words.join(" ") }
        )
    }
}

fn is_all_but_loopback(interfaces: &[Span]) -> bool {
    matches!(Span::all(16).without(interfaces)[..], [lacking] if [lacking.first, lacking.last].iter().all(|name| name.to_be_bytes().starts_with(b"lo\0")))
}

fn protocols(spans: &[Span]) -> String {
    let numbers: Vec<_> = spans.iter().flat_map(|span| span.first..=span.last).collect();
    listing(numbers.into_iter().map(|number| Protocol(number as u8).to_string()))
}

fn interfaces(spans: &[Span]) -> String {
    listing(spans.iter().map(|span| {
        let name: Vec<u8> =
            span.first.to_be_bytes().into_iter().take_while(|byte| *byte != 0).collect();
        format!("{}{}", name.escape_ascii(), if span.is_single() { "" } else { "*" })
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(direction: Direction, port: u16) -> Traffic {
        &(&Traffic::going(direction) & &Field::PROTOCOL.is(6u8)) & &Field::PORT.is(port)
    }

    #[test]
    fn a_rule_reads_as_it_was_written() {
        let database =
            &Field::FAMILY.is(Family::V4 as u8) & &Field::to(Family::V4).is(0xc000_020a_u32);
        assert_eq!(
            (&tcp(Direction::Outbound, 5432) & &database).in_words(),
            "outbound tcp 5432 to 192.0.2.10"
        );
        assert_eq!(
            (&tcp(Direction::Inbound, 80) | &tcp(Direction::Inbound, 443)).in_words(),
            "inbound tcp 80, 443"
        );
    }

    #[test]
    fn a_remainder_names_what_it_lacks() {
        let rest = &Traffic::going(Direction::Inbound) - &tcp(Direction::Inbound, 22);
        assert_eq!(rest.in_words(), "inbound any but tcp; inbound tcp any but 22");
        assert_eq!(Traffic::NOTHING.in_words(), "nothing");
    }
}
