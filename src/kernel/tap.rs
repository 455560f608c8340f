//! The copies of DNS packets that the [tap](crate::ruleset::dns_tap) sends.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;

use super::socket::Socket;
use crate::dns::Way;
use crate::ruleset::wire::abi::flag;
use crate::ruleset::wire::{Message, Writer};
use crate::ruleset::{Hook, dns_tap};

// The numbers in `linux/netfilter/nfnetlink_log.h`.
const PACKET: u16 = 0x400;
const CONFIGURE: u16 = 0x401;
const COMMAND: u16 = 1;
const BIND: u8 = 1;
const MODE: u16 = 2;
const COPY_PACKETS: u8 = 2;
const THRESHOLD: u16 = 5;
const HEADER: u16 = 1;
const PAYLOAD: u16 = 9;

/// How many packets are read in one go, so that a flood leaves time for other work.
const BATCH: usize = 512;

pub struct Tap(Socket);

impl Tap {
    pub fn open() -> nix::Result<Self> {
        let mut socket = Socket::netfilter(0)?;
        socket.enlarge_receive_buffer(2 << 20)?;
        let attrs = Writer::attrs(|out| {
            out.put(COMMAND, &[BIND]);
            out.put(MODE, &[0, 0, 0xff, 0xff, COPY_PACKETS, 0]);
            // Otherwise the kernel would gather packets for up to a second.
            out.u32(THRESHOLD, 1);
        });
        let request = [&[0, 0][..], &dns_tap::GROUP.to_be_bytes(), &attrs].concat();
        socket.ask_raw(CONFIGURE, flag::ACK, &request, |_| {})?;
        Ok(Self(socket))
    }

    /// The IP packets that are waiting, oldest first.
    pub fn drain(&mut self) -> Vec<(Way, Vec<u8>)> {
        let mut packets = Vec::new();
        for _ in 0..BATCH {
            match self.0.waiting() {
                Ok(Some(datagram)) => packets.extend(Message::all_in(datagram).filter_map(packet)),
                Err(Errno::ENOBUFS) => tracing::warn!("some DNS replies came too fast to be read"),
                Ok(None) | Err(_) => break,
            }
        }
        packets
    }
}

fn packet(message: Message<'_>) -> Option<(Way, Vec<u8>)> {
    let attrs = Some(message.attrs()).filter(|_| message.kind == PACKET)?;
    let way = match u32::from(*attrs.get(HEADER)?.get(2)?) {
        Hook::OUTPUT => Way::Sent,
        Hook::INPUT => Way::Received,
        _ => return None,
    };
    Some((way, attrs.get(PAYLOAD)?.into()))
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
