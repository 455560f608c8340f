//! Comparing the host with the source: `plan`, `status`, `sync`, and the daemon's own passes.

use std::cell::OnceCell;
use std::sync::Arc;

use super::rulings::Rulings;
use super::{
    Draft, Fetch, Request, Review, Runner, Settings, Step, Wanted, apply, findings, holds,
    networks, probation, rollback,
};
use crate::layout;
use crate::plan::approval::{Ruling, Terms};
use crate::plan::history::Replay;
use crate::plan::records::{Alert, AlertKind, Entry, Event};
use crate::plan::{Desired, Plan, Unattended, check_sets, reviewed};
use crate::ruleset::Cache;
use crate::text::count;

/// The source as one pass plans against it.
pub(super) struct Goal<'a> {
    pub settings: &'a Settings,
    pub wanted: &'a Wanted,
    /// Only the pins, if the source cannot be used.
    pub desired: Arc<Desired>,
    /// Why the last fetch failed, or the source is invalid.
    error: Option<String>,
    pub cache: Cache,
}

/// Says what a sync would do, apart from spending approvals.
pub(super) fn look<'a>(draft: &mut Draft<'a>, wanted: &'a Wanted) -> Result<(), String> {
    if matches!(draft.asked.request, Request::Status) {
        draft.summary.undo = rollback::undo_command(draft);
    }
    let goal = Goal::new(draft, wanted)?;
    if draft.is_disabled() {
        return stay_disabled(draft, goal);
    }
    findings::show_losses(draft);
    let plan = goal.plan(draft, goal.unattended(draft))?;
    // A daemon may be running by the time that the approval is acted on.
    let mut rulings = rule_on_approvals(draft, &goal, &plan, true);
    rulings.overrule(|grant| {
        Ruling::Waiting(format!(
            "the next sync spends it on {}",
            count(grant.items().len(), "item")
        ))
    });
    let (next, transaction) = draft.transaction(&plan.next, &draft.tables.layout);
    draft.summary.changed = !transaction.is_empty()
        && !layout::differ_only_in_upkeep(&draft.tables.live, &next, draft.observed.now);
    if draft.tables.is_outdated {
        draft.note("The next sync brings the pins' counters, the baseline and the order of rules up to date.");
    }
    conclude(draft, goal, plan, &rulings);
    Ok(())
}

/// Moves the host towards the source, as far as is safe or approved.
pub(super) fn sync<'a>(draft: &mut Draft<'a>, wanted: &'a Wanted) -> Result<(), String> {
    let shortfall = &draft.observed.shortfall;
    let refusal = shortfall.source.clone().filter(|_| wanted.error.is_none());
    if refusal.is_none() {
        findings::repair_losses(draft);
    }
    // A deadline holds even if the request is then refused.
    match probation::enforce_deadline(draft) {
        Ok(undone) => draft.summary.error = undone,
        Err(error) => fail(draft, error),
    }
    let mut goal = Goal::new(draft, wanted)?;
    refusal.map_or(Ok(()), Err)?;
    if draft.is_disabled() {
        return shortfall.host.clone().map_or_else(|| stay_disabled(draft, goal), Err);
    }
    end_hold_if_in_step(draft, &goal)?;

    let plan = goal.plan(draft, goal.unattended(draft))?;
    let has_daemon = draft.observed.runner != Runner::Command;
    let mut rulings = rule_on_approvals(draft, &goal, &plan, has_daemon);
    // An undo brings the pins with it, and holds the host, so nothing is left to apply after one.
    let plan =
        if draft.writes() { plan } else { apply::apply(draft, &mut goal, plan, &mut rulings)? };
    // A held host stays at its commit, however far the source has come.
    if draft.hold.is_some() && draft.summary.error.is_none() {
        draft.summary.error.clone_from(&shortfall.host);
    }
    if goal.desired.has_policy() {
        draft.alerts.check(&draft.state, |alert| alert.kind == AlertKind::ApplyFailed);
    }
    conclude(draft, goal, plan, &rulings);
    Ok(())
}

