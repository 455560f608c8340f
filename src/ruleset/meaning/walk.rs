//! The chain walker: sends a set of packets through a base chain, and reports each rule they meet.
//!
//! It serves the kernel's own tables and those that `import` reads from a file.

use std::cell::RefCell;

use super::{Outcome, Step};
use crate::policy::Action;
use crate::ruleset::Hook;
use crate::traffic::{Direction, Family, Field, Span, State, Traffic};

/// The kernel follows every call in a ruleset that it has loaded: nf_tables refuses deep nesting at
/// load time, and legacy iptables has no limit. So this bound only protects our own stack.
const DEEPEST: usize = 64;

/// The chains of one table, as the walker reads them.
pub trait Chains<'r> {
    type Rule: 'r;

    /// How many rules a walk may meet. Chains that each call the next twice would never finish.
    const MOST_VISITS: usize = usize::MAX;

    /// Disjoint parts of the traffic, and what `rule` does with each.
    fn branches(&self, rule: &'r Self::Rule) -> Vec<(Traffic, Step)>;

    /// Whether `rule` has a `notrack`.
    fn stops_tracking(&self, rule: &'r Self::Rule) -> bool;

    /// The rules of the chain that `caller` names.
    fn called(&self, caller: &'r Self::Rule, name: &str) -> Option<&'r [Self::Rule]>;
}

pub struct BaseChain<'r, R> {
    pub name: &'r str,
    pub hook: &'r Hook,
    /// The one family that its table sees, unless it sees both.
    pub family: Option<Family>,
    pub rules: &'r [R],
    pub policy: Action,
}

/// Some packets meet one branch of a rule.
pub struct Visit<'v, 'r, R> {
    pub chain: &'v str,
    /// `None` for the base chain's policy.
    pub rule: Option<&'r R>,
    pub step: &'v Step,
    /// What the rule and the jumps that lead to it ask for, whatever earlier rules took.
    pub asks: &'v Traffic,
    pub reaching: &'v Traffic,
    /// The part of `reaching` that the rule matches.
    pub taken: &'v Traffic,
}

/// Why a jump or a goto cannot be followed. Each has the name of the chain that is called.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCall {
    #[error("there is no chain `{0}`")]
    Missing(String),
    #[error("chain `{0}` leads back to itself")]
    Loop(String),
    #[error("the chains call each other too deeply or too often to follow")]
    Excessive,
}

/// The chains that have been called and have not returned, by the address of their rules.
#[derive(Default)]
pub(super) struct CallStack(RefCell<Vec<usize>>);

/// What a walk carries from one base chain to the next.
#[derive(Default)]
pub struct Walker {
    /// The packets that a `notrack` has hidden from conntrack. Later rules see them as untracked.
    pub(super) untracked: Traffic,
    visits: usize,
}

/// The walk through one base chain.
struct Walk<'w, C, V> {
    walker: &'w mut Walker,
    chains: &'w C,
    hook: &'w Hook,
    calls: &'w CallStack,
    visit: V,
}

impl Walker {
    /// Sends `packets` through `base`. A failure comes with the rule that makes the bad call.
    pub fn walk<'r, C: Chains<'r>>(
        &mut self,
        chains: &C,
        base: &BaseChain<'r, C::Rule>,
        packets: &Traffic,
        visit: impl FnMut(Visit<'_, 'r, C::Rule>),
    ) -> Result<(), (&'r C::Rule, BadCall)> {
        let asks = &self.as_read(base.hook.admits(base.family));
        let (mut packets, calls) = (packets & asks, &CallStack::default());
        if base.hook.is_nat() && base.hook.is_before_routing() {
            // What comes over loopback has had its NAT as it left.
            packets = &packets - &Field::IN_INTERFACE.within(&[Span::interfaces(b"lo\0", true)]);
        }
        let mut walk = Walk { walker: self, chains, hook: base.hook, calls, visit };
        let taken = &walk.chain(base.name, base.rules, asks, &packets)?.undecided(&packets);
        let step = &Step::Decide(base.policy);
        (walk.visit)(Visit { chain: base.name, rule: None, step, asks, reaching: taken, taken });
        Ok(())
    }

    /// The packets that pass `test`, given that conntrack's state of some reads as untracked.
    fn as_read(&self, test: Traffic) -> Traffic {
        if self.untracked.is_empty() {
            return test;
        }
        let if_untracked =
            (&test & &Traffic::in_states(&[State::Untracked])).for_any(&[Field::STATE]);
        &(&test - &self.untracked) | &(&if_untracked & &self.untracked)
    }
}

