//! The `defaults` key: what each document states, and what that comes to for one host.

use super::{Scoped, Source, rule, selected};
use crate::input::{Fields, Node, Problem};
use crate::policy::hosts::Labels;
use crate::policy::{Action, Defaults, Place};
use crate::traffic::Direction;

/// One thing that a document says about one direction.
#[derive(Debug)]
pub struct StatedDefault {
    pub direction: Direction,
    pub setting: Setting,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Action(Action),
    Log,
    Invalid { goes_to_rules: bool },
}

/// The `defaults` of one document.
pub(super) fn read(document: &Fields) -> Result<Vec<StatedDefault>, Problem> {
    let keys = [&Direction::NAMED.map(Direction::name)[..], &["log", "invalid"]].concat();
    let fields = document.section("defaults", &keys)?;
    let mut stated = by_direction(&fields, |node| rule::action(node).map(Setting::Action))?;
    stated.extend(fields.optional("log", logged)?.unwrap_or_default());
    stated.extend(fields.optional("invalid", invalid)?.unwrap_or_default());
    Ok(stated)
}

fn by_direction(
    fields: &Fields,
    setting: fn(&Node) -> Result<Setting, Problem>,
) -> Result<Vec<StatedDefault>, Problem> {
    let mut stated = Vec::new();
    for direction in Direction::NAMED {
        let read = |node: &Node| {
            Ok(StatedDefault { direction, setting: setting(node)?, place: node.place() })
        };
        stated.extend(fields.optional(direction.name(), read)?);
    }
    Ok(stated)
}

fn logged(node: &Node) -> Result<Vec<StatedDefault>, Problem> {
    let directions = Direction::NAMED.map(|direction| (direction.name(), direction));
    let one = |node: &Node| {
        if node.is_map() || node.boolean().is_ok() {
            return Err(node.problem("`log` takes directions").hint("write `log: [inbound]`"));
        }
        let direction = node.keyword("direction", &directions)?;
        Ok(StatedDefault { direction, setting: Setting::Log, place: node.place() })
    };
    node.list()?.iter().map(one).collect()
}

fn invalid(node: &Node) -> Result<Vec<StatedDefault>, Problem> {
    if !node.is_map() {
        return Err(node
            .problem("`invalid` takes directions and their values")
            .hint("write `invalid: { forward: rules }`"));
    }
    // Conntrack knows nothing of an invalid packet, so it is never a published one.
    by_direction(&node.fields(&Direction::ALL.map(Direction::name))?, |node| {
        let value = node.keyword("value of `invalid`", &[("deny", false), ("rules", true)]);
        let hint = "write `rules` to have the rules decide on invalid packets, or `deny`";
        Ok(Setting::Invalid { goes_to_rules: value.map_err(|problem| problem.hint(hint))? })
    })
}

impl StatedDefault {
    /// Two with the same key contradict each other, unless they have the same setting.
    pub fn key(&self) -> (Direction, &'static str) {
        let key = match self.setting {
            Setting::Action(_) => "action",
            Setting::Log => "log",
            Setting::Invalid { .. } => "invalid",
        };
        (self.direction, key)
    }

    fn contradicts(&self, other: &Self) -> bool {
        self.key() == other.key() && self.setting != other.setting
    }

    /// Its key and its value, for messages.
    fn words(&self) -> (String, String) {
        let direction = self.direction;
        match self.setting {
            Setting::Action(action) => (direction.to_string(), action.to_string()),
            Setting::Log => ("`log`".into(), direction.to_string()),
            Setting::Invalid { goes_to_rules } => (
                format!("`invalid` for {direction}"),
                if goes_to_rules { "rules" } else { "deny" }.into(),
            ),
        }
    }
}

impl Source {
    /// The defaults of all hosts.
    pub fn defaults(&self) -> impl Iterator<Item = &Scoped<StatedDefault>> {
        self.defaults.iter()
    }

    /// The error for a host that gets both of two defaults that contradict each other.
    pub fn conflict(&self, first: &StatedDefault, second: &StatedDefault) -> Problem {
        let ((key, here), (_, there)) = (second.words(), first.words());
        let message =
            format!("conflicting defaults: {key} is {here} here, but {there} at {}", first.place);
        self.problem(&second.place, message)
            .hint("no file overrides another: give them `hosts` that never select the same host")
    }

    /// `labels` are all that the host has, with those of the inventory.
    pub fn defaults_for(&self, labels: &Labels) -> Result<Defaults, Problem> {
        let (mut defaults, mut distinct) = (Defaults::default(), Vec::<&StatedDefault>::new());
        for stated in selected(&self.defaults, labels) {
            let StatedDefault { direction, setting, .. } = stated;
            if let Some(first) = distinct.iter().find(|first| first.contradicts(stated)) {
                return Err(self.conflict(first, stated));
            }
            if distinct.iter().all(|it| (it.direction, it.setting) != (*direction, *setting)) {
                distinct.push(stated);
            }
            match *setting {
                Setting::Action(action) => *defaults.of_mut(*direction) = action,
                Setting::Log => defaults.logged.insert(*direction),
                Setting::Invalid { goes_to_rules: true } => {
                    defaults.invalid_to_rules.insert(*direction)
                }
                Setting::Invalid { goes_to_rules: false } => {}
            }
        }
        Ok(defaults)
    }
}
