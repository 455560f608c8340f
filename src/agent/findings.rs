//! What a pass finds, as alerts and audit entries.

use super::AgentError;
use super::session::Session;
use crate::kernel::Known;
use crate::plan::{Desired, Id, Item, Kind, Line, Plan, Staged, Unattended, counters};
use crate::plan::{hand_edits, recall, rule_counts};
use crate::ruleset::{Cache, Digest, POLICY_TABLE};
use crate::store::{Alert, AlertKind, Entry, HoldKind, StagedAt, Usage, approvals};
use crate::text::{count, listing};
use std::collections::BTreeMap;

pub fn suspicion(staged: &Staged, threshold: usize) -> Option<Alert> {
    let (plan, removals) = (staged.id(), staged.removals());
    let message = format!(
        "plan {plan} would make {removals} removals, more than the threshold of {threshold}; is the source damaged?"
    );
    (removals > threshold).then(|| Alert::new(AlertKind::PruneThreshold, message).about(plan))
}

impl Session<'_> {
    /// Alerts on what of ours has gone from the kernel since the last pass.
    pub fn note_losses(&mut self) {
        // An empty kernel after a boot, or after `disable`, is nobody's doing.
        let was_disabled =
            self.first_hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Disabled);
        let is_expected = was_disabled || self.seen.as_ref().is_some_and(|seen| !seen.same_boot);
        if is_expected {
            return self.state.rule_counts.clear();
        }
        if let Some(seen) = self.seen.as_ref().filter(|_| !self.state.ledger.drift.is_empty()) {
            self.state.has_lost_hand_edits |= !hand_edits::gained(
                &self.observed.base,
                &crate::layout::up(seen.ruleset.clone()).0,
            )
            .is_empty();
        }
        let by = self.culprit.as_ref().map_or(String::new(), |culprit| format!(" by {culprit}"));
        let tables = self
            .observed
            .lost_tables
            .iter()
            .map(|lost| format!("table {} was {}{by}", lost.title, lost.how));
        let outlook = if self.is_dry {
            "the next sync restores the last seen state"
        } else {
            "the last seen state is restored"
        };
        let lost = (tables.len() > 0).then(|| ("lost", format!("{}; {outlook}", listing(tables))));
        let deleted = &self.observed.deleted;
        let by_hand = if by.is_empty() { " by hand" } else { &by };
        let deleted = (!deleted.is_empty()).then(|| {
            ("deleted", format!("deleted{by_hand}: {}", listing(deleted.iter().cloned())))
        });

        for (topic, message) in lost.into_iter().chain(deleted) {
            self.log(Entry::new(
                "drift",
                &self.culprit.clone().unwrap_or("unknown".into()),
                &message,
            ));
            let alert = Alert::new(AlertKind::Drift, message).on(topic);
            // A fight has an alert of its own, and must not flood the receivers with these.
            let alert = if self.agent.is_fought { alert.about("fight") } else { alert };
            // Until a pass has put it right, it lasts.
            if self.is_dry {
                self.alerts.push(alert.about("unrepaired"))
            } else {
                self.happened(alert)
            }
        }
        if self.agent.is_fought && !by.is_empty() {
            let message = format!(
                "the tables keep being changed{by}; repairs are slowed down until that stops"
            );
            self.happened(Alert::new(AlertKind::Drift, message).on("fight").about("fight"));
        }
        self.count_rules(rule_counts(&self.observed.live));
    }

    pub fn note_drift(&mut self, staged: &Staged) {
        let drift: Vec<_> = staged.items.iter().filter(|item| item.kind == Kind::Drift).collect();
        let described = drift.iter().map(|item| {
            let sighting = item.hand_edits().find_map(|key| self.state.ledger.drift.get(&key));
            match sighting.and_then(|sighting| Some((sighting.by.as_ref()?, sighting.time))) {
                Some((by, time)) => format!("{} (by {by} at {time:.0})", item.line.summary),
                None => item.line.summary.clone(),
            }
        });
        self.report.drift = drift.len();
        if !drift.is_empty() {
            let message = format!("added by hand, and kept: {}", listing(described));
            let keys = drift.iter().flat_map(|item| item.hand_edits());
            self.alerts.push(Alert::new(AlertKind::Drift, message).about(Id::of(keys)));
        }
    }

    /// Corrects the alert about hand edits, after a command that may have taken some out.
    pub fn recheck_drift(&mut self, pins: &Desired) {
        let lists_hand_edits =
            |alert: &Alert| alert.kind == AlertKind::Drift && alert.topic.is_empty();
        if !self.is_dry
            && self.state.alerts.iter().any(lists_hand_edits)
            && let Ok(plan) =
                Plan::new(&self.observed.base, pins, Unattended::PinsOnly, &Cache::default())
        {
            self.note_drift(&plan.staged);
            self.update_alerts(lists_hand_edits);
        }
    }

    pub fn note_staged(&mut self, staged: &Staged, threshold: usize) {
        if !staged.is_empty() {
            let message = format!(
                "plan {} waits for approval: {}",
                staged.id(),
                count(staged.items.len(), "item")
            );
            let subject = Id::of(staged.items.iter().map(|item| item.id));
            self.alerts.push(Alert::new(AlertKind::ApprovalPending, message).about(subject));
        }
        self.alerts.extend(suspicion(staged, threshold));
    }

    /// Without a source to plan against: the hand edits and pins of `plan`, and the rest as last planned.
    pub fn recall_staged(&self, mut staged: Staged) -> Staged {
        let planned = self.state.staged.iter().filter(|(_, item)| item.kind.is_from_source());
        staged
            .items
            .extend(planned.map(|(id, item)| {
                Item::recalled(*id, item.kind, item.line.clone(), item.removals)
            }));
        staged
    }

    /// Puts newly staged items on record, which comes before any approval of them counts.
    pub fn record_staged(&mut self, staged: &Staged, commit: Option<String>) {
        let known = std::mem::take(&mut self.state.staged);
        let new = staged.items.iter().filter(|item| !known.contains_key(&item.id));
        let new: Vec<_> = new
            .map(|item| Line {
                summary: format!("{} {}: {}", item.kind, item.id, item.line.summary),
                ..item.line.clone()
            })
            .collect();
        let record = |item: &Item| {
            let (since, commit) = known
                .get(&item.id)
                .map_or((self.now, commit.clone()), |known| (known.since, known.commit.clone()));
            (
                item.id,
                StagedAt {
                    kind: item.kind,
                    line: item.line.clone(),
                    removals: item.removals,
                    since,
                    commit,
                },
            )
        };
        self.state.staged = staged.items.iter().map(record).collect();
        if !new.is_empty() {
            let entry = Entry::new(
                "stage",
                self.by,
                format!("plan {}: {}", staged.id(), count(new.len(), "new item")),
            );
            self.log(Entry { commit, ..entry.with_staged(&new) });
        }
    }

    /// Puts the hand edits of `plan` on record, and the approval files that are there already.
    pub fn record_hand_edits(
        &mut self,
        plan: &Plan,
        by: Option<String>,
    ) -> Vec<approvals::ApprovalFile> {
        let files = approvals::read_all(&self.agent.paths.approvals);
        let contents = files.iter().filter_map(|file| file.content.as_ref().ok());
        self.state.ledger.look(&plan.hand_edits(), contents.clone(), self.now, by.as_deref());
        if let Ok(config) = &self.agent.config {
            contents.for_each(|file| self.state.ledger.age(file, self.now, config.approval_ttl));
        }

        let saved = self.save_ledger();
        self.tolerate(saved);
        files
    }

    /// Brings the record of each rule's use up to date. Old counters are read again if `is_needed`.
    pub fn record_usage(&mut self, is_needed: bool) -> Usage {
        let counters = match (self.has_old_counters, is_needed) {
            (false, _) => Some(counters(&self.observed.base)),
            (true, true) => self.current_counters(),
            (true, false) => None,
        };
        let Some(counters) = counters else { return Usage::default() };
        let known = self.agent.store.usage();
        let usage = known.updated(&counters, self.now);
        if usage != known && !self.is_dry {
            let saved = self.agent.store.save_usage(&usage);
            self.tolerate(saved);
        }
        usage
    }

    fn current_counters(&mut self) -> Option<BTreeMap<Digest, u64>> {
        let (generation, table) = (self.generation, self.observed.live.table(POLICY_TABLE)?);
        let known = Known { generation, table, with_rules: false };
        let mut live = self.agent.kernel.read(Some(known)).ok()?.ruleset;
        recall(live.table_mut(POLICY_TABLE)?, table);
        Some(counters(&live))
    }

    /// Warns of each probe that failed when it last ran, in this command or an earlier one.
    pub fn note_failing_probes(&mut self) {
        let Ok(config) = &self.agent.config else { return };
        let mut known = std::mem::take(&mut self.state.failing_probes);
        let failing = config.verify.iter().filter_map(|probe| {
            let why = match self.agent.probes.get(&probe.name) {
                Some(result) => result.clone().err(),
                None => known.remove(&probe.name),
            };
            Some((probe.name.clone(), why?))
        });
        self.state.failing_probes = failing.collect();
        self.report.warnings.extend(self.state.failing_probes.iter().map(|(name, why)| {
            format!(
                "the probe \"{}\" is failing already ({why}), so it guards no change",
                name.escape_debug()
            )
        }));
    }

    pub fn fail(&mut self, error: &AgentError) {
        self.alerts.push(Alert::new(AlertKind::ApplyFailed, error.to_string()));
        self.report.error = Some(error.to_string());
    }
}
