//! Which named things a rule or a set depends on.

use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};

use super::names::{NAT_PREFIX, frame_direction, holds_denies};
use super::wire::{self, Attrs, abi};
use super::{Chain, ChainRef, Expr, ObjectKind, Rule, Set, SetRef, Table};
use crate::traffic::Direction;

/// Something in a table that has a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    Chain(String),
    Set(String),
    Object(ObjectKind, String),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = match self {
            Self::Chain(name) => ("chain", name),
            Self::Set(name) => ("set", name),
            Self::Object(ObjectKind::Flowtable, name) => ("flowtable", name),
            Self::Object(ObjectKind::Stateful(abi::COUNTER_OBJECT), name) => ("counter", name),
            Self::Object(ObjectKind::Stateful(abi::QUOTA_OBJECT), name) => ("quota", name),
            Self::Object(ObjectKind::Stateful(_), name) => ("object", name),
        };
        write!(f, "{kind} {}", name.escape_debug())
    }
}

pub(super) fn named_by(exprs: &[Expr]) -> Vec<Name> {
    let mut names = Vec::new();
    for expr in exprs {
        match (expr, expr.set(), expr.chain()) {
            (_, Some(SetRef::Named(name)), _) => names.push(Name::Set(name.clone())),
            (_, Some(SetRef::Inline(set)), _) => names.extend(set.references()),
            (_, _, Some(ChainRef::Named(name))) => names.push(Name::Chain(name.clone())),
            (_, _, Some(ChainRef::Inline(chain))) => {
                names.extend(chain.rules.iter().flat_map(Rule::references))
            }
            (Expr::Object { kind, name }, ..) => {
                names.push(Name::Object(ObjectKind::Stateful(*kind), name.clone()))
            }
            (Expr::Other { name, attrs }, ..) if name == "flow_offload" => {
                let flowtable = Attrs(attrs).text(abi::offload::FLOWTABLE);
                names.extend(flowtable.map(|name| Name::Object(ObjectKind::Flowtable, name)));
            }
            _ => {}
        }
    }
    names
}

impl Chain {
    pub fn as_name(&self) -> Name {
        Name::Chain(self.name.clone())
    }
}

impl Set {
    pub fn as_name(&self) -> Name {
        Name::Set(self.name.clone())
    }

    /// The chains or objects that a map's elements lead to.
    pub fn references(&self) -> Vec<Name> {
        let object_kind = Attrs(&self.attrs).u32(abi::set::OBJECT_TYPE).map(ObjectKind::Stateful);
        let name = |element: &super::Element| match object_kind {
            Some(kind) => {
                Some(Name::Object(kind, Attrs(element.attrs()).text(abi::element::OBJECT)?))
            }
            None => match wire::element_verdict(element)?.chain()? {
                ChainRef::Named(name) => Some(Name::Chain(name.clone())),
                ChainRef::Inline(_) => None,
            },
        };
        let leads_anywhere =
            object_kind.is_some() || Attrs(&self.attrs).get(abi::set::DATA_TYPE).is_some();
        if leads_anywhere { self.elements.iter().filter_map(name).collect() } else { Vec::new() }
    }
}

impl Table {
    /// What each chain and set refers to.
    pub fn references(&self) -> FxHashMap<Name, Vec<Name>> {
        let chains = self.chains.iter().map(|chain| {
            (chain.as_name(), chain.rules.iter().flat_map(Rule::references).collect())
        });
        chains.chain(self.sets.iter().map(|set| (set.as_name(), set.references()))).collect()
    }

    /// What hand rules and maps refer to. The agent makes no maps.
    pub fn used_by_hand(&self) -> FxHashSet<Name> {
        let by_hand = self.rules().filter(|(_, rule)| rule.is_by_hand());
        let in_maps = self.sets.iter().flat_map(Set::references);
        by_hand.flat_map(|(_, rule)| rule.references()).chain(in_maps).collect()
    }

    /// Every name under which a rule can look up members of `set`.
    pub fn names_of(&self, set: &Set) -> FxHashSet<Name> {
        let same = self.sets.iter().filter(|other| other.origin() == set.origin());
        same.map(Set::as_name).collect()
    }

    /// The directions of the packets that can get to each chain.
    pub fn chain_directions(&self) -> FxHashMap<String, Vec<Direction>> {
        let mut references = self.references();
        // Our NAT asks the inbound deny rules only about inbound packets.
        let of_nat =
            |user: &Name| matches!(user, Name::Chain(name) if name.starts_with(NAT_PREFIX));
        for (_, used) in references.iter_mut().filter(|(user, _)| of_nat(user)) {
            used.retain(|used| !matches!(used, Name::Chain(name) if holds_denies(name)));
        }
        let mut reached: FxHashMap<Name, Vec<Direction>> = FxHashMap::default();
        for direction in Direction::ALL {
            let hooked = self.chains.iter().filter(|chain| {
                chain
                    .hook
                    .as_ref()
                    .is_some_and(|hook| hook.directions().any(|passing| passing == direction))
            });
            let mut pending: Vec<_> = hooked.map(Chain::as_name).collect();
            while let Some(name) = pending.pop() {
                let directions = reached.entry(name.clone()).or_default();
                if !directions.contains(&direction) {
                    directions.push(direction);
                    pending.extend(references.get(&name).into_iter().flatten().cloned());
                }
            }
        }
        let chains = reached.into_iter().filter_map(|(name, directions)| match name {
            Name::Chain(name) if frame_direction(&name) == Some(Direction::Published) => {
                Some((name, vec![Direction::Published]))
            }
            Name::Chain(name) => Some((name, directions)),
            _ => None,
        });
        chains.collect()
    }
}
