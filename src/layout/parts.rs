//! A large set as several kernel sets, because the kernel takes quadratic time to list one.
//!
//! Each part is named after the first address that it covers, and reaches up to the next part.
//! Cutting changes no verdict and no unit's version, so it needs no plan. In the logical ruleset,
//! a part's name lives on as an [`Alias`] of the whole set, because hand rules may use that name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::copies::Replacements;
use crate::ruleset::names::{parse_part_name, part_name};
use crate::ruleset::{Alias, Element, Name, Set, Table};
use crate::traffic::Span;

/// A set with more members than this is cut into parts of at most half as many.
const LARGEST: usize = 32_768;

/// The kernel's parts, by the name of the whole set and by their first address.
#[derive(Clone, Default)]
pub struct Parts(BTreeMap<String, BTreeMap<u128, Part>>);

#[derive(Clone)]
struct Part {
    set: Set,
    is_used_by_hand: bool,
}

/// Marks as ours the sets that are named as parts of a set of `logical`, unless the whole is ours.
pub fn recognise_parts(kernel: &mut Table, logical: &Table) {
    let ours: FxHashSet<_> = kernel.address_sets().map(|set| set.name.clone()).collect();
    for set in &mut kernel.sets {
        let whole = parse_part_name(set).filter(|(whole, _)| !ours.contains(*whole));
        let whole = whole.and_then(|(whole, _)| logical.set(whole));
        set.ours |= whole.is_some_and(|whole| whole.ours && set.can_stand_for(whole));
    }
}

impl Parts {
    pub fn of(kernel: &Table) -> Self {
        let mut parts = Self::default();
        let found = kernel.address_sets().filter_map(|set| Some((set, parse_part_name(set)?)));
        let by_hand = kernel.used_by_hand();
        for (set, (whole, first)) in found {
            let is_used_by_hand = by_hand.contains(&set.as_name());
            let part = Part { set: set.clone(), is_used_by_hand };
            parts.0.entry(whole.into()).or_default().insert(first, part);
        }
        parts
    }

    /// These parts with the cuts of `other` too, except where that would narrow a hand rule.
    pub fn cut_further_like(&self, other: &Self) -> Self {
        let mut both = self.clone();
        for (whole, others) in &other.0 {
            for (first, part) in others {
                let around = self.0.get(whole).and_then(|own| own.range(..=first).next_back());
                if around.is_none_or(|(start, own)| start == first || !own.is_used_by_hand) {
                    both.0.entry(whole.clone()).or_default().insert(*first, part.clone());
                }
            }
        }
        both
    }

    /// Turns the parts in `table` into aliases of whole sets. If a hand-made set has taken the whole
    /// set's name they stay as they are, and the planner reports that set as being in the way.
    pub fn join(&self, table: &mut Table, expected: Option<&Table>) {
        for (name, parts) in &self.0 {
            let is_part = |set: &Set| parts.values().any(|part| part.set.name == set.name);
            let at = table.sets.iter().position(is_part).filter(|_| table.set(name).is_none());
            let Some(at) = at else { continue };
            let (mut pieces, mut aliases) = (Vec::new(), Vec::new());
            for (range, Part { set, .. }) in ranges(parts.keys()).zip(parts.values()) {
                let (inside, outside) = sort_out(&set.elements, range);
                let alias = Some(Alias { of: name.clone(), range });
                pieces.push((range, inside));
                aliases.push(Set { alias, elements: Arc::new(outside), ..set.clone() });
            }
            let expected = expected.and_then(|table| table.set(name)).map(|set| &set.elements);
            let elements = match expected.filter(|members| add_up_to(&pieces, members)) {
                Some(members) => members.clone(),
                None => Arc::new(Vec::from_iter(pieces.iter().map(|piece| piece.1)).concat()),
            };
            let whole = Set { name: name.clone(), elements, ..table.sets[at].clone() };
            table.sets.retain(|set| !is_part(set));
            table.sets.splice(at..at, std::iter::once(whole).chain(aliases));
        }
    }

