//! The `inventory` key: the hosts of a fleet, with their addresses and labels.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::input::{self, Entry, Node, Problem};
use crate::policy::hosts::{Host, Labels, NAME, Names};

pub const MAX_HOSTS: usize = 100_000;

/// By lower-case name.
#[derive(Debug, Default)]
pub struct Inventory(BTreeMap<String, Host>);

impl Inventory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In the order of their names.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &Host> + Clone {
        self.0.values()
    }

    pub fn get(&self, name: &str) -> Option<&Host> {
        self.0.get(&name.to_ascii_lowercase())
    }

    /// Like [`get`](Self::get), for a name that a person has typed.
    pub fn find(&self, name: &str) -> Result<&Host, Problem> {
        self.get(name).ok_or_else(|| {
            let problem = Problem::new(format!("the inventory has no host `{name}`"));
            let short = name.split('.').next().unwrap_or_default();
            let problem = problem.suggest(name, self.hosts().map(|host| &*host.name));
            match self.get(short) {
                Some(host) => problem.hint(format!("did you mean `{}`?", host.name)),
                None => problem,
            }
        })
    }

    /// A host's `own` labels, and those of its entry that it lacks.
    pub fn complete(&self, own: &Labels) -> Labels {
        let listed = own.get(NAME).and_then(|name| self.get(name));
        let supplied = listed.into_iter().flat_map(|host| &host.labels);
        supplied.chain(own).map(|(label, value)| (label.clone(), value.clone())).collect()
    }

    pub fn names(&self) -> Names {
        let mut names = Names::new();
        for host in self.hosts() {
            host.addresses
                .iter()
                .for_each(|it| names.entry(*it).or_default().push(host.name.clone()));
        }
        names
    }

    pub(super) fn read(&mut self, entry: &Entry) -> Result<(), Problem> {
        let name = entry.key();
        if name.is_empty() || name.contains(|c: char| c.is_control() || " *?[{|,!^".contains(c)) {
            return Err(entry
                .problem(format!("`{name}` is not a host's name"))
                .hint("give each host an entry of its own, under its `name` label or hostname"));
        }
        if let Some(first) = self.get(name) {
            return Err(
                entry.problem(format!("duplicate host `{name}`; the first is at {}", first.place))
            );
        }
        let mut host = Host { name: name.into(), place: entry.place(), ..Host::default() };
        if !entry.value.is_null() {
            let fields = entry.value.fields(&["address", "labels"])?;
            host.addresses = fields.optional("address", |it| it.each(address))?.unwrap_or_default();
            host.labels =
                fields.filled("labels").map(input::labels).transpose()?.unwrap_or_default();
        }
        host.addresses.sort_unstable();
        host.addresses.dedup();
        if host
            .labels
            .insert(NAME.into(), name.into())
            .is_some_and(|it| !it.eq_ignore_ascii_case(name))
        {
            return Err(entry
                .problem(format!("the label `name` disagrees with the key `{name}`"))
                .hint("the key is the host's name; leave the label out"));
        }
        self.0.insert(entry.lowercase_key(), host);
        Ok(())
    }
}

fn address(node: &Node) -> Result<IpAddr, Problem> {
    let text = node.text()?;
    text.parse().map_err(|_| {
        node.problem(format!("`{text}` is not one IP address"))
            .hint("give the host's own addresses, with no prefix length; names are not looked up")
    })
}
