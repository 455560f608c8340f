//! Count-only rules that show what a staged `restrict` would have dropped.
//!
//! They decide nothing, so they are taken out before planning and put back before the commit.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Edit, Kind};
use super::desired::Desired;
use super::ownership::pair;
use super::staged::{Id, Item, Staged};
use super::units::{Present, Units};
use crate::policy::Action;
use crate::ruleset::names::{Slot, base_chain, default_slot, frame_direction, plain_chain};
use crate::ruleset::tally::{self, Counted};
use crate::ruleset::{
    Chain, ChainRef, Digest, Element, Expr, Hook, Name, Owner, POLICY_TABLE, Role, Rule, Ruleset,
    Set, SetRef, Table, Unit, Verdict, share_of,
};
use crate::traffic::Direction;

/// No name in a source starts with an underscore.
const PREFIX: &str = "_trial_";
const COMMENT: &str = "count only, for a staged change";
/// Each costs a few rules and sets, and a first sync can stage thousands of denies.
const MOST_TRIALS: usize = 32;

/// The count-only parts of the policy table, as a table of their own.
#[derive(Clone, Default)]
pub struct Trials(Table);

impl Trials {
    /// Takes them out of `ruleset`. Any that are not on record as ours are only dropped.
    ///
    /// What a hand edit depends on stays, so that the planner judges the edit as the kernel runs it.
    pub fn take(ruleset: &mut Ruleset) -> Self {
        let Some(table) = ruleset.table_mut(POLICY_TABLE) else { return Self::default() };
        let mut taken = Table::default();
        for chain in &mut table.chains {
            // In a base chain, the accepts keep replies and the pins from a hand-added drop.
            let keeps_accepts = chain.hook.is_some() && is_edited(chain);
            let goes =
                |rule: &mut Rule| is_trial(rule) && !(keeps_accepts && rule.target().is_none());
            let rules: Vec<_> =
                chain.rules.extract_if(.., goes).filter(|rule| !rule.is_by_hand()).collect();
            taken.chains.extend((!rules.is_empty()).then(|| Chain { rules, ..chain.emptied() }));
        }
        let by_hand = table.rules().filter(|(_, rule)| rule.is_by_hand());
        let in_maps = table.sets.iter().flat_map(Set::references);
        let used: FxHashSet<_> =
            by_hand.flat_map(|(_, rule)| rule.references()).chain(in_maps).collect();
        table.chains.retain(|chain| {
            !chain.name.starts_with(PREFIX)
                || is_edited(chain)
                || used.contains(&Name::Chain(chain.name.clone()))
        });
        let is_unused = |set: &mut Set| {
            let is_trial = set.name.starts_with(PREFIX);
            let is_used = is_trial && used.contains(&Name::Set(set.name.clone()));
            set.ours &= !is_used;
            is_trial && !is_used
        };
        taken.sets = table.sets.extract_if(.., is_unused).filter(|set| set.ours).collect();
        Self(taken)
    }

    pub fn is_empty(&self) -> bool {
        self.0.chains.is_empty() && self.0.sets.is_empty()
    }

    /// `ruleset` with these in it. Nothing leads to a chain of theirs that has a hand edit, because
    /// counting would then decide a packet's fate.
    pub fn added_to(&self, ruleset: &Ruleset) -> Ruleset {
        let mut ruleset = ruleset.clone();
        // An approval may just have removed the hand edit for whose sake some were left in.
        Self::take(&mut ruleset);
        let Some(table) = ruleset.table_mut(POLICY_TABLE) else { return ruleset };
        let new_sets: Vec<_> =
            self.0.sets.iter().filter(|set| table.set(&set.name).is_none()).cloned().collect();
        table.sets.extend(new_sets);
        let edited: FxHashSet<_> = table
            .chains
            .iter()
            .filter(|chain| is_edited(chain))
            .map(|chain| chain.name.clone())
            .collect();
        for part in self.0.chains.iter().filter(|part| !edited.contains(&part.name)) {
            let rules = part
                .rules
                .iter()
                .filter(|rule| rule.target().is_none_or(|target| !edited.contains(target)));
            let Some(chain) = table.chains.iter_mut().find(|chain| chain.name == part.name) else {
                let new = || Chain { rules: rules.cloned().collect(), ..part.emptied() };
                table.chains.extend(part.name.starts_with(PREFIX).then(new));
                continue;
            };
            for rule in rules {
                let at = chain.rules.iter().position(|other| {
                    other.role() != Some(Role::Trial) && other.slot() >= rule.slot()
                });
                chain.rules.insert(at.unwrap_or(chain.rules.len()), rule.clone());
            }
        }
        ruleset
    }

