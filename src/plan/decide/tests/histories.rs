//! Seeded histories through `decide` alone, with G1 to G4 and G6 checked after every pass.
//!
//! The checks look at the kernel and the approval files. They take no decision at its word.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::plan::hand_edits;
use crate::render::InWords;
use crate::ruleset::names::{PIN_COMMENT, rule_chain};
use crate::ruleset::{Digest, Evaluator, POLICY_TABLE, Ruleset, compile, opening};
use crate::traffic::{Field, Traffic};

const STEPS_PER_HISTORY: usize = 100;
const PORTS: [u16; 4] = [22, 80, 443, 5432];
const SETS: [&str; 2] = ["a", "b"];

struct History {
    host: Machine,
    random: Rng,
    cache: Cache,
    /// The items that each approval has removed something for.
    spent: BTreeSet<(Digest, Id)>,
    /// Whether a finished pass has seen the kernel as it is now.
    is_seen: bool,
    /// The kinds of pass that it has had, to show that the histories reach them all.
    reached: BTreeSet<&'static str>,
}

/// What the guarantees are about, as read from the kernel.
struct Facts {
    dropped: Traffic,
    /// What the rules in the allow chain and in the deny chain match.
    matched: [Traffic; 2],
    members: BTreeMap<String, Vec<Span>>,
    /// The ports of the pins, each of which is named after its port.
    pins: BTreeSet<u16>,
}

#[test]
fn random_histories_keep_g1_to_g4_and_g6() {
    let number =
        |name, usual: usize| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (steps, first) = (number("FWAGENT_TEST_STEPS", 3000), number("FWAGENT_TEST_FIRST_SEED", 0));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let seeds = first..first + steps.div_ceil(STEPS_PER_HISTORY);
    let share = |at| seeds.clone().skip(at).step_by(threads).flat_map(run).collect::<BTreeSet<_>>();
    let reached: BTreeSet<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|at| scope.spawn(move || share(at))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert_eq!(Vec::from_iter(reached), ["approved", "command", "crash", "safe", "undo"]);
}

fn run(seed: usize) -> impl Iterator<Item = &'static str> {
    let mut history = History {
        host: Machine::new(),
        random: Rng::with_seed(seed as u64),
        cache: Cache::default(),
        spent: BTreeSet::new(),
        is_seen: false,
        reached: BTreeSet::new(),
    };
    history.host.settings.pins = vec![pin("port-22", 22)];
    history.commit();
    for step in 0..STEPS_PER_HISTORY {
        if let Err(broken) = history.step() {
            let told = history.host.log.iter().map(|entry| {
                let lines = entry.added.iter().chain(&entry.removed).chain(&entry.staged);
                let lines = Vec::from_iter(lines.map(|line| &line.summary));
                format!("{} {}: {} {lines:?}\n", entry.time, entry.event, entry.message)
            });
            panic!("{}seed {seed}, step {step}: {broken}", String::from_iter(told));
        }
    }
    history.reached.into_iter()
}

impl History {
    /// Either something happens to the host, or a pass runs.
    fn step(&mut self) -> Result<(), String> {
        self.host.wait(self.random.u64(1..10));
        let port = self.random.choice(PORTS).unwrap();
        let action = if self.random.bool() { Allow } else { Deny };
        match self.random.u8(..48) {
            0..=9 => self.commit(),
            10..=17 => self.approve(),
            18 | 19 => {
                self.host.add_by_hand(action, port);
                self.is_seen = false;
            }
            20 => {
                self.host.delete_by_hand(self.random.choice(["p", "q", "by hand"]).unwrap());
                self.is_seen = false;
            }
            21 => self.host.policy = None,
            22 => self.host.settings.additions = self.random.u8(..4) > 0,
            23 => self.host.settings.pins = vec![pin(&format!("port-{port}"), port)],
            _ => return self.pass(action, port),
        }
        Ok(())
    }

