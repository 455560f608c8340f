//! Someone else's firewall, in the same terms whichever form it was read from.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::managed::Manager;
pub use super::rule::Rule;
use crate::input::Problem;
use crate::policy::{Action, Translation};
use crate::ruleset::{Hook, Step};
use crate::traffic::{Direction, Family};

#[derive(Default)]
pub struct Firewall {
    pub tables: Vec<Table>,
    /// The families that the input speaks for. One that has no table is not filtered.
    pub families: BTreeSet<Family>,
    /// What could not even be read, and why.
    pub unread: Vec<(Place, String)>,
    /// Whether some rule may compare an interface's name only up to its end, as iptables has the kernel do.
    pub has_short_names: bool,
    /// Whether it is only the [screen](super::screen) of another, and so must come to deny rules alone.
    pub is_screen: bool,
    /// The host's own addresses, which only the live host tells.
    pub addresses: Option<Vec<IpAddr>>,
    /// The programs whose rules have been taken out.
    pub left_out: BTreeSet<Manager>,
}

pub struct Table {
    pub name: String,
    /// `None` for both.
    pub family: Option<Family>,
    pub chains: Vec<Chain>,
}

pub struct Chain {
    pub name: String,
    /// A base chain's hook, and its policy as a rule that matches everything.
    pub base: Option<(Hook, Rule)>,
    pub rules: Vec<Rule>,
}

/// Where a rule stands, and how it reads there.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub place: Place,
    /// `None` where no one rule is meant.
    pub text: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Place {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub table: Option<String>,
    pub chain: Option<String>,
    pub handle: Option<u64>,
}

impl Firewall {
    pub fn add(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.families.extend(other.families);
        self.unread.extend(other.unread);
        self.has_short_names |= other.has_short_names;
    }

    /// The direction in which a connection goes on after this DNAT.
    pub fn arrival(&self, translation: &Translation) -> Direction {
        let is_own =
            |it: IpAddr| it.is_loopback() || self.addresses.iter().flatten().any(|own| *own == it);
        if translation.address.is_none_or(is_own) { Direction::Inbound } else { Direction::Forward }
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.tables.iter().flat_map(|table| &table.chains).flat_map(|chain| &chain.rules)
    }
}

impl Chain {
    pub fn plain(name: &str) -> Self {
        Self { name: name.into(), base: None, rules: Vec::new() }
    }

    pub fn base(name: &str, hook: Hook, drops: bool, place: Place) -> Self {
        let (action, word) = if drops { (Action::Deny, "drop") } else { (Action::Allow, "accept") };
        let origin = Origin { place, text: Some(format!("policy {word} of chain {name}")) };
        let policy = Rule { then: Step::Decide(action), ..Rule::new(origin) };
        Self { base: Some((hook, policy)), ..Self::plain(name) }
    }
}

impl Origin {
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        match (&self.place.file, self.place.line) {
            (Some(file), Some(line)) => Problem {
                line,
                excerpt: self.text.clone().unwrap_or_default(),
                ..Problem::in_file(file, message)
            },
            _ => Problem::in_file(&self.place.to_string(), message),
        }
    }
}

impl Place {
    pub fn in_chain(table: &str, chain: &str, handle: Option<u64>) -> Self {
        Self { table: Some(table.into()), chain: Some(chain.into()), handle, ..Self::default() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let parts = [
            self.file.as_ref().map(|file| format!("{file}{line}")),
            self.table.as_ref().map(|table| format!("table {table}")),
            self.chain.as_ref().map(|chain| format!("chain {chain}")),
            self.handle.map(|handle| format!("handle {handle}")),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}
