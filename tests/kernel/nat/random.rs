//! Seeded histories of NAT and filter rules. Real connections are held against a model of the source,
//! against where they arrived before, and against `explain`.

use fastrand::Rng;
use serde_json::Value;

use super::LAN;
use crate::harness::*;

const PINNED: u16 = 22;
const PORTS: [u16; 4] = [PINNED, 80, 443, 8443];
const COMMITS: usize = 5;

/// What is `None` in a match is left out of it.
#[derive(Clone, Copy, Default)]
struct Match {
    from: Option<Address>,
    port: Option<u16>,
}

#[derive(Clone, Copy)]
struct Filter {
    direction: &'static str,
    allows: bool,
    matches: Match,
}

/// `dnat` for what arrives on `eth0`, or without an `address` a `redirect`.
#[derive(Clone, Copy)]
struct Diversion {
    matches: Match,
    address: Option<Address>,
    port: Option<u16>,
    hairpin: bool,
}

/// `snat` for what leaves by `interface`, or without an `address` a `masquerade`.
#[derive(Clone, Copy)]
struct Rewrite {
    interface: &'static str,
    port: Option<u16>,
    address: Option<Address>,
}

/// Each rule has a place, whose number is its name.
#[derive(Clone, Default)]
struct Policy {
    closed: [bool; 3],
    filters: [Option<Filter>; 4],
    diversions: [Option<Diversion>; 3],
    rewrites: [Option<Rewrite>; 2],
}

const DIRECTIONS: [&str; 3] = ["inbound", "forward", "published"];

#[test]
fn g2_g3_g4_random_nat_arrives_where_explain_and_the_source_say() {
    scenario(|host| {
        let (arrivals, flows) = (Arrivals::on(host, &PORTS), flows());
        let mut translated = 0;
        for seed in seeds(0..3) {
            eprintln!("# seed {seed}");
            let (mut rng, mut policy) = (Rng::with_seed(seed), Policy::default());
            host.deploy(policy.source());
            let mut seen = arrivals.of(&flows);
            for _ in 0..COMMITS {
                (0..rng.usize(2..7)).for_each(|_| policy.edit(&mut rng));
                host.commit(policy.source());
                let mut report = host.sync();
                let mut is_unattended = true;
                loop {
                    let now = arrivals.of(&flows);
                    for ((flow, before), now) in flows.iter().zip(&seen).zip(&now) {
                        let asked = policy.arrival(*flow);
                        assert!(
                            !is_unattended || before.is_none() || now == before,
                            "G2: {flow:?}: {before:?}, {now:?}"
                        );
                        let server = |it: Option<Arrival>| it.map(|it| (it.to, it.port));
                        assert!(
                            [None, *before, asked].map(server).contains(&server(*now)),
                            "G3: {flow:?}: {before:?}, {now:?}, {asked:?}"
                        );
                        let is_pinned = flow.port == PINNED && flow.to == HOST;
                        assert!(
                            *now == asked || (report.staged.is_some() && !is_pinned),
                            "{flow:?}: {now:?}, {asked:?}"
                        );
                    }
                    for at in rng.choose_multiple(0..flows.len(), 8) {
                        translated += usize::from(assert_explained(host, flows[at], now[at]));
                    }
                    (seen, is_unattended) = (now, false);
                    let Some(item) = rng.choice(report.items()) else { break };
                    if rng.bool() {
                        drop(host.fwagent(&format!("approve --item {}", item.id)))
                    } else {
                        host.approve(&report)
                    }
                    report = host.sync();
                }
            }
        }
        assert!(translated > 0, "no connection was translated");
    });
}

fn flows() -> Vec<Flow> {
    let ends = [
        (CLIENT, HOST),
        (OFFICE, HOST),
        (NEIGHBOUR, HOST),
        (CLIENT, CONTAINER),
        (CONTAINER, CLIENT),
        (SECOND, CLIENT),
    ];
    let each =
        ends.into_iter().flat_map(|(from, to)| PORTS.map(|port| inbound(port).from(from).to(to)));
    each.flat_map(Flow::each_family).collect()
}

