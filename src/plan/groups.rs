//! Things that belong together, directly or through others.

use std::collections::BTreeMap;

/// A union-find over the positions of a list.
pub struct Groups {
    leaders: Vec<usize>,
}

impl Groups {
    pub fn new(len: usize) -> Self {
        Self { leaders: (0..len).collect() }
    }

    pub fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.leader(a), self.leader(b));
        self.leaders[a.max(b)] = a.min(b);
    }

    /// The list's entries by group. Groups and their entries keep the list's order.
    pub fn split<T>(mut self, list: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
        let mut groups: BTreeMap<usize, Vec<T>> = BTreeMap::new();
        for (at, entry) in list.into_iter().enumerate() {
            groups.entry(self.leader(at)).or_default().push(entry);
        }
        groups.into_values().collect()
    }

    fn leader(&mut self, mut at: usize) -> usize {
        while self.leaders[at] != at {
            self.leaders[at] = self.leaders[self.leaders[at]];
            at = self.leaders[at];
        }
        at
    }
}
