//! The values that hosts have for one label, as numbers in a field of the packet.

use std::collections::{BTreeMap, BTreeSet};

use super::Hosts;
use crate::policy::hosts::{Condition, Selector, fits, is_glob};
use crate::traffic::{Field, Span};

/// One label. In an inventory the numbers are those of hosts. Without one each label has a field
/// of its own, in which 0 stands for every value that no pattern fits, and for none.
pub struct Axis {
    pub field: Field,
    /// How many numbers there are. The last stands for all above it too.
    pub len: usize,
    /// By lower-case value.
    pub numbers: BTreeMap<String, Vec<usize>>,
    patterns: BTreeSet<String>,
}

impl Axis {
    pub fn new(
        index: usize,
        len: usize,
        numbers: BTreeMap<String, Vec<usize>>,
        patterns: BTreeSet<String>,
    ) -> Self {
        Self { field: Field::of_hosts(index), len, numbers, patterns }
    }

    pub fn value(&self, number: usize) -> Option<&str> {
        self.numbers
            .iter()
            .find(|(_, numbers)| numbers.contains(&number))
            .map(|(value, _)| &**value)
    }

    pub fn fitting(&self, pattern: &str) -> BTreeSet<usize> {
        if !is_glob(pattern) {
            return self.numbers.get(pattern).into_iter().flatten().copied().collect();
        }
        let fitted = self.numbers.iter().filter(|(value, _)| fits(pattern, value));
        fitted.flat_map(|(_, numbers)| numbers).copied().collect()
    }

    /// Selectors on this label alone that between them select just the `wanted` values.
    pub fn selectors(&self, label: &str, wanted: &BTreeSet<usize>) -> Vec<Selector> {
        if wanted.len() == self.len {
            return vec![Selector::default()];
        }
        let condition = |patterns, excluded| Condition { label: label.into(), patterns, excluded };
        let mut fits =
            Vec::from_iter(self.patterns.iter().map(|it| (it.clone(), self.fitting(it))));
        fits.sort_by_key(|(_, fitted)| std::cmp::Reverse(fitted.len()));
        let (inside, outside): (Vec<_>, Vec<_>) =
            fits.into_iter().partition(|it| it.1.is_subset(wanted));
        let nameable = BTreeSet::from_iter(inside.iter().flat_map(|(_, fitted)| fitted).copied());

        let (mut selectors, mut left) = (Vec::new(), wanted.clone());
        while let Some(&number) = left.iter().find(|number| !nameable.contains(number)) {
            let (own, others): (Vec<_>, Vec<_>) =
                outside.iter().partition(|it| it.1.contains(&number));
            let mut selected = BTreeSet::from_iter(0..self.len);
            own.iter().for_each(|(_, fitted)| selected.retain(|it| fitted.contains(it)));
            let removes_any = |(_, fitted): &&(String, BTreeSet<usize>)| {
                fitted.iter().filter(|it| selected.remove(it)).count() > 0
            };
            let excluded = others.into_iter().filter(removes_any).map(|it| it.0.clone()).collect();
            let mut own = own.into_iter().map(|(pattern, _)| vec![pattern.clone()]);
            let first = condition(own.next().unwrap_or_default(), excluded);
            selectors
                .push([first].into_iter().chain(own.map(|it| condition(it, vec![]))).collect());
            left.retain(|it| !selected.contains(it));
        }
        let adds_any = |(_, fitted): &(String, BTreeSet<usize>)| {
            fitted.iter().filter(|it| left.remove(it)).count() > 0
        };
        let named = Vec::from_iter(inside.into_iter().filter(adds_any).map(|(pattern, _)| pattern));
        selectors
            .extend((!named.is_empty()).then(|| Selector::from_iter([condition(named, vec![])])));
        selectors
    }
}

pub fn numbered(field: Field, len: usize, numbers: impl IntoIterator<Item = usize>) -> Hosts {
    let span = |number: usize| match number + 1 == len {
        true => Span::new(number as u128, field.all().last),
        false => Span::one(number as u128),
    };
    field.within(&Span::merged(numbers.into_iter().map(span).collect()))
}

pub fn numbers_in(spans: impl IntoIterator<Item = Span>, len: usize) -> BTreeSet<usize> {
    let numbers = |span: Span| span.first as usize..len.min((span.last as usize).saturating_add(1));
    spans.into_iter().flat_map(numbers).collect()
}
