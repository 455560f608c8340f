//! Which rules differ between two versions of a source, and on which hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::entries::{Entry, share_of};
use super::population::divide;
use super::slice::{Backdrops, Slice};
use super::{Fleet, Hosts};
use crate::input::Problem;
use crate::policy::{Action, Endpoint, Match, NatAction, Policy, Rule, SetName};
use crate::ruleset::Digest;
use crate::source::Setting;
use crate::traffic::{Direction, Family, Span, Traffic};

/// How many kinds of host may each get another change.
const MOST_SLICES: usize = 10_000;

/// Arrays of two hold what is before, and what is after.
pub struct Changes<'e> {
    fleets: [&'e Fleet<'e>; 2],
    /// The rules that go, and those that come. One whose sets get other members does both.
    pub changed: [Vec<(&'e Entry<'e>, Hosts)>; 2],
    steady: Vec<(&'e Entry<'e>, Hosts)>,
    /// For each thing that `defaults` can say, the hosts of which it is true.
    defaults: Vec<(Direction, [Hosts; 2])>,
}

impl<'e> Changes<'e> {
    pub fn new(
        fleets: [&'e Fleet<'e>; 2],
        entries: &'e [Vec<Entry<'e>>; 2],
        now: Timestamp,
    ) -> Self {
        let mut digests = BTreeMap::new();
        let mut key = |entry: &Entry<'_>| {
            let members = entry.sets.values().map(|members| {
                *digests.entry(Arc::as_ptr(members)).or_insert_with(|| {
                    Digest::of(Family::ALL.map(|it| crate::plan::members_digest(members.of(it))))
                })
            });
            Digest::of(members.chain([entry.version]))
        };
        let keys = entries.each_ref().map(|entries| Vec::from_iter(entries.iter().map(&mut key)));
        let mut having = [BTreeMap::<Digest, Hosts>::new(), BTreeMap::new()];
        for side in 0..2 {
            for (entry, key) in entries[side].iter().zip(&keys[side]) {
                let hosts = having[side].entry(*key).or_default();
                *hosts = &*hosts | &entry.hosts;
            }
        }
        let compared = |side: usize| {
            let others =
                keys[side].iter().map(|key| having[1 - side].get(key).cloned().unwrap_or_default());
            Vec::from_iter(entries[side].iter().zip(others))
        };
        let keep = |side, part: fn(&Hosts, &Hosts) -> Hosts| {
            let parts = compared(side)
                .into_iter()
                .map(|(entry, others)| (entry, part(&entry.hosts, &others)));
            Vec::from_iter(parts.filter(|(_, hosts)| !hosts.is_empty()))
        };

        let defaults = Direction::NAMED.into_iter().flat_map(|direction| {
            let actions =
                Action::ALL.map(|action| fleets.map(|it| it.with_default(direction, action)));
            let settings = [Setting::Log, Setting::Invalid { goes_to_rules: true }];
            let settings = settings.map(|setting| fleets.map(|it| it.stating(direction, setting)));
            actions.into_iter().chain(settings).map(move |hosts| (direction, hosts))
        });
        let mut steady = keep(1, |own, others| own & others);
        steady.retain(|(entry, _)| !entry.rule.has_ended(now));
        Self {
            fleets,
            changed: [0, 1].map(|side| keep(side, |own, others| own - others)),
            steady,
            defaults: defaults.collect(),
        }
    }

    /// Those on which anything differs.
    pub fn hosts(&self) -> Hosts {
        let by_rules = self.changed.iter().flatten().map(|(_, hosts)| hosts.clone());
        let by_defaults = self.defaults.iter().flat_map(|(_, [old, new])| [old - new, new - old]);
        Traffic::union_of(by_rules.chain(by_defaults))
    }

    pub fn backdrops(&self) -> Backdrops {
        let free = self.steady.iter().filter(|(entry, _)| !is_planned_as_it_is(entry));
        Backdrops::new(free.map(|(entry, hosts)| (*entry, hosts)))
    }

    /// Slices that between them have `hosts`. None has only some of those `apart`.
    pub fn slices(&self, hosts: &Hosts, apart: &Hosts) -> Result<Vec<Slice>, Problem> {
        let too_many = || {
            Problem::new(format!("this change differs among more than {MOST_SLICES} kinds of host"))
                .hint(
                    "review them in parts with `--label`, or list the real ones in an `inventory`",
                )
        };
        let by_rules = self.changed.iter().flatten().map(|(_, hosts)| hosts);
        let dividers =
            by_rules.chain(self.defaults.iter().flat_map(|(_, hosts)| hosts)).chain([apart]);
        let (limits, users) = (self.limits(), self.users());
        let mut slices = Vec::new();
        for alike in divide(hosts, dividers, MOST_SLICES).ok_or_else(too_many)? {
            let changed = self.changed.each_ref().map(|all| on(all, &alike));
            let (region, limits) = spread(self.region(&changed, &alike), &limits, &alike);
            let real =
                changed.iter().flatten().copied().chain(limits.iter().map(|(entry, _)| *entry));
            let named = BTreeSet::from_iter(real.flat_map(|entry| entry.sets.keys()));
            let users = Vec::from_iter(users.iter().filter(|((name, _), _)| named.contains(name)));

            let mut dividers = Vec::from_iter(limits.iter().map(|(_, hosts)| hosts.clone()));
            dividers.extend(users.iter().map(|(_, hosts)| (*hosts).clone()));
            for fleet in self.fleets {
                dividers.extend_from_slice(&fleet.by_members(named.iter().copied()));
                let sets = named.iter().filter_map(|name| fleet.source.sets.get(*name));
                dividers.extend(sets.map(|set| fleet.population.select(&set.hosts)));
            }
            for hosts in
                divide(&alike, &dividers, MOST_SLICES - slices.len()).ok_or_else(too_many)?
            {
                let policy = |side: usize| {
                    self.policy(side, [&changed[side][..], &on(&limits, &hosts)].concat(), &hosts)
                };
                let kept = users.iter().filter(|(_, theirs)| theirs.overlaps(&hosts));
                let kept_sets = kept.map(|(lookup, _)| (*lookup).clone()).collect();
                slices.push(Slice {
                    policies: [policy(0)?, policy(1)?],
                    kept_sets,
                    region: region.clone(),
                    hosts,
                });
            }
            if slices.len() >= MOST_SLICES {
                return Err(too_many());
            }
        }
        Ok(slices)
    }

    fn limits(&self) -> Vec<(&'e Entry<'e>, Hosts)> {
        self.steady.iter().filter(|(entry, _)| is_planned_as_it_is(entry)).cloned().collect()
    }

    /// For each of the kernel's sets, the hosts where a rule that does not change uses it.
    fn users(&self) -> BTreeMap<(SetName, Family), Hosts> {
        let mut users = BTreeMap::<_, Hosts>::new();
        for (entry, hosts) in &self.steady {
            for lookup in &entry.lookups {
                let known = users.entry(lookup.clone()).or_default();
                *known = &*known | hosts;
            }
        }
        users
    }

    /// The traffic whose verdict can change on `hosts`, whichever parts of the change are made.
    fn region(&self, changed: &[Vec<&Entry<'_>>; 2], hosts: &Hosts) -> Traffic {
        let by_rules = changed.iter().flatten().map(|entry| match entry.sets.is_empty() {
            true => entry.traffic.ignoring_limits(),
            // Its sets may have some of their old members and some of their new ones.
            false => {
                let rule = Arc::new(without_sets(entry.rule));
                self.fleets[1].entry(&rule, Traffic::EVERYTHING, Action::Deny).traffic
            }
        });
        let differing = self
            .defaults
            .iter()
            .filter(|(_, [old, new])| old.overlaps(hosts) != new.overlaps(hosts));
        Traffic::union_of(by_rules.chain(differing.map(|(direction, _)| share_of(*direction))))
    }

    fn policy(
        &self,
        side: usize,
        mut rules: Vec<&Entry<'_>>,
        hosts: &Hosts,
    ) -> Result<Policy, Problem> {
        let Fleet { source, population, .. } = self.fleets[side];
        let (_, labels) = population.first(hosts);
        rules.sort_by_key(|entry| entry.rule.key());
        let rules = rules.into_iter().map(|entry| entry.rule.clone()).collect();
        Ok(Policy {
            defaults: source.defaults_for(&labels)?,
            sets: source.sets_for(&labels),
            keeps: BTreeMap::new(),
            rules,
        })
    }
}

