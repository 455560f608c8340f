use super::*;
use crate::policy::Action;
use crate::policy::NatKind;
use crate::ruleset::wire::{self, Writer, abi};
use crate::ruleset::{ChainRef, Comparison, Expr, Source, Verdict};
use crate::traffic::{Field, Packet, Protocol, State};

const DROP: Expr = Expr::Verdict(Verdict::Drop);

fn test(source: Source, value: &[u8]) -> Vec<Expr> {
    let compare = Expr::Compare { register: 1, op: Comparison::Equal, value: value.into() };
    vec![Expr::Load { source, into: 1 }, compare]
}

fn rule(tests: Vec<Expr>, then: impl IntoIterator<Item = Expr>) -> Rule {
    Rule::commented(tests.into_iter().chain(then).collect(), "")
}

fn on_port(port: u16, then: impl IntoIterator<Item = Expr>) -> Rule {
    rule(test(Source::PORT, &port.to_be_bytes()), then)
}

fn in_state(state: State, then: Expr) -> Rule {
    rule(test(Source::CT_STATE, &(state as u32).to_ne_bytes()), [then])
}

fn jump(name: impl ToString) -> Expr {
    Expr::Verdict(Verdict::Jump(ChainRef::Named(name.to_string())))
}

fn other(name: &str, attrs: impl FnOnce(&mut Writer)) -> Expr {
    Expr::Other { name: name.into(), attrs: Writer::attrs(attrs) }
}

/// `dnat ip to 10.0.0.2`, as `nft` sends it.
fn dnat() -> [Expr; 2] {
    let address = other("immediate", |out| {
        out.u32(abi::immediate::INTO, 1);
        out.value(abi::immediate::DATA, &[10, 0, 0, 2]);
    });
    let nat = other("nat", |out| {
        out.u32(abi::nat::TYPE, 1);
        out.u32(abi::nat::FAMILY, Family::V4 as u32);
        out.u32(abi::nat::FIRST_ADDRESS, 1);
        out.u32(abi::nat::FIRST_ADDRESS + 1, 1);
    });
    [address, nat]
}

fn plain(name: impl ToString, rules: Vec<Rule>) -> Chain {
    Chain { name: name.to_string(), rules, ..Chain::default() }
}

fn base(kind: &str, number: u32, priority: i32, rules: Vec<Rule>) -> Chain {
    let hook = Hook { kind: kind.into(), ..Hook::filter(number, priority) };
    Chain { hook: Some(hook), ..plain(format!("{kind}_{number}_{priority}"), rules) }
}

/// The table as it comes back from netlink, which is where NAT gets its type.
fn table(chains: Vec<Chain>) -> Table {
    let tables = vec![Table { chains, ..Table::new("t") }];
    wire::load(&wire::store(&Ruleset { tables })).tables.remove(0)
}

fn verdict(table: &Table, direction: Direction, port: u16) -> Option<Action> {
    let packet =
        Packet { port: Some(port), ipv6: Some(false), ..Packet::new(direction, Protocol::TCP) };
    Trace::of_packet([table], &packet, &Routes::default(), &Cache::default()).verdict
}

#[test]
fn nat_is_typed_and_keeps_the_fingerprint_of_its_raw_form() {
    let raw = on_port(80, dnat());
    let table = table(vec![plain("c", vec![raw.clone()])]);
    let typed = &table.chains[0].rules[0];
    let translation = typed.translation().unwrap();
    assert_eq!(translation.kind, NatKind::Dnat);
    assert_eq!(translation.address, Some([10, 0, 0, 2].into()));
    assert_eq!(typed.fingerprint(), raw.fingerprint());
}

#[test]
fn dnat_surely_diverts_its_own_family_and_lets_the_other_go_on() {
    let table = table(vec![base(
        "nat",
        Hook::PREROUTING,
        0,
        vec![on_port(80, dnat()), on_port(80, [DROP])],
    )]);
    let (cache, chain) = (Cache::default(), &table.chains[0]);
    let evaluator = Evaluator::new(&table, &cache);
    let web =
        |family| &(&Field::PORT.is(80u8) & &Traffic::of_family(family)) & &evaluator.passing(chain);
    assert_eq!(evaluator.translated_by(chain).for_any_nat(), web(Family::V4));
    assert_eq!(evaluator.dropped_by(chain), web(Family::V6));
    let exits = evaluator.exits(chain, &Field::PORT.is(80u8));
    let exits =
        Vec::from_iter(exits.iter().map(|exit| (exit.diversion().is_some(), exit.traffic.clone())));
    let remote =
        |family| &web(family) - &Field::IN_INTERFACE.within(&[Span::interfaces(b"lo\0", true)]);
    assert_eq!(exits, [(true, remote(Family::V4)), (false, remote(Family::V6))]);
}

