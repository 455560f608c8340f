//! The table in docs/approvals.md, row by row.

use super::*;
use crate::plan::records::AlertKind;
use crate::policy::{Limit, Period};

fn web() -> Machine {
    following(source([allow("web", &[80, 443])]))
}

/// Publishes `policy` and syncs. Gives whether rules changed, and what waits.
fn sync_to(host: &mut Machine, policy: Policy) -> (bool, Vec<Kind>) {
    host.publish(policy);
    let ran = host.run(&SYNC);
    assert!(matches!(ran.authority, None | Some(Authority::Safe)));
    (ran.summary.changed, ran.kinds())
}

fn limited(count: u32, per_source: bool, rule: policy::Rule) -> policy::Rule {
    policy::Rule {
        limit: Some(Limit { count, period: Period::Second, burst: 5, per_source }),
        ..rule
    }
}

fn alerts_of_drift(ran: &Ran) -> bool {
    ran.alerts.iter().any(|alert| alert.kind == AlertKind::Drift)
}

#[test]
fn a_new_allow_a_gain_and_a_new_pin_apply() {
    let mut host = web();
    host.settings.pins.push(pin("health", 9000));
    let wider = source([allow("db", &[5432]), allow("web", &[80, 443, 8443])]);
    assert_eq!(sync_to(&mut host, wider), (true, vec![]));
    assert!([5432, 8443, 9000].into_iter().all(|port| host.admits(port)));
}

#[test]
fn what_changes_no_verdict_applies() {
    let mut host = web();
    assert_eq!(sync_to(&mut host, source([allow("www", &[80, 443])])), (true, vec![]));
    assert!(host.has_rule("www") && !host.has_rule("web"));

    let (description, log) = (Some("the shop".into()), true);
    let logged = policy::Rule { description, log, ..allow("www", &[80, 443]) };
    assert_eq!(sync_to(&mut host, source([logged.clone()])), (true, vec![]));

    host.add_by_hand(Allow, 5432);
    assert_eq!(sync_to(&mut host, source([logged, allow("db", &[5432])])), (true, vec![]));
    assert!(host.has_rule("db") && !host.has_rule("by hand"));
}

#[test]
fn a_deny_that_cuts_nothing_applies() {
    let mut host = web();
    for ports in [&[23][..], &[23, 25]] {
        let policy = source([allow("web", &[80, 443]), rule("old", Deny, tcp(ports))]);
        assert_eq!(sync_to(&mut host, policy), (true, vec![]));
    }
}

#[test]
fn a_deny_a_limit_or_a_default_that_cuts_waits_as_restrict() {
    let waits = (false, vec![Kind::Restrict]);
    let denying = source([allow("web", &[80, 443]), rule("plain", Deny, tcp(&[80]))]);
    assert_eq!(sync_to(&mut web(), denying), waits);

    let at_most = |count| source([limited(count, false, allow("web", &[80]))]);
    assert_eq!(sync_to(&mut following(at_most(10)), at_most(5)), waits);

    let open = Defaults { inbound: Allow, ..Defaults::default() };
    let mut host = following(Policy { defaults: open, ..source([allow("web", &[80])]) });
    assert_eq!(sync_to(&mut host, source([allow("web", &[80])])), waits);
    assert!(host.admits(5432));
}

#[test]
fn more_senders_on_a_shared_limit_wait_unless_it_is_per_source() {
    for (per_source, outcome) in [(false, (false, vec![Kind::Restrict])), (true, (true, vec![]))] {
        let shared_by = |members| {
            let api = limited(10, per_source, rule("api", Allow, from_set("users", tcp(&[80]))));
            with_set(source([api]), "users", members)
        };
        assert_eq!(sync_to(&mut following(shared_by(&[1])), shared_by(&[1, 3])), outcome);
    }
}

#[test]
fn senders_who_only_leave_a_feed_may_share_a_limit() {
    let banning = |members| {
        let ban = rule("ban", Deny, from_set("bad", tcp(&[])));
        with_set(source([ban, limited(10, false, allow("web", &[80]))]), "bad", members)
    };
    let mut host = following(banning(&[1, 3, 5]));
    host.settings.feeds.push("bad".parse().unwrap());
    host.publish(banning(&[3, 5]));
    assert_eq!(host.run(&SYNC).authority, Some(Authority::Feed));
    assert!(host.admits(80));
}