/// Whether `entry` does more than allow or deny, so that no backdrop can stand in for it.
fn is_planned_as_it_is(entry: &Entry<'_>) -> bool {
    entry.rule.is_limited() || entry.rule.nat.is_some()
}

fn on<'e>(rules: &[(&'e Entry<'e>, Hosts)], hosts: &Hosts) -> Vec<&'e Entry<'e>> {
    rules.iter().filter(|(_, theirs)| theirs.overlaps(hosts)).map(|(entry, _)| *entry).collect()
}

/// Newcomers to a limit affect all who share it, and NAT ties what is dialled to what arrives. Gives
/// `region` with those, and the rules with a limit or NAT that then reach into it.
fn spread<'e>(
    mut region: Traffic,
    limits: &[(&'e Entry<'e>, Hosts)],
    hosts: &Hosts,
) -> (Traffic, Vec<(&'e Entry<'e>, Hosts)>) {
    let mut outside =
        Vec::from_iter(limits.iter().filter(|(_, theirs)| theirs.overlaps(hosts)).cloned());
    let mut inside = Vec::new();
    loop {
        let reached =
            Vec::from_iter(outside.extract_if(.., |(entry, _)| entry.traffic.overlaps(&region)));
        if reached.is_empty() {
            return (region, inside);
        }
        region = Traffic::union_of(
            reached.iter().map(|(it, _)| it.traffic.ignoring_limits()).chain([region]),
        );
        inside.extend(reached);
    }
}

/// All that `rule` could match if its sets had any members.
fn without_sets(rule: &Rule) -> Rule {
    let fixed = |end: &Option<Endpoint>| end.clone().filter(|end| end.sets.is_empty());
    let matches = Match {
        from: fixed(&rule.matches.from),
        to: fixed(&rule.matches.to),
        ..rule.matches.clone()
    };
    let anyone = |clients: Endpoint| match clients.sets.is_empty() {
        true => clients,
        false => Endpoint {
            addresses: Family::ALL
                .map(|it| (it, Span::all(it.address_bytes())))
                .into_iter()
                .collect(),
            ..Endpoint::default()
        },
    };
    let nat =
        rule.nat.clone().map(|nat| NatAction { hairpin: nat.hairpin.clone().map(anyone), ..nat });
    Rule { matches, except: Vec::new(), limit: None, cap: None, nat, ..rule.clone() }
}
