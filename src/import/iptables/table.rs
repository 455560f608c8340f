//! One table while the commands of a file build it.

use std::collections::BTreeMap;

use super::modules::{self, Resolved};
use super::options::Opt;
use super::{rule, values};
use crate::import::firewall::{Chain, Origin, Rule, Table};
use crate::input::Problem;
use crate::ruleset::{Hook, Step};
use crate::traffic::Family;

pub const NAMES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];
/// `-s a,b -d c,d` is four rules.
const MOST_PAIRS: usize = 10_000;

pub struct Builder {
    pub name: String,
    pub family: Family,
    /// Each chain without its rules, and for each position in it what stands for that rule.
    chains: BTreeMap<String, (Chain, Vec<Position>)>,
}

struct Position {
    /// Its options, by which `-D` finds it.
    options: Vec<Opt>,
    rules: Vec<Rule>,
}

impl Builder {
    pub fn new(name: &str, family: Family) -> Self {
        Self { name: name.into(), family, chains: BTreeMap::new() }
    }

    pub fn finish(self) -> Table {
        let fill = |(chain, positions): (Chain, Vec<Position>)| Chain {
            rules: positions.into_iter().flat_map(|position| position.rules).collect(),
            ..chain
        };
        Table {
            name: self.name,
            family: Some(self.family),
            chains: self.chains.into_values().map(fill).collect(),
        }
    }

    /// Whether `name` is a chain that rules can call.
    pub fn has_chain(&self, name: &str) -> bool {
        self.chains.get(name).is_some_and(|(chain, _)| chain.base.is_none())
    }

    /// Declaring a chain that is not built in empties it.
    pub fn declare(
        &mut self,
        name: &str,
        policy: Option<&str>,
        origin: &Origin,
    ) -> Result<(), Problem> {
        let place = origin.place.clone();
        let chain = match (self.hook(name), policy) {
            _ if name.is_empty() => return Err(Problem::new("the chain has no name")),
            (Some(_), None | Some("-")) if self.chains.contains_key(name) => return Ok(()),
            (Some(hook), None | Some("-" | "ACCEPT")) => Chain::base(name, hook, false, place),
            (Some(hook), Some("DROP")) => Chain::base(name, hook, true, place),
            (None, None | Some("-")) => Chain::plain(name),
            (Some(_), _) => return Err(Problem::new("a policy is ACCEPT or DROP")),
            (None, _) => {
                return Err(Problem::new(format!("`{name}` is not built in, so it has no policy")));
            }
        };
        let kept = self.chains.remove(name).filter(|_| chain.base.is_some());
        self.chains
            .insert(name.into(), (chain, kept.map(|(_, positions)| positions).unwrap_or_default()));
        Ok(())
    }

    pub fn command(&mut self, options: Vec<Opt>, origin: &Origin) -> Result<(), Problem> {
        const COMMANDS: &str = "append delete insert replace check list list-rules flush zero new-chain \
            delete-chain rename-chain policy";
        let mut options = modules::resolve(options, |name| self.has_chain(name))?;
        let is_core = |it: &Resolved, names: &str| {
            it.module == Some("") && names.split(' ').any(|name| name == it.option.name)
        };
        if options
            .iter()
            .any(|it| is_core(it, if self.family == Family::V4 { "ipv6" } else { "ipv4" }))
        {
            return Ok(());
        }
        options.retain(|it| !is_core(it, "ipv4 ipv6 verbose numeric set-counters"));
        let not_a_rule = || Problem::new("expected a rule, such as `-A INPUT ...`");
        let at = options.iter().position(|it| is_core(it, COMMANDS)).ok_or_else(not_a_rule)?;
        let Opt { name: command, values, .. } = options.remove(at).option;
        match (&*command, &values[..]) {
            ("append" | "insert" | "replace" | "delete", [chain] | [chain, _]) => {
                self.edit(&command, chain, values.get(1), options, origin)?;
            }
            ("new-chain", [name]) => self.declare(name, None, origin)?,
            ("policy", [name, policy]) => self.declare(name, Some(policy), origin)?,
            ("flush", []) => self.chains.values_mut().for_each(|(_, positions)| positions.clear()),
            ("flush", [name]) => self.positions(name, origin)?.clear(),
            ("delete-chain", []) => self.chains.retain(|_, (chain, _)| chain.base.is_some()),
            ("delete-chain", [name]) => drop(self.chains.remove(name)),
            ("rename-chain", [old, new]) => self.rename(old, new)?,
            ("zero" | "check" | "list" | "list-rules", _) => {}
            _ => return Err(not_a_rule()),
        }
        Ok(())
    }