#[test]
fn a_rule_a_member_or_a_closed_default_that_goes_waits_as_remove() {
    let office = |members| {
        with_set(source([rule("db", Allow, from_set("office", tcp(&[5432])))]), "office", members)
    };
    let open = Defaults { inbound: Allow, ..Defaults::default() };
    for smaller in [source([]), office(&[3]), Policy { defaults: open, ..office(&[1, 3]) }] {
        let mut host = following(office(&[1, 3]));
        let (changed, kinds) = sync_to(&mut host, smaller);
        assert!(!changed && !kinds.is_empty() && kinds.iter().all(|kind| *kind == Kind::Remove));
        assert!(host.admits(5432) && !host.admits(80));
    }
}

#[test]
fn a_rule_that_gains_and_loses_applies_only_the_gain() {
    let mut host = web();
    let shifted = source([allow("web", &[443, 8443])]);
    assert_eq!(sync_to(&mut host, shifted), (true, vec![Kind::Remove]));
    assert!(host.admits(80) && host.admits(8443));
}

#[test]
fn a_gain_that_must_wait_takes_the_loss_with_it() {
    let denying = |port| source([allow("web", &[80, 443]), rule("no", Deny, tcp(&[port]))]);
    let mut host = following(denying(80));
    assert_eq!(sync_to(&mut host, denying(443)), (false, vec![Kind::Remove]));
    assert!(!host.admits(80) && host.admits(443));
}

#[test]
fn an_addition_that_would_open_too_much_waits_with_what_it_depends_on() {
    let mut host = following(source([allow("web", &[80])]));
    let wide = source([allow("all", &[]), allow("web", &[80]), rule("no", Deny, tcp(&[80, 5432]))]);
    assert_eq!(sync_to(&mut host, wide), (false, vec![Kind::Restrict]));
    assert!(!host.admits(5432) && !host.admits(8080));
    host.approve_all();
    host.run(&SYNC);
    assert!(!host.admits(5432) && host.admits(8080));
}

#[test]
fn a_pin_that_the_config_lacks_waits_as_unpin_outside_the_plan() {
    let mut host = web();
    host.settings.pins = vec![pin("ssh2", 2222)];
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Unpin]);
    host.approvals.push(Approval::of(Target::Plan(crate::plan::Staged::default().id())));
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Waiting]);
    assert!(host.admits(22));
    host.approve_all();
    assert!(host.run(&SYNC).staged.is_empty() && !host.admits(22));
}

#[test]
fn a_hand_rule_waits_as_drift_and_keeps_working() {
    let mut host = web();
    host.add_by_hand(Allow, 9000);
    let ran = host.run(&SYNC);
    assert!(ran.kinds() == [Kind::Drift] && alerts_of_drift(&ran) && host.admits(9000));
}

#[test]
fn a_rule_deleted_by_hand_alerts_and_comes_back_as_a_new_one_would() {
    let mut host = following(source([allow("web", &[80, 443]), rule("no", Deny, tcp(&[80]))]));
    host.delete_by_hand("web");
    assert!(alerts_of_drift(&host.run(&SYNC)) && host.admits(443));
    host.delete_by_hand("no");
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Restrict]);
}

#[test]
fn a_lost_table_alerts_and_is_restored_and_extras_are_drift() {
    let losses: [fn(&mut Machine); 3] = [
        |host| host.kernel.tables.clear(),
        |host| host.kernel.tables[0].chains.iter_mut().for_each(|chain| chain.rules.clear()),
        |host| host.kernel.tables[0].handle += 1000,
    ];
    for (lose, has_extra) in losses.into_iter().zip([false, true, true]) {
        let mut host = about_to_close_the_database();
        lose(&mut host);
        host.add_by_hand(Allow, 9000);
        let ran = host.run(&SYNC);
        assert!(alerts_of_drift(&ran) && host.admits(5432) && !host.admits(8080));
        assert_eq!(ran.kinds().contains(&Kind::Drift), has_extra);
    }
}

#[test]
fn without_auto_apply_an_addition_waits_as_add() {
    let mut host = web();
    host.settings.additions = false;
    let more = source([allow("db", &[5432]), allow("web", &[80, 443])]);
    assert_eq!(sync_to(&mut host, more), (false, vec![Kind::Add]));
}

#[test]
fn a_first_sync_cuts_nothing() {
    let mut host = Machine::new();
    assert_eq!(sync_to(&mut host, source([allow("web", &[80])])), (true, vec![Kind::Restrict]));
    assert!(host.has_rule("web") && host.admits(5432));
}
