//! `rules`: what is live, with its use and origin.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use serde::Serialize;

use super::output::{Failure, Output, bold, since};
use super::packet::MatchFlags;
use crate::agent::rules::Row;
use crate::agent::{Agent, Setup};
use crate::plan::listing::Origin;
use crate::policy::Action;
use crate::text::{count, listing};

/// A longer cell pushes the rest of its own row aside, and widens no other.
const WIDEST_COLUMN: usize = 40;

#[derive(Args)]
#[command(mut_group("MatchFlags", |flags| flags.required(false)))]
pub struct Rules {
    /// Only the rules that have been watched for this long, and matched no packet in that time
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    unused: Option<Duration>,
    /// List the rules of this snapshot instead
    #[arg(long, value_name = "ID", conflicts_with = "unused")]
    snapshot: Option<String>,
    #[command(flatten, next_help_heading = "Only the rules that can match")]
    flags: MatchFlags,
}

#[derive(Serialize)]
struct Json<'a> {
    name: Option<&'a str>,
    kind: Origin,
    action: Option<Action>,
    direction: Option<String>,
    summary: &'a str,
    packets: Option<u64>,
    last_used: Option<Timestamp>,
    file: Option<&'a str>,
    line: Option<usize>,
    expires: Option<Timestamp>,
    /// Each host name, user and group, with its addresses or its id.
    resolved: BTreeMap<String, &'a [String]>,
}

pub fn run(setup: &Setup, Rules { unused, snapshot, flags }: Rules) -> Result<Output, Failure> {
    let mut found = Agent::open(setup)?.rules(snapshot.as_deref(), &flags.pairs())?;
    let mut nothing = "No rule matches.".to_owned();
    if let Some(period) = unused {
        let is_idle = |row: &Row| row.used?.is_idle_for(period, found.now);
        let period = humantime::format_duration(period);
        // A default cannot be taken out, so its use decides nothing.
        found.rows.retain(|row| row.rule.origin != Origin::Default);
        let unjudged = Vec::from_iter(found.rows.iter().filter(|row| is_idle(row).is_none()));
        if !unjudged.is_empty() {
            let uncounted = unjudged.iter().filter(|row| row.used.is_none()).count();
            found.warnings.push(format!(
                "{} could not be judged: {} watched for less than {period}, {uncounted} with no counter that is watched",
                count(unjudged.len(), "rule"),
                unjudged.len() - uncounted,
            ));
        }
        found.rows.retain(|row| is_idle(row) == Some(true));
        nothing = format!("No rule is known to have been unused for {period}.");
    }
    let text = match snapshot {
        None if !found.rows.is_empty() => table(&found.rows) + &resolved(&found.rows),
        _ if !found.rows.is_empty() => table(&found.rows),
        _ if found.has_table => nothing + "\n",
        Some(id) => format!("Snapshot {id} is of a host with no rules of fwagent.\n"),
        None => "No rules of fwagent are live; `fwagent status` says why.\n".into(),
    };
    let json = Vec::from_iter(found.rows.iter().map(json));
    Ok(Output { warnings: found.warnings.clone(), ..Output::new(text, &json) })
}

fn json(Row { rule, packets, used, place, .. }: &Row) -> Json<'_> {
    let directions = Vec::from_iter(rule.directions.iter().map(ToString::to_string));
    Json {
        name: rule.name.as_deref(),
        kind: rule.origin,
        action: rule.action,
        direction: (!directions.is_empty()).then(|| directions.join(",")),
        summary: &rule.summary,
        packets: *packets,
        last_used: used.and_then(|used| used.last_used),
        file: place.as_ref().map(|place| &*place.file),
        line: place.as_ref().map(|place| place.line),
        expires: rule.expires,
        resolved: rule
            .resolved
            .iter()
            .map(|(it, members)| (it.to_string(), &members[..]))
            .collect(),
    }
}

fn table(rows: &[Row]) -> String {
    let heading = ["NAME", "PACKETS", "LAST USED", "ORIGIN", "RULE"].map(String::from);
    let rows = Vec::from_iter(rows.iter().map(cells));
    let [name, packets, used, origin] = std::array::from_fn(|column| {
        let widths = rows.iter().chain([&heading]).map(|row| row[column].chars().count());
        widths.filter(|width| *width <= WIDEST_COLUMN).max().unwrap_or(0)
    });
    let line = |[a, b, c, d, summary]: &[String; 5]| {
        format!("{a:name$}  {b:>packets$}  {c:used$}  {d:origin$}  {summary}")
    };
    let lines = std::iter::once(bold(line(&heading))).chain(rows.iter().map(line));
    lines.map(|line| line + "\n").collect()
}

/// What the names, users and groups of `rows` stand for in the kernel.
fn resolved(rows: &[Row]) -> String {
    let all = BTreeMap::from_iter(rows.iter().flat_map(|row| &row.rule.resolved));
    let lines = String::from_iter(all.into_iter().map(|(subject, members)| match &members[..] {
        [] => format!("{subject} matches nothing\n"),
        members => format!("{subject} is {}\n", listing(members.iter().cloned())),
    }));
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

fn cells(Row { rule, packets, used, is_newly_used, place }: &Row) -> [String; 5] {
    let last_used = used.map_or("unknown".into(), |used| match used.last_used {
        Some(_) if *is_newly_used => "since the last pass".into(),
        Some(time) => format!("{} ago", since(time)),
        None => format!("not in {}", since(used.since)),
    });
    let origin = match rule.origin {
        Origin::Rule | Origin::Nat => place.as_ref().map_or("source".into(), ToString::to_string),
        Origin::Default => "default".into(),
        Origin::Pin => "pin".into(),
        Origin::Hand => "by hand".into(),
        Origin::Emergency if rule.action == Some(Action::Allow) => "fwagent allow".into(),
        Origin::Emergency => "fwagent block".into(),
    };
    let name = rule.name.clone().unwrap_or("-".into());
    let packets = packets.map_or("-".into(), |packets| packets.to_string());
    [name, packets, last_used, origin, rule.summary.clone()]
}
