//! The last snapshot that allowed a packet, and what closed it since.

use jiff::Timestamp;
use serde::Serialize;

use super::Agent;
use crate::layout;
use crate::plan::records::{Approved, Entry, Event, Snapshot};
use crate::plan::{hand_edits, roll_back};
use crate::policy::Action;
use crate::ruleset::{Cache, Routes, Rule, Ruleset, Trace};
use crate::traffic::Packet;

/// What the kept snapshots say about a packet that our tables refuse.
#[derive(Serialize)]
pub struct Past {
    /// How many snapshots were asked, and how many others cannot be read.
    pub snapshots: usize,
    pub unreadable: usize,
    pub last_allowed: Option<LastAllowed>,
}

#[derive(Serialize)]
pub struct LastAllowed {
    pub snapshot: String,
    /// Whether it allowed only some of the packets that fit the question.
    pub in_part: bool,
    pub closed_by: Cause,
    /// The change that followed the snapshot.
    pub change: Change,
    /// `None` if the packet would be refused even after a rollback.
    pub rollback: Option<String>,
    /// Whether that command also drops the hand edits that were made since.
    pub drops_hand_edits: bool,
    /// How many changes after that one it undoes too.
    pub later_changes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Change,
    /// A hand edit that was made after the change.
    HandEdit,
    /// The change, or something later of which no snapshot is kept.
    Unknown,
}

/// Only the time and the message are known once the log has lost its entry.
#[derive(Serialize)]
pub struct Change {
    pub time: Timestamp,
    pub message: String,
    pub event: Option<Event>,
    pub by: Option<String>,
    /// The commit that the host followed with this change.
    pub commit: Option<String>,
    pub approvals: Vec<Approved>,
}

/// One packet, and the host as it is now.
pub(super) struct Question<'a> {
    pub packet: &'a Packet,
    pub routes: &'a Routes<'a>,
    pub ours: &'a Ruleset,
    pub others: &'a Ruleset,
}

impl Agent {
    pub(super) fn past_of(&self, question: &Question<'_>) -> Past {
        let mut past = Past { snapshots: 0, unreadable: 0, last_allowed: None };
        // The tables that came next, and the number of their snapshot.
        let (next_id, now) = (number(&self.store.snapshots.next_id()), Timestamp::now());
        let mut later = (question.ours.clone(), next_id);
        for header in self.store.snapshots.list() {
            let Ok((snapshot, tables)) = header.and_then(|it| self.store.snapshots.load(&it.id))
            else {
                past.unreadable += 1;
                continue;
            };
            past.snapshots += 1;
            let (mut saved, id) = (layout::up(tables).0.without_ended(now), number(&snapshot.id));
            self.resolved.fill(&mut saved);
            if !question.may_pass(&[&saved]) {
                later = (saved, id);
                continue;
            }
            let entries = self.store.audit.entries().unwrap_or_default();
            let entry = entries.into_iter().rfind(|it| it.snapshot.as_ref() == Some(&snapshot.id));
            let is_next_kept = later.1 == id.saturating_add(1);
            let exact = question.rollback_to(&saved);
            let option = if exact == Some(true) { " --exact" } else { "" };
            past.last_allowed = Some(LastAllowed {
                in_part: question.verdict(&[&saved]).0.is_none(),
                closed_by: match &entry {
                    Some(entry) if is_next_kept => question.cause(entry, &saved, &later.0),
                    _ => Cause::Unknown,
                },
                rollback: exact.map(|_| self.setup.command(&format!("rollback --to {id}{option}"))),
                drops_hand_edits: exact == Some(true),
                later_changes: next_id.saturating_sub(id).saturating_sub(1),
                change: Change::new(&snapshot, entry),
                snapshot: snapshot.id,
            });
            break;
        }
        past
    }
}

impl Question<'_> {
    /// Whether `rulesets` together are not sure to refuse the packet.
    pub fn may_pass(&self, rulesets: &[&Ruleset]) -> bool {
        !matches!(self.verdict(rulesets).0, Some(Action::Deny | Action::Reject))
    }

    /// With the rule that gives it.
    fn verdict(&self, rulesets: &[&Ruleset]) -> (Option<Action>, Option<Rule>) {
        let tables = rulesets.iter().flat_map(|ruleset| &ruleset.tables);
        let trace = Trace::of_packet(tables, self.packet, self.routes, &Cache::of_the_moment());
        (trace.verdict, trace.reason().and_then(|(_, exit)| exit.rule.clone()))
    }

    /// Whether a rollback to `saved` must be exact to let the packet pass. `None` if none would.
    fn rollback_to(&self, saved: &Ruleset) -> Option<bool> {
        let helps =
            |exact: &bool| self.may_pass(&[&roll_back(self.ours, saved, *exact, &[]), self.others]);
        [false, true].into_iter().find(helps)
    }

    /// `entry` is the change that followed `saved`. Hand edits leave no snapshot, so some may lie
    /// between that change and `later`.
    fn cause(&self, entry: &Entry, saved: &Ruleset, later: &Ruleset) -> Cause {
        let added = hand_edits::gained(saved, later).into_iter();
        let unlogged =
            added.filter(|(_, line)| !entry.added.iter().any(|it| it.summary == line.summary));
        let unlogged = Vec::from_iter(unlogged.map(|(id, _)| id));
        if !unlogged.is_empty() && self.may_pass(&[&hand_edits::without(later, &unlogged)]) {
            return Cause::HandEdit;
        }
        // If the rule that allowed it has gone and the change does not name it, it may have been deleted by hand.
        let Some(allow) = self.verdict(&[saved]).1 else { return Cause::Change };
        let name = allow.unit().map(|unit| &unit.name);
        let is_named =
            entry.added.iter().chain(&entry.removed).any(|line| line.name.as_ref() == name);
        let remains = later.rules().any(|(.., rule)| rule.fingerprint() == allow.fingerprint());
        if is_named || remains { Cause::Change } else { Cause::Unknown }
    }
}

impl Change {
    fn new(snapshot: &Snapshot, entry: Option<Entry>) -> Self {
        let Some(Entry { time, message, event, by, commit, approvals, .. }) = entry else {
            let (time, message) = (snapshot.time, snapshot.reason.clone());
            return Self {
                time,
                message,
                event: None,
                by: None,
                commit: None,
                approvals: Vec::new(),
            };
        };
        Self { time, message, event: Some(event), by: Some(by), commit, approvals }
    }
}

fn number(id: &str) -> u64 {
    id.parse().unwrap_or(0)
}
