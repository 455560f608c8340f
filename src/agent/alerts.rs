//! Which alerts start, which go on, and which end.

use jiff::Timestamp;

use crate::store::{Alert, AlertKind, Hold, HoldKind};

const UNDO: &str = "undo";

/// Brings `active` up to date, and gives each alert that started (`true`) or ended.
pub fn update(
    active: &mut Vec<Alert>,
    raised: &[Alert],
    now: Timestamp,
    was_checked: impl Fn(&Alert) -> bool,
) -> Vec<(Alert, bool)> {
    let same = |a: &Alert, b: &Alert| (a.kind, &a.topic) == (b.kind, &b.topic);
    let is_over = |alert: &mut Alert| {
        !raised.iter().any(|new| same(new, alert))
            && alert.until.map_or_else(|| was_checked(alert), |until| until < now)
    };
    let mut changes: Vec<_> = active.extract_if(.., is_over).map(|alert| (alert, false)).collect();
    for alert in raised {
        match active.iter_mut().find(|old| same(old, alert)) {
            Some(old) if old.subject == alert.subject => *old = alert.clone(),
            Some(old) => {
                *old = alert.clone();
                changes.push((alert.clone(), true));
            }
            None => {
                active.push(alert.clone());
                changes.push((alert.clone(), true));
            }
        }
    }
    changes
}

pub fn for_hold(hold: &Hold) -> Vec<Alert> {
    let state = if hold.kind == HoldKind::Disabled { "disabled" } else { "held" };
    let held = Alert::new(AlertKind::Held, format!("{state} by {}: {}", hold.by, hold.reason))
        .about(state);
    let failed = (hold.kind == HoldKind::Undo)
        .then(|| Alert::new(AlertKind::ApplyFailed, &hold.reason).on(UNDO));
    failed.into_iter().chain([held]).collect()
}

pub fn is_for_hold(alert: &Alert) -> bool {
    alert.kind == AlertKind::Held || (alert.kind == AlertKind::ApplyFailed && alert.topic == UNDO)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firing(changes: Vec<(Alert, bool)>) -> Vec<bool> {
        changes.into_iter().map(|(_, firing)| firing).collect()
    }

    #[test]
    fn an_alert_is_sent_when_it_starts_changes_subject_and_ends() {
        let (mut active, now) = (Vec::new(), Timestamp::UNIX_EPOCH);
        let pending = |plan| [Alert::new(AlertKind::ApprovalPending, "waits").about(plan)];
        assert_eq!(firing(update(&mut active, &pending("a"), now, |_| true)), [true]);
        assert!(update(&mut active, &pending("a"), now, |_| true).is_empty());
        assert_eq!(firing(update(&mut active, &pending("b"), now, |_| true)), [true]);
        assert!(update(&mut active, &[], now, |_| false).is_empty());
        assert_eq!(firing(update(&mut active, &[], now, |_| true)), [false]);
    }

    #[test]
    fn an_alert_about_a_moment_ends_with_its_time() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut active =
            vec![Alert { until: Some(at(10)), ..Alert::new(AlertKind::Drift, "flushed") }];
        assert!(update(&mut active, &[], at(5), |_| true).is_empty());
        assert_eq!(firing(update(&mut active, &[], at(11), |_| false)), [false]);
    }
}
