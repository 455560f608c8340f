//! What makes a source invalid on some hosts: they get two rules of one name, two defaults, NAT that
//! overlaps, or too much.

use super::population::divide;
use super::{Fleet, Hosts};
use crate::input::{Expansion, Problem};
use crate::source::Scoped;
use crate::traffic::Traffic;

/// For a source that is too large for one host, how many kinds of host are tried.
const MOST_KINDS: usize = 2000;

impl Fleet<'_> {
    /// Each error, with the hosts that have it.
    pub(super) fn clashes(&self) -> Vec<(Problem, Hosts)> {
        let (source, mut found) = (self.source, Vec::new());
        for namesakes in source.rules.chunk_by(|a, b| a.item.key() == b.item.key()) {
            let clashes = self.meetings(&Vec::from_iter(namesakes), |_| None::<()>);
            found.extend(clashes.into_iter().map(|(a, b, hosts)| (source.duplicate(a, b), hosts)));
        }
        let defaults = Vec::from_iter(source.defaults());
        let mut keys = Vec::from_iter(defaults.iter().map(|it| it.item.key()));
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            let rivals = Vec::from_iter(defaults.iter().copied().filter(|it| it.item.key() == key));
            let clashes = self.meetings(&rivals, |it| Some(it.setting));
            found.extend(clashes.into_iter().map(|(a, b, hosts)| (source.conflict(a, b), hosts)));
        }
        if found.is_empty() {
            found.extend(self.excess());
        }
        if found.is_empty() {
            found.extend(self.overlapping_nat());
        }
        let with_host = |(problem, hosts): (Problem, Hosts)| {
            let message = problem.message + &self.population.on_one_of(&hosts);
            (Problem { message, ..problem }, hosts)
        };
        found.into_iter().map(with_host).collect()
    }

    /// Each of `rivals` that shares hosts with an earlier one of another `side`: that one, itself,
    /// and those hosts. What has no side clashes with all.
    fn meetings<'r, T, S: PartialEq>(
        &self,
        rivals: &[&'r Scoped<T>],
        side: impl Fn(&T) -> Option<S>,
    ) -> Vec<(&'r T, &'r T, Hosts)> {
        let (mut taken, mut found) = (Vec::<(Option<S>, Hosts)>::new(), Vec::new());
        for (at, rival) in rivals.iter().enumerate().filter(|_| rivals.len() > 1) {
            let (own, hosts) = (side(&rival.item), self.population.select(&rival.hosts));
            let opposes = |other: &Option<S>| own.is_none() || *other != own;
            let opposed = taken.iter().filter(|(other, _)| opposes(other));
            let shared = Traffic::union_of(opposed.map(|(_, theirs)| theirs & &hosts));
            if !shared.is_empty() {
                let (host, _) = self.population.first(&shared);
                let mut earlier = rivals[..at].iter().filter(|it| opposes(&side(&it.item)));
                let first = earlier.find(|it| self.population.select(&it.hosts).overlaps(&host));
                found.extend(first.map(|first| (&first.item, &rival.item, shared)));
            }
            match taken.iter_mut().find(|(other, _)| *other == own) {
                Some((_, theirs)) => *theirs = &*theirs | &hosts,
                None => taken.push((own, hosts)),
            }
        }
        found
    }

    /// The first kind of host whose matches multiply beyond the limits.
    fn excess(&self) -> Option<(Problem, Hosts)> {
        let mut all = Expansion::default();
        self.source.rules().try_for_each(|rule| all.add_rule(rule)).err()?;
        let selections =
            Vec::from_iter(self.source.rules.iter().map(|it| self.population.select(&it.hosts)));
        let Some(kinds) = divide(&Traffic::EVERYTHING, &selections, MOST_KINDS) else {
            let message = format!(
                "the rules together are too large for one host, and there are more than {MOST_KINDS} kinds of host to try"
            );
            return Some((Expansion::refusal(Problem::new(message)), Traffic::EVERYTHING));
        };
        kinds.into_iter().find_map(|kind| {
            Some((self.source.policy_for(&self.population.first(&kind).1).err()?, kind))
        })
    }
}
