//! fwagent syncs a host's nftables rules from git, and never removes a rule without approval.
//!
//! Its stable interface is the command line, so the library offers only that. Each group of modules
//! below uses only the groups above it, and those down to `plan` do no I/O.

mod text;

mod traffic;

mod policy;

mod render;

mod ruleset;

mod layout;

mod plan;

mod input;
mod process;
mod progress;

mod config;
mod kernel;
mod source;
mod store;

mod agent;
mod import;

mod daemon;

mod cli;

#[cfg(any(fuzzing, test))]
pub mod fuzzing;

pub use cli::main;
