//! Tables, from the messages of a kernel dump or of a stored ruleset.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::abi::*;
use super::{Attrs, Message, Writer, read_expr};
use crate::ruleset::{
    Chain, ChainRef, Element, Expr, Hook, Object, ObjectKind, Owner, Raw, Rule, Ruleset, Set,
    SetRef, Table, Unit, Verdict, number,
};
use crate::traffic::{Family, Span, largest};

/// Collects messages in any order in which a thing comes before its contents.
#[derive(Default)]
pub struct Reader {
    tables: Vec<Draft>,
    units: Vec<Option<Arc<Unit>>>,
}

struct Draft {
    table: Table,
    chains: Named<ChainDraft>,
    sets: Named<SetReader>,
}

struct ChainDraft {
    chain: Chain,
    anonymous: bool,
    rules: Vec<RuleDraft>,
}

struct RuleDraft {
    exprs: Vec<Expr>,
    userdata: Raw,
    handle: Option<u64>,
    owner: Option<Owner>,
}

/// Collects the elements of one set.
pub struct SetReader {
    set: Set,
    /// An interval is two elements: its first key, and the key after its last.
    starts: Vec<Element>,
    ends: Vec<u128>,
}

/// Things in the order of their arrival, which can be found and taken by name.
struct Named<T> {
    items: Vec<Option<T>>,
    index: FxHashMap<String, usize>,
}

impl Reader {
    pub fn add(&mut self, message: Message<'_>) {
        let attrs = message.attrs();
        if message.kind == stored::UNIT_MESSAGE {
            let unit = attrs.get(stored::UNIT).and_then(|json| serde_json::from_slice(json).ok());
            return self.units.push(unit);
        }
        let (family, name) = (message.family(), attrs.text(any::TABLE).unwrap_or_default());
        if message.kind == message::NEW_TABLE {
            let table = Table {
                family,
                name,
                flags: attrs.u32(table::FLAGS).unwrap_or(0),
                handle: attrs.u64(table::HANDLE).unwrap_or(0),
                userdata: attrs.get(table::USERDATA).unwrap_or_default().into(),
                ..Table::default()
            };
            return self.tables.push(Draft { table, chains: Named::new(), sets: Named::new() });
        }
        let is_it = |draft: &&mut Draft| draft.table.family == family && draft.table.name == name;
        if let Some(draft) = self.tables.iter_mut().find(is_it) {
            draft.add(message.kind, attrs, &self.units);
        }
    }

    /// The tables so far, without their chains and sets.
    pub fn tables(&self) -> Vec<Table> {
        self.tables.iter().map(|draft| draft.table.clone()).collect()
    }

    pub fn chains_of(&self, table: &Table) -> Vec<String> {
        let chains =
            self.draft_of(table).into_iter().flat_map(|it| it.chains.items.iter().flatten());
        chains.map(|draft| draft.chain.name.clone()).collect()
    }

    /// The named sets of `table`, and the anonymous ones of the rules so far.
    pub fn sets_to_fill(&self, table: &Table) -> Vec<String> {
        let Some(draft) = self.draft_of(table) else { return Vec::new() };
        let rules = draft.chains.items.iter().flatten().flat_map(|chain| &chain.rules);
        let used = rules.flat_map(|rule| &rule.exprs).filter_map(|expr| match expr.set()? {
            SetRef::Named(name) => Some(name),
            SetRef::Inline(_) => None,
        });
        let used = FxHashSet::from_iter(used);
        let sets = draft.sets.items.iter().flatten().map(|reader| &reader.set);
        let sets = sets.filter(|set| !set.has(Set::ANONYMOUS) || used.contains(&set.name));
        sets.map(|set| set.name.clone()).collect()
    }

    fn draft_of(&self, table: &Table) -> Option<&Draft> {
        self.tables
            .iter()
            .find(|it| (it.table.family, &it.table.name) == (table.family, &table.name))
    }

    pub fn finish(self) -> Ruleset {
        Ruleset { tables: self.tables.into_iter().map(Draft::finish).collect() }
    }
}

