//! Sets whose members the host resolves: the addresses of a name, the id of a user or a group, the
//! network of a hairpin's target.
//!
//! The set's name says what it stands for, so any table tells what it needs. The resolved members
//! are kept apart from the set's elements. They go to the kernel with a comment, by which they are
//! known again, and are in no fingerprint and no stored ruleset. Any other element is a hand edit.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::condition::Key;
use super::names::{dotted, set_family, suffix, undotted};
use super::wire::{Attrs, Writer, abi};
use super::{Element, Name, POLICY_TABLE, Rule, Ruleset, Set, Table, bytes, number};
use crate::policy::{Account, HostName, Resolvable};
use crate::traffic::{Family, Span};

const NAME_PREFIX: &str = "_dns_";
const USER_PREFIX: &str = "_user_";
const GROUP_PREFIX: &str = "_group_";
const NETWORK_PREFIX: &str = "_network_";
const ID_SUFFIX: &str = "_id";
/// An element's user data: the type of a comment, its length, and its text.
const MARK: &[u8] = b"\x00\x14resolved by fwagent\0";

pub fn name_set(name: &HostName, family: Family) -> String {
    format!("{NAME_PREFIX}{name}_{}", suffix(family))
}

pub fn user_set(user: &Account) -> String {
    format!("{USER_PREFIX}{}{ID_SUFFIX}", escaped(user))
}

pub fn group_set(group: &Account) -> String {
    format!("{GROUP_PREFIX}{}{ID_SUFFIX}", escaped(group))
}

pub fn network_set(address: IpAddr) -> String {
    let (family, number) = Family::split(address);
    format!("{NETWORK_PREFIX}{}_{}", dotted(family, number), suffix(family))
}

/// What the set with this name stands for.
pub fn subject(set: &str) -> Option<Resolvable> {
    if let Some(name) = set.strip_prefix(NAME_PREFIX) {
        set_family(name)?;
        return name.rsplit_once('_')?.0.parse().ok().map(Resolvable::Name);
    }
    if let Some((address, _)) = set.strip_prefix(NETWORK_PREFIX).and_then(|it| it.rsplit_once('_'))
    {
        return undotted(address).filter(|it| network_set(*it) == set).map(Resolvable::Network);
    }
    let account = |prefix| unescaped(set.strip_prefix(prefix)?.strip_suffix(ID_SUFFIX)?);
    account(USER_PREFIX).map(Resolvable::User).or(account(GROUP_PREFIX).map(Resolvable::Group))
}

/// The set with this name, without members, if the host resolves one so named.
pub fn set(name: &str) -> Option<Set> {
    let (key, flags) = match subject(name)? {
        Resolvable::Name(_) => (Key::address(set_family(name)?), 0),
        Resolvable::Network(_) => (Key::address(set_family(name)?), Set::INTERVAL),
        Resolvable::User(_) => (Key::USER, 0),
        Resolvable::Group(_) => (Key::GROUP, 0),
    };
    Some(key.set(name.into(), flags, &[]))
}

/// Whether the element with these attributes is one that the agent has resolved.
pub fn is_marked(element: Attrs<'_>) -> bool {
    element.get(abi::element::USERDATA) == Some(MARK)
}

/// `nft` takes few characters in a name. Any other becomes `/` and its number.
fn escaped(account: &Account) -> String {
    let character = |c: char| match c.is_ascii_alphanumeric() || "-_.".contains(c) {
        true => c.to_string(),
        false => format!("/{:02x}", u32::from(c)),
    };
    account.as_str().chars().map(character).collect()
}

fn unescaped(text: &str) -> Option<Account> {
    let mut parts = text.split('/');
    let mut name = parts.next()?.to_owned();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        name.push(u8::from_str_radix(digits, 16).ok()?.into());
        name += rest;
    }
    name.parse().ok()
}

