//! Limits that all their senders share.
//!
//! To let more senders draw on one cuts traffic, though no verdict changes: the newcomers can use up
//! what the first users had.

use rustc_hash::FxHashMap;

use super::pins;
use crate::layout::{drops_invalid, is_closed};
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Cache, Evaluator, LimitScope, POLICY_TABLE, Role, Rule, Ruleset, order};
use crate::traffic::{Field, State, Traffic};

pub struct SharedLimits(Vec<Limit>);

#[derive(Default, PartialEq)]
struct Limit {
    /// The new connections that it matches, and the invalid packets that a closed default leaves to it.
    /// Those that an earlier rule allows count too, because that rule may be removed at any time.
    users: Traffic,
    /// Those of them that no rule ahead of it allows freely.
    drawing: Traffic,
    /// Those of them that draw on no other limit before it.
    direct: Traffic,
}

impl SharedLimits {
    pub fn of(ruleset: &Ruleset, cache: &Cache) -> Self {
        let Some(table) = ruleset.table(POLICY_TABLE) else { return Self(Vec::new()) };
        if !table.rules().any(|(_, rule)| has_shared_limit(rule)) {
            return Self(Vec::new());
        }
        let (evaluator, pinned) = (Evaluator::new(table, cache), pins::traffic(ruleset, cache));
        let (limiting, mut earlier) = (order::limiting_chains(table), Traffic::NOTHING);
        // All the rules that jump to one chain share its limit.
        let mut limits: FxHashMap<_, Limit> = FxHashMap::default();
        let mut free: FxHashMap<_, Vec<Traffic>> = FxHashMap::default();
        for (chain, rule) in table.rules().filter(|(_, rule)| rule.role() != Some(Role::Frame)) {
            let free = free.entry(&chain.name).or_default();
            let key = match rule.target().filter(|target| limiting.contains(*target)) {
                Some(target) => (target, None),
                None if has_shared_limit(rule) => (&*chain.name, Some(rule.fingerprint())),
                None => {
                    free.extend(
                        order::holds_source_rules(chain).then(|| evaluator.rule(rule).accept),
                    );
                    continue;
                }
            };
            let direction = frame_direction(&chain.name);
            let passing = direction.map_or_else(|| evaluator.passing(chain), Traffic::going);
            let meets_invalid =
                direction.is_some_and(|way| is_closed(table, way) && !drops_invalid(table, way));
            let states: &[_] =
                if meets_invalid { &[State::New, State::Invalid] } else { &[State::New] };
            let accepted = &(&evaluator.rule(rule).accept & &passing) & &Traffic::in_states(states);
            let matched = accepted.ignoring_limits();
            let users = (&(&matched - &when_crowded(&accepted)) - &pinned).without_loopback();
            let limit = limits.entry(key).or_default();
            limit.direct = &limit.direct | &(&users - &earlier);
            *free = vec![Traffic::union_of(free.drain(..))];
            limit.drawing = &limit.drawing | &(&users - &free[0]).ignoring_limits();
            limit.users = &limit.users | &users;
            earlier = &earlier | &matched;
        }
        Self(limits.into_values().filter(|limit| !limit.users.is_empty()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether these limits are sure to have no new users in `next`, which at most `opens` some traffic.
    pub fn are_untouched_by(&self, next: &Self, opens: &Traffic) -> bool {
        let all = Traffic::union_of(self.0.iter().map(|limit| limit.users.clone()));
        !opens.overlaps(&all)
            && next.0.iter().all(|limit| self.0.contains(limit) || !limit.users.overlaps(&all))
    }

    /// The connections that could use up, in `next`, a limit on which others depend now.
    /// `dropped` is what is dropped now, and then.
    pub fn newcomers(&self, next: &Self, dropped: [&Traffic; 2]) -> Traffic {
        let (before, after) = (self.without(dropped[0]), next.without(dropped[1]));
        let dependent = when_crowded(dropped[1]);
        let mut newcomers = Vec::new();
        for old in &before {
            let undisturbed = Traffic::union_of(after.iter().map(|new| new.keeps_safe_of(old)));
            let at_risk = &(&old.users - &undisturbed) & &dependent;
            for new in after.iter().filter(|new| new.users.overlaps(&at_risk)) {
                newcomers.extend([&new.users - &old.users, new.moved_up_from(old)]);
            }
        }
        Traffic::union_of(newcomers)
    }

    fn without(&self, dropped: &Traffic) -> Vec<Limit> {
        let denied = dropped.within_limits().ignoring_limits();
        let rest = |limit: &Limit| Limit {
            users: &limit.users - &denied,
            drawing: &limit.drawing - &denied,
            direct: &limit.direct - &denied,
        };
        self.0.iter().map(rest).collect()
    }
}

impl Limit {
    /// Those who would draw on it sooner than on `old`, because another rule no longer comes first.
    fn moved_up_from(&self, old: &Self) -> Traffic {
        &(&self.direct - &old.direct) | &(&self.drawing - &old.drawing)
    }

    /// The users of `old` who share this limit with nobody new.
    fn keeps_safe_of(&self, old: &Self) -> Traffic {
        match self.moved_up_from(old) {
            _ if !self.users.is_within(&old.users) => Traffic::NOTHING,
            moved_up if moved_up.is_empty() => self.users.clone(),
            moved_up => moved_up,
        }
    }
}

fn has_shared_limit(rule: &Rule) -> bool {
    rule.accepts_within() == Some(LimitScope::Shared)
}

/// The packets of slow senders that are in `traffic` once others have used up the shared limits.
fn when_crowded(traffic: &Traffic) -> Traffic {
    let load =
        [Field::RATE.is(0u8), Field::BURST.is(0u8), Field::OPEN.is(0u8), Field::CROWDED.is(1u8)];
    load.iter().fold(traffic.clone(), |traffic, load| &traffic & load).ignoring_limits()
}
