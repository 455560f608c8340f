//! Traffic, matches and rules in plain words, such as `inbound tcp 80, 443 from 192.0.2.0/24`.

mod rules;
mod traffic;

use std::fmt;

use jiff::Timestamp;

pub use rules::{clause, helpers, limits, until};
pub use traffic::{Heading, by_translation, each_ending_in, headed, within};

use super::{Key, Value, term};
use crate::text::listing;
use crate::traffic::{Direction, Protocol, Span};

pub trait InWords {
    fn in_words(&self) -> String;
}

/// What a phrase says about one key. All prose about packets is made of these.
#[derive(PartialEq)]
struct Condition {
    key: Key,
    is_negated: bool,
    listed: String,
}

impl Condition {
    /// `None` for an empty list, which asks for nothing.
    fn new(key: Key, words: impl ExactSizeIterator<Item = String>) -> Option<Self> {
        (words.len() > 0).then(|| Self { key, is_negated: false, listed: listing(words) })
    }

    /// The values, or those that are left out if these are fewer.
    fn shortest(key: Key, values: &[Value], is_icmp: bool) -> Option<Self> {
        let others = key.others(values);
        let is_negated = match key {
            Key::InIpsec | Key::OutIpsec | Key::Time => false,
            // No symbol is the highest value, so that one stands for all the rest.
            _ if key.is_symbolic() => values.last()?.1.last == key.field(None).all().last,
            _ => others.len() < values.len(),
        };
        let values = if is_negated { &others } else { values }.iter();
        let condition = match key {
            Key::Protocol => {
                let each = Vec::from_iter(values.flat_map(|(_, span)| span.first..=span.last));
                Self::new(key, each.into_iter().map(|number| Protocol(number as u8).to_string()))
            }
            // An ICMP type lies where the top byte of a source port would.
            Key::SourcePort if is_icmp => {
                let types = values.map(|(_, span)| Span::new(span.first >> 8, span.last >> 8));
                Self::new(Key::IcmpType, types.map(term::range))
            }
            Key::InIpsec | Key::OutIpsec => Self::new(key, values.map(|it| ipsec(it.1.first > 0))),
            Key::Time => Self::new(key, values.map(|(_, span)| period(*span))),
            _ if key.is_symbolic() => {
                Self::new(key, term::symbols(key, values.as_slice()).into_iter())
            }
            _ => Self::new(key, values.map(|value| term::word(key, *value))),
        };
        condition.map(|condition| Self { is_negated, ..condition })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = match self.key {
            Key::Family | Key::Protocol | Key::Port | Key::InIpsec | Key::OutIpsec | Key::Time => {
                ""
            }
            Key::SourcePort => "source port ",
            Key::IcmpType => "type ",
            Key::From | Key::FromName | Key::FromNetwork => "from ",
            Key::To | Key::ToName => "to ",
            Key::InInterface => "on ",
            Key::OutInterface => "out of ",
            Key::User => "by user ",
            Key::Group => "by group ",
        };
        write!(f, "{label}{}{}", if self.is_negated { "any but " } else { "" }, self.listed)
    }
}

fn ipsec(is_set: bool) -> String {
    format!("{} IPsec", if is_set { "over" } else { "without" })
}

/// Some values of the time: `until 2027-01-01T17:00:00Z`.
fn period(span: Span) -> String {
    let time = |second: u128| Timestamp::from_second(second.try_into().ok()?).ok();
    let start = time(span.first).filter(|_| span.first > 0).map(|it| format!("after {it}"));
    sentence(start.into_iter().chain(time(span.last + 1).map(|it| format!("until {it}"))))
}

fn sentence(parts: impl IntoIterator<Item = impl ToString>) -> String {
    let parts = Vec::from_iter(parts.into_iter().map(|part| part.to_string()));
    if parts.is_empty() { "anything".into() } else { parts.join(" ") }
}

fn directions(directions: &[Direction]) -> String {
    listing(directions.iter().map(Direction::to_string))
}

/// Ports or ICMP types: `80, 8000-8100`.
pub fn numbers(spans: &[Span]) -> String {
    listing(spans.iter().copied().map(term::range))
}
