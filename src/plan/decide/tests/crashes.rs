//! Every way that a crash can end.

use std::time::Duration;

use super::*;
use crate::plan::records::Event;

/// `host` after `request` has died at each of its writes in turn.
fn crashes(host: &Machine, request: &Request) -> Vec<Machine> {
    let crash = |fuse| {
        let mut host = host.clone();
        host.fuse = Some(fuse);
        host.run(request).has_crashed.then_some(host)
    };
    let all: Vec<_> = (0..).map_while(crash).collect();
    assert!(all.len() >= 5);
    all
}

fn approved() -> Machine {
    let mut host = about_to_close_the_database();
    host.approve_all();
    host
}

/// The host just after the approved change has reached the kernel, with nothing recorded.
fn landed() -> Machine {
    crashes(&approved(), &SYNC).into_iter().find(|host| !host.admits(5432)).unwrap()
}

fn is_settled(host: &Machine) -> bool {
    matches!(host.records.journal, Pending::None)
}

/// Whether the approval would close the database a second time.
fn can_be_spent_again(mut host: Machine) -> bool {
    host.publish(source([allow("db", &[5432]), allow("web", &[80])]));
    host.run(&RESUME);
    host.publish(source([allow("web", &[80])]));
    host.run(&SYNC);
    !host.admits(5432)
}

#[test]
fn wherever_an_apply_dies_the_next_pass_ends_with_one_change_on_record() {
    for mut host in crashes(&approved(), &SYNC) {
        host.wait(1);
        let ran = host.run(&SYNC);
        assert!(ran.staged.is_empty() && ran.summary.drift == 0 && is_settled(&host));
        let logged = (host.logged(Event::Apply), host.logged(Event::Drift), host.snapshots.len());
        assert_eq!(logged, (2, 0, 2));
        assert!(!host.admits(5432) && !can_be_spent_again(host));
    }
}

#[test]
fn a_commit_that_was_never_made_leaves_no_snapshot_and_spends_nothing() {
    let mut host = crashes(&approved(), &SYNC).into_iter().rfind(|host| host.admits(5432)).unwrap();
    assert_eq!(host.snapshots.len(), 2);
    host.run(&HOLD);
    assert!(host.snapshots.len() == 1 && is_settled(&host));
    assert!(host.run(&RESUME).summary.changed && !host.admits(5432));
}

#[test]
fn a_commit_is_known_to_have_landed_even_if_someone_has_put_the_rule_back() {
    let mut host = landed();
    let old = approved().kernel;
    let (_, chain, db) =
        old.rules().find(|(.., it)| it.comment().as_deref() == Some("db")).unwrap();
    let mut db = db.clone();
    db.handle = Some(9999);
    host.kernel.tables[0]
        .chains
        .iter_mut()
        .find(|it| it.name == chain.name)
        .unwrap()
        .rules
        .insert(0, db);
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Drift]);
    assert!(host.admits(5432));
}

#[test]
fn a_reboot_before_anything_was_recorded_loses_the_commit_and_not_the_approval() {
    let mut host = landed();
    host.reboot();
    host.run(&Request::Restore);
    assert!(host.admits(5432) && is_settled(&host));
    assert!(host.run(&SYNC).summary.changed && !host.admits(5432));
}

#[test]
fn a_reboot_after_the_tables_were_saved_keeps_the_commit() {
    let all = crashes(&approved(), &SYNC);
    let mut host = all.into_iter().filter(|host| !host.admits(5432)).nth(1).unwrap();
    host.reboot();
    host.run(&Request::Restore);
    assert!(!host.admits(5432) && host.logged(Event::Apply) == 2 && !can_be_spent_again(host));
}

#[test]
fn an_approval_stays_spent_if_a_rollback_on_a_full_disk_recorded_only_its_hold() {
    let (mut host, mut rolled_back) = (landed(), landed());
    rolled_back.run(&ROLLBACK);
    (host.kernel, host.records.hold) = (rolled_back.kernel, rolled_back.records.hold);
    assert_eq!(host.run(&RESUME).rulings(), [ApprovalState::Spent]);
    assert!(host.admits(5432));
}

