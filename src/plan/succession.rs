//! Differences in rules, pins and defaults: what arrives, what it replaces, and what departs.
//!
//! Something live goes without approval only if what arrives does everything that it did.

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Change, Edit, HandRule, Kind, Line, Scope};
use super::members::members_digest;
use super::units::{UnitRules, Units};
use crate::policy::Action;
use crate::render::InWords;
use crate::ruleset::names::frame_direction;
use crate::ruleset::{
    Digest, Evaluator, Expr, Name, Outcome, Role, Rule, SetRef, Table, Verdict, order,
};
use crate::traffic::{Family, Field, Protocol, Span, Traffic};

/// One side of the comparison.
pub struct Side<'a> {
    pub units: Units<'a>,
    pub table: &'a Table,
    pub evaluator: Evaluator<'a>,
}

/// A live unit that is no longer asked for, or a hand rule that the source might now state.
struct Incumbent {
    edit: Edit,
    /// What identifies it in its chain.
    place: Digest,
    outcome: Outcome,
}

/// A desired unit, with what it would take over from.
struct Heir<'a> {
    wanted: &'a UnitRules<'a>,
    outcome: Outcome,
    /// What its rules that are already live do.
    present: Option<Outcome>,
    is_whole: bool,
    replaces: Vec<Incumbent>,
    /// Older versions that do something which it does not.
    outdone_by: Vec<(&'a UnitRules<'a>, Outcome)>,
}

pub fn changes<'a>(
    live: &'a Side<'a>,
    desired: &'a Side<'a>,
    considers: impl Fn(Role) -> bool,
) -> Vec<Change> {
    let mut departing: FxHashMap<(Role, &str), Vec<&UnitRules<'_>>> = FxHashMap::default();
    for old in live
        .units
        .all
        .iter()
        .filter(|old| considers(old.unit.role) && desired.units.get(old.unit.version).is_none())
    {
        departing.entry((old.unit.role, &old.unit.name)).or_default().push(old);
    }
    let hand_rules = if considers(Role::Rule) { plain_hand_rules(live) } else { Vec::new() };

    let mut heirs = Vec::new();
    for wanted in desired.units.all.iter().filter(|wanted| considers(wanted.unit.role)) {
        let present = live.units.get(wanted.unit.version);
        let older = departing.remove(&(wanted.unit.role, &wanted.unit.name)).unwrap_or_default();
        let is_whole = present.is_some_and(|present| present.has_all_of(wanted));
        if !is_whole || !older.is_empty() || !hand_rules.is_empty() {
            let mut heir = Heir {
                wanted,
                outcome: wanted.outcome(&desired.evaluator),
                present: present.map(|present| present.outcome(&live.evaluator)),
                is_whole,
                replaces: Vec::new(),
                outdone_by: Vec::new(),
            };
            older.into_iter().for_each(|old| heir.follow(old, old.outcome(&live.evaluator)));
            heirs.push(heir);
        }
    }

    let is_departing =
        |old: &&UnitRules<'_>| departing.contains_key(&(old.unit.role, old.unit.name.as_str()));
    let orphans = live
        .units
        .all
        .iter()
        .filter(is_departing)
        .map(|old| (old, old.outcome(&live.evaluator)))
        .collect();
    let orphans = take_renamed(&mut heirs, orphans);
    let hand_drops = hand_drops_behind(live);
    adopt(&mut heirs, hand_rules);

    let context = Context { live, desired, hand_drops, set_digests: Default::default() };
    let mut changes: Vec<_> = heirs.into_iter().flat_map(|heir| heir.changes(&context)).collect();
    changes.extend(orphans.into_iter().map(|(old, outcome)| removal(old, &outcome, String::new())));
    changes
}

