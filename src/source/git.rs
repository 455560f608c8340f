//! Runs the `git` program so that it never asks, never lingers and runs nothing from a repository.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;
use std::{env, fs};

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

/// These describe the installation. Every other `GIT_*` belongs to whoever called us.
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
            action: format!("read `{revision}` in {}", self.folder.display()),
            words: "there is no such commit".into(),
        })
    }

    /// Whether `ancestor` is `commit` or comes before it. A commit that is not here does neither.
    pub fn descends_from(&self, commit: &str, ancestor: &str) -> Result<bool, SourceError> {
        let Some(ancestor) = self.find(ancestor)? else { return Ok(false) };
        let command = self.command(["merge-base", "--is-ancestor", &ancestor, commit]);
        Ok(self.ask("compare two commits", command)?.is_some())
    }

    /// The id of the commit that `revision` names, and whether it is `old` or descends from it.
    pub fn resolve_after(&self, revision: &str, old: &str) -> Result<(String, bool), SourceError> {
        // For `a...b`, one run prints b, a, and each of their merge bases behind a `^`.
        let command = self.command(["rev-parse", &format!("{old}...{revision}^{{commit}}"), "--"]);
        let action = format!("read `{revision}` in {}", self.folder.display());
        let printed = String::from_utf8_lossy(&self.stdout(&action, command, None)?).into_owned();
        let Some(new) = printed.lines().next().filter(|id| is_commit_id(id)) else {
            return Err(SourceError::Git { action, words: "there is no such commit".into() });
        };
        Ok((new.into(), printed.lines().any(|line| line.strip_prefix('^') == Some(old))))
    }

    /// Passes only an SSH signature by a key in `signers`.
    pub fn verify(&self, commit: &str, signers: &Path) -> Result<(), SourceError> {
        fs::File::open(signers).map_err(SourceError::io("read `allowed_signers` at", signers))?;
        let mut command = self.command(setting("gpg.ssh.allowedSignersFile", signers));
        // Otherwise any key in root's GnuPG keyring would do as well.
        command.args(["-c", "gpg.openpgp.program=false", "-c", "gpg.x509.program=false"]);
        command.args(["-c", "gpg.ssh.program=ssh-keygen", "-c", "gpg.minTrustLevel=fully"]);
        command.args(["verify-commit", commit]);
        let output = self.output("verify a signature", command, None)?;
        if output.status.success() {
            return Ok(());
        }
        let words = if output.stderr.is_empty() {
            "it has no SSH signature".into()
        } else {
            words(&output)
        };
        Err(SourceError::Unsigned { commit: commit.into(), signers: signers.into(), words })
    }

    fn find(&self, revision: &str) -> Result<Option<String>, SourceError> {
        if revision.starts_with('-') {
            return Ok(None);
        }
        let commit = format!("{revision}^{{commit}}");
        let command = self.command(["rev-parse", "--verify", "--quiet", &commit]);
        let id = self.ask(&format!("read `{revision}` in {}", self.folder.display()), command)?;
        Ok(id.filter(|id| is_commit_id(id)))
    }

    /// Runs a command that says "no" by exiting with 1.
    fn ask(&self, action: &str, command: Command) -> Result<Option<String>, SourceError> {
        let output = self.output(action, command, None)?;
        match output.status.code() {
            Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())),
            Some(1) => Ok(None),
            _ => Err(SourceError::Git { action: action.into(), words: words(&output) }),
        }
    }

    fn output(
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

pub fn is_commit_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What git said about a failure. Some of it comes from the server, so it is tamed.
fn words(output: &Output) -> String {
    let text = without_credentials(&String::from_utf8_lossy(&output.stderr));
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty()).take(20);
    let lines: Vec<_> = lines.map(|line| line.replace(char::is_control, " ")).collect();
    if lines.is_empty() { format!("git ended with {}", output.status) } else { lines.join("\n  ") }
}
