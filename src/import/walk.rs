//! Walks all packets of one direction through a firewall at once, and notes where each part goes.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::facts;
use super::firewall::{Chain, Firewall, Rule};
use super::view::{History, View};
use crate::input::Problem;
use crate::policy::{Action, NatKind, Translation};
use crate::ruleset::{self, BaseChain, Chains, Hook, Step, Walker};
use crate::traffic::{Direction, Field, Traffic};

/// With this many nodes, the sets of packets take nearly 500 MiB.
const MOST_NODES: usize = 2_500_000;

/// What a rule is taken to match, given what its tests come to where it stands.
pub type Reading<'r> = &'r dyn Fn(&Rule, Traffic) -> Traffic;

/// Takes each rule for just what it tests.
pub const LITERALLY: Reading<'static> = &|_, test| test;

/// A [`ruleset::Visit`] that is kept.
#[derive(Clone)]
pub struct Visit<'f> {
    pub rule: &'f Rule,
    /// Counts the base chains, in the order that packets meet them.
    pub stage: usize,
    pub asks: Traffic,
    /// What gets to the rule. It is just `taken` unless the rule has a test that may go either way.
    pub reaching: Traffic,
    pub taken: Traffic,
    /// Whether all of `taken` has been logged by now.
    pub is_logged: bool,
    /// Whether its packets have had DNAT. They are still given as they were dialled.
    pub is_diverted: bool,
    view: Rc<View>,
}

/// Three disjoint parts of the traffic.
#[derive(Clone, Default)]
pub struct Verdicts {
    pub allow: Traffic,
    pub deny: Traffic,
    pub reject: Traffic,
}

#[derive(Default)]
pub struct Walk<'f> {
    pub visits: Vec<Visit<'f>>,
    /// A diverted connection is allowed if it passes by some interface.
    pub verdicts: Verdicts,
    pub diversions: Vec<Diversion<'f>>,
}

/// The connections that DNAT sends to one target.
pub struct Diversion<'f> {
    pub translation: Translation,
    /// To the rules that send them there.
    pub visits: Vec<Visit<'f>>,
    /// What becomes of them, by each interface that they might leave by.
    pub verdicts: Verdicts,
}

/// One table as the walker reads it.
struct Walkable<'f, 'w> {
    view: &'w View,
    reading: Reading<'w>,
    chains: &'w FxHashMap<&'f str, &'f Chain>,
}

/// A firewall with its chains by name, table by table.
pub struct Ways<'f> {
    pub firewall: &'f Firewall,
    chains: Vec<FxHashMap<&'f str, &'f Chain>>,
    has_snat: bool,
}

/// Which base chains a walk goes through, and how it reads their rules.
#[derive(Clone, Copy)]
pub struct Leg<'r> {
    pub direction: Direction,
    pub history: History,
    pub passes: &'r dyn Fn(&Hook) -> bool,
    pub reading: Reading<'r>,
}

impl Verdicts {
    pub fn of(&self, action: Action) -> &Traffic {
        match action {
            Action::Allow => &self.allow,
            Action::Deny => &self.deny,
            Action::Reject => &self.reject,
        }
    }

    pub fn map(&self, change: impl Fn(&Traffic) -> Traffic) -> Self {
        Self { allow: change(&self.allow), deny: change(&self.deny), reject: change(&self.reject) }
    }

    /// Gives `dialled` the best of the verdicts that its packets have in `by_interface`.
    pub fn settle(&mut self, dialled: &Traffic, by_interface: &Self) {
        let Self { allow, deny, reject } = by_interface.map(|it| &unrouted(it) & dialled);
        self.reject = &(&self.reject - dialled) | &(&(&reject - &allow) - &deny);
        self.deny = &(&self.deny - dialled) | &(&deny - &allow);
        self.allow = &(&self.allow - dialled) | &allow;
    }
}

/// The packets that are in `traffic` for some interface to leave by.
pub fn unrouted(traffic: &Traffic) -> Traffic {
    traffic.given(&Traffic::EVERYTHING, &[Field::OUT_INTERFACE])
}

