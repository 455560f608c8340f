//! One pass: plan, rule on approvals, commit what may go, and report the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::approvals::Rulings;
use super::commit::Commit;
use super::report::{Report, StagedReport};
use super::session::Session;
use super::wanted::{Fetch, Wanted};
use super::{AgentError, connections, probes};
use crate::config::Config;
use crate::kernel::KernelError;
use crate::plan::{Grant, Item, Plan, Ruling, Terms, Unattended, advice, gained, pins};
use crate::ruleset::{Memory, Transaction, opening};
use crate::store::Alert;
use crate::store::{AlertKind, Entry, HoldKind, Occasion, Probation};
use crate::traffic::words::count;
use crate::traffic::{Direction, Traffic};

/// How long an apply waits for a slow probe or alert receiver, in the daemon and outside it.
const DAEMON_PATIENCE: Duration = Duration::from_millis(250);
const COMMAND_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PROBE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Also apply what only restricts.
    pub provision: bool,
    /// Act on no approval if the fetch failed, rather than go by the last fetched commit.
    pub needs_fresh_source: bool,
    /// Say where a pin overrides a rule.
    pub names_overrides: bool,
    /// Gather the evidence and the advice that a person reading the report wants.
    pub is_read: bool,
}

struct Pass<'s, 'a> {
    session: &'s mut Session<'a>,
    config: Arc<Config>,
    wanted: &'s Wanted,
    memory: Memory,
}

pub fn run(
    mut session: Session<'_>,
    wanted: &Wanted,
    options: Options,
) -> Result<Report, AgentError> {
    let config = session.agent.config.clone()?;
    let mut pass = Pass { session: &mut session, config, wanted, memory: Memory::default() };
    let source_error = pass.note_source();
    let generation = pass.session.generation;
    pass.session.agent.witness.iter_mut().for_each(|witness| witness.settle(generation));
    if pass.session.is_disabled() {
        return Ok(session.close(|alert| alert.kind == AlertKind::SourceError));
    }
    pass.session.note_losses();

    let plan = pass.plan(source_error.is_some())?;
    let mut rulings = pass.look(&plan);
    let is_stopped =
        !wanted.desired.has_policy() || (source_error.is_some() && options.needs_fresh_source);
    match (&pass.session.hold, is_stopped, pass.session.is_dry) {
        (Some(_), ..) => rulings.overrule(|_| Ruling::Waiting("the host is held".into())),
        (_, true, _) => rulings.overrule(|_| Ruling::Waiting("the source cannot be read".into())),
        (.., true) => rulings.overrule(|grant| {
            Ruling::Waiting(format!(
                "the next sync spends it on {}",
                count(grant.items().len(), "item")
            ))
        }),
        _ => {}
    }
    let mut grant = rulings.grant();
    if options.provision && pass.session.hold.is_none() && source_error.is_none() {
        grant.absorb(&Grant::provisioning(&plan.staged));
    }
    let plan = pass.with_grant(plan, &grant, &mut rulings, source_error.is_some())?;
    let plan = pass.apply(plan, &mut rulings)?;
    pass.cut_connections(&plan, &rulings);
    pass.report(&plan, &rulings, options.is_read);
    if options.names_overrides {
        pass.session
            .report
            .warnings
            .extend(pins::overridden(&wanted.desired.ruleset, &pass.memory));
    }

    if source_error.is_none() && wanted.fetch != Fetch::NotTried && session.report.error.is_none() {
        session.state.last_good_sync = Some(session.now);
    }
    let (has_policy, is_dry) = (wanted.desired.has_policy(), session.is_dry);
    Ok(session.close(|alert| match alert.kind {
        AlertKind::SourceError => has_policy,
        AlertKind::ApplyFailed => has_policy && !is_dry,
        _ => true,
    }))
}

