//! What a pass finds, as alerts and records.

use std::mem::take;

use super::{Draft, Step};
use crate::layout;
use crate::plan::alerts::FIGHT;
use crate::plan::records::{Alert, AlertKind, Entry, Event, Hold, StagedAt};
use crate::plan::{Id, Item, Kind, Line, Plan, Staged, hand_edits, rule_counts};
use crate::text::{count, listing};

/// Alerts on what of ours has gone from the kernel, for a pass that puts it back.
pub(super) fn repair_losses(draft: &mut Draft<'_>) {
    for alert in losses(draft, "the last seen state is restored") {
        draft.alerts.happened(alert);
    }
}

/// The same for a pass that only looks. These alerts last until another pass has put it back.
pub(super) fn show_losses(draft: &mut Draft<'_>) {
    for alert in losses(draft, "the next sync restores the last seen state") {
        draft.alerts.raise(alert.about("unrepaired"));
    }
}

/// Logs each loss, and gives an alert for it.
fn losses(draft: &mut Draft<'_>, outlook: &str) -> Vec<Alert> {
    let (observed, seen) = (draft.observed, draft.seen.as_deref());
    // An empty kernel after a boot, or after `disable`, is nobody's doing.
    let was_disabled = observed.records.hold.as_ref().is_some_and(Hold::is_disabled);
    if was_disabled || seen.is_some_and(|seen| !seen.same_boot) {
        draft.state.rule_counts.clear();
        return Vec::new();
    }
    if let Some(seen) = seen.filter(|_| !draft.state.ledger.drift.is_empty()) {
        let (seen, _) = layout::up_expecting(seen.ruleset.clone(), &draft.tables.base);
        let seen = seen.without_ended(observed.now);
        draft.state.has_lost_hand_edits |=
            !hand_edits::gained(&draft.tables.base, &seen).is_empty();
    }
    // With no record of their owners, the live baseline's rules would be counted as hand rules.
    let tables = if seen.is_some() { &draft.tables.live } else { &draft.tables.base };
    draft.alerts.count_rules(&mut draft.state, rule_counts(tables));

    let by = observed.culprit.as_ref().map(|culprit| format!(" by {culprit}"));
    let (tables, rules) = (&draft.tables.lost_tables, &draft.tables.deleted);
    let mut found = Vec::new();
    if !tables.is_empty() {
        let by = by.as_deref().unwrap_or_default();
        let tables = tables.iter().map(|lost| format!("table {} was {}{by}", lost.title, lost.how));
        found.push((Alert::LOST, format!("{}; {outlook}", listing(tables))));
    }
    if !rules.is_empty() {
        let by = by.as_deref().unwrap_or(" by hand");
        found.push(("deleted", format!("deleted{by}: {}", listing(rules.iter().cloned()))));
    }
    let is_fought = observed.runner.is_fought();
    if let Some(by) = by.filter(|_| is_fought) {
        let message =
            format!("the tables keep being changed{by}; repairs are slowed down until that stops");
        draft.alerts.happened(Alert::new(AlertKind::Drift, message).on(FIGHT).about(FIGHT));
    }
    let culprit = observed.culprit.as_deref().unwrap_or("unknown");
    let alerts = found.into_iter().map(|(topic, message)| {
        draft.steps.push(Step::Log(Entry::new(Event::Drift, culprit, observed.now, &message)));
        let alert = Alert::new(AlertKind::Drift, message).on(topic);
        if is_fought { alert.about(FIGHT) } else { alert }
    });
    alerts.collect()
}

/// Alerts on the hand edits among what is `staged`.
pub(super) fn note_drift(draft: &mut Draft<'_>, staged: &Staged) {
    let drift: Vec<_> = staged.items.iter().filter(|item| item.kind == Kind::Drift).collect();
    let described = drift.iter().map(|item| {
        let sighting = item.hand_edits().find_map(|key| draft.state.ledger.drift.get(&key));
        match sighting.and_then(|sighting| Some((sighting.by.as_ref()?, sighting.time))) {
            Some((by, time)) => format!("{} (by {by} at {time:.0})", item.line.summary),
            None => item.line.summary.clone(),
        }
    });
    draft.summary.drift = drift.len();
    if !drift.is_empty() {
        let message = format!("added by hand, and kept: {}", listing(described));
        let keys = drift.iter().flat_map(|item| item.hand_edits());
        draft.alerts.raise(Alert::new(AlertKind::Drift, message).about(Id::of(keys)));
    }
}

