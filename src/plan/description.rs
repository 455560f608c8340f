//! The effect of an approval, in words.

use serde::{Deserialize, Serialize};

use crate::render::{InWords, prose};
use crate::traffic::{Direction, Family, Field, State, Traffic, Translated};

const BEYOND_A_LIMIT: &str = ", beyond a limit";

/// What an approval does besides closing and opening new connections by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Besides {
    /// The new connections that an item closes only if other items are approved too.
    pub closes_together: Option<String>,
    pub opens_together: Option<String>,
    /// Packets that it drops though it does not close their connections, such as invalid ones.
    pub drops: Option<String>,
    /// Packets that it lets pass though it does not open their connections.
    pub passes: Option<String>,
    /// The connections that lose a conntrack helper, and with it their data connections.
    pub unhelps: Option<String>,
    /// Whether it lets more senders use up a limit that others depend on.
    pub crowds_a_limit: bool,
    /// Whether an item is described by its share of a very large plan, and was not judged alone.
    pub is_share: bool,
    /// Whether it closes connections that NAT sends to another address or port than they dial.
    pub is_diverted: bool,
}

/// The new connections of `exact`, which lie within `most`. They do not count where `baseline` decides.
pub fn connections(exact: &Traffic, most: &Traffic, baseline: &Traffic) -> String {
    let spared = if exact.overlaps(baseline) { ", apart from the baseline" } else { "" };
    let excess = exact.beyond_limits();
    let outright = exact - &excess;
    let words = if outright.is_empty() {
        at_any_rate(exact, most) + BEYOND_A_LIMIT
    } else if excess.is_within(baseline) {
        at_any_rate(&outright, most)
    } else {
        let excess = prose::each_ending_in(&at_any_rate(&excess, &excess), BEYOND_A_LIMIT);
        format!("{excess}; {}", at_any_rate(&outright, most))
    };
    words + spared
}

/// The same, without a word of limits.
fn at_any_rate(exact: &Traffic, most: &Traffic) -> String {
    let plain = |exact: &Traffic, most: &Traffic| {
        plain_and_published(exact, most).unwrap_or_else(|| prose::within(exact, most))
    };
    match prose::by_translation(&with_undiverted(exact)) {
        Some((translated, rest)) if rest.is_empty() => translated,
        Some((translated, rest)) => {
            format!(
                "{translated}; {}",
                plain(&rest, &(&most.for_any_nat() & &rest.in_fields(&[Field::DIRECTION])))
            )
        }
        None => plain(&exact.for_any_nat(), &most.for_any_nat()),
    }
}

/// Beside other inbound connections, those that are not diverted need no words of their own.
fn with_undiverted(exact: &Traffic) -> Traffic {
    if !exact.depends_on_nat() {
        return exact.clone();
    }
    let inbound = exact & &Traffic::going(Direction::Inbound);
    let undiverted = (&inbound & &Translated::Not.mark()).for_any_nat();
    let has_others = !(&inbound - &inbound.with_other_nat().for_any_nat()).is_empty();
    if has_others { exact | &undiverted } else { exact.clone() }
}

/// Words for each of the two, if `exact` has both and the words for one would not cover the other.
fn plain_and_published(exact: &Traffic, most: &Traffic) -> Option<String> {
    let published = exact & &Traffic::going(Direction::Published);
    if published.is_empty() {
        return None;
    }
    let dnat = Traffic::after_dnat();
    let (plain, outline) = (exact - &dnat, published.possibly());
    // A hand rule for forwarded packets also catches published ones, by where they are sent.
    let is_implied = outline == (&plain & &Traffic::going(Direction::Forward)).possibly()
        && outline != outline.for_any(&[Field::PORT, Field::to(Family::V6)]);
    // The words that may end in exceptions come last, or the others would read as one more.
    (!plain.is_empty() && !is_implied)
        .then(|| format!("{}; {}", published.in_words(), prose::within(&plain, &(most - &dnat))))
}

/// The packets that a description of connections does not lead one to expect. Each of `effects`
/// has the packets that an approval affects, and the connections. Damaged packets of the `baseline`
/// are named only if there is nothing else to say.
pub(super) fn other_packets(effects: &[[&Traffic; 2]], baseline: &Traffic) -> Option<String> {
    let unexpected = effects.iter().filter(|[packets, _]| !packets.is_empty());
    let unexpected = unexpected.map(|&[packets, connections]| {
        let (dnat, packets, connections) =
            (Traffic::after_dnat(), &packets.for_any_nat(), &connections.for_any_nat());
        let published = &connections.possibly_among(&dnat) & &dnat;
        packets - &(&in_any_state(&connections.possibly_without_dnat()) | &published)
    });
    let rest = Traffic::union_of(unexpected).without_loopback();
    if rest.is_empty() {
        return None;
    }
    let notable = &rest - &(baseline & &Traffic::in_states(&[State::Invalid]));
    let has_connections = effects.iter().any(|[_, connections]| !connections.is_empty());
    let rest = if notable.is_empty() && !has_connections { rest } else { notable };
    let (new, others) = (rest.new_connections(), &rest - &rest.new_connections());
    let phrases = [
        (!others.is_empty()).then(|| others.in_words()),
        (!new.is_empty())
            .then(|| format!("{}, with unusual TCP flags, NAT or routes", new.in_words())),
    ];
    phrases.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
}

/// The packets that differ from one of `traffic` in their conntrack state at most.
fn in_any_state(traffic: &Traffic) -> Traffic {
    Traffic::union_of(Direction::ALL.map(|direction| {
        let going = Field::DIRECTION.is(direction as u8);
        let by_state = (traffic & &going).split(Field::DIRECTION).into_iter();
        let rests = by_state.flat_map(|(_, rest)| rest.split(Field::STATE));
        &going & &Traffic::union_of(rests.map(|(_, rest)| rest))
    }))
}
