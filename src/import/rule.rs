//! One rule of someone else's firewall, as a reader builds it up test by test.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::facts;
use super::firewall::Origin;
use crate::policy::{Action, Cap, Helper, Limit, Translation};
use crate::render::{Key, Pattern};
use crate::ruleset::Step;
use crate::traffic::{Direction, Field, Protocol, Span, Traffic};

const LIMIT: &str = "a limit, other than one whose excess gets the default";
/// A source lists users one by one.
const MOST_OWNERS: u128 = 64;

#[derive(Clone)]
pub struct Rule {
    pub origin: Origin,
    pub comment: Option<String>,
    pub matches: Traffic,
    /// The tests in `matches` that a source cannot make, by name.
    pub unstatable: Vec<String>,
    /// Kept only where it accepts what is within them, or stops what is over one.
    pub bounds: Bounds,
    /// Whether it tests for a sender's hardware address, and for any other than the given one. That test
    /// is taken to hold or fail for good, since comparing both ways for each host would multiply the work.
    pub mac: Option<bool>,
    pub helper: Option<Helper>,
    pub logs: bool,
    pub stops_tracking: bool,
    /// What it does to packets besides a verdict, NAT or a helper, in words.
    pub side_effect: Option<String>,
    pub then: Step,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Bounds {
    pub limit: Option<Limit>,
    pub cap: Option<Cap>,
    /// Whether the rule matches what exceeds them.
    pub is_over: bool,
}

impl Bounds {
    pub fn rate(limit: Limit, is_over: bool) -> Self {
        Self { limit: Some(limit), cap: None, is_over }
    }

    pub fn open(connections: u32, per_source: bool, is_over: bool) -> Self {
        Self {
            limit: None,
            cap: Some(Cap { connections, per_source }).filter(|_| connections > 0),
            is_over,
        }
    }

    pub fn is_any(self) -> bool {
        self.limit.is_some() || self.cap.is_some()
    }

    fn within(self) -> Traffic {
        let rate = self.limit.map(|Limit { count, period, burst, per_source }| {
            Traffic::below_limit(count.into(), period as u64, burst, per_source)
        });
        let open = self.cap.map(|cap| Traffic::below_cap(cap.connections, cap.per_source));
        Traffic::all_of(rate.into_iter().chain(open))
    }
}

impl Rule {
    /// A rule that matches everything and does nothing.
    pub fn new(origin: Origin) -> Self {
        let (comment, unstatable, bounds, mac, helper, logs, stops_tracking, side_effect) =
            Default::default();
        let (matches, then) = (Traffic::EVERYTHING, Step::Continue);
        Self {
            origin,
            comment,
            matches,
            unstatable,
            bounds,
            mac,
            helper,
            logs,
            stops_tracking,
            side_effect,
            then,
        }
    }

    pub fn require(&mut self, test: &Traffic, negated: bool) {
        self.matches = if negated { &self.matches - test } else { &self.matches & test };
    }

    /// Adds a test that may hold or fail for any packet. It is taken to fail.
    pub fn require_unknown(&mut self, what: &str) {
        self.note_unstatable(what);
        self.require(&unknown_condition(), false);
    }

    /// Adds a test that holds only in unusual cases, as for a sender who exceeds some limit.
    /// `negated` turns it round.
    pub fn require_unusual(&mut self, what: &str, negated: bool) {
        self.note_unstatable(what);
        self.require(&(&facts::unusual() & &unknown_condition()), negated);
    }

    /// Adds a limit. One that a source cannot state has no `limit` or `cap`.
    pub fn require_bounds(&mut self, more: Bounds) {
        let Bounds { limit, cap, is_over } = self.bounds;
        let is_repeated = limit.and(more.limit).is_some() || cap.and(more.cap).is_some();
        if !more.is_any() || is_repeated || (self.bounds.is_any() && (is_over || more.is_over)) {
            return self.require_unusual("this limit", !more.is_over);
        }
        self.bounds = Bounds { limit: limit.or(more.limit), cap: cap.or(more.cap), ..more };
    }

