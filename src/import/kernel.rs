//! Reads tables as the kernel holds them.

use super::facts;
use super::firewall::{Chain, Firewall, Origin, Place, Table};
use super::rule::{Bounds, Rule};
use crate::policy::{Limit, Period};
use crate::ruleset::wire::{Attrs, abi};
use crate::ruleset::{
    self, Cache, Comparison, Evaluator, Expr, Hook, RateLimit, Source, shared_field, xt,
};
use crate::traffic::{Direction, Family, Field, Span, Traffic};

pub const BELOW_IP: &str =
    "this chain filters on a device or a bridge, which fwagent does not; keep it loaded";

const INTERFACE_TYPE: Source = Source::Meta(8);
const SENDERS_MAC: Source = Source::Payload { base: 0, offset: 6, len: 6 };

/// This host's interfaces, by number and name.
pub type Interfaces = [(u32, Vec<u8>)];

pub fn read(table: &ruleset::Table, interfaces: &Interfaces) -> Firewall {
    let cache = Cache::for_import();
    let mut reader = Reader {
        table,
        evaluator: Evaluator::new(table, &cache),
        aliases: aliases(interfaces),
        chains: Vec::new(),
        firewall: Firewall::default(),
    };
    let directions = table.chain_directions();
    for chain in &table.chains {
        reader.chain(chain, directions.get(&chain.name).map_or(&[], Vec::as_slice));
    }
    let family = Family::numbered(table.family);
    let tables = vec![Table { name: table.name.clone(), family, chains: reader.chains }];
    Firewall { tables, has_short_names: family.is_some(), ..reader.firewall }
}

/// Whether it is a base chain that has a rule or a closed policy.
pub fn may_filter(chain: &ruleset::Chain) -> bool {
    chain.hook.is_some() && (chain.drops_by_policy || !chain.rules.is_empty())
}

/// The rate, if a source can state it, whether the rule matches what is within it or what is over it.
pub fn limit(limit: &RateLimit) -> Option<Limit> {
    Some(Limit {
        count: u32::try_from(limit.count).ok().filter(|count| limit.kind == 0 && *count > 0)?,
        period: Period::of_seconds(limit.seconds)?,
        burst: Some(limit.burst).filter(|burst| *burst > 0)?,
        per_source: false,
    })
}

/// `None` unless `expr` is a limit or a count of connections.
fn bounds(expr: &Expr, per_source: bool) -> Option<Bounds> {
    match expr {
        Expr::Limit(rate) => {
            let limit = limit(rate).map(|limit| Limit { per_source, ..limit });
            Some(Bounds { limit, cap: None, is_over: rate.flags != 0 })
        }
        Expr::Other { name, attrs } if name == "connlimit" => {
            let [count, flags] =
                [abi::connlimit::COUNT, abi::connlimit::FLAGS].map(|it| Attrs(attrs).u32(it));
            Some(Bounds::open(count?, per_source, flags.is_some_and(|flags| flags != 0)))
        }
        _ => None,
    }
}

struct Reader<'a> {
    table: &'a ruleset::Table,
    evaluator: Evaluator<'a>,
    aliases: Vec<(Field, Traffic)>,
    chains: Vec<Chain>,
    firewall: Firewall,
}

impl Reader<'_> {
    fn chain(&mut self, chain: &ruleset::Chain, directions: &[Direction]) {
        let place = Place::in_chain(&self.table.title(), &chain.name, None);
        let mut read = match &chain.hook {
            Some(hook) if hook.number == Hook::INGRESS => {
                self.firewall.unread.extend(may_filter(chain).then(|| (place, BELOW_IP.into())));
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
        let (mut tests, mut left) = (Vec::new(), rule.exprs());
        while let [expr, rest @ ..] = left {
            left = self.take(&mut common, left).unwrap_or_else(|| {
                common.logs |= expr.logs();
                common.stops_tracking |= expr.stops_tracking();
                common.side_effect = side_effect(expr).or(common.side_effect.take());
                tests.push(expr.clone());
                rest
            });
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
            let traffic = self.in_own_terms(traffic);
            if traffic.possibly() != traffic {
                rule.note_unstatable(unstatable);
            }
            rule.require(&traffic, false);
            rule.finished()
        });
        rules.collect()
    }

    /// Puts into `rule` what `exprs` start with, if that is not for the evaluator. Gives the rest.
    fn take<'e>(&self, rule: &mut Rule, exprs: &'e [Expr]) -> Option<&'e [Expr]> {
        use Expr::{Compare, Load, SetUpdate};
        match exprs {
            [
                Load { source: INTERFACE_TYPE, .. },
                Compare { .. },
                Load { source: SENDERS_MAC, .. },
                Compare { op, .. },
                rest @ ..,
            ]
            | [Load { source: SENDERS_MAC, .. }, Compare { op, .. }, rest @ ..] => {
                rule.mac = Some(*op != Comparison::Equal);
                Some(rest)
            }
            [
                Load { source: Source::FROM_V4 | Source::FROM_V6, into },
                SetUpdate(update),
                rest @ ..,
            ] if update.key == *into => {
                rule.require_bounds(update.exprs.iter().find_map(|it| bounds(it, true))?);
                Some(rest)
            }
            [SetUpdate(update), rest @ ..] => {
                let is_over = update.exprs.iter().find_map(|it| bounds(it, false))?.is_over;
                rule.require_bounds(Bounds { is_over, ..Bounds::default() });
                Some(rest)
            }
            [Expr::Object { kind: abi::HELPER_OBJECT, name }, rest @ ..] => {
                let object = self.table.objects.iter().find(|object| object.name == *name)?;
                rule.assign_helper(
                    &Attrs(&object.attrs).nested(abi::object::DATA).text(abi::helper::NAME)?,
                );
                Some(rest)
            }
            [expr, rest @ ..] => {
                rule.require_bounds(bounds(expr, false)?);
                Some(rest)
            }
            [] => None,
        }
    }

    /// `traffic` by the fields that a source names, where the kernel has tested one that says the same.
    fn in_own_terms(&self, traffic: Traffic) -> Traffic {
        let senders = [
            (shared_field(Source::DIALLED_SOURCE_PORT), Field::SOURCE_PORT),
            (shared_field(Source::DIALLED_FROM_V4), Field::from(Family::V4)),
            (shared_field(Source::DIALLED_FROM_V6), Field::from(Family::V6)),
        ];
        let traffic = self
            .aliases
            .iter()
            .fold(traffic.read_from(&senders), |all, (field, tie)| all.given(tie, &[*field]));
        let traffic = [(Source::USER, Field::USER), (Source::GROUP, Field::GROUP)]
            .into_iter()
            .fold(traffic, by_owner);
        // The evaluator reads a route into IPsec as 1, and a source as anything but 0.
        let routed = |is_set| {
            &traffic.given(&Field::OUT_IPSEC.is(is_set), &[Field::OUT_IPSEC])
                & &Field::OUT_IPSEC.flag(is_set)
        };
        if traffic.tests(&[Field::OUT_IPSEC]) { &routed(true) | &routed(false) } else { traffic }
    }
}

