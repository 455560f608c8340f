//! Telling systemd, and the log, how the daemon is doing. Without systemd, only the log hears.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use crate::agent::Report;
use crate::traffic::words::count;

pub struct Supervisor {
    watchdog: Option<Duration>,
    next_ping: Instant,
    status: String,
    /// What has been logged, so that a lasting problem is logged once.
    problems: Vec<String>,
}

impl Supervisor {
    pub fn new() -> Self {
        Self {
            watchdog: sd_notify::watchdog_enabled(),
            next_ping: Instant::now(),
            status: String::new(),
            problems: Vec::new(),
        }
    }

    pub fn ready(&self) {
        tell(&[NotifyState::Ready]);
    }

    pub fn reloading(&self) {
        tell(
            &[NotifyState::Reloading]
                .into_iter()
                .chain(NotifyState::monotonic_usec_now())
                .collect::<Vec<_>>(),
        );
    }

    pub fn stopping(&self) {
        tell(&[NotifyState::Stopping]);
    }

    /// Feeds the watchdog if that is due, and says when it next is.
    pub fn keep_alive(&mut self) -> Option<Instant> {
        let period = self.watchdog? / 3;
        if self.next_ping <= Instant::now() {
            tell(&[NotifyState::Watchdog]);
            self.next_ping = Instant::now() + period;
        }
        Some(self.next_ping)
    }

    pub fn report(&mut self, report: &Report) {
        let problems: Vec<_> = report.error.iter().chain(&report.warnings).cloned().collect();
        problems
            .iter()
            .filter(|problem| !self.problems.contains(problem))
            .for_each(|problem| tracing::warn!("{problem}"));
        self.problems = problems;

        let status = status_line(report);
        if status != self.status {
            tell(&[NotifyState::Status(&status)]);
            self.status = status;
        }
    }
}

fn status_line(report: &Report) -> String {
    let mut kinds: Vec<_> = report.alerts.iter().map(|alert| alert.kind.to_string()).collect();
    kinds.sort();
    kinds.dedup();
    let parts = [
        report.commit.as_ref().map(|commit| format!("source {commit:.7}")),
        Some(count(report.rules.values().sum(), "rule")),
        report.staged.as_ref().map(|staged| {
            format!("{} waiting in plan {}", count(staged.items.len(), "item"), staged.plan)
        }),
        report.error.as_ref().map(|_| "the last pass failed".into()),
        Some(if kinds.is_empty() {
            "no alerts".into()
        } else {
            format!("alerts: {}", kinds.join(", "))
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn tell(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}
