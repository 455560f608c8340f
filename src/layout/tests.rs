//! Going down and up changes nothing, whatever the policy, the cuts and the hand edits.

use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::policy::{self, Action, Addresses, Defaults, Endpoint, Match, Policy, Service};
use crate::ruleset::names::{is_for_counting, part_name, rule_chain};
use crate::ruleset::tally::Tally;
use crate::ruleset::{Cache, Digest, Element, Expr, Role, Rule, Set, Transaction, compile};
use crate::traffic::{Direction, Family, Protocol, Span};

const SETS: [&str; 2] = ["a", "b"];
/// Few addresses, so that members, cuts and hand edits often meet.
const ADDRESSES: u32 = 120;

fn random_match(rng: &mut Rng) -> Match {
    let mut end = |one_in: u8| {
        let sets = Vec::from_iter(rng.choice(SETS).map(|set| set.parse().unwrap()));
        (rng.u8(..one_in) == 0).then(|| Endpoint { sets, ..Endpoint::default() })
    };
    let (from, to) = (end(1), end(5));
    let service = Service { ports: vec![Span::one(rng.u16(80..83))], ..Service::of(Protocol::TCP) };
    let (directions, services) = (vec![Direction::Inbound], vec![service]);
    Match { directions, services, from, to, ..Match::default() }
}

fn rule(name: &str, action: Action, matches: Match, except: Vec<Match>) -> Arc<policy::Rule> {
    let (name, place) = (name.parse().unwrap(), Default::default());
    let (description, limit, cap, expires, log) = Default::default();
    Arc::new(policy::Rule {
        nat: None,
        name,
        description,
        action,
        matches,
        except,
        limit,
        cap,
        expires,
        log,
        place,
    })
}

fn random_span(rng: &mut Rng) -> Span {
    let first = rng.u32(..ADDRESSES);
    Span::new(first, first + rng.u32(..12))
}

fn random_ruleset(rng: &mut Rng) -> Ruleset {
    let sets = SETS.map(|name| {
        let members = (0..12).map(|at| (Family::ALL[at % 2], random_span(rng)));
        (name.parse().unwrap(), Arc::new(Addresses::from_iter(members)))
    });
    let rules = ["p", "q", "r"].map(|name| {
        let action = if rng.bool() { Action::Deny } else { Action::Allow };
        let except = Vec::from_iter((rng.u8(..3) == 0).then(|| random_match(rng)));
        rule(name, action, random_match(rng), except)
    });
    let inbound = if rng.bool() { Action::Deny } else { Action::Allow };
    let defaults = Defaults { inbound, ..Defaults::default() };
    compile(
        Some(&Policy { defaults, sets: sets.into(), rules: rules.into(), keeps: [].into() }),
        &[],
    )
}

/// A layout that watches what another policy drops, and cuts most sets.
fn random_layout(rng: &mut Rng, logical: &Ruleset) -> Layout {
    let (staged, cache) = (random_ruleset(rng), Cache::default());
    let watch = Watch {
        defaults: Direction::NAMED.into_iter().filter(|_| rng.bool()).collect(),
        traffic: &cache.allowed(logical) - &cache.allowed(&staged),
        ..Watch::default()
    };
    let layout = Layout::default().recording(&logical.tables[0], &watch, &BTreeSet::new());
    let mut cut = Table::default();
    for set in layout.down(logical).tables[0].address_sets() {
        let cuts = Vec::from_iter((0..rng.u8(..3)).map(|_| rng.u32(1..ADDRESSES).into()));
        for first in cuts.iter().chain(cuts.first().map(|_| &0)) {
            cut.sets.push(Set { name: part_name(set, *first), ..set.clone() });
        }
    }
    Layout { parts: Parts::of(&cut), ..layout }
}

/// Gives each rule a handle and a count, as the kernel would.
fn loaded(mut kernel: Ruleset) -> Ruleset {
    let chains = kernel.tables.iter_mut().flat_map(|table| &mut table.chains);
    for (handle, rule) in (1..).zip(chains.flat_map(|chain| &mut chain.rules)) {
        let count = |expr: &Expr| match expr {
            Expr::Counter { .. } => Expr::Counter { packets: handle, bytes: 0 },
            other => other.clone(),
        };
        *rule = rule.rewritten(rule.exprs().iter().map(count).collect());
        rule.handle = Some(handle);
    }
    kernel
}

