//! Black-box tests: the real binary, the real kernel and real packets, in private namespaces.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod harness;

mod approvals;
mod daemon;
mod differences;
mod drift;
mod errors;
mod git;
mod guarantees;
mod hand_rules;
mod histories;
mod init;
mod language;
mod pins;
mod render;
mod rollback;
mod witness;
