//! What is in the kernel stays in force, whoever put it there.

use std::fs;
use std::net::Ipv4Addr;

use crate::crowd::Crowd;
use crate::harness::*;
use crate::machine::{Release, install, reinstall, serving_web, web, without_a_gap};
use crate::takeover::across_upgrades;

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn a_settled_host_stays_settled_even_if_additions_need_approval() {
    scenario(|host| {
        let source = serving_web(Source::sealed())
            .set("office", &[OFFICE])
            .allow("admin", "port: 81, from: office")
            .rule("mail", &format!("match: {{ port: 25 }}, except: {{ from: [{STRANGER}] }}"))
            .rule("api", "match: { port: 82 }, limit: { rate: 100/second }, log: true")
            .allow("dns", "direction: outbound, port: 53")
            .allow("inner", "direction: forward, port: 83");
        let open =
            [inbound(81).from(OFFICE), inbound(25), inbound(82), outbound(53), forwarded(83)];
        let closed = [inbound(81), inbound(25).from(STRANGER), outbound(54), forwarded(84)];
        host.assert_open(&closed);

        let before = || {
            host.deploy(&source);
            host.configure("reconcile.auto_apply.additions", false);
        };
        across_upgrades(host, before, |()| {
            assert!(host.status().settled().alerts.is_empty());
            host.plan().settled();
            host.assert_open(&open);
            host.assert_closed(&closed);
        });
    });
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn hand_rules_keep_working_and_go_by_their_old_ids() {
    scenario(|host| {
        let opened = [inbound(9000), inbound(9001)];
        let blocked = [inbound(80).from(STRANGER), inbound(80).from(OFFICE).over(Family::V4)];
        host.assert_open(&[&opened[..], &blocked].concat());

        let before = || {
            host.deploy(web());
            host.add_by_hand("input tcp dport 9000 accept");
            host.add_by_hand(&format!("input_deny ip saddr {} drop", OFFICE.v4));
            host.fwagent("allow --port 9001 --reason INC-1").exits(0);
            let Address { v4, v6, .. } = STRANGER;
            host.fwagent(&format!("block --from {v4},{v6} --reason INC-2")).exits(0);
            host.sync()
        };
        across_upgrades(host, before, |old| {
            host.assert_open(&opened);
            host.assert_closed(&blocked);
            host.assert_open(&[inbound(22).from(STRANGER), inbound(22).from(OFFICE)]);
            host.fwagent("log").says("INC-1").says("INC-2");

            host.approve(&old);
            host.sync().settled();
            host.assert_closed(&opened);
            host.assert_open(&blocked);
        });
    });
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn a_hand_made_base_chain_still_spares_the_pins_and_goes_by_its_old_id() {
    scenario(|host| {
        host.assert_open(&[inbound(81)]);
        let before = || {
            host.deploy(web().allow("admin", "port: 81"));
            for table in ["fwagent", "fwagent_protected"] {
                let chain = "type filter hook input priority 10; th dport { 22, 81, 51820 } drop";
                host.nft(&format!("table inet {table} {{ chain mine {{ {chain}; }}; }}"));
            }
            host.sync().waits(&["drift", "drift"])
        };
        across_upgrades(host, before, |old| {
            host.assert_closed(&[inbound(81)]);
            host.approve(&old);
            host.sync().settled();
            host.assert_open(&[inbound(81)]);
        });
    });
}

#[test]
#[ignore = "needs the last release: make test-upgrade"]
fn the_old_clone_serves_while_the_server_is_away_and_then_follows_it() {
    scenario(|host| {
        let before = || {
            host.deploy(web());
            host.git("rev-parse HEAD")
        };
        across_upgrades(host, before, |commit| {
            fs::rename(REPO, "away").unwrap();
            assert_eq!(host.status().settled().commit.as_ref(), Some(&commit));
            fs::rename("away", REPO).unwrap();

            host.commit(web().allow("admin", "port: 81"));
            host.fwagent(&format!("sync --require-commit {commit}")).exits(0).never_says("force");
            host.assert_open(&[inbound(81)]);
        });
    });
}

#[test]
#[ignore = "needs the last release, and root or net.core.wmem_max of 16 MiB: make test-upgrade"]
fn a_split_set_keeps_its_parts_and_its_staged_removal() {
    scenario_with(Privilege::RootIfPossible, |host| {
        let source = web().deny("ban", "from: abusers");
        let source = format!("{source}sets: {{ abusers: {{ file: abusers.txt }} }}");
        let members = (0..33_000).map(|at| format!("{}\n", Ipv4Addr::from(0x0b00_0000 + at * 2)));
        let (members, list) = (String::from_iter(members), format!("{REPO}/abusers.txt"));
        let banned = [inbound(80).from(STRANGER).over(Family::V4)];
        host.assert_open(&banned);

        let before = || {
            write(&list, format!("{members}{}\n", STRANGER.v4));
            host.commit(&source);
            host.fwagent("sync --provision").exits(0);
            write(&list, &members);
            host.commit_work_tree();
            host.sync().waits(&["remove"])
        };
        across_upgrades(host, before, |old| {
            let sets = host.run("nft --terse list ruleset").stdout;
            assert_eq!(sets.matches("set abusers_v4-").count(), 3);
            host.assert_closed(&banned);
            host.approve(&old);
            host.assert_open(&banned);
        });
    });
}

#[test]
#[ignore = "needs the last release, and root or net.core.wmem_max of 16 MiB: make test-upgrade"]
fn a_long_chain_becomes_a_tree_with_the_same_verdicts_and_its_old_snapshots_still_load() {
    scenario_with(Privilege::RootIfPossible, |host| {
        for seed in seeds(0..1) {
            let mut rng = fastrand::Rng::with_seed(seed);
            reinstall(host, Release::Old);
            let first = Crowd::new(host, &mut rng);
            let second = first.changed(&mut rng, 'r');
            write(format!("{REPO}/web.yaml"), web().to_string());
            host.deploy(&first);
            host.deploy(&second);
            let snapshot = host.snapshots().remove(1);
            host.add_by_hand("input tcp dport 9000 accept");
            let old = host.sync().waits(&["drift"]);
            second.assert_on(host);

            install(host, Release::New);
            without_a_gap(host, || assert_eq!(host.sync().plan_id(), old.plan_id()));
            assert!(host.ruleset().contains("chain _rules_input_"));
            second.assert_on(host);
            host.assert_open(&[inbound(9000)]);

            host.fwagent(&format!("rollback --to {snapshot}")).exits(0);
            first.assert_on(host);
        }
    });
}
