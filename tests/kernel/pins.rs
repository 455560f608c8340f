//! A pinned port stays open, whatever stands between the client and the server.

use crate::harness::*;

const DSTNAT: &str = "nat hook prerouting priority -100";

#[test]
fn a_pin_holds_through_redirect_and_does_not_open_the_real_port() {
    scenario(|host| {
        host.add_foreign_chain(DSTNAT, "tcp dport 22 redirect to :2222");
        host.assert_open(&[inbound(2222)]);
        host.deploy(Source::sealed().deny("internal", "port: 2222"));

        host.assert_open(&[inbound(22).served_by(HOST, 2222)]);
        host.assert_closed(&[inbound(2222)]);
    });
}

#[test]
fn a_pin_holds_through_dnat_to_a_container() {
    scenario(|host| {
        let Address { v4, v6, .. } = CONTAINER;
        let dialled = "fib daddr type local tcp dport 8080";
        let rules = format!("{dialled} dnat ip to {v4}:80; {dialled} dnat ip6 to [{v6}]:80");
        host.add_foreign_chain(DSTNAT, &rules);
        host.assert_open(&[forwarded(80)]);
        host.deploy(Source::sealed().deny("no-forwarding", "direction: forward, protocol: tcp"));

        host.assert_open(&[inbound(8080).served_by(CONTAINER, 80)]);
        host.assert_closed(&[forwarded(80)]);
    });
}

#[test]
fn a_pin_opens_nothing_but_its_port_on_this_host() {
    scenario(|host| {
        host.pin(&[22, 2222, 8080]);
        let lookalikes = [
            forwarded(8080),
            outbound(8080),
            inbound(22).udp(),
            inbound(80).source_port(22),
            outbound(80).source_port(2222),
        ];
        host.assert_open(&lookalikes);
        host.deploy(Source::sealed());
        host.assert_closed(&lookalikes);
    });
}

#[test]
fn a_pin_and_its_replies_pass_a_closed_outbound_default() {
    scenario(|host| {
        host.assert_open(&[outbound(80)]);
        host.deploy(Source::sealed());
        host.assert_open(&[inbound(22), inbound(8080)]);
        host.assert_closed(&[outbound(80)]);
    });
}

#[test]
fn a_pin_holds_without_conntrack() {
    scenario(|host| {
        host.add_foreign_chain("filter hook prerouting priority -300", "tcp dport 22-80 notrack");
        host.add_foreign_chain("filter hook output priority -300", "tcp sport 22-80 notrack");
        host.assert_open(&[inbound(80)]);
        host.deploy(Source::sealed());

        host.assert_open(&[inbound(22)]);
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_session_from_before_the_first_sync_lives_on() {
    scenario(|host| {
        let sessions = host.connect(inbound(22));
        host.commit(Source::sealed());
        host.fwagent("sync --provision").exits(0);
        sessions.iter().for_each(|session| session.echo().unwrap());
    });
}

#[test]
fn a_pin_with_from_holds_for_those_sources_only() {
    scenario(|host| {
        host.assert_open(&[inbound(22)]);
        let from_office = json!({ "port": 22, "from": ["198.51.100.0/25", "2001:db8:1::/48"] });
        host.configure("reconcile.protect", json!([{ "name": "ssh", "match": from_office }]));
        host.deploy(Source::sealed().deny("block", &format!("from: [{OFFICE}]")));

        host.assert_open(&[inbound(22).from(OFFICE)]);
        host.assert_closed(&[inbound(22)]);
    });
}

#[test]
fn udp_and_outbound_traffic_can_be_pinned() {
    scenario(|host| {
        let pins = json!([
            { "name": "vpn", "match": { "protocol": "udp", "port": 51820 } },
            { "name": "git", "match": { "direction": "outbound", "port": 443 } },
        ]);
        host.configure("reconcile.protect", pins);
        host.assert_open(&[inbound(51820), inbound(443)]);
        host.deploy(
            Source::sealed().deny("nothing-out", "direction: outbound, protocol: [tcp, udp]"),
        );

        host.assert_open(&[inbound(51820).udp(), outbound(443)]);
        host.assert_closed(&[inbound(51820), inbound(443)]);
    });
}

#[test]
fn narrowing_a_pin_waits_for_its_item() {
    scenario(|host| {
        host.pin(&[22]);
        host.deploy(Source::closed());
        let narrower = json!({ "port": 22, "from": [OFFICE.v4, OFFICE.v6] });
        host.configure("reconcile.protect", json!([{ "name": "pin-22", "match": narrower }]));

        let report = host.sync().waits(&["unpin"]);
        host.assert_open(&[inbound(22)]);

        host.approve_item(&report.items()[0].id);
        host.assert_open(&[inbound(22).from(OFFICE)]);
        host.assert_closed(&[inbound(22)]);
    });
}

#[test]
fn no_edit_or_flush_of_the_policy_chains_closes_a_pin() {
    scenario(|host| {
        host.deploy(Source::sealed().allow("web", "port: 80"));
        host.assert_open(&[inbound(80)]);
        for chain in ["input", "input_deny", "output", "output_deny"] {
            host.nft(&format!("flush chain inet fwagent {chain}"));
            host.assert_open(&[inbound(22)]);
            host.nft(&format!("insert rule inet fwagent {chain} drop"));
            host.assert_open(&[inbound(22)]);
        }
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_drop_inserted_ahead_of_the_pins_is_kept_but_moved_behind_them() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.assert_open(&[inbound(22), inbound(80)]);
        host.nft("insert rule inet fwagent hook_input tcp dport { 22, 80 } drop");
        host.nft("insert rule inet fwagent hook_output tcp sport 22 drop");
        host.assert_closed(&[inbound(22)]);

        host.sync().waits(&["drift"; 2]);
        host.assert_open(&[inbound(22)]);
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_hand_made_base_chain_cannot_keep_a_pin_closed() {
    scenario(|host| {
        host.deploy(Source::closed().allow("web", "port: 80"));
        host.assert_open(&[inbound(22), inbound(80)]);
        let clean = host.contents();
        for table in ["fwagent", "fwagent_protected"] {
            let hook = "type filter hook input priority 10";
            host.nft(&format!(
                "table inet {table} {{ chain mine {{ {hook}; meta l4proto tcp drop; }}; }}"
            ));
            host.assert_closed(&[inbound(22)]);

            let report = host.sync().alerts("drift");
            host.assert_open(&[inbound(22)]);
            host.assert_closed(&[inbound(80)]);

            host.approve(&report);
            host.assert_contents(&clean);
        }
    });
}

#[test]
fn a_base_chain_turned_to_policy_drop_does_not_close_a_pin() {
    scenario(|host| {
        host.deploy(Source::open());
        host.assert_open(&[inbound(80)]);
        host.nft("chain inet fwagent hook_input { policy drop; }");

        host.sync().alerts("drift");
        host.assert_open(&[inbound(22)]);
    });
}

#[test]
fn a_pin_deleted_by_hand_is_put_back() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.assert_open(&[inbound(22)]);
        host.delete_rules_named("pin: management-access");
        host.assert_closed(&[inbound(22)]);

        host.sync().settled().alerts("drift");
        host.assert_open(&[inbound(22)]);
    });
}

#[test]
fn rollback_puts_the_pins_ahead_of_a_drop_added_since() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.nft("insert rule inet fwagent hook_input tcp dport 22 drop");
        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(22)]);
    });
}
