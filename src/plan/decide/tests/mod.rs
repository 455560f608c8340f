//! `decide` on its own, with a host that exists only in memory.

mod approvals;
mod crashes;
mod deadlines;
mod differences;
mod failures;
mod fleets;
mod histories;
mod holds;
mod machine;

use std::sync::Arc;

use super::*;
use crate::plan::{Approval, History, Id, Kind, Target};
use crate::policy::{self, Action::*, Addresses, Defaults, Endpoint, Match, Pin, Policy, Service};
use crate::traffic::{Direction, Protocol, Span};
use machine::{Machine, Ran};

const SYNC: Request = Request::Sync { provision: false, require_commit: None };
const ROLLBACK: Request = Request::Rollback { to: None, exact: false, dry_run: false };
const RESUME: Request = Request::Resume { dry_run: false };
const HOLD: Request = Request::Hold { reason: None };

/// Inbound TCP to these ports, or all inbound traffic if there are none.
fn tcp(ports: &[u16]) -> Match {
    let spans = Span::merged(ports.iter().map(|port| Span::one(*port)).collect());
    let service = Service { ports: spans, ..Service::of(Protocol::TCP) };
    let services = Vec::from_iter((!ports.is_empty()).then_some(service));
    Match { directions: vec![Direction::Inbound], services, ..Match::default() }
}

fn from_set(set: &str, matches: Match) -> Match {
    let sets = vec![set.parse().unwrap()];
    Match { from: Some(Endpoint { sets, ..Endpoint::default() }), ..matches }
}

fn rule(name: &str, action: policy::Action, matches: Match) -> policy::Rule {
    policy::Rule::new(name.parse().unwrap(), action, matches)
}

fn allow(name: &str, ports: &[u16]) -> policy::Rule {
    rule(name, Allow, tcp(ports))
}

fn pin(name: &str, port: u16) -> Pin {
    Pin { name: name.parse().unwrap(), matches: tcp(&[port]) }
}

/// A source whose inbound default is closed.
fn source(rules: impl IntoIterator<Item = policy::Rule>) -> Policy {
    let mut rules: Vec<_> = rules.into_iter().map(Arc::new).collect();
    rules.sort_by_key(|rule| rule.name.to_string());
    Policy { defaults: Defaults::default(), sets: Default::default(), rules, keeps: [].into() }
}

/// The members are the last bytes of addresses in 198.51.100.0/24.
fn with_set(mut policy: Policy, name: &str, members: &[u8]) -> Policy {
    let v4 = members.iter().map(|last| Span::one(u32::from_be_bytes([198, 51, 100, *last])));
    policy
        .sets
        .insert(name.parse().unwrap(), Addresses { v4: v4.collect(), v6: Vec::new() }.into());
    policy
}

/// A host that is in step with `policy`.
fn following(policy: Policy) -> Machine {
    let mut host = Machine::new();
    host.publish(policy);
    assert_eq!(host.run(&Request::Sync { provision: true, require_commit: None }).kinds(), []);
    host
}

/// A host that allows ports 80 and 5432, where the removal of 5432 waits.
fn about_to_close_the_database() -> Machine {
    let mut host = following(source([allow("db", &[5432]), allow("web", &[80])]));
    host.publish(source([allow("web", &[80])]));
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Remove]);
    host
}

impl Machine {
    /// An approval of all that waits, with a content of its own.
    fn approval(&mut self) -> Approval {
        let items = self.run(&Request::Status).staged.into_iter().map(|(id, _)| id);
        let nonce = Some(format!("{} at {}", self.approvals.len(), self.now));
        Approval { nonce, ..Approval::of(Target::Items(items.collect())) }
    }

    fn approve_all(&mut self) {
        let approval = self.approval();
        self.approvals.push(approval);
    }
}

impl Ran {
    fn kinds(&self) -> Vec<Kind> {
        self.staged.iter().map(|(_, kind)| *kind).collect()
    }

    fn ids(&self) -> Vec<Id> {
        self.staged.iter().map(|(id, _)| *id).collect()
    }

    fn rulings(&self) -> Vec<ApprovalState> {
        self.summary.approvals.iter().map(|file| file.state).collect()
    }
}
