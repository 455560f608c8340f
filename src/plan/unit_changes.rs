//! Differences in rules, pins and defaults: which are added, replaced and removed.
//!
//! A live unit goes without approval only if its replacement does everything that it did.

use rustc_hash::FxHashMap;

use super::adoption::{adopt, plain_hand_rules};
use super::change::{Change, Edit, Kind, Line, Scope};
use super::members::members_digest;
use super::units::{UnitRules, Units};
use crate::policy::Action;
use crate::render::InWords;
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Digest, Evaluator, Name, Outcome, Role, Rule, Table, Unit, order};
use crate::traffic::Traffic;

/// The live or the desired ruleset, ready to be compared with the other.
pub struct Compared<'a> {
    pub units: Units<'a>,
    pub table: &'a Table,
    pub evaluator: Evaluator<'a>,
}

/// A live unit that is no longer asked for, or a hand rule that the source might now state.
pub struct OldRule {
    pub removal: Edit,
    /// What identifies it in its chain.
    pub place: Digest,
    pub outcome: Outcome,
}

/// A desired unit, and the live rules that it would replace.
pub struct NewRule<'a> {
    pub wanted: &'a UnitRules<'a>,
    pub outcome: Outcome,
    /// What those of its kernel rules do that are live already.
    pub live_outcome: Option<Outcome>,
    is_fully_live: bool,
    /// If so, it is never installed, and only takes away what it replaces.
    has_ended: bool,
    pub replaces: Vec<OldRule>,
    /// Live versions of it that do something which it does not, so that their removal must wait.
    wider_versions: Vec<(&'a UnitRules<'a>, Outcome)>,
}

/// The live units that are no longer asked for, by role and name.
type Outdated<'a> = FxHashMap<(Role, &'a str), Vec<&'a UnitRules<'a>>>;

pub fn changes<'a>(
    live: &'a Compared<'a>,
    desired: &'a Compared<'a>,
    considers: impl Fn(Role) -> bool,
    has_ended: impl Fn(&Unit) -> bool,
) -> Vec<Change> {
    let is_wanted = |old: &UnitRules<'_>| desired.units.get(old.unit.version).is_some();
    let mut outdated = Outdated::default();
    for old in live.units.all.iter().filter(|old| considers(old.unit.role) && !is_wanted(old)) {
        outdated.entry((old.unit.role, &old.unit.name)).or_default().push(old);
    }
    let hand_rules =
        if considers(Role::Rule) { plain_hand_rules(live, desired) } else { Vec::new() };

    let mut new_rules = Vec::new();
    let mut overdue = Vec::new();
    for wanted in desired.units.all.iter().filter(|wanted| considers(wanted.unit.role)) {
        if has_ended(wanted.unit) {
            overdue.extend(NewRule::overdue(wanted, &mut outdated, live, desired));
            continue;
        }
        let present = live.units.get(wanted.unit.version);
        let older = outdated.remove(&(wanted.unit.role, &wanted.unit.name)).unwrap_or_default();
        let is_fully_live = present.is_some_and(|present| present.has_all_of(wanted));
        if !is_fully_live || !older.is_empty() || !hand_rules.is_empty() {
            let mut new = NewRule {
                wanted,
                outcome: wanted.outcome(&desired.evaluator),
                live_outcome: present.map(|present| present.outcome(&live.evaluator)),
                is_fully_live,
                has_ended: false,
                replaces: Vec::new(),
                wider_versions: Vec::new(),
            };
            older.into_iter().for_each(|old| new.compare_with(old, old.outcome(&live.evaluator)));
            new_rules.push(new);
        }
    }

    let is_deleted =
        |old: &&UnitRules<'_>| outdated.contains_key(&(old.unit.role, old.unit.name.as_str()));
    let deleted = live
        .units
        .all
        .iter()
        .filter(is_deleted)
        .map(|old| (old, old.outcome(&live.evaluator)))
        .collect();
    let deleted = take_renamed(&mut new_rules, deleted);
    let hand_drops = hand_drops_behind(live);
    adopt(&mut new_rules, hand_rules);

    let context = Context { live, desired, hand_drops, set_digests: Default::default() };
    let mut changes: Vec<_> =
        new_rules.into_iter().chain(overdue).flat_map(|new| new.changes(&context)).collect();
    changes.extend(
        deleted.into_iter().map(|(old, outcome)| removal(old, &outcome, live, String::new())),
    );
    changes
}

