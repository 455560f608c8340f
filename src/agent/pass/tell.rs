//! The end of a pass: its report, and the alerts that last.

use super::Pass;
use crate::agent::approvals::Rulings;
use crate::agent::evidence;
use crate::agent::report::{Report, StagedReport};
use crate::agent::wanted::Fetch;
use crate::plan::{Item, Plan, advice, pin_advice};
use crate::progress;
use crate::store::{AlertKind, Usage};

impl Pass<'_> {
    pub(super) fn report(mut self, plan: &Plan, rulings: &Rulings) -> Report {
        let session = &mut self.session;
        let (additions, removed) = plan.lines();
        session.report.additions.extend(additions);
        session.report.removed.extend(removed);
        if session.observed.is_outdated && session.is_dry {
            session.report.notes.push("The next sync brings the pins' counters, the baseline and the order of rules up to date.".into());
        }
        session.report.approvals = rulings.reports();
        session.alerts.extend(rulings.alerts());
        session.note_drift(&plan.staged);
        session.note_failing_probes();
        session.watch_conntrack();
        session.watch_pins();
        let usage = session.record_usage(!plan.staged.is_empty());
        self.report_staged(plan);
        if self.options.is_read {
            self.advise(plan, &usage);
        }

        let (has_policy, is_dry) = (self.has_policy(), self.session.is_dry);
        let has_fetched = !self.source_fails && self.wanted.fetch != Fetch::NotTried;
        if has_fetched && self.session.report.error.is_none() {
            self.session.state.last_good_sync = Some(self.session.now);
        }
        if !has_policy && !self.source_fails {
            self.keep_alerts_about_the_plan();
        }
        self.session.close(|alert| match alert.kind {
            AlertKind::SourceError => has_policy,
            AlertKind::ApplyFailed => has_policy && !is_dry,
            _ => true,
        })
    }

    /// Before the source has been read, items are grouped and ordered differently. An alert that
    /// is already active keeps its subject, or each start of the daemon would send it twice more.
    fn keep_alerts_about_the_plan(&mut self) {
        use AlertKind::{ApprovalPending, Drift, PruneThreshold};
        let session = &mut self.session;
        for raised in &mut session.alerts {
            let is_about_the_plan = raised.until.is_none()
                && matches!(raised.kind, ApprovalPending | Drift | PruneThreshold);
            let mut active = session.state.alerts.iter();
            let same = active.find(|old| (old.kind, &old.topic) == (raised.kind, &raised.topic));
            if let Some(same) = same.filter(|_| is_about_the_plan) {
                *raised = same.clone();
            }
        }
    }

    fn report_staged(&mut self, plan: &Plan) {
        let (has_policy, threshold) = (self.has_policy(), self.config.alert_threshold);
        let session = &mut self.session;
        if has_policy {
            session.record_staged(&plan.staged, self.wanted.commit.clone());
        }
        let recalled = (!has_policy).then(|| session.recall_staged(plan.staged.clone()));
        let staged = recalled.as_ref().unwrap_or(&plan.staged);
        session.note_staged(staged, threshold);
        let since = |item: &Item| session.state.staged.get(&item.id).map(|staged| staged.since);
        session.report.staged = StagedReport::of(staged, threshold, since);
        session.report.can_approve = has_policy;
    }

    /// What only a person who reads the report needs.
    fn advise(&mut self, plan: &Plan, usage: &Usage) {
        let (session, desired) = (&mut self.session, &self.wanted.desired);
        let others = session.agent.kernel.read_others().unwrap_or_default();
        let warnings = &mut session.report.warnings;
        warnings.extend(advice::voided(&plan.next, &others));
        warnings.extend(advice::bypassing(&plan.next, &others));
        let command = |arguments: &str| session.agent.setup.command(arguments);
        warnings.extend(advice::dead_hand_rules(&plan.next, &self.cache, command));
        warnings.extend(pin_advice::unguarded(&plan.next, &others, &self.cache));
        if self.options.names_overrides && desired.has_policy() {
            warnings.extend(pin_advice::overridden(&desired.ruleset, &self.cache));
            warnings.extend(pin_advice::opened(
                &desired.ruleset,
                &others,
                &evidence::services(),
                &self.cache,
            ));
        }
        if let Some(mut staged) = session.report.staged.take() {
            progress::step("gathering evidence");
            let impacts = plan.impacts(desired, &self.cache);
            staged.describe(&impacts);
            staged.add_evidence(session.evidence(&plan.staged.items, &impacts, usage, &others));
            session.report.staged = Some(staged);
        }
    }
}
