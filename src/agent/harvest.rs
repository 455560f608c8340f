//! Moving what the kernel has noted to the record of flows on disk.
//!
//! This comes before a pass changes anything: the rules that are live say what became of each flow,
//! and a commit may replace the recorder's pages.

use std::cell::{LazyCell, OnceCell};

use super::connections::Census;
use super::execute::Outcome;
use super::{Agent, AgentError};
use crate::flows::{Fates, Reading, Record};
use crate::layout::{self, Layout};
use crate::plan::{self, Observation, Observed, Review, Wanted, shadows};
use crate::ruleset::tally::Page;
use crate::ruleset::{POLICY_TABLE, Table};
use crate::store::StoreError;
use crate::traffic::Flow;

pub(super) struct Harvest {
    pub record: Record,
    pub warnings: Vec<String>,
    /// Taken after the pass, for both the record and the evidence.
    pub census: OnceCell<Census>,
    /// `false` if the file is one that must not be replaced.
    may_save: bool,
}

impl Agent {
    /// Never fails, since it must not stand in the way of a rollback. Adds to `observed` which pages
    /// may be replaced.
    pub(super) fn harvest(&mut self, observed: &mut Observed, wanted: &Wanted) -> Harvest {
        let mut harvest = Harvest::of(self.store.flows());
        let reading = match self.read_pages(observed.live.table(POLICY_TABLE)) {
            Ok(reading) => reading,
            Err(error) => {
                harvest.warnings.push(format!("the recorded flows could not be read: {error}"));
                return harvest;
            }
        };
        let (record, now) = (&mut harvest.record, observed.now);
        observed.live.table(POLICY_TABLE).into_iter().for_each(|table| record.inherit(table, now));
        let news = record.news(&reading, now).named(|flow| self.names_of(flow));
        if !news.is_empty() || record.is_watching() {
            let (fates, layout) = fates(observed, wanted);
            record.absorb(&news, &fates);
            record.look(layout.recorder(), now);
        }
        // Without a valid config there is no telling how long flows are to be kept.
        self.config.iter().for_each(|config| record.expire(config.flows.keep, now));
        if self.save_harvest(&mut harvest) {
            observed.full_pages = reading.full_pages();
        }
        harvest
    }

    /// Takes note of what the recorder watches after a pass.
    pub(super) fn settle_harvest(
        &mut self,
        harvest: &mut Harvest,
        observed: &Observed,
        outcome: &mut Outcome,
    ) {
        let (tables, now) = (&outcome.host.tables, observed.now);
        harvest.note_gone_allows(observed, tables);
        if let Some(table) = tables.live.table(POLICY_TABLE).filter(|_| outcome.is_recorded) {
            let (recorder, watching) =
                (tables.layout.recorder(), outcome.summary.watching.as_ref());
            harvest.record.settle(table.handle, recorder, watching, now);
            if recorder != Layout::default().recorder() {
                harvest.record.begin(now);
            }
            if watching.is_some_and(|wanted| wanted.recorder != recorder) {
                harvest.warnings.push(UNRECORDED.into());
            }
            if harvest.record.needs_open_connections(now) {
                harvest.note_open(outcome.summary.review.as_deref(), observed);
            }
            self.save_harvest(harvest);
        }
        self.overflowed = harvest.record.overflowed;
        outcome.summary.warnings.append(&mut harvest.warnings);
    }

    pub(super) fn read_pages(&mut self, table: Option<&Table>) -> Result<Reading, AgentError> {
        let mut reading = Reading { table: table.map_or(0, |it| it.handle), pages: Vec::new() };
        for (page, set) in table.map(Page::all_in).unwrap_or_default() {
            let notes = self.kernel.read_notes(page, &set)?;
            reading.pages.push((page, set, notes));
        }
        Ok(reading)
    }

    /// Says whether the record on disk is now up to date.
    pub(super) fn save_harvest(&self, harvest: &mut Harvest) -> bool {
        if harvest.may_save && harvest.record.is_new {
            match self.store.save_flows(&harvest.record) {
                Ok(()) => harvest.record.is_new = false,
                Err(error) => {
                    harvest.warnings.push(error.to_string());
                    harvest.may_save = false;
                }
            }
        }
        harvest.may_save
    }
}

const UNRECORDED: &str = "some flows are not being recorded: the kernel has refused the recorder (it needs the nft_socket module), or one of its chains has a hand edit";

/// What the live rules do to flows, and their layout.
pub(super) fn fates(observed: &Observed, wanted: &Wanted) -> (Fates, Layout) {
    let live = plan::owned_tables(observed, &wanted.desired);
    let seen = observed.records.seen.as_ref().map(|seen| &seen.ruleset);
    let earlier = seen.filter(|seen| plan::distance(seen, &live) > 0).cloned();
    let (rules, layout) = layout::up(live);
    let earlier = earlier.map(|mut seen| {
        observed.resolved.fill(&mut seen);
        layout::up(seen).0
    });
    // A rule may have ended at any time since the last look, as a hand edit may have come.
    let has_ended = rules.first_end().is_some_and(|end| end <= observed.now);
    let earlier = earlier.or_else(|| has_ended.then(|| rules.clone()));
    let fates =
        earlier.into_iter().fold(Fates::new(rules.without_ended(observed.now)), Fates::edited_from);
    (fates, layout)
}

impl Harvest {
    /// Compares what the last pass left with the `tables` that this one leaves.
    fn note_gone_allows(&mut self, observed: &Observed, tables: &Observation) {
        let seen = observed.records.seen.as_ref().and_then(|it| it.ruleset.table(POLICY_TABLE));
        let left = tables.live.table(POLICY_TABLE).zip(tables.base.table(POLICY_TABLE));
        let Some((seen, (live, logical))) = seen.zip(left) else { return };
        if shadows::keeps_all_of(seen, live) {
            return;
        }
        let freed = shadows::freed(&layout::flattened(seen), &layout::flattened(live));
        if !freed.is_empty() {
            self.record.unshadow(shadows::counters_accepting(logical, &freed), observed.now);
        }
    }

    /// Takes in the open connections that the plan under `review` would not admit again.
    pub fn note_open(&mut self, review: Option<&Review>, observed: &Observed) {
        let Some(Review::Plan { plan, desired, cache, .. }) = review else { return };
        if plan.staged.is_empty() {
            return;
        }
        match &self.census.get_or_init(|| Census::take(&observed.resolved, &plan.next)).answered {
            Ok(open) => {
                let stops = LazyCell::new(|| plan.stops(desired, cache));
                let stopped = open.iter().filter(|it| it.may_be_in(&stops));
                self.record.note_open(stopped.map(|it| Flow::from(&it.packet())), observed.now);
            }
            Err(error) => {
                self.warnings.push(format!("the open connections could not be read: {error}"))
            }
        }
    }

    fn of(stored: Result<Option<Record>, StoreError>) -> Self {
        let is_damaged = matches!(stored, Err(StoreError::Damaged { .. }));
        let may_save = stored.is_ok() || is_damaged;
        let warning = stored.as_ref().err().map(|error| format!("{error}; going on without it"));
        let mut record = stored.ok().flatten().unwrap_or_default();
        record.is_new = is_damaged;
        Self { record, warnings: Vec::from_iter(warning), census: OnceCell::new(), may_save }
    }
}
