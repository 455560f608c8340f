//! What the pins' counters say, and what stands in a pin's way or is overridden by it.

use std::net::IpAddr;

use super::pins;
use super::units::Units;
use crate::policy::Action;
use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{
    Judge, Memory, POLICY_TABLE, PROTECTED_TABLE, Role, Ruleset, UNANSWERED_SECONDS, ordinary,
    unanswered,
};
use crate::traffic::{Direction, Family, Field, Traffic};

/// One pin's new connections, counted before and after every other table.
#[derive(Default)]
pub struct Tally {
    pub name: String,
    pub arrived: u64,
    pub passed: u64,
    /// Senders whose last try did not get through, and how many seconds ago that was.
    pub unanswered: Vec<(IpAddr, u64)>,
    /// Whether there were more such senders than could be noted.
    pub is_full: bool,
}

pub struct Obstacles {
    /// The chains that drop a pin's traffic whoever sends it.
    pub tables: Vec<String>,
    /// How many of the senders are dropped for who they are.
    pub banned: usize,
}

pub fn tallies(live: &Ruleset) -> Vec<Tally> {
    let Some(table) = live.table(PROTECTED_TABLE) else { return Vec::new() };
    let mut tallies: Vec<Tally> = Vec::new();
    for (chain, rule) in table.rules() {
        let Some(pin) = rule.unit().filter(|unit| unit.role == Role::Pin) else { continue };
        if tallies.iter().all(|tally| tally.name != pin.name) {
            tallies.push(Tally { name: pin.name.clone(), ..Tally::default() });
        }
        for tally in tallies.iter_mut().filter(|tally| tally.name == pin.name) {
            let count = if chain.name.starts_with("before_") {
                &mut tally.arrived
            } else {
                &mut tally.passed
            };
            *count = count.saturating_add(rule.packets().unwrap_or(0));
        }
    }
    for tally in &mut tallies {
        for family in Family::ALL {
            let Some(set) = table.set(&unanswered(&tally.name, family)) else { continue };
            let size =
                Attrs(&set.attrs).nested(abi::set::DESCRIPTION).u32(abi::set::DESCRIPTION_SIZE);
            tally.is_full |= size.is_some_and(|size| set.elements.len() >= size as usize);
            tally.unanswered.extend(set.elements.iter().filter_map(|element| {
                let left = Attrs(element.attrs()).u64(abi::element::EXPIRATION)? / 1000;
                Some((
                    family.address(element.span()?.first),
                    UNANSWERED_SECONDS.saturating_sub(left + 1),
                ))
            }));
        }
    }
    tallies
}

/// Why the connections of `senders` to `pin` do not get through the tables of `others`.
pub fn obstacles(ours: &Ruleset, others: &Ruleset, pin: &str, senders: &[IpAddr]) -> Obstacles {
    let memory = Memory::of_the_moment();
    let accepted = pins::each(ours, &memory)
        .into_iter()
        .filter(|(unit, _)| unit.name == pin)
        .map(|(_, accepted)| accepted);
    let pinned = &Traffic::union_of(accepted) & &Traffic::union_of(Direction::ALL.map(ordinary));

    let mut drops = Vec::new();
    for table in &others.tables {
        let judge = Judge::new(table, &memory);
        let chains = table
            .chains
            .iter()
            .map(|chain| (super::advice::place(table, chain), &judge.dropped_by(chain) & &pinned));
        drops.extend(chains.filter(|(_, dropped)| !dropped.is_empty()));
    }
    let dropped = Traffic::union_of(drops.iter().map(|(_, dropped)| dropped.clone()));
    // Those who get through on some interface, for certain.
    let welcome = &pinned - &dropped.possibly();
    let is_banned = |sender: &&IpAddr| {
        let (family, address) = Family::split(**sender);
        let in_family = Field::FAMILY.is(family as u8);
        let theirs = &in_family & &Field::from(family).is(address);
        let where_dropped = (&dropped & &theirs).for_any_sender();
        !where_dropped.is_empty() && welcome.overlaps(&where_dropped)
    };
    Obstacles {
        banned: senders.iter().filter(is_banned).count(),
        tables: drops.into_iter().map(|(name, _)| name).collect(),
    }
}

/// A sentence for each rule of `desired` that a pin keeps from doing all that it says.
pub fn overridden(desired: &Ruleset, memory: &Memory) -> Vec<String> {
    let Some(table) = desired.table(POLICY_TABLE) else { return Vec::new() };
    let judge = Judge::new(table, memory);
    let pinned: Vec<_> = pins::each(desired, memory)
        .into_iter()
        .map(|(pin, accepted)| (pin, accepted.surely().new_connections()))
        .collect();
    let units =
        Units::of(desired).all.into_iter().filter(|present| present.unit.role == Role::Rule);
    let may_refuse = units.filter(|present| {
        present.unit.action != Action::Allow
            || present.rules.iter().any(|(.., rule)| rule.target().is_some())
    });

    let mut sentences = Vec::new();
    for present in may_refuse {
        let outcome = present.outcome(&judge);
        let refused = &outcome.drop | &(&outcome.accept.ignoring_limits() - &outcome.accept);
        for (pin, accepted) in pinned.iter().filter(|(_, accepted)| accepted.overlaps(&refused)) {
            let what = (accepted & &refused).in_words();
            sentences
                .push(format!("pin {} overrides rule {} for {what}", pin.name, present.unit.name));
        }
    }
    sentences
}
