//! A set of packets as a reduced, ordered decision diagram with one byte to a level.
//!
//! Equal sets share one node, so comparing them is comparing pointers. A byte to a level keeps the
//! diagram shallow, and lets a small change to a large set copy only a few nodes.

mod variables;

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::{BitAnd, BitOr, Not, Sub};
use std::rc::Rc;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::field::group;

/// One byte of a packet. Lower numbers are tested first.
pub(super) type Variable = u64;

/// Byte values up to `.0` that no earlier edge took lead to `.1`. The last edge ends at 255.
pub(super) type Edge = (u8, Traffic);

/// An exact set of packets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traffic(Shape);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Shape {
    #[default]
    Nothing,
    Everything,
    Branch(Shared),
}

#[derive(Debug)]
struct Node {
    hash: u64,
    variable: Variable,
    /// The [groups](group) of the variables that matter here or below.
    groups: u64,
    edges: Box<[Edge]>,
}

/// A node in use, compared by identity. The last one to go takes the node out of [`NODES`].
#[derive(Clone, Debug)]
struct Shared(Rc<Node>);

thread_local! {
    /// Each with its hash, so that neither a search nor growing has to fetch other nodes from memory.
    static NODES: RefCell<HashTable<(u64, Rc<Node>)>> = RefCell::default();
}

#[derive(Clone, Copy)]
enum Operation {
    Union,
    Intersection,
    Difference,
}

type Pair = (*const Node, *const Node);
type Memo = FxHashMap<Pair, Traffic>;

impl Traffic {
    pub const NOTHING: Self = Self(Shape::Nothing);
    pub const EVERYTHING: Self = Self(Shape::Everything);

    /// How many nodes all traffic of this thread takes, as a measure of its memory.
    pub fn nodes_in_use() -> usize {
        NODES.with_borrow(HashTable::len)
    }

    pub fn is_empty(&self) -> bool {
        self.0 == Shape::Nothing
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.leaves_any([self, other], Operation::Intersection, other, &mut FxHashSet::default())
    }

    pub fn is_within(&self, other: &Self) -> bool {
        !self.leaves_any([self, other], Operation::Difference, other, &mut FxHashSet::default())
    }

    /// Whether all that is both here and in `among` is in `room`. It builds nothing.
    pub fn is_within_among(&self, among: &Self, room: &Self) -> bool {
        !self.escapes(among, room, &mut FxHashSet::default())
    }

    pub fn union_of(parts: impl IntoIterator<Item = Self>) -> Self {
        fold_balanced(parts, |left, right| &left | &right)
    }

    /// The packets that are in every one of `parts`.
    pub fn all_of(parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(Self::EVERYTHING, |all, part| &all & &part)
    }

    /// Branches on `variable`. The edges may test any variables, even earlier ones.
    pub(super) fn select(variable: Variable, edges: Vec<Edge>) -> Self {
        if edges.iter().all(|(_, then)| then.variable() > variable) {
            return Self::branch(variable, edges);
        }
        Self::union_of(edges.iter().map(|(chosen, then)| {
            let only = |(last, _): &Edge| {
                (*last, if last == chosen { Self::EVERYTHING } else { Self::NOTHING })
            };
            &Self::branch(variable, edges.iter().map(only).collect()) & then
        }))
    }

    /// The first variable that matters here.
    pub(super) fn variable(&self) -> Variable {
        self.node().map_or(Variable::MAX, |node| node.variable)
    }

    /// The edges for `variable`, or none if its value does not matter here.
    pub(super) fn edges(&self, variable: Variable) -> Option<&[Edge]> {
        self.node().filter(|node| node.variable == variable).map(|node| &*node.edges)
    }

    /// Whether the set holds a packet with the bytes that `known` gives, whatever its other bytes.
    pub(super) fn may_hold(&self, known: &impl Fn(Variable) -> Option<u8>) -> bool {
        let Some(node) = self.node() else { return !self.is_empty() };
        match known(node.variable) {
            Some(value) => node
                .edges
                .get(node.edges.partition_point(|(last, _)| *last < value))
                .is_some_and(|(_, then)| then.may_hold(known)),
            None => node.edges.iter().any(|(_, then)| then.may_hold(known)),
        }
    }

    pub(super) fn groups(&self) -> u64 {
        self.node().map_or(0, |node| node.groups)
    }

