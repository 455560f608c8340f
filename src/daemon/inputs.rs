//! Everything that can wake the daemon.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nix::unistd::gethostname;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::control::{Call, Caller, Server};
use crate::agent::threads::spawn_reporting;
use crate::config::Paths;

/// How much of a stream of file events is read in one turn, so that the turn ends.
const BATCH: usize = 64;

pub enum Input<T> {
    Stop,
    Reload,
    /// The hostname is no longer the one given.
    Renamed(OsString),
    Approvals,
    Call(Call, Caller),
    /// From work started by [`Inputs::in_background`].
    Done(T),
}

pub struct Inputs<T> {
    pub server: Server,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    inotify: Inotify,
    approvals: PathBuf,
    watch: Option<WatchDescriptor>,
    hostname: OsString,
    /// The kernel raises POLLPRI on this file when the hostname changes.
    hostname_file: Option<File>,
    results: (Sender<T>, Receiver<T>),
    bell: (Arc<UnixStream>, UnixStream),
}

impl<T: Send + 'static> Inputs<T> {
    /// `hostname` is the one that the config was read with.
    pub fn new(paths: &Paths, hostname: OsString) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let (ring, hear) = UnixStream::pair()?;
        ring.set_nonblocking(true)?;
        hear.set_nonblocking(true)?;
        let mut inputs = Self {
            signals: SignalDelivery::with_pipe(read, write, SignalOnly, [SIGTERM, SIGINT, SIGHUP])?,
            inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?,
            approvals: paths.approvals.clone(),
            watch: None,
            hostname,
            hostname_file: File::open("/proc/sys/kernel/hostname").ok(),
            results: mpsc::channel(),
            bell: (Arc::new(ring), hear),
            server: Server::bind(paths)?,
        };
        inputs.watch_approvals();
        Ok(inputs)
    }

    /// Runs slow `work` on its own thread, so that nothing waits for it.
    ///
    /// Exactly one [`Input::Done`] follows. It is made by `failed` if the thread cannot be started,
    /// or panics.
    pub fn in_background(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        failed: impl FnOnce(String) -> T + Clone + Send + 'static,
    ) {
        let (results, bell) = (self.results.0.clone(), self.bell.0.clone());
        let report = move |result: Result<T, String>| {
            let result = result.inspect_err(|why| tracing::error!("background work failed: {why}"));
            if results.send(result.unwrap_or_else(failed)).is_ok() {
                let _ = (&*bell).write(&[0]);
            }
        };
        spawn_reporting(work, "its thread crashed", report);
    }

    /// Also returns when one of the `kernel`'s sockets has something to report.
    pub fn wait<'k>(
        &mut self,
        kernel: impl Iterator<Item = BorrowedFd<'k>>,
        until: Instant,
    ) -> Vec<Input<T>> {
        let readable = [self.signals.get_read().as_fd(), self.inotify.as_fd(), self.bell.1.as_fd()];
        let readable = [&readable[..], &Vec::from_iter(kernel)].concat().into_iter();
        let renamed =
            self.hostname_file.iter().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLPRI));
        let sources = readable.map(|source| PollFd::new(source, PollFlags::POLLIN)).chain(renamed);
        self.server.wait(sources.collect(), until);

        let mut inputs = Vec::new();
        let signals = BTreeSet::from_iter(self.signals.pending());
        if signals.contains(&SIGHUP) {
            inputs.push(Input::Reload);
        }
        if let Some(name) = gethostname().ok().filter(|name| *name != self.hostname) {
            inputs.push(Input::Renamed(std::mem::replace(&mut self.hostname, name)));
        }
        if std::iter::from_fn(|| self.inotify.read_events().ok()).take(BATCH).count() > 0 {
            self.watch_approvals();
            inputs.push(Input::Approvals);
        }
        inputs.extend(self.server.calls().into_iter().map(|(call, from)| Input::Call(call, from)));
        let _ = self.bell.1.read(&mut [0; 64]);
        inputs.extend(self.results.1.try_iter().map(Input::Done));
        if signals.contains(&SIGTERM) || signals.contains(&SIGINT) {
            inputs.push(Input::Stop);
        }
        inputs
    }

    pub fn move_approvals(&mut self, folder: &Path) {
        self.approvals = folder.into();
        self.watch_approvals();
    }

    /// Watches the folder or, until that exists, the one around it.
    pub fn watch_approvals(&mut self) {
        use AddWatchFlags as On;
        let changes = On::IN_CLOSE_WRITE
            | On::IN_MOVED_TO
            | On::IN_MOVED_FROM
            | On::IN_ATTRIB
            | On::IN_DELETE
            | On::IN_DELETE_SELF
            | On::IN_MOVE_SELF;
        let once = On::IN_CREATE | On::IN_MOVED_TO | On::IN_ONESHOT;
        let watch = self.inotify.add_watch(&self.approvals, changes).ok().or_else(|| {
            let mut around = self.approvals.ancestors().skip(1);
            around.find_map(|folder| self.inotify.add_watch(folder, once).ok())
        });
        if let Some(old) =
            std::mem::replace(&mut self.watch, watch).filter(|old| Some(*old) != watch)
        {
            let _ = self.inotify.rm_watch(old);
        }
    }
}
