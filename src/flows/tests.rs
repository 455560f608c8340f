use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::learn::{Host, Lesson};
use super::trim::{MOST_CONNECTIONS, MOST_STRAYS};
use super::*;
use crate::plan::Id;
use crate::plan::counting::{Closeness, Watching};
use crate::policy::{Action, Addresses, Defaults, Policy};
use crate::ruleset::tally::{Note, Post, Tally};
use crate::ruleset::{Digest, compile};
use crate::traffic::{Direction, Field, Flow, FlowKind, Packet, Protocol, Traffic};

const HOUR: i64 = 3600;
const ITEM: Id = crate::ruleset::Hash([1; 8]);

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + second).unwrap()
}

fn peer(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0000 + number).into()
}

fn tcp(port: u16, from: u32) -> Flow {
    let (from, to) = (Some(peer(from)), Some([192, 0, 2, 1].into()));
    Flow::from(&Packet {
        from,
        to,
        port: Some(port),
        ..Packet::new(Direction::Inbound, Protocol::TCP)
    })
}

fn probe(port: u16, from: u32) -> Flow {
    Flow { kind: FlowKind::Probe, ..tcp(port, from) }
}

fn closed() -> Fates {
    let defaults = Defaults { forward: Action::Deny, ..Defaults::default() };
    Fates::new(compile(Some(&Policy { defaults, ..Policy::default() }), &[]))
}

/// A table with this handle, whose inbound default has these notes.
fn reading(table: u64, notes: impl IntoIterator<Item = (Flow, u64)>) -> Reading {
    let page = Tally { direction: Direction::Inbound, post: Post::Default }.pages().next().unwrap();
    let note = |(flow, packets): (Flow, u64)| Note {
        key: format!("{flow:?}").into_bytes().into(),
        flow,
        packets,
        age: Duration::ZERO,
    };
    Reading { table, pages: vec![(page, "page".into(), notes.into_iter().map(note).collect())] }
}

fn harvest(record: &mut Record, table: u64, notes: impl IntoIterator<Item = (Flow, u64)>) {
    let news = record.news(&reading(table, notes), at(0));
    record.absorb(&news, &closed());
}

fn packets(record: &Record) -> u64 {
    record.flows().map(|(.., count)| count.packets).sum()
}

#[test]
fn each_packet_is_counted_once_through_timeouts_and_new_tables() {
    let (mut record, mut totals) = (Record::default(), Vec::new());
    for (table, noted) in [(1, 5), (1, 5), (1, 7), (1, 2), (2, 2), (2, 0), (2, 2)] {
        harvest(&mut record, table, (noted > 0).then(|| (tcp(80, 1), noted)));
        record = serde_json::from_str(&serde_json::to_string(&record).unwrap()).unwrap();
        totals.push(packets(&record));
    }
    assert_eq!(totals, [5, 5, 7, 9, 9, 9, 11]);
    record.settle(3, Digest::default(), None, at(0));
    harvest(&mut record, 3, [(tcp(80, 1), 2)]);
    assert_eq!(packets(&record), 13, "the agent makes a table with empty pages");
}

#[test]
fn a_follower_sees_a_flow_that_a_full_record_cannot_keep() {
    let mut record = Record::default();
    harvest(&mut record, 1, (1..=5000).map(|at| (probe(at, at.into()), 9)));
    let news = record.news(&reading(1, [(probe(7, 8), 1)]), at(0));
    let rows = record.follow(&news, &closed(), &Stakes::none());
    assert_eq!(Vec::from_iter(rows.into_iter().map(|row| row.flow)), [probe(7, 8)]);
    assert!(record.flows().all(|(flow, ..)| *flow != probe(7, 8)));
}

#[test]
fn a_scan_and_a_flood_crowd_out_only_themselves_and_lose_no_packet() {
    let mut record = Record::default();
    harvest(&mut record, 1, [(tcp(5432, 1), 1), (probe(9, 2), 1)]);
    let scan = (1..=20_000).map(|port| (probe(port, 3), 2));
    let flood = (0..20_000).map(|from| (tcp(443, from), 2));
    harvest(&mut record, 2, scan.chain(flood));

    let has = |wanted: Flow| record.flows().any(|(flow, ..)| *flow == wanted);
    assert!(has(tcp(5432, 1)) && has(probe(9, 2)));
    assert_eq!(record.flows().count(), MOST_CONNECTIONS[0] + MOST_STRAYS[0] + 2);
    assert_eq!(packets(&record), 80_002);
    assert!(Listing::new(&record.rows(&Stakes::none()), None, |_| None).overflow);
}

