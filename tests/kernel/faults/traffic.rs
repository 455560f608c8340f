//! Connections never notice applies and rollbacks.

use super::*;

#[test]
fn g5_no_allowed_connection_fails_and_no_closed_one_succeeds_through_applies_and_rollbacks() {
    scenario(|host| {
        // TCP would hide a lost packet by sending it again, and UDP does not.
        let open = [inbound(22), inbound(53), inbound(53).udp()];
        let closed = [inbound(53).from(STRANGER), inbound(53).udp().from(STRANGER)];
        host.assert_open(&[&open[..], &closed].concat());
        // Two ways to say the same about these packets, with no rule in common.
        let by_allow = Source::closed().set("staff", &[CLIENT, OFFICE]);
        host.deploy(by_allow.allow("dns", "protocol: [tcp, udp], port: 53, from: staff"));
        host.commit(Source::open().deny("block", &format!("from: [{STRANGER}]")));
        let plan = host.sync().plan_id();
        let old = host.contents();

        // A probe could miss an answer that comes late. A counter behind our tables misses nothing.
        let leaks = [("ip", STRANGER.v4), ("ip6", STRANGER.v6)]
            .map(|(family, address)| format!("{family} saddr {address} th dport 53 counter"));
        host.add_foreign_chain("filter hook input priority 100", &leaks.join("; "));

        let (rounds, mut tries) = (soak_size().unwrap_or(3), [0, 0]);
        for _ in 0..rounds {
            let commands = [&format!("approve {plan} --max-removals 100"), "rollback", "resume"];
            let work = || commands.iter().for_each(|command| drop(host.fwagent(command).exits(0)));
            let commits = host.transactions(|| {
                let [answered, dropped] = host.throughout(&open, &closed, work);
                tries = [tries[0] + answered, tries[1] + dropped];
            });
            assert!(commits >= 2);
            run(&format!("find {APPROVALS} -type f -delete"));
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
