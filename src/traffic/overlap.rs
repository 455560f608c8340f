//! Where some sets of packets meet.

use super::{Traffic, fold_balanced};

/// What is in any of some sets, and what is in two or more.
#[derive(Clone, Default)]
pub struct Overlap {
    pub once: Traffic,
    pub twice: Traffic,
}

impl Overlap {
    pub fn of(sets: impl IntoIterator<Item = Traffic>) -> Self {
        let alone = sets.into_iter().map(|once| Self { once, twice: Traffic::NOTHING });
        fold_balanced(alone, Self::join)
    }

    pub fn join(self, other: Self) -> Self {
        let both = &self.once & &other.once;
        Self { once: &self.once | &other.once, twice: &(&self.twice | &other.twice) | &both }
    }
}
