//! `allow` and `block`: a rule now, with no git and no daemon, even on a held host.

use super::commit::Commit;
use super::report::Report;
use super::session::Session;
use super::{AgentError, connections};
use crate::input::match_from_flags;
use crate::plan::{Desired, Emergency, Plan, Unattended, gained, pins};
use crate::policy::{Action, SetName};
use crate::ruleset::Table;
use crate::ruleset::layout::source_set_name;
use crate::ruleset::{Memory, POLICY_TABLE};
use crate::store::{Entry, Occasion};

impl Session<'_> {
    pub fn add_by_hand(
        mut self,
        action: Action,
        flags: &[(String, String)],
        reason: Option<&str>,
        desired: &Desired,
    ) -> Result<Report, AgentError> {
        if self.is_disabled() {
            return Err(AgentError::Refused(
                "the host is disabled, so nothing is filtered; `fwagent resume` ends that".into(),
            ));
        }
        self.note_losses();
        let memory = Memory::default();
        let plan = |ruleset| Plan::new(ruleset, desired, Unattended::PinsOnly, &memory);
        let before = plan(&self.observed.base)?;
        let sets = before.next.table(POLICY_TABLE).into_iter().flat_map(Table::address_sets);
        let sets: Vec<SetName> =
            sets.filter_map(|set| source_set_name(&set.name).parse().ok()).collect();
        let flags: Vec<_> =
            flags.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
        let matches = match_from_flags(&flags, &sets)?;

        let (event, summary) =
            (if action == Action::Allow { "allow" } else { "block" }, matches.to_string());
        let emergency = Emergency::new(&before.next, &matches, action, reason.unwrap_or(&summary));
        let after = Plan::new(&emergency.next, desired, Unattended::PinsOnly, &memory)?;
        let added = gained(&before.next, &emergency.next);
        let why = reason.map_or(String::new(), |reason| format!(": {}", reason.escape_debug()));
        let entry =
            Entry::new(event, self.by, format!("{event} {summary}{why}")).with_lines(&added, &[]);
        let commit = Commit::new(
            emergency.next.clone(),
            Occasion::Emergency,
            entry,
            self.observed.trials.clone(),
        );
        self.commit(Commit { probation: self.state.probation.clone(), ..commit })?;
        self.report.additions = added;
        self.record_hand_edits(&after, Some(format!("fwagent {event}, run by {}", self.by)));

        let others = self.agent.kernel.read_others().unwrap_or_default();
        self.report.warnings.extend(emergency.defeats(&matches, &others));
        if action != Action::Allow {
            match connections::cut(
                &emergency.cuts(),
                &emergency.may_spare(),
                &pins::traffic(&emergency.next, &memory).surely(),
            ) {
                Ok(note) => self.report.notes.push(note),
                Err(warning) => self.report.warnings.push(warning),
            }
        }
        self.advise(&before, &after);
        Ok(self.close(|_| false))
    }

    fn advise(&mut self, before: &Plan, after: &Plan) {
        let is_new = |id| before.staged.items.iter().all(|item| item.id != id);
        let ids: Vec<_> = after
            .staged
            .items
            .iter()
            .filter(|item| is_new(item.id))
            .map(|item| item.id.to_string())
            .collect();
        if ids.is_empty() {
            return self.report.notes.push("That rule is there already.".into());
        }
        // Beside other staged changes it may be part of a larger item, under another id.
        let is_entangled = !before.staged.is_empty() || !self.state.staged.is_empty();
        let snapshot = self.state.last_change.as_ref().and_then(|change| change.snapshot.as_ref());
        let rollback = snapshot.map(|id| format!("fwagent rollback --to {id} --exact"));
        // An approval is judged against the source, which may be what the emergency is about.
        let (undo, without_source) = match rollback {
            Some(rollback) if self.hold.is_some() || is_entangled => (rollback, None),
            rollback => (format!("fwagent approve --item {}", ids.join(" ")), rollback),
        };
        self.report
            .hints
            .push(format!("Keep it:  {}", super::report::adopt_hint(&self.report.host)));
        self.report.hints.push(format!("Undo it:  {undo}"));
        self.report.hints.extend(
            without_source.map(|undo| format!("Or, if the source cannot be read:  {undo}")),
        );
    }
}
