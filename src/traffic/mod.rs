//! Exact sets of packets.

mod packet;
mod span;
pub mod words;

pub use packet::{Direction, Family, Packet, Protocol};
pub use span::{Span, largest};
