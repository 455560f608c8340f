//! Splits a large router's forward chain into two firewalls, both of which a packet must pass.
//!
//! Such a chain first screens senders, interface by interface, and then filters by destination and port.
//! Taken together, the two tell apart as many kinds of packet as their product. Apart, they only add up.
//! The screen's drops become deny rules, which win over whatever the rest allows.

use rustc_hash::{FxHashMap, FxHashSet};

use super::firewall::{Chain, Firewall, Rule, Table};
use crate::policy::Action;
use crate::ruleset::{Hook, Step};
use crate::traffic::{Direction, Traffic};

/// A smaller firewall is quick enough in one piece, and gets shorter rules that way.
const FEWEST_RULES: usize = 500;
/// The screen ends before it has more accepts than this, since each becomes an exception.
const MOST_ACCEPTS: usize = 32;

/// Takes the screens out of `firewall`, and gives them. They stay in it for what DNAT has diverted,
/// which no `forward` rule sees.
pub fn split_off(firewall: &mut Firewall) -> Option<Firewall> {
    if firewall.rules().count() < FEWEST_RULES || rejects_elsewhere(firewall) {
        return None;
    }
    let tables = firewall.tables.iter_mut().map(|table| {
        let screens = FxHashMap::from_iter(
            table.chains.iter().filter_map(|it| Some((it.name.clone(), screen(table, it)?))),
        );
        let chains = table
            .chains
            .iter()
            .filter_map(|chain| for_screen(chain, screens.get(&chain.name)))
            .collect();
        for chain in &mut table.chains {
            let drops = screens.get(&chain.name).into_iter().flatten();
            chain
                .rules
                .iter_mut()
                .zip(drops)
                .filter(|(_, drops)| **drops)
                .for_each(|(rule, _)| rule.require(&Traffic::after_dnat(), false));
        }
        Table { name: table.name.clone(), family: table.family, chains }
    });
    let (families, has_short_names) = (firewall.families.clone(), firewall.has_short_names);
    Some(Firewall {
        tables: tables.collect(),
        families,
        has_short_names,
        is_screen: true,
        ..Firewall::default()
    })
}

/// Whether a packet that a screen drops may have been rejected by another base chain first.
fn rejects_elsewhere(firewall: &Firewall) -> bool {
    let passed = |table| {
        bases(table)
            .filter(|(_, hook)| hook.turn(Direction::Forward).is_some())
            .map(move |it| (table, it))
    };
    let all = Vec::from_iter(firewall.tables.iter().flat_map(passed));
    all.iter().any(|(table, (chain, hook))| {
        let is_beside = |(other, (it, hook)): &(&Table, (&Chain, &Hook))| {
            let families = table.family.zip(other.family);
            hook.number == Hook::FORWARD
                && !std::ptr::eq(*it, *chain)
                && families.is_none_or(|(a, b)| a == b)
        };
        let rejects =
            reached(table, &chain.rules).any(|rule| rule.action() == Some(Action::Reject));
        rejects
            && (hook.number != Hook::FORWARD
                || all.iter().any(|it| is_beside(it) && drops(it.0, it.1.0)))
    })
}

fn drops(table: &Table, chain: &Chain) -> bool {
    reached(table, &chain.rules).any(|rule| rule.action() == Some(Action::Deny))
}

fn bases(table: &Table) -> impl Iterator<Item = (&Chain, &Hook)> {
    table.chains.iter().filter_map(|chain| Some((chain, &chain.base.as_ref()?.0)))
}

/// For each rule at the head of a forward chain, whether it does nothing but drop.
fn screen(table: &Table, chain: &Chain) -> Option<Vec<bool>> {
    chain.base.as_ref().filter(|(hook, _)| hook.number == Hook::FORWARD)?;
    let mut accepts = 0;
    let each = chain.rules.iter().map_while(|rule| {
        let all = Vec::from_iter(reached(table, std::slice::from_ref(rule)));
        let others = all
            .iter()
            .filter(|it| it.action().is_some_and(|action| action != Action::Deny))
            .count();
        accepts += others;
        // These two lead to the policy, and so does the end of the screen.
        let leaves = matches!(rule.then, Step::Goto(_) | Step::Return);
        let is_plain = all.iter().all(|it| it.helper.is_none() && !it.bounds.is_any());
        let is_last = rule.matches == Traffic::EVERYTHING
            && chain.rules.last().is_some_and(|it| std::ptr::eq(it, rule));
        (accepts <= MOST_ACCEPTS && !leaves && !is_last).then_some(others == 0 && is_plain)
    });
    Some(each.collect())
}

/// `chain` as the screens need it. Only drops refuse there, and the chains with `notrack` stay for its sake.
fn for_screen(chain: &Chain, screen: Option<&Vec<bool>>) -> Option<Chain> {
    let passing = |rule: &Rule| match rule.then {
        Step::Decide(Action::Reject) | Step::Translate(_) => Step::Decide(Action::Allow),
        Step::Decide(Action::Deny) if chain.base.is_some() && screen.is_none() => {
            Step::Decide(Action::Allow)
        }
        _ => rule.then.clone(),
    };
    let copy =
        |rule: &Rule| Rule { then: passing(rule), side_effect: None, helper: None, ..rule.clone() };
    let (base, len) = match (&chain.base, screen) {
        (None, _) => (None, chain.rules.len()),
        (Some(base), Some(screen)) => (Some(base), screen.len()),
        (Some(base), None) if base.0.is_before_conntrack() => (Some(base), chain.rules.len()),
        (Some(_), None) => return None,
    };
    let base = base.map(|(hook, policy)| {
        (hook.clone(), Rule { then: Step::Decide(Action::Allow), ..policy.clone() })
    });
    Some(Chain {
        name: chain.name.clone(),
        base,
        rules: chain.rules[..len].iter().map(copy).collect(),
    })
}

/// `rules`, and those of every chain that they lead to.
fn reached<'t>(table: &'t Table, rules: &'t [Rule]) -> impl Iterator<Item = &'t Rule> {
    let (mut left, mut seen) = (Vec::from_iter(rules), FxHashSet::default());
    std::iter::from_fn(move || {
        let rule = left.pop()?;
        let called = rule.then.target().filter(|name| seen.insert(*name));
        left.extend(
            table
                .chains
                .iter()
                .filter(|chain| Some(&*chain.name) == called)
                .flat_map(|it| &it.rules),
        );
        Some(rule)
    })
}
