//! Reads one entry of `rules`, `guards` or `tests`.

use jiff::Timestamp;

use super::Expectation;
use crate::input::{self, Fields, MATCH_KEYS, Node, Problem, Scope, whole_number};
use crate::policy::{Action, Cap, Limit, Period, Rule};

const RULE_KEYS: &[&str] =
    &["name", "description", "action", "match", "except", "hosts", "limit", "log", "expires"];
const GUARD_KEYS: &[&str] = &["name", "description", "expect", "match", "except", "hosts"];

/// Also gives its keys, among which `hosts` is left to read.
pub fn rule<'a>(node: &'a Node<'a>, scope: &mut Scope) -> Result<(Rule, Fields<'a>), Problem> {
    let fields = fields(node, RULE_KEYS)?;
    let action = fields.optional("action", action)?.unwrap_or(Action::Allow);
    let rule = read("rule", action, &fields, scope)?;
    let refusing = (action != Action::Allow).then_some(("match", &rule.matches));
    let mut narrowing = refusing.into_iter().chain(rule.except.iter().map(|it| ("except", it)));
    if let Some((key, name)) = narrowing.find_map(|(key, it)| Some((key, it.names().next()?))) {
        let message =
            format!("a host name such as `{name}` can only be in the `match` of an allow rule");
        return Err(fields
            .problem_at(key, message)
            .hint("a name may have addresses that this host never sees, and those would pass"));
    }
    Ok((rule, fields))
}

/// A guard as the rule that does what it expects.
pub fn guard<'a>(node: &'a Node<'a>, scope: &mut Scope) -> Result<(Rule, Fields<'a>), Problem> {
    let fields = fields(node, GUARD_KEYS)?;
    Ok((read("guard", fields.required("expect", action)?, &fields, scope)?, fields))
}

pub(super) fn read(
    what: &str,
    action: Action,
    fields: &Fields,
    scope: &mut Scope,
) -> Result<Rule, Problem> {
    let name = fields.required("name", Node::parse)?;
    if fields.filled("match").is_none() {
        return Err(fields
            .problem_at("match", format!("{what} `{name}` has nothing to match on"))
            .hint("add a `match`, such as `match: { port: 443 }`"));
    }
    let matches = fields.required("match", |node| scope.read_match(node))?;
    let except =
        fields.optional("except", |node| node.each(|one| scope.read_exception(one, &matches)))?;
    let (limit, cap) = fields.optional("limit", limits)?.unwrap_or_default();
    if (limit.is_some() || cap.is_some()) && action != Action::Allow {
        return Err(fields
            .problem_at("limit", format!("a {action} rule cannot have a `limit`"))
            .hint("put it on an allow rule: what exceeds the limit falls to the default"));
    }
    let description = fields.filled("description").map(Node::verbatim).transpose()?;
    Ok(Rule {
        name,
        description: description.map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned),
        action,
        matches,
        except: except.unwrap_or_default(),
        limit,
        cap,
        expires: fields.optional("expires", end)?,
        log: fields.optional("log", Node::boolean)?.unwrap_or(false),
        nat: None,
        place: fields.place(),
    })
}

pub(super) fn fields<'a>(node: &'a Node<'a>, known: &[&str]) -> Result<Fields<'a>, Problem> {
    node.fields(known).map_err(|problem| {
        let mut entries = node.entries().unwrap_or_default().iter();
        let unknown = entries.find(|entry| !known.iter().any(|key| entry.is(key)));
        match unknown.filter(|entry| MATCH_KEYS.iter().any(|key| entry.is(key))) {
            Some(entry) => problem.hint(format!("`{}` belongs under `match`", entry.key())),
            None => problem,
        }
    })
}

pub fn action(node: &Node) -> Result<Action, Problem> {
    let words = [("allow", Action::Allow), ("deny", Action::Deny), ("reject", Action::Reject)];
    let typed = node.text()?.to_ascii_lowercase();
    node.keyword("action", &words).map_err(|problem| match typed.as_str() {
        "accept" | "permit" | "pass" => problem.hint("did you mean `allow`?"),
        "drop" | "block" => problem.hint("did you mean `deny`?"),
        "masquerade" | "snat" | "dnat" | "redirect" => {
            problem.hint("NAT goes under `nat`, beside `rules`")
        }
        _ => problem,
    })
}

fn limits(node: &Node) -> Result<(Option<Limit>, Option<Cap>), Problem> {
    let incomplete = || {
        node.problem("`limit` needs a `rate` or `connections`")
            .hint("write `limit: { rate: 10/minute }` or `limit: { connections: 20 }`")
    };
    if !node.is_map() {
        return Err(incomplete());
    }
    let fields = node.fields(&["rate", "per", "burst", "connections"])?;
    let number = |key| fields.optional(key, |node| node.parse_with(positive));
    let (rate, burst) = (fields.optional("rate", |node| node.parse_with(rate))?, number("burst")?);
    let per = fields.optional("per", |node| node.keyword("value of `per`", &[("source", ())]))?;
    let per_source = per.is_some();
    let cap = number("connections")?.map(|connections| Cap { connections, per_source });
    match rate {
        Some((count, period)) => {
            Ok((Some(Limit { count, period, burst: burst.unwrap_or(count), per_source }), cap))
        }
        None if cap.is_none() => Err(incomplete()),
        None if burst.is_some() => Err(fields.problem_at("burst", "`burst` needs a `rate`")),
        None => Ok((None, cap)),
    }
}

/// In whole seconds, and within what the kernel's clock can count.
fn end(node: &Node) -> Result<Timestamp, Problem> {
    const YEAR_2500: i64 = 16_725_225_600;
    let second = Some(node.time()?.as_second()).filter(|second| (1..YEAR_2500).contains(second));
    second.and_then(|second| Timestamp::from_second(second).ok()).ok_or_else(|| {
        node.problem("`expires` must be between the years 1970 and 2500")
            .hint("for a rule without an end, leave it out")
    })
}

fn rate(text: &str) -> Result<(u32, Period), Problem> {
    let (count, unit) = text.split_once('/').unwrap_or((text, ""));
    let period = match unit.trim().to_ascii_lowercase().as_str() {
        "s" | "sec" | "second" | "seconds" => Period::Second,
        "m" | "min" | "minute" | "minutes" => Period::Minute,
        "h" | "hour" | "hours" => Period::Hour,
        "d" | "day" | "days" => Period::Day,
        _ => {
            return Err(Problem::new(format!("`{text}` is not a rate"))
                .hint("write a count per second, minute, hour or day, such as `10/minute`"));
        }
    };
    Ok((positive(count.trim())?, period))
}

fn positive(text: &str) -> Result<u32, Problem> {
    match whole_number(text)? {
        0 => Err(Problem::new("a limit of 0 lets nothing through").hint("use at least 1")),
        count => Ok(count),
    }
}

pub fn expectation(node: &Node, scope: &mut Scope) -> Result<Expectation, Problem> {
    let fields =
        node.fields(&[&["expect", "labels", "name", "description"], MATCH_KEYS].concat())?;
    Ok(Expectation {
        expect: fields.required("expect", action)?,
        packet: scope.read_packet(&fields)?,
        labels: fields.optional("labels", input::labels)?.unwrap_or_default(),
        place: node.place(),
    })
}
