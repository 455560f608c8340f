//! Differences in the members of the agent's address sets.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Change, Edit, Kind, Line, Scope};
use super::desired::Desired;
use super::feeds::{Feeds, only_denies_use};
use super::member_edits::{unmatched, with_matched};
use crate::ruleset::names::{frame_direction, source_set_name};
use crate::ruleset::{
    Assumptions, Cache, Digest, Element, Evaluator, Name, Outcome, Role, Rule, Set, Table,
};
use crate::text::{count, listing};
use crate::traffic::{Direction, Family, Span, Traffic};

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
        let of_set = |(name, sets): (&String, &Vec<_>)| {
            assuming(sets, Traffic::EVERYTHING, |group| Traffic::undecided((name, group)))
        };
        self.0.iter().flat_map(of_set).collect()
    }

    pub fn changes(&self, tables: [&Table; 2], feeds: &Feeds, cache: &Cache) -> Vec<Change> {
        let users = LazyCell::new(|| tables.map(|it| Users::new(it, cache, self.assumptions())));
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
                scope: Scope::of_all(users.iter().map(|users| users.scope(name, sets, group))),
                ..change
            })
        });
        changes.collect()
    }
}

/// The members of `sets`: those that stay where `steady` holds, and each group where its `guard` does.
fn assuming(sets: &[Difference], steady: Traffic, guard: impl Fn(Group) -> Traffic) -> Assumptions {
    let assumed = sets.iter().map(|set| {
        let groups = GROUPS.map(|group| (set.groups[group as usize].clone(), guard(group)));
        let parts = groups.into_iter().chain([(set.steady.clone(), steady.clone())]);
        (set.wanted.name.clone(), parts.filter(|(_, guard)| !guard.is_empty()).collect())
    });
    assumed.collect()
}

/// What refers to each name in one table.
struct Users<'t> {
    table: &'t Table,
    evaluator: Evaluator<'t>,
    /// The chains and the maps.
    named: FxHashMap<Name, Vec<Name>>,
    /// The rules in the frame's chains, but not the frame's own.
    rules: FxHashMap<Name, Vec<(Direction, &'t Rule)>>,
}

impl<'t> Users<'t> {
    fn new(table: &'t Table, cache: &'t Cache, assumptions: Assumptions) -> Self {
        let (mut named, mut rules) =
            (FxHashMap::<_, Vec<_>>::default(), FxHashMap::<_, Vec<_>>::default());
        for (user, used) in table.references() {
            used.into_iter().for_each(|name| named.entry(name).or_default().push(user.clone()));
        }
        for (chain, rule) in table.rules().filter(|(_, rule)| rule.role() != Some(Role::Frame)) {
            for (name, direction) in rule
                .references()
                .into_iter()
                .filter_map(|it| Some((it, frame_direction(&chain.name)?)))
            {
                rules.entry(name).or_default().push((direction, rule));
            }
        }
        Self { table, evaluator: Evaluator::assuming(table, cache, assumptions), named, rules }
    }

    /// `used`, and every chain and map that leads to one of them.
    fn leading_to(&self, mut used: Vec<Name>) -> FxHashSet<Name> {
        let mut found = FxHashSet::default();
        while let Some(name) = used.pop() {
            if !found.contains(&name) {
                used.extend(self.named.get(&name).into_iter().flatten().cloned());
                found.insert(name);
            }
        }
        found
    }

    /// What changing one group of the source's set `name` can do, through every rule that reaches it.
    fn scope(&self, name: &str, sets: &[Difference], group: Group) -> Scope {
        let before_and_after = |steady: Traffic| {
            [group != Group::Gained, group == Group::Gained].map(|is_present| {
                let guard = |other| match other == group {
                    true if is_present => Traffic::EVERYTHING,
                    true => Traffic::NOTHING,
                    false => Traffic::undecided((name, other)),
                };
                self.evaluator.assuming_instead(assuming(sets, steady.clone(), guard))
            })
        };
        let [whole, changing] = [Traffic::EVERYTHING, Traffic::NOTHING].map(before_and_after);
        let users =
            self.leading_to(sets.iter().flat_map(|it| self.table.names_of(&it.wanted)).collect());
        let rules = users.iter().filter_map(|name| self.rules.get(name)).flatten();
        let by_rules = rules.map(|(direction, rule)| {
            // A single lookup answers differently only for the group, so a large set need not be evaluated.
            let ways = Vec::from_iter(rule.references().into_iter().filter(|it| users.contains(it)));
            let is_single = matches!(&ways[..], [Name::Set(name)] if sets.iter().any(|it| it.wanted.name == *name));
            let sides = if is_single { &changing } else { &whole };
            let [before, after] =
                sides.each_ref().map(|it| it.rule(rule).within(&Traffic::going(*direction)));
            Scope::between(&before, &after)
        });
        let others = self.table.chains.iter().filter(|chain| {
            chain.hook.is_some()
                && frame_direction(&chain.name).is_none()
                && users.contains(&chain.as_name())
        });
        let by_others = others.map(|chain| {
            let dropping = |evaluator: &Evaluator<'_>| Outcome {
                drop: evaluator.dropped_by(chain),
                translated: evaluator.translated_by(chain),
                ..Outcome::default()
            };
            Scope::between(&dropping(&whole[0]), &dropping(&whole[1]))
        });
        Scope::of_all(by_rules.chain(by_others))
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
    let part = if members.len() > removals { "parts of " } else { "" };
    let going = format!("{part}{} of set {name}: {listed}", count(removals, "member"));
    let (waits_as, edit, summary): (_, fn(_) -> _, _) = match group {
        Group::Gained if members.is_empty() => {
            (None, Edit::AddMembers, format!("regroup the members of set {name}"))
        }
        Group::Gained => (
            None,
            Edit::AddMembers,
            format!("{} into set {name}: {listed}", count(members.len(), "member")),
        ),
        Group::Lost => (Some(Kind::Remove), Edit::RemoveMembers, going),
        Group::ByHand => (Some(Kind::Drift), Edit::RemoveHandMembers, going),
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
