//! What each staged item needs of a source, so that earlier versions can be asked if they had it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::change::{Change, Edit, Kind};
use super::units::{UnitRules, Units};
use super::{Desired, Id, Item, Plan};
use crate::policy::{Policy, SetName};
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Role, Ruleset, Set, Table, compile};
use crate::traffic::{Family, Span, Traffic};

/// The staged items that the source asks for, as opposed to hand edits and pins.
pub struct Demands<'a> {
    pub all: Vec<Demand<'a>>,
    desired: &'a Ruleset,
}

pub struct Demand<'a> {
    pub item: Id,
    /// Whether it takes something out of the source, which an earlier version must then have had.
    pub is_removal: bool,
    subject: Subject<'a>,
}

enum Subject<'a> {
    /// A rule or a default, and the traffic for which the item changes it.
    Unit { key: (Role, &'a str), affected: Traffic },
    /// The members that a set gains or loses.
    Members { set: SetName, spans: Vec<(Family, Span)>, are_gained: bool },
}

impl<'a> Demands<'a> {
    pub fn of(plan: &'a Plan, desired: &'a Desired) -> Self {
        let live = plan.next.table(POLICY_TABLE);
        let demand = |item: &'a Item| {
            // An item is shown under the name of its first change.
            let change = item.changes.first().filter(|_| item.kind.is_from_source())?;
            let subject = Subject::of(change, live?)?;
            Some(Demand { item: item.id, is_removal: item.kind == Kind::Remove, subject })
        };
        Self {
            all: plan.staged.items.iter().filter_map(demand).collect(),
            desired: desired.stated(),
        }
    }

    /// For each demand, whether `policy` meets it.
    pub fn met_by(&self, policy: &Policy, cache: &Cache) -> Vec<bool> {
        let earlier = self.compile_concerned(policy);
        let versions = [&earlier, self.desired].map(|ruleset| {
            let units = Units::of(ruleset).all.into_iter();
            let by_name: FxHashMap<_, _> =
                units.map(|rules| ((rules.unit.role, rules.unit.name.as_str()), rules)).collect();
            (by_name, ruleset.table(POLICY_TABLE).map(|table| Evaluator::new(table, cache)))
        });
        let is_met = |demand: &Demand<'_>| match &demand.subject {
            Subject::Unit { key, affected } => {
                let [then, now] = versions
                    .each_ref()
                    .map(|(units, evaluator)| units.get(key).zip(evaluator.as_ref()));
                match then.zip(now) {
                    Some((then, now)) => do_the_same(then, now, affected),
                    None => then.is_none() && now.is_none(),
                }
            }
            Subject::Members { set, spans, are_gained } => spans.iter().all(|(family, span)| {
                let members = policy.sets.get(set).map_or(&[][..], |set| set.of(*family));
                match are_gained {
                    true => span.without(members).is_empty(),
                    false => span.overlaps(members).is_empty(),
                }
            }),
        };
        self.all.iter().map(is_met).collect()
    }

    /// The rules of `policy` that some demand is about. They get today's sets, so that a change of
    /// members is not taken for a change of the rule.
    fn compile_concerned(&self, policy: &Policy) -> Ruleset {
        let names = self.all.iter().filter_map(|demand| match demand.subject {
            Subject::Unit { key: (_, name), .. } => Some(name),
            Subject::Members { .. } => None,
        });
        let names: FxHashSet<_> = names.collect();
        let rules = policy.rules.iter().filter(|rule| names.contains(rule.name.as_str()));
        let concerned = Policy {
            defaults: policy.defaults,
            rules: rules.cloned().collect(),
            ..Policy::default()
        };
        let mut ruleset = compile(Some(&concerned), &[]);
        if let Some((table, today)) =
            ruleset.table_mut(POLICY_TABLE).zip(self.desired.table(POLICY_TABLE))
        {
            table.sets.extend(today.address_sets().cloned());
        }
        ruleset
    }
}

impl Demand<'_> {
    /// Whether a list file can decide on it.
    pub fn is_about_members(&self) -> bool {
        matches!(self.subject, Subject::Members { .. })
    }
}

impl<'a> Subject<'a> {
    fn of(change: &'a Change, live: &Table) -> Option<Self> {
        if let Some(role) = change.role {
            let key = (role, change.line.name.as_deref()?);
            let affected = &change.scope.opens | &change.scope.closes;
            return matches!(role, Role::Rule | Role::Nat | Role::Default)
                .then_some(Self::Unit { key, affected });
        }
        let (mut spans, mut are_gained) = (Vec::new(), false);
        for edit in &change.edits {
            let (Edit::AddMembers(wanted) | Edit::RemoveMembers(wanted)) = edit else { continue };
            are_gained = matches!(edit, Edit::AddMembers(_));
            spans.extend(difference(live.set(&wanted.name)?, wanted, are_gained));
        }
        let set = change.set()?.parse().ok()?;
        (!spans.is_empty()).then_some(Self::Members { set, spans, are_gained })
    }
}

/// The addresses that `live` gains from `wanted`, or else those that it loses.
fn difference(live: &Set, wanted: &Set, are_gained: bool) -> Vec<(Family, Span)> {
    let (all, known) = match are_gained {
        true => (wanted.spans(), live.spans()),
        false => (live.our_spans().collect(), wanted.spans()),
    };
    let spans = all.into_iter().flat_map(|span| span.without(&known));
    spans.map(|span| (wanted.family(), span)).collect()
}

type Version<'a> = (&'a UnitRules<'a>, &'a Evaluator<'a>);

/// Whether two versions of a unit treat the `affected` traffic alike. An edit that affects none
/// shows only in the version.
fn do_the_same(then: Version<'_>, now: Version<'_>, affected: &Traffic) -> bool {
    let effect = |(unit, evaluator): Version<'_>| {
        (unit.outcome(evaluator).within(affected), &unit.early_drops(evaluator) & affected)
    };
    then.0.unit.version == now.0.unit.version
        || (!affected.is_empty() && effect(then) == effect(now))
}
