//! Going back to a snapshot. It needs no git, network or valid config.

use super::{Attempt, Authority, Draft, Step, emergency, findings, holds, probation};
use crate::layout;
use crate::plan::records::{Entry, Event, Hold, HoldKind, Occasion, Snapshot};
use crate::plan::{self, Id, changed_sets, differs_in_policy, gained, hand_edits};
use crate::ruleset::Ruleset;

/// How much of what has happened since a snapshot is taken back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    /// Updates of feeds stay, and so does each `revoke`.
    Apply,
    /// Feeds go back too, because a failed probe does not show whether the apply or a feed broke it.
    ApplyAndFeeds,
    Everything,
}

/// What to go back to.
pub(super) struct Destination<'a> {
    /// In the kernel's form.
    pub tables: &'a Ruleset,
    pub snapshot: Option<&'a Snapshot>,
    pub extent: Extent,
    /// Whether hand edits that were made since go too.
    pub exact: bool,
}

/// `rollback`
pub(super) fn roll_back(
    draft: &mut Draft<'_>,
    to: Option<&str>,
    exact: bool,
    dry_run: bool,
) -> Result<(), String> {
    let snapshots = draft.snapshots;
    let again = |arguments: &str| {
        let option = if dry_run { " --dry-run" } else { "" };
        draft.asked.command_line.of(&format!("rollback {arguments}{option}"))
    };
    if draft.is_disabled() && to.is_none() && probation::overdue(draft).is_none() {
        enable(draft, exact)?;
        let tense = if dry_run { "would come" } else { "are" };
        draft.note(format!("Both tables {tense} back, as they were before `disable`."));
        return Ok(());
    }
    let has_tables = !draft.tables.live.tables.is_empty();
    if draft.seen.is_none() && has_tables && snapshots.list().next().is_some() && !exact {
        let destination = to.map_or(String::new(), |id| format!(" --to {}", id.escape_debug()));
        return Err(format!(
            "the record of which rules were added by hand is lost, so all of them would stay; `{}` restores the snapshot alone",
            again(&format!("--exact{destination}"))
        ));
    }
    let (id, extent) = choose(draft, to)?;
    let (snapshot, tables) = snapshots.get(&id)?;
    let had_deadline = draft.state.deadline().is_some();
    let hold =
        holds::new(draft, HoldKind::Rollback, format!("rollback to snapshot {}", snapshot.id));
    let destination = Destination { tables, snapshot: Some(snapshot), extent, exact };
    let changed = restore_tables(draft, destination, hold)?;
    // Undoing this rollback would bring back the unconfirmed change with no deadline.
    if had_deadline && draft.state.deadline().is_none() {
        draft.steps.push(Step::OfferNoUndo);
    }

    let what = format!("snapshot {} ({})", snapshot.id, snapshot.reason);
    draft.note(match (changed, dry_run) {
        (false, _) => format!("The rules are already at {what}."),
        (true, false) => format!("Rolled back to {what}."),
        (true, true) => format!("This would roll back to {what}, and hold the host."),
    });
    let leaves_a_feed = || {
        let differing = changed_sets(&draft.tables.base, &layout::up(tables.clone()).0);
        differing.iter().any(|set| snapshot.feeds.contains(set))
    };
    if extent == Extent::Apply && snapshot.updates_feeds && leaves_a_feed() {
        draft.note("That change also updated a feed, whose members stay.");
        let all = again(&format!("--to {}", snapshot.id));
        draft.summary.hints.push(format!("Feeds back too:   {all}"));
    }
    let is_earlier =
        |other: &&Snapshot| other.occasion == Occasion::Apply && snapshot.is_later_than(&other.id);
    let further = snapshots.sound().find(is_earlier).map(|it| again(&format!("--to {}", it.id)));
    draft.summary.hints.extend(further.map(|command| format!("Go further back:  {command}")));
    Ok(())
}

/// The snapshot that a rollback goes to. It is never one that has an overdue change in it.
fn choose(draft: &mut Draft<'_>, to: Option<&str>) -> Result<(String, Extent), String> {
    let (snapshots, overdue) = (draft.snapshots, probation::overdue(draft));
    let (id, extent) = match (to, &overdue) {
        (Some(id), _) => (id.to_owned(), Extent::Everything),
        (None, Some(unconfirmed)) => (unconfirmed.clone(), Extent::Apply),
        (None, None) => (snapshots.last_apply()?, Extent::Apply),
    };
    let (asked, _) = snapshots.get(&id)?;
    let Some(unconfirmed) = overdue.filter(|it| asked.id == *it || asked.is_later_than(it)) else {
        return Ok((id, extent));
    };
    draft.note("A change was not confirmed in time, so this goes back to before it.");
    Ok(if asked.id == unconfirmed { (id, extent) } else { (unconfirmed, Extent::Apply) })
}

/// Brings back the tables that `disable` removed.
fn enable(draft: &mut Draft<'_>, exact: bool) -> Result<(), String> {
    let tables = &draft.tables.layout.down(&draft.tables.base);
    let newest = draft.snapshots.sound().next();
    let snapshot = newest.filter(|newest| newest.occasion == Occasion::Disable);
    let hold = holds::new(draft, HoldKind::Rollback, "rollback of `disable`");
    restore_tables(
        draft,
        Destination { tables, snapshot, extent: Extent::Everything, exact },
        hold,
    )?;
    // No snapshot is of a host without tables, so none undoes this.
    draft.steps.push(Step::OfferNoUndo);
    Ok(())
}

