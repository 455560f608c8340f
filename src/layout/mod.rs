//! Between the logical ruleset, which the planner knows, and the form that the kernel holds.

use crate::plan::{Id, Trials};
use crate::ruleset::tally::Counted;
use crate::ruleset::{Ruleset, Table};

/// All that the kernel's form has beyond the logical ruleset.
#[derive(Clone, Default)]
pub struct Layout {
    pub(crate) trials: Trials,
    splits_sets: bool,
}

/// The logical ruleset that the kernel's form stands for, and the layout that leads back down.
pub fn up(mut kernel: Ruleset) -> (Ruleset, Layout) {
    let trials = Trials::take(&mut kernel);
    (kernel, Layout { trials, splits_sets: false })
}

impl Layout {
    /// The kernel's form of `logical`.
    pub fn down(&self, logical: &Ruleset) -> Ruleset {
        let mut kernel = self.trials.added_to(logical);
        kernel.tables.iter_mut().filter(|_| self.splits_sets).for_each(Table::split_large_sets);
        kernel
    }

    /// This layout, but going down also cuts the sets that have grown too large.
    pub fn splitting_large_sets(self) -> Self {
        Self { splits_sets: true, ..self }
    }

    /// This layout with the counting rules of `other`.
    pub fn counting_like(&self, other: &Self) -> Self {
        Self { trials: other.trials.clone(), ..*self }
    }

    /// The layout for a rollback from this one to a snapshot that has the layout `saved`.
    pub fn rolled_back_to(&self, saved: &Self) -> Self {
        self.counting_like(saved)
    }

    pub fn has_counting_rules(&self) -> bool {
        !self.trials.is_empty()
    }

    /// What the staged `item` would have dropped so far, if it is being counted.
    pub fn counted(&self, item: Id) -> Option<Counted> {
        self.trials.counted(item)
    }
}
