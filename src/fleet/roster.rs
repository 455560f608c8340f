//! The hosts that a comparison of two versions is about, and what changes though no plan shows it.

use std::collections::{BTreeMap, BTreeSet};

use super::diff::View;
use super::population::likeness;
use super::{Fleet, Population};
use crate::input::Problem;
use crate::policy::hosts::{Host, Labels, NAME, Selector};
use crate::render::InWords;
use crate::source::Source;
use crate::text::listing;

/// The same hosts under the same numbers, with the labels that each version gives them.
pub fn populations(
    sources: [&Source; 2],
    view: &View,
    warnings: &mut Vec<Problem>,
) -> [Population; 2] {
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
pub fn unreviewed(fleets: [&Fleet<'_>; 2]) -> Option<Problem> {
    let [before, after] = fleets.map(|Fleet { source, population, .. }| {
        let idle = source.rules.iter().filter(|it| population.select(&it.hosts).is_empty());
        BTreeSet::from_iter(idle.map(|it| (&it.item.name, &it.hosts, it.item.in_words())))
    });
    let names = BTreeSet::from_iter(before.symmetric_difference(&after).map(|(name, ..)| name));
    let listed = listing(names.iter().map(|name| format!("`{name}`")));
    (!names.is_empty())
        .then(|| Problem::new(format!("these rules change, but select no host: {listed}")))
}