/// Goes back to `destination` and sets `hold`. Says whether any rule changes.
pub(super) fn restore_tables(
    draft: &mut Draft<'_>,
    Destination { tables, snapshot, extent, exact }: Destination<'_>,
    mut hold: Hold,
) -> Result<bool, String> {
    let current = draft.repairs()?.next;
    let (saved, saved_layout) = layout::up_expecting(tables.clone(), &current);
    let mut saved = saved.without_ended(draft.observed.now);
    if extent != Extent::Everything {
        saved = hand_edits::without(&saved, &draft.state.revoked);
    }
    let (mut feeds, revived) = snapshot.map(|it| particulars(draft, it)).unwrap_or_default();
    feeds.retain(|_| extent == Extent::Apply);
    let next = plan::roll_back(&hand_edits::without(&current, &revived), &saved, exact, &feeds);

    let (attempt, authority, event) = match hold.kind {
        HoldKind::Undo => (Attempt::Undo, Authority::Undo, Event::Undo),
        _ => (Attempt::Change, Authority::Command, Event::Rollback),
    };
    // An undo of only hand edits or pins leaves the source in step, which must not end its hold unseen.
    hold.needs_resume |= hold.kind == HoldKind::Undo && !differs_in_policy(&current, &next);
    hold.sets.extend(changed_sets(&current, &next));

    let (added, removed) = (gained(&current, &next), gained(&next, &current));
    let (kept, back) = (hand_edits::gained(&saved, &next), hand_edits::gained(&current, &next));
    let commit = snapshot.and_then(|snapshot| snapshot.commit.clone());
    let entry = Entry { commit: commit.clone(), ..draft.entry(event, &hold.reason) };
    let entry = entry.with_lines(&added, &removed);
    let mut change = draft.propose(next, authority, Occasion::Rollback, entry);
    change.layout = change.layout.rolled_back_to(&saved_layout);
    change.bookkeeping.restored = snapshot.map(|snapshot| snapshot.id.clone());
    change.bookkeeping.hand_edits = back.into_iter().map(|(id, _)| id).collect();
    // A snapshot from after an unconfirmed change has that change in it, so its probation goes on.
    change.bookkeeping.probation.take_if(|probation| {
        snapshot.is_some_and(|snapshot| !snapshot.is_later_than(&probation.snapshot))
    });
    let changed = holds::commit_and_hold(draft, attempt, change, hold)?;

    if snapshot.is_some() {
        draft.state.commit = commit;
    }
    draft.summary.commit.clone_from(&draft.state.commit);
    (draft.summary.additions, draft.summary.removed) = (added, removed);
    draft.summary.kept = kept.into_iter().map(|(_, line)| line).collect();
    findings::recheck_drift(draft);
    Ok(changed)
}

/// The feeds that a plain rollback to `snapshot` leaves alone, and the hand edits that any rollback
/// to it takes out.
fn particulars(draft: &Draft<'_>, snapshot: &Snapshot) -> (Vec<String>, Vec<Id>) {
    let all = || draft.snapshots.sound();
    if all().all(|later| later.restored.as_ref() != Some(&snapshot.id)) {
        // Later applies are undone with it, and so is what they did to a feed's members.
        let mut feeds = snapshot.feeds.clone();
        let applies = all().filter(|later| later.occasion == Occasion::Apply);
        for later in applies.filter(|later| later.is_later_than(&snapshot.id)) {
            feeds.retain(|feed| later.feeds.contains(feed));
        }
        return (feeds, snapshot.revived.clone());
    }
    // Its change has been undone already, so whatever feeds and people did since is no part of it.
    let feeds = match &draft.observed.settings {
        Some(settings) => settings.feeds.iter().map(ToString::to_string).collect(),
        None => all().flat_map(|snapshot| snapshot.feeds.clone()).collect(),
    };
    (feeds, Vec::new())
}

/// The command that undoes the last change and nothing else, if there is one.
pub(super) fn undo_command(draft: &Draft<'_>) -> Option<String> {
    let (change, snapshots) = (draft.state.last_change.as_ref()?, draft.snapshots);
    let saved = snapshots.sound().find(|saved| Some(&saved.id) == change.snapshot.as_ref());
    let arguments = match (&change.event, saved) {
        (Event::Disable, _) if draft.is_disabled() => "rollback".into(),
        (Event::Allow | Event::Block, _) => return emergency::revoke_command(draft, &change.items),
        // A plain rollback would leave the part of the change that updated a feed.
        (Event::Apply, Some(saved))
            if !saved.updates_feeds && snapshots.last_apply().is_ok_and(|id| id == saved.id) =>
        {
            "rollback".into()
        }
        // Going back to a snapshot by its id would take a later update of a feed with it.
        (Event::Apply | Event::Rollback, Some(saved)) if draft.state.last_feed_update.is_none() => {
            format!("rollback --to {}", saved.id)
        }
        _ => return None,
    };
    Some(draft.command(&arguments))
}
