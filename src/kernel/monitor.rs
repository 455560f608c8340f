//! Hearing of changes to the ruleset as they are committed.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use rustc_hash::FxHashSet;

use super::socket::Socket;
use super::{Generation, KernelError};
use crate::ruleset::wire::abi::{any, elements, generation, message, rule, set};
use crate::ruleset::wire::{Attrs, Message};
use crate::ruleset::{POLICY_TABLE, Table, resolved};

const NFTABLES_GROUP: u32 = 1 << 6;

pub struct Monitor {
    socket: Socket,
    commits: Commits,
}

/// Gathers the notices of each commit into one event.
#[derive(Default)]
pub struct Commits {
    /// `None` unless the commit that is being reported has touched our tables so far.
    touched: Option<Touched>,
}

/// The chains and the sets of the policy table whose rules or members have been edited.
#[derive(Clone, Default)]
pub struct Touched {
    pub chains: FxHashSet<String>,
    pub sets: FxHashSet<String>,
    /// Whether others may read differently too. A chain's new name is in every jump to it.
    pub is_boundless: bool,
}

pub enum Event {
    Commit {
        generation: Generation,
        /// `None` if it has left our tables alone.
        touched: Option<Touched>,
        by: String,
    },
    /// There were too many events to hold, so anything may have happened.
    Overflow,
}

impl Monitor {
    pub fn open() -> Result<Self, KernelError> {
        let socket = Socket::netfilter(NFTABLES_GROUP)?;
        socket.enlarge_receive_buffer(4 << 20)?;
        Ok(Self { socket, commits: Commits::default() })
    }

    /// Everything that has been reported since the last call.
    pub fn drain(&mut self) -> Result<Vec<Event>, KernelError> {
        let mut events = Vec::new();
        loop {
            let datagram = match self.socket.waiting() {
                Ok(Some(datagram)) => datagram,
                Ok(None) => {
                    // The end of the commit that touched them may be among what was lost.
                    let has_lost_some = events.iter().any(|event| matches!(event, Event::Overflow));
                    self.commits.touched.take_if(|_| has_lost_some);
                    return Ok(events);
                }
                Err(Errno::ENOBUFS) => {
                    events.push(Event::Overflow);
                    continue;
                }
                Err(errno) => return Err(errno.into()),
            };
            events.extend(self.commits.read(datagram));
        }
    }

    /// Whether something is reported within this time.
    pub fn wait(&self, milliseconds: u16) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], milliseconds)
            .is_ok_and(|ready| ready > 0)
    }
}

impl Commits {
    /// The commits that end in `datagram`.
    pub fn read(&mut self, datagram: &[u8]) -> Vec<Event> {
        let mut events = Vec::new();
        for notice in Message::all_in(datagram) {
            let attrs = notice.attrs();
            if notice.kind == message::NEW_GENERATION {
                let process = attrs.text(generation::PROCESS).unwrap_or_default();
                events.push(Event::Commit {
                    generation: Generation(attrs.u32(generation::ID).unwrap_or(0)),
                    touched: self.touched.take(),
                    by: format!(
                        "{} (pid {})",
                        process.escape_debug(),
                        attrs.u32(generation::PID).unwrap_or(0)
                    ),
                });
            } else if let Some(table) = attrs.text(any::TABLE)
                && Table::is_ours(notice.family(), &table)
                && !only_adds_addresses(notice)
            {
                let touched = self.touched.get_or_insert_default();
                if table == POLICY_TABLE {
                    touched.note(notice);
                }
            }
        }
        events
    }
}

impl Touched {
    fn note(&mut self, notice: Message<'_>) {
        let attrs = notice.attrs();
        match notice.kind {
            message::NEW_RULE | message::DELETE_RULE => self.chains.extend(attrs.text(rule::CHAIN)),
            message::NEW_SET..=message::DELETE_ELEMENTS => self.sets.extend(attrs.text(set::NAME)),
            _ => self.is_boundless = true,
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.chains.extend(other.chains);
        self.sets.extend(other.sets);
        self.is_boundless |= other.is_boundless;
    }
}

/// Whether a name has gained an address. That can happen many times a second, and spoils no reading.
fn only_adds_addresses(notice: Message<'_>) -> bool {
    let mut added = notice.attrs().nested(elements::LIST);
    notice.kind == message::NEW_ELEMENTS
        && notice
            .attrs()
            .text(elements::SET)
            .and_then(|it| resolved::subject(&it))
            .is_some_and(|it| it.is_name())
        && added.all(|(_, element)| resolved::is_marked(Attrs(element)))
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
