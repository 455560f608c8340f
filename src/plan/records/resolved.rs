//! What this host has resolved the names, users and groups of its rules to.
//!
//! These are observations. They are in no plan, id or snapshot, and go into every table that is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::policy::{HostName, Resolvable, USUAL_KEEP};
use crate::ruleset::{POLICY_TABLE, Ruleset, Set};
use crate::traffic::Family;

/// The most addresses of one name. Beyond that, those that were seen longest ago go early.
const MOST_ADDRESSES: usize = 1024;
/// What no rule needs is remembered for this long, since a rollback may bring its rule back.
const REMEMBERED: SignedDuration = SignedDuration::from_hours(30 * 24);
/// The daemon looks every name up at least this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolved {
    #[serde(with = "super::as_list")]
    entries: BTreeMap<Resolvable, Entry>,
    /// The sets that had members when the last pass ended.
    #[serde(default)]
    filled: BTreeSet<String>,
    /// Those that the last pass found in a rule.
    #[serde(skip)]
    needed: BTreeSet<Resolvable>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    /// A name's addresses, each with the time when it was last seen.
    addresses: BTreeMap<IpAddr, Timestamp>,
    /// As the source last stated it.
    keep: Option<Duration>,
    id: Option<u32>,
    /// That of a network.
    #[serde(skip_serializing_if = "Option::is_none")]
    prefix_len: Option<u8>,
    /// Why the last lookup gave nothing.
    failure: Option<String>,
    was_looked_up: bool,
    /// Since when no rule needs it.
    spare_since: Option<Timestamp>,
}

/// What one lookup has given.
#[derive(Clone, Debug)]
pub enum Answer {
    /// The addresses of each family for which the resolver had an answer.
    Addresses(Vec<(Family, Vec<IpAddr>)>),
    /// `None` if there is no such user or group.
    Id(Option<u32>),
    PrefixLen(u8),
    Failed(String),
}

impl Resolved {
    /// Takes note of what the rules need now. `keeps` is what the source says, if it is known.
    pub fn need(
        &mut self,
        needed: BTreeSet<Resolvable>,
        keeps: &BTreeMap<HostName, Duration>,
        now: Timestamp,
    ) {
        self.entries.retain(|subject, entry| {
            let since = entry.spare_since.unwrap_or(now);
            entry.spare_since = Some(since).filter(|_| !needed.contains(subject));
            needed.contains(subject) || now.duration_since(since) < REMEMBERED
        });
        for subject in &needed {
            let entry = self.entries.entry(subject.clone()).or_default();
            if let Resolvable::Name(name) = subject {
                entry.keep = keeps.get(name).copied().or(entry.keep);
            }
        }
        self.needed = needed;
    }

    /// Whether saving this in place of `other` would record nothing new.
    pub fn is_same_record(&self, other: &Self) -> bool {
        (&self.entries, &self.filled) == (&other.entries, &other.filled)
    }

    pub fn needed(&self) -> impl Iterator<Item = &Resolvable> {
        self.needed.iter()
    }

    pub fn needs(&self, subject: &Resolvable) -> bool {
        self.needed.contains(subject)
    }

    /// Whether it has no member, and no lookup has been tried.
    pub fn is_new(&self, subject: &Resolvable) -> bool {
        self.entries.get(subject).is_none_or(|entry| !entry.was_looked_up && entry.is_empty())
    }

    pub fn is_unresolved(&self, subject: &Resolvable) -> bool {
        self.entries.get(subject).is_none_or(Entry::is_empty)
    }

    /// Takes in what the kernel has in `set`. A crash or a damaged file then closes nothing.
    pub fn recall(&mut self, set: &Set, now: Timestamp) {
        let Some(subject) = set.subject() else { return };
        let entry = self.entries.entry(subject.clone()).or_default();
        match subject {
            Resolvable::Name(_) => set.addresses().for_each(|address| {
                entry.addresses.entry(address).or_insert(now);
            }),
            Resolvable::Network(_) => entry.prefix_len = entry.prefix_len.or(set.prefix_len()),
            _ if !entry.was_looked_up => entry.id = set.id(),
            _ => {}
        }
    }

