//! The record: every flow that the recorder has noted, kept across reboots and rebuilt tables.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::senders::Senders;
use super::watch::Watch;
use super::{Counted, Fate, Fates};
use crate::plan::Id;
use crate::ruleset::tally::{Note, Page, Post};
use crate::ruleset::{Digest, Hash};
use crate::traffic::{Flow, PeerNames};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// When recording began, or was reset.
    pub since: Option<Timestamp>,
    /// How many packets have lost some detail for lack of room. It only grows.
    pub overflowed: u64,
    #[serde(with = "as_list")]
    pub(super) flows: BTreeMap<(Flow, Fate), Count>,
    /// The handle of the policy table at the last look.
    pub(super) table: u64,
    /// The packets of each note at the last look, by a hash of its page and its key.
    pub(super) marks: BTreeMap<Hash<8>, u64>,
    pub(super) watch: Watch,
    /// The counters of the rules that another has stopped shadowing, and since when.
    pub(super) unshadowed: BTreeMap<Digest, Timestamp>,
    pub(super) inherited: BTreeMap<Id, Counted>,
    /// Whether it has changed since it was loaded.
    #[serde(skip)]
    pub is_new: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub packets: u64,
    /// The kernel keeps only the time of a flow's last packet, so this is that time at the first look.
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
}

/// The recorder's pages at one moment, each with the name of its set.
#[derive(Default)]
pub struct Reading {
    /// The handle of the policy table, or 0 without one.
    pub table: u64,
    pub pages: Vec<(Page, String, Vec<Note>)>,
}

/// The packets that have been noted since the last look.
#[derive(Default)]
pub struct News(BTreeMap<(Flow, Post), Count>);

impl Reading {
    /// The sets that are half full. Replacing them then leaves room for what comes before the next look.
    pub fn full_pages(&self) -> BTreeSet<String> {
        let full =
            self.pages.iter().filter(|(page, _, notes)| notes.len() >= page.size() as usize / 2);
        full.map(|(_, set, _)| set.clone()).collect()
    }
}

impl News {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// With the names that `names_of` gives the ends of each flow.
    pub fn named(self, names_of: impl Fn(&Flow) -> PeerNames) -> Self {
        let named =
            |((flow, post), count)| ((Flow { names: names_of(&flow), ..flow }, post), count);
        Self(self.0.into_iter().map(named).collect())
    }
}

impl Count {
    pub fn once(time: Timestamp) -> Self {
        Self { packets: 1, first_seen: time, last_seen: time }
    }

    pub fn absorb(&mut self, other: Self) {
        self.packets = self.packets.saturating_add(other.packets);
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
    }

    pub fn add_to<K: Ord>(self, counts: &mut BTreeMap<K, Self>, key: K) {
        counts.entry(key).and_modify(|known| known.absorb(self)).or_insert(self);
    }
}

impl Record {
    pub fn flows(&self) -> impl Iterator<Item = (&Flow, &Fate, Count)> {
        self.flows.iter().map(|((flow, fate), count)| (flow, fate, *count))
    }

    /// What is new in `reading`. It is then no longer new, so it must be [absorbed](Self::absorb).
    pub fn news(&mut self, reading: &Reading, now: Timestamp) -> News {
        // The marks stay: a table that someone has loaded from a listing has the old notes again.
        self.follow_table(reading.table);
        let (mut marks, mut unowned, mut senders) =
            (BTreeMap::new(), Vec::new(), Senders::default());
        for (page, set, notes) in &reading.pages {
            for note in notes {
                let mark = Hash::of([set.as_bytes(), &note.key]);
                // A dump repeats some elements if the set grows meanwhile.
                if marks.insert(mark, note.packets).is_some() {
                    continue;
                }
                // A counter that has fallen belongs to a note that has timed out and begun again.
                let before = self.marks.get(&mark).copied().filter(|it| *it <= note.packets);
                let packets = note.packets - before.unwrap_or(0);
                if packets > 0 {
                    let count =
                        Count { packets, ..Count::once(now.checked_sub(note.age).unwrap_or(now)) };
                    match page.has_owners() {
                        true => senders.add(&note.flow, page.tally.post, count),
                        false => unowned.push((note.flow.clone(), page.tally.post, count)),
                    }
                    self.overflowed += if page.is_overflow() { packets } else { 0 };
                }
            }
        }
        self.is_new |= marks != self.marks;
        self.marks = marks;
        let mut news = News::default();
        for (flow, post, count) in unowned {
            let parts = senders.split(flow, post, count).into_iter();
            parts.for_each(|(flow, count)| count.add_to(&mut news.0, (flow, post)));
        }
        news
    }

