//! A saved table, together with what the live one has gained since.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ruleset::{
    Cache, Chain, Element, Evaluator, Expr, Name, Object, Rule, Set, Table, by_name, pair,
};
use crate::traffic::{Field, Span, Traffic};

/// `saved`, plus each rule of `live` that it lacks and that `keep` accepts.
///
/// Chains, sets, objects and hand-added members come along too, needed or not.
pub fn overlay(saved: &Table, live: &Table, keep: impl Fn(&Rule) -> bool) -> Table {
    let cache = Cache::default();
    let tables = [saved, live].map(|table| (table, ignoring_members(table, &cache)));
    let mut merged = Table { flags: live.flags & !Table::DORMANT, ..saved.clone() };

    let saved_chains = by_name(&saved.chains, |chain| &chain.name);
    let live_chains = by_name(&live.chains, |chain| &chain.name);

    merged.chains.extend(
        live.chains
            .iter()
            .filter(|chain| !saved_chains.contains_key(&*chain.name))
            .map(Chain::emptied),
    );
    for chain in &mut merged.chains {
        chain.rules.iter_mut().for_each(|rule| rule.handle = None);
        if let Some(live) = live_chains.get(&*chain.name) {
            chain.rules = overlay_rules(&chain.rules, &live.rules, &keep, &tables);
        }
    }

    overlay_sets(&mut merged, live);
    let is_saved = |new: &&Object| {
        saved.objects.iter().any(|old| (old.kind, &old.name) == (new.kind, &new.name))
    };
    merged.objects.extend(live.objects.iter().filter(|object| !is_saved(object)).cloned());
    merged
}

fn overlay_sets(merged: &mut Table, live: &Table) {
    let saved: FxHashMap<_, _> = merged.sets.iter().map(|set| set.name.clone()).zip(0..).collect();
    for live in &live.sets {
        match saved.get(&live.name).map(|at: &usize| &mut merged.sets[*at]) {
            None => merged.sets.push(live.clone()),
            Some(set) if !set.can_stand_for(live) => {}
            Some(set) if live.can_fill_up() => set.elements = live.elements.clone(),
            Some(set) => set.absorb(live.elements.iter().filter(|element| !element.ours)),
        }
    }
}

/// Each extra rule goes after the rule that it follows now.
fn overlay_rules(
    saved: &[Rule],
    live: &[Rule],
    keep: impl Fn(&Rule) -> bool,
    tables: &[(&Table, Evaluator<'_>); 2],
) -> Vec<Rule> {
    let mut twins = pair(live, saved);
    let mut rules: Vec<Vec<Rule>> =
        std::iter::once(Vec::new()).chain(saved.iter().map(|rule| vec![rule.clone()])).collect();
    for (rule, at) in live.iter().zip(&twins) {
        // The live twin is taken for its handle and counters, so that the kernel keeps the rule.
        if let Some(at) = *at {
            rules[at + 1][0] = rule.clone();
            rules[at + 1][0].owner = saved[at].owner.clone();
        }
    }
    pair_reloaded(&mut twins, saved, live, tables);

    // A hand rule may stand between the copies of a saved rule, so those ahead of it keep their place.
    let is_saved_in_part =
        |rule: &Rule| rule.is_partial && saved.iter().any(|saved| saved.owner == rule.owner);
    let mut after = 0;
    for (rule, twin) in live.iter().zip(twins) {
        match twin {
            Some(at) => after = at + 1,
            None if keep(rule) || is_saved_in_part(rule) => rules[after].push(rule.clone()),
            None => {}
        }
    }
    rules.concat()
}

/// Pairs the rules that `nft -f` has loaded from a listing of ours. It compiles them in its own way,
/// so they are recognised by their comment and their effect rather than by their fingerprint.
fn pair_reloaded(
    twins: &mut [Option<usize>],
    saved: &[Rule],
    live: &[Rule],
    [saved_table, live_table]: &[(&Table, Evaluator<'_>); 2],
) {
    let meaning = |(table, evaluator): &(&Table, Evaluator<'_>), rule: &Rule| {
        let verdict = rule.exprs().last().map(|last| match last {
            Expr::Verdict(verdict) => Ok(discriminant(verdict)),
            other => Err(discriminant(other)),
        });
        let named = rule.references().into_iter().map(|name| match name {
            Name::Set(set) => Name::Set(table.set(&set).map_or(&*set, Set::origin).into()),
            other => other,
        });
        (
            rule.userdata().to_vec(),
            Vec::from_iter(named),
            verdict,
            rule.translation().copied(),
            // Only in a rule of our own does the evaluator name these fields.
            evaluator
                .matching(rule)
                .possibly()
                .for_any(&Field::CIRCUMSTANCES)
                .for_any(&[Field::DIRECTION]),
        )
    };
    let may_be_reloaded = |rule: &Rule| rule.is_by_hand() || rule.is_partial;
    if twins.iter().zip(live).all(|(twin, rule)| twin.is_some() || !may_be_reloaded(rule)) {
        return;
    }
    let taken: FxHashSet<_> = twins.iter().flatten().copied().collect();
    let mut free: FxHashMap<_, VecDeque<usize>> = FxHashMap::default();
    for (at, rule) in
        saved.iter().enumerate().filter(|(at, rule)| rule.is_compiled_here() && !taken.contains(at))
    {
        free.entry(meaning(saved_table, rule)).or_default().push_back(at);
    }
    let unpaired = twins.iter_mut().zip(live).filter(|(twin, _)| twin.is_none());
    let mut paired = FxHashMap::default();
    for (twin, rule) in unpaired.filter(|(_, rule)| may_be_reloaded(rule)) {
        let meaning = meaning(live_table, rule);
        *twin = free.get_mut(&meaning).and_then(VecDeque::pop_front);
        // A listing has a rule of ours once for each alias of its set. They all stand for that rule.
        if meaning.1 != rule.references() {
            *twin = twin.or(paired.get(&meaning).copied());
            paired.extend(twin.filter(|at| !saved[*at].is_by_hand()).map(|at| (meaning, at)));
        }
    }
}

fn ignoring_members<'t>(table: &'t Table, cache: &'t Cache) -> Evaluator<'t> {
    let everyone = Arc::new(vec![Element::member(Span::all(16))]);
    let assume = |set: &Set| (set.name.clone(), vec![(everyone.clone(), Traffic::EVERYTHING)]);
    Evaluator::assuming(table, cache, table.sets.iter().map(assume).collect())
}
