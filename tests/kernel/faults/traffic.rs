//! No allowed connection fails and no closed one succeeds, through applies and rollbacks.

use std::time::Duration;

use super::*;

/// Ten flows are tried at this pace. Any faster, and they starve the agent on a small machine.
const PAUSE: Duration = Duration::from_millis(25);

/// Each of the two tests below makes half of a soak's applies and rollbacks.
fn connections_notice_nothing(has_daemon: bool) {
    scenario(|host| {
        // TCP would hide a lost packet by sending it again, and UDP does not.
        let open = [inbound(22), inbound(53), inbound(53).udp()];
        let closed = [inbound(53).from(STRANGER), inbound(53).udp().from(STRANGER)];
        host.assert_open(&[&open[..], &closed].concat());
        // Old exchanges would pile up, and slow down every report.
        host.sysctl("netfilter/nf_conntrack_udp_timeout", "1");
        host.sysctl("netfilter/nf_conntrack_tcp_timeout_close", "1");

        // Two ways to say the same about these packets, with no rule in common.
        let by_allow = Source::closed().set("staff", &[CLIENT, OFFICE]);
        host.deploy(by_allow.allow("dns", "protocol: [tcp, udp], port: 53, from: staff"));
        host.fwagent("hold").exits(0);
        host.commit(Source::open().deny("block", &format!("from: [{STRANGER}]")));
        let plan = host.fwagent("resume --dry-run --json").json::<Report>().plan_id();
        let old = host.contents();
        let _daemon = has_daemon.then(|| host.start_daemon());

        // A probe could miss an answer that comes late. A counter behind our tables misses nothing.
        let leaks = [("ip", STRANGER.v4), ("ip6", STRANGER.v6)]
            .map(|(family, address)| format!("{family} saddr {address} th dport 53 counter"));
        host.add_foreign_chain("filter hook input priority 100", &leaks.join("; "));

        let (rounds, mut tries) = (soak_size().map_or(3, |size| size.div_ceil(2)), [0, 0]);
        for round in 0..rounds {
            let approval = format!("plan: \"{plan}\"\nmax_removals: 100\nnonce: \"{round}\"");
            host.drop_approval("change.yaml", approval);
            let [answered, dropped] = host.every(PAUSE, &open, &closed, || {
                for command in ["resume", "rollback"] {
                    assert_eq!(host.transactions(|| host.fwagent(command).exits(0)), 1);
                }
            });
            tries = [tries[0] + answered, tries[1] + dropped];
        }

        let counters = host.run("nft list table inet other").exits(0).stdout;
        assert_eq!(counters.matches("packets 0 ").count(), leaks.len(), "{counters}");
        host.nft("delete table inet other");
        host.assert_contents(&old);
        let [answered, dropped] = tries;
        figure(&format!(
            "{rounds} applies and {rounds} rollbacks; {answered} allowed connections were answered, \
             and {dropped} closed ones dropped"
        ));
    });
}

#[test]
fn g5_connections_notice_no_apply_or_rollback() {
    connections_notice_nothing(false);
}

#[test]
fn g5_connections_notice_no_apply_or_rollback_by_the_daemon() {
    connections_notice_nothing(true);
}
