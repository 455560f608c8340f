//! From a policy and pins to the two tables that enforce them.

mod cases;
mod compiled;
pub mod condition;
pub mod dns_tap;
mod emergency;
mod frame;
pub mod guard;
mod helpers;
pub mod names;
mod nat;
mod nat_guard;
pub mod order;
mod pin;
mod rule;
pub mod senders;
pub mod sieve;
pub mod tally;

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use compiled::Compiled;
pub use emergency::rules as emergency_rules;
pub use frame::share_of;
pub use nat_guard::spare_pins;

use super::{
    Chain, Digest, Expr, Name, Owner, POLICY_TABLE, PROTECTED_TABLE, Role, Rule, Ruleset, Set,
    Table, Unit, Verdict,
};
use crate::policy::{Action, Pin, Policy, SetName};
use crate::traffic::Span;
use crate::traffic::{Direction, Family};
use condition::Key;

const LOOPBACK: [u8; 16] = *b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Without a policy, the result is the pins in a frame that drops nothing.
pub fn compile(policy: Option<&Policy>, pins: &[Pin]) -> Ruleset {
    assemble(policy, &policy.map(compile_rules).unwrap_or_default(), pins)
}

pub fn compile_rules(policy: &Policy) -> Vec<Arc<Compiled>> {
    Compiled::all(policy.rules.iter().map(|rule| &**rule), policy.defaults.outbound)
}

/// The tables for the defaults and the sets of `policy`, with these `rules` in the place of its own.
pub fn assemble(policy: Option<&Policy>, rules: &[Arc<Compiled>], pins: &[Pin]) -> Ruleset {
    let mut tables = [TableBuilder::new(POLICY_TABLE), TableBuilder::new(PROTECTED_TABLE)];
    for direction in Direction::NAMED {
        tables[0].chain(&names::base_chain(direction));
        tables[0].chain(&names::rule_chain(direction, Action::Deny));
        tables[0].chain(&names::rule_chain(direction, Action::Allow));
    }

    let frames = Direction::NAMED.into_iter().flat_map(|direction| {
        let default = frame::default(direction, policy.map(|policy| &policy.defaults));
        [frame::jump(direction, Action::Deny), frame::jump(direction, Action::Allow), default]
    });
    let frames = Direction::ALL.map(frame::baseline).into_iter().chain(frames);
    pins.iter().map(pin::compile).chain(frames).for_each(|draft| draft.install(&mut tables));
    rules.iter().for_each(|rule| rule.install(&mut tables[0]));

    let used: BTreeSet<_> =
        tables[0].table.rules().flat_map(|(_, rule)| rule.references()).collect();
    for (name, addresses) in policy.into_iter().flat_map(|policy| &policy.sets) {
        for family in Family::ALL {
            if used.contains(&Name::Set(names::set_name(name, family))) {
                tables[0].table.sets.push(address_set(name, addresses.of(family), family));
            }
        }
    }
    senders::count_instead_of_deleting(&mut tables[1].table);
    Ruleset { tables: tables.map(TableBuilder::finish).into() }
}

/// One rule in a table that has no frame. `set` gives each of the sets that the rule looks in.
pub fn compile_alone(
    rule: &crate::policy::Rule,
    outbound: Action,
    mut set: impl FnMut(&SetName, Family) -> Option<Set>,
) -> Table {
    let mut table = TableBuilder::new(POLICY_TABLE);
    Compiled::all([rule], outbound).iter().for_each(|rule| rule.install(&mut table));
    let mut table = table.finish();
    let used = BTreeSet::from_iter(table.rules().flat_map(|(_, rule)| rule.references()));
    for name in BTreeSet::from_iter(rule.sets()) {
        let is_used = |family: &Family| used.contains(&Name::Set(names::set_name(name, *family)));
        table.sets.extend(Family::ALL.into_iter().filter(is_used).filter_map(|it| set(name, it)));
    }
    table
}

pub fn address_set(name: &SetName, members: &[Span], family: Family) -> Set {
    Key::address(family).set(names::set_name(name, family), Set::INTERVAL, members)
}

