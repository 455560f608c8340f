//! A host with real neighbours, made afresh for each test and unable to reach the machine's own
//! network or firewall.
//!
//! ```text
//!  Outside                      Host                          Inside
//!  CLIENT, OFFICE,  ---------  eth0  HOST  lan0  ----------  CONTAINER
//!  STRANGER
//! ```
//!
//! A failing test prints every command it ran, with the output.

mod arrivals;
mod churn;
mod clock;
mod daemon;
mod disk;
mod dns;
mod flow;
mod host;
mod network;
mod node;
mod probe;
mod promises;
mod report;
mod run;
mod sandbox;
mod servers;
mod soak;
mod sockets;
mod source;
mod steps;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use arrivals::{Arrival, Arrivals};
pub use daemon::{Alerts, Daemon};
pub use disk::SmallDisk;
pub use dns::{API, Zone, dns_reply, pooled};
pub use flow::{Family, Flow, Protocol, forwarded, inbound, outbound};
pub use host::{APPROVALS, CONFIG, Host, REPO, STATE};
pub use network::{
    Address, CLIENT, CONTAINER, HOST, HOST_ON_LAN, NEIGHBOUR, OFFICE, SECOND, STRANGER,
};
pub use node::{Node, RECORDER_COMMENTS};
pub use probe::{ANSWER, Outcome};
pub use report::Report;
pub use run::{Run, read, run, write, write_script};
pub use sandbox::{LAB, Privilege, patiently};
pub use serde_json::json;
pub use servers::{Webhook, file_servers, git_daemon, ssh_keygen, sshd};
pub use soak::{figure, soak_size};
pub use sockets::Datagram;
pub use source::Source;
pub use steps::{Step, Then};

/// How long to wait for what must happen. Only a failing test ever waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// A confirm deadline that a test can wait out, and that leaves a busy machine time to act first.
pub const SOON: &str = "8s";

/// Runs `story` on a new host that has a config, an empty git repo and no firewall.
pub fn scenario(story: impl FnOnce(&Host)) {
    scenario_with(Privilege::UserNamespace, story);
}

pub fn scenario_with(privilege: Privilege, story: impl FnOnce(&Host)) {
    sandbox::isolate(privilege, |sandbox| story(&Host::new(sandbox)));
}

#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + sandbox::patiently(PATIENCE);
    while !happened() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// The seeds of a random test: `usual`, or a range such as `FWAGENT_TEST_SEEDS=100..200`.
/// Each seed has the whole time limit to itself.
pub fn seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    let seeds = std::env::var("FWAGENT_TEST_SEEDS").map_or(usual, |range| {
        let (first, end) = range.split_once("..").expect("FWAGENT_TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    seeds.inspect(|_| sandbox::note_progress())
}
