//! Talks to a git server. Secrets reach git through its environment, never through arguments.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::SourceError;
use super::git::{Git, is_object_id, setting};
use super::local;
use super::reference::Reference;
use crate::config::SourceConfig;
use crate::input::{Problem, without_credentials};

const CREDENTIAL_HELPER: &str = r#"!f() { test "$1" = get || return 0; printf 'username=%s\npassword=%s\n' "$FWAGENT_GIT_USER" "$FWAGENT_GIT_PASSWORD"; }; f"#;

pub struct Remote<'a> {
    /// May hold a password.
    url: &'a str,
    config: &'a SourceConfig,
    pub reference: Reference,
    /// A folder of ours, for [`local::serve`].
    home: PathBuf,
}

struct Login {
    user: String,
    password: String,
}

impl<'a> Remote<'a> {
    pub fn new(url: &'a str, config: &'a SourceConfig, home: PathBuf) -> Self {
        Self { url, config, reference: Reference::new(config.branch.as_deref()), home }
    }

    pub fn public_url(&self) -> String {
        without_credentials(self.url)
    }

    /// Fetches the reference into `clone`, even if history was rewritten, and gives the id that the
    /// server announced. Git can exit with 0 and not have stored that, so the caller must check.
    pub fn fetch(&self, git: &Git, clone: &Path) -> Result<String, SourceError> {
        // Keeping every download as a pack leaves few files to look after.
        let mut arguments = vec!["-c", "fetch.unpackLimit=1", "fetch", "--quiet", "--no-tags"];
        arguments.extend(["--update-head-ok", "--no-prune", "--no-recurse-submodules"]);
        // A shallow clone takes all the history that the server has, which may be more by now.
        let is_shallow = clone.join("shallow").exists();
        arguments.push(if is_shallow { "--unshallow" } else { "--update-shallow" });
        let refspec = format!("+{}:{}", self.reference.name(), self.reference.in_clone());

        let record = clone.join("FETCH_HEAD");
        let _ = fs::remove_file(&record);
        match self.contact(git, "fetch", &arguments, &refspec) {
            Ok(()) => self.announced(&fs::read(record).unwrap_or_default()),
            Err(SourceError::Git { words, .. }) if words.contains("couldn't find remote ref") => {
                Err(self.failure(self.reference.with_hint(words)))
            }
            Err(error) => Err(error),
        }
    }

    pub fn failure(&self, words: String) -> SourceError {
        SourceError::Git { action: format!("fetch {}", self.public_url()), words }
    }

    /// Reads `<id>\t\t<kind> '<short name>' of <url>`, the line that git writes to `FETCH_HEAD`.
    fn announced(&self, record: &[u8]) -> Result<String, SourceError> {
        let (record, name) = (String::from_utf8_lossy(record), self.reference.name());
        let Some((id, note)) = record.split_once('\t').filter(|(id, _)| is_object_id(id)) else {
            return Err(self.failure(format!("git ended well, but did not fetch `{name}`")));
        };
        // If the server lacks `refs/heads/main`, git settles for a tag with that as its short name.
        let stand_ins = ["branch '", "tag '", "remote-tracking branch '", "'refs/"];
        if stand_ins.iter().any(|kind| note.contains(&format!("\t{kind}{name}' of "))) {
            return Err(self.failure(format!("the server has no `{name}`, only a look-alike")));
        }
        Ok(id.into())
    }

    /// Asks the server for its branches, and keeps nothing.
    pub fn ping(&self, git: &Git) -> Result<(), SourceError> {
        self.contact(git, "reach", &["ls-remote", "--quiet"], self.reference.name())
    }

    fn contact(
        &self,
        git: &Git,
        verb: &str,
        arguments: &[&str],
        name: &str,
    ) -> Result<(), SourceError> {
        let mut command = git.command(["-c", "http.lowSpeedLimit=1"]);
        // If the agent is killed, nobody is left to enforce the time-out but git and ssh.
        let timeout = self.config.timeout.as_secs() + 5;
        command.args(setting("http.lowSpeedTime", timeout.to_string()));
        command.env("GIT_SSH_COMMAND", self.ssh_command(timeout)?);
        if let Some(file) = &self.config.ca_file {
            command.env("GIT_SSL_CAINFO", readable("read `ca_file` at", file)?);
        }
        let login = self.login()?;
        if let Some(login) = &login {
            self.offer(login, &mut command);
        }
        let url = self.public_url();
        command.args(arguments);
        let on_this_host = Path::new(url.strip_prefix("file://").unwrap_or(&url));
        if on_this_host.is_absolute() {
            local::serve(on_this_host, &self.home, &mut command);
        }
        command.args(["--", &url, name]);
        match (git.stdout(&format!("{verb} {url}"), command, None), login) {
            (Err(SourceError::Git { action, words }), Some(login)) => {
                Err(SourceError::Git { action, words: login.hidden_in(&words) })
            }
            (result, _) => result.map(drop),
        }
    }

