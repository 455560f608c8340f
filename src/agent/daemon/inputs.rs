//! Everything that can wake the daemon.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::control::{Call, Connection, Server};

pub enum Input<T> {
    Stop,
    Reload,

    Approvals,
    Call(Call, Connection),
    /// From a thread started by [`Inputs::in_background`].
    Done(T),
}

pub struct Inputs<T> {
    signals: SignalDelivery<UnixStream, SignalOnly>,
    inotify: Inotify,
    approvals: PathBuf,
    server: Server,
    results: (Sender<T>, Receiver<T>),
    bell: (Arc<UnixStream>, UnixStream),
}

impl<T: Send + 'static> Inputs<T> {
    pub fn new(approvals: &Path, bind: impl FnOnce() -> io::Result<Server>) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let signals =
            SignalDelivery::with_pipe(read, write, SignalOnly, [SIGTERM, SIGINT, SIGHUP])?;
        let (ring, hear) = UnixStream::pair()?;
        hear.set_nonblocking(true)?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let (results, bell) = (mpsc::channel(), (Arc::new(ring), hear));
        let inputs =
            Self { signals, inotify, approvals: approvals.into(), server: bind()?, results, bell };
        inputs.watch_approvals();
        Ok(inputs)
    }

    /// Runs slow `work` on its own thread, so that nothing waits for it.
    pub fn in_background(&self, work: impl FnOnce() -> T + Send + 'static) {
        let (results, bell) = (self.results.0.clone(), self.bell.0.clone());
        std::thread::spawn(move || {
            if results.send(work()).is_ok() {
                let _ = (&*bell).write(&[0]);
            }
        });
    }

    /// Also returns when `kernel` has something to report.
    pub fn wait(&mut self, kernel: Option<BorrowedFd<'_>>, timeout: Duration) -> Vec<Input<T>> {
        let sources = [
            self.signals.get_read().as_fd(),
            self.inotify.as_fd(),
            self.server.listener.as_fd(),
            self.bell.1.as_fd(),
        ];
        let timeout =
            PollTimeout::try_from(timeout + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX);
        // An interrupted wait only comes round again sooner.
        let _ = poll(
            &mut Vec::from_iter(
                sources
                    .into_iter()
                    .chain(kernel)
                    .map(|source| PollFd::new(source, PollFlags::POLLIN)),
            ),
            timeout,
        );

        let mut inputs: Vec<_> = self
            .signals
            .pending()
            .map(|signal| if signal == SIGHUP { Input::Reload } else { Input::Stop })
            .collect();

        if std::iter::from_fn(|| self.inotify.read_events().ok()).count() > 0 {
            self.watch_approvals();
            inputs.push(Input::Approvals);
        }
        inputs.extend(self.server.accept().map(|(call, connection)| Input::Call(call, connection)));
        let _ = self.bell.1.read(&mut [0; 64]);
        inputs.extend(self.results.1.try_iter().map(Input::Done));
        inputs
    }

    /// Watches the folder or, until that exists, the one around it.
    pub fn watch_approvals(&self) {
        use AddWatchFlags as On;
        let changes = On::IN_CLOSE_WRITE
            | On::IN_MOVED_TO
            | On::IN_MOVED_FROM
            | On::IN_ATTRIB
            | On::IN_DELETE
            | On::IN_DELETE_SELF
            | On::IN_MOVE_SELF;
        if self.inotify.add_watch(&self.approvals, changes).is_err() {
            let once = On::IN_CREATE | On::IN_MOVED_TO | On::IN_ONESHOT;
            let _ = self
                .approvals
                .ancestors()
                .skip(1)
                .find_map(|folder| self.inotify.add_watch(folder, once).ok());
        }
    }
}
