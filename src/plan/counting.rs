//! Which traffic is counted for the staged items.

use super::{Desired, Staged};
use crate::layout::Layout;
use crate::ruleset::Ruleset;

/// `layout` with counting rules for what is `staged` on top of `next`.
pub fn renewed(layout: &Layout, staged: &Staged, next: &Ruleset, desired: &Desired) -> Layout {
    let mut renewed = layout.clone();
    renewed.trials = layout.trials.renewed(staged, next, desired);
    renewed
}
