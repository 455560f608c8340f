//! `flows` and `learn`.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;

use super::full;
use super::output::{Failure, Output, dim, red, since, warn, yellow};
use super::packet::MatchFlags;
use crate::agent::owners::Owners;
use crate::agent::survey::Survey;
use crate::agent::{Agent, Setup, lookup};
use crate::flows::{Entry, Fit, Listing, Region, Row, Verdict};
use crate::text::{at_most, count, listing, printable};
use crate::traffic::{Direction, Flow, FlowKind};

/// How often `--follow` reads the recorder.
const FOLLOW_PAUSE: Duration = Duration::from_millis(200);
/// The most connections in one listing, without `--full`.
const MOST_CONNECTIONS: usize = 60;
/// More probes than this, or more invalid flows, are summed up in one line.
const MOST_STRAYS: usize = 10;

#[derive(Args)]
pub struct Flows {
    /// Keep printing flows as they come; with --json, one object to a line
    #[arg(long, short)]
    follow: bool,
    /// Forget every flow, and so also the evidence for what waits
    #[arg(long, conflicts_with_all = ["follow", "since", "MatchFlags"])]
    reset: bool,
    /// Only save what the kernel has noted, as before a reboot
    #[arg(long, conflicts_with_all = ["follow", "since", "MatchFlags"])]
    save: bool,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Args)]
#[command(mut_group("MatchFlags", |flags| flags.required(false)))]
pub struct Choice {
    /// Only flows whose last packet came in this time, such as 1h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    #[command(flatten, next_help_heading = "Only the flows that match")]
    matches: MatchFlags,
}

/// A [`Choice`], ready to be applied.
struct Filter {
    since: Option<Timestamp>,
    region: Option<Region>,
}

impl Filter {
    fn new(survey: &Survey, Choice { since, matches }: Choice) -> Result<Self, Failure> {
        let since = since.and_then(|ago| Timestamp::now().checked_sub(ago).ok());
        let mut flags = matches.pairs();
        if flags.is_empty() {
            return Ok(Self { since, region: None });
        }
        // A rule is inbound and TCP unless it says otherwise. A filter should hide nothing unasked.
        let has = |keys: &[&str]| flags.iter().any(|(key, _)| keys.contains(key));
        let directions = match (has(&["out_interface"]), has(&["user", "group"])) {
            (true, _) => "forward",
            (_, true) => "outbound",
            _ => "inbound,outbound,forward,published",
        };
        let unstated = [
            (!has(&["direction"])).then_some(("direction", directions)),
            (has(&["port"]) && !has(&["protocol", "service"])).then_some(("protocol", "tcp,udp")),
        ];
        flags.extend(unstated.into_iter().flatten().map(|(key, value)| (key, value.into())));
        Ok(Self { since, region: Some(survey.region(&flags)?) })
    }

    fn keep(&self, mut rows: Vec<Row>) -> Vec<Row> {
        rows.retain(|row| {
            let as_connection = || Flow { kind: FlowKind::Connection, ..row.flow.clone() };
            Some(row.count.last_seen) >= self.since
                && self
                    .region
                    .as_ref()
                    .is_none_or(|region| region.fit(&as_connection()) != Fit::Outside)
        });
        rows
    }

    fn listing(&self, survey: &Survey, rows: &[Row]) -> Listing {
        let owners = (!rows.is_empty()).then(Owners::new);
        let since = survey.since().map(|began| began.max(self.since.unwrap_or(began)));
        Listing::new(rows, since, |flow| owners.as_ref()?.of(flow)?)
            .with_names(&survey.names)
            .with_users(lookup::user_name)
    }
}

pub fn flows(setup: &Setup, args: Flows, as_json: bool) -> Result<Output, Failure> {
    let mut agent = Agent::open(setup)?;
    if args.reset || args.save {
        agent.save_flows(args.reset)?;
        let note = if args.reset { "The recorded flows are forgotten.\n" } else { "" };
        let since = args.reset.then(Timestamp::now);
        return Ok(Output::new(note.into(), &Listing::new(&[], since, |_| None)));
    }
    let survey = agent.survey()?;
    let filter = Filter::new(&survey, args.choice)?;
    if args.follow {
        return follow(&mut agent, survey, &filter, as_json);
    }
    let listing = filter.listing(&survey, &filter.keep(survey.rows()));
    let text = match (listing.flows.is_empty(), listing.since) {
        (false, _) => lines(&listing),
        (true, Some(start)) => format!("No flow was dropped, or would be, in the last {}.\n", since(start)),
        (true, None) => "No flows are on record: recording starts with the first sync that has something to drop.\n".into(),
    };
    Ok(Output { warnings: survey.warnings, ..Output::new(text, &listing) })
}

