//! What can be asked of the agent.

use serde::{Deserialize, Serialize};

use crate::plan::Id;
use crate::policy::Action;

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
    /// `allow` or `block`, with the keys and values of a match.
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
}

/// How much of the source a request needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    LastFetched,
    Fetch,
}

impl Request {
    pub fn needs(&self) -> Needs {
        match self {
            Self::Plan | Self::Sync { .. } | Self::Resume { .. } => Needs::Fetch,
            Self::Status | Self::Apply { .. } => Needs::LastFetched,
            _ => Needs::Nothing,
        }
    }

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
