//! Keeping the names, users and groups of the rules resolved: within a pass, and between passes.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;

use super::execute::Outcome;
use super::lookup::{self, Answers};
use super::{Agent, AgentError};
use crate::dns::Reply;
use crate::input::match_from_flags;
use crate::kernel::KernelError;
use crate::plan::records::Resolved;
use crate::plan::{self, Emergency, Needs, Observed, Pending, Request, Runner, Wanted};
use crate::policy::Resolvable;
use crate::progress;
use crate::ruleset::{POLICY_TABLE, Ruleset, resolved};
use crate::traffic::{Direction, Family, Flow, PeerNames};

/// How long a pass waits for its lookups: in a command, and in the daemon.
const PATIENCE: Duration = Duration::from_secs(5);
const DAEMON_PATIENCE: Duration = Duration::from_secs(1);
/// How often new addresses are offered to a kernel whose ruleset others keep changing.
const ATTEMPTS: usize = 8;

impl Agent {
    /// Goes on from what is on record. From then on, this process has the newest of it.
    pub(super) fn resume_resolving(&mut self, saved: Resolved) {
        (self.resolved, self.saved_resolved) = (saved.clone(), Some(saved));
        self.lookups = self.store.lookups();
    }

    /// Takes note of all that a decision on `request` may need resolved. Looks nothing up.
    pub(super) fn note_resolvables(
        &mut self,
        observed: &mut Observed,
        request: &Request,
        wanted: &Wanted,
    ) {
        let seen = observed.records.seen.as_ref().map(|seen| &seen.ruleset);
        let pending = match &observed.records.journal {
            Pending::Found(_, tables) => Some(tables),
            Pending::None | Pending::Damaged => None,
        };
        let saved = observed.snapshots.loaded.values().flatten().map(|(_, tables)| tables);
        let all = [&observed.live].into_iter().chain(seen).chain(pending).chain(saved);
        let mut needed = BTreeSet::from_iter(all.flat_map(Ruleset::resolvables));
        needed.extend(wanted.desired.resolvables(observed.now));
        if let Request::Emergency { flags, .. } = request {
            let flags = flags.iter().filter(|(key, _)| key != Request::DURATION_FLAG);
            let flags = Vec::from_iter(flags.map(|(key, value)| (key.as_str(), value.clone())));
            let sets = seen.map(Emergency::set_names).unwrap_or_default();
            needed.extend(match_from_flags(&flags, &sets).iter().flat_map(|it| it.resolvables()));
        }
        self.resolved.need(needed, &wanted.desired.keeps, observed.now);
        let live = observed.live.table(POLICY_TABLE).into_iter().flat_map(|table| &table.sets);
        live.for_each(|set| self.resolved.recall(set, observed.now));
        observed.resolved = self.resolved.clone();
    }

    /// Makes the lookups that `request` calls for. A rescue must work without a network, so it goes by
    /// the record wherever there is one.
    pub(super) fn resolve(&mut self, observed: &mut Observed, request: &Request) {
        let is_rescue = request.needs() == Needs::Nothing;
        let is_due = |subject: &&Resolvable| match (subject.is_name(), request) {
            (false, _) => !is_rescue || self.resolved.is_new(subject),
            (true, Request::Sync { .. } | Request::Resume { dry_run: false }) => true,
            (true, Request::Apply { .. } | Request::Emergency { .. }) => {
                self.resolved.is_new(subject)
            }
            (true, _) => false,
        };
        self.look_up(self.resolved.needed().filter(is_due).cloned().collect());
        observed.resolved = self.resolved.clone();
    }

    /// Saves what a pass has resolved, and warns of what it could not.
    pub(super) fn settle_resolved(&mut self, request: &Request, outcome: &mut Outcome) {
        let (summary, is_rescue) = (&mut outcome.summary, request.needs() == Needs::Nothing);
        if outcome.is_recorded {
            // The change may be the one that has opened the way to the resolver.
            if summary.changed && !is_rescue {
                let is_due = |it: &&Resolvable| it.is_name() && self.resolved.is_unresolved(it);
                let names = Vec::from_iter(self.resolved.needed().filter(is_due).cloned());
                self.look_up(names.clone());
                self.follow_names(&names);
            }
            self.resolved.note_filled(&outcome.host.tables.live);
            summary.warnings.extend(self.save_resolved().err().map(|error| error.to_string()));
        }
        if !is_rescue || matches!(request, Request::Emergency { .. }) {
            summary.warnings.extend(self.resolved.warnings());
        }
    }

