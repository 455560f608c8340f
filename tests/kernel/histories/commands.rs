//! What people do with fwagent.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use super::checks::is_pinned;
use super::intent::{Circumstances, PEERS, PORTS, pick};
use super::{History, Model};
use crate::harness::*;

impl History<'_> {
    pub fn approve_one_item(&mut self) {
        if let Some(item) = self.pick_item(&self.host.plan()) {
            let (before, cut) =
                (Model::read(self.host), pick(&mut self.rng, &["", "--cut-connections"]));
            let approve = format!("approve --item {item} --max-removals 1000 {cut}");
            self.check_g12(Some(&item), |host| drop(host.fwagent(&approve).exits(0)));
            self.check_g3_and_g4(&before, &Model::read(self.host));
        }
    }

    /// Picks by id, because a report orders its items by recent use, which no seed determines.
    fn pick_item(&mut self, report: &Report) -> Option<String> {
        self.rng.choice(BTreeSet::from_iter(report.items().iter().map(|item| item.id.clone())))
    }

    pub fn approve_everything(&mut self) {
        let report = self.host.plan();
        if report.staged.is_some() {
            self.check_g12(None, |host| host.approve(&report));
        }
        self.host.assert_untouched(|| self.host.sync().settled());
        let model = Model::read(self.host);
        for each in [Circumstances::default()].into_iter().chain(Circumstances::OTHERS) {
            let model = model.under(each);
            self.check(&format!("the source is live under {each:?}"), |packet| {
                model.allows(packet)
                    == (self.intent.allows_under(each, packet) || is_pinned(packet))
            });
        }
    }

    pub fn commit_and_roll_back(&mut self) {
        let (before, applies) = (Model::read(self.host), self.count_applies());
        self.commit();
        self.sync();
        let (applied, has_applied) = (Model::read(self.host), self.count_applies() > applies);
        let rollback = self.host.fwagent("rollback").exits(0).stdout;

        let after = Model::read(self.host);
        self.check("G4", |packet| after.allows(packet) || !is_pinned(packet));
        if has_applied {
            self.check("the commit is undone", |packet| {
                after.allows(packet) == before.allows(packet)
            });
            if self.rng.bool() {
                self.host.paste(&rollback, "Undo this").exits(0);
                self.check_same_verdicts("G13: the rollback is undone", &applied);
            }
        }
        let held = Model::read(self.host);
        if self.host.sync().held {
            self.check_same_verdicts("a held host stays as it is", &held);
        }
        self.host.fwagent("resume").exits(0);
        self.check_unattended(&held);
    }

    fn count_applies(&self) -> usize {
        let log: Vec<serde_json::Value> = self.host.fwagent("log --json").json();
        log.iter().filter(|entry| entry["event"] == "apply").count()
    }

    pub fn hold_and_resume(&mut self) {
        let before = Model::read(self.host);
        self.host.fwagent("hold").exits(0);
        self.commit();
        self.update_the_feed();
        let report = self.host.assert_untouched(|| self.host.sync());
        if let Some(plan) = report.staged.and_then(|staged| staged.plan) {
            self.refused(&format!("approve {plan} --max-removals 1000"));
        }
        self.host.fwagent("resume").exits(0);
        self.check_unattended(&before);
    }

    pub fn disable_and_come_back(&mut self) {
        let before = Model::read(self.host);
        self.host.fwagent("disable").exits(0);
        self.commit();
        self.host.assert_untouched(|| self.host.sync());
        self.refused("allow --port 80");
        let disabled = Model::read(self.host);
        self.check("nothing is filtered", |packet| disabled.allows(packet));

        if self.rng.bool() {
            self.host.paste(&self.host.fwagent("status").stdout, "Undo it").exits(0);
            self.check_same_verdicts("G13: `disable` is undone", &before);
        }
        self.host.fwagent("resume").exits(0);
        self.check_unattended(&before);
    }

    /// The approval is confirmed or runs out, perhaps with a `disable` in between.
    pub fn approve_on_probation(&mut self) {
        self.commit();
        let Some(item) = self.pick_item(&self.sync()) else { return };
        let (before, daemon) = (Model::read(self.host), self.host.start_daemon());
        let is_confirmed = self.rng.bool();
        let within = if is_confirmed { "1h" } else { "1s" };
        let approve =
            format!("approve --item {item} --max-removals 1000 --confirm-within {within}");
        let approved = self.host.fwagent(&approve);
        // On a busy machine, the second is over before the command has its answer.
        let is_undone = !is_confirmed && approved.output().contains("not confirmed in time");
        approved.exits(if is_undone { 1 } else { 0 });
        if self.rng.bool() {
            self.host.fwagent("disable").exits(0);
            self.host.fwagent(pick(&mut self.rng, &["rollback", "resume"]));
        }
        if is_confirmed {
            self.host.paste(&self.host.fwagent("status").stdout, "undoes itself").exits(0);
            self.check_g3_and_g4(&before, &Model::read(self.host));
        } else {
            let status = || self.host.fwagent("status --json").json::<Report>();
            eventually("the deadline is met", || status().confirm_by.is_none());
            self.check_same_verdicts("the unconfirmed change is undone", &before);
        }
        daemon.stop(Signal::SIGTERM);
        self.host.fwagent("resume").exits(0);
    }

    /// Half of them are undone at once, with the command that is offered for that.
    pub fn add_an_emergency_rule(&mut self) {
        let rng = &mut self.rng;
        let (Address { v4, v6, .. }, port) = (pick(rng, &PEERS), pick(rng, &PORTS));
        let direction = pick(rng, &["inbound", "inbound,published", "forward"]);
        let command = match rng.u8(..3) {
            0 => format!("allow --port {port}"),
            1 => format!("block --port {port}"),
            _ => "block".into(),
        };
        let before = self.host.lasting();
        let printed = self
            .host
            .fwagent(&format!("{command} --direction {direction} --from {v4},{v6}"))
            .exits(0)
            .stdout;
        if self.rng.bool() && !printed.contains("there already") {
            let offer = if self.rng.bool() { printed } else { self.host.fwagent("status").stdout };
            self.host.paste(&offer, "Undo it").exits(0);
            assert_eq!(self.host.lasting(), before, "G13: the undo does no more and no less");
        }
    }

    pub fn fail_at_something(&mut self) {
        let commands = [
            "approve 0000000000000000",
            "approve --item 0000000000000000",
            "rollback --to 99999",
            "revoke 0000000000000000",
            "confirm",
            "block --port 0",
            "sync --require-commit 0000000000000000000000000000000000000000",
        ];
        let command = pick(&mut self.rng, &commands);
        self.refused(command);
    }

    fn refused(&self, command: &str) {
        let run = self.host.truthfully(|| self.host.fwagent(command));
        run.exits(1).says("Nothing was changed");
    }
}
