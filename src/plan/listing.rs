//! A ruleset as the list that a person reads: its rules, pins, defaults and hand rules.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::change::HandRule;
use super::impact::hand_key;
use super::units::{UnitRules, Units};
use crate::policy::{Action, Resolvable};
use crate::ruleset::names::{before_chain, frame_direction};
use crate::ruleset::{
    Cache, Chain, Digest, Evaluator, Expr, Name, POLICY_TABLE, Role, Rule, Ruleset, Table, Verdict,
    resolved,
};
use crate::traffic::{Direction, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Pin,
    /// Added by `allow` or `block`.
    Emergency,
    Hand,
    Rule,
    /// An entry of `nat`.
    Nat,
    Default,
}

pub struct Listed {
    pub name: Option<String>,
    pub origin: Origin,
    /// `None` for NAT, and for a hand rule that gives no verdict of its own, such as a jump.
    pub action: Option<Action>,
    pub directions: Vec<Direction>,
    pub summary: String,
    /// Its keys in [`counters`](super::counters). A unit has one, which is its version.
    pub keys: Vec<Digest>,
    /// A hand rule's own counter. In a hand-made chain, nothing else tells of its use.
    pub counter: Option<u64>,
    pub expires: Option<Timestamp>,
    /// The names, users and groups that it looks up, each with its members in the kernel.
    pub resolved: BTreeMap<Resolvable, Vec<String>>,
}

/// Only the rules that can match some of this `traffic`, in one of these `directions`.
pub struct Filter {
    pub directions: Vec<Direction>,
    pub traffic: Traffic,
}

/// By direction: the pins, NAT, the deny rules, the allow rules and the default. The baseline is left out.
pub fn list(ruleset: &Ruleset, filter: Option<&Filter>) -> Vec<Listed> {
    // A filter asks what can match now, and a summary says what holds at any time.
    let (caches, mut all) = ([Cache::default(), Cache::of_the_moment()], Vec::new());
    let readers = |table| caches.each_ref().map(|cache| Evaluator::new(table, cache));
    if let Some(table) = ruleset.table(POLICY_TABLE) {
        let (readers, units) = (readers(table), Units::of(ruleset).all);
        all.extend(units.iter().filter_map(|it| unit(it, table, &readers, filter)));
        for helper in units.iter().filter(|it| it.unit.role == Role::Helper) {
            let is_its_rule = |it: &&mut Listed| {
                it.origin == Origin::Rule && it.name.as_ref() == Some(&helper.unit.name)
            };
            all.iter_mut()
                .filter(is_its_rule)
                .for_each(|it| it.summary += &format!("; {}", helper.unit.summary));
        }
    }
    for table in ruleset.tables.iter().filter(|table| !table.is_all_ours()) {
        all.extend(hand_rules(table, &readers(table), filter));
    }
    all.sort_by_key(|listed| {
        let direction = Direction::NAMED.iter().position(|it| listed.directions.contains(it));
        let section = match listed.origin {
            Origin::Pin => 0,
            Origin::Nat => 1,
            Origin::Default => 4,
            _ => 2 + u8::from(listed.action == Some(Action::Allow)),
        };
        (direction.unwrap_or(usize::MAX), section, listed.origin)
    });
    all
}