impl Visit<'_> {
    /// What the rule's tests come to here.
    pub fn test(&self) -> Traffic {
        self.view.read(&self.rule.matches)
    }

    /// No kernel would load a file in which this fails, and no source could state the result.
    fn check_nat_at(&self, hook: &Hook) -> Result<(), Problem> {
        let Some(Translation { kind, .. }) = self.translation() else { return Ok(()) };
        let (hooks, names): (&[u32], _) = match kind {
            NatKind::Masquerade => (&[Hook::POSTROUTING], "postrouting"),
            NatKind::Snat => (&[Hook::POSTROUTING, Hook::INPUT], "postrouting or input"),
            NatKind::Dnat | NatKind::Redirect => {
                (&[Hook::PREROUTING, Hook::OUTPUT], "prerouting or output")
            }
        };
        if hook.is_nat() && hooks.contains(&hook.number) {
            return Ok(());
        }
        let why = format!("the kernel takes {kind} only from a NAT chain at {names}");
        Err(self.rule.origin.problem(why))
    }

    /// The translation that it gives some packet, if that is one that a source can state.
    pub fn translation(&self) -> Option<Translation> {
        self.rule.then.translation().copied().filter(|it| it.is_known && !self.taken.is_empty())
    }
}

impl Diversion<'_> {
    pub fn dialled(&self) -> Traffic {
        Traffic::union_of(self.visits.iter().map(|visit| visit.taken.clone()))
    }

    /// Those that pass by some interface.
    pub fn passing(&self) -> Traffic {
        &unrouted(&self.verdicts.allow) & &self.dialled()
    }
}

impl<'f> Ways<'f> {
    pub fn new(firewall: &'f Firewall) -> Self {
        let by_name =
            |chains: &'f [Chain]| chains.iter().map(|chain| (&*chain.name, chain)).collect();
        let has_snat = firewall
            .rules()
            .filter_map(|it| it.then.translation())
            .any(|it| !it.kind.rewrites_destination());
        Self {
            firewall,
            has_snat,
            chains: firewall.tables.iter().map(|it| by_name(&it.chains)).collect(),
        }
    }

