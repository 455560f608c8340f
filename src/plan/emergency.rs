//! A rule that a person adds now, with `allow` or `block`.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::advice::{drops_of, for_certain};
use super::pins;
use super::records::Resolved;
use crate::layout;
use crate::policy::{Action, Match, NatKind, SetName};
use crate::render::InWords;
use crate::ruleset::names::{base_chain, frame_direction, set_family, source_set_name};
use crate::ruleset::{
    Cache, Chain, Evaluator, Name, POLICY_TABLE, Role, Rule, Ruleset, Table, diverted,
    emergency_rules, ordinary, resolved, unremarkable,
};
use crate::traffic::{Direction, Family, Field, Traffic};

pub struct Emergency {
    pub next: Ruleset,
    /// The new connections that it is about.
    pub traffic: Traffic,
    action: Action,
    /// The kernel sets that it names and cannot use: a set is there only for the families that some
    /// rule needs.
    missing_sets: BTreeSet<String>,
}

/// What a person has typed.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub matches: &'a Match,
    pub action: Action,
    pub reason: &'a str,
    pub end: Option<Timestamp>,
}

impl Emergency {
    /// The sets of the source that a match may name on a host with these `tables`.
    pub fn set_names(tables: &Ruleset) -> Vec<SetName> {
        let sets = tables.table(POLICY_TABLE).into_iter().flat_map(Table::address_sets);
        sets.filter_map(|set| source_set_name(&set.name).parse().ok()).collect()
    }

    /// Puts the rules at the head of their chains, behind only the pins. Those already there stay.
    pub fn new(base: &Ruleset, asked: &Order<'_>, resolved: &Resolved) -> Self {
        let Order { matches, action, reason, end } = *asked;
        let (mut next, mut missing_sets) = (base.clone(), BTreeSet::new());
        let Some(table) = next.table_mut(POLICY_TABLE) else {
            return Self { next, traffic: Traffic::NOTHING, action, missing_sets };
        };
        let rules =
            emergency_rules(matches, action, reason, end, |exprs| layout::per_part(table, exprs));
        let mut placed = Vec::new();
        for (name, rule) in rules.into_iter().rev() {
            let missing = rule.references().into_iter().find_map(|used| match used {
                Name::Set(set)
                    if table.set(&set).is_none() && resolved::subject(&set).is_none() =>
                {
                    Some(set)
                }
                _ => None,
            });
            if let Some(set) = missing {
                missing_sets.insert(set);
                continue;
            }
            placed.extend(frame_direction(&name).map(|direction| (direction, rule.clone())));
            let chain = table.chains.iter_mut().find(|chain| chain.name == name);
            if let Some(chain) = chain.filter(|chain| {
                chain.rules.iter().all(|live| live.fingerprint() != rule.fingerprint())
            }) {
                chain.rules.insert(
                    chain
                        .rules
                        .partition_point(|rule| rule.role().is_some_and(Role::keeps_pins_open)),
                    rule,
                );
            }
        }
        table.supply();
        table.sets.iter_mut().for_each(|set| resolved.fill_set(set));
        let cache = Cache::of_the_moment();
        let evaluator = Evaluator::new(table, &cache);
        let each = placed.iter().map(|(way, rule)| &evaluator.matching(rule) & &ordinary(*way));
        let traffic = Traffic::union_of(each);
        pins::put_first(&mut next);
        Self { next, traffic, action, missing_sets }
    }

    /// Says of each set which of its members the rule leaves out.
    pub fn gaps(&self) -> Vec<String> {
        let gap = |set: &String| {
            let family = if set_family(set) == Some(Family::V4) { "IPv4" } else { "IPv6" };
            format!(
                "no rule uses set {} for {family}, so its {family} members are not loaded and are left out; name them by address",
                source_set_name(set)
            )
        };
        self.missing_sets.iter().map(gap).collect()
    }

    /// What keeps the rule from doing all that it says.
    pub fn defeats(&self, matches: &Match, others: &Ruleset) -> Vec<String> {
        let cache = Cache::of_the_moment();
        let Some(table) = self.next.table(POLICY_TABLE) else { return Vec::new() };
        let (evaluator, allows, mut defeats) =
            (Evaluator::new(table, &cache), self.action == Action::Allow, Vec::new());
        for chain in matches
            .directions
            .iter()
            .filter_map(|direction| table.chain(&base_chain(*direction).name))
        {
            let exits = evaluator.exits(chain, &self.traffic).into_iter();
            for exit in exits.filter(|exit| {
                exit.action.is_some_and(|action| (action == Action::Allow) != allows)
            }) {
                let winner = match exit.rule.as_ref().map(|rule| rule.unit()) {
                    // The baseline is not reported: nobody expects a block to stop loopback or
                    // neighbour discovery.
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
            let is_beside = |table: &Table, chain: &Chain| {
                table.name != POLICY_TABLE || frame_direction(&chain.name).is_none()
            };
            let chains =
                [drops_of(&self.next, &cache, is_beside), drops_of(others, &cache, |_, _| true)];
            let dropping =
                chains.concat().into_iter().filter(|(_, dropped)| self.is_stopped_by(dropped));
            defeats.extend(dropping.map(|(chain, _)| format!("{chain} still drops this traffic")));
        }
        let is_dnat = |rule: &Rule| rule.translation().is_some_and(|it| it.kind == NatKind::Dnat);
        let has_dnat = others
            .rules()
            .chain(self.next.rules())
            .any(|(.., rule)| rule.is_by_hand() && is_dnat(rule));
        let taken = &diverted(&self.next) & &self.traffic;
        if allows && !taken.is_empty() {
            defeats.push(format!("NAT still takes {}", taken.in_words()));
        }
        if !allows && has_dnat && matches.directions == [Direction::Inbound] {
            defeats.push("ports published by DNAT, as for containers, stay open; to block those too, use --direction inbound,published".into());
        }

        if !allows
            && matches.directions == [Direction::Forward]
            && self.next.rules().any(|(.., rule)| is_dnat(rule))
        {
            defeats.push("what `dnat` forwards stays open; block that as it is dialled, with --direction inbound,published".into());
        }
        defeats.dedup();
        defeats
    }

    /// Where DNAT sends a published connection is not known here, so only a drop of them all counts.
    fn is_stopped_by(&self, dropped: &Traffic) -> bool {
        let published = (&self.traffic & &Traffic::going(Direction::Published)).within_limits();
        let is_all_dropped = |family: Family| {
            let connections = &published & &Field::FAMILY.is(family as u8);
            !connections.is_empty() && connections.is_within(dropped)
        };
        for_certain(dropped).overlaps(&unremarkable(&self.traffic))
            || Family::ALL.into_iter().any(is_all_dropped)
    }

    /// The connections that a block might not match. Conntrack does not record their interfaces.
    pub fn may_spare(&self) -> Traffic {
        (!&self.traffic.possibly()).without_loopback()
    }

    /// The connections that a block ends.
    pub fn cuts(&self) -> Traffic {
        if self.action == Action::Allow {
            Traffic::NOTHING
        } else {
            &self.traffic - &pins::traffic(&self.next, &Cache::default())
        }
    }
}
