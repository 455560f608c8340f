//! Where packets leave one base chain of a table that the kernel holds.

use super::walk::{BaseChain, Chains, Visit, Walker};
use super::{Evaluator, Step};
use crate::policy::{Action, Translation};
use crate::ruleset::{Chain, Expr, Rule};
use crate::traffic::Traffic;

/// Where some of the packets leave a base chain.
#[derive(Clone)]
pub struct Exit {
    pub traffic: Traffic,
    /// `None` if the rule changes a header other than by NAT, so that what follows cannot be told.
    pub action: Option<Action>,
    /// The NAT by which they leave.
    pub translation: Option<Translation>,
    pub chain: String,
    /// `None` for the chain's policy.
    pub rule: Option<Rule>,
}

/// A table as the walker reads it.
pub(super) struct Walkable<'e, 't> {
    pub evaluator: &'e Evaluator<'t>,
    /// The expressions past which packets are not followed.
    pub is_opaque: fn(&Expr) -> bool,
}

impl Exit {
    /// Whether the packets leave by NAT of any kind.
    pub fn is_translated(&self) -> bool {
        self.translation.is_some()
    }

    /// The DNAT or the redirect by which they leave.
    pub fn diversion(&self) -> Option<Translation> {
        self.translation.filter(|translation| translation.kind.rewrites_destination())
    }
}

impl Evaluator<'_> {
    /// Where `packets` leave the base chain `chain`.
    pub fn exits(&self, chain: &Chain, packets: &Traffic) -> Vec<Exit> {
        let table = Walkable { evaluator: self, is_opaque: Expr::rewrites_packet };
        table.exits(&mut Walker::default(), chain, packets)
    }
}

impl Walkable<'_, '_> {
    pub fn exits(&self, walker: &mut Walker, chain: &Chain, packets: &Traffic) -> Vec<Exit> {
        let Some(hook) = self.evaluator.active_hook(chain) else { return Vec::new() };
        let packets = packets & &self.evaluator.passing(chain);
        let policy = if chain.drops_by_policy { Action::Deny } else { Action::Allow };
        let family = self.evaluator.family();
        let base = BaseChain { name: &chain.name, hook, family, rules: &chain.rules, policy };
        let mut exits = Vec::new();
        let walked = walker.walk(self, &base, &packets, |visit| exits.extend(self.exit(visit)));
        // The kernel refuses bad calls, but a table that was merged or read from disk may hold one.
        if let Err((rule, _)) = walked {
            exits.push(Exit {
                traffic: exits.iter().fold(packets, |rest, exit| &rest - &exit.traffic),
                action: None,
                translation: None,
                chain: chain.name.clone(),
                rule: Some(rule.clone()),
            });
        }
        exits
    }

    fn exit(&self, visit: Visit<'_, '_, Rule>) -> Option<Exit> {
        let action = visit.step.action().filter(|_| !visit.taken.is_empty())?;
        let translation = visit.step.translation().copied();
        let is_changed = visit.rule.is_some_and(|rule| self.ends_walk(rule));
        Some(Exit {
            traffic: visit.taken.clone(),
            action: (!is_changed).then_some(action),
            translation,
            chain: visit.chain.into(),
            rule: visit.rule.cloned(),
        })
    }

    fn ends_walk(&self, rule: &Rule) -> bool {
        rule.exprs().iter().any(self.is_opaque)
    }
}

impl<'r, 'e: 'r> Chains<'r> for Walkable<'e, '_> {
    type Rule = Rule;

    fn branches(&self, rule: &Rule) -> Vec<(Traffic, Step)> {
        if !self.ends_walk(rule) {
            return self.evaluator.branches(rule);
        }
        let step = rule.translation().copied().map_or(Step::Decide(Action::Allow), Step::Translate);
        vec![(self.evaluator.matching(rule), step)]
    }

    fn stops_tracking(&self, rule: &Rule) -> bool {
        rule.exprs().iter().any(Expr::stops_tracking)
    }

    fn called(&self, caller: &'r Rule, name: &str) -> Option<&'r [Rule]> {
        let chain = caller.anonymous_chain(name).or(self.evaluator.chains.get(name).copied());
        chain.map(|chain| &chain.rules[..])
    }
}
