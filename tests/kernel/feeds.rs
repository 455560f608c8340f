//! Block lists that the host lets follow the source unattended.

use crate::harness::*;

/// A host that takes `abusers` as a feed, with [`usual`] live.
fn subscribe(host: &Host) {
    host.configure("reconcile.auto_apply.feeds", json!(["abusers"]));
    write(format!("{REPO}/abusers.txt"), usual(0));
    host.deploy(with_rule("action: deny, match: { from: abusers }"));
}

fn with_rule(keys: &str) -> String {
    let rules = Source::open().rule("ban", keys);
    format!("sets: {{ abusers: {{ file: abusers.txt }} }}\n{rules}")
}

/// Twenty addresses in each family. Each round drops the oldest pair and brings a new one.
fn usual(round: u32) -> String {
    let pair = |n| format!("198.18.0.{}\n2001:db8:bad:{n}::1\n", n * 2);
    (round..round + 20).map(pair).collect()
}

fn publish(host: &Host, list: &str) -> Report {
    write(format!("{REPO}/abusers.txt"), list);
    host.commit_work_tree();
    host.sync()
}

fn naming(Address { v4, v6, .. }: Address) -> String {
    format!("{v4}\n{v6}\n")
}

#[test]
fn a_feed_changes_fifty_times_unattended_and_rollback_undoes_the_last_real_change() {
    scenario(|host| {
        subscribe(host);
        let web = "  - { name: web, match: { port: 80 } }\n";
        host.deploy(with_rule("action: deny, match: { from: abusers }") + web);
        let snapshots = host.snapshots();

        for round in 1..=50 {
            assert!(publish(host, &usual(round)).settled().changed);
        }
        let live = host.ruleset();
        assert!(live.contains("2001:db8:bad:69::1") && !live.contains("2001:db8:bad:49::1"));
        assert!(snapshots.iter().all(|id| host.snapshots().contains(id)));

        host.fwagent("rollback").exits(0);
        assert!(host.rules_named("web").is_empty() && !host.rules_named("ban").is_empty());
        assert!(host.ruleset().contains("2001:db8:bad:69::1"), "the updates are not undone");

        host.commit(with_rule("action: deny, match: { from: abusers }"));
        publish(host, &usual(51)).settled();
    });
}