    /// Replaces the whole sets in `table`, and their aliases, by parts. Gives the parts' names.
    pub fn split(&self, table: &mut Table, cuts_large_sets: bool) -> Replacements {
        let mut replacements = Replacements::default();
        let affected = table.address_sets().filter(|set| {
            let is_too_large = cuts_large_sets && set.elements.len() > LARGEST;
            is_too_large || set.alias.is_some() || self.0.contains_key(&set.name)
        });
        for name in BTreeSet::from_iter(affected.map(|set| set.origin().to_owned())) {
            let Some(mut whole) = table.set(&name).cloned() else { continue };
            let at = table.sets.iter().position(|set| set.origin() == whole.name).unwrap_or(0);
            let aliases = table.sets.extract_if(.., |set| set.origin() == whole.name);
            let mut aliases: Vec<_> = aliases.filter(|set| set.alias.is_some()).collect();
            let firsts = self.firsts(&whole, table, cuts_large_sets);
            let names: Vec<_> = firsts.iter().map(|first| part_name(&whole, *first)).collect();

            // After a rollback, an alias may name a part that no longer exists.
            let stale: Vec<_> = aliases.extract_if(.., |set| !names.contains(&set.name)).collect();
            let mut sets =
                Vec::from_iter(stale.iter().filter_map(|set| stand_in(set, &whole, table)));
            stale.iter().for_each(|alias| whole.absorb(alias.elements.iter()));

            for (range, name) in ranges(&firsts).zip(&names) {
                let alias = aliases.iter().find(|alias| alias.name == *name);
                sets.extend(table.set(name).is_none().then(|| self.part(&whole, range, alias)));
            }
            for (set, alias) in aliases.iter().filter_map(|set| Some((set, set.alias.as_ref()?))) {
                let inside = firsts.range(alias.range.first..=alias.range.last);
                let inside = inside.map(|first| part_name(&whole, *first));
                replacements.insert(set.name.clone(), inside.collect());
            }
            if names.is_empty() {
                replacements.insert(whole.name.clone(), vec![whole.name.clone()]);
                sets.push(whole);
            } else {
                replacements.insert(whole.name, names);
            }
            table.sets.splice(at..at, sets);
        }
        replacements
    }

    /// The first address of each part that `whole` is to have, or none if it is to stay whole.
    /// Nothing is cut if that would change or replace something made by hand in `table`.
    fn firsts(&self, whole: &Set, table: &Table, cuts_large_sets: bool) -> BTreeSet<u128> {
        let by_hand = table.used_by_hand();
        let has_catch_all = whole.elements.last().is_some_and(|last| last.span().is_none());
        if has_catch_all || by_hand.contains(&whole.as_name()) {
            return BTreeSet::new();
        }
        let known = self.0.get(&whole.name).into_iter().flat_map(BTreeMap::keys);
        let mut firsts: BTreeSet<_> = known.copied().collect();
        let from_zero = &firsts | &BTreeSet::from([0]);
        for range in ranges(&from_zero) {
            let members = overlapping(&whole.elements, range);
            // The first part is missing if someone has deleted it, or if a rollback brings cuts.
            if !firsts.is_empty() && !members.is_empty() {
                firsts.insert(range.first);
            }
            let is_used = by_hand.contains(&Name::Set(part_name(whole, range.first)));
            if cuts_large_sets && members.len() > LARGEST && !is_used {
                let size = members.len().div_ceil(members.len().div_ceil(LARGEST / 2));
                let cuts = members.iter().step_by(size).skip(1).filter_map(Element::span);
                let cuts = Vec::from_iter(cuts.map(|member| member.first).chain([range.first]));
                if cuts.iter().all(|cut| table.set(&part_name(whole, *cut)).is_none()) {
                    firsts.extend(cuts);
                }
            }
        }
        firsts
    }