impl Draft {
    fn add(&mut self, kind: u16, attrs: Attrs<'_>, units: &[Option<Arc<Unit>>]) -> Option<()> {
        match kind {
            message::NEW_CHAIN => {
                self.chains.push(attrs.text(chain::NAME)?, ChainDraft::new(attrs)?)
            }
            message::NEW_SET => self.sets.push(attrs.text(set::NAME)?, SetReader::new(attrs)?),
            message::NEW_ELEMENTS => self.sets.get(&attrs.text(elements::SET)?)?.add_all(attrs),
            message::NEW_RULE => {
                let unit =
                    attrs.u32(stored::UNIT).and_then(|index| units.get(index as usize)?.clone());
                let chain = attrs.text(rule::CHAIN)?;
                let mut exprs = read_expr::exprs(
                    attrs.nested(rule::EXPRESSIONS),
                    Family::numbered(self.table.family),
                );
                read_expr::restore_compiled(&mut exprs, &chain);
                self.chains.get(&chain)?.rules.push(RuleDraft {
                    exprs,
                    userdata: attrs.get(rule::USERDATA).unwrap_or_default().into(),
                    handle: attrs.u64(rule::HANDLE),
                    owner: unit
                        .map(|unit| Owner { unit, slot: attrs.u32(stored::SLOT).unwrap_or(0) }),
                });
            }
            message::NEW_OBJECT => {
                let kind = attrs.u32(object::TYPE)?;
                let state = attrs.nested(object::DATA);
                let state = if kind == QUOTA_OBJECT {
                    read_expr::replayable_quota(state)
                } else {
                    state.0.into()
                };
                self.table.objects.push(Object {
                    kind: ObjectKind::Stateful(kind),
                    name: attrs.text(object::NAME)?,
                    attrs: Writer::attrs(|out| {
                        out.nest(object::DATA, |out| out.raw(&state));
                        out.raw(&attrs.keeping(|kind, _| kind == object::USERDATA));
                    }),
                });
            }
            message::NEW_FLOWTABLE => self.table.objects.push(Object {
                kind: ObjectKind::Flowtable,
                name: attrs.text(flowtable::NAME)?,
                attrs: attrs.keeping(|kind, _| [flowtable::HOOK, flowtable::FLAGS].contains(&kind)),
            }),
            _ => {}
        }
        Some(())
    }

    fn finish(mut self) -> Table {
        for index in 0..self.chains.items.len() {
            if let Some(chain) = self.chains.items[index].take_if(|chain| !chain.anonymous) {
                let chain = self.bind_chain(chain);
                self.table.chains.push(chain);
            }
        }
        let named =
            self.sets.items.into_iter().flatten().filter(|draft| !draft.set.has(Set::ANONYMOUS));
        Table { sets: named.map(SetReader::finish).collect(), ..self.table }
    }

    /// Moves anonymous sets and chains into the rules that use them.
    fn bind_chain(&mut self, draft: ChainDraft) -> Chain {
        let bind_rule = |RuleDraft { mut exprs, userdata, handle, owner }| {
            exprs.iter_mut().for_each(|expr| self.bind(expr));
            let mut rule = Rule::new(exprs, userdata);
            (rule.handle, rule.owner) = (handle, owner);
            rule
        };
        Chain { rules: draft.rules.into_iter().map(bind_rule).collect(), ..draft.chain }
    }

    fn bind(&mut self, expr: &mut Expr) {
        let set = match expr {
            Expr::Lookup { set, .. } | Expr::ObjectMap { set, .. } => set,
            Expr::SetUpdate(update) => &mut update.set,
            Expr::Verdict(Verdict::Jump(target) | Verdict::Goto(target)) => {
                if let ChainRef::Named(name) = target
                    && let Some(chain) = self.chains.take_if(name, |chain| chain.anonymous)
                {
                    *target = ChainRef::Inline(Box::new(self.bind_chain(chain)));
                }
                return;
            }
            _ => return,
        };
        if let SetRef::Named(name) = set
            && let Some(draft) = self.sets.take_if(name, |draft| draft.set.has(Set::ANONYMOUS))
        {
            *set = SetRef::Inline(Box::new(draft.finish()));
        }
    }
}

