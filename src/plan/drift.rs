//! Whatever is in our tables that the agent did not put there.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Change, Edit, HandRule, Kind, Line, Scope};
use super::groups::Groups;
use crate::ruleset::names::frame_direction;
use crate::ruleset::names::helper_chain;
use crate::ruleset::{Cache, Chain, Digest, Evaluator, Name, Outcome, Rule, Table, wire};
use crate::text::{count, listing};
use crate::traffic::{Direction, Traffic};

const ORPHAN: &str = ", left from a deleted block: it still stops these connections once they open";

/// One change for each hand-added rule. Chains, sets and objects go with the rules that use them.
pub fn changes(
    table: &Table,
    evaluator: &Evaluator<'_>,
    cache: &Cache,
    adopted: &FxHashSet<&HandRule>,
) -> Vec<Change> {
    if table.is_all_ours() {
        return Vec::new();
    }
    let (as_live, directions) = (Evaluator::new(table, cache), table.chain_directions());
    let finder = Finder { table, evaluator, as_live, directions };
    let mut pieces = finder.loose_rules(adopted);
    pieces.extend(finder.named_things());

    let named: FxHashMap<_, _> = pieces
        .iter()
        .enumerate()
        .filter_map(|(at, piece)| Some((piece.name.as_ref()?, at)))
        .collect();
    let mut groups = Groups::new(pieces.len());
    for (at, piece) in pieces.iter().enumerate() {
        piece
            .references
            .iter()
            .filter_map(|name| named.get(name))
            .for_each(|other| groups.join(at, *other));
    }
    let changes =
        groups.split(pieces.into_iter().map(|piece| piece.change)).into_iter().map(combine);
    changes.chain(finder.policies()).collect()
}

struct Piece {
    change: Change,
    name: Option<Name>,
    references: Vec<Name>,
}

struct Finder<'a> {
    table: &'a Table,
    evaluator: &'a Evaluator<'a>,
    /// For the words, which must not name a member that only waits to come.
    as_live: Evaluator<'a>,
    directions: FxHashMap<String, Vec<Direction>>,
}

