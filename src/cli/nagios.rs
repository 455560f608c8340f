//! `status --nagios`: one line and an exit code, by the monitoring plugins' convention.

use std::ffi::OsString;

use super::output::{Exit, Output};
use super::status::Freshness;
use crate::agent::Report;
use crate::plan::records::{Alert, AlertKind, Hold};

/// NRPE 2 passes on 1,024 bytes, and the performance data must fit behind the text.
const LONGEST_TEXT: usize = 800;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Ok = 0,
    Warning = 1,
    Critical = 2,
    Unknown = 3,
}

pub fn check(report: &Report, freshness: &Freshness) -> Output {
    if let Some(error) = &report.error {
        return line(State::Unknown, error, "");
    }
    let mut findings = findings(report, freshness);
    findings.sort_by_key(|(state, _)| std::cmp::Reverse(*state));
    let worst = findings.first().map_or(State::Ok, |(state, _)| *state);
    let text = Vec::from_iter(findings.into_iter().map(|(_, text)| text)).join("; ");
    let data = format!(
        " | sync_age={};;{};0 staged={};;;0 drift={};;;0 rules={};;;0 held={};;;0;1 daemon={};;;0;1",
        freshness.age.map_or("U".into(), |age| format!("{age}s")),
        freshness.max_age.as_secs(),
        report.staged.as_ref().map_or(0, |staged| staged.items.len()),
        report.drift,
        report.rules.values().sum::<usize>(),
        u8::from(report.held),
        u8::from(freshness.daemon_running),
    );
    line(worst, &text, &data)
}

/// The answer to a usage `error`, if a monitor is asking. It would take clap's exit code for CRITICAL.
pub fn misused(arguments: &[OsString], error: &clap::Error) -> Option<Output> {
    let is_asked = error.use_stderr() && arguments.iter().any(|argument| argument == "--nagios");
    let text = error.to_string();
    let problem = text.split("\n\n").next()?.trim_start_matches("error: ");
    is_asked.then(|| line(State::Unknown, problem, ""))
}

fn findings(report: &Report, freshness: &Freshness) -> Vec<(State, String)> {
    let mut findings = vec![match freshness.stale {
        true => (State::Critical, freshness.staleness()),
        false => (State::Ok, freshness.sync_in_words()),
    }];
    // Every host has a pin, and the report has those that the kernel holds.
    if report.pins.is_empty() && !report.hold.as_ref().is_some_and(Hold::is_disabled) {
        findings.push((State::Critical, "the rules are not loaded".into()));
    }
    // An alert about a moment is over, and plain `status` does not count it either.
    let lasting = report.alerts.iter().filter(|alert| alert.until.is_none());
    findings.extend(
        lasting.map(|alert| (gravity(alert, report), format!("{}: {}", alert.kind, alert.message))),
    );
    let unconfirmed = |time| format!("a change undoes itself at {time:.0} unless it is confirmed");
    findings.extend(report.confirm_by.map(|time| (State::Warning, unconfirmed(time))));
    if report.needs_a_person() && findings.iter().all(|(state, _)| *state == State::Ok) {
        findings.push((State::Warning, "a person is needed; see `fwagent status`".into()));
    }
    findings.push((State::Ok, freshness.daemon_in_words().into()));
    findings
}

/// CRITICAL is for a host that is unprotected, unreachable, or unable to change its rules.
fn gravity(alert: &Alert, report: &Report) -> State {
    use AlertKind::*;
    match alert.kind {
        PinBlocked | ApplyFailed | ConntrackFull => State::Critical,
        Held if report.hold.as_ref().is_some_and(Hold::is_disabled) => State::Critical,
        Drift if alert.is_of_a_lost_table() => State::Critical,
        Held | Drift | ApprovalPending | ApprovalRejected | PruneThreshold | RuleCountDrop
        | SourceError | Expiring => State::Warning,
    }
}

fn line(state: State, text: &str, data: &str) -> Output {
    let word = ["OK", "WARNING", "CRITICAL", "UNKNOWN"][state as usize];
    // A bar would start the performance data, and a second line would be dropped.
    let words = text.split(|c: char| c.is_whitespace() || c.is_control() || c == '|');
    let mut text = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
    if text.len() > LONGEST_TEXT {
        text.truncate((0..=LONGEST_TEXT).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0));
        text += "... (see `fwagent status`)";
    }
    let json = format!("FWAGENT {word} - {text}{data}");
    Output { text: format!("{json}\n"), json, exit: Exit::Plugin(state as u8), ..Output::default() }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;

    use super::*;
    use crate::agent::report::PinReport;

    fn check_with(alerts: Vec<Alert>) -> Output {
        let now = Timestamp::UNIX_EPOCH;
        let freshness = Freshness::new(Some(now), now, Duration::from_secs(900), true);
        let (name, label) = Default::default();
        let pins = vec![PinReport { name, label, arrived: 0, passed: 0, blocked: false }];
        check(&Report { alerts, pins, ..Report::default() }, &freshness)
    }

    #[test]
    fn the_gravest_finding_comes_first_and_decides() {
        let alerts = [AlertKind::SourceError, AlertKind::PinBlocked].map(|it| Alert::new(it, "x"));
        let output = check_with(alerts.into());
        assert!(output.text.starts_with("FWAGENT CRITICAL - pin-blocked: x; source-error: x; "));
        assert!(output.exit == Exit::Plugin(2));
    }

    #[test]
    fn no_message_spoils_the_line_or_its_performance_data() {
        let message = "a | b=1\nc\u{1b}[0m ".to_owned() + &"é".repeat(5000);
        let text = check_with(vec![Alert::new(AlertKind::SourceError, message)]).text;
        assert_eq!(text.matches(['|', '\n', '\u{1b}']).collect::<String>(), "|\n");
        assert!(text.len() <= 1024 && text.contains("| sync_age=0s;;900;0 "), "{text}");
    }
}