    fn part(&self, whole: &Set, range: Span, alias: Option<&Set>) -> Set {
        let known = self.0.get(&whole.name).and_then(|parts| parts.get(&range.first));
        let Some(Part { set: known, .. }) = known else { return slice(whole, range, alias) };
        // A part that shares its members with the kernel's is neither compared nor read back.
        let is_plain = alias.is_none_or(|alias| alias.elements.is_empty());
        if is_plain && gives(&whole.elements, range, &known.elements) {
            return known.clone();
        }
        let elements = slice(whole, range, alias).elements;
        if elements == known.elements { known.clone() } else { Set { elements, ..known.clone() } }
    }
}

/// The kernel set for `range` of `whole`, with what the `alias` for that range has of its own.
fn slice(whole: &Set, range: Span, alias: Option<&Set>) -> Set {
    let (name, members) = (part_name(whole, range.first), within(&whole.elements, range));
    let mut set = Set { name, elements: Arc::new(members.collect()), ..whole.clone() };
    set.absorb(alias.iter().flat_map(|alias| alias.elements.iter()));
    set
}

/// A set that keeps the rules which use `alias` working, if any does. It is drift, as they are.
fn stand_in(alias: &Set, whole: &Set, table: &Table) -> Option<Set> {
    let name = alias.as_name();
    table.rules().find(|(_, rule)| rule.references().contains(&name))?;
    Some(Set { ours: false, ..slice(whole, alias.alias.as_ref()?.range, Some(alias)) })
}

/// The addresses of each part, given the first of each in order.
fn ranges<'a>(
    firsts: impl IntoIterator<Item = &'a u128, IntoIter: Clone>,
) -> impl Iterator<Item = Span> {
    let firsts = firsts.into_iter();
    let lasts = firsts.clone().skip(1).map(|next| next - 1).chain([u128::MAX]);
    firsts.zip(lasts).map(|(first, last)| Span::new(*first, last))
}

/// The members that lie wholly inside `range`, and the others, which were put there by hand.
fn sort_out(members: &[Element], range: Span) -> (&[Element], Vec<Element>) {
    let (below, rest) = split_where(members, |span| span.first < range.first);
    let (inside, above) = split_where(rest, |span| span.last <= range.last);
    (inside, [below, above].concat())
}

fn overlapping(members: &[Element], range: Span) -> &[Element] {
    let (_, rest) = split_where(members, |span| span.last < range.first);
    split_where(rest, |span| span.first <= range.last).0
}

fn split_where(members: &[Element], is_ahead: impl Fn(Span) -> bool) -> (&[Element], &[Element]) {
    members.split_at(members.partition_point(|member| member.span().is_some_and(&is_ahead)))
}

/// What `members` has in `range`. A member that lies across an end of it is cut there.
fn within(members: &[Element], range: Span) -> impl Iterator<Item = Element> {
    overlapping(members, range).iter().map(move |member| {
        member.narrowed(member.span().and_then(|span| span.within(range)).unwrap_or(range))
    })
}

/// Whether cutting `members` would give these `pieces`, and nothing below the first.
fn add_up_to(pieces: &[(Span, &[Element])], members: &[Element]) -> bool {
    pieces.iter().enumerate().all(|(at, (range, piece))| {
        gives(members, Span::new(if at == 0 { 0 } else { range.first }, range.last), piece)
    })
}

/// Whether `members` has exactly `piece` in `range`. The first test is the quick, usual case.
fn gives(members: &[Element], range: Span, piece: &[Element]) -> bool {
    let is_uncut =
        |member: &Element| member.span().is_some_and(|span| span.within(range) == Some(span));
    (overlapping(members, range) == piece
        && piece.first().into_iter().chain(piece.last()).all(is_uncut))
        || within(members, range).eq(piece.iter().cloned())
}
