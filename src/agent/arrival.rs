//! What the far end sees of a packet that NAT has translated.

use std::fmt;
use std::net::IpAddr;

use serde::Serialize;

use crate::kernel::{routes, sockets};
use crate::policy::{NatKind, Translation};
use crate::ruleset::{Exit, Route, Stop, Trace};
use crate::traffic::{Family, Field, Packet, Span};

/// What is `None` was left out of the question, or is up to the kernel.
#[derive(Serialize)]
pub struct Arrival {
    pub from: Option<IpAddr>,
    pub to: Option<IpAddr>,
    pub port: Option<u16>,
}

/// The NAT that `packet` meets, on each side where that does not depend on what it leaves out.
pub fn translations<'a, 't>(
    trace: &'a Trace<'t>,
    packet: &Packet,
) -> Vec<(&'a Stop<'t>, &'a Exit, Translation)> {
    let (mut taken, mut to) = (Vec::new(), packet.to);
    for is_destination in [true, false] {
        // Without a word on it, the packet leaves where the routes say.
        let route = to.and_then(routes::to).filter(|_| !is_destination);
        let routed = route.as_ref().and_then(|(route, _)| route.interface());
        let routed =
            routed.map(|it| Field::OUT_INTERFACE.within(&[Span::interfaces(it.as_bytes(), false)]));
        let is_met =
            |exit: &Exit| routed.as_ref().is_none_or(|routed| exit.traffic.overlaps(routed));
        let on_this_side = |exit: &Exit| {
            exit.translation.filter(|it| it.kind.rewrites_destination() == is_destination)
        };
        let mut exits = trace.exits().filter(|(_, exit)| on_this_side(exit).is_some());
        let Some((stop, exit)) = exits
            .clone()
            .find(|(_, exit)| is_met(exit))
            .or_else(|| exits.next().filter(|(stop, _)| stop.exits.len() == 1))
        else {
            continue;
        };
        let is_certain =
            stop.exits.iter().all(|other| other.translation == exit.translation || !is_met(other));
        if let Some(translation) = exit.translation.filter(|_| is_certain) {
            to = if is_destination { translation.address.or(to) } else { to };
            taken.push((stop, exit, translation));
        }
    }
    taken
}

/// The address that a redirect gives `packet`: the first of the interface where it arrives.
pub fn redirected_to(packet: &Packet) -> Option<IpAddr> {
    let by_route = || Some(routes::to(packet.from?)?.0.interface()?.to_owned());
    sockets::first_address(&packet.interface.clone().or_else(by_route)?, packet.family()?)
}

impl Arrival {
    /// `None` if there are no `translations`.
    pub fn new(packet: &Packet, translations: &[Translation]) -> Option<Self> {
        let mut arrival = Self { from: packet.from, to: packet.to, port: packet.port };
        for &Translation { kind, address, ports, is_known } in translations {
            let new = |new: Option<IpAddr>, old: Option<IpAddr>| new.or(old.filter(|_| is_known));
            match kind {
                NatKind::Dnat => arrival.to = new(address, arrival.to),
                NatKind::Redirect => arrival.to = redirected_to(packet),
                NatKind::Snat => arrival.from = new(address, arrival.from),
                NatKind::Masquerade => arrival.from = masqueraded(packet, arrival.to),
            }
            if kind.rewrites_destination() {
                let one = |ports: Span| ports.is_single().then_some(ports.first as u16);
                arrival.port = ports.map_or(arrival.port.filter(|_| is_known), one);
            }
        }
        (!translations.is_empty()).then_some(arrival)
    }
}

/// The address of this host that the kernel picks for a packet `to` another.
fn masqueraded(packet: &Packet, to: Option<IpAddr>) -> Option<IpAddr> {
    let stated = packet.out_interface.as_deref();
    match to.and_then(routes::to) {
        Some((Route::OutOf(name), sender)) if stated.is_none_or(|stated| stated == name) => sender,
        _ => sockets::first_address(stated?, packet.family().unwrap_or(Family::V4)),
    }
}

/// `at 10.0.0.2 port 443 from 192.0.2.10`
impl fmt::Display for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let to = self.to.map(|to| to.to_string()).into_iter();
        let place =
            Vec::from_iter(to.chain(self.port.map(|port| format!("port {port}")))).join(" ");
        let place = if place.is_empty() { place } else { format!(" at {place}") };
        let from = self.from.map_or(String::new(), |from| format!(" from {from}"));
        f.write_str((place + &from).trim_start())
    }
}
