//! A chain that decides nothing, and counts what comes through it in bounded memory.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::condition::{self, Key};
use super::names::suffix;
use crate::ruleset::{Chain, Expr, Set, Source, Table};
use crate::traffic::{Direction, Family, Protocol, Span};

/// How many services, protocols and peers of each family are told apart, and for how long.
const ENTRIES: u32 = 512;
const SECONDS: u64 = 7 * 24 * 3600;
const WITH_PORTS: [u8; 3] = [6, 17, 132];

/// What a tally has counted. The lists are sorted by packets, most first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counted {
    pub packets: u64,
    pub services: Vec<CountedService>,
    pub peers: Vec<CountedPeer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CountedService {
    pub protocol: String,
    pub port: Option<u16>,
    pub packets: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CountedPeer {
    pub address: IpAddr,
    pub packets: u64,
}

/// The rules and the sets of a tally chain called `name`.
pub fn rules_and_sets(name: &str, direction: Direction) -> (Vec<Vec<Expr>>, Vec<Set>) {
    let of = |protocols: &[u8]| {
        let spans = Vec::from_iter(protocols.iter().copied().map(Span::one));
        condition::among(Source::PROTOCOL, Key::PROTOCOL, &spans)
    };
    let mut notes =
        vec![("protocols".to_owned(), Key::PROTOCOL, Vec::new(), vec![Source::PROTOCOL])];
    if direction == Direction::Published {
        // `nft` cannot read back a dialled port inside a concatenation.
        notes.extend(WITH_PORTS.map(|protocol| {
            (ports_of(protocol), Key::PORT, of(&[protocol]), vec![Source::DIALLED_PORT])
        }));
    } else {
        let key = vec![Source::PROTOCOL, Source::PORT];
        notes.push(("services".to_owned(), Key::PROTOCOL_AND_PORT, of(&WITH_PORTS), key));
    }
    for family in Family::ALL {
        let (from, to) = super::cases::View::Request.addresses(family);
        let peer = if direction == Direction::Outbound { to } else { from };
        notes.push((
            format!("peers_{}", suffix(family)),
            Key::address(family),
            condition::family(family),
            vec![peer],
        ));
    }

    let (mut rules, mut sets) = (vec![vec![Expr::COUNTER]], Vec::new());
    for (what, key, only_if, sources) in notes {
        let set = format!("{name}_{what}");
        rules.push([only_if, vec![Expr::COUNTER], condition::count_by(&sources, &set)].concat());
        sets.push(key.dynamic_set(set, ENTRIES, SECONDS));
    }
    (rules, sets)
}

pub fn read(table: &Table, chain: &Chain) -> Counted {
    let entries = |what: &str| -> Vec<(u128, u64)> {
        let elements = table
            .set(&format!("{}_{what}", chain.name))
            .into_iter()
            .flat_map(|set| set.elements.iter());
        elements.filter_map(|element| Some((element.span()?.first, element.packets()?))).collect()
    };
    let service = |protocol: u128, port, packets| CountedService {
        protocol: Protocol(protocol as u8).to_string(),
        port,
        packets,
    };
    // Each part of a concatenation is padded to 4 bytes.
    let mut services: Vec<_> = entries("services")
        .into_iter()
        .map(|(key, packets)| service(key >> 56, Some((key >> 16) as u16), packets))
        .collect();
    for protocol in WITH_PORTS {
        let dialled = entries(&ports_of(protocol)).into_iter();
        services.extend(
            dialled.map(|(port, packets)| service(protocol.into(), Some(port as u16), packets)),
        );
    }
    let has_services = !services.is_empty();
    let portless = entries("protocols")
        .into_iter()
        .filter(|(key, _)| !(has_services && WITH_PORTS.contains(&(*key as u8))));
    services.extend(portless.map(|(key, packets)| service(key, None, packets)));
    services.sort_by_key(|service| std::cmp::Reverse(service.packets));

    let of_family = |family: Family| {
        entries(&format!("peers_{}", suffix(family)))
            .into_iter()
            .map(move |(key, packets)| CountedPeer { address: family.address(key), packets })
    };
    let mut peers: Vec<_> = Family::ALL.into_iter().flat_map(of_family).collect();
    peers.sort_by_key(|peer| std::cmp::Reverse(peer.packets));
    Counted {
        packets: chain.rules.first().and_then(|rule| rule.packets()).unwrap_or(0),
        services,
        peers,
    }
}

fn ports_of(protocol: u8) -> String {
    format!("{}_ports", Protocol(protocol))
}
