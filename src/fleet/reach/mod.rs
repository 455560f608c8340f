//! Who may connect to whom, by the source alone. Both ends count, where both are listed.

mod nat;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::chain::{Chain, Decider};
use super::ends::{End, at, member, pairs};
use super::entries::Entry;
use super::population::divide;
use super::{Fleet, Hosts, Population};
use crate::input::Problem;
use crate::policy::hosts::{Host, Labels, Names, Selector};
use crate::policy::{Account, Action, Pin, Service, Verdict};
use crate::ruleset::ordinary;
use crate::source::Source;
use crate::traffic::{Direction, Family, Field, Span, Traffic};

/// How many kinds of host may each get another answer.
const MOST_KINDS: usize = 10_000;

pub struct Question {
    /// What is connected to. Where its parts fare differently, the verdict is unknown.
    pub services: Vec<Service>,
    pub family: Option<Family>,
    /// Each is a host's name or an address.
    pub from: Option<String>,
    pub to: Option<String>,
    /// Who connects, on the client.
    pub user: Option<Account>,
    /// Those of the hosts to answer for.
    pub labels: Labels,
    pub now: Timestamp,
}

#[derive(Serialize)]
pub struct Answer {
    /// Only for a question about two ends.
    pub verdict: Option<Verdict>,
    pub hosts: Vec<Reach>,
}

/// What one host, or one kind of host, does.
#[derive(Serialize)]
pub struct Reach {
    pub name: String,
    pub direction: Direction,
    pub verdict: Verdict,
    /// That of the first of `reasons`.
    pub rule: String,
    /// Whom it lets pass.
    #[serde(flatten)]
    pub senders: Rc<Senders>,
    /// What lets them pass or, if nothing does, what refuses them.
    pub reasons: Vec<Reason>,
}

#[derive(PartialEq, Serialize)]
pub struct Reason {
    pub rule: String,
    /// What it is, and where it is written.
    pub summary: String,
    #[serde(flatten)]
    pub senders: Rc<Senders>,
}

#[derive(Default, PartialEq, Serialize)]
pub struct Senders {
    pub from: Vec<String>,
    /// The hosts that have one of those addresses. It is empty if they are all that there are.
    pub from_hosts: Vec<String>,
    /// `from`, with names in the place of hosts' addresses.
    #[serde(skip)]
    pub words: Vec<String>,
}

struct Inquiry<'s> {
    fleet: &'s Fleet<'s>,
    entries: &'s [Entry<'s>],
    chain: Rc<Chain<'s>>,
    /// The services and the addresses that the question gives.
    connections: Traffic,
    names: Rc<Names>,
    senders: RefCell<FxHashMap<Traffic, Rc<Senders>>>,
}

/// What decides on which pairs of addresses.
struct Fates<'s> {
    parts: Vec<(Decider<'s>, Action, Traffic)>,
    /// The pairs that nothing refuses.
    surely: Traffic,
    /// Those too that pass on some interface, or with some of the ports.
    maybe: Traffic,
}

/// A host, what it does, and the pairs of addresses that it is asked about.
type Subject<'s> = (String, Rc<Fates<'s>>, Traffic);

