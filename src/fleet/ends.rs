//! Connections between two hosts of the inventory that one end allows and the other refuses.

use std::net::IpAddr;

use super::Fleet;
use super::chain::Chain;
use super::entries::Entry;
use crate::input::Problem;
use crate::policy::{Action, Addresses, Pin};
use crate::render::InWords;
use crate::ruleset::opening;
use crate::traffic::{Direction, Family, Field, Span, Traffic};

/// Which address of a packet is meant.
pub type End = fn(Family) -> Field;

/// The packets that have one of `members` at this `end`.
pub fn at(end: End, members: impl IntoIterator<Item = (Family, Span)>) -> Traffic {
    let addresses = Addresses::from_iter(members);
    Traffic::union_of(Family::ALL.map(|family| {
        &Traffic::of_family(family)
            & &end(family).within(&Span::merged(addresses.of(family).into()))
    }))
}

pub fn member(address: &IpAddr) -> (Family, Span) {
    let (family, number) = Family::split(*address);
    (family, Span::one(number))
}

impl<'s> Fleet<'s> {
    /// The packets that have, at this `end`, an address of the host that they meet.
    pub(super) fn own(&self, end: End) -> Traffic {
        let hosts = self.population.listed.iter().enumerate();
        Traffic::union_of(hosts.map(|(number, host)| {
            &at(end, host.addresses.iter().map(member)) & &self.population.among([number])
        }))
    }

    /// A warning for each allow rule that names a host which refuses all that the rule lets pass
    /// between the two. A rule for a whole network gets one only if all its hosts do.
    pub(super) fn one_sided(&self, entries: &[Entry<'s>], pins: &[Pin]) -> Vec<Problem> {
        if !self.population.is_listed() {
            return Vec::new();
        }
        let (chain, mut warnings) = (Chain::of_hosts(self, entries, pins), Vec::new());
        let ways: [(_, _, End, End); 2] = [
            (Direction::Inbound, Direction::Outbound, Field::to, Field::from),
            (Direction::Outbound, Direction::Inbound, Field::from, Field::to),
        ];
        for (here, there, near, far) in ways {
            let theirs = chain.about(&opening(there));
            if theirs.0.iter().all(|link| link.action == Action::Allow) {
                continue;
            }
            let peers = self.own(far);
            let allows = entries
                .iter()
                .filter(|it| it.rule.action == Action::Allow && it.rule.nat.is_none());
            let mut reported = None;
            for entry in allows.filter(|entry| entry.rule.matches.directions.contains(&here)) {
                let matches = &entry.rule.matches;
                let named = if here == Direction::Inbound { &matches.from } else { &matches.to };
                let Some(named) = named.as_ref().filter(|_| reported != Some(&entry.rule.place))
                else {
                    continue;
                };
                let sets =
                    named.sets.iter().filter_map(|name| entry.sets.get(name)).map(|it| &**it);
                let members = sets.chain([&named.addresses]).flat_map(Addresses::members);
                let by_name = at(far, members.filter(|(_, span)| span.is_single()));

                let hosts = self.population.members(&entry.hosts);
                let addresses = hosts.iter().flat_map(|host| &host.addresses);
                let allowed = &(&entry.traffic & &opening(here)) & &at(near, addresses.map(member));
                let denies = entries.iter().filter(|it| {
                    it.rule.action != Action::Allow && it.hosts.overlaps(&entry.hosts)
                });
                let allowed = denies.fold(allowed, |rest, deny| &rest - &deny.traffic);
                let asked = &(&connections(&allowed) & &opening(there).within_limits()) & &peers;
                if let Some(message) = self.refusal(&theirs, asked, &by_name, [near, far]) {
                    let message = format!("rule `{}` allows {message}", entry.rule.name);
                    warnings.push(self.source.problem(&entry.rule.place, message));
                    reported = Some(&entry.rule.place);
                }
            }
        }
        warnings
    }

    /// One pair of hosts between which the far end lets none of `asked` pass, in words.
    fn refusal(
        &self,
        chain: &Chain<'_>,
        asked: Traffic,
        by_name: &Traffic,
        [near, far]: [End; 2],
    ) -> Option<String> {
        let (passed, refused): (Vec<_>, Vec<_>) =
            chain.fates(asked).partition(|(link, _)| link.action == Action::Allow);
        let passed = Traffic::union_of(passed.iter().map(|(_, part)| pairs(part)));
        let host = |address: IpAddr| {
            self.population.listed.iter().find(|host| host.addresses.contains(&address))
        };
        for (link, part) in refused {
            let mut part = if passed.is_empty() { part } else { &(&part - &passed) & by_name };
            while !part.is_empty() {
                let sample = part.sample();
                let family = Family::numbered(sample.value(Field::FAMILY)?)?;
                let address = |end: End| family.address(sample.value(end(family)).unwrap_or(0));
                let pair = Traffic::all_of([near, far].map(|end| at(end, [member(&address(end))])));
                let (here, there) = (&host(address(near))?.name, &host(address(far))?.name);
                if here != there {
                    let (by, refused) = (&link.by, (&part & &pair).packets().in_words());
                    return Some(format!(
                        "a flow between {here} and {there}, but on {there} {by} refuses it: {refused}"
                    ));
                }
                // A host's connections to itself go over loopback.
                part = &part - &pair;
            }
        }
        None
    }
}

/// What both ends see alike of `traffic`.
pub fn connections(traffic: &Traffic) -> Traffic {
    let (to, from) = (Field::to(Family::V6), Field::from(Family::V6));
    traffic.in_fields(&[Field::FAMILY, Field::PROTOCOL, Field::PORT, Field::SOURCE_PORT, to, from])
}

/// The pairs of addresses between which `traffic` goes.
pub fn pairs(traffic: &Traffic) -> Traffic {
    traffic.in_fields(&[Field::FAMILY, Field::to(Family::V6), Field::from(Family::V6)])
}
