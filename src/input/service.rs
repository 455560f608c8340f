//! Resolves `protocol`, `port`, `source_port`, `icmp_type` and `service` to a list of services.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fault, Fields, Node, Problem, whole_number};
use crate::policy::{Helper, Service, Unpaired, catalog};
use crate::traffic::{Family, Protocol, Span};

/// What the rest of a match, and the rule around an exception, say about its protocols.
#[derive(Default)]
pub struct Context<'a> {
    /// The one family that the addresses or `family` leave possible.
    pub only: Option<Family>,
    /// Whether the match names IPv6, or a set, which may hold it.
    pub names_ipv6: bool,
    /// The services of an exception's rule.
    pub inherited: &'a [Service],
}

/// Reads one entry of a source's `services`.
pub fn read_definition(node: &Node) -> Result<Vec<Service>, Problem> {
    let parts = node.each(|part| {
        let fields = part.fields(&["protocol", "port", "source_port", "icmp_type", "helper"])?;
        match read(&fields, &BTreeMap::new(), &Context::default())? {
            services if services.is_empty() => {
                Err(part.problem("a service needs a `port`, a `protocol` or an `icmp_type`"))
            }
            services => with_helper(services, &fields),
        }
    })?;
    Ok(joined(parts.concat()))
}

/// `services` with the `helper` that `fields` may name.
fn with_helper(mut services: Vec<Service>, fields: &Fields) -> Result<Vec<Service>, Problem> {
    let words = Helper::ALL.map(|helper| (helper.name(), helper));
    let Some(helper) = fields.optional("helper", |node| node.keyword("helper", &words))? else {
        return Ok(services);
    };
    for service in &mut services {
        let protocol = helper.protocol();
        if service.protocol != protocol || service.ports.is_empty() {
            let message = format!("`helper: {helper}` needs `protocol: {protocol}` and a `port`");
            return Err(fields.problem_at("helper", message));
        }
        service.has_helper = true;
    }
    Ok(services)
}

/// All of `services` as they are without helpers, and those that have one.
pub fn apart(mut services: Vec<Service>) -> (Vec<Service>, Vec<Service>) {
    let helped = Vec::from_iter(services.iter().filter(|it| it.has_helper).cloned());
    if helped.is_empty() {
        return (services, helped);
    }
    services.iter_mut().for_each(|service| service.has_helper = false);
    (joined(services), helped)
}

/// The result is sorted, and empty if the match has none of these keys.
pub fn read(
    fields: &Fields,
    defined: &BTreeMap<String, Vec<Service>>,
    context: &Context,
) -> Result<Vec<Service>, Problem> {
    let protocols = fields.optional("protocol", |node| protocols(node, fields, context))?;
    let ports = |key| fields.optional(key, |node| node.each(port).map(Span::merged));
    let (ports, source_ports) = (ports("port")?, ports("source_port")?);

    let mut services = if let Some(names) = fields.get("service") {
        refuse_beside(fields, "service", ["port", "icmp_type"])?;
        named(names, protocols, defined)?
    } else if let Some(types) = fields.get("icmp_type") {
        refuse_beside(fields, "icmp_type", ["port", "source_port"])?;
        icmp(types, protocols, context)?
    } else if let Some(protocols) = protocols {
        protocols.into_iter().map(Service::of).collect()
    } else if ports.is_some() || source_ports.is_some() {
        let inherited = context.inherited(Protocol::has_ports);
        inherited.unwrap_or(vec![Protocol::TCP]).into_iter().map(Service::of).collect()
    } else {
        Vec::new()
    };

    for service in &mut services {
        if let Some(ports) = &ports {
            require_ports(fields, "port", service.protocol)?;
            service.ports.clone_from(ports);
        }
        if let Some(ports) = &source_ports {
            require_ports(fields, "source_port", service.protocol)?;
            if !service.source_ports.is_empty() {
                return Err(fields.problem_at("source_port", "the service has its own source port"));
            }
            service.source_ports.clone_from(ports);
        }
    }
    Ok(joined(services))
}

/// Those of the built-in services that `fields` names whose answers are not replies.
pub fn unpaired(fields: &Fields, defined: &BTreeMap<String, Vec<Service>>) -> Vec<Unpaired> {
    let names = fields.get("service").and_then(|names| names.list().ok()).unwrap_or_default();
    let names = names.iter().filter_map(|name| Some(name.text().ok()?.to_ascii_lowercase()));
    let built_in = names.filter(|name| !defined.contains_key(name));
    Vec::from_iter(BTreeSet::from_iter(built_in.filter_map(|name| catalog::unpaired(&name))))
}

