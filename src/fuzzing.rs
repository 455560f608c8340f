//! What the targets in `fuzz/` run. Each takes any bytes, and panics only on a fault of ours.

#![allow(clippy::expect_used, reason = "a panic is how a fuzzer hears of a fault")]

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use crate::config::Config;
use crate::dns::{Exchanges, Lookups, Way};
use crate::fleet::{self, Findings};
use crate::import::{self, Import};
use crate::input::{File, Problem};
use crate::kernel::{Commits, conntrack};
use crate::plan::records::Snapshot;
use crate::policy::{Addresses, Policy};
use crate::ruleset::wire::{self, Message};
use crate::ruleset::{Cache, Evaluator, Ruleset, Transaction, compile, to_json};
use crate::source::{Source, SourceError};
use crate::store::{self, approvals};
use crate::traffic::{Family, Span};

/// A YAML file, as a config and as a source, which is then checked and compiled.
pub fn source(bytes: &[u8]) {
    let pins = match Config::parse("config.yaml", &String::from_utf8_lossy(bytes)) {
        Ok(config) => config.pins,
        Err(problem) => {
            assert_fit_to_print(&problem);
            Vec::new()
        }
    };
    if !pins.is_empty() {
        assert_survives_the_disk(&compile(None, &pins));
    }
    let Some(source) = source_of(bytes, b"192.0.2.0/24\n2001:db8::1\n") else { return };
    let Findings { errors, failures, warnings } =
        fleet::check(&source, &pins, None, jiff::Timestamp::UNIX_EPOCH);
    [errors, failures, warnings].iter().flatten().for_each(assert_fit_to_print);
    let rules = source.rules().cloned().collect();
    let policy = Policy { rules, ..source.policy_for(&Default::default()).unwrap_or_default() };
    let ruleset = compile(Some(&policy), &pins);
    assert_survives_the_disk(&ruleset);
    to_json(&ruleset);
}

/// A list file. Its set must hold each prefix that `ipnet` finds, and read the same once printed.
pub fn list(bytes: &[u8]) {
    let Some(members) = members_of(bytes) else { return };
    let file = File::decode("list", bytes).expect("a list that was read is text");
    for prefix in file.text().lines().filter_map(|line| line.trim().parse::<IpNet>().ok()) {
        let number = |address: IpAddr| Family::split(address).1;
        let span = Span::new(number(prefix.network()), number(prefix.broadcast()));
        let (family, _) = Family::split(prefix.addr());
        assert_eq!(span.without(members.of(family)), [], "{prefix} is not in the set");
    }
    let lines =
        |family: Family| members.of(family).iter().map(move |span| family.describe(*span) + "\n");
    let printed = String::from_iter(Family::ALL.into_iter().flat_map(lines));
    assert_eq!(members_of(printed.as_bytes()), Some(members));
}

/// An approval file. It must mean the same once it has been written out again.
pub fn approval(bytes: &[u8]) {
    match approvals::parse("approval.yaml", bytes) {
        Ok(approval) => {
            let written = approvals::to_yaml(&approval);
            let again = approvals::parse("again.yaml", written.as_bytes()).expect(&written);
            assert_eq!(approvals::to_yaml(&again), written);
            assert_eq!((again.target, again.reason), (approval.target, approval.reason));
        }
        Err(problem) => assert_fit_to_print(&problem),
    }
}

/// The output of `iptables-save` or `nft -j`. What is made of it must be a valid source.
pub fn import(bytes: &[u8]) {
    let firewall = File::decode("rules", bytes).and_then(|file| import::read(&[file]));
    match firewall.and_then(|firewall| Import::new(firewall, &[])) {
        Ok(import) => {
            Source::from_files(&[("a.yaml", import.source.as_bytes())]).expect(&import.source);
        }
        Err(problem) => {
            assert!(!problem.message.starts_with(import::READBACK_FAILURE), "{problem}");
            assert_fit_to_print(&problem);
        }
    }
}

/// Netlink messages, as events, as connections and as a dump of tables; or a stored ruleset.
pub fn netlink(bytes: &[u8]) {
    Commits::default().read(bytes);
    for message in Message::all_in(bytes) {
        conntrack::read(message.attrs());
    }
    let stored = store::decode_image::<Snapshot>(Path::new("image"), bytes);
    let ruleset = stored.map_or_else(|_| wire::load(bytes), |(_, ruleset)| ruleset);
    let cache = Cache::default();
    cache.allowed(&ruleset);
    for table in &ruleset.tables {
        let (evaluator, directions) = (Evaluator::new(table, &cache), table.chain_directions());
        for (chain, rule) in table.rules() {
            evaluator.describe(rule, directions.get(&chain.name).map_or(&[], Vec::as_slice));
        }
    }
    Transaction::between(&ruleset, &wire::load(&wire::store(&ruleset)));
}

