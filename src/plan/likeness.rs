//! How the items of different plans bear on each other.

use super::change::{Change, Edit};
use super::{Desired, Feeds, Item};
use crate::ruleset::{Digest, Ruleset};

/// Whether two items may be about the same rule. It can have had another name, so traffic counts
/// too, though not that of `feeds`, which overlaps with everything.
pub fn are_alike(one: &Item, other: &Item, feeds: &Feeds) -> bool {
    let is_feed = |change: &Change| change.set().is_some_and(|set| feeds.has(set));
    pairs(one, other).any(|(one, other)| {
        one.line.name == other.line.name
            || (!is_feed(one) && !is_feed(other) && overlap(one, other))
    })
}

/// Whether `later` does again some of what `earlier` does.
pub fn is_repeated_by(earlier: &Item, later: &Item) -> bool {
    let members = |change: &Change| Some((change.set()?.to_owned(), change.removals > 0));
    pairs(earlier, later).any(|(earlier, later)| {
        earlier.key == later.key
            || retired(earlier).any(|version| retired(later).any(|other| other == version))
            || installed(earlier).is_some_and(|version| installed(later) == Some(version))
            || (members(earlier).is_some_and(|it| Some(it) == members(later))
                && overlap(earlier, later))
    })
}

/// Whether all that `item` changes from `before` is as it was again `after` some later commits.
pub fn is_reverted(item: &Item, before: &Desired, after: &Desired) -> bool {
    item.changes.iter().flat_map(|change| &change.edits).all(|edit| match edit {
        Edit::Retire { version } => has_unit(&after.ruleset, *version),
        Edit::Install { version, .. } => !has_unit(&after.ruleset, *version),
        Edit::AddMembers(set) | Edit::RemoveMembers(set) => {
            before.version_of(set).spans() == after.version_of(set).spans()
        }
        _ => false,
    })
}

pub fn has_unit(ruleset: &Ruleset, version: Digest) -> bool {
    ruleset.rules().any(|(.., rule)| rule.unit().is_some_and(|unit| unit.version == version))
}

pub fn retired(change: &Change) -> impl Iterator<Item = Digest> {
    change.edits.iter().filter_map(|edit| match edit {
        Edit::Retire { version } => Some(*version),
        _ => None,
    })
}

pub fn installed(change: &Change) -> Option<Digest> {
    change.edits.iter().find_map(|edit| match edit {
        Edit::Install { version, .. } => Some(*version),
        _ => None,
    })
}

fn pairs<'i>(one: &'i Item, other: &'i Item) -> impl Iterator<Item = (&'i Change, &'i Change)> {
    one.changes.iter().flat_map(|one| other.changes.iter().map(move |other| (one, other)))
}

fn overlap(Change { scope: one, .. }: &Change, Change { scope: other, .. }: &Change) -> bool {
    one.closes.overlaps(&other.closes) || one.opens.overlaps(&other.opens)
}
