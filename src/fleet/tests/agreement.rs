//! What is worked out for all hosts at once must be what each host's own rules do.

use std::net::IpAddr;

use fastrand::Rng;

use super::random::{Model, pick, seeds};
use super::*;
use crate::fleet::reach::{Question, reach};
use crate::plan::{self, Desired, Plan};
use crate::policy::{Action, Service, Verdict};
use crate::ruleset::{Cache, Trace, compile, first_packet, unremarkable};
use crate::traffic::{Direction, Packet, Protocol, Span};

fn verdict(source: &Source, labels: &Labels, packet: &Packet) -> Action {
    let ruleset = compile(Some(&source.policy_for(labels).unwrap()), &[]);
    let packets = unremarkable(&first_packet(packet));
    Trace::new(&ruleset.tables, packet.direction, &packets, &Cache::default()).verdict.unwrap()
}

fn tcp(direction: Direction, port: u16, [from, to]: [usize; 2]) -> Packet {
    let [from, to] = [from, to].map(|last| Some(IpAddr::from([10, 0, 0, last as u8])));
    Packet { from, to, port: Some(port), ..Packet::new(direction, Protocol::TCP) }
}

#[test]
fn diff_gives_each_host_the_plan_that_it_makes_itself() {
    let mut waiting = 0;
    for seed in seeds(45) {
        let mut rng = Rng::with_seed(seed);
        let old = Model::new(&mut rng, seed % 2 == 0);
        let mut new = old.clone();
        (0..rng.usize(1..4)).for_each(|_| new.edit(&mut rng));
        let (story, sources) =
            (format!("seed {seed}\n{}\n{}", old.yaml(), new.yaml()), [old.source(), new.source()]);
        let fleet = diff(&sources[0], &sources[1], &View::default(), &terms()).unwrap();

        for labels in old.configs() {
            let [before, after] = sources
                .each_ref()
                .map(|it| Desired::new(Some(&it.policy_for(&labels).unwrap()), &[]));
            let cache = Cache::default();
            let own = Plan::new(&before.ruleset, &after, Unattended::Additions, &cache).unwrap();
            let outline = |plan: &Plan| {
                let items = plan.staged.items.iter().map(|it| (it.id, it.kind, it.line.clone()));
                (plan.additions.clone(), Vec::from_iter(items))
            };
            let view = View { labels: labels.clone(), host: Some(labels.clone()) };
            let alone = diff(&sources[0], &sources[1], &view, &terms()).unwrap();
            let expected = Vec::from_iter(Some(outline(&own)).filter(|it| *it != (vec![], vec![])));
            let found = Vec::from_iter(alone.groups.iter().map(|group| outline(&group.plan)));
            assert_eq!(found, expected, "{labels:?}, {story}");
            for (group, impacts) in
                alone.groups.iter().filter_map(|it| Some((it, it.impacts.as_ref()?)))
            {
                let words = |it: &plan::Impacts| {
                    Vec::from_iter(it.items.iter().map(|it| (it.closes.clone(), it.words.clone())))
                };
                assert_eq!(
                    words(impacts),
                    words(&own.impacts(&after, &cache)),
                    "{}, {story}",
                    group.hosts.description
                );
            }
            let effect = plan::effect_on_connections(&before.ruleset, &after.ruleset, &cache);
            let has = [alone.opens.len(), alone.closes.len()];
            assert_eq!(
                has,
                [effect.opens, effect.closes].map(|it| usize::from(!it.is_empty())),
                "{story}"
            );

            let is_listed = |group: &&Group| {
                group.hosts.names.is_empty() || group.hosts.names.contains(&labels["name"])
            };
            let listed =
                Vec::from_iter(fleet.groups.iter().filter(is_listed).map(|it| outline(&it.plan)));
            assert!(expected.iter().all(|plan| listed.contains(plan)), "{labels:?}, {story}");
            let is_approvable = fleet.waiting.iter().any(|selector| selector.selects(&labels));
            assert_eq!(is_approvable, !own.staged.is_empty(), "{labels:?}, {story}");
            waiting += own.staged.items.len();
        }
    }
    assert!(waiting > 20, "{waiting}");
}

#[test]
fn a_guard_is_broken_just_when_some_host_treats_some_packet_otherwise() {
    let mut broken = 0;
    for seed in seeds(40) {
        let mut rng = Rng::with_seed(seed);
        let (model, expect) = (Model::new(&mut rng, true), pick(&mut rng, &Action::ALL));
        let (env, port) = (pick(&mut rng, &["prod", "test"]), rng.u16(80..84));
        let guard = format!(
            "---\nguards: [{{ name: g, hosts: {{ env: {env} }}, expect: {expect}, match: {{ port: {port}, from: 10.0.0.1-10.0.0.3 }}, except: {{ from: 10.0.0.2 }} }}]"
        );
        let source = read(&(model.yaml() + &guard));
        let hosts = source.inventory.hosts().filter(|host| host.labels["env"] == env);
        let mut verdicts = hosts.flat_map(|host| {
            [1, 3].map(|from| {
                verdict(&source, &host.labels, &tcp(Direction::Inbound, port, [from, 7]))
            })
        });
        let is_broken = verdicts.any(|verdict| !expect.is_met_by(verdict));
        assert_eq!(
            check(&source, &[], None, now()).failures.len(),
            usize::from(is_broken),
            "{}{guard}",
            model.yaml()
        );
        broken += usize::from(is_broken);
    }
    assert!(broken > 5, "{broken}");
}

