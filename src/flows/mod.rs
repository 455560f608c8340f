//! The record of flows, and all that is read from it: evidence, `flows` and `learn`.
//!
//! The kernel notes flows on the recorder's pages. Each pass moves what is new there to the
//! [`Record`], with what the live rules did to it. What an approval would do to a flow is worked
//! out whenever someone asks, so it is always about the plan as it is now.

mod fates;
mod inherited;
pub mod learn;
mod listing;
mod record;
mod region;
mod senders;
mod sightings;
mod survey;
mod trim;
mod usage;
mod watch;

#[cfg(test)]
mod tests;

pub use fates::{Fate, Fates};
pub use listing::{Entry, Listing};
pub use record::{Count, Reading, Record};
pub use region::{Fit, Region};
pub use sightings::{Counted, CountedFlow, Passed, Sightings};
pub use survey::{Row, Stakes, Verdict};
pub use usage::{Counters, Doubt, LEAST_WATCH, Signs};
pub use watch::LONGEST_GAP;
