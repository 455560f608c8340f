//! A `match`, spread over as many kernel rules as its lists and families need.

use super::condition::{self, Key};
use super::names::set_name;
use crate::policy::{Account, Endpoint, Interface, Match, Service};
use crate::ruleset::{Expr, SetRef, Source, resolved};
use crate::traffic::{Direction, Family, Protocol, Span};

/// Which packets of a matching connection a rule looks for, and where it finds their fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    Request,
    Reply,
    /// Requests, by the addresses and ports that they had before NAT.
    DialledRequest,
    DialledReply,
}

/// The conditions of one kernel rule.
#[derive(Clone)]
pub struct Case {
    pub exprs: Vec<Expr>,
    pub protocol: Option<Protocol>,
    pub family: Option<Family>,
}

/// Between them, the cases match what `matches` does for connections in `direction`.
pub fn cases(matches: &Match, direction: Direction, view: View) -> Vec<Case> {
    let is_dialled = direction == Direction::Published
        || matches!(view, View::DialledRequest | View::DialledReply);
    let view = if is_dialled && view == View::Request { View::DialledRequest } else { view };
    let singly: Vec<_> =
        matches.services.iter().filter(|_| is_dialled).flat_map(one_span_each).collect();
    let services: Vec<_> = match if is_dialled { &singly[..] } else { &matches.services[..] } {
        [] => vec![None],
        services => services.iter().map(Some).collect(),
    };
    let mut cases = Vec::new();
    for service in services {
        for family in families(matches, service) {
            let mut choices = interfaces(matches, direction, view);
            if let Some(family) = family {
                let (from, to) = view.addresses(family);
                // A published packet has met no SNAT yet, so its header still has the sender. Testing
                // the header lets the rule be compared with all others.
                let from = if direction == Direction::Published {
                    View::Request.addresses(family).0
                } else {
                    from
                };
                choices.push(vec![condition::family(family)]);
                choices.extend(matches.from.iter().map(|end| endpoint(end, family, from)));
                choices.extend(matches.to.iter().map(|end| endpoint(end, family, to)));
            }
            choices.extend(service.map(|service| vec![transport(service, view)]));
            choices.extend(circumstances(matches, direction, view));
            let protocol = service.map(|service| service.protocol);
            cases.extend(every_combination(choices).into_iter().map(|exprs| Case {
                exprs,
                protocol,
                family,
            }));
        }
    }
    cases
}

/// `nft` gives a list of dialled ports no type, and then cannot read its own listing of it.
fn one_span_each(service: &Service) -> Vec<Service> {
    let singly = |spans: &[Span]| {
        if spans.is_empty() {
            vec![Vec::new()]
        } else {
            spans.iter().map(|span| vec![*span]).collect()
        }
    };
    let with_ports = |ports: Vec<Span>| {
        singly(&service.source_ports).into_iter().map(move |source_ports| Service {
            ports: ports.clone(),
            source_ports,
            ..service.clone()
        })
    };
    singly(&service.ports).into_iter().flat_map(with_ports).collect()
}

/// Addresses and ICMP types mean something only once the family is known.
fn families(matches: &Match, service: Option<&Service>) -> Vec<Option<Family>> {
    let of_protocol = service.and_then(|service| service.protocol.family());
    if matches.family.is_none()
        && of_protocol.is_none()
        && matches.from.is_none()
        && matches.to.is_none()
    {
        return vec![None];
    }
    let fits =
        |family: &Family| [matches.family, of_protocol].iter().flatten().all(|only| only == family);
    Family::ALL.into_iter().filter(fits).map(Some).collect()
}

fn interfaces(matches: &Match, direction: Direction, view: View) -> Vec<Vec<Vec<Expr>>> {
    let (mut near, mut far) = (Source::IN_INTERFACE, Source::OUT_INTERFACE);
    if (direction == Direction::Outbound) != view.is_reply() {
        std::mem::swap(&mut near, &mut far);
    }
    let any_of = |source, names: &[Interface]| {
        Vec::from_iter(names.iter().map(|name| condition::equals(source, &name.pattern())))
    };
    let choices = [any_of(near, &matches.interfaces), any_of(far, &matches.out_interfaces)];
    choices.into_iter().filter(|choice| !choice.is_empty()).collect()
}

