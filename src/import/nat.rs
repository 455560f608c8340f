//! From NAT rules in which the first match wins, to entries of `nat` that do not overlap.

use rustc_hash::FxHashMap;

use super::facts::{self, Scope};
use super::fit::Fitter;
use super::view::History;
use super::walk::{Diversion, LITERALLY, Leg, Reading, Visit, Walk, Ways, unrouted};
use crate::input::Problem;
use crate::policy::{Action, NatKind, Translation};
use crate::render::Pattern;
use crate::render::clause::{Clause, Part, joined};
use crate::render::source::Draft;
use crate::ruleset::Hook;
use crate::traffic::{Direction, Field, Traffic};

/// The packets of one direction that NAT gets.
pub struct Share<'a, 'f> {
    scope: &'a Scope,
    visits: Vec<Visit<'f>>,
    /// For each translation, its packets that no entry has yet.
    left: FxHashMap<Translation, Traffic>,
}

impl<'a, 'f> Share<'a, 'f> {
    /// What is dropped after its DNAT is left to the rules, as it was dialled.
    pub fn arriving(scope: &'a Scope, diversions: &[Diversion<'f>]) -> Self {
        Self {
            scope,
            visits: diversions.iter().flat_map(|it| it.visits.iter().cloned()).collect(),
            left: diversions.iter().map(|it| (it.translation, it.passing())).collect(),
        }
    }

    pub fn leaving(ways: &Ways<'f>, scope: &'a Scope) -> Result<Self, Problem> {
        let mut visits = leaving(ways, scope, &scope.all, &|_, test| scope.assumed(test))?.visits;
        visits.retain(|visit| visit.translation().is_some());
        let mut left: FxHashMap<_, Traffic> = FxHashMap::default();
        for (translation, taken) in
            visits.iter().filter_map(|it| Some((it.translation()?, &it.taken)))
        {
            let all = left.entry(translation).or_default();
            *all = &*all | taken;
        }
        Ok(Self { scope, visits, left })
    }

    pub fn heading(&self) -> Direction {
        self.scope.heading
    }

    /// Whether all that `traffic` has of this share is left for `translation`. If so, it is taken.
    fn take(&mut self, translation: Translation, traffic: &Traffic) -> bool {
        let left = self.left.entry(translation).or_default();
        let is_left = (traffic & &self.scope.real).is_within(left);
        if is_left {
            *left = &*left - traffic;
        }
        is_left
    }

    fn parts(&self, fitter: &Fitter<'_>) -> Vec<Part<(Translation, Option<String>, bool)>> {
        let each = self.visits.iter().filter_map(|it| Some((it, it.translation()?))).flat_map(
            |(visit, translation)| {
                fitter.outlines(&visit.asks).into_iter().map(move |pattern| {
                    let wanted = &visit.taken & &pattern.traffic();
                    Part {
                        kind: (translation, visit.rule.comment.clone(), visit.is_logged),
                        pattern,
                        wanted,
                    }
                })
            },
        );
        joined(each.collect())
    }
}

/// The way of `packets` through the chains for source NAT.
pub fn leaving<'f>(
    ways: &Ways<'f>,
    scope: &Scope,
    packets: &Traffic,
    reading: Reading<'_>,
) -> Result<Walk<'f>, Problem> {
    let passes = &|hook: &Hook| hook.is_nat() && hook.number == Hook::POSTROUTING;
    ways.along(
        Leg { direction: scope.direction, history: history(scope), passes, reading },
        packets,
    )
}

/// What source NAT knows of the packets of `scope`.
pub fn history(scope: &Scope) -> History {
    if scope.heading == Direction::Published { History::Published } else { History::AsDialled }
}

