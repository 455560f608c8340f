//! The ruleset that a rollback leads to.

use rustc_hash::FxHashSet;

use super::apply::tidy;
use super::change::Line;
use super::desired::Desired;
use super::merge::overlay;
use super::ownership::pair;
use super::units::Units;
use super::{Plan, pins};
use crate::ruleset::{Role, Rule, Ruleset, Set, Table, compile};

/// `snapshot` with the pins of `current` and, unless `exact`, what was added to that by hand.
pub fn roll_back(current: &Ruleset, snapshot: &Ruleset, exact: bool) -> Ruleset {
    let is_pin = |rule: &Rule| rule.role().is_some_and(|role| role <= Role::Guard);
    let has_pins = current.rules().any(|(.., rule)| is_pin(rule));
    let mut next = Ruleset::default();
    for empty in compile(None, &[]).tables {
        let mut saved = snapshot.table(&empty.name).cloned().unwrap_or(empty);
        saved
            .chains
            .iter_mut()
            .for_each(|chain| chain.rules.retain(|rule| !(has_pins && is_pin(rule))));
        let mut live = current.table(&saved.name).cloned().unwrap_or_default();
        if exact {
            forget_hand_made_things(&mut live, &saved);
        }
        let mut table =
            overlay(&saved, &live, |rule| is_pin(rule) || (rule.is_by_hand() && !exact));
        tidy(&mut table, |set| {
            saved.set(&set.name).is_none() && set.elements.iter().all(|element| element.ours)
        });
        next.tables.push(table);
    }
    pins::put_first(&mut next);
    next
}

fn forget_hand_made_things(live: &mut Table, saved: &Table) {
    live.chains.retain(|chain| chain.ours || saved.chain(&chain.name).is_some());
    live.sets = live
        .sets
        .iter()
        .filter(|set| set.ours)
        .map(|set| Set { elements: Default::default(), ..set.clone() })
        .collect();
    live.objects.clear();
}

/// What `after` has that `before` lacks: units, hand edits and set members.
pub fn gained(before: &Ruleset, after: &Ruleset) -> Vec<Line> {
    let had = Units::of(before);
    let units = Units::of(after)
        .all
        .into_iter()
        .filter(|now| had.get(now.unit.version).is_none_or(|then| !then.has_all_of(now)));
    let is_worth_showing = |role, action| {
        role != Role::Frame && (role, action) != (Role::Default, crate::policy::Action::Allow)
    };
    let units =
        units.map(|present| present.unit).filter(|unit| is_worth_showing(unit.role, unit.action));
    let mut lines: Vec<_> = units
        .map(|unit| Line { name: Some(unit.name.clone()), summary: unit.summary.clone() })
        .collect();

    for table in &after.tables {
        for set in table.sets.iter().filter(|set| set.ours && !set.is_volatile()) {
            let Some(had) =
                before.table(&table.name).and_then(|table| table.set(&set.name)).map(Set::spans)
            else {
                continue;
            };
            let members = set
                .elements
                .iter()
                .filter(|element| element.ours)
                .filter_map(|element| element.span());
            let new = members.filter(|span| !span.without(&had).is_empty()).count();
            let summary =
                format!("{} of set {}", crate::traffic::words::count(new, "member"), set.name);
            lines.extend((new > 0).then(|| Line {
                name: Some(crate::ruleset::layout::source_set_name(&set.name).into()),
                summary,
            }));
        }
    }
    let hand_edits = |ruleset| Plan::hand_edits_in(ruleset, &Desired::new(None, &[]));
    let known: FxHashSet<_> = hand_edits(before).into_iter().map(|change| change.key).collect();
    lines.extend(
        hand_edits(after)
            .into_iter()
            .filter(|change| !known.contains(&change.key))
            .map(|change| change.line),
    );
    lines
}

/// How many rules, and sets' contents, are in one ruleset but not the other.
pub fn distance(a: &Ruleset, b: &Ruleset) -> usize {
    let only_in = |a: &Ruleset, b: &Ruleset| -> usize {
        let of_table = |table: &Table| {
            let other = b.table(&table.name);
            let rules = table.chains.iter().map(|chain| {
                let others = other.and_then(|other| other.chain(&chain.name));
                let unpaired = pair(&chain.rules, others.map_or(&[], |chain| &chain.rules))
                    .iter()
                    .filter(|twin| twin.is_none())
                    .count();
                unpaired
                    + usize::from(
                        others.is_none_or(|other| other.drops_by_policy != chain.drops_by_policy),
                    )
            });
            let sets =
                table.sets.iter().map(|set| match other.and_then(|other| other.set(&set.name)) {
                    Some(_) if set.is_volatile() => 0,
                    Some(other) => set
                        .elements
                        .iter()
                        .filter(|element| {
                            element.span().is_some() && other.element(element.span()).is_none()
                        })
                        .count(),
                    None => 1,
                });
            let has = |name: &String| {
                other.is_some_and(|other| other.objects.iter().any(|object| object.name == *name))
            };
            rules.chain(sets).sum::<usize>()
                + table.objects.iter().filter(|object| !has(&object.name)).count()
        };
        a.tables.iter().map(of_table).sum()
    };
    only_in(a, b) + only_in(b, a)
}
