//! Which alerts go to the receivers, and when. The log and `status` get every one at once.

use std::time::Duration;

use jiff::Timestamp;

use super::Alerts;
use super::records::{Alert, AlertKind, Unsent};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    pub kinds: Vec<AlertKind>,
    /// How long an alert that can wait must have lasted before it is sent.
    pub after: Duration,
}

/// Alerts that start (`true`) or end.
pub struct Routed {
    pub to_log: Vec<(Alert, bool)>,
    pub to_send: Vec<(Alert, bool)>,
}

impl Default for Routing {
    fn default() -> Self {
        Self { kinds: AlertKind::ALL.into(), after: Duration::ZERO }
    }
}

impl Routing {
    /// Brings `active` up to date with what a pass has `found`.
    pub fn route(&self, found: &Alerts, active: &mut Vec<Alert>, now: Timestamp) -> Routed {
        let before = active.clone();
        let to_log = found.update(active);
        let is_known = |alert: &Alert| alert.unsent.as_ref().is_none_or(|it| it.replaces.is_some());
        let ended = to_log.iter().filter(|(alert, is_firing)| !is_firing && is_known(alert));
        let mut to_send = Vec::from_iter(ended.cloned());

        for alert in active {
            alert.unsent = unsent(alert, before.iter().find(|old| old.is_like(alert)), now);
            // A pass that has not looked for an alert's cause cannot say that it has lasted.
            let lasts = found.raised.iter().any(|raised| raised.is_like(alert));
            if lasts && self.is_due(alert, now) {
                alert.unsent = None;
                to_send.push((alert.clone(), true));
            }
        }
        Routed { to_log, to_send }
    }

    fn is_due(&self, alert: &Alert, now: Timestamp) -> bool {
        let Some(Unsent { since, .. }) = alert.unsent else { return false };
        let has_waited = now.duration_since(since).unsigned_abs() >= self.after;
        self.kinds.contains(&alert.kind) && (has_waited || !can_wait(alert))
    }
}

/// What the receivers have yet to hear of `alert`, which was `old` before this pass.
fn unsent(alert: &Alert, old: Option<&Alert>, now: Timestamp) -> Option<Unsent> {
    let subject = |alert: &Alert| alert.subject.clone().unwrap_or_default();
    let unsent = match old {
        None => Unsent { since: now, replaces: None },
        Some(old) => old
            .unsent
            .clone()
            .unwrap_or_else(|| Unsent { since: now, replaces: Some(subject(old)) }),
    };
    // After the clock is set back, the wait starts again rather than last until it catches up.
    let unsent = Unsent { since: unsent.since.min(now), ..unsent };
    (unsent.replaces != Some(subject(alert))).then_some(unsent)
}

/// An alert about a moment would be over before it was due, and so would never be sent.
fn can_wait(alert: &Alert) -> bool {
    use AlertKind::*;
    alert.until.is_none()
        && match alert.kind {
            ApprovalPending | ApprovalRejected | Drift | SourceError | Expiring => true,
            Held => alert.subject.as_deref() != Some(Alert::DISABLED),
            PinBlocked | ApplyFailed | ConntrackFull | PruneThreshold | RuleCountDrop => false,
        }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Runner;
    use crate::plan::records::State;

    /// A host that delays alerts for 100 seconds.
    struct Host(Routing, Vec<Alert>);

    impl Host {
        fn new() -> Self {
            Self(Routing { after: Duration::from_secs(100), ..Routing::default() }, Vec::new())
        }

        /// What is sent by a pass that has looked for everything, and found what is `raised`.
        fn pass(&mut self, second: i64, raised: &[Alert]) -> Vec<bool> {
            self.look(second, raised, true)
        }

        fn look(&mut self, second: i64, raised: &[Alert], is_thorough: bool) -> Vec<bool> {
            let now = Timestamp::from_second(second).unwrap();
            let mut found = Alerts::new(now, Runner::Command, 0);
            found.raised.extend_from_slice(raised);
            found.check(&State { alerts: self.1.clone(), ..State::default() }, |_| is_thorough);
            let sent = self.0.route(&found, &mut self.1, now).to_send;
            sent.into_iter().map(|(_, is_firing)| is_firing).collect()
        }
    }

    const QUIET: [bool; 0] = [];

    fn pending(plan: &str) -> [Alert; 1] {
        [Alert::new(AlertKind::ApprovalPending, "waits").about(plan)]
    }

    #[test]
    fn an_alert_that_ends_in_time_is_never_sent() {
        let mut host = Host::new();
        assert_eq!(host.pass(0, &pending("a")), QUIET);
        assert_eq!(host.pass(99, &pending("a")), QUIET);
        assert_eq!(host.pass(500, &[]), QUIET);
        assert_eq!(host.pass(501, &pending("a")), QUIET);
    }

    #[test]
    fn one_that_lasts_is_sent_once_whatever_its_subjects_were_and_then_resolved() {
        let mut host = Host::new();
        assert_eq!(host.pass(0, &pending("a")), QUIET);
        assert_eq!(host.pass(100, &pending("b")), [true]);
        assert_eq!(host.pass(300, &pending("b")), QUIET);
        assert_eq!(host.pass(301, &[]), [false]);
    }

    #[test]
    fn a_new_subject_of_a_sent_alert_waits_too() {
        let mut host = Host::new();
        host.pass(0, &pending("a"));
        assert_eq!(host.pass(100, &pending("a")), [true]);
        for (second, plan) in [(200, "b"), (210, "a"), (900, "a"), (901, "c")] {
            assert_eq!(host.pass(second, &pending(plan)), QUIET);
        }
        assert_eq!(host.pass(1001, &pending("c")), [true]);
        assert_eq!(host.pass(1002, &pending("d")), QUIET);
        assert_eq!(host.pass(1003, &[]), [false]);
    }

    #[test]
    fn only_a_pass_that_finds_the_cause_again_sends_it() {
        let mut host = Host::new();
        host.pass(0, &pending("a"));
        assert_eq!(host.look(200, &[], false), QUIET);
        assert_eq!(host.pass(201, &pending("a")), [true]);
    }

    #[test]
    fn a_clock_that_is_set_back_delays_it_by_one_wait_at_most() {
        let mut host = Host::new();
        host.pass(9000, &pending("a"));
        assert_eq!(host.pass(0, &pending("a")), QUIET);
        assert_eq!(host.pass(100, &pending("a")), [true]);
    }

    #[test]
    fn what_is_urgent_or_about_a_moment_does_not_wait() {
        for alert in [
            Alert::new(AlertKind::PinBlocked, "ssh"),
            Alert::new(AlertKind::Held, "off").about(Alert::DISABLED),
            Alert { until: Some(Timestamp::UNIX_EPOCH), ..Alert::new(AlertKind::Drift, "flushed") },
        ] {
            let mut host = Host::new();
            assert_eq!([host.pass(0, &[alert]), host.pass(1, &[])], [[true], [false]]);
        }
    }

    #[test]
    fn a_kind_is_sent_only_once_it_is_chosen() {
        let (mut host, blocked) = (Host::new(), [Alert::new(AlertKind::PinBlocked, "ssh")]);
        host.0.kinds = vec![AlertKind::Drift];
        assert_eq!(
            [host.pass(0, &blocked), host.pass(200, &[]), host.pass(201, &blocked)],
            [QUIET; 3]
        );
        host.0.kinds.push(AlertKind::PinBlocked);
        assert_eq!(host.pass(202, &blocked), [true]);
    }
}
