//! Reads what `nft -j list ruleset` prints. It goes by plain values, so that a statement that we do
//! not know is reported, and never skipped.

mod matching;

use serde_json::Value;

use super::firewall::{Chain, Firewall, Origin, Place, Rule, Table, nat};
use crate::input::{File, Problem};
use crate::policy::{Action, Limit, Period};
use crate::ruleset::{self, Hook, INET, NatKind, Step};
use crate::traffic::Family;
use matching::Matcher;

const XT: &str = "an iptables extension, which nft's JSON leaves out (give iptables-save's output)";

pub fn read(file: &File) -> Result<Firewall, Problem> {
    let document: Value = serde_json::from_str(file.text()).map_err(|error| {
        file.locate(error.line(), Problem::new(format!("this is not valid JSON: {error}")))
    })?;
    let Some(items) = document["nftables"].as_array() else {
        return Err(Problem::in_file(
            file.name(),
            "this is not the output of `nft -j list ruleset`",
        ));
    };
    let listing =
        Listing { file, items: items.iter().map(|item| item.get("add").unwrap_or(item)).collect() };
    let mut firewall = Firewall { families: Family::ALL.into(), ..Firewall::default() };
    for table in listing.all("table") {
        let (family, name) = (text(&table["family"]), text(&table["name"]));
        let is_ours = family == "inet" && ruleset::Table::is_ours(INET, name);
        if !is_ours && !has_flag(table, "dormant") {
            listing.table(family, name, &mut firewall)?;
        }
    }
    let is_listed = |rule: &Value| {
        let holds = |chain: &Value| {
            [("family", "family"), ("table", "table"), ("name", "chain")]
                .iter()
                .all(|(a, b)| chain[a] == rule[b])
        };
        let is_table =
            |table: &Value| table["family"] == rule["family"] && table["name"] == rule["table"];
        listing.all("table").any(is_table) && listing.all("chain").any(holds)
    };
    let mut rules = Vec::from_iter(listing.all("rule"));
    rules.dedup_by(|a, b| ["family", "table", "chain"].iter().all(|key| a[key] == b[key]));
    match rules.into_iter().find(|rule| !is_listed(rule)) {
        Some(rule) => {
            Err(listing.origin(rule).problem("the rule's table or chain is not in the file"))
        }
        None => Ok(firewall),
    }
}

struct Listing<'a> {
    file: &'a File,
    items: Vec<&'a Value>,
}

impl<'a> Listing<'a> {
    fn all(&self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.items.iter().filter_map(move |item| item.get(kind))
    }

    fn table(&self, family: &str, name: &str, firewall: &mut Firewall) -> Result<(), Problem> {
        let own =
            |kind| self.all(kind).filter(|item| item["family"] == family && item["table"] == name);
        let matcher = Matcher { sets: own("set").chain(own("map")).collect() };
        let mut chains = Vec::new();
        for listed in own("chain") {
            let chain_name = text(&listed["name"]);
            let place = self.place(listed, chain_name, None);
            let hooks = ["prerouting", "input", "forward", "output", "postrouting"];
            let number = (Hook::PREROUTING..).zip(hooks).find(|(_, hook)| listed["hook"] == *hook);
            let mut chain = match number.filter(|_| ["ip", "ip6", "inet"].contains(&family)) {
                Some((number, _)) => {
                    let hook = Hook::filter(number, listed["prio"].as_i64().unwrap_or(0) as i32);
                    let hook = Hook { kind: text(&listed["type"]).into(), ..hook };
                    Chain::base(chain_name, hook, listed["policy"] == "drop", place)
                }
                None if listed["hook"].is_null() => Chain::plain(chain_name),
                None => {
                    firewall.unread.push((place, super::kernel::BELOW_IP.into()));
                    continue;
                }
            };
            for rule in own("rule").filter(|rule| rule["chain"] == chain_name) {
                let origin = self.origin(rule);
                let statements = rule["expr"]
                    .as_array()
                    .ok_or_else(|| origin.problem("the rule has no `expr`"))?;
                let comment = rule["comment"].as_str().map(String::from);
                chain.rules.extend(rules(
                    Rule { comment, ..Rule::new(origin) },
                    statements,
                    &matcher,
                ));
            }
            chains.push(chain);
        }
        let only = [("ip", Family::V4), ("ip6", Family::V6)]
            .into_iter()
            .find(|(known, _)| *known == family);
        firewall.tables.push(Table {
            name: name.into(),
            family: only.map(|(_, family)| family),
            chains,
        });
        Ok(())
    }

    fn place(&self, item: &Value, chain: &str, handle: Option<u64>) -> Place {
        let table = format!("{} {}", text(&item["family"]), text(&item["table"]));
        Place { file: Some(self.file.name().into()), ..Place::in_chain(&table, chain, handle) }
    }

