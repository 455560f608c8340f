//! The entries of `nat`, on all hosts at once.

use super::chain::{Decider, Link};
use super::entries::Entry;
use super::{Fleet, Hosts};
use crate::input::Problem;
use crate::policy::{Action, Policy, Rule};
use crate::render::InWords;
use crate::ruleset::{Cache, Translations, address_set, compile_alone, openings, sendable};
use crate::source::Source;
use crate::traffic::{Direction, Family, Field, STATUS_DNAT, Traffic};

/// An entry of `nat`, its hosts, and its NAT.
type Claim<'a> = (&'a Rule, Hosts, &'a Translations);

impl Fleet<'_> {
    /// An error for each entry of `nat` that overlaps an earlier one, with the hosts that have both.
    pub(super) fn overlapping_nat(&self) -> Vec<(Problem, Hosts)> {
        let entries = self.entries(self.source.rules.iter().filter(|it| it.item.nat.is_some()));
        let claims = entries.iter().map(|it| (&**it.rule, it.hosts.clone(), &it.translations));
        overlaps(self.source, &Vec::from_iter(claims))
    }
}

/// The same for the `policy` of one host.
pub(super) fn first_overlap(source: &Source, policy: &Policy) -> Option<Problem> {
    let cache = Cache::default();
    let translate = |rule: &Rule| {
        let set =
            |name: &_, family| Some(address_set(name, policy.sets.get(name)?.of(family), family));
        Translations::of([&compile_alone(rule, Action::Allow, set)], &cache)
    };
    let all = Vec::from_iter(
        policy.rules.iter().filter(|it| it.nat.is_some()).map(|it| (it, translate(it))),
    );
    let claims =
        all.iter().map(|(rule, translations)| (&***rule, Traffic::EVERYTHING, translations));
    overlaps(source, &Vec::from_iter(claims)).into_iter().next().map(|(problem, _)| problem)
}

/// A connection can get both a new destination and a new sender, so each side is taken by itself.
fn overlaps(source: &Source, claims: &[Claim<'_>]) -> Vec<(Problem, Hosts)> {
    let (real, mut found) = (&openings().without_loopback() & &sendable(), Vec::new());
    let sides: [fn(&Translations) -> &Traffic; 2] = [|it| &it.diverted, |it| &it.rewritten];
    for side in sides {
        // Two targets may be on one network, and a uid may have two names.
        let claimed = |(_, hosts, translations): &Claim<'_>| {
            &(&side(translations).for_any_nat().for_any(&[Field::FROM_NETWORK]) & &real) & hosts
        };
        let (claimed, mut taken) = (Vec::from_iter(claims.iter().map(claimed)), Traffic::NOTHING);
        for ((rule, ..), own) in claims.iter().zip(&claimed) {
            let mut earlier = claims.iter().zip(&claimed).filter(|_| own.overlaps(&taken));
            if let Some(((other, ..), theirs)) = earlier.find(|(_, theirs)| theirs.overlaps(own)) {
                let both = own & theirs;
                found.push((overlap(source, [rule, other], &both.packets()), both.hosts()));
            }
            taken = &taken | own;
        }
    }
    found
}

fn overlap(source: &Source, [rule, other]: [&Rule; 2], both: &Traffic) -> Problem {
    // The packets that cannot be sent would fill the words with exceptions.
    let both = both.in_fields(&[Field::DIRECTION, Field::FAMILY, Field::PROTOCOL, Field::PORT]);
    let plain = &both | &(&both.for_any(&[Field::PORT]) & &Field::PORT.is(0u8));
    let words =
        [both.in_words(), plain.in_words()].into_iter().min_by_key(String::len).unwrap_or_default();
    let message = format!(
        "{} overlaps {} at {}, in some of: {words}",
        rule.title(),
        other.title(),
        other.place
    );
    source
        .problem(&rule.place, message)
        .hint("order never matters, so narrow one, or give it an `except`")
}

/// What becomes of the connections that `entry` diverts. Those of `denies` that stop any come first.
pub(super) fn links<'s>(entry: &Entry<'s>, denies: &[&Entry<'s>]) -> Vec<Link<'s>> {
    let translations = &entry.translations;
    let dialled = translations.diverted.for_any_nat();
    let near = denies.iter().filter(|it| it.traffic.overlaps(&entry.traffic));
    let stopping = near.map(|deny| {
        let as_dialled = &deny.traffic & &Traffic::going(Direction::Inbound);
        let spared = &translations.dialling(&!&deny.traffic).for_any_nat() - &as_dialled;
        (*deny, &deny.hosts & &entry.hosts, &dialled - &spared)
    });
    let all = stopping.chain([(entry, entry.hosts.clone(), dialled.clone())]);
    let links = all.filter(|(.., traffic)| !traffic.is_empty()).map(|(by, hosts, traffic)| Link {
        by: Decider::Rule(by.rule),
        action: by.rule.action,
        hosts,
        traffic,
    });
    links.collect()
}

/// The `dialled` connections that `entry` diverts, as if their clients had dialled its target.
pub(super) fn as_arriving(entry: &Entry<'_>, dialled: &Traffic) -> Traffic {
    let history = [Field::STATUS, Field::DIALLED_PORT, Field::dialled(Family::V6)];
    &entry.translations.arriving(dialled).for_any(&history)
        & &Field::STATUS.masked_is(STATUS_DNAT, 0)
}
