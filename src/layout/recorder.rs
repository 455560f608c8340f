//! The recorder's rules: which packets go to which tally.
//!
//! They stand behind the baseline, so a packet of an established connection meets none of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::policy::Action;
use crate::ruleset::names::{
    RECORDER_COMMENT, RECORDER_PREFIX, STAGED_COMMENT, Slot, base_chain, default_slot,
    frame_direction, holds_denies, plain_chain, staged_chain,
};
use crate::ruleset::tally::{Page, Post, Tally};
use crate::ruleset::{
    Cache, Chain, ChainRef, Digest, Evaluator, Expr, Name, Owner, Role, Rule, Set, SetRef, Source,
    Table, Unit, Verdict, condition, dns_tap, share_of, sieve,
};
use crate::traffic::{Direction, State, Traffic};

/// The slot of the rules that go ahead of any hand rule, which could otherwise take their packets.
pub(super) const GATE: u32 = 0;
/// How many deny rules with a set are repeated in a sieve. Their sets may be too large to outline.
const MOST_REPEATED: usize = 16;

/// What the recorder is to look out for, besides what the live rules drop.
#[derive(Default)]
pub struct Watch<'a> {
    /// The directions whose default waits to be closed.
    pub defaults: Vec<Direction>,
    /// The most that the other staged items can close.
    pub traffic: Traffic,
    /// The staged allow rules that have a limit, as the table `desired` has them.
    pub limits: Vec<(Direction, &'a Rule)>,
    pub desired: Option<&'a Table>,
}

/// The recorder for the policy table `live`, as a table of its own. It keeps those pages of the
/// `present` one that are not `full`.
pub fn build(live: &Table, watch: &Watch<'_>, present: &Table, full: &BTreeSet<String>) -> Table {
    // What is looked up tells `learn` the names behind the outbound flows.
    let records_outbound =
        is_closed(live, Direction::Outbound) || watch.defaults.contains(&Direction::Outbound);
    let output = if records_outbound { tap() } else { tap_for_names(live) };
    let mut builder = Builder { live, watch, present, full, unit: unit(), output };
    Direction::NAMED.into_iter().for_each(|direction| builder.record(direction));
    builder.output
}

/// The DNS tap as a table of its own, or an empty table if `live` has no host names.
pub fn tap_for_names(live: &Table) -> Table {
    let has_names = live.resolved_sets().any(|(subject, _)| subject.is_name());
    if has_names { tap() } else { Table::default() }
}

fn tap() -> Table {
    let chains = dns_tap::rules().map(|(chain, exprs)| {
        let mut rule = Rule::commented(exprs, RECORDER_COMMENT);
        rule.owner = Some(Owner { unit: unit(), slot: 0 });
        Chain { rules: vec![rule], ..chain }
    });
    Table { chains: chains.into(), ..Table::default() }
}

/// The name and the version are stored with the rules, so they never change.
fn unit() -> Arc<Unit> {
    Arc::new(Unit {
        role: Role::Counting,
        name: "trial".into(),
        version: Digest::of(["trial"]),
        action: Action::Allow,
        summary: RECORDER_COMMENT.into(),
    })
}

/// Whether the default for `direction` drops or rejects.
pub fn is_closed(table: &Table, direction: Direction) -> bool {
    default_drops_at(table, direction, default_slot(direction))
}

/// Whether the default for `direction` drops invalid packets before any rule sees them.
pub fn drops_invalid(table: &Table, direction: Direction) -> bool {
    default_drops_at(table, direction, Slot::Invalid)
}

fn default_drops_at(table: &Table, direction: Direction, slot: Slot) -> bool {
    let mut rules = table.chain(&base_chain(direction).name).into_iter().flat_map(|it| &it.rules);
    rules.any(|rule| {
        rule.slot() == Some(slot as u32)
            && rule.unit().is_some_and(|it| it.role == Role::Default && it.action != Action::Allow)
    })
}

/// The deny rules and the hand rules that `direction`'s packets meet, in no particular order.
pub fn may_drop(table: &Table, direction: Direction) -> impl Iterator<Item = &Rule> {
    let base = base_chain(direction).name;
    let is_met =
        move |chain: &&Chain| chain.name == base || frame_direction(&chain.name) == Some(direction);
    table.chains.iter().filter(is_met).flat_map(|chain| &chain.rules).filter(|rule| {
        rule.unit().is_none_or(|unit| unit.role == Role::Rule && unit.action != Action::Allow)
    })
}

struct Builder<'a> {
    live: &'a Table,
    watch: &'a Watch<'a>,
    present: &'a Table,
    full: &'a BTreeSet<String>,
    unit: Arc<Unit>,
    output: Table,
}

