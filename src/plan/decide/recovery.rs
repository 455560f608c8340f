//! Finding out where the last pass stopped, and bringing back what a crash or a reboot has lost.

use std::borrow::Cow;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::expiry::Ended;
use super::{
    Attempt, Authority, Draft, Invocation, Observed, Pending, Recovered, Step, Summary, findings,
    probation,
};
use crate::plan::records::{Event, Journal, Occasion, State};
use crate::plan::{Alerts, Desired, Ledger, Observation, Seen, distance};
use crate::ruleset::{Ruleset, Table};

const NO_RECORD: &str = "there is no record of the tables in the kernel; \
                         whatever the source does not state is kept, as if added by hand";

/// Starts a decision from the records, as they would be had the last pass run to its end.
pub(super) fn recover<'a>(
    observed: &'a Observed,
    desired: &Desired,
    asked: &'a Invocation<'a>,
) -> Draft<'a> {
    let (records, (seen, landed)) = (&observed.records, interrupted(observed));
    let is_new_host = seen.is_none() && observed.live.tables.is_empty();
    let mut state = records.latest_state().cloned().unwrap_or_else(|| {
        let ledger = if is_new_host { Ledger::default() } else { Ledger::replacing_a_lost_one() };
        State { ledger, ..State::default() }
    });
    let mut warnings = Vec::new();
    if let Some(jump) =
        observed.boot.clone().and_then(|boot| state.follow_clock(boot, observed.now))
    {
        let way = if jump.is_negative() { "back" } else { "forward" };
        let far = humantime::format_duration(Duration::from_secs(jump.as_secs().unsigned_abs()));
        warnings.push(format!("the clock has jumped {way} by {far}"));
    }
    warnings.extend((seen.is_none() && !is_new_host).then(|| NO_RECORD.into()));

    let mut unmade = None;
    let settling = match (&records.journal, landed) {
        (Pending::None, _) => None,
        (Pending::Damaged, _) => {
            // Nobody knows which approvals that commit spent, so none of those that are there counts.
            state.ledger = Ledger::replacing_a_lost_one();
            let (state, seen, entry) = (state.clone(), None, None);
            Some(Step::FinishJournal(
                Recovered { state, seen, entry, guards_approvals: true }.into(),
            ))
        }
        (Pending::Found(journal, _), None) => {
            unmade = journal.entry.snapshot.as_ref();
            Some(Step::DiscardJournal { snapshot: unmade.cloned() })
        }
        (Pending::Found(..), Some(journal)) => {
            // A state that the daemon could not save has this commit in it already.
            if records.unsaved.is_none() {
                state.record(&journal);
            }
            Some(Step::FinishJournal(Box::new(Recovered {
                state: state.clone(),
                seen: seen.as_ref().map(|seen| seen.ruleset.clone()),
                guards_approvals: !journal.spent.is_empty(),
                entry: Some(journal.entry),
            })))
        }
    };
    let threshold = observed.settings.as_ref().map_or(usize::MAX, |it| it.alert_threshold);
    let mut tables = Observation::new(observed.live.clone(), seen.as_deref(), &desired.ruleset);
    observed.resolved.fill(&mut tables.base);
    let emptied = observed.resolved.emptied(&observed.live);
    tables.deleted.extend(emptied.map(|set| format!("the members of set {}", set.name)));
    // A rule that has ended is not missed, whoever has deleted it.
    if let Some(seen) = seen.as_ref().filter(|_| !tables.deleted.is_empty()) {
        let ended = seen.ruleset.rules().filter(|(.., rule)| rule.has_ended(observed.now));
        let ended = FxHashSet::from_iter(ended.filter_map(|(.., rule)| Some(&rule.unit()?.name)));
        tables.deleted.retain(|name| !ended.contains(name));
    }
    Draft {
        ended: Ended::take(&mut tables.base, observed.now),
        tables,
        snapshots: observed.snapshots.without(unmade),
        hold: records.hold.clone(),
        alerts: Alerts::new(observed.now, observed.runner, threshold),
        // Securing the tables changes their stamp, so a journal that relies on it must go first.
        steps: settling.into_iter().chain([Step::SecureSeen]).collect(),
        summary: Summary { warnings, ..Summary::default() },
        observed,
        asked,
        seen,
        state,
    }
}

