//! Approvals that were made for a whole fleet, on hosts that miss commits.

use fastrand::Rng;

use super::*;
use crate::fleet::tests::random::{Model, seeds};
use crate::fleet::{self, Terms, View};
use crate::plan::Commits;
use crate::ruleset::{Ruleset, compile};
use crate::source::Source;
use crate::traffic::Traffic;

const PROVISION: Request = Request::Sync { provision: true, require_commit: None };

/// As `diff --print-approval` makes it for the commit `to`. The first commit is number 1.
fn review(old: &Source, new: &Source, to: usize, additions: bool) -> Option<Approval> {
    let terms =
        Terms { unattended: Unattended::with_additions(additions), ..fleet::tests::terms() };
    let difference = fleet::diff(old, new, &View::default(), &terms).unwrap();
    let items = difference.groups.iter().flat_map(|group| &group.plan.staged.items);
    let items = Vec::from_iter(items.map(|item| item.id));
    (!items.is_empty()).then(|| Approval { hosts: difference.waiting, ..for_step(to, items) })
}

fn for_step(to: usize, items: Vec<Id>) -> Approval {
    let commits = Some(Commits { from: (to - 1).to_string(), to: to.to_string() });
    Approval { commits, ..Approval::of(Target::Items(items.into_iter().collect())) }
}

fn dropped(ruleset: &Ruleset) -> Traffic {
    Cache::default().dropped_remotely(ruleset).without_loopback()
}

/// What the commits of the approvals that `host` has, and that are for it, close there.
fn shown(host: &Machine) -> Traffic {
    let steps = host.approvals.iter().filter(|it| it.is_for(&host.labels));
    Traffic::union_of(steps.filter_map(|it| it.commits.as_ref()).map(|Commits { from, to }| {
        let at = |commit: &str| {
            dropped(&compile(Some(&host.commits.policy(commit).unwrap().0), &host.settings.pins))
        };
        &at(to) - &at(from)
    }))
}

/// Syncs, and gives how many items wait.
fn sync_within_what_was_shown(host: &mut Machine, story: &str) -> usize {
    let before = dropped(&host.kernel);
    let ran = host.run(&SYNC);
    assert_eq!(ran.summary.error, None, "{story}");
    assert!((&dropped(&host.kernel) - &before).is_within(&shown(host)), "{story}");
    ran.staged.len()
}

#[test]
fn each_host_converges_once_it_has_every_approval_and_never_cuts_what_none_showed() {
    let mut late = 0;
    for seed in seeds(6) {
        let mut rng = Rng::with_seed(seed);
        let (mut model, additions) = (Model::new(&mut rng, seed % 2 == 0), seed % 5 > 0);
        let (mut story, mut sources) =
            (format!("seed {seed}\n{}", model.yaml()), vec![model.source()]);
        let mut approvals = Vec::new();
        for to in 2..7 {
            (0..rng.usize(1..4)).for_each(|_| model.edit(&mut rng));
            sources.push(model.source());
            approvals.push(review(&sources[to - 2], &sources[to - 1], to, additions));
            story += &format!("\n# commit {to}\n{}", model.yaml());
        }

        for labels in model.configs().into_iter().take(3) {
            let (mut host, mut story) = (Machine::new(), format!("{story}\n{labels:?}"));
            (host.labels, host.settings.additions) = (labels, additions);
            host.publish(sources[0].policy_for(&host.labels).unwrap());
            host.run(&PROVISION);
            let mut undelivered = Vec::new();
            for (at, (source, approval)) in sources[1..].iter().zip(&approvals).enumerate() {
                host.publish(source.policy_for(&host.labels).unwrap());
                undelivered.extend(approval.clone());
                host.approvals.extend(undelivered.extract_if(.., |_| rng.u8(..3) == 0));
                if rng.u8(..3) == 0 {
                    story += &format!("\nsync at {} with {} files", at + 2, host.approvals.len());
                    sync_within_what_was_shown(&mut host, &story);
                }
            }
            rng.shuffle(&mut undelivered);
            for approval in undelivered {
                late += sync_within_what_was_shown(&mut host, &story);
                story += &format!("\nthen {:?}", approval.commits);
                host.approvals.push(approval);
            }
            // What one pass grants can make other items, which the next one grants.
            let is_done = (0..3).any(|_| sync_within_what_was_shown(&mut host, &story) == 0);
            let ran = host.run(&Request::Status);
            let lines =
                host.records.state.iter().flat_map(|it| it.staged.values().map(|it| &it.line));
            assert!(is_done, "{story}\n{:?}\n{:?}", Vec::from_iter(lines), ran.summary.approvals);
            let wanted = compile(host.policy.as_ref(), &host.settings.pins);
            assert!(dropped(&host.kernel) == dropped(&wanted), "{story}");
        }
    }
    assert!(late > 0, "no host ever had to catch up");
}

