//! Hosts with the same plan, and hosts on which a change has the same effect, taken together.

use rustc_hash::FxHashSet;
use serde::Serialize;

use super::slice::Outcome;
use super::{Hosts, Population, Whom};
use crate::plan::{self, Impact, Impacts, Kind, Plan, Scope};
use crate::ruleset::{Cache, compile, openings};
use crate::text::at_most;
use crate::traffic::{Direction, Traffic};

/// A plan with more different effects than this has them summed up.
const MOST_EFFECTS: usize = 4;
/// Of what opens, and of what closes. The last one sums up the rest.
const MOST_LINES: usize = 20;

/// The new connections that the change opens, or those that it closes, once all of it is approved.
#[derive(Serialize)]
pub struct Effect {
    pub hosts: Whom,
    pub connections: String,
    /// If not, this is the most that it does on any of them.
    pub is_exact: bool,
}

/// Hosts that have the same plan.
pub struct Group {
    pub hosts: Whom,
    /// If not, each of the hosts has this plan or another, by the other rules that it has.
    pub is_exact: bool,
    /// Whether the [one host](super::View::host) is among them.
    pub has_the_host: bool,
    pub plan: Plan,
    /// `None` if they differ among the hosts, or there are too many plans to work them out.
    pub impacts: Option<Impacts>,
}

#[derive(Default)]
pub struct Groups(Vec<Draft>);

struct Draft {
    plan: Plan,
    impacts: Option<Impacts>,
    shares: Vec<(Share, Scope)>,
}

/// Some of the hosts that have a plan.
#[derive(Clone)]
pub struct Share {
    pub hosts: Hosts,
    /// The traffic that the change can affect there.
    pub region: Traffic,
    /// If not, the plan is only one extreme of theirs.
    pub is_exact: bool,
}

impl Groups {
    pub fn add(&mut self, Outcome { plan, impacts, effect }: Outcome, share: Share) {
        if plan.additions.is_empty() && plan.staged.is_empty() {
            return;
        }
        let is_twin = |it: &&mut Draft| {
            it.plan.additions == plan.additions && listed(&it.plan).eq(listed(&plan))
        };
        let Some(twin) = self.0.iter_mut().find(is_twin) else {
            return self.0.push(Draft { plan, impacts, shares: vec![(share, effect)] });
        };
        let words = |it: &Impacts| {
            let words = |it: &Impact| (it.words.clone(), it.besides.clone());
            Vec::from_iter(it.items.iter().chain([&it.whole]).map(words))
        };
        twin.impacts.take_if(|known| Some(words(known)) != impacts.as_ref().map(words));
        twin.shares.push((share, effect));
    }

    /// The hosts on which anything waits.
    pub fn waiting(&self) -> Hosts {
        Traffic::union_of(self.0.iter().filter(|it| !it.plan.staged.is_empty()).map(Draft::hosts))
    }

    pub fn may_close(&self, traffic: &Traffic) -> bool {
        let (new, mut items) =
            (traffic & &openings(), self.0.iter().flat_map(|it| &it.plan.staged.items));
        items.any(|item| item.may_close().overlaps(&new))
    }

    /// One `side` of what the plans do.
    pub fn effects(&self, side: fn(&Scope) -> &Traffic, population: &Population) -> Vec<Effect> {
        let baseline = Traffic::union_of(plan::baseline(&compile(None, &[]), &Cache::default()));
        let sum = |(a, one): (Share, Traffic), (b, other): (Share, Traffic)| {
            (Share { is_exact: false, ..a.join(&b) }, &one | &other)
        };
        let mut lines = Vec::<(Share, Traffic)>::new();
        for draft in &self.0 {
            let own =
                draft.shares.iter().map(|(share, effect)| (share.clone(), side(effect).clone()));
            let mut own = Vec::from_iter(own.filter(|(_, traffic)| !traffic.is_within(&baseline)));
            let distinct = FxHashSet::from_iter(own.iter().map(|(_, traffic)| traffic)).len();
            if distinct > at_most(MOST_EFFECTS) || own.iter().any(|(share, _)| !share.is_exact) {
                own = Vec::from_iter(own.into_iter().reduce(sum));
            }
            for (share, traffic) in own {
                let is_twin =
                    |it: &&mut (Share, _)| it.1 == traffic && it.0.is_exact == share.is_exact;
                match lines.iter_mut().find(is_twin) {
                    Some((twin, _)) => *twin = twin.join(&share),
                    None => lines.push((share, traffic)),
                }
            }
        }
        if lines.len() > at_most(MOST_LINES) {
            let rest = lines.split_off(MOST_LINES - 1);
            lines.extend(rest.into_iter().reduce(sum));
        }
        // An exception must not seem to be one of another direction.
        let words = |traffic: &Traffic, region: &Traffic| {
            let ways = Direction::ALL.map(|way| &Traffic::going(way) & &openings());
            let parts = ways.iter().map(|way| [traffic & way, region & way]);
            let parts = parts.filter(|[part, _]| !part.is_within(&baseline));
            Vec::from_iter(parts.map(|[part, whole]| plan::connections(&part, &whole, &baseline)))
                .join("; ")
        };
        let described = lines.into_iter().map(|(share, traffic)| Effect {
            hosts: population.whom(&share.hosts),
            connections: words(&traffic, &share.region),
            is_exact: share.is_exact,
        });
        described.collect()
    }

    /// Those that open anything come first. `one` is the host that the view may mean.
    pub fn finish(mut self, one: &Hosts, population: &Population) -> Vec<Group> {
        self.0.sort_by_key(|draft| draft.shares.iter().all(|(_, effect)| effect.opens.is_empty()));
        let all = Vec::from_iter(self.0.iter().map(Draft::hosts));
        let groups =
            self.0.into_iter().zip(&all).map(|(Draft { plan, impacts, shares }, hosts)| {
                // A removal waits whatever the other rules are. A deny may be harmless on some hosts.
                let is_fixed =
                    plan.staged.items.iter().all(|it| it.kind == Kind::Remove && !it.is_group());
                let is_alone = || all.iter().filter(|other| other.overlaps(hosts)).count() == 1;
                Group {
                    hosts: population.whom(hosts),
                    is_exact: shares.iter().all(|(share, _)| share.is_exact)
                        || (is_fixed && is_alone()),
                    has_the_host: hosts.overlaps(one),
                    plan,
                    impacts,
                }
            });
        groups.collect()
    }
}

impl Draft {
    fn hosts(&self) -> Hosts {
        Traffic::union_of(self.shares.iter().map(|(share, _)| share.hosts.clone()))
    }
}

impl Share {
    fn join(&self, other: &Self) -> Self {
        Self {
            hosts: &self.hosts | &other.hosts,
            region: &self.region | &other.region,
            is_exact: self.is_exact,
        }
    }
}

/// What a review lists of each item that waits.
fn listed(plan: &Plan) -> impl Iterator<Item = impl PartialEq> {
    plan.staged.items.iter().map(|item| (item.id, item.kind, &item.line))
}
