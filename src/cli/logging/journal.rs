//! Log entries in the journal's native protocol.
//!
//! `tracing-journald` sends from the thread that logs, so a stuck journal would stop the daemon.

use std::os::unix::net::UnixDatagram;
use std::{fmt, io};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use crate::daemon::log;

const SOCKET: &str = "/run/systemd/journal/socket";
/// A value is cut to this many bytes, so that its entry fits in one datagram.
const LONGEST_VALUE: usize = 64 << 10;

pub struct Journal;

impl Journal {
    pub fn is_listening() -> bool {
        connect().is_ok()
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut entry, origin) = (Entry(Vec::new()), event.metadata());
        entry.put("PRIORITY", priority(*origin.level()));
        entry.put("SYSLOG_IDENTIFIER", "fwagent");
        entry.put("TARGET", origin.target());
        if let Some((file, line)) = origin.file().zip(origin.line()) {
            entry.put("CODE_FILE", file);
            entry.put("CODE_LINE", &line.to_string());
        }
        event.record(&mut entry);
        log::write(|entry| drop(connect().and_then(|journal| journal.send(entry))), entry.0);
    }
}

struct Entry(Vec<u8>);

impl Entry {
    /// Gives the value's length first, which lets the value hold line breaks.
    fn put(&mut self, name: &str, value: &str) {
        let value = &value.as_bytes()[..value.len().min(LONGEST_VALUE)];
        let length = (value.len() as u64).to_le_bytes();
        self.0.extend([name.as_bytes(), b"\n", &length, value, b"\n"].concat());
    }
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(&field.name().to_ascii_uppercase(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

fn priority(level: Level) -> &'static str {
    match level {
        Level::ERROR => "3",
        Level::WARN => "4",
        Level::INFO => "6",
        _ => "7",
    }
}

fn connect() -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.connect(SOCKET)?;
    Ok(socket)
}
