//! A long chain is held as a tree, and every packet fares as it would in the plain chain.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::crowd::{Crowd, LONE_PORTS};
use crate::harness::*;
use crate::pieces::many;

fn branches(host: &Host) -> usize {
    host.ruleset().matches("\tchain _rules_").count()
}

fn chain_of(host: &Host, rule: &str) -> String {
    host.rules_named(rule)[0]["chain"].as_str().unwrap().into()
}

/// Lets the source's rules go, and leaves the hand edits.
fn change(host: &Host, crowd: &Crowd) {
    host.commit(crowd);
    let report = host.sync();
    let items = report.items().iter().filter(|item| item.kind != "drift");
    let flags = String::from_iter(items.map(|item| format!(" --item {}", item.id)));
    host.fwagent(&format!("approve --max-removals 1000{flags}")).exits(0);
}

/// Runs `story` for each seed, on a host with a new crowd of rules.
fn with_crowds(story: impl Fn(&Host, &mut Rng, Crowd)) {
    scenario_with(Privilege::RootIfPossible, |host| {
        for seed in seeds(0..1) {
            eprintln!("\n# seed {seed}");
            host.reboot();
            run(&format!("rm -rf {STATE}"));
            let mut rng = Rng::with_seed(seed);
            let crowd = Crowd::new(host, &mut rng);
            story(host, &mut rng, crowd);
        }
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn verdicts_are_those_of_the_source_through_changes_rollbacks_reloads_and_reboots() {
    with_crowds(|host, rng, first| {
        host.deploy(&first);
        assert!(branches(host) > 10);
        first.assert_on(host);
        let (second, tree) = (first.changed(rng, 'r'), host.contents());
        host.deploy(&second);
        second.assert_on(host);

        host.nft(&format!("flush ruleset\n{}", host.ruleset()));
        host.sync().settled();
        second.assert_on(host);

        host.reboot();
        host.fwagent("restore").exits(0);
        second.assert_on(host);
        run(&format!("rm -rf {STATE}"));
        host.sync().settled();
        second.assert_on(host);

        // The tree depends on the rules alone, and not on how the host came by them.
        host.deploy(&first);
        host.assert_contents(&tree);
        let _daemon = host.start_daemon();
        host.deploy(&second);
        second.assert_on(host);
        // The additions and the approved rest have a snapshot each.
        host.fwagent(&format!("rollback --to {}", host.snapshots()[1])).exits(0);
        first.assert_on(host);
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn hand_edits_in_the_trunk_and_the_branches_keep_their_effect_until_they_are_approved_away() {
    with_crowds(|host, rng, first| {
        let [cut, shadowed, deleted, flushed] =
            rng.choose_multiple(LONE_PORTS.step_by(2), 4).try_into().unwrap();
        let opened = [inbound(9000), inbound(cut + 1)];
        let blocked = [inbound(cut), inbound(shadowed)];
        let (kept, unreached) = ([inbound(deleted), inbound(flushed)], [inbound(9001)]);
        host.assert_open(&[&opened[..], &blocked, &kept, &unreached].concat());
        host.deploy(&first);
        let _daemon = rng.bool().then(|| host.start_daemon());

        host.delete_rules_named(&format!("lone-{deleted}"));
        host.sync().settled();
        host.nft(&format!(
            "flush chain inet fwagent {}",
            chain_of(host, &format!("lone-{flushed}"))
        ));
        host.sync().settled();
        let branch = chain_of(host, &format!("lone-{cut}"));
        assert!(branch.starts_with("_rules_input_"));
        host.nft(&format!(
            "insert rule inet fwagent {branch} tcp dport {cut} drop
             add rule inet fwagent {branch} tcp dport {{ {}, 9001 }} accept
             add rule inet fwagent input tcp dport 9000 accept
             add rule inet fwagent input_deny tcp dport {shadowed} drop",
            cut + 1
        ));
        let assert_edited = |crowd: &Crowd| {
            crowd.assert_on(host);
            host.assert_open(&[opened, kept].concat());
            host.assert_closed(&[&blocked[..], &unreached].concat());
        };
        assert_edited(&first);
        let ids =
            |report: Report| BTreeSet::from_iter(report.items().iter().map(|it| it.id.clone()));
        let drift = ids(host.sync().waits(&["drift"; 4]));

        // In a chain with a hand rule, new rules go last whatever their names.
        let second = first.changed(rng, 's');
        change(host, &second);
        assert_edited(&second);
        let report = host.sync();
        assert_eq!(ids(host.sync()), drift);

        host.approve(&report);
        second.assert_on(host);
        host.assert_open(&blocked);
        host.assert_closed(&opened);
        host.fwagent("rollback").exits(0);
        assert_edited(&second);
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_rule_keeps_its_count_when_it_moves_and_few_rules_are_a_plain_chain() {
    scenario_with(Privilege::RootIfPossible, |host| {
        let packets = || {
            let exprs = host.rules_named("port-2100")[0]["expr"].take();
            exprs.as_array().unwrap().iter().find_map(|it| it["counter"]["packets"].as_u64())
        };
        let with = |count: u16| Source::closed().allow_each(2000..2000 + count);
        host.deploy(with(200));
        let _daemon = host.start_daemon();
        assert_eq!(branches(host), 0);
        host.assert_open(&[inbound(2100)]);

        host.deploy(with(201));
        assert_ne!(chain_of(host, "port-2100"), "input");
        assert_eq!(packets(), Some(2));
        host.assert_open(&[inbound(2100)]);

        host.deploy(with(150));
        assert_eq!((branches(host), packets()), (0, Some(4)));
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn g11_a_branch_that_is_moved_to_another_chain_is_drift_and_its_rules_are_missing() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(2100), forwarded(2100)]);
        let deny =
            |source: Source, port| source.deny(&format!("d{port}"), &format!("port: {port}"));
        host.deploy((2000..2250).fold(Source::open(), deny));
        for other in ["forward_deny", "input"] {
            let branch = chain_of(host, "d2100");
            let listing = host.run("nft --handle list chain inet fwagent input_deny").stdout;
            let jump = listing.lines().find(|line| line.contains(&branch)).unwrap();
            let (rule, handle) = jump.split_once('#').unwrap();
            host.nft(&format!("delete rule inet fwagent input_deny {handle}"));
            host.add_by_hand(&format!("{other} {rule}"));

            let report = host.sync();
            assert!(report.items().iter().any(|item| item.kind == "drift"), "in {other}");
            host.approve(&report);
            host.sync().settled();
            host.assert_closed(&[inbound(2100)]);
            host.assert_open(&[forwarded(2100)]);
        }
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_repair_does_not_wait_for_the_end_of_a_long_reading() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.configure("source.interval", "1h");
        host.deploy(Source::closed().allow_each(20_000..26_000));
        let (chains, pins) = (branches(host), "chain inet fwagent_protected before_input");
        let daemon = host.start_daemon();
        host.sync().settled();

        // Each request to the kernel now takes 0.1 s, so that a whole reading takes over ten.
        let slowly = "-o requests -e trace=sendmsg -e inject=sendmsg:delay_enter=100ms";
        let requests = || read("requests").matches("sendmsg(").count();
        write("requests", "");
        host.start(&format!("strace -p {} {slowly}", daemon.pid()));
        let status = format!("/proc/{}/status", daemon.pid());
        eventually("strace has attached", || !read(&status).contains("TracerPid:\t0\n"));
        host.drop_approval("stale.yaml", "plan: 0123456789abcdef");
        eventually("a reading has begun", || requests() > 10);

        host.nft(&format!("flush {pins}"));
        eventually("the pin is back", || host.list(pins).contains("dport 22"));
        // A whole reading would have taken one for each chain.
        assert!(requests() < chains, "{} requests for {chains} chains", requests());
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn the_events_of_a_large_commit_of_our_own_bring_no_warning() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.deploy(many(20_000..30_000));
        host.under_churn(|| host.fwagent("disable").exits(0).never_says("events were lost"));
        assert!(!host.ruleset().contains("fwagent"));
    });
}
