//! One hand-added rule as a source rule.

use crate::import::kernel;
use crate::policy::Action;
use crate::render::source::{Draft, Sets};
use crate::render::{Clause, Key, Pattern};
use crate::ruleset::names::{frame_direction, is_nat_chain, source_set_name};
use crate::ruleset::{Chain, Evaluator, Expr, Name, Rule, Set, Table};
use crate::traffic::{Direction, Field, Span, State, Traffic};

pub const UNSTATED: &str = "no one source rule can state exactly what it does";
const ONE_PART: &str = "it looks in one part of a large set; write one rule that names the set";
const ELSEWHERE: &str = "a source rule takes over only in `input`, `input_deny` and their like";
const INVALID: &str =
    "to let invalid packets pass, state `invalid` under `defaults`, then approve its removal";
const ONLY_LOGS: &str =
    "a source logs with a rule's `log`, or with `log` under `defaults`; approve its removal then";

/// The rule with the source's sets that it names, or why there is none.
pub fn draft(
    table: &Table,
    chain: &Chain,
    rule: &Rule,
    evaluator: &Evaluator<'_>,
) -> Result<(Draft, Sets), &'static str> {
    if is_nat_chain(chain) {
        return nat_draft(table, chain, rule, evaluator);
    }
    let outcome = evaluator.rule(rule);
    let accepts = |state: &State| outcome.accept.overlaps(&Traffic::in_states(&[*state]));
    if State::ALL.into_iter().filter(accepts).eq([State::Invalid]) {
        return Err(INVALID);
    }
    if rule.exprs().last().is_some_and(Expr::logs) {
        return Err(ONLY_LOGS);
    }
    let direction =
        frame_direction(&chain.name).filter(|_| chain.hook.is_none()).ok_or(ELSEWHERE)?;
    let (action, traffic) = match rule.exprs().last() {
        Some(Expr::Verdict(_)) if outcome.drop.is_empty() => (Action::Allow, outcome.accept),
        Some(Expr::Verdict(_)) => (Action::Deny, outcome.drop),
        // "Port unreachable", in the three ways to say it.
        Some(
            Expr::Reject { kind: 2, code: Some(1) } | Expr::Reject { kind: 0, code: Some(3 | 4) },
        ) => (Action::Reject, outcome.drop),
        _ => return Err(UNSTATED),
    };
    let (traffic, seen_as) =
        match traffic.new_connections().ignoring_limits().for_any(&[Field::TIME]) {
            traffic if direction == Direction::Published => {
                (traffic.as_dialled(), Direction::Inbound)
            }
            traffic => (traffic, direction),
        };
    if traffic.possibly() != traffic {
        return Err(UNSTATED);
    }
    let (draft, sets) = stating(table, rule, &traffic, seen_as)?;
    Ok((Draft { directions: vec![direction], action, ..draft }, sets))
}

/// The same for a rule in one of the base chains for NAT.
fn nat_draft(
    table: &Table,
    chain: &Chain,
    rule: &Rule,
    evaluator: &Evaluator<'_>,
) -> Result<(Draft, Sets), &'static str> {
    let nat = rule.translation().copied().filter(|it| it.is_known).ok_or(UNSTATED)?;
    let translated = evaluator.translated_alone(chain, rule).for_any_nat();
    let directions = nat
        .kind
        .directions()
        .iter()
        .copied()
        .filter(|it| translated.overlaps(&Traffic::going(*it)));
    let traffic = translated.for_any(&[Field::DIRECTION, Field::STATUS]);
    if traffic.possibly() != traffic
        || nat.ports.is_some_and(|it| nat.kind.rewrites_destination() && !it.is_single())
    {
        return Err(UNSTATED);
    }
    let (draft, sets) = stating(table, rule, &traffic, Direction::Forward)?;
    Ok((Draft { directions: directions.collect(), nat: Some(nat), ..draft }, sets))
}

