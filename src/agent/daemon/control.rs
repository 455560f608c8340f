//! The socket through which commands reach the daemon.
//!
//! The daemon greets, the client sends one line of JSON, and the daemon answers with one. A client
//! asks only after the greeting, so a request that it has given up on is never carried out later.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::agent::{Report, Request};
use crate::config::Paths;

const NAME: &str = "control.sock";
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// A client that stalls must not stall the daemon.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(1);

/// Says which host the daemon looks after, in case two configs share a run folder.
#[derive(Serialize, Deserialize, PartialEq)]
struct Greeting {
    state: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub by: String,
    pub request: Request,
}

pub enum Contact {
    NoDaemon,
    Silent,
    Ready(Connection),
}

pub struct Connection(BufReader<UnixStream>);

pub fn contact(paths: &Paths) -> Contact {
    let Ok(stream) = at_socket(&paths.run, UnixStream::connect) else { return Contact::NoDaemon };
    let mut connection = Connection(BufReader::new(stream));
    match connection
        .timeout(Some(GREETING_TIMEOUT))
        .and_then(|()| connection.receive::<Greeting>(1 << 16))
    {
        Ok(greeting) if greeting.state == canonical(&paths.state) => Contact::Ready(connection),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) =>
        {
            Contact::Silent
        }
        _ => Contact::NoDaemon,
    }
}

impl Connection {
    pub fn call(mut self, call: &Call) -> Report {
        let answer =
            self.timeout(None).and_then(|()| self.send(call)).and_then(|()| self.receive(u64::MAX));
        answer.unwrap_or_else(|error| {
            Report::failure(format!(
                "the daemon stopped before it answered ({error}); see `fwagent status`"
            ))
        })
    }

    /// Answers from another thread, since the client may be slow to read.
    pub fn answer(mut self, report: Report) {
        std::thread::spawn(move || {
            self.timeout(Some(Duration::from_secs(30))).and_then(|()| self.send(&report))
        });
    }

    fn timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        self.0.get_ref().set_read_timeout(limit)?;
        self.0.get_ref().set_write_timeout(limit)
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    fn receive<T: for<'de> Deserialize<'de>>(&mut self, most: u64) -> io::Result<T> {
        let mut line = String::new();
        self.0.by_ref().take(most).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

pub struct Server {
    pub listener: UnixListener,
    paths: Paths,
}

impl Server {
    /// The caller makes sure that no other daemon is using the socket.
    pub fn bind(paths: &Paths) -> io::Result<Self> {
        let path = paths.run.join(NAME);
        let _ = fs::remove_file(&path);
        let listener = at_socket(&paths.run, UnixListener::bind)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, paths: paths.clone() })
    }

    /// The next call from root, if one is waiting.
    pub fn accept(&self) -> Option<(Call, Connection)> {
        let (stream, _) = self.listener.accept().ok()?;
        let peer = getsockopt(&stream, sockopt::PeerCredentials).ok()?.uid();
        if peer != 0 && peer != geteuid().as_raw() {
            return None;
        }
        let mut connection = Connection(BufReader::new(stream));
        connection.timeout(Some(CLIENT_TIMEOUT)).ok()?;
        connection.send(&Greeting { state: canonical(&self.paths.state) }).ok()?;
        Some((connection.receive(1 << 20).ok()?, connection))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.paths.run.join(NAME));
    }
}

/// A socket's path may have only 107 bytes, so a longer one goes by way of its open folder.
fn at_socket<T>(run: &Path, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = run.join(NAME);
    if path.as_os_str().len() < 100 {
        return open(path);
    }
    let folder = fs::File::open(run)?;
    open(format!("/proc/self/fd/{}/{NAME}", folder.as_raw_fd()).into())
}

fn canonical(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