impl ChainDraft {
    fn new(attrs: Attrs<'_>) -> Option<Self> {
        let placed = attrs.nested(chain::HOOK);
        let chain = Chain {
            name: attrs.text(chain::NAME)?,
            hook: placed.u32(hook::NUMBER).map(|number| Hook {
                number,
                priority: placed.u32(hook::PRIORITY).unwrap_or(0) as i32,
                kind: attrs.text(chain::TYPE).unwrap_or_default(),
                devices: placed.without(&[hook::NUMBER, hook::PRIORITY]),
            }),
            drops_by_policy: attrs.u32(chain::POLICY) == Some(DROP as u32),
            userdata: attrs.get(chain::USERDATA).unwrap_or_default().into(),
            rules: Vec::new(),
            ours: attrs.get(stored::OURS).is_some(),
        };
        let anonymous = attrs.u32(chain::FLAGS).unwrap_or(0) & CHAIN_IS_ANONYMOUS != 0;
        Some(Self { chain, anonymous, rules: Vec::new() })
    }
}

impl SetReader {
    fn new(attrs: Attrs<'_>) -> Option<Self> {
        use set::*;
        // Newer kernels also list statistics, which they refuse as input.
        let settings = [
            DATA_TYPE,
            DATA_LEN,
            POLICY,
            DESCRIPTION,
            TIMEOUT,
            GC_INTERVAL,
            USERDATA,
            OBJECT_TYPE,
            EXPRESSION,
            EXPRESSIONS,
        ];
        let set = Set {
            name: attrs.text(NAME)?,
            flags: attrs.u32(FLAGS).unwrap_or(0),
            key_type: attrs.u32(KEY_TYPE).unwrap_or(0),
            key_len: attrs.u32(KEY_LEN)?,
            attrs: attrs.keeping(|kind, value| settings.contains(&kind) && !value.is_empty()),
            elements: Arc::default(),
            resolved: Arc::default(),
            ours: attrs.get(stored::OURS).is_some(),
            alias: None,
        };
        Some(Self::of(set))
    }

    pub fn of(set: Set) -> Self {
        Self { set, starts: Vec::new(), ends: Vec::new() }
    }

    /// Adds the elements of a message with these attributes.
    pub fn add_all(&mut self, attrs: Attrs<'_>) {
        attrs.nested(elements::LIST).for_each(|(_, element)| self.add(Attrs(element)));
    }

    fn add(&mut self, attrs: Attrs<'_>) {
        let plain = self.set.key_len <= 16 && !self.set.has(Set::CONCATENATED_RANGES);
        let mut element =
            match attrs.nested(element::KEY).get(data::VALUE).filter(|_| plain).map(number) {
                Some(key)
                    if attrs.u32(element::FLAGS).unwrap_or(0) & ELEMENT_ENDS_INTERVAL != 0 =>
                {
                    return self.ends.push(key);
                }
                Some(key) => {
                    let rest =
                        attrs.without(&[element::KEY, element::FLAGS, element::PAD, stored::OURS]);
                    Element::new(Some(Span::one(key)), rest)
                }
                None => Element::new(None, attrs.without(&[element::PAD, stored::OURS])),
            };
        element.ours = attrs.get(stored::OURS).is_some();
        self.starts.push(element);
    }

    pub fn finish(self) -> Set {
        let Self { set, starts: mut elements, mut ends } = self;
        // Stable, because elements without a key can be replayed only in the order of the dump.
        elements.sort_by_key(|element| (element.span().is_none(), element.span()));
        if set.has(Set::INTERVAL) {
            ends.sort_unstable();
            let mut last = largest(set.key_len as usize);
            for element in elements.iter_mut().rev() {
                let Some(Span { first, .. }) = element.span() else { continue };
                while let Some(end) = ends.pop_if(|end| *end > first) {
                    last = last.min(end - 1);
                }
                *element = element.narrowed(Span::new(first, last.max(first)));
                last = first.saturating_sub(1);
            }
        }
        // A hash table that grows during a dump lists some elements twice.
        elements.dedup_by(|a, b| a.span().is_some() && a.span() == b.span());
        elements.shrink_to_fit();
        Set { elements: Arc::new(elements), ..set }.into_listed()
    }
}

impl<T> Named<T> {
    fn new() -> Self {
        Self { items: Vec::new(), index: FxHashMap::default() }
    }

    fn push(&mut self, name: String, item: T) {
        self.index.insert(name, self.items.len());
        self.items.push(Some(item));
    }

    fn get(&mut self, name: &str) -> Option<&mut T> {
        self.items[*self.index.get(name)?].as_mut()
    }

    fn take_if(&mut self, name: &str, wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        self.items[*self.index.get(name)?].take_if(wanted)
    }
}
