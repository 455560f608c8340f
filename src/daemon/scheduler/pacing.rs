//! When to fetch, and how soon to answer an edit.

use std::time::Duration;

use super::Moment;

const LONGEST_FETCH_PAUSE: Duration = Duration::from_secs(900);
/// More repairs than this in a row, each soon after the last, mean that another tool is fighting us.
const TOLERATED_REPAIRS: u32 = 5;
const CALM: Duration = Duration::from_secs(2);
const LONGEST_REPAIR_PAUSE: Duration = Duration::from_secs(30);

/// The pause before the next fetch. Jitter keeps a fleet from calling all at once.
pub fn fetch_pause(interval: Duration, failures: u32, random: &mut fastrand::Rng) -> Duration {
    let backed_off =
        interval.saturating_mul(1 << failures.min(3)).min(LONGEST_FETCH_PAUSE.max(interval));
    backed_off.mul_f64(0.9 + 0.2 * random.f64())
}

/// Answers the first edit at once, and a stream of them ever more slowly.
#[derive(Default)]
pub struct Pacing {
    repairs: u32,
    not_before: Option<Moment>,
}

impl Pacing {
    /// When to look at an edit that is heard of `now`.
    pub fn next_look(&mut self, now: Moment) -> Moment {
        self.calm_down(now);
        self.not_before.map_or(now, |not_before| not_before.max(now))
    }

    pub fn looked(&mut self, now: Moment, took: Duration, repaired: bool) {
        self.repairs += u32::from(repaired);
        let pause = match self.repairs.checked_sub(TOLERATED_REPAIRS + 1).filter(|_| repaired) {
            Some(excess) => {
                (Duration::from_millis(500) * (1 << excess.min(8))).min(LONGEST_REPAIR_PAUSE)
            }
            // Leaves the processor to others at least half of the time.
            None => took,
        };
        self.not_before = Some(now + pause);
    }

    pub fn is_fighting(&self) -> bool {
        self.repairs > TOLERATED_REPAIRS
    }

    fn calm_down(&mut self, now: Moment) {
        if self.not_before.is_some_and(|not_before| now > not_before + CALM) {
            self.repairs = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_fetches_back_off_to_a_limit() {
        let (minute, random) = (Duration::from_secs(60), &mut fastrand::Rng::with_seed(1));
        assert!((54..=66).contains(&fetch_pause(minute, 0, random).as_secs()));
        assert!((216..=264).contains(&fetch_pause(minute, 2, random).as_secs()));
        assert!(fetch_pause(minute * 5, 40, random) <= LONGEST_FETCH_PAUSE.mul_f64(1.1));
    }

    #[test]
    fn a_fight_slows_repairs_and_calm_resets_them() {
        let (mut pacing, mut now) = (Pacing::default(), Moment::ZERO);
        let start = now;
        for _ in 0..12 {
            now = pacing.next_look(now);
            pacing.looked(now, Duration::from_millis(5), true);
        }
        assert!(pacing.is_fighting() && now - start > Duration::from_secs(30));
        let later = now + Duration::from_secs(60);
        assert_eq!(pacing.next_look(later), later);
        assert!(!pacing.is_fighting());
    }
}
