//! The HTTP server for scrapes. It has one thread, so that a long pass delays none of them.

use std::io::{self, PipeReader, PipeWriter};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

use crate::daemon::listener::{Listener, Protocol};

const MOST_HEADERS: usize = 128;

pub struct Server {
    thread: JoinHandle<()>,
    /// The thread ends when this is closed.
    lifeline: PipeWriter,
}

impl Server {
    /// Answers a request for any path with what `page` gives.
    pub fn start(
        socket: TcpListener,
        page: impl Fn() -> String + Send + 'static,
    ) -> io::Result<Self> {
        let (listener, (stop, lifeline)) = (Listener::new(socket, Http)?, io::pipe()?);
        let thread = thread::Builder::new().spawn(move || serve(listener, &stop, page))?;
        Ok(Self { thread, lifeline })
    }

    pub fn has_died(&self) -> bool {
        self.thread.is_finished()
    }

    /// Returns once the port is free.
    pub fn stop(self) {
        drop(self.lifeline);
        let _ = self.thread.join();
    }
}

struct Http;

impl Protocol for Http {
    const LONGEST_REQUEST: usize = 32 << 10;

    fn is_whole(received: &[u8]) -> bool {
        method(received) != Ok(None)
    }
}

fn serve(mut listener: Listener<Http>, stop: &PipeReader, page: impl Fn() -> String) {
    let stop = || PollFd::new(stop.as_fd(), PollFlags::POLLIN);
    while poll(&mut [stop()], PollTimeout::ZERO) != Ok(1) {
        for (request, client) in listener.turn() {
            listener.answer(client, response(&request, &page).into_bytes());
        }
        listener.wait(vec![stop()], None);
    }
}

/// `None` until the headers have ended. A body is never waited for.
fn method(received: &[u8]) -> Result<Option<&str>, httparse::Error> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let is_complete = request.parse(received)?.is_complete();
    Ok(request.method.filter(|_| is_complete))
}

fn response(request: &[u8], page: impl Fn() -> String) -> String {
    let method = method(request).ok().flatten();
    let (status, body) = match method {
        Some(_) => ("200 OK", page()),
        None => ("400 Bad Request", String::new()),
    };
    let (length, body) = (body.len(), if method == Some("HEAD") { "" } else { &body });
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{body}"
    )
}
