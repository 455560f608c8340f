//! A large set as several kernel sets, because the kernel takes quadratic time to list one.
//!
//! Each part is named after the first address that it covers, and reaches up to the next part. A
//! rule that looks in the set stands once for each part. Splitting changes no verdict and no unit's
//! version, so it needs no plan. Parts are never joined again.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Element, Expr, Name, Rule, Set, SetRef, Table, by_name};
use crate::traffic::{Family, Span};

/// A set with more members than this is cut into parts of at most half as many.
const LARGEST: usize = 32_768;

/// The first address of each part, by the name that the whole set would have.
#[derive(Default)]
pub struct Parts(BTreeMap<String, Vec<u128>>);

impl Parts {
    pub fn of(table: &Table) -> Self {
        let mut parts: BTreeMap<String, Vec<u128>> = BTreeMap::new();
        for (whole, first) in table.address_sets().filter_map(|set| as_part(&set.name)) {
            parts.entry(whole.into()).or_insert(vec![0]).extend((first > 0).then_some(first));
        }
        parts.values_mut().for_each(|firsts| firsts.sort_unstable());
        Self(parts)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The addresses that belong in `set`.
    pub fn range(&self, set: &Set) -> Span {
        let Some((whole, first)) = as_part(&set.name) else { return Span::all(16) };
        let next = self.firsts(whole).iter().find(|other| **other > first);
        Span::new(first, next.map_or(u128::MAX, |next| next - 1))
    }

    /// Conditions that name whole sets, once for each part.
    pub fn spread(&self, exprs: &[Expr]) -> Vec<Vec<Expr>> {
        let names = |(whole, firsts): (&String, &Vec<u128>)| {
            (whole.clone(), firsts.iter().map(|first| part_name(whole, *first)).collect())
        };
        spread(exprs, &self.0.iter().map(names).collect())
    }

    fn firsts(&self, whole: &str) -> &[u128] {
        self.0.get(whole).map_or(&[], Vec::as_slice)
    }
}

/// The name of the set that this one is a part of, or else its own.
pub fn whole_name(set: &str) -> &str {
    as_part(set).map_or(set, |(whole, _)| whole)
}

impl Set {
    pub fn whole_name(&self) -> &str {
        whole_name(&self.name)
    }
}

/// `listed_v4-192.0.2.0` as `listed_v4` and that address.
fn as_part(name: &str) -> Option<(&str, u128)> {
    let (whole, first) = name.rsplit_once('-')?;
    let address: IpAddr = first.parse().or_else(|_| first.replace('.', ":").parse()).ok()?;
    let (_, first) = Family::split(address);
    (part_name(whole, first) == name).then_some((whole, first))
}

impl Table {
    /// The sets that hold a source's addresses.
    pub fn address_sets(&self) -> impl Iterator<Item = &Set> + Clone {
        self.sets.iter().filter(|set| set.ours && !set.is_volatile())
    }

    pub fn split_large_sets(&mut self) {
        self.split(|set| {
            let members = set.elements.len();
            if members <= LARGEST {
                return Vec::new();
            }
            let size = members.div_ceil(members.div_ceil(LARGEST / 2));
            let cuts = set.elements.iter().step_by(size).skip(1).filter_map(Element::span);
            cuts.map(|member| member.first).collect()
        });
    }

    /// Cuts each set where `other` has it cut, so that the two can be compared part by part.
    pub fn split_like(&mut self, other: &Self) {
        let parts = Parts::of(other);
        if parts.is_empty() {
            return;
        }
        self.split(|set| parts.firsts(set.whole_name()).to_vec());
        // Shared members take no more memory, and are judged only once.
        let theirs = by_name(&other.sets, |set| &set.name);
        for set in &mut self.sets {
            if let Some(twin) = theirs.get(&*set.name).filter(|twin| twin.elements == set.elements)
            {
                set.elements = twin.elements.clone();
            }
        }
    }

