//! Bringing the rules that an earlier version made for itself up to date.
//!
//! The pins' counters, the baseline and the order of rules are no part of any source, so this needs
//! no plan, no approval and no config, and goes ahead on a held host too.

use crate::ruleset::names::Slot;
use crate::ruleset::{
    Chain, Owner, POLICY_TABLE, PROTECTED_TABLE, Role, Rule, Ruleset, compile, order, senders,
};

/// Rewrites the outdated rules of `ruleset`, and says whether it had any.
pub fn upgrade(ruleset: &mut Ruleset) -> bool {
    let mut was_outdated =
        ruleset.table_mut(PROTECTED_TABLE).is_some_and(senders::count_instead_of_deleting);
    let current = compile(None, &[]);
    if let Some((table, current)) = ruleset.table_mut(POLICY_TABLE).zip(current.table(POLICY_TABLE))
    {
        for chain in table.chains.iter_mut().filter(|chain| chain.hook.is_some()) {
            was_outdated |=
                current.chain(&chain.name).is_some_and(|wanted| renew_baseline(chain, wanted));
        }
        was_outdated |= order::put_limits_last(table);
    }
    was_outdated
}

/// The rules that both baselines have stay where they are, with their counters.
fn renew_baseline(chain: &mut Chain, wanted: &Chain) -> bool {
    let version = |chain: &Chain| {
        let mut owners = chain.rules.iter().filter_map(|rule| rule.owner.as_ref());
        let is_baseline =
            |owner: &&Owner| owner.unit.role == Role::Frame && owner.slot == Slot::Baseline as u32;
        owners.find(is_baseline).map(|owner| owner.unit.version)
    };
    let Some((old, new)) = version(chain).zip(version(wanted)).filter(|(old, new)| old != new)
    else {
        return false;
    };
    let is_of = |rule: &Rule, version| rule.unit().is_some_and(|unit| unit.version == version);
    for rule in wanted.rules.iter().filter(|rule| is_of(rule, new)) {
        let is_twin =
            |live: &&mut Rule| is_of(live, old) && live.fingerprint() == rule.fingerprint();
        if let Some(twin) = chain.rules.iter_mut().find(is_twin) {
            twin.owner.clone_from(&rule.owner);
            continue;
        }
        let comes_later =
            |live: &Rule| live.slot() >= rule.slot() && !is_of(live, new) && !is_of(live, old);
        let at = chain.rules.iter().position(comes_later).unwrap_or(chain.rules.len());
        chain.rules.insert(at, rule.clone());
    }
    chain.rules.retain(|rule| !is_of(rule, old));
    true
}
