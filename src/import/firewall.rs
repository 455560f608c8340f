//! Someone else's firewall, in the same terms whichever form it was read from.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::facts;
use crate::input::Problem;
use crate::policy::{Action, Limit};
use crate::ruleset::{Hook, NatKind, Step, Translation};
use crate::traffic::{Family, Traffic};

#[derive(Default)]
pub struct Firewall {
    pub tables: Vec<Table>,
    /// The families that the input speaks for. One that has no table is not filtered.
    pub families: BTreeSet<Family>,
    /// What could not even be read, and why.
    pub unread: Vec<(Place, String)>,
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

#[derive(Clone)]
pub struct Rule {
    pub origin: Origin,
    pub comment: Option<String>,
    pub matches: Traffic,
    /// The tests in `matches` that a source cannot make, by name.
    pub unstatable: Vec<String>,
    /// Kept only on a rule that accepts, since a source has no other limits.
    pub limit: Option<Limit>,
    pub logs: bool,
    pub stops_tracking: bool,
    /// What it does to packets besides a verdict or NAT, in words.
    pub side_effect: Option<String>,
    pub then: Step,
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
    }

    pub fn first_dnat(&self) -> Option<&Rule> {
        let is_dnat = |nat: &Translation| nat.kind.rewrites_destination();
        self.rules().find(|rule| rule.then.translation().is_some_and(is_dnat))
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

impl Rule {
    /// A rule that matches everything and does nothing.
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            comment: None,
            matches: Traffic::EVERYTHING,
            unstatable: Vec::new(),
            limit: None,
            logs: false,
            stops_tracking: false,
            side_effect: None,
            then: Step::Continue,
        }
    }

    pub fn require(&mut self, test: &Traffic, negated: bool) {
        self.matches = if negated { &self.matches - test } else { &self.matches & test };
    }

    /// Adds a test that may hold or fail for any packet.
    pub fn require_unknown(&mut self, what: &str) {
        self.note_unstatable(what);
        self.require(&unknown_condition(), false);
    }

    /// Adds a test that can hold only for a sender who exceeds some limit. `negated` turns it round.
    pub fn require_excess(&mut self, what: &str, negated: bool) {
        self.note_unstatable(what);
        self.require(&(&facts::under_load() & &unknown_condition()), negated);
    }

    pub fn note_unstatable(&mut self, what: &str) {
        if !self.unstatable.iter().any(|known| known == what) {
            self.unstatable.push(what.into());
        }
    }

    /// Makes `limit` part of `matches`, once the verdict is known.
    #[must_use]
    pub fn finished(mut self) -> Self {
        const LIMIT: &str =
            "a rate limit, other than on an allow whose excess falls to the default";
        match self.limit {
            Some(limit)
                if self.then == Step::Decide(Action::Allow) && self.side_effect.is_none() =>
            {
                self.note_unstatable(LIMIT);
                let Limit { count, period, burst, per_source } = limit;
                self.require(
                    &Traffic::below_limit(count.into(), period as u64, burst, per_source),
                    false,
                );
            }
            Some(_) => {
                self.limit = None;
                self.require_excess(LIMIT, true);
            }
            None => {}
        }
        self
    }

    /// Stands for a rule that may accept a packet, drop it or pass it on.
    pub fn with_any_verdict(self, what: &str) -> Vec<Self> {
        let deciding = |action| {
            let mut rule = Self { then: Step::Decide(action), limit: None, ..self.clone() };
            rule.require_unknown(what);
            rule
        };
        vec![deciding(Action::Deny), deciding(Action::Allow)]
    }

    pub fn action(&self) -> Option<Action> {
        self.then.action()
    }
}

/// NAT to wherever. An import never follows a translated packet, so the address is not read.
pub fn nat(kind: NatKind) -> Step {
    Step::Translate(Translation { kind, to: None })
}

/// A condition that may hold or fail for any packet, independently of every other.
fn unknown_condition() -> Traffic {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    Traffic::undecided(("unknown", MADE.fetch_add(1, Relaxed)))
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
