//! From a plan and the rulings on its approvals to a commit.

use std::time::Duration;

use super::{DAEMON_PATIENCE, Pass};
use crate::agent::approvals::Rulings;
use crate::agent::commit::Commit;
use crate::agent::findings::suspicion;
use crate::agent::heap;
use crate::agent::{AgentError, connections};
use crate::kernel::KernelError::{Locked, NotPermitted, Refused, Stale, Unclear};
use crate::plan::{Grant, Item, Plan, Ruling, Unattended, counting, gained, pins};
use crate::ruleset::Cache;
use crate::ruleset::{Transaction, opening};
use crate::store::{Entry, Occasion};
use crate::traffic::{Direction, Traffic};

/// How long a single command waits for `prune-threshold` to go out before it acts.
const ALERT_PATIENCE: Duration = Duration::from_secs(5);

impl Pass<'_> {
    /// The plan with the granted items, if they pass every check. If not, they block nothing.
    pub(super) fn with_what_is_granted(
        &mut self,
        plan: Plan,
        rulings: &mut Rulings,
    ) -> Result<Plan, AgentError> {
        let mut grant = rulings.grant();
        if self.options.provision && self.follows_source() {
            grant.absorb(&Grant::provisioning(&plan.staged));
        }
        if grant.items().is_empty() {
            return Ok(plan);
        }
        if let Some(suspect) = suspicion(&plan.staged, self.config.alert_threshold) {
            self.session.happened(suspect);
            self.session.send_alerts();
            let agent = &self.session.agent;
            agent.notifier.flush(if agent.is_daemon { DAEMON_PATIENCE } else { ALERT_PATIENCE });
        }
        // Provisioning spends no approval, so the commit itself is trial enough.
        match self.tried(&plan, &grant, !rulings.grant().items().is_empty()) {
            Err(error) if !matches!(error, AgentError::Kernel(Locked | NotPermitted)) => {
                rulings.overrule(|_| Ruling::Rejected(error.to_string()));
                self.session.fail(&error);
                Ok(plan)
            }
            result => result,
        }
    }

    /// Has the kernel try the plan with `grant` and, if hand edits go, the way back from it.
    fn tried(&mut self, plan: &Plan, grant: &Grant, needs_trial: bool) -> Result<Plan, AgentError> {
        let plan = plan.with(grant, &self.wanted.desired, self.unattended(), &self.cache)?;
        if !needs_trial {
            return Ok(plan);
        }
        let layout = self.session.observed.layout.counting_like(&Default::default());
        let transaction = self.session.transaction(&mut layout.down(&plan.next));
        self.session.agent.kernel.check(&transaction)?;
        if plan.granted.iter().any(|item| item.hand_edits().next().is_some()) {
            let observed = &self.session.observed;
            let restoring = Transaction::replacing(&observed.live, &layout.down(&observed.base));
            self.session.agent.kernel.check(&restoring).map_err(AgentError::NoWayBack)?;
        }
        Ok(plan)
    }

    /// Commits the plan. If that fails, the pins and lost tables are still put right.
    pub(super) fn apply(&mut self, plan: Plan, rulings: &mut Rulings) -> Result<Plan, AgentError> {
        let occasion = self.occasion(&plan);
        if plan.staged.is_empty() {
            // No evidence will be gathered, and the commit has better use for the space.
            self.cache = Cache::default();
            heap::release_unused();
        }
        let error = match self.commit(&plan, occasion, rulings) {
            Ok(()) => {
                if self.has_policy() && self.session.hold.is_none() {
                    self.session.state.commit.clone_from(&self.wanted.commit);
                }
                return Ok(plan);
            }
            Err(error @ AgentError::Kernel(Stale | Unclear | Locked)) => return Err(error),
            Err(error) => error,
        };
        rulings.overrule(|_| Ruling::Waiting(format!("the change failed: {error}")));
        self.session.fail(&error);

        let staged = self.plan(self.unattended())?.staged;
        let repairs = Plan { staged, ..self.plan(Unattended::PinsOnly)? };
        if occasion == Occasion::Repair {
            return Ok(Plan { additions: Vec::new(), ..repairs });
        }
        self.commit(&repairs, Occasion::Repair, rulings)?;
        Ok(repairs)
    }

    fn occasion(&self, plan: &Plan) -> Occasion {
        let has_lost_rules = !self.session.observed.deleted.is_empty();
        let is_apply = match &self.session.seen {
            None => self.has_policy(),
            // A rule that was deleted by hand and comes back is a repair.
            Some(seen) if plan.changes_policy && plan.granted.is_empty() && has_lost_rules => {
                gained(&crate::layout::up(seen.ruleset.clone()).0, &plan.next)
                    .iter()
                    .any(|line| line.name.is_some())
            }
            Some(_) => plan.changes_policy,
        };
        match (is_apply, &plan.closed_by_feeds) {
            (true, _) => Occasion::Apply,
            (false, Some(_)) => Occasion::Feed,
            (false, None) => Occasion::Repair,
        }
    }

    fn commit(
        &mut self,
        plan: &Plan,
        occasion: Occasion,
        rulings: &Rulings,
    ) -> Result<(), AgentError> {
        let probation = match occasion {
            Occasion::Apply | Occasion::Feed if !self.session.is_dry => {
                self.probation(plan, rulings)
            }
            _ => self.session.state.probation.clone(),
        };
        let live = &self.session.observed.layout;
        let layout = match self.follows_source() && self.session.report.error.is_none() {
            true => counting::renewed(live, &plan.staged, &plan.next, &self.wanted.desired),
            false => live.clone(),
        };
        let entry = self.entry(plan, occasion, rulings);
        let splits_sets = self.follows_source() && !self.session.is_dry;
        let feeds = self.config.feeds.iter().map(ToString::to_string);
        let feeds: Vec<_> = feeds
            .filter(|feed| occasion == Occasion::Apply && !plan.edits_members_of(feed))
            .collect();
        if !self.session.is_dry && plan.granted.iter().any(|item| !item.may_close().is_empty()) {
            self.session.report.warnings.extend(connections::track_older().err());
        }
        let commit = |layout| Commit {
            feeds: feeds.clone(),
            updates_feeds: !feeds.is_empty() && plan.closed_by_feeds.is_some(),
            splits_sets,
            spent: rulings.spending(),
            probation: probation.clone(),
            ..Commit::new(plan.next.clone(), occasion, entry.clone(), layout)
        };

        match self.session.commit(commit(layout.clone())) {
            // Counting is a convenience, and must not stand in the way of the change itself.
            Err(AgentError::Kernel(Refused { .. })) => {
                self.session.commit(commit(layout.counting_like(&Default::default()))).map(drop)
            }
            result => result.map(drop),
        }
    }

    fn entry(&self, plan: &Plan, occasion: Occasion, rulings: &Rulings) -> Entry {
        let ((added, removed), commit) = (plan.lines(), self.wanted.commit.clone());
        let source = commit.as_ref().map_or(String::new(), |id| format!(" of {id:.7}"));
        let (event, message) = match occasion {
            Occasion::Apply => {
                ("apply", format!("sync{source}: {} added, {} removed", added.len(), removed.len()))
            }
            Occasion::Feed => ("feed", format!("the feed update{source}")),
            _ => ("repair", "an update of the pins, the baseline or what was lost".into()),
        };
        let entry = Entry::new(event, self.session.by, message).with_lines(&added, &removed);
        Entry { commit, approvals: rulings.for_audit(), ..entry }
    }

    pub(super) fn cut_connections(&mut self, plan: &Plan, rulings: &Rulings) {
        let cutting = rulings.cutting();
        let items = plan.granted.iter().filter(|item| cutting.contains(&item.id));
        let closed = Traffic::union_of(items.map(Item::may_close));
        if closed.is_empty() {
            return;
        }
        let new = Traffic::union_of(Direction::NAMED.map(opening));
        let allowed = &new - &self.cache.dropped_remotely(&plan.next);
        let pinned = pins::traffic(&plan.next, &self.cache).surely();
        match connections::cut(&closed, &allowed, &pinned) {
            Ok(note) => self.session.report.notes.push(note),
            Err(warning) => self.session.report.warnings.push(warning),
        }
    }
}
