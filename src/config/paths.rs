//! Where the agent keeps its files.

use std::fs;
use std::path::{Path, PathBuf};

use super::Base;
use crate::input::{Fields, File, Node, Problem};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paths {
    pub state: PathBuf,
    pub approvals: PathBuf,
    pub run: PathBuf,
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            state: "/var/lib/fwagent".into(),
            approvals: "/etc/fwagent/approvals".into(),
            run: "/run/fwagent".into(),
        }
    }
}

impl Paths {
    pub(super) fn read(config: &Fields, base: &Base) -> Result<Self, Problem> {
        let fields = config.section("paths", &["state", "approvals", "run"])?;
        let path = |key| fields.optional(key, |node| base.path(node));
        let defaults = Self::default();
        Ok(Self {
            state: path("state")?.unwrap_or(defaults.state),
            approvals: path("approvals")?.unwrap_or(defaults.approvals),
            run: path("run")?.unwrap_or(defaults.run),
        })
    }

    /// Whatever a missing or broken config still says about paths, and the defaults for the rest.
    /// A rollback must find its snapshots however badly the file was edited.
    pub fn salvage(config: &Path) -> Self {
        let (file, _) = File::decode_lossy("", &fs::read(config).unwrap_or_default());
        let (mut paths, base) = (Self::default(), Base::of(config));

        // Each reading overrides the one before: single lines, the section, the whole file.
        let section = section_lines(file.text());
        for line in &section {
            let line = line.trim().trim_end_matches(',');
            let pair = line.split_once('{').map_or(line, |(_, inside)| inside);
            paths.take_from(&format!("paths: {{ {}\n }}", pair.trim_end_matches('}')), &base);
            paths.take_from(&format!("paths:\n {line}"), &base);
        }
        paths.take_from(&section.join("\n"), &base);
        paths.take_from(file.text(), &base);
        paths
    }

    fn take_from(&mut self, text: &str, base: &Base) {
        let file = File::new("", text);
        for root in file.documents().unwrap_or_default() {
            let Some(section) = child(&root, "paths") else { continue };
            let Self { state, approvals, run } = self;
            for (key, path) in [("state", state), ("approvals", approvals), ("run", run)] {
                if let Some(stated) = child(section, key).and_then(|node| base.path(node).ok()) {
                    *path = stated;
                }
            }
        }
    }
}

fn child<'a>(map: &'a Node<'a>, key: &str) -> Option<&'a Node<'a>> {
    map.entries().ok()?.iter().find(|entry| entry.is(key)).map(|entry| &entry.value)
}

/// The line that starts with `paths`, and the indented lines below it.
fn section_lines(text: &str) -> Vec<&str> {
    let opens = |line: &&str| {
        let key = line.split(':').next().unwrap_or_default();
        key.trim().trim_matches(['"', '\'']).eq_ignore_ascii_case("paths")
    };
    let continues = |line: &&str| !line.starts_with(|c: char| c.is_alphabetic() || c == '"');
    let mut lines = text.lines().skip_while(|line| !opens(line));
    lines.next().into_iter().chain(lines.take_while(continues)).collect()
}