impl Finder<'_> {
    /// Hand-added rules in the agent's chains.
    fn loose_rules(&self, adopted: &FxHashSet<&HandRule>) -> Vec<Piece> {
        let mut copies: BTreeMap<(&str, Digest), (usize, &Chain, &Rule, usize)> = BTreeMap::new();
        for (at, (chain, rule)) in self
            .table
            .rules()
            .enumerate()
            .filter(|(_, (chain, rule))| chain.ours && rule.is_by_hand())
        {
            copies.entry((&chain.name, rule.fingerprint())).or_insert((at, chain, rule, 0)).3 += 1;
        }
        let mut copies: Vec<_> = copies.into_values().collect();
        copies.sort_by_key(|(at, ..)| *at);
        let present: FxHashSet<_> =
            copies.iter().map(|(_, _, rule, _)| rule.fingerprint()).collect();

        let pieces = copies.into_iter().filter_map(|(_, chain, rule, copies)| {
            let place = HandRule::new(&self.table.name, &chain.name, rule);
            if adopted.contains(&place)
                || rule.twin_of().is_some_and(|block| present.contains(&block))
            {
                return None;
            }
            let directions = self.directions_of(chain);
            let passing = Traffic::union_of(directions.iter().copied().map(Traffic::going));
            let skips_helpers = directions.iter().any(|it| helper_chain(*it).name == chain.name)
                && !self.evaluator.rule(rule).accept.is_empty();
            let repeats = if copies > 1 { format!(", {copies} times") } else { String::new() };
            let change = self.change(
                Digest::of([
                    chain.name.as_bytes(),
                    &rule.fingerprint().0,
                    &(copies as u64).to_be_bytes(),
                ]),
                self.as_live.describe(rule, &directions)
                    + &repeats
                    + if rule.twin_of().is_some() { ORPHAN } else { "" }
                    + if skips_helpers { ", which may keep it from its helper" } else { "" },
                copies,
                Edit::RemoveHandRule(place),
            );
            let scope =
                Scope::between(&self.evaluator.rule(rule).within(&passing), &Outcome::default());
            let unhelped = rule.helper().map(|_| &self.evaluator.matching(rule) & &passing);
            Some(Piece {
                change: Change { scope, unhelped: unhelped.unwrap_or_default(), ..change },
                name: None,
                references: rule.references(),
            })
        });
        pieces.collect()
    }

    fn named_things(&self) -> Vec<Piece> {
        let piece = |name: Name, content, summary, removals, references| {
            let edit = Edit::RemoveNamed { table: self.table.name.clone(), name: name.clone() };
            Piece {
                change: self.change(content, summary, removals, edit),
                name: Some(name),
                references,
            }
        };
        let mut pieces = Vec::new();
        for chain in self.table.chains.iter().filter(|chain| !chain.ours) {
            let name = chain.as_name();
            let rules: Vec<_> = chain.rules.iter().filter(|rule| rule.is_by_hand()).collect();
            let header = wire::fingerprint(|encoder| encoder.chain(chain));
            let content = Digest::of(
                std::iter::once(header).chain(rules.iter().map(|rule| rule.fingerprint())),
            );
            let directions = self.directions_of(chain);
            let inside = listing(rules.iter().map(|rule| self.as_live.describe(rule, &directions)));
            let summary = format!(
                "{name}{} [{inside}]",
                if chain.drops_by_policy { " with policy drop" } else { "" }
            );
            let mut chain_piece = piece(
                name,
                content,
                summary,
                rules.len(),
                rules.iter().flat_map(|rule| rule.references()).collect(),
            );
            let (drop, translated) =
                (self.evaluator.dropped_by(chain), self.evaluator.translated_by(chain));
            let own = Outcome { drop, translated, ..Outcome::default() };
            chain_piece.change.scope = Scope::between(&own, &Outcome::default());
            pieces.push(chain_piece);
        }
        for set in self.table.sets.iter().filter(|set| !set.ours) {
            let (name, members) =
                (set.as_name(), if set.is_volatile() { 0 } else { set.elements.len() });
            let summary = if set.is_volatile() {
                name.to_string()
            } else {
                format!("{name} with {}", count(members, "member"))
            };
            pieces.push(piece(name, set.fingerprint(), summary, members, set.references()));
        }
        for object in self.table.objects.iter().filter(|object| object.helper().is_none()) {
            let name = Name::Object(object.kind, object.name.clone());
            pieces.push(piece(name.clone(), object.fingerprint(), name.to_string(), 0, Vec::new()));
        }
        pieces
    }

    /// The agent's base chains whose policy someone has set to drop.
    fn policies(&self) -> Vec<Change> {
        let chains = self.table.chains.iter().filter(|chain| chain.ours && chain.drops_by_policy);
        let changes = chains.map(|chain| {
            let edit =
                Edit::AcceptByPolicy { table: self.table.name.clone(), chain: chain.name.clone() };
            let summary = format!("policy drop on chain {}", chain.name);
            let scope = Scope { opens: self.evaluator.passing(chain), closes: Traffic::NOTHING };
            Change { scope, ..self.change(Digest::of(["policy", &chain.name]), summary, 1, edit) }
        });
        changes.collect()
    }

    fn change(&self, content: Digest, summary: String, removals: usize, edit: Edit) -> Change {
        Change {
            key: Digest::of([b"drift", self.table.name.as_bytes(), &content.0]),
            waits_as: Some(Kind::Drift),
            line: Line { name: None, summary },
            removals,
            edits: vec![edit],
            ..Change::default()
        }
    }

    fn directions_of(&self, chain: &Chain) -> Vec<Direction> {
        let reached = self.directions.get(&chain.name).cloned();
        reached.unwrap_or_else(|| frame_direction(&chain.name).into_iter().collect())
    }
}

/// One change for pieces that refer to each other, which the kernel cannot delete one by one.
fn combine(pieces: Vec<Change>) -> Change {
    let mut keys: Vec<_> = pieces.iter().map(|piece| piece.key).collect();
    keys.sort();
    Change {
        key: Digest::of(keys),
        waits_as: Some(Kind::Drift),
        line: Line {
            name: None,
            summary: listing(pieces.iter().map(|piece| piece.line.summary.clone())),
        },
        removals: pieces.iter().map(|piece| piece.removals).sum::<usize>().max(1),
        scope: Scope::of_all(pieces.iter().map(|piece| piece.scope.clone())),
        unhelped: Traffic::union_of(pieces.iter().map(|piece| piece.unhelped.clone())),
        edits: pieces.into_iter().flat_map(|piece| piece.edits).collect(),
        ..Change::default()
    }
}
