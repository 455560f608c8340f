//! `explain`: what happens to one packet, and since when.

use super::full;
use super::output::{Failure, Output, bold, coloured, since};
use super::packet::MatchFlags;
use crate::agent::explain::{Explanation, NearestRule, flag};
use crate::agent::last_allowed::{Cause, Change, LastAllowed, Past};
use crate::agent::{Agent, Setup};
use crate::input::packet_from_flags;
use crate::kernel::sockets;
use crate::plan::infer_direction;
use crate::policy::{HostName, Verdict};
use crate::text::{count, listing, printable};
use crate::traffic::Direction;

/// The most characters that are shown of a text from the log.
const LONGEST_TEXT: usize = 300;

pub fn run(setup: &Setup, flags: MatchFlags) -> Result<Output, Failure> {
    let mut pairs = flags.pairs();
    let value = |key| pairs.iter().find(|pair| pair.0 == key).map(|pair| pair.1.trim());
    let [from, to] = ["from", "to"].map(|key| value(key)?.parse().ok());
    let by_name = value("to").filter(|name| to.is_none() && name.parse::<HostName>().is_ok());
    let by_name = by_name.filter(|_| value("from").is_none());
    let inferred = by_name
        .map(|name| (Direction::Outbound, format!("{name} is taken for another host")))
        .or_else(|| infer_direction(from, to, &sockets::networks()))
        .filter(|_| ["direction", "user", "group"].iter().all(|key| value(key).is_none()));
    pairs.extend(inferred.iter().map(|(direction, _)| ("direction", direction.to_string())));

    let explanation = Agent::open(setup)?.explain(&packet_from_flags(&pairs)?)?;
    let explanation = Explanation { inferred_because: inferred.map(|(_, why)| why), ..explanation };
    let mut text = verdict(&explanation);
    let why = explanation.nearest.iter().map(nearest).chain(explanation.past.iter().map(past));
    text.extend(why.map(|lines| format!("\n{lines}")));
    text += &way(&explanation);
    text += &full::after(&text);
    Ok(Output::new(text, &explanation))
}

fn verdict(explanation: &Explanation) -> String {
    let mut text = format!("{}: {}\n", bold(coloured(explanation.verdict, 0)), explanation.reason);
    if let Some((file, line)) = explanation.file.as_ref().zip(explanation.line) {
        let commit = explanation.commit.iter().map(|commit| format!(" in commit {commit:.7}"));
        text += &format!("  at {file}:{line}{}\n", String::from_iter(commit));
    }
    for rewrite in &explanation.nat {
        text += &format!("  {}, by {}\n", rewrite.result, rewrite.by);
    }
    let arrives = if explanation.verdict == Verdict::Allow { "arrives" } else { "would arrive" };
    text.extend(explanation.arrives.iter().map(|arrival| format!("  so it {arrives} {arrival}\n")));
    for (address, names) in &explanation.names {
        let names = listing(names.iter().map(HostName::to_string));
        text += &format!("  {address} is an address of {names}\n");
    }
    if let Some(why) = &explanation.inferred_because {
        let direction = explanation.direction;
        text += &format!("  taken as {direction}, because {why}; --direction overrides that\n");
    }
    text
}

fn nearest(rule: &NearestRule) -> String {
    let place = rule.file.as_ref().zip(rule.line).map(|(file, line)| format!(" at {file}:{line}"));
    let flags = Vec::from_iter(rule.differs_in.iter().map(|key| flag(key)));
    let difference = match flags.is_empty() {
        true => "It fits, but is overruled.".into(),
        false => format!("It differs in {}.", flags.join(" and ")),
    };
    let name = rule.rule.as_deref().unwrap_or("added by hand");
    format!(
        "Nearest rule: {name} ({}){}\n  {difference}\n",
        rule.summary,
        place.unwrap_or_default()
    )
}

fn past(past: &Past) -> String {
    let unread = match past.unreadable {
        0 => String::new(),
        number => format!("  {} cannot be read.\n", count(number, "snapshot")),
    };
    match &past.last_allowed {
        Some(last) => closure(last) + &unread,
        None => format!("No kept snapshot allowed it ({} checked).\n{unread}", past.snapshots),
    }
}

fn closure(last: &LastAllowed) -> String {
    let change = change(&last.change);
    let mut text = match last.closed_by {
        Cause::Change => format!("Closed {change}"),
        Cause::HandEdit => format!("Closed by a hand edit, some time after the change {change}"),
        Cause::Unknown => {
            format!("Closed by this change, or by a later one that left no snapshot: {change}")
        }
    };
    let what = if last.in_part { "some of it" } else { "it" };
    text += &format!("  Snapshot {} still allowed {what}.", last.snapshot);
    let Some(command) = &last.rollback else {
        return text + " No rollback would open it, because another table refuses it too.\n";
    };
    let later = usize::try_from(last.later_changes).unwrap_or(usize::MAX);
    let later =
        if later > 0 { format!(" and {}", count(later, "later one")) } else { String::new() };
    let hand_edits = if last.drops_hand_edits { ", drops every hand edit since" } else { "" };
    text + &format!(
        " Going back undoes all of that change{later}{hand_edits}, and holds the host.\n  Go back:  {command}\n"
    )
}

/// When and by whom, and a line for each approval.
fn change(Change { time, message, event, by, commit, approvals }: &Change) -> String {
    let shown = |text: &String| printable(text, LONGEST_TEXT);
    let who =
        event.as_ref().zip(by.as_ref()).map(|(event, by)| format!(", {event} by {}", shown(by)));
    let commit = commit.as_ref().map(|commit| format!(", with the source at {commit:.7}"));
    let (who, commit) = (who.unwrap_or_default(), commit.unwrap_or_default());
    let mut text = format!("{} ago ({time:.0}){who}{commit}: {}\n", since(*time), shown(message));
    for approval in approvals {
        let by =
            approval.approver.as_ref().map_or(String::new(), |it| format!(" by {}", shown(it)));
        let reason =
            approval.reason.as_ref().map_or(String::new(), |it| format!(": {}", shown(it)));
        text += &format!("  Approved{by} in {}{reason}\n", shown(&approval.file));
    }
    text
}

fn way(Explanation { path, .. }: &Explanation) -> String {
    let places = Vec::from_iter(path.iter().map(|step| format!("{} {}", step.table, step.chain)));
    let width = places.iter().map(String::len).max().unwrap_or(0);
    let steps = places.iter().zip(path).map(|(place, step)| {
        format!("  {place:width$}  {}  {}\n", coloured(step.verdict, 7), step.by)
    });
    let heading = (!path.is_empty()).then(|| "\nIts way, in order\n".to_owned());
    heading.into_iter().chain(steps).collect()
}
