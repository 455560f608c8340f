//! Approvals: what they name, and what they grant.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::change::Kind;
use super::staged::{Id, Item, Staged};
use crate::policy::hosts::{Labels, Selector};
use crate::ruleset::Digest;
use crate::text::count;
use crate::traffic::Traffic;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub target: Target,
    /// It is for the hosts that any of these selects or, if there are none, for all.
    pub hosts: Vec<Selector>,
    pub commits: Option<Commits>,
    pub max_removals: Option<usize>,
    pub approver: Option<String>,
    pub reason: Option<String>,
    pub not_before: Option<Timestamp>,
    pub expires: Option<Timestamp>,
    pub nonce: Option<String>,
    pub confirm_within: Option<Duration>,
    pub cut_connections: bool,
}

/// A change of the source, by the ids of the commits before and after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commits {
    pub from: String,
    pub to: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Plan(Id),
    Items(BTreeSet<Id>),
}

pub struct ApprovalFile {
    pub path: String,
    /// An error says why the file is rejected.
    pub content: Result<Approval, String>,
    pub warrant: Warrant,
}

/// Why an approval file is believed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Warrant {
    /// Only root can have put it where it is.
    Local,
    /// It is in the source, and these people have signed it.
    Signed(Vec<String>),
    /// It is in the source, and this is why it is not believed yet.
    Lacking(String),
}

/// An approval file as the source has it.
#[derive(Clone, Debug)]
pub struct SignedFile {
    pub path: String,
    /// Its bytes, and the name and bytes of each signature. An error says why they cannot be read.
    pub content: Result<(Vec<u8>, Vec<Signature>), String>,
}

pub type Signature = (String, Vec<u8>);

pub(super) struct Terms<'a> {
    pub labels: &'a Labels,
    pub now: Timestamp,
    pub ttl: Duration,
    pub threshold: usize,
    /// Whether a daemon is there to undo a change that nobody confirms.
    pub has_daemon: bool,
}

#[must_use]
pub(super) enum Ruling {
    Grants(Grant),
    Waiting(String),
    Spent(String),
    Expired(String),
    Rejected(String),
    NotForThisHost,
}

/// Permission to apply some staged items. Only an approval, or `sync --provision`, gives it.
#[derive(Clone, Debug, Default)]
pub(super) struct Grant {
    items: BTreeSet<Id>,
    /// The approval's own items that go with those which add up several steps.
    stands_for: BTreeSet<Id>,
    /// What the change that was reviewed closes here, if the approval names one.
    pub reviewed: Option<Traffic>,
}

impl ApprovalFile {
    /// In bytes.
    pub const LARGEST: u64 = 1 << 20;

    pub fn local(path: String, content: Result<Approval, String>) -> Self {
        Self { path, content, warrant: Warrant::Local }
    }
}

impl fmt::Display for Commits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the change from {:.7} to {:.7}", self.from, self.to)
    }
}

impl Target {
    /// Whether it names this `item` of the staged `plan`. A pin is given up only by its own id.
    pub fn covers(&self, plan: Id, item: Id, kind: Kind) -> bool {
        match self {
            Self::Plan(id) => *id == plan && kind != Kind::Unpin,
            Self::Items(ids) => ids.contains(&item),
        }
    }
}

impl Approval {
    pub fn of(target: Target) -> Self {
        Self {
            target,
            hosts: Vec::new(),
            commits: None,
            not_before: None,
            max_removals: None,
            approver: None,
            reason: None,
            expires: None,
            nonce: None,
            confirm_within: None,
            cut_connections: false,
        }
    }

    pub fn is_for(&self, labels: &Labels) -> bool {
        self.hosts.is_empty() || self.hosts.iter().any(|selector| selector.selects(labels))
    }

    /// Covers what the file says and not how, so that a new comment does not renew it.
    pub fn content(&self) -> Digest {
        let target = match &self.target {
            Target::Plan(id) => format!("plan={id}"),
            Target::Items(ids) => {
                format!("items={}", ids.iter().map(Id::to_string).collect::<String>())
            }
        };
        let stated = [
            Some(target),
            self.max_removals.map(|value| format!("max_removals={value}")),
            self.approver.as_ref().map(|value| format!("approver={value}")),
            self.reason.as_ref().map(|value| format!("reason={value}")),
            self.expires.map(|value| format!("expires={}", value.as_second())),
            self.nonce.as_ref().map(|value| format!("nonce={value}")),
            self.confirm_within.map(|value| format!("confirm_within={}", value.as_millis())),
            self.cut_connections.then(|| "cut_connections".into()),
            self.commits.as_ref().map(|it| format!("commits={}..{}", it.from, it.to)),
            self.not_before.map(|value| format!("not_before={}", value.as_second())),
        ];
        // `hosts` is left out: adding a host to a file must not renew it where it has been spent.
        Digest::of(stated.into_iter().flatten())
    }

    /// Why a pass cannot act on it for items with this many removals, if it cannot.
    pub(super) fn refusal(&self, removals: usize, terms: &Terms) -> Option<String> {
        let lacks_daemon = self.confirm_within.is_some() && !terms.has_daemon;
        let reason = "it has `confirm_within`, and no daemon is running to undo the change";
        self.objection(removals, terms.threshold).or_else(|| lacks_daemon.then(|| reason.into()))
    }

    /// Why the approval does not stretch to this many removals, if it does not.
    pub fn objection(&self, removals: usize, threshold: usize) -> Option<String> {
        match self.max_removals {
            Some(most) if removals > most => Some(format!(
                "it covers {}, but its max_removals is {most}",
                count(removals, "removal")
            )),
            None if removals > threshold => Some(format!(
                "it covers {removals} removals, more than the threshold of {threshold}, so it needs `max_removals: {removals}`"
            )),
            _ => None,
        }
    }
}

impl Grant {
    /// What a new host may do unasked: close its default and add its denies, but remove nothing.
    pub fn provisioning(staged: &Staged) -> Self {
        let is_addition = |item: &&Item| !item.kind.removes() && item.hand_edits().next().is_none();
        Self::of(staged.items.iter().filter(is_addition).map(|item| item.id))
    }

    pub fn of(items: impl IntoIterator<Item = Id>) -> Self {
        Self { items: items.into_iter().collect(), ..Self::default() }
    }

    pub fn items(&self) -> &BTreeSet<Id> {
        &self.items
    }

    /// What its approval is spent on.
    pub fn spends(&self) -> BTreeSet<Id> {
        &self.items | &self.stands_for
    }

    pub fn insert(&mut self, item: Id, stands_for: BTreeSet<Id>) {
        self.items.insert(item);
        self.stands_for.extend(stands_for);
    }

    /// The approval's own items stay unspent, since those that are withdrawn may need any of them.
    pub fn withdraw(&mut self, items: &BTreeSet<Id>) {
        self.stands_for.clear();
        self.items.retain(|item| !items.contains(item));
    }

    pub fn absorb(&mut self, other: &Self) {
        self.items.extend(&other.items);
    }
}