    /// Has it give connections the kernel's helper of this name.
    pub fn assign_helper(&mut self, name: &str) {
        self.helper = Helper::ALL.into_iter().find(|helper| helper.name() == name);
        if self.helper.is_none() {
            self.side_effect = Some(format!("the `{name}` helper"));
        }
    }

    pub fn note_unstatable(&mut self, what: &str) {
        if !self.unstatable.iter().any(|known| known == what) {
            self.unstatable.push(what.into());
        }
    }

    /// Settles what depends on the whole rule.
    #[must_use]
    pub fn finished(mut self) -> Self {
        facts::OWNER.into_iter().for_each(|field| self.hide_if_wide(field));
        if let Step::Translate(translation) = self.then {
            self.then = Step::Translate(self.as_statable(translation));
        }
        if let Some(negated) = self.mac {
            // A rule for one host checks that nobody poses as it, and as a rule nobody does.
            if negated || !self.has_one_sender() {
                self.matches = Traffic::NOTHING;
            }
        }
        let bounds = self.bounds;
        let is_statable = match self.then {
            Step::Decide(Action::Allow) => !bounds.is_over,
            Step::Decide(_) | Step::Jump(_) | Step::Goto(_) => bounds.is_over,
            Step::Translate(_) | Step::Return | Step::Continue => false,
        };
        if bounds.is_any() && is_statable && self.side_effect.is_none() {
            self.note_unstatable(LIMIT);
            self.require(&bounds.within(), bounds.is_over);
        } else if bounds.is_any() {
            self.bounds = Bounds::default();
            self.require_unusual(LIMIT, !bounds.is_over);
        }
        self
    }

    fn has_one_sender(&self) -> bool {
        let patterns = Pattern::all_of(&self.matches, Direction::Forward);
        patterns.iter().all(|it| matches!(it.values(Key::From), [(_, only)] if only.is_single()))
    }

    /// Takes a test for a wide range of users or groups for one that cannot be worked out.
    fn hide_if_wide(&mut self, field: Field) {
        if !self.matches.tests(&[field]) {
            return;
        }
        let size =
            |spans: &[Span]| spans.iter().map(|span| span.last - span.first + 1).sum::<u128>();
        let is_wide = |(spans, _): &(Vec<Span>, Traffic)| {
            size(spans).min(size(&field.all().without(spans))) > MOST_OWNERS
        };
        if self.matches.in_fields(&[field]).split(field).iter().any(is_wide) {
            self.note_unstatable("a wide range of users or groups");
            self.matches = self.matches.read_from(&[(field, field.unnamed_twin())]);
        }
    }

    /// `translation` as an entry of `nat` has it, or else as unknown.
    fn as_statable(&self, mut translation: Translation) -> Translation {
        let is_within = |test: Traffic| self.matches.is_within(&test);
        // The kernel keeps a port that is in the range, and picks any for the others.
        if translation.kind.rewrites_destination() {
            translation
                .ports
                .take_if(|it| !it.is_single() && is_within(Field::PORT.within(&[*it])));
        }
        let ported = Span::merged(Protocol::WITH_PORTS.map(Span::one).into());
        let fits = |ports: Span| {
            (ports.is_single() || !translation.kind.rewrites_destination())
                && ports.first > 0
                && is_within(Field::PROTOCOL.within(&ported))
        };
        let is_one_host = translation.address.as_ref().is_some_and(Translation::can_name);
        match translation.ports.is_none_or(fits) && is_one_host == translation.kind.needs_address()
        {
            true => translation,
            false => Translation::unknown(translation.kind),
        }
    }

    /// Stands for a rule that may accept a packet, drop it or pass it on.
    pub fn with_any_verdict(self, what: &str) -> Vec<Self> {
        let deciding = |action| {
            let mut rule =
                Self { then: Step::Decide(action), bounds: Bounds::default(), ..self.clone() };
            rule.require_unknown(what);
            rule.finished()
        };
        vec![deciding(Action::Deny), deciding(Action::Allow)]
    }

    pub fn action(&self) -> Option<Action> {
        self.then.action()
    }
}

/// A condition that may hold or fail for any packet, independently of every other.
fn unknown_condition() -> Traffic {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    Traffic::undecided(("unknown", MADE.fetch_add(1, Relaxed)))
}
