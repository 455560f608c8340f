//! `allow` and `block`, and hand rules that do not do what they seem to.

use std::fs;

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

fn flag(name: &str, Address { v4, v6, .. }: Address) -> String {
    format!("--{name} {v4},{v6}")
}

/// Blocks `STRANGER`, who has connections open both ways, and gives what the command printed.
fn block_stops_all_but_ssh(host: &Host) -> String {
    let flows = [inbound(80).from(STRANGER), inbound(80).from(STRANGER).udp()];
    host.assert_open(&flows);
    let doomed = flows.map(|flow| host.connect(flow));
    let spared = [inbound(22).from(STRANGER), inbound(80)].map(|flow| host.connect(flow));

    let block = host.fwagent(&format!("block {} --reason INC-7", flag("from", STRANGER)));
    doomed.iter().flatten().for_each(|connection| connection.assert_cut());
    spared.iter().flatten().for_each(|connection| connection.echo().unwrap());
    host.assert_closed(&flows);
    host.assert_open(&[inbound(22).from(STRANGER), inbound(80)]);
    block.exits(0).says("pin management-access still allows").stdout
}

fn with_tcp_and_udp() -> Source {
    Source::closed().allow("web", "protocol: [tcp, udp], port: 80")
}

#[test]
fn block_stops_open_connections_at_once_and_its_undo_leaves_no_trace() {
    scenario(|host| {
        host.deploy(with_tcp_and_udp());
        let before = host.contents();
        let printed = block_stops_all_but_ssh(host);
        host.sync().waits(&["drift", "drift"]);
        host.fwagent("log").says("INC-7");

        host.paste(&printed, "Undo it").exits(0);
        host.assert_contents(&before);
        host.sync().settled();
    });
}

