//! The place of rules with a `limit` among the others.

use rustc_hash::FxHashSet;

use super::layout::frame_direction;
use crate::ruleset::{Chain, Expr, Rule, Table, Verdict};

/// Moves each rule with a limit behind those without one, so that traffic which those allow uses up
/// none of it. Says whether any moved.
///
/// No rule passes one that is or leads to a hand rule, because there the order may decide a verdict.
pub fn put_last(table: &mut Table) -> bool {
    let limiting = chains(table);
    if limiting.is_empty() {
        return false;
    }
    let edited =
        names(table.chains.iter().filter(|chain| chain.rules.iter().any(Rule::is_by_hand)));
    let mut has_moved = false;
    for chain in table.chains.iter_mut().filter(|chain| holds_source_rules(chain)) {
        for run in chain.rules.split_mut(|rule| rule.is_by_hand() || leads_to(rule, &edited)) {
            if !run.is_sorted_by_key(|rule| leads_to(rule, &limiting)) {
                run.sort_by_key(|rule| leads_to(rule, &limiting));
                has_moved = true;
            }
        }
    }
    has_moved
}

/// Whether `rule` jumps to one of `chains`.
pub fn leads_to(rule: &Rule, chains: &FxHashSet<String>) -> bool {
    rule.target().is_some_and(|target| chains.contains(target))
}

/// The names of the rules' own chains that accept within a limit, shared or for each sender.
pub fn chains(table: &Table) -> FxHashSet<String> {
    let is_limit = |expr: &Expr| match expr {
        Expr::SetUpdate(update) => update.exprs.iter().any(|expr| matches!(expr, Expr::Limit(_))),
        expr => matches!(expr, Expr::Limit(_)),
    };
    let limits = |rule: &Rule| {
        matches!(rule.exprs().last(), Some(Expr::Verdict(Verdict::Accept)))
            && rule.exprs().iter().any(is_limit)
    };
    let own = table.chains.iter().filter(|chain| frame_direction(&chain.name).is_none());
    names(own.filter(|chain| chain.rules.iter().any(limits)))
}

pub fn holds_source_rules(chain: &Chain) -> bool {
    chain.hook.is_none() && frame_direction(&chain.name).is_some()
}

fn names<'a>(chains: impl Iterator<Item = &'a Chain>) -> FxHashSet<String> {
    chains.map(|chain| chain.name.clone()).collect()
}
