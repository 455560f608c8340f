//! Reads a `match`: a rule's, an exception's or a pin's.

use std::collections::{BTreeMap, BTreeSet};

use super::expansion::Expansion;
use super::{Fault, Fields, Members, Node, Problem, Warnings, service};
use crate::policy::{Endpoint, HostName, Match, NatKind, Service, SetName};
use crate::text::listing;
use crate::traffic::{Direction, Family};

pub const MATCH_KEYS: &[&str] = &[
    "direction",
    "protocol",
    "port",
    "source_port",
    "service",
    "from",
    "to",
    "interface",
    "out_interface",
    "icmp_type",
    "family",
    "user",
    "group",
    "ipsec",
];

/// The names that a match may use, and the warnings that reading has given so far.
#[derive(Default)]
pub struct Scope {
    pub sets: BTreeSet<SetName>,
    /// Those of `sets` that hold host names.
    pub name_sets: BTreeMap<SetName, NameSet>,
    /// Whether a host name may stand for itself, as it may in a flag. In a file it would be a mistyped set.
    pub(super) takes_host_names: bool,
    /// By lower-case name. They take precedence over the built-in ones.
    pub services: BTreeMap<String, Vec<Service>>,
    pub warnings: Warnings,
    pub(super) expansion: Expansion,
    /// While an entry of `nat` is read, its kind, which has directions of its own.
    pub nat: Option<NatKind>,
}

pub struct NameSet {
    pub names: Vec<HostName>,
    pub has_addresses: bool,
}

impl Scope {
    pub fn read_match(&mut self, node: &Node) -> Result<Match, Problem> {
        self.read_stated(node, None)
    }

    pub fn read_exception(&mut self, node: &Node, rule: &Match) -> Result<Match, Problem> {
        self.read_stated(node, Some(rule))
    }

    fn read_stated(&mut self, node: &Node, rule: Option<&Match>) -> Result<Match, Problem> {
        let fields = node.fields(MATCH_KEYS)?;
        if fields.entries().is_empty() {
            return Err(node.problem("there is nothing to match on").hint(
                "give at least one of `port`, `service`, `protocol`, `from`, `to` or `interface`",
            ));
        }
        let matches = self.read_fields(&fields, rule)?;
        self.expansion
            .add_unmultiplied(&matches)
            .map_err(|excess| node.locate(Expansion::refusal(Problem::new(excess))))?;
        Ok(matches)
    }

    pub(super) fn read_fields(
        &mut self,
        fields: &Fields,
        rule: Option<&Match>,
    ) -> Result<Match, Problem> {
        refuse_blanks(fields)?;
        let accounts = |key| fields.optional(key, |node| node.each(Node::parse).map(sorted));
        let interfaces = |key| fields.optional(key, |node| node.each(Node::parse).map(sorted));
        let mut matches = Match {
            directions: match self.nat.filter(|_| rule.is_none()) {
                Some(kind) => nat_directions(fields, kind)?,
                None => directions(fields, rule)?,
            },
            family: fields.optional("family", family)?.flatten(),
            services: Vec::new(),
            from: fields.optional("from", |node| self.endpoint(node))?,
            to: fields.optional("to", |node| self.endpoint(node))?,
            interfaces: interfaces("interface")?.unwrap_or_default(),
            out_interfaces: interfaces("out_interface")?.unwrap_or_default(),
            unpaired: service::unpaired(fields, &self.services),
            helped: Vec::new(),
            users: accounts("user")?.unwrap_or_default(),
            groups: accounts("group")?.unwrap_or_default(),
            ipsec: fields.optional("ipsec", Node::boolean)?,
        };
        if matches.has_owner() && matches.directions != [Direction::Outbound] {
            let key = if matches.users.is_empty() { "group" } else { "user" };
            return Err(fields
                .problem_at(key, format!("`{key}` needs `direction: outbound`"))
                .hint("the kernel knows the owner only of what this host sends"));
        }
        if let Some(kind) = self.nat {
            check_interfaces(fields, &matches, kind)?;
        } else if !matches.out_interfaces.is_empty()
            && matches.directions.iter().any(|direction| direction.route() != Direction::Forward)
        {
            return Err(fields
                .problem_at("out_interface", "`out_interface` needs `direction: forward`")
                .hint("for outbound traffic, `interface` is where it leaves"));
        }
        (matches.services, matches.helped) = service::apart(self.services(fields, &matches, rule)?);
        Ok(matches)
    }