    fn look_up(&mut self, subjects: Vec<Resolvable>) {
        if !subjects.is_empty() {
            progress::step("looking up names");
            let patience = if self.runner == Runner::Command { PATIENCE } else { DAEMON_PATIENCE };
            self.note_answers(lookup::all(subjects, patience));
        }
    }

    fn note_answers(&mut self, answers: Answers) {
        let now = Timestamp::now();
        answers.into_iter().for_each(|(subject, answer)| self.resolved.take(subject, answer, now));
    }

    /// Takes in the daemon's own lookups.
    pub fn take_answers(&mut self, answers: Answers) {
        let names = Vec::from_iter(answers.keys().cloned());
        self.note_answers(answers);
        self.follow_names(&names);
    }

    /// Takes in what this host's programs have been told. Says whether there is anything new to save.
    pub fn take_replies(&mut self, replies: &[Reply]) -> bool {
        let (now, mut grown) = (Timestamp::now(), BTreeSet::new());
        for Reply { name, addresses } in replies {
            let subject = Resolvable::Name(name.clone());
            if self.resolved.needs(&subject) && self.resolved.see(name, addresses, now) {
                grown.insert(subject);
            }
        }
        self.follow_names(&Vec::from_iter(grown.iter().cloned()));
        let records = self.config.as_ref().is_ok_and(|config| config.flows.record);
        let noted = replies.iter().filter(|reply| records && self.lookups.note(reply));
        noted.count() + grown.len() > 0
    }

    /// Brings the kernel's sets for `names` up to date, and touches nothing else. If that fails, the
    /// next pass does it.
    fn follow_names(&mut self, names: &[Resolvable]) {
        let sets = names.iter().filter_map(|subject| match subject {
            Resolvable::Name(name) => Some(Family::ALL.map(|it| resolved::name_set(name, it))),
            _ => None,
        });
        let sets = Vec::from_iter(sets.flatten());
        for _ in (0..ATTEMPTS).filter(|_| !sets.is_empty()) {
            match self.write_members(&sets) {
                Err(AgentError::Kernel(KernelError::Stale)) => {}
                Err(error) => return tracing::warn!("new addresses were not loaded: {error}"),
                Ok(()) => return,
            }
        }
    }

    fn write_members(&mut self, sets: &[String]) -> Result<(), AgentError> {
        let (live, generation) = self.kernel.read_resolved(sets)?;
        if let Some(write) = plan::follow_names(live, &self.resolved, generation) {
            self.kernel.commit(write)?;
        }
        Ok(())
    }

    /// Puts what has been resolved on disk, for the next boot, if it has changed.
    pub fn save_resolved(&mut self) -> Result<(), AgentError> {
        if self.saved_resolved.as_ref().is_some_and(|saved| !saved.is_same_record(&self.resolved)) {
            self.store.save_resolved(&self.resolved)?;
            self.saved_resolved = Some(self.resolved.clone());
        }
        Ok(())
    }

    /// Lets `flows` and `learn` know what has been looked up.
    pub fn share_lookups(&self) -> Result<(), AgentError> {
        Ok(self.store.save_lookups(&self.lookups)?)
    }

    /// The names of a flow's ends: those in the rules or else, for a server that this host has dialled,
    /// those that it has looked up.
    pub(super) fn names_of(&self, flow: &Flow) -> PeerNames {
        let names = |address: IpAddr| match self.resolved.names_for(address) {
            none if none.is_empty() && flow.direction == Direction::Outbound => {
                if flow.to == Some(address) { self.lookups.names_for(address) } else { none }
            }
            names => names,
        };
        PeerNames::new([flow.from, flow.to], names)
    }
}