    /// Gives the login to this server only, wherever it redirects to, and lets no helper store it.
    fn offer(&self, login: &Login, command: &mut Command) {
        let server =
            Vec::from_iter(self.public_url().split('/').take(3).map(str::to_owned)).join("/");
        command.args(setting("credential.helper", ""));
        command.args(setting(&format!("credential.{server}.helper"), CREDENTIAL_HELPER));
        command.env("FWAGENT_GIT_USER", &login.user).env("FWAGENT_GIT_PASSWORD", &login.password);
    }

    fn login(&self) -> Result<Option<Login>, SourceError> {
        let Some(("http" | "https", rest)) = self.url.split_once("://") else { return Ok(None) };
        let public = self.public_url();
        let host_and_path = public.split_once("://").map_or("", |(_, rest)| rest);
        let in_url = rest.strip_suffix(host_and_path).and_then(|login| login.strip_suffix('@'));
        let in_url = in_url.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            Login { user: percent_decoded(user), password: percent_decoded(password) }
        });
        let Some(file) = &self.config.token_file else { return Ok(in_url) };

        let text =
            fs::read_to_string(file).map_err(SourceError::io("read `token_file` at", file))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        if token.is_empty() || token.contains(char::is_control) {
            let message = "`token_file` must hold one line: a token, or `user:token`";
            return Err(Problem::in_file(&file.to_string_lossy(), message).into());
        }
        let (user, password) = match &in_url {
            Some(login) => (login.user.as_str(), token),
            None => token.split_once(':').unwrap_or(("oauth2", token)),
        };
        Ok(Some(Login { user: user.into(), password: password.into() }))
    }

    fn ssh_command(&self, timeout: u64) -> Result<String, SourceError> {
        let mut line = format!(
            "ssh -o BatchMode=yes -o ConnectTimeout={timeout} -o ServerAliveInterval={timeout} \
             -o ControlPath=none"
        );
        if let Some(file) = &self.config.ssh_key {
            line += " -o IdentitiesOnly=yes";
            line += &ssh_path_option("IdentityFile", readable("read `ssh_key` at", file)?);
        }
        if let Some(file) = &self.config.known_hosts {
            line += " -o StrictHostKeyChecking=yes -o GlobalKnownHostsFile=/dev/null";
            line +=
                &ssh_path_option("UserKnownHostsFile", readable("read `known_hosts` at", file)?);
        }
        Ok(line)
    }
}

impl Login {
    /// With no password, the user name is the token.
    fn hidden_in(&self, text: &str) -> String {
        match [&self.password, &self.user].into_iter().find(|secret| !secret.is_empty()) {
            Some(secret) => text.replace(secret, "***"),
            None => text.to_owned(),
        }
    }
}

/// Git and ssh only warn about a file that they cannot open, and then fail for another reason.
fn readable<'a>(action: &'static str, file: &'a Path) -> Result<&'a Path, SourceError> {
    fs::File::open(file).map(|_| file).map_err(SourceError::io(action, file))
}

/// Quoted twice: for ssh, which splits at spaces and expands `%`, and for the shell that runs it.
fn ssh_path_option(option: &str, path: &Path) -> String {
    let for_ssh =
        path.to_string_lossy().replace('\\', r"\\").replace('"', r#"\""#).replace('%', "%%");
    format!(r#" -o '{option}="{}"'"#, for_ssh.replace('\'', r"'\''"))
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.split_at_checked(2).map(|(digits, rest)| (hex::decode(digits), rest)) {
            Some((Ok(byte), rest)) => bytes.extend(byte.into_iter().chain(rest.bytes())),
            _ => bytes.extend(format!("%{piece}").bytes()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ssh_gets_an_awkward_path_whole() {
        let path = r#"/a b/it's "100%" $HOME"#;
        let option = ssh_path_option("UserKnownHostsFile", Path::new(path));
        // `-G` prints the settings and connects to nothing.
        let line = format!("ssh -G -F /dev/null {option} example.invalid");
        let output = Command::new("sh").args(["-c", &line]).output().unwrap();
        let settings = String::from_utf8_lossy(&output.stdout);
        assert!(settings.contains(&format!("userknownhostsfile {path}\n")), "{output:?}");
    }
}
