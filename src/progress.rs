//! One line on the terminal that says what a slow command is doing.

use std::io::{IsTerminal, Write, stderr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\x1b[K";

static LINE: Mutex<Line> = Mutex::new(Line { step: None, is_shown: false });

struct Line {
    step: Option<&'static str>,
    is_shown: bool,
}

/// From now on shows each [`step`], once the command has run for a second.
pub fn show() {
    if !stderr().is_terminal() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
        return;
    }
    step("working");
    let started = Instant::now();
    std::thread::spawn(move || {
        std::thread::sleep(PATIENCE);
        loop {
            line().draw(started.elapsed());
            std::thread::sleep(TICK);
        }
    });
}

pub fn step(doing: &'static str) {
    line().step = Some(doing);
}

/// Frees the terminal until the next [`step`].
pub fn hide() {
    let mut line = line();
    line.step = None;
    if std::mem::take(&mut line.is_shown) {
        let _ = write!(stderr(), "{CLEAR_LINE}");
    }
}

fn line() -> MutexGuard<'static, Line> {
    LINE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Line {
    /// The cursor goes back to the start, so that a log line overwrites this one.
    fn draw(&mut self, elapsed: Duration) {
        if let Some(step) = self.step {
            let _ = write!(stderr(), "{CLEAR_LINE}{step}... {} s\r", elapsed.as_secs());
            self.is_shown = true;
        }
    }
}
