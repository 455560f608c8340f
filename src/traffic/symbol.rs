//! Host names, users and groups as the values of a field.

use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;

use super::Field;
use super::diagram::Variable;

thread_local! {
    /// What the values that have been used are called. Like all traffic, this stays on its thread.
    static LABELS: RefCell<FxHashMap<(Variable, u64), String>> = RefCell::default();
}

impl Field {
    /// The value that `text` stands for: an id is itself, and a name is a number above all ids.
    pub fn symbol(self, text: &str) -> u64 {
        text.parse::<u32>().map(u64::from).unwrap_or_else(|_| {
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(text);
            self.labelled(hash >> 2 | 1 << 62, text)
        })
    }

    /// Has descriptions call `value` by this name from now on.
    pub fn labelled(self, value: u64, name: &str) -> u64 {
        LABELS.with_borrow_mut(|labels| labels.insert((self.first, value), name.into()));
        value
    }

    pub fn label(self, value: u64) -> String {
        let known = LABELS.with_borrow(|labels| labels.get(&(self.first, value)).cloned());
        known.unwrap_or_else(|| value.to_string())
    }
}
