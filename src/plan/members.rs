//! Differences in the members of the agent's address sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::change::{Change, Edit, Kind, Line, Scope};
use super::desired::Desired;
use super::feeds::{Feeds, only_denies_use};
use crate::ruleset::names::{frame_direction, source_set_name};
use crate::ruleset::{
    Assumptions, Cache, Digest, Element, Evaluator, Name, Outcome, Role, Set, Table,
};
use crate::text::{count, listing};
use crate::traffic::{Family, Span, Traffic};

/// Which of a set's differences to make.
#[derive(Clone, Copy, Default)]
pub struct Edits {
    pub add: bool,
    pub remove_ours: bool,
    pub remove_hand: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Gained,
    Lost,
    ByHand,
}

const PARTS: [Part; 3] = [Part::Gained, Part::Lost, Part::ByHand];

/// How one kernel set differs from the source's.
struct Difference {
    wanted: Arc<Set>,
    steady: Arc<Vec<Element>>,
    parts: [Arc<Vec<Element>>; 3],
    /// How many live members lose an address, by part.
    removals: [usize; 3],
    /// Whether the same addresses are only written another way.
    regrouped: bool,
}

/// The differences of every set, by the name that the source uses.
pub struct Differences(BTreeMap<String, Vec<Difference>>);

impl Differences {
    pub fn new(live: &Table, desired: &Desired) -> Self {
        let mut differences: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for set in live.address_sets() {
            let wanted = match desired.has_policy() {
                true => desired.version_of(set),
                false => Set { elements: set.our_members(), ..set.clone() },
            };
            let [have, want] = [set, &wanted].map(|set| set.elements.iter().map(Element::span));
            if !Arc::ptr_eq(&set.elements, &wanted.elements) && !have.eq(want) {
                differences
                    .entry(source_set_name(&set.name).to_owned())
                    .or_default()
                    .push(Difference::new(set, wanted));
            }
        }
        Self(differences)
    }

    /// Every member that may come or go, as something undecided.
    pub fn assumptions(&self) -> Assumptions {
        self.assuming(|name, part| Traffic::undecided((name, part)))
    }

    pub fn changes(&self, tables: [&Table; 2], feeds: &Feeds, cache: &Cache) -> Vec<Change> {
        let parts = self.0.iter().flat_map(|(name, sets)| PARTS.map(|part| (name, sets, part)));
        let changes = parts.filter_map(|(name, sets, part)| {
            let is_feed = part != Part::ByHand
                && feeds.has(name)
                && is_routine_update(sets, feeds, tables[0]);
            let mut change = Change { is_feed, ..describe(name, sets, part)? };
            if is_feed && part == Part::Lost {
                change.line.summary.insert_str(0, "without ");
            }
            Some(Change {
                scope: Scope::of_all(tables.map(|table| self.scope(table, cache, name, part))),
                ..change
            })
        });
        changes.collect()
    }

    fn assuming(&self, guard: impl Fn(&str, Part) -> Traffic) -> Assumptions {
        let sets = self.0.iter().flat_map(|(name, sets)| sets.iter().map(move |set| (name, set)));
        let assumed = sets.map(|(name, set)| {
            let parts = PARTS.map(|part| (set.parts[part as usize].clone(), guard(name, part)));
            (
                set.wanted.name.clone(),
                [&[(set.steady.clone(), Traffic::EVERYTHING)], &parts[..]].concat(),
            )
        });
        assumed.collect()
    }

    /// What one part of one set does, through every rule of `table` that reaches the set.
    fn scope(&self, table: &Table, cache: &Cache, name: &str, part: Part) -> Scope {
        let evaluator = |present: bool| {
            let guard = |set: &str, other| match (set, other) == (name, part) {
                true if present => Traffic::EVERYTHING,
                true => Traffic::NOTHING,
                false => Traffic::undecided((set, other)),
            };
            Evaluator::assuming(table, cache, self.assuming(guard))
        };
        let (before, after) = (evaluator(part != Part::Gained), evaluator(part == Part::Gained));
        let users = users_of(
            table,
            self.0[name].iter().flat_map(|set| table.names_of(&set.wanted)).collect(),
        );

        let mut scopes = Vec::new();
        for chain in
            table.chains.iter().filter(|chain| users.contains(&Name::Chain(chain.name.clone())))
        {
            let Some(direction) = frame_direction(&chain.name) else {
                let dropping = |evaluator: &Evaluator<'_>| Outcome {
                    drop: evaluator.dropped_by(chain),
                    ..Outcome::default()
                };
                scopes.push(Scope::between(&dropping(&before), &dropping(&after)));
                continue;
            };
            let passing = Traffic::going(direction);
            let rules = chain.rules.iter().filter(|rule| rule.role() != Some(Role::Frame));
            for rule in
                rules.filter(|rule| rule.references().iter().any(|name| users.contains(name)))
            {
                scopes.push(Scope::between(
                    &before.rule(rule).within(&passing),
                    &after.rule(rule).within(&passing),
                ));
            }
        }
        Scope::of_all(scopes)
    }
}

/// A feed that shrinks by half, or grows over the neighbourhood, is more likely damaged than right.
fn is_routine_update(sets: &[Difference], feeds: &Feeds, live: &Table) -> bool {
    let name = sets.first().map_or("", |set| source_set_name(&set.wanted.name));
    let kernel_sets = live.sets.iter().filter(|set| set.ours && source_set_name(&set.name) == name);
    let members: usize = kernel_sets.clone().map(|set| set.elements.len()).sum();
    let lost: usize = sets.iter().map(|set| set.removals[Part::Lost as usize]).sum();
    let comes_near = |set: &Difference| {
        set.parts[Part::Gained as usize]
            .iter()
            .filter_map(Element::span)
            .any(|member| feeds.covers_something_near(set.wanted.family(), member))
    };
    2 * lost <= members
        && !sets.iter().any(comes_near)
        && kernel_sets
            .into_iter()
            .filter(|set| set.alias.is_none())
            .all(|set| only_denies_use(live, set))
}

