//! A match's keys as flags, and the commands `allow` and `block`.

use std::time::Duration;

use clap::Args;

use super::host;
use super::output::Output;
use crate::agent::Setup;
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
    /// The client's address, or its host name
    #[arg(long, value_name = "ADDRESS")]
    from: Vec<String>,
    /// The server's address, or its host name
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
    /// Who sends it, by name or id; implies outbound
    #[arg(long)]
    user: Vec<String>,
    /// The sender's group, likewise
    #[arg(long)]
    group: Vec<String>,
    /// Whether it has come out of IPsec or, if outbound, goes into it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    ipsec: Option<String>,
}

#[derive(Args)]
pub struct Emergency {
    #[command(flatten)]
    flags: MatchFlags,
    /// Becomes the rule's comment, and is logged
    #[arg(long)]
    reason: Option<String>,
    /// End the rule after this long, such as 2h
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    lasts: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 366 * 86400);
    let time = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    let time = time.filter(|time| (Duration::from_secs(1)..=TEN_YEARS).contains(time));
    time.ok_or("give a number and a unit, from 1s to ten years, such as 30m or 2h")
}

impl MatchFlags {
    pub fn pairs(self) -> Vec<(&'static str, String)> {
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
            ("user", self.user),
            ("group", self.group),
            ("ipsec", self.ipsec.into_iter().collect()),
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
    Emergency { flags, reason, lasts }: Emergency,
) -> Output {
    let lasts =
        lasts.map(|it| (Request::DURATION_FLAG, humantime::format_duration(it).to_string()));
    let flags = flags
        .pairs()
        .into_iter()
        .chain(lasts)
        .map(|(key, value)| (key.to_owned(), value))
        .collect();
    host::run(setup, Request::Emergency { action, flags, reason })
}
