//! A map with a fixed choice of keys.

use super::node::Entry;
use super::{Node, Problem};
use crate::policy::Place;

/// A map that has no unknown keys. Keys are found in any case.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    map: &'a Node<'a>,
    entries: &'a [Entry<'a>],
}

impl<'a> Fields<'a> {
    pub(super) fn new(map: &'a Node<'a>, known: &[&str]) -> Result<Self, Problem> {
        let entries = map.entries()?;
        let Some(stranger) = entries.iter().find(|entry| !known.iter().any(|key| entry.is(key)))
        else {
            return Ok(Self { map, entries });
        };
        let key = stranger.key();
        let problem = stranger.problem(format!("unknown key `{key}`"));
        Err(if key.starts_with(|c: char| c.is_ascii_digit()) && stranger.value.is_null() {
            problem.hint("several values go in brackets, as in `port: [80, 443]`")
        } else if key.contains(':') {
            problem.hint("put a space after the colon")
        } else {
            problem.choices(key, known.iter().copied())
        })
    }

    pub fn entries(&self) -> &'a [Entry<'a>] {
        self.entries
    }

    pub fn entry(&self, key: &str) -> Option<&'a Entry<'a>> {
        self.entries.iter().find(|entry| entry.is(key))
    }

    /// The value of `key`, even if that is null.
    pub fn get(&self, key: &str) -> Option<&'a Node<'a>> {
        self.entry(key).map(|entry| &entry.value)
    }

    /// The value of `key`, unless that is null: for sections whose lines may all be commented out.
    pub fn filled(&self, key: &str) -> Option<&'a Node<'a>> {
        self.get(key).filter(|node| !node.is_null())
    }

    /// Reads the value of `key`, if the key is there. A key without a value is an error.
    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node<'a>) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        match self.get(key) {
            Some(node) if node.is_null() => Err(node.problem(format!("`{key}` has no value"))),
            found => found.map(read).transpose(),
        }
    }

    pub fn required<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node<'a>) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        self.optional(key, read)?.ok_or_else(|| self.problem(format!("`{key}` is missing")))
    }

    /// The map under `key`, which is empty if the key is absent or has no value.
    pub fn section(&self, key: &str, known: &[&str]) -> Result<Self, Problem> {
        match self.filled(key) {
            Some(map) => Self::new(map, known),
            None => Ok(Self { map: self.get(key).unwrap_or(self.map), entries: &[] }),
        }
    }

    pub fn place(&self) -> Place {
        self.map.place()
    }

    /// A problem with the map as a whole.
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        self.map.problem(message)
    }

    /// A problem on the line of `key`, or of the map if the key is absent.
    pub fn problem_at(&self, key: &str, message: impl Into<String>) -> Problem {
        match self.entry(key) {
            Some(entry) => entry.problem(message),
            None => self.problem(message),
        }
    }
}