/// Our tables as the kernel holds them, with the owner of each rule.
pub fn owned_tables(observed: &Observed, desired: &Desired) -> Ruleset {
    let (seen, _) = interrupted(observed);
    Observation::new(observed.live.clone(), seen.as_deref(), &desired.ruleset).live
}

/// The tables that the last pass left, and its journal if it died after its commit had landed.
fn interrupted(observed: &Observed) -> (Option<Cow<'_, Seen>>, Option<Journal>) {
    let (records, live) = (&observed.records, &observed.live);
    let mut seen = records.seen.as_ref().map(Cow::Borrowed);
    let was_marked = records.state.as_ref().is_some_and(|state| state.has_marked_boot);
    if live.tables.is_empty() && was_marked && !records.is_boot_marked {
        seen.iter_mut().for_each(|seen| seen.to_mut().same_boot = false);
    }
    let Pending::Found(journal, next) = &records.journal else { return (seen, None) };
    let (journal, is_held) = ((**journal).clone(), records.hold.is_some());

    let is_saved = !journal.is_repair
        && journal.seen_before != records.seen_stamp
        && seen.as_ref().is_some_and(|seen| distance(&seen.ruleset, next) == 0);
    let before = journal
        .entry
        .snapshot
        .as_ref()
        .and_then(|id| observed.snapshots.without(None).get(id).ok());
    if is_saved {
        (seen, Some(journal))
    } else if has_landed(before.map(|(_, tables)| tables), next, live, is_held) {
        let ruleset = next.clone().with_table_handles_of(live);
        (Some(Cow::Owned(Seen { ruleset, same_boot: true })), Some(journal))
    } else if is_held && !journal.spent.is_empty() {
        // No approval counts while held, so the commit landed, and was rolled back on a full disk.
        (seen, Some(Journal { probation: None, ..journal }))
    } else {
        (seen, None)
    }
}

/// `restore`: loads the last seen tables into a kernel that has lost them.
pub(super) fn restore(draft: &mut Draft<'_>) -> Result<(), String> {
    if draft.seen.is_none() {
        let Some(newest) = draft.snapshots.sound().next() else {
            draft.note("No state has been saved yet, so there is nothing to restore.");
            return Ok(());
        };
        return Err(format!(
            "the last seen state is lost or damaged; `{}` loads the source, and `{}` the newest snapshot",
            draft.command("sync"),
            draft.command(&format!("rollback --to {}", newest.id)),
        ));
    }
    if draft.is_disabled() {
        return Ok(());
    }
    findings::repair_losses(draft);
    // Undoing an overdue change is part of the job, and must not fail the boot.
    let undone = probation::enforce_deadline(draft)?;
    draft.summary.warnings.extend(undone);
    if !draft.writes() {
        let entry = draft.entry(Event::Restore, "a restore of the last seen state");
        let repair = draft.propose(draft.repairs()?.next, Authority::Safe, Occasion::Repair, entry);
        draft.commit(Attempt::Repair, repair)?;
    }
    draft.note(match draft.summary.changed {
        true => "Restored the last seen state.",
        false => "The last seen state is already live.",
    });
    Ok(())
}

/// Whether a commit from `before` to `next` has reached the kernel.
///
/// People may have edited `live` since, so it need be neither of the two. On a held host, rules with
/// new handles prove nothing, because a rollback may have put them back.
pub fn has_landed(before: Option<&Ruleset>, next: &Ruleset, live: &Ruleset, is_held: bool) -> bool {
    let from_before = before.map_or(0, |before| distance(live, before));
    !live.tables.is_empty()
        && (distance(live, next) < from_before.max(1)
            || before.is_some_and(|before| !is_held && has_made_its_removals(before, next, live)))
}

/// A rule that someone has put back looks as if it had never gone, but has a new handle.
fn has_made_its_removals(before: &Ruleset, next: &Ruleset, live: &Ruleset) -> bool {
    let handles =
        |table: &Table| FxHashSet::from_iter(table.rules().flat_map(|(_, rule)| rule.handle));
    let mut has_removals = false;
    for old in &before.tables {
        let live = live.table(&old.name).filter(|live| live.handle == old.handle);
        let Some((next, live)) = next.table(&old.name).zip(live) else { return false };
        let (going, present) = (&handles(old) - &handles(next), handles(live));
        if present.is_empty() || !going.is_disjoint(&present) {
            return false;
        }
        has_removals |= !going.is_empty();
    }
    has_removals
}
