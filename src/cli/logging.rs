//! Logs go to stderr or, for a daemon under systemd, to the journal with their fields.

mod journal;

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::daemon::log;
use journal::Journal;

/// A command prints its alerts and changes as its result, so it does not log them as well.
pub fn for_command() {
    let quiet = Targets::new()
        .with_default(level())
        .with_target("alert", LevelFilter::OFF)
        .with_target("audit", LevelFilter::OFF);
    let plain = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false);
    let _ = tracing_subscriber::registry().with(quiet).with(plain).try_init();
}

pub fn for_daemon() {
    let journal = (stderr_is_the_journal() && Journal::is_listening()).then_some(Journal);
    let plain = journal
        .is_none()
        .then(|| tracing_subscriber::fmt::layer().with_writer(|| DaemonStderr).with_target(false));
    let _ = tracing_subscriber::registry().with(level()).with(journal).with(plain).try_init();
}

/// Takes each write for one entry of the daemon's log.
struct DaemonStderr;

impl Write for DaemonStderr {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        log::write(write_to_stderr, entry.into());
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Does without the standard library's lock: a write that blocked with it would keep the process
/// from exiting.
fn write_to_stderr(mut entry: &[u8]) {
    while !entry.is_empty() {
        match nix::unistd::write(io::stderr(), entry) {
            Ok(written) => entry = &entry[written..],
            Err(_) => return,
        }
    }
}

fn level() -> LevelFilter {
    std::env::var("FWAGENT_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::INFO)
}

/// systemd names the stream that it connected, since children may inherit the variable alone.
fn stderr_is_the_journal() -> bool {
    let stream = std::fs::metadata("/proc/self/fd/2")
        .map(|found| format!("{}:{}", found.dev(), found.ino()));
    stream.ok().is_some_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
