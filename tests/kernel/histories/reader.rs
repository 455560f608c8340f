//! Reads a description of traffic as a person would, to tell whether it covers a packet.

use std::net::IpAddr;

use ipnet::IpNet;

use super::intent::NAME;
use super::model::{CONTAINER_PORT, hook_of};
use crate::harness::{CONTAINER, Family, Flow, OFFICE};

pub fn direction(packet: Flow) -> &'static str {
    match hook_of(packet) {
        "input" => "inbound",
        "output" => "outbound",
        other => other,
    }
}

pub fn covers(words: &str, packet: Flow) -> bool {
    let words = words.trim_end_matches(", apart from the baseline");
    let (named, excepted) = words.split_once(", except ").unwrap_or((words, ""));
    let as_going = |direction, packet| {
        let fits = |phrase: &str| fits(phrase, direction, packet);
        named.split("; ").any(fits) && !excepted.split("; ").any(fits)
    };
    // A rule for forwarded packets also meets published ones, at the address that they are sent to.
    let sent_on = Flow { to: CONTAINER, port: CONTAINER_PORT, ..packet };
    as_going(direction(packet), packet)
        || (direction(packet) == "published" && as_going("forward", sent_on))
}

/// A phrase such as `inbound, forward tcp any but 22 from 192.0.2.0/24, 2001:db8::1`.
fn fits(phrase: &str, direction: &str, packet: Flow) -> bool {
    // No packet here is ICMP, or comes fast enough for a limit.
    if phrase.contains(" type ") || phrase.ends_with(", beyond a limit") {
        return false;
    }
    let family = packet.family.unwrap();
    let own = [
        direction.into(),
        "root".into(),
        format!("{:?}", packet.protocol),
        format!("ip{family:?}"),
    ]
    .map(|it: String| it.to_lowercase());
    let (mut address, mut is_negated, mut is_listed, mut fits) =
        (None, false, false, !phrase.is_empty());
    let mut words = phrase.split_whitespace();
    while let Some(word) = words.next() {
        let value = word.trim_end_matches(',');
        match value {
            "anything" | "but" | "by" | "named" => continue,
            "user" => address = None,
            // The packet is sent now, and every time in a description is yet to come.
            "after" => return false,
            "until" => drop(words.next()),
            "any" => is_negated = true,
            "from" => address = Some(packet.from.ip(family)),
            "to" => address = Some(packet.to.ip(family)),
            "on" | "out" | "source" | "and" | "beyond" => panic!("cannot read {phrase:?}"),
            _ => {
                is_listed |= match address {
                    Some(address) => has_address(value, address),
                    None => own.iter().any(|it| it == value) || has_port(value, packet.port),
                };
                // A list ends with the first value that no comma follows.
                if value == word {
                    fits &= is_listed != is_negated;
                    (is_listed, is_negated) = (false, false);
                }
            }
        }
    }
    fits
}

fn has_port(range: &str, port: u16) -> bool {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    first
        .parse()
        .ok()
        .zip(last.parse().ok())
        .is_some_and(|(first, last)| (first..=last).contains(&port))
}

fn has_address(range: &str, address: IpAddr) -> bool {
    if range == NAME {
        return Family::ALL.iter().any(|family| OFFICE.ip(*family) == address);
    }
    if let Ok(network) = range.parse::<IpNet>() {
        return network.contains(&address);
    }
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    (first.parse::<IpAddr>().unwrap()..=last.parse().unwrap()).contains(&address)
}
