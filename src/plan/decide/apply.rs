//! From a plan and the rulings on its approvals to a commit, or to the next best one if that fails.

use super::rulings::Rulings;
use super::sync::{Goal, fail};
use super::{
    Attempt, Authority, Cause, Cut, Draft, FETCH_PROBE, Operation, Proposal, Request, Step,
    findings,
};
use crate::layout::{self, Layout};
use crate::plan::approval::{Grant, Ruling};
use crate::plan::counting::Watching;
use crate::plan::records::{Entry, Event, Occasion};
use crate::plan::{Passing, Plan, Unattended, counting, gained, pins};
use crate::ruleset::{Cache, POLICY_TABLE, Ruleset, Transaction, openings};
use crate::traffic::{Direction, Field, Traffic};

/// Commits `plan` and what is granted on top of it. If that fails, the pins and lost tables are still
/// put right. Gives the plan that is carried out.
pub(super) fn apply(
    draft: &mut Draft<'_>,
    goal: &mut Goal<'_>,
    plan: Plan,
    rulings: &mut Rulings<'_>,
) -> Result<Plan, String> {
    let granted = with_what_is_granted(draft, goal, &plan, rulings)?;
    let chosen = granted.as_ref().unwrap_or(&plan);
    let occasion = occasion(draft, goal, chosen);
    let Err(failure) = draft.observed.next_try(Attempt::Change) else {
        let plan = granted.unwrap_or(plan);
        let cut = connections_to_cut(&draft.tables.base, &plan, rulings, &goal.cache);
        if plan.staged.is_empty() {
            // No evidence will be gathered, and the commit has better use for the space.
            goal.cache = Cache::default();
        }
        let change = propose(draft, goal, &plan, occasion, rulings);
        commit(draft, Attempt::Change, change, &plan)?;
        draft.steps.extend(cut);
        if goal.desired.has_policy() && draft.hold.is_none() {
            draft.state.commit.clone_from(&goal.wanted.commit);
        }
        return Ok(plan);
    };
    if failure.cause == Cause::Forbidden {
        return Err(failure.message.clone());
    }
    rulings.overrule(|_| Ruling::Waiting(format!("the change failed: {}", failure.message)));
    fail(draft, failure.message.clone());

    let mut repairs = goal.plan(draft, Unattended::PinsOnly)?;
    repairs.staged = plan.staged;
    if occasion == Occasion::Repair {
        // What has failed was no more than these repairs.
        repairs.additions.clear();
    } else {
        let change = propose(draft, goal, &repairs, Occasion::Repair, rulings);
        commit(draft, Attempt::Repair, change, &repairs)?;
    }
    Ok(repairs)
}

/// The plan with the granted items, if there are any and they pass every check. If they do not, they
/// are rejected, and block nothing.
fn with_what_is_granted(
    draft: &mut Draft<'_>,
    goal: &Goal<'_>,
    plan: &Plan,
    rulings: &mut Rulings<'_>,
) -> Result<Option<Plan>, String> {
    let mut grant = rulings.grant();
    let spends_approvals = !grant.items().is_empty();
    if matches!(draft.asked.request, Request::Sync { provision: true, .. })
        && goal.is_followed(draft)
    {
        grant.absorb(&Grant::provisioning(&plan.staged));
    }
    if grant.items().is_empty() {
        return Ok(None);
    }
    if let Some(suspect) = findings::suspicion(&plan.staged, goal.settings.alert_threshold) {
        draft.alerts.happened(suspect);
        draft.steps.push(Step::AlertFirst(draft.alerts.clone()));
    }
    let granted = match draft.observed.failure(Attempt::Check) {
        Some(failure) if failure.cause == Cause::Forbidden => return Err(failure.message.clone()),
        Some(failure) => Err(failure.message.clone()),
        None => (plan.with(&grant, &goal.desired, goal.unattended(draft), &goal.cache))
            .map_err(|error| error.to_string()),
    };
    match granted {
        Ok(granted) => {
            // Provisioning spends no approval, so its commit is check enough.
            let is_unchecked =
                spends_approvals && draft.observed.failure(Attempt::Change).is_none();
            draft.steps.extend(is_unchecked.then(|| check(draft, &granted)));
            Ok(Some(granted))
        }
        Err(error) => {
            rulings.overrule(|_| Ruling::Rejected(error.clone()));
            fail(draft, error);
            Ok(None)
        }
    }
}

/// Has the kernel try `plan` and, if hand edits go, the snapshot that would bring them back.
fn check(draft: &Draft<'_>, plan: &Plan) -> Step {
    let (tables, bare) = (&draft.tables, draft.tables.layout.without_counting());
    let removes_hand_edits = plan.granted.iter().any(|item| item.hand_edits().next().is_some());
    let way_back =
        removes_hand_edits.then(|| Transaction::replacing(&tables.live, &bare.down(&tables.base)));
    let (_, change) = draft.transaction(&plan.next, &bare);
    Step::Try(Attempt::Check, Operation::Check { change, way_back })
}

