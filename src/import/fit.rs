//! Finds short clauses that match all the traffic that is wanted, and none outside a given `room`.

use super::facts::Scope;
use crate::render::clause::{Clause, as_lists, without_port_zero};
use crate::render::{Key, Pattern};
use crate::traffic::Traffic;

/// Longer lists are not searched for entries that have become pointless.
const SHORT_LIST: usize = 64;
/// How many patterns are tried for each form of a rule, in turn. One form may need millions.
const EFFORTS: [usize; 4] = [64, 512, 4096, usize::MAX];
/// After this many patterns in a row that are no longer needed, the rest is taken apart afresh.
const MOST_IDLE: usize = 32;

pub struct Fitter<'a> {
    pub scope: &'a Scope,
    /// The packets that a clause must get right. Any other it may match or not.
    pub matters: &'a Traffic,
}

impl Fitter<'_> {
    /// A rule's own lists, without its negations: [`Self::fit`] brings back those that are needed.
    pub fn outlines(&self, asks: &Traffic) -> Vec<Pattern> {
        let patterns = self.parts(asks).map(without_port_zero);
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
        for most in EFFORTS {
            let excepted = self.excepted(&pattern, &conflict, wanted, most);
            // More clauses than that would be the longer form, even once some are joined.
            let most = excepted.as_ref().map_or(most, |clause| 8 + clause.except.len() / worth / 4);
            match (excepted, self.cover_by(most, wanted, wanted, room)) {
                (Some(clause), Some(reworded))
                    if clause.length()
                        > worth * reworded.iter().map(Clause::length).sum::<usize>() =>
                {
                    return reworded;
                }
                (Some(clause), _) => return vec![clause],
                (None, Some(reworded)) => return reworded,
                (None, None) => {}
            }
        }
        Vec::new()
    }

    /// `pattern` with at `most` so many exceptions for `conflict`, which spare what is `wanted`.
    fn excepted(
        &self,
        pattern: &Pattern,
        conflict: &Traffic,
        wanted: &Traffic,
        most: usize,
    ) -> Option<Clause> {
        let exceptions = self.patterns(most, conflict, conflict, &!wanted)?;
        let plain =
            exceptions.iter().map(|it| Some(Clause { pattern: as_lists(it)?, except: Vec::new() }));
        let except = Clause::joined(plain.collect::<Option<Vec<_>>>()?)
            .into_iter()
            .map(|clause| clause.pattern);
        Some(Clause { pattern: pattern.clone(), except: except.collect() })
    }

    /// Clauses that match all of `needed`. They start from the patterns of `shape`, which contains it.
    pub fn cover(&self, shape: &Traffic, needed: &Traffic, room: &Traffic) -> Vec<Clause> {
        self.cover_by(usize::MAX, shape, needed, room).unwrap_or_default()
    }

    /// The same, unless it takes more than `most` patterns.
    pub fn cover_by(
        &self,
        most: usize,
        shape: &Traffic,
        needed: &Traffic,
        room: &Traffic,
    ) -> Option<Vec<Clause>> {
        let patterns = self.patterns(most, shape, needed, room)?;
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
        Some(Clause::joined(clauses.filter(|clause| {
            let before = left.clone();
            left = &left - &clause.traffic();
            left != before
        })))
    }

    fn parts(&self, traffic: &Traffic) -> impl Iterator<Item = Pattern> + use<> {
        Pattern::each_of(&(traffic & &self.scope.all), self.scope.direction)
    }

    fn patterns(
        &self,
        most: usize,
        shape: &Traffic,
        needed: &Traffic,
        room: &Traffic,
    ) -> Option<Vec<Pattern>> {
        let (mut left, mut patterns) = (needed & self.matters, Vec::new());
        // `idle` is `None` until the parts have given something, so that this never starts afresh in vain.
        let (mut parts, mut idle) = (self.parts(shape), None);
        while let Some(pattern) = parts.next().filter(|_| !left.is_empty()) {
            if pattern.traffic().overlaps(&left) {
                let pattern = without_port_zero(self.trimmed(self.widened(pattern, room), &left));
                (left, idle) = (&left - &pattern.traffic(), Some(0));
                patterns.push(pattern);
            } else if idle.take_if(|idle| *idle == MOST_IDLE).is_some() {
                parts = self.parts(&left);
            } else {
                idle = idle.map(|idle| idle + 1);
            }
            if patterns.len() > most {
                return None;
            }
        }
        // A later pattern may have grown over an earlier one.
        let (needed, mut later) = (needed & self.matters, Traffic::NOTHING);
        patterns.reverse();
        patterns.retain(|pattern| {
            let is_needed = !pattern.traffic().is_within_among(&needed, &later);
            if is_needed {
                later = &later | &pattern.traffic();
            }
            is_needed
        });
        patterns.reverse();
        Some(patterns)
    }

    /// Drops each key without which the pattern still stays within `room`.
    fn widened(&self, mut pattern: Pattern, room: &Traffic) -> Pattern {
        use Key::*;
        let headers =
            [Port, SourcePort, IcmpType, Protocol, InInterface, OutInterface, To, From, Family];
        for key in [User, Group, InIpsec, OutIpsec].into_iter().chain(headers) {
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
        traffic.is_within_among(self.matters, room)
    }
}
