//! A rule that a person adds now, with `allow` or `block`.

use super::advice::foreign_drops;
use super::pins;
use crate::policy::{Action, Match};
use crate::ruleset::Parts;
use crate::ruleset::layout::{base_chain, frame_direction};
use crate::ruleset::{
    Judge, Memory, Name, POLICY_TABLE, Role, Ruleset, emergency_rules, ordinary,
    rewrites_destination, unremarkable,
};
use crate::traffic::{Direction, Traffic};

pub struct Emergency {
    pub next: Ruleset,
    /// The new connections that it is about.
    pub traffic: Traffic,
    action: Action,
}

impl Emergency {
    /// Puts the rules at the head of their chains, behind only the pins. Those already there stay.
    pub fn new(base: &Ruleset, matches: &Match, action: Action, reason: &str) -> Self {
        let (mut next, mut traffic) = (base.clone(), Traffic::NOTHING);
        let Some(table) = next.table_mut(POLICY_TABLE) else {
            return Self { next, traffic, action };
        };
        let rules = emergency_rules(matches, action, reason, &Parts::of(table));
        for (name, rule) in rules.into_iter().rev() {
            // A set is in the kernel only for the families that some rule needs.
            if rule
                .references()
                .iter()
                .any(|used| matches!(used, Name::Set(set) if table.set(set).is_none()))
            {
                continue;
            }
            if let Some(direction) = frame_direction(&name) {
                traffic = &traffic
                    | &(&Judge::new(table, &Memory::default()).matching(&rule)
                        & &ordinary(direction));
            }
            let chain = table.chains.iter_mut().find(|chain| chain.name == name);
            if let Some(chain) = chain.filter(|chain| {
                chain.rules.iter().all(|live| live.fingerprint() != rule.fingerprint())
            }) {
                chain.rules.insert(
                    chain.rules.partition_point(|rule| {
                        rule.role().is_some_and(|role| role <= Role::Guard)
                    }),
                    rule,
                );
            }
        }
        Self { next, traffic, action }
    }

    /// What keeps the rule from doing all that it says.
    pub fn defeats(&self, matches: &Match, others: &Ruleset) -> Vec<String> {
        let memory = Memory::of_the_moment();
        let Some(table) = self.next.table(POLICY_TABLE) else { return Vec::new() };
        let (judge, allows, mut defeats) =
            (Judge::new(table, &memory), self.action == Action::Allow, Vec::new());
        for chain in matches
            .directions
            .iter()
            .filter_map(|direction| table.chain(&base_chain(*direction).name))
        {
            let exits = judge.exits(chain, &self.traffic).into_iter();
            for exit in exits.filter(|exit| {
                exit.action.is_some_and(|action| (action == Action::Allow) != allows)
            }) {
                let winner = match exit.rule.as_ref().map(|rule| rule.unit()) {
                    // Everyone expects loopback and neighbour discovery to go on.
                    Some(Some(unit)) if unit.role == Role::Frame => continue,
                    Some(Some(unit)) if unit.role == Role::Pin => format!("pin {}", unit.name),
                    Some(Some(unit)) => format!("rule {}", unit.name),
                    Some(None) => format!("a hand rule in chain {}", exit.chain),
                    None => format!("the policy of chain {}", exit.chain),
                };
                defeats.push(format!(
                    "{winner} still {} {}",
                    if allows { "drops" } else { "allows" },
                    exit.traffic.possibly().for_any_interface().in_words()
                ));
            }
        }
        if allows {
            let typical = unremarkable(&self.traffic);
            let dropping = foreign_drops(others, &memory)
                .into_iter()
                .filter(|(_, dropped)| dropped.overlaps(&typical));
            defeats.extend(dropping.map(|(chain, _)| format!("{chain} still drops this traffic")));
        }
        let has_dnat = others
            .rules()
            .flat_map(|(.., rule)| rule.exprs())
            .any(|expr| rewrites_destination(expr) && !expr.is_redirect());
        if !allows && has_dnat && matches.directions == [Direction::Inbound] {
            defeats.push("ports published by DNAT, as for containers, stay open; to block those too, use --direction inbound,published".into());
        }
        defeats.dedup();
        defeats
    }

    /// The connections that a block may not be about. Nothing knows an open connection's interface.
    pub fn may_spare(&self) -> Traffic {
        (!&self.traffic.possibly()).without_loopback()
    }

    /// The connections that a block ends.
    pub fn cuts(&self) -> Traffic {
        if self.action == Action::Allow {
            Traffic::NOTHING
        } else {
            &self.traffic - &pins::traffic(&self.next, &Memory::default())
        }
    }
}
