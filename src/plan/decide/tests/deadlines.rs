//! Every way that a probation can end: by its deadline, or by its probes.

use std::time::Duration;

use super::*;
use crate::plan::records::{AlertKind, Event, HoldKind};
use crate::ruleset::names::RECORDER_COMMENT;
use crate::ruleset::{Set, compile};

fn approve_for_a_minute(host: &mut Machine) -> Ran {
    let approval = Approval { confirm_within: Some(Duration::from_secs(60)), ..host.approval() };
    host.approvals.push(approval);
    host.run(&SYNC)
}

/// A host that has closed port 5432, and has a minute to confirm that.
fn unconfirmed() -> Machine {
    let mut host = about_to_close_the_database();
    approve_for_a_minute(&mut host);
    assert!(host.deadline().is_some() && !host.admits(5432));
    host
}

fn is_undone(host: &Machine) -> bool {
    let is_held = host.records.hold.as_ref().is_some_and(|hold| hold.kind == HoldKind::Undo);
    is_held && host.admits(5432) && host.deadline().is_none() && host.logged(Event::Undo) == 1
}

fn probe(passes: bool) -> Request {
    Request::Verify([("db".into(), if passes { Ok(()) } else { Err("refused".into()) })].into())
}

#[test]
fn confirm_in_time_keeps_the_change() {
    let mut host = unconfirmed();
    host.wait(59);
    host.run(&SYNC);
    assert!(host.run(&Request::Confirm).refusal.is_none());
    host.wait(60);
    host.run(&SYNC);
    assert!(!host.admits(5432) && host.run(&Request::Confirm).refusal.is_some());
}

#[test]
fn each_pass_that_writes_undoes_an_overdue_change_and_fails() {
    for request in [SYNC, Request::Apply { file: None }, RESUME, Request::Confirm] {
        let mut host = unconfirmed();
        host.wait(60);
        assert!(host.run(&Request::Status).authority.is_none());
        let ran = host.run(&request);
        assert_eq!((ran.authority, ran.attempts), (Some(Authority::Undo), vec![Attempt::Undo]));
        assert!(is_undone(&host) && ran.summary.error.is_some());
    }
}

#[test]
fn restore_undoes_an_overdue_change_without_failing_the_boot() {
    let mut host = unconfirmed();
    host.reboot();
    host.wait(60);
    let ran = host.run(&Request::Restore);
    assert!(is_undone(&host) && ran.summary.error.is_none() && ran.summary.warnings.len() == 1);
}

#[test]
fn an_undone_approval_stays_spent_and_the_hold_ends_with_the_source() {
    let mut host = unconfirmed();
    host.wait(60);
    host.run(&SYNC);
    assert_eq!(host.clone().run(&RESUME).rulings(), [ApprovalState::Spent]);
    host.publish(source([allow("db", &[5432]), allow("web", &[80])]));
    host.run(&SYNC);
    assert!(host.records.hold.is_none());
}

#[test]
fn the_hold_after_undoing_only_hand_edits_needs_resume() {
    let mut host = following(source([]));
    host.add_by_hand(Allow, 5432);
    approve_for_a_minute(&mut host);
    host.wait(60);
    host.run(&SYNC);
    host.run(&SYNC);
    assert!(is_undone(&host));
}

#[test]
fn a_later_apply_is_undone_with_the_unconfirmed_one() {
    let mut host = unconfirmed();
    host.publish(source([allow("web", &[80, 443])]));
    host.run(&SYNC);
    host.wait(60);
    host.run(&SYNC);
    assert!(is_undone(&host) && !host.admits(443));
}

#[test]
fn a_rollback_ends_the_deadline_only_if_it_goes_back_past_the_change() {
    let mut host = unconfirmed();
    host.publish(source([allow("web", &[80, 443])]));
    host.run(&SYNC);
    host.run(&ROLLBACK);
    assert!(host.deadline().is_some() && !host.admits(443) && !host.admits(5432));
    host.run(&Request::Rollback { to: Some("2".into()), exact: false, dry_run: false });
    assert!(host.deadline().is_none() && host.admits(5432));
    assert_eq!(host.run(&Request::Status).summary.undo, None);
}

#[test]
fn a_rollback_after_the_deadline_never_keeps_the_change() {
    let mut host = unconfirmed();
    host.publish(source([allow("web", &[80, 443])]));
    host.run(&SYNC);
    host.wait(60);
    host.run(&Request::Rollback { to: Some("3".into()), exact: false, dry_run: false });
    assert!(host.deadline().is_none() && host.admits(5432));
}

