//! The messages that turn one ruleset into another, touching nothing that stays the same.

use rustc_hash::{FxHashMap, FxHashSet};

use super::POLICY_TABLE;
use super::wire::abi::{self, message};
use super::wire::{self, Binding, Encoder, Purpose};
use super::{Chain, Element, Object, ObjectKind, Role, Rule, Ruleset, Set, Table};

/// The kernel walks a chain to find each handle, so past this many edits it is quicker to refill it.
const REFILL_FROM: usize = 2000;

/// A transaction is large from this many bytes, or if it leaves this many fewer rules.
const LARGE_BYTES: usize = 256 << 10;
const LARGE_REMOVAL: usize = 1000;

/// The body of one kernel batch.
pub struct Transaction {
    messages: Vec<u8>,
    moves_rules: bool,
    /// One short message can delete a whole table.
    fewer_rules: usize,
}

impl Transaction {
    /// A rule of `next` stays in place if it has the handle of an equal rule of `live`.
    pub fn between(live: &Ruleset, next: &Ruleset) -> Self {
        let mut encoder = Encoder::new(Purpose::Kernel);
        for old in &live.tables {
            if next.table(&old.name).is_none_or(|new| !can_be_edited(old, new)) {
                delete_table(&mut encoder, old);
            }
        }
        let mut moves_rules = false;
        for new in &next.tables {
            match live.table(&new.name).filter(|old| can_be_edited(old, new)) {
                Some(old) => moves_rules |= edit_table(&mut encoder, old, new),
                None => encoder.table(new),
            }
        }
        let fewer_rules = live.rule_count().saturating_sub(next.rule_count());
        Self { moves_rules, fewer_rules, ..Self::of(encoder) }
    }

    /// Builds `next` afresh, as restoring it into an empty kernel would.
    pub fn replacing(live: &Ruleset, next: &Ruleset) -> Self {
        let mut encoder = Encoder::new(Purpose::Kernel);
        live.tables.iter().for_each(|old| delete_table(&mut encoder, old));
        next.tables.iter().for_each(|new| encoder.table(new));
        Self::of(encoder)
    }

    /// Gives sets of the policy table other members. Each pair is one as it is, and as it is to be.
    pub fn of_members(sets: &[(Set, Set)]) -> Self {
        let mut encoder = Encoder::new(Purpose::Kernel);
        encoder.enter(&Table::new(POLICY_TABLE));
        sets.iter()
            .for_each(|(old, new)| edit_elements(&mut encoder, &old.as_loaded(), &new.as_loaded()));
        Self::of(encoder)
    }

    /// Only the last message is to be acknowledged: an answer for each would overflow the socket.
    fn of(encoder: Encoder) -> Self {
        let mut messages = encoder.out.bytes;
        let last = wire::Message::all_in(&messages).last();
        // A message's sequence number is its offset, and its flags are 6 bytes in.
        if let Some((at, flags)) = last.map(|last| (last.sequence as usize + 6, last.flags)) {
            messages[at..at + 2].copy_from_slice(&(flags | abi::flag::ACK).to_ne_bytes());
        }
        Self { messages, moves_rules: false, fewer_rules: 0 }
    }

    /// Whether it deletes a source rule and adds it elsewhere, with the count that it had when it was read.
    pub fn moves_rules(&self) -> bool {
        self.moves_rules
    }

