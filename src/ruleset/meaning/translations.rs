//! What the NAT of a ruleset makes of connections, and which of them then pass.
//!
//! Connections are given as they were dialled, [marked](Translation::mark) with what becomes of them.

use rustc_hash::FxHashSet;

use super::{Cache, Evaluator};
use crate::policy::Translation;
use crate::ruleset::names::is_hairpin;
use crate::ruleset::{Chain, Ruleset, Table};
use crate::traffic::{Field, Traffic, Translated};

#[derive(Clone, Default)]
pub struct Translations {
    /// What is sent elsewhere as it arrives.
    pub diverted: Traffic,
    /// What is translated later on. That is as it stands after any DNAT on arrival.
    pub rewritten: Traffic,
    /// The packets that our hairpins masquerade. `diverted` tells of those, and `rewritten` does not.
    pub hairpinned: Traffic,
    /// What is dropped before it is routed.
    pub stopped: Traffic,
    /// For each mark of `diverted`, what holds for its packets afterwards.
    arrivals: Traffic,
}

impl Translations {
    pub fn of<'t>(tables: impl IntoIterator<Item = &'t Table>, cache: &Cache) -> Self {
        let tables = Vec::from_iter(tables);
        if !tables.iter().any(|table| table.has_nat()) {
            return Self::default();
        }
        let (mut all, mut by_chain) = (Self::default(), Vec::new());
        for table in &tables {
            let evaluator = Evaluator::new(table, cache);
            for (chain, hook) in table.chains.iter().filter_map(|it| Some((it, it.hook.as_ref()?)))
            {
                if hook.is_before_routing() && hook.sees_as_dialled() {
                    all.stopped = &all.stopped | &evaluator.dropped_by(chain);
                }
                let rules = chain.rules.iter().filter(|_| hook.is_nat()).cloned();
                let (hairpins, rules): (Vec<_>, _) = rules.partition(|it| is_hairpin(chain, it));
                let hairpins = Traffic::union_of(hairpins.iter().map(|it| evaluator.matching(it)));
                all.hairpinned = &all.hairpinned | &hairpins;
                by_chain.push((hook, evaluator.translated_by(&Chain { rules, ..chain.emptied() })));
            }
        }
        // The first chain that translates a connection is the last to see it.
        by_chain.sort_by_key(|(hook, _)| (hook.number, hook.priority));
        for (hook, marked) in by_chain {
            let side =
                if hook.is_before_routing() { &mut all.diverted } else { &mut all.rewritten };
            *side = &*side | &(&marked - &side.for_any_nat());
        }
        let rules = tables.iter().flat_map(|table| table.rules());
        let targets = FxHashSet::from_iter(rules.filter_map(|(_, rule)| rule.translation()));
        let targets = targets.into_iter().filter(|it| it.kind.rewrites_destination());
        all.arrivals = Traffic::union_of(targets.map(|it| arrival(it, &all.diverted)));
        Self {
            diverted: all
                .diverted
                .with_hairpin(&all.dialling(&all.hairpinned).for_any(&[Field::NAT])),
            ..all
        }
    }

    /// The connections that are translated in any way, without their marks.
    pub fn touched(&self) -> Traffic {
        (&self.diverted | &self.rewritten).for_any_nat()
    }

    /// What gets through, and as what, if the filter rules let `allowed` pass.
    pub fn delivered(&self, allowed: &Traffic) -> Traffic {
        let unchanged = &Translated::Not.mark() - &self.rewritten.for_any_nat();
        let plain = &(allowed - &self.diverted.for_any_nat()) & &(&self.rewritten | &unchanged);
        &plain | &(&self.dialling(allowed) - &self.stopped)
    }

    /// The diverted connections that may turn into some of the `arriving` packets.
    pub fn dialling(&self, arriving: &Traffic) -> Traffic {
        if !arriving.overlaps(&self.arrivals) {
            return Traffic::NOTHING;
        }
        &(arriving & &self.arrivals).before_dnat() & &self.diverted
    }

    /// What the diverted ones among the `dialled` connections turn into, without their marks.
    pub fn arriving(&self, dialled: &Traffic) -> Traffic {
        (&(dialled & &self.diverted).past_dnat() & &self.arrivals).for_any_nat()
    }
}

/// The connections that `ruleset` sends elsewhere as they arrive, [marked](Translation::mark).
pub fn diverted(ruleset: &Ruleset) -> Traffic {
    Translations::of(&ruleset.tables, &Cache::default()).diverted
}

/// A port that is kept could be any that is dialled, since two fields cannot be tied to each other.
fn arrival(translation: &Translation, diverted: &Traffic) -> Traffic {
    let mark = translation.mark();
    let keeps_port = translation.is_known && translation.ports.is_none();
    let kept = keeps_port.then(|| (diverted & &mark).in_fields(&[Field::PORT]));
    Traffic::all_of(kept.into_iter().chain([mark, translation.arrival()]))
}