    /// Takes in a reply that a program has got. Says whether any of its addresses is new.
    pub fn see(&mut self, name: &HostName, addresses: &[IpAddr], now: Timestamp) -> bool {
        let entry = self.entries.entry(Resolvable::Name(name.clone())).or_default();
        entry.failure.take_if(|_| !addresses.is_empty());
        entry.see(addresses, now)
    }

    /// Only a lookup that succeeds lets old addresses go, and only those of its own family.
    pub fn take(&mut self, subject: Resolvable, answer: Answer, now: Timestamp) {
        let entry = self.entries.entry(subject).or_default();
        (entry.was_looked_up, entry.failure) = (true, None);
        match answer {
            Answer::Failed(why) => entry.failure = Some(why),
            Answer::Id(id) => entry.id = id,
            Answer::PrefixLen(len) => entry.prefix_len = Some(len),
            Answer::Addresses(families) => {
                let keep = entry.keep.unwrap_or(USUAL_KEEP);
                let oldest = now.checked_sub(keep).unwrap_or(Timestamp::MIN);
                for (family, addresses) in families {
                    entry.see(&addresses, now);
                    entry.addresses.retain(|address, seen| {
                        // After the clock has been set back, an address would outstay its time.
                        *seen = now.min(*seen);
                        Family::split(*address).0 != family || *seen >= oldest
                    });
                }
            }
        }
    }

    /// Gives each resolved set of `ruleset` its members.
    pub fn fill(&self, ruleset: &mut Ruleset) {
        let sets = ruleset.table_mut(POLICY_TABLE).into_iter().flat_map(|table| &mut table.sets);
        sets.for_each(|set| self.fill_set(set));
    }

    pub fn fill_set(&self, set: &mut Set) {
        match set.subject().and_then(|subject| self.entries.get_key_value(&subject)) {
            Some((Resolvable::Name(_), entry)) => set.resolve_to(entry.addresses.keys().copied()),
            Some((Resolvable::Network(address), entry)) => {
                set.resolve_to_network(*address, entry.prefix_len)
            }
            Some((_, entry)) => set.resolve_to_id(entry.id),
            None => {}
        }
    }

    pub fn note_filled(&mut self, live: &Ruleset) {
        let sets = live.table(POLICY_TABLE).into_iter().flat_map(|table| &table.sets);
        self.filled =
            sets.filter(|set| !set.resolved.is_empty()).map(|set| set.name.clone()).collect();
    }

    /// The sets of `live` that someone else has emptied.
    pub fn emptied<'r>(&self, live: &'r Ruleset) -> impl Iterator<Item = &'r Set> {
        let sets = live.table(POLICY_TABLE).into_iter().flat_map(|table| &table.sets);
        sets.filter(|set| set.resolved.is_empty() && self.filled.contains(&set.name)).filter(
            |set| {
                let mut wanted = Set::clone(set);
                self.fill_set(&mut wanted);
                !wanted.resolved.is_empty()
            },
        )
    }

    /// The names in the rules that have this address.
    pub fn names_for(&self, address: IpAddr) -> Vec<String> {
        let has_it =
            |entry: &Entry| entry.spare_since.is_none() && entry.addresses.contains_key(&address);
        let names = self.entries.iter().filter(|(_, entry)| has_it(entry));
        names.map(|(name, _)| name.to_string()).collect()
    }

    /// How often the names are to be looked up, if there are any. Each address then gets two chances
    /// to be seen again within its `keep`.
    pub fn pause(&self) -> Option<Duration> {
        let names =
            self.needed.iter().filter(|it| it.is_name()).filter_map(|it| self.entries.get(it));
        let shortest = names.map(|entry| entry.keep.unwrap_or(USUAL_KEEP)).min()?;
        Some((shortest / 2).clamp(Duration::from_secs(1), LONGEST_PAUSE))
    }

    /// One for each thing that the rules need, and that is missing or could not be looked up.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |subject: &Resolvable| {
            let entry = self.entries.get(subject).filter(|entry| entry.was_looked_up)?;
            let problem = match &entry.failure {
                Some(why) => format!("could not be looked up ({why})"),
                None if entry.is_empty() && !subject.is_name() => "does not exist here".into(),
                None => return None,
            };
            let outcome = if entry.is_empty() { "matches nothing" } else { "stays as it was" };
            Some(format!("{subject} {problem}, so it {outcome}"))
        };
        self.needed.iter().filter_map(warning).collect()
    }
}