#[test]
fn only_time_with_the_same_recorder_in_the_same_table_counts_as_watching() {
    let (ours, gone) = (Digest::of(["ours"]), Digest::default());
    let mut record = Record::default();
    let watching = Watching { recorder: ours, items: [(ITEM, Closeness::Flows)].into() };
    record.settle(1, ours, Some(&watching), at(0));
    let mut look = |table, recorder, hour| {
        record.settle(table, recorder, None, at(hour * HOUR));
        record.watched(ITEM).map(|watched| watched.seconds as i64 / HOUR)
    };
    assert_eq!(look(1, ours, 5), Some(5));
    assert_eq!(look(1, gone, 8), None);
    assert_eq!([look(1, ours, 9), look(1, ours, 10)], [Some(5), Some(6)]);
    assert_eq!([look(2, ours, 20), look(2, ours, 21)], [Some(6), Some(7)]);
    assert_eq!(look(2, ours, 15), Some(1), "the clock was set back");
    assert_eq!(look(3, ours, 60), Some(0), "after a long gap");
}

#[test]
fn a_watch_that_is_looked_at_only_every_other_day_goes_on() {
    let (ours, mut record) = (Digest::of(["ours"]), Record::default());
    let watching = Watching { recorder: ours, items: [(ITEM, Closeness::Flows)].into() };
    for hour in [0, 48] {
        record.look(ours, at(hour * HOUR));
        record.settle(1, ours, Some(&watching), at(hour * HOUR));
    }
    assert_eq!(record.watched(ITEM).map(|watched| watched.seconds), Some(48 * 3600));
}

#[test]
fn a_flow_is_inside_only_if_all_that_is_not_known_of_it_cannot_matter() {
    let port = &Field::PROTOCOL.is(6u8) & &Field::PORT.is(80u8);
    let fit = |traffic: &Traffic, flow: &Flow| Region::new(traffic).fit(flow);
    assert_eq!([80, 81].map(|number| fit(&port, &tcp(number, 1))), [Fit::Inside, Fit::Outside]);
    assert_eq!(fit(&(&port & &Field::SOURCE_PORT.is(53u8)), &tcp(80, 1)), Fit::Maybe);
    assert_eq!(fit(&(&port - &Traffic::below_limit(1, 1, 1, true)), &tcp(80, 1)), Fit::UnderLoad);
    assert_eq!(fit(&port, &Flow::new(Direction::Inbound, FlowKind::Connection)), Fit::Maybe);
    let invalid = Flow { kind: FlowKind::Invalid, ..tcp(80, 1) };
    assert_eq!(
        [&port, &port.new_connections()].map(|it| fit(it, &invalid)),
        [Fit::Inside, Fit::Outside]
    );
}

#[test]
fn an_item_is_unused_only_after_a_day_with_nothing_in_doubt() {
    let (nothing, doubtful) =
        (Sightings::default(), Sightings { has_doubts: true, ..Default::default() });
    let seen =
        Sightings { counted: Counted { packets: 1, ..Counted::default() }, ..Sightings::default() };
    let (day, less) = (LEAST_WATCH, LEAST_WATCH - Duration::from_secs(1));
    let watched = |watched, sightings| Signs {
        open_connections: Some(0),
        counters: None,
        sightings,
        watched,
        stops_established: false,
    };
    let counted = |time, has_recent_packets, is_partial| Signs {
        counters: Some(Counters { watched: time, has_recent_packets, is_partial }),
        ..watched(None, &nothing)
    };
    for (row, (signs, expected)) in (1..).zip([
        (watched(Some(day), &nothing), Ok(false)),
        (watched(Some(less), &nothing), Err(Doubt::TooSoon)),
        (watched(None, &nothing), Err(Doubt::NotWatched)),
        (watched(None, &seen), Ok(true)),
        (watched(Some(day), &doubtful), Err(Doubt::UnclearFlows)),
        (Signs { open_connections: Some(1), ..watched(Some(day), &nothing) }, Ok(true)),
        (Signs { open_connections: None, ..watched(Some(day), &nothing) }, Err(Doubt::NoConntrack)),
        (
            Signs { stops_established: true, ..watched(Some(day), &nothing) },
            Err(Doubt::EstablishedPackets),
        ),
        (counted(day, false, false), Ok(false)),
        (counted(less, false, false), Err(Doubt::TooSoon)),
        (counted(day, true, false), Ok(true)),
        (counted(day, true, true), Err(Doubt::NotWatched)),
        (Signs { watched: Some(day), ..counted(day, true, true) }, Ok(false)),
    ]) {
        assert_eq!(signs.is_in_use(), expected, "row {row}");
    }
}