impl Context<'_> {
    fn inherited(&self, wanted: fn(Protocol) -> bool) -> Option<Vec<Protocol>> {
        let all = self.inherited.iter().map(|service| service.protocol);
        let mut protocols: Vec<_> = all.filter(|protocol| wanted(*protocol)).collect();
        protocols.dedup();
        (!protocols.is_empty()).then_some(protocols)
    }

    fn icmp_versions(&self) -> Vec<Protocol> {
        self.only.map_or(Family::ALL.map(Family::icmp).into(), |only| vec![only.icmp()])
    }
}

fn refuse_beside(fields: &Fields, key: &str, others: [&str; 2]) -> Result<(), Problem> {
    let Some(other) = others.iter().find_map(|other| fields.entry(other)) else { return Ok(()) };
    Err(other
        .problem(format!("`{key}` and `{}` cannot be in one match", other.key()))
        .hint("write two rules, or define a service that lists both"))
}

fn require_ports(fields: &Fields, key: &str, protocol: Protocol) -> Result<(), Problem> {
    if protocol.has_ports() {
        return Ok(());
    }
    Err(fields
        .problem_at(key, format!("`{key}` cannot apply to {protocol}, which has no ports"))
        .hint(format!("give {protocol} a rule of its own")))
}

fn protocols(node: &Node, fields: &Fields, context: &Context) -> Result<Vec<Protocol>, Problem> {
    // A type's number belongs to one version of ICMP, so it is never carried over to the other.
    let types = fields.get("icmp_type").and_then(|types| types.list().ok()).unwrap_or_default();
    let numbered = types.iter().any(|item| item.text().is_ok_and(is_numeric));
    let follows_addresses = context.names_ipv6 && (context.only.is_some() || !numbered);

    let each = node.each(|item| match item.text()? {
        text if follows_addresses && text.eq_ignore_ascii_case("icmp") => {
            Ok(context.icmp_versions())
        }
        _ => Ok(vec![item.parse_with(protocol)?]),
    })?;
    let mut protocols = each.concat();
    protocols.sort_unstable();
    protocols.dedup();
    Ok(protocols)
}

fn protocol(text: &str) -> Result<Protocol, Problem> {
    if is_numeric(text) {
        return whole_number(text).map(Protocol).map_err(|p| p.hint("protocols go from 0 to 255"));
    }
    Protocol::named(text).ok_or_else(|| {
        let problem = Problem::new(format!("unknown protocol `{text}`"));
        match text.to_ascii_lowercase().as_str() {
            "any" | "all" => problem.hint("to match every protocol, leave `protocol` out"),
            name if catalog::service(name).is_some() => {
                problem.hint(format!("did you mean `service: {name}`?"))
            }
            _ => problem
                .hint("use a name such as `tcp`, `udp` or `icmp`, a number, or a list of them")
                .suggest(text, Protocol::NAMES.iter().map(|(name, _)| *name)),
        }
    })
}

pub fn port(node: &Node) -> Result<Span, Problem> {
    node.parse_with(|text| {
        let refusal = |hint: &str| Problem::new(format!("`{text}` is not a port")).hint(hint);
        if text.contains(':') {
            Err(refusal("a range is written `8000-8100`; only `nat` maps a port to another"))
        } else if text.contains(',') {
            Err(refusal("several ports go in brackets, as in `[80, 443]`"))
        } else if text.contains('/') {
            Err(refusal("the protocol has its own key, as in `protocol: udp, port: 53`"))
        } else if is_numeric(text) {
            range(text, "port", 1, u16::MAX)
        } else if catalog::service(&text.to_ascii_lowercase()).is_some() {
            Err(refusal(&format!("did you mean `service: {text}`?")))
        } else {
            Err(refusal("use a number from 1 to 65535, or a range such as `8000-8100`"))
        }
    })
}

/// One number or `first-last`.
fn range(text: &str, what: &str, least: u16, most: u16) -> Result<Span, Problem> {
    let number = |part: &str| match whole_number::<u64>(part.trim()) {
        Ok(number) if (least.into()..=most.into()).contains(&number) => Ok(number),
        Ok(number) => Err(Problem::new(format!("{what} {number} is out of range"))
            .hint(format!("use a number from {least} to {most}"))),
        Err(problem) => Err(Problem { message: format!("{what} {}", problem.message), ..problem }),
    };
    let Some((first, last)) = text.split_once('-') else { return number(text).map(Span::one) };
    let span = Span::new(number(first)?, number(last)?);
    if span.first > span.last {
        return Err(Problem::new(format!("the range `{text}` runs backwards")));
    }
    Ok(span)
}

