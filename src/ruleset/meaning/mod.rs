//! What rules, chains and tables do to traffic.

mod machine;
mod ordinary;
mod trace;
pub mod xt;

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Chain, ChainRef, Digest, Element, INET, Rule, Ruleset, Set, SetRef, Table, Verdict};
use crate::traffic::{Byte, Direction, Family, Field, Span, Traffic, fold_balanced};
use machine::Machine;
pub use ordinary::{first_packet, opening, ordinary, unremarkable};
pub use trace::{Exit, Stop, Trace, rewrites_destination};

/// What a rule does with the packets that it matches.
#[derive(Clone, Debug)]
pub enum Effect {
    Verdict(Verdict),
    Reject,
}

/// How a rule or a chain divides traffic. What is in none of the three goes on to the next rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outcome {
    pub accept: Traffic,
    pub drop: Traffic,
    /// Leaves the chain undecided, by `return` or `goto`.
    pub leave: Traffic,
}

/// Members to assume for named sets instead of their own: each part counts where its guard holds.
pub type Assumptions = FxHashMap<String, Vec<Members>>;
type Members = (Arc<Vec<Element>>, Traffic);

/// Work that holds for any table, kept so that comparing similar tables costs little.
#[derive(Default)]
pub struct Cache {
    /// Whether a set that packets or time change is read as it is now, rather than as undecided.
    trusts_volatile_sets: bool,
    /// Only rules that name nothing.
    rules: RefCell<FxHashMap<(Option<Family>, Digest), Outcome>>,
    /// Chains, by what each of their rules does.
    chains: RefCell<FxHashMap<Vec<Outcome>, Outcome>>,
    /// What base chains drop, by the same and by whether their policy drops.
    drops: RefCell<FxHashMap<(Vec<Outcome>, bool), Traffic>>,
    members: RefCell<FxHashMap<MembersKey, Members>>,
}

/// The elements' address, which stays theirs because the entry keeps them alive, and the key's bytes.
type MembersKey = (*const Vec<Element>, Vec<Byte>);

/// Works out the meaning of one table's rules.
pub struct Evaluator<'t> {
    table: &'t Table,
    cache: &'t Cache,
    assumptions: Assumptions,
    chains: FxHashMap<&'t str, &'t Chain>,
    sets: FxHashMap<&'t str, &'t Set>,
    chain_outcomes: RefCell<FxHashMap<String, Outcome>>,
    assumed: RefCell<FxHashMap<(String, Vec<Byte>), Traffic>>,
}

impl Outcome {
    /// This, and then `next` for the packets that are left.
    fn then(self, next: Self) -> Self {
        Self {
            accept: &self.accept | &(&(&next.accept - &self.drop) - &self.leave),
            drop: &self.drop | &(&(&next.drop - &self.accept) - &self.leave),
            leave: &self.leave | &(&(&next.leave - &self.accept) - &self.drop),
        }
    }

    pub fn of_all(outcomes: impl IntoIterator<Item = Self>) -> Self {
        fold_balanced(outcomes, Self::then)
    }

    pub fn within(&self, traffic: &Traffic) -> Self {
        Self {
            accept: &self.accept & traffic,
            drop: &self.drop & traffic,
            leave: &self.leave & traffic,
        }
    }
}

impl Cache {
    /// For questions about this moment, as opposed to promises about the future.
    pub fn of_the_moment() -> Self {
        Self { trusts_volatile_sets: true, ..Self::default() }
    }

    /// The traffic that no table of `ruleset` drops.
    pub fn allowed(&self, ruleset: &Ruleset) -> Traffic {
        let dropped = ruleset.tables.iter().map(|table| Evaluator::new(table, self).dropped());
        &Traffic::union_of(Direction::ALL.map(Traffic::going)) - &Traffic::union_of(dropped)
    }

