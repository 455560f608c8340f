//! The rules of `allow` and `block`. They belong to whoever typed the command, like any hand rule.

use jiff::Timestamp;

use super::cases::{Case, View, cases};
use super::names::{base_chain, opposite, rule_chain};
use super::{LOOPBACK, condition, frame, verdict};
use crate::policy::{Action, Helper, Match, Service};
use crate::ruleset::{Digest, Expr, Rule, Source, helper};
use crate::traffic::{Direction, State};

/// These start the comments by which the rules are known again.
const ALLOW_COMMENT: &str = "allow: ";
const BLOCK_COMMENT: &str = "block: ";
const TWIN_COMMENT: &str = "block: open connections of ";

/// Each rule with the name of its chain. A block has twins in the base chains, ahead of the
/// baseline, because established connections never get as far as the deny rules.
///
/// `variants` gives the conditions of the kernel rules that one list of conditions takes.
pub fn rules(
    matches: &Match,
    action: Action,
    reason: &str,
    end: Option<Timestamp>,
    variants: impl Fn(&[Expr]) -> Vec<Vec<Expr>>,
) -> Vec<(String, Rule)> {
    // `nft` prints a comment between quotes, with no way to escape any.
    let reason: String = reason
        .chars()
        .map(|c| if c.is_control() || "\"\\$".contains(c) { ' ' } else { c })
        .collect();
    let comment =
        String::from(if action == Action::Allow { ALLOW_COMMENT } else { BLOCK_COMMENT }) + &reason;
    let mut rules = Vec::new();
    let parts =
        if action == Action::Allow { parts(matches) } else { vec![(matches.clone(), None)] };
    for ((matches, helper), &direction) in
        parts.iter().flat_map(|part| part.0.directions.iter().map(move |way| (part, way)))
    {
        let spread = |view| {
            cases(matches, direction, view).into_iter().flat_map(|case| {
                variants(&[case.exprs, condition::until(end)].concat())
                    .into_iter()
                    .map(move |exprs| Case { exprs, ..case })
            })
        };
        for (request, reply) in spread(View::Request).zip(spread(View::Reply)) {
            let then =
                helper.map(helper::assign).into_iter().chain([verdict(action, request.family)]);
            let exprs = request.exprs.iter().cloned().chain([Expr::COUNTER]).chain(then);
            let rule = Rule::commented(exprs.collect(), &comment);
            if action != Action::Allow {
                let twin = |passing, is_reply, exprs| {
                    (base_chain(passing).name, twin(&rule, passing, is_reply, exprs))
                };
                rules.push(twin(direction, false, request.exprs));
                rules.extend(
                    (direction != Direction::Published && !matches.has_owner())
                        .then(|| twin(opposite(direction), true, reply.exprs)),
                );
            }
            rules.push((rule_chain(direction, action).name, rule));
        }
    }
    rules
}

/// What an allow of `matches` lets pass: each service that needs a helper, the others, and the answers.
fn parts(matches: &Match) -> Vec<(Match, Option<Helper>)> {
    let only = |services| Match { services, ..matches.clone() };
    let helped = matches.helped.iter().map(|it| (only(vec![it.clone()]), Helper::of(it.protocol)));
    // A later rule goes behind an earlier one, so these need not leave out the helped ports.
    let is_helped = |service: &Service| {
        matches.helped.contains(&Service { has_helper: true, ..service.clone() })
    };
    let others = Vec::from_iter(matches.services.iter().filter(|it| !is_helped(it)).cloned());
    let others = (matches.helped.is_empty() || !others.is_empty()).then(|| only(others));
    helped.chain(others.into_iter().chain(matches.answers()).map(|it| (it, None))).collect()
}

fn twin(block: &Rule, passing: Direction, is_reply: bool, matching: Vec<Expr>) -> Rule {
    let interface =
        if passing == Direction::Outbound { Source::OUT_INTERFACE } else { Source::IN_INTERFACE };
    let exprs = [
        condition::in_states(&[State::Established]),
        condition::equals(Source::CT_DIRECTION, &[is_reply.into()]),
        condition::differs(interface, &LOOPBACK),
        if passing == Direction::Forward {
            condition::without_dnat()
        } else {
            frame::share_of(passing)
        },
        matching,
        vec![Expr::COUNTER, verdict(Action::Deny, None)],
    ];
    Rule::commented(exprs.concat(), &format!("{TWIN_COMMENT}{}", block.fingerprint()))
}

impl Rule {
    /// For a twin, the fingerprint of its `block` rule. The two are removed together.
    pub fn twin_of(&self) -> Option<Digest> {
        self.comment().filter(|_| self.is_by_hand())?.strip_prefix(TWIN_COMMENT)?.parse().ok()
    }

    /// The direction of the block that this twin belongs to, if it stands where `passing` traffic does.
    pub fn twin_direction(&self, passing: Direction) -> Direction {
        let has = |test: Vec<Expr>| {
            let wanted = Self::new(test.clone(), Default::default()).fingerprint();
            let mut runs = self.exprs().windows(test.len());
            runs.any(|run| Self::new(run.to_vec(), Default::default()).fingerprint() == wanted)
        };
        match passing {
            Direction::Forward if has(condition::after_dnat()) => Direction::Published,
            _ if has(condition::equals(Source::CT_DIRECTION, &[1])) => opposite(passing),
            _ => passing,
        }
    }

    /// Whether `block` added it, as its rule or as a twin of that.
    pub fn is_of_a_block(&self) -> bool {
        self.is_by_hand()
            && self.comment().is_some_and(|comment| comment.starts_with(BLOCK_COMMENT))
    }

    /// The reason that was given to `allow` or `block`, if one of them added it.
    pub fn reason(&self) -> Option<String> {
        let comment = self.comment()?;
        let reason = [ALLOW_COMMENT, BLOCK_COMMENT].iter().find_map(|it| comment.strip_prefix(it));
        reason.map(String::from)
    }

    /// Whether the agent compiled it, as opposed to `nft`.
    pub fn is_compiled_here(&self) -> bool {
        !self.is_by_hand() || self.reason().is_some()
    }
}
