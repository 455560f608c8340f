//! The plan of every host between two versions of a source.

use std::collections::BTreeMap;

use serde::Serialize;

use super::changes::Changes;
use super::entries::openings;
use super::expectations::failed_tests;
use super::population::likeness;
use super::slice::Outcome;
use super::{Fleet, Hosts, Population, Whom};
use crate::input::Problem;
use crate::plan::{self, Feeds, Impact, Impacts, Plan, Scope, Unattended};
use crate::policy::Pin;
use crate::policy::hosts::{Host, Labels, NAME, Selector};
use crate::ruleset::{Cache, compile};
use crate::source::Source;
use crate::text::{at_most, listing};
use crate::traffic::Traffic;

/// Planning goes on host by host until plans times rules comes to this.
const WORK_FOR_EXACTNESS: usize = 30_000;
/// The effect of this many items is worked out one by one, in all plans together.
const MOST_DESCRIBED: usize = 2000;
/// A plan with more different effects than this has them summed up.
const MOST_EFFECTS: usize = 4;
/// Of what opens, and of what closes. The last one sums up the rest.
const MOST_LINES: usize = 20;

/// What the hosts' config says.
pub struct Terms<'a> {
    pub pins: &'a [Pin],
    pub feeds: Feeds,
    pub unattended: Unattended,
}

/// Which hosts to look at.
#[derive(Default)]
pub struct View {
    /// Those that have these labels.
    pub labels: Labels,
    /// All labels of the one host that is meant, if one may be.
    pub host: Option<Labels>,
}

#[derive(Default)]
pub struct Difference {
    pub opens: Vec<Effect>,
    pub closes: Vec<Effect>,
    /// Those that open anything come first.
    pub groups: Vec<Group>,
    /// The hosts outside the view that change too.
    pub others: Option<Whom>,
    /// The hosts that refuse the old version, so that their rules are not known.
    pub unknown: Option<Whom>,
    /// The hosts on which anything waits.
    pub waiting: Vec<Selector>,
    pub warnings: Vec<Problem>,
}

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
    /// Whether the [one host](View::host) is among them.
    pub has_the_host: bool,
    pub plan: Plan,
    /// `None` if they differ among the hosts, or there are too many plans to work them out.
    pub impacts: Option<Impacts>,
}

/// A group in the making.
struct Draft {
    plan: Plan,
    impacts: Option<Impacts>,
    shares: Vec<Share>,
}

/// What a plan does on some of its hosts.
struct Share {
    hosts: Hosts,
    effect: Scope,
    region: Traffic,
    is_exact: bool,
}

