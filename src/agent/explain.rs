//! One packet's way through every table on the host.

use serde::Serialize;

use super::{Agent, AgentError, wanted};
use crate::kernel::sockets::has_legacy_tables;
use crate::plan::Fetch;
use crate::policy::Action;
use crate::ruleset::{Cache, Evaluator, Exit, PROTECTED_TABLE, Role, Stop, Trace};
use crate::traffic::{Direction, Packet, Protocol};

#[derive(Serialize)]
pub struct Explanation {
    pub verdict: Verdict,
    /// The name of our rule, or else where the other rule is.
    pub rule: Option<String>,
    pub reason: String,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub commit: Option<String>,
    /// Every base chain that the packet gets to, in order.
    pub path: Vec<Step>,
}

/// `None` is `unknown`.
#[derive(Clone, Copy, Serialize)]
#[serde(into = "String")]
pub struct Verdict(pub Option<Action>);

impl From<Verdict> for String {
    fn from(Verdict(action): Verdict) -> Self {
        action.map_or("unknown".into(), |action| action.to_string())
    }
}

#[derive(Serialize)]
pub struct Step {
    pub table: String,
    pub chain: String,
    pub verdict: Verdict,
    pub by: String,
}

impl Agent {
    pub fn explain(&mut self, packet: &Packet) -> Result<Explanation, AgentError> {
        let wanted = match &self.config {
            Ok(config) => wanted::load(config, Fetch::NotTried, None),
            Err(_) => wanted::pins_only(None),
        };
        let (mut ours, others) = self.all_tables(&wanted)?;
        // Unless someone has edited it, the protected table only counts.
        ours.tables.retain(|table| {
            table.name != PROTECTED_TABLE
                || table.chains.iter().any(|chain| {
                    chain.drops_by_policy || chain.rules.iter().any(|rule| rule.is_by_hand())
                })
        });

        let cache = Cache::of_the_moment();
        let trace = Trace::of_packet(ours.tables.iter().chain(&others.tables), packet, &cache);
        let mut explanation = Explanation {
            verdict: Verdict(trace.verdict),
            rule: None,
            reason: "no table has a rule for it".into(),
            file: None,
            line: None,
            commit: None,
            path: trace.stops.iter().map(|stop| step(stop, &cache)).collect(),
        };
        let reason = trace.reason();
        if let Some((stop, exit)) = reason {
            let unit = exit.rule.as_ref().and_then(|rule| rule.unit());
            explanation.reason = describe(stop, exit, &cache);
            explanation.rule = Some(match unit {
                Some(unit) if unit.role == Role::Default => "default".into(),
                Some(unit) if unit.role == Role::Frame => "baseline".into(),
                Some(unit) => unit.name.clone(),
                None => explanation.reason.clone(),
            });
            if let Some(place) = unit.and_then(|unit| wanted.desired.place_of(unit)) {
                (explanation.file, explanation.line, explanation.commit) =
                    (Some(place.file.to_string()), Some(place.line), wanted.commit);
            }
        }

        let by_baseline = reason.is_some_and(|(_, exit)| {
            exit.rule.as_ref().is_some_and(|rule| rule.role() == Some(Role::Frame))
        });
        let doubt = match (trace.verdict, reason) {
            (None, Some((_, exit)))
                if exit.is_published() && packet.direction == Direction::Inbound =>
            {
                Some(format!(
                    "{} publishes it by DNAT; ask with --direction published",
                    explanation.reason
                ))
            }
            (None, Some((_, Exit { action: None, .. }))) => {
                Some(format!("{} changes the packet for the rules that follow", explanation.reason))
            }
            (None, _) => Some(format!(
                "it depends on {}, or on flags that were not given",
                explanation.reason
            )),
            _ if !opens_connections(packet) && !by_baseline => Some(
                "this ICMP type opens no connection, so it depends on what conntrack knows".into(),
            ),
            (Some(Action::Allow), _) if has_legacy_tables() => {
                explanation.rule = Some("iptables-legacy".into());
                Some(format!(
                    "nftables allows it ({}), but iptables-legacy has tables that cannot be read",
                    explanation.reason
                ))
            }
            _ => None,
        };
        Ok(match doubt {
            Some(reason) => Explanation { verdict: Verdict(None), reason, ..explanation },
            None => explanation,
        })
    }
}

fn opens_connections(packet: &Packet) -> bool {
    match (packet.protocol, packet.icmp_type) {
        (Protocol::ICMP, Some(kind)) => [8, 13, 15, 17].contains(&kind),
        (Protocol::ICMPV6, Some(kind)) => [128, 139].contains(&kind),
        _ => true,
    }
}

fn step(stop: &Stop<'_>, cache: &Cache) -> Step {
    let last = stop.exits.last();
    let action = last.and_then(|last| last.action);
    let action = action.filter(|_| stop.exits.iter().all(|exit| exit.action == action));
    let by = last.map(|exit| describe(stop, exit, cache)).unwrap_or_default();
    Step {
        table: stop.table.title(),
        chain: stop.chain.name.escape_debug().to_string(),
        verdict: Verdict(action),
        by,
    }
}

fn describe(stop: &Stop<'_>, exit: &Exit, cache: &Cache) -> String {
    let place = format!("table {}, chain {}", stop.table.title(), exit.chain.escape_debug());
    let Some(rule) = &exit.rule else { return format!("the policy of {place}") };
    let Some(unit) = rule.unit() else {
        let directions: Vec<_> =
            stop.chain.hook.iter().flat_map(|hook| hook.directions()).collect();
        let words = Evaluator::new(stop.table, cache).describe(rule, &directions);
        return format!("{place}, handle {} ({words})", rule.handle.unwrap_or(0));
    };
    match unit.role {
        Role::Rule => format!("rule {} ({})", unit.name, unit.summary),
        Role::Pin => format!("pin {} ({})", unit.name, unit.summary),
        Role::Default => format!("the default ({})", unit.summary),
        _ => format!("the baseline ({})", unit.summary),
    }
}
