//! `allow`, `block` and `revoke`: a rule now, with no git and no daemon, even on a held host.

use super::commit::Commit;
use super::report::Report;
use super::session::Session;
use super::{AgentError, connections};
use crate::input::match_from_flags;
use crate::plan::{Desired, Emergency, Id, Plan, Unattended, gained, hand_edits, pins};
use crate::policy::{Action, SetName};
use crate::render::InWords;
use crate::ruleset::Table;
use crate::ruleset::names::source_set_name;
use crate::ruleset::{Cache, POLICY_TABLE};
use crate::store::{Entry, Occasion};
use crate::text::listing;

impl Session<'_> {
    pub fn add_by_hand(
        mut self,
        action: Action,
        flags: &[(String, String)],
        reason: Option<&str>,
        desired: &Desired,
    ) -> Result<Report, AgentError> {
        self.refuse_if_disabled()?;
        self.note_losses();
        let cache = Cache::default();
        let plan = |ruleset| Plan::new(ruleset, desired, Unattended::PinsOnly, &cache);
        let before = plan(&self.observed.base)?;
        let sets = before.next.table(POLICY_TABLE).into_iter().flat_map(Table::address_sets);
        let sets: Vec<SetName> =
            sets.filter_map(|set| source_set_name(&set.name).parse().ok()).collect();
        let flags: Vec<_> =
            flags.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
        let matches = match_from_flags(&flags, &sets)?;

        let (event, summary) =
            (if action == Action::Allow { "allow" } else { "block" }, matches.in_words());
        let emergency = Emergency::new(&before.next, &matches, action, reason.unwrap_or(&summary));
        let gaps = emergency.gaps();
        if emergency.traffic.is_empty() && !gaps.is_empty() {
            return Err(AgentError::Refused(gaps.join("\n")));
        }
        let after = Plan::new(&emergency.next, desired, Unattended::PinsOnly, &cache)?;
        let added = gained(&before.next, &emergency.next);
        let why = because(reason);
        let entry =
            Entry::new(event, self.by, format!("{event} {summary}{why}")).with_lines(&added, &[]);
        let commit = Commit::new(
            emergency.next.clone(),
            Occasion::Emergency,
            entry,
            self.observed.layout.clone(),
        );
        let new = hand_edits::gained(&before.next, &emergency.next);
        let items: Vec<_> = new.into_iter().map(|(id, _)| id).collect();
        self.commit(Commit {
            probation: self.state.probation.clone(),
            hand_edits: items.clone(),
            ..commit
        })?;
        self.report.additions = added;
        self.record_hand_edits(&after, Some(format!("fwagent {event}, run by {}", self.by)));

        let others = self.agent.kernel.read_others().unwrap_or_default();
        self.report.warnings.extend(gaps);
        self.report.warnings.extend(emergency.defeats(&matches, &others));
        if action != Action::Allow {
            match connections::cut(
                &emergency.cuts(),
                &emergency.may_spare(),
                &pins::traffic(&emergency.next, &cache).surely(),
            ) {
                Ok(note) => self.report.notes.push(note),
                Err(warning) => self.report.warnings.push(warning),
            }
        }
        match self.revoke_command(&items) {
            Some(undo) => self.report.hints.extend([
                format!("Undo it:  {undo}"),
                format!("Keep it:  {}", self.agent.setup.adopt_command(&self.report.host)),
            ]),
            None => self.report.notes.push("That rule is there already.".into()),
        }
        Ok(self.close(|_| false))
    }

    /// Takes out rules that `allow` or `block` has added, and nothing else.
    pub fn revoke(
        mut self,
        items: &[Id],
        reason: Option<&str>,
        pins: &Desired,
    ) -> Result<Report, AgentError> {
        self.refuse_if_disabled()?;
        let current = self.repaired(pins)?;
        let rules = hand_edits::emergency_rules(&current);
        let unknown = items.iter().find(|item| rules.iter().all(|(id, _)| id != *item));
        if items.is_empty() || unknown.is_some() {
            let problem = unknown.map_or("name the rules to revoke".into(), |id| {
                format!("{id} is no rule of `allow` or `block`")
            });
            let listed: String =
                rules.iter().map(|(id, line)| format!("\n  {id}  {}", line.summary)).collect();
            let choice = if listed.is_empty() {
                "this host has none".into()
            } else {
                format!("this host has these:{listed}")
            };
            return Err(AgentError::Refused(format!("{problem}; {choice}")));
        }
        self.note_losses();
        let going = rules.into_iter().filter(|(id, _)| items.contains(id));
        let removed: Vec<_> = going.map(|(_, line)| line).collect();
        let message = format!(
            "revoke {}{}",
            listing(removed.iter().map(|line| line.summary.clone())),
            because(reason)
        );
        let entry = Entry::new("revoke", self.by, message).with_lines(&[], &removed);
        let next = hand_edits::without(&current, items);
        let commit = Commit::new(next, Occasion::Revoke, entry, self.observed.layout.clone());
        self.commit(Commit {
            probation: self.state.probation.clone(),
            hand_edits: items.into(),
            ..commit
        })?;
        self.recheck_drift(pins);
        self.report.removed = removed;
        Ok(self.close(|_| false))
    }

    /// The command that revokes those of `items` that are still there, if any is.
    pub(super) fn revoke_command(&self, items: &[Id]) -> Option<String> {
        let present =
            hand_edits::emergency_rules(&self.observed.base).into_iter().map(|(id, _)| id);
        let ids: Vec<_> =
            present.filter(|id| items.contains(id)).map(|id| id.to_string()).collect();
        (!ids.is_empty()).then(|| self.agent.setup.command(&format!("revoke {}", ids.join(" "))))
    }

    fn refuse_if_disabled(&self) -> Result<(), AgentError> {
        let why = "the host is disabled, so nothing is filtered; `fwagent resume` ends that";
        if self.is_disabled() { Err(AgentError::Refused(why.into())) } else { Ok(()) }
    }
}

fn because(reason: Option<&str>) -> String {
    reason.map_or(String::new(), |reason| format!(": {}", reason.escape_debug()))
}
