//! The `sets` key: what each set is made of, and the members that it has on one host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::inventory::Inventory;
use super::list::Format;
use super::read::Reader;
use super::tree::{self, Kind, Tree};
use super::{SourceError, scopes};
use crate::input::{Entry, Fields, File, Members, NameSet, Node, Problem};
use crate::policy::hosts::{Labels, Selector, Values, values};
use crate::policy::{Addresses, HostName, Place, SetName, USUAL_KEEP};
use crate::traffic::{Family, Span};

/// In all sets together. Those of a nested set count again in each set that holds it.
pub(super) const MAX_MEMBERS: usize = 2_000_000;
const MAX_NESTING: usize = 32;
/// Each takes two sets in the kernel, and two lookups a minute.
const MAX_NAMES: usize = 2000;
/// The keys of each kind of entry that is a map.
const ENTRY_KEYS: [&[&str]; 3] =
    [&["file", "field", "column"], &["hosts", "same"], &["dns", "keep"]];

#[derive(Debug, Default)]
pub struct Set {
    pub place: Place,
    /// The hosts that know of it: all, unless its folder is scoped.
    pub hosts: Selector,
    /// The sets that it holds, at any depth.
    pub nested: BTreeSet<SetName>,
    /// Its host names, each with its `keep`.
    pub names: BTreeMap<HostName, Duration>,
    /// Whether any of its entries is no host name.
    pub has_addresses: bool,
    /// The members that it has on every host.
    fixed: Arc<Addresses>,
    peers: Vec<Arc<Peers>>,
    /// All members, by the values of the labels that they depend on. Like hosts share one list.
    by_values: Mutex<BTreeMap<Values, Arc<Addresses>>>,
}

/// The addresses of some hosts, by their values of the labels that must be the `same`.
#[derive(Debug)]
struct Peers {
    same: Vec<String>,
    addresses: BTreeMap<Values, Addresses>,
}

/// A set whose nested sets have not been taken in yet.
pub(super) struct Draft<'a> {
    set: Set,
    inner: Vec<(SetName, &'a Node<'a>)>,
}

impl Set {
    /// The labels of a host on which its members there depend.
    pub fn depends_on(&self) -> impl Iterator<Item = &String> {
        self.peers.iter().flat_map(|peers| &peers.same)
    }

    pub fn members_on(&self, labels: &Labels) -> Arc<Addresses> {
        if self.peers.is_empty() {
            return self.fixed.clone();
        }
        let mut known = self.by_values.lock().unwrap_or_else(PoisonError::into_inner);
        let members = known.entry(values(self.depends_on(), labels)).or_insert_with(|| {
            let peers =
                self.peers.iter().filter_map(|it| it.addresses.get(&values(&it.same, labels)));
            Arc::new(peers.chain([&*self.fixed]).flat_map(Addresses::members).collect())
        });
        members.clone()
    }
}

impl Peers {
    /// A host that lacks one of the labels has no peers, and is nobody's.
    fn new(inventory: &Inventory, hosts: &Selector, same: Vec<String>) -> Self {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for host in inventory.hosts().filter(|host| hosts.selects(&host.labels)) {
            let addresses = host.addresses.iter().map(|address| Family::split(*address));
            let addresses = addresses.map(|(family, number)| (family, Span::one(number)));
            members.entry(values(&same, &host.labels)).or_default().extend(addresses);
        }
        members.retain(|values, _| values.iter().all(Option::is_some));
        let addresses =
            members.into_iter().map(|(values, all)| (values, all.into_iter().collect()));
        Self { same, addresses: addresses.collect() }
    }
}

impl<'a, T: Tree> Reader<'a, T> {
    /// Reads all `definitions`. A set with an error stays defined, so that its users have none.
    pub(super) fn sets(&mut self, definitions: &[&'a Entry<'a>]) -> Result<(), SourceError> {
        let mut drafts = BTreeMap::<SetName, Draft>::new();
        for entry in definitions {
            let key = entry.key();
            let name =
                key.parse().map_err(|why| entry.problem(format!("`{key}` is not valid: {why}")));
            let Some(name) = self.errors.note::<SetName>(name)? else { continue };
            if let Some(first) = drafts.get(&name) {
                self.errors.add(super::read::defined_twice("set", entry, &first.set.place))?;
                continue;
            }
            let hosts = self.scopes.hosts_of(entry.place().path());
            let set = Set { place: entry.place(), hosts, ..Set::default() };
            let mut draft = Draft { set, inner: Vec::new() };
            let filled = self.fill(&mut draft, entry);
            self.note_unless_too_large(filled)?;
            self.scope.sets.insert(name.clone());
            drafts.insert(name, draft);
        }
        while let Some((name, draft)) = drafts.pop_first() {
            let finished = self.finish(name, draft, &mut drafts, &mut Vec::new());
            self.note_unless_too_large(finished.map_err(Into::into))?;
        }
        Ok(())
    }