fn edit_by_hand(rng: &mut Rng, table: &mut Table) {
    let users = table.rules().filter(|(_, rule)| {
        rule.role() == Some(Role::Rule) && rule.exprs().iter().any(|expr| expr.set().is_some())
    });
    let users = Vec::from_iter(users.map(|(chain, rule)| (chain.name.clone(), rule.clone())));
    let Some((chain, user)) = rng.choice(users) else { return };
    let set = rng.choice(table.address_sets().collect::<Vec<_>>()).unwrap().name.clone();
    let by_hand = |exprs| Rule::new(exprs, Default::default());
    let mut insert = |rng: &mut Rng, chain: &str, rule| {
        let rules = &mut table.chains.iter_mut().find(|it| it.name == chain).unwrap().rules;
        rules.insert(rng.usize(..=rules.len()), rule);
    };
    match rng.u8(..6) {
        // A rule that uses a part, perhaps negated, perhaps between the copies of one of ours.
        0 => {
            let mut exprs = user.exprs().to_vec();
            exprs.pop();
            for expr in &mut exprs {
                if let Expr::Lookup { negated, .. } = expr {
                    *negated = rng.bool();
                }
            }
            insert(rng, &chain, by_hand([exprs, vec![Expr::ACCEPT]].concat()));
        }
        1 => insert(
            rng,
            &rule_chain(Direction::Inbound, Action::Deny).name,
            by_hand(user.exprs().to_vec()),
        ),
        // One copy of a rule goes.
        2 => {
            let chain = table.chains.iter_mut().find(|it| it.name == chain).unwrap();
            chain.rules.retain(|rule| rule.fingerprint() != user.fingerprint());
        }
        // A part goes, which it can only with the rules that use it.
        3 => {
            let name = crate::ruleset::Name::Set(set.clone());
            for chain in &mut table.chains {
                chain.rules.retain(|rule| !rule.references().contains(&name));
            }
            table.sets.retain(|other| other.name != set);
        }
        // A member comes, inside the part's range or not.
        _ => {
            let member = Element::new(Some(random_span(rng)), Default::default());
            let set = table.sets.iter_mut().find(|other| other.name == set).unwrap();
            set.absorb([member].iter());
        }
    }
}

type ByName<T> = Vec<(String, T)>;

/// The rules of each chain in order, and the sets by name.
fn contents(ruleset: &Ruleset) -> (ByName<Digest>, ByName<Vec<Element>>) {
    let rules = ruleset.rules().map(|(_, chain, rule)| (chain.name.clone(), rule.fingerprint()));
    let sets = ruleset.tables[0].sets.iter().filter(|set| set.alias.is_none());
    let mut sets = Vec::from_iter(sets.map(|set| (set.name.clone(), set.elements.to_vec())));
    sets.sort_by(|a, b| a.0.cmp(&b.0));
    (rules.collect(), sets)
}

fn counts(ruleset: &Ruleset) -> Vec<(Option<u64>, Option<u64>)> {
    let mut counts =
        Vec::from_iter(ruleset.rules().map(|(.., rule)| (rule.handle, rule.packets())));
    counts.sort_unstable();
    counts
}

#[test]
fn up_after_down_gives_the_same_ruleset_and_both_give_the_same_verdicts() {
    let (mut rng, cache, mut were_cut) = (Rng::with_seed(7), Cache::default(), 0);
    for round in 0..40 {
        let logical = random_ruleset(&mut rng);
        let kernel = loaded(random_layout(&mut rng, &logical).down(&logical));
        assert!(cache.allowed(&kernel) == cache.allowed(&logical), "round {round}");

        let (again, layout) = up_expecting(kernel.clone(), &logical);
        assert_eq!(contents(&again), contents(&logical), "round {round}");
        assert_eq!(contents(&layout.down(&again)), contents(&kernel), "round {round}");
        let packets = |ruleset: &Ruleset| -> u64 {
            let rules = ruleset.rules().filter(|(.., rule)| rule.role() == Some(Role::Rule));
            rules.filter_map(|(.., rule)| rule.packets()).sum()
        };
        assert_eq!(packets(&again), packets(&kernel), "round {round}");
        were_cut += usize::from(again.tables[0].sets.iter().any(|set| set.alias.is_some()));
    }
    assert!(were_cut > 30);
}

#[test]
fn down_after_up_needs_no_transaction_whatever_was_edited_by_hand() {
    let (mut rng, cache, mut were_partial) = (Rng::with_seed(8), Cache::default(), 0);
    for round in 0..80 {
        let logical = random_ruleset(&mut rng);
        let mut kernel = random_layout(&mut rng, &logical).down(&logical);
        (0..rng.u8(..4)).for_each(|_| edit_by_hand(&mut rng, &mut kernel.tables[0]));
        let kernel = loaded(kernel);

        let (logical, layout) = up(kernel.clone());
        assert!(cache.allowed(&logical) == cache.allowed(&kernel), "round {round}");
        let again = layout.down(&logical);
        assert!(Transaction::between(&kernel, &again).is_empty(), "round {round}");
        assert_eq!(counts(&again), counts(&kernel), "round {round}");
        for set in &again.tables[0].sets {
            let before = kernel.tables[0].set(&set.name).unwrap();
            assert!(Arc::ptr_eq(&set.elements, &before.elements), "round {round}: {}", set.name);
        }
        were_partial += usize::from(logical.rules().any(|(.., rule)| rule.is_partial));
    }
    assert!(were_partial > 5);
}

