//! What G13 is about: pasting an offered command, and all that a command can leave behind.

use std::fs;

use serde_json::Value;

use super::host::{APPROVALS, Host, STATE};
use super::run::{Run, write, write_script};
use super::sandbox::LAB;

/// The rules, and whatever makes them change later.
#[derive(Debug, PartialEq)]
pub struct Lasting {
    rules: Vec<String>,
    is_held: bool,
    has_deadline: bool,
    approvals: Vec<String>,
}

impl Host {
    /// Has a shell run the command in the line of `text` that has `label`, exactly as it is printed.
    #[track_caller]
    pub fn paste(&self, text: &str, label: &str) -> Run {
        let line = text.lines().find(|line| line.contains(label));
        let line = line.unwrap_or_else(|| panic!("{label:?} is missing from:\n{text}"));
        let command = &line[line.rfind("fwagent ").expect("the line offers no command")..];
        eprintln!("# pasting {command}");
        write_script("bin/fwagent", &format!("exec {LAB}/fwagent \"$@\""));
        write("pasted", command);
        self.run("sh pasted").shown()
    }

    pub fn lasting(&self) -> Lasting {
        let state = fs::read(format!("{STATE}/state.json")).unwrap_or_default();
        let state: Value = serde_json::from_slice(&state).unwrap_or_default();
        let holds = [STATE, "/run/fwagent"].map(|folder| fs::exists(format!("{folder}/hold.json")));
        Lasting {
            rules: self.contents(),
            is_held: holds.into_iter().any(Result::unwrap),
            has_deadline: state["probation"]["confirm_by"].is_string(),
            approvals: self.approval_files(),
        }
    }

    /// The names in the approvals folder, without the drafts that fwagent does not read.
    pub fn approval_files(&self) -> Vec<String> {
        let files = fs::read_dir(APPROVALS).unwrap().map(|file| file.unwrap().file_name());
        let mut approvals: Vec<_> = files.map(|name| name.into_string().unwrap()).collect();
        approvals.retain(|name| !name.starts_with('.'));
        approvals.sort();
        approvals
    }

    /// Runs a command and, if it says that nothing was changed, checks that.
    #[track_caller]
    pub fn truthfully(&self, command: impl FnOnce() -> Run) -> Run {
        let (before, run) = (self.lasting(), command());
        if run.stderr.contains("Nothing was changed") {
            assert_eq!(self.lasting(), before, "G13: it said that nothing was changed");
        }
        run
    }
}