#[test]
fn a_list_as_published_blocks_and_frees_with_no_approval() {
    scenario(|host| {
        subscribe(host);
        host.assert_open(&[inbound(80).from(STRANGER)]);

        let Address { v4, v6, .. } = STRANGER;
        let extra = format!("; A header\n\n# A comment\n{v4} ; SBL1\n198.51.100.192/26\r\n{v6}\n");
        publish(host, &(usual(0) + &extra)).settled();
        host.assert_closed(&[inbound(80).from(STRANGER)]);
        host.assert_open(&[inbound(22).from(STRANGER), inbound(80).from(OFFICE)]);

        publish(host, &usual(0)).settled();
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn a_truncated_feed_waits_until_it_is_whole_again() {
    scenario(|host| {
        subscribe(host);
        let first_lines: String = usual(0).split_inclusive('\n').take(18).collect();
        for damaged in [first_lines.as_str(), ""] {
            host.assert_untouched(|| publish(host, damaged).waits(&["remove"]));
        }
        assert!(publish(host, &usual(1)).settled().changed);
    });
}

#[test]
fn a_feed_that_covers_a_private_or_connected_range_waits() {
    scenario(|host| {
        subscribe(host);
        for near in ["10.1.0.0/16", "fd00::/8", "0.0.0.0/0", CLIENT.v4, CLIENT.v6] {
            publish(host, &format!("{}{near}\n", usual(0))).waits(&["restrict"]);
            host.assert_open(&[inbound(80)]);
        }
        host.approve(&publish(host, &(usual(0) + &naming(CLIENT))));
        host.assert_closed(&[inbound(80)]);
        publish(host, &(usual(1) + &naming(CLIENT))).settled();
    });
}

#[test]
fn a_list_that_the_host_does_not_name_as_a_feed_waits() {
    scenario(|host| {
        subscribe(host);
        host.configure("reconcile.auto_apply.feeds", json!([]));
        publish(host, &(usual(0) + &naming(STRANGER))).waits(&["restrict"]);
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn a_feed_in_an_allow_rule_or_an_exception_is_refused() {
    scenario(|host| {
        subscribe(host);
        for misuse in [
            "match: { from: abusers }",
            "match: { port: 80 }, except: { from: abusers }",
            "action: deny, match: { port: 80 }, except: { from: abusers }",
        ] {
            host.commit(with_rule(misuse));
            let sync = host.assert_untouched(|| host.fwagent("sync"));
            sync.exits(1).says("`abusers` is a feed").says("policy.yaml:4");
        }
    });
}

#[test]
fn g2_a_deny_does_not_slip_in_beside_a_feed_update() {
    scenario(|host| {
        subscribe(host);
        let sly = Source::open()
            .deny("ban", "from: abusers")
            .deny("no-calls", "direction: outbound, to: abusers")
            .deny("no-calls-to-one", "direction: outbound, to: 198.19.0.9");
        host.commit(format!("sets: {{ abusers: {{ file: abusers.txt }} }}\n{sly}"));
        let report = publish(host, &(usual(0) + "198.19.0.9\n")).waits(&["restrict"; 2]);
        assert!(report.added("abusers"));
    });
}

#[test]
fn the_undo_of_an_update_stays_until_the_source_takes_that_back() {
    scenario(|host| {
        subscribe(host);
        host.assert_open(&[inbound(80).from(OFFICE)]);
        publish(host, &(usual(0) + &naming(OFFICE))).settled();
        host.assert_closed(&[inbound(80).from(OFFICE)]);

        host.paste(&host.fwagent("status").stdout, "Undo that update").exits(0);
        host.assert_untouched(|| assert!(publish(host, &(usual(1) + &naming(OFFICE))).held));
        host.assert_open(&[inbound(80).from(OFFICE)]);
        publish(host, &usual(0)).settled();
    });
}

#[test]
fn a_plain_rollback_undoes_an_update_that_was_approved() {
    scenario(|host| {
        subscribe(host);
        host.assert_open(&[inbound(80)]);
        host.approve(&publish(host, &(usual(0) + &naming(CLIENT))));
        host.assert_closed(&[inbound(80)]);

        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn an_update_that_cuts_the_way_to_git_undoes_itself_and_the_fix_arrives() {
    scenario(|host| {
        let url = git_daemon(&host.network.outside).replace(CLIENT.v4, OFFICE.v4);
        host.configure("source", json!({ "url": url, "timeout": "3s" }));
        subscribe(host);
        host.deploy(with_rule("action: deny, match: { direction: outbound, to: abusers }"));

        write(format!("{REPO}/abusers.txt"), usual(0) + &naming(OFFICE));
        host.commit_work_tree();
        host.fwagent("sync").exits(1).says("so it was undone");
        host.assert_untouched(|| assert!(host.sync().held));
        publish(host, &usual(0)).settled();
    });
}

#[test]
fn an_update_that_breaks_a_probe_undoes_itself() {
    scenario(|host| {
        subscribe(host);
        let spares_office = format!("! nft list table inet fwagent | grep -qF {}", OFFICE.v4);
        host.configure(
            "verify",
            json!([{ "name": "office", "command": ["sh", "-c", spares_office] }]),
        );

        write(format!("{REPO}/abusers.txt"), usual(0) + &naming(OFFICE));
        host.commit_work_tree();
        host.fwagent("sync").exits(1).says("\"office\" passed before");
        host.assert_open(&[inbound(80).from(OFFICE)]);
    });
}

#[test]
fn g7_an_update_that_cannot_get_its_snapshot_is_not_made() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        subscribe(host);
        disk.fill();
        write(format!("{REPO}/abusers.txt"), usual(1));
        host.commit_work_tree();
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("the disk is full"));
    });
}

#[test]
fn a_network_is_guarded_once_the_daemon_is_on_it_and_while_its_address_is_missing() {
    scenario(|host| {
        subscribe(host);
        let _daemon = host.start_daemon();
        let address =
            |change| host.run(&format!("ip addr {change} 198.19.0.1/24 dev lan0")).exits(0);
        publish(host, &usual(1)).settled();

        address("add");
        publish(host, &(usual(1) + "198.19.0.9\n")).waits(&["restrict"]);
        address("del");
        host.sync().waits(&["restrict"]);
    });
}

#[test]
fn a_block_of_the_feeds_members_does_not_hold_its_updates_up() {
    scenario(|host| {
        subscribe(host);
        host.fwagent("block --direction outbound --to abusers").exits(0);
        assert!(publish(host, &usual(1)).added("abusers"));
    });
}

#[test]
fn g13_the_undo_of_an_update_says_when_it_would_revive_a_hand_rule() {
    scenario(|host| {
        subscribe(host);
        host.add_by_hand("input tcp dport 9000 accept");
        publish(host, &usual(1));
        host.fwagent("status").never_says("also brings back");

        host.nft("flush chain inet fwagent input");
        host.sync();
        host.fwagent("status").says("also brings back the hand edits");
        publish(host, &usual(2));
        host.fwagent("status").never_says("also brings back");
    });
}

#[test]
fn gateways_peers_and_routes_onto_a_link_are_guarded_but_not_what_lies_beyond() {
    scenario(|host| {
        for setup in [
            "addr add 198.19.0.1 peer 198.19.1.0/24 dev lan0",
            "-6 route add 2001:db8:a::/64 dev lan0",
            "route add 198.19.8.0/24 via 198.19.2.1 dev lan0 onlink",
            "route add 198.19.9.0/24 table 7 nexthop via 198.19.3.1 dev lan0 onlink nexthop via 198.19.4.1 dev lan0 onlink",
            "route add blackhole 198.19.10.0/24",
            "route add 198.20.0.0/14 dev lan0",
        ] {
            host.run(&format!("ip {setup}")).exits(0);
        }
        subscribe(host);
        for near in ["198.19.1.7", "2001:db8:a::7", "198.19.2.1", "198.19.4.1", "224.0.0.18"] {
            assert!(!publish(host, &(usual(0) + near)).waits(&["restrict"]).added("abusers"));
        }
        publish(host, &(usual(0) + "198.19.8.7\n198.19.10.7\n198.21.0.7\n")).settled();
    });
}

#[test]
fn g13_a_sync_that_changes_rules_and_a_feed_can_be_undone_whole() {
    scenario(|host| {
        subscribe(host);
        let (rules, office) =
            (with_rule("action: deny, match: { from: abusers }"), [inbound(80).from(OFFICE)]);
        host.assert_open(&office);
        host.commit(rules + "  - { name: web, match: { port: 80 } }\n");

        publish(host, &(usual(0) + &naming(OFFICE))).settled();
        host.paste(&host.fwagent("status").stdout, "Undo it").exits(0);
        host.assert_open(&office);
        assert!(host.rules_named("web").is_empty());

        host.fwagent("resume").exits(0);
        let plain = host.fwagent("rollback").exits(0).says("whose members stay");
        host.assert_closed(&office);
        host.paste(&plain.stdout, "Feeds back too").exits(0);
        host.assert_open(&office);
        host.fwagent("rollback").exits(0).never_says("members stay");
    });
}

#[test]
fn a_plain_rollback_after_another_kind_leaves_later_updates() {
    scenario(|host| {
        subscribe(host);
        let stranger = [inbound(80).from(STRANGER)];
        for (undoes_an_update, has_a_config) in [(true, true), (false, true), (true, false)] {
            host.assert_open(&stranger);
            if undoes_an_update {
                publish(host, &usual(1)).settled();
                host.paste(&host.fwagent("status").stdout, "Undo that update").exits(0);
            } else {
                host.fwagent("disable").exits(0);
                host.fwagent("rollback").exits(0);
            }
            publish(host, &usual(0)).settled();
            publish(host, &(usual(0) + &naming(STRANGER))).settled();

            let valid = read(CONFIG);
            write(CONFIG, if has_a_config { &valid } else { "[" });
            host.assert_untouched(|| host.fwagent("rollback").exits(0));
            host.assert_closed(&stranger);
            write(CONFIG, valid);
            publish(host, &usual(0)).settled();
        }
    });
}

#[test]
fn later_updates_do_not_push_out_the_snapshot_that_a_plain_rollback_goes_to() {
    scenario(|host| {
        subscribe(host);
        publish(host, &usual(1)).settled();
        host.paste(&host.fwagent("status").stdout, "Undo that update").exits(0);
        (0..6).for_each(|round| drop(publish(host, &usual(round)).settled()));
        host.assert_untouched(|| host.fwagent("rollback").exits(0).says("already at"));
    });
}

#[test]
fn an_undo_takes_back_a_guarded_member_that_the_undone_change_let_in() {
    scenario(|host| {
        host.configure("reconcile.auto_apply.feeds", json!(["abusers"]));
        let source = |rules: Source| {
            let rules = rules.deny("ban", "from: abusers, port: 80");
            format!("sets: {{ abusers: {{ file: abusers.txt }} }}\n{rules}")
        };
        for comes_later in [false, true] {
            write(format!("{REPO}/abusers.txt"), usual(0));
            host.deploy(source(Source::closed().allow("web", "port: 80")));
            host.assert_open(&[inbound(80)]);
            let daemon = host.start_daemon();

            // The client is the host's neighbour, so listing it waits for as long as that cuts traffic.
            let with_the_client = usual(0) + &naming(CLIENT);
            host.commit(source(Source::closed()));
            let report = if comes_later { host.sync() } else { publish(host, &with_the_client) };
            let item = report.item_id("web");
            host.fwagent(&format!("approve --item {item} --confirm-within {SOON}")).exits(0);
            write(format!("{REPO}/abusers.txt"), with_the_client);
            host.commit_work_tree();
            host.fwagent("sync");

            daemon.wait_for_log("not confirmed in time");
            host.assert_open(&[inbound(80)]);
            drop(daemon);
            host.fwagent("resume").exits(0);
        }
    });
}

#[test]
fn the_example_job_keeps_a_published_list_current() {
    scenario(|host| {
        let publish = |extra: &[&str]| {
            let others = (1..9).map(|number| format!("198.18.{number}.0/24"));
            let all = others.chain(extra.iter().map(ToString::to_string));
            let records = String::from_iter(all.map(|it| json!({ "cidr": it }).to_string() + "\n"));
            write("published.json", records + r#"{"type":"metadata"}"#);
        };
        let update = || {
            let job = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/block-list/update.sh");
            write("update.sh", read(job));
            let arguments = format!("file://{LAB}/published.json drop.json");
            host.run(&format!("env -C {REPO} PATH={LAB}:/usr/bin sh {LAB}/update.sh {arguments}"))
        };
        publish(&[]);
        write(format!("{REPO}/drop.json"), read("published.json"));
        host.configure("reconcile.auto_apply.feeds", json!(["drop"]));
        let source = Source::open().set("drop", &["{ file: drop.json, field: cidr }"]);
        host.deploy(source.deny("listed", "from: drop"));
        let stranger = inbound(80).from(STRANGER);
        host.assert_open(&[stranger]);

        publish(&[STRANGER.v4, STRANGER.v6]);
        update().exits(0);
        host.sync().settled();
        host.assert_closed(&[stranger]);

        let head = host.git("rev-parse HEAD");
        update().exits(0);
        for damaged in ["", "<html>Too many requests</html>"] {
            write("published.json", damaged);
            update().exits(1);
        }
        assert_eq!((host.git("rev-parse HEAD"), host.git("status --short")), (head, String::new()));
    });
}