/// Shows each flow, and again whenever it has had more packets, until nobody reads them any more.
fn follow(
    agent: &mut Agent,
    mut survey: Survey,
    filter: &Filter,
    as_json: bool,
) -> Result<Output, Failure> {
    crate::progress::hide();
    warn(&survey.warnings);
    let show = |listing: &Listing| {
        let objects = listing.flows.iter().filter_map(|flow| serde_json::to_string(flow).ok());
        let text = if as_json { objects.map(|line| line + "\n").collect() } else { lines(listing) };
        let mut out = anstream::stdout().lock();
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
    };
    let mut rows = filter.keep(survey.rows());
    while show(&filter.listing(&survey, &rows)) {
        rows.clear();
        while rows.is_empty() {
            std::thread::sleep(FOLLOW_PAUSE);
            rows = filter.keep(agent.follow(&mut survey)?);
        }
    }
    Ok(Output::default())
}

pub fn learn(setup: &Setup, choice: Choice) -> Result<Output, Failure> {
    let mut agent = Agent::open(setup)?;
    let survey = agent.survey()?;
    let lesson = agent.learn(&survey, &Filter::new(&survey, choice)?.keep(survey.rows()))?;
    let mut warnings = survey.warnings.clone();
    warnings.extend(lesson.left_out.iter().map(|omission| {
        format!("left out {}, because {}", count(omission.flows, "flow"), omission.reason)
    }));
    warnings.extend((lesson.rules == 0).then(|| "there is no flow to allow".into()));
    Ok(Output { warnings, ..Output::new(lesson.source.clone(), &lesson) })
}

fn lines(listing: &Listing) -> String {
    let (mut shown, mut sums) = (Vec::new(), Vec::new());
    for kind in [FlowKind::Connection, FlowKind::Probe, FlowKind::Invalid] {
        let mut flows = Vec::from_iter(listing.flows.iter().filter(|flow| flow.kind == kind));
        let most = match kind {
            FlowKind::Connection => MOST_CONNECTIONS.min(flows.len()),
            _ if flows.len() > MOST_STRAYS => 0,
            _ => flows.len(),
        };
        if flows.len() > at_most(most) {
            sums.push(format!("and {}\n", sum(kind, &flows.split_off(most))));
        }
        shown.extend(flows.into_iter().map(columns));
    }
    let width = |at: usize| shown.iter().map(|(_, row)| row[at].chars().count()).max().unwrap_or(0);
    let [way, service, peer, packets, age] = [0, 1, 2, 3, 4].map(width);
    let rows = shown.iter().map(|(verdict, [a, b, c, d, e, why])| {
        let verdict = match verdict {
            Verdict::Dropped => red("dropped   "),
            Verdict::WouldDrop => yellow("would drop"),
        };
        format!(
            "{verdict}  {a:way$}  {b:service$}  {c:peer$}  {d:>packets$}  {e:>age$}  {}\n",
            dim(why)
        )
    });
    let overflow = listing.overflow.then(|| {
        yellow("The record overflowed: some packets are counted without their peer or their port.")
            + "\n"
    });
    let offer = (!sums.is_empty()).then(|| full::offer() + "\n");
    rows.chain(sums).chain(overflow).chain(offer).collect()
}

fn columns(entry: &Entry) -> (Verdict, [String; 6]) {
    let named = |address: Option<IpAddr>, name: &Option<String>| {
        let name = name.iter().map(|name| format!(" ({})", printable(name, 200)));
        Some(format!("{}{}", address?, String::from_iter(name)))
    };
    let looked_up = Some(listing(entry.peer_dns.iter().cloned())).filter(|it| !it.is_empty());
    let peer = named(entry.peer, &entry.peer_name.clone().or(looked_up))
        .unwrap_or("unlisted peers".into());
    let peer = match (entry.direction, named(entry.to, &entry.to_name)) {
        (Direction::Outbound, _) => format!("to {peer}"),
        (_, Some(server)) => format!("from {peer} to {server}"),
        (_, None) => format!("from {peer}"),
    };
    let remark = match (entry.kind, &entry.process, entry.direction) {
        (FlowKind::Probe, ..) => "; nothing listens".into(),
        (FlowKind::Invalid, ..) => "; invalid packets".into(),
        (_, Some(process), Direction::Inbound) => format!("; {process} listens"),
        (_, Some(process), _) => format!("; {process}"),
        (_, None, _) => String::new(),
    };
    let user =
        String::from_iter(entry.user.iter().map(|it| format!("; user {}", printable(it, 64))));
    let (age, why) =
        (format!("{} ago", since(entry.last_seen)), format!("{}{remark}{user}", entry.rule));
    (
        entry.verdict,
        [
            entry.direction.to_string(),
            entry.service.clone(),
            peer,
            entry.packets.to_string(),
            age,
            why,
        ],
    )
}

fn sum(kind: FlowKind, flows: &[&Entry]) -> String {
    let packets = flows.iter().map(|flow| flow.packets as usize).sum();
    let peers = BTreeSet::from_iter(flows.iter().map(|flow| flow.peer));
    let at_least = if peers.contains(&None) { "more than " } else { "" };
    let peers = format!("{at_least}{}", count(peers.iter().flatten().count(), "peer"));
    match kind {
        FlowKind::Connection => format!("{} more, with {peers}", count(flows.len(), "flow")),
        FlowKind::Probe => {
            format!("{} of ports where nothing listens, from {peers}", count(packets, "probe"))
        }
        FlowKind::Invalid => format!("{}, with {peers}", count(packets, "invalid packet")),
    }
}