impl Pass<'_, '_> {
    /// Gives what is wrong with the source, if anything.
    fn note_source(&mut self) -> Option<String> {
        let session = &mut *self.session;
        match &self.wanted.fetch {
            Fetch::NotTried => {}
            Fetch::Failed(error) => session.state.fetch_error = Some(error.clone()),
            Fetch::Done { forced } => {
                session.state.fetch_error = None;
                if let Some(old) = forced {
                    let message = format!(
                        "the source was force-pushed: {old:.7} is no longer in its history"
                    );
                    session.report.warnings.push(message.clone());
                    session.log(Entry {
                        commit: self.wanted.commit.clone(),
                        ..Entry::new("force-push", session.by, message)
                    });
                }
            }
        }
        session.report.commit = self.wanted.commit.clone().or_else(|| session.state.commit.clone());
        session.report.warnings.extend(self.wanted.warnings.iter().cloned());
        let error = session.state.fetch_error.clone().or_else(|| self.wanted.error.clone());
        session.alerts.extend(error.iter().map(|error| Alert::new(AlertKind::SourceError, error)));
        error
    }

    fn unattended(&self, source_fails: bool) -> Unattended {
        match (self.session.hold.is_some() || source_fails, self.config.additions) {
            (true, _) => Unattended::PinsOnly,
            (false, true) => Unattended::Additions,
            (false, false) => Unattended::FrameOnly,
        }
    }

    /// Also ends a rollback's hold, once the source agrees with the rollback.
    fn plan(&mut self, source_fails: bool) -> Result<Plan, AgentError> {
        let plan = Plan::new(
            &self.session.observed.base,
            &self.wanted.desired,
            self.unattended(source_fails),
            &self.memory,
        )?;
        let may_end = self
            .session
            .hold
            .as_ref()
            .is_some_and(|hold| hold.kind <= HoldKind::Undo && !hold.needs_resume);
        if may_end
            && !self.session.is_dry
            && !source_fails
            && self.wanted.desired.has_policy()
            && plan.is_in_step()
        {
            self.session.end_hold("the source now asks for what is live")?;
            self.session
                .report
                .notes
                .push("The hold has ended: the source now asks for what is live.".into());
            return self.plan(source_fails);
        }
        Ok(plan)
    }

    /// Records the plan, the hand edits and the approval files, and then rules on the files.
    fn look(&mut self, plan: &Plan) -> Rulings {
        let session = &mut *self.session;
        let files = session.record_hand_edits(plan, session.culprit.clone());
        if self.wanted.desired.has_policy() {
            session.record_staged(&plan.staged, self.wanted.commit.clone());
        }

        let (ttl, threshold) = (self.config.approval_ttl, self.config.alert_threshold);
        let terms = Terms {
            now: session.now,
            ttl,
            threshold,
            has_daemon: session.agent.is_daemon() || session.is_dry,
        };
        Rulings::new(files, &session.state.ledger, &plan.staged, &terms)
    }

    /// The plan with the granted items, if they pass every check. If not, they block nothing.
    fn with_grant(
        &mut self,
        plan: Plan,
        grant: &Grant,
        rulings: &mut Rulings,
        source_fails: bool,
    ) -> Result<Plan, AgentError> {
        if grant.items().is_empty() {
            return Ok(plan);
        }
        if let Some(suspect) = super::findings::suspicion(&plan.staged, self.config.alert_threshold)
        {
            self.session.happened(suspect);
            self.session.send_alerts();
            self.session.agent.notifier.flush(self.patience());
        }
        let granted =
            plan.with(grant, &self.wanted.desired, self.unattended(source_fails), &self.memory);
        match granted.map_err(AgentError::from).and_then(|granted| self.check(granted)) {
            Err(error @ AgentError::Kernel(KernelError::Locked | KernelError::NotPermitted)) => {
                Err(error)
            }
            Err(error) => {
                rulings.overrule(|_| Ruling::Rejected(error.to_string()));
                self.session.fail(&error);
                Ok(plan)
            }
            granted => granted,
        }
    }

    /// Has the kernel try the plan and, if hand edits go, the way back from it.
    fn check(&mut self, mut plan: Plan) -> Result<Plan, AgentError> {
        let transaction = self.session.transaction(&mut plan.next);
        self.session.agent.kernel.check(&transaction)?;
        if plan.granted.iter().any(|item| item.hand_edits().next().is_some()) {
            let observed = &self.session.observed;
            let restoring = Transaction::replacing(&observed.live, &observed.base);
            self.session.agent.kernel.check(&restoring).map_err(AgentError::NoWayBack)?;
        }
        Ok(plan)
    }

