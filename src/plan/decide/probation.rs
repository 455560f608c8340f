//! Keeping or undoing an apply that is on probation, by its probes or its deadline.

use super::rollback::{Destination, Extent, restore_tables};
use super::{Attempt, Draft, ProbeResults, Step, holds};
use crate::plan::records::{Event, Hold, HoldKind};

/// The built-in probe: a fresh contact with the git server.
pub const FETCH_PROBE: &str = "fetch of the source";

/// The snapshot from before a change whose time to be confirmed is up.
pub(super) fn overdue(draft: &Draft<'_>) -> Option<String> {
    let probation = draft.state.probation.as_ref()?;
    (probation.confirm_by? <= draft.observed.now).then(|| probation.snapshot.clone())
}

/// Undoes an unconfirmed change whose time is up. If there is one, gives what became of it.
pub(super) fn enforce_deadline(draft: &mut Draft<'_>) -> Result<Option<String>, String> {
    let Some(snapshot) = overdue(draft).filter(|_| !draft.is_disabled()) else { return Ok(None) };
    undo(draft, &snapshot, Extent::Apply, "the change was not confirmed in time").map(Some)
}

/// Keeps or undoes the last apply, given how the probes did after it.
pub(super) fn verify(draft: &mut Draft<'_>, results: &ProbeResults) -> Result<(), String> {
    // Probes say nothing about a change while no table is loaded.
    let is_disabled = draft.is_disabled();
    let Some(probation) = draft.state.probation.as_mut().filter(|_| !is_disabled) else {
        return Ok(());
    };
    let (required, snapshot) = (std::mem::take(&mut probation.probes), probation.snapshot.clone());
    let failure = results
        .iter()
        .filter(|(name, _)| required.contains(*name))
        .find_map(|(name, result)| Some((name.escape_debug(), result.as_ref().err()?)));
    if let Some((name, why)) = failure {
        let why =
            format!("the probe \"{name}\" passed before the change and fails after it ({why})");
        draft.summary.error = Some(undo(draft, &snapshot, Extent::ApplyAndFeeds, &why)?);
    }
    draft.state.probation.take_if(|probation| probation.confirm_by.is_none());
    Ok(())
}

/// `confirm`
pub(super) fn confirm(draft: &mut Draft<'_>) -> Result<(), String> {
    if let Some(too_late) = enforce_deadline(draft)? {
        draft.summary.error = Some(too_late);
        return Ok(());
    }
    if draft.state.deadline().is_none() {
        return Err("no change is waiting to be confirmed".into());
    }
    if draft.is_disabled() {
        return Err("the host is disabled, so a login shows nothing about the change; `fwagent rollback` loads it again".into());
    }
    draft.state.probation.take_if(|probation| {
        probation.confirm_by = None;
        probation.probes.is_empty()
    });
    draft.steps.push(Step::SaveState(draft.state.clone().into()));
    draft.log(Event::Confirm, "the last change is confirmed");
    draft.note("Confirmed. The change stays.");
    Ok(())
}

/// Goes back to `snapshot` and holds the host. Gives the hold's reason.
fn undo(
    draft: &mut Draft<'_>,
    snapshot: &str,
    extent: Extent,
    why: &str,
) -> Result<String, String> {
    match draft.snapshots.get(snapshot) {
        Ok((snapshot, tables)) => {
            let reason = format!("{why}, so it was undone");
            let hold = holds::new(draft, HoldKind::Undo, &reason);
            let destination =
                Destination { tables, snapshot: Some(snapshot), extent, exact: false };
            restore_tables(draft, destination, hold)?;
            draft.steps.push(Step::Undone);
            Ok(reason)
        }
        Err(error) => {
            let reason = format!("{why}, and it cannot be undone: {error}");
            let hold = Hold { needs_resume: true, ..holds::new(draft, HoldKind::Undo, &reason) };
            draft.state.probation = None;
            holds::set(draft, Attempt::Undo, hold).map(|()| reason)
        }
    }
}
