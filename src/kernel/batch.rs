//! Sending a transaction, and reading the kernel's answer.

use nix::errno::Errno;

use super::socket::{Socket, outcome};
use super::{Generation, KernelError, features};
use crate::ruleset::Transaction;
use crate::ruleset::wire::abi::{any, chain, flag, message, rule, set};
use crate::ruleset::wire::{Message, Writer};

const BEGIN: u16 = 0x10;
const END: u16 = 0x11;
const NFTABLES: u16 = 10;
const GENERATION: u16 = 1;

#[derive(Clone, Copy)]
pub enum Mode {
    /// Applies everything or nothing, and nothing unless the ruleset is still at this generation.
    Commit(Generation),
    /// A batch without an end is validated in full and then discarded.
    Check,
}

pub fn send(socket: &mut Socket, transaction: &Transaction, mode: Mode) -> Result<(), KernelError> {
    let body = transaction.messages();
    if body.is_empty() {
        return Ok(());
    }
    let (mut begin, mut end) = (Writer::default(), Writer::default());
    begin.message(BEGIN, flag::REQUEST, 0, NFTABLES, |out| {
        if let Mode::Commit(generation) = mode {
            out.u32(GENERATION, generation.0);
            end.message(END, flag::REQUEST, 0, NFTABLES, |_| {});
        }
    });
    socket.send(&[&begin.bytes, body, &end.bytes])?;

    // The kernel has answered by the time `send` returns.
    let (mut acknowledged, mut refusal) = (false, None);
    loop {
        match socket.waiting() {
            Ok(Some(datagram)) => {
                for answer in Message::all_in(datagram) {
                    match outcome(&answer) {
                        Some(Err(errno)) => {
                            refusal = refusal.or_else(|| Some(refused(errno, answer)))
                        }
                        Some(Ok(())) => acknowledged = true,
                        None => {}
                    }
                }
            }
            Ok(None) => {
                return refusal
                    .map_or(if acknowledged { Ok(()) } else { Err(KernelError::Unclear) }, Err);
            }
            // Many errors overflow the socket, and the first is still there to be read.
            Err(Errno::ENOBUFS) => {}
            Err(_) => return Err(KernelError::Unclear),
        }
    }
}

/// An error comes with a copy of the message that caused it.
fn refused(errno: Errno, answer: Message<'_>) -> KernelError {
    let request = Message::all_in(answer.payload.get(4..).unwrap_or_default()).next();
    let what = request.and_then(|request| {
        let (thing, name) = match request.kind {
            message::NEW_TABLE | message::DELETE_TABLE => ("table", any::TABLE),
            message::NEW_CHAIN | message::DELETE_CHAIN => ("chain", chain::NAME),
            message::NEW_RULE | message::DELETE_RULE => ("a rule in chain", rule::CHAIN),
            message::NEW_SET..=message::DELETE_ELEMENTS => ("set", set::NAME),
            message::NEW_OBJECT..=message::DELETE_FLOWTABLE => ("object", set::NAME),
            _ => return None,
        };
        Some(format!("{thing} {}", request.attrs().text(name)?.escape_debug()))
    });
    match errno {
        Errno::ERESTART => KernelError::Stale,
        Errno::EPERM if what.is_some() => KernelError::Locked,
        Errno::EPERM => errno.into(),
        _ => KernelError::Refused {
            what: what.unwrap_or_else(|| "the transaction".into()),
            errno,
            lacking: request.and_then(|it| features::lacking(errno, it)).unwrap_or_default(),
        },
    }
}
