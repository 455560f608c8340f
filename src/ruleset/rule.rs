//! A kernel rule, and what it is there for.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::references::{self, Name};
use super::{ChainRef, Digest, Expr, Raw, Source, Verdict, wire};
use crate::policy::Action;

#[derive(Clone, Debug)]
pub struct Rule {
    body: Arc<Body>,
    /// The kernel's number for it, once it is there.
    pub handle: Option<u64>,
    /// `None` if the agent did not put it there.
    pub owner: Option<Owner>,
    /// Whether it is one of our rules that a hand edit has left looking in only an alias of its set.
    pub is_partial: bool,
}

#[derive(Debug)]
struct Body {
    exprs: Box<[Expr]>,
    userdata: Raw,
    fingerprint: Digest,
    /// Kept because every pass asks for them. Most rules name nothing.
    references: Box<[Name]>,
    only_filters: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub unit: Arc<Unit>,
    /// Within a chain, the agent's rules stand in the order of their slots.
    pub slot: u32,
}

/// One version of one thing that people name, such as a source rule. It may take many kernel rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unit {
    pub role: Role,
    pub name: String,
    /// A hash of the name and the kernel rules.
    pub version: Digest,
    pub action: Action,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Pin,
    /// A copy of the pins, or of what they need, ahead of a hand-added drop.
    Guard,
    /// The baseline, or a jump from a base chain.
    Frame,
    Default,
    Rule,
    /// Gives the connections of the rule with its name their conntrack helper.
    Helper,
    /// An entry of `nat`, with the rules that admit what it translates.
    Nat,
    /// Belongs to the recorder of flows, and decides nothing.
    #[serde(rename = "trial")]
    Counting,
}

impl Role {
    /// Whether a source states it by name, under `rules` or under `nat`.
    pub fn is_named_in_source(self) -> bool {
        matches!(self, Self::Rule | Self::Nat)
    }

    /// Whether rules of this role are there to keep the pins open.
    pub fn keeps_pins_open(self) -> bool {
        matches!(self, Self::Pin | Self::Guard)
    }
}

/// Whose packets use up a limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LimitScope {
    Shared,
    PerSender,
}

/// The type of a comment in a rule's user data.
const COMMENT: u8 = 0;

impl Rule {
    pub fn new(exprs: Vec<Expr>, userdata: Raw) -> Self {
        let fingerprint = wire::rule_fingerprint(&exprs, &userdata);
        let (references, only_filters) =
            (references::named_by(&exprs).into(), exprs.iter().all(Expr::only_filters));
        Self {
            body: Arc::new(Body {
                exprs: exprs.into(),
                userdata,
                fingerprint,
                references,
                only_filters,
            }),
            handle: None,
            owner: None,
            is_partial: false,
        }
    }

    pub fn commented(exprs: Vec<Expr>, comment: &str) -> Self {
        // `nft` refuses to load a longer one.
        let end =
            (0..=comment.len().min(127)).rfind(|end| comment.is_char_boundary(*end)).unwrap_or(0);
        Self::new(
            exprs,
            [&[COMMENT, end as u8 + 1], &comment.as_bytes()[..end], &[0]].concat().into(),
        )
    }

    /// A new rule with this one's comment and owner.
    pub fn rewritten(&self, exprs: Vec<Expr>) -> Self {
        Self { owner: self.owner.clone(), ..Self::new(exprs, self.userdata().into()) }
    }

    /// Whether two lists hold the very same kernel rules in the same order, as most readings do.
    pub fn are_the_same(a: &[Self], b: &[Self]) -> bool {
        let is_same = |(a, b): (&Self, &Self)| {
            a.handle == b.handle
                && (Arc::ptr_eq(&a.body, &b.body) || a.fingerprint() == b.fingerprint())
        };
        a.len() == b.len() && a.iter().zip(b).all(is_same)
    }

    /// Takes the memory of a `twin` in the place of its own, if that is the same rule of ours.
    pub fn share_with(&mut self, twin: &Self) {
        let identity = |rule: &Self| (rule.fingerprint(), rule.counter());
        if !self.is_by_hand() && self.owner == twin.owner && identity(self) == identity(twin) {
            (self.body, self.owner) = (twin.body.clone(), twin.owner.clone());
        }
    }

    pub fn exprs(&self) -> &[Expr] {
        &self.body.exprs
    }

    /// Its expressions, or none if they [only filter](Expr::only_filters), as those of most rules do.
    /// A search for an end, a limit or NAT need not fetch those from memory.
    pub fn unusual_exprs(&self) -> &[Expr] {
        if self.body.only_filters { &[] } else { self.exprs() }
    }

