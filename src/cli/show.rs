//! A report as text.

use jiff::Timestamp;

use super::output::{bold, dim, green, red, roughly, since, yellow};
use crate::agent::report::{ItemReport, StagedReport};
use crate::agent::{Report, Setup};
use crate::plan::records::{AlertKind, Hold, HoldKind, LastChange};
use crate::plan::{ApprovalReport, ApprovalState, Kind, Line};
use crate::source::SIGNED_FOLDER;
use crate::text::{at_most, count};

const BY_HAND: &str = "(added by hand)";
/// A longer list is cut short, except in JSON and with `--full`.
const MOST_LINES: usize = 60;

/// The headings for what goes in and what goes out.
#[derive(Clone, Copy)]
pub struct Headings {
    pub added: &'static str,
    pub removed: &'static str,
    /// What to say when there is nothing else.
    pub idle: &'static str,
    pub shows_history: bool,
}

pub fn report(report: &Report, headings: Headings, setup: &Setup) -> String {
    let mut sections = vec![
        report.notes.clone(),
        report.hold.iter().flat_map(hold).collect(),
        lines(headings.added, &green("+"), &report.additions),
        lines(headings.removed, &red("-"), &report.removed),
        lines("Kept, because it was added by hand since (--exact drops it)", "=", &report.kept),
        report.staged.iter().flat_map(staged).collect(),
        approvals(report),
        alerts(report),
        report.confirm_by.iter().map(|deadline| confirmation(*deadline, report, setup)).collect(),
        report
            .staged
            .iter()
            .filter(|_| !report.held && report.can_approve)
            .flat_map(|staged| hints(staged, &report.host, setup))
            .collect(),
        report.hints.clone(),
    ];
    if sections.iter().all(Vec::is_empty) && report.error.is_none() {
        sections.push(vec![headings.idle.into()]);
    }
    if headings.shows_history {
        sections.insert(0, history(report, setup));
    }
    sections.insert(0, vec![header(report)]);
    joined(sections)
}

/// For `diff`, which has no host to report on.
pub fn difference(additions: &[Line], waiting: Option<&StagedReport>) -> Vec<String> {
    let mut text = lines("Applies by itself", &green("+"), additions);
    text.extend(waiting.into_iter().flat_map(staged));
    text.extend(
        waiting
            .filter(|it| !it.is_described)
            .map(|_| format!("  The effect of each item: {}", super::effect::VARIES)),
    );
    text
}

pub fn joined(sections: Vec<Vec<String>>) -> String {
    let sections = sections.into_iter().filter(|lines| !lines.is_empty());
    sections.map(|lines| lines.join("\n") + "\n").collect::<Vec<_>>().join("\n")
}

