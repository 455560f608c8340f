//! Looking at the recorded flows for a person: `flows` and `learn`.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::owners::Owners;
use super::{Agent, AgentError, harvest, host_name, lookup, origin, rules};
use crate::dns::Lookups;
use crate::flows::learn::{self, Lesson};
use crate::flows::{Fates, Record, Region, Row, Stakes};
use crate::input::Problem;
use crate::plan::{self, Desired, Request, Review, Wanted};
use crate::policy::hosts::Names;
use crate::ruleset::{Generation, POLICY_TABLE, Table, compile};
use crate::text::count;
use crate::traffic::Direction;

const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// The record, with all that it takes to read it and to follow it.
pub struct Survey {
    record: Record,
    stakes: Stakes,
    fates: Fates,
    lookups: Lookups,
    table: Option<Table>,
    generation: Generation,
    now: Timestamp,
    pub names: Arc<Names>,
    pub warnings: Vec<String>,
}

impl Survey {
    /// A flow can be recorded a moment before the daemon has shared the lookup that led to it.
    pub fn rows(&self) -> Vec<Row> {
        let mut rows = self.record.rows(&self.stakes);
        for Row { flow, .. } in
            rows.iter_mut().filter(|row| row.flow.direction == Direction::Outbound)
        {
            if let Some(server) = flow.to.filter(|_| flow.names.to.is_empty()) {
                flow.names.to = self.lookups.names_for(server);
            }
        }
        rows
    }

    /// The traffic that the keys of a match stand for: what `block` would stop with them.
    pub fn region(&self, flags: &[(&str, String)]) -> Result<Region, Problem> {
        let (live, frame) = (self.fates.rules(), compile(None, &[]));
        let tables = if live.table(POLICY_TABLE).is_some() { live } else { &frame };
        Ok(Region::new(&rules::asked_about(tables, flags)?.1.traffic))
    }

    /// From when on flows are on record.
    pub fn since(&self) -> Option<Timestamp> {
        self.record.since
    }
}

impl Agent {
    /// Uses the last fetched commit, and changes no rule.
    pub fn survey(&mut self) -> Result<Survey, AgentError> {
        let wanted = self.last_fetched();
        let (mut observed, lock) = self.observe(&Request::Status, &wanted)?;
        let mut harvest = self.harvest(&mut observed, &wanted);
        drop(lock);

        let decision = plan::decide(&observed, &wanted, &self.invocation(&Request::Status, ""));
        let review = decision.summary.review.as_deref();
        harvest.note_open(review, &observed);
        let (record, mut warnings, mut stakes) = (harvest.record, harvest.warnings, Stakes::none());
        if let Some(Review::Plan { plan, .. }) = review
            && let Some(impacts) = review.and_then(Review::impacts)
            && !plan.staged.is_empty()
        {
            stakes = Stakes::new(&plan.staged.items, impacts);
            let unwatched = plan.staged.in_plan().filter(|item| record.watched(item.id).is_none());
            warnings.extend(Some(unwatched.count()).filter(|it| *it > 0).map(|items| {
                let items = count(items, "staged item");
                format!("the flows of {items} are recorded only from the next sync on, and not while the host is held")
            }));
        }
        let unusable = self.config.as_ref().err().map(ToString::to_string).or(wanted.error.clone());
        warnings.extend(unusable.map(|why| format!("what waits is not known: {why}")));
        if self.config.as_ref().is_ok_and(|config| !config.flows.record) {
            warnings = vec!["`flows.record` is false, so no flows are being recorded".into()];
        }
        let (table, generation) = (observed.live.table(POLICY_TABLE).cloned(), observed.generation);
        let (fates, now) = (harvest::fates(&observed, &wanted).0, observed.now);
        let (lookups, names) = (self.store.lookups(), wanted.names);
        Ok(Survey { record, stakes, fates, lookups, table, generation, now, names, warnings })
    }

    /// Brings `survey` up to date, and gives the rows that have had more packets. While the rules
    /// stay the same, this takes no lock and writes nothing.
    pub fn follow(&mut self, survey: &mut Survey) -> Result<Vec<Row>, AgentError> {
        if self.kernel.generation()? != survey.generation {
            let earlier = std::mem::replace(survey, self.survey()?);
            survey.record.go_on_from(earlier.record);
        }
        let reading = self.read_pages(survey.table.as_ref())?;
        let news = survey.record.news(&reading, Timestamp::now());
        if !news.is_empty() {
            self.lookups = self.store.lookups();
        }
        let news = news.named(|flow| self.names_of(flow));
        Ok(survey.record.follow(&news, &survey.fates, &survey.stakes))
    }

    /// Saves what the kernel has noted, as before a reboot. With `reset`, forgets every flow.
    pub fn save_flows(&mut self, reset: bool) -> Result<(), AgentError> {
        // A daemon that is stopping must not wait long for a suspended command.
        drop(self.store.lock(self.patience(LOCK_PATIENCE))?);
        let wanted = Wanted::only(&[]);
        let (mut observed, _lock) = self.observe(&Request::Confirm, &wanted)?;
        let mut harvest = self.harvest(&mut observed, &wanted);
        if reset {
            harvest.record.reset(observed.now);
        }
        match self.save_harvest(&mut harvest) {
            true => Ok(()),
            false => Err(AgentError::Refused(harvest.warnings.join("; "))),
        }
    }

    /// A source file that allows those of the flows of `survey` that are in `rows`.
    pub fn learn(&self, survey: &Survey, rows: &[Row]) -> Result<Lesson, AgentError> {
        let config = self.config.clone()?;
        let revision = origin(&config).load().map_err(|it| AgentError::Refused(it.to_string()))?;
        let policy = revision.source.policy_for(&config.labels)?;
        let (owners, source) = (Owners::new(), &revision.source);
        let rules = source.rules().map(|rule| rule.name.to_string());
        let desired = Arc::new(Desired::new(Some(&policy), &config.pins));
        let usable = source.sets.iter().filter(|(name, _)| policy.sets.contains_key(name));
        let name_sets = usable.filter(|(_, set)| !set.has_addresses && !set.names.is_empty());
        let host = learn::Host {
            name: &host_name(Some(&config)),
            policy: &policy,
            services: &source.services,
            inventory: &Vec::from_iter(source.inventory.hosts()),
            source: &Fates::new(desired.as_of(survey.now, &self.resolved).ruleset.clone()),
            name_sets: name_sets
                .map(|(name, set)| {
                    (name.to_string(), set.names.keys().map(ToString::to_string).collect())
                })
                .collect(),
            user_name: &lookup::user_name,
            taken: rules.chain(source.sets.keys().map(ToString::to_string)).collect(),
            process: &|flow| owners.of(flow),
            since: survey.since(),
            now: survey.now,
        };
        Ok(Lesson::new(rows, &survey.rows(), &host))
    }
}