impl Set {
    /// `None` too for a set that someone has made by hand under such a name, but in another way.
    pub fn subject(&self) -> Option<Resolvable> {
        subject(&self.name).filter(|_| set(&self.name).is_some_and(|it| self.can_stand_for(&it)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.resolved.iter().filter_map(|member| Some(self.family().address(member.span()?.first)))
    }

    pub fn id(&self) -> Option<u32> {
        self.resolved.first()?.span().map(id_of)
    }

    /// Takes those of `addresses` that are of its family as its resolved members.
    pub fn resolve_to(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        let own = addresses.map(Family::split).filter(|(family, _)| *family == self.family());
        self.resolved = marked(own.map(|(_, number)| Span::one(number)).collect());
    }

    pub fn resolve_to_id(&mut self, id: Option<u32>) {
        self.resolved = marked(id.iter().map(|id| Span::one(number(&id.to_ne_bytes()))).collect());
    }

    /// The length of its prefix, if it stands for a network and has one.
    pub fn prefix_len(&self) -> Option<u8> {
        let free = self.resolved.first()?.span()?.host_bits()?;
        u8::try_from((8 * self.key_len).checked_sub(free)?).ok()
    }

    pub fn resolve_to_network(&mut self, address: IpAddr, prefix_len: Option<u8>) {
        let (family, number) = Family::split(address);
        let fitting = prefix_len.map(u32::from).filter(|len| *len <= 8 * self.key_len);
        self.resolved =
            marked(fitting.iter().map(|len| Span::prefix(family, number, *len)).collect());
    }

    /// One of its members, as people write it.
    pub fn describe(&self, member: Span) -> String {
        match self.subject() {
            Some(Resolvable::User(_) | Resolvable::Group(_)) => id_of(member).to_string(),
            _ => self.family().describe(member),
        }
    }

    /// With its resolved members among its elements, as the kernel holds it.
    pub(super) fn as_loaded(&self) -> Self {
        let mut set = Self { resolved: Arc::default(), ..self.clone() };
        set.absorb(self.resolved.iter());
        set
    }

    /// The inverse of [`Self::as_loaded`].
    pub(super) fn into_listed(mut self) -> Self {
        if self.subject().is_some() {
            let elements = self.elements.iter().cloned();
            let (ours, by_hand) = elements.partition(|it| is_marked(Attrs(it.attrs())));
            (self.resolved, self.elements) = (Arc::new(ours), Arc::new(by_hand));
        }
        self
    }
}

/// The kernel keeps an id in the host's byte order.
fn id_of(member: Span) -> u32 {
    (*bytes(member.first, 4)).try_into().map_or(0, u32::from_ne_bytes)
}

fn marked(keys: BTreeSet<Span>) -> Arc<Vec<Element>> {
    let attrs = Writer::attrs(|out| out.put(abi::element::USERDATA, MARK));
    Arc::new(keys.into_iter().map(|key| Element::new(Some(key), attrs.clone())).collect())
}

impl Rule {
    /// The names, users and groups that it looks up.
    pub fn resolvables(&self) -> impl Iterator<Item = Resolvable> {
        self.references().into_iter().filter_map(|used| match used {
            Name::Set(set) => subject(&set),
            _ => None,
        })
    }
}

impl Table {
    pub fn resolved_sets(&self) -> impl Iterator<Item = (Resolvable, &Set)> {
        self.sets.iter().filter_map(|set| Some((set.subject()?, set)))
    }

    /// The names of which the kernel knows this address.
    pub fn names_for(&self, address: IpAddr) -> Vec<HostName> {
        let names = self.resolved_sets().filter_map(|(subject, set)| match subject {
            Resolvable::Name(name) => set.addresses().any(|it| it == address).then_some(name),
            _ => None,
        });
        names.collect()
    }
}

impl Ruleset {
    /// Without its resolved members, as it is on any host.
    #[must_use]
    pub fn unresolved(mut self) -> Self {
        let sets = self.tables.iter_mut().flat_map(|table| &mut table.sets);
        sets.for_each(|set| set.resolved = Arc::default());
        self
    }

    pub fn resolvables(&self) -> BTreeSet<Resolvable> {
        let sets = self.table(POLICY_TABLE).into_iter().flat_map(Table::resolved_sets);
        sets.map(|(subject, _)| subject).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_set_says_what_it_stands_for() {
        for text in ["shop", "0", "a_id", "CORP\\jo e$", "jo@example.org"] {
            let account: Account = text.parse().unwrap();
            assert_eq!(subject(&user_set(&account)), Some(Resolvable::User(account.clone())));
            assert_eq!(subject(&group_set(&account)), Some(Resolvable::Group(account)));
        }
        let name: HostName = "_a.Example_v4.com.".parse().unwrap();
        assert_eq!(subject(&name_set(&name, Family::V6)), Some(Resolvable::Name(name)));
        assert_eq!(["office_v4", "_dns_a", "_user_/_id"].map(subject), [None, None, None]);
    }
}
