//! Making the report of a pass, with the advice and the evidence that a person wants.

use std::collections::BTreeSet;
use std::time::Duration;

use super::evidence::{self, History};
use super::execute::Outcome;
use super::harvest::Harvest;
use super::report::{Effect, Report, StagedReport};
use super::{Agent, host_name};
use crate::kernel::routes;
use crate::plan::{Item, Observed, Request, Review, advice, nat_advice, pin_advice};
use crate::progress;

impl Agent {
    pub(super) fn report(
        &mut self,
        request: &Request,
        observed: &Observed,
        outcome: &Outcome,
        harvest: &Harvest,
        effects: &BTreeSet<Effect>,
    ) -> Report {
        let mut report = Report::new(host_name(self.config.as_deref().ok()), observed, outcome);
        let state = &outcome.host.state;
        match request {
            Request::Resume { dry_run } => {
                let note = match (effects.contains(&Effect::HoldEnded), *dry_run && report.held) {
                    (true, _) => "The hold has ended.",
                    (false, true) => "This would end the hold.",
                    (false, false) => "The host was not held.",
                };
                report.notes.insert(0, note.into());
            }
            Request::Rollback { dry_run: false, .. } if outcome.summary.changed => {
                let before = state.last_change.as_ref().and_then(|change| change.snapshot.as_ref());
                let undo = before.map(|id| self.setup.command(&format!("rollback --to {id}")));
                report.hints.extend(undo.map(|command| format!("Undo this:        {command}")));
            }
            _ => {}
        }
        if let Some(review) = &outcome.summary.review {
            self.advise(&mut report, request, review, observed, outcome, harvest);
        }
        report
    }

    fn advise(
        &mut self,
        report: &mut Report,
        request: &Request,
        review: &Review,
        observed: &Observed,
        Outcome { host, health, .. }: &Outcome,
        harvest: &Harvest,
    ) {
        let (plan, desired, cache) = match review {
            Review::Emergency { rule, matches, is_new } => {
                let others = self.kernel.read_others().unwrap_or_default();
                report.warnings.extend(rule.defeats(matches, &others));
                let keep = format!("Keep it:  {}", self.setup.adopt_command(&report.host));
                return match is_new {
                    true => report.hints.push(keep),
                    false => report.notes.push("That rule is there already.".into()),
                };
            }
            Review::Plan { plan, recalled, desired, cache, .. } => {
                let threshold = observed.settings.as_ref().map_or(0, |it| it.alert_threshold);
                let since = |item: &Item| host.state.staged.get(&item.id).map(|it| it.since);
                let waiting = recalled.as_ref().unwrap_or(&plan.staged);
                report.staged = StagedReport::of(waiting, threshold, since);
                report.can_approve = desired.has_policy();
                (plan, desired, cache)
            }
        };
        if !request.has_a_reader() {
            return;
        }
        let (others, warnings) =
            (self.kernel.read_others().unwrap_or_default(), &mut report.warnings);
        warnings.extend(advice::voided(&plan.next, &others));
        warnings.extend(advice::bypassing(&plan.next, &others));
        warnings.extend(nat_advice::overtaken(&plan.next, &others));
        warnings.extend(nat_advice::voided(&plan.next, &others));
        warnings.extend(nat_advice::unforwarded(&plan.next, routes::is_forwarded));
        warnings.extend(nat_advice::unrouted(&plan.next, routes::is_loopback_routed));
        warnings.extend(advice::dead_hand_rules(&plan.next, cache, |it| self.setup.command(it)));
        warnings.extend(pin_advice::unguarded(&plan.next, &others, cache));
        if matches!(request, Request::Plan | Request::Status) && desired.has_policy() {
            warnings.extend(pin_advice::overridden(&desired.ruleset, cache));
            let services = evidence::services();
            warnings.extend(pin_advice::opened(&desired.ruleset, &others, &services, cache));
        }
        if let Some(staged) = &mut report.staged {
            progress::step("gathering evidence");
            let Some(impacts) = review.impacts() else { return };
            let head = report.commit.as_deref().filter(|_| desired.has_policy());
            let blame = &self.blame(head, plan, desired, cache);
            let keep = self.config.as_ref().map_or(Duration::MAX, |config| config.flows.keep);
            let (usage, now) = (&health.usage, observed.now);
            let (others, resolved) = (&others, &observed.resolved);
            let history = History { host, usage, harvest, keep, others, resolved, blame, now };
            staged.describe(impacts);
            staged.add_evidence(history.evidence(&plan.staged.items, &impacts.items));
        }
    }
}
