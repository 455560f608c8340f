//! `snapshots` and `log`.

use super::output::{Failure, Output, bold, green, red, yellow};
use crate::agent::Setup;
use crate::plan::Line;
use crate::plan::records::Entry;
use crate::store::Store;

pub fn snapshots(setup: &Setup) -> Result<Output, Failure> {
    let store = Store::new(&setup.paths());
    store.check_readable()?;
    let (mut snapshots, mut warnings) = (Vec::new(), Vec::new());
    for found in store.snapshots.list() {
        match found {
            Ok(snapshot) => snapshots.push(snapshot),
            Err(error) => warnings.push(error.to_string()),
        }
    }
    let rows = snapshots.iter().map(|snapshot| {
        format!(
            "{:>5}  {:.0}  {:7.7}  {}\n",
            snapshot.id,
            snapshot.time,
            snapshot.commit.as_deref().unwrap_or("-"),
            snapshot.reason
        )
    });
    let text = match snapshots.is_empty() {
        true => "There are no snapshots yet.\n".into(),
        false => {
            bold(format!("{:>5}  {:20}  {:7}  TAKEN", "ID", "TIME", "COMMIT"))
                + "\n"
                + &rows.collect::<String>()
        }
    };
    Ok(Output { warnings, ..Output::new(text, &snapshots) })
}

pub fn log(setup: &Setup, last: Option<usize>) -> Result<Output, Failure> {
    let entries = Store::new(&setup.paths()).audit.entries()?;
    let entries = &entries[entries.len().saturating_sub(last.unwrap_or(usize::MAX))..];
    let text = if entries.is_empty() {
        "Nothing has been logged yet.\n".into()
    } else {
        entries.iter().map(entry).collect()
    };
    Ok(Output::new(text, &entries))
}

fn entry(entry: &Entry) -> String {
    let snapshot = entry.snapshot.as_ref().map_or(String::new(), |id| format!(" (snapshot {id})"));
    let mut text = format!(
        "{:.0}  {} by {}: {}{snapshot}\n",
        entry.time,
        bold(&entry.event),
        entry.by,
        entry.message
    );
    for (mark, lines) in
        [(green("+"), &entry.added), (red("-"), &entry.removed), (yellow("?"), &entry.staged)]
    {
        let line = |line: &Line| {
            format!(
                "    {mark} {}  {}\n",
                line.name.as_deref().unwrap_or("(added by hand)"),
                line.summary
            )
        };
        text.extend(lines.iter().map(line));
    }
    for approval in &entry.approvals {
        let reason = approval
            .reason
            .as_ref()
            .map_or(String::new(), |reason| format!(": {}", reason.escape_debug()));
        let approver = approval.approver.as_deref().unwrap_or("an unnamed approver").escape_debug();
        text += &format!("    approved by {approver} in {}{reason}\n", approval.file);
    }
    text
}