    /// Runs some request, which may fail or die.
    fn pass(&mut self, action: policy::Action, port: u16) -> Result<(), String> {
        let (mut before, flags) = (None, vec![("port".into(), port.to_string())]);
        let mut request = if self.random.bool() { SYNC } else { Request::Apply { file: None } };
        match self.random.u8(..32) {
            // What was lost must come back, so the guarantees count from before the loss.
            0..=2 if self.is_seen => {
                before = Some(self.facts(&self.host.kernel));
                self.host.kernel.tables.clear();
                if self.random.bool() {
                    self.host.reboot();
                    request = Request::Restore;
                }
            }
            3 | 4 => request = ROLLBACK,
            5 => {
                let to = self.random.choice(self.host.snapshots.keys()).map(u64::to_string);
                request = Request::Rollback { to, exact: self.random.bool(), dry_run: false };
            }
            6 => request = self.random.choice([HOLD, Request::Disable]).unwrap(),
            7..=11 => request = RESUME,
            12 => request = Request::Confirm,
            13 => request = Request::Emergency { action, flags, reason: None },
            14 => {
                let seen = self.host.records.seen.as_ref();
                let rules = seen.map(|seen| hand_edits::emergency_rules(&seen.ruleset));
                let items = rules.into_iter().flatten().map(|(id, _)| id).take(1).collect();
                request = Request::Revoke { items, reason: None };
            }
            15 => request = Request::Plan,
            _ => {}
        }
        self.host.failing.clear();
        match self.random.u8(..16) {
            _ if before.is_some() => {}
            0 | 1 => self.host.fuse = Some(self.random.usize(..9)),
            2 => {
                let attempts =
                    [Attempt::Undo, Attempt::Check, Attempt::Change, Attempt::BareChange];
                let cause = self.random.choice([Cause::Refused, Cause::Other]).unwrap();
                let failing = attempts.into_iter().filter(|_| self.random.bool());
                self.host.failing = failing.map(|attempt| (attempt, cause)).collect();
            }
            _ => {}
        }
        self.check_pass(&request, before).map_err(|broken| format!("{broken}, by {request:?}"))
    }

    fn commit(&mut self) {
        let random = &mut self.random;
        let random_match = |random: &mut Rng| {
            let matches = tcp(&Vec::from_iter(PORTS.into_iter().filter(|_| random.u8(..3) == 0)));
            let set = random.choice(SETS).filter(|_| random.bool());
            set.map_or(matches.clone(), |set| from_set(set, matches))
        };
        let old = self.host.policy.clone().unwrap_or_else(|| source([]));
        let mut rules = Vec::new();
        for name in ["p", "q", "r", "s"] {
            let action = if random.u8(..3) == 0 { Deny } else { Allow };
            let except = Vec::from_iter((random.u8(..6) == 0).then(|| random_match(random)));
            let kept = old.rules.iter().find(|rule| rule.name.as_str() == name);
            rules.extend(match random.u8(..6) {
                0 => None,
                1 | 2 => Some(policy::Rule { except, ..rule(name, action, random_match(random)) }),
                _ => kept.map(|rule| (**rule).clone()),
            });
        }
        let inbound = if random.u8(..6) == 0 { Allow } else { Deny };
        let defaults = Defaults { inbound, ..Defaults::default() };
        let mut policy = Policy { defaults, sets: old.sets, ..source(rules) };
        for set in SETS {
            if !policy.sets.contains_key(&set.parse().unwrap()) || random.u8(..3) == 0 {
                let members = Vec::from_iter([1, 3, 5].into_iter().filter(|_| random.bool()));
                policy = with_set(policy, set, &members);
            }
        }
        self.host.publish(policy);
    }

    /// Places an approval of the plan, or of some of its items. Old files stay, to be tried again.
    fn approve(&mut self) {
        let mut approval = self.host.approval();
        if let Target::Items(items) = &mut approval.target {
            if self.random.bool() {
                items.retain(|_| self.random.bool());
            } else if self.random.bool() {
                approval.target = Target::Plan(Id::of(items.iter()));
            }
        }
        approval.confirm_within = (self.random.u8(..4) == 0).then_some(Duration::from_secs(40));
        self.host.approvals.push(approval);
    }

    fn check_pass(&mut self, request: &Request, before: Option<Facts>) -> Result<(), String> {
        // A disabled host has no tables, and the guarantees count from those that it had.
        let kept = self.host.records.seen.as_ref().filter(|_| self.host.kernel.tables.is_empty());
        let tables = kept.map_or(&self.host.kernel, |seen| &seen.ruleset);
        let (before, could_be_overdue) =
            (before.unwrap_or_else(|| self.facts(tables)), self.is_overdue());
        let ran = self.host.run(request);
        let after = self.facts(&self.host.kernel);
        let has_finished = !ran.has_crashed && ran.refusal.is_none() && ran.summary.error.is_none();
        self.is_seen =
            has_finished && matches!(request, Request::Sync { .. } | Request::Apply { .. });
        self.is_seen &= !self.host.kernel.tables.is_empty();
        let mut reach = |what| _ = self.reached.insert(what);
        ran.has_crashed.then(|| reach("crash"));

        let is_command = request.needs() == Needs::Nothing
            && !matches!(request, Request::Restore | Request::Confirm | Request::Hold { .. });
        let mut is_approved = false;
        match &ran.authority {
            Some(Authority::Command) if is_command => reach("command"),
            Some(Authority::Undo) if could_be_overdue => reach("undo"),
            Some(Authority::Approved(spent)) => {
                reach("approved");
                is_approved = true;
                self.check_g6(spent)?;
            }
            Some(Authority::Safe) => reach("safe"),
            None => {}
            Some(other) => return Err(format!("{request:?} acted as {other:?}")),
        }
        let is_excepted = matches!(ran.authority, Some(Authority::Command | Authority::Undo));
        if !is_excepted && !self.host.kernel.tables.is_empty() {
            self.check_g3(&before, &after)?;
            if !is_approved {
                check_g1(&before, &after)?;
                let cut = (&after.dropped - &before.dropped).without_loopback();
                ensure(cut.is_empty(), "G2: traffic was cut without approval")?;
            }
        }
        let is_whole = self.host.has_what_its_rules_name();
        ensure(is_whole, "the kernel would have refused a rule that names something missing")?;
        if !is_approved && !self.host.kernel.tables.is_empty() {
            ensure(before.pins.is_subset(&after.pins), "G4: a pin went without approval")?;
        }
        let pinned = Traffic::union_of(after.pins.iter().copied().map(to_port));
        ensure(!pinned.overlaps(&after.dropped), "G4: a pinned port is closed")
    }

