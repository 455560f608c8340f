//! Finds short clauses that match all the traffic that is wanted, and none outside a given `room`.

use super::facts::Scope;
use crate::render::clause::{Clause, as_lists, without_port_zero};
use crate::render::{Key, Pattern};
use crate::traffic::Traffic;

/// Longer lists are not searched for entries that have become pointless.
const SHORT_LIST: usize = 64;

pub struct Fitter<'a> {
    pub scope: &'a Scope,
    /// The packets that a clause must get right. Any other it may match or not.
    pub matters: &'a Traffic,
}

impl Fitter<'_> {
    /// A rule's own lists, without its negations: [`Self::fit`] brings back those that are needed.
    pub fn outlines(&self, asks: &Traffic) -> Vec<Pattern> {
        let patterns = self.parts(asks).into_iter().map(without_port_zero);
        let clauses = patterns.flat_map(|pattern| Clause::stating(&pattern));
        clauses.map(|clause| self.without_implied_family(clause.pattern)).collect()
    }

    /// `pattern` with exceptions for what lies outside `room`, or other clauses for `wanted` if those
    /// are shorter.
    pub fn fit(&self, pattern: Pattern, wanted: &Traffic, room: &Traffic) -> Vec<Clause> {
        if self.is_within(&pattern.traffic(), room) {
            return vec![Clause { pattern, except: Vec::new() }];
        }
        let pattern = self.trimmed(pattern, wanted);
        // People know the rule as its author wrote it, so that form may be twice as long. A catch-all
        // gets no such preference.
        let worth = if pattern.0.keys().all(|key| *key == Key::Family) { 1 } else { 2 };
        let conflict = &pattern.traffic() - room;
        let exceptions = self.patterns(&conflict, &conflict, &!wanted);
        let except: Option<Vec<_>> = exceptions.iter().map(as_lists).collect();
        let excepted = except.map(|except| {
            let plain = except.into_iter().map(|pattern| Clause { pattern, except: Vec::new() });
            let except = Clause::joined(plain).into_iter().map(|clause| clause.pattern).collect();
            Clause { pattern, except }
        });
        let reworded = self.cover(wanted, wanted, room);
        let limit = worth * reworded.iter().map(Clause::length).sum::<usize>();
        excepted.filter(|clause| clause.length() <= limit).map_or(reworded, |clause| vec![clause])
    }

    /// Clauses that match all of `needed`. They start from the patterns of `shape`, which contains it.
    pub fn cover(&self, shape: &Traffic, needed: &Traffic, room: &Traffic) -> Vec<Clause> {
        let patterns = self.patterns(shape, needed, room);
        let clauses = patterns.iter().flat_map(Clause::stating).map(|clause| {
            let pattern = self.trimmed(clause.pattern, needed);
            let conflict = &pattern.traffic() - room;
            let holes = clause.except.into_iter().map(|hole| self.trimmed(hole, &conflict));
            let except = holes
                .filter(|hole| !self.is_within(&(&hole.traffic() & &conflict), room))
                .collect();
            Clause { pattern, except }
        });
        // Without some of its exceptions, a clause may leave nothing for a later one.
        let mut left = needed & self.matters;
        Clause::joined(clauses.filter(|clause| {
            let before = left.clone();
            left = &left - &clause.traffic();
            left != before
        }))
    }

    fn parts(&self, traffic: &Traffic) -> Vec<Pattern> {
        Pattern::all_of(&(traffic & &self.scope.all), self.scope.direction)
    }

    fn patterns(&self, shape: &Traffic, needed: &Traffic, room: &Traffic) -> Vec<Pattern> {
        let mut left = needed & self.matters;
        let mut patterns = Vec::new();
        for pattern in self.parts(shape) {
            if pattern.traffic().overlaps(&left) {
                let pattern = without_port_zero(self.trimmed(self.widened(pattern, room), &left));
                left = &left - &pattern.traffic();
                patterns.push(pattern);
            }
        }
        // A later pattern may have grown over an earlier one.
        let (needed, mut later) = (needed & self.matters, Traffic::NOTHING);
        patterns.reverse();
        patterns.retain(|pattern| {
            let is_needed = !(&pattern.traffic() & &needed).is_within(&later);
            if is_needed {
                later = &later | &pattern.traffic();
            }
            is_needed
        });
        patterns.reverse();
        patterns
    }

    /// Drops each key without which the pattern still stays within `room`.
    fn widened(&self, mut pattern: Pattern, room: &Traffic) -> Pattern {
        use Key::*;
        for key in
            [Port, SourcePort, IcmpType, Protocol, InInterface, OutInterface, To, From, Family]
        {
            if pattern.has(key) && !(key == Protocol && pattern.has_ports()) {
                let wider = pattern.clone().without(key);
                if self.is_within(&wider.traffic(), room) {
                    pattern = wider;
                }
            }
        }
        pattern
    }

    /// Drops the entries that do nothing for `wanted`.
    fn trimmed(&self, mut pattern: Pattern, wanted: &Traffic) -> Pattern {
        let wanted = &(wanted & &pattern.traffic()) & self.matters;
        for (key, values) in &mut pattern.0 {
            if values.len() <= SHORT_LIST {
                values.retain(|value| key.among(&[*value]).overlaps(&wanted));
            }
        }
        pattern
    }

    fn without_implied_family(&self, pattern: Pattern) -> Pattern {
        let wider = pattern.clone().without(Key::Family);
        if self.is_within(&wider.traffic(), &pattern.traffic()) { wider } else { pattern }
    }

    fn is_within(&self, traffic: &Traffic, room: &Traffic) -> bool {
        (traffic & self.matters).is_within(room)
    }
}
