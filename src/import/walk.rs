//! Sends all packets of one direction through a firewall at once, and notes where each part goes.

use rustc_hash::FxHashMap;

use super::firewall::{Chain, Firewall, Rule, Step};
use crate::input::Problem;
use crate::policy::Action;
use crate::ruleset::Hook;
use crate::traffic::{Direction, Traffic};

const DEEPEST: usize = 64;
/// Chains that each call the next one twice would never finish.
const MOST_VISITS: usize = 1_000_000;

pub struct Visit<'f> {
    pub rule: &'f Rule,
    /// Counts the base chains, in the order that packets meet them.
    pub stage: usize,
    /// What the rule and the jumps that lead to it ask for, whatever earlier rules took.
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

struct Walker<'f, T> {
    /// What each rule is taken to match.
    test: T,
    chains: FxHashMap<&'f str, &'f Chain>,
    calls: Vec<&'f str>,
    stage: usize,
    logged: Traffic,
    visits: Vec<Visit<'f>>,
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
                let at = Hook::path(direction).iter().position(|number| *number == hook.number);
                stages.extend(at.map(|at| ((at, hook.priority), table, chain, policy)));
            }
        }
        stages.sort_by_key(|(order, ..)| *order);

        let mut walker = Walker {
            test,
            chains: FxHashMap::default(),
            calls: Vec::new(),
            stage: 0,
            logged: Traffic::NOTHING,
            visits: Vec::new(),
        };
        let mut verdicts = Verdicts { allow: packets.clone(), ..Verdicts::default() };
        for (_, table, chain, policy) in stages {
            walker.chains = table.chains.iter().map(|chain| (&*chain.name, chain)).collect();
            let seen = table.family.map_or(Traffic::EVERYTHING, Traffic::of_family);
            let first = walker.visits.len();
            let undecided = walker.chain(chain, &seen, &verdicts.allow & &seen)?;
            walker.visit(policy, &seen, &undecided);
            walker.stage += 1;

            let given = |action| {
                let visits = walker.visits[first..].iter();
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
        Ok(Self { visits: walker.visits, verdicts })
    }

    /// The visits that gave some packet a verdict, with all of one rule's made into one.
    pub fn decisions(&self) -> Vec<(Action, Visit<'f>)> {
        let mut positions = FxHashMap::default();
        let mut decisions: Vec<(Action, Visit<'f>)> = Vec::new();
        for visit in self.visits.iter().filter(|visit| !visit.taken.is_empty()) {
            let Some(action) = visit.rule.action() else { continue };
            // A chain that only drops is called for many reasons, and each is a rule to a person.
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

impl<'f, T: Fn(&Rule) -> Traffic> Walker<'f, T> {
    /// Gives the packets that come back from `chain` with no verdict.
    fn chain(
        &mut self,
        chain: &'f Chain,
        path: &Traffic,
        mut left: Traffic,
    ) -> Result<Traffic, Problem> {
        self.calls.push(&chain.name);
        let mut returned = Traffic::NOTHING;
        for rule in &chain.rules {
            if left.is_empty() {
                break;
            }
            let (asks, taken) = self.visit(rule, path, &left);
            if taken.is_empty() || rule.then == Step::Continue {
                continue;
            }
            left = &left - &taken;
            match &rule.then {
                Step::Jump(name) => left = &left | &self.call(rule, name, &asks, taken)?,
                Step::Goto(name) => returned = &returned | &self.call(rule, name, &asks, taken)?,
                Step::Return => returned = &returned | &taken,
                Step::Decide(_) | Step::Continue => {}
            }
        }
        self.calls.pop();
        Ok(&left | &returned)
    }

    fn call(
        &mut self,
        rule: &Rule,
        name: &str,
        path: &Traffic,
        packets: Traffic,
    ) -> Result<Traffic, Problem> {
        let fault = match self.chains.get(name) {
            None => format!("there is no chain `{name}`"),
            Some(_) if self.calls.contains(&name) => format!("chain `{name}` leads back to itself"),
            Some(_) if self.calls.len() > DEEPEST || self.visits.len() > MOST_VISITS => {
                "the chains call each other too deeply or too often to follow".into()
            }
            Some(chain) => return self.chain(chain, path, packets),
        };
        Err(rule.origin.problem(fault))
    }

    /// Gives what the rule asks for, and what it takes.
    fn visit(&mut self, rule: &'f Rule, path: &Traffic, reaching: &Traffic) -> (Traffic, Traffic) {
        let test = (self.test)(rule);
        let (asks, taken) = (path & &test, reaching & &test);
        if rule.logs {
            self.logged = &self.logged | &taken;
        }
        self.visits.push(Visit {
            rule,
            stage: self.stage,
            asks: asks.clone(),
            reaching: reaching.clone(),
            is_logged: taken.is_within(&self.logged),
            taken: taken.clone(),
        });
        (asks, taken)
    }
}
