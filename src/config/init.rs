//! Writes a first config.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::source::is_remote;
use super::{Paths, sshd};
use crate::render::yaml::{entry, one_or_list, quoted};

/// The ports on which sshd can be reached, sorted. If nothing says otherwise, that is 22.
///
/// `listeners` tells where the programs of some names listen.
pub fn ssh_ports(listeners: fn(&[&str]) -> Vec<SocketAddr>) -> Vec<u16> {
    sshd::ports(Path::new("/"), &listeners(sshd::PROGRAMS))
}

#[derive(Clone, Debug, Default)]
pub struct NewConfig {
    /// A git URL, or a folder.
    pub source: String,
    pub labels: Vec<(String, String)>,
    pub ssh_ports: Vec<u16>,
    /// Without one, only SSH is pinned.
    pub health_port: Option<u16>,
    /// The addresses that the pins hold for. None means everyone.
    pub pin_from: Vec<String>,
    pub paths: Option<Paths>,
}

impl NewConfig {
    /// Values are quoted but not judged: pass the result to [`super::Config::parse`] for that.
    pub fn to_yaml(&self) -> String {
        let ssh_ports = if self.ssh_ports.is_empty() { &[22] } else { &self.ssh_ports[..] };
        let mut lines = vec![
            "# This host's fwagent settings. The rules themselves are in the source.".to_owned(),
            "source:".into(),
            format!("  {}", self.location()),
        ];
        if !self.labels.is_empty() {
            lines.push("\nhost:\n  # A rule's `hosts` selects by these.\n  labels:".into());
            let label = |(key, value): &(String, String)| {
                format!("    {}", entry(&word(key), "\n    ", &word(value)))
            };
            lines.extend(self.labels.iter().map(label));
        }
        lines.push("\nreconcile:\n  # No source, approval or rollback closes these.".into());
        lines.push("  protect:".into());
        lines.push(self.pin("management-access", ssh_ports));
        lines.extend(self.health_port.map(|port| self.pin("health-check", &[port])));
        if let Some(Paths { state, approvals, run }) = &self.paths {
            lines.push("\npaths:".into());
            for (key, path) in [("state", state), ("approvals", approvals), ("run", run)] {
                lines.push(format!("  {key}: {}", absolute(path)));
            }
        }
        lines.join("\n") + "\n"
    }

    fn location(&self) -> String {
        let path = Path::new(&self.source);
        let bare = path.join("HEAD").is_file() && path.join("objects").is_dir();
        if path.is_dir() && !bare {
            format!("path: {}", absolute(path))
        } else if bare || !is_remote(&self.source) {
            format!("url: {}", absolute(path))
        } else {
            format!("url: {}", word(&self.source))
        }
    }

    fn pin(&self, name: &str, ports: &[u16]) -> String {
        let mut keys = format!("port: {}", one_or_list(ports.iter().map(u16::to_string)));
        if !self.pin_from.is_empty() {
            let addresses = self.pin_from.iter().flat_map(|list| list.split(','));
            keys += &format!(", from: {}", one_or_list(addresses.map(word)));
        }
        format!("    - name: {name}\n      match: {{ {keys}, direction: inbound }}")
    }
}

/// Links are not resolved, because one such as `/srv/current` is meant to be repointed.
fn absolute(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    word(&path.components().collect::<PathBuf>().to_string_lossy())
}

/// `text` as a YAML scalar, in quotes unless it is plainly harmless.
fn word(text: &str) -> String {
    let harmless = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        && !text.eq_ignore_ascii_case("null");
    if harmless { text.to_owned() } else { quoted(text) }
}
