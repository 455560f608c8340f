//! How much each rule is used, kept across restarts and rebuilt tables.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{StoreError, files, json};
use crate::plan::Drops;
use crate::ruleset::Digest;
use crate::traffic::Direction;

const WHOLE: &str = "usage.json";
const CHANGES: &str = "usage-changes.json";

/// With more rules than this, only what has changed is written, until that is an eighth of them.
const MOST_RULES_WHOLE: usize = 1000;

/// How the use differs from that in the larger file.
#[derive(Serialize, Deserialize)]
struct Changes {
    /// With only the rules that differ.
    usage: Usage,
    gone: Vec<Digest>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    rules: BTreeMap<Digest, Record>,
    /// All packets that were dropped, also by rules that have gone.
    #[serde(default)]
    dropped: BTreeMap<Direction, u64>,
    /// The kernel's counter of each rule that has dropped any, at the last look.
    #[serde(default)]
    dropping: BTreeMap<Digest, u64>,
}

/// The kernel's counter at the last look, all packets, and two times in seconds. A host can have
/// 100,000 of these, so they go without field names.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Record(u64, u64, i64, Option<i64>);

#[derive(Clone, Copy)]
pub struct Used {
    pub packets: u64,
    pub since: Timestamp,
    /// The first look that found its last packet counted.
    pub last_used: Option<Timestamp>,
}

impl Usage {
    pub(super) fn read(folder: &Path) -> Result<Option<Self>, StoreError> {
        let Some(mut whole) = json::read::<Self>(&folder.join(WHOLE))? else { return Ok(None) };
        let Some(Changes { mut usage, gone }) = json::read(&folder.join(CHANGES))? else {
            return Ok(Some(whole));
        };
        for key in &gone {
            whole.rules.remove(key);
        }
        whole.rules.append(&mut usage.rules);
        Ok(Some(Self { rules: whole.rules, ..usage }))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<(), StoreError> {
        let read_whole = || json::read::<Self>(&folder.join(WHOLE)).ok().flatten();
        let whole = (self.rules.len() > MOST_RULES_WHOLE).then(read_whole).flatten();
        let changes = whole.map(|whole| self.changes_from(&whole));
        match changes.filter(|it| 8 * (it.usage.rules.len() + it.gone.len()) <= self.rules.len()) {
            Some(changes) => json::write(&folder.join(CHANGES), &changes),
            None => {
                // After a crash between the two, the lost packets are counted again as new ones.
                files::remove_if_there(&folder.join(CHANGES))?;
                json::write(&folder.join(WHOLE), self)
            }
        }
    }

    fn changes_from(&self, whole: &Self) -> Changes {
        let mut usage = self.clone();
        usage.rules.retain(|key, record| whole.rules.get(key) != Some(record));
        let gone = whole.rules.keys().filter(|key| !self.rules.contains_key(key));
        Changes { usage, gone: gone.copied().collect() }
    }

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
        let (dropped, dropping) = (self.dropped.clone(), self.dropping.clone());
        Self { rules: counters.iter().map(update).collect(), dropped, dropping }
    }

    /// After a look at the counters of the rules that drop.
    pub fn with_drops(mut self, drops: &Drops) -> Self {
        for (key, &(direction, counter)) in drops {
            let before = self.dropping.get(key).copied().unwrap_or(0);
            let total = self.dropped.entry(direction).or_default();
            *total = total.saturating_add(counter.checked_sub(before).unwrap_or(counter));
        }
        self.dropping = drops.iter().map(|(key, (_, counter))| (*key, *counter)).collect();
        self
    }

    /// After saved rules have come back with these `counters` and `drops`, which are of an earlier day
    /// and show no use.
    pub fn restored(mut self, counters: &BTreeMap<Digest, u64>, drops: &Drops) -> Self {
        for (key, Record(counter, ..)) in &mut self.rules {
            *counter = counters.get(key).map_or(*counter, |restored| *restored.min(counter));
        }
        let lower = |(key, &(_, counter)): (&Digest, &(Direction, u64))| {
            (*key, self.dropping.get(key).map_or(counter, |known| counter.min(*known)))
        };
        self.dropping = drops.iter().map(lower).collect();
        self
    }

    /// After a `gap` whose packets are lost. It does not count towards any rule's watch.
    pub fn unwatched(mut self, gap: SignedDuration, now: Timestamp) -> Self {
        for Record(_, _, since, _) in self.rules.values_mut().filter(|_| !gap.is_zero()) {
            *since = since.saturating_add(gap.as_secs()).min(now.as_second());
        }
        self
    }

    pub fn dropped(&self, direction: Direction) -> u64 {
        self.dropped.get(&direction).copied().unwrap_or(0)
    }

    pub fn of(&self, key: Digest) -> Option<Used> {
        let Record(_, packets, since, last_used) = *self.rules.get(&key)?;
        let time = |second| Timestamp::from_second(second).ok();
        Some(Used { packets, since: time(since)?, last_used: last_used.and_then(time) })
    }
}

impl Used {
    /// Whether no packet has matched for `period`. `None` if it has not been watched for that long.
    pub fn is_idle_for(&self, period: Duration, now: Timestamp) -> Option<bool> {
        let start = now.checked_sub(period).unwrap_or(Timestamp::MIN);
        if self.last_used.is_some_and(|last| last > start) {
            return Some(false);
        }
        (self.since <= start).then_some(true)
    }

    /// The use of two counters that stand for one rule.
    pub fn with(self, other: Self) -> Self {
        Self {
            packets: self.packets.saturating_add(other.packets),
            since: self.since.max(other.since),
            last_used: self.last_used.max(other.last_used),
        }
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

    #[test]
    fn the_use_of_many_rules_is_saved_as_its_changes_until_those_are_many() {
        let (folder, now) = (tempfile::tempdir().unwrap(), Timestamp::UNIX_EPOCH);
        let save = |rules: std::ops::Range<u32>, used: u32| {
            let counters = rules.map(|at| (Digest::of([at.to_be_bytes()]), u64::from(at < used)));
            let usage = Usage::default().updated(&counters.collect(), now);
            usage.write(folder.path()).unwrap();
            assert!(Usage::read(folder.path()).unwrap() == Some(usage));
            folder.path().join(CHANGES).exists()
        };
        let has_changes = [save(0..2000, 0), save(5..2010, 50), save(5..2010, 900), save(0..9, 0)];
        assert_eq!(has_changes, [false, true, false, false]);
    }

    #[test]
    fn the_dropped_packets_neither_fall_with_a_rule_nor_rise_with_its_return() {
        let counted = |packets| Drops::from([(Digest::default(), (Direction::Inbound, packets))]);
        let gone = Usage::default().with_drops(&counted(7)).with_drops(&Drops::new());
        let back = gone.restored(&BTreeMap::new(), &counted(5)).with_drops(&counted(6));
        assert_eq!([Direction::Inbound, Direction::Outbound].map(|it| back.dropped(it)), [8, 0]);
    }

    #[test]
    fn a_rule_is_idle_only_for_as_long_as_it_has_been_watched() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let idle = |since, last_used: Option<i64>| {
            let used = Used { packets: 0, since: at(since), last_used: last_used.map(at) };
            used.is_idle_for(Duration::from_secs(30), at(100))
        };
        assert_eq!([idle(70, None), idle(10, Some(70))], [Some(true); 2]);
        assert_eq!([idle(10, Some(71)), idle(90, Some(95))], [Some(false); 2]);
        assert_eq!([idle(71, None), idle(200, None)], [None; 2]);
    }
}