/// Says whether `explain` has the flow translated.
fn assert_explained(host: &Host, flow: Flow, arrival: Option<Arrival>) -> bool {
    let (from, to) = (flow.from.ip(flow.family.unwrap()), flow.to.ip(flow.family.unwrap()));
    let interface = if flow.from.place == CONTAINER.place { "lan0" } else { "eth0" };
    let asked = format!(
        "explain --json --from {from} --to {to} --port {} --interface {interface}",
        flow.port
    );
    let explained: Value = host.fwagent(&asked).exits(0).json();
    let as_dialled = json!({ "from": from, "to": to, "port": flow.port });
    let said = match (&explained["verdict"], &explained["arrives"]) {
        (verdict, _) if verdict == "deny" => Value::Null,
        (verdict, _) if verdict != "allow" => panic!("{flow:?}: {verdict}"),
        (_, Value::Null) => as_dialled,
        (_, arrives) => arrives.clone(),
    };
    let real = arrival.map(|it| json!({ "from": it.from, "to": it.to, "port": it.port }));
    assert_eq!(said, real.unwrap_or_default(), "{flow:?}");
    !explained["arrives"].is_null()
}

impl Match {
    fn random(rng: &mut Rng) -> Self {
        let from = rng.choice([None, None, Some(CLIENT), Some(OFFICE), Some(CONTAINER)]).unwrap();
        Self { from, port: rng.choice(PORTS).filter(|_| rng.u8(..4) > 0) }
    }

    fn fits(self, flow: Flow) -> bool {
        self.from.is_none_or(|it| it == flow.from) && self.port.is_none_or(|it| it == flow.port)
    }

    fn keys(self) -> String {
        let from = self.from.map_or(String::new(), |it| format!(", from: [{it}]"));
        format!("protocol: tcp{from}{}", port_key(self.port))
    }
}

fn port_key(port: Option<u16>) -> String {
    port.map_or(String::new(), |port| format!(", port: {port}"))
}

impl Policy {
    fn edit(&mut self, rng: &mut Rng) {
        let (mut next, stays) = (self.clone(), rng.u8(..4) > 0);
        match rng.u8(..8) {
            0 => next.closed[rng.usize(..3)] = rng.bool(),
            1..3 => {
                let (direction, allows) = (rng.choice(DIRECTIONS).unwrap(), rng.bool());
                next.filters[rng.usize(..4)] =
                    stays.then(|| Filter { direction, allows, matches: Match::random(rng) });
            }
            3..6 => {
                let address = rng.choice([None, Some(CONTAINER), Some(CONTAINER)]).unwrap();
                let port =
                    rng.choice(&PORTS[1..]).copied().filter(|_| address.is_none() || rng.bool());
                let hairpin = address.is_some() && rng.bool();
                next.diversions[rng.usize(..3)] = stays.then(|| Diversion {
                    matches: Match::random(rng),
                    address,
                    port,
                    hairpin,
                });
            }
            _ => {
                let (interface, address) =
                    rng.choice([("eth0", None), ("eth0", Some(SECOND)), ("lan0", None)]).unwrap();
                let port = rng.choice(PORTS).filter(|_| rng.bool());
                next.rewrites[rng.usize(..2)] =
                    stays.then_some(Rewrite { interface, port, address });
            }
        }
        if !next.has_overlap() {
            *self = next;
        }
    }

    fn has_overlap(&self) -> bool {
        fn any_pair<T: Copy>(all: &[Option<T>], meet: impl Fn(T, T) -> bool) -> bool {
            let all = Vec::from_iter(all.iter().flatten().copied());
            (0..all.len()).any(|at| all[..at].iter().any(|other| meet(all[at], *other)))
        }
        let ports_meet = |a: Option<u16>, b: Option<u16>| a.zip(b).is_none_or(|(a, b)| a == b);
        any_pair(&self.diversions, |a, b| ports_meet(a.matches.port, b.matches.port))
            || any_pair(&self.rewrites, |a, b| {
                a.interface == b.interface && ports_meet(a.port, b.port)
            })
    }