    fn edit(
        &mut self,
        command: &str,
        chain: &str,
        number: Option<&String>,
        options: Vec<Resolved>,
        origin: &Origin,
    ) -> Result<(), Problem> {
        let read = |options: Vec<Resolved>| {
            let rules = rule::read(&options, self, origin)?;
            Ok(Position { options: options.into_iter().map(|it| it.option).collect(), rules })
        };
        let new: Vec<_> =
            each_pair(options)?.into_iter().map(read).collect::<Result<_, Problem>>()?;
        let positions = self.positions(chain, origin)?;
        let at =
            number.map(|number| values::number(number).and_then(|it| (it as usize).checked_sub(1)));
        let replaced = match (command, at) {
            ("append", None) => positions.len()..positions.len(),
            ("insert", None) => 0..0,
            ("insert", Some(Some(at))) if at <= positions.len() => at..at,
            ("replace" | "delete", Some(Some(at))) if at < positions.len() => at..at + 1,
            ("delete", None) => {
                return new.iter().try_for_each(|unwanted| {
                    let at = positions.iter().position(|it| it.is_like(unwanted));
                    positions.remove(at.ok_or_else(|| {
                        Problem::new(format!("chain `{chain}` has no such rule"))
                    })?);
                    Ok(())
                });
            }
            _ => return Err(Problem::new(format!("chain `{chain}` has no such position"))),
        };
        positions.splice(replaced, new.into_iter().filter(|_| command != "delete"));
        Ok(())
    }

    fn positions(&mut self, name: &str, origin: &Origin) -> Result<&mut Vec<Position>, Problem> {
        if self.hook(name).is_some() {
            self.declare(name, None, origin)?;
        }
        let found = self.chains.get_mut(name).map(|(_, positions)| positions);
        found.ok_or_else(|| Problem::new(format!("there is no chain `{name}`")))
    }

    fn rename(&mut self, old: &str, new: &str) -> Result<(), Problem> {
        let is_possible = self.has_chain(old) && !self.chains.contains_key(new);
        let found = self.chains.remove(old).filter(|_| is_possible);
        let (_, positions) =
            found.ok_or_else(|| Problem::new(format!("`{old}` cannot be renamed to `{new}`")))?;
        self.chains.insert(new.into(), (Chain::plain(new), positions));
        for rule in self
            .chains
            .values_mut()
            .flat_map(|(_, positions)| positions)
            .flat_map(|it| &mut it.rules)
        {
            if let Step::Jump(name) | Step::Goto(name) = &mut rule.then
                && name == old
            {
                *name = new.into();
            }
        }
        Ok(())
    }

    fn hook(&self, chain: &str) -> Option<Hook> {
        let names = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
        let (number, _) = (Hook::PREROUTING..).zip(names).find(|(_, name)| *name == chain)?;
        let priority = match (self.name.as_str(), number) {
            ("raw", Hook::PREROUTING | Hook::OUTPUT) => -300,
            ("mangle", _) => -150,
            ("nat", Hook::PREROUTING | Hook::OUTPUT) => -100,
            ("nat", Hook::INPUT | Hook::POSTROUTING) => 100,
            ("filter", Hook::INPUT..=Hook::OUTPUT) => 0,
            ("security", Hook::INPUT..=Hook::OUTPUT) => 50,
            _ => return None,
        };
        let hook = Hook::filter(number, priority);
        Some(if self.name == "nat" { Hook { kind: "nat".into(), ..hook } } else { hook })
    }
}

impl Position {
    fn is_like(&self, other: &Self) -> bool {
        let meaning = |rule: &Rule| {
            (rule.matches.clone(), rule.then.clone(), rule.comment.clone(), rule.logs)
        };
        self.options == other.options
            || self.rules.iter().map(meaning).eq(other.rules.iter().map(meaning))
    }
}

/// The options of each rule that lists of addresses make. Whole lists would be one rule, but each
/// takes a position, and has a limit of its own.
fn each_pair(options: Vec<Resolved>) -> Result<Vec<Vec<Resolved>>, Problem> {
    let mut rules = vec![Vec::new()];
    for Resolved { module, option } in options {
        let is_list = module == Some("")
            && ["source", "destination"].contains(&&*option.name)
            && !option.negated;
        let variants = match is_list {
            true => option
                .value()?
                .split(',')
                .map(|it| Opt { values: vec![it.into()], ..option.clone() })
                .collect(),
            false => vec![option],
        };
        if rules.len() * variants.len() > MOST_PAIRS {
            return Err(Problem::new(format!("these lists make more than {MOST_PAIRS} rules")));
        }
        let with = |rule: &Vec<Resolved>, option: &Opt| {
            [rule, &[Resolved { module, option: option.clone() }][..]].concat()
        };
        rules = rules
            .iter()
            .flat_map(|rule| variants.iter().map(move |option| with(rule, option)))
            .collect();
    }
    Ok(rules)
}
