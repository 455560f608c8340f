//! Forgetting some variables of a diagram, or giving their tests to others.

use rustc_hash::FxHashMap;

use super::{Memo, Traffic, Variable};
use crate::traffic::field::group;

impl Traffic {
    /// The packets that are in the set for some value of `first` and all later variables.
    pub(in crate::traffic) fn for_any_from(&self, first: Variable) -> Self {
        self.for_any_among(&Self::EVERYTHING, first)
    }

    /// The same for the packets that are also in `other`, without building those.
    pub(in crate::traffic) fn for_any_among(&self, other: &Self, first: Variable) -> Self {
        self.cut_among([self, other], other, first, &mut Memo::default())
    }

    fn cut_among(&self, above: [&Self; 2], other: &Self, first: Variable, memo: &mut Memo) -> Self {
        let variable = self.variable().min(other.variable());
        if self.is_empty() || other.is_empty() {
            return Self::NOTHING;
        } else if self.groups() < group(first) && other.variable() >= first {
            return self.clone();
        }
        let key = self.recurring_with(other, above);
        if let Some(known) = key.and_then(|key| memo.get(&key)) {
            return known.clone();
        }
        let result = if variable < first {
            let below = |(last, left, right): (u8, &Self, &Self)| {
                (last, left.cut_among([self, other], right, first, memo))
            };
            Self::branch(variable, self.edges_beside(other, variable).map(below).collect())
        } else if self.overlaps(other) {
            Self::EVERYTHING
        } else {
            Self::NOTHING
        };
        memo.extend(key.map(|key| (key, result.clone())));
        result
    }

    /// The same tests on other variables. One that `rename` gives no new name no longer matters.
    /// It leaves all variables outside these `groups` as they are.
    pub(in crate::traffic) fn renamed(
        &self,
        groups: u64,
        rename: &impl Fn(Variable) -> Option<Variable>,
        memo: &mut FxHashMap<Self, Self>,
    ) -> Self {
        let Some(node) = self.node().filter(|it| it.groups & groups != 0) else {
            return self.clone();
        };
        if let Some(known) = memo.get(self) {
            return known.clone();
        }
        let edges: Vec<_> = node
            .edges
            .iter()
            .map(|(last, then)| (*last, then.renamed(groups, rename, memo)))
            .collect();
        let result = match rename(node.variable) {
            Some(variable) => Self::select(variable, edges),
            None => Self::union_of(edges.into_iter().map(|(_, then)| then)),
        };
        memo.insert(self.clone(), result.clone());
        result
    }
}
