//! Logs go to stderr or, for a daemon under systemd, to the journal with their fields.

use std::os::unix::fs::MetadataExt;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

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
    let journal = stderr_is_the_journal().then(|| tracing_journald::layer().ok()).flatten();
    let journal =
        journal.map(|layer| layer.with_field_prefix(None).with_priority_mappings(priorities()));
    let plain = journal
        .is_none()
        .then(|| tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false));
    let _ = tracing_subscriber::registry().with(level()).with(journal).with(plain).try_init();
}

fn priorities() -> tracing_journald::PriorityMappings {
    use tracing_journald::Priority;
    tracing_journald::PriorityMappings {
        info: Priority::Informational,
        debug: Priority::Debug,
        ..Default::default()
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
