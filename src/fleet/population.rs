//! The hosts that a question is about: those of an inventory, or every kind that selectors tell apart.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::axis::{Axis, numbered, numbers_in};
use super::values;
use crate::policy::hosts::{self, Condition, Host, Labels, NAME, Selector};
use crate::source::Source;
use crate::traffic::{Field, Traffic};

/// Some hosts, as all the traffic that meets them.
pub type Hosts = Traffic;

#[derive(Default)]
pub struct Population {
    /// A host's number is its place here. There are none without an inventory.
    pub listed: Vec<Host>,
    axes: BTreeMap<String, Axis>,
    /// The labels whose globs meet in more ways than were followed.
    pub blurred: Vec<String>,
    selected: RefCell<BTreeMap<Condition, Hosts>>,
}

impl Population {
    /// The hosts of `source`, and one with the labels `also`, which may be none of its inventory.
    pub fn of(source: &Source, also: Option<&Labels>) -> Self {
        if source.inventory.is_empty() {
            let also = also.map(Selector::of_labels);
            return Self::kinds(source.selectors.iter().map(|(_, it)| it).chain(&also));
        }
        let labels = also.map(|labels| source.inventory.complete(labels));
        let name = labels.as_ref().and_then(|labels| labels.get(NAME)).cloned().unwrap_or_default();
        let is_new =
            |labels: &Labels| source.inventory.get(&name).is_none_or(|it| it.labels != *labels);
        let also = labels.filter(is_new).map(|labels| Host {
            name: name.clone(),
            labels,
            ..Host::default()
        });
        let mut listed = Vec::from_iter(source.inventory.hosts().cloned().chain(also));
        let key = likeness(&listed);
        listed.sort_by_cached_key(|host| key(&host.labels));
        Self::listing(listed)
    }

    pub fn listing(listed: Vec<Host>) -> Self {
        let mut axes = BTreeMap::<String, Axis>::new();
        for (number, host) in listed.iter().enumerate() {
            for (label, value) in &host.labels {
                let new = || Axis::new(0, listed.len(), BTreeMap::new(), BTreeSet::new());
                let numbers = &mut axes.entry(label.clone()).or_insert_with(new).numbers;
                numbers.entry(value.to_ascii_lowercase()).or_default().push(number);
            }
        }
        Self { listed, axes, ..Self::default() }
    }

