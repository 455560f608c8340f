//! Ruling on all approval files together. One with `commits` counts only for what its review showed.

use std::collections::BTreeSet;

use super::approval::{Grant, Ruling, Terms};
use super::catch_up::{CatchUp, Covered};
use super::change::Scope;
use super::history::Replay;
use super::steps::Step;
use super::{Approval, ApprovalFile, Item, Ledger, Plan, Unattended, Warrant};
use crate::render::InWords;
use crate::traffic::Traffic;

/// Each costs at least two readings of the source, in every pass while something waits.
const MOST_STEPS: usize = 100;

/// One file in the course of the ruling.
struct Case<'a> {
    approval: Option<&'a Approval>,
    step: Option<Step>,
    ruling: Ruling,
}

/// A ruling for each of `files`.
pub(super) fn rule_on(
    files: &[ApprovalFile],
    ledger: &Ledger,
    plan: &Plan,
    terms: &Terms,
    replay: &Replay<'_>,
) -> Vec<Ruling> {
    let mut room = MOST_STEPS;
    let cases = files
        .iter()
        .enumerate()
        .map(|file| Case::new(file, ledger, plan, terms, replay, &mut room));
    let mut cases = Vec::from_iter(cases);
    if cases.iter().any(|case| case.step.is_some()) {
        catch_up(&mut cases, plan, terms, replay);
        withhold_what_was_not_shown(&mut cases, ledger, plan, replay);
    }
    cases.into_iter().map(Case::into_ruling).collect()
}

impl<'a> Case<'a> {
    /// Rules on the items that `file` names by their ids.
    fn new(
        (at, file): (usize, &'a ApprovalFile),
        ledger: &Ledger,
        plan: &Plan,
        terms: &Terms,
        replay: &Replay<'_>,
        room: &mut usize,
    ) -> Self {
        let closed = |ruling| Self { approval: file.content.as_ref().ok(), step: None, ruling };
        let approval = match ledger.in_force(file, terms) {
            Ok(approval) => approval,
            Err(ruling) => return closed(ruling),
        };
        let mut step = None;
        if approval.commits.is_some() && plan.staged.items.iter().any(Item::is_only_from_source) {
            let Some(left) = room.checked_sub(1) else {
                let reason = format!("more than {MOST_STEPS} files with `commits` are in force");
                return closed(Ruling::Rejected(reason));
            };
            (*room, step) = (left, Step::new(at, approval, ledger.spent_on(approval), replay));
        }
        let is_about_the_source = approval.commits.is_some() || file.warrant != Warrant::Local;
        let objection = |item: &Item| {
            if is_about_the_source && !item.is_only_from_source() {
                return Some("it cannot cover a hand edit or a pin".into());
            }
            let step = step.as_ref().filter(|step| !step.has_caused(item, replay))?;
            Some(format!("here, item {} does not come from {}", item.id, step.commits))
        };
        let ruling = ledger.rule_on(approval, &plan.staged, objection, terms);
        Self { approval: Some(approval), step, ruling }
    }

    fn into_ruling(mut self) -> Ruling {
        if let Ruling::Grants(grant) = &mut self.ruling {
            grant.reviewed = self.step.map(|step| step.shown.closes);
        }
        self.ruling
    }

    fn grant(&self) -> Option<&Grant> {
        if let Ruling::Grants(grant) = &self.ruling { Some(grant) } else { None }
    }

    /// Says why it grants no more, unless it grants something or is rejected.
    fn wait(&mut self, reason: String) {
        if matches!(self.ruling, Ruling::Waiting(_) | Ruling::Spent(_)) {
            self.ruling = Ruling::Waiting(reason);
        }
    }
}

fn granted<'c>(cases: impl IntoIterator<Item = &'c Case<'c>>) -> Grant {
    Grant::of(cases.into_iter().filter_map(Case::grant).flat_map(Grant::items).copied())
}

