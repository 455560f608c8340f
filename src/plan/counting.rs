//! Which traffic is counted for the staged items.

use std::sync::Arc;

use super::change::{Edit, Kind};
use super::units::{UnitRules, Units};
use super::{Desired, Item, Staged};
use crate::layout::{Layout, Restriction};
use crate::policy::Action;
use crate::ruleset::{Chain, Element, POLICY_TABLE, Rule, Ruleset, Set, Table};

/// Each costs a few rules and sets, and a first sync can stage thousands of denies.
const MOST_COUNTED_ITEMS: usize = 32;

/// `layout` with counting rules for what is `staged` on top of `next`.
pub fn renewed(layout: &Layout, staged: &Staged, next: &Ruleset, desired: &Desired) -> Layout {
    let items = staged.items.iter().filter(|item| item.has(Kind::Restrict));
    let items: Vec<_> = items.take(MOST_COUNTED_ITEMS).collect();
    let tables = next.table(POLICY_TABLE).zip(desired.ruleset.table(POLICY_TABLE));
    let Some((live, wanted)) = tables.filter(|_| !items.is_empty()) else {
        return layout.without_counting();
    };
    let units = [Units::of(next), Units::of(&desired.ruleset)];
    let restrictions = Vec::from_iter(items.iter().map(|item| restriction(item, live, &units)));
    layout.counting(&restrictions, live, wanted)
}

fn restriction<'a>(
    item: &Item,
    table: &Table,
    [live, desired]: &[Units<'a>; 2],
) -> Restriction<'a> {
    let (mut new_rules, mut new_members) = (Vec::new(), Vec::new());
    let changes = item.changes.iter();
    let cutting =
        changes.filter(|change| change.waits_as == Some(Kind::Restrict) && !change.crowds_a_limit);
    for edit in cutting.flat_map(|change| &change.edits) {
        match edit {
            Edit::Install { version, .. } => {
                new_rules.extend(desired.get(*version).into_iter().flat_map(rules_of))
            }
            Edit::AddMembers(wanted) if wanted.alias.is_none() => {
                let have = table.set(&wanted.name).map(Set::spans).unwrap_or_default();
                let gained = wanted.spans().into_iter().flat_map(|span| span.without(&have));
                let elements = Arc::new(gained.map(Element::member).collect());
                new_members.push(Set { elements, ..(**wanted).clone() });
            }
            _ => {}
        }
    }
    let gaining: Vec<_> = new_members.iter().map(Set::as_name).collect();
    let denies =
        live.all.iter().filter(|deny| !gaining.is_empty() && deny.unit.action != Action::Allow);
    let widened = denies
        .flat_map(rules_of)
        .filter(|(_, rule)| rule.references().iter().any(|name| gaining.contains(name)));
    Restriction { id: item.id, new_rules, new_members, widened_rules: widened.collect() }
}

fn rules_of<'a>(unit: &UnitRules<'a>) -> impl Iterator<Item = (&'a Chain, &'a Rule)> {
    unit.rules.iter().map(|(_, chain, rule)| (*chain, *rule))
}
