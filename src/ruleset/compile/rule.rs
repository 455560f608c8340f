//! A source rule as kernel rules.

use super::cases::{View, cases};
use super::condition::{self, Key};
use super::names::{plain_chain, rule_chain, slug, suffix};
use super::{Draft, verdict};
use crate::policy::{Action, Limit, Match, Rule};
use crate::render::InWords;
use crate::ruleset::{Expr, Hash, RateLimit, Role, SetUpdate, Verdict};
use crate::traffic::{Direction, Family};

/// Keeps a flood from filling the journal.
const LOG_LIMIT: RateLimit = RateLimit { count: 10, seconds: 60, burst: 10, kind: 0, flags: 0 };

/// How many senders a per-source limit tracks at once. Others fall to the default.
const TRACKED_SENDERS: u32 = 65_535;

/// `outbound` is the default for that direction. Only a closed one would stop a service's answers.
pub fn compile(rule: &Rule, outbound: Action) -> Draft {
    let mut draft = named_draft(rule);
    if rule.action == Action::Allow && outbound != Action::Allow {
        let answers = rule.matches.answers();
        draft.unit.summary += if answers.is_empty() { "" } else { ", and its answers" };
        for matches in answers {
            let inbound = rule
                .except
                .iter()
                .filter(|exception| exception.directions.contains(&Direction::Inbound));
            let except = inbound.map(Match::turned_outbound).collect();
            draft.rules.extend(
                named_draft(&Rule {
                    matches,
                    except,
                    limit: None,
                    cap: None,
                    log: false,
                    ..rule.clone()
                })
                .rules,
            );
        }
    }
    draft
}

/// A rule's own chain is named after its content, so that two versions can be live together.
fn named_draft(rule: &Rule) -> Draft {
    let unnamed = draft(rule, Hash::default());
    if needs_own_chain(rule) { draft(rule, Hash::of([unnamed.version()])) } else { unnamed }
}

fn needs_own_chain(rule: &Rule) -> bool {
    rule.log || rule.is_limited() || !rule.except.is_empty()
}

fn draft(rule: &Rule, content: Hash<8>) -> Draft {
    let name = rule.name.as_str();
    let mut draft = Draft::new(Role::Rule, name.into(), rule.action, rule.in_words());
    for &direction in &rule.matches.directions {
        let own = needs_own_chain(rule).then(|| {
            format!("rule_{}_{}", slug(name), Hash::<5>::of([&content.0[..], &[direction as u8]]))
        });
        if let Some(chain) = &own {
            own_chain(&mut draft, rule, direction, chain);
        }
        for case in cases(&rule.matches, direction, View::Request) {
            let then =
                own.clone().map_or(verdict(rule.action, case.family), |chain| Expr::jump(&chain));
            let mut exprs = case.exprs;
            exprs.extend(condition::until(rule.expires));
            draft.add(rule_chain(direction, rule.action), 0, exprs, [then], name);
        }
    }
    draft
}

/// Fills a rule's own chain: the exceptions, the log, and then the verdict for what the limit lets by.
fn own_chain(draft: &mut Draft, rule: &Rule, direction: Direction, chain: &str) {
    let mut steps = Vec::new();
    for exception in
        rule.except.iter().filter(|exception| exception.directions.contains(&direction))
    {
        let cases = cases(exception, direction, View::Request);
        steps.extend(cases.into_iter().map(|case| (case.exprs, Expr::Verdict(Verdict::Return))));
    }
    steps.extend(rule.log.then(|| logging(rule.name.as_str())));
    let passing = within_limits(draft, rule, chain).into_iter();
    steps.extend(passing.map(|exprs| (exprs, verdict(rule.action, None))));
    for (slot, (exprs, then)) in (0..).zip(steps) {
        draft.add(plain_chain(chain.into()), slot, exprs, [then], rule.name.as_str());
    }
}

/// The conditions of each kernel rule that lets by what is within the limits of `rule`. The cap comes
/// first, so that connections over it use up none of the rate.
fn within_limits(draft: &mut Draft, rule: &Rule, chain: &str) -> Vec<Vec<Expr>> {
    let cap = rule.cap.map(|cap| condition::cap(cap.connections));
    if !rule.limit.is_some_and(|it| it.per_source) && !rule.cap.is_some_and(|it| it.per_source) {
        return vec![cap.into_iter().chain(rule.limit.map(rate)).collect()];
    }
    let for_family = |family| {
        let mut exprs = condition::family(family);
        let mut for_each_sender = |kind, op, limit, seconds| {
            let set = format!("{chain}_{kind}_{}", suffix(family));
            exprs.extend(condition::note_sender(family, &set, op, vec![limit]));
            draft.sets.push(Key::address(family).dynamic_set(set, TRACKED_SENDERS, seconds));
        };
        if let Some(cap) = cap.clone() {
            for_each_sender("open", SetUpdate::ADD, cap, None);
        }
        if let Some(limit) = rule.limit {
            // A sender is forgotten only once its allowance is full again.
            let refill = limit.period as u64 * u64::from(limit.burst.div_ceil(limit.count.max(1)));
            for_each_sender("senders", SetUpdate::UPDATE, rate(limit), Some(refill.max(60)));
        }
        exprs
    };
    Family::ALL.map(for_family).into()
}

/// The conditions and the statement of a rule that logs under `name`.
pub(super) fn logging(name: &str) -> (Vec<Expr>, Expr) {
    (vec![Expr::Limit(LOG_LIMIT)], Expr::Log { prefix: format!("fwagent {name}: ") })
}

fn rate(limit: Limit) -> Expr {
    Expr::Limit(RateLimit {
        count: limit.count.into(),
        seconds: limit.period as u64,
        burst: limit.burst,
        kind: 0,
        flags: 0,
    })
}
