//! The rules of `allow` and `block`. They belong to whoever typed the command, like any hand rule.

use super::cases::{Case, View, cases};
use super::names::{base_chain, opposite, rule_chain};
use super::{LOOPBACK, condition, frame, verdict};
use crate::policy::{Action, Match};
use crate::ruleset::{Digest, Expr, Rule, Source};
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
    variants: impl Fn(&[Expr]) -> Vec<Vec<Expr>>,
) -> Vec<(String, Rule)> {
    // `nft` prints a comment between quotes, with no way to escape any.
    let reason: String = reason
        .chars()
        .map(|c| if c.is_control() || "\"\\$".contains(c) { ' ' } else { c })
        .collect();
    let comment =
        String::from(if action == Action::Allow { ALLOW_COMMENT } else { BLOCK_COMMENT }) + &reason;
    let answers = if action == Action::Allow { matches.answers() } else { Vec::new() };
    let mut rules = Vec::new();
    let all = std::iter::once(matches).chain(&answers);
    for (matches, &direction) in
        all.flat_map(|one| one.directions.iter().map(move |way| (one, way)))
    {
        let spread = |view| {
            cases(matches, direction, view).into_iter().flat_map(|case| {
                variants(&case.exprs).into_iter().map(move |exprs| Case { exprs, ..case })
            })
        };
        for (request, reply) in spread(View::Request).zip(spread(View::Reply)) {
            let rule = Rule::commented(
                [&request.exprs[..], &[Expr::COUNTER, verdict(action, request.family)]].concat(),
                &comment,
            );
            if action != Action::Allow {
                let twin = |passing, is_reply, exprs| {
                    (base_chain(passing).name, twin(&rule, passing, is_reply, exprs))
                };
                rules.push(twin(direction, false, request.exprs));
                rules.extend(
                    (direction != Direction::Published)
                        .then(|| twin(opposite(direction), true, reply.exprs)),
                );
            }
            rules.push((rule_chain(direction, action).name, rule));
        }
    }
    rules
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

    /// Whether the agent compiled it, as opposed to `nft`.
    pub fn is_compiled_here(&self) -> bool {
        !self.is_by_hand()
            || self.comment().is_some_and(|comment| {
                comment.starts_with(ALLOW_COMMENT) || comment.starts_with(BLOCK_COMMENT)
            })
    }
}