    fn source(&self) -> Source {
        let action = |closed| if closed { "deny" } else { "allow" };
        let defaults =
            DIRECTIONS.iter().zip(self.closed).map(|(way, it)| format!("{way}: {}", action(it)));
        let mut source =
            Source::with_defaults(&Vec::from_iter(defaults).join(", ")).set("lan", &[LAN]);
        for (at, Filter { direction, allows, matches }) in places(&self.filters) {
            let keys = format!(
                "action: {}, match: {{ direction: {direction}, {} }}",
                action(!allows),
                matches.keys()
            );
            source = source.rule(&format!("r{at}"), &keys);
        }
        for (at, Diversion { matches, address, port, hairpin }) in places(&self.diversions) {
            let action = address.map_or("redirect".into(), |it| format!("dnat, address: [{it}]"));
            let hairpin = if hairpin { [", hairpin: true", ", hairpin: lan"][at % 2] } else { "" };
            let keys = format!(
                "action: {action}{}{hairpin}, match: {{ interface: eth0, {} }}",
                port_key(port),
                matches.keys()
            );
            source = source.nat(&format!("d{at}"), &keys);
        }
        for (at, Rewrite { interface, port, address }) in places(&self.rewrites) {
            let action = address.map_or("masquerade".into(), |it| format!("snat, address: [{it}]"));
            let keys = format!(
                "action: {action}, match: {{ out_interface: {interface}, protocol: tcp{} }}",
                port_key(port)
            );
            source = source.nat(&format!("s{at}"), &keys);
        }
        source
    }

    /// Where the manual says that `flow` arrives.
    fn arrival(&self, flow: Flow) -> Option<Arrival> {
        let arrives = |from, to, port| Some(Arrival::new(flow.family.unwrap(), from, to, port));
        let says = |direction, allows, flow| {
            places(&self.filters).any(|(_, it)| {
                (it.direction, it.allows) == (direction, allows) && it.matches.fits(flow)
            })
        };
        let passes = |at: usize| {
            !says(DIRECTIONS[at], false, flow)
                && (!self.closed[at] || says(DIRECTIONS[at], true, flow))
        };
        let sender = |interface, port, own| {
            let mut rewrites = places(&self.rewrites).map(|(_, it)| it);
            rewrites
                .find(|it| it.interface == interface && it.port.is_none_or(|it| it == port))
                .map(|it| it.address.unwrap_or(own))
        };
        if flow.to != HOST {
            let (interface, own) =
                if flow.to == CONTAINER { ("lan0", HOST_ON_LAN) } else { ("eth0", HOST) };
            let from = sender(interface, flow.port, own).unwrap_or(flow.from);
            return arrives(from, flow.to, flow.port).filter(|_| flow.from == SECOND || passes(1));
        }
        let takes = |it: &Diversion| match flow.from == NEIGHBOUR {
            true => it.hairpin && Match { from: None, ..it.matches }.fits(flow),
            false => it.matches.fits(flow),
        };
        match places(&self.diversions).map(|(_, it)| it).find(takes) {
            _ if flow.port == PINNED => arrives(flow.from, HOST, PINNED),
            None => arrives(flow.from, HOST, flow.port).filter(|_| passes(0)),
            Some(_) if says("inbound", false, flow) => None,
            Some(Diversion { address: None, port, .. }) => {
                let (port, first) =
                    (port?, if flow.family == Some(Family::V4) { HOST } else { SECOND });
                arrives(flow.from, first, port)
                    .filter(|_| !says("inbound", false, Flow { port, ..flow }))
            }
            Some(Diversion { address: Some(target), port, .. }) => {
                let port = port.unwrap_or(flow.port);
                let own = if flow.from == NEIGHBOUR { HOST_ON_LAN } else { flow.from };
                let from = sender("lan0", port, HOST_ON_LAN).unwrap_or(own);
                arrives(from, target, port).filter(|_| !says("published", false, flow))
            }
        }
    }
}

fn places<T: Copy>(all: &[Option<T>]) -> impl Iterator<Item = (usize, T)> {
    all.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)))
}
