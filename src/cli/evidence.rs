//! The lines under a staged item: what it does, and who would notice.

use super::output::{red, since};
use crate::agent::evidence::{Evidence, Listener};
use crate::agent::report::ItemReport;
use crate::plan::Kind;
use crate::text::{count, listing};

pub fn lines(item: &ItemReport) -> Vec<String> {
    let mut lines = Vec::new();
    let Some(evidence) = &item.evidence else {
        return Vec::from_iter(item.is_described.then(|| effect(item)));
    };
    if let Some(ssh) =
        evidence.listeners.iter().find(|listener| listener.ssh).filter(|_| item.closes.is_some())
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
    lines.push(effect(item));
    if let Some(counted) = evidence.would_drop.as_ref().filter(|counted| counted.packets > 0) {
        let services = counted.services.iter().map(|service| {
            format!(
                "{}{} ({})",
                service.protocol,
                service.port.map_or(String::new(), |port| format!(" {port}")),
                service.packets
            )
        });
        let peers = counted.peers.iter().map(|peer| format!("{} ({})", peer.address, peer.packets));
        lines.push(format!("Would have dropped: {}; peers {}.", listing(services), listing(peers)));
    }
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
    if evidence.connections.is_some_and(|open| open > 0) && item.closes.is_some() {
        lines.push(
            "Open connections live on after this, unless it is approved with --cut-connections."
                .into(),
        );
    }
    lines
}

pub fn effect(item: &ItemReport) -> String {
    match (&item.closes, &item.opens) {
        (Some(closes), Some(opens)) => format!("Closes {closes}. Opens {opens}."),
        (Some(closes), None) => format!("Closes {closes}."),
        (None, Some(opens)) => format!("Opens {opens}."),
        (None, None) => "Changes no verdict: another rule or the default covers it.".into(),
    }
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
    let counted = evidence.would_drop.as_ref().filter(|counted| counted.packets > 0);
    let counted = counted.map(|counted| {
        format!(
            "{} in {watched} would have been dropped",
            count(counted.packets as usize, "packet")
        )
    });
    let is_inbound = item.closes.as_ref().is_some_and(|closes| closes.starts_with("inbound"));
    let unheard =
        if is_inbound && evidence.listeners.is_empty() { "; nothing listens there" } else { "" };

    match evidence.in_use {
        Some(true) => format!(
            "{} {}.",
            red("IN USE:"),
            [open, matched, counted].into_iter().flatten().collect::<Vec<_>>().join("; ")
        ),
        Some(false) if item.kind == Kind::Restrict => {
            format!("Nothing would have been dropped in the last {watched}{unheard}.")
        }
        Some(false) => {
            format!("Unused for {}{unheard}.", evidence.last_used.map_or(watched, since))
        }
        None => {
            let why = match (matched, item.kind) {
                (Some(matched), _) => format!("the whole rule has seen {matched}"),
                (None, Kind::Restrict) => "nothing has been counted yet".into(),
                _ => "nothing counts its packets".into(),
            };
            format!(
                "Use unknown: {why}{}{unheard}.",
                if evidence.connections == Some(0) { "; no open connection" } else { "" }
            )
        }
    }
}

fn origin(item: &ItemReport, evidence: &Evidence) -> Option<String> {
    match (evidence.added, &evidence.added_by, &evidence.commit) {
        (Some(time), Some(by), _) => Some(format!("Added {} ago by {by}.", since(time))),
        (Some(time), None, _) => Some(format!("First seen {} ago.", since(time))),
        (.., Some(commit)) => Some(format!(
            "{} {commit:.7}.",
            if item.kind == Kind::Remove { "Removed in" } else { "Asked for in" }
        )),
        _ => None,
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
