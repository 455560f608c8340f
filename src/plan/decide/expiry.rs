//! What follows when rules have ended: a line in the log, and the end of their connections.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Cut, Draft, Step};
use crate::plan::records::Event;
use crate::plan::{Line, Passing, gained, pins};
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Ruleset, diverted, openings};
use crate::text::listing;
use crate::traffic::Traffic;

/// The rules that are still in the tables, though their time is up.
#[derive(Default)]
pub(super) struct Ended {
    lines: Vec<Line>,
    allowed: Traffic,
    diverted: Traffic,
}

impl Ended {
    /// Takes them out of the logical `tables`.
    pub fn take(tables: &mut Ruleset, now: Timestamp) -> Self {
        if tables.first_end().is_none_or(|end| end > now) {
            return Self::default();
        }
        let before = std::mem::replace(tables, tables.clone().without_ended(now));
        let (cache, mut allowed) = (Cache::of_the_moment(), Vec::new());
        if let Some(table) = before.table(POLICY_TABLE) {
            let evaluator = Evaluator::new(table, &cache);
            let ended = table.rules().filter(|(_, rule)| rule.has_ended(now));
            allowed.extend(ended.map(|(chain, rule)| evaluator.let_through_by(chain, rule)));
        }
        Self {
            lines: gained(tables, &before),
            allowed: Traffic::union_of(allowed),
            diverted: diverted(&before),
        }
    }
}

/// Follows the write that takes the ended rules out of the kernel.
pub(super) fn conclude(draft: &mut Draft<'_>) {
    let Ended { lines, allowed, diverted } = std::mem::take(&mut draft.ended);
    if lines.is_empty() {
        return;
    }
    let named = |line: &Line| line.name.clone().unwrap_or_else(|| line.summary.clone());
    // A rule's helpers have a line of their own, under the same name.
    let names = listing(BTreeSet::from_iter(lines.iter().map(named)).into_iter());
    let message = format!("{names} has reached its end");
    let entry = draft.entry(Event::Expire, &message).with_lines(&[], &lines);
    draft.steps.push(Step::Log(entry));
    draft.note(format!("Ended: {names}."));
    if !allowed.is_empty() {
        let (left, cache) = (&draft.tables.base, Cache::of_the_moment());
        draft.steps.push(Step::CutConnections(Cut {
            closed: allowed,
            diverted,
            spared: &openings() & &Passing::remotely(left, &cache).delivered(),
            pinned: pins::traffic(left, &cache).surely(),
        }));
    }
}
