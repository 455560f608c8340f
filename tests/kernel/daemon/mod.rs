//! `fwagent run`.

mod alerts;
mod lock;
mod metrics;
mod process;
mod rereading;
mod undo;
mod watching;

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

/// Makes `source` live and starts a daemon that pulls every second.
fn run_with(host: &Host, source: &Source) -> Daemon {
    host.configure("source.interval", "1s");
    host.deploy(source);
    host.start_daemon()
}

/// Like [`run_with`], but no pull is due during the test, so only an event can wake the daemon.
fn run_idle_with(host: &Host, source: &Source) -> Daemon {
    host.configure("source.interval", "1h");
    host.deploy(source);
    host.start_daemon()
}

/// Polls `status`, whatever its exit code.
#[track_caller]
fn status_when(host: &Host, what: &str, fits: impl Fn(&Report) -> bool) -> Report {
    let status = || host.fwagent("status --json").json();
    eventually(what, || fits(&status()));
    status()
}

#[track_caller]
fn wait_until_staged(host: &Host) -> Report {
    status_when(host, "something is staged", |status| status.staged.is_some())
}

/// Waits for the daemon to take a new commit of the same files, and so for a whole pass.
#[track_caller]
fn wait_for_a_pass(host: &Host) {
    host.commit_work_tree();
    let head = Some(host.git("rev-parse HEAD"));
    status_when(host, "the daemon has pulled", |status| status.commit == head);
}

#[track_caller]
fn wait_for_contents(host: &Host, expected: &[String]) {
    eventually("the rules are back", || host.contents() == expected);
}
