//! Between the logical ruleset, which the planner knows, and the form that the kernel holds.
//!
//! The logical ruleset has whole sets, flat chains, each of our rules once, and no counting rules.
//! Both forms give every packet the same verdict, whatever has been edited by hand.

mod copies;
mod counting;
mod dispatch;
mod parts;
mod recorder;

pub use copies::per_part;
pub use parts::recognise_parts;
pub use recorder::{Watch, drops_invalid, is_closed, may_drop};

use std::collections::BTreeSet;

use crate::ruleset::{Chain, Digest, POLICY_TABLE, Ruleset, Table, Transaction};
use copies::Copies;
use counting::Counting;
use dispatch::Dispatch;
use jiff::Timestamp;
use parts::Parts;

/// All that the kernel's form has beyond the logical ruleset.
#[derive(Clone, Default)]
pub struct Layout {
    counting: Counting,
    parts: Parts,
    copies: Copies,
    dispatch: Dispatch,
    splits_large_sets: bool,
    dispatches_long_chains: bool,
}

/// The logical ruleset that the kernel's form stands for, and the layout that leads back down.
pub fn up(kernel: Ruleset) -> (Ruleset, Layout) {
    up_expecting(kernel, &Ruleset::default())
}

/// As [`up`], but parts that add up to a set of `expected` become that very set. This saves a copy,
/// and rejoins a member that lies across a cut, which the parts alone cannot tell from two members.
pub fn up_expecting(kernel: Ruleset, expected: &Ruleset) -> (Ruleset, Layout) {
    up_mending(kernel, expected, |_| {})
}

/// As [`up_expecting`], but `mend` first gets the tables with [flat](flattened) chains.
pub fn up_mending(
    mut kernel: Ruleset,
    expected: &Ruleset,
    mend: impl FnOnce(&mut Ruleset),
) -> (Ruleset, Layout) {
    let dispatch = kernel.table_mut(POLICY_TABLE).map(Dispatch::take).unwrap_or_default();
    mend(&mut kernel);
    let Some(table) = kernel.table_mut(POLICY_TABLE) else { return (kernel, Layout::default()) };
    counting::disown_sets_used_by_hand(table);
    let layout = Layout::join(table, expected.table(POLICY_TABLE));
    let counting = Counting::take(table);
    (kernel, Layout { counting, dispatch, ..layout })
}

/// A table of the kernel's form without its dispatch, so that each rule is in the chain that it is for.
pub fn flattened(kernel: &Table) -> Table {
    let mut table = kernel.clone();
    Dispatch::take(&mut table);
    table
}

/// `logical` with its sets cut where those of `kernel` are, to be compared with that table.
pub fn down_like(logical: &Table, kernel: &Table) -> Table {
    let mut table = logical.clone();
    Layout { parts: Parts::of(kernel), ..Layout::default() }.split(&mut table);
    table
}

/// Has `merge` combine two tables of the kernel's form, whose sets may be cut in different places,
/// as tables with whole sets. The result is in the kernel's form.
pub fn merging(saved: &Table, live: &Table, merge: impl Fn(&Table, &Table) -> Table) -> Table {
    let (mut saved, mut live) = (flattened(saved), live.clone());
    let dispatch = Dispatch::take(&mut live);
    let saved_layout = Layout::join(&mut saved, None);
    recognise_parts(&mut live, &saved);
    let live_layout = Layout::join(&mut live, Some(&saved));
    let mut merged = merge(&saved, &live);
    live_layout.rolled_back_to(&saved_layout).split(&mut merged);
    dispatch.spread(&mut merged, true);
    merged
}

/// Whether `next` differs from `live`, both in the kernel's form, only in what is nobody's change:
/// rules that decide nothing, rules that have ended by `now`, and the members that the host resolves.
pub fn differ_only_in_upkeep(live: &Ruleset, next: &Ruleset, now: Timestamp) -> bool {
    let bare = |kernel: &Ruleset| {
        let mut bare = kernel.clone();
        bare.table_mut(POLICY_TABLE).map(Counting::take);
        bare.without_ended(now).unresolved()
    };
    let has_hand_edit = live.tables.iter().flat_map(|table| &table.chains).any(counting::is_edited);
    let [live, next] = [live, next].map(bare);
    !has_hand_edit
        && live.rules().count() == next.rules().count()
        && Transaction::between(&live, &next).is_empty()
}

impl Layout {
    /// The kernel's form of `logical`.
    pub fn down(&self, logical: &Ruleset) -> Ruleset {
        let mut kernel = logical.clone();
        if let Some(table) = kernel.table_mut(POLICY_TABLE) {
            self.counting.add_to(table);
            self.split(table);
            self.dispatch.spread(table, self.dispatches_long_chains);
        }
        kernel
    }

    /// This layout, but going down also cuts the sets that have grown too large.
    pub fn splitting_large_sets(self) -> Self {
        Self { splits_large_sets: true, ..self }
    }

    /// This layout, but going down also dispatches the long chains that the kernel holds as plain ones.
    pub fn dispatching_long_chains(self) -> Self {
        Self { dispatches_long_chains: true, ..self }
    }

    /// This layout with the recorder that the policy table `live` and `watch` need. Its pages keep
    /// their notes, apart from those that are `full`.
    pub fn recording(&self, live: &Table, watch: &Watch<'_>, full: &BTreeSet<String>) -> Self {
        let wanted = recorder::build(live, watch, &self.counting.0, full);
        Self { counting: self.counting.renewed(wanted), ..self.clone() }
    }

    /// This layout with the tap, if the policy table `live` has host names.
    pub fn tapping(&self, live: &Table) -> Self {
        let mut counting = self.counting.clone();
        let is_missing = |chain: &Chain| self.counting.0.chain(&chain.name).is_none();
        counting
            .0
            .chains
            .extend(recorder::tap_for_names(live).chains.into_iter().filter(is_missing));
        Self { counting, ..self.clone() }
    }

    /// The same, and without the recorder.
    pub fn only_tapping(&self, live: &Table) -> Self {
        Self { counting: self.counting.renewed(recorder::tap_for_names(live)), ..self.clone() }
    }

    pub fn without_counting(&self) -> Self {
        Self { counting: Counting::default(), ..self.clone() }
    }

    /// The layout for a rollback from this one to a snapshot that has the layout `saved`.
    pub fn rolled_back_to(&self, saved: &Self) -> Self {
        Self {
            parts: saved.parts.cut_further_like(&self.parts),
            counting: self.counting.renewed(saved.counting.0.clone()),
            ..self.clone()
        }
    }

    /// Stands for the recorder's rules.
    pub fn recorder(&self) -> Digest {
        self.counting.fingerprint()
    }

    fn join(table: &mut Table, expected: Option<&Table>) -> Self {
        let parts = Parts::of(table);
        parts.join(table, expected);
        Self { parts, copies: Copies::join(table), ..Self::default() }
    }

    fn split(&self, table: &mut Table) {
        let replacements = self.parts.split(table, self.splits_large_sets);
        self.copies.spread(table, &replacements);
    }
}

#[cfg(test)]
mod tests;
