//! The table of modules in docs/architecture.md is true of the code.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// What code that does no I/O, and decides the same each time, cannot mention.
#[rustfmt::skip]
const IMPURE: [&str; 16] = [
    "fs::", "io::", "env::", "process::", "thread::", "nix::", "tracing::", "::now(", "Instant",
    "SystemTime", "Stream", "Socket", "println!", "fastrand::u", "fastrand::f", "Rng::new",
];

struct Layer {
    row: usize,
    is_pure: bool,
}

fn layers() -> BTreeMap<String, Layer> {
    let manual = fs::read_to_string("docs/architecture.md").unwrap();
    let table = manual.lines().skip_while(|line| !line.starts_with("| Modules |")).skip(2);
    let mut layers = BTreeMap::new();
    for (row, line) in table.take_while(|line| line.starts_with('|')).enumerate() {
        let modules = line.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        let is_pure = line.ends_with("| none |");
        layers.extend(modules.map(|module| (module.to_owned(), Layer { row, is_pure })));
    }
    layers
}

/// The code of each file at or below `path`, without its tests and comments.
fn code(path: &Path) -> Vec<(String, String)> {
    if path.file_stem().unwrap() == "tests" {
        return Vec::new();
    }
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| code(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
    vec![(path.display().to_string(), lines.collect::<Vec<_>>().join("\n"))]
}

fn module_of(file: &str) -> &str {
    file.split(['/', '.']).nth(1).unwrap()
}

/// The files of every module. The crate's roots and the entry points for fuzzing stand outside.
fn modules() -> Vec<(String, String)> {
    let mut files = code(Path::new("src"));
    files.retain(|(file, _)| !["lib", "main", "fuzzing"].contains(&module_of(file)));
    files
}

/// The modules that the paths in `code` start with, whether from `crate` or by enough `super`s.
fn used<'a>(file: &str, code: &'a str) -> BTreeSet<&'a str> {
    let depth = file.split('/').count() - 1 - usize::from(file.ends_with("/mod.rs"));
    let to_root = "super::".repeat(depth);
    let paths = code.split("crate::").skip(1).chain(code.split(&to_root).skip(1));
    let starts = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![path],
    });
    starts.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next()).collect()
}

#[test]
fn the_manual_lists_every_module() {
    let files = modules();
    let present: BTreeSet<_> = files.iter().map(|(file, _)| module_of(file).to_owned()).collect();
    assert_eq!(present, layers().into_keys().collect());
}

#[test]
fn a_module_uses_only_those_in_rows_above_it() {
    let (layers, mut uses) = (layers(), 0);
    for (file, code) in modules() {
        let own = module_of(&file);
        for other in used(&file, &code).into_iter().filter(|it| *it != own) {
            let Some(layer) = layers.get(other) else { continue };
            assert!(layer.row < layers[own].row, "{file} uses `{other}`");
            uses += 1;
        }
    }
    assert!(uses > 100);
}

#[test]
fn pure_modules_and_the_scheduler_do_no_io() {
    let (layers, mut files) = (layers(), modules());
    files.retain(|(file, _)| layers[module_of(file)].is_pure || file.contains("/scheduler/"));
    assert!(files.iter().any(|(file, _)| file.ends_with("scheduler/mod.rs")));
    for (file, code) in files {
        assert_eq!(IMPURE.iter().find(|word| code.contains(**word)), None, "in {file}");
    }
}

#[test]
fn every_way_to_name_another_module_is_seen() {
    let code = "use crate::{cli, store::Lock}; crate::agent::run(); super::super::kernel::open();";
    assert_eq!(Vec::from_iter(used("src/plan/a.rs", code)), ["agent", "cli", "kernel", "store"]);
}
