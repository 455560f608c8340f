//! The shortest way to write some peers that admits few others.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::groups::Groups;
use super::{Host, MOST_LISTED, Scanners};
use crate::policy::{Action, Addresses};
use crate::traffic::{Family, Span};

/// A set with a network wider than this says too little about who needs a port.
const WIDEST_V4: u128 = 1 << (32 - 16);
const WIDEST_V6: u128 = 1 << (128 - 48);

/// The sets and addresses that stand for `peers`. `None` if they are too many to list.
pub fn listed(
    peers: &BTreeSet<IpAddr>,
    host: &Host<'_>,
    scanners: &Scanners,
    groups: &mut Groups,
) -> Option<Vec<String>> {
    let policy = host.policy;
    let denies = policy.rules.iter().filter(|rule| rule.action != Action::Allow);
    let denied = BTreeSet::from_iter(denies.flat_map(|rule| rule.matches.sets()));
    let mut sets = Vec::from_iter(policy.sets.iter().filter(|(name, members)| {
        !denied.contains(name)
            && fits(members, peers)
            && !scanners
                .addresses()
                .any(|scanner| has(members, scanner) && !peers.contains(&scanner))
    }));
    let covered = |members: &Addresses| peers.iter().filter(|peer| has(members, **peer)).count();
    sets.sort_by_key(|(_, members)| (std::cmp::Reverse(covered(members)), size(members)));

    let (mut left, mut words) = (peers.clone(), Vec::new());
    for (name, members) in sets {
        let before = left.len();
        left.retain(|peer| !has(members, *peer));
        words.extend((left.len() < before).then(|| name.to_string()));
    }
    words.extend(groups.take(&mut left, host));
    words.extend(left.iter().map(IpAddr::to_string));
    (words.len() <= MOST_LISTED).then_some(words)
}

/// A set fits if at least half of its members have a peer, and none is a very wide network.
fn fits(members: &Addresses, peers: &BTreeSet<IpAddr>) -> bool {
    let all = members.v4.len() + members.v6.len();
    let is_narrow =
        |spans: &[Span], widest| spans.iter().all(|span| span.last - span.first < widest);
    let used = peers.iter().filter_map(|peer| Some((peer.is_ipv4(), member(members, *peer)?)));
    all > 0
        && 2 * BTreeSet::from_iter(used).len() >= all
        && is_narrow(&members.v4, WIDEST_V4)
        && is_narrow(&members.v6, WIDEST_V6)
}

fn member(members: &Addresses, address: IpAddr) -> Option<Span> {
    let (family, number) = Family::split(address);
    Span::one(number).overlaps(members.of(family)).first().copied()
}

fn has(members: &Addresses, address: IpAddr) -> bool {
    member(members, address).is_some()
}

fn size(members: &Addresses) -> u128 {
    members.v4.iter().chain(&members.v6).map(|span| span.last - span.first + 1).sum()
}
