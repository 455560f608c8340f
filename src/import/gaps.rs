//! Input that filters nothing only because a part of it is missing.

use rustc_hash::{FxHashMap, FxHashSet};

use super::firewall::{Chain, Firewall, Place, Table};
use crate::policy::Action;
use crate::traffic::Family;

const UNREACHED: &str = "nothing is filtered, because no base chain leads to this rule; \
    is a part of the firewall missing?";

/// For each family in which no rule refuses anything, the first verdict that no packet gets to.
pub fn unreached(firewall: &Firewall) -> Vec<(Place, String)> {
    let mut found = Vec::new();
    for family in Family::ALL {
        let tables =
            firewall.tables.iter().filter(|table| table.family.is_none_or(|it| it == family));
        let (reached, unreached): (Vec<_>, Vec<_>) =
            tables.flat_map(chains).partition(|(_, is_reached)| *is_reached);
        let mut rules = reached
            .iter()
            .flat_map(|(chain, _)| chain.rules.iter().chain(chain.base.iter().map(|it| &it.1)));
        if rules.all(|rule| rule.action().is_none_or(|action| action == Action::Allow)) {
            let deciding = unreached
                .iter()
                .flat_map(|(chain, _)| &chain.rules)
                .filter(|it| it.action().is_some());
            found.extend(deciding.map(|rule| (rule.origin.place.clone(), UNREACHED.into())).min());
        }
    }
    found
}

/// Each chain, and whether a base chain leads to it.
fn chains(table: &Table) -> Vec<(&Chain, bool)> {
    let by_name = FxHashMap::from_iter(table.chains.iter().map(|chain| (&*chain.name, chain)));
    let mut left = Vec::from_iter(table.chains.iter().filter(|chain| chain.base.is_some()));
    let mut reached = FxHashSet::default();
    while let Some(chain) = left.pop() {
        if reached.insert(&chain.name) {
            left.extend(chain.rules.iter().filter_map(|rule| by_name.get(rule.then.target()?)));
        }
    }
    table.chains.iter().map(|chain| (chain, reached.contains(&chain.name))).collect()
}
