//! One pass: plan, rule on approvals, commit what may go, and report the rest.

mod apply;
mod probation;
mod tell;

use std::sync::Arc;
use std::time::Duration;

use super::AgentError;
use super::approvals::Rulings;
use super::report::Report;
use super::session::Session;
use super::wanted::{Fetch, Wanted, origin};
use crate::config::Config;
use crate::plan::{Grant, Plan, Ruling, Terms, Unattended};
use crate::progress;
use crate::ruleset::Cache;
use crate::store::{Alert, AlertKind, Entry, Hold, HoldKind};
use crate::text::count;

/// How long the daemon lets a slow probe or alert receiver delay an apply.
const DAEMON_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Also apply what only restricts.
    pub provision: bool,
    /// Fail unless the host follows this commit, or a later one.
    pub require_commit: Option<&'a str>,
    /// Act on no approval if the fetch failed, rather than go by the last fetched commit.
    pub needs_fresh_source: bool,
    /// Say where a pin opens what the source closes.
    pub names_overrides: bool,
    /// Gather the evidence and the advice that a person reading the report wants.
    pub is_read: bool,
}

struct Pass<'a> {
    session: Session<'a>,
    config: Arc<Config>,
    wanted: &'a Wanted,
    options: Options<'a>,
    cache: Cache,
    /// Whether the last fetch failed, or the source is invalid.
    source_fails: bool,
}

pub fn run<'a>(
    mut session: Session<'a>,
    wanted: &'a Wanted,
    options: Options<'a>,
) -> Result<Report, AgentError> {
    let config = session.agent.config.clone()?;
    let source_fails = session.note_source(wanted);
    if let Some(watch) = session.agent.kernel.watch() {
        watch.settle(session.generation);
    }
    if let Some(required) = options.require_commit.filter(|_| wanted.error.is_none()) {
        require(&config, "the source is at", wanted.commit.as_deref(), required)?;
    }
    if session.is_disabled() {
        options.require_commit.map_or(Ok(()), |required| {
            require(&config, "the host is disabled at", session.state.commit.as_deref(), required)
        })?;
        return Ok(session.close(|alert| alert.kind == AlertKind::SourceError));
    }
    session.note_losses();

    let mut pass = Pass { session, config, wanted, options, cache: Cache::default(), source_fails };
    progress::step("planning");
    pass.end_hold_if_in_step()?;
    let plan = pass.plan(pass.unattended())?;
    let mut rulings = pass.rule_on_approvals(&plan);
    let plan = pass.with_what_is_granted(plan, &mut rulings)?;
    let plan = pass.apply(plan, &mut rulings)?;
    pass.cut_connections(&plan, &rulings);
    // A held host stays at its commit, however far the source has come.
    if let Some(required) = options.require_commit.filter(|_| pass.session.hold.is_some()) {
        let held_at = pass.session.state.commit.as_deref();
        let behind = require(&pass.config, "the host is held at", held_at, required).err();
        pass.session.report.error =
            pass.session.report.error.take().or(behind.map(|error| error.to_string()));
    }
    Ok(pass.report(&plan, &rulings))
}

/// Fails unless `commit` is the `required` one or comes after it. `place` says whose commit it is.
fn require(
    config: &Config,
    place: &str,
    commit: Option<&str>,
    required: &str,
) -> Result<(), AgentError> {
    // Without a commit there is still something to say: a plain folder never has one.
    let descends = origin(config).descends_from(commit.unwrap_or(required), required);
    let descends = descends.map_err(|error| AgentError::Refused(error.to_string()))?;
    let has_reached = descends && commit.is_some();
    let commit = commit.map_or("no commit".into(), |commit| format!("{commit:.7}"));
    let why = format!("{place} {commit}, and has not reached {}", required.escape_debug());
    if has_reached { Ok(()) } else { Err(AgentError::Refused(why)) }
}

impl Session<'_> {
    /// Says whether something is wrong with the source.
    fn note_source(&mut self, wanted: &Wanted) -> bool {
        match &wanted.fetch {
            Fetch::NotTried => {}
            Fetch::Failed(error) => self.state.fetch_error = Some(error.clone()),
            Fetch::Done { .. } => self.state.fetch_error = None,
        }
        if let Fetch::Done { forced: Some(old) } = &wanted.fetch {
            let message =
                format!("the source was force-pushed: {old:.7} is no longer in its history");
            self.report.warnings.push(message.clone());
            let entry = Entry::new("force-push", self.by, message);
            self.log(Entry { commit: wanted.commit.clone(), ..entry });
        }
        self.report.commit = wanted.commit.clone().or_else(|| self.state.commit.clone());
        self.report.warnings.extend(wanted.warnings.iter().cloned());
        let error = self.state.fetch_error.as_ref().or(wanted.error.as_ref());
        self.alerts.extend(error.map(|error| Alert::new(AlertKind::SourceError, error)));
        error.is_some()
    }
}

impl Pass<'_> {
    fn has_policy(&self) -> bool {
        self.wanted.desired.has_policy()
    }

    /// Whether the host is to move towards the source, as opposed to only being kept whole.
    fn follows_source(&self) -> bool {
        self.has_policy() && !self.source_fails && self.session.hold.is_none()
    }

    fn unattended(&self) -> Unattended {
        match (self.follows_source(), self.config.additions) {
            (false, _) => Unattended::PinsOnly,
            (true, true) => Unattended::Additions,
            (true, false) => Unattended::FrameOnly,
        }
    }

    fn plan(&self, unattended: Unattended) -> Result<Plan, AgentError> {
        let base = &self.session.observed.base;
        Ok(Plan::new(base, &self.wanted.desired, unattended, &self.cache)?)
    }

    fn end_hold_if_in_step(&mut self) -> Result<(), AgentError> {
        let ends_by_itself = |hold: &Hold| hold.kind <= HoldKind::Undo && !hold.needs_resume;
        let can_tell = self.has_policy() && !self.source_fails && !self.session.is_dry;
        if can_tell
            && let Some(hold) = self.session.hold.as_ref().filter(|hold| ends_by_itself(hold))
            && self.plan(Unattended::PinsOnly)?.is_in_step(&hold.sets)
        {
            let why = "the source now asks for what is live";
            self.session.end_hold(why)?;
            self.session.report.notes.push(format!("The hold has ended: {why}."));
        }
        Ok(())
    }

    /// Puts the plan, the hand edits and the approval files on record, and then rules on the files.
    fn rule_on_approvals(&mut self, plan: &Plan) -> Rulings {
        let files = self.session.record_hand_edits(plan, self.session.culprit.clone());
        if self.has_policy() {
            self.session.record_staged(&plan.staged, self.wanted.commit.clone());
        }
        let terms = Terms {
            now: self.session.now,
            ttl: self.config.approval_ttl,
            threshold: self.config.alert_threshold,
            has_daemon: self.session.agent.is_daemon || self.session.is_dry,
        };
        let mut rulings = Rulings::new(files, &self.session.state.ledger, &plan.staged, &terms);

        if self.session.hold.is_some() {
            rulings.overrule(|_| Ruling::Waiting("the host is held".into()));
        } else if !self.has_policy() || (self.source_fails && self.options.needs_fresh_source) {
            rulings.overrule(|_| Ruling::Waiting("the source cannot be read".into()));
        } else if self.session.is_dry {
            let items = |grant: &Grant| count(grant.items().len(), "item");
            rulings.overrule(|grant| {
                Ruling::Waiting(format!("the next sync spends it on {}", items(grant)))
            });
        }
        rulings
    }
}