#[test]
fn the_deadline_outlasts_disable() {
    let mut host = unconfirmed();
    host.run(&Request::Disable);
    assert!(host.run(&Request::Confirm).refusal.is_some());
    host.wait(60);
    host.run(&SYNC);
    assert!(host.kernel.tables.is_empty() && host.deadline().is_some());
    host.run(&RESUME);
    assert!(is_undone(&host) && !host.admits(8080));
}

#[test]
fn without_its_snapshot_an_overdue_change_stays_and_the_host_is_held() {
    let mut host = unconfirmed();
    host.snapshots.clear();
    host.wait(60);
    assert!(host.run(&SYNC).summary.error.unwrap().contains("cannot be undone"));
    assert!(host.records.hold.as_ref().unwrap().needs_resume && host.deadline().is_none());
}

#[test]
fn an_undo_that_fails_is_tried_again_by_the_next_pass() {
    let mut host = unconfirmed();
    host.wait(60);
    host.failing = [Attempt::Undo, Attempt::BareUndo].map(|it| (it, Cause::Refused)).into();
    assert!(host.run(&SYNC).summary.error.is_some() && host.records.hold.is_none());
    host.failing.clear();
    host.run(&SYNC);
    assert!(is_undone(&host));
}

#[test]
fn an_undo_that_the_kernel_refuses_is_tried_without_counting_rules() {
    let mut host = unconfirmed();
    host.wait(60);
    host.failing.push((Attempt::Undo, Cause::Refused));
    assert_eq!(host.run(&SYNC).attempts, [Attempt::Undo, Attempt::BareUndo]);
    assert!(is_undone(&host) && !host.has_rule(RECORDER_COMMENT));
}

#[test]
fn without_a_daemon_a_deadline_is_rejected() {
    let mut host = about_to_close_the_database();
    host.runner = Runner::Command;
    assert_eq!(approve_for_a_minute(&mut host).rulings(), [ApprovalState::Rejected]);
}

#[test]
fn a_probe_that_fails_after_an_apply_undoes_it_and_one_that_passes_ends_the_probation() {
    let mut host = about_to_close_the_database();
    host.settings.probes.insert("db".into());
    host.approve_all();
    host.run(&SYNC);

    let mut failing = host.clone();
    assert!(failing.run(&probe(false)).summary.error.is_some() && is_undone(&failing));
    host.run(&probe(true));
    assert!(host.run(&probe(false)).summary.error.is_none() && !host.admits(5432));
}

#[test]
fn probes_and_a_deadline_each_outlast_the_other() {
    let mut host = about_to_close_the_database();
    host.settings.probes.insert("db".into());
    approve_for_a_minute(&mut host);

    let mut confirmed = host.clone();
    confirmed.run(&Request::Confirm);
    confirmed.run(&probe(false));
    host.run(&probe(true));
    host.wait(60);
    host.run(&SYNC);
    assert!(is_undone(&confirmed) && is_undone(&host));
}

#[test]
fn probes_say_nothing_while_the_host_is_disabled() {
    let mut host = about_to_close_the_database();
    host.settings.probes.insert("db".into());
    host.approve_all();
    host.run(&SYNC);
    host.run(&Request::Disable);
    assert!(host.run(&probe(false)).summary.error.is_none() && host.kernel.tables.is_empty());
}

#[test]
fn an_undo_with_no_record_of_the_tables_reports_no_fall_in_the_number_of_rules() {
    let mut host = unconfirmed();
    host.records.seen = None;
    host.wait(60);
    let alerts = host.run(&SYNC).alerts;
    assert!(is_undone(&host) && alerts.iter().all(|alert| alert.kind != AlertKind::RuleCountDrop));
}

#[test]
fn an_undo_that_brings_back_a_set_in_the_way_of_the_source_still_ends_its_pass() {
    let mut host = following(source([]));
    let office =
        with_set(source([rule("db", Allow, from_set("office", tcp(&[5432])))]), "office", &[1]);
    let compiled = compile(Some(&office), &[]).tables[0].set("office_v4").unwrap().clone();
    host.kernel.tables[0].sets.push(Set { ours: false, flags: 0, ..compiled });
    approve_for_a_minute(&mut host);
    host.publish(office);
    host.wait(60);
    let ran = host.run(&SYNC);
    assert!(ran.refusal.is_none() && ran.authority == Some(Authority::Undo));
    assert!(ran.alerts.iter().any(|alert| alert.kind == AlertKind::SourceError));
}