/// `used`, and every chain and map that leads to one of them.
fn users_of(table: &Table, mut used: FxHashSet<Name>) -> FxHashSet<Name> {
    let references = table.references();
    loop {
        let users = references.iter().filter(|(user, names)| {
            !used.contains(user) && names.iter().any(|name| used.contains(name))
        });
        let users: Vec<_> = users.map(|(user, _)| user.clone()).collect();
        if users.is_empty() {
            return used;
        }
        used.extend(users);
    }
}

fn describe(name: &str, sets: &[Difference], part: Part) -> Option<Change> {
    let mut members: Vec<(Family, Span)> = Vec::new();
    for set in sets {
        let family = set.wanted.family();
        members.extend(
            set.parts[part as usize].iter().filter_map(Element::span).map(|span| (family, span)),
        );
    }
    members.sort_unstable();
    let removals = sets.iter().map(|set| set.removals[part as usize]).sum();
    let regrouped = part == Part::Gained && sets.iter().any(|set| set.regrouped);
    if members.is_empty() && removals == 0 && !regrouped {
        return None;
    }

    let listed = listing(members.iter().map(|(family, span)| family.describe(*span)));
    let (waits_as, edit, summary): (_, fn(_) -> _, _) = match part {
        Part::Gained if members.is_empty() => {
            (None, Edit::AddMembers, format!("regroup the members of set {name}"))
        }
        Part::Gained => (
            None,
            Edit::AddMembers,
            format!("{} into set {name}: {listed}", count(members.len(), "member")),
        ),
        Part::Lost => (
            Some(Kind::Remove),
            Edit::RemoveMembers,
            format!("{} of set {name}: {listed}", count(removals, "member")),
        ),
        Part::ByHand => (
            Some(Kind::Drift),
            Edit::RemoveHandMembers,
            format!("{} of set {name}: {listed}", count(removals, "member")),
        ),
    };
    let addresses = Family::ALL.map(|family| {
        members_digest(&Span::merged(
            members.iter().filter(|member| member.0 == family).map(|member| member.1).collect(),
        ))
    });
    Some(Change {
        key: Digest::of([
            b"members",
            &[part as u8][..],
            name.as_bytes(),
            &addresses[0].0,
            &addresses[1].0,
        ]),
        waits_as,
        line: Line { name: (part != Part::ByHand).then(|| name.to_owned()), summary },
        removals,
        edits: sets.iter().map(|set| edit(set.wanted.clone())).collect(),
        ..Change::default()
    })
}

pub fn members_digest(members: &[Span]) -> Digest {
    let ends = Vec::from_iter(
        members.iter().flat_map(|span| [span.first, span.last].map(u128::to_be_bytes)),
    );
    Digest::of([ends.as_flattened()])
}

impl Difference {
    fn new(live: &Set, wanted: Set) -> Self {
        let (have, want) = (live.spans(), wanted.spans());
        let mut parts: [Vec<Element>; 3] = Default::default();
        let (mut steady, mut removals) = (Vec::new(), [0; 3]);
        parts[Part::Gained as usize]
            .extend(want.iter().flat_map(|span| span.without(&have)).map(Element::member));
        for element in live.elements.iter() {
            let part = if element.ours { Part::Lost } else { Part::ByHand } as usize;
            let lost = element.span().map(|span| span.without(&want));
            removals[part] += usize::from(lost.as_ref().is_none_or(|lost| !lost.is_empty()));
            if let Some((span, lost)) = element.span().zip(lost) {
                steady.extend(span.without(&lost).into_iter().map(Element::member));
                parts[part].extend(lost.into_iter().map(Element::member));
            }
        }
        let regrouped = removals == [0; 3] && parts.iter().all(Vec::is_empty);
        Self {
            wanted: Arc::new(wanted),
            steady: Arc::new(steady),
            parts: parts.map(Arc::new),
            removals,
            regrouped,
        }
    }
}

impl Edits {
    pub fn apply(self, set: &mut Set, wanted: &Set) {
        let (have, want) = (set.spans(), wanted.spans());
        // These are written as the source writes them. Other live members keep what is left of them.
        let stated: Vec<_> = want
            .iter()
            .copied()
            .filter(|span| self.add || span.without(&have).is_empty())
            .collect();
        let keeping_comment = |span: &Span| match set.element(Some(*span)) {
            Some(live) => live.clone().into_ours(),
            None => Element::member(*span),
        };
        let mut elements: Vec<_> = stated.iter().map(keeping_comment).collect();
        for element in set.elements.iter() {
            let is_removed = if element.ours { self.remove_ours } else { self.remove_hand };
            let Some(span) = element.span() else {
                elements.extend((!is_removed).then(|| element.clone()));
                continue;
            };
            let kept = span.without(&if is_removed { span.without(&want) } else { Vec::new() });
            elements.extend(
                kept.into_iter()
                    .flat_map(|part| part.without(&stated))
                    .map(|part| element.narrowed(part)),
            );
        }
        elements.sort_by_key(|element| (element.span().is_none(), element.span()));
        set.elements = Arc::new(elements);
    }
}
