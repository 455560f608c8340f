//! What people do with `nft`.

use super::intent::{HOOKS, PEERS, PORTS, pick};
use super::{History, Model, publish_the_container};

impl History<'_> {
    pub fn add_by_hand(&mut self) {
        let rng = &mut self.rng;
        let (hook, port, peer) = (pick(rng, &HOOKS), pick(rng, &PORTS), pick(rng, &PEERS));
        let end = if hook == "output" { "daddr" } else { "saddr" };
        let who =
            [String::new(), format!("ip {end} {}", peer.v4), format!("ip6 {end} {}", peer.v6)];
        let (command, chain) = (pick(rng, &["add", "insert"]), pick(rng, &["", "", "_deny"]));
        let (protocol, verdict) =
            (pick(rng, &["tcp", "udp"]), pick(rng, &["accept", "accept", "drop"]));
        let rule = format!("{} {protocol} dport {port} {verdict}", who[rng.usize(..3)]);
        self.host.nft(&format!("{command} rule inet fwagent {hook}{chain} {rule}"));
    }

    pub fn delete_by_hand(&mut self) {
        let name = format!("r{}", self.rng.u8(..7));
        if !self.host.rules_named(&name).is_empty() {
            self.host.delete_rules_named(&name);
        }
    }

    pub fn flush(&mut self) {
        let before = Model::read(self.host);
        self.host.nft(pick(
            &mut self.rng,
            &["flush ruleset", "flush table inet fwagent", "delete table inet fwagent"],
        ));
        publish_the_container(self.host);
        self.host.sync().alerts("drift");
        self.check_unattended(&before);
    }

    /// A base chain that drops a port or every new connection, or a chain that a hand rule jumps to.
    pub fn add_a_chain_by_hand(&mut self) {
        let rng = &mut self.rng;
        let (name, port) = (format!("mine{}", rng.u32(..)), pick(rng, &PORTS));
        let hook = pick(rng, &["prerouting", "input", "forward", "output", "postrouting"]);
        let base = format!("type filter hook {hook} priority {}", pick(rng, &[-10, 10]));
        let table = match rng.u8(..4) {
            0 => format!(
                "chain {name} {{ {base}; policy drop; ct state established,related accept; udp dport {port} accept; }}"
            ),
            1 => format!("chain {name} {{ {base}; tcp dport {port} drop; }}"),
            _ => {
                let (from, verdict) = (pick(rng, &HOOKS), pick(rng, &["accept", "drop"]));
                let from = format!("{from}{}", pick(rng, &["", "_deny"]));
                format!(
                    "chain {name} {{ tcp dport {port} {verdict}; }}; chain {from} {{ jump {name}; }}"
                )
            }
        };
        self.host.nft(&format!("table inet fwagent {{ {table}; }}"));
        // Until a pass has put its guards in, such a chain can close a pin.
        self.sync();
    }
}
