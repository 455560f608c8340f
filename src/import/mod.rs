//! Turns another firewall, or the hand-added rules in ours, into a source file.
//!
//! Each reader gives a [`Firewall`]. That is walked, translated and written as YAML; the YAML is then
//! read back, compiled and compared with the original. So a fault in the translation shows as a
//! listed difference, and never as a silent one.

pub mod adopt;
mod check;
mod document;
mod facts;
pub mod files;
mod finding;
mod firewall;
mod fit;
mod gaps;
mod invalid;
mod iptables;
mod json;
mod kernel;
pub mod live;
mod managed;
mod names;
mod nat;
mod notes;
mod readback;
mod rule;
mod screen;
mod script;
mod translate;
mod view;
mod walk;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::input::{File, Problem};
use crate::render::yaml;
use check::{Comparison, Compiled};
use document::Document;
use facts::Scopes;
use finding::{Finding, Findings};
use firewall::Firewall;
use iptables::ufw;
pub use managed::Manager;
#[cfg(any(fuzzing, test))]
pub use readback::FAILURE as READBACK_FAILURE;
use walk::Ways;

/// The most rules that are compared. The members of a set do not count.
const MOST_RULES: usize = 20_000;

const FORMS: &str = "give the output of iptables-save, ip6tables-save or `nft -j list ruleset`, \
    a script for `nft -f`, or ufw's folder";

#[derive(Serialize)]
pub struct Import {
    /// The source file, with the differences and the notes as comments.
    pub source: String,
    /// With the entries of `nat`.
    pub rules: usize,
    /// Whatever gives a new connection another verdict or other NAT, or is not carried over.
    pub differences: Vec<Finding>,
    /// What else a person should know.
    pub notes: Vec<String>,
    /// The connections that the baseline lets work, where the original dropped their replies.
    pub replies: Vec<Finding>,
}

/// Reads files for `iptables-restore`, ufw's files and `nft -j list ruleset` as one firewall.
pub fn read(files: &[File]) -> Result<Firewall, Problem> {
    let (of_ufw, others): (Vec<_>, Vec<_>) = files.iter().partition(|file| ufw::is_its_file(file));
    let mut firewall = ufw::read(&of_ufw)?;
    let mut has_listing = false;
    for file in others {
        let is_json = file.text().trim_start().starts_with('{');
        firewall.add(if is_json { json::read(file)? } else { iptables::read(file, None)? });
        has_listing |= is_json;
    }
    match files.first() {
        Some(file) if !has_listing && firewall.tables.is_empty() && firewall.unread.is_empty() => {
            Err(Problem::in_file(file.name(), "there is no ruleset here").hint(FORMS))
        }
        _ => Ok(firewall),
    }
}

fn too_many_rules() -> Problem {
    Problem::new(format!("there are more than {MOST_RULES} rules")).hint(
        "leave out what other programs manage, with --without, and keep long lists in list files",
    )
}

impl Import {
    /// Leaves out what the programs in `without` manage.
    pub fn new(mut firewall: Firewall, without: &[Manager]) -> Result<Self, Problem> {
        without.iter().for_each(|manager| manager.leave_out(&mut firewall));
        if let Some(rule) = firewall.rules().nth(MOST_RULES) {
            let Problem { message, hint, .. } = too_many_rules();
            return Err(Problem { hint, ..rule.origin.problem(message) });
        }
        let screen = screen::split_off(&mut firewall);
        let (ways, scopes) = (Ways::new(&firewall), Scopes::new(&firewall));
        let screen = screen.as_ref().map(|screen| (Ways::new(screen), Scopes::new(screen)));
        let mut document = Document::new(&ways, &scopes)?;
        if let Some((ways, scopes)) = &screen {
            document.put_first(ways, &scopes.forward)?;
        }
        let body = document.to_string();
        let [denies, policy] = document.parts_of(readback::policy(&body, &BTreeMap::new())?);

        let mut findings = Findings::default();
        if let Some((ways, scopes)) = &screen {
            let after = Compiled::new(&denies, ways.firewall);
            let mut comparison = Comparison { ways, after: &after, findings: &mut findings };
            comparison.verdicts(&scopes.forward, &scopes.published)?;
            comparison.rejects_ahead(&denies, &policy, &scopes.forward);
        }
        let after = Compiled::new(&policy, &firewall);
        let mut comparison = Comparison { ways: &ways, after: &after, findings: &mut findings };
        let mut replies = Findings::default();
        for scope in scopes.dialled() {
            comparison.verdicts(scope, &scopes.published)?;
            comparison.rival_chains(scope)?;
            notes::dropped_replies(&ways, scope, &after.verdicts, &mut replies)?;
        }
        scopes.leaving().into_iter().try_for_each(|scope| comparison.senders(scope))?;
        comparison.forwarded_by_others(&scopes.published)?;
        comparison.misplaced_nat()?;
        comparison.losses();

        let import = Self {
            source: body,
            rules: document.len(),
            differences: findings.into_vec(),
            notes: notes::all(&firewall, &document),
            replies: replies.into_vec(),
        };
        Ok(Self { source: import.header() + &import.source, ..import })
    }

    /// The differences, and then the notes.
    pub fn remarks(&self) -> Vec<String> {
        let notes = self.notes.iter().cloned().chain(finding::grouped(&self.replies));
        finding::grouped(&self.differences)
            .into_iter()
            .chain(notes.map(|note| format!("note: {note}")))
            .collect()
    }

    fn header(&self) -> String {
        let verdict = match self.differences.is_empty() {
            true => "New connections get the same verdicts as before, pins and baseline aside.",
            false => "It is NOT the same as the original. Settle each difference below.",
        };
        let mut paragraphs = vec![format!("Made by `fwagent import`.\n{verdict}")];
        paragraphs.extend(self.remarks());
        yaml::comment(&paragraphs.join("\n\n")) + "\n"
    }
}
