//! Tables and changes to them, as netlink messages.

use rustc_hash::FxHashMap;

use super::abi::*;
use super::{Attrs, Writer, write_expr};
use crate::ruleset::{
    Chain, ChainRef, Digest, Element, Expr, Object, ObjectKind, Rule, Set, SetRef, Table, Unit,
};
use crate::traffic::largest;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Kernel,
    /// With handles and owners, and with anonymous things named as in a dump.
    Storage,
    /// Without what differs between equal things: counters, expiry times and generated names.
    Identity,
}

/// How messages refer to a set or a chain: by its name, by a number that holds within one batch, or
/// by both. The kernel has no name yet for an anonymous chain.
pub struct Binding {
    name: Option<String>,
    id: Option<u32>,
}

pub struct Encoder {
    pub out: Writer,
    purpose: Purpose,
    family: u8,
    table: String,
    last_id: u32,
    units: FxHashMap<Digest, u32>,
}

/// Leaves room for one more element below the 16-bit length of an attribute.
const ELEMENT_LIST_BYTES: usize = 60_000;

impl Binding {
    pub fn named(name: &str) -> Self {
        Self { name: Some(name.into()), id: None }
    }

    pub(super) fn numbered(id: u32) -> Self {
        Self { name: None, id: Some(id) }
    }

    pub(super) fn write(&self, out: &mut Writer, name_attr: u16, id_attr: u16) {
        self.name.iter().for_each(|name| out.text(name_attr, name));
        self.id.iter().for_each(|id| out.u32(id_attr, *id));
    }
}

impl Encoder {
    pub fn new(purpose: Purpose) -> Self {
        Self {
            out: Writer::default(),

            purpose,
            family: 0,
            table: String::new(),
            last_id: 0,
            units: FxHashMap::default(),
        }
    }

    /// Later messages are about `table`.
    pub fn enter(&mut self, table: &Table) {
        (self.family, self.table) = (table.family, table.name.clone());
    }

    /// Creates `table` and everything in it.
    pub fn table(&mut self, table: &Table) {
        self.enter(table);
        self.message(message::NEW_TABLE, flag::CREATE, |out, purpose| {
            out.u32(table::FLAGS, table.flags);
            if !table.userdata.is_empty() {
                out.put(table::USERDATA, &table.userdata);
            }
            if purpose == Purpose::Storage {
                out.u64(table::HANDLE, table.handle);
            }
        });
        table.chains.iter().for_each(|chain| self.chain(chain));
        table.objects.iter().for_each(|object| self.object(object));
        table.sets.iter().for_each(|set| self.set(set));
        for chain in &table.chains {
            let binding = Binding::named(&chain.name);
            chain.rules.iter().for_each(|rule| self.rule(&binding, rule, None));
        }
    }

    /// Creates a chain without its rules, or sets the policy of one that exists.
    pub fn chain(&mut self, chain: &Chain) {
        self.message(message::NEW_CHAIN, flag::CREATE, |out, purpose| {
            out.text(chain::NAME, &chain.name);
            if let Some(placed) = &chain.hook {
                out.nest(chain::HOOK, |out| {
                    out.u32(hook::NUMBER, placed.number);
                    out.u32(hook::PRIORITY, placed.priority as u32);
                    out.raw(&placed.devices);
                });
                out.text(chain::TYPE, &placed.kind);
                out.u32(chain::POLICY, if chain.drops_by_policy { DROP } else { ACCEPT } as u32);
            }
            if !chain.userdata.is_empty() {
                out.put(chain::USERDATA, &chain.userdata);
            }
            mark(out, purpose, chain.ours);
        });
    }

