//! `reach`: who may connect, by the source alone.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;

use super::args::Labels;
use super::full;
use super::offline::source_and_config;
use super::output::{Failure, Output, bold, coloured};
use crate::agent::Setup;
use crate::fleet::reach::{Answer, Question, Reach, reach};
use crate::input::services_from_flags;
use crate::policy::{Account, Match, Verdict};
use crate::text::{listing, printable};

#[derive(Args)]
pub struct Flags {
    /// The folder that holds the YAML files; by default this one or, with a config, the host's source
    dir: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
    /// The client: a host of the inventory, or an address
    #[arg(long, value_name = "HOST")]
    from: Option<String>,
    /// The server, likewise
    #[arg(long, value_name = "HOST")]
    to: Option<String>,
    /// The client's port; by default any
    #[arg(long)]
    source_port: Option<String>,
    /// ipv4 or ipv6
    #[arg(long)]
    family: Option<String>,
    /// Who connects, on the client
    #[arg(long)]
    user: Option<Account>,
    #[command(flatten)]
    labels: Labels,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
struct Connection {
    /// The port that is connected to
    #[arg(long)]
    port: Option<String>,
    /// A name or a number; tcp where a port is given
    #[arg(long)]
    protocol: Option<String>,
    /// A service of the source, or a built-in one
    #[arg(long)]
    service: Option<String>,
}

pub fn run(setup: &Setup, flags: Flags, as_json: bool) -> Result<Output, Failure> {
    let Flags { dir, connection, from, to, source_port, family, user, labels } = flags;
    // On a host the working directory is rarely a source, and elsewhere there is no config.
    let here = (!setup.config.exists() && !setup.names_a_config()).then(|| PathBuf::from("."));
    let (source, config) = source_and_config(setup, dir.or(here).as_deref())?;
    let Connection { port, protocol, service } = connection;
    let pairs = [
        ("port", port),
        ("protocol", protocol),
        ("service", service),
        ("source_port", source_port),
        ("family", family),
    ];
    let pairs = Vec::from_iter(pairs.into_iter().filter_map(|(key, value)| Some((key, value?))));
    let Match { services, family, .. } = services_from_flags(&pairs, &source.services)?;
    let labels = labels.pairs.into_iter().collect();
    let question = Question { services, family, from, to, user, labels, now: Timestamp::now() };
    let answer = reach(&source, &question, &config.pins)?;
    // For a large fleet, the JSON takes longer than all the rest.
    if as_json {
        return Ok(Output::new(String::new(), &answer));
    }
    let text = text(&answer);
    Ok(Output::new(text.clone() + &full::after(&text), &()))
}

/// Hosts with the same answer stand together.
fn text(Answer { verdict, hosts }: &Answer) -> String {
    let mut groups = Vec::<(&Reach, Vec<String>)>::new();
    for host in hosts {
        let is_alike = |it: &Reach| {
            (it.direction, it.verdict, &it.reasons) == (host.direction, host.verdict, &host.reasons)
        };
        match groups.iter_mut().find(|(first, _)| is_alike(first)) {
            Some((_, names)) => names.push(host.name.clone()),
            None => groups.push((host, vec![host.name.clone()])),
        }
    }
    if verdict.is_none() {
        groups.sort_by_key(|(first, _)| first.senders.from.is_empty());
    }
    let mut text = verdict.map_or(String::new(), |it| bold(coloured(it, 0)) + "\n\n");
    for (first, mut names) in groups {
        // A client stands once for each server that has the address.
        names.dedup();
        let names = listing(names.iter().map(|name| printable(name, 1000)));
        text += &format!("{}: {} {}\n", bold(names), coloured(first.verdict, 0), first.direction);
        for reason in &first.reasons {
            let senders = listing(reason.senders.words.iter().map(|word| printable(word, 200)));
            let from = if senders.is_empty() { senders } else { format!("from {senders}, ") };
            text += &format!("  {from}by {}\n", printable(&reason.summary, 300));
        }
    }
    if hosts.iter().any(|host| host.verdict == Verdict::Unknown) {
        text += "\n`unknown` depends on the interface, the client's port, its user, IPsec, what a host name resolves to, or which of several ports is meant. Narrow the question with `--source-port`, `--user`, `--port` or `--protocol`. On the host, `fwagent explain` takes the rest.\n";
    }
    text
}