fn is_numeric(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

/// The services that `names` stand for, narrowed to `protocols`.
fn named(
    names: &Node,
    protocols: Option<Vec<Protocol>>,
    defined: &BTreeMap<String, Vec<Service>>,
) -> Result<Vec<Service>, Problem> {
    let mut seen = BTreeSet::new();
    let each = names.each(|node| {
        let name = node.text()?.to_ascii_lowercase();
        // Each repeat would be another copy of what may be a long list.
        if !seen.insert(name.clone()) {
            return Ok(Vec::new());
        }
        let Some(mut services) = defined.get(&name).cloned().or_else(|| catalog::service(&name))
        else {
            let known = defined.keys().map(String::as_str).chain(catalog::service_names());
            let problem =
                node.problem(format!("unknown service `{name}`")).fault(Fault::UnknownName);
            return Err(problem
                .hint("define it under `services`, or use `port`")
                .suggest(&name, known));
        };
        if let Some(protocols) = &protocols {
            services.retain(|service| protocols.contains(&service.protocol));
        }
        if services.is_empty() {
            return Err(node.problem(format!("service `{name}` does not use this `protocol`")));
        }
        Ok(services)
    })?;
    Ok(each.concat())
}

fn icmp(
    types: &Node,
    protocols: Option<Vec<Protocol>>,
    context: &Context,
) -> Result<Vec<Service>, Problem> {
    let versions = protocols.or_else(|| context.inherited(Protocol::is_icmp));
    let versions = versions.unwrap_or_else(|| context.icmp_versions());
    if let Some(other) = versions.iter().find(|protocol| !protocol.is_icmp()) {
        return Err(types.problem(format!("`icmp_type` cannot apply to {other}")));
    }
    Ok(types.each(|node| node.parse_with(|text| icmp_type(text, &versions)))?.concat())
}

/// One type, in each of `versions` that has it.
fn icmp_type(text: &str, versions: &[Protocol]) -> Result<Vec<Service>, Problem> {
    let service = |protocol, span| Service { icmp_types: vec![span], ..Service::of(protocol) };
    if is_numeric(text) {
        let [version] = versions else {
            return Err(Problem::new(format!("type {text} differs between ICMP and ICMPv6"))
                .hint("use the type's name, or set `protocol` to either `icmp` or `icmpv6`"));
        };
        return Ok(vec![service(*version, range(text, "ICMP type", 0, 255)?)]);
    }
    let name = text.to_ascii_lowercase().replace('_', "-");
    let in_version =
        |&version| Some(service(version, Span::one(catalog::icmp_type(&name, version)?)));
    let services: Vec<_> = versions.iter().filter_map(in_version).collect();
    if !services.is_empty() {
        Ok(services)
    } else if catalog::icmp_type_names().any(|known| known == name) {
        Err(Problem::new(format!("`{text}` exists only in the other version of ICMP"))
            .hint("`icmp` goes with IPv4, and `icmpv6` with IPv6"))
    } else {
        let problem = Problem::new(format!("unknown ICMP type `{text}`"));
        Err(problem.choices(&name, catalog::icmp_type_names()))
    }
}

/// Sorts `services`, and joins those that differ only in ports or only in ICMP types.
fn joined(mut services: Vec<Service>) -> Vec<Service> {
    if services.len() < 2 {
        return services;
    }
    fn kind(service: &Service) -> impl Ord {
        (service.protocol, &service.source_ports, service.has_helper)
    }
    services.sort_by(|a, b| kind(a).cmp(&kind(b)));
    let groups = services.chunk_by(|a, b| kind(a) == kind(b));
    let join = |group: &[Service]| Service {
        ports: union(group.iter().map(|service| &service.ports)),
        icmp_types: union(group.iter().map(|service| &service.icmp_types)),
        source_ports: group[0].source_ports.clone(),
        ..group[0]
    };
    let mut services: Vec<_> = groups.map(join).collect();
    services.sort_unstable();
    services
}

/// An empty list stands for every number, so it swallows the others.
fn union<'a>(lists: impl Iterator<Item = &'a Vec<Span>> + Clone) -> Vec<Span> {
    if lists.clone().any(Vec::is_empty) {
        return Vec::new();
    }
    Span::merged(lists.flatten().copied().collect())
}