fn header(report: &Report) -> String {
    let pins = |blocked: bool| {
        let labels: Vec<_> = report
            .pins
            .iter()
            .filter(|pin| pin.blocked == blocked)
            .map(|pin| pin.label.as_str())
            .collect();
        (!labels.is_empty()).then(|| labels.join(", "))
    };
    let parts = [
        Some(bold(&report.host)),
        report.commit.as_ref().map(|commit| format!("source {commit:.7}")),
        pins(false).map(|ports| format!("pins ok: {ports}")),
        pins(true).map(|ports| red(format!("pins BLOCKED: {ports}"))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("   ")
}

fn history(report: &Report, setup: &Setup) -> Vec<String> {
    let line = |what, change: &LastChange| {
        format!("Last {what}, {} ago by {}: {}", since(change.time), change.by, change.message)
    };
    let update = report.last_feed_update.as_ref();
    let undo_update = update
        .and_then(|update| update.snapshot.as_ref())
        .map(|id| setup.command(&format!("rollback --to {id}")));
    let lines = [
        report.last_change.as_ref().map(|change| line("change", change)),
        report.undo.as_ref().map(|command| format!("Undo it:  {command}")),
        update.map(|update| line("feed update", update)),
        undo_update.map(|command| format!("Undo that update:  {command}")),
        report.has_lost_hand_edits.then(|| {
            "A rollback also brings back the hand edits that have been deleted since.".into()
        }),
    ];
    lines.into_iter().flatten().collect()
}

fn hold(hold: &Hold) -> [String; 2] {
    let (state, meaning) = match hold.kind {
        HoldKind::Disabled => (
            "DISABLED",
            "Nothing is filtered or written until `fwagent resume` or `fwagent rollback`.",
        ),
        _ if hold.needs_resume => {
            ("HELD", "Only pins and lost tables are repaired until `fwagent resume`.")
        }
        _ if !hold.sets.is_empty() => (
            "HELD",
            "No change applies until the source asks for what is live, with the same members in the sets that were rolled back, or until `fwagent resume`.",
        ),
        _ => (
            "HELD",
            "No change applies until the source asks for what is live, or until `fwagent resume`.",
        ),
    };
    [
        format!("{} since {:.0} by {}: {}", red(state), hold.since, hold.by, hold.reason),
        meaning.into(),
    ]
}

pub fn lines(heading: &str, mark: &str, lines: &[Line]) -> Vec<String> {
    let width = name_width(lines.iter());
    let entries =
        lines.iter().map(|line| vec![format!("  {mark} {:width$}  {}", name(line), line.summary)]);
    section(bold(heading), entries)
}

pub fn staged(staged: &StagedReport) -> Vec<String> {
    let mut heading = yellow(bold("Waiting for approval"));
    if staged.items.iter().any(|item| item.kind != Kind::Unpin) {
        heading += &format!(": plan {}, {}", staged.plan, count(staged.removals, "removal"));
    }
    if staged.suspect {
        heading += &red(format!(
            "\nSUSPECT: more than {}. Check that the source is whole.",
            count(staged.threshold, "removal")
        ));
    }
    heading.extend(super::effect::of_plan(staged).map(|whole| format!("\n  {whole}")));
    section(heading, items(&Vec::from_iter(&staged.items)).into_iter())
}

/// Each item's line, and the lines under it.
pub fn items(items: &[&ItemReport]) -> Vec<Vec<String>> {
    let width = name_width(items.iter().map(|item| &item.line));
    let summary_width = items
        .iter()
        .map(|item| item.line.summary.chars().count())
        .filter(|len| *len <= 60)
        .max()
        .unwrap_or(0);
    let entry = |item: &&ItemReport| {
        let mark = match item.kind {
            Kind::Add => green("+"),
            Kind::Restrict => yellow("!"),
            Kind::Remove | Kind::Drift | Kind::Unpin => red("-"),
        };
        let first = format!(
            "  {mark} {:width$}  {:summary_width$}  {}",
            name(&item.line),
            item.line.summary,
            dim(item.id)
        );
        std::iter::once(first)
            .chain(super::evidence::lines(item).into_iter().map(|line| format!("      {line}")))
            .collect()
    };
    items.iter().map(entry).collect()
}

/// Nothing that is in use, and no suspect plan, can be approved by pasting one of these.
fn hints(staged: &StagedReport, host: &str, setup: &Setup) -> Vec<String> {
    let (pins, plan): (Vec<_>, Vec<_>) =
        staged.items.iter().partition(|item| item.kind == Kind::Unpin);
    let is_risky = plan.iter().any(|item| item.is_risky());
    let is_unused = |item: &ItemReport| {
        item.evidence.as_ref().is_some_and(|evidence| evidence.in_use == Some(false))
    };
    let unused: Vec<_> = plan.iter().filter(|item| !item.is_risky() && is_unused(item)).collect();
    let approve = |what: &str| setup.command(&format!("approve {what}"));
    let mut hints = Vec::new();
    if plan.iter().any(|item| item.kind == Kind::Drift) {
        hints.push(("Keep what was added by hand:", setup.adopt_command(host)));
    }
    if !is_risky && !plan.is_empty() {
        let most = if staged.suspect { " --max-removals N" } else { "" };
        hints.push(("Approve all of it:", approve(&format!("{}{most}", staged.plan))));
    } else if !unused.is_empty()
        && unused.iter().map(|item| item.removals.max(1)).sum::<usize>() <= staged.threshold
    {
        let ids: Vec<_> = unused.iter().map(|item| item.id.to_string()).collect();
        hints.push(("Approve what is unused:", approve(&format!("--item {}", ids.join(" ")))));
    }
    if plan.len() > 1 || is_risky {
        hints.push(("Approve by id:", approve("--item ID...")));
    }
    for pin in pins {
        let id = if pin.is_risky() { "ID".into() } else { pin.id.to_string() };
        let label = if pin.is_group {
            "Give up the pin, with all that its item lists:"
        } else {
            "Give up the pin:"
        };
        hints.push((label, approve(&format!("--item {id}"))));
    }
    let width = hints.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    hints.into_iter().map(|(label, command)| format!("{label:width$}  {command}")).collect()
}

fn approvals(report: &Report) -> Vec<String> {
    let is_news = |approval: &&ApprovalReport| match approval.state {
        ApprovalState::Spent | ApprovalState::NotForThisHost => false,
        // Signed files pile up in git.
        ApprovalState::Expired => {
            !approval.file.starts_with(SIGNED_FOLDER) || report.staged.is_some()
        }
        ApprovalState::Waiting | ApprovalState::Rejected => true,
    };
    let unspent = report.approvals.iter().filter(is_news);
    let entries = unspent.map(|approval| {
        let state = match approval.state {
            ApprovalState::Rejected => red("rejected"),
            ApprovalState::Expired => yellow("expired"),
            _ => "waiting".into(),
        };
        vec![format!("  {}  {state}: {}", approval.file, approval.reason)]
    });
    section(bold("Approval files"), entries)
}

/// Those that no other part of the report shows.
fn alerts(report: &Report) -> Vec<String> {
    let unshown = report.alerts.iter().filter(|alert| match alert.kind {
        AlertKind::ApprovalPending
        | AlertKind::ApprovalRejected
        | AlertKind::PruneThreshold
        | AlertKind::Held => false,
        AlertKind::Drift if alert.topic.is_none() => report.staged.is_none(),
        _ => report.error.as_ref() != Some(&alert.message),
    });
    section(
        bold("Alerts"),
        unshown.map(|alert| vec![format!("  {}: {}", red(alert.kind), alert.message)]),
    )
}

fn confirmation(deadline: Timestamp, report: &Report, setup: &Setup) -> String {
    let left = roughly(deadline.duration_since(Timestamp::now()).as_secs().try_into().unwrap_or(0));
    yellow(match report.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Disabled) {
        true => format!(
            "An unconfirmed change has {left} left. After that, the tables come back without it."
        ),
        false => format!(
            "The approved change undoes itself in {left}, unless you run:  {}",
            setup.command("confirm")
        ),
    })
}

pub fn section(heading: String, entries: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let entries: Vec<_> = entries.collect();
    let hidden = entries.len().saturating_sub(at_most(MOST_LINES));
    let more = (hidden > 0).then(|| format!("  ... and {hidden} more"));
    let heading = (!entries.is_empty()).then_some(heading);
    heading
        .into_iter()
        .chain(entries.into_iter().take(at_most(MOST_LINES)).flatten())
        .chain(more)
        .collect()
}

fn name(line: &Line) -> &str {
    line.name.as_deref().unwrap_or(BY_HAND)
}

fn name_width<'a>(lines: impl Iterator<Item = &'a Line>) -> usize {
    lines.take(MOST_LINES).map(|line| name(line).chars().count()).max().unwrap_or(0).min(30)
}