    /// `cuts` gives the sorted addresses at which a set's parts are to start.
    fn split(&mut self, cuts: impl Fn(&Set) -> Vec<u128>) {
        let parts = Parts::of(self);
        let mut pieces: FxHashMap<String, Vec<Set>> = FxHashMap::default();
        for set in self.address_sets() {
            let (cuts, range) = (cuts(set), parts.range(set));
            let inside = cuts.iter().filter(|cut| range.first < **cut && **cut <= range.last);
            let firsts: Vec<_> = std::iter::once(&range.first).chain(inside).copied().collect();
            if firsts.len() > 1 || (!cuts.is_empty() && as_part(&set.name).is_none()) {
                pieces.insert(set.name.clone(), cut(set, &firsts));
            }
        }
        if pieces.is_empty() {
            return;
        }
        self.spare_hand_edits(&mut pieces);

        let names = pieces.iter().map(|(old, pieces)| {
            (old.clone(), pieces.iter().map(|piece| piece.name.clone()).collect())
        });
        let names = names.collect();
        for chain in &mut self.chains {
            let rules = std::mem::take(&mut chain.rules).into_iter();
            chain.rules = rules.flat_map(|rule| for_each_part(rule, &names)).collect();
        }
        let sets = std::mem::take(&mut self.sets).into_iter();
        self.sets = sets.flat_map(|set| pieces.remove(&set.name).unwrap_or(vec![set])).collect();
    }

    /// A set stays as it is if splitting it would change or replace anything made by hand.
    fn spare_hand_edits(&self, pieces: &mut FxHashMap<String, Vec<Set>>) {
        let by_hand = self.rules().filter(|(_, rule)| rule.is_by_hand());
        let used: FxHashSet<_> = by_hand.flat_map(|(_, rule)| rule.references()).collect();
        let sets = by_name(&self.sets, |set| &set.name);
        pieces.retain(|old, pieces| {
            let is_free = |piece: &Set| piece.name == *old || !sets.contains_key(&*piece.name);
            let has_catch_all =
                sets[&**old].elements.last().is_some_and(|last| last.span().is_none());
            !used.contains(&Name::Set(old.clone())) && !has_catch_all && pieces.iter().all(is_free)
        });
    }
}

/// `nft` allows no colon in a name.
fn part_name(whole: &str, first: u128) -> String {
    let address = if whole.ends_with("_v4") {
        Ipv4Addr::from_bits(first as u32).to_string()
    } else {
        Ipv6Addr::from_bits(first).segments().map(|segment| format!("{segment:x}")).join(".")
    };
    format!("{whole}-{address}")
}

/// The first and the last piece keep whatever lies beyond them, such as a member added by hand.
fn cut(set: &Set, firsts: &[u128]) -> Vec<Set> {
    let piece = |(at, first): (usize, &u128)| {
        let last = firsts.get(at + 1).map_or(u128::MAX, |next| next - 1);
        let range = Span::new(if at == 0 { 0 } else { *first }, last);
        let is_before =
            |member: &Element| member.span().is_some_and(|span| span.last < range.first);
        let from = &set.elements[set.elements.partition_point(is_before)..];
        let inside =
            from.iter().map_while(|member| Some(member.narrowed(member.span()?.within(range)?)));
        let name = part_name(set.whole_name(), *first);
        Set { name, elements: Arc::new(inside.collect()), ..set.clone() }
    };
    firsts.iter().enumerate().map(piece).collect()
}

fn for_each_part(rule: Rule, names: &FxHashMap<String, Vec<String>>) -> Vec<Rule> {
    let is_split =
        |expr: &Expr| matches!(expr.set(), Some(SetRef::Named(set)) if names.contains_key(set));
    if !rule.exprs().iter().any(is_split) {
        return vec![rule];
    }
    let copies = spread(rule.exprs(), names).into_iter().enumerate().map(|(at, mut exprs)| {
        // The packets so far are counted once.
        for expr in exprs.iter_mut().filter(|expr| at > 0 && matches!(expr, Expr::Counter { .. })) {
            *expr = Expr::COUNTER;
        }
        let mut copy = Rule::new(exprs, rule.userdata().into());
        copy.owner = rule.owner.clone();
        copy
    });
    copies.collect()
}

/// The agent's rules never negate a lookup, so a packet matches a copy if it matched `exprs`.
fn spread(exprs: &[Expr], names: &FxHashMap<String, Vec<String>>) -> Vec<Vec<Expr>> {
    let mut copies = vec![exprs.to_vec()];
    for (at, expr) in exprs.iter().enumerate() {
        if let Expr::Lookup { register, set: SetRef::Named(set), negated, into } = expr
            && let Some(parts) = names.get(set)
        {
            let looking_in = |copy: &Vec<Expr>, part: &String| {
                let (mut copy, set) = (copy.clone(), SetRef::Named(part.clone()));
                copy[at] =
                    Expr::Lookup { register: *register, set, negated: *negated, into: *into };
                copy
            };
            let each =
                copies.iter().flat_map(|copy| parts.iter().map(|part| looking_in(copy, part)));
            copies = each.collect();
        }
    }
    copies
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Action, Addresses, Endpoint, Match, Policy};
    use crate::ruleset::{Cache, Ruleset, compile};
    use crate::traffic::Direction;