impl<'r, C: Chains<'r>, V: FnMut(Visit<'_, 'r, C::Rule>)> Walk<'_, C, V> {
    /// `path` is what the jumps that lead to this chain ask for.
    fn chain(
        &mut self,
        chain: &str,
        rules: &'r [C::Rule],
        path: &Traffic,
        packets: &Traffic,
    ) -> Result<Outcome, (&'r C::Rule, BadCall)> {
        let (mut left, mut outcomes) = (packets.clone(), Vec::new());
        for rule in rules {
            if left.is_empty() {
                break;
            }
            for (test, step) in &self.chains.branches(rule) {
                let test = self.walker.as_read(test.clone());
                let (asks, taken) = (&(path & &test), &(&left & &test));
                self.walker.visits += 1;
                (self.visit)(Visit { chain, rule: Some(rule), step, asks, reaching: &left, taken });
                if taken.is_empty() {
                    continue;
                }
                // Once conntrack has seen a packet, `notrack` does nothing to it.
                if self.hook.is_before_conntrack() && self.chains.stops_tracking(rule) {
                    self.walker.untracked = &self.walker.untracked | taken;
                }
                let called = step.target().map(|name| self.call(rule, name, asks, taken));
                let called = called.transpose()?.unwrap_or_default();
                let outcome = Outcome::of_step(step, taken.clone(), called);
                left = outcome.passed_on(&left);
                outcomes.push(outcome);
            }
        }
        Ok(Outcome::of_all(outcomes))
    }

    fn call(
        &mut self,
        caller: &'r C::Rule,
        name: &str,
        path: &Traffic,
        packets: &Traffic,
    ) -> Result<Outcome, (&'r C::Rule, BadCall)> {
        let outcome = match self.chains.called(caller, name) {
            None => Err(BadCall::Missing(name.into())),
            Some(_) if self.walker.visits > C::MOST_VISITS => Err(BadCall::Excessive),
            Some(rules) => self.calls.enter(name, rules, || self.chain(name, rules, path, packets)),
        };
        outcome.map_err(|bad| (caller, bad))?
    }
}

impl CallStack {
    /// Runs `body` with the chain of `rules` on the stack.
    pub fn enter<R, T>(
        &self,
        name: &str,
        rules: &[R],
        body: impl FnOnce() -> T,
    ) -> Result<T, BadCall> {
        let chain = rules.as_ptr().addr();
        if self.0.borrow().contains(&chain) {
            return Err(BadCall::Loop(name.into()));
        } else if self.0.borrow().len() >= DEEPEST {
            return Err(BadCall::Excessive);
        }
        self.0.borrow_mut().push(chain);
        let result = body();
        self.0.borrow_mut().pop();
        Ok(result)
    }
}

/// A base chain's place in the order in which packets meet them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    hook: usize,
    runs_at: i32,
    priority: i32,
}

impl Hook {
    const DNAT_PRIORITY: i32 = -100;
    const SNAT_PRIORITY: i32 = 100;

    /// `None` if packets in `direction` do not pass this hook.
    pub fn turn(&self, direction: Direction) -> Option<Turn> {
        let hook = Self::path(direction).iter().position(|number| *number == self.number)?;
        Some(Turn { hook, runs_at: self.runs_at(), priority: self.priority })
    }

    /// The kernel runs all NAT chains from one fixed place. Their own priorities only order them there.
    fn runs_at(&self) -> i32 {
        match self.number {
            _ if !self.is_nat() => self.priority,
            Self::PREROUTING | Self::OUTPUT => Self::DNAT_PRIORITY,
            _ => Self::SNAT_PRIORITY,
        }
    }

    /// Whether it comes before DNAT, or is a chain for that.
    pub fn sees_as_dialled(&self) -> bool {
        let is_first = [Self::PREROUTING, Self::OUTPUT].contains(&self.number);
        self.number == Self::INGRESS || (is_first && self.runs_at() <= Self::DNAT_PRIORITY)
    }

    /// Whether it is a filter chain that may see packets with the sender that NAT has given them.
    pub fn is_behind_snat(&self) -> bool {
        let is_last = [Self::INPUT, Self::POSTROUTING].contains(&self.number);
        is_last && !self.is_nat() && self.priority >= Self::SNAT_PRIORITY
    }

    /// Which of the packets that pass this hook are handed to its chain, in a table of `family`.
    pub(super) fn admits(&self, family: Option<Family>) -> Traffic {
        let mut packets = family.map_or(Traffic::EVERYTHING, Traffic::of_family);
        if !self.devices.is_empty() {
            packets = &packets & &Traffic::undecided(&self.devices);
        }
        match (self.is_nat(), self.number) {
            // The first DNAT is the only one.
            (true, Self::PREROUTING) => &packets.new_connections() - &Traffic::after_dnat(),
            (true, _) => packets.new_connections(),
            (false, _) => packets,
        }
    }
}
