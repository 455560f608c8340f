//! What the recorder must look out for, so that every staged item is watched.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::change::{Change, Edit, Kind};
use super::units::Units;
use super::{Desired, Id, Staged};
use crate::layout::Watch;
use crate::ruleset::names::{default_slot, frame_direction};
use crate::ruleset::order::limiting_chains;
use crate::ruleset::{Digest, POLICY_TABLE, Role, Rule};
use crate::traffic::{Direction, Traffic};

/// Every new connection is tested against each rehearsed limit.
const MOST_REHEARSED: usize = 16;

/// The staged items that the recorder looks out for, with its rules as they then are.
#[derive(Clone, Debug, Default)]
pub struct Watching {
    pub recorder: Digest,
    pub items: BTreeMap<Id, Closeness>,
}

/// What the recorder can tell of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Closeness {
    /// Which flows it is about.
    Flows,
    /// That, and which of them would be over its limit.
    Limit,
    /// Which flows no rule has taken so far.
    Default,
}

/// What to watch for `staged`, and how closely that watches each item. Pins stand ahead of the
/// recorder, so only their own counters speak for them.
pub fn watch<'a>(staged: &Staged, desired: &'a Desired) -> (Watch<'a>, BTreeMap<Id, Closeness>) {
    let (mut watch, mut items) = (Watch::default(), BTreeMap::new());
    let Some(table) = desired.ruleset.table(POLICY_TABLE).filter(|_| !staged.is_empty()) else {
        return (watch, items);
    };
    let (units, limiting) = (Units::of(&desired.ruleset), limiting_chains(table));
    let installed = |change: &Change| {
        let versions = change.edits.iter().filter_map(|edit| match edit {
            Edit::Install { version, .. } => units.get(*version),
            _ => None,
        });
        Vec::from_iter(
            versions.flat_map(|unit| &unit.rules).map(|(_, chain, rule)| (*chain, *rule)),
        )
    };
    let mut closing = Vec::new();
    for item in staged.in_plan() {
        let mut limits = Vec::new();
        for change in &item.changes {
            let rules = installed(change);
            if change.role == Some(Role::Default) {
                // The default's own tally gets exactly its packets, which no sieve could outline.
                let is_closed = |direction: &Direction| {
                    change.scope.closes.overlaps(&Traffic::going(*direction))
                        && rules
                            .iter()
                            .any(|(_, rule)| rule.slot() == Some(default_slot(*direction) as u32))
                };
                watch.defaults.extend(Direction::NAMED.into_iter().filter(is_closed));
                continue;
            }
            closing.push(change.scope.closes.clone());
            if change.waits_as == Some(Kind::Restrict) && !change.crowds_a_limit {
                let limited = rules
                    .iter()
                    .filter(|(_, rule)| rule.target().is_some_and(|to| limiting.contains(to)));
                limits.extend(
                    limited
                        .filter_map(|(chain, rule)| Some((frame_direction(&chain.name)?, *rule))),
                );
            }
        }
        // The copy of a rule would have no members for its names, users and groups.
        let is_resolved = |(_, rule): &(_, &Rule)| {
            let own = rule.target().and_then(|name| table.chain(name));
            let mut all = own.into_iter().flat_map(|chain| &chain.rules).chain([*rule]);
            all.any(|rule| rule.resolvables().next().is_some())
        };
        let is_rehearsed = !limits.is_empty()
            && !limits.iter().any(is_resolved)
            && watch.limits.len() + limits.len() <= MOST_REHEARSED;
        watch.limits.extend(limits.into_iter().filter(|_| is_rehearsed));
        let closeness = match is_rehearsed {
            _ if item.is_default() => Closeness::Default,
            true => Closeness::Limit,
            false => Closeness::Flows,
        };
        items.insert(item.id, closeness);
    }
    (Watch { traffic: Traffic::union_of(closing), desired: Some(table), ..watch }, items)
}
