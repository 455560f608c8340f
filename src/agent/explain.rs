//! One packet's way through every table on the host.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

use super::arrival::{self, Arrival};
use super::last_allowed::{Past, Question};
use super::{Agent, AgentError, lookup};
use crate::kernel::routes;
use crate::kernel::sockets::has_legacy_tables;
use crate::plan::records::Answer;
use crate::plan::{Desired, nearest_allow};
use crate::policy::{Account, Action, HostName, Resolvable, Translation, Verdict};
use crate::ruleset::{
    Cache, Evaluator, Exit, POLICY_TABLE, PROTECTED_TABLE, Role, Routes, Ruleset, Stop, Table,
    Trace,
};
use crate::traffic::{Direction, Family, Field, Packet, PeerNames, Protocol};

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
    /// Each NAT on its way, in order.
    pub nat: Vec<Rewrite>,
    /// What the far end sees of it, if it is translated and may get there.
    pub arrives: Option<Arrival>,
    pub direction: Direction,
    /// Why that direction was taken, if none was given and it is not the usual one.
    pub inferred_because: Option<String>,
    /// The host names in the rules that have each of the packet's addresses.
    pub names: BTreeMap<IpAddr, Vec<HostName>>,
    /// The flags that were left out, and on which an unknown verdict depends.
    pub missing_flags: Vec<String>,
    /// These two are given if our own tables refuse the packet.
    pub nearest: Option<NearestRule>,
    pub past: Option<Past>,
}

#[derive(Serialize)]
pub struct NearestRule {
    /// `None` for a hand rule.
    pub rule: Option<String>,
    pub summary: String,
    /// The keys of a match in which it misses the packet. With none, it is overruled.
    pub differs_in: Vec<&'static str>,
    pub file: Option<String>,
    pub line: Option<usize>,
}

#[derive(PartialEq, Serialize)]
pub struct Step {
    pub table: String,
    pub chain: String,
    pub verdict: Verdict,
    pub by: String,
}

#[derive(Serialize)]
pub struct Rewrite {
    pub action: &'static str,
    pub result: String,
    pub by: String,
}