    /// The traffic that `ruleset` drops. It is right only for packets that do not go over loopback.
    ///
    /// The baseline's test for loopback would stand under every port, and multiply the work.
    pub fn dropped_remotely(&self, ruleset: &Ruleset) -> Traffic {
        let mut dropped = Vec::new();
        for table in &ruleset.tables {
            let evaluator = Evaluator::new(table, self);
            for chain in table.chains.iter().filter(|chain| chain.hook.is_some()) {
                let rules = chain.rules.iter().filter(|rule| !rule.accepts_loopback()).cloned();
                dropped.push(
                    evaluator.dropped_by(&Chain { rules: rules.collect(), ..chain.emptied() }),
                );
            }
        }
        Traffic::union_of(dropped)
    }

    fn members(&self, elements: &Arc<Vec<Element>>, key: Vec<Byte>) -> Traffic {
        let mut known = self.members.borrow_mut();
        let (_, traffic) =
            known.entry((Arc::as_ptr(elements), key)).or_insert_with_key(|(_, key)| {
                let spans: Vec<Span> = elements.iter().filter_map(Element::span).collect();
                (elements.clone(), Traffic::reading(key, &spans))
            });
        traffic.clone()
    }
}

impl<'t> Evaluator<'t> {
    pub fn new(table: &'t Table, cache: &'t Cache) -> Self {
        Self::assuming(table, cache, Assumptions::default())
    }

    pub fn assuming(table: &'t Table, cache: &'t Cache, assumptions: Assumptions) -> Self {
        Self {
            table,
            cache,
            assumptions,
            chains: table.chains.iter().map(|chain| (chain.name.as_str(), chain)).collect(),
            sets: table.sets.iter().map(|set| (set.name.as_str(), set)).collect(),
            chain_outcomes: RefCell::default(),
            assumed: RefCell::default(),
        }
    }

    /// The traffic that some base chain of the table drops.
    pub fn dropped(&self) -> Traffic {
        Traffic::union_of(self.table.chains.iter().map(|chain| self.dropped_by(chain)))
    }

    /// The traffic that `chain` drops, if it is a base chain.
    pub fn dropped_by(&self, chain: &Chain) -> Traffic {
        let passing = self.passing(chain);
        if passing.is_empty() {
            return passing;
        }
        let key = (self.outcomes(chain), chain.drops_by_policy);
        let mut known = self.cache.drops.borrow_mut();
        &passing
            & known.entry(key).or_insert_with_key(|(rules, by_policy)| dropped(rules, *by_policy))
    }

    /// The traffic that the kernel hands to `chain`, if it is a base chain.
    pub fn passing(&self, chain: &Chain) -> Traffic {
        let Some(hook) = chain.hook.as_ref().filter(|_| !self.table.is_dormant()) else {
            return Traffic::NOTHING;
        };
        let mut passing = Traffic::union_of(hook.directions().map(Traffic::going));
        if let Some(family) = self.family() {
            passing = &passing & &Field::FAMILY.is(family as u8);
        }
        if !hook.devices.is_empty() {
            passing = &passing & &Traffic::undecided(&hook.devices);
        }
        if hook.kind == "nat" { passing.new_connections() } else { passing }
    }

    pub fn rule(&self, rule: &Rule) -> Outcome {
        let key = (self.family(), rule.fingerprint());
        if let Some(known) = self.cache.rules.borrow().get(&key) {
            return known.clone();
        }
        let outcome = Outcome::of_all(
            self.branches(rule).into_iter().map(|(traffic, effect)| self.effect(traffic, &effect)),
        );
        if rule.references().is_empty() {
            self.cache.rules.borrow_mut().insert(key, outcome.clone());
        }
        outcome
    }

    /// Disjoint parts of the traffic, and what `rule` does with each.
    pub fn branches(&self, rule: &Rule) -> Vec<(Traffic, Effect)> {
        Machine::run(self, rule).branches
    }

    /// The traffic that passes every test of `rule`, whether or not it has a verdict.
    pub fn matching(&self, rule: &Rule) -> Traffic {
        let Machine { matching, branches, .. } = Machine::run(self, rule);
        let decided = branches
            .into_iter()
            .filter(|(_, effect)| !matches!(effect, Effect::Verdict(Verdict::Continue)));
        let decided = Traffic::union_of(decided.map(|(traffic, _)| traffic));
        if decided.is_empty() { matching } else { decided }
    }