    pub fn kinds<'a>(selectors: impl Iterator<Item = &'a Selector>) -> Self {
        let mut patterns = BTreeMap::<&str, BTreeSet<&str>>::new();
        for condition in selectors.flat_map(Selector::conditions) {
            patterns.entry(&condition.label).or_default().extend(condition.all_patterns());
        }
        let mut population = Self::default();
        for (index, (label, patterns)) in patterns.into_iter().enumerate() {
            let (values, are_all) = values::distinct(&patterns);
            population.blurred.extend((!are_all).then(|| label.into()));
            let numbers = BTreeMap::from_iter(values.into_iter().zip((1..).map(|it| vec![it])));
            let patterns = patterns.into_iter().map(String::from).collect();
            population
                .axes
                .insert(label.into(), Axis::new(index, numbers.len() + 1, numbers, patterns));
        }
        population
    }

    pub fn is_listed(&self) -> bool {
        !self.listed.is_empty()
    }

    /// The values that hosts have for `label`, if any has it.
    pub fn values(&self, label: &str) -> Option<impl Iterator<Item = &str> + Clone> {
        Some(self.axes.get(label)?.numbers.keys().map(String::as_str))
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.axes.keys().map(String::as_str)
    }

    pub fn select(&self, selector: &Selector) -> Hosts {
        Traffic::all_of(selector.conditions().map(|condition| {
            if let Some(known) = self.selected.borrow().get(condition) {
                return known.clone();
            }
            let fitting = |patterns: &[String]| self.fitting(&condition.label, patterns);
            let any = condition.patterns.is_empty().then_some(Traffic::EVERYTHING);
            let hosts = &any.unwrap_or_else(|| fitting(&condition.patterns))
                - &fitting(&condition.excluded);
            self.selected.borrow_mut().insert(condition.clone(), hosts.clone());
            hosts
        }))
    }

    /// The hosts that have these labels, whatever others they have.
    pub fn having(&self, labels: &Labels) -> Hosts {
        self.select(&Selector::of_labels(labels))
    }

    /// The hosts whose `label` fits one of `patterns`.
    pub fn fitting(&self, label: &str, patterns: &[String]) -> Hosts {
        let Some(axis) = self.axes.get(label) else { return Traffic::NOTHING };
        numbered(axis.field, axis.len, patterns.iter().flat_map(|pattern| axis.fitting(pattern)))
    }

    /// The listed hosts with these numbers.
    pub fn among(&self, numbers: impl IntoIterator<Item = usize>) -> Hosts {
        numbered(Field::of_hosts(0), self.listed.len(), numbers)
    }

    /// The listed ones of `hosts`, by name.
    pub fn members(&self, hosts: &Hosts) -> Vec<&Host> {
        let spans = hosts.split(Field::of_hosts(0)).into_iter().flat_map(|(spans, _)| spans);
        let numbers = numbers_in(spans, self.listed.len());
        let mut members = Vec::from_iter(numbers.into_iter().map(|number| &self.listed[number]));
        members.sort_by_key(|host| &host.name);
        members
    }

    /// The first of `hosts`, which without an inventory has few labels, and those labels.
    pub fn first(&self, hosts: &Hosts) -> (Hosts, Labels) {
        let sample = hosts.sample();
        let number = |field, len: usize| (sample.value(field).unwrap_or(0) as usize).min(len - 1);
        if self.is_listed() {
            let number = number(Field::of_hosts(0), self.listed.len());
            return (self.among([number]), self.listed[number].labels.clone());
        }
        let (mut host, mut labels) = (Traffic::EVERYTHING, Labels::new());
        for (label, axis) in self.axes.iter().rev() {
            let number = number(axis.field, axis.len);
            host = &numbered(axis.field, axis.len, [number]) & &host;
            labels.extend(axis.value(number).map(|value| (label.clone(), value.into())));
        }
        (host, labels)
    }

    /// The kind of host that has just these labels. Their values must be among the patterns.
    pub fn exactly(&self, labels: &Labels) -> Hosts {
        Traffic::all_of(self.axes.iter().map(|(label, axis)| {
            let own = labels.get(label).and_then(|it| axis.numbers.get(&it.to_ascii_lowercase()));
            numbered(axis.field, axis.len, own.map_or(vec![0], Vec::clone))
        }))
    }

    /// The listed hosts, parted by their values of `labels`.
    pub fn by_values(&self, labels: &BTreeSet<&String>) -> Vec<Hosts> {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for (number, host) in self.listed.iter().enumerate() {
            parts
                .entry(hosts::values(labels.iter().copied(), &host.labels))
                .or_default()
                .push(number);
        }
        parts.into_values().map(|numbers| self.among(numbers)).collect()
    }

    /// Selectors that between them select just `hosts`: by name, if they are listed.
    pub fn selectors(&self, hosts: &Hosts) -> Vec<Selector> {
        if hosts.is_empty() {
            return Vec::new();
        }
        if self.is_listed() {
            let (named, nameless): (Vec<_>, Vec<_>) =
                self.members(hosts).into_iter().partition(|host| host.labels.contains_key(NAME));
            let patterns = Vec::from_iter(named.iter().map(|host| host.name.to_ascii_lowercase()));
            let by_name = Condition { label: NAME.into(), patterns, excluded: Vec::new() };
            let by_name = (!named.is_empty()).then(|| Selector::from_iter([by_name]));
            return nameless
                .iter()
                .map(|it| Selector::of_labels(&it.labels))
                .chain(by_name)
                .collect();
        }
        let mut paths = vec![(Selector::default(), hosts.clone())];
        for (label, axis) in &self.axes {
            let fork = |(selector, hosts): (Selector, Hosts)| {
                let forks = hosts.split(axis.field).into_iter().flat_map(|(spans, rest)| {
                    let ways = axis.selectors(label, &numbers_in(spans, axis.len));
                    ways.into_iter().map(move |way| (way, rest.clone()))
                });
                Vec::from_iter(forks.map(|(way, rest)| (selector.and(&way), rest)))
            };
            paths = paths.into_iter().flat_map(fork).collect();
        }
        paths.into_iter().map(|(selector, _)| selector).collect()
    }
}

/// A key by which like hosts of these sort next to each other. A selector then picks a few runs of
/// numbers, and its diagram stays small however many hosts there are.
pub fn likeness(hosts: &[Host]) -> impl Fn(&Labels) -> Vec<Option<String>> + use<> {
    let mut values = BTreeMap::<&String, BTreeSet<&String>>::new();
    for (label, value) in hosts.iter().flat_map(|host| &host.labels) {
        values.entry(label).or_default().insert(value);
    }
    let mut labels = Vec::from_iter(values.keys().copied().cloned());
    labels.sort_by_key(|label| (label == NAME, values[label].len()));
    move |own| labels.iter().map(|label| own.get(label).cloned()).collect()
}

/// `hosts` in parts that none of `dividers` cuts through. `None` if that takes more than `most`.
pub fn divide<'a>(
    hosts: &Hosts,
    dividers: impl IntoIterator<Item = &'a Hosts>,
    most: usize,
) -> Option<Vec<Hosts>> {
    let mut parts = Vec::from_iter((!hosts.is_empty()).then(|| hosts.clone()));
    let mut seen = FxHashSet::default();
    let cuts = |divider: &Hosts, part: &Hosts| part.overlaps(divider) && !part.is_within(divider);
    for divider in dividers.into_iter().filter(|it| seen.insert(*it) && cuts(it, hosts)) {
        for at in 0..parts.len() {
            if cuts(divider, &parts[at]) {
                parts.push(&parts[at] & divider);
                parts[at] = &parts[at] - divider;
            }
        }
        if parts.len() > most {
            return None;
        }
    }
    Some(parts)
}

/// The `items` that have the same hosts taken together, in the order in which those first come.
pub fn by_hosts<T>(items: impl IntoIterator<Item = (Hosts, T)>) -> Vec<(Hosts, Vec<T>)> {
    let (mut places, mut groups) = (FxHashMap::default(), Vec::<(Hosts, Vec<T>)>::new());
    for (hosts, item) in items {
        let at = *places.entry(hosts.clone()).or_insert_with(|| {
            groups.push((hosts, Vec::new()));
            groups.len() - 1
        });
        groups[at].1.push(item);
    }
    groups
}
