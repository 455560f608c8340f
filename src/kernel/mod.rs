//! nf_tables over netlink: consistent reads, and commits that are guarded by the generation.

mod batch;
pub mod conntrack;
mod monitor;
mod socket;
pub mod sockets;

use nix::errno::Errno;

#[cfg(any(fuzzing, test))]
pub use monitor::Commits;
pub use monitor::{Event, Monitor};

use crate::ruleset::wire::abi::{any, elements, flag, generation, message};
use crate::ruleset::wire::{Message, Reader, Writer};
use crate::ruleset::{INET, Ruleset, Table, Transaction};
use crate::traffic::Family;
use batch::Mode;
use socket::{Dump, Socket};

/// How often a read or a commit is tried while others keep changing the ruleset.
const ATTEMPTS: usize = 50;

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("the firewall needs root (CAP_NET_ADMIN); run this with sudo")]
    NotPermitted,
    #[error(
        "this kernel has no nf_tables; fwagent needs Linux 5.10 or later with the nf_tables module"
    )]
    Unsupported,
    #[error(
        "the tables are locked by a running daemon; stop it with `systemctl stop fwagent`, then try again"
    )]
    Locked,
    #[error("another program keeps changing the ruleset")]
    Stale,
    #[error(
        "the change is too large for this user's netlink buffer; run as root, or raise net.core.wmem_max"
    )]
    TooLarge,
    #[error("the kernel refused {what}: {}", errno.desc())]
    Refused { what: String, errno: Errno },
    #[error("the kernel did not say whether it made the change")]
    Unclear,
    #[error("cannot talk to the kernel: {}", .0.desc())]
    Netlink(Errno),
}

impl From<Errno> for KernelError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::EPERM | Errno::EACCES => Self::NotPermitted,
            Errno::EPROTONOSUPPORT | Errno::EAFNOSUPPORT => Self::Unsupported,
            Errno::EMSGSIZE => Self::TooLarge,
            other => Self::Netlink(other),
        }
    }
}

/// Counts the commits to all tables of a network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    pub fn is_before(self, other: Self) -> bool {
        (other.0.wrapping_sub(self.0) as i32) > 0
    }

    /// The count skips 0, which in a batch means "any".
    fn next(self) -> Self {
        Self(self.0.checked_add(1).unwrap_or(1))
    }
}

pub struct Kernel {
    /// A locked table belongs to this socket.
    socket: Socket,
    /// Opened once other programs get in the way, to tell their commits from edits of our tables.
    watch: Option<Monitor>,
}

impl Kernel {
    pub fn open() -> Result<Self, KernelError> {
        let mut kernel = Self { socket: Socket::netfilter(0)?, watch: None };
        match kernel.generation() {
            Err(KernelError::Netlink(Errno::EINVAL | Errno::EOPNOTSUPP)) => {
                Err(KernelError::Unsupported)
            }
            other => other.map(|_| kernel),
        }
    }

    /// The agent's tables, all as they were at one generation.
    pub fn read(&mut self) -> Result<(Ruleset, Generation), KernelError> {
        for _ in 0..ATTEMPTS {
            self.watch.as_mut().map(Monitor::drain).transpose()?;
            let before = self.generation()?;
            let ruleset = self.dump(INET, Table::is_ours)?;
            if let Some((ruleset, now)) = ruleset.zip(self.unchanged_since(before)?) {
                return Ok((ruleset, now));
            }
        }
        Err(KernelError::Stale)
    }

    /// Other programs' IPv4 and IPv6 tables.
    pub fn read_others(&mut self) -> Result<Ruleset, KernelError> {
        let is_other = |family, name: &str| {
            [INET, Family::V4 as u8, Family::V6 as u8].contains(&family)
                && !Table::is_ours(family, name)
        };
        for attempt in 1..=ATTEMPTS {
            let before = self.generation()?;
            // These are only advice, so on a busy host a nearly consistent read will do.
            if let Some(ruleset) = self.dump(0, is_other)?
                && (attempt >= 3 || self.generation()? == before)
            {
                return Ok(ruleset);
            }
        }
        Err(KernelError::Stale)
    }

