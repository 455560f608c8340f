//! One direction of DNS over TCP, where each message follows two bytes that give its length.

use etherparse::TcpSlice;

#[derive(Default)]
pub struct Reassembly {
    /// The sequence number of the next byte. `None` for a connection whose start was missed.
    next: Option<u32>,
    unread: Vec<u8>,
}

impl Reassembly {
    /// Gives the messages that `segment` completes. One that comes out of order is left out.
    pub fn read(&mut self, segment: &TcpSlice<'_>) -> Vec<Vec<u8>> {
        let (first, payload) =
            (segment.sequence_number().wrapping_add(segment.syn().into()), segment.payload());
        if segment.syn() {
            *self = Self { next: Some(first), unread: Vec::new() };
        }
        if payload.is_empty() || self.next.is_some_and(|next| next != first) {
            return Vec::new();
        }
        self.next = Some(first.wrapping_add(payload.len() as u32));
        self.unread.extend(payload);
        let (mut messages, mut rest) = (Vec::new(), &self.unread[..]);
        while let Some((length, tail)) = rest.split_first_chunk()
            && let Some((message, tail)) = tail.split_at_checked(u16::from_be_bytes(*length).into())
        {
            messages.push(message.into());
            rest = tail;
        }
        self.unread = rest.into();
        messages
    }
}
