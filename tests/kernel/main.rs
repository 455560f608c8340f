//! Black-box tests: the real binary, the real kernel and real packets, in private namespaces.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod harness;

mod adopt;
mod approvals;
mod baseline;
mod daemon;
mod defaults;
mod differences;
mod drift;
mod emergency;
mod errors;
mod evidence;
mod explain;
mod faults;
mod feeds;
mod fleet;
mod formats;
mod git;
mod guarantees;
mod hand_rules;
mod histories;
mod import;
mod init;
mod language;
mod nat;
mod pin_guards;
mod pins;
mod published;
mod real_hosts;
mod recovery;
mod render;
mod review;
mod rollback;
mod rules;
mod shared_limits;
mod status;
mod witness;
