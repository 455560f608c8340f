//! Exact sets of packets: union, intersection, difference, and what they are in words.
//!
//! A condition that cannot be worked out is one more field of the packet, so every comparison
//! covers both of its outcomes.

mod diagram;
mod field;
mod packet;
mod pattern;
mod probe;
mod span;
pub mod words;

pub use diagram::{Traffic, fold_balanced};
pub use field::{Byte, Field, STATUS_DNAT, State};
pub use packet::{Direction, Family, Packet, Protocol};
pub use pattern::{Key, Pattern, Value};
pub use probe::Probe;
pub use span::{Span, largest};
