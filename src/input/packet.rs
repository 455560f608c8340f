//! Reads one packet, for `explain` and a source's tests: a match with one value for each key.

use std::net::IpAddr;

use super::{Fields, MATCH_KEYS, Node, Problem, Scope};
use crate::policy::Service;
use crate::traffic::{Direction, Family, Packet, Protocol, Span};

impl Scope {
    /// Reads the keys of a match from `fields`, which may have others too.
    pub fn read_packet(&mut self, fields: &Fields) -> Result<Packet, Problem> {
        let several = |key: &str| {
            fields.problem_at(key, format!("this is one packet, so `{key}` takes a single value"))
        };
        if let Some(key) = MATCH_KEYS.iter().find(|key| fields.get(key).is_some_and(Node::is_list))
        {
            return Err(several(key));
        }
        let (from, to) = (fields.optional("from", address)?, fields.optional("to", address)?);
        let matches = self.read_fields(fields, None)?;

        // A service may span protocols and ports. Its first stands for it.
        let service = matches.services.into_iter().next().unwrap_or(Service::of(Protocol::TCP));
        let single = |key, spans: &[Span]| match spans.first() {
            Some(span) if !span.is_single() && fields.get(key).is_some() => Err(several(key)),
            span => Ok(span.map(|span| span.first)),
        };
        let family = matches.family.or(service.protocol.family());
        Ok(Packet {
            direction: matches.directions.first().copied().unwrap_or(Direction::Inbound),
            protocol: service.protocol,
            from,
            to,
            port: single("port", &service.ports)?.map(|port| port as u16),
            source_port: single("source_port", &service.source_ports)?.map(|port| port as u16),
            icmp_type: single("icmp_type", &service.icmp_types)?.map(|number| number as u8),
            interface: fields.optional("interface", interface)?,
            out_interface: fields.optional("out_interface", interface)?,
            ipv6: family.filter(|_| from.or(to).is_none()).map(|family| family == Family::V6),
        })
    }
}

fn address(node: &Node) -> Result<IpAddr, Problem> {
    let text = node.text()?;
    text.parse().map_err(|_| {
        node.problem(format!("`{text}` is not one IP address"))
            .hint("this is one packet: give an address such as 192.0.2.1, not a set or a prefix")
    })
}

fn interface(node: &Node) -> Result<String, Problem> {
    match node.text()? {
        name if name.ends_with('*') => {
            Err(node.problem(format!("this is one packet, so `{name}` must be a whole name")))
        }
        name => Ok(name.to_owned()),
    }
}
