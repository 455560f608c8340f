//! The lines under a staged item: what it does, and who would notice.

use jiff::Timestamp;

use super::effect;
use super::output::{red, since};
use crate::agent::evidence::{Evidence, Listener};
use crate::agent::report::ItemReport;
use crate::flows::{Counted, CountedFlow, Doubt, LEAST_WATCH};
use crate::plan::Kind;
use crate::text::{at_most, count, listing};
use crate::traffic::FlowKind;

pub fn lines(item: &ItemReport) -> Vec<String> {
    let mut lines = Vec::new();
    let Some(evidence) = &item.evidence else {
        return Vec::from_iter(item.is_described.then(|| effect::of_item(item)));
    };
    if let Some(ssh) =
        evidence.listeners.iter().find(|listener| listener.ssh).filter(|_| item.may_close())
    {
        lines.push(red(format!(
            "CUTS SSH: {} has no pin. Add it to `reconcile.protect` first.",
            listener(ssh)
        )));
    }
    if item.kind != Kind::Add {
        lines.push(
            [Some(usage(item, evidence)), origin(item, evidence)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        );
    }
    lines.push(effect::of_item(item));
    lines.extend(evidence.would_drop.as_ref().and_then(would_drop));
    if !evidence.listeners.is_empty() {
        let mut listeners: Vec<_> = evidence.listeners.iter().map(listener).collect();
        listeners.dedup();
        lines.push(format!("Listening: {}.", listing(listeners.into_iter())));
    }
    if !evidence.accepted_elsewhere.is_empty() {
        lines.push(format!(
            "Overrides these accepts: {}.",
            listing(evidence.accepted_elsewhere.iter().cloned())
        ));
    }
    if evidence.connections.is_some_and(|open| open > 0) && item.may_close() {
        lines.push(
            "Open connections live on after this, unless it is approved with --cut-connections."
                .into(),
        );
    }
    lines
}

/// The first few connections, each service with its peers.
fn would_drop(counted: &Counted) -> Option<String> {
    const SERVICES: usize = 6;
    const PEERS: usize = 4;
    let mut services: Vec<(String, Vec<&CountedFlow>)> = Vec::new();
    for flow in counted.flows.iter().filter(|flow| flow.kind == FlowKind::Connection) {
        let port = flow.port.map_or(String::new(), |port| format!(" {port}"));
        let service = format!("{}{port}", flow.protocol.as_deref().unwrap_or("unlisted services"));
        match services.iter_mut().find(|(known, _)| *known == service) {
            Some((_, flows)) => flows.push(flow),
            None => services.push((service, vec![flow])),
        }
    }
    let (mut parts, mut shown) = (Vec::new(), counted.probes + counted.invalid);
    for (service, flows) in services.iter().take(at_most(SERVICES)) {
        let flows = &flows[..flows.len().min(at_most(PEERS))];
        let peer =
            |flow: &&CountedFlow| flow.peer.map_or("unlisted peers".into(), |it| it.to_string());
        let packets: u64 = flows.iter().map(|flow| flow.packets).sum();
        parts.push(format!(
            "{service} ({packets}) with {}",
            Vec::from_iter(flows.iter().map(peer)).join(", ")
        ));
        shown += packets;
    }
    let rest = [
        (counted.packets - shown, if parts.is_empty() { "packet" } else { "more packet" }, ""),
        (counted.probes, "probe", " of ports where nothing listens"),
        (counted.invalid, "invalid packet", ""),
    ];
    let rest = Vec::from_iter(rest.into_iter().filter(|(packets, ..)| *packets > 0));
    parts.extend(rest.iter().map(|(packets, noun, end)| count(*packets as usize, noun) + end));
    let see = if rest.is_empty() { "" } else { " `fwagent flows --full` lists them." };
    (!parts.is_empty()).then(|| format!("Would have dropped: {}.{see}", parts.join("; ")))
}

fn usage(item: &ItemReport, evidence: &Evidence) -> String {
    let open = evidence.connections.filter(|open| *open > 0).map(|open| {
        format!(
            "{} with {}",
            count(open, "open connection"),
            listing(evidence.peers.iter().map(|peer| peer.address.to_string()))
        )
    });
    let matched = evidence.packets.zip(evidence.last_used).map(|(packets, last)| {
        format!("{}, the last {} ago", count(packets as usize, "packet"), since(last))
    });
    let watched = evidence.watched_since.map_or("now".into(), since);
    let counted = evidence.would_drop.as_ref().and_then(|counted| {
        let (packets, last) =
            (count(counted.packets as usize, "packet"), since(counted.last_seen?));
        Some(format!("it would have dropped {packets}, the last {last} ago"))
    });
    let has_ports = |closes: &String| {
        closes.starts_with("inbound") && (closes.contains("tcp") || closes.contains("udp"))
    };
    let is_inbound = item.closes.as_ref().is_some_and(has_ports) && !item.besides.is_diverted;
    let unheard =
        if is_inbound && evidence.listeners.is_empty() { "; nothing listens there" } else { "" };

    match (evidence.in_use, evidence.packets) {
        (Some(true), _) => {
            let signs = Vec::from_iter(open.into_iter().chain(counted.or(matched)));
            format!("{} {}.", red("IN USE:"), signs.join("; "))
        }
        (Some(false), Some(_)) if evidence.last_used.is_none() => {
            format!("Unused for {watched}{unheard}.")
        }
        (Some(false), _) => {
            let whole = matched.map_or(String::new(), |it| format!(" The rule has seen {it}."));
            format!(
                "Unused: in a day or more of watching it would have dropped nothing{unheard}.{whole}"
            )
        }
        (None, _) => {
            let has_had_a_day = evidence.watched_since.is_some_and(|it| {
                Timestamp::now().duration_since(it).unsigned_abs() >= LEAST_WATCH
            });
            let why = match evidence.unknown_because {
                Some(Doubt::TooSoon) if has_had_a_day => {
                    "its own traffic has been watched for less than the day that it takes to tell"
                        .into()
                }
                Some(Doubt::TooSoon) => format!(
                    "nothing seen in {watched}, which is less than the day that it takes to tell"
                ),
                Some(Doubt::UnclearFlows) => "flows were seen that it may or may not stop".into(),
                Some(Doubt::EstablishedPackets) => {
                    "it stops packets of open connections, which are not recorded".into()
                }
                Some(Doubt::OtherItem) => "another item may be taking its packets".into(),
                Some(Doubt::NoConntrack) => "the open connections could not be read".into(),
                Some(Doubt::NotWatched) | None => "nothing is counting its packets".into(),
            };
            let whole =
                matched.map_or(String::new(), |it| format!("; the whole rule has seen {it}"));
            format!("Use unknown: {why}{whole}{unheard}.")
        }
    }
}

fn origin(item: &ItemReport, evidence: &Evidence) -> Option<String> {
    match (evidence.added, &evidence.added_by) {
        (Some(time), Some(by)) => Some(format!("Added {} ago by {by}.", since(time))),
        (Some(time), None) => Some(format!("First seen {} ago.", since(time))),
        (None, _) => effect::cause(item.kind, &evidence.blame),
    }
}

fn listener(listener: &Listener) -> String {
    let owner = listener
        .process
        .as_ref()
        .zip(listener.pid)
        .map_or(String::new(), |(name, pid)| format!(" ({name}, pid {pid})"));
    format!("{} {}{owner}", listener.protocol, listener.port)
}
