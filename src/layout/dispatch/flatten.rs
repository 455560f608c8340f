//! From a tree back to one chain, with the rules in the order in which the kernel tries them.
//!
//! That is exact whatever has been edited by hand. A hand rule in a branch gains the tests of the
//! jumps that lead there. A branch that cannot be told so stays, as a hand-made chain.

use std::cell::OnceCell;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Dispatch, Held, is_long};
use crate::ruleset::names::{BRANCH_PREFIX, DISPATCH_COMMENT};
use crate::ruleset::order::holds_source_rules;
use crate::ruleset::{
    Cache, Chain, Evaluator, Expr, Name, Raw, Rule, Set, SetRef, Table, VERDICT_REGISTER, Verdict,
};
use crate::traffic::Traffic;

impl Dispatch {
    /// Takes the branches out of `table`, and puts their rules in the place of the jumps.
    pub fn take(table: &mut Table) -> Self {
        if !table.chains.iter().any(|chain| is_branch(chain) || is_long(chain)) {
            return Self::default();
        }
        let shared = used_twice(table);
        let can_be_inlined = |chain: &mut Chain| {
            is_branch(chain) && !shared.contains(&chain.name) && !chain.rules.iter().any(may_leave)
        };
        let branches = table.chains.extract_if(.., can_be_inlined);
        let mut branches = FxHashMap::from_iter(branches.map(|chain| (chain.name.clone(), chain)));

        let mut all = FxHashMap::default();
        for chain in table.chains.iter_mut().filter(|chain| holds_source_rules(chain)) {
            let trunk = chain.rules.clone();
            let mut walk = Walk {
                trunk: &chain.name,
                unvisited: &mut branches,
                visited: Vec::new(),
                rules: Vec::new(),
            };
            walk.through(&trunk, &mut Vec::new());
            let Walk { rules, visited, .. } = walk;
            chain.rules = rules;
            if !visited.is_empty() || is_long(chain) {
                let held = Held { logical: chain.rules.clone(), trunk, branches: visited };
                all.insert(chain.name.clone(), held);
            }
        }

        let mut unvisited = Vec::from_iter(branches.into_values());
        unvisited.sort_by(|a, b| a.name.cmp(&b.name));
        table.chains.extend(unvisited);
        give_up_branches(table);
        Self(Arc::new(all))
    }
}

/// The branch that `rule` jumps to, if it does no more than that. It need not be on record as ours,
/// since `nft` compiles a listing in its own way.
pub fn branch_of(rule: &Rule) -> Option<&str> {
    let branch = rule.target().filter(|it| it.starts_with(BRANCH_PREFIX))?;
    let [tests @ .., Expr::Verdict(Verdict::Jump(_))] = rule.exprs() else { return None };
    let is_ours =
        tests.iter().all(is_fixed_test) && rule.comment().as_deref() == Some(DISPATCH_COMMENT);
    is_ours.then_some(branch)
}

struct Walk<'a> {
    trunk: &'a str,
    unvisited: &'a mut FxHashMap<String, Chain>,
    visited: Vec<Chain>,
    rules: Vec<Rule>,
}

/// A jump that the walk has taken.
struct Turn {
    jump: Rule,
    packets: OnceCell<Traffic>,
}

impl Walk<'_> {
    fn through(&mut self, rules: &[Rule], path: &mut Vec<Turn>) {
        let is_our_path = path.iter().all(|turn| !turn.jump.is_by_hand());
        for rule in rules {
            // The rules of another trunk's branch are not meant for these packets, whoever added them.
            let own = branch_of(rule).filter(|name| trunk_of(name) == Some(self.trunk));
            if let Some(branch) = own.and_then(|name| self.unvisited.remove(name)) {
                path.push(Turn { jump: rule.clone(), packets: OnceCell::new() });
                self.through(&branch.rules, path);
                path.pop();
                self.visited.push(branch);
            } else if branch_of(rule).is_some() {
                let mut by_hand = confined(rule, path);
                by_hand.owner = None;
                self.rules.push(by_hand);
            } else if is_our_path && !rule.is_by_hand() {
                self.rules.push(rule.clone());
            } else {
                self.rules.push(confined(rule, path));
            }
        }
    }
}

