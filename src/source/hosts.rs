//! `hosts`: which hosts a rule or a file is for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::input::{Node, Problem};

pub type Labels = BTreeMap<String, String>;

/// A file's labels are copied into each of its rules.
const MAX_LABELS: usize = 32;

/// Bounds on the search for representative hosts.
const MOST_HOSTS: usize = 1000;
const MOST_PAIRS: usize = 20_000;

/// Selects the hosts that meet every condition, so with none it selects all. Case never matters.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector(Vec<Arc<Condition>>);

/// The host has this label, and its value fits one of the patterns. All are lower-case.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Condition {
    label: String,
    patterns: Vec<String>,
}

impl Selector {
    pub fn read(node: &Node) -> Result<Self, Problem> {
        let entries = node.entries().unwrap_or_default();
        if entries.is_empty() {
            return Err(node
                .problem("`hosts` takes labels and their values")
                .hint("write `hosts: { role: web }` or `hosts: { name: web-* }`"));
        }
        if let Some(excess) = entries.get(MAX_LABELS) {
            return Err(excess.problem(format!("`hosts` has more than {MAX_LABELS} labels")));
        }
        let conditions = entries.iter().map(|entry| {
            let patterns = entry.value.each(pattern)?;
            Ok(Arc::new(Condition { label: entry.lowercase_key(), patterns }))
        });
        conditions.collect::<Result<_, _>>().map(Self)
    }

    /// The hosts that both select.
    pub fn and(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.0.iter().all(|condition| {
            labels.iter().any(|(label, value)| {
                label.eq_ignore_ascii_case(&condition.label) && condition.accepts(value)
            })
        })
    }

    /// A host that this selects, if one can be found.
    fn example(&self) -> Option<Labels> {
        let value = |label: &str| {
            let conditions = || self.0.iter().filter(|condition| condition.label == label);
            let patterns = || conditions().flat_map(|condition| &condition.patterns);
            // `web-*` and `*-eu` meet in `web-x-eu`: one pattern's example inside the other.
            let nested = patterns().take(16).flat_map(|outer| {
                patterns().take(16).map(|inner| instance(&outer.replacen('*', inner, 1)))
            });
            let mut candidates = patterns().map(|pattern| instance(pattern)).chain(nested);
            candidates.find(|value| conditions().all(|condition| condition.accepts(value)))
        };
        self.0.iter().map(|c| Some((c.label.clone(), value(&c.label)?))).collect()
    }

    /// A host for each value that this lists.
    fn examples(&self) -> impl Iterator<Item = Labels> {
        let example = self.example().unwrap_or_default();
        let values = self.0.iter().flat_map(|c| c.patterns.iter().map(|p| (&c.label, instance(p))));
        let variants = values.map(move |(label, value)| {
            let mut host = example.clone();
            host.insert(label.clone(), value);
            host
        });
        variants.filter(|host| self.selects(host))
    }
}

impl Condition {
    fn accepts(&self, value: &str) -> bool {
        self.patterns.iter().any(|pattern| {
            if pattern.contains(['*', '?']) {
                WildMatch::new(pattern).matches(&value.to_ascii_lowercase())
            } else {
                pattern.eq_ignore_ascii_case(value)
            }
        })
    }
}

/// Refuses syntax from other tools, which here would quietly select no host.
fn pattern(node: &Node) -> Result<String, Problem> {
    let text = node.text()?;
    if text.starts_with(['!', '^']) || text.contains(['[', '{', '|', ',']) {
        return Err(node
            .problem(format!("`{text}` is not a pattern that `hosts` understands"))
            .hint("`*` and `?` are the only wildcards; alternatives go in a list"));
    }
    Ok(text.to_ascii_lowercase())
}

/// Some value that fits `pattern`.
fn instance(pattern: &str) -> String {
    pattern.replace(['*', '?'], "x")
}

/// Hosts for: no labels, each pair within a group of `rivals`, each of `all`, each pair of `all`.
pub fn representatives(rivals: &[BTreeSet<&Selector>], all: &BTreeSet<&Selector>) -> Vec<Labels> {
    let clashes = rivals.iter().flat_map(pairs).take(MOST_PAIRS).filter_map(|both| both.example());
    let singles = all.iter().flat_map(|selector| selector.examples());
    let others = pairs(all).take(MOST_PAIRS).filter_map(|both| both.example());
    let hosts = std::iter::once(Labels::new()).chain(clashes).chain(singles).chain(others);
    let mut seen = BTreeSet::new();
    hosts.filter(|host| seen.insert(host.clone())).take(MOST_HOSTS).collect()
}

/// Each selector joined with itself and with each one before it.
fn pairs(group: &BTreeSet<&Selector>) -> impl Iterator<Item = Selector> {
    let numbered = group.iter().enumerate();
    numbered.flat_map(|(index, one)| group.iter().take(index + 1).map(|other| one.and(other)))
}