impl Entry {
    fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.id.is_none() && self.prefix_len.is_none()
    }

    fn see(&mut self, addresses: &[IpAddr], now: Timestamp) -> bool {
        // A resolver that filters names answers with the unspecified address.
        let real = addresses.iter().filter(|address| !address.is_unspecified());
        let has_new = real.filter(|it| self.addresses.insert(**it, now).is_none()).count() > 0;
        if self.addresses.len() > MOST_ADDRESSES {
            // A quarter goes at once, so that not every reply has to remove one.
            let mut by_age = Vec::from_iter(std::mem::take(&mut self.addresses));
            by_age.sort_by_key(|(_, seen)| std::cmp::Reverse(*seen));
            self.addresses.extend(by_age.into_iter().take(MOST_ADDRESSES * 3 / 4));
        }
        has_new
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const V6: &str = "2001:db8::1";

    fn at(second: u32) -> Timestamp {
        Timestamp::from_second(second.into()).unwrap()
    }

    fn name() -> HostName {
        "api.example.com".parse().unwrap()
    }

    fn with_addresses(addresses: &[&str]) -> Resolved {
        let mut resolved = Resolved::default();
        let keeps = [(name(), Duration::from_secs(60))].into();
        resolved.need([Resolvable::Name(name())].into(), &keeps, at(0));
        resolved.see(
            &name(),
            &Vec::from_iter(addresses.iter().map(|it| it.parse().unwrap())),
            at(0),
        );
        resolved
    }

    fn addresses(resolved: &Resolved) -> Vec<String> {
        let all = resolved.entries.values().flat_map(|entry| entry.addresses.keys());
        all.map(ToString::to_string).collect()
    }

    #[test]
    fn an_address_goes_only_when_a_later_lookup_of_its_family_lacks_it() {
        let mut resolved = with_addresses(&["192.0.2.1", V6, "0.0.0.0"]);
        let mut look_up = |answer, second| {
            resolved.take(Resolvable::Name(name()), answer, at(second));
            (addresses(&resolved).join(" "), resolved.warnings().len())
        };
        let moved = || Answer::Addresses(vec![(Family::V4, vec![[192, 0, 2, 2].into()])]);
        assert_eq!(look_up(moved(), 60), (format!("192.0.2.1 192.0.2.2 {V6}"), 0));
        let failure = Answer::Failed("no such name".into());
        assert_eq!(look_up(failure, 9000), (format!("192.0.2.1 192.0.2.2 {V6}"), 1));
        assert_eq!(look_up(moved(), 9001), (format!("192.0.2.2 {V6}"), 0));
    }

    #[test]
    fn a_name_keeps_only_its_latest_addresses() {
        let mut resolved = with_addresses(&[]);
        for number in 1..5000 {
            let address = Ipv4Addr::from_bits(u32::MAX - number).into();
            assert!(resolved.see(&name(), &[address], at(number)));
            assert_eq!(resolved.names_for(address), [name().to_string()]);
        }
        assert!((MOST_ADDRESSES * 3 / 4..=MOST_ADDRESSES).contains(&addresses(&resolved).len()));
    }

    #[test]
    fn what_no_rule_needs_is_kept_for_a_month() {
        let mut resolved = with_addresses(&[V6]);
        for (day, expected) in [(100, 1), (129, 1), (130, 0)] {
            resolved.need(BTreeSet::new(), &BTreeMap::new(), at(day * 86_400));
            assert_eq!(addresses(&resolved).len(), expected);
        }
    }
}
