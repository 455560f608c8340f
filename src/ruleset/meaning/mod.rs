//! What rules, chains and tables do to traffic.
//!
//! `machine` evaluates one rule, and `outcome` says what its verdict means. Two things are built on
//! those. An [`Evaluator`] sums up whole chains and caches the sums, for the planner. A [`Walker`]
//! follows given packets from rule to rule, for whoever must name the rule that decides.

mod exit;
mod machine;
mod ordinary;
mod outcome;
mod trace;
mod translations;
mod walk;
pub mod xt;

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::names::frame_direction;
use super::{
    AddressType, Chain, Digest, Element, Hook, Rule, Ruleset, Set, SetRef, Source, Table, by_name,
};
use crate::policy::{Account, Resolvable};
use crate::traffic::{Byte, Direction, Family, Field, Span, Traffic};
pub use exit::Exit;
use machine::Machine;
pub use machine::shared_field;
pub use ordinary::{
    first_packet, opening, openings, ordinary, sendable, sendable_by_header, unremarkable,
};
pub use outcome::{Outcome, Step};
pub use trace::{Route, Routes, Stop, Trace};
pub use translations::{Translations, diverted};
use walk::CallStack;
pub use walk::{BaseChain, Chains, Visit, Walker};

/// Members to assume for named sets instead of their own: each part counts where its guard holds.
pub type Assumptions = FxHashMap<String, Vec<Members>>;
type Members = (Arc<Vec<Element>>, Traffic);

/// Work that holds for any table, kept so that comparing similar tables costs little.
#[derive(Default)]
pub struct Cache {
    /// Whether the time, and the sets that packets or the DNS change, are taken to stay as they are.
    is_of_the_moment: bool,
    /// Whether more of what other programs' rules test is worked out, and IPv6's next header is
    /// taken for the protocol. That fails behind an extension header, so no promise rests on it.
    is_for_import: bool,
    /// By name, the units that stand in for many rules. Each matches only within this traffic.
    stand_ins: FxHashMap<String, Traffic>,
    /// The outcomes of rules that name no set or chain, and so mean the same in every table.
    rules: RefCell<FxHashMap<(Option<Family>, Digest), Outcome>>,
    /// Chains, by what each of their rules does.
    chains: RefCell<FxHashMap<Vec<Outcome>, Outcome>>,
    /// What base chains drop, by what each of their rules does and by whether their policy drops.
    drops: RefCell<FxHashMap<(Vec<Outcome>, bool), Traffic>>,
    members: RefCell<FxHashMap<MembersKey, Members>>,
}

/// The address of a set's elements, and the bytes that are looked up. The cache's entry keeps the
/// elements alive, so no other set can get that address.
type MembersKey = (*const Vec<Element>, Vec<Byte>);

/// Works out the meaning of one table's rules.
pub struct Evaluator<'t> {
    table: &'t Table,
    cache: &'t Cache,
    /// Where both speak of a set, the first holds.
    assumptions: [Rc<Assumptions>; 2],
    chains: Rc<FxHashMap<&'t str, &'t Chain>>,
    sets: Rc<FxHashMap<&'t str, &'t Set>>,
    aliases: Vec<&'t Set>,
    chain_outcomes: RefCell<FxHashMap<String, Outcome>>,
    calls: CallStack,
    assumed: RefCell<FxHashMap<(String, Vec<Byte>), Traffic>>,
}

impl Cache {
    /// For questions about this moment, as opposed to promises about the future.
    pub fn of_the_moment() -> Self {
        Self { is_of_the_moment: true, ..Self::default() }
    }

    pub fn for_import() -> Self {
        Self { is_for_import: true, ..Self::default() }
    }

    pub fn with_stand_ins(stand_ins: impl IntoIterator<Item = (String, Traffic)>) -> Self {
        Self { stand_ins: stand_ins.into_iter().collect(), ..Self::default() }
    }

