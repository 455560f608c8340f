//! A kernel and a disk in memory, which observe and execute as the agent does, and can fail or crash.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{pin, rule, source, tcp};
use crate::plan::decide::*;
use crate::plan::records::{Alert, Entry, Event, Snapshot, Stamp};
use crate::plan::{Approval, ApprovalFile, Desired, History, Id, Kind, Seen};
use crate::policy::hosts::Labels;
use crate::policy::{self, Policy};
use crate::ruleset::names::rule_chain;
use crate::ruleset::{
    Cache, Element, Generation, Name, POLICY_TABLE, Rule, Ruleset, Table, compile, first_packet,
    unremarkable,
};
use crate::traffic::{Direction, Packet, Protocol};

#[derive(Clone)]
pub struct Machine {
    pub now: Timestamp,
    pub settings: Settings,
    pub runner: Runner,
    /// `None` for a source that is invalid.
    pub policy: Option<Policy>,
    pub approvals: Vec<Approval>,
    /// Without owners, as the kernel has it.
    pub kernel: Ruleset,
    pub records: Records,
    pub snapshots: BTreeMap<u64, (Snapshot, Ruleset)>,
    pub log: Vec<Entry>,
    /// The attempts that fail, and why.
    pub failing: Vec<(Attempt, Cause)>,
    /// How many more writes, to disk or kernel, the process lives to make.
    pub fuse: Option<usize>,
    pub labels: Labels,
    pub commits: Commits,
    /// The last number given to a handle or a stamp.
    serial: u64,
}

/// All that was published. A commit's id is its number, from 1.
#[derive(Clone, Default)]
pub struct Commits(Vec<Policy>);

impl History for Commits {
    fn policy(&self, commit: &str) -> Option<(Policy, bool)> {
        Some((self.0.get(self.depth(commit)?.checked_sub(1)?)?.clone(), true))
    }

    fn parents(&self, commit: &str) -> Vec<String> {
        let parent = self.depth(commit).filter(|it| *it > 1).map(|it| (it - 1).to_string());
        parent.into_iter().collect()
    }

    fn depth(&self, commit: &str) -> Option<usize> {
        commit.parse().ok()
    }
}

/// What came of one pass.
#[derive(Default)]
pub struct Ran {
    pub summary: Summary,
    pub staged: Vec<(Id, Kind)>,
    pub alerts: Vec<Alert>,
    pub refusal: Option<String>,
    pub has_crashed: bool,
    /// The attempts that were made, in order.
    pub attempts: Vec<Attempt>,
    /// The authority of the commit that reached the kernel, if one did.
    pub authority: Option<Authority>,
}

enum Stop {
    Crashed,
    Failed(Failure),
}

impl Machine {
    pub fn new() -> Self {
        let settings = Settings {
            pins: vec![pin("ssh", 22)],
            additions: true,
            feeds: Vec::new(),
            alert_threshold: 10,
            approval_ttl: Duration::from_secs(3600),
            lock: false,
            records_flows: true,
            probes: BTreeSet::new(),
        };
        Self {
            now: Timestamp::UNIX_EPOCH,
            settings,
            runner: Runner::Daemon { is_fought: false },
            policy: None,
            approvals: Vec::new(),
            kernel: Ruleset::default(),
            records: Records::default(),
            snapshots: BTreeMap::new(),
            log: Vec::new(),
            failing: Vec::new(),
            fuse: None,
            labels: Labels::new(),
            commits: Commits::default(),
            serial: 0,
        }
    }