    /// The trials for what is staged on top of `live`. Those that go on keep their counts.
    pub fn renewed(&self, staged: &Staged, live: &Ruleset, desired: &Desired) -> Self {
        let restricting: Vec<_> =
            staged.items.iter().filter(|item| item.has(Kind::Restrict)).take(MOST_TRIALS).collect();
        let tables = live
            .table(POLICY_TABLE)
            .zip(desired.ruleset.table(POLICY_TABLE))
            .filter(|_| !restricting.is_empty());
        let Some((live_table, desired_table)) = tables else { return Self::default() };
        let mut builder = Builder {
            live: live_table,
            desired: desired_table,
            parts: Table::default(),
            owner: unit(),
        };
        let units = [Units::of(live), Units::of(&desired.ruleset)];
        restricting.into_iter().for_each(|item| builder.item(item, &units));

        let mut parts = builder.parts;
        parts.split_like(&self.0);
        for chain in &mut parts.chains {
            let old = self.0.chain(&chain.name).map_or(&[][..], |chain| &chain.rules);
            for (at, twin) in pair(&chain.rules, old).into_iter().enumerate() {
                if let Some(twin) = twin {
                    chain.rules[at] = old[twin].clone();
                }
            }
        }
        for set in &mut parts.sets {
            if let Some(old) =
                self.0.set(&set.name).filter(|old| old.is_volatile() || old.spans() == set.spans())
            {
                *set = old.clone();
            }
        }
        Self(parts)
    }

    /// What `item` would have dropped so far, if it is being counted.
    pub fn counted(&self, item: Id) -> Option<Counted> {
        self.0.chain(&format!("{PREFIX}{item}")).map(|chain| tally::read(&self.0, chain))
    }
}

fn is_trial(rule: &Rule) -> bool {
    rule.role()
        .map_or_else(|| rule.comment().as_deref() == Some(COMMENT), |role| role == Role::Trial)
}

/// Whether it is a count-only chain that someone has changed by hand.
fn is_edited(chain: &Chain) -> bool {
    chain.name.starts_with(PREFIX)
        && (chain.drops_by_policy
            || chain.rules.iter().any(|rule| rule.is_by_hand() && !is_trial(rule)))
}

fn unit() -> Arc<Unit> {
    let (name, summary) = ("trial".into(), COMMENT.into());
    Arc::new(Unit {
        role: Role::Trial,
        name,
        version: Digest::of(["trial"]),
        action: Action::Allow,
        summary,
    })
}

struct Builder<'a> {
    live: &'a Table,
    desired: &'a Table,
    parts: Table,
    owner: Arc<Unit>,
}

/// One item's trial.
struct Subject {
    tally: String,
    /// Sets of which only these members count.
    new_members: FxHashMap<String, Set>,
}

