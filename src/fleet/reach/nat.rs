//! Following a connection through the NAT of its client and of each host that sends it on.

use super::{Inquiry, Reach};
use crate::fleet::chain::Decider;
use crate::fleet::ends::{self, at, member};
use crate::fleet::entries::Entry;
use crate::fleet::{Hosts, nat};
use crate::input::Problem;
use crate::policy::hosts::Host;
use crate::policy::{Action, Verdict};
use crate::traffic::{Direction, Family, Field, Traffic};

/// Hosts could send a connection round in a circle.
const MOST_HOPS: usize = 8;

/// The verdict for one server, and what each host on the way to it does.
type Answers = Vec<(Verdict, Vec<Reach>)>;

impl<'s> Inquiry<'s> {
    /// As [`Self::arriving`], with each host of the inventory that DNAT leads on to.
    pub(super) fn through_nat(
        &self,
        hosts: &Hosts,
        sender: Option<&Host>,
        shows_both: bool,
    ) -> Result<Answers, Problem> {
        let mut answers = self.arriving(hosts, sender, shows_both)?;
        let Some(received) = sender.and_then(|sender| self.as_sent_by(sender)) else {
            return self.onward(answers, MOST_HOPS);
        };
        // The client's own rules have seen its own address, and the server's see the new one.
        for ((verdict, ends), (theirs, mut own)) in
            answers.iter_mut().zip(received.receiving(hosts)?)
        {
            ends.retain(|end| end.direction == Direction::Outbound);
            *verdict = ends
                .iter()
                .map(|end| end.verdict)
                .find(|it| *it != Verdict::Allow)
                .unwrap_or(theirs);
            ends.append(&mut own);
        }
        received.onward(answers, MOST_HOPS)
    }

    /// The question as the server gets it, if `snat` gives all its connections another sender.
    fn as_sent_by(&self, sender: &Host) -> Option<Self> {
        let own = self.fleet.population.having(&sender.labels);
        let leaving = self.asked(Direction::Outbound).for_any_interface();
        let takes_all = |entry: &&Entry<'_>| {
            entry.hosts.overlaps(&own)
                && leaving.is_within(&entry.translations.touched().for_any_interface())
        };
        let addresses = &self.entries.iter().find(takes_all)?.rule.nat.as_ref()?.addresses;
        let from = at(Field::from, addresses.iter().map(member));
        let connections = &self.connections.for_any(&[Field::from(Family::V6)]) & &from;
        (!connections.is_empty()).then(|| self.about(connections))
    }

    /// Adds to each answer the hosts that its last one sends the connections on to.
    fn onward(&self, mut answers: Answers, hops: usize) -> Result<Answers, Problem> {
        let diverting =
            self.entries.iter().filter(|it| hops > 0 && !it.translations.diverted.is_empty());
        for entry in diverting {
            for gateway in self.fleet.population.members(&entry.hosts) {
                let is_its = |ends: &[Reach]| {
                    ends.iter().any(|end| {
                        (end.direction, &end.name) == (Direction::Inbound, &gateway.name)
                    })
                };
                let Some((verdict, ends)) = answers.iter_mut().find(|(_, ends)| is_its(ends))
                else {
                    continue;
                };
                let Some((behind, is_all)) = self.behind(gateway, entry) else { continue };
                // The entry has admitted what it sends to the gateway itself.
                let itself = self.fleet.population.having(&gateway.labels);
                let targets = &(&self.fleet.own(Field::to) & &behind.connections).hosts() - &itself;
                for (theirs, mut own) in behind.onward(behind.receiving(&targets)?, hops - 1)? {
                    if *verdict == Verdict::Allow && theirs != Verdict::Allow {
                        *verdict = if is_all { theirs } else { Verdict::Unknown };
                    } else if *verdict == Verdict::Unknown && theirs != Verdict::Allow && is_all {
                        *verdict = theirs;
                    }
                    ends.append(&mut own);
                }
            }
        }
        Ok(answers)
    }

    /// The question as the target of `entry` gets it from `gateway`, and whether nothing else passes there.
    fn behind(&self, gateway: &Host, entry: &Entry<'s>) -> Option<(Self, bool)> {
        let host = self.fleet.population.having(&gateway.labels);
        let dialled =
            &self.asked(Direction::Inbound) & &at(Field::to, gateway.addresses.iter().map(member));
        let chain = self.chain.on(&host);
        let passing = chain.fates(dialled).filter(|(link, _)| link.action == Action::Allow);
        let (own, others): (Vec<_>, Vec<_>) = passing.partition(
            |(link, _)| matches!(link.by, Decider::Rule(rule) if std::ptr::eq(rule, &**entry.rule)),
        );
        let arriving =
            nat::as_arriving(entry, &Traffic::union_of(own.into_iter().map(|(_, part)| part)));
        let forwarded = &arriving & &Traffic::going(Direction::Forward);
        let connections = ends::connections(&forwarded);
        (!connections.is_empty()).then(|| (self.about(connections.at_present()), others.is_empty()))
    }

    /// What each of `hosts` does with the connections, whoever has sent them.
    fn receiving(&self, hosts: &Hosts) -> Result<Answers, Problem> {
        let subjects = self.subjects(hosts, Direction::Inbound, Field::to)?.into_iter();
        let each =
            subjects.map(|(name, fates, own)| self.end(&name, Direction::Inbound, &fates, &own));
        Ok(each.map(|reach| (reach.verdict, vec![reach])).collect())
    }

    fn about(&self, connections: Traffic) -> Self {
        let (chain, names) = (self.chain.clone(), self.names.clone());
        Self { chain, names, connections, senders: Default::default(), ..*self }
    }
}
