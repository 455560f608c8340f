//! The daemon's end of the control socket.
//!
//! The main loop itself sends the greeting, so a stuck daemon sends none, and commands go on alone.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::Socket;

use super::{Call, Greeting, NAME, at_socket, canonical, line};
use crate::agent::Report;
use crate::config::Paths;
use crate::daemon::listener::{Listener, Protocol};

pub struct Server {
    listener: Listener<Control>,
    path: PathBuf,
}

/// A client that waits for its answer.
pub struct Caller(Socket);

struct Control {
    state: PathBuf,
}

impl Protocol for Control {
    const LONGEST_REQUEST: usize = 1 << 20;

    fn welcome(&self, mut client: &Socket) -> io::Result<()> {
        let peer = getsockopt(client, sockopt::PeerCredentials)?.uid();
        if peer != 0 && peer != geteuid().as_raw() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        client.write_all(&line(&Greeting { state: canonical(&self.state) })?)
    }

    fn is_whole(received: &[u8]) -> bool {
        received.contains(&b'\n')
    }
}

impl Server {
    /// The caller makes sure that no other daemon is using the socket.
    pub fn bind(paths: &Paths) -> io::Result<Self> {
        let path = paths.run.join(NAME);
        let _ = fs::remove_file(&path);
        let socket = at_socket(&paths.run, UnixListener::bind)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        Ok(Self { listener: Listener::new(socket, Control { state: paths.state.clone() })?, path })
    }

    /// Waits until a client needs attention, one of `others` is ready, or it is `until`.
    pub fn wait<'a>(&'a self, others: Vec<PollFd<'a>>, until: Instant) {
        self.listener.wait(others, Some(until));
    }

    /// The calls that have arrived in full.
    pub fn calls(&mut self) -> Vec<(Call, Caller)> {
        let mut calls = Vec::new();
        for (request, socket) in self.listener.turn() {
            match serde_json::from_slice(&request) {
                Ok(call) => calls.push((call, Caller(socket))),
                Err(error) => {
                    let why = format!(
                        "the daemon does not understand this request ({error}); after an upgrade, restart it"
                    );
                    self.answer(Caller(socket), &Report::failure(why));
                }
            }
        }
        calls
    }

    pub fn answer(&mut self, Caller(socket): Caller, report: &Report) {
        match line(report) {
            Ok(answer) => self.listener.answer(socket, answer),
            Err(error) => tracing::error!("cannot answer a command: {error}"),
        }
    }

    /// Sends the rest of the answers, but takes no longer than `patience`.
    pub fn flush(&mut self, patience: Duration) {
        self.listener.flush(patience);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Caller {
    pub fn has_left(&self) -> bool {
        // `poll` reports a hang-up without being asked for any event.
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
    }
}
