//! Hosts, their labels, and the selectors that pick hosts by label.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use wildmatch::WildMatch;

use super::Place;

/// The keys are lower-case. Case never matters in a value.
pub type Labels = BTreeMap<String, String>;

/// A host's values of some labels, in lower case.
pub type Values = Vec<Option<String>>;

/// The hosts of the inventory that have each address.
pub type Names = BTreeMap<IpAddr, Vec<String>>;

/// The label that every host has.
pub const NAME: &str = "name";

/// An entry of the inventory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// [`NAME`] is one of them.
    pub labels: Labels,
    pub place: Place,
}

/// Selects the hosts that meet every condition, so with none it selects all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector(Vec<Arc<Condition>>);

/// What a selector asks of one label. All of its text is lower-case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Condition {
    pub label: String,
    /// The value must fit one of these. If there are none, the label may even be absent.
    pub patterns: Vec<String>,
    /// It must fit none of these.
    pub excluded: Vec<String>,
}

impl Selector {
    /// The hosts that both select.
    pub fn and(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.conditions().all(|it| it.accepts(labels.get(&it.label).map(String::as_str)))
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter().map(|condition| &**condition)
    }

    /// The hosts that have these labels, whatever others they have.
    pub fn of_labels(labels: &Labels) -> Self {
        let condition = |(label, value): (&String, &String)| Condition {
            label: label.clone(),
            patterns: vec![value.to_ascii_lowercase()],
            excluded: Vec::new(),
        };
        labels.iter().map(condition).collect()
    }
}

impl FromIterator<Condition> for Selector {
    fn from_iter<I: IntoIterator<Item = Condition>>(conditions: I) -> Self {
        Self(conditions.into_iter().map(Arc::new).collect())
    }
}

/// `role=web|db, site!=lab`
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tests = self.conditions().flat_map(|Condition { label, patterns, excluded }| {
            let stated = [("=", patterns), ("!=", excluded)].into_iter();
            let stated = stated.filter(|(_, values)| !values.is_empty());
            stated.map(move |(sign, values)| format!("{label}{sign}{}", values.join("|")))
        });
        f.write_str(&Vec::from_iter(tests).join(", "))
    }
}

impl Condition {
    /// `value` is `None` for a host that lacks the label.
    pub fn accepts(&self, value: Option<&str>) -> bool {
        let fits_any = |patterns: &[String]| {
            value.is_some_and(|value| patterns.iter().any(|pattern| fits(pattern, value)))
        };
        (self.patterns.is_empty() || fits_any(&self.patterns)) && !fits_any(&self.excluded)
    }

    /// Both those that it asks for and those that it excludes.
    pub fn all_patterns(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().chain(&self.excluded).map(String::as_str)
    }
}

pub fn values<'a>(keys: impl IntoIterator<Item = &'a String>, labels: &Labels) -> Values {
    keys.into_iter().map(|key| labels.get(key).map(|value| value.to_ascii_lowercase())).collect()
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

/// Whether `value` fits the lower-case `pattern`.
pub fn fits(pattern: &str, value: &str) -> bool {
    match is_glob(pattern) {
        true => WildMatch::new(pattern).matches(&value.to_ascii_lowercase()),
        false => pattern.eq_ignore_ascii_case(value),
    }
}
