//! fwagent syncs a host's nftables rules from git, and never removes a rule without approval.
//!
//! Each module uses only the ones declared above it. Those down to `plan` do no I/O.

pub mod traffic;

pub mod policy;
