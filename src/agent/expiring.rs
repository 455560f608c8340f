//! The alert for a rule that is in use, and is about to end.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::connections::Census;
use crate::plan::records::{Alert, AlertKind, Resolved};
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Ruleset};
use crate::store::Usage;
use crate::traffic::Traffic;

const NOTICE: SignedDuration = SignedDuration::from_hours(24);

pub fn is_any_due(tables: &Ruleset, now: Timestamp) -> bool {
    tables.first_end().is_some_and(|end| end.duration_since(now) <= NOTICE)
}

/// A rule is in use if it has had a packet within `keep`, or has a connection open.
pub fn alerts(
    tables: &Ruleset,
    usage: &Usage,
    resolved: &Resolved,
    keep: Duration,
    now: Timestamp,
) -> Vec<Alert> {
    let Some(table) = tables.table(POLICY_TABLE).filter(|_| is_any_due(tables, now)) else {
        return Vec::new();
    };
    let (cache, mut due) = (Cache::of_the_moment(), BTreeMap::new());
    let evaluator = Evaluator::new(table, &cache);
    for (chain, rule) in table.rules() {
        if let Some(end) = rule.end().filter(|end| end.duration_since(now) <= NOTICE)
            && let Some(unit) = rule.unit().filter(|unit| unit.role.is_named_in_source())
        {
            let (.., allowed) = due.entry(unit.version).or_insert((unit, end, Traffic::NOTHING));
            *allowed = &*allowed | &evaluator.let_through_by(chain, rule);
        }
    }
    let open =
        std::cell::LazyCell::new(|| Census::take(resolved, tables).answered.unwrap_or_default());
    let oldest = now.checked_sub(keep).unwrap_or(Timestamp::MIN);
    let used = due.into_values().filter(|(unit, _, allowed)| {
        usage.of(unit.version).and_then(|used| used.last_used).is_some_and(|last| last > oldest)
            || open.iter().any(|it| it.may_be_in(allowed))
    });
    let alerts = used.map(|(unit, end, _)| {
        let message = format!("rule {} is in use, and ends at {end}: {}", unit.name, unit.summary);
        Alert::new(AlertKind::Expiring, message).on(&unit.name).about(end)
    });
    alerts.collect()
}
