//! Deciding, by their effect on packets, which changes may go now and which must wait together.

use std::cell::OnceCell;

use super::apply::apply;
use super::change::{Change, Kind};
use super::desired::Desired;
use super::groups::Groups;
use super::nat::{Passing, attainable};
use super::shared_limits::SharedLimits;
use crate::ruleset::{Cache, Role, Ruleset, Table, Translations};
use crate::traffic::Traffic;

pub struct Safety<'a> {
    current: &'a Ruleset,
    desired: &'a Desired,
    cache: &'a Cache,
    dropped: OnceCell<Traffic>,
    unwanted: OnceCell<Traffic>,
    limits: OnceCell<SharedLimits>,
}

impl<'a> Safety<'a> {
    pub fn new(current: &'a Ruleset, desired: &'a Desired, cache: &'a Cache) -> Self {
        let (dropped, unwanted, limits) = Default::default();
        Self { current, desired, cache, dropped, unwanted, limits }
    }

    /// What `ruleset` drops. Where there is NAT, that includes each packet with any NAT but its own.
    pub fn dropped_by(&self, ruleset: &Ruleset) -> Traffic {
        match self.has_nat() {
            true => !&Passing::remotely(ruleset, self.cache).delivered(),
            false => self.cache.dropped_remotely(ruleset),
        }
    }

    fn has_nat(&self) -> bool {
        [self.current, &self.desired.ruleset].iter().flat_map(|it| &it.tables).any(Table::has_nat)
    }

    /// Marks as waiting each change that would cut traffic, or open what nobody asked for.
    /// Gives the result of the others, if there are any.
    pub fn settle(&self, changes: &mut [Change]) -> Option<Ruleset> {
        let remote = Traffic::EVERYTHING.without_loopback();
        loop {
            // With nothing left waiting, the result is what was asked for, so it cannot leak.
            let is_harmless = changes.iter().all(Change::needs_no_judging);
            let mut free: Vec<_> =
                changes.iter_mut().filter(|change| change.waits_as.is_none()).collect();
            if free.is_empty() {
                return None;
            }
            let next = apply(self.current, self.desired, free.iter().map(|change| &**change));
            let limits = (!self.limits().is_empty()).then(|| SharedLimits::of(&next, self.cache));
            if is_harmless && !limits.as_ref().is_some_and(|after| self.may_crowd(after, &free)) {
                return Some(next);
            }
            // A pin opens only itself, and must go in whatever else is wrong.
            free.retain(|change| change.role != Some(Role::Pin));
            if free.is_empty() {
                return Some(next);
            }
            let dropped = self.dropped_by(&next);
            let by_feeds = self.dropped_with(
                free.iter().filter(|change| change.is_feed).map(|feed| &**feed).collect(),
            );
            let (cut, leaked) = (&(&dropped - self.dropped()) - &by_feeds, self.leaked(&dropped));
            let newcomers =
                limits.map(|after| self.newcomers(&after, &dropped, &free)).unwrap_or_default();
            let overhelped = &self.wrongly_helped(free.iter().map(|change| &**change)) - &dropped;
            if !cut.overlaps(&remote)
                && [&leaked, &newcomers, &overhelped].iter().all(|it| it.is_empty())
            {
                return Some(next);
            }
            for change in &mut free {
                if !change.is_feed && (&change.scope.closes & &remote).overlaps(&cut) {
                    change.waits_as = Some(Kind::Restrict);
                } else if change.scope.opens.overlaps(&leaked)
                    || change.helped.overlaps(&overhelped)
                {
                    change.waits_as =
                        Some(if change.removals > 0 { Kind::Remove } else { Kind::Add });
                } else if !change.is_feed && change.scope.opens.overlaps(&newcomers) {
                    change.wait_for_crowding();
                }
            }
            // A new name or place opens nothing, but can put a rule behind another that has a limit.
            if !newcomers.is_empty() && free.iter().all(|change| change.waits_as.is_none()) {
                let moved = free.iter_mut().filter(|change| change.takes_over.overlaps(&newcomers));
                moved.for_each(|change| change.wait_for_crowding());
            }
            // When the effect cannot be traced to any one change, they all wait.
            if free.iter().all(|change| change.waits_as.is_none()) {
                free.iter_mut().for_each(|change| change.waits_as = Some(Kind::Restrict));
            }
        }
    }

