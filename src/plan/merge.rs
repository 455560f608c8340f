//! A saved table, together with what the live one has gained since.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::ownership::pair;
use crate::ruleset::{Cache, Chain, Element, Evaluator, Expr, Rule, Set, Table, by_name, wire};
use crate::ruleset::{Name, Parts, whole_name};
use crate::traffic::{Span, Traffic};

/// `saved`, plus each rule of `live` that it lacks and that `keep` accepts.
///
/// Chains, sets, objects and hand-added members come along too, needed or not.
pub fn overlay(saved: &Table, live: &Table, keep: impl Fn(&Rule) -> bool) -> Table {
    let cache = Cache::default();
    let evaluators = [saved, live].map(|table| ignoring_members(table, &cache));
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
            chain.rules = overlay_rules(&chain.rules, &live.rules, &keep, &evaluators);
        }
    }

    overlay_sets(&mut merged, saved, live);
    let is_saved = |new: &&crate::ruleset::Object| {
        saved.objects.iter().any(|old| (old.kind, &old.name) == (new.kind, &new.name))
    };
    merged.objects.extend(live.objects.iter().filter(|object| !is_saved(object)).cloned());
    merged
}

/// A large set may be in other parts on the two sides. The saved parts take in the live members.
fn overlay_sets(merged: &mut Table, saved: &Table, live: &Table) {
    let parts = Parts::of(saved);
    let saved_sets = by_name(&saved.sets, |set| &set.name);
    let wholes: FxHashSet<_> = saved.address_sets().map(Set::whole_name).collect();
    // In a table that was lost, nothing is known to be ours.
    let is_unmarked = live.sets.iter().all(|set| !set.ours);
    let is_recut = |set: &Set| (set.ours || is_unmarked) && wholes.contains(set.whole_name());

    let mut by_whole: FxHashMap<&str, Vec<&Set>> = FxHashMap::default();
    let has_extras =
        |set: &&Set| set.can_fill_up() || set.elements.iter().any(|member| !member.ours);
    for set in live.sets.iter().filter(has_extras) {
        by_whole
            .entry(if is_recut(set) { set.whole_name() } else { &set.name })
            .or_default()
            .push(set);
    }
    for set in &mut merged.sets {
        let key = if set.ours { set.whole_name() } else { &set.name }.to_owned();
        for live in by_whole.get(&*key).into_iter().flatten() {
            overlay_elements(set, live, if set.ours { parts.range(set) } else { Span::all(16) });
        }
    }

    let used: FxHashSet<_> = merged.rules().flat_map(|(_, rule)| rule.references()).collect();
    for set in live.sets.iter().filter(|set| !saved_sets.contains_key(&*set.name)) {
        if !is_recut(set) {
            merged.sets.push(set.clone());
        } else if used.contains(&Name::Set(set.name.clone())) {
            // Only a hand rule can still be using it, and it is no part of the saved set.
            merged.sets.push(Set { ours: false, ..set.clone() });
        }
    }
}

/// Each extra rule goes after the rule that it follows now.
fn overlay_rules(
    saved: &[Rule],
    live: &[Rule],
    keep: impl Fn(&Rule) -> bool,
    evaluators: &[Evaluator<'_>; 2],
) -> Vec<Rule> {
    let mut twins = pair(live, saved);
    let mut rules: Vec<Vec<Rule>> =
        std::iter::once(Vec::new()).chain(saved.iter().map(|rule| vec![rule.clone()])).collect();
    for (rule, at) in live.iter().zip(&twins) {
        // The live twin has the handle and the counters that keep it in place.
        if let Some(at) = *at {
            rules[at + 1][0] = rule.clone();
            rules[at + 1][0].owner = saved[at].owner.clone();
        }
    }
    pair_reloaded(&mut twins, saved, live, evaluators);

    let mut after = 0;
    for (rule, twin) in live.iter().zip(twins) {
        match twin {
            Some(at) => after = at + 1,
            None if keep(rule) => rules[after].push(rule.clone()),
            None => {}
        }
    }
    rules.concat()
}

/// `nft -f` compiles a listing of our rules in its own way, so they are known by what they say.
fn pair_reloaded(
    twins: &mut [Option<usize>],
    saved: &[Rule],
    live: &[Rule],
    [saved_evaluator, live_evaluator]: &[Evaluator<'_>; 2],
) {
    let meaning = |evaluator: &Evaluator<'_>, rule: &Rule| {
        let verdict = rule.exprs().last().map(|last| match last {
            Expr::Verdict(verdict) => Ok(discriminant(verdict)),
            other => Err(discriminant(other)),
        });
        let named = rule.references().into_iter().map(|name| match name {
            Name::Set(set) => Name::Set(whole_name(&set).into()),
            other => other,
        });
        (
            rule.userdata().to_vec(),
            Vec::from_iter(named),
            verdict,
            evaluator.matching(rule).possibly(),
        )
    };
    if twins.iter().zip(live).all(|(twin, rule)| twin.is_some() || !rule.is_by_hand()) {
        return;
    }
    let taken: FxHashSet<_> = twins.iter().flatten().copied().collect();
    let mut free: FxHashMap<_, VecDeque<usize>> = FxHashMap::default();
    for (at, rule) in
        saved.iter().enumerate().filter(|(at, rule)| rule.is_compiled_here() && !taken.contains(at))
    {
        free.entry(meaning(saved_evaluator, rule)).or_default().push_back(at);
    }
    for (twin, rule) in
        twins.iter_mut().zip(live).filter(|(twin, rule)| twin.is_none() && rule.is_by_hand())
    {
        *twin = free.get_mut(&meaning(live_evaluator, rule)).and_then(VecDeque::pop_front);
    }
}

fn ignoring_members<'t>(table: &'t Table, cache: &'t Cache) -> Evaluator<'t> {
    let everyone = Arc::new(vec![Element::member(Span::all(16))]);
    let assume = |set: &Set| (set.name.clone(), vec![(everyone.clone(), Traffic::EVERYTHING)]);
    Evaluator::assuming(table, cache, table.sets.iter().map(assume).collect())
}

/// Adds what `live` has within `range` that is not ours.
fn overlay_elements(set: &mut Set, live: &Set, range: Span) {
    if !set.can_stand_for(live) {
        return;
    }
    if live.can_fill_up() {
        return set.elements = live.elements.clone();
    }
    let covered = set.spans();
    let unkeyed: FxHashSet<_> = set
        .elements
        .iter()
        .filter(|saved| saved.span().is_none())
        .map(wire::element_settings)
        .collect();
    let extra = live.elements.iter().filter(|element| !element.ours).flat_map(|element| {
        match element.span() {
            Some(span) => {
                let missing =
                    span.within(range).into_iter().flat_map(|span| span.without(&covered));
                missing.map(|part| element.narrowed(part)).collect()
            }
            None => Vec::from_iter(
                (!unkeyed.contains(&wire::element_settings(element))).then(|| element.clone()),
            ),
        }
    });
    let extra: Vec<_> = extra.collect();
    if !extra.is_empty() {
        let elements = Arc::make_mut(&mut set.elements);
        elements.extend(extra);
        elements.sort_by_key(|element| (element.span().is_none(), element.span()));
    }
}
