//! Commands, their results, and files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde::de::DeserializeOwned;

/// A finished command.
pub struct Run {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command that needs no network and must succeed.
#[track_caller]
pub fn run(line: &str) -> String {
    Run::of(spawn(&mut command(line))).exits(0).stdout
}

/// Splits `line` at white space; there is no quoting.
pub(super) fn command(line: &str) -> Command {
    eprintln!("$ {line}");
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(super) fn spawn(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}; `make test` installs the tools", command.get_program())
    })
}

impl Run {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Puts a run of fwagent in the test's output, and fails if it panicked.
    pub(super) fn shown(self) -> Self {
        eprintln!("{:.4000}[exit {:?}]", self.output(), self.code);
        assert!(!self.stderr.contains("panicked at"), "fwagent panicked");
        self
    }

    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "wrong exit code, after:\n{}", self.output());
        self
    }

    /// The text is on stdout or stderr, in upper or lower case.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let found = self.output().to_lowercase().contains(&text.to_lowercase());
        assert!(found, "{text:?} is missing from:\n{}", self.output());
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        let found = self.output().to_lowercase().contains(&text.to_lowercase());
        assert!(!found, "{text:?} should not be in:\n{}", self.output());
        self
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in this JSON:\n{}", self.output()))
    }
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Makes missing folders, and renames into place so that a daemon never sees half a file.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let draft = path.with_file_name(".draft");
    fs::write(&draft, content).unwrap();
    fs::rename(draft, path).unwrap();
}

pub fn write_script(path: &str, body: &str) {
    write(path, format!("#!/bin/sh\n{body}\n"));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}
