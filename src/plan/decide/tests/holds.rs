//! Every way that a hold can end, and what does not end one.

use super::*;
use crate::plan::records::{Event, HoldKind};

fn old() -> Policy {
    source([allow("web", &[80])])
}

/// A host that has rolled back the opening of port 5432.
fn rolled_back() -> Machine {
    let mut host = following(old());
    host.publish(source([allow("db", &[5432]), allow("web", &[80])]));
    host.run(&SYNC);
    assert_eq!(host.run(&ROLLBACK).authority, Some(Authority::Command));
    assert!(hold(&host) == Some(HoldKind::Rollback) && !host.admits(5432));
    host
}

fn hold(host: &Machine) -> Option<HoldKind> {
    host.records.hold.as_ref().map(|hold| hold.kind)
}

#[test]
fn a_held_host_takes_only_pins_and_repairs() {
    let mut host = rolled_back();
    host.approve_all();
    host.settings.pins.push(pin("health", 9000));
    host.kernel.tables.clear();
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Waiting]);
    assert!(host.admits(80) && host.admits(9000) && !host.admits(5432) && hold(&host).is_some());
}

#[test]
fn resume_ends_any_hold_and_syncs() {
    for request in [Request::Status, HOLD, Request::Disable] {
        let mut host = rolled_back();
        host.run(&request);
        host.run(&Request::Resume { dry_run: true });
        assert!(hold(&host).is_some());
        host.run(&RESUME);
        assert!(hold(&host).is_none() && host.admits(5432) && !host.admits(8080));
        assert_eq!(host.logged(Event::Resume), 1);
    }
}

#[test]
fn a_rollbacks_hold_ends_once_the_source_asks_for_what_is_live() {
    let mut host = rolled_back();
    host.add_by_hand(Allow, 9000);
    host.publish(old());
    host.run(&Request::Status);
    assert!(hold(&host).is_some());
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Drift]);
    assert_eq!(hold(&host), None);
}

#[test]
fn an_invalid_source_or_a_reboot_ends_no_hold() {
    let mut host = rolled_back();
    host.policy = None;
    host.run(&SYNC);
    host.reboot();
    host.run(&Request::Restore);
    assert!(hold(&host).is_some() && host.admits(80) && !host.admits(5432));
}

#[test]
fn a_hold_by_hand_ends_only_by_hand() {
    let mut host = rolled_back();
    host.run(&HOLD);
    host.run(&ROLLBACK);
    host.publish(old());
    host.run(&SYNC);
    assert_eq!(hold(&host), Some(HoldKind::Manual));
}

#[test]
fn a_rolled_back_feed_keeps_the_hold() {
    let banning = |members| {
        with_set(
            source([allow("web", &[80]), rule("ban", Deny, from_set("bad", tcp(&[])))]),
            "bad",
            members,
        )
    };
    let mut host = following(banning(&[3]));
    host.settings.feeds.push("bad".parse().unwrap());
    host.publish(banning(&[1, 3]));
    host.run(&SYNC);
    host.run(&Request::Rollback { to: Some("2".into()), exact: false, dry_run: false });
    host.run(&SYNC);
    assert!(hold(&host).is_some() && host.admits(80));
}

#[test]
fn a_disabled_host_stays_empty_until_a_rollback_turns_that_into_a_hold() {
    for (held_too, ends) in [(false, true), (true, false)] {
        let mut host = following(old());
        host.run(&Request::Disable);
        if held_too {
            host.run(&HOLD);
        }
        host.run(&SYNC);
        host.run(&Request::Restore);
        assert!(host.kernel.tables.is_empty() && hold(&host) == Some(HoldKind::Disabled));
        host.run(&ROLLBACK);
        assert!(hold(&host) == Some(HoldKind::Rollback) && !host.admits(5432));
        host.run(&SYNC);
        assert_eq!(hold(&host).is_none(), ends);
    }
}

#[test]
fn a_rollback_that_fails_leaves_the_hold_as_it_was() {
    let mut host = about_to_close_the_database();
    host.failing = [Attempt::Change, Attempt::BareChange].map(|it| (it, Cause::Refused)).into();
    assert!(host.run(&ROLLBACK).refusal.is_some() && host.run(&Request::Disable).refusal.is_some());
    assert_eq!(hold(&host), None);
}