    /// Whether the kernel would have much to tell a listener about it.
    pub fn is_large(&self) -> bool {
        self.messages.len() >= LARGE_BYTES || self.fewer_rules >= LARGE_REMOVAL
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn messages(&self) -> &[u8] {
        &self.messages
    }
}

/// The kernel cannot redefine a chain, set or object, nor lock a table that exists.
fn can_be_edited(old: &Table, new: &Table) -> bool {
    let (chains, sets) =
        (by_name(&old.chains, |chain| &chain.name), by_name(&old.sets, |set| &set.name));
    let same_chain = |new: &Chain| {
        chains
            .get(&*new.name)
            .is_none_or(|old| (&old.hook, &old.userdata) == (&new.hook, &new.userdata))
    };
    let same_set = |new: &Set| {
        sets.get(&*new.name).is_none_or(|old| {
            old.can_stand_for(new) && old.attrs == new.attrs && same_unkeyed(old, new)
        })
    };
    let same_object = |new: &Object| {
        find_object(old, new).is_none_or(|old| old.fingerprint() == new.fingerprint())
    };
    (old.flags, &old.userdata) == (new.flags, &new.userdata)
        && new.chains.iter().all(same_chain)
        && new.sets.iter().all(same_set)
        && new.objects.iter().all(same_object)
}

/// Elements without a plain key can be intervals whose two ends we cannot pair up.
fn same_unkeyed(old: &Set, new: &Set) -> bool {
    let unkeyed = |set: &Set| set.elements.last().is_some_and(|element| element.span().is_none());
    !(unkeyed(old) || unkeyed(new)) || old.fingerprint() == new.fingerprint()
}

/// Encodes the edits from `old` to `new`, and says whether they move any rule.
fn edit_table(encoder: &mut Encoder, old: &Table, new: &Table) -> bool {
    encoder.enter(new);
    let (old_chains, new_chains) =
        (by_name(&old.chains, |chain| &chain.name), by_name(&new.chains, |chain| &chain.name));
    let (old_sets, new_sets) =
        (by_name(&old.sets, |set| &set.name), by_name(&new.sets, |set| &set.name));

    for chain in &new.chains {
        if old_chains
            .get(&*chain.name)
            .is_none_or(|old| old.drops_by_policy != chain.drops_by_policy)
        {
            encoder.chain(chain);
        }
    }
    new.objects
        .iter()
        .filter(|object| find_object(old, object).is_none())
        .for_each(|object| encoder.object(object));
    for set in &new.sets {
        match old_sets.get(&*set.name) {
            Some(old) => edit_elements(encoder, &old.as_loaded(), &set.as_loaded()),
            None => encoder.set(set),
        }
    }

    // All deletions go first, since a new rule may reuse the name of an old rule's meter.
    let edits: Vec<_> = new
        .chains
        .iter()
        .map(|chain| RuleEdits::new(old_chains.get(&*chain.name).copied(), chain))
        .collect();
    let gone_chains: Vec<_> =
        old.chains.iter().filter(|chain| !new_chains.contains_key(&*chain.name)).collect();
    edits.iter().for_each(|edits| edits.delete(encoder));
    gone_chains.iter().for_each(|chain| delete_rules(encoder, chain, None));
    for set in old.sets.iter().filter(|set| !new_sets.contains_key(&*set.name)) {
        encoder.message(message::DELETE_SET, 0, |out, _| out.text(abi::set::NAME, &set.name));
    }
    edits.iter().for_each(|edits| edits.add(encoder));
    old.objects
        .iter()
        .filter(|object| find_object(new, object).is_none())
        .for_each(|object| delete_object(encoder, object));
    for chain in gone_chains {
        encoder.message(message::DELETE_CHAIN, 0, |out, _| out.text(abi::chain::NAME, &chain.name));
    }
    edits
        .iter()
        .flat_map(|edits| &edits.added)
        .any(|(rule, _)| rule.handle.is_some() && rule.role().is_some_and(Role::is_named_in_source))
}

struct RuleEdits<'a> {
    chain: &'a Chain,
    /// `None` empties the chain.
    deleted: Vec<Option<u64>>,
    /// Each with the handle of the rule that it goes before, in reverse order.
    added: Vec<(&'a Rule, Option<u64>)>,
}

impl<'a> RuleEdits<'a> {
    fn new(old: Option<&Chain>, chain: &'a Chain) -> Self {
        let old_rules = old.map_or(&[][..], |old| &old.rules);
        if Rule::are_the_same(old_rules, &chain.rules) {
            return Self { chain, deleted: Vec::new(), added: Vec::new() };
        }
        let positions: FxHashMap<_, _> = (0..)
            .zip(old_rules)
            .map(|(at, rule)| ((rule.handle, rule.fingerprint()), at))
            .collect();
        let (mut kept, mut added) = (FxHashSet::default(), Vec::new());
        let (mut before, mut limit) = (None, usize::MAX);
        for rule in chain.rules.iter().rev() {
            match positions.get(&(rule.handle, rule.fingerprint())) {
                Some(&at) if at < limit => {
                    (before, limit) = (rule.handle, at);
                    kept.insert(at);
                }
                _ => added.push((rule, before)),
            }
        }
        let deleted: Vec<_> = (0..)
            .zip(old_rules)
            .filter(|(at, _)| !kept.contains(at))
            .map(|(_, rule)| rule.handle)
            .collect();
        if deleted.len() >= REFILL_FROM && !old_rules.iter().any(Rule::is_by_hand) {
            return Self {
                chain,
                deleted: vec![None],
                added: chain.rules.iter().rev().map(|rule| (rule, None)).collect(),
            };
        }
        Self { chain, deleted, added }
    }

