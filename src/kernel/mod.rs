//! nf_tables over netlink: consistent reads, and commits that are guarded by the generation.

mod batch;
pub mod conntrack;
mod dump;
mod features;
mod monitor;
mod reset;
pub mod routes;
mod socket;
pub mod sockets;
mod tap;
mod watch;

use nix::errno::Errno;

pub use dump::{Depth, Known};
#[cfg(any(fuzzing, test))]
pub use monitor::Commits;
pub use reset::reset;
pub use tap::Tap;
pub use watch::Watch;

use crate::plan::Write;
use crate::ruleset::tally::{Note, Page};
use crate::ruleset::wire::abi::{elements, generation, message};
use crate::ruleset::wire::{Attrs, Message, SetReader};
use crate::ruleset::{Generation, INET, POLICY_TABLE, Ruleset, Set, Table, Transaction, resolved};
use crate::traffic::Family;
use batch::Mode;
use dump::{Listing, Unchanged};
use socket::Socket;

/// How often a read is tried while others keep changing the ruleset.
const ATTEMPTS: usize = 50;
/// A commit needs a pause in which nobody changes any table, and a large one needs a long pause.
const COMMIT_ATTEMPTS: usize = 500;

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
    #[error("the kernel refused {what}: {}{lacking}", errno.desc())]
    Refused { what: String, errno: Errno, lacking: String },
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

pub struct Kernel {
    /// A locked table belongs to this socket.
    socket: Socket,
    /// Tells other programs' commits from edits of our tables.
    watch: Option<Watch>,
    /// A listener makes the kernel describe all that it commits. So on a quiet host, the watch is
    /// otherwise closed ahead of a large commit.
    keeps_watch: bool,
}

/// The agent's tables, all as they were at one generation.
pub struct Reading {
    pub ruleset: Ruleset,
    pub generation: Generation,
    /// Whether some of the policy's rules were known, and so were not listed.
    pub has_old_counters: bool,
}

impl Kernel {
    pub fn open() -> Result<Self, KernelError> {
        let mut kernel = Self { socket: Socket::netfilter(0)?, watch: None, keeps_watch: false };
        match kernel.generation() {
            Err(KernelError::Netlink(Errno::EINVAL | Errno::EOPNOTSUPP)) => {
                Err(KernelError::Unsupported)
            }
            other => other.map(|_| kernel),
        }
    }

    /// From now on, hears of every commit.
    pub fn keep_watch(&mut self) -> Result<(), KernelError> {
        self.keeps_watch = true;
        self.opened_watch().map(drop)
    }

    /// The watch, if it is being kept.
    pub fn watch(&mut self) -> Option<&mut Watch> {
        self.watch.as_mut().filter(|_| self.keeps_watch)
    }

    /// Reads the agent's tables. What is `known` is not listed, unless it has been edited since.
    pub fn read(&mut self, mut known: Option<Known<'_>>) -> Result<Reading, KernelError> {
        for _ in 0..ATTEMPTS {
            self.opened_watch()?.listen();
            let before = self.generation()?;
            let watch = opened(&mut self.watch)?;
            let touched = known.and_then(|known| watch.touched_between(known.generation, before));
            known = known.filter(|_| touched.is_some());
            if known.is_none() || !watch.is_steady() {
                watch.start_at(before);
            }
            let unchanged =
                known.zip(touched).map(|(known, touched)| Unchanged::new(known, &touched));
            let mut listing = Listing {
                socket: &mut self.socket,
                unchanged: unchanged.unwrap_or_default(),
                is_outdated: || watch.has_heard_edit_since(before),
            };
            let ruleset = listing.tables(INET, Table::is_ours)?;
            let has_old_counters = listing.unchanged.has_rules();
            if let Some((ruleset, generation)) = ruleset.zip(self.unchanged_since(before)?) {
                self.opened_watch()?.forget_touched();
                return Ok(Reading { ruleset, generation, has_old_counters });
            }
            if let Some(known) = known.as_mut().filter(|known| known.depth == Depth::Everything) {
                known.depth = Depth::Changes;
            }
        }
        Err(KernelError::Stale)
    }

    /// Other programs' IPv4 and IPv6 tables.
    pub fn read_others(&mut self) -> Result<Ruleset, KernelError> {
        self.read_foreign(|family| family == INET || Family::numbered(family).is_some())
    }

