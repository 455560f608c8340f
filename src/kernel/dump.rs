//! Listing tables and everything in them.

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::monitor::Touched;
use super::socket::{Dump, Socket};
use super::{ATTEMPTS, Generation};
use crate::ruleset::names::RECORDER_PREFIX;
use crate::ruleset::wire::abi::{any, elements, flag, message, rule};
use crate::ruleset::wire::{Message, Reader, Writer};
use crate::ruleset::{Chain, POLICY_TABLE, Rule, Ruleset, Set, Table, resolved};

/// For every 32 KiB of a dump, the kernel walks all rules that it has listed so far. So a table
/// with more chains than this is listed chain by chain.
const MOST_CHAINS_AT_ONCE: usize = 64;

/// The policy table at one generation. A read need not list again what has not been touched since.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub generation: Generation,
    pub table: &'a Table,
    pub depth: Depth,
}

/// What a read lists besides that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Nothing, so the rules have the counters that they had.
    Changes,
    Counters,
    /// Everything, unless an edit comes meanwhile. Its repair must not wait.
    Everything,
}

/// The chains and the sets of the policy table that are taken as they were.
#[derive(Default)]
pub struct Unchanged<'a> {
    /// The table's handle, since one that has been made again has other rules.
    handle: u64,
    chains: FxHashMap<&'a str, &'a Chain>,
    sets: FxHashMap<&'a str, &'a Set>,
}

/// One attempt to list some tables.
pub struct Listing<'a, F> {
    pub socket: &'a mut Socket,
    pub unchanged: Unchanged<'a>,
    /// Whether the attempt is in vain already.
    pub is_outdated: F,
}

impl<'a> Unchanged<'a> {
    pub fn new(Known { table, depth, .. }: Known<'a>, touched: &Touched) -> Self {
        // Hand rules can hold state, such as a quota, and resolved members change between passes.
        let chains = table.chains.iter().filter(|chain| {
            depth == Depth::Changes
                && !touched.chains.contains(&chain.name)
                && !chain.rules.iter().any(Rule::is_by_hand)
        });
        let sets = table.address_sets().filter(|set| {
            depth != Depth::Everything
                && !touched.sets.contains(&set.name)
                && resolved::subject(&set.name).is_none()
        });
        Self {
            handle: table.handle,
            chains: chains.map(|chain| (&*chain.name, chain)).collect(),
            sets: sets.map(|set| (&*set.name, set)).collect(),
        }
    }

    pub fn has_rules(&self) -> bool {
        !self.chains.is_empty()
    }

    fn complete(&self, table: &mut Table) {
        for set in &mut table.sets {
            if let Some(known) = self.sets.get(&*set.name) {
                set.elements = known.elements.clone();
            }
        }
        for chain in &mut table.chains {
            if let Some(known) = self.chains.get(&*chain.name) {
                chain.rules = known.rules.clone();
            }
        }
    }
}

impl<F: FnMut() -> bool> Listing<'_, F> {
    /// The tables of `family`, or of all for 0, that are `wanted`. `None` if a commit got in the way.
    pub fn tables(
        &mut self,
        family: u8,
        wanted: impl Fn(u8, &str) -> bool,
    ) -> nix::Result<Option<Ruleset>> {
        match self.read(family, wanted) {
            Err(Errno::ENOENT | Errno::EAGAIN) => Ok(None),
            other => other.map(Some),
        }
    }

    fn read(&mut self, family: u8, wanted: impl Fn(u8, &str) -> bool) -> nix::Result<Ruleset> {
        let mut reader = Reader::default();
        for table in Message::all_in(&list(self.socket, message::GET_TABLE, family)?) {
            if wanted(table.family(), &table.attrs().text(any::TABLE).unwrap_or_default()) {
                reader.add(table);
            }
        }
        let tables = reader.tables();
        if !tables.iter().any(|it| it.name == POLICY_TABLE && it.handle == self.unchanged.handle) {
            self.unchanged.chains.clear();
        }
        if tables.is_empty() {
            return Ok(reader.finish());
        }
        for kind in [message::GET_CHAIN, message::GET_OBJECT, message::GET_FLOWTABLE] {
            Message::all_in(&list(self.socket, kind, family)?).for_each(|entry| reader.add(entry));
        }
        for table in &tables {
            self.read_rules(table, &mut reader)?;
            self.read_sets(table, &mut reader)?;
        }
        let mut ruleset = reader.finish();
        ruleset
            .table_mut(POLICY_TABLE)
            .into_iter()
            .for_each(|table| self.unchanged.complete(table));
        Ok(ruleset)
    }

    /// A dump of one table keeps its place through other tables' commits.
    fn read_rules(&mut self, table: &Table, reader: &mut Reader) -> nix::Result<()> {
        let mut chains = Vec::from_iter(reader.chains_of(table).into_iter().map(Some));
        if table.name == POLICY_TABLE && self.unchanged.has_rules() {
            chains
                .retain(|chain| !chain.iter().any(|it| self.unchanged.chains.contains_key(&**it)));
        } else {
            tracing::debug!("listing the rules of table {}", table.name);
            if chains.len() <= MOST_CHAINS_AT_ONCE {
                chains = vec![None];
            }
        }
        for chain in chains {
            self.go_on()?;
            let filter = Writer::attrs(|out| {
                out.text(any::TABLE, &table.name);
                chain.iter().for_each(|chain| out.text(rule::CHAIN, chain));
            });
            self.socket
                .ask(message::GET_RULE, flag::DUMP, table.family, &filter, |it| reader.add(it))?;
        }
        Ok(())
    }

    fn read_sets(&mut self, table: &Table, reader: &mut Reader) -> nix::Result<()> {
        let filter = Writer::attrs(|out| out.text(any::TABLE, &table.name));
        self.socket
            .ask(message::GET_SET, flag::DUMP, table.family, &filter, |it| reader.add(it))?;
        for set in reader.sets_to_fill(table) {
            // The recorder's notes are no part of the rules, and have their own record on disk.
            let is_spared =
                set.starts_with(RECORDER_PREFIX) || self.unchanged.sets.contains_key(&*set);
            if table.name != POLICY_TABLE || !is_spared {
                self.go_on()?;
                members(self.socket, table.family, &table.name, &set, |entry| reader.add(entry))?;
            }
        }
        Ok(())
    }

    fn go_on(&mut self) -> nix::Result<()> {
        if (self.is_outdated)() { Err(Errno::EAGAIN) } else { Ok(()) }
    }
}

/// Lists the elements of one set, many to a message.
pub fn members(
    socket: &mut Socket,
    family: u8,
    table: &str,
    set: &str,
    each: impl FnMut(Message<'_>),
) -> nix::Result<Dump> {
    let filter = Writer::attrs(|out| {
        out.text(any::TABLE, table);
        out.text(elements::SET, set);
    });
    socket.ask(message::GET_ELEMENTS, flag::DUMP, family, &filter, each)
}

/// The messages of a dump that spans tables, which any commit can shift.
fn list(socket: &mut Socket, kind: u16, family: u8) -> nix::Result<Vec<u8>> {
    for _ in 0..ATTEMPTS {
        let mut copy = Writer::default();
        let keep = |entry: Message<'_>| {
            copy.message(entry.kind, 0, entry.family(), 0, |out| out.raw(entry.attrs().0))
        };
        if socket.ask(kind, flag::DUMP, family, &[], keep)? == Dump::Whole {
            return Ok(copy.bytes);
        }
    }
    Err(Errno::EAGAIN)
}
