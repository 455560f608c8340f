//! Sets of host names for the servers that this host has looked up.

use std::collections::{BTreeMap, BTreeSet};

use super::Host;
use crate::policy::SetName;
use crate::render::source;
use crate::text::free_name;

/// Those that the learnt file defines.
#[derive(Default)]
pub struct NameSets(BTreeMap<BTreeSet<String>, String>);

impl NameSets {
    /// Sets that hold exactly `names`: those of the source that fit, and a new one for the rest.
    pub fn take(&mut self, names: &BTreeSet<String>, host: &Host<'_>) -> Vec<String> {
        let fitting = host.name_sets.iter().filter(|(_, own)| own.is_subset(names));
        let (mut left, mut sets) = (names.clone(), Vec::new());
        for (set, own) in fitting {
            sets.extend((!left.is_disjoint(own)).then(|| set.clone()));
            left = &left - own;
        }
        if let Some(first) = left.first() {
            let name = free_name(SetName::like(&format!("{first}-for-{}", host.name)), |name| {
                host.taken.contains(name) || self.0.values().any(|it| it == name)
            });
            sets.push(self.0.entry(left).or_insert(name).clone());
        }
        sets
    }

    /// The lines under `sets`, for those of them that are `used`.
    pub fn lines(&self, used: impl Fn(&String) -> bool) -> String {
        let sets = self.0.iter().filter(|(_, set)| used(set));
        sets.map(|(names, set)| source::name_set(set, &Vec::from_iter(names.clone()))).collect()
    }
}
