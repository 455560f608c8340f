//! Sorting rules into a tree, by halving the range of one field after another.
//!
//! The cuts lie at powers of two, so the tree depends only on the rules, and a new rule changes
//! only the branches on its own path.

use std::collections::BTreeMap;

use super::axis::{Axis, Cell};
use crate::policy::Action;
use crate::ruleset::{Digest, Rule};
use crate::traffic::Span;

/// More rules than this are told apart, if any field can.
const MOST_IN_LEAF: usize = 64;
/// So few rules are not worth a chain.
const MOST_INLINE: usize = 4;
/// More jumps and rules than this get a chain of their own.
const MOST_SIBLINGS: usize = 12;
/// The kernel follows 16 jumps in all, and the frame, NAT and hand rules need some of them.
const MOST_LEVELS: usize = 6;

/// What a rule does to a packet that it matches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Decides(Action),
    /// It logs the packet, or counts it towards a limit.
    Remembers,
}

#[derive(Clone, Copy)]
pub struct Entry<'r> {
    pub rule: &'r Rule,
    pub effect: Effect,
}

pub enum Node<'r> {
    Rule(&'r Rule),
    Branch(Box<Branch<'r>>),
}

/// A chain, and the packets that are sent there.
pub struct Branch<'r> {
    pub cell: Cell,
    /// The same for as long as the branch is for the same packets, wherever it stands.
    pub key: Digest,
    pub nodes: Vec<Node<'r>>,
    levels: usize,
}

/// Rules that the fields so far do not tell apart.
#[derive(Clone, Copy)]
struct Sorter<'a> {
    /// Stands for the cells that they share.
    context: Digest,
    later_axes: &'a [Axis],
}

impl Effect {
    const ALL: [Self; 4] = [
        Self::Decides(Action::Allow),
        Self::Decides(Action::Deny),
        Self::Decides(Action::Reject),
        Self::Remembers,
    ];

    /// Whether a packet fares the same whichever of the two it meets first.
    pub fn commutes_with(self, other: Self) -> bool {
        self == other && self != Self::Remembers
    }
}

pub fn arrange(entries: Vec<Entry<'_>>) -> Vec<Node<'_>> {
    by_axes(entries, Digest::default(), &Axis::ALL)
}

fn by_axes<'r>(entries: Vec<Entry<'r>>, context: Digest, axes: &[Axis]) -> Vec<Node<'r>> {
    let Some((axis, later_axes)) = axes.split_first().filter(|_| entries.len() > MOST_IN_LEAF)
    else {
        return entries.iter().map(|entry| Node::Rule(entry.rule)).collect();
    };
    let (sorter, mut nodes) = (Sorter { context, later_axes }, Vec::new());
    let placed = entries.into_iter().map(|entry| (entry, axis.cell_of(entry.rule)));
    for (has_cells, layer) in layers(placed, Option::is_some) {
        if !has_cells {
            nodes.extend(by_axes(without_places(layer), context, later_axes));
            continue;
        }
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for (entry, cell) in layer.into_iter().filter_map(|(entry, cell)| Some((entry, cell?))) {
            by_kind.entry(cell.kind).or_default().push((entry, cell.span));
        }
        nodes.extend(
            by_kind.into_iter().flat_map(|(kind, all)| sorter.within(axis.whole(kind), all)),
        );
    }
    // A lone jump tells no rules apart.
    match &mut nodes[..] {
        [Node::Branch(only)] => std::mem::take(&mut only.nodes),
        _ => nodes,
    }
}

impl Sorter<'_> {
    /// The nodes for rules whose spans all lie in `cell`.
    fn within<'r>(self, cell: Cell, placed: Vec<(Entry<'r>, Span)>) -> Vec<Node<'r>> {
        if placed.len() <= MOST_IN_LEAF {
            let rules = placed.iter().map(|(entry, _)| Node::Rule(entry.rule));
            return branch(cell, cell.key(self.context), rules.collect(), MOST_INLINE);
        }
        let cell = cell.with(block_around(placed.iter().map(|(_, span)| *span)));
        let middle = cell.span.first.midpoint(cell.span.last);
        let is_in_a_half =
            |span: &Span| !cell.span.is_single() && (span.last <= middle || span.first > middle);
        let (key, mut nodes) = (cell.key(self.context), Vec::new());
        for (are_in_halves, layer) in layers(placed, is_in_a_half) {
            if are_in_halves {
                let (low, high) = layer.into_iter().partition(|(_, span)| span.last <= middle);
                nodes.extend(self.within(cell.with(Span::new(cell.span.first, middle)), low));
                nodes.extend(self.within(cell.with(Span::new(middle + 1, cell.span.last)), high));
            } else {
                let across = by_axes(without_places(layer), key, self.later_axes);
                nodes.extend(branch(cell, Digest::of([key]), across, MOST_INLINE));
            }
        }
        branch(cell, key, nodes, MOST_SIBLINGS)
    }
}

/// `nodes` in a chain of their own, if there are more than `most_bare`.
fn branch(cell: Cell, key: Digest, nodes: Vec<Node<'_>>, most_bare: usize) -> Vec<Node<'_>> {
    let below = nodes.iter().map(|node| if let Node::Branch(it) = node { it.levels } else { 0 });
    let levels = below.max().unwrap_or(0) + 1;
    if nodes.len() <= most_bare || levels > MOST_LEVELS {
        return nodes;
    }
    vec![Node::Branch(Box::new(Branch { cell, key, nodes, levels }))]
}

/// The smallest block of a power of two that holds all of `spans`.
fn block_around(spans: impl Iterator<Item = Span>) -> Span {
    let (low, high) =
        spans.fold((u128::MAX, 0), |(low, high), it| (low.min(it.first), high.max(it.last)));
    let free = u128::MAX.checked_shr((low ^ high).leading_zeros()).unwrap_or(0);
    Span::new(low & !free, low | free)
}

/// Parts the rules that `fit` from the others. That takes more than two layers only where a rule
/// would otherwise pass one with which it does not commute.
fn layers<'r, T>(
    placed: impl IntoIterator<Item = (Entry<'r>, T)>,
    fit: impl Fn(&T) -> bool,
) -> impl Iterator<Item = (bool, Vec<(Entry<'r>, T)>)> {
    let (mut layers, mut last_with) = (Vec::<Vec<_>>::new(), Effect::ALL.map(|it| (it, 0)));
    for (entry, place) in placed {
        let ahead = last_with.iter().filter(|(effect, _)| !entry.effect.commutes_with(*effect));
        let lowest: usize = ahead.map(|(_, layer)| *layer).max().unwrap_or(0);
        let at = lowest + usize::from(lowest.is_multiple_of(2) != fit(&place));
        for (_, last) in last_with.iter_mut().filter(|(effect, _)| *effect == entry.effect) {
            *last = at.max(*last);
        }
        layers.resize_with(layers.len().max(at + 1), Vec::new);
        layers[at].push((entry, place));
    }
    [true, false].into_iter().cycle().zip(layers).filter(|(_, layer)| !layer.is_empty())
}

fn without_places<T>(placed: Vec<(Entry<'_>, T)>) -> Vec<Entry<'_>> {
    placed.into_iter().map(|(entry, _)| entry).collect()
}