#[test]
fn a_nat_chain_runs_at_the_kernels_priority_for_nat_and_not_at_its_own() {
    let reject = Expr::port_unreachable(None);
    let table = table(vec![
        base("filter", Hook::PREROUTING, -50, vec![on_port(80, [reject])]),
        base("nat", Hook::PREROUTING, 0, vec![on_port(80, [DROP])]),
    ]);
    assert_eq!(verdict(&table, Direction::Inbound, 80), Some(Action::Deny));
}

#[test]
fn calls_are_followed_past_the_depth_that_nf_tables_loads() {
    let mut chains = vec![base("filter", Hook::INPUT, 0, vec![on_port(80, [jump(0)])])];
    chains.extend((0..30).map(|depth| plain(depth, vec![on_port(80, [jump(depth + 1)])])));
    chains.push(plain(30, vec![on_port(80, [DROP])]));
    let table = table(chains);
    assert_eq!(verdict(&table, Direction::Inbound, 80), Some(Action::Deny));
    let dropped = Evaluator::new(&table, &Cache::default()).dropped();
    assert_eq!(dropped, &Traffic::going(Direction::Inbound) & &Field::PORT.is(80u8));
}

#[test]
fn a_loop_gives_no_verdict() {
    let calling = || vec![on_port(80, [jump("again")])];
    let table = table(vec![base("filter", Hook::INPUT, 0, calling()), plain("again", calling())]);
    assert_eq!(verdict(&table, Direction::Inbound, 80), None);
    assert!(Evaluator::new(&table, &Cache::default()).dropped().is_empty());
}

#[test]
fn notrack_makes_a_packet_untracked_only_ahead_of_conntrack() {
    for (hook, direction) in
        [(Hook::INPUT, Direction::Inbound), (Hook::FORWARD, Direction::Forward)]
    {
        let with_notrack_at = |priority| {
            let notrack = on_port(53, [other("notrack", |_| {})]);
            table(vec![
                base("filter", Hook::PREROUTING, priority, vec![notrack]),
                base("nat", Hook::PREROUTING, -100, vec![in_state(State::Untracked, DROP)]),
                base("filter", hook, 0, vec![in_state(State::New, DROP)]),
            ])
        };
        assert_eq!(verdict(&with_notrack_at(-300), direction, 53), Some(Action::Allow));
        assert_eq!(verdict(&with_notrack_at(-300), direction, 54), Some(Action::Deny));
        assert_eq!(verdict(&with_notrack_at(-150), direction, 53), Some(Action::Deny));
    }
}

#[test]
fn the_walker_and_the_summaries_drop_the_same_packets() {
    const CHAINS: usize = 4;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut rules = |first_callee: usize| {
            Vec::from_iter((0..5).map(|_| {
                let callee = ChainRef::Named(rng.usize(first_callee..=CHAINS).to_string());
                let verdict = match rng.u8(..6) {
                    0 => Verdict::Accept,
                    1 => Verdict::Drop,
                    2 => Verdict::Return,
                    3 => Verdict::Continue,
                    4 => Verdict::Jump(callee),
                    _ => Verdict::Goto(callee),
                };
                let source = if rng.bool() { Source::PORT } else { Source::SOURCE_PORT };
                rule(test(source, &[0, rng.u8(..3)]), [Expr::Verdict(verdict)])
            }))
        };
        let mut chains = vec![base("filter", Hook::INPUT, 0, rules(0)), plain(CHAINS, Vec::new())];
        chains.extend((0..CHAINS).map(|name| plain(name, rules(name + 1))));
        chains[0].drops_by_policy = rng.bool();
        let (table, cache) = (Table { chains, ..Table::new("t") }, Cache::default());
        let evaluator = Evaluator::new(&table, &cache);
        let exits = evaluator.exits(&table.chains[0], &Traffic::EVERYTHING);
        let drops = exits.into_iter().filter(|exit| exit.action == Some(Action::Deny));
        assert_eq!(Traffic::union_of(drops.map(|exit| exit.traffic)), evaluator.dropped());
    }
}