    fn node(&self) -> Option<&Node> {
        match &self.0 {
            Shape::Branch(shared) => Some(&shared.0),
            _ => None,
        }
    }

    fn branch(variable: Variable, mut edges: Vec<Edge>) -> Self {
        edges.dedup_by(join_alike);
        if let [(_, only)] = &edges[..] {
            return only.clone();
        }
        let hash = FxBuildHasher.hash_one((variable, &edges));
        let node = NODES.with_borrow_mut(|nodes| {
            let is_it = |(known, node): &(u64, Rc<Node>)| {
                *known == hash && node.variable == variable && *node.edges == *edges
            };
            let entry = nodes.entry(hash, is_it, |(hash, _)| *hash).or_insert_with(|| {
                let groups = edges.iter().fold(group(variable), |all, it| all | it.1.groups());
                let edges = std::mem::take(&mut edges).into();
                (hash, Rc::new(Node { hash, variable, groups, edges }))
            });
            entry.get().1.clone()
        });
        Self(Shape::Branch(Shared(node)))
    }

    fn combine(&self, operation: Operation, other: &Self) -> Self {
        self.combine_below([self, other], operation, other, &mut Memo::default())
    }

    /// `above` is the pair that has led to this one.
    fn combine_below(
        &self,
        above: [&Self; 2],
        operation: Operation,
        other: &Self,
        memo: &mut Memo,
    ) -> Self {
        if let Some(result) = self.obvious(operation, other) {
            return result.clone();
        }
        let key = self.recurring_with(other, above);
        if let Some(known) = key.and_then(|key| memo.get(&key)) {
            return known.clone();
        }

        let variable = self.variable().min(other.variable());
        let most = [self, other].map(|side| side.edges(variable).map_or(1, <[Edge]>::len));
        let mut edges: Vec<Edge> = Vec::with_capacity(most[0].max(most[1]));
        for (last, left, right) in self.edges_beside(other, variable) {
            let then = left.combine_below([self, other], operation, right, memo);
            match edges.last_mut().filter(|(_, earlier)| *earlier == then) {
                Some((end, _)) => *end = last,
                None => edges.push((last, then)),
            }
        }

        // Often one side has not changed, and finding that out is cheaper than looking it up.
        let unchanged = [self, other].into_iter().find(|side| side.edges(variable) == Some(&edges));
        let result = unchanged.cloned().unwrap_or_else(|| Self::branch(variable, edges));
        if let Some(key) = key {
            memo.insert(key, result.clone());
        }
        result
    }

    /// Whether `operation` would give any packet. It builds nothing, and stops at the first.
    fn leaves_any(
        &self,
        above: [&Self; 2],
        operation: Operation,
        other: &Self,
        tried: &mut FxHashSet<Pair>,
    ) -> bool {
        if let Some(result) = self.obvious(operation, other) {
            return !result.is_empty();
        }
        self.recurring_with(other, above).is_none_or(|key| tried.insert(key))
            && self
                .edges_beside(other, self.variable().min(other.variable()))
                .any(|(_, left, right)| left.leaves_any([self, other], operation, right, tried))
    }

    /// Whether some packet is here and in `among`, but not in `room`.
    fn escapes(&self, among: &Self, room: &Self, tried: &mut FxHashSet<[*const Node; 3]>) -> bool {
        if self.is_empty() || among.is_empty() || *room == Self::EVERYTHING || room == self {
            return false;
        }
        let variable = self.variable().min(among.variable()).min(room.variable());
        if variable == Variable::MAX {
            return true;
        }
        let whole = [(255, room.clone())];
        let mut rooms = room.edges(variable).unwrap_or(&whole);
        tried.insert(
            [self, among, room].map(|it| it.node().map_or(std::ptr::null(), std::ptr::from_ref)),
        ) && self.edges_beside(among, variable).any(|(last, left, right)| {
            let beside = &rooms[..=rooms.partition_point(|(end, _)| *end < last)];
            rooms = &rooms[rooms.partition_point(|(end, _)| *end <= last)..];
            !left.is_empty()
                && !right.is_empty()
                && beside.iter().any(|(_, room)| left.escapes(right, room, tried))
        })
    }

