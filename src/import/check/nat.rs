//! Compares what the result and the original do by NAT.

use super::{Comparison, UNSTATED, differences};
use crate::import::facts::Scope;
use crate::import::finding::Effect;
use crate::import::nat::{self, as_published};
use crate::import::view::{History, View};
use crate::import::walk::{Diversion, LITERALLY, Leg, Visit, Walk, unrouted};
use crate::input::Problem;
use crate::policy::{Action, NatKind, Translation};
use crate::ruleset::{Hook, Step};
use crate::traffic::{Direction, Family, Field, Traffic};

const PUBLISHED: &str = "what other programs' DNAT forwards is `published` traffic, \
    which a source matches only as it was dialled";
const RIVALS: &str =
    "another NAT chain of the same priority takes this too, and was taken to come first";
const OWN: &str =
    "fwagent sends none of this host's own connections elsewhere; keep this rule loaded";
const ARRIVING: &str = "fwagent gives no arriving connection another sender; keep this rule loaded";

impl Comparison<'_, '_> {
    /// The targets of the connections of `scope` that pass both, and how those leave.
    pub(super) fn diversions(
        &mut self,
        scope: &Scope,
        walk: &Walk<'_>,
        published: &Scope,
    ) -> Result<(), Problem> {
        let visits = walk.diversions.iter().flat_map(|it| &it.visits);
        let before = marked(visits);
        let after = &self.after.translations.diverted;
        let passing = &walk.verdicts.allow & &self.after.verdicts.allow;
        let difference = &either(&before, after) & &passing;
        self.blame(Effect::TranslatedDifferently, &walk.visits, scope, &difference);

        for diversion in &walk.diversions {
            let (translation, origin) = (diversion.translation, &diversion.visits[0].rule.origin);
            if self.ways.firewall.arrival(&translation) == Direction::Forward {
                let alike = &(&diversion.dialled() & &passing) - &difference;
                let before = diversion.verdicts.map(|it| it & &unrouted(&alike));
                let after = self.after.onward(translation, Direction::Forward, &alike);
                for (effect, difference) in differences(&before, &after) {
                    self.findings.add(
                        origin,
                        effect,
                        UNSTATED,
                        published,
                        &as_published(&difference),
                    );
                }
                self.doubt_target(scope, diversion)?;
            }
        }
        Ok(())
    }

