//! A tree does what the plain chain does, whatever the rules and the hand edits.

use fastrand::Rng;

use crate::layout::{Layout, up};
use crate::policy::Action;
use crate::ruleset::condition::{self, Key};
use crate::ruleset::names::BRANCH_PREFIX;
use crate::ruleset::{
    Cache, Chain, Digest, Evaluator, Expr, Rule, Ruleset, Source as Field, Table, Transaction,
    Verdict, compile,
};
use crate::source::Source;
use crate::traffic::{Span, Traffic};

/// A ruleset with a rule for each of `keys`, which is all of it but the name.
fn ruleset(keys: impl IntoIterator<Item = String>) -> Ruleset {
    let rules = (0..).zip(keys).map(|(at, keys)| format!("- {{ name: r{at}, {keys} }}\n"));
    let text = format!("sets: {{ some: [10.0.3.0/24] }}\nrules:\n{}", String::from_iter(rules));
    let source = Source::from_files(&[("a.yaml", text.as_bytes())]).unwrap();
    compile(Some(&source.policy_for(&Default::default()).unwrap()), &[])
}

fn random_keys(rng: &mut Rng, is_mixed: bool) -> String {
    let port = rng.u16(1000..1300);
    let mut tests = vec![match rng.u8(..12) {
        0 => "protocol: udp".into(),
        1 => format!("port: {port}-{}", port + rng.u16(1..40)),
        2 => format!("protocol: udp, port: [{port}, {}]", port + 7),
        3..6 => "port: 443".into(),
        6 => "interface: eth0".into(),
        _ => format!("port: {port}"),
    }];
    tests.extend(match rng.u8(..8) {
        0 if tests[0].contains("1") => None,
        1 => Some("from: some".into()),
        2 => Some(format!("from: \"2001:db8:{:x}::/48\"", rng.u8(..))),
        3 => Some(format!("to: 192.0.2.{}", rng.u8(..))),
        _ => Some(format!("from: 10.0.{}.0/24", rng.u8(..))),
    });
    let rest = match rng.u8(..20) {
        0..8 => "action: deny",
        8 if is_mixed => "action: reject",
        9 if is_mixed => "log: true",
        10 if is_mixed => "limit: { rate: 5/second }",
        11 => "except: { from: 10.0.0.0/20 }",
        _ => "action: allow",
    };
    format!("match: {{ {} }}, {rest}", tests.join(", "))
}

fn random_ruleset(rng: &mut Rng) -> Ruleset {
    let is_mixed = rng.bool();
    ruleset((0..600).map(|_| random_keys(rng, is_mixed)))
}

/// Gives each new rule a handle, as the kernel would.
fn loaded(mut kernel: Ruleset) -> Ruleset {
    let first = kernel.rules().filter_map(|(.., rule)| rule.handle).max().unwrap_or(0) + 1;
    let new = kernel.tables.iter_mut().flat_map(Table::rules_mut).filter(|it| it.handle.is_none());
    (first..).zip(new).for_each(|(handle, rule)| rule.handle = Some(handle));
    kernel
}

fn branches(kernel: &Ruleset) -> impl Iterator<Item = &Chain> {
    kernel.tables[0].chains.iter().filter(|chain| chain.name.starts_with(BRANCH_PREFIX))
}

/// What each rule that rejects, logs or limits is the first to match in `chain`.
fn first_matches(logical: &Ruleset, chain: &str, cache: &Cache) -> Vec<(Digest, Traffic)> {
    let table = &logical.tables[0];
    let (evaluator, mut decided, mut all) =
        (Evaluator::new(table, cache), Traffic::NOTHING, vec![]);
    for rule in &table.chain(chain).unwrap().rules {
        let unit = rule.unit().unwrap();
        let own =
            rule.target().and_then(|name| table.chain(name)).into_iter().flat_map(|it| &it.rules);
        let remembers = own.flat_map(Rule::exprs).any(|expr| expr.logs() || expr.limits());
        if remembers || unit.action == Action::Reject {
            all.push((rule.fingerprint(), &evaluator.matching(rule) - &decided));
        }
        let outcome = evaluator.rule(rule);
        decided = Traffic::union_of([decided, outcome.accept, outcome.drop]);
    }
    all.sort_by_key(|(rule, _)| *rule);
    all
}

/// The most rules that one packet meets in `chain`, if each jump there is for other packets.
fn longest_path(table: &Table, chain: &str) -> usize {
    let rules = &table.chain(chain).unwrap().rules;
    let below = rules.iter().filter_map(Rule::target).map(|it| longest_path(table, it));
    rules.len() + below.max().unwrap_or(0)
}