    /// The deadline may be in the journal of a commit that was interrupted.
    fn is_overdue(&self) -> bool {
        let in_journal = match &self.host.records.journal {
            Pending::Found(journal, _) => journal.probation.as_ref().and_then(|it| it.confirm_by),
            _ => None,
        };
        in_journal.into_iter().chain(self.host.deadline()).any(|end| end <= self.host.now)
    }

    fn check_g3(&self, before: &Facts, after: &Facts) -> Result<(), String> {
        let opened = (&before.dropped - &after.dropped).without_loopback();
        if opened.is_empty() {
            return Ok(());
        }
        let nothing = source([rule("all", Deny, tcp(&[]))]);
        let asked =
            compile(Some(self.host.policy.as_ref().unwrap_or(&nothing)), &self.host.settings.pins);
        let unasked = &opened & &self.cache.dropped_remotely(&asked);
        ensure(unasked.is_empty(), &format!("G3: nobody asked for {}", unasked.in_words()))
    }

    fn check_g6(&mut self, spent: &[(Digest, BTreeSet<Id>)]) -> Result<(), String> {
        for (content, items) in spent {
            let file = self.host.approvals.iter().find(|file| file.content() == *content);
            let is_named = match &file.ok_or("G6: no such approval")?.target {
                Target::Items(named) => items.is_subset(named),
                Target::Plan(id) => items.is_empty() || self.is_plan(*id, items, *content),
            };
            ensure(is_named, "G6: an approval was spent on what it does not name")?;
            for item in items {
                ensure(self.spent.insert((*content, *item)), "G6: an approval was spent twice")?;
            }
        }
        Ok(())
    }

    /// Whether `items`, with those that the file was spent on before, make up the plan `id`.
    fn is_plan(&self, id: Id, items: &BTreeSet<Id>, content: Digest) -> bool {
        let earlier = self.spent.iter().filter(|(file, _)| *file == content).map(|(_, item)| item);
        Id::of(items.iter().chain(earlier).collect::<BTreeSet<_>>()) == id
    }

    fn facts(&self, kernel: &Ruleset) -> Facts {
        let table = kernel.table(POLICY_TABLE).cloned().unwrap_or_default();
        let evaluator = Evaluator::new(&table, &self.cache);
        let matched = [Allow, Deny].map(|action| {
            let chain = table.chain(&rule_chain(Direction::Inbound, action).name);
            let outcomes = chain.iter().flat_map(|it| &it.rules).map(|rule| evaluator.rule(rule));
            let decided = Traffic::union_of(outcomes.map(|it| &it.accept | &it.drop));
            &decided & &opening(Direction::Inbound)
        });
        let sets =
            table.sets.iter().filter(|set| SETS.iter().any(|name| set.name.starts_with(name)));
        let comments = table.rules().filter_map(|(_, rule)| rule.comment());
        Facts {
            dropped: self.cache.dropped_remotely(kernel),
            members: sets.map(|set| (set.name.clone(), set.spans())).collect(),
            pins: comments
                .filter_map(|it| it.strip_prefix(PIN_COMMENT)?.strip_prefix("port-")?.parse().ok())
                .collect(),
            matched,
        }
    }
}

/// A rule may give way to one that does all that it did, so this goes by what rules match. A new
/// member of a set in an `except` narrows a rule without removing anything.
fn check_g1(before: &Facts, after: &Facts) -> Result<(), String> {
    let mut gained = Vec::new();
    for (name, new) in &after.members {
        let old = before.members.get(name).map_or(&[][..], Vec::as_slice);
        ensure(old.iter().all(|member| member.without(new).is_empty()), "G1: a member went")?;
        gained.extend(new.iter().flat_map(|member| member.without(old)));
    }
    let newcomers = Field::from(crate::traffic::Family::V4).within(&Span::merged(gained));
    let lost = [0, 1].map(|at| &(&before.matched[at] - &after.matched[at]) - &newcomers);
    ensure(lost.iter().all(Traffic::is_empty), "G1: a rule went without approval")
}

fn to_port(port: u16) -> Traffic {
    let service = &Field::PROTOCOL.is(Protocol::TCP.0) & &Field::PORT.is(port);
    (&service & &opening(Direction::Inbound)).without_loopback()
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