/// The `match` of each rule that is learnt from `notes`, and the reasons for leaving others out.
fn learn(policy: &Policy, notes: impl IntoIterator<Item = (Flow, u64)>) -> [Vec<String>; 2] {
    let mut record = Record::default();
    harvest(&mut record, 1, notes);
    let rows = record.rows(&Stakes::none());
    let host = Host {
        inventory: &[],
        name: "web-01",
        policy,
        services: &BTreeMap::new(),
        source: &closed(),
        taken: BTreeSet::new(),
        process: &|_| None,
        name_sets: Default::default(),
        user_name: &|uid| format!("user{uid}"),
        since: None,
        now: at(0),
    };
    let Lesson { source, left_out, .. } = Lesson::new(&rows, &rows, &host);
    let matches = source.lines().filter_map(|line| line.strip_prefix("    match: "));
    [matches.map(String::from).collect(), left_out.into_iter().map(|it| it.reason).collect()]
}

#[test]
fn a_scanner_opens_only_a_port_that_it_has_really_used() {
    let scan = (1..=10).map(|port| (probe(port, 9), 1));
    let found = [(tcp(5432, 9), 2), (tcp(6379, 9), 2), (tcp(9100, 9), 500), (tcp(5432, 1), 1)];
    let [rules, reasons] = learn(&Policy::default(), scan.chain(found).chain([(probe(1, 1), 500)]));
    assert_eq!(rules, ["{ port: 5432, from: 10.0.0.1 }", "{ port: 9100, from: 10.0.0.9 }"]);
    assert_eq!(reasons, ["nothing listens there", "their senders are scanners"]);
}

#[test]
fn a_scan_through_a_router_opens_nothing() {
    let through = |port, from| (Flow { direction: Direction::Forward, ..tcp(port, from) }, 1);
    let notes = (75..85).map(|port| through(port, 9)).chain([through(80, 1)]);
    let [rules, reasons] = learn(&Policy::default(), notes);
    assert_eq!(rules, ["{ direction: forward, service: http, from: 10.0.0.1, to: 192.0.2.1 }"]);
    assert_eq!(reasons, ["their senders are scanners"]);
}

#[test]
fn a_port_is_opened_to_anyone_only_for_many_known_peers() {
    let unlisted = |port| (Flow { from: None, to: None, ..tcp(port, 0) }, 1000);
    let many = (0..33).map(|from| (tcp(443, from), 1));
    let [rules, reasons] =
        learn(&Policy::default(), many.chain([(tcp(3000, 1), 1), unlisted(3000), unlisted(443)]));
    assert_eq!(rules, ["{ service: https }", "{ port: 3000, from: 10.0.0.1 }"]);
    assert_eq!(reasons, ["the record overflowed, so their peers are not known"]);
}

#[test]
fn a_set_stands_for_peers_only_if_it_admits_few_others() {
    let set = |name: &str, members: &[&str]| {
        let members = members.iter().map(|it| it.parse::<ipnet::IpNet>().unwrap());
        (name.parse().unwrap(), Arc::new(Addresses::from_iter(members)))
    };
    let sets = [
        set("web", &["10.0.0.1/32", "10.0.0.2/32", "10.0.0.3/32"]),
        set("internal", &["10.0.0.0/8"]),
    ];
    let notes = [tcp(3000, 1), tcp(3000, 2), tcp(3000, 7), tcp(4000, 1)].map(|flow| (flow, 1));
    let [rules, _] = learn(&Policy { sets: sets.into(), ..Policy::default() }, notes);
    assert_eq!(rules, ["{ port: 4000, from: 10.0.0.1 }", "{ port: 3000, from: [web, 10.0.0.7] }"]);
}
