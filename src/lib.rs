//! fwagent syncs a host's nftables rules from git, and never removes a rule without approval.
//!
//! Its stable interface is the command line, so the library offers only that. docs/architecture.md
//! says which module may use which.

mod agent;
mod cli;
mod config;
mod daemon;
mod dns;
mod fleet;
mod flows;
mod import;
mod input;
mod kernel;
mod layout;
mod plan;
mod policy;
mod process;
mod progress;
mod render;
mod ruleset;
mod source;
mod store;
mod text;
mod traffic;

#[cfg(any(fuzzing, test))]
pub mod fuzzing;

pub use cli::main;
