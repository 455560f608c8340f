//! The planner on its own, with one compiled source standing in for the kernel.

use std::sync::Arc;

use super::*;
use crate::policy::{Action, Addresses, Defaults, Endpoint, Match, Pin, Policy, Rule, Service};
use crate::ruleset::{Cache, Evaluator, POLICY_TABLE, Transaction, compile, wire};
use crate::traffic::{Direction, Protocol, Span, Traffic};

fn inbound(ports: &[u16]) -> Match {
    let service = Service {
        ports: Span::merged(ports.iter().map(|port| Span::one(*port)).collect()),
        ..Service::of(Protocol::TCP)
    };
    Match {
        directions: vec![Direction::Inbound],
        services: Vec::from_iter((!ports.is_empty()).then_some(service)),
        ..Match::default()
    }
}

fn from_set(set: &str, matches: Match) -> Match {
    Match {
        from: Some(Endpoint { sets: vec![set.parse().unwrap()], ..Endpoint::default() }),
        ..matches
    }
}

fn rule(name: &str, action: Action, matches: Match) -> Rule {
    Rule::new(name.parse().unwrap(), action, matches)
}

fn policy(rules: Vec<Rule>, sets: &[(&str, &[u8])]) -> Policy {
    let members = |hosts: &[u8]| {
        Arc::new(Addresses {
            v4: hosts.iter().map(|host| Span::one(*host)).collect(),
            v6: Vec::new(),
        })
    };
    let sets = sets.iter().map(|(name, hosts)| (name.parse().unwrap(), members(hosts))).collect();
    Policy {
        defaults: Defaults::default(),
        sets,
        rules: rules.into_iter().map(Arc::new).collect(),
        keeps: [].into(),
    }
}

fn pins() -> [Pin; 1] {
    [Pin { name: "ssh".parse().unwrap(), matches: inbound(&[22]) }]
}

fn plan(old: &Policy, new: &Policy) -> Plan {
    Plan::new(
        &compile(Some(old), &pins()),
        &Desired::new(Some(new), &pins()),
        Unattended::Additions,
        &Cache::default(),
    )
    .unwrap()
}

fn kinds(plan: &Plan) -> Vec<Kind> {
    plan.staged.items.iter().map(|item| item.kind).collect()
}

fn web(ports: &[u16]) -> Policy {
    policy(vec![rule("web", Action::Allow, inbound(ports))], &[])
}

#[test]
fn a_gain_goes_ahead_and_a_loss_waits() {
    let outcome = |ports| {
        let plan = plan(&web(&[80, 443]), &web(ports));
        (plan.additions.len(), kinds(&plan))
    };
    assert_eq!(outcome(&[80, 443]), (0, vec![]));
    assert_eq!(outcome(&[80, 443, 8443]), (1, vec![]));
    assert_eq!(outcome(&[443]), (0, vec![Kind::Remove]));
    assert_eq!(outcome(&[443, 8443]), (1, vec![Kind::Remove]));
}

#[test]
fn a_deny_waits_only_if_it_cuts_something_that_is_not_pinned() {
    let denying = |port| {
        policy(
            vec![
                rule("no", Action::Deny, inbound(&[port])),
                rule("web", Action::Allow, inbound(&[80])),
            ],
            &[],
        )
    };
    assert_eq!(kinds(&plan(&web(&[80]), &denying(80))), [Kind::Restrict]);
    assert_eq!(kinds(&plan(&web(&[80]), &denying(81))), []);
    assert_eq!(kinds(&plan(&web(&[80]), &denying(22))), []);
}

#[test]
fn an_id_covers_the_members_of_a_set_that_arrives_with_its_rule() {
    let blocking = |hosts| {
        let rules = vec![
            rule("no", Action::Deny, from_set("bad", inbound(&[]))),
            rule("web", Action::Allow, inbound(&[80])),
        ];
        plan(&web(&[80]), &policy(rules, &[("bad", hosts)])).staged.id()
    };
    assert_eq!(blocking(&[1, 2]), blocking(&[1, 2]));
    assert_ne!(blocking(&[1, 2]), blocking(&[1, 3]));
}

