//! Block lists whose members may follow the source unattended, within limits.

use ipnet::IpNet;

use crate::policy::{Action, Addresses, SetName};
use crate::ruleset::names::holds_denies;
use crate::ruleset::{Set, Table};
use crate::traffic::{Family, Span};

/// Private ranges, and the addresses that DHCP, broadcasts and multicast use.
#[rustfmt::skip]
const LOCAL: [&str; 13] = [
    "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16",
    "fc00::/7", "fe80::/10", "::/127", "0.0.0.0/32", "255.255.255.255/32", "224.0.0.0/4", "ff00::/8",
];

#[derive(Clone, Default)]
pub struct Feeds {
    names: Vec<SetName>,
    /// What a feed may not newly cover.
    near: Addresses,
}

impl Feeds {
    /// `connected` are the networks on this host's links, and its gateways.
    pub fn new(names: &[SetName], connected: impl IntoIterator<Item = IpNet>) -> Self {
        let local = LOCAL.iter().filter_map(|network| network.parse().ok());
        Self { names: names.to_vec(), near: local.chain(connected).collect() }
    }

    pub(super) fn has(&self, set: &str) -> bool {
        self.names.iter().any(|name| name.to_string() == set)
    }

    pub(super) fn covers_something_near(&self, family: Family, member: Span) -> bool {
        !member.overlaps(self.near.of(family)).is_empty()
    }
}

/// Whether only our deny rules and those of `block` look in `set`, so that no member opens anything
/// by being in it.
pub(super) fn only_denies_use(table: &Table, set: &Set) -> bool {
    let names = table.names_of(set);
    let mut users =
        table.rules().filter(|(_, rule)| rule.references().iter().any(|name| names.contains(name)));
    users.all(|(chain, rule)| match rule.unit() {
        Some(unit) => holds_denies(&chain.name) && unit.action != Action::Allow,
        None => rule.is_of_a_block(),
    })
}
