//! The checks that run before and after an apply.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::http;
use super::threads::spawn_reporting;
use crate::config::{Config, Location, Probe, SourceConfig, Target};
use crate::plan::{FETCH_PROBE, ProbeResults};
use crate::process;
use crate::source::Origin;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

type Check = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// The probes that are running for a caller with limited patience, who may have gone on.
static UNATTENDED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Runs the probes that `wanted` accepts, all at once.
///
/// Those that outlast `patience` are left out. So are those that outlasted it before and still run,
/// or a hung probe would cost a thread for each apply.
pub fn run(
    config: &Config,
    wanted: impl Fn(&str) -> bool,
    patience: Option<Duration>,
) -> ProbeResults {
    let (done, finished) = mpsc::channel();
    let start = |name: &str, check: Check| {
        if patience.is_some() && !unattended().insert(name.into()) {
            return;
        }
        let (done, name) = (done.clone(), name.to_owned());
        spawn_reporting(check, "it crashed", move |result| {
            if patience.is_some() {
                unattended().remove(&name);
            }
            done.send((name, result.flatten())).unwrap_or_default();
        });
    };
    for probe in config.verify.iter().filter(|probe| wanted(&probe.name)).cloned() {
        start(&probe.name.clone(), Box::new(move || check(&probe)));
    }
    if wanted(FETCH_PROBE) && matches!(config.source.location, Location::Url(_)) {
        let source = SourceConfig {
            timeout: config.source.timeout.min(FETCH_TIMEOUT),
            ..config.source.clone()
        };
        let origin = Origin::new(&source, &config.paths.state);
        start(FETCH_PROBE, Box::new(move || origin.reachable().map_err(|error| error.to_string())));
    }
    drop(done);
    match patience.map(|patience| Instant::now() + patience) {
        Some(deadline) => std::iter::from_fn(|| {
            finished.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
        })
        .collect(),
        None => finished.into_iter().collect(),
    }
}

fn unattended() -> MutexGuard<'static, BTreeSet<String>> {
    UNATTENDED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn check(probe: &Probe) -> Result<(), String> {
    match &probe.target {
        Target::Tcp(address) => connect(address, probe.timeout).map_err(|error| error.to_string()),
        Target::Http(url) => {
            let answer = http::for_probe(probe.timeout).get(url).call();
            answer.map(drop).map_err(|error| error.to_string())
        }
        Target::Command(argv) => {
            let [program, arguments @ ..] = &argv[..] else { return Ok(()) };
            let output = process::run(Command::new(program).args(arguments), None, probe.timeout)
                .map_err(|error| error.to_string())?;
            if output.status.success() { Ok(()) } else { Err(output.status.to_string()) }
        }
    }
}

/// Any one of a name's addresses will do.
fn connect(address: &str, timeout: Duration) -> io::Result<()> {
    let started = Instant::now();
    let addresses = look_up(address, timeout)?;
    let each = timeout.saturating_sub(started.elapsed()) / addresses.len().clamp(1, 4) as u32;
    let unresolved = Err(io::Error::other("the name has no address"));
    addresses.iter().take(4).fold(unresolved, |result, address| {
        result.or_else(|_| TcpStream::connect_timeout(address, each).map(drop))
    })
}

/// The C library's lookup takes no time limit, so it gets a thread that can be left behind.
fn look_up(address: &str, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = address.parse() {
        return Ok(vec![literal]);
    }
    let (address, (found, answer)) = (address.to_owned(), mpsc::channel());
    thread::Builder::new().spawn(move || found.send(address.to_socket_addrs()).ok())?;
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "looking up the name timed out");
    Ok(answer.recv_timeout(timeout).map_err(late)??.collect())
}
