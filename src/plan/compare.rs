//! How two rulesets differ.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::Line;
use super::hand_edits;
use super::units::Units;
use crate::policy::Action;
use crate::ruleset::names::source_set_name;
use crate::ruleset::{
    Cache, Chain, Evaluator, Object, POLICY_TABLE, Role, Rule, Ruleset, Set, Table, by_name, pair,
};
use crate::text::{count, listing};
use crate::traffic::Span;

/// What `after` has that `before` lacks: units, hand edits and set members.
pub fn gained(before: &Ruleset, after: &Ruleset) -> Vec<Line> {
    let had = Units::of(before);
    let units = Units::of(after)
        .all
        .into_iter()
        .filter(|now| had.get(now.unit.version).is_none_or(|then| !then.has_all_of(now)));
    let is_worth_showing =
        |role, action| role != Role::Frame && (role, action) != (Role::Default, Action::Allow);
    let units = units.filter(|present| is_worth_showing(present.unit.role, present.unit.action));
    let (cache, empty) = (Cache::default(), Table::default());
    let evaluator = Evaluator::new(after.table(POLICY_TABLE).unwrap_or(&empty), &cache);
    let mut lines: Vec<_> = units
        .map(|it| Line { name: Some(it.unit.name.clone()), summary: it.summary(&evaluator) })
        .collect();

    for table in &after.tables {
        for set in table.address_sets() {
            let had = before.table(&table.name).and_then(|table| table.set(&set.name));
            let Some(had) = had.filter(|had| had.elements != set.elements).map(Set::spans) else {
                continue;
            };
            let new: Vec<_> =
                set.our_spans().filter(|span| !span.without(&had).is_empty()).collect();
            let listed = listing(new.iter().map(|span| set.family().describe(*span)));
            let summary =
                format!("{} of set {}: {listed}", count(new.len(), "member"), set.origin());
            lines.extend(
                (!new.is_empty())
                    .then(|| Line { name: Some(source_set_name(&set.name).into()), summary }),
            );
        }
    }
    lines.extend(hand_edits::gained(before, after).into_iter().map(|(_, line)| line));
    lines
}

/// Whether they differ in anything that a source states, as opposed to pins and hand edits.
pub fn differs_in_policy(a: &Ruleset, b: &Ruleset) -> bool {
    let stated = |ruleset: &Ruleset| {
        let units = ruleset
            .rules()
            .filter_map(|(.., rule)| rule.unit())
            .filter(|unit| !unit.role.keeps_pins_open());
        let sets = ruleset.tables.iter().flat_map(Table::address_sets);
        let members: FxHashSet<_> = sets.flat_map(Set::our_spans).collect();
        (units.map(|unit| unit.version).collect::<FxHashSet<_>>(), members)
    };
    stated(a) != stated(b)
}

/// The sets of the source that both have, with different members.
pub fn changed_sets(a: &Ruleset, b: &Ruleset) -> BTreeSet<String> {
    let members = |set: &Set| Span::merged(set.our_spans().collect());
    let mut changed = BTreeSet::new();
    for (table, other) in a.tables.iter().filter_map(|table| Some((table, b.table(&table.name)?))) {
        let others: FxHashMap<_, _> = other.address_sets().map(|set| (&set.name, set)).collect();
        let differs = |set: &&Set| {
            let other = others.get(&set.name).filter(|other| other.elements != set.elements);
            other.is_some_and(|other| members(other) != members(set))
        };
        let sets = table.address_sets().filter(differs);
        changed.extend(sets.map(|set| source_set_name(&set.name).to_owned()));
    }
    changed
}

/// Whether saving `a` in place of `b` would record nothing new. Counters do not count.
pub fn is_same_record(a: &Ruleset, b: &Ruleset) -> bool {
    fn all_equal<T>(a: &[T], b: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
    }
    let rule =
        |rule: &Rule| (rule.fingerprint(), rule.handle, rule.unit().map(|unit| unit.version));
    let same_chain = |a: &Chain, b: &Chain| {
        (&a.name, &a.hook, a.drops_by_policy, a.ours)
            == (&b.name, &b.hook, b.drops_by_policy, b.ours)
            && all_equal(&a.rules, &b.rules, |a, b| rule(a) == rule(b))
    };
    let same_set = |a: &Set, b: &Set| {
        let same_members = match (a.ours, a.is_volatile()) {
            (true, true) => true,
            (true, false) => a.elements == b.elements,
            // Someone may have put these there by hand, and would miss them after a flush.
            (false, _) => a.fingerprint() == b.fingerprint() && a.spans() == b.spans(),
        };
        (&a.name, a.ours) == (&b.name, b.ours) && same_members
    };
    all_equal(&a.tables, &b.tables, |a, b| {
        a.handle == b.handle
            && all_equal(
                &sorted(&a.chains, |it| &it.name),
                &sorted(&b.chains, |it| &it.name),
                |a, b| same_chain(a, b),
            )
            && all_equal(
                &sorted(&a.sets, |it| &it.name),
                &sorted(&b.sets, |it| &it.name),
                |a, b| same_set(a, b),
            )
            && all_equal(&a.objects, &b.objects, |a, b| a.fingerprint() == b.fingerprint())
    })
}

fn sorted<T>(items: &[T], name: impl Fn(&T) -> &String) -> Vec<&T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| name(item));
    items
}

/// How many rules, and sets' contents, are in one ruleset but not the other.
pub fn distance(a: &Ruleset, b: &Ruleset) -> usize {
    let only_in = |a: &Ruleset, b: &Ruleset| -> usize {
        let none = Table::default();
        a.tables
            .iter()
            .map(|table| missing_from(b.table(&table.name).unwrap_or(&none), table))
            .sum()
    };
    only_in(a, b) + only_in(b, a)
}

/// How many of the chains, rules, sets, members and objects of `table` are not in `other`.
fn missing_from(other: &Table, table: &Table) -> usize {
    let (chains, sets) =
        (by_name(&other.chains, |it| &it.name), by_name(&other.sets, |it| &it.name));
    let chains = table.chains.iter().map(|chain| match chains.get(&*chain.name) {
        Some(twin) => {
            let unpaired = pair(&chain.rules, &twin.rules).into_iter().filter(Option::is_none);
            unpaired.count() + usize::from(twin.drops_by_policy != chain.drops_by_policy)
        }
        None => chain.rules.len() + 1,
    });
    let sets = table.sets.iter().map(|set| match sets.get(&*set.name) {
        Some(twin) if set.is_volatile() || set.elements == twin.elements => 0,
        Some(twin) => {
            set.spans().into_iter().filter(|span| twin.element(Some(*span)).is_none()).count()
        }
        None => 1,
    });
    let is_missing = |object: &&Object| other.objects.iter().all(|twin| twin.name != object.name);
    chains.chain(sets).sum::<usize>() + table.objects.iter().filter(is_missing).count()
}