    /// The whole way of `packets`, which are dialled in `direction`.
    pub fn walk(
        &self,
        direction: Direction,
        packets: &Traffic,
        reading: Reading<'_>,
    ) -> Result<Walk<'f>, Problem> {
        let leg = Leg { direction, history: History::AsDialled, passes: &|_| true, reading };
        let mut walk = self.along(leg, packets)?;
        for at in 0..walk.diversions.len() {
            let Diversion { translation, visits, .. } = &walk.diversions[at];
            let (stage, asks) =
                (visits[0].stage, Traffic::union_of(visits.iter().map(|it| it.asks.clone())));
            let dialled = walk.diversions[at].dialled();
            let onward =
                self.onward(*translation, self.firewall.arrival(translation), &dialled, reading)?;
            let stopped = &dialled - &unrouted(&onward.verdicts.allow);
            walk.visits.extend(onward.visits.into_iter().map(|visit| {
                let refuses = visit.rule.action().is_some_and(|it| it != Action::Allow);
                Visit {
                    stage,
                    asks: &unrouted(&visit.asks) & &asks,
                    reaching: &unrouted(&visit.reaching) & &dialled,
                    taken: &unrouted(&visit.taken) & if refuses { &stopped } else { &dialled },
                    ..visit
                }
            }));
            walk.verdicts.settle(&dialled, &onward.verdicts);
            walk.diversions[at].verdicts = onward.verdicts;
        }
        Ok(walk)
    }

    /// The rest of the way of `dialled` packets, which `translation` sends on in `direction`.
    pub fn onward(
        &self,
        translation: Translation,
        direction: Direction,
        dialled: &Traffic,
        reading: Reading<'_>,
    ) -> Result<Walk<'f>, Problem> {
        let history = History::Diverted(translation);
        let leg = Leg { direction, history, passes: &|hook| !hook.sees_as_dialled(), reading };
        self.along(leg, &facts::rerouted(dialled, direction))
    }

    /// What DNAT diverts on this leg gets no verdict.
    pub fn along(&self, leg: Leg<'_>, packets: &Traffic) -> Result<Walk<'f>, Problem> {
        let is_diverted = matches!(leg.history, History::Diverted(_));
        let mut walk = Walk::default();
        walk.verdicts.allow = packets.clone();
        let (mut walker, mut logged) = (Walker::default(), Traffic::NOTHING);
        // At each hook, the first NAT chain that translates a connection is the last to see it.
        let mut translated: FxHashMap<u32, Traffic> = FxHashMap::default();
        for (stage, (chains, base, policy)) in self.stages(leg).into_iter().enumerate() {
            let view = View::at(base.hook, leg.direction, leg.history);
            let view = Rc::new(if self.has_snat && base.hook.is_behind_snat() {
                view.with_any_sender()
            } else {
                view
            });
            let translated = translated.entry(base.hook.number).or_default();
            let first = walk.visits.len();
            let keep = |visit: ruleset::Visit<'_, 'f, Rule>| {
                let rule = visit.rule.unwrap_or(policy);
                // What NAT leaves as it is goes on like any other packet.
                if *visit.step != rule.then {
                    return;
                }
                if rule.logs {
                    logged = &logged | visit.taken;
                }
                // Each target's packets pass most rules by, and there may be a thousand targets.
                let is_doubtful =
                    rule.matches.possibly() != rule.matches || view.hides(&rule.matches);
                if !is_diverted || !visit.taken.is_empty() || is_doubtful {
                    let reaching = if is_doubtful { visit.reaching } else { visit.taken };
                    let [asks, reaching, taken] =
                        [visit.asks, reaching, visit.taken].map(Traffic::clone);
                    let (is_logged, view) = (taken.is_within(&logged), view.clone());
                    walk.visits.push(Visit {
                        rule,
                        stage,
                        asks,
                        reaching,
                        taken,
                        is_logged,
                        is_diverted,
                        view,
                    });
                }
            };
            let left = &walk.verdicts.allow
                - if base.hook.is_nat() { translated } else { &Traffic::NOTHING };
            walker
                .walk(&Walkable { view: &view, reading: leg.reading, chains }, &base, &left, keep)
                .map_err(|(rule, bad)| rule.origin.problem(bad.to_string()))?;
            walk.visits[first..].iter().try_for_each(|visit| visit.check_nat_at(base.hook))?;
            if is_too_large() {
                return Err(policy.origin.problem("these rules tell too many kinds of packet apart to be compared")
                    .hint("leave out what other programs manage, with --without, or the longest lists"));
            }
            // A NAT chain takes only what has had no DNAT, which a view has settled already.
            for visit in walk.visits[first..].iter_mut().filter(|_| base.hook.is_nat()) {
                let settled = |it: &Traffic| it.given(&Field::STATUS.is(0u8), &[Field::STATUS]);
                visit.asks = settled(&visit.asks);
                [visit.reaching, visit.taken] =
                    [&visit.reaching, &visit.taken].map(|it| &settled(it) & &left);
            }
            *translated =
                &*translated | &walk.taken_from(first, |rule| rule.then.translation().is_some());
            walk.close_stage(first, base.hook);
        }
        Ok(walk)
    }

    /// The base chains of `leg` in their order, each with its table's chains and its policy.
    fn stages(
        &self,
        leg: Leg<'_>,
    ) -> Vec<(&FxHashMap<&'f str, &'f Chain>, BaseChain<'f, Rule>, &'f Rule)> {
        let mut stages = Vec::new();
        for (table, chains) in self.firewall.tables.iter().zip(&self.chains) {
            for chain in &table.chains {
                let Some((hook, policy)) = chain.base.as_ref().filter(|it| (leg.passes)(&it.0))
                else {
                    continue;
                };
                let Some((turn, action)) = hook.turn(leg.direction).zip(policy.action()) else {
                    continue;
                };
                let (name, family, rules) = (&*chain.name, table.family, &*chain.rules);
                stages.push((
                    turn,
                    (chains, BaseChain { name, hook, family, rules, policy: action }, policy),
                ));
            }
        }
        stages.sort_by_key(|(turn, _)| *turn);
        stages.into_iter().map(|(_, stage)| stage).collect()
    }
}

