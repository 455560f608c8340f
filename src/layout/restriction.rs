//! The counting rules for a staged `restrict`: the compiler's own rules, with each drop replaced by
//! a jump to a tally.

use std::sync::Arc;

use crate::policy::Action;
use crate::ruleset::names::{
    COUNTING_COMMENT, Slot, base_chain, frame_direction, plain_chain, tally_chain, watch_chain,
};
use crate::ruleset::{
    Chain, ChainRef, Digest, Expr, Hash, Owner, Role, Rule, Set, SetRef, Table, Unit, Verdict,
    share_of, tally,
};
use crate::traffic::Direction;

/// What one staged item would newly drop.
pub struct Restriction<'a> {
    pub id: Hash<8>,
    /// The rules of the desired table that it would install.
    pub new_rules: Vec<(&'a Chain, &'a Rule)>,
    /// The sets that would gain members, with only those members.
    pub new_members: Vec<Set>,
    /// The live deny rules that look in those sets.
    pub widened_rules: Vec<(&'a Chain, &'a Rule)>,
}

/// The counting rules, chains and sets, as a table of their own.
pub fn counting_rules(restrictions: &[Restriction<'_>], live: &Table, desired: &Table) -> Table {
    let mut output = Table::default();
    // The name and the version are stored with the rules, so they never change.
    let unit = Arc::new(Unit {
        role: Role::Counting,
        name: "trial".into(),
        version: Digest::of(["trial"]),
        action: Action::Allow,
        summary: COUNTING_COMMENT.into(),
    });
    for item in restrictions {
        let tally = tally_chain(item.id);
        let mut copier = Copier { item, tally, live, desired, unit: &unit, output: &mut output };
        item.new_rules.iter().for_each(|(chain, rule)| copier.count(desired, chain, rule));
        item.widened_rules.iter().for_each(|(chain, rule)| copier.count(live, chain, rule));
    }
    output
}

struct Copier<'a> {
    item: &'a Restriction<'a>,
    tally: Chain,
    live: &'a Table,
    desired: &'a Table,
    unit: &'a Arc<Unit>,
    output: &'a mut Table,
}

impl Copier<'_> {
    /// Counts what `rule` would drop. The rules of its own chain are reached through its jump.
    fn count(&mut self, table: &Table, chain: &Chain, rule: &Rule) {
        let (Some(direction), Some(owner)) = (frame_direction(&chain.name), &rule.owner) else {
            return;
        };
        match owner.unit.role {
            // A copy just ahead of the open default gets exactly what a closed default would.
            Role::Default if owner.slot != Slot::Invalid as u32 => {
                let is_published = owner.slot == Slot::PublishedDefault as u32;
                let direction = if is_published { Direction::Published } else { direction };
                let counting = vec![Expr::COUNTER, self.jump_to_tally(direction)];
                self.push(chain, owner.slot, [share_of(direction), counting].concat());
            }
            Role::Rule => {
                let (watch, copy) = (self.watch(direction), self.copy(table, rule, direction));
                self.push(&watch, 0, [share_of(direction), copy].concat());
            }
            _ => {}
        }
    }

    /// A base chain that sees what the policy has let by, apart from the pins and the baseline.
    fn watch(&mut self, direction: Direction) -> Chain {
        let chain = watch_chain(direction);
        if self.output.chain(&chain.name).is_none() {
            let base = self.live.chain(&base_chain(direction).name);
            let is_exempt = |rule: &&Rule| {
                rule.slot().is_some_and(|slot| slot <= Slot::Baseline as u32)
                    && rule.target().is_none()
            };
            for rule in base.into_iter().flat_map(|base| &base.rules).filter(is_exempt) {
                self.push(&chain, 0, rule.exprs().to_vec());
            }
            if direction == Direction::Forward {
                let published = [share_of(Direction::Published), vec![Expr::COUNTER, Expr::ACCEPT]];
                self.push(&chain, 0, published.concat());
            }
        }
        chain
    }

    /// The rule's expressions, counting where it would drop and using sets of its own.
    fn copy(&mut self, table: &Table, rule: &Rule, direction: Direction) -> Vec<Expr> {
        let mut exprs = rule.exprs().to_vec();
        for expr in &mut exprs {
            match expr {
                Expr::Lookup { set, .. } => self.copy_set(set),
                Expr::SetUpdate(update) => self.copy_set(&mut update.set),
                Expr::Counter { .. } => *expr = Expr::COUNTER,
                Expr::Verdict(Verdict::Drop) | Expr::Reject { .. } => {
                    *expr = self.jump_to_tally(direction)
                }
                Expr::Verdict(verdict @ Verdict::Accept) => *verdict = Verdict::Return,
                Expr::Verdict(Verdict::Jump(ChainRef::Named(name))) => {
                    *name = self.copy_chain(table, name, direction)
                }
                _ => {}
            }
        }
        exprs
    }

    /// Copies a rule's own chain without its logging, and gives the copy's name.
    fn copy_chain(&mut self, table: &Table, name: &str, direction: Direction) -> String {
        let copy = plain_chain(format!("{}_{name}", self.tally.name));
        if self.output.chain(&copy.name).is_none() {
            let logs = |rule: &Rule| matches!(rule.exprs().last(), Some(Expr::Log { .. }));
            let rules = table.chain(name).into_iter().flat_map(|chain| &chain.rules);
            let mut is_limit = false;
            for rule in rules.filter(|rule| !rule.is_by_hand() && !logs(rule)) {
                is_limit |= rule.unit().is_some_and(|unit| unit.action == Action::Allow);
                let exprs = self.copy(table, rule, direction);
                self.push(&copy, 0, exprs);
            }
            // The packets that reach the end of an allow's chain are over its limit.
            let excess = is_limit.then(|| self.jump_to_tally(direction));
            self.push(&copy, 0, [Expr::COUNTER].into_iter().chain(excess).collect());
        }
        copy.name
    }

    /// Points `set` at a copy of the members that would arrive, unless the live set will do.
    fn copy_set(&mut self, set: &mut SetRef) {
        let SetRef::Named(name) = set else { return };
        let gaining = self.item.new_members.iter().find(|set| set.name == *name);
        let arriving = || self.desired.set(name).filter(|_| self.live.set(name).is_none());
        let Some(original) = gaining.or_else(arriving) else { return };
        *name = format!("{}_{name}", self.tally.name);
        if self.output.set(name).is_none() {
            self.output.sets.push(Set { name: name.clone(), ..original.clone() });
        }
    }

    fn jump_to_tally(&mut self, direction: Direction) -> Expr {
        let chain = self.tally.clone();
        if self.output.chain(&chain.name).is_none() {
            let (rules, sets) = tally::rules_and_sets(&chain.name, direction);
            rules.into_iter().for_each(|exprs| self.push(&chain, 0, exprs));
            self.output.sets.extend(sets);
        }
        Expr::Verdict(Verdict::Jump(ChainRef::Named(chain.name)))
    }

    fn push(&mut self, chain: &Chain, slot: u32, exprs: Vec<Expr>) {
        let mut rule = Rule::commented(exprs, COUNTING_COMMENT);
        rule.owner = Some(Owner { unit: self.unit.clone(), slot });
        match self.output.chains.iter_mut().find(|known| known.name == chain.name) {
            Some(known) => known.rules.push(rule),
            None => self.output.chains.push(Chain { rules: vec![rule], ..chain.emptied() }),
        }
    }
}
