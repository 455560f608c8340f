//! A change that can be made over and over, and what must hold however it was disturbed.

use std::fs;

use serde_json::Value;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    FirstSync,
    Addition,
    ApprovalFile,
    ApproveCommand,
    /// Of an approved removal.
    Rollback,
}

pub struct Change<'a> {
    host: &'a Host,
    kind: Kind,
    pub command: String,
    pub old: Vec<String>,
    new: Vec<String>,
    /// What an undisturbed run leaves on record.
    records: Records,
}

#[derive(Debug, PartialEq)]
struct Records {
    logged_changes: usize,
    snapshots: usize,
}

impl<'a> Change<'a> {
    /// Makes the change once, undisturbed, to learn where it leads.
    pub fn rehearse(host: &'a Host, kind: Kind) -> Self {
        let command = match kind {
            Kind::FirstSync => {
                fs::create_dir(STATE).unwrap();
                host.commit(with_admin());
                "sync".into()
            }
            Kind::Addition => {
                leave_things_waiting(host);
                host.commit(with_admin().set("staff", &[CLIENT, OFFICE]).allow("api", "port: 82"));
                "sync".into()
            }
            Kind::ApprovalFile => {
                approve_by_file(host, &leave_things_waiting(host));
                "sync".into()
            }
            Kind::ApproveCommand => format!("approve --item {}", leave_things_waiting(host)),
            Kind::Rollback => {
                approve_by_file(host, &leave_things_waiting(host));
                host.sync();
                "rollback".into()
            }
        };
        run(&format!("cp -a {STATE} saved-state"));
        run(&format!("cp -a {APPROVALS} saved-approvals"));
        let old = host.contents();
        host.fwagent(&command);
        let new = host.contents();
        assert_ne!(old, new);
        Self { host, kind, command, old, new, records: Records::of(host) }
    }

    /// Puts the host back to just before the change.
    pub fn rewind(&self) {
        run(&format!("find {STATE} {APPROVALS} -mindepth 1 -delete"));
        run(&format!("cp -a saved-state/. {STATE}"));
        run(&format!("cp -a saved-approvals/. {APPROVALS}"));
        self.reboot();
    }

    pub fn reboot(&self) {
        self.host.reboot();
        self.host.fwagent("restore").exits(0);
    }

    /// Fails unless the kernel holds exactly the old rules or exactly the new.
    #[track_caller]
    pub fn has_landed(&self) -> bool {
        let has_landed = self.host.contents() != self.old;
        if has_landed {
            self.host.assert_contents(&self.new);
        }
        has_landed
    }

    /// Makes the change once for each of its steps, with `fault` before that step and `check` after
    /// the run. Only a soak takes the steps that no other process could see.
    pub fn at_each_step(&self, fault: impl Fn() -> Then + Sync, check: impl Fn(Run, bool)) {
        let mut landings = Vec::new();
        for chosen in 0.. {
            self.rewind();
            let mut steps = Vec::new();
            let run = self.host.fwagent_stepwise(&self.command, |step| {
                if step == Step::Draft && soak_size().is_none() {
                    return Then::Continue;
                }
                steps.push(step);
                if steps.len() == chosen + 1 { fault() } else { Then::Continue }
            });
            let Some(step) = steps.get(chosen) else {
                let kinds = [Step::Write, Step::Name, Step::Transaction, Step::Exit];
                assert!(kinds.iter().all(|kind| steps.contains(kind)), "only saw {steps:?}");
                break;
            };
            eprintln!("# the fault came before step {chosen}: {step:?}");
            landings.push(self.has_landed());
            check(run, landings[chosen]);
        }
        figure(&format!("{} steps; {}", landings.len(), tally(&landings)));
    }

    /// The next pass finishes the change. Only a command that left no trace is typed again.
    pub fn assert_recovers(&self) {
        let host = self.host;
        let is_typed_again = match self.kind {
            Kind::Rollback => !self.has_landed(),
            Kind::ApproveCommand => !has_an_approval_file(),
            _ => false,
        };
        let mut report = host.sync();
        if is_typed_again {
            host.assert_contents(&self.old);
            host.fwagent(&self.command).exits(0);
            report = host.sync();
        }
        host.assert_contents(&self.new);
        assert_eq!(report.held, self.kind == Kind::Rollback);
        report.waits(match self.kind {
            Kind::FirstSync => &["restrict"],
            Kind::Rollback => &["drift", "remove"],
            _ => &["drift"],
        });
    }

    pub fn assert_recorded_once(&self) {
        assert_eq!(Records::of(self.host), self.records);
        assert_eq!(run(&format!("find {STATE} -name .fwagent-* -o -name pending.*")), "");
    }

    pub fn assert_rolls_back(&self) {
        if !matches!(self.kind, Kind::FirstSync | Kind::Rollback) {
            self.host.fwagent("rollback").exits(0);
            self.host.assert_contents(&self.old);
        }
    }

    /// Once the removal is rolled back, its approval does not make it again.
    pub fn assert_approval_is_spent(&self) {
        if !matches!(self.kind, Kind::FirstSync | Kind::Addition) {
            let report: Report = self.host.fwagent("resume --json").exits(0).json();
            assert!(!report.changed, "{report:#?}");
            assert_eq!(report.waits(&["drift", "remove"]).approval(".yaml").state, "spent");
        }
    }
}

impl Records {
    fn of(host: &Host) -> Self {
        let count = |command, key| {
            let list: Vec<Value> = host.fwagent(command).exits(0).json();
            list.iter().filter(|entry| entry[key] == "apply" || entry[key] == "rollback").count()
        };
        Self {
            logged_changes: count("log --json", "event"),
            snapshots: count("snapshots --json", "occasion"),
        }
    }
}

fn has_an_approval_file() -> bool {
    let mut files = fs::read_dir(APPROVALS).unwrap().map(|file| file.unwrap().path());
    files.any(|file| file.extension().is_some_and(|extension| extension == "yaml"))
}

pub fn tally(landings: &[bool]) -> String {
    let new = landings.iter().filter(|landed| **landed).count();
    format!("{} left the old rules, {new} the new", landings.len() - new)
}
