//! The rules at the head of our NAT chains, which keep NAT away from the pins and the baseline.

use std::sync::Arc;

use super::names::{base_chain, is_nat_chain};
use super::{guard, nat};
use crate::policy::{Action, NatKind};
use crate::ruleset::{Digest, Expr, Hook, Owner, Role, Rule, Source, Table, Unit, pair};
use crate::traffic::Direction;

const NAME: &str = "spared by NAT";

/// Gives the NAT chains of the policy `table` the guards for the pins that it has now.
pub fn spare_pins(table: &mut Table) {
    for at in 0..table.chains.len() {
        let chain = &table.chains[at];
        let Some(hook) = chain.hook.as_ref().filter(|_| is_nat_chain(chain)) else { continue };
        let wanted = guards(table, hook);
        let rules = &mut table.chains[at].rules;
        let old = Vec::from_iter(rules.extract_if(.., |rule| rule.role() == Some(Role::Guard)));
        let twins = pair(&wanted, &old).into_iter().zip(wanted);
        rules.splice(..0, twins.map(|(twin, new)| twin.map_or(new, |at| old[at].clone())));
    }
}

/// A forwarded pin keeps its source NAT, without which its replies would not come back.
fn guards(table: &Table, hook: &Hook) -> Vec<Rule> {
    let kind = if hook.is_before_routing() { NatKind::Dnat } else { NatKind::Snat };
    // NAT gets only new connections that have had none, and never those over loopback.
    let is_idle = |rule: &Rule| {
        let loads = |wanted| rule.exprs().iter().any(|it| it.loads(wanted));
        loads(Source::CT_STATUS) || loads(Source::CT_STATE) || rule.accepts_loopback()
    };
    let mut guards = Vec::new();
    for direction in kind.directions().iter().copied().filter(|it| *it != Direction::Published) {
        let is_spared = |rule: &&Rule| match rule.role() {
            Some(Role::Pin) => kind == NatKind::Dnat || direction == Direction::Outbound,
            Some(Role::Frame) => rule.target().is_none(),
            _ => false,
        };
        let rules = table.chain(&base_chain(direction).name).into_iter().flat_map(|it| &it.rules);
        for rule in rules.filter(is_spared).filter(|rule| !is_idle(rule)) {
            let tests = rule.exprs().iter().take_while(|it| !matches!(it, Expr::Counter { .. }));
            let share = if direction == Direction::Forward {
                &[direction, Direction::Published][..]
            } else {
                &[direction]
            };
            let mut exprs = nat::shares(kind, share).concat();
            exprs.extend(tests.cloned().chain([Expr::COUNTER, Expr::ACCEPT]));
            guard::before_routing(&mut exprs, hook);
            let comment = format!("{NAME}, {}", rule.comment().unwrap_or_default());
            let mut guard = Rule::commented(exprs, &comment);
            guard.owner = Some(owner());
            guards.push(guard);
        }
    }
    guards
}

fn owner() -> Owner {
    let (name, summary) = (NAME.into(), "NAT never takes a pin or the baseline".into());
    let version = Digest::of([NAME]);
    let unit = Unit { role: Role::Guard, name, version, action: Action::Allow, summary };
    Owner { unit: Arc::new(unit), slot: 0 }
}

impl Rule {
    /// Whether the agent has compiled it for the sake of NAT.
    pub fn is_for_our_nat(&self) -> bool {
        self.unit()
            .is_some_and(|it| it.role == Role::Nat || (it.role, &*it.name) == (Role::Guard, NAME))
    }
}
