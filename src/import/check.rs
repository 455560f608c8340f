//! Compares the compiled result with the original, and finds the rule behind each difference.

use std::collections::BTreeMap;

use super::facts::Scope;
use super::finding::{Effect, Findings};
use super::firewall::{Firewall, Origin, Rule};
use super::walk::{Verdicts, Visit, Walk};
use crate::input::Problem;
use crate::policy::Policy;
use crate::ruleset::{self, Cache, Expr, Step, compile};
use crate::traffic::{Direction, Traffic};

const UNSTATED: &str = "a source cannot state exactly what this matches";
const CODES: &str = "a source cannot tell the codes of one ICMP type apart";
const PUBLISHED: &str =
    "what this or any DNAT forwards is `published` traffic, which is open until you close it";

/// What the kernel would do with `policy`.
pub fn verdicts(policy: &Policy) -> Verdicts {
    let (mut compiled, cache) = (compile(Some(policy), &[]), Cache::default());
    let allow = cache.allowed(&compiled);
    // The evaluator takes a reject for a drop. With each reject an accept, what is left is the drops.
    let chains = compiled.tables.iter_mut().flat_map(|table| &mut table.chains);
    for rule in chains.flat_map(|chain| &mut chain.rules) {
        if let [tests @ .., Expr::Reject { .. }] = rule.exprs() {
            *rule = ruleset::Rule::new([tests, &[Expr::ACCEPT]].concat(), Default::default());
        }
    }
    let not_dropped = cache.allowed(&compiled);
    Verdicts { deny: !&not_dropped, reject: &not_dropped - &allow, allow }
}

/// Adds every difference for the new connections of `scope`.
pub fn compare(
    firewall: &Firewall,
    scope: &Scope,
    after: &Verdicts,
    findings: &mut Findings,
) -> Result<(), Problem> {
    let packets = &scope.all & &scope.possible;
    let walk = Walk::new(firewall, scope.direction, &packets, |rule| rule.matches.clone())?;
    let before = &walk.verdicts;
    let differences = [
        (Effect::MoreOpen, &(&before.deny | &before.reject) & &after.allow),
        (Effect::MoreClosed, &before.allow - &after.allow),
        (
            Effect::RefusedDifferently,
            &(&before.deny & &after.reject) | &(&before.reject & &after.deny),
        ),
    ];
    for (effect, difference) in differences {
        let published = &difference & &Traffic::going(Direction::Published);
        if let Some(rule) = firewall.first_dnat().filter(|_| published.overlaps(&scope.checked)) {
            findings.add(&rule.origin, effect, PUBLISHED, scope, &published);
        }
        let difference = &difference - &published;
        if difference.overlaps(&scope.checked) {
            blame(&walk.visits, scope, &difference, |origin, reason, traffic| {
                findings.add(origin, effect, reason, scope, traffic);
            });
        }
    }
    let affected = |visit: &Visit<'_>| loss(visit.rule).map(|_| &visit.asks & &packets);
    for (rule, asked) in by_rule(&walk.visits, affected) {
        if let Some(loss) = loss(rule).filter(|_| asked.overlaps(&scope.checked)) {
            findings.add(&rule.origin, Effect::NotImported, &loss, scope, &asked);
        }
    }
    Ok(())
}

/// Adds what is lost whether or not a new connection gets to it.
pub fn losses(firewall: &Firewall, findings: &mut Findings) {
    for rule in firewall.rules() {
        if let Some(loss) = loss(rule) {
            findings.entry(&rule.origin, Effect::NotImported, &loss);
        }
    }
    for (place, reason) in &firewall.unread {
        findings.entry(&Origin { place: place.clone(), text: None }, Effect::NotImported, reason);
    }
}

/// What `rule` does besides filtering, as the reason of a finding.
fn loss(rule: &Rule) -> Option<String> {
    const NAT: &str =
        "fwagent does no NAT; unless this rule stays loaded, what relies on it is cut";
    let other = |what| format!("fwagent only filters; {what} stops unless this rule stays loaded");
    rule.then.translation().map(|_| NAT.into()).or_else(|| rule.side_effect.as_ref().map(other))
}

/// Reports all of `difference`, each part with the rule that it is due to.
fn blame(
    visits: &[Visit<'_>],
    scope: &Scope,
    difference: &Traffic,
    mut report: impl FnMut(&Origin, &str, &Traffic),
) {
    // The packets that a rule treats otherwise than the translation assumed.
    let deviations = by_rule(visits, |visit| {
        let (real, assumed) = (&visit.rule.matches, scope.assumed(visit.rule));
        (visit.rule.then != Step::Continue && *real != assumed)
            .then(|| &visit.reaching & &(&(real - &assumed) | &(&assumed - real)))
    });
    let (mut any, mut several) = (Traffic::NOTHING, Traffic::NOTHING);
    for (_, deviating) in &deviations {
        several = &several | &(&any & deviating);
        any = &any | deviating;
    }

    // A rule is named if it makes a difference alone, or with others where none does alone.
    let alone = Vec::from_iter(
        deviations.iter().map(|(_, deviating)| &(deviating - &several) & difference),
    );
    let unexplained = difference - &Traffic::union_of(alone.iter().map(Traffic::possibly));
    for ((rule, deviating), alone) in deviations.iter().zip(&alone) {
        let part = alone | &(deviating & &unexplained);
        if part.overlaps(&scope.checked) {
            let reason = match &rule.unstatable[..] {
                [] => UNSTATED.into(),
                unstatable => format!("a source cannot state {}", unstatable.join(" or ")),
            };
            report(&rule.origin, &reason, &part);
        }
    }

    let mut rest = difference - &any;
    // The last verdict that a packet got is the one that counted.
    for visit in visits.iter().rev().filter(|visit| visit.rule.action().is_some()) {
        let part = &rest & &visit.taken;
        if part.overlaps(&scope.checked) {
            let reason = if part.overlaps(&scope.fitted) { UNSTATED } else { CODES };
            report(&visit.rule.origin, reason, &part);
            rest = &rest - &part;
        }
    }
    if rest.overlaps(&scope.checked) {
        report(&Origin::default(), "no rule of the original is about this traffic", &rest);
    }
}

/// The union of `part` over each rule's visits.
fn by_rule<'f>(
    visits: &[Visit<'f>],
    part: impl Fn(&Visit<'f>) -> Option<Traffic>,
) -> Vec<(&'f Rule, Traffic)> {
    let mut rules: BTreeMap<&Origin, (&Rule, Traffic)> = BTreeMap::new();
    for (rule, part) in visits.iter().filter_map(|visit| Some((visit.rule, part(visit)?))) {
        let (_, all) = rules.entry(&rule.origin).or_insert((rule, Traffic::NOTHING));
        *all = &*all | &part;
    }
    rules.into_values().collect()
}
