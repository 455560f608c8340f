//! What was learnt, as the YAML of a source file.

use std::collections::{BTreeMap, BTreeSet};

use super::groups::Groups;
use super::names::NameSets;
use super::{Endpoint, Host, Lesson, MOST_LISTED, Omitted, PING, Scanners, Use, peers};
use crate::flows::Verdict;
use crate::policy::{Service, catalog};
use crate::render::{source, yaml};
use crate::text::{count, free_name, listing};
use crate::traffic::{Direction, Protocol};

/// From this port on, a built-in service's name is only a guess at what listens.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Who may connect, and for forwarded flows to whom. `None` is anyone.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Parties {
    direction: Direction,
    peers: Option<Vec<String>>,
    servers: Option<Vec<String>>,
}

/// A rule's keys for its services.
struct Services {
    /// Goes in the rule's name.
    label: String,
    keys: Vec<(&'static str, Vec<String>)>,
}

pub fn lesson(
    uses: BTreeMap<(Direction, Endpoint), Use>,
    mut omitted: Omitted,
    host: &Host<'_>,
    scanners: &Scanners,
) -> Lesson {
    let mut groups: BTreeMap<Parties, BTreeMap<Endpoint, Use>> = BTreeMap::new();
    let (mut sets, mut name_sets) = (Groups::default(), NameSets::default());
    for ((direction, endpoint), used) in uses {
        let unnamed =
            used.peers.iter().copied().filter(|it| !used.named.contains_key(it)).collect();
        let [mut peers, servers] =
            [&unnamed, &used.servers].map(|it| peers::listed(it, host, scanners, &mut sets));
        let names = BTreeSet::from_iter(used.named.values().flatten().cloned());
        peers.take_if(|_| names.len() > MOST_LISTED);
        peers.iter_mut().for_each(|peers| peers.extend(name_sets.take(&names, host)));
        groups.entry(Parties { direction, peers, servers }).or_default().insert(endpoint, used);
    }
    let parties = groups.keys().flat_map(|it| it.peers.iter().chain(&it.servers)).flatten();
    let is_used = |name: &String| parties.clone().any(|party| party == name);
    let sets = source::sets_of(&(sets.lines(is_used) + &name_sets.lines(is_used)));
    let (mut taken, mut rules) = (host.taken.clone(), Vec::new());
    for (parties, mut uses) in groups {
        let mut found = named(&mut uses, host);
        found.extend(numbered(uses, &parties, &mut omitted));
        for (services, used) in found {
            let wish = format!("{}-{}", parties.direction, services.label);
            let name = free_name(wish, |name| taken.contains(name));
            rules.push(rule(&name, &parties, services, &used, host));
            taken.insert(name);
        }
    }
    let left_out = Vec::from_iter(omitted.0.into_values());
    let since = host.since.map_or(String::new(), |since| format!(" from {since:.0}"));
    let mut header =
        format!("Made by `fwagent learn` from the flows seen{since} to {:.0}.\n", host.now);
    header +=
        "Read it before you commit it: a flow that was seen need not be one that is wanted.\n";
    for omission in &left_out {
        header += &format!(
            "\nLeft out, because {}: {}, such as\n",
            omission.reason,
            count(omission.flows, "flow")
        );
        header.extend(omission.examples.iter().map(|example| format!("  {example}\n")));
    }
    let hosts = format!("hosts: {{ name: {} }}\n", yaml::scalar(host.name));
    Lesson {
        source: yaml::comment(&header) + &hosts + &sets + &source::rules(&rules),
        left_out,
        rules: rules.len(),
    }
}

/// Takes out of `uses` each service with a name of which every port was used.
fn named(uses: &mut BTreeMap<Endpoint, Use>, host: &Host<'_>) -> Vec<(Services, Use)> {
    let own = host.services.iter().map(|(name, parts)| (name.as_str(), parts.clone(), true));
    let built_in = catalog::service_names()
        .filter(|name| !host.services.contains_key(*name) && catalog::unpaired(name).is_none())
        .filter_map(|name| Some((name, catalog::service(name)?, false)));
    let mut found = Vec::new();
    for (name, parts, is_own) in own.chain(built_in) {
        let Some(endpoints) = endpoints(&parts) else { continue };
        let is_it = |endpoint: &Endpoint| {
            uses.get(endpoint).is_some_and(|used| {
                is_own
                    || endpoint.1 < Some(FIRST_UNPRIVILEGED_PORT)
                    || used.processes.iter().any(|process| process.contains(name))
            })
        };
        if endpoints.iter().all(is_it) {
            let mut all = Use::default();
            endpoints.iter().filter_map(|it| uses.remove(it)).for_each(|used| all.absorb(used));
            found.push((
                Services { label: name.into(), keys: vec![("service", vec![name.into()])] },
                all,
            ));
        }
    }
    // The source has given the name `ping` another meaning.
    found.extend(uses.remove(&PING).map(|used| {
        let keys = vec![
            ("protocol", vec!["icmp".into(), "icmpv6".into()]),
            ("icmp_type", vec!["echo-request".into()]),
        ];
        (Services { label: "ping".into(), keys }, used)
    }));
    found
}

/// `None` for a service that is more than a few ports.
fn endpoints(parts: &[Service]) -> Option<BTreeSet<Endpoint>> {
    if catalog::service("ping").is_some_and(|ping| ping == parts) {
        return Some([PING].into());
    }
    let ports = parts.iter().flat_map(|part| {
        let numbers = part.ports.iter().flat_map(|span| span.first..=span.last);
        numbers.map(|port| (part.protocol, Some(port as u16)))
    });
    let ports = BTreeSet::from_iter(ports.take(MOST_LISTED + 1));
    let is_plain = parts.iter().all(|part| !part.ports.is_empty() && part.source_ports.is_empty());
    (is_plain && (1..=MOST_LISTED).contains(&ports.len())).then_some(ports)
}

/// One rule's services for each protocol of `uses`.
fn numbered(
    uses: BTreeMap<Endpoint, Use>,
    parties: &Parties,
    omitted: &mut Omitted,
) -> Vec<(Services, Use)> {
    let mut by_protocol: BTreeMap<Protocol, (Vec<String>, Use)> = BTreeMap::new();
    for ((protocol, number), used) in uses {
        let (numbers, all) = by_protocol.entry(protocol).or_default();
        numbers.extend(number.map(|number| number.to_string()));
        all.absorb(used);
    }
    let mut found = Vec::new();
    for (protocol, (numbers, used)) in by_protocol {
        let word = protocol.name().map_or(protocol.0.to_string(), String::from);
        if numbers.len() > MOST_LISTED {
            let peers = parties.peers.as_ref().map_or("anyone".into(), |peers| peers.join(", "));
            let example = format!(
                "{} {word}, {} with {peers}",
                parties.direction,
                count(numbers.len(), "port")
            );
            let packets = used.count.map_or(0, |count| count.packets);
            omitted.add_many(
                "they are too many ports to list".into(),
                numbers.len(),
                packets,
                example,
            );
            continue;
        }
        let label = match &numbers[..] {
            [only] => format!("{word}-{only}"),
            _ => word.clone(),
        };
        let mut keys =
            Vec::from_iter((protocol != Protocol::TCP).then(|| ("protocol", vec![word])));
        keys.extend(
            (!numbers.is_empty())
                .then(|| (if protocol.is_icmp() { "icmp_type" } else { "port" }, numbers)),
        );
        found.push((Services { label, keys }, used));
    }
    found
}

fn rule(name: &str, parties: &Parties, services: Services, used: &Use, host: &Host<'_>) -> String {
    let Parties { direction, peers, servers } = parties.clone();
    let peer_key = if direction == Direction::Outbound { "to" } else { "from" };
    let mut keys = Vec::from_iter(
        (direction != Direction::Inbound).then(|| ("direction", vec![direction.to_string()])),
    );
    keys.extend(services.keys);
    keys.extend(peers.clone().map(|peers| (peer_key, peers)));
    keys.extend(servers.clone().filter(|it| !it.is_empty()).map(|servers| ("to", servers)));

    let mut evidence = used.count.map_or(String::new(), |seen| {
        let packets = count(seen.packets as usize, "packet");
        format!(
            "{packets} {peer_key} {}, the last at {:.0}",
            count(used.peers.len(), "peer"),
            seen.last_seen
        )
    });
    evidence.extend(used.processes.iter().take(3).map(|process| format!("; {process}")));
    if !used.users.is_empty() {
        evidence += &format!(
            "; sent by user {}",
            listing(used.users.iter().map(|id| (host.user_name)(*id)))
        );
    }
    evidence +=
        if used.verdicts.contains(&Verdict::Dropped) { ". These were being DROPPED." } else { "." };
    evidence += if used.is_unheard {
        "\nCHECK THIS: it is not known whether anything answered."
    } else {
        ""
    };
    for (listed, who) in [(peers, "peers"), (servers, "servers")] {
        evidence.extend(
            listed.is_none().then(|| format!("\nOPEN TO ANYONE: the {who} were too many to list.")),
        );
    }
    let entry = format!(
        "{}- name: {}\n  match: {}",
        yaml::comment(&evidence),
        yaml::scalar(name),
        yaml::map(keys)
    );
    entry.lines().map(|line| format!("  {line}\n")).collect()
}
