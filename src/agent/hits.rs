//! What the rules have counted, for the daemon's metrics.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::ruleset::Ruleset;
use crate::store::Usage;
use crate::traffic::Direction;

/// Each rule is a series in the monitoring system, on every host.
const MOST_RULES: usize = 200;

#[derive(Clone, Default)]
pub struct Hits {
    pub dropped: BTreeMap<Direction, u64>,
    /// The packets of the busiest source rules, by name.
    pub by_rule: Vec<(String, u64)>,
    /// How many source rules are not among those.
    pub omitted: usize,
}

impl Hits {
    pub(super) fn new(tables: &Ruleset, usage: &Usage) -> Self {
        let units = tables.rules().filter_map(|(.., rule)| rule.unit());
        let rules = units.filter(|unit| unit.role.is_named_in_source());
        let versions: BTreeSet<_> = rules.map(|unit| (&unit.name, unit.version)).collect();
        let mut totals = BTreeMap::<&String, u64>::new();
        for (name, version) in versions {
            let total = totals.entry(name).or_default();
            *total = total.saturating_add(usage.of(version).map_or(0, |used| used.packets));
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by_key(|(_, packets)| Reverse(*packets));
        let busiest = totals.iter().take(MOST_RULES);
        Self {
            dropped: Direction::NAMED.map(|direction| (direction, usage.dropped(direction))).into(),
            by_rule: busiest.map(|(name, packets)| (name.to_string(), *packets)).collect(),
            omitted: totals.len().saturating_sub(MOST_RULES),
        }
    }
}