/// A query and its reply, parted by `||`: as datagrams, as streams, and as whole IP packets.
pub fn dns(bytes: &[u8]) {
    const HOST: [u8; 4] = [192, 0, 2, 1];
    const RESOLVER: [u8; 4] = [192, 0, 2, 53];
    let parted = bytes.windows(2).position(|it| it == b"||");
    let (query, reply) = parted.map_or((bytes, bytes), |at| (&bytes[..at], &bytes[at + 2..]));
    let packets = |payload: &[u8], (from, source_port), (to, port)| {
        let (mut datagram, mut segment) = (Vec::new(), Vec::new());
        let ip = || etherparse::PacketBuilder::ipv4(from, to, 64);
        let framed = [&(payload.len() as u16).to_be_bytes(), payload].concat();
        // A payload that is too large for a packet leaves a broken one, which is as good an input.
        let _ = ip().udp(source_port, port).write(&mut datagram, payload);
        let _ = ip().tcp(source_port, port, 1, 9).write(&mut segment, &framed);
        [payload.to_vec(), datagram, segment]
    };
    let (mut exchanges, resolvers) = (Exchanges::default(), [RESOLVER.into()]);
    let mut read = |way, packet: &[u8]| exchanges.read(way, packet, &resolvers);
    let replies = packets(reply, (RESOLVER, 53), (HOST, 4000));
    assert!(read(Way::Received, &replies[1]).is_empty(), "a reply counts without a query");
    for (query, reply) in packets(query, (HOST, 4000), (RESOLVER, 53)).iter().zip(&replies) {
        assert!(read(Way::Sent, query).is_empty(), "a query counts as a reply");
        for reply in read(Way::Received, reply) {
            assert!(reply.name.as_str().bytes().all(|it| it.is_ascii_graphic()));
            Lookups::default().note(&reply);
        }
    }
    assert!(read(Way::Received, &replies[1]).is_empty(), "a reply counts twice");
}

fn source_of(yaml: &[u8], list: &[u8]) -> Option<Source> {
    match Source::from_files(&[("a.yaml", yaml), ("list", list)]) {
        Ok(source) => return Some(source),
        Err(SourceError::Invalid(problem)) => assert_fit_to_print(&problem),
        Err(other) => unreachable!("nothing but the text can be wrong: {other}"),
    }
    None
}

fn members_of(list: &[u8]) -> Option<Addresses> {
    let source = source_of(b"{ rules: [], sets: { a: { file: list } } }", list)?;
    let policy = source.policy_for(&Default::default()).expect("there is nothing to clash");
    policy.sets.into_values().next().map(std::sync::Arc::unwrap_or_clone)
}

fn assert_fit_to_print(problem: &Problem) {
    let shown = problem.to_string();
    assert!(!shown.contains(|c: char| c.is_control() && c != '\n' && c != '\t'), "{shown:?}");
}

fn assert_survives_the_disk(ruleset: &Ruleset) {
    let stored = wire::store(ruleset);
    assert!(wire::store(&wire::load(&stored)) == stored, "the ruleset reads back differently");
}

#[cfg(test)]
mod tests {
    use std::fs;

    /// The seeds include every input that once found a fault.
    fn run_on_seeds(target: &str, run: fn(&[u8])) {
        let seeds = Vec::from_iter(fs::read_dir(format!("fuzz/seeds/{target}")).unwrap());
        assert!(!seeds.is_empty());
        for seed in seeds {
            let path = seed.unwrap().path();
            println!("{}", path.display());
            run(&fs::read(path).unwrap());
        }
    }

    #[test]
    fn the_source_seeds_pass() {
        run_on_seeds("source", super::source);
    }

    #[test]
    fn the_list_seeds_pass() {
        run_on_seeds("list", super::list);
    }

    #[test]
    fn the_approval_seeds_pass() {
        run_on_seeds("approval", super::approval);
    }

    #[test]
    fn the_import_seeds_pass() {
        run_on_seeds("import", super::import);
    }

    #[test]
    fn the_dns_seeds_pass() {
        run_on_seeds("dns", super::dns);
    }

    #[test]
    fn the_netlink_seeds_pass() {
        run_on_seeds("netlink", super::netlink);
    }
}
