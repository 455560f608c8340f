//! Compares the compiled result with the original, and finds the rule behind each difference.

mod compiled;
mod nat;

use std::collections::BTreeMap;

use super::facts::Scope;
use super::finding::{Effect, Findings};
use super::firewall::{Origin, Rule};
use super::gaps;
use super::walk::{LITERALLY, Verdicts, Visit, Ways};
use crate::input::Problem;
use crate::policy::{Action, Policy};
use crate::ruleset::Step;
use crate::traffic::{Field, Overlap, Traffic};
pub use compiled::Compiled;

const UNSTATED: &str = "a source cannot state exactly what this matches";
const CODES: &str = "a source cannot tell the codes of one ICMP type apart";
const LOST_MAC: &str = "a source cannot state a hardware address, so this rule is left out";
const TRUSTED_MAC: &str =
    "a source cannot state a hardware address, so this rule goes by the sender's address alone";
const UNKNOWN_NAT: &str = "an entry of `nat` has one address and one port, or keeps the port; \
    unless this rule stays loaded, what relies on it is cut";
const HELPER: &str =
    "only a plain allow of given ports has a helper; unless this rule stays loaded, transfers fail";

pub struct Comparison<'a, 'f> {
    pub ways: &'a Ways<'f>,
    pub after: &'a Compiled,
    pub findings: &'a mut Findings,
}

impl Comparison<'_, '_> {
    /// Adds every difference for the new connections of `scope`.
    pub fn verdicts(&mut self, scope: &Scope, published: &Scope) -> Result<(), Problem> {
        let packets = &scope.all & &scope.possible;
        let walk = self.ways.walk(scope.direction, &packets, LITERALLY)?;
        for (effect, difference) in differences(&walk.verdicts, &self.after.verdicts) {
            self.blame(effect, &walk.visits, scope, &difference);
        }
        self.diversions(scope, &walk, published)?;

        let affected = |visit: &Visit<'_>| loss(visit.rule).map(|_| &visit.asks & &packets);
        for (rule, asked) in by_rule(&walk.visits, affected) {
            self.findings.add(
                &rule.origin,
                Effect::NotImported,
                &loss(rule).unwrap_or_default(),
                scope,
                &asked,
            );
        }
        let helped = &self.after.helped - &walk.diverted();
        let unhelped = |visit: &Visit<'_>| {
            let own = &visit.taken & &Field::PROTOCOL.is(visit.rule.helper?.protocol().0);
            Some(&(&own & &walk.verdicts.allow) - &helped)
        };
        for (rule, traffic) in by_rule(&walk.visits, unhelped) {
            self.findings.add(&rule.origin, Effect::NotImported, HELPER, scope, &traffic);
        }
        Ok(())
    }

    /// Where a screen's deny and a reject of the `rest` overlap, the first by name decides.
    pub fn rejects_ahead(&mut self, screen: &Policy, rest: &Policy, scope: &Scope) {
        let last = screen.rules.last().map(|rule| &rule.name);
        let rules =
            rest.rules.iter().filter(|it| it.action == Action::Reject && Some(&it.name) < last);
        let rejects = Policy {
            rules: rules.cloned().collect(),
            sets: rest.sets.clone(),
            ..Policy::default()
        };
        let both = &Compiled::new(&rejects, self.ways.firewall).verdicts.reject
            & &self.after.verdicts.deny;
        let reason = "where a deny and a reject overlap, the first by name decides";
        self.findings.add(&Origin::default(), Effect::RefusedDifferently, reason, scope, &both);
    }

    /// Adds what is lost whether or not a new connection gets to it.
    pub fn losses(&mut self) {
        let firewall = self.ways.firewall;
        for rule in firewall.rules() {
            if let Some(loss) = loss(rule) {
                self.findings.entry(&rule.origin, Effect::NotImported, &loss);
            }
        }
        for rule in
            firewall.rules().filter(|rule| rule.mac.is_some() && rule.then != Step::Continue)
        {
            let refuses = rule.action().is_some_and(|action| action != Action::Allow);
            let is_lost = rule.matches.is_empty();
            let effect = if refuses == is_lost { Effect::MoreOpen } else { Effect::MoreClosed };
            self.findings.entry(&rule.origin, effect, if is_lost { LOST_MAC } else { TRUSTED_MAC });
        }
        for (place, reason) in firewall.unread.iter().chain(&gaps::unreached(firewall)) {
            let origin = Origin { place: place.clone(), text: None };
            self.findings.entry(&origin, Effect::NotImported, reason);
        }
    }

    /// Reports all of `difference`, each part with the rule that it is due to.
    fn blame(&mut self, effect: Effect, visits: &[Visit<'_>], scope: &Scope, difference: &Traffic) {
        if !difference.overlaps(&scope.checked) {
            return;
        }
        // The packets that a rule treats otherwise than the translation assumed.
        let deviations = by_rule(visits, |visit| {
            let real = Some(visit.test()).filter(|_| visit.rule.then != Step::Continue)?;
            let assumed = scope.assumed(real.clone());
            let deviating = &(&real - &assumed) | &(&assumed - &real);
            Some(&(&deviating & &visit.reaching) & difference).filter(|it| !it.is_empty())
        });
        let Overlap { once: any, twice: several } =
            Overlap::of(deviations.iter().map(|(_, part)| part.clone()));
        // A rule is named if it makes a difference alone, or with others where none does alone.
        let explained = (&any - &several).possibly();
        for (rule, deviating) in &deviations {
            let part = &(deviating - &several) | &(deviating - &explained);
            let reason = match &rule.unstatable[..] {
                [] => UNSTATED.into(),
                unstatable => format!("a source cannot state {}", unstatable.join(" or ")),
            };
            self.findings.add(&rule.origin, effect, &reason, scope, &part);
        }
        let mut rest = difference - &any;
        // The last verdict that a packet got is the one that counted. For NAT, that is the translation.
        let decides = |visit: &&Visit<'_>| match effect {
            Effect::TranslatedDifferently => visit.rule.then.translation().is_some(),
            _ => visit.rule.action().is_some(),
        };
        for visit in visits.iter().rev().filter(decides) {
            let part = &rest & &visit.taken;
            let reason = if part.overlaps(&scope.fitted) { UNSTATED } else { CODES };
            self.findings.add(&visit.rule.origin, effect, reason, scope, &part);
            rest = &rest - &part;
        }
        let reason = "no rule of the original is about this traffic";
        self.findings.add(&Origin::default(), effect, reason, scope, &rest);
    }
}

fn differences(before: &Verdicts, after: &Verdicts) -> [(Effect, Traffic); 3] {
    [
        (Effect::MoreOpen, &(&before.deny | &before.reject) & &after.allow),
        (Effect::MoreClosed, &before.allow - &after.allow),
        (
            Effect::RefusedDifferently,
            &(&before.deny & &after.reject) | &(&before.reject & &after.deny),
        ),
    ]
}

/// What `rule` does that no source can, as the reason of a finding.
fn loss(rule: &Rule) -> Option<String> {
    let other =
        |what| format!("a source cannot ask for {what}, which stops unless this rule stays loaded");
    let unknown = rule.then.translation().filter(|it| !it.is_known);
    unknown.map(|_| UNKNOWN_NAT.into()).or_else(|| rule.side_effect.as_ref().map(other))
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
