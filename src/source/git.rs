//! Runs the `git` program so that it never asks, never lingers and runs nothing from a repository.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use nix::unistd::geteuid;

use super::SourceError;
use super::account::{Account, belongs_to_root};
use crate::input::without_credentials;
use crate::process;

const SETTINGS: &[&str] = &[
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "core.askPass=",
    "gc.auto=0",
    "maintenance.auto=false",
];

const ENVIRONMENT: &[(&str, &str)] = &[
    ("LC_ALL", "C"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GCM_INTERACTIVE", "never"),
    ("SSH_ASKPASS_REQUIRE", "never"),
    ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh"),
    ("GIT_LITERAL_PATHSPECS", "1"),
    ("GIT_NO_LAZY_FETCH", "1"),
    // A replacement could put other files behind a signed commit.
    ("GIT_NO_REPLACE_OBJECTS", "1"),
];

/// The variables that git may inherit, since they describe its installation. Any other `GIT_*` is
/// about our caller's own repository.
const INHERITED: &[&str] = &[
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_CONFIG_SYSTEM",
    "GIT_EXEC_PATH",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
];

/// Git, aimed at one repository.
pub struct Git {
    folder: PathBuf,
    /// How git is told which repository is meant.
    variable: Option<(&'static str, PathBuf)>,
    /// Who git runs as, if not as us.
    account: Option<Account>,
    timeout: Duration,
}

impl Git {
    /// Whichever repository `folder` is in.
    pub fn around(folder: &Path, timeout: Duration) -> Self {
        Self { folder: folder.to_owned(), variable: None, account: None, timeout }
    }

    /// The checkout at `folder`, and never one further up. It must be ours or root's.
    pub fn checkout(folder: &Path, timeout: Duration) -> Self {
        if !geteuid().is_root() && belongs_to_root(folder) && belongs_to_root(&folder.join(".git"))
        {
            // Git does not ask who owns a repository that is named outright.
            let variable = Some(("GIT_DIR", ".git".into()));
            return Self { variable, ..Self::around(folder, timeout) };
        }
        let parent = folder.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
        let variable = parent.map(|parent| ("GIT_CEILING_DIRECTORIES", parent));
        Self { variable, ..Self::around(folder, timeout) }
    }

    /// A bare repository of our own, or of `account`.
    pub fn bare(folder: &Path, account: Option<Account>, timeout: Duration) -> Self {
        Self {
            variable: Some(("GIT_DIR", folder.to_owned())),
            account,
            ..Self::around(".".as_ref(), timeout)
        }
    }

    pub fn command(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = Command::new("git");
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text == "SSH_ASKPASS" || text.starts_with("GIT_") && !INHERITED.contains(&&*text) {
                command.env_remove(&name);
            }
        }
        if let Some(account) = self.account {
            account.adopt(&mut command);
        }
        command.envs(ENVIRONMENT.iter().copied()).envs(self.variable.clone());
        command.arg("-C").arg(&self.folder);
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).args(arguments);
        command
    }

    /// Runs `command`, which must succeed. `action` completes "cannot ..." if it does not.
    pub fn stdout(
        &self,
        action: &str,
        command: Command,
        input: Option<&[u8]>,
    ) -> Result<Vec<u8>, SourceError> {
        let output = self.output(action, command, input)?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        Err(SourceError::Git { action: action.into(), words: words(&output) })
    }

    /// The id of the commit that `revision` names.
    pub fn resolve(&self, revision: &str) -> Result<String, SourceError> {
        self.find(revision)?.ok_or_else(|| SourceError::Git {
            action: self.reading(revision),
            words: "there is no such commit".into(),
        })
    }

    /// The action of reading `revision`, worded to follow "cannot" in an error.
    pub fn reading(&self, revision: &str) -> String {
        format!("read `{revision}` in {}", self.folder.display())
    }

    /// The same as [`resolve`](Self::resolve), for a commit that may not be here.
    pub fn find(&self, revision: &str) -> Result<Option<String>, SourceError> {
        if revision.starts_with('-') {
            return Ok(None);
        }
        let commit = format!("{revision}^{{commit}}");
        let command = self.command(["rev-parse", "--verify", "--quiet", &commit]);
        let id = self.ask(&self.reading(revision), command)?;
        Ok(id.filter(|id| is_object_id(id)))
    }

    /// Runs a command that says "no" by exiting with 1.
    pub fn ask(&self, action: &str, command: Command) -> Result<Option<String>, SourceError> {
        let output = self.output(action, command, None)?;
        match output.status.code() {
            Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())),
            Some(1) => Ok(None),
            _ => Err(SourceError::Git { action: action.into(), words: words(&output) }),
        }
    }

    pub fn output(
        &self,
        action: &str,
        mut command: Command,
        input: Option<&[u8]>,
    ) -> Result<Output, SourceError> {
        process::run(&mut command, input, self.timeout).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => SourceError::TimedOut { action: action.into(), error },
            ErrorKind::NotFound => SourceError::NoGit(error),
            _ => SourceError::Git { action: action.into(), words: error.to_string() },
        })
    }
}

/// The arguments that set `key` for one run.
pub fn setting(key: &str, value: impl AsRef<OsStr>) -> [OsString; 2] {
    let mut pair = OsString::from(format!("{key}="));
    pair.push(value);
    ["-c".into(), pair]
}

pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What git said about a failure. Some of it comes from the server, so it is cut short and
/// cleared of credentials and control characters.
pub fn words(output: &Output) -> String {
    let text = without_credentials(&String::from_utf8_lossy(&output.stderr));
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty()).take(20);
    let lines: Vec<_> = lines.map(|line| line.replace(char::is_control, " ")).collect();
    if lines.is_empty() { format!("git ended with {}", output.status) } else { lines.join("\n  ") }
}