impl Builder<'_> {
    fn record(&mut self, direction: Direction) {
        let (base, denies) = (base_chain(direction), self.tests_of_denies(direction));
        self.record_diverted(direction, &denies);
        let denied = self.sieve_of_denies(direction, denies);
        let sieve = self.sieve_of_staged(direction, denied.as_deref()).or(denied);
        let needs_default =
            is_closed(self.live, direction) || self.watch.defaults.contains(&direction);
        let is_new = condition::in_states(&[State::New, State::Untracked]);
        if needs_default {
            let jump = Expr::jump(&self.tally(direction, Post::Default));
            let exprs = [is_new.clone(), share_of(direction), vec![jump]].concat();
            self.push(&base, default_slot(direction) as u32, exprs, RECORDER_COMMENT);
        }
        // Without a connection, a packet cannot be told to be published.
        if (needs_default || sieve.is_some()) && direction != Direction::Published {
            let jump = Expr::jump(&self.tally(direction, Post::Invalid));
            let exprs = [condition::in_states(&[State::Invalid]), vec![jump]].concat();
            self.push(&base, GATE, exprs, RECORDER_COMMENT);
        }
        if let Some(sieve) = sieve {
            let exprs = [is_new, share_of(direction), vec![Expr::jump(&sieve)]].concat();
            self.push(&base, GATE, exprs, RECORDER_COMMENT);
        }
    }

    /// Notes the connections that our NAT diverts just before the deny rules are asked about them.
    fn record_diverted(&mut self, direction: Direction, denies: &[Vec<Expr>]) {
        let asks_denies =
            |rule: &Rule| rule.role() == Some(Role::Nat) && rule.target().is_some_and(holds_denies);
        let places = Vec::from_iter(self.live.rules().filter(|(_, rule)| asks_denies(rule)));
        let (share, denies) = match direction {
            _ if places.is_empty() => return,
            Direction::Inbound => (condition::is_local(Source::TO_TYPE), denies),
            Direction::Forward => (condition::is_remote(Source::TO_TYPE), &[][..]),
            Direction::Outbound | Direction::Published => return,
        };
        let tests = [&sieve::conditions(&self.watch.traffic, direction), denies].concat();
        let sieve = plain_chain(format!("{RECORDER_PREFIX}{direction}_nat"));
        for (chain, rule) in places.into_iter().filter(|_| !tests.is_empty()) {
            let exprs = [share.clone(), vec![Expr::jump(&sieve.name)]].concat();
            self.push(chain, rule.slot().unwrap_or_default(), exprs, RECORDER_COMMENT);
        }
        self.fill_sieve(&sieve, Tally { direction, post: Post::Diverted }, tests, RECORDER_COMMENT);
    }

    /// The conditions that between them hold for all that a rule may drop.
    fn tests_of_denies(&self, direction: Direction) -> Vec<Vec<Expr>> {
        let (mut tests, mut outlined) = (Vec::new(), Vec::new());
        for rule in may_drop(self.live, direction) {
            let has_set = rule.references().iter().any(|name| matches!(name, Name::Set(_)));
            match has_set && !rule.is_by_hand() && tests.len() < MOST_REPEATED {
                true => tests.push(tests_of(rule)),
                false => outlined.push(rule),
            }
        }
        let cache = Cache::default();
        let evaluator = Evaluator::new(self.live, &cache);
        let dropped = Traffic::union_of(outlined.into_iter().map(|rule| evaluator.rule(rule).drop));
        tests.extend(sieve::conditions(&dropped, direction));
        tests
    }

    /// The name of the chain that picks out what passes those `tests`, if there are any.
    fn sieve_of_denies(&mut self, direction: Direction, tests: Vec<Vec<Expr>>) -> Option<String> {
        (!tests.is_empty()).then(|| {
            let chain = plain_chain(format!("{RECORDER_PREFIX}{direction}_denies"));
            self.start_sieve(&chain, direction, RECORDER_COMMENT);
            self.fill_sieve(
                &chain,
                Tally { direction, post: Post::Sieve },
                tests,
                RECORDER_COMMENT,
            );
            chain.name
        })
    }

    /// The same for what a staged item may drop. All else goes on to the chain `next`.
    fn sieve_of_staged(&mut self, direction: Direction, next: Option<&str>) -> Option<String> {
        let (watch, chain) = (self.watch, staged_chain(direction));
        let tests = sieve::conditions(&watch.traffic, direction);
        let mut limits = watch.limits.iter().filter(|(way, _)| *way == direction).peekable();
        if tests.is_empty() && limits.peek().is_none() {
            return None;
        }
        self.start_sieve(&chain, direction, STAGED_COMMENT);
        for (_, rule) in limits {
            let copy = self.rehearse(rule, direction);
            self.push(&chain, 0, copy, STAGED_COMMENT);
        }
        self.fill_sieve(&chain, Tally { direction, post: Post::Sieve }, tests, STAGED_COMMENT);
        next.into_iter()
            .for_each(|next| self.push(&chain, 0, vec![Expr::goto(next)], STAGED_COMMENT));
        Some(chain.name)
    }

    /// Published packets share their base chain with the forwarded ones, and have their own sieve.
    fn start_sieve(&mut self, chain: &Chain, direction: Direction, comment: &str) {
        if direction == Direction::Forward {
            let exprs = [share_of(Direction::Published), vec![Expr::Verdict(Verdict::Return)]];
            self.push(chain, 0, exprs.concat(), comment);
        }
    }

    fn fill_sieve(&mut self, chain: &Chain, tally: Tally, tests: Vec<Vec<Expr>>, comment: &str) {
        for test in tests {
            let tally = self.tally(tally.direction, tally.post);
            self.push(chain, 0, [test, vec![Expr::goto(&tally)]].concat(), comment);
        }
    }

    /// A staged rule's expressions, with a limit and sets of their own, noting what is over it.
    fn rehearse(&mut self, rule: &Rule, direction: Direction) -> Vec<Expr> {
        let mut exprs = rule.exprs().to_vec();
        exprs.retain(|expr| !matches!(expr, Expr::Counter { .. }));
        for expr in &mut exprs {
            match expr {
                Expr::Lookup { set, .. } => self.copy_set(set, direction),
                Expr::SetUpdate(update) => self.copy_set(&mut update.set, direction),
                Expr::Verdict(verdict @ Verdict::Accept) => *verdict = Verdict::Return,
                Expr::Verdict(Verdict::Jump(ChainRef::Named(name))) => {
                    *name = self.copy_chain(name, direction)
                }
                _ => {}
            }
        }
        exprs
    }

    /// Copies a rule's own chain without its logging, and gives the copy's name.
    fn copy_chain(&mut self, name: &str, direction: Direction) -> String {
        let copy = plain_chain(format!("{}_{name}", staged_chain(direction).name));
        if self.output.chain(&copy.name).is_none() {
            let original = self.watch.desired.and_then(|desired| desired.chain(name));
            let rules = original.into_iter().flat_map(|chain| &chain.rules);
            for rule in rules.filter(|rule| !rule.exprs().iter().any(Expr::logs)) {
                let exprs = self.rehearse(rule, direction);
                self.push(&copy, 0, exprs, STAGED_COMMENT);
            }
            let excess = Expr::goto(&self.tally(direction, Post::Excess));
            self.push(&copy, 0, vec![excess], STAGED_COMMENT);
        }
        copy.name
    }

    /// Points `set` at a copy of the desired one, unless it is live.
    fn copy_set(&mut self, set: &mut SetRef, direction: Direction) {
        let SetRef::Named(name) = set else { return };
        let desired = self.watch.desired.and_then(|desired| desired.set(name));
        let Some(original) = desired.filter(|_| self.live.set(name).is_none()) else { return };
        *name = format!("{}_{name}", staged_chain(direction).name);
        if self.output.set(name).is_none() {
            self.output.sets.push(Set { name: name.clone(), ..original.clone() });
        }
    }

    /// The name of the tally's chain, which is added if it is new.
    fn tally(&mut self, direction: Direction, post: Post) -> String {
        let (tally, present, full) = (Tally { direction, post }, self.present, self.full);
        let set = |page: Page| {
            let [first, second] = page.names();
            let keeps_second = present.set(&second).is_some() && !full.contains(&second);
            if keeps_second || full.contains(&first) { second } else { first }
        };
        if self.output.chain(&tally.name()).is_none() {
            for (chain, exprs) in tally.rules(set) {
                self.push(&plain_chain(chain), 0, exprs, RECORDER_COMMENT);
            }
            self.output.sets.extend(tally.pages().map(|page| page.set(set(page))));
        }
        tally.name()
    }

    fn push(&mut self, chain: &Chain, slot: u32, exprs: Vec<Expr>, comment: &str) {
        let mut rule = Rule::commented(exprs, comment);
        rule.owner = Some(Owner { unit: self.unit.clone(), slot });
        match self.output.chains.iter_mut().find(|known| known.name == chain.name) {
            Some(known) => known.rules.push(rule),
            None => self.output.chains.push(Chain { rules: vec![rule], ..chain.emptied() }),
        }
    }
}

/// The conditions of one of our rules, which all stand ahead of its counter.
fn tests_of(rule: &Rule) -> Vec<Expr> {
    let tests = rule.exprs().iter().take_while(|expr| !matches!(expr, Expr::Counter { .. }));
    tests.cloned().collect()
}

/// Where a counting rule with this `slot` goes among the `rules` of its chain.
pub(super) fn place(slot: u32, chain: &Chain) -> usize {
    let is_gate = slot == GATE && chain.hook.is_some();
    let slot = if is_gate { Slot::Invalid as u32 } else { slot };
    let comes_later = |other: &Rule| match other.role() {
        None => is_gate,
        Some(Role::Counting) => is_gate && other.slot() != Some(GATE),
        Some(_) => other.slot() >= Some(slot),
    };
    chain.rules.iter().position(comes_later).unwrap_or(chain.rules.len())
}
