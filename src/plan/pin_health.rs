//! What the pins' counters say, and what stands in a pin's way.

use std::net::IpAddr;

use super::pins;
use crate::ruleset::names::is_before_chain;
use crate::ruleset::senders::{self, Unanswered};
use crate::ruleset::{Cache, Evaluator, PROTECTED_TABLE, Role, Ruleset, ordinary};
use crate::traffic::{Direction, Family, Field, Span, Traffic};

/// One pin's new connections, counted before and after every other table.
#[derive(Default)]
pub struct Tally {
    pub name: String,
    pub arrived: u64,
    pub passed: u64,
    pub unanswered: Unanswered,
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
            let unanswered = senders::read(table, &pin.name);
            tallies.push(Tally { name: pin.name.clone(), unanswered, ..Tally::default() });
        }
        for tally in tallies.iter_mut().filter(|tally| tally.name == pin.name) {
            let count =
                if is_before_chain(&chain.name) { &mut tally.arrived } else { &mut tally.passed };
            *count = count.saturating_add(rule.packets().unwrap_or(0));
        }
    }
    tallies
}

/// Why the connections of `senders` to `pin` do not get through the tables of `others`.
pub fn obstacles(ours: &Ruleset, others: &Ruleset, pin: &str, senders: &[IpAddr]) -> Obstacles {
    let cache = Cache::of_the_moment();
    let accepted = pins::each(ours, &cache)
        .into_iter()
        .filter(|(unit, _)| unit.name == pin)
        .map(|(_, accepted)| accepted);
    let pinned = &Traffic::union_of(accepted) & &Traffic::union_of(Direction::ALL.map(ordinary));

    let mut drops = Vec::new();
    for table in &others.tables {
        let evaluator = Evaluator::new(table, &cache);
        let chains = table.chains.iter().map(|chain| {
            (super::advice::place(table, chain), &evaluator.dropped_by(chain) & &pinned)
        });
        drops.extend(chains.filter(|(_, dropped)| !dropped.is_empty()));
    }
    let dropped = Traffic::union_of(drops.iter().map(|(_, dropped)| dropped.clone()));
    // The other hosts that get through on some interface, for certain.
    let welcome = &(&pinned - &dropped.possibly()) - &from_loopback();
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

fn from_loopback() -> Traffic {
    let networks =
        [(Family::V4, Span::new(0x7f00_0000u32, 0x7fff_ffffu32)), (Family::V6, Span::one(1u8))];
    Traffic::union_of(
        networks.map(|(family, span)| {
            &Traffic::of_family(family) & &Field::from(family).within(&[span])
        }),
    )
}
