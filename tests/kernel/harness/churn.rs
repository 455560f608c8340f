//! Another program that keeps changing a table of its own.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::{Host, eventually};

/// Stops the loop even if the work panics.
struct Running<'a>(&'a AtomicBool);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::SeqCst);
    }
}

impl Host {
    /// Does `work` while another table is committed to about 100 times a second.
    pub fn under_churn<T>(&self, work: impl FnOnce() -> T) -> T {
        let (is_running, before) = (AtomicBool::new(true), self.generation());
        let mut nft = Command::new("nft");
        nft.arg("--interactive").stdin(Stdio::piped()).stdout(Stdio::null());
        let mut nft = self.enter(|| nft.spawn().unwrap());
        let mut input = nft.stdin.take().unwrap();
        let result = thread::scope(|scope| {
            let _running = Running(&is_running);
            scope.spawn(|| {
                for command in ["add", "delete"].iter().cycle().take(100_000) {
                    if !is_running.load(Ordering::SeqCst) {
                        break;
                    }
                    writeln!(input, "{command} table inet busy").unwrap();
                    thread::sleep(Duration::from_millis(10));
                }
            });
            eventually("the churn has begun", || self.generation() > before + 2);
            work()
        });
        nft.kill().and_then(|()| nft.wait()).unwrap();
        result
    }
}
