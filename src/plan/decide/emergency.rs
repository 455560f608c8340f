//! `allow`, `block` and `revoke`: a rule now, with no git and no daemon, even on a held host.

use jiff::Timestamp;

use super::{Attempt, Authority, Cut, Draft, Request, Review, Step, findings};
use crate::plan::records::{Event, Occasion};
use crate::plan::{Emergency, Id, Order, gained, hand_edits, pins};
use crate::policy::Action;
use crate::render::{InWords, prose};
use crate::ruleset::{Cache, POLICY_TABLE, diverted};
use crate::text::listing;

/// `allow` and `block`
pub(super) fn add(
    draft: &mut Draft<'_>,
    action: Action,
    flags: &[(String, String)],
    reason: Option<&str>,
) -> Result<(), String> {
    refuse_if_disabled(draft)?;
    findings::repair_losses(draft);
    let (observed, repairs) = (draft.observed, draft.repairs()?);
    // The hand edits that are there already are not this command's.
    let (earlier, culprit) = (repairs.hand_edits(), observed.culprit.as_deref());
    draft.state.ledger.look(&earlier, &observed.approvals, observed.now, culprit);
    let current = repairs.next;
    let sets = Emergency::set_names(&current);
    let (durations, flags): (Vec<_>, Vec<_>) =
        flags.iter().cloned().partition(|(key, _)| key == Request::DURATION_FLAG);
    let end = durations.last().map(|(_, text)| end_after(text, draft.observed.now)).transpose()?;
    let matches = (draft.asked.parse_match)(&flags, &sets)?;
    if let Some(name) = matches.names().next().filter(|_| action != Action::Allow) {
        return Err(format!(
            "`{name}` may have addresses that this host never sees, so it cannot be blocked by name; give the addresses"
        ));
    }
    let summary = matches.in_words();
    let order = Order { matches: &matches, action, reason: reason.unwrap_or(&summary), end };
    let rule = Emergency::new(&current, &order, &draft.observed.resolved);
    let gaps = rule.gaps();
    if rule.traffic.is_empty() && !gaps.is_empty() {
        return Err(gaps.join("\n"));
    }
    let event = if action == Action::Allow { Event::Allow } else { Event::Block };
    let author = format!("fwagent {event}, run by {}", draft.asked.by);
    let message = format!("{event} {summary}{}{}", prose::until(end), because(reason));
    let added = gained(&current, &rule.next);
    let items =
        Vec::from_iter(hand_edits::gained(&current, &rule.next).into_iter().map(|(id, _)| id));
    let entry = draft.entry(event, message).with_lines(&added, &[]);
    let mut change =
        draft.propose(rule.next.clone(), Authority::Command, Occasion::Emergency, entry);
    change.bookkeeping.hand_edits.clone_from(&items);
    if let Some(table) = rule.next.table(POLICY_TABLE).filter(|_| matches.names().next().is_some())
    {
        change.layout = change.layout.tapping(table);
    }
    draft.commit(Attempt::Change, change)?;
    findings::record_sightings(draft, &draft.repairs()?, Some(&author));
    if action != Action::Allow {
        let pinned = pins::traffic(&rule.next, &Cache::default()).surely();
        let (closed, spared, diverted) = (rule.cuts(), rule.may_spare(), diverted(&rule.next));
        draft.steps.push(Step::CutConnections(Cut { closed, spared, pinned, diverted }));
    }
    let undo = revoke_command(draft, &items);
    draft.summary.review = Some(Review::Emergency { rule, matches, is_new: undo.is_some() }.into());
    draft.summary.hints.extend(undo.map(|command| format!("Undo it:  {command}")));
    draft.summary.warnings.extend(gaps);
    draft.summary.additions = added;
    Ok(())
}

/// The first whole second after the time that `duration` gives.
fn end_after(duration: &str, now: Timestamp) -> Result<Timestamp, String> {
    let end = humantime::parse_duration(duration).ok().and_then(|it| now.checked_add(it).ok());
    let end = end.and_then(|end| Timestamp::from_second(end.as_second() + 1).ok());
    end.ok_or_else(|| format!("`{}` is not a length of time", duration.escape_debug()))
}

/// `revoke`: takes out rules that `allow` or `block` has added, and nothing else.
pub(super) fn revoke(
    draft: &mut Draft<'_>,
    items: &[Id],
    reason: Option<&str>,
) -> Result<(), String> {
    refuse_if_disabled(draft)?;
    let current = draft.repairs()?.next;
    let rules = hand_edits::emergency_rules(&current);
    let unknown = items.iter().find(|item| rules.iter().all(|(id, _)| id != *item));
    if items.is_empty() || unknown.is_some() {
        let problem = unknown.map_or("name the rules to revoke".into(), |id| {
            format!("{id} is no rule of `allow` or `block`")
        });
        let listed: String =
            rules.iter().map(|(id, line)| format!("\n  {id}  {}", line.summary)).collect();
        return Err(match rules.is_empty() {
            true => format!("{problem}; this host has none"),
            false => format!("{problem}; this host has these:{listed}"),
        });
    }
    findings::repair_losses(draft);
    let going = rules.into_iter().filter(|(id, _)| items.contains(id));
    let removed: Vec<_> = going.map(|(_, line)| line).collect();
    let what = listing(removed.iter().map(|line| line.summary.clone()));
    let entry = draft.entry(Event::Revoke, format!("revoke {what}{}", because(reason)));
    let (next, entry) = (hand_edits::without(&current, items), entry.with_lines(&[], &removed));
    let mut change = draft.propose(next, Authority::Command, Occasion::Revoke, entry);
    change.bookkeeping.hand_edits = items.into();
    draft.commit(Attempt::Change, change)?;
    findings::recheck_drift(draft);
    draft.summary.removed = removed;
    Ok(())
}

/// The command that revokes those of `items` that are still there, if any is.
pub(super) fn revoke_command(draft: &Draft<'_>, items: &[Id]) -> Option<String> {
    let present = hand_edits::emergency_rules(&draft.tables.base).into_iter().map(|(id, _)| id);
    let ids: Vec<_> = present.filter(|id| items.contains(id)).map(|id| id.to_string()).collect();
    (!ids.is_empty()).then(|| draft.command(&format!("revoke {}", ids.join(" "))))
}

fn refuse_if_disabled(draft: &Draft<'_>) -> Result<(), String> {
    let why = "the host is disabled, so nothing is filtered; `fwagent resume` ends that";
    if draft.is_disabled() { Err(why.into()) } else { Ok(()) }
}

fn because(reason: Option<&str>) -> String {
    reason.map_or(String::new(), |reason| format!(": {}", reason.escape_debug()))
}