/// Fails if `new` is invalid on any host.
pub fn diff(
    old: &Source,
    new: &Source,
    view: &View,
    terms: &Terms<'_>,
) -> Result<Difference, Problem> {
    let mut warnings = Vec::new();
    let [before, after] = populations([old, new], view, &mut warnings);
    let (old, new) = (Fleet::new(old, before), Fleet::new(new, after));
    let entries = [&old, &new].map(|fleet| fleet.entries(&fleet.source.rules));
    let clash = new.clashes().into_iter().next().map(|(problem, _)| problem);
    let broken_guard = || new.broken_guards(&entries[1]).into_iter().next();
    clash.or_else(|| failed_tests(new.source).next()).or_else(broken_guard).map_or(Ok(()), Err)?;
    warnings.extend(new.blurred());
    warnings.extend(unreviewed(&old, &new));

    let (population, selector) = (&new.population, Selector::of_labels(&view.labels));
    let in_view = &old.population.select(&selector) | &population.select(&selector);
    let unknown = Traffic::union_of(old.clashes().into_iter().map(|(_, hosts)| hosts));
    let one = view.host.as_ref().filter(|_| !population.is_listed());
    let one = one.map_or(Traffic::NOTHING, |labels| population.exactly(labels));

    let changes = Changes::new([&old, &new], &entries);
    let (changed, mut backdrops) = (&changes.hosts() | &unknown, changes.backdrops());
    let slices = changes.slices(&(&(&changed & &in_view) - &unknown), &one)?;
    let (mut drafts, mut room) = (Vec::new(), at_most(MOST_DESCRIBED));
    for slice in &slices {
        let (backdrops, is_exact) = backdrops.of(slice, WORK_FOR_EXACTNESS / slices.len());
        for (hosts, backdrop) in backdrops {
            let Outcome { plan, impacts, effect } = slice.plan(backdrop, terms, &mut room)?;
            let share = Share { hosts, effect, region: slice.region.clone(), is_exact };
            Draft::add(&mut drafts, plan, impacts, share);
        }
    }
    drafts.sort_by_key(|draft| draft.shares.iter().all(|share| share.effect.opens.is_empty()));

    let whom = |hosts: Hosts| (!hosts.is_empty()).then(|| population.whom(&hosts));
    let waiting = drafts.iter().filter(|draft| !draft.plan.staged.is_empty());
    let groups = |drafts: Vec<Draft>| {
        let all = Vec::from_iter(drafts.iter().map(Draft::hosts));
        let is_alone =
            |at: usize| (0..all.len()).all(|other| other == at || !all[other].overlaps(&all[at]));
        let groups = drafts.into_iter().enumerate().map(|(at, draft)| Group {
            hosts: population.whom(&all[at]),
            is_exact: draft.shares.iter().all(|share| share.is_exact) || is_alone(at),
            has_the_host: all[at].overlaps(&one),
            plan: draft.plan,
            impacts: draft.impacts,
        });
        groups.collect()
    };
    Ok(Difference {
        opens: effects(&drafts, |effect| &effect.opens, population),
        closes: effects(&drafts, |effect| &effect.closes, population),
        waiting: population.selectors(&Traffic::union_of(waiting.map(Draft::hosts))),
        others: whom(&changed - &in_view),
        unknown: whom(&unknown & &in_view),
        groups: groups(drafts),
        warnings,
    })
}

/// The same hosts under the same numbers, with the labels that each version gives them.
fn populations(sources: [&Source; 2], view: &View, warnings: &mut Vec<Problem>) -> [Population; 2] {
    let listed = sources.iter().flat_map(|source| source.inventory.hosts());
    let mut own = BTreeMap::from_iter(listed.map(|host| {
        (host.name.to_ascii_lowercase(), Labels::from([(NAME.into(), host.name.clone())]))
    }));
    if own.is_empty() {
        let asked = [&view.labels].into_iter().chain(&view.host).map(Selector::of_labels);
        let asked = Vec::from_iter(asked);
        let stated = || sources.iter().flat_map(|source| &source.selectors).map(|(_, it)| it);
        return [(); 2].map(|()| Population::kinds(stated().chain(&asked)));
    }

    for (side, verb) in [(0, "joins"), (1, "leaves")] {
        let absent = own.values().filter(|it| sources[side].inventory.get(&it[NAME]).is_none());
        let absent = Vec::from_iter(absent.map(|labels| labels[NAME].clone()));
        warnings.extend((!absent.is_empty()).then(|| {
            let names = listing(absent.into_iter());
            Problem::new(format!("a host that {verb} the inventory is planned as if its config had no labels: {names}"))
        }));
    }
    // As in a config, labels that are given for one host win over the inventory.
    let selector = Selector::of_labels(&view.labels);
    let is_in_view =
        |own: &Labels| sources.iter().any(|it| selector.selects(&it.inventory.complete(own)));
    if !own.values().any(is_in_view) {
        let message = format!(
            "no host of the inventory has {selector}, so the plan is for a host with these labels in its config"
        );
        warnings.push(Problem::new(message));
        let name = view.labels.get(NAME).cloned().unwrap_or_default();
        own.insert(name.to_ascii_lowercase(), view.labels.clone());
    }
    let host = |source: &Source, own: &Labels| {
        let name = own.get(NAME).cloned().unwrap_or_else(|| format!("a host with {selector}"));
        Host { name, labels: source.inventory.complete(own), ..Host::default() }
    };
    let key = likeness(&Vec::from_iter(own.values().map(|own| host(sources[1], own))));
    let mut own = Vec::from_iter(own.values());
    own.sort_by_cached_key(|own| key(&sources[1].inventory.complete(own)));
    sources.map(|source| Population::listing(own.iter().map(|own| host(source, own)).collect()))
}