/// For each rule in the source's chains, what the hand edits behind it drop or send elsewhere.
fn hand_drops_behind(live: &Compared<'_>) -> FxHashMap<Digest, Traffic> {
    let edits = order::HandEdits::of(live.table);
    let mut behind: FxHashMap<Digest, Traffic> = FxHashMap::default();
    for chain in live.table.chains.iter().filter(|chain| order::holds_source_rules(chain)) {
        let going = frame_direction(&chain.name).map_or(Traffic::NOTHING, Traffic::going);
        let mut drops = Traffic::NOTHING;
        for rule in chain.rules.iter().rev() {
            if !drops.is_empty() {
                let known = behind.entry(rule.place()).or_default();
                *known = &*known | &drops;
            }
            if edits.include(rule) {
                let outcome = live.evaluator.rule(rule);
                drops = &drops | &(&(&outcome.drop | &outcome.leave) & &going);
            }
        }
    }
    behind
}

/// A new rule that does exactly what a deleted one did is that rule under a new name, and replaces
/// it. Gives the deleted rules that are left.
fn take_renamed<'a>(
    new_rules: &mut [NewRule<'_>],
    deleted: Vec<(&'a UnitRules<'a>, Outcome)>,
) -> Vec<(&'a UnitRules<'a>, Outcome)> {
    let mut by_outcome: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for new in new_rules.iter_mut().filter(|new| {
        !deleted.is_empty() && new.live_outcome.is_none() && new.outcome != Outcome::default()
    }) {
        by_outcome.entry((new.wanted.unit.role, new.outcome.clone())).or_default().push(new);
    }
    let mut left = Vec::new();
    for (old, outcome) in deleted {
        match by_outcome.get_mut(&(old.unit.role, outcome.clone())).and_then(Vec::pop) {
            Some(new) => new.replaces.push(OldRule::unit(old, outcome)),
            None => left.push((old, outcome)),
        }
    }
    left
}

struct Context<'a> {
    live: &'a Compared<'a>,
    desired: &'a Compared<'a>,
    hand_drops: FxHashMap<Digest, Traffic>,
    set_digests: std::cell::RefCell<FxHashMap<String, Digest>>,
}

impl Context<'_> {
    /// The sets that arrive with a unit, since approving it approves their members too.
    fn new_sets(&self, wanted: &UnitRules<'_>) -> Vec<Digest> {
        let names = wanted.rules.iter().flat_map(|(.., rule)| Rule::references(rule));
        let digests = names.filter_map(|name| match name {
            Name::Set(name) if self.live.table.set(&name).is_none() => {
                let set = self.desired.table.set(&name)?;
                Some(
                    *self
                        .set_digests
                        .borrow_mut()
                        .entry(name)
                        .or_insert_with(|| members_digest(&set.spans())),
                )
            }
            _ => None,
        });
        digests.collect()
    }
}

impl<'a> NewRule<'a> {
    /// For a rule that was to give the live one an end, and whose time has come before the approval.
    /// The change keeps its key, so that an approval which is late still counts.
    fn overdue(
        wanted: &'a UnitRules<'a>,
        outdated: &mut Outdated<'a>,
        live: &Compared<'_>,
        desired: &Compared<'_>,
    ) -> Option<Self> {
        let key = (wanted.unit.role, wanted.unit.name.as_str());
        let older = outdated.get(&key)?.iter().map(|old| (*old, old.outcome(&live.evaluator)));
        let wider_versions = Vec::from_iter(older);
        let before = Outcome::of_all(wider_versions.iter().map(|(_, outcome)| outcome.clone()));
        covers(&before, &wanted.outcome(&desired.evaluator)).then(|| outdated.remove(&key))?;
        Some(Self {
            wanted,
            outcome: Outcome::default(),
            live_outcome: None,
            is_fully_live: false,
            has_ended: true,
            replaces: Vec::new(),
            wider_versions,
        })
    }