    /// Commits the plan. If that fails, the pins and lost tables are still put right.
    fn apply(&mut self, plan: Plan, rulings: &mut Rulings) -> Result<Plan, AgentError> {
        let commit = self.commit_of(&plan, rulings);
        let is_repair = commit.occasion == Occasion::Repair;
        match self.session.commit(commit) {
            Ok(_) => {
                if self.wanted.desired.has_policy() && self.session.hold.is_none() {
                    self.session.state.commit.clone_from(&self.wanted.commit);
                }
                Ok(plan)
            }
            Err(
                error @ AgentError::Kernel(
                    KernelError::Stale | KernelError::Unclear | KernelError::Locked,
                ),
            ) => Err(error),
            Err(error) => {
                rulings.overrule(|_| Ruling::Waiting(format!("the change failed: {error}")));
                self.session.fail(&error);
                let plan = |unattended| {
                    Plan::new(
                        &self.session.observed.base,
                        &self.wanted.desired,
                        unattended,
                        &self.memory,
                    )
                };
                let (repairs, staged) =
                    (plan(Unattended::PinsOnly)?, plan(self.unattended(false))?.staged);
                let mut repairs = Plan { staged, ..repairs };
                if is_repair {
                    repairs.additions.clear();
                } else {
                    let commit = self.commit_of(&repairs, rulings);
                    self.session.commit(Commit { occasion: Occasion::Repair, ..commit })?;
                }
                Ok(repairs)
            }
        }
    }

    fn commit_of(&mut self, plan: &Plan, rulings: &Rulings) -> Commit {
        let (added, removed) = plan.lines();
        let is_apply = match &self.session.seen {
            None => self.wanted.desired.has_policy(),
            // A rule that was deleted by hand and comes back is a repair.
            Some(seen) if plan.granted.is_empty() && !self.session.observed.deleted.is_empty() => {
                plan.changes_policy
                    && gained(&seen.ruleset, &plan.next).iter().any(|line| line.name.is_some())
            }
            Some(_) => plan.changes_policy,
        };
        let source =
            self.wanted.commit.as_ref().map_or(String::new(), |commit| format!(" of {commit:.7}"));
        let counts = format!("{} added, {} removed", added.len(), removed.len());
        let (occasion, entry) = match is_apply {
            true => (
                Occasion::Apply,
                Entry::new("apply", self.session.by, format!("sync{source}: {counts}")),
            ),
            false => (
                Occasion::Repair,
                Entry::new(
                    "repair",
                    self.session.by,
                    "an update of the pins, a feed or what was lost",
                ),
            ),
        };
        let entry = Entry {
            commit: self.wanted.commit.clone(),
            approvals: rulings.for_audit(),
            ..entry.with_lines(&added, &removed)
        };
        let probation = match is_apply && !self.session.is_dry {
            true => self.probation(plan, rulings),
            false => self.session.state.probation.clone(),
        };
        let trials = match self.wanted.desired.has_policy()
            && self.session.hold.is_none()
            && self.session.state.fetch_error.is_none()
            && self.session.report.error.is_none()
        {
            true => {
                self.session.observed.trials.renewed(&plan.staged, &plan.next, &self.wanted.desired)
            }
            false => self.session.observed.trials.clone(),
        };
        Commit {
            spent: rulings.spending(),
            probation,
            ..Commit::new(plan.next.clone(), occasion, entry, trials)
        }
    }

