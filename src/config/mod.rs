//! The host's own settings: where the source is, what is pinned, and whom to tell.

pub mod init;
mod paths;
mod read;
mod source;
mod sshd;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

pub use paths::Paths;
pub use source::{Location, SourceConfig};

use crate::input::{File, Node, Problem};
use crate::plan::Routing;
use crate::policy::{Pin, SetName};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub source: SourceConfig,
    /// The keys are lower-case, and `name` is always one of them.
    pub labels: BTreeMap<String, String>,
    /// Whether the config leaves `name` to be this machine's hostname.
    pub is_named_by_machine: bool,
    /// Whether additions apply without approval.
    pub additions: bool,
    /// Block-list sets whose members follow the source unattended.
    pub feeds: Vec<SetName>,
    pub alert_threshold: usize,
    pub approval_ttl: Duration,
    /// `None` if only local approval files count.
    pub signers: Option<Signers>,
    /// Sorted by name, and never empty.
    pub pins: Vec<Pin>,
    /// How many snapshots to keep: at least one.
    pub retain: usize,
    pub lock: bool,
    pub verify: Vec<Probe>,
    pub alerts: Alerts,
    pub metrics: Metrics,
    pub flows: Flows,
    pub paths: Paths,
    pub warnings: Vec<Problem>,
}

/// Who may sign the approval files in the source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signers {
    /// In ssh's allowed-signers format.
    pub file: PathBuf,
    /// How many different ones must: at least one.
    pub needed: usize,
}

/// A check that runs before and after each apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub name: String,
    pub target: Target,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `host:port`
    Tcp(String),
    Http(String),
    /// A program and its arguments. Never empty.
    Command(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Alerts {
    pub webhook: Option<String>,
    /// A program and its arguments. Never empty.
    pub command: Option<Vec<String>>,
    /// Of what the webhook is sent. The command always gets `Json`.
    pub format: AlertFormat,
    pub routing: Routing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AlertFormat {
    /// Each field under its own key.
    #[default]
    Json,
    Slack,
    Mattermost,
    Discord,
    GoogleChat,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metrics {
    pub listen: Option<SocketAddr>,
    pub textfile: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flows {
    pub record: bool,
    /// How long a flow, or a rule's last packet, counts as evidence: at least a day.
    pub keep: Duration,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Problem> {
        let name = path.to_string_lossy();
        let bytes = fs::read(path).map_err(|error| {
            let problem = Problem::in_file(&name, format!("cannot read the config: {error}"));
            match error.kind() {
                io::ErrorKind::NotFound => {
                    problem.hint("create it with `fwagent init --source URL`, or pass `--config`")
                }
                io::ErrorKind::PermissionDenied => problem.hint("run this as root"),
                _ => problem,
            }
        })?;
        read::config(&File::decode(&name, &bytes)?, &Base::of(path))
    }

    /// Relative paths in `text` are taken from the folder of `file_name`.
    pub fn parse(file_name: &str, text: &str) -> Result<Self, Problem> {
        read::config(&File::new(file_name, text), &Base::of(Path::new(file_name)))
    }
}

/// The config file's folder. Relative paths start there, so the working directory never matters.
struct Base(PathBuf);

impl Base {
    fn of(config: &Path) -> Self {
        let config = std::path::absolute(config).unwrap_or_else(|_| config.to_owned());
        Self(config.parent().unwrap_or(&config).to_owned())
    }

    fn path(&self, node: &Node) -> Result<PathBuf, Problem> {
        match node.text()? {
            text if text.starts_with('~') => {
                Err(node.problem("`~` is not expanded here").hint("write the whole path"))
            }
            text => Ok(self.0.join(text).components().collect()),
        }
    }
}
