//! Telling the agent's rules from everyone else's. The kernel does not record who added what.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::pins::guard_owner;
use crate::layout;
use crate::policy::Action;
use crate::ruleset::guard::SUPPORT_COMMENT;
use crate::ruleset::names::{PIN_COMMENT, source_set_name};
use crate::ruleset::{
    Chain, Digest, Element, Owner, Role, Rule, Ruleset, Set, Table, Unit, by_name, pair,
};
use crate::text::count;

/// Marks in `live` what was ours in `seen`.
pub fn recall(live: &mut Table, seen: &Table) {
    let (seen_chains, seen_sets) =
        (by_name(&seen.chains, |chain| &chain.name), by_name(&seen.sets, |set| &set.name));
    for chain in &mut live.chains {
        if let Some(before) = seen_chains.get(&*chain.name) {
            chain.ours = before.ours;
            take_owners(chain, &before.rules);
        }
    }
    for set in &mut live.sets {
        if let Some(before) =
            seen_sets.get(&*set.name).filter(|before| before.ours && set.can_stand_for(before))
        {
            set.ours = true;
            recall_members(set, before);
        }
    }
}

/// Marks as ours whatever is exactly what `desired` asks for, whoever put it there.
pub fn claim(live: &mut Table, desired: &Table) {
    if live.is_all_ours() {
        return;
    }
    layout::recognise_parts(live, desired);
    let desired = layout::down_like(desired, live);

    let (chains, sets) =
        (by_name(&desired.chains, |chain| &chain.name), by_name(&desired.sets, |set| &set.name));
    for chain in &mut live.chains {
        let Some(wanted) = chains.get(&*chain.name) else { continue };
        chain.ours = true;
        if chain.rules.iter().any(Rule::is_by_hand) {
            let absent: Vec<_> = absent(&wanted.rules, &chain.rules).cloned().collect();
            take_owners(chain, &absent);
        }
    }
    for set in &mut live.sets {
        if let Some(wanted) = sets.get(&*set.name).filter(|wanted| set.can_stand_for(wanted)) {
            set.ours = true;
            if set.elements.iter().any(|element| !element.ours) {
                let members = wanted.spans();
                mark_members(set, |element| {
                    element.span().is_some_and(|span| span.without(&members).is_empty())
                });
            }
        }
    }
}

/// With no record to go by, a rule that says it is a pin is treated as one, so that it stays first.
pub fn presume_pins(live: &mut Ruleset) {
    let rules = live.tables.iter_mut().flat_map(Table::rules_mut);
    for rule in rules.filter(|rule| rule.is_by_hand()) {
        if let Some(name) =
            rule.comment().as_deref().and_then(|comment| comment.strip_prefix(PIN_COMMENT))
        {
            let (name, version) =
                (name.escape_debug().to_string(), Digest::of([PIN_COMMENT, name]));
            let unit = Unit {
                role: Role::Pin,
                name,
                version,
                action: Action::Allow,
                summary: "pin found in the kernel".into(),
            };
            rule.owner = Some(Owner { unit: Arc::new(unit), slot: 0 });
        } else if rule.comment().as_deref() == Some(SUPPORT_COMMENT) {
            rule.owner = Some(guard_owner());
        }
    }
}

/// The rules of `wanted` that `present` lacks, as parts of the same unit.
pub fn absent<'a>(
    wanted: &'a [Rule],
    present: &[Rule],
) -> impl Iterator<Item = &'a Rule> + use<'a> {
    let key = |rule: &Rule| Some((rule.unit()?.version, rule.fingerprint()));
    let present: FxHashSet<_> = present.iter().filter_map(key).collect();
    wanted.iter().filter(move |rule| key(rule).is_some_and(|key| !present.contains(&key)))
}