    /// What it names, directly or through its anonymous sets and chains.
    pub fn references(&self) -> Vec<Name> {
        self.body.references.to_vec()
    }

    pub fn userdata(&self) -> &[u8] {
        &self.body.userdata
    }

    /// The same for equal rules on any host, whatever their handles and counters.
    pub fn fingerprint(&self) -> Digest {
        self.body.fingerprint
    }

    pub fn comment(&self) -> Option<String> {
        let mut rest = self.userdata();
        while let [kind, len, tail @ ..] = rest {
            let (value, tail) = tail.split_at_checked(usize::from(*len))?;
            if *kind == COMMENT {
                return Some(wire::text(value));
            }
            rest = tail;
        }
        None
    }

    pub fn unit(&self) -> Option<&Arc<Unit>> {
        self.owner.as_ref().map(|owner| &owner.unit)
    }

    pub fn role(&self) -> Option<Role> {
        self.unit().map(|unit| unit.role)
    }

    /// Which part of its chain it belongs in, if it is ours.
    pub fn slot(&self) -> Option<u32> {
        self.owner.as_ref().map(|owner| owner.slot)
    }

    pub fn is_by_hand(&self) -> bool {
        self.owner.is_none()
    }

    /// Whether it is the baseline's rule for loopback.
    pub fn accepts_loopback(&self) -> bool {
        let tests_interface = matches!(
            self.exprs(),
            [Expr::Load { source: Source::IN_INTERFACE | Source::OUT_INTERFACE, .. }, ..]
        );
        tests_interface && self.role() == Some(Role::Frame)
    }

    /// Whose its limit is, if it accepts what is within one.
    pub fn accepts_within(&self) -> Option<LimitScope> {
        let [tests @ .., Expr::Verdict(Verdict::Accept)] = self.unusual_exprs() else {
            return None;
        };
        let limits = |exprs: &[Expr]| exprs.iter().any(Expr::limits);
        if limits(tests) {
            return Some(LimitScope::Shared);
        }
        let limits_each =
            |expr: &Expr| matches!(expr, Expr::SetUpdate(update) if limits(&update.exprs));
        tests.iter().any(limits_each).then_some(LimitScope::PerSender)
    }

    /// The packets and bytes that its first counter has seen.
    pub fn counter(&self) -> Option<(u64, u64)> {
        self.exprs().iter().find_map(|expr| match expr {
            Expr::Counter { packets, bytes } => Some((*packets, *bytes)),
            _ => None,
        })
    }

    pub fn packets(&self) -> Option<u64> {
        self.counter().map(|(packets, _)| packets)
    }

    /// The chain that it jumps or goes to by name.
    pub fn target(&self) -> Option<&str> {
        // Most rules name nothing, and their expressions need not be fetched.
        self.body.references.first()?;
        match self.exprs().last()?.chain()? {
            ChainRef::Named(name) => Some(name),
            ChainRef::Inline(_) => None,
        }
    }
}

/// For each of `rules`, the position of the same rule among `others`. No position is used twice.
pub fn pair(rules: &[Rule], others: &[Rule]) -> Vec<Option<usize>> {
    // Most readings hold what the last one held, or what was just sent.
    let is_twin = |(rule, other): (&Rule, &Rule)| {
        rule.fingerprint() == other.fingerprint()
            && other.handle.is_none_or(|_| rule.handle == other.handle)
    };
    if rules.len() == others.len() && rules.iter().zip(others).all(is_twin) {
        return (0..rules.len()).map(Some).collect();
    }
    let mut by_handle: FxHashMap<_, _> = (0..)
        .zip(others)
        .filter_map(|(at, rule)| Some(((rule.handle?, rule.fingerprint()), at)))
        .collect();
    let mut pairs: Vec<_> =
        rules.iter().map(|rule| by_handle.remove(&(rule.handle?, rule.fingerprint()))).collect();

    let taken: FxHashSet<usize> = pairs.iter().flatten().copied().collect();
    let mut free: FxHashMap<Digest, VecDeque<usize>> = FxHashMap::default();
    for (at, rule) in (0..).zip(others).filter(|(at, _)| !taken.contains(at)) {
        free.entry(rule.fingerprint()).or_default().push_back(at);
    }
    for (pair, rule) in pairs.iter_mut().zip(rules).filter(|(pair, _)| pair.is_none()) {
        *pair = free.get_mut(&rule.fingerprint()).and_then(VecDeque::pop_front);
    }
    pairs
}