fn occasion(draft: &Draft<'_>, goal: &Goal<'_>, plan: &Plan) -> Occasion {
    let is_apply = match &draft.seen {
        None => goal.desired.has_policy(),
        // A rule that was deleted by hand and comes back is a repair.
        Some(seen)
            if plan.changes_policy
                && plan.granted.is_empty()
                && !draft.tables.deleted.is_empty() =>
        {
            let (seen, _) = layout::up_expecting(seen.ruleset.clone(), &plan.next);
            gained(&seen, &plan.next).iter().any(|line| line.name.is_some())
        }
        Some(_) => plan.changes_policy,
    };
    match (is_apply, &plan.closed_by_feeds) {
        (true, _) => Occasion::Apply,
        (false, Some(_)) => Occasion::Feed,
        (false, None) => Occasion::Repair,
    }
}

fn propose(
    draft: &mut Draft<'_>,
    goal: &Goal<'_>,
    plan: &Plan,
    occasion: Occasion,
    rulings: &Rulings<'_>,
) -> Proposal {
    let ((added, removed), commit) = (plan.lines(), goal.wanted.commit.clone());
    let of = commit.as_ref().map_or(String::new(), |id| format!(" of {id:.7}"));
    let (event, message) = match occasion {
        Occasion::Apply => {
            (Event::Apply, format!("sync{of}: {} added, {} removed", added.len(), removed.len()))
        }
        Occasion::Feed => (Event::Feed, format!("the feed update{of}")),
        _ => (Event::Repair, "an update of the pins, the baseline or what was lost".into()),
    };
    let entry = draft.entry(event, message).with_lines(&added, &removed);
    let entry = Entry { commit, approvals: rulings.for_audit(), ..entry };
    let authority = match rulings.spending() {
        spent if !spent.is_empty() => Authority::Approved(spent),
        _ if !plan.granted.is_empty() => Authority::Provisioning,
        _ if plan.closed_by_feeds.is_some() => Authority::Feed,
        _ => Authority::Safe,
    };
    let mut change = draft.propose(plan.next.clone(), authority, occasion, entry);

    if goal.is_followed(draft) {
        if draft.summary.error.is_none() {
            change.layout = recording(draft, goal, plan, &change.layout);
        }
        change.layout = change.layout.splitting_large_sets();
    }
    if occasion != Occasion::Repair {
        let may_cut_outbound = plan.may_close().overlaps(&Traffic::going(Direction::Outbound));
        change.probes = goal.settings.probes.clone();
        change.probes.extend(may_cut_outbound.then(|| FETCH_PROBE.into()));
        let deadline = |within| draft.observed.now.checked_add(within).ok();
        change.bookkeeping.confirm_by = rulings.confirm_within().and_then(deadline);
    }
    if occasion == Occasion::Apply {
        let feeds = goal.settings.feeds.iter().map(ToString::to_string);
        change.bookkeeping.feeds = feeds.filter(|feed| !plan.edits_members_of(feed)).collect();
        change.bookkeeping.updates_feeds =
            !change.bookkeeping.feeds.is_empty() && plan.closed_by_feeds.is_some();
    }
    change
}

/// `layout` with the recorder that `plan` needs.
fn recording(draft: &mut Draft<'_>, goal: &Goal<'_>, plan: &Plan, layout: &Layout) -> Layout {
    let Some(table) = plan.next.table(POLICY_TABLE) else { return layout.without_counting() };
    if !goal.settings.records_flows {
        return layout.only_tapping(table);
    }
    let (watch, items) = counting::watch(&plan.staged, &goal.desired);
    let layout = layout.recording(table, &watch, &draft.observed.full_pages);
    draft.summary.watching = Some(Watching { recorder: layout.recorder(), items });
    layout
}

/// Commits `change`, after telling conntrack of the idle connections if `plan` may close anything.
fn commit(
    draft: &mut Draft<'_>,
    attempt: Attempt,
    change: Proposal,
    plan: &Plan,
) -> Result<bool, String> {
    if plan.granted.iter().any(|item| !item.may_close().is_empty()) {
        draft.steps.push(Step::TrackConnections);
    }
    draft.commit(attempt, change)
}

fn connections_to_cut(
    before: &Ruleset,
    plan: &Plan,
    rulings: &Rulings<'_>,
    cache: &Cache,
) -> Option<Step> {
    let closed = Some(rulings.cutting(&plan.granted)).filter(|it| !it.is_empty())?;
    let [old, new] = [before, &plan.next].map(|it| Passing::remotely(it, cache));
    // An open connection does not tell which translation it has had, only on which side.
    let retargeted = old.translations.delivered(&Traffic::EVERYTHING);
    let retargeted = (&retargeted - &new.translations.delivered(&Traffic::EVERYTHING))
        .for_any(&[Field::NAT_TARGET]);
    // What closes only later, when a rule ends, is cut then.
    let spared = &(&openings().at_present() & &new.delivered()) - &retargeted;
    Some(Step::CutConnections(Cut {
        closed,
        spared,
        diverted: old.translations.diverted,
        pinned: pins::traffic(&plan.next, cache).surely(),
    }))
}