    /// The tables for ARP, bridges and devices.
    pub fn read_below_ip(&mut self) -> Result<Ruleset, KernelError> {
        self.read_foreign(|family| family != INET && Family::numbered(family).is_none())
    }

    fn read_foreign(&mut self, is_wanted: fn(u8) -> bool) -> Result<Ruleset, KernelError> {
        let is_other = |family, name: &str| is_wanted(family) && !Table::is_ours(family, name);
        for attempt in 1..=ATTEMPTS {
            let before = self.generation()?;
            // These are only advice, so on a busy host a nearly consistent read will do.
            let (socket, unchanged) = (&mut self.socket, Unchanged::default());
            if let Some(ruleset) =
                (Listing { socket, unchanged, is_outdated: || false }).tables(0, is_other)?
                && (attempt >= 3 || self.generation()? == before)
            {
                return Ok(ruleset);
            }
        }
        Err(KernelError::Stale)
    }

    /// What the recorder has on `page`, whose set is called `set`. One that has just gone is empty.
    pub fn read_notes(&mut self, page: Page, set: &str) -> Result<Vec<Note>, KernelError> {
        let mut notes = Vec::new();
        let listed = dump::members(&mut self.socket, INET, POLICY_TABLE, set, |entry| {
            let elements = entry.attrs().nested(elements::LIST);
            notes.extend(elements.filter_map(|(_, element)| page.read(Attrs(element))));
        });
        match listed {
            Ok(_) | Err(Errno::ENOENT) => Ok(notes),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Those of the resolved sets with these `names` that the policy table has, and when they were so.
    pub fn read_resolved(
        &mut self,
        names: &[String],
    ) -> Result<(Vec<Set>, Generation), KernelError> {
        let (generation, mut sets) = (self.generation()?, Vec::new());
        for set in names.iter().filter_map(|name| resolved::set(name)) {
            let (name, mut reader) = (set.name.clone(), SetReader::of(set));
            let add = |entry: Message<'_>| reader.add_all(entry.attrs());
            match dump::members(&mut self.socket, INET, POLICY_TABLE, &name, add) {
                Ok(_) => sets.push(reader.finish()),
                Err(Errno::ENOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok((sets, generation))
    }

    /// The only way to change the kernel. It fails if our tables have changed since they were read.
    pub fn commit(&mut self, write: Write) -> Result<Generation, KernelError> {
        tracing::debug!(authority = ?write.authority(), "committing");
        let (transaction, mut read_at) = (write.transaction(), write.generation());
        self.watch.take_if(|it| transaction.is_large() && !self.keeps_watch && !it.has_heard_any());
        for _ in 0..COMMIT_ATTEMPTS {
            match batch::send(&mut self.socket, transaction, Mode::Commit(read_at)) {
                Err(KernelError::Stale) => {
                    // The host is busy after all, so later commits need the watch too.
                    self.keeps_watch = true;
                    read_at = self.unchanged_since(read_at)?.ok_or(KernelError::Stale)?;
                }
                Err(KernelError::Unclear) => {
                    // An answer that is still waiting would pass for that to the next request.
                    while let Ok(Some(_)) = self.socket.waiting() {}
                    return Err(KernelError::Unclear);
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    if let Some(watch) = &mut self.watch {
                        watch.committed(read_at.next());
                    }
                    return Ok(read_at.next());
                }
            }
        }
        Err(KernelError::Stale)
    }

    /// Has the kernel validate a transaction without making it.
    pub fn check(&mut self, transaction: &Transaction) -> Result<(), KernelError> {
        batch::send(&mut self.socket, transaction, Mode::Check).map(drop)
    }

    pub fn generation(&mut self) -> Result<Generation, KernelError> {
        let mut id = None;
        self.socket.ask(message::GET_GENERATION, 0, 0, &[], |answer| {
            id = answer.attrs().u32(generation::ID)
        })?;
        id.map(Generation).ok_or(KernelError::Unsupported)
    }

    /// The current generation, if our tables are known to be as they were at `then`.
    fn unchanged_since(&mut self, then: Generation) -> Result<Option<Generation>, KernelError> {
        let now = self.generation()?;
        Ok(self.opened_watch()?.vouches(then, now).then_some(now))
    }

    fn opened_watch(&mut self) -> Result<&mut Watch, KernelError> {
        opened(&mut self.watch)
    }
}

fn opened(watch: &mut Option<Watch>) -> Result<&mut Watch, KernelError> {
    let open = watch.take().map_or_else(Watch::open, Ok)?;
    Ok(watch.insert(open))
}
