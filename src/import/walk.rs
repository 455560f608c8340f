//! Walks all packets of one direction through a firewall at once, and notes where each part goes.

use rustc_hash::FxHashMap;

use super::firewall::{Chain, Firewall, Rule};
use crate::input::Problem;
use crate::policy::Action;
use crate::ruleset::{self, BaseChain, Chains, Step, Walker};
use crate::traffic::{Direction, Traffic};

/// A [`ruleset::Visit`] that is kept.
pub struct Visit<'f> {
    pub rule: &'f Rule,
    /// Counts the base chains, in the order that packets meet them.
    pub stage: usize,
    pub asks: Traffic,
    pub reaching: Traffic,
    pub taken: Traffic,
    /// Whether all of `taken` has been logged by now.
    pub is_logged: bool,
}

/// Three disjoint parts of the traffic.
#[derive(Default)]
pub struct Verdicts {
    pub allow: Traffic,
    pub deny: Traffic,
    pub reject: Traffic,
}

pub struct Walk<'f> {
    pub visits: Vec<Visit<'f>>,
    pub verdicts: Verdicts,
}

/// One table as the walker reads it.
struct Walkable<'f, T> {
    /// What each rule is taken to match.
    test: T,
    chains: FxHashMap<&'f str, &'f Chain>,
}

impl Verdicts {
    pub fn of(&self, action: Action) -> &Traffic {
        match action {
            Action::Allow => &self.allow,
            Action::Deny => &self.deny,
            Action::Reject => &self.reject,
        }
    }
}

impl<'f> Walk<'f> {
    pub fn new(
        firewall: &'f Firewall,
        direction: Direction,
        packets: &Traffic,
        test: impl Fn(&Rule) -> Traffic,
    ) -> Result<Self, Problem> {
        let mut stages = Vec::new();
        for table in &firewall.tables {
            for chain in &table.chains {
                let Some((hook, policy)) = &chain.base else { continue };
                let (name, family, rules) = (&*chain.name, table.family, &*chain.rules);
                let Some((turn, action)) = hook.turn(direction).zip(policy.action()) else {
                    continue;
                };
                let base = BaseChain { name, hook, family, rules, policy: action };
                stages.push((turn, table, base, policy));
            }
        }
        stages.sort_by_key(|(turn, ..)| *turn);

        let (mut walker, mut visits, mut logged) =
            (Walker::default(), Vec::new(), Traffic::NOTHING);
        let mut verdicts = Verdicts { allow: packets.clone(), ..Verdicts::default() };
        for (stage, (_, table, base, policy)) in stages.into_iter().enumerate() {
            let chains = table.chains.iter().map(|chain| (&*chain.name, chain)).collect();
            let first = visits.len();
            let keep = |visit: ruleset::Visit<'_, 'f, Rule>| {
                let rule = visit.rule.unwrap_or(policy);
                if rule.logs {
                    logged = &logged | visit.taken;
                }
                let [asks, reaching, taken] =
                    [visit.asks, visit.reaching, visit.taken].map(Traffic::clone);
                let is_logged = taken.is_within(&logged);
                visits.push(Visit { rule, stage, asks, reaching, taken, is_logged });
            };
            walker
                .walk(&Walkable { test: &test, chains }, &base, &verdicts.allow, keep)
                .map_err(|(rule, bad)| rule.origin.problem(bad.to_string()))?;

            let given = |action| {
                let visits = visits[first..].iter();
                let deciding = visits.filter(|visit| visit.rule.action() == Some(action));
                Traffic::union_of(deciding.map(|visit| visit.taken.clone()))
            };
            let (denied, rejected) = (given(Action::Deny), given(Action::Reject));
            verdicts = Verdicts {
                allow: &(&verdicts.allow - &denied) - &rejected,
                deny: &verdicts.deny | &denied,
                reject: &verdicts.reject | &rejected,
            };
        }
        Ok(Self { visits, verdicts })
    }

    /// The visits that gave some packet a verdict. Several visits to one rule are merged.
    pub fn decisions(&self) -> Vec<(Action, Visit<'f>)> {
        let mut positions = FxHashMap::default();
        let mut decisions: Vec<(Action, Visit<'f>)> = Vec::new();
        for visit in self.visits.iter().filter(|visit| !visit.taken.is_empty()) {
            let Some(action) = visit.rule.action() else { continue };
            // A chain that only drops is called for many reasons, so each call counts as a rule.
            let is_own = visit.rule.matches != Traffic::EVERYTHING;
            let key = (std::ptr::from_ref(visit.rule), visit.stage, visit.is_logged);
            match positions.get(&key).and_then(|at: &usize| decisions.get_mut(*at)) {
                Some((_, first)) if is_own || first.asks.is_within(&visit.asks) => {
                    first.asks = &first.asks | &visit.asks;
                    first.taken = &first.taken | &visit.taken;
                }
                _ => {
                    positions.insert(key, decisions.len());
                    let (asks, taken) = (visit.asks.clone(), visit.taken.clone());
                    let reaching = visit.reaching.clone();
                    decisions.push((action, Visit { asks, reaching, taken, ..*visit }));
                }
            }
        }
        decisions
    }
}

impl<'f, T: Fn(&Rule) -> Traffic> Chains<'f> for Walkable<'f, T> {
    type Rule = Rule;

    const MOST_VISITS: usize = 1_000_000;

    fn branches(&self, rule: &Rule) -> Vec<(Traffic, Step)> {
        vec![((self.test)(rule), rule.then.clone())]
    }

    fn stops_tracking(&self, rule: &Rule) -> bool {
        rule.stops_tracking
    }

    fn called(&self, _: &Rule, name: &str) -> Option<&'f [Rule]> {
        self.chains.get(name).map(|chain| &chain.rules[..])
    }
}
