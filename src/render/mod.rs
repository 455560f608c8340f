//! Traffic and rules as text for people: prose, YAML and command-line flags.
//!
//! `pattern` is the one way from traffic to matches, and `clause` puts those in the forms that a
//! source can state. `term` has the words for a match's keys and values. Each renderer starts there.

pub mod clause;
pub mod flags;
mod pattern;
pub mod prose;
pub mod source;
pub mod term;
pub mod yaml;

pub use clause::Clause;
pub use pattern::{Key, Pattern, Value};
pub use prose::InWords;
