//! The commands that take a match's keys as flags: `explain`, `allow` and `block`.

use clap::Args;

use super::host;
use super::output::{Failure, Output, bold, green, red, yellow};
use crate::agent::explain::Verdict;
use crate::agent::{Agent, Setup};
use crate::input::packet_from_flags;
use crate::plan::Request;
use crate::policy::Action;

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct MatchFlags {
    /// inbound (the default), outbound, forward or published
    #[arg(long)]
    direction: Vec<String>,
    /// A name or a number; tcp where a port is given
    #[arg(long)]
    protocol: Vec<String>,
    /// The port that is connected to
    #[arg(long)]
    port: Vec<String>,
    /// The client's port
    #[arg(long, value_name = "PORT")]
    source_port: Vec<String>,
    /// A built-in service, such as ssh or dns
    #[arg(long)]
    service: Vec<String>,
    /// The client's address
    #[arg(long, value_name = "ADDRESS")]
    from: Vec<String>,
    /// The server's address
    #[arg(long, value_name = "ADDRESS")]
    to: Vec<String>,
    /// Where the packet arrives or, if outbound, where it leaves
    #[arg(long, value_name = "NAME")]
    interface: Vec<String>,
    /// Where a forwarded packet leaves
    #[arg(long, value_name = "NAME")]
    out_interface: Vec<String>,
    /// A name, such as echo-request, or a number
    #[arg(long, value_name = "TYPE")]
    icmp_type: Vec<String>,
    /// ipv4 or ipv6
    #[arg(long)]
    family: Vec<String>,
}

#[derive(Args)]
pub struct Emergency {
    #[command(flatten)]
    flags: MatchFlags,
    /// Becomes the rule's comment, and is logged
    #[arg(long)]
    reason: Option<String>,
}

impl MatchFlags {
    fn pairs(self) -> Vec<(&'static str, String)> {
        let lists = [
            ("direction", self.direction),
            ("protocol", self.protocol),
            ("port", self.port),
            ("source_port", self.source_port),
            ("service", self.service),
            ("from", self.from),
            ("to", self.to),
            ("interface", self.interface),
            ("out_interface", self.out_interface),
            ("icmp_type", self.icmp_type),
            ("family", self.family),
        ];
        lists
            .into_iter()
            .flat_map(|(key, values)| values.into_iter().map(move |value| (key, value)))
            .collect()
    }
}

pub fn add_by_hand(
    setup: &Setup,
    action: Action,
    Emergency { flags, reason }: Emergency,
) -> Output {
    let flags = flags.pairs().into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    host::run(setup, Request::Emergency { action, flags, reason })
}

pub fn explain(setup: &Setup, flags: MatchFlags) -> Result<Output, Failure> {
    let packet = packet_from_flags(&flags.pairs())?;
    let explanation = Agent::open(setup)?.explain(&packet)?;
    let coloured = |verdict: Verdict, width: usize| {
        let word = format!("{:width$}", String::from(verdict));
        match verdict.0 {
            Some(Action::Allow) => green(word),
            Some(Action::Deny | Action::Reject) => red(word),
            None => yellow(word),
        }
    };
    let mut text = format!("{}: {}\n", bold(coloured(explanation.verdict, 0)), explanation.reason);
    if let Some((file, line)) = explanation.file.as_ref().zip(explanation.line) {
        let commit = explanation.commit.iter().map(|commit| format!(" in commit {commit:.7}"));
        text += &format!("  at {file}:{line}{}\n", String::from_iter(commit));
    }
    let places: Vec<_> =
        explanation.path.iter().map(|step| format!("{} {}", step.table, step.chain)).collect();
    let width = places.iter().map(String::len).max().unwrap_or(0);
    text += if places.is_empty() { "" } else { "\nIts way, in order\n" };
    text.extend(places.iter().zip(&explanation.path).map(|(place, step)| {
        format!("  {place:width$}  {}  {}\n", coloured(step.verdict, 7), step.by)
    }));
    Ok(Output::new(text, &explanation))
}
