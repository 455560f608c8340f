//! What decides on a new connection, in the order in which a host asks.

use std::fmt;

use super::entries::{Entry, share_of};
use super::{Fleet, Hosts, nat};
use crate::plan::{self, pins};
use crate::policy::{Action, NatAction, Pin, Rule};
use crate::render::prose;
use crate::ruleset::{Cache, compile};
use crate::text::listing;
use crate::traffic::{Direction, Traffic};

#[derive(Clone)]
pub enum Decider<'s> {
    Pin(String),
    Baseline,
    Rule(&'s Rule),
    Default(Direction),
}

#[derive(Clone)]
pub struct Link<'s> {
    pub by: Decider<'s>,
    pub action: Action,
    pub hosts: Hosts,
    pub traffic: Traffic,
}

pub struct Chain<'s>(pub Vec<Link<'s>>);

impl<'s> Chain<'s> {
    /// The source's rules and defaults, without what a host adds.
    pub fn of_source(fleet: &Fleet<'s>, entries: &[Entry<'s>]) -> Self {
        let (translating, mut rules): (Vec<_>, Vec<_>) =
            entries.iter().partition(|it| it.rule.nat.is_some());
        let denies =
            Vec::from_iter(rules.iter().copied().filter(|it| it.rule.action != Action::Allow));
        let diverted = translating.iter().flat_map(|entry| nat::links(entry, &denies));
        let admitted = translating.iter().map(|entry| Link {
            by: Decider::Rule(entry.rule),
            action: Action::Allow,
            hosts: entry.hosts.clone(),
            traffic: &entry.translations.arriving(&Traffic::EVERYTHING) & &entry.traffic,
        });
        rules.sort_by_key(|entry| (entry.rule.action == Action::Allow, entry.rule.is_limited()));
        let rules = rules.into_iter().map(|entry| Link {
            by: Decider::Rule(entry.rule),
            action: entry.rule.action,
            hosts: entry.hosts.clone(),
            traffic: entry.traffic.clone(),
        });
        let defaults = Direction::NAMED.into_iter().flat_map(|direction| {
            Action::ALL.map(|action| Link {
                by: Decider::Default(direction),
                action,
                hosts: fleet.with_default(direction, action),
                traffic: share_of(direction),
            })
        });
        let links = diverted.chain(rules).chain(admitted).chain(defaults);
        Self(links.filter(|link| !link.hosts.is_empty()).collect())
    }

    /// With `pins` and the baseline in their places.
    pub fn of_hosts(fleet: &Fleet<'s>, entries: &[Entry<'s>], pins: &[Pin]) -> Self {
        let Self(mut links) = Self::of_source(fleet, entries);
        let allow =
            |by, traffic| Link { by, action: Action::Allow, hosts: Traffic::EVERYTHING, traffic };
        let [early, late] = plan::baseline(&compile(None, &[]), &Cache::default());
        let defaults = links.partition_point(|link| matches!(link.by, Decider::Rule(_)));
        links.insert(defaults, allow(Decider::Baseline, late));
        let pins =
            pinned(pins).into_iter().map(|(name, traffic)| allow(Decider::Pin(name), traffic));
        Self(pins.chain([allow(Decider::Baseline, early)]).chain(links).collect())
    }

    /// The links that have a say in `traffic`.
    pub fn about(&self, traffic: &Traffic) -> Self {
        Self(self.0.iter().filter(|link| link.traffic.overlaps(traffic)).cloned().collect())
    }

    /// The links of `hosts`, which all have the same ones, with no mention of hosts left in them.
    pub fn on(&self, hosts: &Hosts) -> Self {
        let own = self.0.iter().filter(|link| link.hosts.overlaps(hosts));
        Self(own.map(|link| Link { hosts: Traffic::EVERYTHING, ..link.clone() }).collect())
    }

    /// Each link that decides on some of `traffic`, and that part. Both may speak of hosts.
    pub fn fates(&self, mut traffic: Traffic) -> impl Iterator<Item = (&Link<'s>, Traffic)> {
        self.0.iter().filter_map(move |link| {
            if !link.traffic.overlaps(&traffic) {
                return None;
            }
            let part = &traffic & &(&link.traffic & &link.hosts);
            traffic = &traffic - &part;
            (!part.is_empty()).then_some((link, part))
        })
    }
}

/// Each pin's name, and what it accepts.
pub fn pinned(pins: &[Pin]) -> Vec<(String, Traffic)> {
    let each = pins::each(&compile(None, pins), &Cache::default());
    each.into_iter().map(|(unit, traffic)| (unit.name.clone(), traffic)).collect()
}

impl Decider<'_> {
    /// That of its unit on a host.
    pub fn name(&self) -> String {
        match self {
            Self::Pin(name) => name.clone(),
            Self::Baseline => "baseline".into(),
            Self::Rule(rule) => rule.name.to_string(),
            Self::Default(direction) => format!("default {direction}"),
        }
    }
}

impl fmt::Display for Decider<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pin(name) => write!(f, "pin `{name}`"),
            Self::Baseline => f.write_str("the baseline"),
            Self::Rule(rule) => {
                let names = rule.matches.names().map(ToString::to_string);
                let names =
                    Some(listing(Vec::from_iter(names).into_iter())).filter(|it| !it.is_empty());
                let targets =
                    rule.nat.iter().flat_map(NatAction::translations).map(|it| it.to_string());
                let targets = targets.reduce(|one, other| format!("{one} or {other}"));
                let remarks =
                    [names.map(|names| format!("for {names}")), prose::limits(rule), targets];
                write!(f, "{} at {}{}", rule.title(), rule.place, prose::until(rule.expires))?;
                remarks.iter().flatten().try_for_each(|remark| write!(f, " ({remark})"))
            }
            Self::Default(direction) => write!(f, "the {direction} default"),
        }
    }
}