#[test]
fn neighbouring_members_count_one_by_one() {
    let office = |hosts| {
        policy(
            vec![rule("db", Action::Allow, from_set("office", inbound(&[5432])))],
            &[("office", hosts)],
        )
    };
    assert_eq!(plan(&office(&[1, 2, 3, 4, 5, 6, 7]), &office(&[1])).staged.removals(), 6);
}

fn random_policy(rng: &mut fastrand::Rng) -> Policy {
    let random_match = |rng: &mut fastrand::Rng| {
        let matches = inbound(&Vec::from_iter([22, 80, 90].into_iter().filter(|_| rng.bool())));
        rng.choice(["a", "b"])
            .filter(|_| rng.u8(..3) > 0)
            .map_or(matches.clone(), |set| from_set(set, matches))
    };
    let mut rules = Vec::new();
    for name in ["p", "q", "r", "s"] {
        let action = if rng.u8(..3) == 0 { Action::Deny } else { Action::Allow };
        let except = Vec::from_iter((rng.u8(..4) == 0).then(|| random_match(rng)));
        let new = Rule { except, ..rule(name, action, random_match(rng)) };
        rules.extend(rng.bool().then_some(new));
    }
    let [a, b]: [Vec<u8>; 2] = std::array::from_fn(|_| (1..=4).filter(|_| rng.bool()).collect());
    let inbound = if rng.u8(..4) == 0 { Action::Allow } else { Action::Deny };
    Policy {
        defaults: Defaults { inbound, ..Defaults::default() },
        ..policy(rules, &[("a", &a), ("b", &b)])
    }
}

#[test]
fn no_choice_of_items_opens_more_than_both_sources_and_all_of_them_reach_the_new_one() {
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..150 {
        let (old, mut new) = (random_policy(&mut rng), random_policy(&mut rng));
        if rng.bool() {
            new.rules = old.rules.iter().filter(|_| rng.u8(..4) > 0).cloned().collect();
        }
        let (cache, desired) = (Cache::default(), Desired::new(Some(&new), &pins()));
        let [before, asked] = [compile(Some(&old), &pins()), desired.ruleset.clone()]
            .map(|ruleset| cache.allowed(&ruleset));
        let plan = plan(&old, &new);
        assert!(before.is_within(&cache.allowed(&plan.next)), "round {round} cut traffic");

        let allowed_with = |chosen: &dyn Fn(usize) -> bool| -> Traffic {
            let items = plan.staged.items.iter().enumerate().filter(|(at, _)| chosen(*at));
            cache.allowed(&apply::apply(
                &plan.next,
                &desired,
                items.flat_map(|(_, item)| &item.changes),
            ))
        };
        for choice in (0..4).map(|_| rng.u64(..)) {
            assert!(
                allowed_with(&|at| choice >> at & 1 == 1).is_within(&(&before | &asked)),
                "round {round} leaked"
            );
        }
        assert!(allowed_with(&|_| true) == asked, "round {round} did not arrive");
    }
}

#[test]
fn what_an_item_or_the_plan_stops_is_what_approving_it_drops() {
    let mut rng = fastrand::Rng::with_seed(9);
    for round in 0..60 {
        let (old, new) = (random_policy(&mut rng), random_policy(&mut rng));
        let (cache, desired) = (Cache::default(), Desired::new(Some(&new), &pins()));
        let plan = plan(&old, &new);
        let stopped_by = |items: &[Item]| {
            let next = apply::apply(&plan.next, &desired, items.iter().flat_map(|it| &it.changes));
            (&cache.allowed(&plan.next) - &cache.allowed(&next)).without_loopback()
        };
        let Impacts { items, whole } = plan.impacts(&desired, &cache);
        assert!(whole.stops == stopped_by(&plan.staged.items), "round {round}");
        let shares = Traffic::union_of(items.iter().map(|impact| impact.stops.clone()));
        assert!(whole.stops.is_within(&shares), "round {round}");
        for (item, impact) in plan.staged.items.chunks(1).zip(&items) {
            assert!(stopped_by(item).is_within(&impact.stops), "round {round}");
            let words = [&impact.words[0], &impact.besides.closes_together, &impact.besides.drops];
            assert_eq!(
                words.iter().any(|it| it.is_some()),
                !impact.stops.is_empty(),
                "round {round}"
            );
        }
    }
}

