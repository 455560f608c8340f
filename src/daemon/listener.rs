//! A listening socket whose clients each send one request and get one answer.
//!
//! Nothing here blocks, and clients are limited in number, size and time. A client can therefore
//! neither keep the caller waiting nor use up the daemon's descriptors.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;

/// One client more takes the place of the one that is nearest its deadline.
const MOST_CLIENTS: usize = 64;
/// Well below [`MOST_CLIENTS`], so that a client gets several turns before a flood displaces it.
const ACCEPTS_PER_TURN: usize = 8;
/// How long a client has to send its whole request, or to take more of its answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// The pause after a failure that would only repeat, such as having no descriptor left.
const REST: Duration = Duration::from_millis(100);

pub trait Protocol {
    /// A client that sends more than this without finishing its request is dropped.
    const LONGEST_REQUEST: usize;

    /// Meets a new client. An error turns it away.
    fn welcome(&self, _client: &Socket) -> io::Result<()> {
        Ok(())
    }

    /// Whether `received` needs no more bytes to be answered.
    fn is_whole(received: &[u8]) -> bool;
}

pub struct Listener<P> {
    socket: Socket,
    protocol: P,
    clients: Vec<Client>,
    resting_until: Option<Instant>,
}

struct Client {
    socket: Socket,
    stage: Stage,
    deadline: Instant,
}

enum Stage {
    Asking(Vec<u8>),
    Answered {
        answer: Vec<u8>,
        sent: usize,
    },
    /// The client is to close first: closing on unread bytes would reset it, and lose its answer.
    Leaving,
}

impl<P: Protocol> Listener<P> {
    pub fn new(socket: impl Into<OwnedFd>, protocol: P) -> io::Result<Self> {
        let socket = Socket::from(socket.into());
        socket.set_nonblocking(true)?;
        Ok(Self { socket, protocol, clients: Vec::new(), resting_until: None })
    }

    /// Waits until there is something to do here, one of `others` is ready, or it is `until`.
    pub fn wait<'a>(&'a self, mut others: Vec<PollFd<'a>>, until: Option<Instant>) {
        if self.resting_until.is_none() {
            others.push(PollFd::new(self.socket.as_fd(), PollFlags::POLLIN));
        }
        others.extend(self.clients.iter().map(Client::interest));
        let deadlines = self.clients.iter().map(|client| client.deadline);
        wait(&mut others, deadlines.chain(self.resting_until).chain(until).min());
    }

    /// Does all that needs no waiting, and hands over the clients whose requests are now whole.
    pub fn turn(&mut self) -> Vec<(Vec<u8>, Socket)> {
        self.accept();
        let mut requests = Vec::new();
        for mut client in std::mem::take(&mut self.clients) {
            let is_alive = client.advance(P::LONGEST_REQUEST);
            match client.stage {
                Stage::Asking(request) if P::is_whole(&request) => {
                    requests.push((request, client.socket));
                }
                _ if is_alive && Instant::now() < client.deadline => self.clients.push(client),
                _ => {}
            }
        }
        requests
    }

    /// Sends what fits now, and the rest in later turns.
    pub fn answer(&mut self, socket: Socket, answer: Vec<u8>) {
        let mut client = Client::new(socket, Stage::Answered { answer, sent: 0 });
        if client.advance(P::LONGEST_REQUEST) {
            self.admit(client);
        }
    }

    /// Sends the rest of the answers, but takes no longer than `patience`.
    pub fn flush(&mut self, patience: Duration) {
        let deadline = Instant::now() + patience;
        loop {
            self.clients.retain_mut(|client| client.advance(0) && client.is_owed_more());
            if self.clients.is_empty() || deadline <= Instant::now() {
                return;
            }
            wait(&mut Vec::from_iter(self.clients.iter().map(Client::interest)), Some(deadline));
        }
    }

    fn accept(&mut self) {
        self.resting_until = None;
        for _ in 0..ACCEPTS_PER_TURN {
            match self.socket.accept() {
                Ok((socket, _)) => {
                    if socket
                        .set_nonblocking(true)
                        .and_then(|()| self.protocol.welcome(&socket))
                        .is_ok()
                    {
                        self.admit(Client::new(socket, Stage::Asking(Vec::new())));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    tracing::debug!("cannot accept a client: {error}");
                    self.resting_until = Some(Instant::now() + REST);
                    return;
                }
            }
        }
    }

    fn admit(&mut self, client: Client) {
        if self.clients.len() >= MOST_CLIENTS {
            self.clients.sort_by_key(|client| client.deadline);
            self.clients.remove(0);
        }
        self.clients.push(client);
    }
}

impl Client {
    fn new(socket: Socket, stage: Stage) -> Self {
        Self { socket, stage, deadline: Instant::now() + PATIENCE }
    }

    fn is_owed_more(&self) -> bool {
        matches!(self.stage, Stage::Answered { .. })
    }

    fn interest(&self) -> PollFd<'_> {
        let event = if self.is_owed_more() { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        PollFd::new(self.socket.as_fd(), event)
    }

    /// Reads or writes what it can. Gives `false` if the client has gone, or has sent too much.
    fn advance(&mut self, longest_request: usize) -> bool {
        let would_block = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        match &mut self.stage {
            Stage::Asking(received) => {
                let room = longest_request.saturating_sub(received.len()) as u64;
                (&self.socket).take(room).read_to_end(received).is_err_and(would_block)
            }
            Stage::Answered { answer, sent } => {
                while *sent < answer.len() {
                    match self.socket.write(&answer[*sent..]) {
                        Ok(written) => *sent += written,
                        Err(error) => return would_block(error),
                    }
                    self.deadline = Instant::now() + PATIENCE;
                }
                self.stage = Stage::Leaving;
                self.socket.shutdown(Shutdown::Write).is_ok()
            }
            Stage::Leaving => {
                let mut rest = (&self.socket).take(longest_request as u64);
                io::copy(&mut rest, &mut io::sink()).is_err_and(would_block)
            }
        }
    }
}

/// May return early, as after a signal.
fn wait(sources: &mut [PollFd<'_>], until: Option<Instant>) {
    let timeout = until.map_or(PollTimeout::NONE, |until| {
        let left = until.saturating_duration_since(Instant::now());
        PollTimeout::try_from(left + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX)
    });
    if poll(sources, timeout).is_err_and(|errno| errno != Errno::EINTR) {
        thread::sleep(REST);
    }
}