pub fn reach(source: &Source, question: &Question, pins: &[Pin]) -> Result<Answer, Problem> {
    let also = source.inventory.is_empty().then_some(&question.labels);
    let fleet = Fleet::new(source, Population::of(source, also));
    fleet.clashes().into_iter().next().map_or(Ok(()), |(problem, _)| Err(problem))?;
    let (senders, from) = party(source, question.from.as_deref(), Field::from)?;
    let (receivers, to) = party(source, question.to.as_deref(), Field::to)?;
    let (sender, receiver) = (senders.first().copied(), receivers.first());
    let mut entries = fleet.entries(&source.rules);
    entries.retain(|entry| !entry.rule.has_ended(question.now));
    let user = question.user.as_ref().map(|it| Field::USER.is(Field::USER.symbol(it.as_str())));
    let inquiry = Inquiry {
        chain: Chain::of_hosts(&fleet, &entries, pins).into(),
        entries: &entries,
        fleet: &fleet,
        connections: Traffic::all_of([
            Traffic::union_of(question.services.iter().map(connections_to)),
            question.family.map_or(Traffic::EVERYTHING, Traffic::of_family),
            user.unwrap_or(Traffic::EVERYTHING).at_present(),
            from,
            to,
        ]),
        names: source.inventory.names().into(),
        senders: RefCell::default(),
    };
    if inquiry.asked(Direction::Inbound).is_empty() {
        return Err(Problem::new("these ends have no address family in common"));
    }

    let is_leaving = (receiver.is_none() && question.to.is_some() && !source.inventory.is_empty())
        && (sender.is_some() || question.from.is_none());
    let own = |host: &&Host| fleet.population.having(&host.labels);
    let named =
        if is_leaving { &senders } else { &receivers }.iter().map(own).reduce(|a, b| &a | &b);
    let selector = Selector::of_labels(&question.labels);
    let hosts = &fleet.population.select(&selector) & &named.unwrap_or(Traffic::EVERYTHING);
    if hosts.is_empty() {
        return Err(Problem::new(format!("no host that is asked about has {selector}")));
    }
    let is_two_ended = question.from.is_some() && question.to.is_some();
    let (verdicts, hosts): (Vec<_>, Vec<_>) = match is_leaving {
        true => inquiry.leaving(&hosts)?,
        false => inquiry.through_nat(&hosts, sender, is_two_ended && receiver.is_some())?,
    }
    .into_iter()
    .unzip();
    if hosts.is_empty() {
        return Err(Problem::new("no host of the inventory is at either end of such a connection"));
    }
    let agreed = |all, one| if all == one { all } else { Verdict::Unknown };
    let verdict = verdicts.into_iter().reduce(agreed).filter(|_| is_two_ended);
    Ok(Answer { verdict, hosts: hosts.into_iter().flatten().collect() })
}

/// Unless the service says otherwise, these come from any port: a client chooses its own.
fn connections_to(service: &Service) -> Traffic {
    let Service { protocol, ports, source_ports, icmp_types, .. } = service;
    let within = |field: Field, spans: &[Span]| match spans {
        [] if protocol.has_ports() => !&field.is(0u8),
        [] => Traffic::EVERYTHING,
        spans => field.within(spans),
    };
    // An ICMP type lies where the top byte of a source port would.
    let types = icmp_types.iter().map(|it| Span::new(it.first << 8, it.last << 8 | 0xff));
    Traffic::all_of([
        Field::PROTOCOL.is(protocol.0),
        protocol.family().map_or(Traffic::EVERYTHING, Traffic::of_family),
        within(Field::PORT, ports),
        within(Field::SOURCE_PORT, &Span::merged(types.chain(source_ports.clone()).collect())),
    ])
}

/// The hosts that `text` names or is an address of, and the packets that have it at this `end`.
fn party<'s>(
    source: &'s Source,
    text: Option<&str>,
    end: End,
) -> Result<(Vec<&'s Host>, Traffic), Problem> {
    let Some(text) = text.map(str::trim) else { return Ok((Vec::new(), Traffic::EVERYTHING)) };
    if let Ok(address) = text.parse() {
        let hosts = source.inventory.hosts().filter(|host| host.addresses.contains(&address));
        return Ok((hosts.collect(), at(end, [member(&address)])));
    }
    let host = source.inventory.find(text)?;
    if host.addresses.is_empty() {
        return Err(source.problem(&host.place, format!("host `{}` has no `address`", host.name)));
    }
    Ok((vec![host], at(end, host.addresses.iter().map(member))))
}

impl<'s> Inquiry<'s> {
    fn asked(&self, direction: Direction) -> Traffic {
        (&ordinary(direction) & &self.connections).within_limits()
    }

