//! The statements of one rule in nft's JSON.

use serde_json::Value;

use super::matching::{Matcher, family_of, implied};
use super::{brief, only_entry, text};
use crate::import::rule::{Bounds, Rule};
use crate::policy::{Action, Limit, NatKind, Period, Translation};
use crate::ruleset::Step;
use crate::traffic::{Field, Protocol, Span, Traffic};

const XT: &str = "an iptables extension, which nft's JSON leaves out (give iptables-save's output)";

/// One rule, or one for each verdict that it can give.
pub fn rules(mut rule: Rule, statements: &[Value], matcher: &Matcher<'_>) -> Vec<Rule> {
    let mut rules = Vec::new();
    for statement in statements {
        let (kind, body) = only_entry(statement).unwrap_or(("", statement));
        if let Some(step) = verdict(statement) {
            rule.require(&needed_by(&step, body), false);
            rule.then = step;
            break;
        }
        match kind {
            "match" => matcher.require(&mut rule, body),
            "counter" | "last" => {}
            "log" => rule.logs = true,
            "limit" | "quota" | "ct count" => match bounds(statement, false) {
                Some(bounds) => rule.require_bounds(bounds),
                None => rule.require_unknown(&format!("a named {kind}")),
            },
            "meter" | "set" => {
                let key = body.get("key").unwrap_or(&body["elem"]);
                let key = key.pointer("/elem/val").unwrap_or(key);
                let inner = body["stmt"]
                    .as_array()
                    .map_or(std::slice::from_ref(&body["stmt"]), Vec::as_slice);
                rule.require(&implied(key), false);
                match inner.iter().find_map(|it| bounds(it, true)) {
                    Some(bounds)
                        if key["payload"]["field"] == "saddr"
                            && key["payload"]["protocol"] != "ether" =>
                    {
                        rule.require_bounds(bounds);
                    }
                    Some(Bounds { is_over, .. }) => {
                        rule.require_bounds(Bounds { is_over, ..Bounds::default() })
                    }
                    None => {
                        rule.side_effect = Some("filling a set".into());
                        rule.require_unknown("whether a set has room");
                    }
                }
            }
            "vmap" => match matcher.branches(&mut rule, body) {
                Some(branches) => rules.extend(branches.into_iter().map(Rule::finished)),
                None => rules.extend(rule.clone().with_any_verdict("this verdict map")),
            },
            "ct helper" if body.is_string() => {
                let helper = matcher.helpers.iter().find(|it| it["name"] == *body);
                rule.assign_helper(text(helper.map_or(body, |it| &it["type"])));
            }
            "mangle" | "notrack" | "dup" | "flow" | "map" | "ct helper" | "ct timeout"
            | "ct expectation" | "secmark" => {
                rule.side_effect = Some(format!("`{}`", brief(statement)));
                rule.stops_tracking |= kind == "notrack";
            }
            "xt" if body["type"] == "match" => rule.require_unknown(XT),
            "xt" => {
                rules.extend(rule.clone().with_any_verdict(XT));
                rule.require_unknown(XT);
            }
            "" => rules.extend(
                rule.clone().with_any_verdict("what nft's JSON cannot show (import the live host)"),
            ),
            _ => rules.extend(rule.clone().with_any_verdict(&format!("what `{kind}` decides"))),
        }
    }
    rules.push(rule.finished());
    rules
}

pub fn verdict(statement: &Value) -> Option<Step> {
    let (kind, body) = only_entry(statement)?;
    Some(match kind {
        "accept" => Step::Decide(Action::Allow),
        "drop" => Step::Decide(Action::Deny),
        "reject" => Step::Decide(Action::Reject),
        "return" => Step::Return,
        "continue" => Step::Continue,
        "jump" => Step::Jump(body["target"].as_str()?.into()),
        "goto" => Step::Goto(body["target"].as_str()?.into()),
        _ => {
            let kind = NatKind::ALL.into_iter().find(|known| known.name() == kind)?;
            Step::Translate(translation(kind, body).unwrap_or(Translation::unknown(kind)))
        }
    })
}

/// What nft tests for the sake of a verdict, without listing it.
fn needed_by(step: &Step, body: &Value) -> Traffic {
    let family = match step {
        Step::Translate(translation) => translation.family().or(family_of(text(&body["family"]))),
        Step::Decide(Action::Reject) if body["type"] == "tcp reset" => {
            return Field::PROTOCOL.is(Protocol::TCP.0);
        }
        Step::Decide(Action::Reject) => family_of(text(&body["type"])),
        _ => None,
    };
    family.map_or(Traffic::EVERYTHING, Traffic::of_family)
}

/// `None` for a map, a pool or a prefix.
fn translation(kind: NatKind, body: &Value) -> Option<Translation> {
    let address = body.get("addr").map_or(Some(None), |it| it.as_str()?.parse().ok().map(Some))?;
    let port = |value: &Value| u16::try_from(value.as_u64()?).ok();
    let ports = body.get("port").map_or(Some(None), |it| {
        match it["range"].as_array().map(Vec::as_slice) {
            Some([first, last]) => Some(Span::new(port(first)?, port(last)?))
                .filter(|it| it.first <= it.last)
                .map(Some),
            _ => Some(Some(Span::one(port(it)?))),
        }
    })?;
    Some(Translation::new(kind, address, ports))
}

/// `None` unless `statement` has a limit, a quota or a count of its own.
fn bounds(statement: &Value, per_source: bool) -> Option<Bounds> {
    let (kind, body) = only_entry(statement).filter(|(_, body)| body.is_object())?;
    let positive = |key: &str| u32::try_from(body[key].as_u64()?).ok().filter(|number| *number > 0);
    let limit = || {
        Some(Limit {
            count: positive("rate")
                .filter(|_| body.get("rate_unit").is_none_or(|unit| unit == "packets"))?,
            period: Period::ALL.into_iter().find(|period| body["per"] == period.name())?,
            burst: positive("burst").unwrap_or(5),
            per_source,
        })
    };
    let is_over = body["inv"] == true;
    match kind {
        "limit" => Some(Bounds { limit: limit(), cap: None, is_over }),
        "ct count" => Some(Bounds::open(positive("val").unwrap_or(0), per_source, is_over)),
        "quota" => Some(Bounds { is_over, ..Bounds::default() }),
        _ => None,
    }
}
