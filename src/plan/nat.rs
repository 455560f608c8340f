//! Judging NAT by its effect. A connection that gets another destination or sender is closed as what
//! it was, and opened as what it becomes.

use super::change::{Change, Scope};
use crate::ruleset::{Cache, Role, Ruleset, Translations};
use crate::traffic::{Family, Field, Traffic, Translated};

/// What gets through one ruleset.
pub struct Passing {
    /// What its filter rules let pass.
    allowed: Traffic,
    pub translations: Translations,
}

impl Passing {
    pub fn new(ruleset: &Ruleset, allowed: Traffic, cache: &Cache) -> Self {
        Self { allowed, translations: Translations::of(&ruleset.tables, cache) }
    }

    /// It is right only for packets that do not go over loopback.
    pub fn remotely(ruleset: &Ruleset, cache: &Cache) -> Self {
        Self::new(ruleset, !&cache.dropped_remotely(ruleset), cache)
    }

    /// Each packet with what NAT makes of it, if that is anything or nothing.
    pub fn delivered(&self) -> Traffic {
        self.translations.delivered(&self.allowed)
    }

    /// What going from this to `after` does. The result speaks of NAT only where either of the two
    /// has any, and within `touched`, by which the effects of several items can be compared.
    pub fn change_to(&self, after: &Self, touched: &Traffic) -> Scope {
        let touched = &(touched | &self.translations.touched()) | &after.translations.touched();
        let [old, new] = [self, after].map(|side| match touched.is_empty() {
            true => side.allowed.clone(),
            false => &(&side.delivered() & &touched) | &(&side.allowed - &touched),
        });
        let (opens, closes) = (&new - &old, &old - &new);
        // A diverted connection is told of as it is dialled, and not again as it arrives.
        let changed = &opens | &closes;
        let arriving = [self, after].map(|side| side.translations.arriving(&changed));
        let services = [
            Field::FAMILY,
            Field::PROTOCOL,
            Field::PORT,
            Field::DIALLED_PORT,
            Field::to(Family::V6),
        ];
        let repeated = &Traffic::union_of(arriving).in_fields(&services) & &Traffic::after_dnat();
        Scope { opens: &opens - &repeated, closes: &closes - &repeated }
    }
}

/// Has the scope of each change cover what is dialled to reach the packets that it is about.
pub fn widen_scopes(changes: &mut [Change], sides: &[Translations; 2]) {
    for side in sides.iter().filter(|side| !side.diverted.is_empty()) {
        let others = changes.iter_mut().filter(|change| change.role != Some(Role::Nat));
        for Scope { opens, closes } in others.map(|change| &mut change.scope) {
            for traffic in [opens, closes] {
                *traffic = &*traffic | &side.dialling(&traffic.for_any_nat());
            }
        }
    }
}

/// The packets with the NAT that they can have once some of `changes` are made.
pub fn attainable(changes: &[Change], [live, desired]: &[Translations; 2]) -> Traffic {
    let opens = changes.iter().map(|change| &change.scope.opens);
    let freed = Traffic::union_of(opens.map(|opens| opens & &opens.with_other_nat().for_any_nat()));
    let unchanged = &(&freed | &!&live.touched()) & &Translated::Not.mark();
    let marked = [live, desired].into_iter().flat_map(|side| [&side.diverted, &side.rewritten]);
    Traffic::union_of(marked.cloned().chain([unchanged]))
}