impl Builder<'_> {
    fn item(&mut self, item: &Item, [live, desired]: &[Units<'_>; 2]) {
        let mut subject =
            Subject { tally: format!("{PREFIX}{}", item.id), new_members: FxHashMap::default() };
        for edit in item
            .changes
            .iter()
            .filter(|change| change.waits_as == Some(Kind::Restrict) && !change.crowds_a_limit)
            .flat_map(|change| &change.edits)
        {
            match edit {
                Edit::Install { version, .. } => {
                    if let Some(wanted) = desired.get(*version) {
                        self.unit(&subject, wanted, self.desired);
                    }
                }
                Edit::AddMembers(wanted) => {
                    let have = self.live.set(&wanted.name).map(Set::spans).unwrap_or_default();
                    let gained = wanted
                        .spans()
                        .into_iter()
                        .flat_map(|span| span.without(&have))
                        .map(Element::member)
                        .collect();
                    subject.new_members.insert(
                        wanted.name.clone(),
                        Set { elements: Arc::new(gained), ..(**wanted).clone() },
                    );
                }
                _ => {}
            }
        }
        let gains: FxHashSet<_> = subject.new_members.keys().cloned().map(Name::Set).collect();
        let uses_gain = |rule: &Rule| rule.references().iter().any(|name| gains.contains(name));
        for deny in live
            .all
            .iter()
            .filter(|present| !gains.is_empty() && present.unit.action != Action::Allow)
        {
            let rules = deny.rules.iter().copied().filter(|(.., rule)| uses_gain(rule)).collect();
            self.unit(&subject, &Present { unit: deny.unit, rules }, self.live);
        }
    }

    fn unit(&mut self, subject: &Subject, present: &Present<'_>, table: &Table) {
        for (_, chain, rule) in &present.rules {
            let Some(direction) = frame_direction(&chain.name) else { continue };
            let slot = rule.slot().unwrap_or(0);
            match present.unit.role {
                // Just ahead of the open default is exactly what a closed one would get.
                Role::Default if slot != Slot::Invalid as u32 => {
                    let direction = if slot == default_slot(Direction::Published) as u32 {
                        Direction::Published
                    } else {
                        direction
                    };
                    let exprs = [
                        share_of(direction),
                        vec![Expr::COUNTER, self.jump_to_tally(subject, direction)],
                    ]
                    .concat();
                    self.push(base_chain(direction), slot, exprs);
                }
                Role::Rule => {
                    let (watch, copied) =
                        (self.watch_chain(direction), self.copy(subject, rule, table, direction));
                    self.push(watch, 0, [share_of(direction), copied].concat());
                }
                _ => {}
            }
        }
    }

    /// A base chain that sees what the policy has let by, apart from the pins and the baseline.
    fn watch_chain(&mut self, direction: Direction) -> Chain {
        let base = base_chain(direction);
        let chain = Chain {
            hook: base.hook.map(|hook| Hook { priority: 1, ..hook }),
            ..plain_chain(format!("{PREFIX}{direction}"))
        };
        if self.parts.chain(&chain.name).is_none() {
            let exempt = self.live.chain(&base.name).into_iter().flat_map(|chain| &chain.rules);
            for rule in exempt.filter(|rule| {
                rule.slot().is_some_and(|slot| slot <= Slot::Baseline as u32)
                    && rule.target().is_none()
            }) {
                self.push(chain.clone(), 0, rule.exprs().to_vec());
            }
            if direction == Direction::Forward {
                self.push(
                    chain.clone(),
                    0,
                    [share_of(Direction::Published), vec![Expr::COUNTER, Expr::ACCEPT]].concat(),
                );
            }
        }
        chain
    }

    /// The rule's expressions, counting where it would drop and using sets of its own.
    fn copy(
        &mut self,
        subject: &Subject,
        rule: &Rule,
        table: &Table,
        direction: Direction,
    ) -> Vec<Expr> {
        let mut exprs = rule.exprs().to_vec();
        for expr in &mut exprs {
            match expr {
                Expr::Lookup { set: SetRef::Named(name), .. } => *name = self.set(subject, name),
                Expr::SetUpdate(update) => {
                    if let SetRef::Named(name) = &mut update.set {
                        *name = self.set(subject, name);
                    }
                }
                Expr::Counter { .. } => *expr = Expr::COUNTER,
                Expr::Verdict(Verdict::Drop) | Expr::Reject { .. } => {
                    *expr = self.jump_to_tally(subject, direction)
                }
                Expr::Verdict(verdict @ Verdict::Accept) => *verdict = Verdict::Return,
                Expr::Verdict(Verdict::Jump(ChainRef::Named(name))) => {
                    *name = self.own_chain(subject, name, table, direction)
                }
                _ => {}
            }
        }
        exprs
    }

    fn own_chain(
        &mut self,
        subject: &Subject,
        name: &str,
        table: &Table,
        direction: Direction,
    ) -> String {
        let copy = plain_chain(format!("{}_{name}", subject.tally));
        if self.parts.chain(&copy.name).is_none() {
            let rules = table.chain(name).into_iter().flat_map(|chain| &chain.rules);
            let rules: Vec<_> = rules
                .filter(|rule| {
                    !rule.is_by_hand() && !matches!(rule.exprs().last(), Some(Expr::Log { .. }))
                })
                .collect();
            for rule in &rules {
                let exprs = self.copy(subject, rule, table, direction);
                self.push(copy.clone(), 0, exprs);
            }
            // What a limit has not let by is its excess.
            let is_limit = rules
                .iter()
                .any(|rule| rule.unit().is_some_and(|unit| unit.action == Action::Allow));
            let excess = is_limit.then(|| self.jump_to_tally(subject, direction));
            self.push(copy.clone(), 0, [Expr::COUNTER].into_iter().chain(excess).collect());
        }
        copy.name
    }

    /// The name of the set to use for `name`: the live one, or a copy of what would arrive.
    fn set(&mut self, subject: &Subject, name: &str) -> String {
        let arriving = || self.desired.set(name).filter(|_| self.live.set(name).is_none());
        let Some(set) = subject.new_members.get(name).or_else(arriving) else { return name.into() };
        let copy = format!("{}_{name}", subject.tally);
        if self.parts.set(&copy).is_none() {
            self.parts.sets.push(Set { name: copy.clone(), ..set.clone() });
        }
        copy
    }

    fn jump_to_tally(&mut self, subject: &Subject, direction: Direction) -> Expr {
        if self.parts.chain(&subject.tally).is_none() {
            let (rules, sets) = tally::parts(&subject.tally, direction);
            rules
                .into_iter()
                .for_each(|exprs| self.push(plain_chain(subject.tally.clone()), 0, exprs));
            self.parts.sets.extend(sets);
        }
        Expr::Verdict(Verdict::Jump(ChainRef::Named(subject.tally.clone())))
    }

    fn push(&mut self, chain: Chain, slot: u32, exprs: Vec<Expr>) {
        let mut rule = Rule::commented(exprs, COMMENT);
        rule.owner = Some(Owner { unit: self.owner.clone(), slot });
        match self.parts.chains.iter_mut().find(|known| known.name == chain.name) {
            Some(known) => known.rules.push(rule),
            None => self.parts.chains.push(Chain { rules: vec![rule], ..chain }),
        }
    }
}
