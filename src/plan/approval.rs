//! Approvals: what they name, and whether they count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::change::Kind;
use super::staged::{Id, Item, Staged};
use crate::ruleset::Digest;
use crate::text::count;

/// How many contents the ledger remembers once their files are gone.
const REMEMBERED: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub target: Target,
    pub max_removals: Option<usize>,
    pub approver: Option<String>,
    pub reason: Option<String>,
    pub expires: Option<Timestamp>,
    pub nonce: Option<String>,
    pub confirm_within: Option<Duration>,
    pub cut_connections: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Plan(Id),
    Items(BTreeSet<Id>),
}

pub struct ApprovalFile {
    pub path: String,
    /// An error says why the file is rejected.
    pub content: Result<Approval, String>,
}

/// What has been seen, and what each approval was spent on.
///
/// Order is kept by counting looks at the host rather than by the clock, which can jump.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    looks: u64,
    /// Whether this replaces a lost ledger. If so, the files of its first look may have been spent.
    is_replacement: bool,
    pub drift: BTreeMap<Digest, Sighting>,
    contents: BTreeMap<Digest, Record>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    look: u64,
    pub time: Timestamp,
    /// The process that made the edit, if the daemon saw it happen.
    pub by: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Record {
    look: u64,
    first_seen: Timestamp,
    spent_on: BTreeSet<Id>,
    /// Whether the file was there when the ledger was lost, and so may have been spent.
    void: bool,
    /// An approval that has expired stays expired, even if the clock is set back.
    #[serde(default)]
    expired: bool,
}

impl Record {
    fn deadline(&self, approval: &Approval, ttl: Duration) -> Timestamp {
        approval
            .expires
            .unwrap_or_else(|| self.first_seen.checked_add(ttl).unwrap_or(Timestamp::MAX))
    }
}

pub(super) struct Terms {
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
}

/// Permission to apply some staged items. Only an approval, or `sync --provision`, gives it.
#[derive(Clone, Debug, Default)]
pub(super) struct Grant(BTreeSet<Id>);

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
            max_removals: None,
            approver: None,
            reason: None,
            expires: None,
            nonce: None,
            confirm_within: None,
            cut_connections: false,
        }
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
        ];
        Digest::of(stated.into_iter().flatten())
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

impl Ledger {
    /// Records one look. The kernel must have been read before the files were.
    pub(super) fn look<'a>(
        &mut self,
        hand_edits: &BTreeSet<Digest>,
        approvals: impl IntoIterator<Item = &'a Approval>,
        now: Timestamp,
        by: Option<&str>,
    ) {
        let contents: BTreeSet<_> = approvals.into_iter().map(Approval::content).collect();
        let void = std::mem::take(&mut self.is_replacement);
        self.drift.retain(|key, _| hand_edits.contains(key));
        if hand_edits.len() == self.drift.len()
            && contents.iter().all(|content| self.contents.contains_key(content))
        {
            return;
        }
        self.looks += 1;
        let look = self.looks;
        for key in hand_edits {
            self.drift.entry(*key).or_insert_with(|| Sighting {
                look,
                time: now,
                by: by.map(str::to_owned),
            });
        }
        for content in &contents {
            self.contents.entry(*content).or_insert_with(|| Record {
                look,
                first_seen: now,
                spent_on: BTreeSet::new(),
                void,
                expired: false,
            });
        }
        if self.contents.len() > REMEMBERED {
            let oldest = self
                .contents
                .iter()
                .filter(|(content, _)| !contents.contains(content))
                .min_by_key(|(_, record)| record.look);
            if let Some((&content, _)) = oldest {
                self.contents.remove(&content);
            }
        }
    }

    /// Keeps a clock that goes back from renewing an approval, or from putting off its end for long.
    pub(super) fn age(&mut self, approval: &Approval, now: Timestamp, ttl: Duration) {
        if let Some(record) =
            self.contents.get_mut(&approval.content()).filter(|record| !record.expired)
        {
            record.first_seen = record.first_seen.min(now);
            record.expired = now >= record.deadline(approval, ttl);
        }
    }

    /// Judges an approval that [`Ledger::look`] has seen.
    pub(super) fn rule_on(&self, approval: &Approval, staged: &Staged, terms: &Terms) -> Ruling {
        let Some(record) = self.contents.get(&approval.content()) else {
            return Ruling::Waiting("it has not been looked at yet".into());
        };
        if record.void {
            let reason =
                "the record of what it was spent on is lost; write it again with a new `nonce`";
            return Ruling::Expired(reason.into());
        }
        let plan = staged.id();
        let covered = staged.items.iter().filter(|item| {
            approval.target.covers(plan, item.id, item.kind) && !record.spent_on.contains(&item.id)
        });
        let covered: Vec<_> = covered.collect();
        let deadline = record.deadline(approval, terms.ttl);
        let is_expired = record.expired || terms.now >= deadline;
        if !record.spent_on.is_empty() && (covered.is_empty() || is_expired) {
            return Ruling::Spent(format!(
                "it was spent on {}",
                count(record.spent_on.len(), "item")
            ));
        }
        if is_expired {
            return Ruling::Expired(format!("it expired at {deadline:.0}"));
        }
        if covered.is_empty() {
            return Ruling::Waiting(match approval.target {
                Target::Plan(id) if staged.in_plan().next().is_some() => {
                    format!("it names plan {id}, but the plan here is {plan}")
                }
                Target::Plan(id) => format!("plan {id} is not staged here"),
                Target::Items(_) => "none of its items is staged here".into(),
            });
        }

        let came_first =
            |key| self.drift.get(&key).is_some_and(|sighting| sighting.look < record.look);
        let (timely, early): (Vec<_>, Vec<_>) =
            covered.into_iter().partition(|item| item.hand_edits().all(came_first));
        if let Some(item) = early
            .first()
            .filter(|_| timely.is_empty() || matches!(approval.target, Target::Plan(_)))
        {
            return Ruling::Rejected(format!(
                "it was here before the hand edit {} was seen; to approve that, write it again with a new `nonce`",
                item.id
            ));
        }
        if let Some(objection) =
            approval.objection(timely.iter().map(|item| item.removals).sum(), terms.threshold)
        {
            return Ruling::Rejected(objection);
        }
        if approval.confirm_within.is_some() && !terms.has_daemon {
            return Ruling::Rejected(
                "it has `confirm_within`, and no daemon is running to undo the change".into(),
            );
        }
        Ruling::Grants(Grant(timely.iter().map(|item| item.id).collect()))
    }

    pub(super) fn spend(&mut self, content: Digest, items: &BTreeSet<Id>) {
        if let Some(record) = self.contents.get_mut(&content) {
            record.spent_on.extend(items);
        }
    }

    pub fn replacing_a_lost_one() -> Self {
        Self { is_replacement: true, ..Self::default() }
    }
}

impl Grant {
    /// What a new host may do unasked: close its default and add its denies, but remove nothing.
    pub fn provisioning(staged: &Staged) -> Self {
        let is_addition = |item: &&Item| !item.kind.removes() && item.hand_edits().next().is_none();
        Self(staged.items.iter().filter(is_addition).map(|item| item.id).collect())
    }

    pub fn items(&self) -> &BTreeSet<Id> {
        &self.0
    }

    pub fn absorb(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}
