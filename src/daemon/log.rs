//! The way out for the daemon's log. A journal or a pipe that is not read loses entries, and holds
//! up no work.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use super::outbox::Outbox;

/// Writes one entry, and may block.
pub type Sink = fn(&[u8]);

static OUTBOX: OnceLock<Outbox<(Sink, Vec<u8>)>> = OnceLock::new();

pub fn write(sink: Sink, entry: Vec<u8>) {
    match OUTBOX.get() {
        Some(outbox) => outbox.push((sink, entry)),
        None => sink(&entry),
    }
}

/// Call this only after the capabilities are dropped, because a thread keeps those that it starts with.
pub(super) fn move_to_a_thread() -> io::Result<()> {
    let mut unreported = 0;
    let outbox = Outbox::start(move |(sink, entry): (Sink, Vec<u8>), dropped| {
        sink(&entry);
        unreported += dropped;
        // In a full outbox this note would displace an entry, and so call for another note.
        if unreported > 0 && OUTBOX.get().is_some_and(Outbox::is_empty) {
            let dropped = std::mem::take(&mut unreported);
            tracing::warn!("the log was not being read, and lost {dropped} of its entries");
        }
    })?;
    OUTBOX.get_or_init(|| outbox);
    Ok(())
}

pub(super) fn flush(patience: Duration) {
    if let Some(outbox) = OUTBOX.get() {
        outbox.flush(patience);
    }
}