    /// What must hold after the apply. An earlier apply that is still on trial is undone with it.
    fn probation(&mut self, plan: &Plan, rulings: &Rulings) -> Option<Probation> {
        let cuts_outbound = !plan.granted.is_empty() && {
            let cut = &self.memory.allowed_remotely(&self.session.observed.base)
                - &self.memory.allowed_remotely(&plan.next);
            cut.overlaps(&Traffic::going(Direction::Outbound))
        };
        let applies = |name: &str| name != probes::FETCH || cuts_outbound;
        let agent = &mut *self.session.agent;
        // A probe that is slow now goes by its last result. One that has none gets longer, once.
        let names = self
            .config
            .verify
            .iter()
            .map(|probe| probe.name.as_str())
            .chain([probes::FETCH])
            .filter(|name| applies(name));
        let untried: Vec<_> = names.filter(|name| !agent.probes.contains_key(*name)).collect();
        let patience = if untried.is_empty() { DAEMON_PATIENCE } else { FIRST_PROBE_PATIENCE };
        agent.probes.extend(
            untried.into_iter().map(|name| (name.to_owned(), Err("it did not answer".into()))),
        );
        agent.probes.extend(probes::run(
            &self.config,
            applies,
            agent.is_daemon().then_some(patience),
        ));
        let passing = agent
            .probes
            .iter()
            .filter(|(name, result)| result.is_ok() && applies(name))
            .map(|(name, _)| name.clone());

        let earlier = self.session.state.probation.clone();
        let deadline =
            rulings.confirm_within().and_then(|within| self.session.now.checked_add(within).ok());
        let confirm_by =
            earlier.iter().filter_map(|earlier| earlier.confirm_by).chain(deadline).min();
        let (snapshot, mut probes) = earlier
            .map_or((String::new(), BTreeSet::new()), |earlier| (earlier.snapshot, earlier.probes));
        probes.extend(passing);
        (confirm_by.is_some() || !probes.is_empty()).then_some(Probation {
            snapshot,
            probes,
            confirm_by,
        })
    }

    fn cut_connections(&mut self, plan: &Plan, rulings: &Rulings) {
        let cutting = rulings.cutting();
        let closed = Traffic::union_of(
            plan.granted.iter().filter(|item| cutting.contains(&item.id)).map(Item::may_close),
        );
        if !closed.is_empty() {
            let (allowed, pinned) = (
                self.memory.allowed_remotely(&plan.next).without_loopback(),
                pins::traffic(&plan.next, &self.memory).surely(),
            );
            let new = Traffic::union_of(Direction::NAMED.map(opening));
            match connections::cut(&closed, &(&allowed & &new), &pinned) {
                Ok(note) => self.session.report.notes.push(note),
                Err(warning) => self.session.report.warnings.push(warning),
            }
        }
    }

    fn report(&mut self, plan: &Plan, rulings: &Rulings, is_read: bool) {
        let (session, threshold) = (&mut *self.session, self.config.alert_threshold);
        (session.report.additions, session.report.removed) = plan.lines();
        session.report.approvals = rulings.reports();
        session.alerts.extend(rulings.alerts());
        session.note_drift(&plan.staged);
        session.watch_pins();
        session.report.can_approve = self.wanted.desired.has_policy();
        let recalled =
            (!session.report.can_approve).then(|| session.recall_staged(plan.staged.clone()));
        if recalled.is_none() {
            session.record_staged(&plan.staged, self.wanted.commit.clone());
        }
        let staged = recalled.as_ref().unwrap_or(&plan.staged);
        session.note_staged(staged, threshold);
        let since = |item: &Item| session.state.staged.get(&item.id).map(|staged| staged.since);
        session.report.staged = StagedReport::of(staged, threshold, since);
        let usage = session.record_usage();
        if !is_read {
            return;
        }
        let others = session.agent.kernel.read_others().unwrap_or_default();
        let advice = [
            advice::voided(&plan.next, &others),
            advice::bypassing(&plan.next, &others),
            advice::dead_hand_rules(&plan.next, &self.memory),
        ];
        session.report.warnings.extend(advice.concat());
        if let Some(mut staged) = session.report.staged.take() {
            let impacts = plan.impacts(&self.wanted.desired, &self.memory);
            staged.describe(&impacts);
            staged.add_evidence(session.evidence(&plan.staged.items, &impacts, &usage, &others));
            session.report.staged = Some(staged);
        }
    }

    fn patience(&self) -> Duration {
        if self.session.agent.is_daemon() { DAEMON_PATIENCE } else { COMMAND_PATIENCE }
    }
}
