//! NAT, with the host as the gateway between the outside and a LAN.

mod gateway;
mod kinds;
mod neighbours;
mod random;

use crate::harness::*;

const LAN: &str = r#"203.0.113.0/24, "2001:db8:c::/64""#;

/// From the LAN to a server outside, and from outside and from the LAN to the forwarded port.
const BROWSING: Flow = outbound(80).from(CONTAINER);
const VISITING: Flow = inbound(8443);
const HAIRPIN: Flow = inbound(8443).from(NEIGHBOUR);

/// The keys of a `dnat` to the container, with `more`.
fn to_container(more: &str) -> String {
    format!("action: dnat, address: [{CONTAINER}], {more}")
}

/// The gateway of the manual.
fn gateway() -> Source {
    Source::with_defaults("inbound: deny, forward: deny, published: deny")
        .set("lan", &[LAN])
        .allow("browsing", "direction: forward, from: lan, out_interface: eth0")
        .nat("lan-out", "action: masquerade, match: { from: lan, out_interface: eth0 }")
        .nat(
            "app",
            &to_container("port: 443, hairpin: true, match: { interface: eth0, port: 8443 }"),
        )
}

fn assert_is_gateway(arrivals: &Arrivals<'_>) {
    arrivals.assert(BROWSING, HOST, (CLIENT, 80));
    arrivals.assert(VISITING, CLIENT, (CONTAINER, 443));
    arrivals.assert(HAIRPIN, HOST_ON_LAN, (CONTAINER, 443));
}