/// A warning for the rules that change, but select no host. They may reach one that is not listed.
fn unreviewed(old: &Fleet<'_>, new: &Fleet<'_>) -> Option<Problem> {
    let [before, after] = [old, new].map(|fleet| {
        let idle =
            fleet.source.rules.iter().filter(|it| fleet.population.select(&it.hosts).is_empty());
        let key = |it: &crate::source::Scoped<std::sync::Arc<crate::policy::Rule>>| {
            (
                it.item.name.to_string(),
                it.hosts.clone(),
                crate::render::InWords::in_words(&*it.item),
            )
        };
        std::collections::BTreeSet::from_iter(idle.map(key))
    });
    let mut names =
        Vec::from_iter(before.symmetric_difference(&after).map(|(name, ..)| format!("`{name}`")));
    names.dedup();
    let message = |names: Vec<_>| {
        format!("these rules change, but select no host: {}", listing(names.into_iter()))
    };
    (!names.is_empty()).then(|| Problem::new(message(names)))
}

impl Draft {
    fn add(drafts: &mut Vec<Self>, plan: Plan, impacts: Option<Impacts>, share: Share) {
        if plan.additions.is_empty() && plan.staged.is_empty() {
            return;
        }
        let items =
            |plan: &Plan| Vec::from_iter(plan.staged.items.iter().map(|it| (it.id, it.kind)));
        let own = items(&plan);
        let twin = drafts
            .iter_mut()
            .find(|it| it.plan.additions == plan.additions && items(&it.plan) == own);
        let Some(twin) = twin else {
            return drafts.push(Self { plan, impacts, shares: vec![share] });
        };
        let words = |it: &Impacts| {
            let words = |it: &Impact| (it.words.clone(), it.besides.clone());
            Vec::from_iter(it.items.iter().chain([&it.whole]).map(words))
        };
        twin.impacts.take_if(|known| Some(words(known)) != impacts.as_ref().map(words));
        twin.shares.push(share);
    }

    fn hosts(&self) -> Hosts {
        Traffic::union_of(self.shares.iter().map(|share| share.hosts.clone()))
    }
}

/// One `side` of what the plans do, with the hosts that have the same effect together.
fn effects(drafts: &[Draft], side: fn(&Scope) -> &Traffic, population: &Population) -> Vec<Effect> {
    let baseline = Traffic::union_of(plan::baseline(&compile(None, &[]), &Cache::default()));
    let (new, mut effects) = (openings(), Vec::<(Traffic, Traffic, Hosts, bool)>::new());
    for draft in drafts {
        let shares =
            Vec::from_iter(draft.shares.iter().filter(|it| !side(&it.effect).is_within(&baseline)));
        let distinct = rustc_hash::FxHashSet::from_iter(shares.iter().map(|it| side(&it.effect)));
        let is_summed =
            distinct.len() > at_most(MOST_EFFECTS) || draft.shares.iter().any(|it| !it.is_exact);
        for alike in shares.chunks(if is_summed { shares.len().max(1) } else { 1 }) {
            let all = |part: &dyn Fn(&Share) -> &Traffic| {
                Traffic::union_of(alike.iter().map(|it| part(it).clone()))
            };
            let (traffic, hosts) = (all(&|it| side(&it.effect)), all(&|it| &it.hosts));
            match effects.iter_mut().find(|known| known.0 == traffic && known.3 != is_summed) {
                Some((_, _, known, _)) => *known = &*known | &hosts,
                None => effects.push((traffic, all(&|it| &it.region), hosts, !is_summed)),
            }
        }
    }
    if effects.len() > at_most(MOST_LINES) {
        let rest = effects.split_off(MOST_LINES - 1).into_iter();
        effects.extend(rest.reduce(|a, b| (&a.0 | &b.0, &a.1 | &b.1, &a.2 | &b.2, false)));
    }
    let described = effects.into_iter().map(|(traffic, region, hosts, is_exact)| Effect {
        hosts: population.whom(&hosts),
        connections: plan::connections(&traffic, &(&region & &new), &baseline),
        is_exact,
    });
    described.collect()
}