    /// `fates` has the rules that were live while the packets came.
    pub fn absorb(&mut self, news: &News, fates: &Fates) {
        self.add(news, fates);
        self.trim();
    }

    /// Gives the flows that have grown. The record may then be too large until it is trimmed.
    pub(super) fn add(&mut self, News(news): &News, fates: &Fates) -> BTreeSet<(Flow, Fate)> {
        let mut grown = BTreeSet::new();
        for ((flow, post), count) in news {
            // A packet can pass a sieve on its way to the default, and is still one packet.
            let repeated =
                news.get(&(flow.clone(), Post::Default)).filter(|_| *post == Post::Sieve);
            let packets = count.packets.saturating_sub(repeated.map_or(0, |it| it.packets));
            let fate = fates.at(*post, flow).filter(|_| packets > 0);
            // With nothing staged, a sieve has caught what passes only because it is coarse.
            if let Some(fate) = fate.filter(|fate| *fate != Fate::Passed || !self.watch.is_idle()) {
                grown.insert((flow.clone(), fate.clone()));
                Count { packets, ..*count }.add_to(&mut self.flows, (flow.clone(), fate));
            }
        }
        grown
    }

    /// Takes over what an `earlier` copy has read, so that what has come since is still news.
    pub fn go_on_from(&mut self, earlier: Self) {
        self.marks = if earlier.table == self.table { earlier.marks } else { BTreeMap::new() };
        self.flows = earlier.flows;
    }

    /// Takes in the connections that are `open`. One that is older than the recorder has never been
    /// noted, and still needs its rule whenever it is opened again.
    pub fn note_open(&mut self, open: impl IntoIterator<Item = Flow>, now: Timestamp) {
        let mut open = BTreeSet::from_iter(open);
        self.is_new |= !open.is_empty();
        for ((flow, _), count) in self.flows.iter_mut().filter(|((_, fate), _)| !fate.is_drop()) {
            // Conntrack does not know interfaces, and a list of sockets has no groups.
            if open.remove(&Flow { interface: None, group: None, ..flow.clone() }) {
                count.last_seen = now;
            }
        }
        self.flows.extend(open.into_iter().map(|flow| ((flow, Fate::Passed), Count::once(now))));
        self.watch.listed = Some(now);
        self.trim();
    }

    /// Forgets the flows whose last packet is older than `keep`.
    pub fn expire(&mut self, keep: Duration, now: Timestamp) {
        let Ok(oldest) = now.checked_sub(keep) else { return };
        let before = self.flows.len();
        self.flows.retain(|_, count| count.last_seen >= oldest);
        self.is_new |= self.flows.len() != before;
        self.unshadowed.retain(|_, since| *since >= oldest);
        self.inherited.retain(|_, counted| counted.last_seen >= Some(oldest));
        self.since = self.since.map(|since| since.max(oldest));
    }

    /// Forgets every flow, and so also how long each staged item has been watched.
    pub fn reset(&mut self, now: Timestamp) {
        self.flows.clear();
        self.inherited.clear();
        self.watch.restart(now);
        (self.since, self.is_new) = (self.since.and(Some(now)), true);
    }

    /// Says whether `table` is a new one. What the old one noted last has then never been read.
    pub(super) fn follow_table(&mut self, table: u64) -> bool {
        let is_another = std::mem::replace(&mut self.table, table) != table;
        if is_another {
            self.is_new |= !self.marks.is_empty() || !self.watch.is_idle();
            self.watch.interrupt();
        }
        is_another
    }
}

/// JSON has no keys but text.
mod as_list {
    use serde::{Deserializer, Serializer};

    use super::*;

    type Flows = BTreeMap<(Flow, Fate), Count>;

    pub fn serialize<S: Serializer>(flows: &Flows, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(flows.iter().map(|((flow, fate), count)| (flow, fate, count)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Flows, D::Error> {
        let entries = Vec::<(Flow, Fate, Count)>::deserialize(input)?;
        Ok(entries.into_iter().map(|(flow, fate, count)| ((flow, fate), count)).collect())
    }
}
