//! Any set of packets in words, as a few phrases.

use super::{Condition, InWords, directions, sentence};
use crate::render::Key;
use crate::render::pattern::Region;
use crate::text::at_most;
use crate::traffic::{Direction, Family, Field, State, Traffic, Translated};

/// How many phrases one description of traffic has at most.
const MOST_PHRASES: usize = 5;
/// How many regions are looked at. IPv4 and IPv6 often make one phrase between them.
const MOST_REGIONS: usize = 25;
/// How many phrases another is compared with, to join the two. Comparing all would be quadratic.
const MOST_COMPARED: usize = 200;
const CUT_SHORT: &str = "; and more";

/// What each phrase about traffic starts with.
#[derive(Clone, Copy)]
pub enum Heading {
    OwnDirections,
    /// For inbound traffic that stands for what clients dial.
    Direction(Direction),
    Nothing,
}

impl InWords for Traffic {
    /// Only the named fields are described.
    fn in_words(&self) -> String {
        described(self, &self.possibly_without_dnat())
    }
}

/// `plain` is what may be in `traffic` without DNAT.
fn described(traffic: &Traffic, plain: &Traffic) -> String {
    if let Some((translated, rest)) = by_translation(traffic) {
        return if rest.is_empty() {
            translated
        } else {
            format!("{translated}; {}", rest.in_words())
        };
    }
    let own = |traffic: &Traffic| headed(traffic, Heading::OwnDirections);
    let published = traffic & &Traffic::going(Direction::Published);
    // Published traffic gets words of its own only where nothing is forwarded without DNAT.
    if published.is_empty() || plain.overlaps(&Traffic::going(Direction::Forward)) {
        return own(if plain.is_empty() { traffic } else { plain });
    }
    let published = headed(&published.as_dialled(), Heading::Direction(Direction::Published));
    if plain.is_empty() { published } else { format!("{}; {published}", own(plain)) }
}

/// Words for the packets of `traffic` that are in it only with some NAT, or only without. Also gives
/// the others. `None` if NAT makes no difference.
pub fn by_translation(traffic: &Traffic) -> Option<(String, Traffic)> {
    let marked = traffic & &traffic.with_other_nat().for_any_nat();
    let marks = Translated::ALL.into_iter().filter(|_| !marked.is_empty()).flat_map(|side| {
        let targets =
            (&marked & &side.mark()).in_fields(&[Field::NAT_TARGET]).split(Field::NAT_TARGET);
        targets.into_iter().flat_map(|(spans, _)| spans).map(move |span| (side, span))
    });
    let marks = Vec::from_iter(marks);
    let phrases = marks.iter().take(at_most(MOST_PHRASES)).map(|&(side, span)| {
        let target = Field::NAT_TARGET.label(span.first as u64);
        let result = match side {
            Translated::Not => " without NAT".into(),
            _ if !span.is_single() => " with NAT".into(),
            Translated::Hairpin => format!(", {target} and masqueraded"),
            Translated::Sender | Translated::Destination => format!(", {target}"),
        };
        let own = &(&marked & &side.mark()) & &Field::NAT_TARGET.within(&[span]);
        // Where a diverted connection leaves is a matter of its target, and not of what was dialled.
        let own = if own.overlaps(&Traffic::diverted()) {
            own.for_any(&[Field::OUT_INTERFACE])
        } else {
            own
        };
        each_ending_in(&own.for_any_nat().in_words(), &result)
    });
    let words = phrases.reduce(|all, next| format!("{all}; {next}"))?;
    let cut = if marks.len() > at_most(MOST_PHRASES) { CUT_SHORT } else { "" };
    Some((words + cut, traffic - &marked))
}

/// Adds `ending` to each phrase of a description.
pub fn each_ending_in(words: &str, ending: &str) -> String {
    let phrases = words.split("; ").map(|phrase| match CUT_SHORT.ends_with(phrase) {
        true => phrase.into(),
        false => format!("{phrase}{ending}"),
    });
    Vec::from_iter(phrases).join("; ")
}

/// `traffic` in words, but as `whole` with exceptions if that is shorter or leaves out less.
pub fn within(traffic: &Traffic, whole: &Traffic) -> String {
    let plain = traffic.possibly_without_dnat();
    let direct = described(traffic, &plain);
    if traffic == whole {
        return direct;
    }
    let whole_plain = whole.possibly_without_dnat();
    let rest = &whole_plain - &plain;
    if rest.is_empty() || plain.is_empty() || !traffic.is_within(whole) {
        return direct;
    }
    let all = described(whole, &whole_plain);
    let by_exception = format!("{all}, except {}", rest.in_words());
    let leaves_out_less = direct.ends_with(CUT_SHORT) && !all.ends_with(CUT_SHORT);
    let is_better = by_exception.len() < direct.len() || leaves_out_less;
    if is_better { by_exception } else { direct }
}

