//! From what the kernel holds and what it held last time, to the state that a plan starts from.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::merge::overlay;
use super::ownership::{claim, losses, presume_pins, recall};
use super::pins;
use super::upgrade::upgrade;
use crate::layout::{self, Layout};
use crate::ruleset::{POLICY_TABLE, Role, Ruleset, Table, compile};
use crate::traffic::Direction;

/// Our tables as the last pass left them: in the kernel's form, with their owners.
#[derive(Clone)]
pub struct Seen {
    pub ruleset: Ruleset,
    /// Whether the handles still hold. They start again at each boot.
    pub same_boot: bool,
}

pub struct Observation {
    /// What the kernel holds, with owners.
    pub live: Ruleset,
    /// The logical ruleset of that, with lost tables put back and the pins first.
    pub base: Ruleset,
    /// What the kernel has besides `base`.
    pub layout: Layout,
    pub lost_tables: Vec<LostTable>,
    /// The names of what was ours and has been deleted by hand.
    pub deleted: Vec<String>,
    /// Whether `base` has this version's pin counters, baseline or order of rules in place of others.
    pub is_outdated: bool,
}

pub struct LostTable {
    pub title: String,
    /// `deleted`, `flushed` and so on.
    pub how: &'static str,
}

impl Observation {
    pub fn new(mut live: Ruleset, last: Option<&Seen>, desired: &Ruleset) -> Self {
        let (mut base, mut lost_tables, mut deleted) = (Ruleset::default(), Vec::new(), Vec::new());
        for empty in compile(None, &[]).tables {
            let seen = last.and_then(|last| last.ruleset.table(&empty.name));
            let same_boot = last.is_some_and(|last| last.same_boot);
            let table = match (live.table_mut(&empty.name), seen) {
                (None, None) => empty,
                (Some(table), None) => {
                    Table { flags: table.flags & !Table::DORMANT, ..table.clone() }
                }
                (None, Some(seen)) => {
                    lost_tables.push(LostTable { title: seen.title(), how: "deleted" });
                    overlay(seen, &Table::default(), |_| true)
                }
                (Some(table), Some(seen)) => {
                    recall(table, seen);
                    if let Some(how) = loss(table, seen, same_boot) {
                        lost_tables.push(LostTable { title: seen.title(), how });
                        layout::merging(seen, table, |seen, live| overlay(seen, live, |_| true))
                    } else {
                        deleted.extend(losses(table, seen));
                        table.clone()
                    }
                }
            };
            base.tables.push(table);
        }
        let mut is_outdated = false;
        let (mut base, layout) = layout::up_mending(base, desired, |base| {
            is_outdated = upgrade(base);
            for table in &mut base.tables {
                desired.table(&table.name).into_iter().for_each(|desired| claim(table, desired));
            }
        });
        if last.is_none() {
            presume_pins(&mut base);
        }
        pins::put_first(&mut base);
        deleted.sort();
        deleted.dedup();
        Self { live, base, layout, lost_tables, deleted, is_outdated }
    }
}

fn loss(live: &Table, seen: &Table, same_boot: bool) -> Option<&'static str> {
    let has_ours = |table: &Table| table.rules().any(|(_, rule)| !rule.is_by_hand());
    if !same_boot || live.handle != seen.handle {
        Some("replaced")
    } else if live.is_dormant() {
        Some("switched off")
    } else if has_ours(seen) && !has_ours(live) {
        Some("flushed")
    } else {
        None
    }
}

/// How many source rules and hand-added rules each direction has.
pub fn rule_counts(ruleset: &Ruleset) -> BTreeMap<Direction, usize> {
    let mut counts = BTreeMap::from(Direction::NAMED.map(|direction| (direction, 0)));
    let Some(table) = ruleset.table(POLICY_TABLE) else { return counts };
    let (directions, mut counted) = (table.chain_directions(), FxHashSet::default());
    counted.reserve(table.rule_count());
    for chain in &table.chains {
        for direction in directions.get(&chain.name).into_iter().flatten() {
            let new = chain.rules.iter().filter(|rule| {
                rule.unit().is_none_or(|unit| {
                    unit.role == Role::Rule && counted.insert((*direction, &unit.name))
                })
            });
            *counts.entry(*direction).or_default() += new.count();
        }
    }
    counts
}
