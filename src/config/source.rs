//! The `source` section.

use std::path::{Component, PathBuf};
use std::time::Duration;

use super::Base;
use crate::input::{Fields, Node, Problem, Warnings};

const KEYS: &[&str] = &[
    "url",
    "path",
    "branch",
    "directory",
    "interval",
    "timeout",
    "ssh_key",
    "known_hosts",
    "token_file",
    "ca_file",
    "allowed_signers",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceConfig {
    pub location: Location,
    /// `None` follows the repository's `HEAD`.
    pub branch: Option<String>,
    /// Where the YAML files are, inside the location.
    pub directory: PathBuf,
    pub interval: Duration,
    /// The limit for one run of git.
    pub timeout: Duration,
    pub ssh_key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub allowed_signers: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A repository that the agent fetches. It may hold a password, so it is never printed as is.
    Url(String),
    /// A folder that something else keeps current.
    Path(PathBuf),
}

impl SourceConfig {
    /// The defaults, for a source at `location`.
    pub fn at(location: Location) -> Self {
        Self {
            location,
            branch: None,
            directory: ".".into(),
            interval: Duration::from_secs(60),
            timeout: Duration::from_secs(30),
            ssh_key: None,
            known_hosts: None,
            token_file: None,
            ca_file: None,
            allowed_signers: None,
        }
    }

    pub(super) fn read(node: &Node, base: &Base, warnings: &mut Warnings) -> Result<Self, Problem> {
        if node.text().is_ok() {
            return Err(node
                .problem("`source` needs a `url` or a `path`")
                .hint("write `source: { url: ... }` or `source: { path: ... }`"));
        }
        let fields = node.fields(KEYS)?;
        let path = |key| fields.optional(key, |node| base.path(node));
        let location = match (fields.optional("url", |node| url(node, base))?, path("path")?) {
            (Some(url), None) => Location::Url(url),
            (None, Some(path)) => Location::Path(path),
            (None, None) => return Err(fields.problem("`source` needs a `url` or a `path`")),
            _ => return Err(fields.problem_at("path", "give either `url` or `path`, not both")),
        };
        warn_of_unused_keys(&fields, &location, warnings);
        let defaults = Self::at(location);
        Ok(Self {
            location: defaults.location,
            branch: fields.optional("branch", branch)?,
            directory: fields.optional("directory", directory)?.unwrap_or(defaults.directory),
            interval: fields.optional("interval", Node::duration)?.unwrap_or(defaults.interval),
            timeout: fields.optional("timeout", Node::duration)?.unwrap_or(defaults.timeout),
            ssh_key: path("ssh_key")?,
            known_hosts: path("known_hosts")?,
            token_file: path("token_file")?,
            ca_file: path("ca_file")?,
            allowed_signers: path("allowed_signers")?,
        })
    }
}

/// As git sees it: a URL or `host:path` has a colon before any slash.
pub(super) fn is_remote(url: &str) -> bool {
    url.split('/').next().is_some_and(|start| start.contains(':'))
}

fn url(node: &Node, base: &Base) -> Result<String, Problem> {
    match node.text()? {
        text if text.starts_with('-') || text.contains(char::is_control) => {
            Err(node.problem("this is not a git URL"))
        }
        text if is_remote(text) => Ok(text.to_owned()),
        _ => Ok(base.path(node)?.to_string_lossy().into_owned()),
    }
}

fn branch(node: &Node) -> Result<String, Problem> {
    let name = node.text()?;
    let special = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    if name.starts_with('-') || name.contains(special) || name.contains("..") || name.contains("@{")
    {
        return Err(node.problem(format!("`{name}` is not a branch name")));
    }
    Ok(name.to_owned())
}

fn directory(node: &Node) -> Result<PathBuf, Problem> {
    let path = PathBuf::from(node.text()?);
    if path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(path);
    }
    Err(node
        .problem("`directory` must be inside the source")
        .hint("give a relative path without `..`, or `.` for the top"))
}

fn warn_of_unused_keys(fields: &Fields, location: &Location, warnings: &mut Warnings) {
    let unused: &[&str] = match location {
        Location::Path(_) => &["ssh_key", "known_hosts", "token_file", "ca_file"],
        Location::Url(url) if url.starts_with("http") && url.contains("://") => {
            &["ssh_key", "known_hosts"]
        }
        Location::Url(_) => &["token_file", "ca_file"],
    };
    for entry in unused.iter().filter_map(|key| fields.entry(key)) {
        let message = format!("`{}` has no effect on this kind of source", entry.key());
        warnings.add(|| entry.problem(message));
    }
}
