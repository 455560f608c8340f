//! The checks that run before and after an apply.

use std::collections::BTreeMap;
use std::net::{TcpStream, ToSocketAddrs};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::config::{Config, Location, Probe, SourceConfig, Target};
use crate::process;
use crate::source::Origin;

/// The built-in probe: a fresh contact with the git server.
pub const FETCH: &str = "fetch of the source";
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// By probe name. An error says why it failed.
pub type Results = BTreeMap<String, Result<(), String>>;

/// Runs the probes that `wanted` accepts, all at once. Those that outlast `patience` are left out.
pub fn run(config: &Config, wanted: impl Fn(&str) -> bool, patience: Option<Duration>) -> Results {
    let (done, finished) = mpsc::channel();
    let start = |name: &str, check: Box<dyn FnOnce() -> Result<(), String> + Send>| {
        let (done, name) = (done.clone(), name.to_owned());
        thread::spawn(move || done.send((name, check())).unwrap_or_default());
    };
    for probe in config.verify.iter().filter(|probe| wanted(&probe.name)).cloned() {
        start(&probe.name.clone(), Box::new(move || check(&probe)));
    }
    if wanted(FETCH) && matches!(config.source.location, Location::Url(_)) {
        let source = SourceConfig {
            timeout: config.source.timeout.min(FETCH_TIMEOUT),
            ..config.source.clone()
        };
        let origin = Origin::new(&source, &config.paths.state);
        start(FETCH, Box::new(move || origin.reachable().map_err(|error| error.to_string())));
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

fn check(probe: &Probe) -> Result<(), String> {
    match &probe.target {
        Target::Tcp(address) => connect(address, probe.timeout).map_err(|error| error.to_string()),
        Target::Http(url) => super::http::client(probe.timeout)
            .get(url)
            .call()
            .map(drop)
            .map_err(|error| error.to_string()),
        Target::Command(argv) => {
            let [program, arguments @ ..] = &argv[..] else { return Ok(()) };
            let output = process::run(Command::new(program).args(arguments), None, probe.timeout)
                .map_err(|error| error.to_string())?;
            if output.status.success() { Ok(()) } else { Err(output.status.to_string()) }
        }
    }
}

/// Any one of a name's addresses will do.
fn connect(address: &str, timeout: Duration) -> std::io::Result<()> {
    let addresses: Vec<_> = address.to_socket_addrs()?.collect();
    let each = timeout / addresses.len().clamp(1, 4) as u32;
    let unresolved = Err(std::io::Error::other("the name has no address"));
    addresses.iter().take(4).fold(unresolved, |result, address| {
        result.or_else(|_| TcpStream::connect_timeout(address, each).map(drop))
    })
}
