//! Rules that end at a time.
//!
//! The kernel tests the clock for each packet, so such a rule ends with no process running. From then
//! on it is taken out of every ruleset before that is judged. So all ends that the evaluator meets
//! lie ahead, and it needs no clock.

use std::ops::Range;

use jiff::Timestamp;
use rustc_hash::FxHashSet;

use super::names::frame_direction;
use super::{Comparison, Expr, POLICY_TABLE, Rule, Ruleset, Source, Table, number};

impl Rule {
    /// When it stops matching, if the agent has given it an end.
    pub fn end(&self) -> Option<Timestamp> {
        self.test_of_time().map(|(_, end)| end)
    }

    /// That, and where among its expressions it is tested.
    pub(super) fn test_of_time(&self) -> Option<(Range<usize>, Timestamp)> {
        let is_load = |expr: &Expr| expr.loads(Source::TIME);
        let at =
            self.unusual_exprs().iter().position(is_load).filter(|_| self.is_compiled_here())?;
        let [_, Expr::Other { name, .. }, Expr::Compare { op: Comparison::Less, value, .. }] =
            self.exprs().get(at..at + 3)?
        else {
            return None;
        };
        let end = Timestamp::from_second((number(value) / 1_000_000_000).try_into().ok()?).ok()?;
        (name == "byteorder").then_some((at..at + 3, end))
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.end().is_some_and(|end| end <= now)
    }
}

impl Ruleset {
    /// When the first of its rules ends.
    pub fn first_end(&self) -> Option<Timestamp> {
        self.table(POLICY_TABLE)?.rules().filter_map(|(_, rule)| rule.end()).min()
    }

    /// Without the rules that have ended, and what of ours was there only for them.
    #[must_use]
    pub fn without_ended(mut self, now: Timestamp) -> Self {
        if self.first_end().is_some_and(|end| end <= now) {
            self.table_mut(POLICY_TABLE).into_iter().for_each(|table| table.remove_ended(now));
        }
        self
    }
}

impl Table {
    fn remove_ended(&mut self, now: Timestamp) {
        let ended = self.rules().filter(|(_, rule)| rule.has_ended(now));
        // Only the jumps to a rule's own chain test the time, so that chain goes by its unit.
        let units = FxHashSet::from_iter(ended.filter_map(|(_, rule)| Some(rule.unit()?.version)));
        let goes = |rule: &mut Rule| {
            rule.has_ended(now) || rule.unit().is_some_and(|unit| units.contains(&unit.version))
        };
        let (mut freed, mut emptied) = (FxHashSet::default(), FxHashSet::default());
        for chain in &mut self.chains {
            let gone = Vec::from_iter(chain.rules.extract_if(.., goes));
            freed.extend(gone.iter().flat_map(Rule::references));
            emptied.extend((!gone.is_empty() && chain.rules.is_empty()).then(|| chain.as_name()));
        }
        let used: FxHashSet<_> = self.references().into_values().flatten().collect();
        self.chains.retain(|chain| {
            let is_needed = frame_direction(&chain.name).is_some() || chain.drops_by_policy;
            let name = chain.as_name();
            is_needed || !chain.ours || !emptied.contains(&name) || used.contains(&name)
        });
        // A set and its aliases stay or go together.
        let needed = self.sets.iter().filter(|set| {
            let is_edited = !set.is_volatile() && set.elements.iter().any(|member| !member.ours);
            let is_freed = set.alias.is_some() || freed.contains(&set.as_name());
            !set.ours || is_edited || !is_freed || used.contains(&set.as_name())
        });
        let needed = FxHashSet::from_iter(needed.map(|set| set.origin().to_owned()));
        self.sets.retain(|set| needed.contains(set.origin()));
        self.supply();
    }
}