    fn services(
        &self,
        fields: &Fields,
        matches: &Match,
        rule: Option<&Match>,
    ) -> Result<Vec<Service>, Problem> {
        let only = match Family::ALL.map(|family| matches.admits(family)) {
            [true, true] => None,
            [true, false] => Some(Family::V4),
            [false, true] => Some(Family::V6),
            [false, false] => return Err(families_disagree(fields, "`family`, `from` and `to`")),
        };
        let only_in_rule = |family| rule.is_some_and(|rule| !rule.admits(other(family)));
        let context = service::Context {
            only: only.or(Family::ALL.into_iter().find(|family| only_in_rule(*family))),
            names_ipv6: names_ipv6(matches) || rule.is_some_and(names_ipv6),
            inherited: rule.map_or(&[], |rule| &rule.services),
        };
        let mut services = service::read(fields, &self.services, &context)?;
        if let Some(family) = only.filter(|_| !services.is_empty()) {
            let foreign = other(family).icmp();
            services.retain(|service| service.protocol != foreign);
            if services.is_empty() {
                return Err(families_disagree(fields, &format!("{foreign} and {family}")));
            }
        }
        Ok(services)
    }

    pub fn endpoint(&mut self, node: &Node) -> Result<Endpoint, Problem> {
        let (mut members, mut sets, mut names) = (Members::default(), Vec::new(), Vec::new());
        for item in node.list()? {
            let text = item.text()?;
            match (text.parse::<SetName>(), self.host_name(text)) {
                (Ok(name), _) if self.sets.contains(&name) => sets.push(name),
                (_, Some(name)) => names.push(name),
                (Ok(_), None) => return Err(self.unknown_set(item, text)),
                (Err(_), None) => members.read(item, &mut self.warnings)?,
            }
        }
        let named = |set: &SetName| self.name_sets.get(set);
        names.extend(sets.iter().filter_map(named).flat_map(|set| set.names.clone()));
        let (sets, name_sets) =
            sorted(sets).into_iter().partition(|set| named(set).is_none_or(|it| it.has_addresses));
        Ok(Endpoint {
            addresses: members.finish(),
            sets,
            names: sorted(names),
            name_sets,
            networks: Vec::new(),
        })
    }

    pub(super) fn host_name(&self, text: &str) -> Option<HostName> {
        (self.takes_host_names && text.contains('.')).then(|| text.parse().ok())?
    }

    pub fn unknown_set(&self, node: &Node, name: &str) -> Problem {
        let hint = match name.to_ascii_lowercase().as_str() {
            "any" | "all" | "anywhere" => "to match every address, leave the key out",
            name if name.contains('.') => {
                "a host name goes in a set, as in `api: { dns: [api.example.com] }`"
            }
            _ if self.takes_host_names => {
                "give addresses, host names, or a set of addresses that a live rule uses"
            }
            _ => {
                "give addresses; sets are defined under `sets`, and only a source's rules use them"
            }
        };
        let known = Vec::from_iter(self.sets.iter().map(SetName::to_string));
        let problem =
            node.problem(format!("unknown set `{name}`")).fault(Fault::UnknownName).hint(hint);
        problem.suggest(name, known.iter().map(String::as_str))
    }
}