fn is_too_large() -> bool {
    Traffic::nodes_in_use() > MOST_NODES
}

impl<'f> Walk<'f> {
    /// What the rules that are `wanted` have taken, from the visit at `first` on.
    fn taken_from(&self, first: usize, wanted: impl Fn(&Rule) -> bool) -> Traffic {
        let visits = self.visits[first..].iter().filter(|visit| wanted(visit.rule));
        Traffic::union_of(visits.map(|visit| visit.taken.clone()))
    }

    /// Takes out of what is allowed whatever the visits from `first` on have refused or diverted.
    fn close_stage(&mut self, first: usize, hook: &Hook) {
        let [denied, rejected] = [Action::Deny, Action::Reject]
            .map(|action| self.taken_from(first, |rule| rule.action() == Some(action)));
        let mut gone = vec![denied.clone(), rejected.clone()];
        for visit in self.visits[first..].iter().filter(|_| hook.is_before_routing()) {
            let Some(translation) = visit.translation() else { continue };
            gone.push(visit.taken.clone());
            match self.diversions.iter_mut().find(|it| it.translation == translation) {
                Some(known) => known.visits.push(visit.clone()),
                None => {
                    let (visits, verdicts) = (vec![visit.clone()], Verdicts::default());
                    self.diversions.push(Diversion { translation, visits, verdicts });
                }
            }
        }
        self.verdicts = Verdicts {
            allow: &self.verdicts.allow - &Traffic::union_of(gone),
            deny: &self.verdicts.deny | &denied,
            reject: &self.verdicts.reject | &rejected,
        };
    }

    /// The connections that are diverted and then pass.
    pub fn diverted(&self) -> Traffic {
        Traffic::union_of(self.diversions.iter().map(Diversion::passing))
    }

    /// The visits that gave some packet a verdict. Several visits to one rule are merged. An entry
    /// of `nat` admits what it diverts, so what accepts that is left out.
    pub fn decisions(&self) -> Vec<(Action, Visit<'f>)> {
        let mut positions = FxHashMap::default();
        let mut decisions: Vec<(Action, Visit<'f>)> = Vec::new();
        for visit in self.visits.iter().filter(|visit| !visit.taken.is_empty()) {
            let is_wanted = |action: &Action| *action != Action::Allow || !visit.is_diverted;
            let Some(action) = visit.rule.action().filter(is_wanted) else { continue };
            // A chain that only drops is called for many reasons, so each call counts as a rule.
            let is_own = visit.rule.matches != Traffic::EVERYTHING;
            let key = (std::ptr::from_ref(visit.rule), visit.stage, visit.is_logged);
            match positions.get(&key).and_then(|at: &usize| decisions.get_mut(*at)) {
                Some((_, first)) if is_own || first.asks.is_within(&visit.asks) => {
                    first.asks = &first.asks | &visit.asks;
                    first.taken = &first.taken | &visit.taken;
                }
                _ => {
                    positions.insert(key, decisions.len());
                    decisions.push((action, visit.clone()));
                }
            }
        }
        decisions
    }
}

impl<'f> Chains<'f> for Walkable<'f, '_> {
    type Rule = Rule;

    const MOST_VISITS: usize = 1_000_000;

    fn branches(&self, rule: &Rule) -> Vec<(Traffic, Step)> {
        if is_too_large() {
            return Vec::new();
        }
        let test = (self.reading)(rule, self.view.read(&rule.matches));
        let Some(idle) = rule.then.translation().and_then(facts::dialling_the_target) else {
            return vec![(test, rule.then.clone())];
        };
        let idle = self.view.read(&idle);
        vec![(&test & &idle, Step::Decide(Action::Allow)), (&test - &idle, rule.then.clone())]
    }

    fn stops_tracking(&self, rule: &Rule) -> bool {
        rule.stops_tracking
    }

    fn called(&self, _: &Rule, name: &str) -> Option<&'f [Rule]> {
        self.chains.get(name).map(|chain| &chain.rules[..])
    }
}
