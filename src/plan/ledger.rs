//! The record of approvals and hand edits, and what it says of one approval.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::approval::{Approval, ApprovalFile, Grant, Ruling, Target, Terms, Warrant};
use super::staged::{Id, Item, Staged};
use crate::ruleset::Digest;
use crate::text::count;

/// How many contents the ledger remembers once their files are gone.
const REMEMBERED: usize = 10_000;

/// What has been seen, and what each approval was spent on.
///
/// Order is kept by counting looks at the host rather than by the clock, which can jump.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    looks: u64,
    /// Whether this replaces a lost ledger. If so, the files of its first look may have been spent.
    is_replacement: bool,
    /// The same for signed files, which are seen only once the source can be read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    doubts_signed: bool,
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
    fn spent(&self) -> Option<Ruling> {
        let reason = || format!("it was spent on {}", count(self.spent_on.len(), "item"));
        (!self.spent_on.is_empty()).then(|| Ruling::Spent(reason()))
    }

    fn deadline(&self, approval: &Approval, ttl: Duration) -> Timestamp {
        let start = approval.not_before.map_or(self.first_seen, |it| it.max(self.first_seen));
        approval.expires.unwrap_or_else(|| start.checked_add(ttl).unwrap_or(Timestamp::MAX))
    }
}

impl Ledger {
    /// Records one look. The kernel must have been read before the files were.
    pub(super) fn look(
        &mut self,
        hand_edits: &BTreeSet<Digest>,
        files: &[ApprovalFile],
        now: Timestamp,
        by: Option<&str>,
    ) {
        let doubts_local = std::mem::take(&mut self.is_replacement);
        let is_void = |file: &ApprovalFile| match file.warrant {
            Warrant::Local => Some(doubts_local),
            Warrant::Signed(_) => Some(self.doubts_signed),
            Warrant::Lacking(_) => None,
        };
        let believed =
            |file: &ApprovalFile| Some((file.content.as_ref().ok()?.content(), is_void(file)?));
        let contents: BTreeMap<_, _> = files.iter().filter_map(believed).collect();
        self.drift.retain(|key, _| hand_edits.contains(key));
        if hand_edits.len() == self.drift.len()
            && contents.keys().all(|content| self.contents.contains_key(content))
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
        for (content, &void) in &contents {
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
                .filter(|(content, _)| !contents.contains_key(content))
                .min_by_key(|(_, record)| record.look);
            if let Some((&content, _)) = oldest {
                self.contents.remove(&content);
            }
        }
    }

    /// Records that the last look had the source's files, if the host takes any.
    pub(super) fn note_source_read(&mut self) {
        self.doubts_signed = false;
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

    /// The approval in `file`, which [`Ledger::look`] has seen, unless it can grant nothing now.
    pub(super) fn in_force<'f>(
        &self,
        file: &'f ApprovalFile,
        terms: &Terms,
    ) -> Result<&'f Approval, Ruling> {
        let approval = file.content.as_ref().map_err(|reason| Ruling::Rejected(reason.clone()))?;
        if !approval.is_for(terms.labels) {
            return Err(Ruling::NotForThisHost);
        }
        let record = self.contents.get(&approval.content());
        if record.is_some_and(|record| record.void) {
            let reason =
                "the record of what it was spent on is lost; write it again with a new `nonce`";
            return Err(Ruling::Expired(reason.into()));
        }
        let deadline = record.map(|it| it.deadline(approval, terms.ttl)).or(approval.expires);
        let has_passed = |end: &Timestamp| terms.now >= *end || record.is_some_and(|it| it.expired);
        if let Some(deadline) = deadline.filter(has_passed) {
            let expired = || Ruling::Expired(format!("it expired at {deadline:.0}"));
            return Err(record.and_then(Record::spent).unwrap_or_else(expired));
        }
        Err(Ruling::Waiting(match (&file.warrant, record, approval.not_before) {
            (Warrant::Lacking(reason), ..) => reason.clone(),
            (_, None, _) => "it has not been looked at yet".into(),
            (.., Some(start)) if terms.now < start => format!("it counts from {start:.0}"),
            _ => return Ok(approval),
        }))
    }

    pub(super) fn spent_on(&self, approval: &Approval) -> BTreeSet<Id> {
        self.contents.get(&approval.content()).map(|it| it.spent_on.clone()).unwrap_or_default()
    }

    /// Judges an approval that is in force. `objection` says why it cannot cover an item that it names.
    pub(super) fn rule_on(
        &self,
        approval: &Approval,
        staged: &Staged,
        objection: impl Fn(&Item) -> Option<String>,
        terms: &Terms,
    ) -> Ruling {
        let Some(record) = self.contents.get(&approval.content()) else {
            return Ruling::Waiting("it has not been looked at yet".into());
        };
        let plan = staged.id();
        let named = staged.items.iter().filter(|item| {
            approval.target.covers(plan, item.id, item.kind) && !record.spent_on.contains(&item.id)
        });
        let covered = Vec::from_iter(named.clone().filter(|item| objection(item).is_none()));
        if covered.is_empty() {
            let reason =
                named.filter_map(objection).next().unwrap_or_else(|| match approval.target {
                    Target::Plan(id) if staged.in_plan().next().is_some() => {
                        format!("it names plan {id}, but the plan here is {plan}")
                    }
                    Target::Plan(id) => format!("plan {id} is not staged here"),
                    Target::Items(_) => "none of its items is staged here".into(),
                });
            return record.spent().unwrap_or(Ruling::Waiting(reason));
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
        match approval.refusal(timely.iter().map(|item| item.removals).sum(), terms) {
            Some(refusal) => Ruling::Rejected(refusal),
            None => Ruling::Grants(Grant::of(timely.iter().map(|item| item.id))),
        }
    }

    pub(super) fn spend(&mut self, content: Digest, items: &BTreeSet<Id>) {
        if let Some(record) = self.contents.get_mut(&content) {
            record.spent_on.extend(items);
        }
    }

    pub fn replacing_a_lost_one() -> Self {
        Self { is_replacement: true, doubts_signed: true, ..Self::default() }
    }
}