    /// For a server that is none of the inventory.
    fn leaving(&self, hosts: &Hosts) -> Result<Vec<(Verdict, Vec<Reach>)>, Problem> {
        let subjects = self.subjects(hosts, Direction::Outbound, Field::from)?.into_iter();
        let each =
            subjects.map(|(name, sent, own)| self.end(&name, Direction::Outbound, &sent, &own));
        Ok(each.map(|reach| (reach.verdict, vec![reach])).collect())
    }

    /// For each of `hosts`, the verdict of both ends. With `shows_both`, each end speaks for itself.
    fn arriving(
        &self,
        hosts: &Hosts,
        sender: Option<&Host>,
        shows_both: bool,
    ) -> Result<Vec<(Verdict, Vec<Reach>)>, Problem> {
        let leaving = &self.asked(Direction::Outbound) & &self.fleet.own(Field::from);
        let sent = Fates::new(
            self.chain
                .about(&leaving)
                .fates(leaving)
                .map(|(it, part)| (it.by.clone(), it.action, part)),
        );
        let answer = |(name, received, own): Subject<'s>| {
            let receiving = |fates, pairs| self.end(&name, Direction::Inbound, fates, pairs);
            if sender.is_some_and(|host| host.name == name) {
                let loopback = Fates::new([(Decider::Baseline, Action::Allow, own.clone())]);
                return (Verdict::Allow, vec![receiving(&loopback, &own)]);
            }
            let admitted = &own & &received.maybe;
            let (maybe, surely) =
                (&admitted & &sent.maybe, &(&own & &received.surely) & &sent.surely);
            let best =
                [&surely, &maybe, &admitted].into_iter().find(|it| !it.is_empty()).unwrap_or(&own);
            let mut whole = receiving(&received, if maybe.is_empty() { best } else { &maybe });
            if maybe.is_empty() && !admitted.is_empty() {
                whole = receiving(&sent, &admitted);
                whole.reasons.iter_mut().for_each(|reason| reason.summary += ", on the sender");
            } else if !maybe.is_empty() && surely.is_empty() {
                whole.verdict = Verdict::Unknown;
            }
            let Some(sender) = sender.filter(|_| shows_both) else {
                return (whole.verdict, vec![whole]);
            };
            let ends = vec![
                self.end(&sender.name, Direction::Outbound, &sent, best),
                receiving(&received, best),
            ];
            let first_refusal = ends
                .iter()
                .map(|end| end.verdict)
                .find(|it| matches!(it, Verdict::Deny | Verdict::Reject));
            (first_refusal.unwrap_or(whole.verdict), ends)
        };
        Ok(self.subjects(hosts, Direction::Inbound, Field::to)?.into_iter().map(answer).collect())
    }

    /// By name. Without an inventory, each is a kind of host.
    fn subjects(
        &self,
        hosts: &Hosts,
        direction: Direction,
        end: End,
    ) -> Result<Vec<Subject<'s>>, Problem> {
        let (population, asked) = (&self.fleet.population, self.asked(direction));
        let (chain, all_pairs) = (self.chain.about(&asked), pairs(&asked));
        let most = MOST_KINDS.max(population.listed.len());
        let kinds =
            divide(hosts, chain.0.iter().map(|link| &link.hosts), most).ok_or_else(|| {
                Problem::new(format!("the answer differs among more than {most} kinds of host"))
                    .hint("ask about some of them, with `--label`")
            })?;
        let mut subjects = Vec::new();
        for kind in kinds {
            let chain = chain.on(&kind);
            let fates = Rc::new(Fates::new(
                chain.fates(asked.clone()).map(|(it, part)| (it.by.clone(), it.action, part)),
            ));
            if !population.is_listed() {
                subjects.push((
                    population.whom(&kind).description,
                    fates.clone(),
                    all_pairs.clone(),
                ));
            }
            for host in population.members(&kind) {
                let own = match host.addresses.is_empty() {
                    true => all_pairs.clone(),
                    false => &all_pairs & &at(end, host.addresses.iter().map(member)),
                };
                subjects.extend((!own.is_empty()).then(|| (host.name.clone(), fates.clone(), own)));
            }
        }
        subjects.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(subjects)
    }

    /// What one end does with `pairs`.
    fn end(&self, name: &str, direction: Direction, fates: &Fates<'_>, pairs: &Traffic) -> Reach {
        let passing = pairs & &fates.maybe;
        let is_reason = |action: Action| (action == Action::Allow) != passing.is_empty();
        let parts = fates
            .parts
            .iter()
            .filter(|(_, action, part)| is_reason(*action) && part.overlaps(pairs));
        let verdict = match parts.clone().next() {
            _ if pairs.overlaps(&fates.surely) => Verdict::Allow,
            _ if !passing.is_empty() => Verdict::Unknown,
            Some((_, Action::Reject, _)) => Verdict::Reject,
            _ => Verdict::Deny,
        };
        let reasons = Vec::from_iter(parts.map(|(by, _, part)| Reason {
            rule: by.name(),
            summary: by.to_string(),
            senders: self.senders(&(part & &passing)),
        }));
        let rule = reasons.first().map(|reason| reason.rule.clone()).unwrap_or_default();
        Reach {
            name: name.into(),
            direction,
            verdict,
            rule,
            senders: self.senders(&passing),
            reasons,
        }
    }

    fn senders(&self, pairs: &Traffic) -> Rc<Senders> {
        let addresses = pairs.in_fields(&[Field::FAMILY, Field::from(Family::V6)]);
        let mut known = self.senders.borrow_mut();
        known
            .entry(addresses)
            .or_insert_with_key(|it| Rc::new(Senders::new(it, &self.names)))
            .clone()
    }
}