impl Agent {
    pub fn explain(&mut self, packet: &Packet) -> Result<Explanation, AgentError> {
        let wanted = self.last_fetched();
        let (ours, others) = self.all_tables(&wanted)?;
        let packet = &as_on_this_host(packet, &ours).map_err(AgentError::Refused)?;
        let names_for = |address| Some((address, ours.table(POLICY_TABLE)?.names_for(address)));
        let names = [packet.from, packet.to].into_iter().flatten().filter_map(names_for);
        // Unless someone has edited it, the protected table only counts.
        let deciding = ours.tables.iter().filter(|table| {
            table.name != PROTECTED_TABLE
                || table.chains.iter().any(|chain| {
                    chain.drops_by_policy || chain.rules.iter().any(|rule| rule.is_by_hand())
                })
        });

        let cache = Cache::of_the_moment();
        let route = |address| Some(routes::to(address)?.0);
        let routes = &Routes { to: Some(&route), redirected_to: arrival::redirected_to(packet) };
        let trace = Trace::of_packet(deciding.chain(&others.tables), packet, routes, &cache);
        let taken = arrival::translations(&trace, packet);
        let rewrite = |&(stop, exit, to): &(_, _, Translation)| Rewrite {
            action: to.kind.name(),
            result: to.to_string(),
            by: describe(stop, exit, &cache),
        };
        let may_arrive = !matches!(trace.verdict, Some(Action::Deny | Action::Reject));
        let translations = Vec::from_iter(taken.iter().map(|(.., translation)| *translation));
        // Several kernel rules of one entry each send their part on by the same way.
        let mut path = Vec::new();
        for step in trace.stops.iter().map(|stop| step(stop, &cache)) {
            if !path.contains(&step) {
                path.push(step);
            }
        }
        let mut explanation = Explanation {
            nat: taken.iter().map(rewrite).collect(),
            arrives: Arrival::new(packet, &translations).filter(|_| may_arrive),
            verdict: trace.verdict.into(),
            rule: None,
            reason: "no table has a rule for it".into(),
            file: None,
            line: None,
            commit: None,
            path,
            direction: packet.direction,
            inferred_because: None,
            names: names.filter(|(_, names)| !names.is_empty()).collect(),
            missing_flags: missing_flags(&trace, packet),
            nearest: None,
            past: None,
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
            (None, Some((_, Exit { action: None, .. }))) => {
                Some(format!("{} changes the packet for the rules that follow", explanation.reason))
            }
            (None, _) => Some(match explanation.missing_flags.join(" and ") {
                flags if flags.is_empty() => format!("it depends on {}", explanation.reason),
                flags => format!("it depends on {}; give {flags}", explanation.reason),
            }),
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
        if let Some(reason) = doubt {
            return Ok(Explanation { verdict: Verdict::Unknown, reason, ..explanation });
        }
        let question = Question { packet, routes, ours: &ours, others: &others };
        if trace.verdict != Some(Action::Allow) && !question.may_pass(&[&ours]) {
            explanation.nearest = nearest(&ours, packet, &wanted.desired, &cache);
            explanation.past = Some(self.past_of(&question));
        }
        Ok(explanation)
    }
}

/// `packet` with the ids of its user and group, and with an address for each of its names: one that
/// the kernel has for the name, or else one that a program would be given.
fn as_on_this_host(packet: &Packet, ours: &Ruleset) -> Result<Packet, String> {
    let id = |text: &Option<String>, kind: fn(Account) -> Resolvable| {
        let Some(account) = text.as_ref().and_then(|it| it.parse().ok()).map(kind) else {
            return Ok(None);
        };
        match lookup::one(&account) {
            Answer::Id(Some(id)) => Ok(Some(id.to_string())),
            Answer::Failed(why) => Err(format!("{account} could not be looked up: {why}")),
            _ => Err(format!("{account} does not exist here")),
        }
    };
    let address = |given: Option<IpAddr>, names: &[String], family: Option<Family>| {
        let Some(name) = names.first().and_then(|it| it.parse().ok()).map(Resolvable::Name) else {
            return Ok(given);
        };
        let fits = |it: &IpAddr| family.is_none_or(|family| family == Family::split(*it).0);
        let sets = ours.table(POLICY_TABLE).into_iter().flat_map(Table::resolved_sets);
        let known =
            sets.filter(|(subject, _)| *subject == name).flat_map(|(_, set)| set.addresses());
        let looked_up = || match lookup::one(&name) {
            Answer::Addresses(found) => found.into_iter().flat_map(|it| it.1).find(fits),
            _ => None,
        };
        let found = known.filter(fits).min().or_else(looked_up);
        found.map(Some).ok_or(format!("no address of {name} is known; give one instead"))
    };
    let from = address(packet.from, &packet.names.from, packet.family())?;
    let family = from.map(|it| Family::split(it).0).or(packet.family());
    Ok(Packet {
        to: address(packet.to, &packet.names.to, family)?,
        user: id(&packet.user, Resolvable::User)?,
        group: id(&packet.group, Resolvable::Group)?,
        names: PeerNames::default(),
        from,
        ..packet.clone()
    })
}

/// The flag for a key of a match.
pub fn flag(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

fn nearest(
    ours: &Ruleset,
    packet: &Packet,
    desired: &Desired,
    cache: &Cache,
) -> Option<NearestRule> {
    let found = nearest_allow(ours, packet, cache)?;
    let place = found.unit.as_ref().and_then(|unit| desired.place_of(unit));
    Some(NearestRule {
        rule: found.unit.as_ref().map(|unit| unit.name.clone()),
        summary: found.summary,
        differs_in: found.differs_in,
        file: place.map(|place| place.file.to_string()),
        line: place.map(|place| place.line),
    })
}

fn missing_flags(trace: &Trace<'_>, packet: &Packet) -> Vec<String> {
    if trace.verdict.is_some() {
        return Vec::new();
    }
    // After DNAT, the flags say what the client dialled.
    let (to, port) = match packet.direction {
        Direction::Published => (Field::dialled(Family::V6), Field::DIALLED_PORT),
        _ => (Field::to(Family::V6), Field::PORT),
    };
    let is_forwarded = packet.direction.route() == Direction::Forward;
    let (interface, ipsec) = match packet.direction {
        Direction::Outbound => (Field::OUT_INTERFACE, Field::OUT_IPSEC),
        _ => (Field::IN_INTERFACE, Field::IN_IPSEC),
    };
    let has_ports = packet.protocol.has_ports();
    let keys: [(_, _, &[_]); _] = [
        ("from", packet.from.is_none(), &[Field::from(Family::V6), Field::FROM_NAME]),
        ("to", packet.to.is_none(), &[to, Field::TO_NAME]),
        ("port", has_ports && packet.port.is_none(), &[port]),
        ("source_port", has_ports && packet.source_port.is_none(), &[Field::SOURCE_PORT]),
        ("interface", packet.interface.is_none(), &[interface]),
        ("out_interface", is_forwarded && packet.out_interface.is_none(), &[Field::OUT_INTERFACE]),
        ("user", packet.user.is_none(), &[Field::USER]),
        ("group", packet.group.is_none(), &[Field::GROUP]),
        ("ipsec", packet.ipsec.is_none(), &[ipsec]),
    ];
    let missing =
        keys.iter().filter(|(_, is_left_out, fields)| *is_left_out && trace.depends_on(fields));
    let mut missing = Vec::from_iter(missing.map(|(key, ..)| *key));
    // An address would settle the family too.
    let settles_family = missing.iter().any(|key| ["from", "to"].contains(key));
    if !settles_family && packet.family().is_none() && trace.depends_on(&[Field::FAMILY]) {
        missing.push("family");
    }
    missing.into_iter().map(flag).collect()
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
    let is_alike = |exit: &Exit| {
        exit.action == action && exit.translation == last.and_then(|it| it.translation)
    };
    let action = action.filter(|_| stop.exits.iter().all(is_alike));
    let by = last.map(|exit| describe(stop, exit, cache)).unwrap_or_default();
    Step {
        table: stop.table.title(),
        chain: stop.chain.name.escape_debug().to_string(),
        verdict: action.into(),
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
        Role::Nat => format!("nat {} ({})", unit.name, unit.summary),
        Role::Guard => format!("{} ({})", unit.name, unit.summary),
        Role::Pin => format!("pin {} ({})", unit.name, unit.summary),
        Role::Default => format!("the default ({})", unit.summary),
        _ => format!("the baseline ({})", unit.summary),
    }
}
