//! What is tried next when the kernel or the disk refuses a step.

use super::Attempt::*;
use super::*;
use crate::ruleset::names::RECORDER_COMMENT;

/// A host with an approved removal, an addition and a new pin to apply, where some attempts fail.
fn sync_with(failing: &[(Attempt, Cause)]) -> (Machine, Ran) {
    let mut host = about_to_close_the_database();
    host.approve_all();
    host.publish(source([allow("mail", &[25]), allow("web", &[80])]));
    host.settings.pins.push(pin("health", 9000));
    host.failing = failing.into();
    let ran = host.run(&SYNC);
    (host, ran)
}

fn open_ports(host: &Machine) -> Vec<u16> {
    [25, 5432, 9000].into_iter().filter(|port| host.admits(*port)).collect()
}

#[test]
fn an_approval_that_fails_its_check_is_rejected_and_blocks_nothing() {
    let (host, ran) = sync_with(&[(Check, Cause::Refused)]);
    assert_eq!((ran.rulings(), ran.attempts), (vec![ApprovalState::Rejected], vec![Check, Change]));
    assert!(open_ports(&host) == [25, 5432, 9000] && ran.summary.error.is_some());
}

#[test]
fn a_change_that_the_kernel_refuses_is_tried_without_counting_rules() {
    let (host, ran) = sync_with(&[(Change, Cause::Refused)]);
    assert_eq!(ran.attempts.last(), Some(&BareChange));
    assert!(open_ports(&host) == [25, 9000] && ran.summary.error.is_none());
}

#[test]
fn a_rescue_that_the_kernel_refuses_is_tried_without_counting_rules() {
    let flags = vec![("port".into(), "9000".into())];
    for request in [ROLLBACK, Request::Emergency { action: Allow, flags, reason: None }] {
        let (mut host, _) = sync_with(&[]);
        assert!(host.has_rule(RECORDER_COMMENT));
        host.failing.push((Change, Cause::Refused));
        let ran = host.run(&request);
        assert_eq!((ran.attempts, ran.refusal), (vec![Change, BareChange], None));
        assert!(ran.summary.changed && !host.has_rule(RECORDER_COMMENT));
    }

    let (mut host, _) = sync_with(&[]);
    host.reboot();
    host.failing.push((Repair, Cause::Refused));
    assert_eq!(host.run(&Request::Restore).attempts, [Repair, BareRepair]);
    assert_eq!(open_ports(&host), [25, 9000]);
}

#[test]
fn after_a_failed_change_the_pins_are_still_put_right_and_the_approval_is_kept() {
    let refused = [(Change, Cause::Refused), (BareChange, Cause::Refused)];
    for failing in [&[(Change, Cause::Other)][..], &refused] {
        let (mut host, ran) = sync_with(failing);
        assert_eq!(
            (ran.rulings(), ran.authority),
            (vec![ApprovalState::Waiting], Some(Authority::Safe))
        );
        assert!(open_ports(&host) == [5432, 9000] && ran.summary.error.is_some());
        host.failing.clear();
        assert!(host.run(&SYNC).alerts.is_empty() && open_ports(&host) == [25, 9000]);
    }
}

#[test]
fn when_every_attempt_fails_the_pass_is_refused_and_changes_nothing() {
    let all = [Check, Change, BareChange, Repair, BareRepair];
    let (host, ran) = sync_with(&all.map(|attempt| (attempt, Cause::Refused)));
    assert_eq!(ran.attempts, all);
    assert!(ran.refusal.is_some() && open_ports(&host) == [5432]);
}

#[test]
fn nothing_more_is_tried_when_the_tables_are_locked() {
    for attempt in [Check, Change] {
        let (host, ran) = sync_with(&[(attempt, Cause::Forbidden)]);
        assert_eq!(ran.attempts.last(), Some(&attempt));
        assert!(ran.refusal.is_some() && open_ports(&host) == [5432]);
    }
}

#[test]
fn no_counting_rule_outlasts_a_set_that_it_looks_in() {
    let ban = rule("ban", Deny, from_set("bad", tcp(&[80])));
    let mut host = following(with_set(source([ban, allow("web", &[80])]), "bad", &[1]));
    host.delete_by_hand("ban");
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Restrict]);
    host.run(&Request::Emergency {
        action: Allow,
        flags: vec![("port".into(), "1".into())],
        reason: None,
    });
    host.run(&Request::Rollback { to: Some("2".into()), exact: false, dry_run: false });
    assert!(host.has_what_its_rules_name());
}
