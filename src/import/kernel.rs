//! Reads tables as the kernel holds them.

use super::firewall::{Chain, Firewall, Origin, Place, Rule, Table};
use crate::policy::{Limit, Period};
use crate::ruleset::wire::abi;
use crate::ruleset::{self, Cache, Evaluator, Expr, Hook, RateLimit, Source, xt};
use crate::traffic::{Direction, Family, Field, Span, Traffic};

pub const BELOW_IP: &str =
    "this chain filters on a device or a bridge, which fwagent does not; keep it loaded";

/// This host's interfaces, by number and name.
pub type Interfaces = [(u32, Vec<u8>)];

pub fn read(table: &ruleset::Table, interfaces: &Interfaces) -> Firewall {
    let cache = Cache::default();
    let mut reader = Reader {
        table,
        evaluator: Evaluator::new(table, &cache),
        numbering: numbering(interfaces),
        chains: Vec::new(),
        firewall: Firewall::default(),
    };
    let directions = table.chain_directions();
    for chain in &table.chains {
        reader.chain(chain, directions.get(&chain.name).map_or(&[], Vec::as_slice));
    }
    let family = Family::numbered(table.family);
    let tables = vec![Table { name: table.name.clone(), family, chains: reader.chains }];
    Firewall { tables, ..reader.firewall }
}

/// A limit that a source can state.
pub fn limit(limit: &RateLimit) -> Option<Limit> {
    let is_plain = limit.is_plain() && limit.burst > 0;
    Some(Limit {
        count: u32::try_from(limit.count).ok().filter(|count| is_plain && *count > 0)?,
        period: Period::of_seconds(limit.seconds)?,
        burst: limit.burst,
        per_source: false,
    })
}

struct Reader<'a> {
    table: &'a ruleset::Table,
    evaluator: Evaluator<'a>,
    numbering: Traffic,
    chains: Vec<Chain>,
    firewall: Firewall,
}

impl Reader<'_> {
    fn chain(&mut self, chain: &ruleset::Chain, directions: &[Direction]) {
        let place = Place::in_chain(&self.table.title(), &chain.name, None);
        let mut read = match &chain.hook {
            Some(hook) if hook.number == Hook::INGRESS => {
                self.firewall.unread.push((place, BELOW_IP.into()));
                return;
            }
            Some(hook) => {
                Chain::base(&chain.name, hook.clone(), chain.drops_by_policy, place.clone())
            }
            None => Chain::plain(&chain.name),
        };
        for rule in &chain.rules {
            let place = Place { handle: rule.handle, ..place.clone() };
            let origin = Origin { place, text: Some(self.evaluator.describe(rule, directions)) };
            read.rules.extend(self.rule(rule, origin, directions));
        }
        self.chains.push(read);
    }

    /// One rule for each thing that `rule` can do.
    fn rule(
        &mut self,
        rule: &ruleset::Rule,
        origin: Origin,
        directions: &[Direction],
    ) -> Vec<Rule> {
        let mut common = Rule { comment: rule.comment(), ..Rule::new(origin) };
        let mut tests = Vec::new();
        for expr in rule.exprs() {
            match expr {
                Expr::Log { .. } => common.logs = true,
                Expr::Limit(rate) => match limit(rate).filter(|_| common.limit.is_none()) {
                    Some(limit) => common.limit = Some(limit),
                    None => common.require_excess("this limit", rate.flags == 0),
                },
                _ => {
                    common.logs |= expr.logs();
                    common.stops_tracking |= expr.stops_tracking();
                    common.side_effect = side_effect(expr).or(common.side_effect);
                    tests.push(expr.clone());
                }
            }
        }
        // The rule's place goes into its fingerprint. Otherwise two equal rules would be taken to pass
        // or fail their unknown tests together.
        let tests =
            ruleset::Rule::commented(tests, &format!("{:?} {}", rule.handle, self.table.title()));
        let unstatable =
            rule.exprs().iter().find_map(unstatable_test).unwrap_or("one of this rule's tests");
        let rules = self.evaluator.branches(&tests).into_iter().map(|(traffic, then)| {
            if let Some(chain) = then.target().and_then(|name| rule.anonymous_chain(name)) {
                self.chain(chain, directions);
            }
            let mut rule = Rule { then, ..common.clone() };
            let traffic = self.by_interface_name(traffic);
            if traffic.possibly() != traffic {
                rule.note_unstatable(unstatable);
            }
            rule.require(&traffic, false);
            rule.finished()
        });
        rules.collect()
    }

    /// Reads `iif eth0` as `iifname eth0`, unless something else about the rule is unknown too.
    fn by_interface_name(&self, traffic: Traffic) -> Traffic {
        let matching = (&self.numbering & &traffic).possibly();
        let failing = (&self.numbering - &traffic).possibly();
        if matching.overlaps(&failing) { traffic } else { matching }
    }
}

/// The packets whose interfaces have the numbers that go with their names.
fn numbering(interfaces: &Interfaces) -> Traffic {
    let sides =
        [(Field::IN_INTERFACE, Source::IN_INDEX), (Field::OUT_INTERFACE, Source::OUT_INDEX)];
    Traffic::all_of(sides.map(|(name_field, index)| {
        let named = |name: &[u8]| name_field.within(&[Span::interfaces(name, false)]);
        let pairs = interfaces.iter().map(|(number, name)| &named(name) & &index.is(*number));
        let known = Traffic::union_of(pairs);
        &known | &(&index.is(0) - &known.possibly())
    }))
}

/// The usual things that a rule reads and a source cannot.
fn unstatable_test(expr: &Expr) -> Option<&'static str> {
    let Expr::Load { source, .. } = expr else { return None };
    match *source {
        Source::MARK | Source::CT_MARK => Some("a test of a mark"),
        Source::USER | Source::GROUP => Some("which user or group sends a packet"),
        Source::CT_STATUS => Some("whether a connection went through NAT"),
        Source::TO_TYPE => Some("which addresses are broadcasts"),
        Source::Fib { .. } => Some("a reverse path check"),
        _ => None,
    }
}

fn side_effect(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Other { name, attrs } => match name.as_str() {
            "meta" | "ct" | "payload" => Some("setting a mark or a field".into()),
            "notrack" | "dup" | "flow_offload" | "tproxy" => Some(format!("`{name}`")),
            "target" => match xt::name(attrs).as_str() {
                "LOG" | "NFLOG" | "REJECT" => None,
                target => Some(format!("`-j {target}`")),
            },
            _ => None,
        },
        Expr::Object { kind, name } if *kind != abi::COUNTER_OBJECT => {
            Some(format!("using `{name}`"))
        }
        _ => None,
    }
}
