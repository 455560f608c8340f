//! fwagent syncs a host's nftables rules from git, and never removes a rule without approval.
//!
//! Each group of modules uses only the groups above it. Those down to `plan` do no I/O.

pub mod traffic;

pub mod policy;

pub mod ruleset;

pub mod plan;

pub mod input;
pub mod process;

pub mod config;
pub mod source;
