//! A rule of ours that looks in a split set stands in the kernel once for each part.
//!
//! The agent's rules never negate a lookup, so a packet matches a copy exactly if it matches the rule.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ruleset::{Digest, Expr, Rule, SetRef, Table};

/// For the name of a set, the sets to look in instead.
pub type Replacements = FxHashMap<String, Vec<String>>;

/// The kernel's copies with their handles, counters and order, by the joined rule that they became.
#[derive(Clone, Default)]
pub struct Copies(FxHashMap<(u64, Digest), Vec<Rule>>);

/// The conditions `exprs` once for each part of the sets that they name in the logical `table`.
/// This is for hand rules, which go down as they are written.
pub fn per_part(table: &Table, exprs: &[Expr]) -> Vec<Vec<Expr>> {
    replace_sets(exprs, &aliases_by_set(table))
}

impl Copies {
    /// Joins each rule's copies in a `table` whose sets have been joined.
    ///
    /// Only the last run of neighbouring copies becomes the joined rule, and only if no copy is
    /// missing. The others stay as partial rules, so that no packet meets a verdict sooner or later
    /// than it does in the kernel.
    pub fn join(table: &mut Table) -> Self {
        let (mut known, parts) = (Self::default(), aliases_by_set(table));
        let wholes = parts.iter().flat_map(|(whole, parts)| {
            parts.iter().map(|part| (part.clone(), vec![whole.clone()]))
        });
        let wholes: Replacements = wholes.collect();
        for chain in table.chains.iter_mut().filter(|_| !wholes.is_empty()) {
            let mut found: FxHashMap<_, FxHashSet<Digest>> = FxHashMap::default();
            for mut rule in std::mem::take(&mut chain.rules) {
                let Some(joined) = copies_of(&rule, &wholes).pop() else {
                    chain.rules.push(rule);
                    continue;
                };
                let found = found.entry(identity(&joined)).or_default();
                found.insert(rule.fingerprint());
                rule.is_partial = true;
                chain.rules.push(rule);
                let lookups = joined.exprs().iter().filter_map(|expr| replacing(expr, &parts));
                if found.len() == lookups.map(Vec::len).product::<usize>() {
                    let mut found = std::mem::take(found);
                    let is_copy = |rule: &&Rule| {
                        rule.owner == joined.owner && found.remove(&rule.fingerprint())
                    };
                    let run = chain.rules.iter().rev().take_while(is_copy).count();
                    let run = chain.rules.split_off(chain.rules.len() - run);
                    chain.rules.push(known.remember(&joined, run));
                }
            }
        }
        known
    }

    /// The `joined` rule with the packets of all its `copies`, and the first one's handle.
    fn remember(&mut self, joined: &Rule, copies: Vec<Rule>) -> Rule {
        let counts = copies.iter().filter_map(Rule::counter);
        let (packets, bytes) = counts.fold((0u64, 0u64), |sum, (packets, bytes)| {
            (sum.0.saturating_add(packets), sum.1.saturating_add(bytes))
        });
        let mut joined = with_counter(joined, &Expr::Counter { packets, bytes });
        joined.handle = copies.first().and_then(|first| first.handle);
        self.0.extend(joined.handle.map(|handle| ((handle, joined.fingerprint()), copies)));
        joined
    }

    /// Puts copies in the place of each rule of ours that names a set among `replacements`.
    pub fn spread(&self, table: &mut Table, replacements: &Replacements) {
        for chain in table.chains.iter_mut().filter(|_| !replacements.is_empty()) {
            // The copies that stand ahead of their rule's place, as partial rules.
            let mut ahead = FxHashSet::default();
            for rule in std::mem::take(&mut chain.rules) {
                let start = chain.rules.len();
                let mut copies = copies_of(&rule, replacements);
                if copies.is_empty() {
                    chain.rules.push(rule);
                } else if rule.is_partial {
                    ahead.extend(copies.iter().map(identity));
                    chain.rules.extend(self.as_in_the_kernel(&rule, copies));
                } else {
                    copies.retain(|copy| !ahead.remove(&identity(copy)));
                    chain.rules.extend(self.as_in_the_kernel(&rule, copies));
                }
                chain.rules[start..].iter_mut().for_each(|rule| rule.is_partial = false);
            }
        }
    }

    /// The `copies` of `rule`, of which those that the kernel has keep their handles and counters.
    fn as_in_the_kernel(&self, rule: &Rule, mut copies: Vec<Rule>) -> Vec<Rule> {
        let known = rule.handle.and_then(|handle| self.0.get(&(handle, rule.fingerprint())));
        let known = known.map_or(std::slice::from_ref(rule), Vec::as_slice);
        let places: FxHashMap<_, _> = known.iter().map(Rule::fingerprint).zip(0..).collect();
        let place = |copy: &Rule| places.get(&copy.fingerprint()).copied();
        let kept = copies.iter().filter_map(place).count();
        if kept == copies.len() {
            copies.sort_by_key(place);
        }
        for (at, copy) in copies.iter_mut().enumerate() {
            *copy = match place(copy) {
                Some(place) => known[place].clone(),
                // The packets so far are counted once.
                None if at == 0 && kept == 0 => continue,
                None => with_counter(copy, &Expr::COUNTER),
            };
            copy.owner.clone_from(&rule.owner);
        }
        copies
    }
}

fn aliases_by_set(table: &Table) -> Replacements {
    let mut aliases = Replacements::default();
    for alias in table.sets.iter().filter(|set| set.alias.is_some()) {
        aliases.entry(alias.origin().into()).or_default().push(alias.name.clone());
    }
    aliases
}

fn identity(rule: &Rule) -> (Digest, Digest) {
    (rule.place(), rule.fingerprint())
}

/// None for a hand rule, or for a rule that names none of the `replacements`.
fn copies_of(rule: &Rule, replacements: &Replacements) -> Vec<Rule> {
    let is_affected = rule.exprs().iter().any(|expr| replacing(expr, replacements).is_some());
    if rule.is_by_hand() || !is_affected {
        return Vec::new();
    }
    replace_sets(rule.exprs(), replacements)
        .into_iter()
        .map(|exprs| rule.rewritten(exprs))
        .collect()
}

fn replacing<'a>(expr: &Expr, replacements: &'a Replacements) -> Option<&'a Vec<String>> {
    let Expr::Lookup { set: SetRef::Named(name), .. } = expr else { return None };
    replacements.get(name)
}

/// `exprs` once for each combination of the sets that replace those which it looks in.
fn replace_sets(exprs: &[Expr], replacements: &Replacements) -> Vec<Vec<Expr>> {
    let mut copies = vec![exprs.to_vec()];
    for (at, expr) in exprs.iter().enumerate() {
        let Some(names) = replacing(expr, replacements) else { continue };
        let looking_in = |mut copy: Vec<Expr>, name: &String| {
            if let Expr::Lookup { set, .. } = &mut copy[at] {
                *set = SetRef::Named(name.clone());
            }
            copy
        };
        let each =
            copies.iter().flat_map(|copy| names.iter().map(|name| looking_in(copy.clone(), name)));
        copies = each.collect();
    }
    copies
}

fn with_counter(rule: &Rule, counter: &Expr) -> Rule {
    let is_counter = |expr: &Expr| matches!(expr, Expr::Counter { .. });
    let exprs = rule.exprs().iter().map(|expr| if is_counter(expr) { counter } else { expr });
    rule.rewritten(exprs.cloned().collect())
}
