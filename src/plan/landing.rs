//! Whether a commit whose sender died has reached the kernel.

use rustc_hash::FxHashSet;

use super::compare::distance;
use crate::ruleset::{Ruleset, Table};

/// People may have edited `live` since, so it need be neither `before` nor `next`.
/// On a held host, it is a rollback that has put rules back.
pub fn has_landed(before: Option<&Ruleset>, next: &Ruleset, live: &Ruleset, is_held: bool) -> bool {
    let from_before = before.map_or(0, |before| distance(live, before));
    !live.tables.is_empty()
        && (distance(live, next) < from_before.max(1)
            || before.is_some_and(|before| !is_held && has_made_its_removals(before, next, live)))
}

/// A rule that someone has put back looks as if it had never gone, but has a new handle.
fn has_made_its_removals(before: &Ruleset, next: &Ruleset, live: &Ruleset) -> bool {
    let handles =
        |table: &Table| FxHashSet::from_iter(table.rules().flat_map(|(_, rule)| rule.handle));
    let mut has_removals = false;
    for old in &before.tables {
        let live = live.table(&old.name).filter(|live| live.handle == old.handle);
        let Some((next, live)) = next.table(&old.name).zip(live) else { return false };
        let (going, present) = (&handles(old) - &handles(next), handles(live));
        if present.is_empty() || !going.is_disjoint(&present) {
            return false;
        }
        has_removals |= !going.is_empty();
    }
    has_removals
}
