//! The changes that wait for a person.

use super::change::{Change, Kind, Line, Scope};
use crate::ruleset::{Digest, Hash, Role};
use crate::text::at_most;
use crate::traffic::Traffic;

/// Names an item or a plan. It depends only on what would change.
pub type Id = Hash<8>;

/// Changes that are approved as one, because they are safe only together.
#[derive(Clone, Debug)]
pub struct Item {
    pub id: Id,
    pub kind: Kind,
    pub line: Line,
    pub removals: usize,
    pub(super) changes: Vec<Change>,
}

#[derive(Clone, Debug, Default)]
pub struct Staged {
    pub items: Vec<Item>,
}

impl Item {
    pub(super) fn new(mut changes: Vec<Change>) -> Self {
        let kind_of = |change: &Change| change.waits_as.unwrap_or(Kind::Add);
        changes.sort_by_key(|change| (kind_of(change).rank(), change.key));
        let mut line = changes.first().map(|lead| lead.line.clone()).unwrap_or_default();
        let others = changes.len().saturating_sub(1);
        let shown = others.min(at_most(5));
        for other in changes.iter().skip(1).take(shown) {
            let verb = if kind_of(other).removes() { "removing" } else { "adding" };
            let name = other.line.name.as_deref().unwrap_or("a hand edit");
            line.summary += &format!("; together with {verb} {name}: {}", other.line.summary);
        }
        if others > shown {
            line.summary += &format!("; and {} more", others - shown);
        }
        let mut keys: Vec<_> = changes.iter().map(|change| change.key).collect();
        keys.sort();
        Self {
            id: Id::of(keys),
            kind: changes.first().map_or(Kind::Add, kind_of),
            line,
            removals: changes.iter().map(|change| change.removals).sum(),
            changes,
        }
    }

    /// An item from the record, which can be shown but has nothing to apply.
    pub fn recalled(id: Id, kind: Kind, line: Line, removals: usize) -> Self {
        Self { id, kind, line, removals, changes: Vec::new() }
    }

    /// Whether it, or a change that waits with it, is of this kind.
    pub fn has(&self, kind: Kind) -> bool {
        self.changes.iter().any(|change| change.waits_as == Some(kind))
    }

    /// Whether the source asks for all of it: it takes away no hand edit and no pin.
    pub fn is_only_from_source(&self) -> bool {
        self.kind.is_from_source() && self.hand_edits().next().is_none()
    }

    pub fn is_group(&self) -> bool {
        self.changes.len() > 1
    }

    /// The most that it can close.
    pub fn may_close(&self) -> Traffic {
        Traffic::union_of(self.changes.iter().map(|change| change.scope.closes.clone()))
    }

    /// The most that it can do, whichever other items go with it.
    pub(super) fn scope(&self) -> Scope {
        Scope::of_all(self.changes.iter().map(|change| change.scope.clone()))
    }

    pub(super) fn crowds_a_limit(&self) -> bool {
        self.changes.iter().any(|change| change.crowds_a_limit)
    }

    pub fn is_default(&self) -> bool {
        self.changes.iter().any(|change| change.role == Some(Role::Default))
    }

    /// One key for each hand edit that it would take away.
    pub fn hand_edits(&self) -> impl Iterator<Item = Digest> {
        self.changes.iter().filter(|change| change.touches_hand_edits()).map(|change| change.key)
    }
}

impl Staged {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The items that approving the plan covers. A pin goes only by its own id.
    pub fn in_plan(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|item| item.kind != Kind::Unpin)
    }

    pub fn id(&self) -> Id {
        let mut ids: Vec<_> = self.in_plan().map(|item| item.id).collect();
        ids.sort();
        Id::of(ids)
    }

    pub fn removals(&self) -> usize {
        self.items.iter().map(|item| item.removals).sum()
    }
}
