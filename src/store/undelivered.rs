//! Alerts that did not reach their receiver.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{StoreError, files, json};
use crate::config::Paths;

const NAME: &str = "undelivered.json";
/// This many of a receiver's lost alerts are named. Older ones are only counted.
const NAMED: usize = 5;
/// How long a loss stays on record after a command has first shown it.
const LINGER: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Receiver {
    Webhook,
    Command,
}

impl Receiver {
    pub const ALL: [Self; 2] = [Self::Webhook, Self::Command];
}

impl fmt::Display for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Webhook => "webhook",
            Self::Command => "command",
        })
    }
}

/// What tells one sending of an alert from another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    /// The kind and the state, as in `held firing`.
    pub title: String,
    pub time: Timestamp,
}

/// An alert that has failed, and will be tried again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retry {
    pub alert: Heading,
    pub why: String,
    /// If there is no news of the alert by then, the process that was sending it has died.
    pub news_by: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    pub count: u64,
    pub latest: Vec<Heading>,
    /// Why the last one was lost.
    pub why: String,
    /// When a command first showed all of them.
    shown: Option<Timestamp>,
}

/// What one receiver has not got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Missed {
    pub lost: Option<Losses>,
    pub retry: Option<Retry>,
}

impl Missed {
    pub fn count(&self) -> u64 {
        let lost = self.lost.as_ref().map_or(0, |lost| lost.count);
        lost.saturating_add(self.retry.is_some().into())
    }

    pub fn note_retry(&mut self, retry: Retry) {
        // A sender works on one alert at a time, so another one was left by a sender that died.
        if let Some(orphan) = self.retry.take_if(|old| old.alert != retry.alert) {
            self.note_loss(orphan.alert, &orphan.why);
        }
        self.retry = Some(retry);
    }

    pub fn note_loss(&mut self, alert: Heading, why: &str) {
        self.retry.take_if(|retry| retry.alert == alert);
        let lost = self.lost.get_or_insert_default();
        (lost.count, lost.why, lost.shown) = (lost.count.saturating_add(1), why.into(), None);
        lost.latest.push(alert);
        lost.latest.drain(..lost.latest.len().saturating_sub(NAMED));
    }

    /// The receiver works again, so losses that have been shown need no more attention.
    pub fn note_delivery(&mut self, alert: &Heading) {
        self.retry.take_if(|retry| retry.alert == *alert);
        self.lost.take_if(|lost| lost.shown.is_some());
    }

    pub fn note_shown(&mut self, now: Timestamp) {
        if let Some(lost) = &mut self.lost {
            lost.shown.get_or_insert(now);
        }
    }

    fn age(&mut self, now: Timestamp) {
        self.lost.take_if(|lost| lost.shown.is_some_and(|at| now.duration_since(at) > LINGER));
        if let Some(orphan) = self.retry.take_if(|retry| retry.news_by < now) {
            self.note_loss(orphan.alert, &orphan.why);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub receivers: BTreeMap<Receiver, Missed>,
}

/// The record's place on disk.
///
/// Alerts go out while a pass holds the state folder's lock, so the record has a folder and a lock
/// of its own. While that folder cannot be written, a spare copy in the run folder serves.
#[derive(Clone)]
pub struct Undelivered {
    folder: PathBuf,
    run: PathBuf,
}

impl Undelivered {
    pub fn new(paths: &Paths) -> Self {
        Self { folder: paths.state.join("alerts"), run: paths.run.clone() }
    }

    pub fn read(&self) -> Result<Record, StoreError> {
        let mut record: Record = match json::read(&self.run.join(NAME)) {
            Ok(Some(spare)) => spare,
            _ => json::read(&self.folder.join(NAME))?.unwrap_or_default(),
        };
        let now = Timestamp::now();
        record.receivers.values_mut().for_each(|missed| missed.age(now));
        Ok(record)
    }

    /// Writes only if `change` makes a difference. A damaged record is started afresh.
    pub fn update(&self, change: impl Fn(&mut Record)) -> Result<(), StoreError> {
        let changed = || {
            let before = match self.read() {
                Err(StoreError::Damaged { .. }) => None,
                read => Some(read?),
            };
            let mut after = before.clone().unwrap_or_default();
            change(&mut after);
            after.receivers.retain(|_, missed| missed.count() > 0);
            Ok((before.as_ref() != Some(&after)).then_some(after))
        };
        if changed()?.is_none() {
            return Ok(());
        }
        let _lock = self.lock();
        changed()?.map_or(Ok(()), |record| self.write(&record))
    }

    /// Gives up after half a second, or a suspended command could stall the daemon.
    fn lock(&self) -> Option<File> {
        files::create_subdir(&self.folder).ok()?;
        let folder = File::open(&self.folder).ok()?;
        files::lock_within(&folder, Duration::from_millis(500)).then(|| {
            files::remove_leftovers(&self.folder);
            folder
        })
    }

    fn write(&self, record: &Record) -> Result<(), StoreError> {
        let spare = self.run.join(NAME);
        match json::write(&self.folder.join(NAME), record) {
            Ok(()) => files::remove_if_there(&spare),
            Err(error) => files::create_private_dir(&self.run)
                .and_then(|()| json::write(&spare, record))
                .map_err(|_| error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hour(hour: i64) -> Timestamp {
        Timestamp::from_second(hour * 3600).unwrap()
    }

    fn alert(at: i64) -> Heading {
        Heading { title: "held firing".into(), time: hour(at) }
    }

    #[test]
    fn a_loss_stays_until_a_day_after_it_is_shown() {
        let mut missed = Missed::default();
        missed.note_loss(alert(0), "refused");
        missed.note_delivery(&alert(1));
        missed.age(hour(1000));
        missed.note_shown(hour(1000));
        missed.note_shown(hour(1020));
        missed.age(hour(1023));
        assert_eq!(missed.count(), 1);
        missed.age(hour(1025));
        assert_eq!(missed.count(), 0);
    }

    #[test]
    fn all_losses_are_counted_and_the_latest_are_named() {
        let mut missed = Missed::default();
        (0..1000).for_each(|at| missed.note_loss(alert(at), "refused"));
        assert_eq!(missed.count(), 1000);
        assert_eq!(missed.lost.unwrap().latest, Vec::from_iter((995..1000).map(alert)));
    }

    #[test]
    fn a_retry_that_nobody_finishes_becomes_a_loss() {
        let retry = |at| Retry { alert: alert(at), why: "refused".into(), news_by: hour(at + 1) };
        let mut missed = Missed::default();
        [0, 0, 5].into_iter().for_each(|at| missed.note_retry(retry(at)));
        missed.age(hour(7));
        assert_eq!((missed.retry, missed.lost.unwrap().latest), (None, vec![alert(0), alert(5)]));
    }
}
