//! Hand rules that the source now states. The source's rule replaces them without approval.

use std::cell::LazyCell;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Edit, HandRule};
use super::unit_changes::{Compared, NewRule, OldRule, covers};
use crate::ruleset::names::{frame_direction, holds_denies, is_nat_chain};
use crate::ruleset::{Expr, Outcome, Role, SetRef, Verdict, openings};
use crate::traffic::{Family, Field, Protocol, Span, Traffic};

/// Has each of `new_rules` replace the hand rules that do exactly what it does, alone or together.
pub fn adopt(new_rules: &mut [NewRule<'_>], hand_rules: Vec<OldRule>) {
    if hand_rules.is_empty() {
        return;
    }
    let (hand_rules, translating): (Vec<_>, _) =
        hand_rules.into_iter().partition(|it| it.outcome.translated.is_empty());
    adopt_nat(new_rules, translating);
    // Neither family carries the other's ICMP, though a rule without a family would match it.
    let is_icmp = Field::PROTOCOL
        .within(&[Protocol::ICMP, Protocol::ICMPV6].map(|protocol| Span::one(protocol.0)));
    let opening =
        (&!&is_icmp | &Traffic::union_of(Family::ALL.map(Traffic::icmp))).new_connections();
    let mut new_rules: Vec<_> =
        new_rules.iter_mut().filter(|new| new.wanted.unit.role == Role::Rule).collect();
    let by_outcome: FxHashMap<_, _> =
        new_rules.iter().enumerate().map(|(at, new)| (new.outcome.within(&opening), at)).collect();
    let mut left = Vec::new();
    for hand in
        hand_rules.into_iter().filter(|hand| hand.outcome.within(&opening) != Outcome::default())
    {
        match by_outcome.get(&hand.outcome.within(&opening)) {
            Some(at) => new_rules[*at].replaces.push(hand),
            None => left.push(hand),
        }
    }
    for new in new_rules.into_iter().filter(|new| new.live_outcome.is_none()) {
        let before = new.before();
        let is_part =
            |hand: &OldRule| covers(&new.outcome, &hand.outcome) && !covers(&before, &hand.outcome);
        let parts: Vec<_> =
            left.iter().filter(|hand| is_part(hand)).map(|hand| hand.outcome.clone()).collect();
        if !parts.is_empty()
            && covers(
                &Outcome::of_all(parts.into_iter().chain([before.clone()])),
                &new.outcome.within(&opening),
            )
        {
            let parts: Vec<_> = left.extract_if(.., |hand| is_part(hand)).collect();
            new.replaces.extend(parts);
        }
    }
}

/// Has each entry of `nat` replace the hand rules whose work it does. The rest is judged by its effect.
fn adopt_nat(new_rules: &mut [NewRule<'_>], mut hand_rules: Vec<OldRule>) {
    for new in new_rules.iter_mut().filter(|new| new.wanted.unit.role == Role::Nat) {
        let is_done =
            |hand: &mut OldRule| hand.outcome.translated.is_within(&new.outcome.translated);
        let done = Vec::from_iter(hand_rules.extract_if(.., is_done));
        new.replaces.extend(done);
    }
}

/// Hand rules that do nothing but match and decide, in a chain where a source rule could stand.
/// One with a helper counts only if the source gives its connections one too.
pub fn plain_hand_rules(live: &Compared<'_>, desired: &Compared<'_>) -> Vec<OldRule> {
    let helpers = desired.units.all.iter().filter(|it| it.unit.role == Role::Helper);
    let helped = LazyCell::new(|| {
        Traffic::union_of(helpers.map(|it| it.outcome(&desired.evaluator).accept))
    });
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
        Expr::Other { name, .. } => {
            ["log", "byteorder", "immediate"].contains(&&**name) || expr.loads_ipsec_route()
        }
        Expr::Object { .. } => expr.helper().is_some(),
        Expr::Nat(nat) => nat.translation.is_known,
        other => matches!(other, Expr::Verdict(Verdict::Accept | Verdict::Drop)),
    };
    let mut seen = FxHashSet::default();
    let candidates = live.table.rules().filter(|(chain, rule)| {
        (chain.hook.is_none() || is_nat_chain(chain))
            && rule.is_by_hand()
            && rule.exprs().iter().all(is_plain)
            && seen.insert((&chain.name, rule.fingerprint()))
    });
    let old_rules = candidates.filter_map(|(chain, rule)| {
        let outcome = match frame_direction(&chain.name) {
            Some(direction) => live.evaluator.rule(rule).within(&Traffic::going(direction)),
            None => {
                let translated = live.evaluator.translated_alone(chain, rule).without_loopback();
                let translated = translated.with_hairpin(&Traffic::NOTHING);
                Outcome {
                    translated: Some(translated).filter(|it| !it.is_empty())?,
                    ..Outcome::default()
                }
            }
        };
        let hand = HandRule::new(&live.table.name, &chain.name, rule);
        // An accept among the denies overrides them, which no source rule can.
        let overrides = holds_denies(&chain.name) && !outcome.accept.is_empty();
        let opening = || &outcome.accept & &openings();
        let loses_its_helper = rule.helper().is_some() && !opening().is_within(&helped);
        (!overrides && !loses_its_helper).then(|| OldRule {
            removal: Edit::RemoveHandRule(hand),
            place: rule.fingerprint(),
            outcome,
        })
    });
    old_rules.collect()
}