/// An entry for one share also gets each later one in which it is right.
pub fn entries(mut shares: &mut [Share<'_, '_>]) -> Vec<Draft> {
    let mut drafts = Vec::new();
    while let Some((share, later)) = shares.split_first_mut() {
        let scope = share.scope;
        let fitter = Fitter { scope, matters: &scope.real };
        for Part { kind: (translation, comment, log), pattern, wanted } in share.parts(&fitter) {
            // The clauses of one fit may overlap, so each is fitted to what the others have left.
            while let Some(room) = share.left.get(&translation)
                && let wanted = &wanted & room
                && wanted.overlaps(&scope.fitted)
                && let Some(clause) = first_clause(&fitter, &pattern, &wanted, room)
                && let traffic = clause.traffic()
                && (&traffic & &scope.real).overlaps(&wanted)
                && share.take(translation, &traffic)
            {
                let also = later
                    .iter_mut()
                    .filter_map(|it| it.take(translation, &traffic).then_some(it.scope.heading));
                let mut directions = Vec::from_iter(also.chain([scope.heading]));
                directions.sort_unstable();
                let draft = Draft::new(scope.heading, Action::Allow, clause);
                drafts.push(Draft {
                    directions,
                    comment: comment.clone(),
                    log,
                    nat: Some(translation),
                    ..draft
                });
            }
        }
        shares = later;
    }
    // A source has no redirect that changes neither the host nor the port.
    let is_idle = |draft: &Draft| {
        draft.nat == Some(Translation::new(NatKind::Redirect, None, None))
            && draft.directions == [Direction::Inbound]
    };
    drafts.retain(|draft| !is_idle(draft));
    drafts
}

/// The filter rules may have narrowed `pattern`, which reads better as one more key than as an exception.
fn first_clause(
    fitter: &Fitter<'_>,
    pattern: &Pattern,
    wanted: &Traffic,
    room: &Traffic,
) -> Option<Clause> {
    let fitted = fitter.fit(pattern.clone(), wanted, room).into_iter().next()?;
    let narrowed = fitter.cover_by(1, wanted, wanted, room).unwrap_or_default().pop();
    Some(narrowed.filter(|it| it.except.is_empty() && !fitted.except.is_empty()).unwrap_or(fitted))
}

/// Diverted connections as published ones, which a rule matches whatever host they dialled.
pub fn as_published(traffic: &Traffic) -> Traffic {
    &traffic.for_any(&[Field::DIRECTION]) & &Traffic::going(Direction::Forward)
}

/// The way of whatever other programs' DNAT may forward. `own` is what the result diverts itself.
pub fn forwarded_by_others<'f>(
    ways: &Ways<'f>,
    scope: &Scope,
    own: &Traffic,
) -> Result<Walk<'f>, Problem> {
    if !ways.firewall.has_other_dnat() {
        return Ok(Walk::default());
    }
    let packets = &(&scope.all & &scope.possible) - &as_published(&unrouted(own));
    ways.onward(Translation::unknown(NatKind::Dnat), Direction::Forward, &packets, LITERALLY)
}

/// The rules for what is forwarded after DNAT and then refused: on the way to some interfaces only,
/// or whatever target another program has given it.
pub fn published_denies(
    ways: &Ways<'_>,
    scope: &Scope,
    diversions: &[&Diversion<'_>],
) -> Result<Vec<Draft>, Problem> {
    let own = Traffic::union_of(diversions.iter().map(|it| it.dialled()));
    let by_others = forwarded_by_others(ways, scope, &own)?.verdicts;
    let matters = facts::rerouted(&Traffic::EVERYTHING, Direction::Forward);
    let fitter = Fitter { scope, matters: &(&scope.fitted & &matters) };
    let mut drafts = Vec::new();
    for action in [Action::Deny, Action::Reject] {
        let by_interface =
            diversions.iter().map(|it| it.verdicts.of(action) & &unrouted(&it.verdicts.allow));
        let surely = by_others.of(action).possibly();
        let surely = &surely - &(&(&surely & &scope.possible) - by_others.of(action)).possibly();
        let wanted = &as_published(&Traffic::union_of(by_interface)) | &surely;
        let clauses = Clause::joined(fitter.cover(&wanted, &wanted, &wanted));
        drafts.extend(clauses.into_iter().map(|it| Draft::new(Direction::Published, action, it)));
    }
    Ok(drafts)
}