/// An allow of just `traffic` in `direction`, with all else that `rule` does.
fn stating(
    table: &Table,
    rule: &Rule,
    traffic: &Traffic,
    direction: Direction,
) -> Result<(Draft, Sets), &'static str> {
    let is_part = |name: &Name| matches!(name, Name::Set(name) if table.set(name).is_some_and(|set| set.alias.is_some()));
    if rule.references().iter().any(is_part) {
        return Err(ONE_PART);
    }
    let sets = source_sets(table, rule);
    let clauses = Pattern::all_of(traffic, direction)
        .into_iter()
        .flat_map(|pattern| Clause::stating(&pattern));
    // A source's set has both families, where the kernel has one set for each.
    let clauses =
        clauses.map(|clause| if sets.is_empty() { without_implied_family(clause) } else { clause });
    let [clause] = <[Clause; 1]>::try_from(Clause::joined(clauses)).map_err(|_| UNSTATED)?;

    let mut draft = Draft { expires: rule.end(), ..Draft::new(direction, Action::Allow, clause) };
    draft.comment = rule.reason().or_else(|| rule.comment());
    for expr in rule.exprs() {
        match expr {
            _ if expr.logs() => draft.log = true,
            _ if expr.helper().is_some() => draft.helper = expr.helper(),
            // These belong to an end, or to `ipsec`.
            Expr::Other { .. } if rule.is_compiled_here() => {}
            Expr::Other { name, .. } if name == "immediate" && rule.translation().is_some() => {}
            Expr::Other { .. } | Expr::SetUpdate(_) | Expr::Object { .. } => {
                return Err(UNSTATED);
            }
            Expr::Limit(rate) => {
                draft.limit = Some(kernel::limit(rate).filter(|_| rate.is_plain()).ok_or(UNSTATED)?)
            }
            _ => {}
        }
    }
    Ok((draft, sets))
}

/// One `allow` or `block` can take several kernel rules, and is one rule to a person. Gives each
/// rule with the number of `drafts` in a row that it stands for.
pub fn joined(drafts: &[&(Draft, Sets)]) -> Vec<(usize, (Draft, Sets))> {
    let is_one_command = |(a, a_sets): &&(Draft, Sets), (b, b_sets): &&(Draft, Sets)| {
        a.comment.is_some()
            && (&a.comment, &a.directions, a.action, a.log, a.expires, a.helper)
                == (&b.comment, &b.directions, b.action, b.log, b.expires, b.helper)
            && (a.limit, b.limit, a_sets.len(), b_sets.len()) == (None, None, 0, 0)
            && a.nat == b.nat
    };
    let each = drafts.chunk_by(is_one_command).flat_map(|run| {
        let clauses = Clause::joined(run.iter().map(|(draft, _)| draft.clause.clone()));
        match (<[Clause; 1]>::try_from(clauses), run) {
            (Ok([clause]), [(first, sets), ..]) => {
                vec![(run.len(), (Draft { clause, ..first.clone() }, sets.clone()))]
            }
            _ => run.iter().map(|one| (1, (*one).clone())).collect(),
        }
    });
    each.collect()
}

fn without_implied_family(clause: Clause) -> Clause {
    let wider = Clause { pattern: clause.pattern.clone().without(Key::Family), ..clause.clone() };
    let is_icmp = matches!(clause.pattern.protocols()[..], [only] if only.is_icmp());
    if is_icmp || wider.traffic() == clause.traffic() { wider } else { clause }
}

/// The source's sets that `rule` looks in, so that it keeps following them.
fn source_sets(table: &Table, rule: &Rule) -> Sets {
    let sets = rule.references().into_iter().filter_map(|name| match name {
        Name::Set(name) => {
            table.set(&name).filter(|set| set.ours && !set.is_volatile() && set.subject().is_none())
        }
        _ => None,
    });
    let members = |set: &Set| {
        Vec::from_iter(Span::merged(set.spans()).into_iter().map(|span| (Some(set.family()), span)))
    };
    sets.map(|set| (source_set_name(&set.name).into(), members(set))).collect()
}
