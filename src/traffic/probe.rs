//! One packet against a set of them.

use std::net::IpAddr;

use super::{
    Direction, Family, Field, Packet, PeerNames, STATUS_DNAT, Span, State, Traffic, Translated,
};

/// A packet's known fields, ready to be looked for in many sets.
pub struct Probe {
    facts: Vec<(Field, u128)>,
    /// The values that [`Field::FROM_NAME`] and [`Field::TO_NAME`] can have. `None` is any.
    names: [Vec<Option<u128>>; 2],
    /// The values that [`Field::NAT`] can have. None is any.
    sides: Vec<Translated>,
}

impl Probe {
    pub fn new(packet: &Packet) -> Self {
        let is_published = packet.direction == Direction::Published;
        let (port, to): (_, fn(_) -> _) = match is_published {
            true => (Field::DIALLED_PORT, Field::dialled),
            false => (Field::PORT, Field::to),
        };
        let (interface, ipsec) = match packet.direction {
            Direction::Outbound => (Field::OUT_INTERFACE, Field::OUT_IPSEC),
            _ => (Field::IN_INTERFACE, Field::IN_IPSEC),
        };
        let name = |name: &String| Span::interfaces(name.as_bytes(), false).first;
        let address = |field: fn(Family) -> Field, address| {
            let (family, number) = Family::split(address);
            (field(family), number)
        };
        let facts = [
            Some((Field::DIRECTION, packet.direction.route() as u128)),
            Some((Field::STATE, State::New as u128)),
            Some((Field::STATUS, if is_published { STATUS_DNAT.into() } else { 0 })),
            Some((Field::PROTOCOL, packet.protocol.0.into())),
            packet.family().map(|family| (Field::FAMILY, family as u128)),
            packet.from.map(|from| address(Field::from, from)),
            packet.to.map(|dialled| address(to, dialled)),
            packet.port.map(|number| (port, number.into())),
            packet.source_port.map(|number| (Field::SOURCE_PORT, number.into())),
            packet.icmp_type.map(|kind| (Field::ICMP_TYPE, kind.into())),
            packet.interface.as_ref().map(|text| (interface, name(text))),
            packet.out_interface.as_ref().map(|text| (Field::OUT_INTERFACE, name(text))),
            packet.user.as_ref().map(|user| (Field::USER, Field::USER.symbol(user).into())),
            packet.group.as_ref().map(|group| (Field::GROUP, Field::GROUP.symbol(group).into())),
            packet.ipsec.map(|is_set| (ipsec, is_set.into())),
        ];
        let symbols = |field: Field, names: &[String], address: Option<IpAddr>| match names {
            [] => vec![address.map(|_| 0)],
            names => names.iter().map(|name| Some(field.symbol(name).into())).collect(),
        };
        let names = [
            symbols(Field::FROM_NAME, &packet.names.from, packet.from),
            symbols(Field::TO_NAME, &packet.names.to, packet.to),
        ];
        Self { facts: facts.into_iter().flatten().collect(), names, sides: Vec::new() }
    }

    /// The same packet as conntrack sees it in `state`.
    pub fn in_state(mut self, state: State) -> Self {
        self.facts.retain(|(field, _)| *field != Field::STATE);
        self.facts.push((Field::STATE, state as u128));
        self
    }

    /// The same packet where NAT is known to have done this to it.
    pub fn translated(mut self, side: Translated) -> Self {
        self.sides = vec![side];
        self
    }

    /// The same packet where DNAT is known to have taken it. A new sender may be a hairpin's, or not.
    pub fn diverted(mut self, has_new_sender: bool) -> Self {
        self.sides = vec![Translated::Destination];
        self.sides.extend(has_new_sender.then_some(Translated::Hairpin));
        self
    }

    pub fn of_any_protocol(mut self) -> Self {
        self.facts.retain(|(field, _)| *field != Field::PROTOCOL);
        self
    }

    /// Whether `traffic` holds the packet for some value of what is not known about it.
    pub fn may_be_in(&self, traffic: &Traffic) -> bool {
        self.each().any(|facts| {
            traffic.may_hold(&|variable| {
                facts.clone().find_map(|(field, value)| {
                    let later = usize::from(field.len) - 1 - field.position(variable)?;
                    Some((value >> (8 * later)) as u8)
                })
            })
        })
    }

    /// Its facts, once for each pair of names that its ends have, and each kind of NAT that it may have.
    fn each(&self) -> impl Iterator<Item = impl Iterator<Item = (Field, u128)> + Clone> {
        let [from, to] = &self.names;
        let pairs = from.iter().flat_map(move |from| to.iter().map(move |to| (*from, *to)));
        let sides = (0..self.sides.len().max(1)).map(|at| self.sides.get(at).map(|it| *it as u128));
        let choices =
            pairs.flat_map(move |(from, to)| sides.clone().map(move |side| [from, to, side]));
        choices.map(|values| {
            let chosen = [Field::FROM_NAME, Field::TO_NAME, Field::NAT].into_iter().zip(values);
            self.facts
                .iter()
                .copied()
                .chain(chosen.filter_map(|(field, value)| Some((field, value?))))
        })
    }
}

impl From<&Packet> for Traffic {
    fn from(packet: &Packet) -> Self {
        let probe = Probe::new(packet);
        let each = probe.each().map(|it| Self::all_of(it.map(|(field, value)| field.is(value))));
        &Self::going(packet.direction) & &Self::union_of(each)
    }
}

impl Packet {
    pub fn new(direction: Direction, protocol: super::Protocol) -> Self {
        Self {
            direction,
            protocol,
            from: None,
            to: None,
            port: None,
            source_port: None,
            icmp_type: None,
            interface: None,
            out_interface: None,
            ipv6: None,
            user: None,
            group: None,
            ipsec: None,
            names: PeerNames::default(),
        }
    }

    pub fn family(&self) -> Option<Family> {
        let ipv6 = self.from.or(self.to).as_ref().map(IpAddr::is_ipv6).or(self.ipv6);
        ipv6.map(|ipv6| if ipv6 { Family::V6 } else { Family::V4 })
    }
}