#[test]
fn a_tree_gives_the_same_verdicts_and_the_same_rules_reject_log_and_limit() {
    let (mut rng, cache) = (Rng::with_seed(11), Cache::default());
    for round in 0..4 {
        let logical = random_ruleset(&mut rng);
        let kernel = loaded(Layout::default().down(&logical));
        assert!(branches(&kernel).count() > 4, "round {round}");
        assert!(cache.allowed(&kernel) == cache.allowed(&logical), "round {round}");

        let (again, layout) = up(kernel.clone());
        assert_eq!(crate::plan::distance(&again, &logical), 0, "round {round}");
        for chain in ["input", "input_deny"] {
            let [before, after] = [&logical, &again].map(|it| first_matches(it, chain, &cache));
            assert!(before == after, "round {round}, chain {chain}");
        }
        assert!(Transaction::between(&kernel, &layout.down(&again)).is_empty(), "round {round}");
    }
}

fn edit_by_hand(rng: &mut Rng, table: &mut Table) {
    let is_open =
        |chain: &&mut Chain| chain.name.starts_with(BRANCH_PREFIX) || chain.name == "input";
    let leaves = table.chains.iter().filter(|chain| {
        chain.name.starts_with(BRANCH_PREFIX) && chain.rules.iter().all(|it| it.target().is_none())
    });
    let leaf = rng.choice(Vec::from_iter(leaves)).unwrap().name.clone();
    let chain = rng.choice(Vec::from_iter(table.chains.iter_mut().filter(is_open))).unwrap();
    let ports = Span::new(1000u16, rng.u16(1001..1300));
    let then = match rng.u8(..7) {
        0 => return chain.rules.clear(),
        1 | 2 => return chain.rules.retain(|_| rng.u8(..5) > 0),
        3 => Expr::Verdict(Verdict::Return),
        4 if chain.name == "input" => Expr::jump(&leaf),
        5 => Expr::ACCEPT,
        _ => Expr::Verdict(Verdict::Drop),
    };
    let exprs = [condition::among(Field::PORT, Key::PORT, &[ports]), vec![then]].concat();
    chain.rules.insert(rng.usize(..=chain.rules.len()), Rule::new(exprs, Default::default()));
}

#[test]
fn hand_edits_in_a_tree_mean_the_same_in_the_logical_ruleset_and_outlast_a_change() {
    let (mut rng, cache) = (Rng::with_seed(12), Cache::default());
    let tree = Layout::default().down(&random_ruleset(&mut rng));
    let by_hand = |it: &Ruleset| it.rules().filter(|(.., rule)| rule.is_by_hand()).count();
    for round in 0..12 {
        let mut kernel = tree.clone();
        (0..rng.u8(1..5)).for_each(|_| edit_by_hand(&mut rng, &mut kernel.tables[0]));
        let kernel = loaded(kernel);
        let (mut logical, layout) = up(kernel.clone());
        assert!(cache.allowed(&logical) == cache.allowed(&kernel), "round {round}");
        assert!(cache.allowed(&layout.down(&logical)) == cache.allowed(&kernel), "round {round}");
        assert!(by_hand(&logical) >= by_hand(&kernel), "round {round}");

        for chain in logical.tables[0].chains.iter_mut().filter(|it| it.name.starts_with("input")) {
            chain.rules.retain(|rule| rule.is_by_hand() || rng.u8(..50) > 0);
        }
        let changed = loaded(layout.down(&logical));
        assert!(cache.allowed(&changed) == cache.allowed(&logical), "round {round}");
        assert_eq!(crate::plan::distance(&up(changed).0, &logical), 0, "round {round}");
    }
}

#[test]
fn a_packet_meets_few_rules_and_a_new_rule_moves_few() {
    let shapes: [fn(u32) -> String; 3] = [
        |at| format!("port: {}", 10_000 + at),
        |at| format!("port: 443, from: 10.{}.{}.0/24", at / 256, at % 256),
        |at| format!("to: \"2001:db8:{:x}::/48\"", at * 7),
    ];
    for shape in shapes {
        let keys = |count| (0..count).map(move |at| format!("match: {{ {} }}", shape(at)));
        assert_eq!(branches(&Layout::default().down(&ruleset(keys(200)))).count(), 0);

        let [before, after] =
            [4096, 4097].map(|count| Layout::default().down(&ruleset(keys(count))));
        assert!(longest_path(&after.tables[0], "input") <= 110);
        assert!(crate::plan::distance(&before, &after) <= 160);
    }
}