#[test]
fn reach_says_what_the_rules_of_both_ends_do() {
    for seed in seeds(15) {
        let mut rng = Rng::with_seed(seed);
        let model = Model::new(&mut rng, true);
        let (source, configs, port) = (model.source(), model.configs(), rng.u16(80..83));
        let ask = |from: Option<usize>, to: Option<usize>| {
            let [from, to] = [from, to].map(|host| host.map(|at| format!("h{at}")));
            let services =
                vec![Service { ports: vec![Span::one(port)], ..Service::of(Protocol::TCP) }];
            reach(&source, &Question { services, family: None, from, to, ..question() }, &[])
                .unwrap()
        };
        let everyone = ask(None, None);
        for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 0)] {
            let ends = [(from, Direction::Outbound), (to, Direction::Inbound)];
            let ends = ends
                .map(|(host, way)| verdict(&source, &configs[host], &tcp(way, port, [from, to])));
            let expected = match ends.into_iter().find(|it| *it != Action::Allow) {
                None => Verdict::Allow,
                Some(Action::Reject) => Verdict::Reject,
                Some(_) => Verdict::Deny,
            };
            let story = format!("h{from} to h{to}:{port}\n{}", model.yaml());
            assert_eq!(ask(Some(from), Some(to)).verdict, Some(expected), "{story}");
            assert_eq!(
                ask(Some(from), None).hosts[to].verdict == Verdict::Allow,
                expected == Verdict::Allow,
                "{story}"
            );
            let senders = &everyone.hosts[to].senders;
            let is_let_in = senders.from_hosts.contains(&format!("h{from}"))
                || senders.from.contains(&"0.0.0.0/0".into());
            assert_eq!(is_let_in, expected == Verdict::Allow, "{story}");
        }
    }
}

#[test]
fn a_rule_gets_a_warning_just_when_it_does_on_one_host_by_itself() {
    let idle = |source: &Source, population| {
        let fleet = Fleet::new(source, population);
        let warnings = fleet.lint(&fleet.entries(&source.rules), &[]).into_iter();
        std::collections::BTreeSet::from_iter(warnings.map(|warning| warning.line))
    };
    let mut found = 0;
    for seed in seeds(60) {
        let model = Model::new(&mut Rng::with_seed(seed), true);
        let source = model.source();
        let each = source
            .inventory
            .hosts()
            .flat_map(|host| idle(&source, Population::listing(vec![host.clone()])));
        let together = idle(&source, Population::of(&source, None));
        assert_eq!(together, each.collect(), "{}", model.yaml());
        found += together.len();
    }
    assert!(found > 20, "{found}");
}

#[test]
fn the_kinds_of_host_tell_apart_all_that_selectors_do_and_read_back_as_selectors() {
    let patterns = ["a", "ab", "a*", "'*b'", "'?'", "'a?b'", "'*'", "b"];
    let values = ["a", "b", "c", "ab", "ac", "cb", "acb", "accb", "cc"];
    let hosts = values.map(|value| Labels::from([("k".into(), value.into())]));
    for seed in seeds(200) {
        let mut rng = Rng::with_seed(seed);
        let rules = (0..3).map(|at| {
            let (one, other) = (pick(&mut rng, &patterns), pick(&mut rng, &patterns));
            let values = pick(
                &mut rng,
                &[
                    &format!("[{one}, {other}]"),
                    &format!("{{ not: {one} }}"),
                    &format!("[{one}, {{ not: {other} }}]"),
                ],
            )
            .clone();
            format!("- {{ name: r{at}, match: {{ port: 1 }}, hosts: {{ k: {values} }} }}\n")
        });
        let text = format!("rules:\n{}", String::from_iter(rules));
        let source = read(&text);
        let population = Population::of(&source, None);
        let [a, b, c] = [0, 1, 2].map(|at| population.select(&source.rules[at].hosts));
        let (chosen, is_chosen) = (&(&a & &b) - &c, |labels: &Labels| {
            [0, 1, 2].map(|at| source.rules[at].hosts.selects(labels)) == [true, true, false]
        });
        let selectors = population.selectors(&chosen);
        for labels in hosts.iter().chain([&Labels::new()]) {
            assert_eq!(
                selectors.iter().any(|it| it.selects(labels)),
                is_chosen(labels),
                "{labels:?}\n{text}"
            );
        }
        assert!(chosen.is_empty() || is_chosen(&population.first(&chosen).1), "{text}");
    }
}
