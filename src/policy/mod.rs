//! What a host is asked to allow: typed rules, sets, defaults and pins.
//!
//! Lists in these types are sorted and free of repeats, so that equal meanings compare equal.

pub mod catalog;
pub mod hosts;
mod matching;
mod name;
mod nat;
mod resolvable;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use matching::{Addresses, Endpoint, Helper, Interface, Match, Service, Unpaired};
pub use name::{RuleName, SetName};
pub use nat::{NatAction, NatKind, Translation};
pub use resolvable::{Account, HostName, Resolvable, USUAL_KEEP};

use crate::traffic::Direction;

/// The part of a source that applies to one host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub defaults: Defaults,
    /// Every set that the source defines, used by this host or not.
    pub sets: BTreeMap<SetName, Arc<Addresses>>,
    /// For how long each host name keeps an address that has not been seen again.
    pub keeps: BTreeMap<HostName, Duration>,
    /// With the entries of `nat`, and sorted by [key](Rule::key).
    pub rules: Vec<Arc<Rule>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defaults {
    pub inbound: Action,
    pub outbound: Action,
    pub forward: Action,
    pub published: Action,
    /// The directions whose default logs what it drops.
    pub logged: Directions,
    /// The directions in which a closed default leaves invalid packets to the rules.
    pub invalid_to_rules: Directions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directions(u8);

impl Directions {
    pub fn insert(&mut self, direction: Direction) {
        self.0 |= 1 << direction as u8;
    }

    pub fn contains(self, direction: Direction) -> bool {
        self.0 & 1 << direction as u8 != 0
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            inbound: Action::Deny,
            outbound: Action::Allow,
            forward: Action::Allow,
            published: Action::Allow,
            logged: Directions::default(),
            invalid_to_rules: Directions::default(),
        }
    }
}

impl Defaults {
    pub fn of(&self, direction: Direction) -> Action {
        match direction {
            Direction::Inbound => self.inbound,
            Direction::Outbound => self.outbound,
            Direction::Forward => self.forward,
            Direction::Published => self.published,
        }
    }

    pub fn of_mut(&mut self, direction: Direction) -> &mut Action {
        match direction {
            Direction::Inbound => &mut self.inbound,
            Direction::Outbound => &mut self.outbound,
            Direction::Forward => &mut self.forward,
            Direction::Published => &mut self.published,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Deny,
    Reject,
}

impl Action {
    pub const ALL: [Self; 3] = [Self::Allow, Self::Deny, Self::Reject];

    /// Whether `verdict` is what a test or a guard that expects this asks for. A reject is a way to deny.
    pub fn is_met_by(self, verdict: Self) -> bool {
        verdict == self || (self, verdict) == (Self::Deny, Self::Reject)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Reject => "reject",
        })
    }
}

/// The answer to a question about a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Deny,
    Reject,
    /// It depends on what the question leaves out, or on what cannot be worked out.
    Unknown,
}

impl From<Option<Action>> for Verdict {
    fn from(action: Option<Action>) -> Self {
        match action {
            Some(Action::Allow) => Self::Allow,
            Some(Action::Deny) => Self::Deny,
            Some(Action::Reject) => Self::Reject,
            None => Self::Unknown,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: RuleName,
    pub description: Option<String>,
    pub action: Action,
    pub matches: Match,
    pub except: Vec<Match>,
    /// Only an allow rule has either of these.
    pub limit: Option<Limit>,
    pub cap: Option<Cap>,
    pub log: bool,
    /// In whole seconds.
    pub expires: Option<Timestamp>,
    /// For an entry of `nat`. Its action is `allow`, and it has no limit.
    pub nat: Option<NatAction>,
    pub place: Place,
}

impl Rule {
    /// One that no file states, with no exception, limit, log or end.
    pub fn new(name: RuleName, action: Action, matches: Match) -> Self {
        Self {
            name,
            description: None,
            action,
            matches,
            except: Vec::new(),
            limit: None,
            cap: None,
            log: false,
            expires: None,
            nat: None,
            place: Place::default(),
        }
    }

    /// No two rules of one host share it. An entry of `nat` may have the name of a rule.
    pub fn key(&self) -> (&RuleName, bool) {
        (&self.name, self.nat.is_some())
    }

    /// As messages name it: rule `web`, or nat `app`.
    pub fn title(&self) -> String {
        format!("{} `{}`", if self.nat.is_some() { "nat" } else { "rule" }, self.name)
    }

    pub fn is_limited(&self) -> bool {
        self.limit.is_some() || self.cap.is_some()
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|end| end <= now)
    }

    /// Every set that the rule names, with repeats.
    pub fn sets(&self) -> impl Iterator<Item = &SetName> {
        let clients = self.nat.iter().flat_map(|nat| &nat.hairpin).flat_map(|it| &it.sets);
        std::iter::once(&self.matches).chain(&self.except).flat_map(Match::sets).chain(clients)
    }
}

/// A line of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
}

impl Place {
    pub fn path(&self) -> &Path {
        Path::new(&*self.file)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A limit on new connections: `count` in each `period`, of which `burst` may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub count: u32,
    pub period: Period,
    pub burst: u32,
    pub per_source: bool,
}

impl Limit {
    /// `10/minute`
    pub fn rate(self) -> String {
        format!("{}/{}", self.count, self.period.name())
    }
}

/// A limit on the connections that are open at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cap {
    pub connections: u32,
    pub per_source: bool,
}

/// The discriminants are seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Second = 1,
    Minute = 60,
    Hour = 3600,
    Day = 86400,
}

impl Period {
    pub const ALL: [Self; 4] = [Self::Second, Self::Minute, Self::Hour, Self::Day];

    pub fn of_seconds(seconds: u64) -> Option<Self> {
        Self::ALL.into_iter().find(|period| *period as u64 == seconds)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Second => "second",
            Self::Minute => "minute",
            Self::Hour => "hour",
            Self::Day => "day",
        }
    }
}

/// Traffic that the host keeps open whatever the source says. It names no sets.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin {
    pub name: RuleName,
    pub matches: Match,
}