/// Corrects the alert about hand edits, after a change that may have taken some out.
pub(super) fn recheck_drift(draft: &mut Draft<'_>) {
    let lists_hand_edits = |alert: &Alert| alert.kind == AlertKind::Drift && alert.topic.is_none();
    if !draft.asked.request.is_dry()
        && draft.state.alerts.iter().any(lists_hand_edits)
        && let Ok(plan) = draft.repairs()
    {
        note_drift(draft, &plan.staged);
        draft.alerts.check(&draft.state, lists_hand_edits);
    }
}

/// Alerts that something is `staged`.
pub(super) fn note_staged(draft: &mut Draft<'_>, staged: &Staged, threshold: usize) {
    if !staged.is_empty() {
        let items = count(staged.items.len(), "item");
        let message = format!("plan {} waits for approval: {items}", staged.id());
        let subject = Id::of(staged.items.iter().map(|item| item.id));
        draft.alerts.raise(Alert::new(AlertKind::ApprovalPending, message).about(subject));
    }
    draft.alerts.raised.extend(suspicion(staged, threshold));
}

pub(super) fn suspicion(staged: &Staged, threshold: usize) -> Option<Alert> {
    let (plan, removals) = (staged.id(), staged.removals());
    let message = format!(
        "plan {plan} would make {removals} removals, more than the threshold of {threshold}; is the source damaged?"
    );
    (removals > threshold).then(|| Alert::new(AlertKind::PruneThreshold, message).about(plan))
}

/// What waits while there is no source to plan against: the hand edits and pins that are `staged`
/// now, and the rest as it was last planned.
pub(super) fn recall_staged(draft: &Draft<'_>, mut staged: Staged) -> Staged {
    let planned = draft.state.staged.iter().filter(|(_, item)| item.kind.is_from_source());
    let recalled =
        planned.map(|(id, it)| Item::recalled(*id, it.kind, it.line.clone(), it.removals));
    staged.items.extend(recalled);
    staged
}

/// Puts newly staged items in the log, which comes before any approval of them counts.
pub(super) fn record_staged(draft: &mut Draft<'_>, staged: &Staged, commit: &Option<String>) {
    let (known, mut new) = (take(&mut draft.state.staged), Vec::new());
    for Item { id, kind, line, removals, .. } in &staged.items {
        let (since, commit) = match known.get(id) {
            Some(known) => (known.since, known.commit.clone()),
            None => {
                new.push(Line {
                    summary: format!("{kind} {id}: {}", line.summary),
                    ..line.clone()
                });
                (draft.observed.now, commit.clone())
            }
        };
        let record =
            StagedAt { kind: *kind, line: line.clone(), removals: *removals, since, commit };
        draft.state.staged.insert(*id, record);
    }
    if !new.is_empty() {
        let message = format!("plan {}: {}", staged.id(), count(new.len(), "new item"));
        let entry = draft.entry(Event::Stage, message).with_staged(&new);
        draft.steps.push(Step::Log(Entry { commit: commit.clone(), ..entry }));
    }
}

/// Puts the hand edits of `plan` in the ledger, with their `author`, and the approval files too.
pub(super) fn record_sightings(draft: &mut Draft<'_>, plan: &Plan, author: Option<&str>) {
    let (observed, ledger) = (draft.observed, &mut draft.state.ledger);
    let approvals = observed.approvals.iter().filter_map(|file| file.content.as_ref().ok());
    ledger.look(&plan.hand_edits(), &observed.approvals, observed.now, author);
    if let Some(settings) = &observed.settings {
        approvals.for_each(|approval| ledger.age(approval, observed.now, settings.approval_ttl));
    }
    draft.steps.push(Step::SaveLedger(ledger.clone()));
}
