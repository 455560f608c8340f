//! What the kernel would do with the result.

use rustc_hash::FxHashSet;

use crate::import::facts;
use crate::import::firewall::Firewall;
use crate::import::view::{History, View};
use crate::import::walk::Verdicts;
use crate::policy::{Policy, Translation};
use crate::ruleset::{self, Cache, Evaluator, Expr, Ruleset, Translations, compile};
use crate::traffic::{Direction, Traffic};

pub struct Compiled {
    /// As in a [`Walk`](crate::import::walk::Walk), connections go as they were dialled.
    pub verdicts: Verdicts,
    /// The verdicts of the filter rules, on packets as those see them.
    filtered: Verdicts,
    pub translations: Translations,
    /// The connections that get a helper.
    pub helped: Traffic,
}

impl Compiled {
    pub fn new(policy: &Policy, original: &Firewall) -> Self {
        let (compiled, cache) = (compile(Some(policy), &[]), Cache::default());
        let translations = Translations::of(&compiled.tables, &cache);
        let allow = cache.allowed(&compiled);
        let rejects =
            |rule: &ruleset::Rule| matches!(rule.exprs().last(), Some(Expr::Reject { .. }));
        let not_dropped = match compiled.rules().any(|(.., rule)| rejects(rule)) {
            true => cache.allowed(&without_rejects(compiled.clone())),
            false => allow.clone(),
        };
        let filtered = Verdicts { deny: !&not_dropped, reject: &not_dropped - &allow, allow };
        let helped = helped(&compiled, &cache);
        let mut result = Self { verdicts: filtered.clone(), filtered, translations, helped };

        let targets =
            FxHashSet::from_iter(compiled.rules().filter_map(|(.., rule)| rule.translation()));
        for translation in targets.into_iter().filter(|it| it.kind.rewrites_destination()) {
            // What a deny rule stops as it is dialled has its verdict already.
            let diverted = (&result.translations.diverted & &translation.mark()).for_any_nat();
            let dialled = &diverted - &result.translations.stopped;
            let onward = result.onward(*translation, original.arrival(translation), &dialled);
            result.verdicts.settle(&dialled, &onward);
        }
        result
    }

    /// The verdicts on `dialled` packets once `translation` has sent them on in `direction`.
    pub fn onward(
        &self,
        translation: Translation,
        direction: Direction,
        dialled: &Traffic,
    ) -> Verdicts {
        let view = View::new(direction, History::Diverted(translation));
        let packets = facts::rerouted(dialled, direction);
        self.filtered.map(|traffic| &view.read(traffic) & &packets)
    }
}

/// The evaluator takes a reject for a drop. With each reject an accept, what is left is the drops.
fn without_rejects(mut ruleset: Ruleset) -> Ruleset {
    let chains = ruleset.tables.iter_mut().flat_map(|table| &mut table.chains);
    for rule in chains.flat_map(|chain| &mut chain.rules) {
        if let [tests @ .., Expr::Reject { .. }] = rule.exprs() {
            *rule = ruleset::Rule::new([tests, &[Expr::ACCEPT]].concat(), Default::default());
        }
    }
    ruleset
}

fn helped(ruleset: &Ruleset, cache: &Cache) -> Traffic {
    let helping = ruleset.rules().filter(|(.., rule)| rule.helper().is_some());
    Traffic::union_of(helping.map(|(table, chain, rule)| {
        let evaluator = Evaluator::new(table, cache);
        &evaluator.matching(rule) & &evaluator.passing(chain)
    }))
}