    /// Commits unless our tables have changed since `read_at`. Gives the generation that it made.
    pub fn commit(
        &mut self,
        transaction: &Transaction,
        mut read_at: Generation,
    ) -> Result<Generation, KernelError> {
        for _ in 0..ATTEMPTS {
            match batch::send(&mut self.socket, transaction, Mode::Commit(read_at)) {
                Err(KernelError::Stale) => {
                    read_at = self.unchanged_since(read_at)?.ok_or(KernelError::Stale)?
                }
                result => {
                    self.watch = None;
                    return result.map(|()| read_at.next());
                }
            }
        }
        Err(KernelError::Stale)
    }

    /// Has the kernel validate a transaction without making it.
    pub fn check(&mut self, transaction: &Transaction) -> Result<(), KernelError> {
        batch::send(&mut self.socket, transaction, Mode::Check)
    }

    fn generation(&mut self) -> Result<Generation, KernelError> {
        let mut id = None;
        self.socket.ask(message::GET_GENERATION, 0, 0, &[], |answer| {
            id = answer.attrs().u32(generation::ID)
        })?;
        id.map(Generation).ok_or(KernelError::Unsupported)
    }

    /// The current generation, if our tables are known to be as they were at `then`.
    fn unchanged_since(&mut self, then: Generation) -> Result<Option<Generation>, KernelError> {
        let now = self.generation()?;
        match &mut self.watch {
            _ if now == then => Ok(Some(now)),
            Some(watch) => watch.spared_ours_until(now),
            None => {
                self.watch = Some(Monitor::open()?);
                Ok(None)
            }
        }
    }

    /// `None` if a commit disturbed it.
    fn dump(
        &mut self,
        family: u8,
        wanted: impl Fn(u8, &str) -> bool,
    ) -> Result<Option<Ruleset>, KernelError> {
        match self.try_dump(family, wanted) {
            Err(Errno::ENOENT | Errno::EAGAIN) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn try_dump(&mut self, family: u8, wanted: impl Fn(u8, &str) -> bool) -> nix::Result<Ruleset> {
        let (mut reader, mut tables) = (Reader::default(), Vec::new());
        for table in Message::all_in(&self.list(message::GET_TABLE, family)?) {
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
            Message::all_in(&self.list(kind, family)?).for_each(|entry| reader.add(entry));
        }
        // A dump of one table keeps its place through other tables' commits.
        for (family, table) in &tables {
            let filter = Writer::attrs(|out| out.text(any::TABLE, table));
            for kind in [message::GET_SET, message::GET_RULE] {
                self.socket.ask(kind, flag::DUMP, *family, &filter, |entry| reader.add(entry))?;
            }
        }
        for (family, table, set) in reader.sets() {
            let filter = Writer::attrs(|out| {
                out.text(any::TABLE, &table);
                out.text(elements::SET, &set);
            });
            self.socket.ask(message::GET_ELEMENTS, flag::DUMP, family, &filter, |entry| {
                reader.add(entry)
            })?;
        }
        Ok(reader.finish())
    }

    /// The messages of a dump that spans tables, which any commit can shift.
    fn list(&mut self, kind: u16, family: u8) -> nix::Result<Vec<u8>> {
        for _ in 0..ATTEMPTS {
            let mut copy = Writer::default();
            let keep = |entry: Message<'_>| {
                copy.message(entry.kind, 0, entry.family(), 0, |out| out.raw(entry.attrs().0))
            };
            if self.socket.ask(kind, flag::DUMP, family, &[], keep)? == Dump::Whole {
                return Ok(copy.bytes);
            }
        }
        Err(Errno::EAGAIN)
    }
}