    pub fn target<'r>(&'r self, chain: &'r ChainRef) -> Option<&'r Chain> {
        match chain {
            ChainRef::Named(name) => self.chains.get(name.as_str()).copied(),
            ChainRef::Inline(chain) => Some(chain),
        }
    }

    fn outcomes(&self, chain: &Chain) -> Vec<Outcome> {
        chain.rules.iter().map(|rule| self.rule(rule)).collect()
    }

    fn chain(&self, chain: &Chain) -> Outcome {
        let rules = self.outcomes(chain);
        let mut known = self.cache.chains.borrow_mut();
        known
            .entry(rules)
            .or_insert_with_key(|rules| Outcome::of_all(rules.iter().cloned()))
            .clone()
    }

    fn effect(&self, traffic: Traffic, effect: &Effect) -> Outcome {
        match effect {
            Effect::Verdict(Verdict::Accept) => Outcome { accept: traffic, ..Outcome::default() },
            Effect::Verdict(Verdict::Drop) | Effect::Reject => {
                Outcome { drop: traffic, ..Outcome::default() }
            }
            Effect::Verdict(Verdict::Return) => Outcome { leave: traffic, ..Outcome::default() },
            Effect::Verdict(Verdict::Continue) => Outcome::default(),
            Effect::Verdict(Verdict::Jump(target)) => {
                Outcome { leave: Traffic::NOTHING, ..self.called(target).within(&traffic) }
            }
            Effect::Verdict(Verdict::Goto(target)) => {
                let called = self.called(target).within(&traffic);
                Outcome { leave: &(&traffic - &called.accept) - &called.drop, ..called }
            }
        }
    }

    fn called(&self, target: &ChainRef) -> Outcome {
        let evaluator = || self.target(target).map(|chain| self.chain(chain)).unwrap_or_default();
        let ChainRef::Named(name) = target else { return evaluator() };
        if let Some(known) = self.chain_outcomes.borrow().get(name) {
            return known.clone();
        }
        // The kernel refuses loops, but two merged tables could hold one.
        self.chain_outcomes.borrow_mut().insert(name.clone(), Outcome::default());
        let outcome = evaluator();
        self.chain_outcomes.borrow_mut().insert(name.clone(), outcome.clone());
        outcome
    }

    fn set<'r>(&'r self, set: &'r SetRef) -> Option<&'r Set> {
        match set {
            SetRef::Named(name) => self.sets.get(name.as_str()).copied(),
            SetRef::Inline(set) => Some(set),
        }
    }

    /// The traffic whose `key` is in the named `set`.
    fn members(&self, set: &Set, key: Vec<Byte>) -> Traffic {
        let Some(parts) = self.assumptions.get(&set.name) else {
            return self.cache.members(&set.elements, key);
        };
        let mut assumed = self.assumed.borrow_mut();
        let traffic = assumed.entry((set.name.clone(), key)).or_insert_with_key(|(_, key)| {
            Traffic::union_of(
                parts
                    .iter()
                    .map(|(elements, guard)| &self.cache.members(elements, key.clone()) & guard),
            )
        });
        traffic.clone()
    }

    /// The one family that the table sees, unless it sees both.
    pub fn family(&self) -> Option<Family> {
        Family::ALL
            .into_iter()
            .find(|family| self.table.family != INET && *family as u8 == self.table.family)
    }
}

/// What a base chain drops. Going backwards spares the work of finding out what it accepts.
fn dropped(rules: &[Outcome], by_policy: bool) -> Traffic {
    let mut dropped = if by_policy { Traffic::EVERYTHING } else { Traffic::NOTHING };
    for run in rules.chunk_by(|a, b| a.drop.is_empty() == b.drop.is_empty()).rev() {
        if dropped.is_empty()
            && run.iter().all(|rule| rule.drop.is_empty() && rule.leave.is_empty())
        {
            continue;
        }
        let Outcome { accept, drop, leave } = Outcome::of_all(run.iter().cloned());
        dropped = match by_policy {
            true => &(&(&dropped - &accept) | &drop) | &leave,
            false => &(&(&dropped - &accept) - &leave) | &drop,
        };
    }
    dropped
}