/// For each place among the source's rules, what the hand edits behind it drop or send elsewhere.
fn hand_drops_behind(live: &Side<'_>) -> FxHashMap<Digest, Traffic> {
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

/// A new rule that does exactly what a departing one did is the same rule under a new name.
fn take_renamed<'a>(
    heirs: &mut [Heir<'_>],
    orphans: Vec<(&'a UnitRules<'a>, Outcome)>,
) -> Vec<(&'a UnitRules<'a>, Outcome)> {
    let mut new: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for heir in heirs.iter_mut().filter(|heir| {
        !orphans.is_empty() && heir.present.is_none() && heir.outcome != Outcome::default()
    }) {
        new.entry((heir.wanted.unit.role, heir.outcome.clone())).or_default().push(heir);
    }
    let mut left = Vec::new();
    for (old, outcome) in orphans {
        match new.get_mut(&(old.unit.role, outcome.clone())).and_then(Vec::pop) {
            Some(heir) => heir.replaces.push(Incumbent::unit(old, outcome)),
            None => left.push((old, outcome)),
        }
    }
    left
}

/// Hand rules give way to a source rule that says exactly what they say, alone or together.
fn adopt(heirs: &mut [Heir<'_>], hand_rules: Vec<Incumbent>) {
    if hand_rules.is_empty() {
        return;
    }
    // Neither family carries the other's ICMP, though a rule without a family would match it.
    let is_icmp = Field::PROTOCOL
        .within(&[Protocol::ICMP, Protocol::ICMPV6].map(|protocol| Span::one(protocol.0)));
    let opening =
        (&!&is_icmp | &Traffic::union_of(Family::ALL.map(Traffic::icmp))).new_connections();
    let mut heirs: Vec<_> =
        heirs.iter_mut().filter(|heir| heir.wanted.unit.role == Role::Rule).collect();
    let by_outcome: FxHashMap<_, _> =
        heirs.iter().enumerate().map(|(at, heir)| (heir.outcome.within(&opening), at)).collect();
    let mut left = Vec::new();
    for hand in
        hand_rules.into_iter().filter(|hand| hand.outcome.within(&opening) != Outcome::default())
    {
        match by_outcome.get(&hand.outcome.within(&opening)) {
            Some(at) => heirs[*at].replaces.push(hand),
            None => left.push(hand),
        }
    }
    for heir in heirs.into_iter().filter(|heir| heir.present.is_none()) {
        let before = heir.before();
        let is_part = |hand: &Incumbent| {
            covers(&heir.outcome, &hand.outcome) && !covers(&before, &hand.outcome)
        };
        let parts: Vec<_> =
            left.iter().filter(|hand| is_part(hand)).map(|hand| hand.outcome.clone()).collect();
        if !parts.is_empty()
            && covers(
                &Outcome::of_all(parts.into_iter().chain([before.clone()])),
                &heir.outcome.within(&opening),
            )
        {
            let parts: Vec<_> = left.extract_if(.., |hand| is_part(hand)).collect();
            heir.replaces.extend(parts);
        }
    }
}

/// Hand rules that do nothing but match and decide, in a chain where a source rule could stand.
fn plain_hand_rules(live: &Side<'_>) -> Vec<Incumbent> {
    let is_plain = |expr: &Expr| match expr {
        Expr::Lookup { set: SetRef::Named(name), into: None, .. } => {
            live.table.set(name).is_some_and(|set| set.ours)
        }
        Expr::Lookup { into: None, .. }
        | Expr::Load { .. }
        | Expr::Mask { .. }
        | Expr::Compare { .. }
        | Expr::Range { .. } => true,
        Expr::Counter { .. } | Expr::Log { .. } | Expr::Limit(_) | Expr::Reject { .. } => true,
        Expr::Other { name, .. } => name == "log",
        other => matches!(other, Expr::Verdict(Verdict::Accept | Verdict::Drop)),
    };
    let mut seen = FxHashSet::default();
    let candidates = live.table.rules().filter(|(chain, rule)| {
        chain.hook.is_none()
            && rule.is_by_hand()
            && rule.exprs().iter().all(is_plain)
            && seen.insert((&chain.name, rule.fingerprint()))
    });
    let incumbents = candidates.filter_map(|(chain, rule)| {
        let outcome =
            live.evaluator.rule(rule).within(&Traffic::going(frame_direction(&chain.name)?));
        let hand = HandRule {
            table: live.table.name.clone(),
            chain: chain.name.clone(),
            fingerprint: rule.fingerprint(),
        };
        // An accept among the denies overrides them, which no source rule can.
        let overrides = chain.name.ends_with("_deny") && !outcome.accept.is_empty();
        (!overrides).then(|| Incumbent {
            edit: Edit::RemoveHandRule(hand),
            place: rule.fingerprint(),
            outcome,
        })
    });
    incumbents.collect()
}

struct Context<'a> {
    live: &'a Side<'a>,
    desired: &'a Side<'a>,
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

impl<'a> Heir<'a> {
    /// Takes note of an older version of the same name.
    fn follow(&mut self, old: &'a UnitRules<'a>, outcome: Outcome) {
        let reach = |outcome: &Outcome| (outcome.accept.ignoring_limits(), outcome.drop.clone());
        // A change of limit alone removes nothing. If it cuts traffic, it waits for that reason.
        if covers(&self.outcome, &outcome)
            || (!self.is_whole && reach(&self.outcome) == reach(&outcome))
        {
            self.replaces.push(Incumbent::unit(old, outcome));
        } else {
            self.outdone_by.push((old, outcome));
        }
    }

    /// What is done now by the rules that this one completes or replaces.
    fn before(&self) -> Outcome {
        Outcome::of_all(
            self.present.iter().chain(self.replaces.iter().map(|old| &old.outcome)).cloned(),
        )
    }

    fn changes(mut self, context: &Context<'_>) -> Vec<Change> {
        let unit = self.wanted.unit;
        let outdoing = Outcome::of_all(self.outdone_by.iter().map(|(_, outcome)| outcome.clone()));
        let all_before = Outcome::of_all([self.before(), outdoing]);
        if !self.is_whole && !self.outdone_by.is_empty() && covers(&all_before, &self.outcome) {
            // It gains nothing, so nothing changes until the loss is approved.
            let lost = loss(&all_before, &self.outcome);
            let older = std::mem::take(&mut self.outdone_by);
            let summary = match unit.role {
                Role::Default => {
                    format!("{} (it becomes {})", older[0].0.unit.summary, unit.action)
                }
                _ => format!("{} (it becomes: {})", lost, unit.summary),
            };
            self.replaces
                .extend(older.into_iter().map(|(old, outcome)| Incumbent::unit(old, outcome)));
            let line = Line { name: Some(unit.name.clone()), summary };
            let (waits_as, removals) = departure(unit.role);
            return vec![Change {
                waits_as,
                removals,
                line,
                is_formality: false,
                ..self.arrival(context)
            }];
        }

        let arrival = (!self.is_whole || !self.replaces.is_empty()).then(|| self.arrival(context));
        let relies_on = arrival.as_ref().map(|arrival| arrival.key).filter(|_| !self.is_whole);
        let removals = self.outdone_by.iter().map(|(old, outcome)| {
            if (old.unit.action == Action::Allow) != (unit.action == Action::Allow) {
                return removal(old, outcome, String::new());
            }
            Change {
                relies_on,
                ..removal(
                    old,
                    outcome,
                    format!(" (only this goes: {})", loss(outcome, &self.outcome)),
                )
            }
        });
        arrival.into_iter().chain(removals).collect()
    }

    fn arrival(&self, context: &Context<'_>) -> Change {
        let unit = self.wanted.unit;
        let mut scope = Scope::between(&self.before(), &self.outcome);
        if unit.role == Role::Frame {
            // A jump also brings the live rules of its chain back into play.
            scope = Scope::of_all([
                scope,
                Scope::between(&self.before(), &self.wanted.outcome(&context.live.evaluator)),
            ]);
        }
        // In the old rule's place, a gain could get ahead of a hand-added drop.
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
            edits: std::iter::once(install)
                .chain(self.replaces.iter().map(|old| old.edit.clone()))
                .collect(),
            scope,
            takes_over: Traffic::union_of(
                self.replaces.iter().map(|old| old.outcome.accept.clone()),
            ),
            ..Change::default()
        }
    }
}

impl Incumbent {
    fn unit(old: &UnitRules<'_>, outcome: Outcome) -> Self {
        Self { edit: Edit::Retire { version: old.unit.version }, place: old.unit.version, outcome }
    }
}

fn removal(old: &UnitRules<'_>, outcome: &Outcome, remark: String) -> Change {
    let (waits_as, removals) = departure(old.unit.role);
    Change {
        key: Digest::of([Digest::of(["retire"]), old.unit.version]),
        waits_as,
        role: Some(old.unit.role),
        line: Line {
            name: Some(old.unit.name.clone()),
            summary: old.unit.summary.clone() + &remark,
        },
        is_formality: false,
        is_feed: false,
        crowds_a_limit: false,
        relies_on: None,
        removals,
        edits: vec![Edit::Retire { version: old.unit.version }],
        scope: Scope::between(outcome, &Outcome::default()),
        takes_over: Traffic::NOTHING,
    }
}

/// How a unit's departure waits, and how many removals it counts as.
fn departure(role: Role) -> (Option<Kind>, usize) {
    if role == Role::Pin { (Some(Kind::Unpin), 0) } else { (Some(Kind::Remove), 1) }
}

fn covers(wider: &Outcome, narrower: &Outcome) -> bool {
    narrower.accept.is_within(&wider.accept) && narrower.drop.is_within(&wider.drop)
}

fn loss(old: &Outcome, new: &Outcome) -> String {
    match &old.accept - &new.accept {
        allowed if allowed.is_empty() => format!("deny {}", (&old.drop - &new.drop).in_words()),
        allowed if allowed.surely().is_empty() => format!("allow {}", allowed.in_words()),
        allowed => format!("allow {}", allowed.surely().in_words()),
    }
}
