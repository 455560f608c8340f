//! What a kernel holds, how a policy becomes that, and what that does to traffic.

mod compile;
mod describe;
mod digest;
mod expiry;
mod expr;
mod generation;
pub mod helper;
mod json;
mod meaning;
mod nat;
mod references;
pub mod resolved;
mod rule;
mod supply;
mod table;
mod transaction;
pub mod wire;

pub use compile::{
    Compiled, address_set, assemble, compile, compile_alone, compile_rules, condition, dns_tap,
    emergency_rules, guard, names, order, senders, share_of, sieve, spare_pins, tally,
};
pub use digest::{Digest, Hash};
pub use expr::*;
pub use generation::Generation;
pub use json::to_json;
pub use meaning::*;
pub use nat::Nat;
pub use references::Name;
pub use rule::{LimitScope, Owner, Role, Rule, Unit, pair};
pub use table::*;
pub use transaction::{Transaction, by_name};