    fn delete(&self, encoder: &mut Encoder) {
        self.deleted.iter().for_each(|handle| delete_rules(encoder, self.chain, *handle));
    }

    fn add(&self, encoder: &mut Encoder) {
        let chain = Binding::named(&self.chain.name);
        self.added.iter().rev().for_each(|(rule, before)| encoder.rule(&chain, rule, *before));
    }
}

fn edit_elements(encoder: &mut Encoder, old: &Set, new: &Set) {
    if std::sync::Arc::ptr_eq(&old.elements, &new.elements) || old.can_fill_up() {
        return;
    }
    let binding = Binding::named(&new.name);
    // What packets put in a set may expire at any moment, and deleting it then would fail.
    if !old.is_volatile() {
        encoder.elements(message::DELETE_ELEMENTS, old, &binding, only_in(old, new));
    }
    encoder.elements(message::NEW_ELEMENTS, new, &binding, only_in(new, old));
}

fn only_in<'a>(set: &'a Set, other: &'a Set) -> impl Iterator<Item = &'a Element> {
    let same = |a: &Element, b: &Element| {
        a.attrs() == b.attrs()
            || set.is_volatile()
            || wire::element_settings(a) == wire::element_settings(b)
    };
    let mut rest = other.elements.iter().peekable();
    set.elements.iter().filter(move |element| {
        while rest.next_if(|twin| twin.order() < element.order()).is_some() {}
        let twin = rest.peek().filter(|twin| twin.span() == element.span());
        element.span().is_some() && twin.is_none_or(|twin| !same(element, twin))
    })
}

fn delete_table(encoder: &mut Encoder, table: &Table) {
    encoder.enter(table);
    encoder.message(message::DELETE_TABLE, 0, |_, _| {});
}

fn delete_rules(encoder: &mut Encoder, chain: &Chain, only: Option<u64>) {
    encoder.message(message::DELETE_RULE, 0, |out, _| {
        out.text(abi::rule::CHAIN, &chain.name);
        if let Some(handle) = only {
            out.u64(abi::rule::HANDLE, handle);
        }
    });
}

fn delete_object(encoder: &mut Encoder, object: &Object) {
    match object.kind {
        ObjectKind::Stateful(kind) => encoder.message(message::DELETE_OBJECT, 0, |out, _| {
            out.text(abi::object::NAME, &object.name);
            out.u32(abi::object::TYPE, kind);
        }),
        ObjectKind::Flowtable => {
            encoder.message(message::DELETE_FLOWTABLE, 0, |out, _| {
                out.text(abi::flowtable::NAME, &object.name)
            });
        }
    }
}

fn find_object<'a>(table: &'a Table, like: &Object) -> Option<&'a Object> {
    table.objects.iter().find(|object| (object.kind, &object.name) == (like.kind, &like.name))
}

/// An index of `items`.
pub fn by_name<T>(items: &[T], name: impl Fn(&T) -> &String) -> FxHashMap<&str, &T> {
    items.iter().map(|item| (name(item).as_str(), item)).collect()
}