/// A host at the first of `policies`, with the others published since, and each one's approval.
fn behind(policies: &[Policy]) -> (Machine, Vec<Approval>) {
    let mut host = following(policies[0].clone());
    let steps = policies.windows(2).zip(2..).map(|(pair, to)| {
        let mut punctual = following(pair[0].clone());
        punctual.publish(pair[1].clone());
        host.publish(pair[1].clone());
        for_step(to, punctual.run(&SYNC).ids())
    });
    let approvals = steps.collect();
    (host, approvals)
}

fn reasons(ran: &Ran) -> String {
    ran.summary.approvals.iter().map(|file| format!("{}\n", file.reason)).collect()
}

#[test]
fn a_host_that_missed_commits_names_the_missing_step_and_spends_all_approvals_at_once() {
    let (mut host, approvals) =
        behind(&[&[1, 2, 3, 4][..], &[1, 2, 3], &[1, 2], &[1]].map(|it| source([allow("a", it)])));
    for (held, missing) in [([1, 2], "1 to 2"), ([0, 2], "2 to 3"), ([0, 1], "3 to 4")] {
        host.approvals = held.map(|at| approvals[at].clone()).into();
        let ran = host.run(&SYNC);
        assert!(
            reasons(&ran).contains(&format!("an approval for the change from {missing}")),
            "{}",
            reasons(&ran)
        );
        assert!(host.admits(2) && host.admits(4));
    }
    host.approvals = approvals;
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Spent; 3]);
    assert!(host.admits(1) && !host.admits(2));

    host.run(&ROLLBACK);
    assert_eq!(host.run(&RESUME).kinds(), [Kind::Remove]);
    assert!(host.admits(4));
}

#[test]
fn an_approval_with_commits_covers_nothing_that_waited_before_and_no_hand_edit() {
    let rules = [allow("a", &[1]), allow("b", &[2]), allow("c", &[3])];
    let (mut host, approvals) = behind(&[0, 1, 2].map(|gone| source(rules[gone..].to_vec())));
    host.add_by_hand(Allow, 9);
    let all = host.run(&SYNC).ids();
    host.approvals = vec![Approval { target: for_step(3, all).target, ..approvals[1].clone() }];
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Drift, Kind::Remove]);
    assert_eq!([1, 2, 9].map(|port| host.admits(port)), [true, false, true]);
}

#[test]
fn an_item_waits_if_it_would_close_more_here_than_its_review_showed() {
    let (narrow, wide) = (allow("narrow", &[1]), allow("wide", &[1, 2]));
    let (mut host, approvals) = behind(&[source([narrow.clone(), wide.clone()]), source([wide])]);
    host.add_by_hand(Deny, 1);
    let chains = &mut host.kernel.table_mut(crate::ruleset::POLICY_TABLE).unwrap().chains;
    let at = |name: &str| chains.iter().position(|chain| chain.name == name).unwrap();
    let [denies, allows] =
        [Deny, Allow].map(|it| at(&crate::ruleset::names::rule_chain(Direction::Inbound, it).name));
    let drop = chains[denies].rules.remove(0);
    chains[allows].rules.insert(1, drop);

    host.approvals = approvals;
    let ran = host.run(&SYNC);
    assert!(
        reasons(&ran).contains("would also close inbound tcp 1, which no review showed"),
        "{}",
        reasons(&ran)
    );
    assert!(host.admits(1));
}