#[test]
fn a_damaged_journal_voids_the_approvals_that_are_there() {
    let mut host = approved();
    host.records.journal = Pending::Damaged;
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Expired]);
    assert!(is_settled(&host) && host.admits(5432));
}

#[test]
fn a_lost_state_voids_them_too_and_a_lost_record_of_the_tables_removes_nothing() {
    let mut host = approved();
    (host.records.state, host.records.seen) = (None, None);
    assert!(host.run(&Request::Restore).refusal.is_some());
    let ran = host.run(&SYNC);
    assert_eq!((ran.rulings(), ran.kinds()), (vec![ApprovalState::Expired], vec![Kind::Drift]));
}

#[test]
fn a_state_that_the_daemon_could_not_save_comes_before_the_one_on_disk() {
    let (mut host, mut finished) = (landed(), landed());
    finished.run(&SYNC);
    host.records.unsaved = finished.records.state.clone();
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Spent]);
    assert_eq!(host.records.state.unwrap().ledger, finished.records.state.unwrap().ledger);
}

#[test]
fn a_dry_run_sees_the_interrupted_commit_and_leaves_its_journal() {
    let mut host = landed();
    let ran = host.run(&Request::Status);
    assert!(ran.staged.is_empty() && !ran.summary.changed && !is_settled(&host));
    assert_eq!(ran.rulings(), [ApprovalState::Spent]);
}

#[test]
fn wherever_an_unconfirmed_apply_dies_its_deadline_holds() {
    let mut host = approved();
    host.approvals[0].confirm_within = Some(Duration::from_secs(60));
    for mut host in crashes(&host, &SYNC) {
        host.run(&SYNC);
        host.wait(60);
        host.run(&SYNC);
        assert!(host.admits(5432) && host.records.hold.is_some());
    }
}

#[test]
fn wherever_a_rollback_dies_no_sync_redoes_what_it_took_back() {
    let mut host = following(source([]));
    host.publish(source([allow("db", &[5432])]));
    host.run(&SYNC);
    for mut host in crashes(&host, &ROLLBACK) {
        let was_open = host.admits(5432);
        host.run(&SYNC);
        assert_eq!(host.admits(5432), was_open);
        host.run(&ROLLBACK);
        assert!(!host.admits(5432) && host.admits(22));
    }
}

#[test]
fn the_snapshot_of_a_commit_that_was_never_made_is_nothing_to_go_back_to() {
    let mut host = following(source([]));
    host.publish(source([allow("db", &[5432])]));
    host.run(&SYNC);
    host.publish(source([allow("db", &[5432]), allow("web", &[80])]));
    for mut host in crashes(&host, &SYNC) {
        let has_landed = host.admits(80);
        let undo = host.run(&Request::Status).summary.undo;
        assert!(
            host.run(&ROLLBACK).summary.changed && undo.is_some_and(|it| it == "fwagent rollback")
        );
        assert_eq!((host.admits(80), host.admits(5432)), (false, has_landed));
    }
}

#[test]
fn wherever_the_rollback_of_an_approved_change_of_a_feed_dies_typing_it_again_works() {
    let banning = |members| {
        let rules = [allow("web", &[80]), rule("ban", Deny, from_set("bad", tcp(&[])))];
        with_set(source(rules), "bad", members)
    };
    let mut host = following(banning(&[3, 5, 7]));
    host.settings.feeds.push("bad".parse().unwrap());
    host.publish(banning(&[1]));
    host.approve_all();
    host.run(&SYNC);
    assert!(!host.admits(80));
    for mut host in crashes(&host, &ROLLBACK) {
        host.run(&ROLLBACK);
        assert!(host.admits(80));
    }
}
