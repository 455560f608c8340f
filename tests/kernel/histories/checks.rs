//! The guarantees, as statements about the packets of a history.

use super::intent::Circumstances;
use super::model::{hook_of, peer_of};
use super::{History, Model};
use crate::harness::*;

pub fn is_pinned(packet: Flow) -> bool {
    [HOST, HOST_ON_LAN].contains(&packet.to)
        && packet.protocol == Protocol::Tcp
        && [22, 8080].contains(&packet.port)
}

impl History<'_> {
    pub fn check_unattended(&self, before: &Model) {
        let after = Model::read(self.host);
        // The feed may take in and let go of anyone, but not take in the host's neighbour.
        let follows_the_feed = |packet| {
            let (was, is) = (before.feed_lists(packet), after.feed_lists(packet));
            was.is_some()
                && is.is_some()
                && was != is
                && (peer_of(packet) != CLIENT || is == Some(false))
        };
        // A new member may widen an exception, which removes nothing, and the rule may then give way
        // to a version that does all that is left of it. G2 checks that no traffic is cut.
        let (rules_only, members_only) = (after.with_sets_of(before), before.with_sets_of(&after));
        self.check("G1", |packet| {
            (&after.opinions(packet) | &rules_only.opinions(packet))
                .is_superset(&(&before.opinions(packet) & &members_only.opinions(packet)))
        });
        for (set, member) in before.members() {
            assert!(!after.lost_member(&set, member), "G1: {set} lost {member:x}");
        }
        assert!(after.hand_chains().is_superset(&before.hand_chains()), "G1: a chain is gone");
        self.check("G2", |packet| {
            after.allows(packet) || !before.allows(packet) || follows_the_feed(packet)
        });
        let [was, is] = [before, &after].map(Model::for_invalid_packets);
        self.check_invalid("G2", |packet| {
            is.allows(packet) || !was.allows(packet) || follows_the_feed(packet)
        });
        for other in Circumstances::OTHERS {
            let [was, is] = [before, &after].map(|model| model.under(other));
            self.check(&format!("G2 under {other:?}"), |packet| {
                is.allows(packet) || !was.allows(packet) || follows_the_feed(packet)
            });
        }
        let steady = Vec::from_iter(
            self.packets
                .iter()
                .copied()
                .filter(|packet| !follows_the_feed(*packet) && !is_pinned(*packet)),
        );
        check_shared_limits(before, &after, &steady);
        self.check_g3_and_g4(before, &after);
    }

    pub fn check_same_verdicts(&self, promise: &str, expected: &Model) {
        let actual = Model::read(self.host);
        self.check(promise, |packet| actual.allows(packet) == expected.allows(packet));
    }

    pub fn check_g3_and_g4(&self, before: &Model, after: &Model) {
        self.check("G3", |packet| {
            !after.allows(packet)
                || before.allows(packet)
                || self.intent.allows(packet)
                || is_pinned(packet)
        });
        let [was, is] = [before, after].map(Model::for_invalid_packets);
        self.check_invalid("G3", |packet| {
            !is.allows(packet) || was.allows(packet) || self.intent.allows_invalid(packet)
        });
        for other in Circumstances::OTHERS {
            let [was, is] = [before, after].map(|model| model.under(other));
            self.check(&format!("G3 under {other:?}"), |packet| {
                !is.allows(packet)
                    || was.allows(packet)
                    || self.intent.allows_under(other, packet)
                    || is_pinned(packet)
            });
        }
        self.check("G4", |packet| after.allows(packet) || !is_pinned(packet));
    }

    pub fn check(&self, promise: &str, holds: impl Fn(Flow) -> bool) {
        let broken = Vec::from_iter(self.packets.iter().filter(|packet| !holds(**packet)));
        assert!(
            broken.is_empty(),
            "{promise} fails for {broken:#?}\n{}",
            self.host.list("table inet fwagent")
        );
    }

    /// Leaves out pins, and published flows, whose invalid packets get no DNAT.
    fn check_invalid(&self, promise: &str, holds: impl Fn(Flow) -> bool) {
        self.check(&format!("{promise} for invalid packets"), |packet| {
            is_pinned(packet) || hook_of(packet) == "published" || holds(packet)
        });
    }

    pub fn compare_with_real_packets(&self) {
        let model = Model::read(self.host);
        let (open, closed): (Vec<_>, Vec<_>) =
            self.packets.iter().partition(|packet| model.allows(**packet));
        self.host.assert_open(&open);
        self.host.assert_closed(&closed);
    }
}

/// G2 for limits: whoever depends on a shared one has no more rivals for it than before.
fn check_shared_limits(before: &Model, after: &Model, packets: &[Flow]) {
    let (old, new) = (before.limits(packets), after.limits(packets));
    let (was_crowded, is_crowded) = (before.crowded(), after.crowded());
    for packet in
        packets.iter().filter(|packet| before.allows(**packet) && !is_crowded.allows(**packet))
    {
        assert!(!was_crowded.allows(*packet), "G2: {packet:?} has come under a shared limit");
        let [mut old, new] =
            [&old, &new].map(|limits| limits.iter().filter(|users| users.contains(packet)));
        let keeps_one = old.any(|old| new.clone().any(|new| new.is_subset(old)));
        assert!(keeps_one, "G2: {packet:?} shares its limit with more senders");
    }
}