#[test]
fn an_approval_counts_only_on_its_hosts_and_within_its_window() {
    let mut host = about_to_close_the_database();
    let hosts = vec![policy::hosts::Selector::of_labels(&[("env".into(), "test".into())].into())];
    let not_before = host.now.checked_add(std::time::Duration::from_secs(7200)).ok();
    host.approvals = vec![Approval { hosts, not_before, ..host.approval() }];
    let ran = host.run(&SYNC);
    assert_eq!(ran.rulings(), [ApprovalState::NotForThisHost]);
    assert_eq!(ran.alerts.len(), 1);

    host.labels.insert("env".into(), "Test".into());
    host.wait(7199);
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Waiting]);
    host.wait(1);
    assert_eq!(host.run(&SYNC).rulings(), [ApprovalState::Spent]);
    assert!(!host.admits(5432));
}

#[test]
fn commits_that_each_apply_by_themselves_need_no_approval_of_their_own() {
    let steps = [
        ("old", &[1][..], &[7, 8][..]),
        ("new", &[1], &[7, 8]),
        ("new", &[1, 2], &[7, 8]),
        ("new", &[1, 2], &[7]),
    ];
    let (mut host, approvals) =
        behind(&steps.map(|(name, one, other)| source([allow(name, one), allow("other", other)])));
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Remove; 2]);
    host.approvals = vec![approvals[2].clone()];
    assert_eq!(host.run(&SYNC).kinds(), []);
    assert!(!host.has_rule("old") && host.admits(1));
}

#[test]
fn a_removal_that_closes_nothing_still_needs_its_own_approval() {
    let rules = [allow("covered", &[1]), allow("other", &[7]), allow("wide", &[1, 2])];
    let keep = |kept: &[usize]| source(kept.iter().map(|at| rules[*at].clone()));
    for (middle, approved) in [([1, 2], 1), ([0, 2], 0)] {
        let (mut host, approvals) = behind(&[keep(&[0, 1, 2]), keep(&middle), keep(&[2])]);
        host.approvals = vec![approvals[approved].clone()];
        assert_eq!(host.run(&SYNC).kinds(), [Kind::Remove]);
        assert!(host.has_rule("covered") && !host.has_rule("other"));
    }
}

#[test]
fn an_approval_does_not_cover_a_later_commit_that_asks_for_the_same_again() {
    let [with, without] = [source([allow("a", &[1])]), source([])];
    let (mut host, approvals) = behind(&[with.clone(), without.clone(), with, without]);
    host.approvals = vec![approvals[0].clone()];
    assert!(reasons(&host.run(&SYNC)).contains("the change from 3 to 4") && host.admits(1));
    host.approvals.push(approvals[2].clone());
    assert!(host.run(&SYNC).kinds().is_empty() && !host.admits(1));
}

#[test]
fn a_cut_that_was_reverted_needs_no_approval() {
    let ports = [&[1, 2, 3][..], &[1, 2], &[2], &[1, 2], &[1]];
    let (mut host, approvals) = behind(&ports.map(|it| source([allow("a", it)])));
    host.approvals = vec![approvals[0].clone(), approvals[3].clone()];
    assert_eq!(host.run(&SYNC).kinds(), []);
}

#[test]
fn a_spent_approval_does_not_open_what_came_and_went_after_it() {
    let guarded = [rule("no", Deny, from_set("s", tcp(&[2]))), allow("b", &[2])];
    let (mut host, approvals) =
        behind(&[source([allow("a", &[1])]), source([])].map(|it| with_set(it, "s", &[1, 2])));
    host.approvals = approvals;
    for members in [&[1, 2][..], &[2]] {
        host.run(&SYNC);
        host.publish(with_set(source(guarded.clone()), "s", members));
    }
    assert_eq!(host.run(&SYNC).kinds(), [Kind::Remove]);
    assert!(!host.admits(2));
}

#[test]
fn after_a_squash_merge_a_later_commit_does_not_count_as_reviewed() {
    let open =
        Policy { defaults: Defaults { inbound: Allow, ..Defaults::default() }, ..source([]) };
    let (mut host, mut approvals) = behind(&[open, source([allow("a", &[1])]), source([])]);
    approvals[0].commits.as_mut().unwrap().to = "99".into();
    host.approvals = vec![approvals[0].clone()];
    assert!(host.run(&SYNC).kinds() == [Kind::Restrict] && host.admits(1));
    host.approvals = approvals;
    assert!(host.run(&SYNC).kinds().is_empty() && !host.admits(1));
}
