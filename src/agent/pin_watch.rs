//! Whether connections to the pins get through every table on the host.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::Agent;
use super::report::PinReport;
use crate::kernel::conntrack::Occupancy;
use crate::kernel::sockets;
use crate::plan::Host;
use crate::plan::pins::{self, Tally};
use crate::plan::records::{Alert, AlertKind, PinCount};
use crate::policy::Pin;
use crate::render::prose::numbers;
use crate::ruleset::{Ruleset, senders};
use crate::text::listing;

/// The percentage of conntrack's limit from which its table counts as full.
/// A full table makes room now and then, so a look may find it just short of its limit.
const FULL: u64 = 98;

/// What has kept some connections from a pin.
enum Obstruction {
    /// Their senders are banned, or they got through after all.
    None,
    /// Nothing that is there now would have.
    Unseen,
    Found(String),
}

impl Agent {
    /// Compares each pin's counters with those of the last look.
    pub(super) fn watch_pins(
        &mut self,
        host: &mut Host,
        conntrack: Option<Occupancy>,
        now: Timestamp,
    ) -> Vec<PinReport> {
        let (mut counts, mut reports) = (BTreeMap::new(), Vec::new());
        for tally in pins::tallies(&host.tables.live) {
            let before = host.state.pins.get(&tally.name).cloned().unwrap_or_default();
            // Restored counters are those of an earlier look, and nobody has tried the pin again.
            let is_restored = tally.arrived < before.arrived || tally.passed < before.passed;
            let mut count =
                PinCount { arrived: tally.arrived, passed: tally.passed, ..before.clone() };
            if count != before {
                count.time = now;
            }
            if is_restored || tally.passed > before.passed {
                (count.blocked, count.is_suspect) = (None, false);
            } else if tally.arrived > before.arrived {
                match self.obstruction(
                    &host.tables.live,
                    &tally,
                    now.duration_since(before.time),
                    conntrack,
                ) {
                    Obstruction::None => {}
                    // A ban that has been lifted since looks just the same, but only once.
                    Obstruction::Unseen if !before.is_suspect => count.is_suspect = true,
                    Obstruction::Unseen => {
                        count.blocked = Some("something outside nftables drops them".into())
                    }
                    Obstruction::Found(why) => count.blocked = Some(why),
                }
            }

            let pins = self.config.iter().flat_map(|config| &config.pins);
            let label = pins
                .filter(|pin| pin.name.as_str() == tally.name)
                .find_map(ports)
                .unwrap_or_else(|| tally.name.clone());
            if let Some(why) = &count.blocked {
                let message =
                    format!("no connection to pin {} ({label}) gets through: {why}", tally.name);
                host.alerts.raise(Alert::new(AlertKind::PinBlocked, message).on(&tally.name));
            }
            let (arrived, passed, blocked) = (count.arrived, count.passed, count.blocked.is_some());
            reports.push(PinReport { name: tally.name.clone(), label, arrived, passed, blocked });
            counts.insert(tally.name, count);
        }
        host.state.pins = counts;
        let first_port = |pin: &PinReport| pin.label.split([',', '-']).next()?.parse::<u16>().ok();
        reports.sort_by_key(first_port);
        reports
    }

    /// What stops every connection, given that some arrived in the last `window` and none passed.
    fn obstruction(
        &mut self,
        live: &Ruleset,
        tally: &Tally,
        window: SignedDuration,
        conntrack: Option<Occupancy>,
    ) -> Obstruction {
        let window = window.unsigned_abs().as_secs() + 1;
        let recent: Vec<_> = tally
            .unanswered
            .senders
            .iter()
            .filter(|(_, age)| *age <= window)
            .map(|(sender, _)| *sender)
            .collect();
        if recent.is_empty() && window < senders::SECONDS && !tally.unanswered.is_full {
            // The two counters are read a moment apart, and a packet passed in between.
            return Obstruction::None;
        }
        if conntrack.is_some_and(|table| table.is_at_least(FULL)) {
            return Obstruction::Found("the conntrack table is full".into());
        }
        let others = self.kernel.read_others().unwrap_or_default();
        let obstacles = pins::obstacles(live, &others, &tally.name, &recent);
        if !recent.is_empty() && obstacles.banned == recent.len() && !tally.unanswered.is_full {
            return Obstruction::None;
        }
        match (obstacles.tables.is_empty(), sockets::has_legacy_tables()) {
            (false, _) => Obstruction::Found(format!(
                "they are dropped in {}",
                listing(obstacles.tables.into_iter())
            )),
            (true, true) => Obstruction::Found(
                "something outside nftables drops them, such as iptables-legacy".into(),
            ),
            (true, false) => Obstruction::Unseen,
        }
    }
}

fn ports(pin: &Pin) -> Option<String> {
    let ports: Vec<_> =
        pin.matches.services.iter().flat_map(|service| service.ports.iter().copied()).collect();
    (!ports.is_empty()).then(|| numbers(&crate::traffic::Span::merged(ports)))
}
