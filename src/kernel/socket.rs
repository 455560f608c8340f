//! A netfilter netlink socket.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, sendmsg,
    setsockopt, socket, sockopt,
};

use crate::ruleset::wire::abi::flag;
use crate::ruleset::wire::{Message, Writer};

const ERROR: u16 = 2;
const DONE: u16 = 3;
const DUMP_INTERRUPTED: u16 = 0x10;
/// The kernel fills at most 32 KiB of a dump at a time, but one message may be nearly twice that.
const BUFFER: usize = 128 * 1024;

pub struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
}

/// How a dump ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dump {
    Whole,
    /// Something was committed meanwhile, so entries may be missing or repeated.
    Interrupted,
}

impl Socket {
    /// `groups` is a mask of the multicast groups to listen to.
    pub fn netfilter(groups: u32) -> nix::Result<Self> {
        Self::open(SockProtocol::NetlinkNetFilter, groups)
    }

    pub fn open(protocol: SockProtocol, groups: u32) -> nix::Result<Self> {
        let fd = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        bind(fd.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { fd, buffer: vec![0; BUFFER] })
    }

    pub fn enlarge_receive_buffer(&self, bytes: usize) -> nix::Result<()> {
        setsockopt(&self.fd, sockopt::RcvBufForce, &bytes)
            .or_else(|_| setsockopt(&self.fd, sockopt::RcvBuf, &bytes))
    }

    /// Sends `parts` in one piece, since the kernel takes each call as one transaction.
    pub fn send(&mut self, parts: &[&[u8]]) -> nix::Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > BUFFER {
            // Only real root may exceed the system's limit.
            setsockopt(&self.fd, sockopt::SndBufForce, &len)
                .or_else(|_| setsockopt(&self.fd, sockopt::SndBuf, &len))?;
        }
        let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        uninterrupted(|| sendmsg::<()>(self.fd.as_raw_fd(), &parts, &[], MsgFlags::empty(), None))
            .map(drop)
    }

    /// Asks for one thing or, with [`flag::DUMP`], for all, and hands each answer to `each`.
    pub fn ask(
        &mut self,
        kind: u16,
        flags: u16,
        family: u8,
        attrs: &[u8],
        each: impl FnMut(Message<'_>),
    ) -> nix::Result<Dump> {
        let mut request = Writer::default();
        request.message(kind, flag::REQUEST | flags, family, 0, |out| out.raw(attrs));
        self.send(&[&request.bytes])?;
        self.answers(flags, each)
    }

    /// The same for a request that is not netfilter's, and so has a header of its own in `payload`.
    pub fn ask_raw(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        each: impl FnMut(Message<'_>),
    ) -> nix::Result<Dump> {
        let len = 16 + payload.len() as u32;
        self.send(&[
            &len.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(flag::REQUEST | flags).to_ne_bytes(),
            &[0; 8],
            payload,
        ])?;
        self.answers(flags, each)
    }

    fn answers(&mut self, flags: u16, mut each: impl FnMut(Message<'_>)) -> nix::Result<Dump> {
        let mut dump = Dump::Whole;
        loop {
            for message in Message::all_in(self.receive(MsgFlags::empty())?) {
                if message.flags & DUMP_INTERRUPTED != 0 {
                    dump = Dump::Interrupted;
                }
                if let Some(result) = outcome(&message) {
                    return result.map(|()| dump);
                }
                each(message);
                if flags & (flag::DUMP | flag::ACK) == 0 {
                    return Ok(dump);
                }
            }
        }
    }

    /// The next datagram, if one is waiting.
    pub fn waiting(&mut self) -> nix::Result<Option<&[u8]>> {
        match self.receive(MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => Ok(None),
            other => other.map(Some),
        }
    }

    fn receive(&mut self, flags: MsgFlags) -> nix::Result<&[u8]> {
        let len = uninterrupted(|| recv(self.fd.as_raw_fd(), &mut self.buffer, flags))?;
        Ok(&self.buffer[..len])
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The result that `message` reports, if it is an acknowledgement, an error or the end of a dump.
pub fn outcome(message: &Message<'_>) -> Option<nix::Result<()>> {
    let code = message.payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
    [ERROR, DONE]
        .contains(&message.kind)
        .then(|| if code < 0 { Err(Errno::from_raw(code.saturating_neg())) } else { Ok(()) })
}

fn uninterrupted<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}