    pub fn object(&mut self, object: &Object) {
        let ObjectKind::Stateful(kind) = object.kind else {
            return self.message(message::NEW_FLOWTABLE, flag::CREATE, |out, _| {
                out.text(flowtable::NAME, &object.name);
                out.raw(&object.attrs);
            });
        };
        self.message(message::NEW_OBJECT, flag::CREATE, |out, purpose| {
            out.text(object::NAME, &object.name);
            out.u32(object::TYPE, kind);
            let attrs = Attrs(&object.attrs);
            match (purpose, kind) {
                (Purpose::Identity, COUNTER_OBJECT) => {}
                (Purpose::Identity, QUOTA_OBJECT) => {
                    out.raw(&attrs.nested(object::DATA).without(&[quota::CONSUMED]))
                }
                _ => out.raw(attrs.0),
            }
        });
    }

    /// Creates a named set with its elements.
    pub fn set(&mut self, set: &Set) {
        let binding = Binding { id: Some(self.next_id()), ..Binding::named(&set.name) };
        self.bound_set(set, &binding);
    }

    /// Adds a rule before the one with the handle `before`, or else at the end.
    pub fn rule(&mut self, chain: &Binding, rule: &Rule, before: Option<u64>) {
        let unit =
            rule.unit().filter(|_| self.purpose == Purpose::Storage).map(|unit| self.unit(unit));
        let place = if before.is_none() { flag::APPEND } else { 0 };
        let flags = flag::CREATE | place;
        self.rule_message(chain, rule.exprs(), rule.userdata(), flags, |out, purpose| {
            if let Some(handle) = before {
                out.u64(rule::POSITION, handle);
            }
            if let Some(handle) = rule.handle.filter(|_| purpose == Purpose::Storage) {
                out.u64(rule::HANDLE, handle);
            }
            if let Some((unit, owner)) = unit.zip(rule.owner.as_ref()) {
                out.u32(stored::UNIT, unit);
                out.u32(stored::SLOT, owner.slot);
            }
        });
    }