/// The new connections of `traffic` in words or, if it has none, its other packets.
pub fn headed(traffic: &Traffic, heading: Heading) -> String {
    let opening = traffic.new_connections();
    let traffic = if opening.is_empty() { traffic } else { &opening }.possibly();
    let mut phrases: Vec<Phrase> = Vec::new();
    for phrase in Region::all_of(&traffic).take(at_most(MOST_REGIONS)).map(Phrase::new) {
        if !phrases.iter_mut().take(MOST_COMPARED).any(|earlier| earlier.absorb(&phrase)) {
            phrases.push(phrase);
        }
    }
    let shown =
        Vec::from_iter(phrases.iter().take(at_most(MOST_PHRASES)).map(|one| one.words(heading)));
    match phrases.len() {
        0 => "nothing".into(),
        all if all == shown.len() => shown.join("; "),
        _ => shown.join("; ") + CUT_SHORT,
    }
}

/// The words for one region of traffic, or for an IPv4 and an IPv6 region that go together.
struct Phrase {
    directions: Vec<Direction>,
    /// Only where no condition implies it.
    family: Option<Family>,
    /// Without `new`, which goes without saying.
    states: Vec<State>,
    conditions: Vec<Condition>,
    lists_ipv6: bool,
}

impl Phrase {
    fn new(Region { directions, mut states, pattern }: Region) -> Self {
        states.retain(|state| *state != State::New);
        let is_icmp = matches!(pattern.protocols()[..], [only] if only.is_icmp());
        let is_forwarded = directions.contains(&Direction::Forward);
        let conditions: Vec<_> = (pattern.entries().filter(|(key, _)| *key != Key::Family))
            .filter_map(|(key, values)| {
                Condition::shortest(key.as_stated(is_forwarded), values, is_icmp)
            })
            .collect();
        let lists_addresses = conditions.iter().any(|it| it.key.is_address() && !it.is_negated);
        let family = pattern.family().filter(|_| !is_icmp && !lists_addresses);
        let lists_ipv6 = pattern.family() != Some(Family::V4);
        Self { directions, family, states, conditions, lists_ipv6 }
    }

    /// Takes in the other family's phrase, if the two differ only in their addresses at one end.
    fn absorb(&mut self, other: &Self) -> bool {
        let is_address = |condition: &&Condition| condition.key.is_address();
        let (ours, our_rest): (Vec<_>, Vec<_>) = self.conditions.iter().partition(is_address);
        let (theirs, their_rest): (Vec<_>, Vec<_>) = other.conditions.iter().partition(is_address);
        if (&self.directions, &self.states, our_rest)
            != (&other.directions, &other.states, their_rest)
        {
            return false;
        }
        match (&ours[..], &theirs[..]) {
            ([], []) => {}
            ([ours], [theirs])
                if (ours.key, ours.is_negated) == (theirs.key, theirs.is_negated)
                    && self.lists_ipv6 != other.lists_ipv6 =>
            {
                let ends = self.conditions.iter_mut().filter(|ours| ours.key == theirs.key);
                ends.for_each(|ours| ours.listed += &format!(", {}", theirs.listed));
                self.lists_ipv6 = true;
            }
            _ => return false,
        }
        self.family = None;
        true
    }

    fn words(&self, heading: Heading) -> String {
        let states = Vec::from_iter(self.states.iter().map(|state| state.name()));
        let states = (!states.is_empty()).then(|| states.join(" and "));
        let first = self.family.map(|family| family.to_string()).into_iter().chain(states);
        let condition = |(at, it): (usize, &Condition)| {
            let follows_its_addresses =
                at > 0 && self.conditions[at - 1].key.name() == it.key.name();
            match it.key.is_name() && follows_its_addresses {
                true => it.to_string().replacen(it.key.name(), "named", 1),
                false => it.to_string(),
            }
        };
        let words = sentence(first.chain(self.conditions.iter().enumerate().map(condition)));
        match heading {
            Heading::OwnDirections => format!("{} {words}", directions(&self.directions)),
            Heading::Direction(direction) => format!("{direction} {words}"),
            Heading::Nothing => words,
        }
    }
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

    #[test]
    fn a_description_that_is_cut_short_takes_no_exceptions() {
        let v4 = Field::FAMILY.is(Family::V4 as u8);
        let pair = |n: u16| {
            let client = Field::from(Family::V4).is(0xc000_0200 + 2 * u32::from(n));
            &(&tcp(Direction::Inbound, 1000 + 2 * n) & &v4) & &client
        };
        let [most, all] = [7, 8].map(|count| Traffic::union_of((0..count).map(pair)));
        assert!(most.in_words().ends_with(CUT_SHORT));
        assert_eq!(within(&most, &all), most.in_words());
        let whole = within(&most, &Traffic::going(Direction::Inbound));
        assert!(whole.starts_with("inbound anything, except "), "{whole}");
    }

    #[test]
    fn all_addresses_but_some_name_their_family_unless_both_are_meant() {
        let but = |family: Family, address: u128| {
            &(&tcp(Direction::Inbound, 80) & &Traffic::of_family(family))
                - &Field::from(family).is(address)
        };
        let (v4, v6) = (but(Family::V4, 0xc000_0209), but(Family::V6, 0x2001_0db8 << 96 | 9));
        assert_eq!(v4.in_words(), "inbound ipv4 tcp 80 from any but 192.0.2.9");
        assert_eq!((&v4 | &v6).in_words(), "inbound tcp 80 from any but 192.0.2.9, 2001:db8::9");
    }
}