    fn denying(members: impl Iterator<Item = (Family, Span)>) -> Ruleset {
        let name: crate::policy::SetName = "listed".parse().unwrap();
        let end = Some(Endpoint { sets: vec![name.clone()], ..Endpoint::default() });
        let rule = crate::policy::Rule {
            name: "listed".parse().unwrap(),
            description: None,
            action: Action::Deny,
            matches: Match { directions: vec![Direction::Forward], from: end, ..Match::default() },
            except: Vec::new(),
            limit: None,
            log: false,
            place: Default::default(),
        };
        let sets = [(name, Arc::new(Addresses::from_iter(members)))].into();
        compile(Some(&Policy { sets, rules: vec![Arc::new(rule)], ..Policy::default() }), &[])
    }

    #[test]
    fn cutting_anywhere_changes_no_verdict() {
        let (mut random, cache) = (fastrand::Rng::with_seed(7), Cache::default());
        for _ in 0..50 {
            let members = (0..20).map(|at| {
                let first = random.u32(..1000);
                (Family::ALL[at % 2], Span::new(first, first + random.u32(..60)))
            });
            let whole = denying(members);
            let mut split = whole.clone();
            for _ in 0..2 {
                let cuts = Vec::from_iter((0..4).map(|at| at * 250 + random.u128(1..250)));
                split.tables[0].split(|_| cuts.clone());
            }
            assert!(split.tables[0].sets.len() >= 10);
            assert_eq!(cache.allowed(&split), cache.allowed(&whole));

            let mut alike = whole.clone();
            alike.tables[0].split_like(&split.tables[0]);
            let prints = |ruleset: &Ruleset| {
                let sets = ruleset.tables[0].sets.iter().map(Set::fingerprint);
                Vec::from_iter(ruleset.rules().map(|(.., rule)| rule.fingerprint()).chain(sets))
            };
            assert_eq!(prints(&alike), prints(&split));
        }
    }

    #[test]
    fn a_set_that_a_hand_rule_uses_stays_whole() {
        let mut ruleset = denying((0..=LARGEST as u32).map(|at| (Family::V4, Span::one(2 * at))));
        let mut edited = ruleset.tables[0].clone();
        edited
            .chains
            .iter_mut()
            .flat_map(|chain| &mut chain.rules)
            .for_each(|rule| rule.owner = None);
        edited.split_large_sets();
        assert!(edited.set("listed_v4").is_some());

        ruleset.tables[0].split_large_sets();
        let names = Vec::from_iter(ruleset.tables[0].sets.iter().map(|set| &*set.name));
        assert_eq!(
            names,
            ["listed_v4-0.0.0.0", "listed_v4-0.0.85.86", "listed_v4-0.0.170.172", "listed_v6"]
        );
    }
}