    /// The connections that `changes` give a helper, though the source drops them. For as long as one
    /// still passes, the helper opens transfers for it that may have been closed.
    fn wrongly_helped<'c>(&self, changes: impl Iterator<Item = &'c Change>) -> Traffic {
        let helped = Traffic::union_of(changes.map(|change| change.helped.clone()));
        if helped.is_empty() || self.dropped().is_empty() {
            return Traffic::NOTHING;
        }
        self.unwanted_in(&helped.without_loopback())
    }

    fn limits(&self) -> &SharedLimits {
        self.limits.get_or_init(|| SharedLimits::of(self.current, self.cache))
    }

    /// A quick test of whether `changes`, which lead to the limits `after`, may give one new users.
    fn may_crowd(&self, after: &SharedLimits, changes: &[&mut Change]) -> bool {
        let others = changes.iter().filter(|change| !change.is_feed);
        let opens = Traffic::union_of(others.map(|change| change.scope.opens.clone()));
        !self.limits().are_untouched_by(after, &opens)
    }

    /// Who would newly share one of the limits `after`, apart from senders that a feed no longer lists.
    fn newcomers(
        &self,
        after: &SharedLimits,
        dropped: &Traffic,
        changes: &[&mut Change],
    ) -> Traffic {
        let feeds = changes.iter().filter(|change| change.is_feed);
        let freed = Traffic::union_of(feeds.map(|feed| feed.scope.opens.possibly()));
        &self.limits().newcomers(after, [self.dropped(), dropped]) - &freed
    }

    /// What is dropped once `changes` alone are made, if there are any.
    fn dropped_with(&self, changes: Vec<&Change>) -> Traffic {
        if changes.is_empty() {
            return Traffic::NOTHING;
        }
        self.dropped_by(&apply(self.current, self.desired, changes))
    }

    /// Groups waiting changes so that no choice of whole groups allows traffic that both the live
    /// rules and the source drop.
    ///
    /// All the changes together give exactly what the source asks for. So if one opens such traffic,
    /// others close it again, and the opener is grouped with each of those.
    pub fn group(&self, changes: Vec<Change>) -> Vec<Vec<Change>> {
        let mut groups = Groups::new(changes.len());
        let positions: rustc_hash::FxHashMap<_, _> =
            changes.iter().enumerate().map(|(at, change)| (change.key, at)).collect();
        for (at, change) in changes.iter().enumerate() {
            if let Some(other) = change.relies_on.and_then(|key| positions.get(&key)) {
                groups.join(at, *other);
            }
        }
        let closers: Vec<_> = changes
            .iter()
            .enumerate()
            .filter(|(_, change)| !change.scope.closes.is_empty())
            .collect();
        let openers: Vec<_> = changes
            .iter()
            .enumerate()
            .filter(|(_, change)| !change.scope.opens.is_empty())
            .collect();
        if !closers.is_empty() && !openers.is_empty() {
            let still_dropped =
                match openers.iter().all(|(_, opener)| opener.scope.closes.is_empty()) {
                    true => self.dropped_with(openers.iter().map(|(_, opener)| *opener).collect()),
                    false => Traffic::NOTHING,
                };
            let closable =
                Traffic::union_of(closers.iter().map(|(_, closer)| closer.scope.closes.clone()));
            let mut at_risk = self.unwanted_in(&(&(self.dropped() & &closable) - &still_dropped));
            if self.has_nat() {
                let sides = [self.current, &self.desired.ruleset]
                    .map(|it| Translations::of(&it.tables, self.cache));
                at_risk = &at_risk & &attainable(&changes, &sides);
            }
            for (at, opener) in &openers {
                let exposed = &opener.scope.opens & &at_risk;
                if !exposed.is_empty() {
                    let guards =
                        closers.iter().filter(|(_, closer)| closer.scope.closes.overlaps(&exposed));
                    guards.for_each(|(other, _)| groups.join(*at, *other));
                }
            }
        }
        for (at, change) in changes.iter().enumerate().filter(|it| !it.1.helped.is_empty()) {
            let exposed = &self.wrongly_helped([change].into_iter()) - self.dropped();
            let guards =
                closers.iter().filter(|(_, closer)| closer.scope.closes.overlaps(&exposed));
            guards.for_each(|(other, _)| groups.join(at, *other));
        }
        groups.split(changes)
    }

    /// What is dropped now. Loopback is left out of all of this: the baseline keeps it open.
    fn dropped(&self) -> &Traffic {
        self.dropped.get_or_init(|| self.dropped_by(self.current))
    }

    /// The traffic that is dropped now and by the source, but not by rules that drop only `dropped`.
    pub fn leaked(&self, dropped: &Traffic) -> Traffic {
        self.unwanted_in(&(self.dropped() - dropped))
    }

    /// The part of `traffic` that is not asked for.
    fn unwanted_in(&self, traffic: &Traffic) -> Traffic {
        if traffic.is_empty() {
            return Traffic::NOTHING;
        }
        let unwanted = self.unwanted.get_or_init(|| self.dropped_by(&self.desired.ruleset));
        let traffic = (traffic & unwanted).without_loopback();
        if !self.has_nat() {
            return traffic;
        }
        // A published connection that passes now is no opening when it gets another sender.
        &traffic - &(&Traffic::after_dnat() - self.dropped()).for_any_nat()
    }
}