#[test]
fn an_item_of_a_very_large_plan_is_given_its_share() {
    let rules = (1000..1500).map(|port| rule(&format!("r{port}"), Action::Allow, inbound(&[port])));
    let (plan, new) = (plan(&policy(rules.collect(), &[]), &web(&[80])), web(&[80]));
    let impacts = plan.impacts(&Desired::new(Some(&new), &pins()), &Cache::default());
    assert_eq!(impacts.whole.words[0].as_deref(), Some("inbound tcp 1000-1499"));
    assert_eq!(impacts.items[7].words[0].as_deref(), Some("inbound tcp 1007"));
    assert!(impacts.items[7].besides.is_share && !impacts.whole.besides.is_share);
}

#[test]
fn a_stored_ruleset_loads_whole_and_a_mangled_one_does_not_panic() {
    let mut rng = fastrand::Rng::with_seed(8);
    for _ in 0..40 {
        let ruleset = compile(Some(&random_policy(&mut rng)), &pins());
        let mut bytes = wire::store(&ruleset);
        assert!(is_same_record(&wire::load(&bytes), &ruleset));

        (0..20).for_each(|_| *rng.choice(&mut bytes).unwrap() = rng.u8(..));
        let observed = Observation::new(wire::load(&bytes), None, &ruleset);
        let plan = Plan::new(
            &observed.base,
            &Desired::new(None, &pins()),
            Unattended::Additions,
            &Cache::default(),
        )
        .unwrap();
        assert!(!Transaction::replacing(&observed.live, &plan.next).is_empty());
    }
}

#[test]
fn what_a_rule_loses_includes_the_members_that_its_set_is_losing_too() {
    let version = |app: Match, members: &[u8]| {
        let other = rule("other", Action::Allow, from_set("s", inbound(&[90])));
        policy(vec![rule("app", Action::Allow, app), other], &[("s", members)])
    };
    let old = version(from_set("s", inbound(&[80, 81])), &[2, 4]);
    for (ports, words) in [
        (&[80][..], "allow inbound tcp 81 from 0.0.0.2, 0.0.0.4 (it becomes"),
        (&[80, 82], "(only this goes: allow inbound tcp 81 from 0.0.0.2, 0.0.0.4)"),
    ] {
        let plan = plan(&old, &version(from_set("s", inbound(ports)), &[4]));
        let summaries = Vec::from_iter(plan.staged.items.iter().map(|it| &it.line.summary));
        assert!(summaries.iter().any(|it| it.contains(words)), "{summaries:?}");
    }
}

#[test]
fn a_new_member_closes_exactly_what_its_set_comes_to_deny_however_often_a_rule_looks_in_it() {
    let from = from_set("listed", inbound(&[80]));
    let to = Match { to: from.from.clone(), ..inbound(&[80]) };
    let deny = |matches: &Match| rule("deny", Action::Deny, matches.clone());
    let both = Match { to: to.to.clone(), ..from.clone() };
    for rule in [deny(&from), deny(&both), Rule { except: vec![to], ..deny(&from) }] {
        let [old, new] = [&[1, 5][..], &[1, 3, 5]].map(|members| {
            Desired::new(Some(&policy(vec![rule.clone()], &[("listed", members)])), &[])
        });
        let cache = Cache::default();
        let [change] = &planner::differences(&old.ruleset, &new, &cache)[..] else { panic!() };
        let [before, after] = [&old, &new].map(|it| {
            let table = it.ruleset.table(POLICY_TABLE).unwrap();
            let rules = table.chain("input_deny").unwrap().rules.iter();
            let dropped = rules.map(|rule| Evaluator::new(table, &cache).rule(rule).drop);
            &Traffic::union_of(dropped) & &Traffic::going(Direction::Inbound)
        });
        assert!(!change.scope.closes.is_empty());
        assert!(change.scope.closes == &after - &before, "{rule:?}");
        assert!(change.scope.opens == &before - &after, "{rule:?}");
    }
}