/// `rule`, or else a hand rule that also has those tests of `path` which its own do not imply.
fn confined(rule: &Rule, path: &[Turn]) -> Rule {
    if path.is_empty() {
        return rule.clone();
    }
    let (mut matched, mut exprs) = (passing_tests_of(rule), rule.exprs().to_vec());
    for Turn { jump, packets } in path.iter().rev() {
        let packets = packets.get_or_init(|| passing_tests_of(jump));
        if !matched.is_within(packets) {
            matched = &matched & packets;
            exprs.splice(..0, jump.exprs().iter().filter(|expr| is_fixed_test(expr)).cloned());
        }
    }
    if exprs.len() == rule.exprs().len() {
        return rule.clone();
    }
    let mut narrowed = Rule::new(exprs, rule.userdata().into());
    narrowed.handle = rule.handle;
    narrowed
}

/// The most packets for which `rule` does anything, now or with other members in its sets.
fn passing_tests_of(rule: &Rule) -> Traffic {
    let is_test =
        |expr: &&Expr| is_fixed_test(expr) || matches!(expr, Expr::Lookup { into: None, .. });
    let tests = rule.exprs().iter().take_while(is_test).filter(|expr| is_fixed_test(expr));
    let tests = Rule::new(tests.cloned().collect(), Raw::default());
    Evaluator::new(&Table::default(), &Cache::default()).matching(&tests)
}

/// Whether it only looks at the packet.
fn is_fixed_test(expr: &Expr) -> bool {
    let is_inline = matches!(expr, Expr::Lookup { set: SetRef::Inline(_), into: None, .. });
    is_inline
        || matches!(
            expr,
            Expr::Load { .. } | Expr::Mask { .. } | Expr::Compare { .. } | Expr::Range { .. }
        )
}

/// Whether a packet may skip the rest of the rule's chain, and only of that.
fn may_leave(rule: &Rule) -> bool {
    rule.is_by_hand()
        && rule.exprs().iter().any(|expr| match expr {
            Expr::Verdict(verdict) => matches!(verdict, Verdict::Return | Verdict::Goto(_)),
            Expr::Lookup { into, .. } => *into == Some(VERDICT_REGISTER),
            _ => false,
        })
}

fn trunk_of(branch: &str) -> Option<&str> {
    Some(branch.strip_prefix(BRANCH_PREFIX)?.rsplit_once('_')?.0)
}

fn is_branch(chain: &Chain) -> bool {
    chain.hook.is_none() && chain.name.starts_with(BRANCH_PREFIX)
}

fn branches_among(names: impl Iterator<Item = Name>) -> impl Iterator<Item = String> {
    names.filter_map(|name| match name {
        Name::Chain(name) if name.starts_with(BRANCH_PREFIX) => Some(name),
        _ => None,
    })
}

fn used_twice(table: &Table) -> FxHashSet<String> {
    let by_rules = table.rules().flat_map(|(_, rule)| rule.references());
    let used = branches_among(by_rules.chain(table.sets.iter().flat_map(Set::references)));
    let mut once = FxHashSet::default();
    used.filter(|name| !once.insert(name.clone())).collect()
}

/// Of the branches that are still in `table`, those that a hand edit needs become hand-made. No
/// packet reaches the others, so they count as deleted.
fn give_up_branches(table: &mut Table) {
    if !table.chains.iter().any(is_branch) {
        return;
    }
    let edited = table.chains.iter().filter(|chain| {
        is_branch(chain) && (!chain.ours || chain.rules.iter().any(Rule::is_by_hand))
    });
    let mut pending =
        Vec::from_iter(branches_among(edited.map(Chain::as_name).chain(table.used_by_hand())));
    let (mut references, mut needed) = (table.references(), FxHashSet::default());
    while let Some(name) = pending.pop() {
        let used = references.remove(&Name::Chain(name.clone()));
        pending.extend(branches_among(used.into_iter().flatten()));
        needed.insert(name);
    }
    table.chains.retain(|chain| !is_branch(chain) || needed.contains(&chain.name));
    for chain in table.chains.iter_mut().filter(|chain| is_branch(chain)) {
        chain.ours = false;
        chain.rules.iter_mut().for_each(|rule| rule.owner = None);
    }
}
