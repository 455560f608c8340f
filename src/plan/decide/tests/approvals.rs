//! When an approval counts.

use std::time::Duration;

use super::ApprovalState::*;
use super::*;
use crate::plan::records::AlertKind;

#[test]
fn an_approval_is_checked_spent_once_and_named_by_the_commit() {
    let mut host = about_to_close_the_database();
    let items = host.run(&Request::Status).ids();
    host.approve_all();
    let ran = host.run(&SYNC);
    let spent = vec![(host.approvals[0].content(), items.into_iter().collect())];
    assert_eq!(ran.authority, Some(Authority::Approved(spent)));
    assert_eq!(ran.attempts, [Attempt::Check, Attempt::Change]);

    host.publish(source([allow("db", &[5432]), allow("web", &[80])]));
    host.run(&SYNC);
    host.publish(source([allow("web", &[80])]));
    assert_eq!(host.run(&SYNC).rulings(), [Spent]);
    assert!(host.admits(5432));
}

#[test]
fn a_dry_run_writes_nothing_but_the_ledger() {
    let rollback = Request::Rollback { to: None, exact: false, dry_run: true };
    for request in [Request::Plan, Request::Status, Request::Resume { dry_run: true }, rollback] {
        let mut host = about_to_close_the_database();
        host.approve_all();
        host.kernel.tables.clear();
        let (log, state) = (host.log.clone(), host.records.state.clone().unwrap());
        assert!(host.run(&request).summary.changed);
        let after = host.records.state.unwrap();
        assert_eq!(State { ledger: state.ledger.clone(), ..after }, state);
        assert!(host.kernel.tables.is_empty() && host.log == log && host.records.hold.is_none());
    }
}

#[test]
fn an_approval_waits_while_the_source_is_invalid() {
    let mut host = about_to_close_the_database();
    host.add_by_hand(Allow, 9000);
    host.approve_all();
    host.policy = None;
    let ran = host.run(&SYNC);
    assert!(ran.rulings() == [Waiting] && ran.summary.error.is_some() && ran.authority.is_none());
    assert_eq!(ran.kinds(), [Kind::Drift, Kind::Remove]);
}

#[test]
fn drift_is_approved_only_by_a_file_that_came_after_it_was_seen() {
    let mut host = following(source([]));
    host.add_by_hand(Allow, 9000);
    let early = host.clone().approval();
    host.approvals.push(Approval { reason: Some("this morning".into()), ..early });
    assert_eq!(host.run(&SYNC).rulings(), [Rejected]);
    host.approve_all();
    assert!(host.run(&SYNC).summary.changed && !host.admits(9000));
}

#[test]
fn an_approval_expires_and_stays_so_if_the_clock_goes_back() {
    let mut host = about_to_close_the_database();
    host.approve_all();
    host.run(&Request::Status);
    host.wait(3600);
    assert_eq!(host.run(&SYNC).rulings(), [Expired]);
    host.now -= Duration::from_secs(3000);
    assert_eq!(host.run(&SYNC).rulings(), [Expired]);
}

#[test]
fn a_suspect_plan_needs_max_removals() {
    let mut host = about_to_close_the_database();
    host.settings.alert_threshold = 0;
    host.approve_all();
    let ran = host.run(&SYNC);
    assert!(ran.alerts.iter().any(|alert| alert.kind == AlertKind::PruneThreshold));
    assert_eq!(ran.rulings(), [Rejected]);
    host.approvals[0].max_removals = Some(1);
    assert_eq!(host.run(&SYNC).rulings(), [Spent]);
}

#[test]
fn provisioning_closes_a_default_and_removes_nothing() {
    let mut host = about_to_close_the_database();
    host.publish(source([allow("web", &[80]), rule("no", Deny, tcp(&[80]))]));
    let ran = host.run(&Request::Sync { provision: true, require_commit: None });
    assert_eq!((ran.kinds(), ran.authority), (vec![Kind::Remove], Some(Authority::Provisioning)));
    assert!(host.admits(5432) && !host.admits(80));
}
