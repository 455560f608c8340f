//! Ruling on the approval files in the course of a pass.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::approval::{Grant, Ruling};
use crate::plan::records::{Alert, AlertKind, Approved};
use crate::plan::{Approval, ApprovalFile, Id, Item, Warrant};
use crate::ruleset::Digest;
use crate::text::count;
use crate::traffic::Traffic;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApprovalReport {
    pub file: String,
    pub state: ApprovalState,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ApprovalState {
    Waiting,
    Spent,
    Expired,
    Rejected,
    NotForThisHost,
}

pub(super) struct Rulings<'a> {
    files: Vec<(&'a ApprovalFile, Ruling)>,
}

impl<'a> Rulings<'a> {
    /// There is one of `rulings` for each of `files`.
    pub fn new(files: &'a [ApprovalFile], rulings: Vec<Ruling>) -> Self {
        Self { files: files.iter().zip(rulings).collect() }
    }

    pub fn grant(&self) -> Grant {
        let mut all = Grant::default();
        self.granting().for_each(|(.., grant)| all.absorb(grant));
        all
    }

    /// Takes back every grant, and gives its file this `ruling` instead.
    pub fn overrule(&mut self, ruling: impl Fn(&Grant) -> Ruling) {
        for (.., given) in &mut self.files {
            if let Ruling::Grants(grant) = given {
                *given = ruling(grant);
            }
        }
    }

    pub fn confirm_within(&self) -> Option<Duration> {
        self.granting().filter_map(|(_, approval, _)| approval.confirm_within).min()
    }

    /// The traffic whose open connections are to be ended. On a host that catches up, an item can add
    /// up several steps, so each file cuts no more than its own step closes.
    pub fn cutting(&self, granted: &[Item]) -> Traffic {
        let cutting = self.granting().filter(|(_, approval, _)| approval.cut_connections);
        Traffic::union_of(cutting.map(|(.., grant)| {
            let own = granted.iter().filter(|item| grant.items().contains(&item.id));
            &Traffic::union_of(own.map(Item::may_close))
                & grant.reviewed.as_ref().unwrap_or(&Traffic::EVERYTHING)
        }))
    }

    pub fn spending(&self) -> Vec<(Digest, BTreeSet<Id>)> {
        self.granting().map(|(_, approval, grant)| (approval.content(), grant.spends())).collect()
    }

    pub fn for_audit(&self) -> Vec<Approved> {
        let approved = self.granting().map(|(file, approval, grant)| Approved {
            file: file.path.clone(),
            approver: match &file.warrant {
                Warrant::Signed(signers) => Some(signers.join(", ")),
                _ => approval.approver.clone(),
            },
            reason: approval.reason.clone(),
            items: grant.items().iter().copied().collect(),
        });
        approved.collect()
    }

    /// A grant that has not been overruled is reported as spent.
    pub fn reports(&self) -> Vec<ApprovalReport> {
        let reports = self.files.iter().map(|(ApprovalFile { path: file, .. }, ruling)| {
            let (state, reason) = match ruling {
                Ruling::Grants(grant) => (
                    ApprovalState::Spent,
                    format!("it was spent on {}", count(grant.items().len(), "item")),
                ),
                Ruling::Spent(reason) => (ApprovalState::Spent, reason.clone()),
                Ruling::Waiting(reason) => (ApprovalState::Waiting, reason.clone()),
                Ruling::Expired(reason) => (ApprovalState::Expired, reason.clone()),
                Ruling::Rejected(reason) => (ApprovalState::Rejected, reason.clone()),
                Ruling::NotForThisHost => {
                    (ApprovalState::NotForThisHost, "its `hosts` do not select this host".into())
                }
            };
            ApprovalReport { file: file.clone(), state, reason }
        });
        reports.collect()
    }

    pub fn alerts(&self) -> impl Iterator<Item = Alert> {
        self.files.iter().filter_map(|(ApprovalFile { path: file, .. }, ruling)| match ruling {
            Ruling::Rejected(reason) => Some(
                Alert::new(AlertKind::ApprovalRejected, format!("{file}: {reason}"))
                    .on(file)
                    .about(reason),
            ),
            _ => None,
        })
    }

    fn granting(&self) -> impl Iterator<Item = (&ApprovalFile, &Approval, &Grant)> {
        self.files.iter().filter_map(|(file, ruling)| match ruling {
            Ruling::Grants(grant) => Some((*file, file.content.as_ref().ok()?, grant)),
            _ => None,
        })
    }
}