/// Grants the items that no file names, but that several approved steps add up to.
fn catch_up(cases: &mut [Case<'_>], plan: &Plan, terms: &Terms, replay: &Replay<'_>) {
    let named = granted(&*cases);
    let steps = Vec::from_iter(cases.iter().filter_map(|case| case.step.as_ref()));
    let found = CatchUp::new(replay, plan, &steps).find(named.items(), terms.labels);
    found.lacking.into_iter().for_each(|(file, reason)| cases[file].wait(reason));
    for Covered { item, by } in found.covered {
        let refusal = |file: usize| {
            let Case { approval, step, .. } = &cases[file];
            let removals = step.as_ref()?.approved.iter().map(|item| item.removals).sum();
            Some((file, (*approval)?.refusal(removals, terms)?))
        };
        match by.iter().find_map(|(file, _)| refusal(*file)) {
            Some((file, _)) if cases[file].grant().is_some() => {}
            Some((file, reason)) => cases[file].ruling = Ruling::Rejected(reason),
            None => by.into_iter().for_each(|(file, stands_for)| {
                let mut grant = cases[file].grant().cloned().unwrap_or_default();
                grant.insert(item, stands_for);
                cases[file].ruling = Ruling::Grants(grant);
            }),
        }
    }
}

/// Takes back the items that would do more here than any review showed. That happens when they
/// rely on a rule which an unapproved step, or a hand edit, has kept from doing its part.
fn withhold_what_was_not_shown(
    cases: &mut [Case<'_>],
    ledger: &Ledger,
    plan: &Plan,
    replay: &Replay<'_>,
) {
    let with =
        |grant: &Grant| plan.with(grant, replay.desired, replay.unattended, replay.cache).ok();
    let unbound = granted(cases.iter().filter(|case| case.step.is_none()));
    let mut shown =
        Scope::of_all(cases.iter().filter_map(|it| Some(it.step.as_ref()?.shown.clone())));
    let mut has_read_expired = false;
    loop {
        let all = granted(&*cases);
        if all.items() == unbound.items() {
            return;
        }
        // A grant that cannot be planned is rejected when it is to be applied.
        let Some(after) = with(&all) else { return };
        let before = Some(&unbound).filter(|it| !it.items().is_empty()).and_then(with);
        let effect = replay.effect(&before.as_ref().unwrap_or(plan).next, &after.next);
        let opens = match replay.unattended {
            Unattended::Additions => Traffic::NOTHING,
            _ => &effect.opens - &shown.opens,
        };
        let excess = Scope { opens, closes: &effect.closes - &shown.closes };
        if excess.opens.is_empty() && excess.closes.is_empty() {
            return;
        }
        if !std::mem::replace(&mut has_read_expired, true) {
            let steps = cases.iter().enumerate().filter(|(_, case)| case.step.is_none());
            let steps = steps.filter_map(|(at, case)| {
                let spent_on = Some(ledger.spent_on(case.approval?)).filter(|it| !it.is_empty())?;
                Step::new(at, case.approval?, spent_on, replay)
            });
            shown = Scope::of_all(steps.take(MOST_STEPS).map(|step| step.shown).chain([shown]));
            continue;
        }
        withhold(cases, &after.granted, &excess);
    }
}

/// Takes back those of the `granted` items that may cause the `excess` or, if none may, all.
fn withhold(cases: &mut [Case<'_>], granted: &[Item], excess: &Scope) {
    let is_bound = |item: &&Item| {
        let granting =
            |case: &&Case<'_>| case.grant().is_some_and(|it| it.items().contains(&item.id));
        cases.iter().filter(granting).all(|case| case.step.is_some())
    };
    let may_cause = |item: &&Item| {
        let Scope { opens, closes } = item.scope();
        opens.overlaps(&excess.opens) || closes.overlaps(&excess.closes)
    };
    let bound = Vec::from_iter(granted.iter().filter(is_bound));
    let causes = Vec::from_iter(bound.iter().copied().filter(may_cause));
    let withheld =
        BTreeSet::from_iter(if causes.is_empty() { bound } else { causes }.iter().map(|it| it.id));
    let (verb, traffic) =
        if excess.closes.is_empty() { ("open", &excess.opens) } else { ("close", &excess.closes) };
    for case in cases {
        let Some(mut grant) = case.grant().cloned() else { continue };
        grant.withdraw(&withheld);
        case.ruling = match grant.items().is_empty() {
            true => Ruling::Waiting(format!(
                "here it would also {verb} {}, which no review showed; another step's approval may be missing",
                traffic.in_words()
            )),
            false => Ruling::Grants(grant),
        };
    }
}
