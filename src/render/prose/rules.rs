//! Rules and matches in words, with their values as a source states them.

use jiff::Timestamp;

use super::{Condition, InWords, directions, ipsec, sentence};
use crate::policy::{
    Cap, Endpoint, Helper, Interface, Limit, Match, NatAction, NatKind, Rule, Service, Translation,
};
use crate::render::term::{self, Term};
use crate::render::{Clause, Key, Pattern};
use crate::text::count;
use crate::traffic::{Direction, Family, Span};

/// What ends the words for a rule that has this `end`.
pub fn until(end: Option<Timestamp>) -> String {
    end.map_or(String::new(), |end| format!(" until {end}"))
}

/// `ftp helper for inbound tcp 21`
pub fn helpers(rule: &Rule) -> String {
    let helped = &rule.matches.helped;
    let mut names =
        Vec::from_iter(helped.iter().filter_map(|it| Some(Helper::of(it.protocol)?.name())));
    names.dedup();
    let matches = Match { services: helped.clone(), ..rule.matches.clone() };
    format!("{} helper for {}{}", names.join(" and "), matches.in_words(), until(rule.expires))
}

/// A rule's limits, if it has any: `at most 10/minute`.
pub fn limits(rule: &Rule) -> Option<String> {
    let each = rule.limit.iter().map(Limit::in_words).chain(rule.cap.iter().map(Cap::in_words));
    rule.is_limited().then(|| format!("at most {}", Vec::from_iter(each).join(" and ")))
}

impl InWords for Rule {
    fn in_words(&self) -> String {
        let except = self.except.iter().map(|one| format!(" except {}", conditions(one)));
        let limit = limits(self).map(|limits| format!(", {limits}"));
        let rest = String::from_iter(except.chain([until(self.expires)]).chain(limit));
        match &self.nat {
            Some(action) => nat(action, &self.matches, &rest),
            None => format!("{} {}{rest}", self.action, self.matches.in_words()),
        }
    }
}

/// `dnat inbound tcp 8443 on eth0, sent to 10.0.0.2:443`, with `rest` behind the match.
fn nat(action: &NatAction, matches: &Match, rest: &str) -> String {
    let is_source = !action.kind.rewrites_destination();
    let matched = match is_source && matches.directions == action.kind.directions() {
        true => conditions(matches),
        false => matches.in_words(),
    };

    // The words start with the kind, so a redirect need not say so again.
    let kind = if is_source { action.kind } else { NatKind::Dnat };
    let is_plain = action.addresses.is_empty() && action.ports.is_none();
    let results = action.translations().into_iter().filter(|_| !is_plain);
    let results = results.map(|it| Translation { kind, ..it }.to_string());
    let translations = results.reduce(|one, other| format!("{one} or {other}"));
    let hairpin = action.hairpin.as_ref().map(|clients| match end(Key::From, clients) {
        Some(listed) => format!("with hairpin {listed}"),
        None => "with hairpin".into(),
    });
    let results = translations.into_iter().chain(hairpin).map(|it| format!(", {it}"));
    format!("{} {matched}{rest}{}", action.kind, String::from_iter(results))
}

impl InWords for Limit {
    fn in_words(&self) -> String {
        let bursts = (self.burst != self.count).then(|| format!("in bursts of {}", self.burst));
        let per_source = self.per_source.then(|| "per source".into());
        sentence([Some(self.rate()), bursts, per_source].into_iter().flatten())
    }
}

impl InWords for Cap {
    fn in_words(&self) -> String {
        let per_source = if self.per_source { " per source" } else { "" };
        count(self.connections as usize, "open connection") + per_source
    }
}

impl InWords for Match {
    fn in_words(&self) -> String {
        format!("{} {}", directions(&self.directions), conditions(self))
    }
}

/// All of a match but its directions.
fn conditions(matches: &Match) -> String {
    let service = |service: &Service| {
        let numbers =
            |key, spans: &[Span]| Condition::new(key, spans.iter().copied().map(term::range));
        let conditions = [
            Condition::new(Key::Protocol, std::iter::once(service.protocol.to_string())),
            numbers(Key::Port, &service.ports),
            numbers(Key::SourcePort, &service.source_ports),
            numbers(Key::IcmpType, &service.icmp_types),
        ];
        sentence(conditions.iter().flatten())
    };
    let names =
        |key, names: &[Interface]| Condition::new(key, names.iter().map(Interface::to_string));
    let conditions = [
        Condition::new(Key::Family, matches.family.iter().map(Family::to_string)),
        Condition::new(Key::Protocol, matches.services.iter().map(service)),
        matches.from.as_ref().and_then(|from| end(Key::From, from)),
        matches.to.as_ref().and_then(|to| end(Key::To, to)),
        names(Key::InInterface, &matches.interfaces),
        names(Key::OutInterface, &matches.out_interfaces),
        Condition::new(Key::User, matches.users.iter().map(ToString::to_string)),
        Condition::new(Key::Group, matches.groups.iter().map(ToString::to_string)),
        Condition::new(Key::InIpsec, matches.ipsec.into_iter().map(ipsec)),
    ];
    sentence(conditions.iter().flatten())
}

fn end(key: Key, Endpoint { addresses, sets, names, .. }: &Endpoint) -> Option<Condition> {
    let mut words = Vec::from_iter(sets.iter().map(ToString::to_string));
    words.extend(names.iter().map(ToString::to_string));
    words.extend(addresses.members().map(|(family, span)| family.describe(span)));
    Condition::new(key, words.into_iter())
}

/// A clause with the values that a source would give it: `inbound tcp port 22 except from 192.0.2.7`.
pub fn clause(clause: &Clause, direction: Direction) -> String {
    let words = |pattern: &Pattern| {
        let terms = Term::all_of(pattern, direction).into_iter();
        let conditions = terms.filter_map(|term| Condition::new(term.key, term.values.into_iter()));
        sentence(conditions.map(|condition| match condition.key {
            Key::Port => format!("port {condition}"),
            _ => condition.to_string(),
        }))
    };
    let except = clause.except.iter().map(|pattern| format!(" except {}", words(pattern)));
    format!("{direction} {}{}", words(&clause.pattern), String::from_iter(except))
}