impl<'s> Fates<'s> {
    fn new(fates: impl IntoIterator<Item = (Decider<'s>, Action, Traffic)>) -> Self {
        let parts =
            Vec::from_iter(fates.into_iter().map(|(by, action, part)| (by, action, pairs(&part))));
        let [allowed, refused] = [true, false].map(|allows| {
            let own = parts.iter().filter(|(_, action, _)| (*action == Action::Allow) == allows);
            Traffic::union_of(own.map(|(.., part)| part.clone()))
        });
        Self { surely: !&refused, maybe: !&(&refused - &allowed), parts }
    }
}

impl Senders {
    fn new(addresses: &Traffic, names: &Names) -> Self {
        let mut senders = Self::default();
        for family in Family::ALL {
            let field = Field::from(family);
            let own = (addresses & &Traffic::of_family(family)).in_fields(&[field]);
            for span in own.split(field).into_iter().flat_map(|(spans, _)| spans) {
                senders.add(family, span, names);
            }
        }
        senders.from_hosts.sort();
        senders.from_hosts.dedup();
        let mut seen = BTreeSet::new();
        senders.words.retain(|word| seen.insert(word.clone()));
        senders
    }

    fn add(&mut self, family: Family, span: Span, names: &Names) {
        if span == Field::from(family).all() {
            self.from.push(family.describe(span));
            return self.words.push(format!("any {family} address"));
        }
        let hosts = names.range(family.address(span.first)..=family.address(span.last));
        self.from_hosts.extend(hosts.clone().flat_map(|(_, names)| names).cloned());
        // Hosts with neighbouring addresses are no range to anyone who reads this.
        if hosts.clone().count() as u128 > span.last - span.first {
            self.from.extend(hosts.clone().map(|(address, _)| address.to_string()));
            self.words.extend(hosts.flat_map(|(_, names)| names).cloned());
        } else {
            self.from.push(family.describe(span));
            self.words.push(family.describe(span));
        }
    }
}
