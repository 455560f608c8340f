//! Noticing that the clock was set, by comparing it with the time since boot.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::State;

/// The two clocks are read a moment apart, and on a busy host that moment can be long.
const SMALLEST_JUMP: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    /// When the host booted. It is worked out from the clock, so it moves when the clock is set.
    pub time: Timestamp,
}

impl State {
    /// Leaves each timer the time that it had left, and says how far the clock has jumped.
    pub fn follow_clock(&mut self, boot: Boot, now: Timestamp) -> Option<SignedDuration> {
        let Some(known) = self.boot.as_ref().filter(|known| known.id == boot.id) else {
            // If the clock went back over a reboot, nobody knows what time is left.
            let changed = self.last_change.as_ref().map(|change| change.time);
            if changed.is_some_and(|changed| now < changed) {
                self.timers().for_each(|due| *due = now);
            }
            self.boot = Some(boot);
            return None;
        };
        let jump = boot.time.duration_since(known.time);
        (jump.abs() >= SMALLEST_JUMP).then(|| {
            self.timers().for_each(|due| *due = due.checked_add(jump).unwrap_or(*due));
            self.boot = Some(boot);
            jump
        })
    }

    fn timers(&mut self) -> impl Iterator<Item = &mut Timestamp> {
        let deadline = self.probation.as_mut().and_then(|probation| probation.confirm_by.as_mut());
        self.alerts.iter_mut().filter_map(|alert| alert.until.as_mut()).chain(deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::records::{Event, LastChange, Probation};

    /// A host booted at 1,000 and changed at 2,000 must confirm by 2,060. What is it after `id` at `booted`?
    fn deadline_after(id: &str, booted: i64) -> i64 {
        let at = |second| Timestamp::from_second(second).unwrap();
        let (event, (by, message, snapshot, probes)) = (Event::Apply, Default::default());
        let mut state = State {
            boot: Some(Boot { id: "first".into(), time: at(1000) }),
            last_change: Some(LastChange {
                time: at(2000),
                event,
                by,
                message,
                snapshot: None,
                items: Vec::new(),
            }),
            probation: Some(Probation { snapshot, probes, confirm_by: Some(at(2060)) }),
            ..State::default()
        };
        state.follow_clock(Boot { id: id.into(), time: at(booted) }, at(booted + 5));
        state.probation.unwrap().confirm_by.unwrap().as_second()
    }

    #[test]
    fn a_deadline_moves_with_the_clock_but_not_with_jitter() {
        assert_eq!(
            [100, 1001, 5000].map(|booted| deadline_after("first", booted)),
            [1160, 2060, 6060]
        );
    }

    #[test]
    fn a_deadline_outlasts_a_reboot_unless_the_clock_went_back() {
        assert_eq!([2010, 50].map(|booted| deadline_after("second", booted)), [2060, 55]);
    }
}