    pub fn publish(&mut self, policy: Policy) {
        self.commits.0.push(policy.clone());
        self.policy = Some(policy);
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub fn reboot(&mut self) {
        self.kernel = Ruleset::default();
        self.records.seen.iter_mut().for_each(|seen| seen.same_boot = false);
    }

    /// Adds a rule for this TCP port to the head of its chain, as `nft insert` would.
    pub fn add_by_hand(&mut self, action: policy::Action, port: u16) {
        let name = rule_chain(Direction::Inbound, action).name;
        let compiled = compile(Some(&source([rule("any", action, tcp(&[port]))])), &[]);
        let exprs = compiled.table(POLICY_TABLE).unwrap().chain(&name).unwrap().rules[0].exprs();
        let mut rule = Rule::commented(exprs.to_vec(), "by hand");
        rule.handle = Some(self.next_serial());
        let chains = self.kernel.table_mut(POLICY_TABLE).into_iter().flat_map(|it| &mut it.chains);
        chains.filter(|chain| chain.name == name).for_each(|it| it.rules.insert(0, rule.clone()));
    }

    pub fn delete_by_hand(&mut self, comment: &str) {
        for chain in self.kernel.tables.iter_mut().flat_map(|table| &mut table.chains) {
            chain.rules.retain(|rule| rule.comment().as_deref() != Some(comment));
        }
    }

    pub fn has_rule(&self, comment: &str) -> bool {
        self.kernel.rules().any(|(.., rule)| rule.comment().as_deref() == Some(comment))
    }

    /// Whether a new connection from 198.51.100.1 gets in.
    pub fn admits(&self, port: u16) -> bool {
        let packet = Packet {
            from: "198.51.100.1".parse().ok(),
            to: "192.0.2.1".parse().ok(),
            port: Some(port),
            source_port: Some(40_000),
            ..Packet::new(Direction::Inbound, Protocol::TCP)
        };
        let packets = unremarkable(&first_packet(&packet)).without_loopback().within_limits();
        !packets.overlaps(&Cache::default().dropped_remotely(&self.kernel))
    }

    /// The real kernel would refuse a commit that leaves this false.
    pub fn has_what_its_rules_name(&self) -> bool {
        self.kernel.rules().all(|(table, _, rule)| {
            rule.references().iter().all(|name| match name {
                Name::Set(set) => table.set(set).is_some(),
                Name::Chain(chain) => table.chain(chain).is_some(),
                Name::Object(..) => true,
            })
        })
    }

    pub fn logged(&self, event: Event) -> usize {
        self.log.iter().filter(|entry| entry.event == event).count()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.records.state.as_ref()?.deadline()
    }

    pub fn run(&mut self, request: &Request) -> Ran {
        let asked = Invocation {
            request,
            by: "test",
            command_line: CommandLine::default(),
            parse_match: |flags, _| Ok(tcp(&[flags[0].1.parse().unwrap()])),
        };
        let (mut observed, wanted) = (self.observe(request), self.wanted(request));
        let mut ran = Ran::default();
        loop {
            match self.execute(decide(&observed, &wanted, &asked), &mut ran) {
                Err(Stop::Failed(failure)) => observed.failures.push(failure),
                ended => {
                    self.fuse = None;
                    return Ran { has_crashed: ended.is_err(), ..ran };
                }
            }
        }
    }

    fn wanted(&self, request: &Request) -> Wanted {
        let (pins, fetch) = (Wanted::only(&self.settings.pins), Fetch::Done { forced: None });
        match (&self.policy, request.needs()) {
            (_, Needs::Nothing) => pins,
            (None, _) => Wanted { error: Some("the source is invalid".into()), fetch, ..pins },
            (Some(policy), _) => {
                let desired = Arc::new(Desired::new(Some(policy), &self.settings.pins));
                let (commit, labels) =
                    (Some(self.commits.0.len().to_string()), self.labels.clone());
                let history = Some(Arc::new(self.commits.clone()) as _);
                Wanted { commit, desired, labels, history, fetch, ..pins }
            }
        }
    }

    fn observe(&self, request: &Request) -> Observed {
        let list = self.snapshots.values().rev().map(|(header, _)| Ok(header.clone())).collect();
        let mut snapshots = Snapshots { list, loaded: BTreeMap::new() };
        for id in self.records.snapshots_needed(request, &snapshots) {
            let found = self.snapshots.get(&id.parse().unwrap()).cloned();
            snapshots.loaded.insert(id, found.ok_or("there is no such snapshot".into()));
        }
        let file = |(at, approval): (usize, &Approval)| {
            ApprovalFile::local(at.to_string(), Ok(approval.clone()))
        };
        Observed {
            now: self.now,
            boot: None,
            runner: self.runner,
            settings: Some(self.settings.clone()),
            live: self.kernel.clone(),
            generation: Generation(1),
            has_old_counters: false,
            culprit: None,
            full_pages: BTreeSet::new(),
            records: self.records.clone(),
            snapshots,
            approvals: self.approvals.iter().enumerate().map(file).collect(),
            networks: Vec::new(),
            resolved: Default::default(),
            shortfall: Shortfall::default(),
            warnings: Vec::new(),
            failures: Vec::new(),
        }
    }

    fn execute(&mut self, decision: Decision, ran: &mut Ran) -> Result<(), Stop> {
        let Decision { steps, ending, mut host, mut summary } = decision;
        let mut hold_before = None;
        for step in steps {
            match step {
                Step::DiscardJournal { snapshot } => {
                    let id = snapshot.unwrap().parse().unwrap();
                    self.writing()?.snapshots.remove(&id);
                    self.writing()?.records.journal = Pending::None;
                }
                Step::FinishJournal(recovered) => {
                    self.finish_journal(recovered.state, recovered.seen, recovered.entry)?
                }
                Step::SaveLedger(ledger) => {
                    self.writing()?.records.state.get_or_insert_default().ledger = ledger
                }
                Step::SaveState(state) => self.writing()?.records.state = Some(*state),
                Step::SaveSeen(tables) => self.save_seen(tables)?,
                Step::Log(entry) => self.append(entry)?,
                Step::HoldFirst { hold, previous } => {
                    (self.writing()?.records.hold, hold_before) = (Some(hold), Some(previous))
                }
                Step::EndHold(ledger) => {
                    self.writing()?.records.state.get_or_insert_default().ledger = ledger;
                    self.writing()?.records.hold = None;
                }
                Step::Try(attempt, operation) => {
                    ran.attempts.push(attempt);
                    if let Some(&(_, cause)) = self.failing.iter().find(|it| it.0 == attempt) {
                        self.records.hold = hold_before.unwrap_or(self.records.hold.take());
                        return Err(Stop::Failed(Failure { attempt, cause, message: "no".into() }));
                    }
                    self.attempt(operation, &mut host, ran)?;
                }
                Step::OfferNoUndo => host.state.offer_no_undo(),
                _ => {}
            }
        }
        host.alerts.update(&mut host.state.alerts);
        if let Some(Review::Plan { plan, recalled, .. }) = summary.review.take().map(|it| *it) {
            let items = recalled.unwrap_or(plan.staged).items;
            ran.staged = items.iter().map(|item| (item.id, item.kind)).collect();
        }
        (ran.summary, ran.alerts) = (summary, host.state.alerts.clone());
        match ending {
            Ending::Record => self.writing()?.records.state = Some(host.state),
            Ending::Forget => {}
            Ending::Refuse(why) => ran.refusal = Some(why),
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        operation: Operation,
        host: &mut Host,
        ran: &mut Ran,
    ) -> Result<(), Stop> {
        match operation {
            Operation::Check { .. } => {}
            Operation::SetHold(hold) => self.writing()?.records.hold = Some(hold),
            Operation::Upkeep(_, next) => {
                let seen = self.writing()?.load(next);
                self.save_seen(seen)?;
            }
            Operation::Commit(commit) => {
                let id = self.snapshots.last_key_value().map_or(1, |(id, _)| id + 1);
                let (snapshot, journal) =
                    commit.records(id.to_string(), commit.probes.clone(), self.records.seen_stamp);
                let is_remembered = commit.is_remembered();
                if is_remembered {
                    let pending = Pending::Found(journal.clone().into(), commit.next.clone());
                    self.writing()?.records.journal = pending;
                }
                self.writing()?.snapshots.insert(id, (snapshot, commit.before));
                let seen = self.writing()?.load(commit.next);
                ran.authority = Some(commit.write.authority().clone());
                host.state.record(&journal);
                let seen = is_remembered.then_some(seen);
                self.finish_journal(host.state.clone(), seen, Some(journal.entry))?;
            }
        }
        Ok(())
    }

    /// Makes the kernel hold `next`, and gives that with its handles.
    fn load(&mut self, mut next: Ruleset) -> Ruleset {
        let live: BTreeSet<_> = self.kernel.rules().filter_map(|(.., rule)| rule.handle).collect();
        for table in &mut next.tables {
            let old = self.kernel.table(&table.name).map(|old| old.handle);
            table.handle = old.unwrap_or_else(|| self.next_serial());
            let rules = table.chains.iter_mut().flat_map(|chain| &mut chain.rules);
            for rule in rules.filter(|rule| rule.handle.is_none_or(|it| !live.contains(&it))) {
                rule.handle = Some(self.next_serial());
            }
        }
        self.kernel = next.clone();
        self.kernel.tables.iter_mut().for_each(forget_owners);
        next
    }

    fn finish_journal(
        &mut self,
        state: State,
        seen: Option<Ruleset>,
        entry: Option<Entry>,
    ) -> Result<(), Stop> {
        seen.into_iter().try_for_each(|seen| self.save_seen(seen))?;
        self.writing()?.records.state = Some(state);
        entry.into_iter().try_for_each(|entry| self.append(entry))?;
        self.writing()?.records.journal = Pending::None;
        Ok(())
    }

    fn save_seen(&mut self, ruleset: Ruleset) -> Result<(), Stop> {
        let stamp = Stamp(self.next_serial(), 0, 0, 0);
        let records = &mut self.writing()?.records;
        (records.seen, records.seen_stamp) = (Some(Seen { ruleset, same_boot: true }), Some(stamp));
        Ok(())
    }

    fn append(&mut self, entry: Entry) -> Result<(), Stop> {
        if !self.log.contains(&entry) {
            self.writing()?.log.push(entry);
        }
        Ok(())
    }

    /// Comes before each write, any of which may be the one that the process does not live to make.
    fn writing(&mut self) -> Result<&mut Self, Stop> {
        self.fuse = self.fuse.map(|left| left.checked_sub(1).ok_or(Stop::Crashed)).transpose()?;
        Ok(self)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

fn forget_owners(table: &mut Table) {
    for chain in &mut table.chains {
        chain.ours = false;
        chain.rules.iter_mut().for_each(|rule| rule.owner = None);
    }
    for set in &mut table.sets {
        let members = set.elements.iter().map(|it| Element::new(it.span(), it.attrs().into()));
        (set.elements, set.ours) = (Arc::new(members.collect()), false);
    }
}
