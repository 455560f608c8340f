//! From rules in which the first match wins, to rules whose order does not matter.

use rustc_hash::{FxHashMap, FxHashSet};

use super::facts::Scope;
use super::fit::Fitter;
use super::rule::{Bounds, Rule};
use super::walk::{Visit, Walk, Ways};
use crate::input::Problem;
use crate::policy::Action;
use crate::render::Key;
use crate::render::clause::{Clause, Part, joined};
use crate::render::source::Draft;
use crate::traffic::{Direction, Family, Field, Traffic};

/// The verdicts of one direction of a firewall, as a source would state them.
pub struct Filtering {
    pub default: Action,
    /// Whether what the default drops was logged.
    pub logs: bool,
    pub rules: Vec<Draft>,
}

/// What rules must share to be joined.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    action: Action,
    comment: Option<String>,
    log: bool,
    /// A number of its own for a rule with a limit. If it were joined, others would use up its rate.
    limited: Option<usize>,
}

struct Translator<'a, 'f> {
    scope: &'a Scope,
    fitter: Fitter<'a>,
    /// The way of senders who are within every limit.
    walk: &'a Walk<'f>,
    /// What entries of `nat` admit, and so needs no rule.
    diverted: Traffic,
}

impl Filtering {
    /// `walk` is that of the packets of `scope`, with what it assumes.
    pub fn new<'f>(ways: &Ways<'f>, scope: &Scope, walk: &Walk<'f>) -> Result<Self, Problem> {
        let fitter = Fitter { scope, matters: &scope.fitted };
        let translator = Translator { scope, fitter, walk, diverted: walk.diverted() };
        let decisions = translator.decisions(walk);
        let closed_chains =
            if ways.firewall.is_screen { Vec::new() } else { translator.closed_chains(&decisions) };
        let default = closed_chains.first().map_or(Action::Allow, |(_, action)| *action);
        let logs = decisions.iter().any(|(action, visit)| {
            *action != Action::Allow
                && visit.is_logged
                && !translator.whole_families(visit).is_empty()
        });

        let mut denies = decisions;
        denies.retain(|(action, visit)| {
            *action != Action::Allow
                && (*action != default || translator.whole_families(visit).is_empty())
        });
        let denied = Traffic::union_of(denies.iter().map(|(_, visit)| visit.taken.clone()));
        let mut rules = match default {
            Action::Allow => translator.helpers(&walk.verdicts.allow, &denied),
            _ => translator.openings(
                ways,
                &Vec::from_iter(closed_chains.iter().map(|it| it.0)),
                &denied,
            )?,
        };

        // A deny that repeats the default is worth keeping only if an allow reaches into it.
        let allowed = Traffic::union_of(rules.iter().map(|draft| draft.clause.traffic()));
        let allowed = &allowed & &scope.fitted;
        denies.retain(|(action, visit)| {
            *action != default || visit.rule.comment.is_some() || visit.taken.overlaps(&allowed)
        });
        rules.extend(translator.drafts(denies, &scope.all, |action| walk.verdicts.of(action)));
        Ok(Self { default, logs: logs && default != Action::Allow, rules })
    }
}

