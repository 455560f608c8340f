//! Reads what `nft -j list ruleset` prints. It goes by plain values, so that a statement that we do
//! not know is reported, and never skipped.

mod matching;
mod statements;
mod words;

use rustc_hash::FxHashMap;
use serde_json::Value;

use super::firewall::{Chain, Firewall, Origin, Place, Rule, Table};
use crate::input::{File, Problem};
use crate::ruleset::{self, Hook, INET};
use crate::traffic::Family;
use matching::Matcher;
use words::brief;

/// What changes a ruleset in ways that a listing never shows.
const COMMANDS: [&str; 7] =
    ["insert", "replace", "delete", "destroy", "rename", "create", "element"];
const COMMANDED: &str = "this is a list of commands, and only those that add were followed; \
    load it on a spare host, and give `nft -j list ruleset`";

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
    let flushes_late = listing
        .items
        .iter()
        .skip_while(|it| it.get("rule").is_none())
        .any(|it| it.get("flush").is_some());
    if flushes_late || COMMANDS.iter().any(|kind| listing.all(kind).next().is_some()) {
        firewall
            .unread
            .push((Place { file: Some(file.name().into()), ..Place::default() }, COMMANDED.into()));
    }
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
        let matcher = Matcher {
            sets: own("set").chain(own("map")).collect(),
            helpers: own("ct helper").collect(),
        };
        let mut rules: FxHashMap<&str, Vec<&Value>> = FxHashMap::default();
        own("rule").for_each(|rule| rules.entry(text(&rule["chain"])).or_default().push(rule));
        let mut chains = Vec::new();
        for listed in own("chain") {
            let chain_name = text(&listed["name"]);
            let (place, rules) = (
                self.place(listed, chain_name, None),
                rules.remove(chain_name).unwrap_or_default(),
            );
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
                    let may_filter = !rules.is_empty() || listed["policy"] == "drop";
                    firewall
                        .unread
                        .extend(may_filter.then(|| (place, super::kernel::BELOW_IP.into())));
                    continue;
                }
            };
            for rule in rules {
                let origin = self.origin(rule);
                let statements = rule["expr"]
                    .as_array()
                    .ok_or_else(|| origin.problem("the rule has no `expr`"))?;
                let comment = rule["comment"].as_str().map(String::from);
                chain.rules.extend(statements::rules(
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