    fn origin(&self, rule: &Value) -> Origin {
        let place = self.place(rule, text(&rule["chain"]), rule["handle"].as_u64());
        let statements = rule["expr"].as_array().into_iter().flatten();
        let shown = statements.filter(|statement| statement.get("counter").is_none());
        Origin { place, text: Some(Vec::from_iter(shown.map(brief)).join(" ")) }
    }
}

/// One rule, or one for each verdict that it can give.
fn rules(mut rule: Rule, statements: &[Value], matcher: &Matcher<'_>) -> Vec<Rule> {
    let mut rules = Vec::new();
    for statement in statements {
        if let Some(step) = verdict(statement) {
            rule.then = step;
            break;
        }
        let (kind, body) = only_entry(statement).unwrap_or(("this statement", statement));
        match kind {
            "match" => matcher.require(&mut rule, body),
            "counter" | "last" => {}
            "log" => rule.logs = true,
            "limit" => match limit(body).filter(|_| rule.limit.is_none()) {
                Some(limit) => rule.limit = Some(limit),
                None if body.is_object() => rule.require_excess("this limit", body["inv"] != true),
                None => rule.require_unknown("a named limit"),
            },
            "meter" | "set" | "quota" | "ct count" => match counts_excess(statement) {
                Some(over) => rule.require_excess(&format!("`{kind}`"), !over),
                None if kind == "set" => rule.side_effect = Some("filling a set".into()),
                None => rule.require_unknown(&format!("`{kind}`")),
            },
            "vmap" => match matcher.branches(&mut rule, body) {
                Some(branches) => rules.extend(branches.into_iter().map(Rule::finished)),
                None => rules.extend(rule.clone().with_any_verdict("this verdict map")),
            },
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
            _ => rules.extend(rule.clone().with_any_verdict(&format!("what `{kind}` decides"))),
        }
    }
    rules.push(rule.finished());
    rules
}

fn verdict(statement: &Value) -> Option<Step> {
    let (kind, body) = only_entry(statement)?;
    Some(match kind {
        "accept" => Step::Decide(Action::Allow),
        "drop" => Step::Decide(Action::Deny),
        "reject" => Step::Decide(Action::Reject),
        "return" => Step::Return,
        "continue" => Step::Continue,
        "jump" => Step::Jump(body["target"].as_str()?.into()),
        "goto" => Step::Goto(body["target"].as_str()?.into()),
        "dnat" => nat(NatKind::Destination),
        "redirect" => nat(NatKind::Redirect),
        "snat" | "masquerade" => nat(NatKind::Source),
        _ => return None,
    })
}

fn limit(body: &Value) -> Option<Limit> {
    let is_plain =
        body["inv"] != true && body.get("rate_unit").is_none_or(|unit| unit == "packets");
    let positive = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|number| *number > 0);
    Some(Limit {
        count: positive(&body["rate"]).filter(|_| is_plain)?,
        period: Period::ALL.into_iter().find(|period| body["per"] == period.name())?,
        burst: positive(&body["burst"]).unwrap_or(5),
        per_source: false,
    })
}

/// Whether the limit or count somewhere in `value` matches above its bound or below, if it has one.
fn counts_excess(value: &Value) -> Option<bool> {
    match value {
        Value::Array(items) => items.iter().find_map(counts_excess),
        Value::Object(entries) => entries.iter().find_map(|(key, body)| match key.as_str() {
            "limit" | "quota" | "ct count" if body.is_object() => Some(body["inv"] == true),
            _ => counts_excess(body),
        }),
        _ => None,
    }
}

/// A statement, roughly as `nft` would print it.
fn brief(value: &Value) -> String {
    let each = |values: &mut dyn Iterator<Item = String>| {
        Vec::from_iter(values.filter(|word| !word.is_empty())).join(" ")
    };
    match (value, only_entry(value)) {
        (_, Some(("match", test))) => {
            each(&mut ["left", "op", "right"].iter().map(|key| brief(&test[key])))
        }
        (_, Some(("payload", field))) if field["field"].is_string() => {
            format!("{} {}", brief(&field["protocol"]), brief(&field["field"]))
        }
        (_, Some(("prefix", prefix))) => format!("{}/{}", brief(&prefix["addr"]), prefix["len"]),
        (_, Some((kind, Value::Object(body)))) => {
            each(&mut std::iter::once(kind.into()).chain(body.values().map(brief)))
        }
        (Value::Object(entries), _) => {
            each(&mut entries.iter().flat_map(|(key, body)| [key.clone(), brief(body)]))
        }
        (Value::Array(items), _) => crate::text::listing(items.iter().map(brief)),
        (Value::String(text), _) => text.clone(),
        (Value::Null, _) => String::new(),
        (other, _) => other.to_string(),
    }
}

fn only_entry(value: &Value) -> Option<(&str, &Value)> {
    let entries = value.as_object().filter(|entries| entries.len() == 1)?;
    entries.iter().next().map(|(key, body)| (key.as_str(), body))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn has_flag(item: &Value, flag: &str) -> bool {
    item["flags"] == flag
        || item["flags"].as_array().is_some_and(|flags| flags.contains(&flag.into()))
}
