//! A long chain of rules as a tree of short ones, so that a packet meets few rules at any size.
//!
//! Each rule stands once, behind jumps that every packet which it matches takes. Two rules change
//! places only if no packet matches both, or if they do the same to it.

mod axis;
mod flatten;
mod tree;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::policy::Action;
use crate::ruleset::names::{BRANCH_PREFIX, DISPATCH_COMMENT, plain_chain};
use crate::ruleset::order::{HandEdits, holds_source_rules, limiting_chains};
use crate::ruleset::{Chain, Digest, Expr, Owner, Role, Rule, Table, Unit, Verdict};
use tree::{Effect, Entry, Node};

/// Up to this many rules in a row stay a plain chain.
const MOST_PLAIN: usize = 200;

/// How the kernel holds each long or dispatched chain of source rules, by that chain's name.
#[derive(Clone, Default)]
pub struct Dispatch(Arc<FxHashMap<String, Held>>);

struct Held {
    logical: Vec<Rule>,
    /// What stands in the chain itself.
    trunk: Vec<Rule>,
    branches: Vec<Chain>,
}

impl Dispatch {
    /// Lays out the long chains of `table`. One whose rules are the kernel's stays as it is there,
    /// unless it is plain and the layout `is_renewed`.
    pub fn spread(&self, table: &mut Table, is_renewed: bool) {
        for at in 0..table.chains.len() {
            let chain = &table.chains[at];
            let held = self.0.get(&chain.name);
            let is_dispatched = held.is_some_and(|held| !held.branches.is_empty());
            let (trunk, branches) = match held {
                Some(held) if held.has(&chain.rules) && (is_dispatched || !is_renewed) => {
                    (held.trunk.clone(), held.branches.clone())
                }
                _ if is_dispatched || is_long(chain) => Builder::new(table, chain, held).build(),
                _ => continue,
            };
            table.chains[at].rules = trunk;
            table.chains.extend(branches);
        }
    }
}

fn is_long(chain: &Chain) -> bool {
    chain.rules.len() > MOST_PLAIN && holds_source_rules(chain)
}

impl Held {
    fn has(&self, rules: &[Rule]) -> bool {
        Rule::are_the_same(&self.logical, rules)
            && self.logical.iter().zip(rules).all(|(held, rule)| held.owner == rule.owner)
    }
}

/// Makes the trunk and the branches of one chain.
struct Builder<'a> {
    table: &'a Table,
    chain: &'a Chain,
    /// The kernel's jumps, by the chain that they stand in. One that is kept has its handle.
    jumps: FxHashMap<(&'a str, Digest), &'a Rule>,
    taken_names: FxHashSet<String>,
    owner: Owner,
    branches: Vec<Chain>,
}

impl<'a> Builder<'a> {
    fn new(table: &'a Table, chain: &'a Chain, held: Option<&'a Held>) -> Self {
        let lists = held.into_iter().flat_map(|held| {
            let branches = held.branches.iter().map(|branch| (&*branch.name, &branch.rules));
            branches.chain([(&*chain.name, &held.trunk)])
        });
        let jumps = lists.flat_map(|(name, rules)| {
            let jumps = rules.iter().filter(|rule| flatten::branch_of(rule).is_some());
            jumps.map(move |jump| ((name, jump.fingerprint()), jump))
        });
        let names = table.chains.iter().map(|chain| &chain.name);
        Self {
            table,
            chain,
            jumps: jumps.collect(),
            taken_names: names.filter(|name| name.starts_with(BRANCH_PREFIX)).cloned().collect(),
            owner: owner(),
            branches: Vec::new(),
        }
    }

    /// No rule passes a hand edit, and those with a limit stay behind the others.
    fn build(mut self) -> (Vec<Rule>, Vec<Chain>) {
        let (hand_edits, limiting) = (HandEdits::of(self.table), limiting_chains(self.table));
        let logs = |chain: &&Chain| chain.rules.iter().flat_map(Rule::exprs).any(Expr::logs);
        let own_chains = self.table.chains.iter().filter(|chain| !holds_source_rules(chain));
        let logging = FxHashSet::from_iter(own_chains.filter(logs).map(|chain| &*chain.name));
        let is_limited = |rule: &Rule| rule.target().is_some_and(|it| limiting.contains(it));
        let effect = |rule: &Rule| match (rule.exprs().last(), rule.target(), rule.unit()) {
            (Some(Expr::Verdict(Verdict::Accept)), ..) => Effect::Decides(Action::Allow),
            (Some(Expr::Verdict(Verdict::Drop)), ..) => Effect::Decides(Action::Deny),
            (Some(Expr::Reject { .. }), ..) => Effect::Decides(Action::Reject),
            (_, Some(own), Some(unit)) if !logging.contains(own) && !is_limited(rule) => {
                Effect::Decides(unit.action)
            }
            _ => Effect::Remembers,
        };

        let (chain, mut nodes) = (self.chain, Vec::new());
        let kind = |rule: &Rule| (hand_edits.include(rule), is_limited(rule));
        for run in chain.rules.chunk_by(|a, b| kind(a) == kind(b)) {
            if hand_edits.include(&run[0]) {
                nodes.extend(run.iter().map(Node::Rule));
                continue;
            }
            let mut run =
                Vec::from_iter(run.iter().map(|rule| Entry { rule, effect: effect(rule) }));
            // A removal leaves the rules in the order of the old tree, which other hosts never had.
            if run.iter().all(|entry| entry.effect.commutes_with(run[0].effect)) {
                run.sort_by_key(|entry| entry.rule.unit().map(|unit| &unit.name));
            }
            match run.len() > MOST_PLAIN {
                true => nodes.extend(tree::arrange(run)),
                false => nodes.extend(run.iter().map(|entry| Node::Rule(entry.rule))),
            }
        }
        (self.rules(&chain.name, nodes), self.branches)
    }

    /// The rules of the chain called `name`, whose branches are added on the way.
    fn rules(&mut self, name: &str, nodes: Vec<Node<'_>>) -> Vec<Rule> {
        let rule = |node| {
            let branch = match node {
                Node::Rule(rule) => return rule.clone(),
                Node::Branch(branch) => branch,
            };
            let target = self.free_name(branch.key);
            let exprs = [branch.cell.tests(), vec![Expr::jump(&target)]].concat();
            let rules = self.rules(&target, branch.nodes);
            self.branches.push(Chain { rules, ..plain_chain(target) });

            let mut jump = Rule::commented(exprs, DISPATCH_COMMENT);
            jump.handle = self.jumps.get(&(name, jump.fingerprint())).and_then(|held| held.handle);
            jump.owner = Some(self.owner.clone());
            jump
        };
        nodes.into_iter().map(rule).collect()
    }

    /// Two trees of one chain can have a branch for the same packets.
    fn free_name(&mut self, mut key: Digest) -> String {
        loop {
            let name = format!("{BRANCH_PREFIX}{}_{key:.10}", self.chain.name);
            if self.taken_names.insert(name.clone()) {
                return name;
            }
            key = Digest::of([key]);
        }
    }
}

/// The name and the version are stored with the jumps, so they never change.
fn owner() -> Owner {
    let unit = Unit {
        role: Role::Frame,
        name: DISPATCH_COMMENT.into(),
        version: Digest::of([DISPATCH_COMMENT]),
        action: Action::Allow,
        summary: "go on to the rules for these packets".into(),
    };
    Owner { unit: Arc::new(unit), slot: 0 }
}

#[cfg(test)]
mod tests;
