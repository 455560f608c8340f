//! Sources in real folders and real repositories.

mod changes;
mod files;
mod fleets;
mod language;
mod lists;
mod origin;
mod servers;
mod shallow;
mod tags;

use std::fmt::Debug;
use std::fs;
use std::process::Command;

use tempfile::{TempDir, tempdir};

use super::*;
use crate::config::{Location, SourceConfig};
use crate::policy::Defaults;
use crate::traffic::Direction;

/// A folder, which becomes a repository with its first commit.
struct Project(TempDir);

impl Project {
    fn with(files: &[(&str, &str)]) -> Self {
        let project = Self(tempdir().unwrap());
        files.iter().for_each(|(name, text)| project.write(name, text));
        project
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path().join(name)).unwrap();
    }

    fn git(&self, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(self.path());
        git.args(["-c", "user.name=Test", "-c", "user.email=test@example.org"]);
        let output = git.args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn commit(&self) -> String {
        if !self.path().join(".git").exists() {
            self.git(&["init", "--initial-branch=trunk"]);
        }
        self.git(&["add", "--all"]);
        self.git(&["commit", "--allow-empty", "--message=change"]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// Commits a source whose one rule is called `name`.
    fn publish(&self, name: &str) -> String {
        self.write("rules.yaml", &one_rule(name));
        self.commit()
    }

    /// Makes an SSH key here, and gives its path.
    fn key(&self, name: &str) -> String {
        let path = self.path().join(name).display().to_string();
        let arguments = ["-q", "-t", "ed25519", "-N", "", "-f", &path];
        assert!(Command::new("ssh-keygen").args(arguments).status().unwrap().success());
        path
    }

    fn as_url(&self) -> SourceConfig {
        SourceConfig::at(Location::Url(self.path().display().to_string()))
    }

    fn as_path(&self) -> SourceConfig {
        SourceConfig::at(Location::Path(self.path().to_owned()))
    }
}

fn one_rule(name: &str) -> String {
    format!("rules: [{{ name: {name}, match: {{ port: 80 }} }}]\n")
}

fn names<'a>(rules: impl IntoIterator<Item = &'a Arc<Rule>>) -> String {
    Vec::from_iter(rules.into_iter().map(|rule| rule.name.as_str())).join(" ")
}

fn loaded(origin: &Origin) -> String {
    names(origin.load().unwrap().source.rules())
}

fn pulled(origin: &Origin) -> String {
    origin.fetch().unwrap();
    loaded(origin)
}

fn has_reached(origin: &Origin, commit: &str) -> bool {
    reaches(origin, commit).unwrap()
}

fn reaches(origin: &Origin, commit: &str) -> Result<bool, SourceError> {
    origin.descends_from(&origin.head().unwrap().unwrap(), commit)
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T, impl ToString>, words: &str) {
    let shown = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(shown.contains(words), "expected `{words}` in:\n{shown}");
}
