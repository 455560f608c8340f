//! What follows when rules have ended: a line in the log, and the end of their connections.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Draft, Step};
use crate::plan::records::Event;
use crate::plan::{Line, gained, pins};
use crate::ruleset::names::frame_direction;
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Ruleset, openings};
use crate::text::listing;
use crate::traffic::Traffic;

/// The rules that are still in the tables, though their time is up.
#[derive(Default)]
pub(super) struct Ended {
    lines: Vec<Line>,
    allowed: Traffic,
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
            for (chain, rule) in table.rules().filter(|(_, rule)| rule.has_ended(now)) {
                let going = frame_direction(&chain.name).map(Traffic::going);
                allowed.extend(going.map(|going| &evaluator.rule(rule).accept & &going));
            }
        }
        Self { lines: gained(tables, &before), allowed: Traffic::union_of(allowed) }
    }
}

/// Follows the write that takes the ended rules out of the kernel.
pub(super) fn conclude(draft: &mut Draft<'_>) {
    let Ended { lines, allowed } = std::mem::take(&mut draft.ended);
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
        draft.steps.push(Step::CutConnections {
            closed: allowed,
            spared: &openings() - &cache.dropped_remotely(left),
            pinned: pins::traffic(left, &cache).surely(),
        });
    }
}
