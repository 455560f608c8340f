//! Starting and ending holds. None of this needs git, the network or a valid config.

use std::collections::BTreeSet;

use super::{Attempt, Authority, Draft, Operation, Proposal, Step};
use crate::plan::records::{Event, Hold, HoldKind, Occasion};
use crate::ruleset::Ruleset;

/// A hold of this `kind`, which ends no sooner than the one that there is.
pub(super) fn new(draft: &Draft<'_>, kind: HoldKind, reason: impl Into<String>) -> Hold {
    let old = draft.hold.as_ref();
    Hold {
        kind,
        needs_resume: kind == HoldKind::Manual || old.is_some_and(|old| old.needs_resume),
        sets: old.map_or_else(BTreeSet::new, |old| old.sets.clone()),
        since: draft.observed.now,
        by: draft.asked.by.into(),
        reason: reason.into(),
    }
}

pub(super) fn set(draft: &mut Draft<'_>, attempt: Attempt, hold: Hold) -> Result<(), String> {
    let attempt = draft.next_try(attempt)?;
    draft.steps.push(Step::Try(attempt, Operation::SetHold(hold.clone())));
    draft.hold = Some(hold);
    Ok(())
}

pub(super) fn end(draft: &mut Draft<'_>, why: &str) {
    if draft.hold.take().is_some() {
        draft.steps.push(Step::EndHold(draft.state.ledger.clone()));
        draft.log(Event::Resume, why);
    }
}

/// Makes a change and holds the host. Says whether any rule changes.
///
/// The hold comes first: otherwise, after a crash in between, the next pass would redo the damage.
pub(super) fn commit_and_hold(
    draft: &mut Draft<'_>,
    attempt: Attempt,
    change: Proposal,
    hold: Hold,
) -> Result<bool, String> {
    draft.next_try(attempt)?;
    let is_held_by_hand = draft.hold.as_ref().is_some_and(|old| old.kind == HoldKind::Manual);
    if hold.is_disabled() || !is_held_by_hand {
        let previous = draft.hold.replace(hold.clone());
        draft.steps.push(Step::HoldFirst { hold, previous });
    }
    draft.state.probation.clone_from(&change.bookkeeping.probation);
    draft.commit(attempt, change)
}

/// `hold`
pub(super) fn hold(draft: &mut Draft<'_>, reason: Option<&str>) -> Result<(), String> {
    let reason = reason.map_or("no reason was given".into(), |it| it.escape_debug().to_string());
    let hold = match draft.hold.clone().filter(Hold::is_disabled) {
        Some(disabled) => {
            draft.note("The host stays disabled. After a `rollback` it is held until `resume`.");
            Hold { needs_resume: true, ..disabled }
        }
        None => new(draft, HoldKind::Manual, &reason),
    };
    set(draft, Attempt::Change, hold)?;
    draft.log(Event::Hold, reason);
    Ok(())
}

/// `disable`. A change that has yet to be confirmed comes back with the tables, so its deadline stays.
pub(super) fn disable(draft: &mut Draft<'_>) -> Result<(), String> {
    if !draft.is_disabled() && !draft.tables.live.tables.is_empty() {
        draft.steps.push(Step::SaveSeen(draft.tables.layout.down(&draft.tables.base)));
    }
    if draft.tables.base.rules().any(|(.., rule)| rule.translation().is_some()) {
        let warning = "NAT goes with the tables: masquerading and forwarded ports stop until `fwagent resume`";
        draft.summary.warnings.push(warning.into());
    }
    let entry = draft.entry(Event::Disable, "removing both tables");
    let change = draft.propose(Ruleset::default(), Authority::Command, Occasion::Disable, entry);
    let hold = new(draft, HoldKind::Disabled, "both tables are removed");
    commit_and_hold(draft, Attempt::Change, change, hold)?;
    draft.state.rule_counts.clear();
    draft.alerts.check(&draft.state, |_| true);
    Ok(())
}
