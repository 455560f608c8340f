//! Merges the files of a tree into one [`Source`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::Errors;
use super::inventory::MAX_HOSTS;
use super::outline::{Extent, Outline, SetTerms, Terms};
use super::scopes::{self, Scopes};
use super::tree::{self, Allowance, Tree};
use super::{Scoped, Source, SourceError, defaults, nat, rule, signed};
use crate::input::{self, Entry, Fields, File, Node, Problem, Scope, read_service};
use crate::policy::hosts::Selector;
use crate::policy::{HostName, Place, Rule, Service};

const KEYS: &[&str] = &[
    "defaults",
    "sets",
    "services",
    "rules",
    "nat",
    "tests",
    "guards",
    "hosts",
    "inventory",
    "scopes",
];
const MAX_RULES: usize = 100_000;

/// Stops at the first error.
pub fn source(tree: &impl Tree) -> Result<Source, SourceError> {
    noting(tree, &mut Errors::none())
}

/// The same, but what is as it was at an `earlier` reading may be left out.
pub fn changes(tree: &impl Tree, earlier: Option<&Outline>) -> Result<Source, SourceError> {
    let Some(earlier) = earlier else { return source(tree) };
    if earlier.content.is_some() && tree.content(&earlier.inputs) == earlier.content {
        return Ok(Source {
            outline: earlier.clone(),
            extent: Extent::Nothing,
            ..Source::default()
        });
    }
    let skipped = earlier.unchanged(|file| tree.version(file));
    if skipped.rule_files.is_empty() {
        return source(tree);
    }
    let is_sure = |source: &Source| {
        source.outline.terms == earlier.terms && !source.outline.rule_files.is_empty()
    };
    without(tree, skipped, &mut Errors::none())
        .ok()
        .filter(is_sure)
        .map_or_else(|| source(tree), Ok)
}

/// Leaves out what has an error, for as long as `errors` takes more.
pub fn noting(tree: &impl Tree, errors: &mut Errors) -> Result<Source, SourceError> {
    without(tree, Outline::default(), errors)
}

/// Reads all but the rule files of `outline`.
fn without(
    tree: &impl Tree,
    mut outline: Outline,
    errors: &mut Errors,
) -> Result<Source, SourceError> {
    tree.read_ahead(|file| !outline.has(file))?;
    let (listing, mut allowance) = (tree::list(tree)?, Allowance::default());
    listing.files.iter().try_for_each(|path| allowance.admit(tree, path))?;
    if listing.files.is_empty() {
        let problem = Problem::in_file(&tree.describe(), "there are no *.yaml or *.yml files here");
        return Err(problem.hint("check the source's location, `branch` and `directory`").into());
    }
    outline.rule_files.retain(|name, _| listing.files.contains(Path::new(&**name)));
    let mut files = Vec::new();
    for path in listing.files.iter().filter(|path| !outline.has(path)) {
        files.extend(errors.note(File::decode(&path.to_string_lossy(), tree.read(path)?))?);
    }
    let mut roots = Vec::new();
    for file in &files {
        roots.extend(
            errors.note(input::documents(file, &mut outline.values))?.into_iter().flatten(),
        );
    }
    let mut documents = Vec::new();
    for root in &roots {
        documents.extend(errors.note(document(root))?);
    }
    errors.has_lost_names = errors.any();

    let mut reader = Reader {
        tree,
        allowance,
        errors,
        source: Source::default(),
        scope: Scope::default(),
        scopes: Scopes::default(),
        services: BTreeMap::new(),
        members: 0,
        names: BTreeSet::new(),
        has_inventory: false,
        skipped_rules: outline.rule_files.values().map(|file| file.rules).reduce(|a, b| a + b),
    };
    for file in files.iter().filter(|file| file.text().trim().is_empty()) {
        reader.scope.warnings.add(|| Problem::in_file(file.name(), "the file is empty"));
    }
    reader.fleet(&documents, &listing)?;
    let (mut source, terms) = reader.finish_with(&documents)?;

    let (skipped, selectors): (BTreeSet<_>, Vec<_>) = outline
        .rule_files
        .iter()
        .map(|(name, file)| (name.clone(), file.selectors.clone()))
        .unzip();
    if !outline.add(&source, rule_files(&documents, tree)) {
        outline.rule_files.clear();
    }
    source.selectors.extend(selectors.into_iter().flatten());
    let inputs = &listing.files | &source.lists;
    source.outline = Outline { content: tree.content(&inputs), inputs, terms, ..outline };
    source.extent = if skipped.is_empty() { Extent::Whole } else { Extent::Without(skipped) };
    drop(documents);
    drop(roots);
    Ok(Source { files, approvals: signed::read_all(tree), ..source })
}

