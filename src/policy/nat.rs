//! NAT: what an entry of `nat` asks for, and what any table's NAT makes of one connection.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::Endpoint;
use crate::traffic::{Direction, Family, Field, Span, Traffic, Translated};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NatKind {
    Masquerade,
    Snat,
    Dnat,
    /// DNAT to this host.
    Redirect,
}

/// What an entry of `nat` does with the connections that it matches.
#[derive(Clone, Debug, PartialEq)]
pub struct NatAction {
    pub kind: NatKind,
    /// For `snat` and `dnat`, one for each family that is translated.
    pub addresses: Vec<IpAddr>,
    /// The source ports to choose from, or the new ports. A range of those is mapped one to one.
    pub ports: Option<Span>,
    /// The clients whom the target would answer directly, so that they have to be masqueraded.
    pub hairpin: Option<Endpoint>,
}

/// What one NAT statement makes of a connection. It leaves alone what is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Translation {
    pub kind: NatKind,
    pub address: Option<IpAddr>,
    /// The kernel picks one of these.
    pub ports: Option<Span>,
    /// `false` if a map, a pool or a prefix gives the result. Both of the above are then `None`.
    pub is_known: bool,
}

impl NatKind {
    pub const ALL: [Self; 4] = [Self::Masquerade, Self::Snat, Self::Dnat, Self::Redirect];

    pub fn name(self) -> &'static str {
        match self {
            Self::Masquerade => "masquerade",
            Self::Snat => "snat",
            Self::Dnat => "dnat",
            Self::Redirect => "redirect",
        }
    }

    pub fn rewrites_destination(self) -> bool {
        matches!(self, Self::Dnat | Self::Redirect)
    }

    pub fn needs_address(self) -> bool {
        matches!(self, Self::Snat | Self::Dnat)
    }

    /// Those whose connections it can translate.
    pub fn directions(self) -> &'static [Direction] {
        match self.rewrites_destination() {
            true => &[Direction::Inbound, Direction::Forward],
            false => &[Direction::Outbound, Direction::Forward, Direction::Published],
        }
    }
}

impl NatAction {
    /// What it does in each family, with all of its ports.
    pub fn translations(&self) -> Vec<Translation> {
        let to = |address| Translation::new(self.kind, address, self.ports);
        match &self.addresses[..] {
            [] => vec![to(None)],
            addresses => addresses.iter().copied().map(Some).map(to).collect(),
        }
    }
}

impl Translation {
    pub fn new(kind: NatKind, address: Option<IpAddr>, ports: Option<Span>) -> Self {
        Self { kind, address, ports, is_known: true }
    }

    pub fn unknown(kind: NatKind) -> Self {
        Self { kind, address: None, ports: None, is_known: false }
    }

    /// Whether an entry can have this `address`. No sysctl lets the kernel route to `::1`.
    pub fn can_name(address: &IpAddr) -> bool {
        !address.is_unspecified() && !address.is_multicast() && *address != Ipv6Addr::LOCALHOST
    }

    pub fn family(&self) -> Option<Family> {
        self.address.map(|address| Family::split(address).0)
    }

    /// The packets that are marked as translated in this way.
    pub fn mark(&self) -> Traffic {
        let side = match self.kind.rewrites_destination() {
            true => Traffic::diverted(),
            false => Translated::Sender.mark(),
        };
        &side & &Field::NAT_TARGET.is(Field::NAT_TARGET.symbol(&self.to_string()))
    }

    /// What holds for a packet once this has rewritten its destination. An address is taken for
    /// another machine's, since only the host knows its own.
    pub fn arrival(&self) -> Traffic {
        let direction = match (self.kind, self.address) {
            (NatKind::Redirect, _) => Some(Direction::Inbound),
            (_, Some(address)) if address.is_loopback() => Some(Direction::Inbound),
            (_, address) => address.map(|_| Direction::Forward),
        };
        let going = direction.map(|direction| Field::DIRECTION.is(direction as u8));
        Traffic::all_of(going.into_iter().chain([self.destination()]))
    }

    /// The same without its direction.
    pub fn destination(&self) -> Traffic {
        let address = self
            .address
            .map(Family::split)
            .map(|(family, number)| &Traffic::of_family(family) & &Field::to(family).is(number));
        let ports = self.ports.map(|ports| Field::PORT.within(&[ports]));
        Traffic::all_of(address.into_iter().chain(ports).chain([Traffic::after_dnat()]))
    }

    /// `192.0.2.1`, `[2001:db8::1]:443`, `port 8443`, or nothing.
    fn target(&self) -> Option<String> {
        let ports = self.ports.map(|Span { first, last }| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        });
        match (self.address, ports) {
            (Some(IpAddr::V6(address)), Some(ports)) => Some(format!("[{address}]:{ports}")),
            (Some(address), Some(ports)) => Some(format!("{address}:{ports}")),
            (Some(address), None) => Some(address.to_string()),
            (None, ports) => ports.map(|ports| format!("port {ports}")),
        }
    }
}

impl fmt::Display for NatKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What becomes of a connection: `sent to 10.0.0.2:443`.
impl fmt::Display for Translation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, self.target()) {
            (NatKind::Masquerade, None) => f.write_str("masqueraded"),
            (NatKind::Masquerade, Some(ports)) => write!(f, "masqueraded with source {ports}"),
            (NatKind::Snat, None) => f.write_str("leaving as another sender"),
            (NatKind::Snat, Some(sender)) => write!(f, "leaving as {sender}"),
            (NatKind::Dnat, None) => f.write_str("sent elsewhere"),
            (NatKind::Dnat, Some(target)) => write!(f, "sent to {target}"),
            (NatKind::Redirect, None) => f.write_str("redirected to this host"),
            (NatKind::Redirect, Some(port)) => write!(f, "redirected to {port}"),
        }
    }
}
