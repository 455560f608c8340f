//! The ruleset that a rollback leads to.

use super::apply::tidy;
use super::feeds::only_denies_use;
use super::merge::overlay;
use super::pins;
use super::upgrade::upgrade;
use crate::ruleset::names::{is_nat_chain, source_set_name};
use crate::ruleset::{Role, Rule, Ruleset, Set, Table, compile};

/// `snapshot`, plus the pins of `current` and, unless `exact`, what was added to that by hand.
/// The sets named in `feeds` keep their current members.
///
/// A pin that was given up after the snapshot comes back too, because giving it up may be what went wrong.
pub fn roll_back(current: &Ruleset, snapshot: &Ruleset, exact: bool, feeds: &[String]) -> Ruleset {
    let is_pin = |rule: &Rule| rule.role().is_some_and(Role::keeps_pins_open);
    let (mut next, mut snapshot) = (Ruleset::default(), snapshot.clone());
    upgrade(&mut snapshot);
    for empty in compile(None, &[]).tables {
        let mut saved = snapshot.table(&empty.name).cloned().unwrap_or(empty);
        let mut live = current.table(&saved.name).cloned().unwrap_or_default();
        keep_feeds(&mut saved, &live, feeds);
        if exact {
            forget_hand_made_things(&mut live, &saved);
        }
        let mut table =
            overlay(&saved, &live, |rule| is_pin(rule) || (rule.is_by_hand() && !exact));
        // The guards of a NAT chain have come along with the pins.
        table.chains.retain(|chain| {
            !is_nat_chain(chain)
                || saved.chain(&chain.name).is_some()
                || !chain.rules.iter().all(is_pin)
        });
        tidy(&mut table, |set| {
            saved.set(&set.name).is_none() && set.elements.iter().all(|element| element.ours)
        });
        table.supply();
        next.tables.push(table);
    }
    pins::put_first(&mut next);
    next
}

/// Gives each feed in `saved` the members that the source has put in it in `live`. The members that
/// it had by hand stay.
fn keep_feeds(saved: &mut Table, live: &Table, feeds: &[String]) {
    let is_feed = |set: &&Set| {
        feeds.iter().any(|feed| feed == source_set_name(&set.name)) && only_denies_use(saved, set)
    };
    let feeds: Vec<_> = saved.address_sets().filter(is_feed).map(|set| set.name.clone()).collect();
    for set in saved.sets.iter_mut().filter(|set| feeds.contains(&set.name)) {
        let Some(current) = live.address_sets().find(|live| live.name == set.name) else {
            continue;
        };
        let before = std::mem::replace(&mut set.elements, current.our_members());
        set.absorb(before.iter().filter(|member| !member.ours));
    }
}

fn forget_hand_made_things(live: &mut Table, saved: &Table) {
    live.chains.retain(|chain| chain.ours || saved.chain(&chain.name).is_some());
    live.chains.iter_mut().for_each(|chain| chain.drops_by_policy = false);
    live.sets = live
        .sets
        .iter()
        .filter(|set| set.ours)
        .map(|set| Set { elements: Default::default(), ..set.clone() })
        .collect();
    live.objects.clear();
}