/// Makes the request fail, but lets the pass go on with what it can still do.
pub(super) fn fail(draft: &mut Draft<'_>, error: String) {
    draft.alerts.raise(Alert::new(AlertKind::ApplyFailed, &error));
    draft.summary.error = Some(error);
}

impl<'a> Goal<'a> {
    /// Also records how the fetch went, and alerts if something is wrong with the source.
    fn new(draft: &mut Draft<'a>, wanted: &'a Wanted) -> Result<Self, String> {
        let settings = draft.observed.settings.as_ref().ok_or("the config is invalid")?;
        let desired = wanted.desired.as_of(draft.observed.now, &draft.observed.resolved);
        let desired = networks::with_feeds(draft, &settings.feeds, desired);
        let (desired, invalid) = match check_sets(&draft.tables.base, &desired) {
            Ok(()) => (desired, wanted.error.clone()),
            Err(clash) => (Wanted::only(&settings.pins).desired, Some(clash.to_string())),
        };
        match &wanted.fetch {
            Fetch::NotTried => {}
            Fetch::Failed(error) => draft.state.fetch_error = Some(error.clone()),
            Fetch::Done { .. } => draft.state.fetch_error = None,
        }
        if let Fetch::Done { forced: Some(old) } = &wanted.fetch {
            let message =
                format!("the source was force-pushed: {old:.7} is no longer in its history");
            let entry = draft.entry(Event::ForcePush, &message);
            draft.steps.push(Step::Log(Entry { commit: wanted.commit.clone(), ..entry }));
            draft.summary.warnings.push(message);
        }
        draft.summary.warnings.extend_from_slice(&wanted.warnings);
        let error = draft.state.fetch_error.clone().or(invalid);
        draft
            .alerts
            .raised
            .extend(error.iter().map(|error| Alert::new(AlertKind::SourceError, error)));
        Ok(Self { settings, wanted, desired, error, cache: Cache::default() })
    }

    fn is_usable(&self) -> bool {
        self.desired.has_policy() && self.error.is_none()
    }

    /// Whether the host is to move towards the source, as opposed to only being kept whole.
    pub fn is_followed(&self, draft: &Draft<'_>) -> bool {
        self.is_usable() && draft.hold.is_none()
    }

    pub fn unattended(&self, draft: &Draft<'_>) -> Unattended {
        if self.is_followed(draft) { self.when_followed() } else { Unattended::PinsOnly }
    }

    fn when_followed(&self) -> Unattended {
        Unattended::with_additions(self.settings.additions)
    }

    pub fn plan(&self, draft: &Draft<'_>, unattended: Unattended) -> Result<Plan, String> {
        Plan::new(&draft.tables.base, &self.desired, unattended, &self.cache)
            .map_err(|it| it.to_string())
    }

    /// `plan` and `sync` are asked about the source, so they fail with it. Other requests only alert.
    fn summarise(&self, draft: &mut Draft<'_>) {
        draft.summary.commit = self.wanted.commit.clone().or_else(|| draft.state.commit.clone());
        if matches!(draft.asked.request, Request::Plan | Request::Sync { .. }) {
            draft.summary.error = draft.summary.error.take().or_else(|| self.error.clone());
        }
    }
}

fn stay_disabled(draft: &mut Draft<'_>, goal: Goal<'_>) -> Result<(), String> {
    draft.alerts.check(&draft.state, |alert| alert.kind == AlertKind::SourceError);
    goal.summarise(draft);
    Ok(())
}

fn end_hold_if_in_step(draft: &mut Draft<'_>, goal: &Goal<'_>) -> Result<(), String> {
    if let Some(hold) = draft.hold.as_ref().filter(|hold| hold.ends_by_itself())
        && goal.is_usable()
        && !draft.writes()
        && goal.plan(draft, Unattended::PinsOnly)?.is_in_step(&hold.sets)
    {
        let why = "the source now asks for what is live";
        holds::end(draft, why);
        draft.note(format!("The hold has ended: {why}."));
    }
    Ok(())
}

