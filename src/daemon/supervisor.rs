//! Telling systemd, and the log, how the daemon is doing. Without systemd, only the log hears.

use std::io;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::outbox::Outbox;
use crate::agent::Report;
use crate::text::count;

enum Notice {
    Ready,
    Reloading,
    Stopping,
    Alive,
    Status(String),
}

pub struct Supervisor {
    /// Sending blocks while systemd's socket is full.
    outbox: Outbox<Notice>,
    watchdog: Option<Duration>,
    next_ping: Instant,
    status: String,
    /// What has been logged, so that a lasting problem is logged once.
    problems: Vec<String>,
}

impl Supervisor {
    pub fn start() -> io::Result<Self> {
        Ok(Self {
            outbox: Outbox::start(|notice, _| tell(&notice))?,
            watchdog: sd_notify::watchdog_enabled(),
            next_ping: Instant::now(),
            status: String::new(),
            problems: Vec::new(),
        })
    }

    pub fn ready(&self) {
        self.outbox.push(Notice::Ready);
    }

    pub fn reloading(&self) {
        self.outbox.push(Notice::Reloading);
    }

    pub fn stopping(&self, patience: Duration) {
        self.outbox.push(Notice::Stopping);
        self.outbox.flush(patience);
    }

    /// Feeds the watchdog if that is due, and says when it next is.
    pub fn keep_alive(&mut self) -> Option<Instant> {
        let period = self.watchdog? / 3;
        if self.next_ping <= Instant::now() {
            self.outbox.push(Notice::Alive);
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
            self.outbox.push(Notice::Status(status.clone()));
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

fn tell(notice: &Notice) {
    let states = match notice {
        Notice::Ready => vec![NotifyState::Ready],
        Notice::Reloading => {
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect()
        }
        Notice::Stopping => vec![NotifyState::Stopping],
        Notice::Alive => vec![NotifyState::Watchdog],
        Notice::Status(status) => vec![NotifyState::Status(status)],
    };
    if let Err(error) = sd_notify::notify(&states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}