/// A template that renders to nothing must not open a rule to everyone.
fn refuse_blanks(fields: &Fields) -> Result<(), Problem> {
    for entry in fields.entries() {
        let fault = match entry.value.list() {
            Err(_) => "has no value",
            Ok([]) => "is an empty list",
            Ok(_) => continue,
        };
        return Err(entry
            .problem(format!("`{}` {fault}", entry.key()))
            .hint("give it a value; only a key that is left out matches everything"));
    }
    Ok(())
}

fn directions(fields: &Fields, rule: Option<&Match>) -> Result<Vec<Direction>, Problem> {
    let stated = fields.optional("direction", |node| node.each(direction).map(sorted))?;
    match (stated, rule) {
        (None, None) => Ok(vec![Direction::Inbound]),
        (None, Some(rule)) => Ok(rule.directions.clone()),
        (Some(own), Some(rule)) if !own.iter().any(|one| rule.directions.contains(one)) => {
            Err(fields.problem_at("direction", "the exception shares no direction with its rule"))
        }
        (Some(own), _) => Ok(own),
    }
}

/// Unless they are stated, all those of `kind` that the other keys leave possible. Only with a `to`
/// does DNAT take what is not for this host.
fn nat_directions(fields: &Fields, kind: NatKind) -> Result<Vec<Direction>, Problem> {
    let has = |key| fields.get(key).is_some();
    let is_usual = |direction: &Direction| match direction {
        _ if kind.rewrites_destination() => *direction == Direction::Inbound || has("to"),
        Direction::Outbound => !has("interface"),
        _ => !has("user") && !has("group"),
    };
    let stated = fields.optional("direction", |node| node.each(direction).map(sorted))?;
    let usual = || kind.directions().iter().copied().filter(is_usual).collect();
    let directions = stated.unwrap_or_else(usual);
    match directions.iter().find(|direction| !kind.directions().contains(direction)) {
        Some(direction) => {
            let possible = listing(kind.directions().iter().map(Direction::to_string));
            let message = format!("`{kind}` cannot take {direction} traffic");
            Err(fields.problem_at("direction", message).hint(format!("it takes {possible}")))
        }
        None => Ok(directions),
    }
}

/// For NAT, `interface` is always where a packet has arrived.
fn check_interfaces(fields: &Fields, matches: &Match, kind: NatKind) -> Result<(), Problem> {
    if kind.rewrites_destination() && !matches.out_interfaces.is_empty() {
        let message = format!("`{kind}` comes before routing, so it cannot test `out_interface`");
        return Err(fields.problem_at("out_interface", message));
    }
    if !matches.interfaces.is_empty() && matches.directions == [Direction::Outbound] {
        let message =
            "under `nat`, `interface` is where a packet arrives, and outbound ones do not";
        return Err(fields.problem_at("interface", message).hint("did you mean `out_interface`?"));
    }
    Ok(())
}

fn direction(node: &Node) -> Result<Direction, Problem> {
    node.keyword("direction", &Direction::NAMED.map(|direction| (direction.name(), direction)))
}

fn family(node: &Node) -> Result<Option<Family>, Problem> {
    use Family::{V4, V6};
    let words = [("ipv4", V4), ("ipv6", V6), ("ip", V4), ("ip6", V6), ("4", V4), ("6", V6)];
    match sorted(node.each(|item| item.keyword("family", &words))?)[..] {
        [one] => Ok(Some(one)),
        _ => Ok(None),
    }
}

fn other(family: Family) -> Family {
    if family == Family::V4 { Family::V6 } else { Family::V4 }
}

fn names_ipv6(matches: &Match) -> bool {
    matches.family == Some(Family::V6)
        || matches.from.iter().chain(&matches.to).any(|end| end.may_hold(Family::V6))
}

fn families_disagree(fields: &Fields, parties: &str) -> Problem {
    fields
        .problem(format!("this can never match: {parties} disagree about the address family"))
        .hint("a packet is either IPv4 or IPv6")
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}
