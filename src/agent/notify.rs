//! Delivering alerts, without ever making the caller wait for a slow receiver.

use std::process::Command;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::json;

use crate::config::Alerts;
use crate::process;
use crate::store::Alert;

const QUEUE: usize = 256;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// The pauses between a webhook's attempts, in milliseconds.
const RETRIES: [u64; 9] = [250, 1000, 2000, 5000, 10_000, 30_000, 60_000, 60_000, 120_000];

enum Job {
    Deliver(String),
    /// Answered once everything before it is done.
    Mark(Sender<()>),
}

pub struct Notifier {
    host: String,
    /// One for each receiver, so that a hung one does not keep the other waiting.
    queues: Vec<SyncSender<Job>>,
}

impl Notifier {
    pub fn new(host: String, alerts: Option<&Alerts>) -> Self {
        let webhook = alerts
            .and_then(|alerts| alerts.webhook.clone())
            .map(|url| worker("webhook", move |body| post(&url, body)));
        let command = alerts
            .and_then(|alerts| alerts.command.clone())
            .map(|argv| worker("command", move |body| run(&argv, body)));
        Self { host, queues: webhook.into_iter().chain(command).collect() }
    }

    pub fn send(&self, alert: &Alert, firing: bool) {
        let (kind, message, state) =
            (alert.kind, &alert.message, if firing { "firing" } else { "resolved" });
        if firing {
            tracing::warn!(target: "alert", %kind, state, "{kind}: {message}");
        } else {
            tracing::info!(target: "alert", %kind, state, "{kind} resolved: {message}");
        }
        // Slack reads these three characters as markup.
        let text = format!("fwagent on {}: {kind} {state}: {message}", self.host)
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let body = json!({ "text": text, "host": self.host, "kind": kind, "state": state, "message": message, "time": Timestamp::now() });
        for queue in &self.queues {
            if queue.try_send(Job::Deliver(body.to_string())).is_err() {
                tracing::error!(
                    "an alert was not delivered: too many are waiting for their receiver"
                );
            }
        }
    }

    /// Waits until everything so far is delivered, but no longer than `patience`.
    pub fn flush(&self, patience: Duration) {
        let (done, marks) = mpsc::channel();
        let expected = self
            .queues
            .iter()
            .filter(|queue| queue.try_send(Job::Mark(done.clone())).is_ok())
            .count();
        let deadline = Instant::now() + patience;
        (0..expected)
            .try_for_each(|_| {
                marks.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            })
            .ok();
    }
}

fn worker(
    name: &'static str,
    deliver: impl Fn(&str) -> Result<(), String> + Send + 'static,
) -> SyncSender<Job> {
    let (queue, jobs) = mpsc::sync_channel(QUEUE);
    thread::spawn(move || {
        for job in jobs {
            match job {
                Job::Deliver(body) => deliver(&body)
                    .unwrap_or_else(|error| tracing::error!("the alert {name} failed: {error}")),
                Job::Mark(done) => done.send(()).unwrap_or_default(),
            }
        }
    });
    queue
}

fn post(url: &str, body: &str) -> Result<(), String> {
    let attempt = || {
        super::http::client(ATTEMPT_TIMEOUT)
            .post(url)
            .content_type("application/json")
            .send(body)
            .map(drop)
    };
    let retried = RETRIES.iter().fold(attempt(), |result, pause| {
        result.or_else(|_| {
            thread::sleep(Duration::from_millis(*pause));
            attempt()
        })
    });
    // A webhook's URL is its secret.
    retried.map_err(|error| error.to_string().replace(url, "the URL"))
}

fn run(argv: &[String], body: &str) -> Result<(), String> {
    let [program, arguments @ ..] = argv else { return Ok(()) };
    let output = process::run(
        Command::new(program).args(arguments),
        Some(format!("{body}\n").as_bytes()),
        ATTEMPT_TIMEOUT,
    );
    match output.map_err(|error| format!("{program}: {error}"))?.status {
        status if status.success() => Ok(()),
        status => Err(format!("{program}: {status}")),
    }
}