    fn note_unless_too_large(
        &mut self,
        result: Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        if self.members > MAX_MEMBERS { result } else { self.errors.note(result).map(drop) }
    }

    fn fill(&mut self, draft: &mut Draft<'a>, entry: &'a Entry<'a>) -> Result<(), SourceError> {
        let items = entry.value.list().map_err(|_| {
            let problem = entry.problem(format!("set `{}` has no value", entry.key()));
            problem.hint("an empty set is written `[]`")
        })?;
        let mut members = Members::default();
        for item in items {
            if item.is_map() {
                self.mapped_members(item, &mut members, &mut draft.set)?;
            } else if let Ok(name) = item.text()?.parse() {
                draft.inner.push((name, item));
            } else {
                count_members(&mut self.members, 1).map_err(|problem| item.locate(problem))?;
                members.read(item, &mut self.scope.warnings)?;
                draft.set.has_addresses = true;
            }
        }
        draft.set.fixed = Arc::new(members.finish());
        Ok(())
    }

    /// Reads `{ file: ... }`, `{ hosts: ... }` or `{ dns: ... }`.
    fn mapped_members(
        &mut self,
        item: &Node,
        members: &mut Members,
        set: &mut Set,
    ) -> Result<(), SourceError> {
        let fields = item.fields(&ENTRY_KEYS.concat())?;
        let stated =
            |keys: &&[&'static str]| keys.iter().find(|it| fields.get(it).is_some()).copied();
        match Vec::from_iter(ENTRY_KEYS.iter().filter_map(stated))[..] {
            [one, other, ..] => {
                let problem =
                    item.problem(format!("`{one}` and `{other}` are two entries of a set"));
                Err(problem.hint(format!("write `[{{ {one}: ... }}, {{ {other}: ... }}]`")).into())
            }
            ["dns" | "keep"] => Ok(self.host_names(&fields, set)?),
            ["hosts" | "same"] => {
                set.has_addresses = true;
                Ok(self.host_members(item, &fields, members, set)?)
            }
            _ => {
                set.has_addresses = true;
                let file = self.list_file(fields.required("file", Ok)?)?;
                let (total, warnings) = (&mut self.members, &mut self.scope.warnings);
                let count = || count_members(total, 1);
                Ok(Format::stated(&fields)?.read(&file, members, warnings, count)?)
            }
        }
    }

    fn host_names(&mut self, fields: &Fields, set: &mut Set) -> Result<(), Problem> {
        let keep = fields.optional("keep", Node::duration)?.unwrap_or(USUAL_KEEP);
        let names = fields.required("dns", |node| node.each(Node::parse::<HostName>))?;
        self.names.extend(names.iter().cloned());
        if self.names.len() > MAX_NAMES {
            return Err(fields.problem(format!("the sets have more than {MAX_NAMES} host names")));
        }
        keep_longest(&mut set.names, names.into_iter().map(|name| (name, keep)));
        Ok(())
    }

    fn host_members(
        &mut self,
        item: &Node,
        fields: &Fields,
        members: &mut Members,
        set: &mut Set,
    ) -> Result<(), Problem> {
        if !self.has_inventory {
            return Err(item.problem("a set of hosts needs an `inventory`, for their addresses"));
        }
        let hosts = fields.optional("hosts", |node| self.selector(node))?.unwrap_or_default();
        let label = |node: &Node| Ok(node.text()?.to_ascii_lowercase());
        let same = fields.optional("same", |node| node.each(label))?.unwrap_or_default();

        let inventory = &self.source.inventory;
        let selected = inventory.hosts().filter(|host| hosts.selects(&host.labels));
        if let Some(host) = selected.clone().find(|host| host.addresses.is_empty()) {
            let message =
                format!("host `{}` has no `address`, so this set leaves it out", host.name);
            self.scope.warnings.add(|| item.problem(message));
        }
        let count = selected.map(|host| host.addresses.len()).sum();
        let peers = Peers::new(inventory, &hosts, same);
        count_members(&mut self.members, count).map_err(|problem| item.locate(problem))?;
        if peers.same.is_empty() {
            members.extend(peers.addresses.values().flat_map(Addresses::members));
        } else {
            set.peers.push(Arc::new(peers));
        }
        Ok(())
    }

    /// Takes its nested sets into `draft`, finishing those first. `outer` are the sets that wait for it.
    fn finish(
        &mut self,
        name: SetName,
        Draft { mut set, inner }: Draft<'a>,
        drafts: &mut BTreeMap<SetName, Draft<'a>>,
        outer: &mut Vec<SetName>,
    ) -> Result<(), Problem> {
        outer.push(name.clone());
        let taken = inner.into_iter().try_for_each(|(inner, node)| {
            if outer.contains(&inner) {
                let through = Vec::from_iter(outer.iter().map(|name| format!("`{name}`")));
                let message =
                    format!("set `{inner}` holds itself, through {}", through.join(" and "));
                return Err(node.problem(message));
            }
            if outer.len() > MAX_NESTING {
                return Err(node.problem(format!("sets are nested more than {MAX_NESTING} deep")));
            }
            if let Some(draft) = drafts.remove(&inner) {
                self.finish(inner.clone(), draft, drafts, outer)?;
            }
            self.nest(&mut set, inner, node)
        });
        outer.pop();
        if !set.nested.is_empty() {
            let inner = set.nested.iter().filter_map(|name| self.source.sets.get(name));
            let lists = inner.map(|inner| &inner.fixed).chain([&set.fixed]);
            set.fixed = Arc::new(lists.flat_map(|list| list.members()).collect());
        }
        if !set.names.is_empty() {
            let (names, has_addresses) = (set.names.keys().cloned().collect(), set.has_addresses);
            self.scope.name_sets.insert(name.clone(), NameSet { names, has_addresses });
        }
        self.source.sets.insert(name, set);
        taken
    }

    fn nest(&mut self, set: &mut Set, name: SetName, node: &Node) -> Result<(), Problem> {
        let Some(inner) = self.source.sets.get(&name) else {
            let unknown = self.scope.unknown_set(node, &name.to_string());
            return Err(match self.source.inventory.get(&name.to_string()) {
                Some(_) => {
                    unknown.hint(format!("for that host, write `{{ hosts: {{ name: {name} }} }}`"))
                }
                None => unknown,
            });
        };
        if let Some(folder) = self.scopes.wall_between(inner.place.path(), set.place.path()) {
            return Err(node.locate(scopes::trespass(&format!("set `{name}`"), folder)));
        }
        let is_new = |peers: &&Arc<Peers>| set.peers.iter().all(|it| !Arc::ptr_eq(it, peers));
        set.peers.extend(Vec::from_iter(inner.peers.iter().filter(is_new).cloned()));
        set.has_addresses |= inner.has_addresses;
        keep_longest(&mut set.names, inner.names.clone());
        let (count, deeper) =
            (inner.fixed.members().count() + inner.names.len(), inner.nested.clone());
        count_members(&mut self.members, count + deeper.len())
            .map_err(|problem| node.locate(problem))?;
        set.nested.extend(deeper.into_iter().chain([name]));
        Ok(())
    }

    fn list_file(&mut self, node: &Node) -> Result<File, SourceError> {
        let name = node.text()?;
        let refuse = |why: &str| {
            node.problem(format!("list file `{name}` {why}"))
                .hint("the path starts at the source's `directory`, and stays inside it")
        };
        let path = match tree::resolve(self.tree, Path::new(name))? {
            Ok((path, Kind::File)) => path,
            Ok(_) => return Err(refuse("is not a file").into()),
            Err(dead_end) => return Err(refuse(dead_end.reason()).into()),
        };
        // A link in a scoped folder is that folder's too, wherever it leads.
        for owner in [&path, Path::new(name)] {
            if let Some(folder) = self.scopes.wall_between(owner, node.place().path()) {
                let trespass = scopes::trespass(&format!("list file `{name}`"), folder);
                return Err(node.locate(trespass).into());
            }
        }
        self.allowance.admit(self.tree, &path)?;
        let file = File::decode(name, self.tree.read(&path)?)?;
        self.source.lists.insert(path);
        Ok(file)
    }
}

/// A name that is stated twice has the longer `keep`.
pub(super) fn keep_longest(
    keeps: &mut BTreeMap<HostName, Duration>,
    more: impl IntoIterator<Item = (HostName, Duration)>,
) {
    for (name, keep) in more {
        keeps.entry(name).and_modify(|known| *known = keep.max(*known)).or_insert(keep);
    }
}

fn count_members(total: &mut usize, more: usize) -> Result<(), Problem> {
    *total += more;
    if *total > MAX_MEMBERS {
        return Err(Problem::new(format!("the sets have more than {MAX_MEMBERS} members")));
    }
    Ok(())
}