    /// The result of `operation`, if that follows without looking at any edge.
    #[inline]
    fn obvious<'a>(&'a self, operation: Operation, other: &'a Self) -> Option<&'a Self> {
        use {Operation::*, Shape::*};
        match (operation, &self.0, &other.0) {
            (Union, Everything, _) | (Union | Difference, _, Nothing) => Some(self),
            (Union, _, Everything) | (Union, Nothing, _) => Some(other),
            (Intersection | Difference, Nothing, _) | (Intersection, _, Everything) => Some(self),
            (Intersection, _, Nothing) | (Intersection, Everything, _) => Some(other),
            (Difference, _, Everything) => Some(&Self(Nothing)),
            (Difference, left, right) if left == right => Some(&Self(Nothing)),
            (_, left, right) => (left == right).then_some(self),
        }
    }

    /// The pair as a key of the memo. `None` if each has only one parent, or is the same as it was
    /// `above`: the two then meet no more often than those did.
    fn recurring_with(&self, other: &Self, above: [&Self; 2]) -> Option<Pair> {
        let is_shared = |traffic: &Self| matches!(&traffic.0, Shape::Branch(shared) if Rc::strong_count(&shared.0) > 2);
        let may_recur = |side: &Self, above: &Self| side != above && is_shared(side);
        let address = |traffic: &Self| traffic.node().map_or(std::ptr::null(), std::ptr::from_ref);
        (may_recur(self, above[0]) || may_recur(other, above[1]))
            .then(|| (address(self), address(other)))
    }

    /// Each run of values of `variable`, by its last one, with where it leads on both sides.
    fn edges_beside<'a>(
        &'a self,
        other: &'a Self,
        variable: Variable,
    ) -> impl Iterator<Item = (u8, &'a Self, &'a Self)> {
        let mut sides = [self, other].map(|side| (side.edges(variable).unwrap_or_default(), side));
        let mut is_done = false;
        std::iter::from_fn(move || {
            let next = |(edges, whole): (&'a [Edge], &'a Self)| {
                edges.first().map_or((255, whole), |(last, then)| (*last, then))
            };
            let (left, right) = (next(sides[0]), next(sides[1]));
            let last = left.0.min(right.0);
            if std::mem::replace(&mut is_done, last == 255) {
                return None;
            }
            for (edges, _) in &mut sides {
                if let [(end, _), rest @ ..] = edges
                    && *end == last
                {
                    *edges = rest;
                }
            }
            Some((last, left.1, right.1))
        })
    }
}

fn join_alike(next: &mut Edge, kept: &mut Edge) -> bool {
    let is_alike = next.1 == kept.1;
    if is_alike {
        kept.0 = next.0;
    }
    is_alike
}

/// Folds neighbours pairwise, so that no step joins one small part to everything before it.
pub fn fold_balanced<T: Default>(
    parts: impl IntoIterator<Item = T>,
    join: impl Fn(T, T) -> T,
) -> T {
    let mut stack: Vec<(u32, T)> = Vec::new();
    for mut part in parts {
        let mut height = 0;
        while let Some((_, earlier)) = stack.pop_if(|(top, _)| *top == height) {
            part = join(earlier, part);
            height += 1;
        }
        stack.push((height, part));
    }
    stack.into_iter().map(|(_, part)| part).reduce(join).unwrap_or_default()
}

impl BitOr for &Traffic {
    type Output = Traffic;

    fn bitor(self, other: Self) -> Traffic {
        self.combine(Operation::Union, other)
    }
}

impl BitAnd for &Traffic {
    type Output = Traffic;

    fn bitand(self, other: Self) -> Traffic {
        self.combine(Operation::Intersection, other)
    }
}

impl Sub for &Traffic {
    type Output = Traffic;

    fn sub(self, other: Self) -> Traffic {
        self.combine(Operation::Difference, other)
    }
}

impl Not for &Traffic {
    type Output = Traffic;

    fn not(self) -> Traffic {
        &Traffic::EVERYTHING - self
    }
}

impl PartialEq for Shared {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Shared {}

impl Hash for Shared {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if Rc::strong_count(&self.0) == 2 {
            // The table is gone already when a thread ends, and so is the need to tidy it.
            let _ = NODES.try_with(|nodes| {
                let is_it = |(_, node): &(u64, Rc<Node>)| Rc::ptr_eq(node, &self.0);
                nodes.borrow_mut().find_entry(self.0.hash, is_it).map(|it| it.remove().0).ok()
            });
        }
    }
}

#[cfg(test)]
mod tests;
