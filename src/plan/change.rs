//! One difference between what is live and what is asked for.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::ruleset::names::source_set_name;
use crate::ruleset::{Digest, Name, Outcome, Role, Rule, Set};
use crate::traffic::Traffic;

/// Why a change waits. Changes that wait together take the kind that ranks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Add,
    Restrict,
    Remove,
    Drift,
    Unpin,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Add, Self::Restrict, Self::Remove, Self::Drift, Self::Unpin];

    /// The place of this kind in a listing: the gravest comes first.
    pub(super) fn rank(self) -> u8 {
        match self {
            Self::Unpin => 0,
            Self::Drift => 1,
            Self::Remove => 2,
            Self::Restrict => 3,
            Self::Add => 4,
        }
    }

    /// Whether a change of this kind takes a rule, a member or a pin away.
    pub fn removes(self) -> bool {
        matches!(self, Self::Remove | Self::Drift | Self::Unpin)
    }

    /// Whether the source asks for it, as opposed to a hand edit or the host's config causing it.
    pub fn is_from_source(self) -> bool {
        matches!(self, Self::Add | Self::Restrict | Self::Remove)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Add => "add",
            Self::Restrict => "restrict",
            Self::Remove => "remove",
            Self::Drift => "drift",
            Self::Unpin => "unpin",
        })
    }
}

/// A change as people see it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// `None` for something added by hand.
    pub name: Option<String>,
    pub summary: String,
}

#[derive(Clone, Debug, Default)]
pub struct Change {
    /// A hash of what it changes, which is the same on every host.
    pub key: Digest,
    /// `None` until something makes it wait.
    pub waits_as: Option<Kind>,
    /// `None` for set members and drift.
    pub role: Option<Role>,
    pub line: Line,
    /// Whether it only states what holds anyway, and so is not worth showing.
    pub is_formality: bool,
    /// Whether it is an update of a feed that passes the guards, and so may cut and remove.
    pub is_feed: bool,
    /// Whether it waits because it lets more senders draw on a shared limit.
    pub crowds_a_limit: bool,
    /// How many rules and set members it removes.
    pub removals: usize,
    /// For the removal of a rule's old version, the key of the change that installs the new one.
    pub relies_on: Option<Digest>,
    pub edits: Vec<Edit>,
    pub scope: Scope,
    /// What the rules that it replaces accept. A new place in the chain can put that behind a limit.
    pub takes_over: Traffic,
    /// The connections that may lose their conntrack helper.
    pub unhelped: Traffic,
    /// Those that may gain one.
    pub helped: Traffic,
}

/// The most that a change can do, whichever other changes go with it.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub opens: Traffic,
    pub closes: Traffic,
}

#[derive(Clone, Debug)]
pub enum Edit {
    /// Adds the rules of a desired unit that are not live, where `replacing` stands or else last.
    Install {
        version: Digest,
        replacing: Option<Digest>,
    },
    Retire {
        version: Digest,
    },
    RemoveHandRule(HandRule),
    RemoveNamed {
        table: String,
        name: Name,
    },
    AcceptByPolicy {
        table: String,
        chain: String,
    },
    /// Each of these three carries the set as the source has it.
    AddMembers(Arc<Set>),
    RemoveMembers(Arc<Set>),
    RemoveHandMembers(Arc<Set>),
}

/// Every hand-added copy of one rule in one chain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HandRule {
    pub table: String,
    pub chain: String,
    pub fingerprint: Digest,
}

impl HandRule {
    pub fn new(table: &str, chain: &str, rule: &Rule) -> Self {
        Self { table: table.into(), chain: chain.into(), fingerprint: rule.fingerprint() }
    }
}

impl Change {
    /// Whether the change does not wait, and is a feed's or is known to cut nothing. An empty scope
    /// does not prove that for the frame or for hand edits, because there the order of rules matters.
    pub fn needs_no_judging(&self) -> bool {
        let is_in_any_order = self.role != Some(Role::Frame) && !self.touches_hand_edits();
        self.waits_as.is_none()
            && (self.is_feed || (is_in_any_order && self.scope.closes.is_empty()))
    }

    /// Stages it, because it lets more senders draw on a shared limit.
    pub fn wait_for_crowding(&mut self) {
        (self.waits_as, self.crowds_a_limit) = (Some(Kind::Restrict), true);
        self.line.summary += " (more senders would share a limit, and could use it up)";
    }

    /// The source's name for the set whose members it changes, if that is what it does.
    pub fn set(&self) -> Option<&str> {
        self.edits.iter().find_map(|edit| match edit {
            Edit::AddMembers(set) | Edit::RemoveMembers(set) => Some(source_set_name(&set.name)),
            _ => None,
        })
    }

    /// Whether it takes away something that the agent did not put there.
    pub fn touches_hand_edits(&self) -> bool {
        self.waits_as == Some(Kind::Drift)
            || self.edits.iter().any(|edit| matches!(edit, Edit::RemoveHandRule(_)))
    }
}

impl Scope {
    /// What putting `after` in the place of `before` can do.
    pub fn between(before: &Outcome, after: &Outcome) -> Self {
        // The fate of a packet that leaves a chain is not known here, so it counts both ways.
        let rerouted = &(&before.leave - &after.leave) | &(&after.leave - &before.leave);
        let opens = [&after.accept - &before.accept, &before.drop - &after.drop, rerouted.clone()];
        let closes = [&before.accept - &after.accept, &after.drop - &before.drop, rerouted];
        let nat = Self::between_translations(&before.translated, &after.translated);
        Self {
            opens: Traffic::union_of(opens.into_iter().chain([nat.opens])),
            closes: Traffic::union_of(closes.into_iter().chain([nat.closes])),
        }
    }

    /// A connection that gains a translation loses whichever it had, and the reverse.
    pub fn between_translations(before: &Traffic, after: &Traffic) -> Self {
        let (gained, lost) = (after - before, before - after);
        Self { opens: &gained | &lost.with_other_nat(), closes: &lost | &gained.with_other_nat() }
    }

    pub fn within(&self, traffic: &Traffic) -> Self {
        Self { opens: &self.opens & traffic, closes: &self.closes & traffic }
    }

    pub fn of_all(scopes: impl IntoIterator<Item = Self>) -> Self {
        let (opens, closes): (Vec<_>, Vec<_>) =
            scopes.into_iter().map(|scope| (scope.opens, scope.closes)).unzip();
        Self { opens: Traffic::union_of(opens), closes: Traffic::union_of(closes) }
    }
}
