//! What can be asked of the agent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::plan::Id;
use crate::policy::{Action, Match, SetName};

/// Something to do to the host. The daemon does it if there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Plan,
    Status,
    Sync {
        provision: bool,
        require_commit: Option<String>,
    },
    /// A pass without a fetch, to act on an approval of what was just shown.
    Apply {
        /// The approval file that the caller wrote.
        file: Option<String>,
    },
    Rollback {
        to: Option<String>,
        exact: bool,
        dry_run: bool,
    },
    Confirm,
    Hold {
        reason: Option<String>,
    },
    Resume {
        dry_run: bool,
    },
    Restore,
    Disable,
    /// `allow` or `block`, with the keys and values of a match, and perhaps [`Self::DURATION_FLAG`].
    Emergency {
        action: Action,
        flags: Vec<(String, String)>,
        reason: Option<String>,
    },
    /// Takes out these rules of `allow` and `block`.
    Revoke {
        items: Vec<Id>,
        reason: Option<String>,
    },
    /// Keeps or undoes the last apply, given how its probes did. Only the agent itself asks this.
    #[serde(skip)]
    Verify(ProbeResults),
}

/// How each probe did, by its name. An error says why it failed.
pub type ProbeResults = BTreeMap<String, Result<(), String>>;

/// A request, and where it comes from.
pub struct Invocation<'a> {
    pub request: &'a Request,
    /// Who the log says has asked.
    pub by: &'a str,
    pub command_line: CommandLine,
    pub parse_match: ParseMatch,
}

/// Parses the flags of `allow` and `block`. They may name sets, and only the tables tell which sets
/// there are.
type ParseMatch = fn(&[(String, String)], &[SetName]) -> Result<Match, String>;

/// The options that make a command act on this same host, wherever it is pasted.
#[derive(Default)]
pub struct CommandLine(pub String);

impl CommandLine {
    pub fn of(&self, arguments: &str) -> String {
        format!("fwagent {arguments}{}", self.0)
    }
}

/// How much of the source a request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    LastFetched,
    Fetch,
}

impl Request {
    /// Nobody reads the report of the daemon's own passes.
    pub fn has_a_reader(&self) -> bool {
        !matches!(self, Self::Apply { file: None })
    }

    /// `--for` travels among the flags, so that a daemon which is too old to know it refuses the rule.
    pub const DURATION_FLAG: &str = "for";

    pub fn needs(&self) -> Needs {
        match self {
            Self::Plan | Self::Sync { .. } | Self::Resume { .. } => Needs::Fetch,
            Self::Status | Self::Apply { .. } => Needs::LastFetched,
            _ => Needs::Nothing,
        }
    }

    /// Whether it only looks, and is to change nothing.
    pub fn is_dry(&self) -> bool {
        matches!(
            self,
            Self::Plan
                | Self::Status
                | Self::Rollback { dry_run: true, .. }
                | Self::Resume { dry_run: true }
        )
    }
}
