//! How much each rule is used, kept across restarts and rebuilt tables.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ruleset::Digest;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    rules: BTreeMap<Digest, Record>,
}

/// The kernel's counter at the last look, all packets, and two times in seconds. A host can have
/// 100,000 of these, so they go without field names.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Record(u64, u64, i64, Option<i64>);

pub struct Used {
    pub packets: u64,
    pub since: Timestamp,
    /// The first look that found its last packet counted.
    pub last_used: Option<Timestamp>,
}

impl Usage {
    /// After a look at the kernel's `counters`. Rules that have gone are forgotten.
    pub fn updated(&self, counters: &BTreeMap<Digest, u64>, now: Timestamp) -> Self {
        let update = |(key, &counter): (&Digest, &u64)| {
            let Record(before, total, since, last_used) =
                self.rules.get(key).copied().unwrap_or(Record(0, 0, now.as_second(), None));
            // A counter that has fallen was reset, or restored from an older copy.
            let new = counter.checked_sub(before).unwrap_or(counter);
            (
                *key,
                Record(
                    counter,
                    total.saturating_add(new),
                    since,
                    if new > 0 { Some(now.as_second()) } else { last_used },
                ),
            )
        };
        Self { rules: counters.iter().map(update).collect() }
    }

    pub fn of(&self, key: Digest) -> Option<Used> {
        let Record(_, packets, since, last_used) = *self.rules.get(&key)?;
        let time = |second| Timestamp::from_second(second).ok();
        Some(Used { packets, since: time(since)?, last_used: last_used.and_then(time) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_survives_a_counter_that_starts_again() {
        let (key, at) = (Digest::default(), |second| Timestamp::from_second(second).unwrap());
        let look =
            |usage: Usage, (second, counter)| usage.updated(&[(key, counter)].into(), at(second));
        let used = [(10, 0), (20, 7), (30, 7), (40, 0), (50, 0)]
            .into_iter()
            .fold(Usage::default(), look)
            .of(key)
            .unwrap();
        assert_eq!((used.packets, used.since, used.last_used), (7, at(10), Some(at(20))));
    }
}
