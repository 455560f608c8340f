//! What changes although every new connection keeps its verdict.

use super::facts::Scope;
use super::finding::{Effect, Finding, Findings};
use super::firewall::Firewall;
use super::walk::{Verdicts, Walk};
use crate::input::Problem;
use crate::policy::Action;
use crate::render::{Key, Pattern};
use crate::ruleset::names::opposite;
use crate::text::{count, listing};
use crate::traffic::{Family, Span, Traffic};

/// Says what happens to a family that the input does not speak for.
pub fn missing_family(firewall: &Firewall) -> Option<String> {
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

pub fn logging(firewall: &Firewall) -> Option<String> {
    let places =
        Vec::from_iter(firewall.rules().filter(|rule| rule.logs).map(|rule| &rule.origin.place));
    let listed = listing(places.iter().map(ToString::to_string));
    (!places.is_empty()).then(|| {
        format!("{listed}: only rules with `log: true` and the defaults under `log` log now, under their own names")
    })
}

pub fn invalid() -> String {
    "the original forwarded invalid packets of allowed connections, which a closed default drops.\n    \
     If some connections pass this host in one direction only, add `invalid: { forward: rules }` to `defaults`."
        .into()
}

/// Adds the allowed connections that could not work before, because their replies were dropped.
pub fn dropped_replies(
    firewall: &Firewall,
    opening: &Scope,
    after: &Verdicts,
    findings: &mut Findings,
) -> Result<(), Problem> {
    const REASON: &str = "it dropped replies too, which the baseline lets through";
    let back = opposite(opening.direction);
    let scope = Scope::following(firewall, back);
    let walk = Walk::new(firewall, back, &scope.all, |rule| scope.assumed(rule))?;
    let allowed = &opening.all & &(&after.allow - &Traffic::after_dnat()).possibly();
    for (_, visit) in walk.decisions().iter().filter(|(action, _)| *action != Action::Allow) {
        let requests = Pattern::all_of(&visit.taken, back).into_iter().filter_map(request);
        let broken = &allowed & &Traffic::union_of(requests.map(|pattern| pattern.traffic()));
        if broken.overlaps(&opening.checked) {
            findings.add(&visit.rule.origin, Effect::MoreOpen, REASON, opening, &broken);
        }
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
            Key::Family | Key::Protocol | Key::User | Key::Group | Key::Time => key,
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

/// The first few of [`dropped_replies`]. A block list ahead of the accept for replies gives one
/// for each of its lines, which would bury the other notes.
pub fn summary(replies: &[Finding]) -> Vec<String> {
    const SHOWN: usize = 3;
    let mut notes = Vec::from_iter(replies.iter().take(SHOWN).map(Finding::to_string));
    if replies.len() > SHOWN {
        notes.push(format!(
            "{} dropped replies too; --json lists them",
            count(replies.len() - SHOWN, "more rule")
        ));
    }
    notes
}