    /// The traffic that no table of `ruleset` drops.
    pub fn allowed(&self, ruleset: &Ruleset) -> Traffic {
        let dropped = ruleset.tables.iter().map(|table| Evaluator::new(table, self).dropped());
        &Traffic::union_of(Direction::ALL.map(Traffic::going)) - &Traffic::union_of(dropped)
    }

    /// The traffic that `ruleset` drops. It is right only for packets that do not go over loopback.
    ///
    /// The baseline's rule for loopback is left out, because its test would be repeated under every
    /// port in the diagram and multiply the work.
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
            assumptions: [Rc::default(), assumptions.into()],
            chains: by_name(&table.chains, |chain| &chain.name).into(),
            sets: by_name(&table.sets, |set| &set.name).into(),
            aliases: table.sets.iter().filter(|set| set.alias.is_some()).collect(),
            chain_outcomes: RefCell::default(),
            calls: CallStack::default(),
            assumed: RefCell::default(),
        }
    }

    /// The same, but with other `assumptions` for a few sets. It takes no work for the rest.
    pub fn assuming_instead(&self, assumptions: Assumptions) -> Self {
        Self {
            assumptions: [assumptions.into(), self.assumptions[1].clone()],
            chains: self.chains.clone(),
            sets: self.sets.clone(),
            aliases: self.aliases.clone(),
            chain_outcomes: RefCell::default(),
            calls: CallStack::default(),
            assumed: RefCell::default(),
            ..*self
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
        let dropped = known.entry(key).or_insert_with_key(|(rules, by_policy)| {
            Outcome::dropped_by_base_chain(rules, *by_policy)
        });
        &passing & dropped
    }

    /// What `chain` [translates](Outcome::translated), if it is a base chain.
    pub fn translated_by(&self, chain: &Chain) -> Traffic {
        let Some(hook) = chain.hook.as_ref().filter(|hook| hook.is_nat()) else {
            return Traffic::NOTHING;
        };
        let translated = &self.chain(chain).translated & &self.passing(chain);
        if !hook.is_before_routing() {
            return translated;
        }
        // Whether an address is this host's own says no more than the direction does.
        let ways =
            [(Direction::Inbound, AddressType::Local), (Direction::Forward, AddressType::Unicast)];
        let real = ways.map(|(way, kind)| &Traffic::going(way) & &Source::TO_TYPE.is_type(kind));
        (&translated & &Traffic::union_of(real)).for_any(&[shared_field(Source::TO_TYPE)])
    }

    /// The same for `rule` as the only one of `chain`.
    pub fn translated_alone(&self, chain: &Chain, rule: &Rule) -> Traffic {
        self.translated_by(&Chain { rules: vec![rule.clone()], ..chain.emptied() })
    }

    /// The connections that `rule` allows or translates, if `chain` is where the source's rules stand.
    pub fn let_through_by(&self, chain: &Chain, rule: &Rule) -> Traffic {
        match frame_direction(&chain.name) {
            Some(direction) => &self.rule(rule).accept & &Traffic::going(direction),
            None => self.translated_alone(chain, rule),
        }
    }

    /// The traffic that the kernel hands to `chain`, if it is a base chain.
    pub fn passing(&self, chain: &Chain) -> Traffic {
        let Some(hook) = self.active_hook(chain) else { return Traffic::NOTHING };
        &Traffic::union_of(hook.directions().map(Traffic::going)) & &hook.admits(self.family())
    }

    fn active_hook<'c>(&self, chain: &'c Chain) -> Option<&'c Hook> {
        chain.hook.as_ref().filter(|_| !self.table.is_dormant())
    }

    pub fn rule(&self, rule: &Rule) -> Outcome {
        let key = (self.family(), rule.fingerprint());
        if let Some(known) = self.cache.rules.borrow().get(&key) {
            return known.clone();
        }
        let outcome = Outcome::of_all(self.branches(rule).into_iter().map(|(traffic, step)| {
            let called = step.target().map(|name| self.called(rule, name).within(&traffic));
            Outcome::of_step(&step, traffic, called.unwrap_or_default())
        }));
        if rule.references().is_empty() {
            self.cache.rules.borrow_mut().insert(key, outcome.clone());
        }
        outcome
    }

    /// Disjoint parts of the traffic, and what `rule` does with each. There is at least one.
    pub fn branches(&self, rule: &Rule) -> Vec<(Traffic, Step)> {
        let Machine { matching, branches, .. } = Machine::run(self, rule);
        if branches.is_empty() { vec![(matching, Step::Continue)] } else { branches }
    }

    /// The traffic that passes every test of `rule`, whether or not it has a verdict.
    pub fn matching(&self, rule: &Rule) -> Traffic {
        let Machine { matching, branches, .. } = Machine::run(self, rule);
        let decided = branches.into_iter().filter(|(_, step)| *step != Step::Continue);
        let decided = Traffic::union_of(decided.map(|(traffic, _)| traffic));
        if decided.is_empty() { matching } else { decided }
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

    /// What the chain that `caller` names does. A call that cannot be followed decides nothing:
    /// the kernel refuses loops, but two merged tables could hold one.
    fn called(&self, caller: &Rule, name: &str) -> Outcome {
        let enter = |chain: &Chain| {
            let outcome = self.calls.enter(name, &chain.rules, || self.chain(chain));
            // The caller never asks what returned, so narrowing that for each call would be wasted.
            Outcome { leave: Traffic::NOTHING, ..outcome.unwrap_or_default() }
        };
        if let Some(chain) = caller.anonymous_chain(name) {
            return enter(chain);
        }
        if let Some(known) = self.chain_outcomes.borrow().get(name) {
            return known.clone();
        }
        let outcome = self.chains.get(name).copied().map(enter).unwrap_or_default();
        self.chain_outcomes.borrow_mut().insert(name.into(), outcome.clone());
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
        let own = |set: &Set| self.own_members(set, key.clone());
        let origin = set.alias.iter().filter_map(|alias| {
            Some(&own(self.sets.get(&*alias.of)?) & &Traffic::reading(&key, &[alias.range]))
        });
        let aliases = self.aliases.iter().filter(|alias| alias.origin() == set.name);
        origin.chain(aliases.map(|alias| own(alias))).fold(own(set), |all, more| &all | &more)
    }

    /// The traffic whose `key` is one of those that the host resolves `subject` to, in its `set`.
    ///
    /// An account goes by its id where that is known, so that two names for one id are the same.
    fn resolved(&self, subject: &Resolvable, set: &Set, key: &[Byte]) -> Traffic {
        let owned_by = |field: Field, account: &Account| {
            let id = set.id().map(|id| field.labelled(id.into(), account.as_str()));
            field.is(id.unwrap_or_else(|| field.symbol(account.as_str())))
        };
        let is_sender = Field::from(set.family()).bytes().eq(key.iter().copied());
        let at_present =
            self.cache.is_of_the_moment.then(|| self.cache.members(&set.resolved, key.into()));
        let is = |field: Field| field.is(field.symbol(&subject.to_string()));
        match subject {
            Resolvable::User(user) => owned_by(Field::USER, user),
            Resolvable::Group(group) => owned_by(Field::GROUP, group),
            Resolvable::Name(_) => {
                &is(if is_sender { Field::FROM_NAME } else { Field::TO_NAME })
                    | &at_present.unwrap_or_default()
            }
            Resolvable::Network(_) => at_present.unwrap_or_else(|| match is_sender {
                true => is(Field::FROM_NETWORK),
                false => Traffic::undecided(subject),
            }),
        }
    }

    fn own_members(&self, set: &Set, key: Vec<Byte>) -> Traffic {
        let Some(parts) = self.assumptions.iter().find_map(|it| it.get(&set.name)) else {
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
        Family::numbered(self.table.family)
    }
}