    /// Adds or deletes elements, over as many messages as they need.
    pub fn elements<'e>(
        &mut self,
        kind: u16,
        set: &Set,
        binding: &Binding,
        elements: impl Iterator<Item = &'e Element>,
    ) {
        let mut elements = elements.peekable();
        while elements.peek().is_some() {
            self.message(
                kind,
                if kind == message::NEW_ELEMENTS { flag::CREATE } else { 0 },
                |out, purpose| {
                    binding.write(out, elements::SET, elements::SET_ID);
                    out.nest(elements::LIST, |out| {
                        let full = out.bytes.len() + ELEMENT_LIST_BYTES;
                        while out.bytes.len() < full
                            && let Some(next) = elements.next()
                        {
                            element(out, set, next, purpose, kind == message::DELETE_ELEMENTS);
                        }
                    });
                },
            );
        }
    }

    /// A message about the current table.
    pub fn message(&mut self, kind: u16, flags: u16, fill: impl FnOnce(&mut Writer, Purpose)) {
        self.out.message(kind, flag::REQUEST | flags, self.family, 0, |out| {
            out.text(any::TABLE, &self.table);
            fill(out, self.purpose);
        });
    }

    pub(super) fn rule_message(
        &mut self,
        chain: &Binding,
        exprs: &[Expr],
        userdata: &[u8],
        flags: u16,
        finish: impl FnOnce(&mut Writer, Purpose),
    ) {
        let bound = exprs.iter().enumerate().filter_map(|(at, expr)| Some((at, self.bind(expr)?)));
        let bindings: Vec<_> = bound.collect();
        self.message(message::NEW_RULE, flags, |out, purpose| {
            chain.write(out, rule::CHAIN, rule::CHAIN_ID);
            out.nest(rule::EXPRESSIONS, |out| {
                for (at, expr) in exprs.iter().enumerate() {
                    let binding = bindings.iter().find(|(bound, _)| *bound == at);
                    write_expr::item(out, expr, binding.map(|(_, binding)| binding), purpose);
                }
            });
            if !userdata.is_empty() {
                out.put(rule::USERDATA, userdata);
            }
            finish(out, purpose);
        });
    }

    /// Creates the anonymous set or chain of `expr`, which must be whole before a rule uses it.
    fn bind(&mut self, expr: &Expr) -> Option<Binding> {
        let for_kernel = self.purpose == Purpose::Kernel;
        if let Some(SetRef::Inline(set)) = expr.set() {
            let id = self.next_id();
            let name = match (set.name.is_empty() || set.name.starts_with("__"), for_kernel) {
                // A meter is an anonymous set with a name of the user's choice.
                (false, _) => set.name.clone(),
                (true, true) => "__set%d".into(),
                (true, false) => format!("__set{id}"),
            };
            let binding = Binding { name: Some(name), id: Some(id) };
            self.bound_set(set, &binding);
            return Some(binding);
        }
        let ChainRef::Inline(chain) = expr.chain()? else { return None };
        let id = self.next_id();
        let binding = if for_kernel {
            Binding::numbered(id)
        } else {
            Binding::named(&format!("__chain{id}"))
        };
        self.message(message::NEW_CHAIN, flag::CREATE, |out, _| {
            binding.write(out, chain::NAME, chain::ID);
            out.u32(chain::FLAGS, CHAIN_IS_ANONYMOUS);
        });
        chain.rules.iter().for_each(|rule| self.rule(&binding, rule, None));
        Some(binding)
    }

    fn bound_set(&mut self, set: &Set, binding: &Binding) {
        let identity = self.purpose == Purpose::Identity;
        self.message(message::NEW_SET, flag::CREATE, |out, purpose| {
            binding.write(out, set::NAME, set::ID);
            out.u32(set::FLAGS, set.flags);
            out.u32(set::KEY_TYPE, set.key_type);
            out.u32(set::KEY_LEN, set.key_len);
            match identity {
                true => out.raw(&Attrs(&set.attrs).without(&[set::DESCRIPTION, set::USERDATA])),
                false => out.raw(&set.attrs),
            }
            mark(out, purpose, set.ours);
        });
        if self.purpose == Purpose::Kernel {
            self.elements(message::NEW_ELEMENTS, set, binding, set.as_loaded().elements.iter());
        } else if !identity {
            self.elements(message::NEW_ELEMENTS, set, binding, set.elements.iter());
        } else if !set.is_volatile() {
            // Hash tables list their elements in an order of their own.
            let mut elements: Vec<_> = set.elements.iter().collect();
            elements.sort_by_key(|element| (element.span(), element.attrs()));
            self.elements(message::NEW_ELEMENTS, set, binding, elements.into_iter());
        }
    }

    /// Stores `unit` unless that is done, and gives its number.
    fn unit(&mut self, unit: &Unit) -> u32 {
        let next = self.units.len() as u32;
        let index = *self.units.entry(unit.version).or_insert(next);
        if index == next {
            let json = serde_json::to_vec(unit).unwrap_or_default();
            self.out.message(stored::UNIT_MESSAGE, 0, 0, 0, |out| out.put(stored::UNIT, &json));
        }
        index
    }

    fn next_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }
}

fn element(out: &mut Writer, set: &Set, element: &Element, purpose: Purpose, key_only: bool) {
    let (span, len) = (element.span(), set.key_len as usize);
    let key = |out: &mut Writer, number: u128| {
        out.value(element::KEY, &number.to_be_bytes()[16usize.saturating_sub(len)..])
    };
    out.nest(any::LIST_ITEM, |out| {
        if let Some(span) = span {
            key(out, span.first);
        }
        if purpose == Purpose::Identity {
            out.raw(&super::element_settings(element));
        } else if !key_only {
            out.raw(element.attrs());
        }
        mark(out, purpose, element.ours);
    });
    // An interval that runs to the last possible key has no end.
    if let Some(span) = span.filter(|span| set.has(Set::INTERVAL) && span.last < largest(len)) {
        out.nest(any::LIST_ITEM, |out| {
            key(out, span.last + 1);
            out.u32(element::FLAGS, ELEMENT_ENDS_INTERVAL);
        });
    }
}

/// Notes in a stored ruleset that the agent made this thing.
fn mark(out: &mut Writer, purpose: Purpose, ours: bool) {
    if ours && purpose == Purpose::Storage {
        out.put(stored::OURS, &[]);
    }
}