    /// Sorts a live version of the same name into those that this one replaces, or the wider ones.
    fn compare_with(&mut self, old: &'a UnitRules<'a>, outcome: Outcome) {
        let reach = |outcome: &Outcome| (outcome.accept.ignoring_limits(), outcome.drop.clone());
        // A change of limit or of target alone removes nothing. If it cuts traffic, it waits for that.
        let has_same_reach = || match old.unit.role {
            Role::Nat => outcome.translated.is_within(&self.outcome.translated.for_any_nat()),
            _ => reach(&self.outcome) == reach(&outcome),
        };
        if covers(&self.outcome, &outcome) || (!self.is_fully_live && has_same_reach()) {
            self.replaces.push(OldRule::unit(old, outcome));
        } else {
            self.wider_versions.push((old, outcome));
        }
    }

    /// What is done now by the rules that this one completes or replaces.
    pub fn before(&self) -> Outcome {
        Outcome::of_all(
            self.live_outcome.iter().chain(self.replaces.iter().map(|old| &old.outcome)).cloned(),
        )
    }

    fn changes(mut self, context: &Context<'_>) -> Vec<Change> {
        let unit = self.wanted.unit;
        let wider = Outcome::of_all(self.wider_versions.iter().map(|(_, outcome)| outcome.clone()));
        let all_before = Outcome::of_all([self.before(), wider]);
        if !self.is_fully_live
            && !self.wider_versions.is_empty()
            && covers(&all_before, &self.outcome)
        {
            // The new version only narrows the old, so it is installed when that removal is approved.
            let lost = loss(unit.role, &all_before, &self.outcome);
            let older = std::mem::take(&mut self.wider_versions);
            let summary = match unit.role {
                Role::Default => {
                    format!("{} (it becomes {})", older[0].0.unit.summary, unit.action)
                }
                _ if self.has_ended => format!("{lost} (its end has passed: {})", unit.summary),
                _ => format!("{} (it becomes: {})", lost, unit.summary),
            };
            self.replaces
                .extend(older.into_iter().map(|(old, outcome)| OldRule::unit(old, outcome)));
            let line = Line { name: Some(unit.name.clone()), summary };
            let (waits_as, removals) = removal_terms(unit.role);
            return vec![Change {
                waits_as,
                removals,
                line,
                is_formality: false,
                ..self.installation(context)
            }];
        }

        let install =
            (!self.is_fully_live || !self.replaces.is_empty()).then(|| self.installation(context));
        let relies_on = install.as_ref().map(|install| install.key).filter(|_| !self.is_fully_live);
        let removals = self.wider_versions.iter().map(|(old, outcome)| {
            if (old.unit.action == Action::Allow) != (unit.action == Action::Allow) {
                return removal(old, outcome, context.live, String::new());
            }
            Change {
                relies_on,
                unhelped: unhelped(unit.role, &Scope::between(outcome, &self.outcome)),
                ..removal(
                    old,
                    outcome,
                    context.live,
                    format!(" (only this goes: {})", loss(unit.role, outcome, &self.outcome)),
                )
            }
        });
        install.into_iter().chain(removals).collect()
    }

