//! What the agent keeps between passes. `store` reads and writes these.

mod alert;
mod as_list;
mod blame;
mod clock;
mod entry;
mod resolved;
mod snapshot;
mod state;

pub use alert::{Alert, AlertKind, Unsent};
pub use blame::{Blame, Search, Searches};
pub use clock::Boot;
pub use entry::{Approved, Entry, Event};
pub use resolved::{Answer, Resolved};
pub use snapshot::{Occasion, Snapshot};
pub use state::{Hold, HoldKind, Journal, LastChange, PinCount, Probation, StagedAt, Stamp, State};
