//! Whether connections to the pins get through every table on the host.

use std::collections::BTreeMap;

use super::report::PinReport;
use super::session::Session;
use crate::plan::pins::{self, Tally};
use crate::policy::Pin;
use crate::ruleset::UNANSWERED_SECONDS;
use crate::store::{Alert, AlertKind, PinCount};
use crate::traffic::words::{listing, numbers};

impl Session<'_> {
    /// Compares each pin's counters with those of the last look.
    pub fn watch_pins(&mut self) {
        let mut counts = BTreeMap::new();
        for tally in pins::tallies(&self.observed.live) {
            let before =
                self.state.pins.get(&tally.name).cloned().filter(|before| {
                    before.arrived <= tally.arrived && before.passed <= tally.passed
                });
            let before = before.unwrap_or_default();
            let blocked = match (tally.arrived > before.arrived, tally.passed > before.passed) {
                (_, true) => None,
                (true, false) => self.obstruction(&tally, &before),
                (false, false) => before.blocked.clone(),
            };
            let time = if (tally.arrived, tally.passed) == (before.arrived, before.passed) {
                before.time
            } else {
                self.now
            };
            let count = PinCount { arrived: tally.arrived, passed: tally.passed, time, blocked };

            let pins = self.agent.config.iter().flat_map(|config| &config.pins);
            let label = pins
                .filter(|pin| pin.name.as_str() == tally.name)
                .find_map(ports)
                .unwrap_or_else(|| tally.name.clone());
            if let Some(why) = &count.blocked {
                let message =
                    format!("no connection to pin {} ({label}) gets through: {why}", tally.name);
                self.alerts.push(Alert::new(AlertKind::PinBlocked, message).on(&tally.name));
            }
            let (arrived, passed, blocked) = (count.arrived, count.passed, count.blocked.is_some());
            self.report.pins.push(PinReport {
                name: tally.name.clone(),
                label,
                arrived,
                passed,
                blocked,
            });
            counts.insert(tally.name, count);
        }
        self.state.pins = counts;
        let first_port = |pin: &PinReport| pin.label.split([',', '-']).next()?.parse::<u16>().ok();
        self.report.pins.sort_by_key(first_port);
    }

    /// What stops every connection, given that some arrived since `before` and none passed.
    fn obstruction(&mut self, tally: &Tally, before: &PinCount) -> Option<String> {
        let window = self.now.duration_since(before.time).unsigned_abs().as_secs() + 1;
        let recent: Vec<_> = tally
            .unanswered
            .iter()
            .filter(|(_, age)| *age <= window)
            .map(|(sender, _)| *sender)
            .collect();
        if recent.is_empty() && window < UNANSWERED_SECONDS && !tally.is_full {
            // The two counters are read a moment apart, and a packet passed in between.
            return before.blocked.clone();
        }
        let others = self.agent.kernel.read_others().unwrap_or_default();
        let obstacles = pins::obstacles(&self.observed.live, &others, &tally.name, &recent);
        if !recent.is_empty() && obstacles.banned == recent.len() {
            return before.blocked.clone();
        }
        Some(match obstacles.tables.is_empty() {
            true => "something outside nftables drops them, such as iptables-legacy".into(),
            false => format!("they are dropped in {}", listing(obstacles.tables.into_iter())),
        })
    }
}

fn ports(pin: &Pin) -> Option<String> {
    let ports: Vec<_> =
        pin.matches.services.iter().flat_map(|service| service.ports.iter().copied()).collect();
    (!ports.is_empty()).then(|| numbers(&crate::traffic::Span::merged(ports)))
}
