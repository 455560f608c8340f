//! The ruleset that a rollback leads to.

use super::apply::tidy;
use super::merge::overlay;
use super::pins;
use crate::ruleset::{Role, Rule, Ruleset, Set, Table, compile};

/// `snapshot`, plus the pins of `current` and, unless `exact`, what was added to that by hand.
///
/// A pin that was given up since comes back too, since giving it up may be what went wrong.
pub fn roll_back(current: &Ruleset, snapshot: &Ruleset, exact: bool) -> Ruleset {
    let is_pin = |rule: &Rule| rule.role().is_some_and(|role| role <= Role::Guard);
    let mut next = Ruleset::default();
    for empty in compile(None, &[]).tables {
        let mut saved = snapshot.table(&empty.name).cloned().unwrap_or(empty);
        let mut live = current.table(&saved.name).cloned().unwrap_or_default();
        saved.split_like(&live);
        if exact {
            forget_hand_made_things(&mut live, &saved);
        }
        let mut table =
            overlay(&saved, &live, |rule| is_pin(rule) || (rule.is_by_hand() && !exact));
        tidy(&mut table, |set| {
            saved.set(&set.name).is_none() && set.elements.iter().all(|element| element.ours)
        });
        next.tables.push(table);
    }
    pins::put_first(&mut next);
    next
}

fn forget_hand_made_things(live: &mut Table, saved: &Table) {
    live.chains.retain(|chain| chain.ours || saved.chain(&chain.name).is_some());
    live.sets = live
        .sets
        .iter()
        .filter(|set| set.ours)
        .map(|set| Set { elements: Default::default(), ..set.clone() })
        .collect();
    live.objects.clear();
}