/// Puts the plan, the hand edits and the approval files on record, and then rules on the files.
fn rule_on_approvals<'a>(
    draft: &mut Draft<'a>,
    goal: &Goal<'_>,
    plan: &Plan,
    has_daemon: bool,
) -> Rulings<'a> {
    let (observed, has_policy) = (draft.observed, goal.desired.has_policy());
    findings::record_sightings(draft, plan, observed.culprit.as_deref());
    if goal.wanted.desired.has_policy() {
        draft.state.ledger.note_source_read();
    }
    if has_policy {
        findings::record_staged(draft, &plan.staged, &goal.wanted.commit);
    }
    let (ttl, threshold) = (goal.settings.approval_ttl, goal.settings.alert_threshold);
    let terms =
        Terms { labels: &goal.wanted.labels, now: observed.now, ttl, threshold, has_daemon };
    let replay = Replay {
        history: goal.wanted.history.as_deref(),
        pins: &goal.settings.pins,
        head: goal.wanted.commit.as_deref(),
        desired: &goal.desired,
        unattended: goal.when_followed(),
        cache: &goal.cache,
        now: observed.now,
        resolved: &observed.resolved,
        known: Default::default(),
    };
    let files = &observed.approvals;
    let mut rulings =
        Rulings::new(files, reviewed::rule_on(files, &draft.state.ledger, plan, &terms, &replay));
    // `sync` promises the newest source. Other passes may go by the last fetched commit.
    let is_stale = goal.error.is_some() && matches!(draft.asked.request, Request::Sync { .. });
    if draft.hold.is_some() {
        rulings.overrule(|_| Ruling::Waiting("the host is held".into()));
    } else if !has_policy || is_stale {
        rulings.overrule(|_| Ruling::Waiting("the source cannot be read".into()));
    }
    rulings
}

/// Records what is left waiting, and raises the alerts that last.
fn conclude(draft: &mut Draft<'_>, goal: Goal<'_>, plan: Plan, rulings: &Rulings<'_>) {
    let (has_policy, (additions, removed)) = (goal.desired.has_policy(), plan.lines());
    draft.summary.additions.extend(additions);
    draft.summary.removed.extend(removed);
    draft.summary.approvals = rulings.reports();
    draft.summary.spent = rulings.for_audit().into_iter().map(|spent| spent.file).collect();
    draft.alerts.raised.extend(rulings.alerts());
    findings::note_drift(draft, &plan.staged);
    if has_policy {
        findings::record_staged(draft, &plan.staged, &goal.wanted.commit);
    }
    let recalled = (!has_policy).then(|| findings::recall_staged(draft, plan.staged.clone()));
    let waiting = recalled.as_ref().unwrap_or(&plan.staged);
    findings::note_staged(draft, waiting, goal.settings.alert_threshold);
    let needs_counters = plan.staged.items.iter().any(|item| item.kind.removes());
    draft.steps.push(Step::Monitor { needs_counters });

    let has_fetched = goal.error.is_none() && goal.wanted.fetch != Fetch::NotTried;
    if has_fetched && draft.summary.error.is_none() {
        draft.state.last_good_sync = Some(draft.observed.now);
    }
    if !has_policy && goal.error.is_none() {
        keep_alerts_about_the_plan(draft);
    }
    draft.alerts.check(&draft.state, |alert| match alert.kind {
        AlertKind::SourceError => has_policy,
        // Only a sync can show that applying works again.
        AlertKind::ApplyFailed => false,
        _ => true,
    });
    goal.summarise(draft);
    let Goal { desired, cache, .. } = goal;
    let impacts = OnceCell::new();
    draft.summary.review = Some(Review::Plan { plan, recalled, desired, cache, impacts }.into());
}

/// Before the source has been read, items are grouped and ordered differently. So an alert that is
/// already active keeps its subject: otherwise each start of the daemon would send it twice more.
fn keep_alerts_about_the_plan(draft: &mut Draft<'_>) {
    use AlertKind::{ApprovalPending, Drift, PruneThreshold};
    let is_about_the_plan = |alert: &&mut Alert| {
        alert.until.is_none() && matches!(alert.kind, ApprovalPending | Drift | PruneThreshold)
    };
    for raised in draft.alerts.raised.iter_mut().filter(is_about_the_plan) {
        if let Some(active) = draft.state.alerts.iter().find(|active| active.is_like(raised)) {
            *raised = active.clone();
        }
    }
}