    fn installation(&self, context: &Context<'_>) -> Change {
        let unit = self.wanted.unit;
        let mut scope = Scope::between(&self.before(), &self.outcome);
        if unit.role == Role::Frame {
            // A jump also brings the live rules of its chain back into play.
            scope = Scope::of_all([
                scope,
                Scope::between(&self.before(), &self.wanted.outcome(&context.live.evaluator)),
            ]);
        }
        if unit.role == Role::Default {
            let older = self.replaces.iter().filter_map(|old| context.live.units.get(old.place));
            let after = self.wanted.early_drops(&context.desired.evaluator);
            for before in older.map(|old| old.early_drops(&context.live.evaluator)) {
                let early = Scope { opens: &before - &after, closes: &after - &before };
                scope = Scope::of_all([scope, early]);
            }
        }
        // The new rule takes the old one's place, unless what it newly allows would then get ahead
        // of a hand-added drop.
        let replacing = self.replaces.first().map(|old| old.place).filter(|place| {
            context.hand_drops.get(place).is_none_or(|drops| !scope.opens.overlaps(drops))
        });
        let mut parts: Vec<_> = self
            .replaces
            .iter()
            .filter(|old| old.outcome != Outcome::default())
            .map(|old| old.place)
            .collect();
        parts.sort();
        parts.extend(context.new_sets(self.wanted));
        let install = Edit::Install { version: unit.version, replacing };
        Change {
            key: Digest::of([Digest::of(["install"]), unit.version].into_iter().chain(parts)),
            role: Some(unit.role),
            line: Line { name: Some(unit.name.clone()), summary: unit.summary.clone() },
            is_formality: unit.role == Role::Default && unit.action == Action::Allow,
            unhelped: unhelped(unit.role, &scope),
            edits: (!self.has_ended)
                .then_some(install)
                .into_iter()
                .chain(self.replaces.iter().map(|old| old.removal.clone()))
                .collect(),
            scope,
            takes_over: Traffic::union_of(
                self.replaces.iter().map(|old| old.outcome.accept.clone()),
            ),
            ..Change::default()
        }
    }
}

impl OldRule {
    fn unit(old: &UnitRules<'_>, outcome: Outcome) -> Self {
        Self {
            removal: Edit::Retire { version: old.unit.version },
            place: old.unit.version,
            outcome,
        }
    }
}

fn removal(old: &UnitRules<'_>, outcome: &Outcome, live: &Compared<'_>, remark: String) -> Change {
    let (waits_as, removals) = removal_terms(old.unit.role);
    let scope = Scope::between(outcome, &Outcome::default());
    Change {
        key: Digest::of([Digest::of(["retire"]), old.unit.version]),
        waits_as,
        role: Some(old.unit.role),
        line: Line {
            name: Some(old.unit.name.clone()),
            summary: old.summary(&live.evaluator) + &remark,
        },
        removals,
        edits: vec![Edit::Retire { version: old.unit.version }],
        unhelped: unhelped(old.unit.role, &scope),
        scope,
        ..Change::default()
    }
}

/// A helper is taken to accept the connections that it helps, so those that it closes lose it.
fn unhelped(role: Role, scope: &Scope) -> Traffic {
    if role == Role::Helper { scope.closes.clone() } else { Traffic::NOTHING }
}

/// The kind under which a unit's removal waits, and how many removals it counts as.
fn removal_terms(role: Role) -> (Option<Kind>, usize) {
    if role == Role::Pin { (Some(Kind::Unpin), 0) } else { (Some(Kind::Remove), 1) }
}

pub fn covers(wider: &Outcome, narrower: &Outcome) -> bool {
    narrower.accept.is_within(&wider.accept)
        && narrower.drop.is_within(&wider.drop)
        && narrower.translated.is_within(&wider.translated)
}

fn loss(role: Role, old: &Outcome, new: &Outcome) -> String {
    match &old.accept - &new.accept {
        _ if role == Role::Nat => (&old.translated - &new.translated).in_words(),
        helped if role == Role::Helper => format!("the helper for {}", helped.in_words()),
        allowed if allowed.is_empty() => format!("deny {}", (&old.drop - &new.drop).in_words()),
        allowed if allowed.within_limits().is_empty() => format!("allow {}", allowed.in_words()),
        allowed => format!("allow {}", allowed.within_limits().in_words()),
    }
}
