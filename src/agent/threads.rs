//! Work on other threads, in a process that may have none to spare.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

/// Runs `work` on a thread of its own, and calls `report` exactly once. That gets an error if the
/// thread cannot be started, and `if_it_crashes` if it panics.
pub fn spawn_reporting<T>(
    work: impl FnOnce() -> T + Send + 'static,
    if_it_crashes: &'static str,
    report: impl FnOnce(Result<T, String>) + Clone + Send + 'static,
) {
    let report_later = report.clone();
    let started = thread::Builder::new().spawn(move || {
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        report_later(result.map_err(|_| if_it_crashes.into()));
    });
    if let Err(error) = started {
        report(Err(format!("no thread to spare: {error}")));
    }
}

/// Without a thread to spare, it does one after the other.
pub fn both_at_once<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl Fn() -> B + Sync,
) -> (A, B) {
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, &second);
        (first(), helper.ok().and_then(|helper| helper.join().ok()).unwrap_or_else(&second))
    })
}
