//! One source for many hosts: reviews that cover them all, and approvals that fit them.

mod approvals;
mod example;
mod signed;

use crate::harness::*;

/// The approval that `diff` prints for the last commit.
fn printed_approval(host: &Host, flags: &str) -> String {
    let diff = format!("./fwagent diff HEAD~ HEAD --repo {REPO} --print-approval {flags}");
    host.run(&diff).exits(0).stdout
}
