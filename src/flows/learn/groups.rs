//! Sets of hosts for the peers that no set of the source stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::Host;
use crate::policy::SetName;
use crate::policy::hosts::{self, Labels, NAME, Selector};
use crate::render::yaml;
use crate::text::free_name;

/// Those that the learnt file defines.
#[derive(Default)]
pub struct Groups(BTreeMap<Labels, String>);

impl Groups {
    /// Takes out of `peers` the hosts that have one or two labels in common, if every host with those
    /// is a peer. Gives the name of each such set.
    pub fn take(&mut self, peers: &mut BTreeSet<IpAddr>, host: &Host<'_>) -> Vec<String> {
        let is_peer = |other: &&hosts::Host| other.addresses.iter().any(|it| peers.contains(it));
        let seen = host.inventory.iter().copied().filter(is_peer);
        let candidates = BTreeSet::from_iter(seen.flat_map(|peer| ones_and_pairs(&peer.labels)));
        let mut whole = Vec::from_iter(candidates.into_iter().filter_map(|labels| {
            let selector = Selector::of_labels(&labels);
            let members = host.inventory.iter().copied().filter(|it| selector.selects(&it.labels));
            let others =
                Vec::from_iter(members.filter(|it| !it.name.eq_ignore_ascii_case(host.name)));
            (others.len() > 1 && others.iter().all(is_peer)).then_some((labels, others))
        }));
        whole.sort_by_key(|(labels, members)| (std::cmp::Reverse(members.len()), labels.len()));

        let mut names = Vec::new();
        for (labels, members) in whole {
            let addresses = members.iter().flat_map(|member| &member.addresses);
            if addresses.filter(|address| peers.remove(address)).count() > 0 {
                names.push(self.name(labels, host));
            }
        }
        names
    }

    /// All hosts share the names of sets, so each has this host's name in it.
    fn name(&mut self, labels: Labels, host: &Host<'_>) -> String {
        let words = Vec::from_iter(labels.values().map(String::as_str).chain(["for", host.name]));
        let name = free_name(SetName::like(&words.join("-")), |name| {
            host.taken.contains(name) || self.0.values().any(|it| it == name)
        });
        self.0.entry(labels).or_insert(name).clone()
    }

    /// The lines under `sets`, for those of them that are `used`.
    pub fn lines(&self, used: impl Fn(&String) -> bool) -> String {
        let line = |(labels, name): (&Labels, &String)| {
            format!("  {name}: {{ hosts: {} }}\n", yaml::selector(&Selector::of_labels(labels)))
        };
        self.0.iter().filter(|(_, name)| used(name)).map(line).collect()
    }
}

/// Only values that a selector reads as they stand.
fn ones_and_pairs(labels: &Labels) -> Vec<Labels> {
    let is_plain = |value: &str| !value.contains(['*', '?', '!', '^', '[', '{', '|', ',']);
    let shared = labels.iter().filter(|(label, value)| *label != NAME && is_plain(value));
    let shared =
        Vec::from_iter(shared.map(|(label, value)| (label.clone(), value.to_ascii_lowercase())));
    let with_later = |at: usize| {
        shared[at..]
            .iter()
            .map(|other| [shared[at].clone(), other.clone()].into())
            .collect::<Vec<_>>()
    };
    (0..shared.len()).flat_map(with_later).collect()
}