/// Gives each unowned rule the owner of its twin in `known`, unless it stands in the wrong place.
fn take_owners(chain: &mut Chain, known: &[Rule]) {
    if Rule::are_the_same(&chain.rules, known) {
        for (rule, twin) in chain.rules.iter_mut().zip(known).filter(|(rule, _)| rule.is_by_hand())
        {
            rule.owner = twin.owner.clone();
        }
        return;
    }
    let unowned: Vec<_> = chain.rules.iter().filter(|rule| rule.is_by_hand()).cloned().collect();
    let mut twins = pair(&unowned, known).into_iter().map(|at| at.map(|at| &known[at]));
    let mut moved = Vec::new();
    for (at, rule) in chain.rules.iter_mut().enumerate().filter(|(_, rule)| rule.is_by_hand()) {
        match twins.next().flatten() {
            Some(twin) if twin.handle == rule.handle => rule.owner = twin.owner.clone(),
            Some(twin) => moved.extend(twin.owner.clone().map(|owner| (at, owner))),
            None => {}
        }
    }
    for (at, owner) in moved {
        // A rule in slot 0 may stand anywhere: it is a pin, which is moved to the front later, or a
        // source rule, whose order is free.
        let slot = |rule: &Rule| rule.slot().filter(|slot| *slot > 0);
        let in_order = owner.slot == 0
            || (chain.rules[..at].iter().filter_map(slot).all(|earlier| earlier <= owner.slot)
                && chain.rules[at..].iter().filter_map(slot).all(|later| later >= owner.slot));
        chain.rules[at].owner = in_order.then_some(owner);
    }
}

fn recall_members(set: &mut Set, before: &Set) {
    let is_same = |(now, then): (&Element, &Element)| {
        now.span() == then.span() && now.attrs() == then.attrs()
    };
    let is_unchanged = Arc::ptr_eq(&set.elements, &before.elements)
        || (set.elements.len() == before.elements.len()
            && set.elements.iter().zip(before.elements.iter()).all(is_same));
    if is_unchanged {
        set.elements = before.elements.clone();
    } else {
        mark_members(set, |element| before.element(element.span()).is_some_and(|known| known.ours));
    }
}

fn mark_members(set: &mut Set, is_ours: impl Fn(&Element) -> bool) {
    for element in Arc::make_mut(&mut set.elements) {
        element.ours = element.ours || is_ours(element);
    }
}

/// Describes what was ours in `seen`, and has gone from `live`.
pub fn losses(live: &Table, seen: &Table) -> Vec<String> {
    let mut lost = lost_rules(live, seen);
    if !lost.is_empty() {
        // With a jump, all the rules behind it are lost.
        lost = lost_rules(&layout::flattened(live), &layout::flattened(seen));
    }
    let sets = by_name(&live.sets, |set| &set.name);
    let mut members: BTreeMap<&str, usize> = BTreeMap::new();
    for before in seen.address_sets() {
        let now = sets.get(&*before.name);
        if now.is_some_and(|now| Arc::ptr_eq(&now.elements, &before.elements)) {
            continue;
        }
        let remains =
            |element: &Element| now.is_some_and(|set| set.element(element.span()).is_some());
        *members.entry(source_set_name(&before.name)).or_default() +=
            before.elements.iter().filter(|element| element.ours && !remains(element)).count();
    }
    let members = members.into_iter().filter(|(_, gone)| *gone > 0);
    lost.extend(members.map(|(set, gone)| format!("{} of set {set}", count(gone, "member"))));
    lost
}

fn lost_rules(live: &Table, seen: &Table) -> Vec<String> {
    let chains = by_name(&live.chains, |chain| &chain.name);
    let now = |before: &Chain| chains.get(&*before.name).map_or(&[][..], |chain| &chain.rules);
    let edited =
        seen.chains.iter().filter(|before| !Rule::are_the_same(&before.rules, now(before)));
    let units = edited.flat_map(|before| absent(&before.rules, now(before))).filter_map(Rule::unit);
    let names = units.filter(|unit| unit.role != Role::Counting).map(|unit| unit.name.clone());
    BTreeSet::from_iter(names).into_iter().collect()
}
