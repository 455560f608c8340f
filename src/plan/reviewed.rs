//! Ruling on all approval files together. One with `commits` counts only for what its review showed.

use std::collections::BTreeSet;

use super::approval::{Commits, Grant, Ruling, Terms};
use super::catch_up::{CatchUp, Missing};
use super::change::Scope;
use super::steps::{Replay, Step};
use super::{Approval, ApprovalFile, Id, Item, Ledger, Plan, Unattended, Warrant};
use crate::render::InWords;
use crate::traffic::Traffic;

/// Each costs two readings of the source, in every pass while something waits.
const MOST_STEPS: usize = 100;

/// An item that no step bears on is followed through the history only among this few.
const MOST_UNREVIEWED: usize = 16;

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
    let cases = files.iter().map(|file| Case::new(file, ledger, plan, terms, replay, &mut room));
    let mut cases = Vec::from_iter(cases);
    if cases.iter().any(|case| case.step.is_some()) {
        catch_up(&mut cases, ledger, plan, terms, replay);
        withhold_what_was_not_shown(&mut cases, ledger, plan, replay);
    }
    cases.into_iter().map(|case| case.ruling).collect()
}

impl<'a> Case<'a> {
    /// Rules on the items that `file` names by their ids.
    fn new(
        file: &'a ApprovalFile,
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
            (*room, step) = (left, replay.step(approval, &ledger.spent_on(approval)));
        }
        let is_about_the_source = approval.commits.is_some() || file.warrant != Warrant::Local;
        let objection = |item: &Item| {
            if is_about_the_source && !item.is_only_from_source() {
                return Some("it cannot cover a hand edit or a pin".into());
            }
            let Step { commits, approved, .. } = step.as_ref()?;
            let is_reviewed = approved.iter().any(|approved| approved.id == item.id);
            (!is_reviewed).then(|| format!("here, item {} does not come from {commits}", item.id))
        };
        let ruling = ledger.rule_on(approval, &plan.staged, objection, terms);
        Self { approval: Some(approval), step, ruling }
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
fn catch_up(
    cases: &mut [Case<'_>],
    ledger: &Ledger,
    plan: &Plan,
    terms: &Terms,
    replay: &Replay<'_>,
) {
    let named = granted(&*cases);
    let waiting = plan.staged.items.iter().filter(|item| !named.items().contains(&item.id));
    let waiting = Vec::from_iter(waiting.filter(|item| item.is_only_from_source()));
    let steps = Vec::from_iter(cases.iter().filter_map(|case| case.step.as_ref()));
    if waiting.is_empty() {
        return;
    }
    let catch_up = CatchUp::new(replay, &plan.next, &steps);
    let case_of = |step: &Step| {
        cases.iter().position(|case| case.step.as_ref().is_some_and(|it| std::ptr::eq(it, step)))
    };
    let refusal = |at: usize, item: &Item| {
        let (approval, step) = (cases[at].approval?, cases[at].step.as_ref()?);
        if ledger.spent_on(approval).contains(&item.id) {
            return Some((at, None));
        }
        let removals = step.approved.iter().map(|item| item.removals).sum();
        Some((at, Some(approval.refusal(removals, terms)?)))
    };

    let (mut covered, mut left, mut reasons, mut rejections) = (vec![], vec![], vec![], vec![]);
    let are_few = waiting.len() <= MOST_UNREVIEWED;
    for item in waiting {
        let bearing =
            Vec::from_iter(steps.iter().copied().filter(|it| catch_up.bears_on(it, item)));
        let is_worth_a_look = !bearing.is_empty() || (are_few && catch_up.closes_nothing(item));
        match is_worth_a_look.then(|| catch_up.cover(item)) {
            Some(Ok(covering)) => {
                let covering = Vec::from_iter(covering.into_iter().filter_map(case_of));
                let Some(refusal) = covering.iter().find_map(|at| refusal(*at, item)) else {
                    covered.extend(covering.into_iter().map(|at| (at, item)));
                    continue;
                };
                rejections.push(refusal);
            }
            Some(Err(missing)) => {
                let reason = lacking(item, &missing);
                reasons
                    .extend(bearing.into_iter().filter_map(case_of).map(|at| (at, reason.clone())));
            }
            None => {}
        }
        left.push(item);
    }

    // A step's own item is spent with the last staged item that it stands for.
    let spent = |at: usize, item: &Item| -> BTreeSet<Id> {
        let approved = cases[at].step.iter().flat_map(|step| &step.approved);
        let is_needed =
            |approved: &Item| left.iter().any(|left| catch_up.are_alike(approved, left));
        approved
            .filter(|it| catch_up.are_alike(it, item) && !is_needed(it))
            .map(|it| it.id)
            .collect()
    };
    let covered =
        Vec::from_iter(covered.into_iter().map(|(at, item)| (at, item.id, spent(at, item))));
    reasons.into_iter().for_each(|(at, reason)| cases[at].wait(reason));
    for (at, item, stands_for) in covered {
        let mut grant = cases[at].grant().cloned().unwrap_or_default();
        grant.insert(item, stands_for);
        cases[at].ruling = Ruling::Grants(grant);
    }
    for (at, reason) in rejections.into_iter().filter_map(|(at, reason)| Some((at, reason?))) {
        if cases[at].grant().is_none() {
            cases[at].ruling = Ruling::Rejected(reason);
        }
    }
}

fn lacking(item: &Item, missing: &Missing) -> String {
    let name = item.line.name.as_deref().unwrap_or_default();
    match missing {
        Missing::Step(commits @ Commits { from, to }) => format!(
            "`{name}` also needs an approval for {commits}: in the source, `fwagent diff {from:.12} {to:.12} --print-approval` makes one"
        ),
        Missing::Before(commit) => {
            format!("`{name}` also needs an approval for a change up to commit {commit:.7}")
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
            let expired =
                cases.iter().filter(|case| case.step.is_none()).filter_map(|it| it.approval);
            let spent = expired.map(|approval| (approval, ledger.spent_on(approval)));
            let spent = spent.filter(|(_, spent_on)| !spent_on.is_empty()).take(MOST_STEPS);
            let steps = spent.filter_map(|(approval, spent_on)| replay.step(approval, &spent_on));
            shown = Scope::of_all(steps.map(|step| step.shown).chain([shown]));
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