/// Where the family is known, `nft` rejects in its terms, and so do we.
fn verdict(action: Action, family: Option<Family>) -> Expr {
    match action {
        Action::Allow => Expr::ACCEPT,
        Action::Deny => Expr::Verdict(Verdict::Drop),
        Action::Reject => Expr::port_unreachable(family),
    }
}

/// One unit's kernel rules and sets, before its version is known.
struct Draft {
    unit: Unit,
    rules: Vec<Placed>,
    sets: Vec<Set>,
}

struct Placed {
    protected: bool,
    chain: Chain,
    slot: u32,
    rule: Rule,
}

impl Draft {
    fn new(role: Role, name: String, action: Action, summary: String) -> Self {
        let unit = Unit { role, name, version: Digest::default(), action, summary };
        Self { unit, rules: Vec::new(), sets: Vec::new() }
    }

    /// Adds the rule `conditions counter then` to the policy table.
    fn add(
        &mut self,
        chain: Chain,
        slot: u32,
        mut conditions: Vec<Expr>,
        then: impl IntoIterator<Item = Expr>,
        comment: &str,
    ) {
        conditions.push(Expr::COUNTER);
        conditions.extend(then);
        self.rules.push(Placed {
            protected: false,
            chain,
            slot,
            rule: Rule::commented(conditions, comment),
        });
    }

    fn add_protected(
        &mut self,
        chain: Chain,
        conditions: Vec<Expr>,
        then: Vec<Expr>,
        comment: &str,
    ) {
        self.add(chain, names::Slot::Pin as u32, conditions, then, comment);
        if let Some(placed) = self.rules.last_mut() {
            placed.protected = true;
        }
    }

    fn version(&self) -> Digest {
        let fingerprints: Vec<_> =
            self.rules.iter().map(|placed| placed.rule.fingerprint()).collect();
        let rules = self
            .rules
            .iter()
            .zip(&fingerprints)
            .flat_map(|(placed, print)| [placed.chain.name.as_bytes(), &print.0]);
        Digest::of(std::iter::once(self.unit.name.as_bytes()).chain(rules))
    }

    /// Its unit, its rules with that as their owner, and its sets.
    fn finish(mut self) -> (Arc<Unit>, Vec<Placed>, Vec<Set>) {
        self.unit.summary.shrink_to_fit();
        let unit = Arc::new(Unit { version: self.version(), ..self.unit });
        for Placed { rule, slot, .. } in &mut self.rules {
            rule.owner = Some(Owner { unit: unit.clone(), slot: *slot });
        }
        (unit, self.rules, self.sets)
    }

    fn install(self, [policy, protected]: &mut [TableBuilder; 2]) {
        let (_, rules, sets) = self.finish();
        for Placed { protected: is_protected, chain, rule, .. } in rules {
            if is_protected { &mut *protected } else { &mut *policy }
                .chain(&chain)
                .rules
                .push(rule);
        }
        policy.table.sets.extend(sets);
    }
}

struct TableBuilder {
    table: Table,
    chains: FxHashMap<String, usize>,
}

impl TableBuilder {
    fn new(name: &str) -> Self {
        Self { table: Table::new(name), chains: FxHashMap::default() }
    }

    /// The table's chain of this name, which is added if it is new.
    fn chain(&mut self, chain: &Chain) -> &mut Chain {
        let index = self.chains.get(&chain.name).copied().unwrap_or_else(|| {
            self.chains.insert(chain.name.clone(), self.table.chains.len());
            self.table.chains.push(chain.clone());
            self.table.chains.len() - 1
        });
        &mut self.table.chains[index]
    }

    fn finish(mut self) -> Table {
        for chain in &mut self.table.chains {
            chain.rules.sort_by_key(Rule::slot);
            chain.rules.shrink_to_fit();
        }
        spare_pins(&mut self.table);
        self.table.supply();
        order::put_limits_last(&mut self.table);
        self.table
    }
}
