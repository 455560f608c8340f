//! What changes although every new connection keeps its verdict.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::document::Document;
use super::facts::Scope;
use super::finding::{Effect, Findings};
use super::firewall::Firewall;
use super::managed::Manager;
use super::walk::{Verdicts, Ways};
use crate::input::Problem;
use crate::policy::Action;
use crate::render::{Key, Pattern};
use crate::ruleset::names::opposite;
use crate::text::listing;
use crate::traffic::{Direction, Family, Field, Protocol, Span, Traffic};

pub fn all(firewall: &Firewall, document: &Document) -> Vec<String> {
    let notes = [
        missing_family(firewall),
        unfiltered(firewall),
        managed(firewall),
        left_out(firewall),
        targets(firewall, document),
        pinned(document),
        logging(firewall),
        document.invalid.contains(&Direction::Forward).then(one_way),
    ];
    notes.into_iter().flatten().collect()
}

/// Says what happens to a family that the input does not speak for.
fn missing_family(firewall: &Firewall) -> Option<String> {
    let missing = Family::ALL.into_iter().find(|family| !firewall.families.contains(family))?;
    let (name, tool) = match missing {
        Family::V4 => ("IPv4", "iptables-save"),
        Family::V6 => ("IPv6", "ip6tables-save"),
    };
    Some(format!(
        "the input says nothing about {name}, so {name} was not compared.\n    \
         It gets the same defaults, and every rule that names no address, which may open or close it.\n    \
         To keep it as it is, also give the output of {tool}."
    ))
}

fn unfiltered(firewall: &Firewall) -> Option<String> {
    let policies =
        firewall.tables.iter().flat_map(|table| &table.chains).filter_map(|it| it.base.as_ref());
    let mut rules = firewall.rules().chain(policies.map(|(_, policy)| policy));
    rules.all(|rule| rule.action().is_none_or(|action| action == Action::Allow)).then(|| {
        "the input drops nothing, so the result allows everything. Is the `filter` table missing?".into()
    })
}

fn managed(firewall: &Firewall) -> Option<String> {
    let names = Vec::from_iter(
        Manager::all_in(firewall).difference(&firewall.left_out).map(|it| it.name()),
    )
    .join(",");
    (!names.is_empty()).then(|| {
        format!("some rules belong to programs that go on managing them. `--without {names}` leaves those out.")
    })
}

fn left_out(firewall: &Firewall) -> Option<String> {
    let names = Vec::from_iter(firewall.left_out.iter().map(|it| it.name())).join(", ");
    (!names.is_empty()).then(|| {
        format!(
            "the drops, NAT and published ports of {names} are left out, and were not compared.\n    \
             What their rules accept is kept where a closed default would cut it."
        )
    })
}

fn targets(firewall: &Firewall, document: &Document) -> Option<String> {
    let translations = document.drafts.iter().filter_map(|draft| draft.nat);
    let forwarding = translations
        .filter(|it| it.kind.rewrites_destination() && firewall.arrival(it) == Direction::Forward);
    let targets = BTreeSet::from_iter(forwarding.filter_map(|it| it.address));
    (firewall.addresses.is_none() && !targets.is_empty()).then(|| {
        let targets = listing(targets.iter().map(ToString::to_string));
        format!("the targets of DNAT are taken for other machines: {targets}")
    })
}

fn pinned(document: &Document) -> Option<String> {
    let ssh = &Field::PROTOCOL.is(Protocol::TCP.0) & &Field::PORT.is(22u8);
    let mut diverting = document
        .drafts
        .iter()
        .filter(|it| it.nat.is_some_and(|nat| nat.kind.rewrites_destination()));
    diverting.any(|draft| draft.clause.traffic().overlaps(&ssh)).then(|| {
        "NAT takes port 22, which it cannot while that is pinned. Give the pin a `to` or an `interface` that spares it.".into()
    })
}

fn logging(firewall: &Firewall) -> Option<String> {
    let places = BTreeSet::from_iter(
        firewall.rules().filter(|rule| rule.logs).map(|rule| &rule.origin.place),
    );
    let listed = listing(places.iter().map(ToString::to_string));
    (!places.is_empty()).then(|| {
        format!("{listed}: only rules with `log: true` and the defaults under `log` log now, under their own names")
    })
}

fn one_way() -> String {
    "the original forwards invalid packets, so `invalid: { forward: rules }` leaves them to the rules.\n    \
     Take that out of `defaults` unless some connections pass this host in one direction only."
        .into()
}

/// Adds the allowed connections that could not work before, because their replies were dropped.
pub fn dropped_replies(
    ways: &Ways<'_>,
    opening: &Scope,
    after: &Verdicts,
    findings: &mut Findings,
) -> Result<(), Problem> {
    const REASON: &str = "it dropped replies too, which the baseline lets through";
    let back = opposite(opening.direction);
    let scope = Scope::following(ways.firewall, back);
    let walk = ways.walk(back, &scope.all, &|_, test| scope.assumed(test))?;
    let allowed = LazyCell::new(|| &opening.all & &after.allow.possibly_without_dnat());
    for (_, visit) in walk.decisions().iter().filter(|(action, _)| *action != Action::Allow) {
        let requests = Pattern::all_of(&visit.taken, back).into_iter().filter_map(request);
        let broken = &*allowed & &Traffic::union_of(requests.map(|pattern| pattern.traffic()));
        findings.add(&visit.rule.origin, Effect::MoreOpen, REASON, opening, &broken);
    }
    Ok(())
}

/// The packets that `reply` answers.
fn request(reply: Pattern) -> Option<Pattern> {
    let mirrored = reply.0.into_iter().map(|(key, values)| {
        let key = match key {
            Key::Port => Key::SourcePort,
            Key::SourcePort => Key::Port,
            Key::From => Key::To,
            Key::To => Key::From,
            Key::InInterface => Key::OutInterface,
            Key::OutInterface => Key::InInterface,
            Key::FromName => Key::ToName,
            Key::ToName => Key::FromName,
            Key::InIpsec => Key::OutIpsec,
            Key::OutIpsec => Key::InIpsec,
            Key::Family | Key::Protocol | Key::User | Key::Group => key,
            Key::Time | Key::FromNetwork => key,
            Key::IcmpType => {
                let family = values.first()?.0;
                let (ping, pong) = if family == Some(Family::V4) { (8u8, 0) } else { (128, 129) };
                let has_pong =
                    values.iter().any(|(_, span)| (span.first..=span.last).contains(&pong));
                return has_pong.then(|| (key, vec![(family, Span::one(ping))]));
            }
        };
        Some((key, values))
    });
    mirrored.collect::<Option<_>>().map(Pattern)
}