    /// Saved rules do not say whether a target is another machine. That counts where the input chain
    /// would let a part through, and no forward rule shows what was meant.
    fn doubt_target(&mut self, scope: &Scope, diversion: &Diversion<'_>) -> Result<(), Problem> {
        let Diversion { translation, visits, .. } = diversion;
        let Some(address) = translation.address.filter(|_| self.ways.firewall.addresses.is_none())
        else {
            return Ok(());
        };
        let dialled = diversion.dialled();
        let onward = |direction| self.ways.onward(*translation, direction, &dialled, LITERALLY);
        let if_own = onward(Direction::Inbound)?.verdicts.allow;
        let is_meant = |visit: &Visit<'_>| {
            visit.rule.then == Step::Decide(Action::Allow)
                && !visit.taken.is_empty()
                && visit.rule.matches.tests(&[Field::to(Family::V6), Field::STATUS])
        };
        if if_own.overlaps(&scope.fitted)
            && !onward(Direction::Forward)?.visits.iter().any(is_meant)
        {
            let reason = format!(
                "{address} is taken for another machine; if it is this host's own, import the live host"
            );
            let passing = diversion.passing();
            for (effect, traffic) in
                [(Effect::MoreOpen, &passing - &if_own), (Effect::MoreClosed, &if_own - &passing)]
            {
                self.findings.add(&visits[0].rule.origin, effect, &reason, scope, &traffic);
            }
        }
        Ok(())
    }

    /// The verdicts on what DNAT that is not imported forwards.
    pub fn forwarded_by_others(&mut self, published: &Scope) -> Result<(), Problem> {
        if !self.ways.firewall.has_other_dnat() {
            return Ok(());
        }
        let own = self.after.translations.diverted.for_any_nat().possibly();
        let walk = nat::forwarded_by_others(self.ways, published, &own)?;
        let all = Traffic::union_of(Action::ALL.map(|action| walk.verdicts.of(action).clone()));
        let after = self.after.onward(
            Translation::unknown(NatKind::Dnat),
            Direction::Forward,
            &all.possibly(),
        );
        for (effect, difference) in differences(&walk.verdicts, &after) {
            let is_meant = |action| (action == Action::Allow) == (effect == Effect::MoreClosed);
            for visit in walk.visits.iter().filter(|it| it.rule.action().is_some_and(is_meant)) {
                self.findings.add(
                    &visit.rule.origin,
                    effect,
                    PUBLISHED,
                    published,
                    &(&difference & &visit.taken),
                );
            }
        }
        Ok(())
    }

    /// The senders that the connections of `scope` leave with.
    pub fn senders(&mut self, scope: &Scope) -> Result<(), Problem> {
        let packets = &scope.all & &scope.possible;
        let walk = nat::leaving(self.ways, scope, &packets, LITERALLY)?;
        let after = View::new(scope.direction, nat::history(scope))
            .read(&self.after.translations.rewritten);
        let difference = &either(&marked(&walk.visits), &after) & &packets;
        self.blame(Effect::TranslatedDifferently, &walk.visits, scope, &difference);
        Ok(())
    }

    /// What NAT chains of equal priority translate differently. No listing shows which comes first.
    pub fn rival_chains(&mut self, scope: &Scope) -> Result<(), Problem> {
        let chains = self.ways.firewall.tables.iter().flat_map(|table| &table.chains);
        let mut hooks = Vec::from_iter(
            chains.filter_map(|it| Some(&it.base.as_ref()?.0)).filter(|it| it.is_nat()),
        );
        hooks.sort_by_key(|hook| (hook.number, hook.priority));
        for equals in hooks
            .chunk_by(|a, b| (a.number, a.priority) == (b.number, b.priority))
            .filter(|it| it.len() > 1)
        {
            let mut earlier = Traffic::NOTHING;
            for &own in equals {
                let passes = &|hook: &Hook| std::ptr::eq(hook, own);
                let leg = Leg {
                    direction: scope.direction,
                    history: History::AsDialled,
                    passes,
                    reading: LITERALLY,
                };
                let visits = self.ways.along(leg, &(&scope.all & &scope.possible))?.visits;
                for visit in visits.iter().filter(|it| it.translation().is_some()) {
                    let disputed = (&(&earlier & &visit.taken) - &marked([visit])).for_any_nat();
                    self.findings.add(
                        &visit.rule.origin,
                        Effect::TranslatedDifferently,
                        RIVALS,
                        scope,
                        &disputed,
                    );
                }
                earlier = &earlier | &marked(&visits);
            }
        }
        Ok(())
    }

    /// The NAT at the hooks where a source has none.
    pub fn misplaced_nat(&mut self) -> Result<(), Problem> {
        let passes =
            &|hook: &Hook| hook.is_nat() && [Hook::INPUT, Hook::OUTPUT].contains(&hook.number);
        for (direction, reason) in [(Direction::Outbound, OWN), (Direction::Inbound, ARRIVING)] {
            let leg = Leg { direction, history: History::AsDialled, passes, reading: LITERALLY };
            let walk = self.ways.along(leg, &Traffic::going(direction))?;
            for visit in walk.visits.iter().filter(|visit| visit.translation().is_some()) {
                self.findings.entry(&visit.rule.origin, Effect::NotImported, reason);
            }
        }
        Ok(())
    }
}

/// What `visits` translate, marked with how.
fn marked<'v, 'f: 'v>(visits: impl IntoIterator<Item = &'v Visit<'f>>) -> Traffic {
    Traffic::union_of(
        visits.into_iter().filter_map(|it| Some(&it.taken & &it.translation()?.mark())),
    )
}

/// The packets whose marks differ between the two.
fn either(before: &Traffic, after: &Traffic) -> Traffic {
    let [before, after] = [before, after].map(|it| it.for_any(&[Field::NAT]));
    (&(&before - &after) | &(&after - &before)).for_any_nat()
}
