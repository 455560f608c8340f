//! Listing tables and everything in them.

use nix::errno::Errno;

use super::socket::{Dump, Socket};
use super::{ATTEMPTS, Generation};
use crate::ruleset::names::RECORDER_PREFIX;
use crate::ruleset::wire::abi::{any, elements, flag, message};
use crate::ruleset::wire::{Message, Reader, Writer};
use crate::ruleset::{POLICY_TABLE, Ruleset, Set, Table, by_name, resolved};

/// The bulk of the policy table at one generation, which a read need not list again.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub generation: Generation,
    /// The members of its [address sets](Table::address_sets) are taken as they are.
    pub table: &'a Table,
    /// Whether its rules are too, with the counters that they had.
    pub with_rules: bool,
}

/// The tables of `family`, or of all for 0, that are `wanted`. `None` if a commit got in the way.
pub fn tables(
    socket: &mut Socket,
    family: u8,
    wanted: impl Fn(u8, &str) -> bool,
    known: Option<Known<'_>>,
) -> nix::Result<Option<Ruleset>> {
    match read(socket, family, wanted, known) {
        Err(Errno::ENOENT | Errno::EAGAIN) => Ok(None),
        other => other.map(Some),
    }
}

fn read(
    socket: &mut Socket,
    family: u8,
    wanted: impl Fn(u8, &str) -> bool,
    known: Option<Known<'_>>,
) -> nix::Result<Ruleset> {
    let (mut reader, mut tables) = (Reader::default(), Vec::new());
    for table in Message::all_in(&list(socket, message::GET_TABLE, family)?) {
        let name = table.attrs().text(any::TABLE).unwrap_or_default();
        if wanted(table.family(), &name) {
            tables.push((table.family(), name));
            reader.add(table);
        }
    }
    if tables.is_empty() {
        return Ok(reader.finish());
    }
    for kind in [message::GET_CHAIN, message::GET_OBJECT, message::GET_FLOWTABLE] {
        Message::all_in(&list(socket, kind, family)?).for_each(|entry| reader.add(entry));
    }
    let known_of = |table: &str| known.filter(|_| table == POLICY_TABLE);
    // A dump of one table keeps its place through other tables' commits.
    for (family, table) in &tables {
        let filter = Writer::attrs(|out| out.text(any::TABLE, table));
        socket.ask(message::GET_SET, flag::DUMP, *family, &filter, |entry| reader.add(entry))?;
        if known_of(table).is_none_or(|known| !known.with_rules) {
            tracing::debug!("listing the rules of table {table}");
            socket
                .ask(message::GET_RULE, flag::DUMP, *family, &filter, |entry| reader.add(entry))?;
        }
    }
    for (family, table, set) in reader.sets() {
        // The recorder's notes are no part of the rules, and have their own record on disk.
        let is_page = table == POLICY_TABLE && set.starts_with(RECORDER_PREFIX);
        if !is_page && known_of(&table).is_none_or(|known| !known.has_members_of(&set)) {
            members(socket, family, &table, &set, |entry| reader.add(entry))?;
        }
    }
    let mut ruleset = reader.finish();
    if let Some((known, table)) = known.zip(ruleset.table_mut(POLICY_TABLE)) {
        known.complete(table);
    }
    Ok(ruleset)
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

impl Known<'_> {
    /// Resolved members change between passes, so their sets are always listed.
    fn sets(&self) -> impl Iterator<Item = &Set> {
        self.table.address_sets().filter(|set| resolved::subject(&set.name).is_none())
    }

    fn has_members_of(&self, set: &str) -> bool {
        // Anonymous sets, which the kernel names so, come with their rules.
        (self.with_rules && set.starts_with("__set") && self.table.set(set).is_none())
            || self.sets().any(|known| known.name == set)
    }

    fn complete(&self, table: &mut Table) {
        for set in &mut table.sets {
            if let Some(known) = self.sets().find(|known| known.name == set.name) {
                set.elements = known.elements.clone();
            }
        }
        let chains = by_name(&self.table.chains, |chain| &chain.name);
        for chain in table.chains.iter_mut().filter(|_| self.with_rules) {
            chain.rules =
                chains.get(&*chain.name).map(|known| known.rules.clone()).unwrap_or_default();
        }
    }
}
