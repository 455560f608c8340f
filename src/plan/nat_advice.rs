//! Where NAT, ours or another table's, keeps rules from doing what they seem to.

use std::collections::BTreeSet;

use super::advice::place;
use super::units::Units;
use crate::policy::Action;
use crate::render::prose::{self, Heading, InWords};
use crate::ruleset::{
    Cache, Evaluator, Hook, POLICY_TABLE, Role, Ruleset, Translations, ordinary, unremarkable,
};
use crate::text::listing;
use crate::traffic::{Direction, Family, Field, Traffic};

/// A sentence for each entry of `nat` that another table's NAT gets ahead of, to a different end.
pub fn overtaken(ours: &Ruleset, others: &Ruleset) -> Vec<String> {
    let (cache, mut sentences) = (Cache::of_the_moment(), Vec::new());
    let entries = entries(ours, &cache);
    for table in others.tables.iter().filter(|_| !entries.is_empty()) {
        let evaluator = Evaluator::new(table, &cache);
        for (chain, hook) in table.chains.iter().filter_map(|it| Some((it, it.hook.as_ref()?))) {
            let is_ahead = |own: &Hook| own.number == hook.number && own.priority >= hook.priority;
            let theirs = evaluator.translated_by(chain);
            for entry in entries.iter().filter(|entry| entry.hooks.iter().any(is_ahead)) {
                let own = (&entry.translated & &side_of(hook)).for_any(&[Field::NAT]);
                let taken = &(&theirs.with_hairpin(&Traffic::NOTHING) - &own) & &own.for_any_nat();
                sentences.extend((!taken.is_empty()).then(|| {
                    let (place, words) = (place(table, chain), taken.in_words());
                    format!("{place} gets ahead of nat {}: {words}", entry.name)
                }));
            }
        }
    }
    sentences
}

/// A sentence for each allow rule whose connections another table sends to where ours drop them.
pub fn voided(ours: &Ruleset, others: &Ruleset) -> Vec<String> {
    let cache = Cache::of_the_moment();
    let theirs = Translations::of(&others.tables, &cache);
    let Some(table) = ours.table(POLICY_TABLE).filter(|_| !theirs.diverted.is_empty()) else {
        return Vec::new();
    };
    let all = (&ordinary(Direction::Inbound) | &ordinary(Direction::Forward)).within_limits();
    let lost = &(&theirs.diverted & &all) - &theirs.dialling(&!&cache.dropped_remotely(ours));
    let (evaluator, units) = (Evaluator::new(table, &cache), Units::of(ours).all);
    let allows =
        units.iter().filter(|it| (it.unit.role, it.unit.action) == (Role::Rule, Action::Allow));
    let sentences = allows.filter(|_| !lost.is_empty()).filter_map(|present| {
        let own = &lost & &present.outcome(&evaluator).accept;
        let arriving = theirs.arriving(&unremarkable(&own));
        let remedy = match arriving.overlaps(&Traffic::going(Direction::Inbound)) {
            true => format!("allow {}", prose::headed(&arriving.in_fields(&[Field::PROTOCOL, Field::PORT]), Heading::Nothing)),
            false => "allow it with `direction: published`".into(),
        };
        (!own.is_empty()).then(|| {
            format!(
                "another table's NAT voids rule {}: {} is then dropped; {remedy}, or move that NAT to the source",
                present.unit.name,
                own.in_words()
            )
        })
    });
    sentences.collect()
}

/// A sentence for each family that entries of `nat` forward, unless it is among the `forwarded` ones.
pub fn unforwarded(ours: &Ruleset, forwarded: impl Fn(Family) -> bool) -> Vec<String> {
    let cache = Cache::of_the_moment();
    let (entries, translations) = (entries(ours, &cache), Translations::of(&ours.tables, &cache));
    let sentence = |family: Family| {
        let needing = entries.iter().filter(|entry| {
            let leaving = &(&entry.translated - &Traffic::diverted())
                | &translations.arriving(&entry.translated);
            let routed = &leaving & &Traffic::going(Direction::Forward);
            // One that names no address is of use as long as either family is forwarded.
            let [v4, v6] =
                Family::ALL.map(|it| (&routed & &Traffic::of_family(it)).for_any(&[Field::FAMILY]));
            routed.overlaps(&Traffic::of_family(family))
                && !(v4 == v6 && Family::ALL.into_iter().any(&forwarded))
        });
        let names = BTreeSet::from_iter(needing.map(|entry| entry.name.clone()));
        let key = if family == Family::V4 {
            "net.ipv4.ip_forward"
        } else {
            "net.ipv6.conf.all.forwarding"
        };
        (!names.is_empty()).then(|| {
            let names = listing(names.into_iter());
            format!("{family} forwarding is off, so nothing is forwarded for nat {names}; set the sysctl {key} to 1")
        })
    };
    Family::ALL.into_iter().filter(|family| !forwarded(*family)).filter_map(sentence).collect()
}

/// A sentence about a `dnat` to loopback, unless some interface `routes` such packets.
pub fn unrouted(ours: &Ruleset, routes: impl Fn() -> bool) -> Option<String> {
    let translations = ours.rules().filter_map(|(.., rule)| rule.translation());
    let mut targets =
        translations.filter(|it| it.kind.rewrites_destination()).filter_map(|it| it.address);
    let target = targets.find(|address| address.is_loopback()).filter(|_| !routes())?;
    Some(format!(
        "the kernel drops what NAT sends to {target}; set the sysctl net.ipv4.conf.INTERFACE.route_localnet to 1, or use `redirect`"
    ))
}

/// An entry of `nat`, with the ordinary connections that it translates and where it does so.
struct Entry {
    name: String,
    translated: Traffic,
    hooks: Vec<Hook>,
}

fn entries(ours: &Ruleset, cache: &Cache) -> Vec<Entry> {
    let Some(table) = ours.table(POLICY_TABLE).filter(|it| it.has_nat()) else { return Vec::new() };
    let (evaluator, all) =
        (Evaluator::new(table, cache), Traffic::union_of(Direction::ALL.map(ordinary)));
    let units = Units::of(ours).all.into_iter().filter(|it| it.unit.role == Role::Nat);
    let entries = units.map(|it| Entry {
        name: it.unit.name.clone(),
        translated: &it.outcome(&evaluator).translated & &all,
        hooks: it.rules.iter().filter_map(|(_, chain, _)| chain.hook.clone()).collect(),
    });
    entries.collect()
}

/// The marks that NAT at `hook` gives.
fn side_of(hook: &Hook) -> Traffic {
    if hook.is_before_routing() { Traffic::diverted() } else { !&Traffic::diverted() }
}
