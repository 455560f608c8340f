//! A change as some hosts see it, cut down to what can bear on their plan.
//!
//! The planner gets the rules that change, and those with a limit or NAT. All the other rules become one
//! allow and one deny, which match only within the traffic that the change can affect.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Hosts;
use super::diff::Terms;
use super::entries::Entry;
use super::population::{by_hosts, divide};
use crate::input::Problem;
use crate::plan::records::Resolved;
use crate::plan::{self, Desired, Impacts, Plan, Scope};
use crate::policy::{Action, Endpoint, Match, Policy, Rule, RuleName, SetName};
use crate::ruleset::Cache;
use crate::traffic::{Direction, Family, Traffic};

/// Even an empty policy costs as much to plan as this many rules.
const FRAME: usize = 20;

/// The same change, and the same traffic that it can affect, on all of some hosts.
pub struct Slice {
    pub hosts: Hosts,
    /// Before and after. They have no stand-ins yet.
    pub policies: [Policy; 2],
    /// The kernel's sets that rules which are left out keep in the tables.
    pub kept_sets: BTreeSet<(SetName, Family)>,
    pub region: Traffic,
}

/// What the rules that are left out allow, and what they deny.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Backdrop {
    allowed: Traffic,
    denied: Traffic,
}

/// The rules that do not change and have no limit, by the hosts that have them.
pub struct Backdrops {
    groups: Vec<(Hosts, Backdrop)>,
    /// What each rule matches.
    rules: Vec<Traffic>,
    /// For the last region that was asked about.
    clipped: Option<Clipped>,
}

struct Clipped {
    region: Traffic,
    groups: Vec<(Hosts, Backdrop)>,
    /// How many rules reach into the region.
    size: usize,
}

/// The backdrops of one slice.
pub struct Variants {
    pub backdrops: Vec<(Hosts, Backdrop)>,
    /// If not, they are the two extremes, each for all of its hosts.
    pub is_exact: bool,
    /// What planning with one of them costs, in rules.
    pub weight: usize,
}

pub struct Outcome {
    pub plan: Plan,
    pub impacts: Option<Impacts>,
    /// On new connections, once all is approved.
    pub effect: Scope,
}

impl Backdrops {
    pub fn new<'e>(rules: impl Iterator<Item = (&'e Entry<'e>, &'e Hosts)>) -> Self {
        let lists = by_hosts(rules.map(|(entry, hosts)| (hosts.clone(), entry)));
        let rules = lists.iter().flat_map(|(_, all)| all).map(|it| it.traffic.clone()).collect();
        let groups = lists.into_iter().map(|(hosts, all)| {
            let [allowed, denied] = [true, false].map(|allows| {
                let own = all.iter().filter(|it| (it.rule.action == Action::Allow) == allows);
                Traffic::union_of(own.map(|it| it.traffic.clone()))
            });
            (hosts, Backdrop { allowed, denied })
        });
        Self { groups: groups.collect(), rules, clipped: None }
    }

    /// Each backdrop that the hosts of `slice` have, unless planning with all takes more than `work`.
    pub fn of(&mut self, slice: &Slice, work: usize) -> Variants {
        let Slice { hosts, region, .. } = slice;
        self.clipped.take_if(|known| known.region != *region);
        let Clipped { groups, size, .. } = self.clipped.get_or_insert_with(|| {
            let clip = |(hosts, it): &(Hosts, Backdrop)| {
                (
                    hosts.clone(),
                    Backdrop { allowed: &it.allowed & region, denied: &it.denied & region },
                )
            };
            let size = self.rules.iter().filter(|rule| rule.overlaps(region)).count();
            let groups = self.groups.iter().map(clip).filter(|(_, it)| *it != Backdrop::default());
            Clipped { region: region.clone(), groups: groups.collect(), size }
        });
        let own = groups.iter().filter(|(theirs, _)| theirs.overlaps(hosts));
        let (shared, mut partial): (Vec<_>, Vec<_>) =
            own.partition(|(theirs, _)| hosts.is_within(theirs));
        let shared = Backdrop::of_all(shared.into_iter().map(|(_, it)| it));
        partial.retain(|(_, it)| {
            !(it.allowed.is_within(&shared.allowed) && it.denied.is_within(&shared.denied))
        });

        let weight = FRAME + *size + slice.policies.iter().map(|it| it.rules.len()).sum::<usize>();
        let most = (work / weight).max(2);
        let Some(parts) = divide(hosts, partial.iter().map(|(theirs, _)| theirs), most) else {
            let all =
                partial.iter().map(|(_, it)| it.allowed.clone()).chain([shared.allowed.clone()]);
            let open = Backdrop { allowed: Traffic::union_of(all), ..shared.clone() };
            let backdrops = vec![(hosts.clone(), open), (hosts.clone(), shared)];
            return Variants { backdrops, is_exact: false, weight };
        };
        let mut backdrops = Vec::<(Hosts, Backdrop)>::new();
        for part in parts {
            let own = partial.iter().filter(|(theirs, _)| theirs.overlaps(&part));
            let backdrop = Backdrop::of_all(own.map(|(_, it)| it).chain([&shared]));
            match backdrops.iter_mut().find(|(_, known)| *known == backdrop) {
                Some((hosts, _)) => *hosts = &*hosts | &part,
                None => backdrops.push((part, backdrop)),
            }
        }
        Variants { backdrops, is_exact: true, weight }
    }
}

impl Backdrop {
    fn of_all<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let (allowed, denied): (Vec<_>, Vec<_>) =
            parts.map(|it| (it.allowed.clone(), it.denied.clone())).unzip();
        Self { allowed: Traffic::union_of(allowed), denied: Traffic::union_of(denied) }
    }
}

impl Slice {
    pub fn plan(
        &self,
        backdrop: Backdrop,
        terms: &Terms<'_>,
        describes_items: bool,
    ) -> Result<Outcome, Problem> {
        let anything = || Match { directions: Direction::NAMED.into(), ..Match::default() };
        let mut stand_ins = vec![
            (stand_in("allowed", Action::Allow, anything()), backdrop.allowed),
            (stand_in("denied", Action::Deny, anything()), backdrop.denied),
        ];
        stand_ins.extend(self.kept_sets.iter().map(|(name, family)| {
            let from = Some(Endpoint { sets: vec![name.clone()], ..Endpoint::default() });
            let matches = Match { from, family: Some(*family), ..anything() };
            (stand_in(&format!("{name} {family}"), Action::Deny, matches), Traffic::NOTHING)
        }));
        let [before, after] = self.policies.each_ref().map(|policy| {
            let rules =
                stand_ins.iter().map(|(rule, _)| rule).chain(&policy.rules).cloned().collect();
            let desired = Desired::new(Some(&Policy { rules, ..policy.clone() }), terms.pins);
            Arc::new(desired.with_feeds(terms.feeds.clone())).as_of(terms.now, &Resolved::default())
        });
        let cache = Cache::with_stand_ins(
            stand_ins.into_iter().map(|(rule, it)| (rule.name.to_string(), it)),
        );

        let plan = Plan::new(&before.ruleset, &after, terms.unattended, &cache);
        let plan = plan.map_err(|error| Problem::new(error.to_string()))?;
        let effect = plan::effect_on_connections(&before.ruleset, &after.ruleset, &cache);
        let impacts = describes_items.then(|| plan.impacts(&after, &cache));
        Ok(Outcome { impacts, plan, effect })
    }
}

fn stand_in(name: &str, action: Action, matches: Match) -> Arc<Rule> {
    Arc::new(Rule::new(RuleName::reserved(name), action, matches))
}
