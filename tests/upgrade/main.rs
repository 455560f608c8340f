//! The last release sets a host up, and this one takes it over. `make test-upgrade` builds the last
//! release from history, and runs these.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod approvals;
#[path = "../scale/crowd.rs"]
mod crowd;
mod daemons;
#[allow(dead_code, unused_imports, reason = "the kernel tests use the rest")]
#[path = "../kernel/harness/mod.rs"]
mod harness;
mod machine;
mod rollback;
mod rules;
mod takeover;