#[test]
fn block_works_while_held_and_so_does_its_undo() {
    scenario(|host| {
        host.deploy(with_tcp_and_udp());
        host.fwagent("hold").exits(0);
        let before = host.contents();
        let printed = block_stops_all_but_ssh(host);
        assert!(host.status().held);

        host.paste(&printed, "Undo it").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn block_works_while_locked() {
    scenario(|host| {
        host.deploy(with_tcp_and_udp());
        let Some(_daemon) = host.start_locking_daemon() else { return };
        eventually("the tables are locked", || host.ruleset().contains("flags owner"));

        let printed = block_stops_all_but_ssh(host);
        host.paste(&printed, "Undo it").exits(0);
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn block_stops_outbound_and_forwarded_connections() {
    scenario(|host| {
        host.deploy(Source::open());
        let flows = [outbound(25), forwarded(25)];
        host.assert_open(&flows);
        let doomed = flows.map(|flow| host.connect(flow));

        host.fwagent("block --direction outbound,forward --port 25").exits(0);
        doomed.iter().flatten().for_each(|connection| connection.assert_cut());
        host.assert_closed(&flows);
        host.assert_open(&[outbound(26), forwarded(26), inbound(25)]);
    });
}

#[test]
fn allow_needs_no_git_and_no_nft_and_stays_as_drift() {
    scenario(|host| {
        host.assert_open(&[inbound(9000)]);
        host.deploy(with_web());
        let snapshots = host.snapshots().len();
        fs::rename(REPO, "gone").unwrap();

        let allow = format!("allow --port 9000 {}", flag("from", OFFICE));
        let allowed =
            host.fwagent_under("env PATH=/nowhere", &allow).exits(0).says("fwagent adopt");
        host.assert_open(&[inbound(9000).from(OFFICE)]);
        host.assert_closed(&[inbound(9000)]);
        assert_eq!(host.snapshots().len(), snapshots + 1);

        fs::rename("gone", REPO).unwrap();
        assert!(host.sync().items().iter().all(|item| item.kind == "drift"));
        host.assert_untouched(|| host.fwagent(&allow).exits(0).says("there already"));
        host.paste(&allowed.stdout, "Undo it").exits(0);
        host.assert_closed(&[inbound(9000).from(OFFICE)]);
    });
}

#[test]
fn allow_prints_an_undo_that_works_while_git_is_still_down() {
    scenario(|host| {
        host.deploy(with_web());
        let before = host.contents();
        fs::rename(REPO, "gone").unwrap();

        let printed = host.fwagent("allow --port 9000").exits(0).stdout;
        host.paste(&printed, "Undo it").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn the_undo_takes_away_nothing_else_that_waits() {
    scenario(|host| {
        host.deploy(with_web());
        host.add_by_hand("input tcp dport 9001 accept");
        host.commit(Source::closed());
        host.sync().waits(&["remove", "drift"]);
        let before = host.contents();

        host.paste(&host.fwagent("allow --port 9000").exits(0).stdout, "Undo it").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn allow_says_when_a_deny_or_another_table_defeats_it() {
    scenario(|host| {
        host.deploy(with_web().deny("ban", &format!("from: [{STRANGER}]")));
        host.add_foreign_chain("filter hook input priority 10", "tcp dport 9001 drop");

        let allow = |flags: &str| host.fwagent(&format!("allow {flags}")).exits(0);
        allow("--port 9000").says("rule ban still drops").says(STRANGER.v6);
        allow(&format!("--port 9001 {}", flag("from", CLIENT))).says("table inet other");
        allow(&format!("--port 9002 {}", flag("from", CLIENT))).never_says("still drops");
    });
}

#[test]
fn a_hand_drop_behind_an_allow_is_reported_with_a_command_that_works() {
    scenario(|host| {
        host.deploy(with_web());
        host.add_by_hand(&format!("input ip saddr {} tcp dport 80 drop", STRANGER.v4));
        host.add_by_hand(&format!("input ip6 saddr {} tcp dport 80 drop", STRANGER.v6));
        host.add_by_hand("input tcp dport 9000 accept");
        host.assert_open(&[inbound(80).from(STRANGER)]);

        let warnings = host.status().warnings;
        assert_eq!(warnings.len(), 2, "{warnings:?}");
        for warning in warnings {
            assert!(warning.contains("never matches, because web comes first"), "{warning}");
            host.paste(&warning, "this would work").exits(0);
        }
        host.assert_closed(&[inbound(80).from(STRANGER)]);
        host.assert_open(&[inbound(80)]);
    });
}

#[test]
fn a_block_on_one_interface_spares_open_connections_on_another() {
    scenario(|host| {
        host.deploy(with_web());
        let open = host.connect(inbound(80));

        host.fwagent("block --interface lan0").exits(0);
        open.iter().for_each(|connection| connection.echo().unwrap());
    });
}

#[test]
fn g11_allow_says_so_when_it_puts_a_flushed_table_back() {
    scenario(|host| {
        host.deploy(with_web());
        host.nft("flush table inet fwagent");
        host.fwagent("allow --port 79").exits(0).says("was flushed");
    });
}

#[test]
fn what_is_left_of_a_block_that_was_deleted_by_hand_is_named() {
    scenario(|host| {
        host.deploy(with_web());
        host.fwagent(&format!("block --from {}", STRANGER.v4)).exits(0);
        host.nft("flush chain inet fwagent input_deny");
        host.fwagent("status").exits(3).says("left from a deleted block");
    });
}

#[test]
fn no_alert_calls_a_rule_kept_that_the_command_took_out() {
    scenario(|host| {
        host.deploy(with_web());
        let first = host.fwagent("allow --port 9000").exits(0).stdout;
        host.fwagent("allow --port 9001").exits(0);
        host.sync().waits(&["drift", "drift"]);

        host.paste(&first, "Undo it").exits(0).says("and kept: allow inbound tcp 9001");
        host.fwagent("hold").never_says("9000");
        host.fwagent("rollback --exact").exits(0).never_says("and kept");
    });
}

#[test]
fn a_block_by_interface_stops_open_connections_and_says_that_it_reset_none() {
    scenario(|host| {
        host.deploy(with_web());
        let open = host.connect(inbound(80));
        let block = host.fwagent("block --port 80 --interface eth0").exits(0);
        block.says("Did not reset 2 open connections").never_says("no open connection");
        open.iter().for_each(|connection| connection.assert_cut());
    });
}

#[test]
fn g4_a_block_spares_the_pins_where_a_hand_made_chain_leads_to_it() {
    scenario(|host| {
        host.deploy(with_web());
        host.assert_open(&[inbound(80).from(STRANGER)]);
        let early = "chain early { type filter hook prerouting priority -150; jump input_deny; }";
        host.nft(&format!("table inet fwagent {{ {early}; }}"));
        host.sync();
        let before = host.contents();

        let block = host.fwagent(&format!("block {}", flag("from", STRANGER))).exits(0);
        host.assert_open(&[inbound(22).from(STRANGER)]);
        host.assert_closed(&[inbound(80).from(STRANGER)]);
        host.paste(&block.stdout, "Undo it").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn allow_names_a_hand_made_base_chain_that_defeats_it() {
    scenario(|host| {
        host.deploy(with_web());
        for (table, chain, port) in
            [("fwagent", "early", 9000), ("fwagent_protected", "input", 9001)]
        {
            let body = format!("type filter hook input priority -10; tcp dport {port} drop");
            host.nft(&format!("table inet {table} {{ chain {chain} {{ {body}; }}; }}"));
            host.fwagent(&format!("allow --port {port}"))
                .exits(0)
                .says(&format!("{chain} still drops"));
        }
        host.fwagent("allow --port 9002").exits(0).never_says("still drops");
    });
}

#[test]
fn block_says_which_members_of_a_set_it_cannot_reach() {
    scenario(|host| {
        let banned = with_web().set("bad", &[STRANGER]);
        host.deploy(banned.deny("ban", "port: 81, from: bad, family: ipv4"));
        let stranger = inbound(80).from(STRANGER);
        host.assert_open(&[stranger]);

        host.assert_untouched(|| {
            host.fwagent("block --from bad --family ipv6").exits(1).says("IPv6 members")
        });
        host.fwagent("block --from bad --family ipv4").exits(0).never_says("members");
        host.fwagent("block --from bad").exits(0).says("IPv6 members");
        host.assert_closed(&[stranger.over(Family::V4)]);
    });
}

#[test]
fn allow_names_a_chain_that_drops_published_traffic_wherever_it_is_sent() {
    scenario(|host| {
        host.deploy(with_web());
        let as_docker_does = format!(
            "policy drop; ip daddr {} accept; ip6 daddr {} accept",
            CONTAINER.v4, CONTAINER.v6
        );
        host.add_foreign_chain("filter hook forward priority 0", &as_docker_does);
        host.fwagent("allow --direction published --port 7000").exits(0).never_says("still drops");

        host.add_foreign_chain("filter hook forward priority 10", "ct status dnat drop");
        host.fwagent("allow --direction published --port 7001").exits(0).says("10 still drops");
    });
}

#[test]
fn block_warns_of_ports_that_a_hand_rule_in_our_table_publishes() {
    scenario(|host| {
        host.deploy(with_web());
        let body = format!(
            "type nat hook prerouting priority -100; tcp dport 7000 dnat ip to {}",
            CONTAINER.v4
        );
        host.nft(&format!("table inet fwagent {{ chain mine {{ {body}; }}; }}"));
        host.fwagent(&format!("block {}", flag("from", STRANGER)))
            .exits(0)
            .says("published by DNAT");
    });
}

#[test]
fn g12_an_earlier_hand_edit_is_not_put_down_to_an_emergency_rule() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.add_by_hand("input tcp dport 9000 accept");
        host.fwagent("allow --port 9001").exits(0);

        let report = host.sync().waits(&["drift", "drift"]);
        for item in report.items() {
            let is_put_down = item.evidence["added_by"].to_string().contains("fwagent allow");
            assert_eq!(is_put_down, item.summary.contains("9001"), "{}", item.summary);
        }
    });
}
