//! Reads one packet, for `explain` and a source's tests: a match with one value for each key.

use std::net::IpAddr;

use super::{Fields, MATCH_KEYS, Node, Problem, Scope};
use crate::policy::Service;
use crate::traffic::{Direction, Family, Packet, PeerNames, Protocol, Span};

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
        let took_host_names = std::mem::replace(&mut self.takes_host_names, true);
        let ends = ["from", "to"].map(|key| fields.optional(key, |node| self.end(node)));
        let matches = self.read_fields(fields, None);
        self.takes_host_names = took_host_names;
        let [from, to] = ends;
        let ((from, from_names), (to, to_names)) =
            (from?.unwrap_or_default(), to?.unwrap_or_default());
        let matches = matches?;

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
            user: matches.users.first().map(ToString::to_string),
            group: matches.groups.first().map(ToString::to_string),
            ipsec: matches.ipsec,
            names: PeerNames { from: from_names, to: to_names },
        })
    }

    /// One address, or one host name.
    fn end(&self, node: &Node) -> Result<(Option<IpAddr>, Vec<String>), Problem> {
        let text = node.text()?;
        let is_set = text.parse().is_ok_and(|name| self.sets.contains(&name));
        match (text.parse(), self.host_name(text).filter(|_| !is_set)) {
            (Ok(address), _) => Ok((Some(address), Vec::new())),
            (_, Some(name)) => Ok((None, vec![name.to_string()])),
            _ => Err(node.problem(format!("`{text}` is not one IP address")).hint(
                "this is one packet: give an address such as 192.0.2.1 or a host name, not a set or a prefix",
            )),
        }
    }
}

fn interface(node: &Node) -> Result<String, Problem> {
    match node.text()? {
        name if name.ends_with('*') => {
            Err(node.problem(format!("this is one packet, so `{name}` must be a whole name")))
        }
        name => Ok(name.to_owned()),
    }
}
