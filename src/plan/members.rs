//! Differences in the members of the agent's address sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::change::{Change, Edit, Kind, Line, Scope};
use super::desired::Desired;
use super::feeds::{Feeds, only_denies_use};
use super::member_edits::{unmatched, with_matched};
use crate::ruleset::names::{frame_direction, source_set_name};
use crate::ruleset::{
    Assumptions, Cache, Digest, Element, Evaluator, Name, Outcome, Role, Set, Table,
};
use crate::text::{count, listing};
use crate::traffic::{Family, Span, Traffic};

/// The members that come or go as one change. The numbers are hashed into ids.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Gained = 0,
    Lost = 1,
    ByHand = 2,
}

const GROUPS: [Group; 3] = [Group::Gained, Group::Lost, Group::ByHand];

/// How one kernel set differs from the source's.
struct Difference {
    wanted: Arc<Set>,
    /// The addresses that are in the set whichever changes are made.
    steady: Arc<Vec<Element>>,
    groups: [Arc<Vec<Element>>; 3],
    /// How many live members lose an address, by group.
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

    /// Has the evaluator treat each member that may come or go as undecided, so both outcomes count.
    pub fn assumptions(&self) -> Assumptions {
        self.assuming(|name, group| Traffic::undecided((name, group)))
    }

    pub fn changes(&self, tables: [&Table; 2], feeds: &Feeds, cache: &Cache) -> Vec<Change> {
        let groups = self.0.iter().flat_map(|(name, sets)| GROUPS.map(|group| (name, sets, group)));
        let changes = groups.filter_map(|(name, sets, group)| {
            let is_feed = group != Group::ByHand
                && feeds.has(name)
                && is_routine_update(name, sets, feeds, tables[0]);
            let mut change = Change { is_feed, ..describe(name, sets, group)? };
            if is_feed && group == Group::Lost {
                change.line.summary.insert_str(0, "without ");
            }
            Some(Change {
                scope: Scope::of_all(tables.map(|table| self.scope(table, cache, name, group))),
                ..change
            })
        });
        changes.collect()
    }

    fn assuming(&self, guard: impl Fn(&str, Group) -> Traffic) -> Assumptions {
        let sets = self.0.iter().flat_map(|(name, sets)| sets.iter().map(move |set| (name, set)));
        let assumed = sets.map(|(name, set)| {
            let groups =
                GROUPS.map(|group| (set.groups[group as usize].clone(), guard(name, group)));
            (
                set.wanted.name.clone(),
                [&[(set.steady.clone(), Traffic::EVERYTHING)], &groups[..]].concat(),
            )
        });
        assumed.collect()
    }

    /// What changing one group of a set can do, through every rule of `table` that reaches the set.
    fn scope(&self, table: &Table, cache: &Cache, name: &str, group: Group) -> Scope {
        let evaluator = |present: bool| {
            let guard = |set: &str, other| match (set, other) == (name, group) {
                true if present => Traffic::EVERYTHING,
                true => Traffic::NOTHING,
                false => Traffic::undecided((set, other)),
            };
            Evaluator::assuming(table, cache, self.assuming(guard))
        };
        let (before, after) =
            (evaluator(group != Group::Gained), evaluator(group == Group::Gained));
        let users = users_of(
            table,
            self.0[name].iter().flat_map(|set| table.names_of(&set.wanted)).collect(),
        );

        let mut scopes = Vec::new();
        for chain in table.chains.iter().filter(|chain| users.contains(&chain.as_name())) {
            let Some(direction) = frame_direction(&chain.name) else {
                let dropping = |evaluator: &Evaluator<'_>| Outcome {
                    drop: evaluator.dropped_by(chain),
                    translated: evaluator.translated_by(chain),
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

/// Whether a feed may be updated unattended. One that loses half its members, or newly covers local
/// networks, is more likely damaged than right.
fn is_routine_update(name: &str, sets: &[Difference], feeds: &Feeds, live: &Table) -> bool {
    let kernel_sets = live.sets.iter().filter(|set| set.ours && source_set_name(&set.name) == name);
    let members: usize = kernel_sets.clone().map(|set| set.elements.len()).sum();
    let lost: usize = sets.iter().map(|set| set.removals[Group::Lost as usize]).sum();
    let comes_near = |set: &Difference| {
        set.groups[Group::Gained as usize]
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

fn describe(name: &str, sets: &[Difference], group: Group) -> Option<Change> {
    let mut members: Vec<(Family, Span)> = Vec::new();
    for set in sets {
        let family = set.wanted.family();
        members.extend(
            set.groups[group as usize].iter().filter_map(Element::span).map(|span| (family, span)),
        );
    }
    members.sort_unstable();
    let removals = sets.iter().map(|set| set.removals[group as usize]).sum();
    let regrouped = group == Group::Gained && sets.iter().any(|set| set.regrouped);
    if members.is_empty() && removals == 0 && !regrouped {
        return None;
    }

    let set_of = |family| sets.iter().map(|set| &set.wanted).find(|set| set.family() == family);
    let words = |(family, span): &(_, _)| set_of(*family).map(|set| set.describe(*span));
    let listed = listing(members.iter().map(|member| words(member).unwrap_or_default()));
    let (waits_as, edit, summary): (_, fn(_) -> _, _) = match group {
        Group::Gained if members.is_empty() => {
            (None, Edit::AddMembers, format!("regroup the members of set {name}"))
        }
        Group::Gained => (
            None,
            Edit::AddMembers,
            format!("{} into set {name}: {listed}", count(members.len(), "member")),
        ),
        Group::Lost => (
            Some(Kind::Remove),
            Edit::RemoveMembers,
            format!("{} of set {name}: {listed}", count(removals, "member")),
        ),
        Group::ByHand => (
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
            &[group as u8][..],
            name.as_bytes(),
            &addresses[0].0,
            &addresses[1].0,
        ]),
        waits_as,
        line: Line { name: (group != Group::ByHand).then(|| name.to_owned()), summary },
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
        let [live_only, wanted_only] = unmatched(live, &wanted);
        let (have, want) = (live_only.spans(), wanted_only.spans());
        let mut groups: [Vec<Element>; 3] = Default::default();
        let (mut staying, mut removals) = (Vec::new(), [0; 3]);
        groups[Group::Gained as usize]
            .extend(want.iter().flat_map(|span| span.without(&have)).map(Element::member));
        for element in live_only.elements.iter() {
            let group = if element.ours { Group::Lost } else { Group::ByHand } as usize;
            let lost = element.span().map(|span| span.without(&want));
            removals[group] += usize::from(lost.as_ref().is_none_or(|lost| !lost.is_empty()));
            if let Some((span, lost)) = element.span().zip(lost) {
                staying.extend(span.without(&lost).into_iter().map(Element::member));
                groups[group].extend(lost.into_iter().map(Element::member));
            }
        }
        // A large set that only shrinks or only grows is neither copied nor evaluated once more.
        let steady = match (groups[Group::Gained as usize].is_empty(), removals == [0; 3]) {
            (true, _) => wanted.elements.clone(),
            (false, true) => live.elements.clone(),
            (false, false) => with_matched(staying, live, &wanted),
        };
        let regrouped = removals == [0; 3] && groups.iter().all(Vec::is_empty);
        Self { wanted: Arc::new(wanted), steady, groups: groups.map(Arc::new), removals, regrouped }
    }
}