fn endpoint(endpoint: &Endpoint, family: Family, source: Source) -> Vec<Vec<Expr>> {
    let listed = endpoint.addresses.of(family);
    let listed =
        (!listed.is_empty()).then(|| condition::among(source, Key::address(family), listed));
    let sets = endpoint
        .sets
        .iter()
        .map(|set| condition::lookup(source, SetRef::Named(set_name(set, family))));
    let names = endpoint.names.iter().map(|name| resolved::name_set(name, family));
    let networks = endpoint.networks.iter().filter(|it| Family::split(**it).0 == family);
    let names = names.chain(networks.copied().map(resolved::network_set));
    let names = names.map(|set| condition::lookup(source, SetRef::Named(set)));
    listed.into_iter().chain(sets).chain(names).collect()
}

/// The choices for `ipsec`, `user` and `group`. A reply has no socket of this host behind it.
fn circumstances(matches: &Match, direction: Direction, view: View) -> Vec<Vec<Vec<Expr>>> {
    let is_leaving = (direction == Direction::Outbound) != view.is_reply();
    let any_of = |source, accounts: &[Account], set: fn(&Account) -> String| {
        let accounts = accounts.iter().filter(|_| !view.is_reply());
        Vec::from_iter(accounts.map(|it| condition::lookup(source, SetRef::Named(set(it)))))
    };
    let choices = [
        Vec::from_iter(matches.ipsec.map(|is_set| condition::ipsec(is_leaving, is_set))),
        any_of(Source::USER, &matches.users, resolved::user_set),
        any_of(Source::GROUP, &matches.groups, resolved::group_set),
    ];
    choices.into_iter().filter(|choice| !choice.is_empty()).collect()
}

fn transport(service: &Service, view: View) -> Vec<Expr> {
    let (source_port, port) = match view {
        View::Request => (Source::SOURCE_PORT, Source::PORT),
        View::Reply => (Source::PORT, Source::SOURCE_PORT),
        View::DialledRequest | View::DialledReply => {
            (Source::DIALLED_SOURCE_PORT, Source::DIALLED_PORT)
        }
    };
    let mut exprs = condition::equals(Source::PROTOCOL, &[service.protocol.0]);
    exprs.extend(condition::among(source_port, Key::PORT, &service.source_ports));
    exprs.extend(condition::among(port, Key::PORT, &service.ports));
    if matches!(view, View::Request | View::DialledRequest) {
        let key =
            if service.protocol == Protocol::ICMP { Key::ICMP_TYPE } else { Key::ICMPV6_TYPE };
        exprs.extend(condition::among(Source::ICMP_TYPE, key, &service.icmp_types));
    }
    exprs
}

fn every_combination(choices: Vec<Vec<Vec<Expr>>>) -> Vec<Vec<Expr>> {
    choices.into_iter().fold(vec![Vec::new()], |mut so_far, mut choice| {
        if let ([exprs], [only]) = (&mut so_far[..], &mut choice[..]) {
            exprs.append(only);
            return so_far;
        }
        so_far
            .iter()
            .flat_map(|exprs| choice.iter().map(move |option| [&exprs[..], option].concat()))
            .collect()
    })
}

impl View {
    fn is_reply(self) -> bool {
        matches!(self, Self::Reply | Self::DialledReply)
    }

    /// Where the addresses of a match's `from` and `to` are.
    pub fn addresses(self, family: Family) -> (Source, Source) {
        match (self, family) {
            (Self::Request, Family::V4) => (Source::FROM_V4, Source::TO_V4),
            (Self::Request, Family::V6) => (Source::FROM_V6, Source::TO_V6),
            (Self::Reply, Family::V4) => (Source::TO_V4, Source::FROM_V4),
            (Self::Reply, Family::V6) => (Source::TO_V6, Source::FROM_V6),
            (_, Family::V4) => (Source::DIALLED_FROM_V4, Source::DIALLED_TO_V4),
            (_, Family::V6) => (Source::DIALLED_FROM_V6, Source::DIALLED_TO_V6),
        }
    }
}

impl Case {
    /// The conditions with `test` right after the protocol's. `nft` leaves the protocol out of its
    /// listing where a test implies it, and cannot read a dialled port that comes before that test.
    pub fn with_protocol_test(&self, test: &[Expr]) -> Vec<Expr> {
        let protocol = self.exprs.iter().position(|expr| expr.loads(Source::PROTOCOL));
        let (before, after) =
            self.exprs.split_at(protocol.map_or(self.exprs.len(), |load| load + 2));
        [before, test, after].concat()
    }
}
