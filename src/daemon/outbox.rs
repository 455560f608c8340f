//! Messages for a reader that may stop reading. A thread waits for it, so that nobody else does.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

/// One message more takes the place of the oldest.
const CAPACITY: usize = 1024;

/// A queue whose sending thread lasts as long as the process.
pub struct Outbox<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    waiting: VecDeque<T>,
    dropped: usize,
    is_sending: bool,
}

impl<T: Send + 'static> Outbox<T> {
    /// `send` gets each message, and the number of those that were dropped just before it.
    pub fn start(mut send: impl FnMut(T, usize) + Send + 'static) -> io::Result<Self> {
        let state = Mutex::new(State { waiting: VecDeque::new(), dropped: 0, is_sending: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new() });
        let outbox = Self(shared.clone());
        thread::Builder::new().spawn(move || {
            loop {
                let (message, dropped) = shared.next();
                send(message, dropped);
            }
        })?;
        Ok(outbox)
    }

    pub fn push(&self, message: T) {
        let mut state = self.0.lock();
        if state.waiting.len() >= CAPACITY {
            state.waiting.pop_front();
            state.dropped += 1;
        }
        state.waiting.push_back(message);
        self.0.changed.notify_all();
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().waiting.is_empty()
    }

    /// Waits until everything is sent, but no longer than `patience`.
    pub fn flush(&self, patience: Duration) {
        let is_busy = |state: &mut State<T>| state.is_sending || !state.waiting.is_empty();
        drop(self.0.changed.wait_timeout_while(self.0.lock(), patience, is_busy));
    }
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> (T, usize) {
        let mut state = self.lock();
        state.is_sending = false;
        self.changed.notify_all();
        loop {
            if let Some(message) = state.waiting.pop_front() {
                state.is_sending = true;
                return (message, std::mem::take(&mut state.dropped));
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}
