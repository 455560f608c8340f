//! `approve`: writes the same file that config management would, and has it acted on.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::args::Approve;
use super::host;
use super::output::{Failure, Output};
use crate::agent::report::{Effect, ItemReport};
use crate::agent::{Report, Setup};
use crate::daemon::control::{Contact, contact};
use crate::plan::records::AlertKind;
use crate::plan::{Approval, ApprovalState, Request, Target};
use crate::store::approvals;

pub fn run(setup: &Setup, args: Approve) -> Result<Output, Failure> {
    let config = setup.load()?;
    let target =
        args.plan.map_or_else(|| Target::Items(args.item.iter().copied().collect()), Target::Plan);
    let approval = Approval {
        max_removals: args.max_removals,
        reason: args.reason,
        confirm_within: args.confirm_within,
        cut_connections: args.cut_connections,
        ..fresh(target, config.approval_ttl)
    };

    // This look also puts any drift on record, which must come before its approval.
    let status = host::submit(setup, &Request::Status);
    status.error.clone().map_or(Ok(()), |error| Err(Failure(error)))?;
    let items = covered(&approval.target, &status)?;
    let removals = items.iter().map(|item| item.removals).sum();
    if let Some(objection) = approval.objection(removals, config.alert_threshold) {
        return Err(Failure(format!(
            "this approval would be rejected: {objection}\nIf you mean it, add --max-removals {removals}"
        )));
    }
    if args.print {
        return Ok(printed(&approval));
    }
    if status.held {
        return Err(Failure(
            "the host is held, so nothing can be approved; `fwagent resume` ends that".into(),
        ));
    }
    if approval.confirm_within.is_some() && !matches!(contact(&config.paths), Contact::Ready(_)) {
        return Err(Failure("--confirm-within needs the daemon, which is what undoes the change; start it with `systemctl start fwagent`".into()));
    }

    if !args.yes && std::io::stdin().is_terminal() && !is_meant(&items) {
        return Err(Failure("not approved".into()));
    }

    let path = approvals::write(&config.paths.approvals, &approval)?;
    let file = approvals::label(&path);
    let mut report = host::submit(setup, &Request::Apply { file: Some(file.clone()) });
    let ruling = report.approvals.iter().find(|ruling| ruling.file == file);
    if ruling.is_none_or(|ruling| ruling.state != ApprovalState::Spent) {
        let reason = ruling.map_or("it was not seen", |ruling| &ruling.reason);
        report.error =
            report.error.clone().or(Some(format!("the approval was not acted on: {reason}")));
        withdraw(setup, &path, &items, &mut report);
    }
    Ok(host::output(setup, &Request::Apply { file: None }, report))
}

/// Takes back the file of an approval that failed, or the next pass would act on it.
fn withdraw(setup: &Setup, file: &Path, items: &[&ItemReport], report: &mut Report) {
    let withdrawn = approvals::withdraw(file);
    report.approvals.retain(|ruling| ruling.file != approvals::label(file));
    // A daemon acts on a file as soon as it sees it. This look waits for any pass that has begun.
    let staged = host::submit(setup, &Request::Status).staged;
    let waits = |item: &&ItemReport| {
        staged.iter().flat_map(|staged| &staged.items).any(|other| other.id == item.id)
    };
    if withdrawn.is_err() || !items.iter().all(waits) {
        report.effects.insert(Effect::Unknown);
    }
    let left =
        |error| format!("{error}; unless it is deleted, the next sync acts on that approval");
    report.warnings.extend(withdrawn.err().map(left));
}

/// An approval by whoever is typing, with a content of its own and an end.
pub fn fresh(target: Target, lasting: Duration) -> Approval {
    let expires = Timestamp::from_second(Timestamp::now().as_second() + 1)
        .and_then(|now| now.checked_add(lasting))
        .ok();
    Approval {
        approver: Some(host::user()),
        expires,
        nonce: Some(format!("{:016x}", fastrand::u64(..))),
        ..Approval::of(target)
    }
}

pub fn printed(approval: &Approval) -> Output {
    let yaml = approvals::to_yaml(approval);
    Output::new(yaml.clone(), &serde_json::json!({ "approval": yaml }))
}

/// Asks, if any of `items` would cut something that is being used.
fn is_meant(items: &[&ItemReport]) -> bool {
    let risky: Vec<_> = items.iter().copied().filter(|item| item.is_risky()).collect();
    if risky.is_empty() {
        return true;
    }
    crate::progress::hide();
    let _ = write!(
        anstream::stderr(),
        "{}\n\nApprove anyway? [y/N] ",
        super::show::items(&risky).concat().join("\n")
    );
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// The staged items that `target` covers. If it misses any that it names, says what went wrong.
fn covered<'a>(target: &Target, status: &'a Report) -> Result<Vec<&'a ItemReport>, Failure> {
    let Some(staged) = status.staged.as_ref().filter(|_| status.can_approve) else {
        let broken = status.alerts.iter().find(|alert| alert.kind == AlertKind::SourceError);
        return Err(Failure(
            broken.map_or("nothing is waiting for approval".into(), |alert| alert.message.clone()),
        ));
    };
    let items = staged.items.iter().filter(|item| target.covers(staged.plan, item.id, item.kind));
    let items: Vec<_> = items.collect();
    let is_staged = |id| staged.items.iter().any(|item| item.id == id);
    let mistake = match target {
        Target::Items(ids) => {
            let missing = ids.iter().find(|id| !is_staged(**id));
            missing.map(|id| format!("no item {id} waits here; see `fwagent status`"))
        }
        Target::Plan(id) if is_staged(*id) => {
            Some(format!("{id} is an item, not a plan; name it with --item"))
        }
        Target::Plan(id) if *id != staged.plan => Some(format!(
            "plan {id} is not what waits here: the plan is now {}; see `fwagent status`",
            staged.plan
        )),
        Target::Plan(_) => {
            items.is_empty().then(|| "a pin is given up only by its own id: use --item".into())
        }
    };
    mistake.map_or(Ok(items), |mistake| Err(Failure(mistake)))
}
