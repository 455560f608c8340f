//! The networks that an update of a feed may not newly cover.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};

use super::Draft;
use crate::plan::{Desired, Feeds};
use crate::policy::SetName;

/// An address is missing for a while at each boot and whenever a link is down, and an update must
/// not slip in then.
const REMEMBERED: SignedDuration = SignedDuration::from_hours(7 * 24);

/// `desired` with the host's `feeds`, guarded by the networks that it is on or lately was.
pub(super) fn with_feeds(
    draft: &mut Draft<'_>,
    feeds: &[SetName],
    desired: Arc<Desired>,
) -> Arc<Desired> {
    let known = &mut draft.state.networks;
    if feeds.is_empty() {
        known.clear();
        return desired;
    }
    remember(known, draft.observed.networks.iter().copied(), draft.observed.now);
    let near = known.keys().filter_map(|network| network.parse().ok());
    Arc::new(Arc::unwrap_or_clone(desired).with_feeds(Feeds::new(feeds, near)))
}

fn remember(
    known: &mut BTreeMap<String, Option<Timestamp>>,
    connected: impl Iterator<Item = IpNet>,
    now: Timestamp,
) {
    known.retain(|_, left| now.duration_since(*left.get_or_insert(now)) < REMEMBERED);
    known.extend(connected.map(|network| (network.trunc().to_string(), None)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_counts_for_a_week_after_it_is_first_missed() {
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let mut known = BTreeMap::new();
        remember(&mut known, ["192.0.2.1/24".parse().unwrap()].into_iter(), day(0));
        for today in [30, 36] {
            remember(&mut known, std::iter::empty(), day(today));
            assert_eq!(Vec::from_iter(known.keys()), ["192.0.2.0/24"]);
        }
        remember(&mut known, std::iter::empty(), day(37));
        assert!(known.is_empty());
    }
}