impl<'f> Translator<'_, 'f> {
    /// The allow rules under a closed default. `closed` are the stages that refuse what is left.
    fn openings(
        &self,
        ways: &Ways<'f>,
        closed: &[usize],
        denied: &Traffic,
    ) -> Result<Vec<Draft>, Problem> {
        // An accept in a base chain that is open anyway says nothing about what gets through.
        let accepts = |walk: &Walk<'f>| {
            let mut all = self.decisions(walk);
            all.retain(|(action, visit)| *action == Action::Allow && closed.contains(&visit.stage));
            all
        };
        let mut limited = accepts(self.walk);
        limited.retain(|(_, visit)| visit.rule.bounds.is_any());
        let accepting =
            FxHashSet::from_iter(limited.iter().map(|(_, visit)| std::ptr::from_ref(visit.rule)));
        // With every limit used up, what still gets through needs a rule that has none.
        let used_up = |rule: &Rule, test: Traffic| match rule.bounds.is_over {
            true => self.scope.assumed(test.ignoring_limits()),
            false if accepting.contains(&std::ptr::from_ref(rule)) => Traffic::NOTHING,
            false => self.scope.assumed(test),
        };
        let has_limits =
            !limited.is_empty() || self.walk.visits.iter().any(|it| it.rule.bounds.is_over);
        let over_limits = has_limits
            .then(|| ways.walk(self.scope.direction, &self.scope.all, &used_up))
            .transpose()?;
        let over_limits = over_limits.as_ref().unwrap_or(self.walk);
        let unlimited = &over_limits.verdicts.allow & &self.walk.verdicts.allow;

        let mut rules = self.helpers(&unlimited, denied);
        let helped = Traffic::union_of(rules.iter().map(|draft| draft.clause.traffic()));
        let (needed, room) =
            (&(&unlimited - &self.diverted) - &helped, &(&unlimited | &self.diverted) | denied);
        rules.extend(self.allows(accepts(over_limits), &needed, &room));

        // A rule that stops the excess is an allow with that limit, for what would pass without it.
        let stopping =
            over_limits.visits.iter().filter(|it| it.rule.bounds.is_over && !it.is_diverted);
        limited.splice(..0, stopping.map(|visit| (Action::Allow, visit.clone())));
        let needed = &(&self.walk.verdicts.allow - &unlimited) - &self.diverted;
        let room = &self.walk.verdicts.allow | denied;
        rules.extend(self.drafts(limited, &needed, |_| &room));
        Ok(rules)
    }

    /// The rules for those of the `allowed` connections that get a helper.
    fn helpers(&self, allowed: &Traffic, denied: &Traffic) -> Vec<Draft> {
        let (mut parts, room) = (Vec::new(), allowed | denied);
        for (visit, helper) in self.walk.visits.iter().filter_map(|it| Some((it, it.rule.helper?)))
        {
            let asks = &visit.asks & &Field::PROTOCOL.is(helper.protocol().0);
            for pattern in self.fitter.outlines(&asks).into_iter().filter(|it| it.has(Key::Port)) {
                let wanted = &(&(&visit.taken & &pattern.traffic()) & allowed) - &self.diverted;
                if wanted.overlaps(&self.scope.fitted) {
                    parts.push(Part { kind: helper, pattern, wanted });
                }
            }
        }
        let drafts = joined(parts).into_iter().flat_map(|Part { kind, pattern, wanted }| {
            let clauses = self
                .fitter
                .fit(pattern.clone(), &wanted, &(&room & &pattern.traffic()))
                .into_iter();
            let clauses =
                clauses.filter(|it| it.pattern.has(Key::Port) && !it.pattern.has(Key::SourcePort));
            clauses.map(move |clause| Draft {
                helper: Some(kind),
                ..self.draft(Action::Allow, clause)
            })
        });
        drafts.collect()
    }

    fn decisions(&self, walk: &Walk<'f>) -> Vec<(Action, Visit<'f>)> {
        let mut decisions = walk.decisions();
        decisions.retain(|(_, visit)| visit.taken.overlaps(&self.scope.fitted));
        decisions
    }

    /// The base chains whose first catch-all for some family refuses, each with that action.
    fn closed_chains(&self, decisions: &[(Action, Visit<'_>)]) -> Vec<(usize, Action)> {
        let (mut settled, mut closed_chains) = (FxHashSet::default(), Vec::new());
        for (action, visit) in decisions {
            for family in self.whole_families(visit) {
                if settled.insert((visit.stage, family)) && *action != Action::Allow {
                    closed_chains.push((visit.stage, *action));
                }
            }
        }
        closed_chains
    }

    /// The families of which `visit` asks for every packet, as a policy or a final `-j REJECT` does.
    fn whole_families(&self, visit: &Visit<'_>) -> Vec<Family> {
        let is_whole = |family: &Family| {
            let all = &self.scope.fitted & &Traffic::of_family(*family);
            !all.is_empty() && all.is_within(&visit.asks)
        };
        Family::ALL.into_iter().filter(is_whole).collect()
    }

    /// Rules for all that is `needed`.
    fn allows(
        &self,
        decisions: Vec<(Action, Visit<'_>)>,
        needed: &Traffic,
        room: &Traffic,
    ) -> Vec<Draft> {
        let mut drafts = self.drafts(decisions, needed, |_| room);
        // The rest is of a family that no base chain closes, so the original has no rule that allows it.
        let rest = needed - &Traffic::union_of(drafts.iter().map(|draft| draft.clause.traffic()));
        if rest.overlaps(&self.scope.fitted) {
            let clauses = self.fitter.cover(&(needed | &self.diverted), &rest, room).into_iter();
            drafts.extend(clauses.map(|clause| self.draft(Action::Allow, clause)));
        }
        drafts
    }

    /// One rule for each decision's part of `needed`, or for several where they can be joined.
    fn drafts<'r>(
        &self,
        decisions: Vec<(Action, Visit<'_>)>,
        needed: &Traffic,
        room: impl Fn(Action) -> &'r Traffic,
    ) -> Vec<Draft> {
        let (mut parts, mut limits) = (Vec::<Part<Kind>>::new(), Vec::new());
        // The decisions of one stage are disjoint, so what is left changes only between stages.
        let (mut left, mut stage, mut counted) = (needed & &self.scope.fitted, None, 0);
        for (action, visit) in decisions {
            let now = (visit.stage, visit.rule.bounds.is_over);
            if stage.replace(now) != Some(now) {
                left =
                    &left - &Traffic::union_of(parts[counted..].iter().map(|it| it.wanted.clone()));
                counted = parts.len();
            }
            let (comment, limited) = (
                visit.rule.comment.clone(),
                (action == Action::Allow && visit.rule.bounds.is_any()).then_some(limits.len()),
            );
            let kind = Kind { action, comment, log: visit.is_logged, limited };
            limits.push(visit.rule.bounds);
            let (taken, mut covered) = (&visit.taken & needed, Traffic::NOTHING);
            for pattern in self.fitter.outlines(&visit.asks) {
                let wanted = &taken & &pattern.traffic();
                if !wanted.is_within_among(&left, &covered) {
                    covered = &covered | &wanted;
                    parts.push(Part { kind: kind.clone(), pattern, wanted });
                }
            }
        }
        let drafts = joined(parts).into_iter().flat_map(|Part { kind, pattern, wanted }| {
            let Bounds { limit, cap, .. } = kind.limited.map(|at| limits[at]).unwrap_or_default();
            self.fitter.fit(pattern, &wanted, room(kind.action)).into_iter().map(move |clause| {
                let comment = kind.comment.clone();
                Draft { comment, limit, cap, log: kind.log, ..self.draft(kind.action, clause) }
            })
        });
        drafts.collect()
    }

    fn draft(&self, action: Action, clause: Clause) -> Draft {
        Draft::new(self.scope.direction, action, clause)
    }
}

/// Makes one rule of an inbound and a forward rule that say the same.
pub fn across_directions(drafts: impl IntoIterator<Item = Draft>) -> Vec<Draft> {
    let mut inbound = FxHashMap::default();
    let mut rules: Vec<Draft> = Vec::new();
    for draft in drafts {
        let can_join = draft.limit.is_none()
            && draft.cap.is_none()
            && !draft.clause.pattern.has(Key::OutInterface);
        let key =
            (draft.action, draft.clause.clone(), draft.comment.clone(), draft.log, draft.helper);
        match (&draft.directions[..], inbound.get(&key).and_then(|at: &usize| rules.get_mut(*at))) {
            ([Direction::Forward], Some(twin)) if can_join => {
                twin.directions.push(Direction::Forward)
            }
            (directions, _) => {
                if can_join && directions == [Direction::Inbound] {
                    inbound.insert(key, rules.len());
                }
                rules.push(draft);
            }
        }
    }
    rules
}