fn unit(
    of: &UnitRules<'_>,
    table: &Table,
    [evaluator, at_present]: &[Evaluator<'_>; 2],
    filter: Option<&Filter>,
) -> Option<Listed> {
    let unit = of.unit;
    let origin = match unit.role {
        Role::Rule => Origin::Rule,
        Role::Nat => Origin::Nat,
        Role::Pin => Origin::Pin,
        Role::Default => Origin::Default,
        _ => return None,
    };
    let chains = || of.rules.iter().map(|(_, chain, _)| &chain.name);
    let translated = LazyCell::new(|| of.outcome(evaluator).translated);
    let goes = |direction: &Direction| match origin {
        // A pin also has rules for its replies, so only its counters tell which way it goes.
        Origin::Pin if *direction == Direction::Published => false,
        Origin::Pin => chains().any(|chain| *chain == before_chain(*direction).name),
        // Two defaults share the forward hook.
        Origin::Default => unit.name.ends_with(&format!(" {direction}")),
        Origin::Nat => translated.overlaps(&Traffic::going(*direction)),
        _ => chains().any(|chain| frame_direction(chain) == Some(*direction)),
    };
    let directions = Vec::from_iter(Direction::NAMED.into_iter().filter(goes));
    let fits = |filter: &Filter| {
        filter.admits(&directions, || {
            let outcome = of.outcome(at_present);
            match origin {
                Origin::Default => Traffic::EVERYTHING,
                _ => Traffic::union_of([outcome.accept, outcome.drop, outcome.translated]),
            }
        })
    };
    filter.is_none_or(fits).then(|| Listed {
        name: Some(unit.name.clone()),
        origin,
        action: Some(unit.action).filter(|_| origin != Origin::Nat),
        directions,
        summary: of.summary(evaluator),
        keys: vec![unit.version],
        counter: None,
        expires: of.rules.iter().find_map(|(.., rule)| rule.end()),
        resolved: resolved(table, of.rules.iter().map(|(.., rule)| *rule)),
    })
}

fn hand_rules(
    table: &Table,
    [evaluator, at_present]: &[Evaluator<'_>; 2],
    filter: Option<&Filter>,
) -> Vec<Listed> {
    let reached = table.chain_directions();
    let directions_of = |chain: &Chain| {
        let own = || frame_direction(&chain.name).into_iter().collect();
        reached.get(&chain.name).cloned().unwrap_or_else(own)
    };
    let by_hand = || table.rules().filter(|(_, rule)| rule.is_by_hand());
    let present: FxHashSet<_> = by_hand().map(|(_, rule)| rule.fingerprint()).collect();
    let block_of = |rule: &Rule| rule.twin_of().filter(|block| present.contains(block));
    // The twins of a block stop its open connections, and are listed as part of it.
    let mut twins: FxHashMap<Digest, Vec<Digest>> = FxHashMap::default();
    for (chain, rule) in by_hand() {
        block_of(rule).inspect(|block| twins.entry(*block).or_default().push(key(chain, rule)));
    }

    let (mut all, mut seen) = (Vec::new(), FxHashSet::default());
    for (chain, rule) in by_hand().filter(|(_, rule)| block_of(rule).is_none()) {
        let (directions, own) = (directions_of(chain), key(chain, rule));
        if !seen.insert(own)
            || !filter.is_none_or(|it| it.admits(&directions, || at_present.matching(rule)))
        {
            continue;
        }
        let mut summary = evaluator.describe(rule, &directions);
        if !chain.ours || table.name != POLICY_TABLE {
            summary += &format!(", in chain {}", chain.name.escape_debug());
        }
        let twins = twins.remove(&rule.fingerprint()).unwrap_or_default();
        all.push(Listed {
            name: None,
            origin: if rule.is_compiled_here() { Origin::Emergency } else { Origin::Hand },
            action: verdict(rule),
            directions,
            summary,
            keys: match table.name == POLICY_TABLE {
                true => [vec![own], twins].concat(),
                false => Vec::new(),
            },
            counter: rule.packets(),
            expires: rule.end(),
            resolved: resolved(table, [rule].into_iter()),
        });
    }
    for chain in table.chains.iter().filter(|chain| chain.drops_by_policy) {
        let directions = directions_of(chain);
        if filter.is_none_or(|it| it.admits(&directions, || Traffic::EVERYTHING)) {
            all.push(Listed {
                name: None,
                origin: Origin::Hand,
                action: Some(Action::Deny),
                directions,
                summary: format!("policy drop on chain {}", chain.name.escape_debug()),
                keys: Vec::new(),
                counter: None,
                expires: None,
                resolved: BTreeMap::new(),
            });
        }
    }
    all
}

fn resolved<'r>(
    table: &Table,
    rules: impl Iterator<Item = &'r Rule>,
) -> BTreeMap<Resolvable, Vec<String>> {
    let sets = rules.flat_map(Rule::references).filter_map(|used| match used {
        Name::Set(name) => Some((resolved::subject(&name)?, name)),
        _ => None,
    });
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (subject, name) in BTreeSet::from_iter(sets) {
        let members = table.set(&name).into_iter().flat_map(|set| {
            set.resolved.iter().filter_map(|member| Some(set.describe(member.span()?)))
        });
        all.entry(subject).or_default().extend(members);
    }
    all
}

/// Tells a kernel rule from all others but its own copies. It is a hand rule's key in `counters`.
pub(super) fn key(chain: &Chain, rule: &Rule) -> Digest {
    hand_key(&HandRule::new(POLICY_TABLE, &chain.name, rule))
}

pub(super) fn verdict(rule: &Rule) -> Option<Action> {
    match rule.exprs().last()? {
        Expr::Verdict(Verdict::Accept) => Some(Action::Allow),
        Expr::Verdict(Verdict::Drop) => Some(Action::Deny),
        Expr::Reject { .. } => Some(Action::Reject),
        _ => None,
    }
}

impl Filter {
    fn admits(&self, directions: &[Direction], matched: impl FnOnce() -> Traffic) -> bool {
        let shared = self.directions.iter().filter(|direction| directions.contains(direction));
        let going = Traffic::union_of(shared.copied().map(Traffic::going));
        !going.is_empty() && matched().overlaps(&(&going & &self.traffic))
    }
}