/// Reads the id that `source` loads, in the host's byte order, as the low half of `field`.
fn by_owner(traffic: Traffic, (source, field): (Source, Field)) -> Traffic {
    let id = shared_field(source);
    if !traffic.tests(&[id]) {
        return traffic;
    }
    let bytes = (0..4)
        .zip(0x0405_0607_u32.to_ne_bytes())
        .map(|(at, place)| (id.byte(at), field.byte(place)));
    let is_id = field.within(&[Span::new(0u8, u32::MAX)]);
    let by_name = &traffic.given(&source.is(u32::MAX), &[id]) - &is_id;
    &(&(&traffic.read_from(&Vec::from_iter(bytes)) & &is_id) | &by_name)
        & &facts::has_socket().is(true)
}

/// Fields that follow from others, each with the packets in which it does.
fn aliases(interfaces: &Interfaces) -> Vec<(Field, Traffic)> {
    let tie = |source: Source, cases: Vec<(Traffic, Traffic)>| {
        let (field, known) =
            (shared_field(source), Traffic::union_of(cases.iter().map(|(case, _)| case.clone())));
        let each = cases.iter().map(|(case, value)| case & value);
        (field, Traffic::union_of(each.chain([&field.is(0u8) - &known])))
    };
    let index = |source: Source, name: Field| {
        let case = |(number, bytes): &(u32, Vec<u8>)| {
            (name.within(&[Span::interfaces(bytes, false)]), source.is(*number))
        };
        tie(source, interfaces.iter().map(case).collect())
    };
    let valued = |source, cases: &[(Traffic, u16)]| {
        tie(
            source,
            cases
                .iter()
                .map(|(case, value)| (case.clone(), shared_field(source).is(*value)))
                .collect(),
        )
    };
    let frames = [("broadcast", 1), ("multicast", 2)]
        .map(|(name, value)| (facts::packet_type(name).unwrap_or_default(), value));
    vec![
        index(Source::IN_INDEX, Field::IN_INTERFACE),
        index(Source::OUT_INDEX, Field::OUT_INTERFACE),
        valued(
            Source::ETHER_TYPE,
            &[(Traffic::of_family(Family::V4), 0x0800), (Traffic::of_family(Family::V6), 0x86dd)],
        ),
        valued(Source::PACKET_TYPE, &frames),
        valued(Source::FROM_IPSEC, &[(Field::IN_IPSEC.flag(true), 1)]),
    ]
}

/// The usual things that a rule reads and a source cannot.
fn unstatable_test(expr: &Expr) -> Option<&'static str> {
    let Expr::Load { source, .. } = expr else { return None };
    match *source {
        Source::MARK | Source::CT_MARK => Some("a test of a mark"),
        Source::USER | Source::GROUP => Some(facts::SOCKETLESS),
        Source::TCP_FLAGS => Some("TCP flags"),
        Source::CT_STATUS => Some("a connection's status"),
        Source::TO_TYPE | Source::FROM_TYPE | Source::PACKET_TYPE => {
            Some("which addresses are broadcasts")
        }
        Source::Fib { .. } => Some("a reverse path check"),
        _ => None,
    }
}

fn side_effect(expr: &Expr) -> Option<String> {
    const SETTING: &str = "setting a mark or a field";
    match expr {
        Expr::Other { name, attrs } => match name.as_str() {
            "meta" | "ct" | "payload" => Some(SETTING.into()),
            "exthdr" => Attrs(attrs).get(abi::exthdr::FROM).map(|_| SETTING.into()),
            "notrack" | "dup" | "flow_offload" | "tproxy" => Some(format!("`{name}`")),
            "target" => match xt::name(attrs).as_str() {
                "LOG" | "NFLOG" | "REJECT" => None,
                target => Some(format!("`-j {target}`")),
            },
            _ => None,
        },
        Expr::SetUpdate(_) => Some("filling a set".into()),
        Expr::Object { kind, name } if *kind != abi::COUNTER_OBJECT => {
            Some(format!("using `{name}`"))
        }
        _ => None,
    }
}
