//! Whose connections to a pin arrive, and whose get through every table.
//!
//! A pin's version, and with it the id of its `unpin`, is a hash of rules that add each sender to
//! one set and delete it again. The kernel only marks such an element as dead, which slows the port
//! and on older kernels fills the set for good. So the rules that go to the kernel count each sender
//! in two sets instead.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::condition::Key;
use super::names::{PIN_COMMENT, set_family, slug, suffix};
use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{Element, Expr, Hash, Name, Rule, SetRef, SetUpdate, Table};
use crate::traffic::Family;

/// How many senders of each family are told apart, and for how long.
const SENDERS: u32 = 4096;
pub const SECONDS: u64 = 3600;

const UNANSWERED: &str = "unanswered_";
const ARRIVED: &str = "arrived_";
const PASSED: &str = "passed_";

/// The senders of whose connections to one pin some did not get through.
#[derive(Default)]
pub struct Unanswered {
    /// Each with how many seconds ago it last tried.
    pub senders: Vec<(IpAddr, u64)>,
    /// Whether there were more senders than could be noted.
    pub is_full: bool,
}

/// The name of the set in the rules that are hashed.
pub(super) fn unanswered(pin: &str, family: Family) -> String {
    format!("{UNANSWERED}{}", stem(pin, family))
}

fn stem(pin: &str, family: Family) -> String {
    format!("{}_{}_{}", slug(pin), Hash::<3>::of([pin]), suffix(family))
}

/// Rewrites the pins' rules in the protected `table`. Says whether any had the hashed form, as a
/// table from version 0.1.0 does.
pub fn count_instead_of_deleting(table: &mut Table) -> bool {
    let mut needed = BTreeMap::new();
    for rule in table.rules_mut() {
        if let Some((counting, set)) = counting(rule)
            && let Some(family) = set_family(&set)
        {
            needed.insert(set, family);
            *rule = counting;
        }
    }
    if needed.is_empty() {
        return false;
    }
    let used: Vec<_> = table.rules().flat_map(|(_, rule)| rule.references()).collect();
    table.sets.retain(|set| {
        !set.name.starts_with(UNANSWERED) || used.contains(&Name::Set(set.name.clone()))
    });
    needed.retain(|name, _| table.set(name).is_none());
    let sets = needed
        .into_iter()
        .map(|(name, family)| Key::address(family).dynamic_set(name, SENDERS, Some(SECONDS)));
    table.sets.extend(sets);
    true
}

/// The rule that takes the place of `rule`, if it needs one, and the name of its set.
fn counting(rule: &Rule) -> Option<(Rule, String)> {
    let [before @ .., Expr::SetUpdate(update)] = rule.exprs() else { return None };
    let SetRef::Named(name) = &update.set else { return None };
    rule.comment().filter(|comment| comment.starts_with(PIN_COMMENT))?;
    let stage = if update.op == SetUpdate::DELETE { PASSED } else { ARRIVED };
    let set = format!("{stage}{}", name.strip_prefix(UNANSWERED)?);
    let count = SetUpdate {
        set: SetRef::Named(set.clone()),
        op: SetUpdate::UPDATE,
        exprs: vec![Expr::COUNTER],
        attrs: Default::default(),
        ..(**update).clone()
    };
    let exprs = [before, &[Expr::SetUpdate(Box::new(count))]].concat();
    Some((rule.rewritten(exprs), set))
}

pub fn read(table: &Table, pin: &str) -> Unanswered {
    let mut unanswered = Unanswered::default();
    for family in Family::ALL {
        let set = |stage| table.set(&format!("{stage}{}", stem(pin, family)));
        let Some((arrived, passed)) = set(ARRIVED).zip(set(PASSED)) else { continue };
        unanswered.is_full |= arrived.elements.len() >= SENDERS as usize;
        let has_failed = |sender: &&Element| {
            sender.packets() > passed.element(sender.span()).and_then(Element::packets)
        };
        unanswered.senders.extend(arrived.elements.iter().filter(has_failed).filter_map(
            |sender| {
                let left = Attrs(sender.attrs()).u64(abi::element::EXPIRATION)? / 1000;
                Some((family.address(sender.span()?.first), SECONDS.saturating_sub(left + 1)))
            },
        ));
    }
    unanswered
}