/// The files in which each of `documents` has `rules`, and at most `hosts` besides, with their versions.
fn rule_files(documents: &[Fields], tree: &impl Tree) -> BTreeMap<Arc<str>, String> {
    let has_only_rules = |document: &Fields| {
        document.get("rules").is_some()
            && document.entries().iter().all(|entry| entry.is("rules") || entry.is("hosts"))
    };
    let by_file = documents.chunk_by(|a, b| a.place().file == b.place().file);
    let places = by_file.filter(|all| all.iter().all(has_only_rules)).map(|all| all[0].place());
    places.filter_map(|place| Some((place.file.clone(), tree.version(place.path())?))).collect()
}

pub(super) struct Reader<'a, T> {
    pub tree: &'a T,
    pub allowance: Allowance,
    pub errors: &'a mut Errors,
    pub source: Source,
    /// The names that the document in hand may use.
    pub scope: Scope,
    pub scopes: Scopes,
    services: BTreeMap<String, (Place, Vec<Service>)>,
    /// How many members the sets so far have in all.
    pub members: usize,
    pub names: BTreeSet<HostName>,
    pub has_inventory: bool,
    /// How many rules the files have that are not read, if there are such files.
    skipped_rules: Option<usize>,
}

impl<'a, T: Tree> Reader<'a, T> {
    /// Reads `scopes` and `inventory`, on which all else depends.
    fn fleet(
        &mut self,
        documents: &[Fields<'a>],
        listing: &tree::Listing,
    ) -> Result<(), SourceError> {
        for entry in self.definitions(documents, "scopes")? {
            let hosts = self.selector(&entry.value).map_err(SourceError::from);
            let added = hosts.and_then(|hosts| self.scopes.add(entry, hosts, self.tree));
            self.errors.note(added)?;
        }
        for missing in self.scopes.missing(listing.files.iter().map(PathBuf::as_path)) {
            self.errors.note(missing.map(|warning| self.scope.warnings.add(|| warning)))?;
        }
        for (link, target) in &listing.links {
            if let Some(folder) = self.scopes.wall_between(link, target) {
                let message = format!("this link leaves the scoped folder `{}`", folder.display());
                self.errors.add(Problem::in_file(&link.to_string_lossy(), message))?;
            }
        }
        let stated =
            documents.iter().flat_map(|it| ["scopes", "inventory"].map(|key| it.entry(key)));
        for entry in stated.flatten() {
            if let Some(folder) = self.scopes.folder_of(entry.place().path()) {
                let message = format!(
                    "the scoped folder `{}` cannot state `{}`",
                    folder.display(),
                    entry.key()
                );
                self.errors.add(entry.problem(message).hint("that would reach other hosts"))?;
            }
        }

        let hosts = self.definitions(documents, "inventory")?;
        if let Some(excess) = hosts.get(MAX_HOSTS) {
            return Err(excess
                .problem(format!("the inventory has more than {MAX_HOSTS} hosts"))
                .into());
        }
        self.has_inventory = !hosts.is_empty() || self.errors.any();
        for entry in hosts {
            self.errors.note(self.source.inventory.read(entry))?;
        }
        Ok(())
    }

    fn finish_with(mut self, documents: &[Fields<'a>]) -> Result<(Source, Terms), SourceError> {
        // Names come first, since a rule may use those of any file.
        let sets = self.definitions(documents, "sets")?;
        self.sets(&sets)?;
        for entry in self.definitions(documents, "services")? {
            let defined = self.service(entry);
            self.errors.has_lost_names |= self.errors.note(defined)?.is_none();
        }
        let mut folder = None;
        for document in documents {
            let place = document.place();
            let own = self.scopes.folder_of(place.path()).map(Path::to_owned);
            if folder.replace(own.clone()) != Some(own) {
                self.scope.services = self.services_for(place.path());
            }
            self.document(document)?;
        }
        let has_rules =
            self.skipped_rules.is_some() || documents.iter().any(|it| it.get("rules").is_some());
        if !self.errors.any() && !has_rules {
            let problem = Problem::in_file(&self.tree.describe(), "no file has a `rules` key");
            return Err(problem.hint("to have no rules on purpose, write `rules: []`").into());
        }
        self.source.rules.sort_by(|a, b| a.item.key().cmp(&b.item.key()));
        let (services, terms) = (self.services_for(Path::new("")), self.terms());
        Ok((Source { warnings: self.scope.warnings.finish(), services, ..self.source }, terms))
    }

    fn terms(&self) -> Terms {
        let sets = self.source.sets.iter().map(|(name, set)| SetTerms {
            name: name.clone(),
            file: set.place.file.clone(),
            nested: set.nested.clone(),
            names: set.names.keys().cloned().collect(),
            has_addresses: set.has_addresses,
        });
        let services = self.services.iter();
        let services =
            services.map(|(name, (place, all))| (name.clone(), place.file.clone(), all.clone()));
        Terms { sets: sets.collect(), services: services.collect(), scopes: self.scopes.all() }
    }

    fn document(&mut self, document: &Fields) -> Result<(), SourceError> {
        let stated = document.optional("hosts", |node| self.selector(node));
        let Some(stated) = self.errors.note(stated)? else { return Ok(()) };
        let hosts = self.scopes.hosts_of(document.place().path()).and(&stated.unwrap_or_default());
        for item in self.errors.note(defaults::read(document))?.into_iter().flatten() {
            self.source.defaults.push(Scoped { hosts: hosts.clone(), item });
        }

        let rules = self.errors.note(rules(document))?.unwrap_or_default();
        let list = |key| document.filled(key).map_or(Ok(&[][..]), Node::list);
        let entries = list("nat")?;
        let room = MAX_RULES - self.source.rules.len() - self.skipped_rules.unwrap_or(0);
        if let Some(excess) = rules.iter().chain(entries).nth(room) {
            return Err(excess
                .problem(format!("the source has more than {MAX_RULES} rules"))
                .into());
        }
        for node in rules {
            let rule =
                rule::rule(node, &mut self.scope).and_then(|it| self.scoped(node, it, &hosts));
            self.source.rules.extend(self.errors.note(rule)?);
        }
        for node in entries {
            let entry =
                nat::entry(node, &mut self.scope).and_then(|it| self.scoped(node, it, &hosts));
            self.source.rules.extend(self.errors.note(entry)?);
        }
        for node in list("guards")? {
            let guard =
                rule::guard(node, &mut self.scope).and_then(|it| self.scoped(node, it, &hosts));
            self.source.guards.extend(self.errors.note(guard)?);
        }
        for node in list("tests")? {
            self.source.tests.extend(self.errors.note(rule::expectation(node, &mut self.scope))?);
        }
        Ok(())
    }

    /// A rule or a guard, for those of its file's `hosts` that its own key selects.
    fn scoped(
        &mut self,
        node: &Node,
        (rule, fields): (Rule, Fields),
        hosts: &Selector,
    ) -> Result<Scoped<Arc<Rule>>, Problem> {
        for name in rule.sets() {
            let owner = self.source.sets.get(name).map(|set| set.place.path());
            if let Some(folder) =
                owner.and_then(|it| self.scopes.wall_between(it, rule.place.path()))
            {
                return Err(node.locate(scopes::trespass(&format!("set `{name}`"), folder)));
            }
        }
        let own = fields.optional("hosts", |node| self.selector(node))?.unwrap_or_default();
        Ok(Scoped { hosts: hosts.and(&own), item: rule.into() })
    }

    /// Reads a selector, and keeps it for `check`.
    pub fn selector(&mut self, node: &Node) -> Result<Selector, Problem> {
        let selector = input::selector(node)?;
        self.source.selectors.push((node.place(), selector.clone()));
        Ok(selector)
    }

    fn service(&mut self, entry: &Entry) -> Result<(), Problem> {
        if let Some((first, _)) = self.services.get(&entry.lowercase_key()) {
            return Err(defined_twice("service", entry, first));
        }
        self.services.insert(entry.lowercase_key(), (entry.place(), read_service(&entry.value)?));
        Ok(())
    }

    /// A scoped folder's services stay its own, or it could redefine `ssh` for everyone.
    fn services_for(&self, file: &Path) -> BTreeMap<String, Vec<Service>> {
        let known = self.services.iter();
        let visible =
            known.filter(|(_, (place, _))| self.scopes.wall_between(place.path(), file).is_none());
        visible.map(|(name, (_, services))| (name.clone(), services.clone())).collect()
    }

    /// The entries under `key` in all documents.
    fn definitions(
        &mut self,
        documents: &[Fields<'a>],
        key: &str,
    ) -> Result<Vec<&'a Entry<'a>>, SourceError> {
        let mut entries = Vec::new();
        for node in documents.iter().filter_map(|document| document.filled(key)) {
            entries.extend(self.errors.note(node.entries())?.unwrap_or_default());
        }
        Ok(entries)
    }
}

fn document<'a>(root: &'a Node<'a>) -> Result<Fields<'a>, Problem> {
    root.fields(KEYS).map_err(|problem| {
        let mut entries = root.entries().unwrap_or_default().iter();
        match entries.any(|entry| entry.is("plan") || entry.is("items")) {
            true => problem.hint(format!(
                "this looks like an approval file: it goes in a host's approvals folder or, signed, in `{}/`",
                signed::FOLDER
            )),
            false => problem,
        }
    })
}

fn rules<'a>(document: &Fields<'a>) -> Result<&'a [Node<'a>], Problem> {
    match document.get("rules") {
        None => Ok(&[]),
        Some(node) if node.is_list() => node.list(),
        // This is what a file looks like when it was cut short, or a template gave nothing.
        Some(node) if node.is_null() => Err(node
            .problem("`rules` has no value")
            .hint("to have no rules on purpose, write `rules: []`")),
        Some(node) => {
            Err(node.problem("`rules` must be a list").hint("start each rule with `- name:`"))
        }
    }
}

pub(super) fn defined_twice(what: &str, entry: &Entry, first: &Place) -> Problem {
    entry
        .problem(format!("duplicate {what} `{}`; the first is at {first}", entry.key()))
        .hint(format!("a {what} is shared by all files and all hosts"))
}
