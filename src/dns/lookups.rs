//! The names that this host's programs have lately looked up, by the addresses that they got.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Reply;
use crate::policy::HostName;

const MOST_ADDRESSES: usize = 4096;
/// An address of a CDN serves many names. Only the last few are kept.
const MOST_NAMES: usize = 4;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lookups {
    /// Each address with the number of the last reply that had it, and its names, oldest first.
    addresses: BTreeMap<IpAddr, (u64, Vec<HostName>)>,
    replies: u64,
}

impl Lookups {
    /// Says whether any address has got a name that it did not have.
    pub fn note(&mut self, Reply { name, addresses }: &Reply) -> bool {
        let mut is_new = false;
        self.replies = self.replies.saturating_add(1);
        for address in addresses {
            let (last, names) = self.addresses.entry(*address).or_default();
            is_new |= names.extract_if(.., |known| known == name).count() == 0;
            names.drain(..names.len().saturating_sub(MOST_NAMES - 1));
            names.push(name.clone());
            *last = self.replies;
        }
        if self.addresses.len() > MOST_ADDRESSES {
            let mut by_age = Vec::from_iter(std::mem::take(&mut self.addresses));
            by_age.sort_by_key(|(_, (last, _))| std::cmp::Reverse(*last));
            self.addresses.extend(by_age.into_iter().take(MOST_ADDRESSES * 3 / 4));
        }
        is_new
    }

    /// In the order of the alphabet.
    pub fn names_for(&self, address: IpAddr) -> Vec<String> {
        let names = self.addresses.get(&address).into_iter().flat_map(|(_, names)| names);
        let mut names = Vec::from_iter(names.map(HostName::to_string));
        names.sort();
        names
    }
}
