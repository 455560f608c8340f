//! Prometheus metrics, served over HTTP and written for node_exporter's textfile collector.

mod server;
mod text;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use text::Readings;

use crate::store::write_atomically;
use server::Server;
use text::render;

/// How soon a port that could not be had is tried again.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Metrics {
    readings: Arc<Mutex<Readings>>,
    endpoint: Option<(SocketAddr, Result<Server, Outage>)>,
    textfile_error: Option<String>,
}

struct Outage {
    error: io::Error,
    retry_at: Instant,
}

impl Metrics {
    /// Serves on `address` and nowhere else, as far as that can be done. Says when to call again.
    pub fn keep_serving(&mut self, address: Option<SocketAddr>) -> Option<Instant> {
        let is_stale = |(old, server): &mut (SocketAddr, Result<Server, Outage>)| {
            Some(*old) != address
                || server
                    .as_ref()
                    .map_or_else(|out| out.retry_at <= Instant::now(), Server::has_died)
        };
        // The old socket closes first, since the new address may overlap with it.
        if let Some((_, Ok(server))) = self.endpoint.take_if(is_stale) {
            server.stop();
        }
        if let Some(address) = address.filter(|_| self.endpoint.is_none()) {
            self.serve(address, TcpListener::bind(address));
        }
        self.outage().map(|(_, outage)| outage.retry_at)
    }

    /// `bound` is the result of binding `address`.
    pub fn serve(&mut self, address: SocketAddr, bound: io::Result<TcpListener>) {
        let readings = self.readings.clone();
        let page = move || render(&readings.lock().unwrap_or_else(PoisonError::into_inner));
        let server = bound.and_then(|socket| Server::start(socket, page));
        let outage = |error| Outage { error, retry_at: Instant::now() + RETRY };
        self.endpoint = Some((address, server.map_err(outage)));
    }

    pub fn publish(&mut self, readings: Readings, textfile: Option<&Path>) {
        let write = |path| write_atomically(path, 0o644, &[render(&readings).as_bytes()]).err();
        self.textfile_error = textfile.and_then(write).map(|error| error.to_string());
        *self.readings.lock().unwrap_or_else(PoisonError::into_inner) = readings;
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let outage = self.outage().map(|(address, Outage { error, .. })| {
            format!("cannot serve metrics on {address}: {error}; the daemon keeps trying")
        });
        outage.into_iter().chain(self.textfile_error.clone())
    }

    fn outage(&self) -> Option<(&SocketAddr, &Outage)> {
        let (address, server) = self.endpoint.as_ref()?;
        Some((address, server.as_ref().err()?))
    }
}
