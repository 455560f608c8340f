//! Exact sets of packets: union, intersection and difference.
//!
//! A condition that cannot be worked out is one more field of the packet, so every comparison
//! covers both of its outcomes.

mod diagram;
mod field;
mod flow;
mod overlap;
mod packet;
mod probe;
mod projection;
mod span;
mod symbol;
mod translated;

pub use diagram::{Traffic, fold_balanced};
pub use field::{Byte, Field, STATUS_DNAT, State};
pub use flow::{Flow, FlowKind};
pub use overlap::Overlap;
pub use packet::{Direction, Family, Packet, PeerNames, Protocol};
pub use probe::Probe;
pub use span::{Span, largest};
pub use translated::Translated;