#[test]
fn a_rollback_between_any_two_layouts_keeps_the_verdicts_of_the_snapshot() {
    let (mut rng, cache) = (Rng::with_seed(9), Cache::default());
    for round in 0..40 {
        let logical = random_ruleset(&mut rng);
        let [mut saved, live] = [(); 2].map(|()| random_layout(&mut rng, &logical).down(&logical));
        (0..rng.u8(..4)).for_each(|_| edit_by_hand(&mut rng, &mut saved.tables[0]));
        let [(logical, layout), (_, live)] = [loaded(saved.clone()), loaded(live)].map(up);

        let restored = live.rolled_back_to(&layout).down(&logical);
        assert!(cache.allowed(&restored) == cache.allowed(&saved), "round {round}");
    }
}

#[test]
fn a_counting_rule_never_jumps_to_a_chain_with_a_hand_edit() {
    let mut rng = Rng::with_seed(10);
    let (logical, tally) = (random_ruleset(&mut rng), Tally::all().next().unwrap().name());
    let watch = Watch { defaults: vec![Direction::Inbound], ..Watch::default() };
    let layout = Layout::default().recording(&logical.tables[0], &watch, &BTreeSet::new());
    let mut kernel = layout.down(&logical);
    assert!(kernel.rules().any(|(.., rule)| rule.target() == Some(&tally)));
    let chain = kernel.tables[0].chains.iter_mut().find(|chain| chain.name == tally).unwrap();
    chain.rules.push(Rule::new(vec![Expr::ACCEPT], Default::default()));

    let (logical, layout) = up(kernel);
    let again = layout.down(&logical);
    assert!(again.tables[0].chain(&tally).unwrap().rules.iter().any(Rule::is_by_hand));
    assert!(again.rules().all(|(.., rule)| rule.target() != Some(&tally)));
}

#[test]
fn a_counting_rule_names_nothing_that_is_missing_whatever_became_of_the_others() {
    let mut rng = Rng::with_seed(11);
    for round in 0..80 {
        let logical = random_ruleset(&mut rng);
        let mut kernel = random_layout(&mut rng, &logical).down(&logical);
        for chain in kernel.tables[0].chains.iter_mut().filter(|it| is_for_counting(&it.name)) {
            match rng.u8(..12) {
                0 => chain.rules.clear(),
                // A crash has kept them from the record.
                1 => chain.rules.iter_mut().for_each(|rule| rule.owner = None),
                2 => chain.rules.push(Rule::new(vec![Expr::ACCEPT], Default::default())),
                _ => {}
            }
        }

        let (logical, layout) = up(kernel);
        let table = &layout.down(&logical).tables[0];
        let present = table.references();
        let missing = present.values().flatten().find(|name| !present.contains_key(name));
        assert_eq!(missing, None, "round {round}");
    }
}

#[test]
fn a_large_set_is_cut_unless_a_hand_rule_uses_it() {
    let listed = (0..=32_768u32).map(|at| (Family::V4, Span::one(2 * at)));
    let name: policy::SetName = "listed".parse().unwrap();
    let from = Some(Endpoint { sets: vec![name.clone()], ..Endpoint::default() });
    let matches = Match { directions: vec![Direction::Forward], from, ..Match::default() };
    let policy = Policy {
        sets: [(name, Arc::new(Addresses::from_iter(listed)))].into(),
        rules: vec![rule("listed", Action::Deny, matches, Vec::new())],
        ..Policy::default()
    };
    let mut logical = compile(Some(&policy), &[]);
    let names = |logical: &Ruleset| {
        let kernel = Layout::default().splitting_large_sets().down(logical);
        Vec::from_iter(kernel.tables[0].sets.iter().map(|set| set.name.clone()))
    };
    assert_eq!(
        names(&logical),
        ["listed_v4-0.0.0.0", "listed_v4-0.0.85.86", "listed_v4-0.0.170.172", "listed_v6"]
    );

    let rules = logical.tables[0].rules_mut();
    rules.for_each(|rule| rule.owner = None);
    assert_eq!(names(&logical), ["listed_v4", "listed_v6"]);
}
