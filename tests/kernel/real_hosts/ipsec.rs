//! `ipsec`.

use crate::harness::*;

fn branch(ipsec: bool) -> Source {
    Source::sealed()
        .allow("branch", &format!("direction: [inbound, outbound], port: 5432, ipsec: {ipsec}"))
}

fn with(peer: Address) -> [Flow; 2] {
    [inbound(5432).from(peer), outbound(5432).to(peer)]
}

#[test]
fn traffic_in_the_clear_is_not_ipsec() {
    scenario(|host| {
        host.deploy(branch(false));
        host.assert_open(&with(OFFICE));
        host.commit(branch(true));
        let report = host.sync();
        let closes = report.staged().closes.as_ref().unwrap();
        assert_eq!(closes.matches("bound tcp 5432 without IPsec").count(), 2, "{closes}");
        host.approve(&report);
        host.assert_closed(&with(OFFICE));
    });
}

#[test]
#[ignore = "needs a kernel with ESP, which `make test-old-kernel` has"]
fn only_what_esp_protects_is_ipsec() {
    scenario(|host| {
        for family in Family::ALL {
            let (ours, theirs) = (HOST.ip(family), OFFICE.ip(family));
            for (node, own) in [(&**host, ours), (&host.network.outside, theirs)] {
                for (from, to) in [(ours, theirs), (theirs, ours)] {
                    let (ends, key) = (format!("src {from} dst {to}"), "ab".repeat(20));
                    let state = format!("proto esp spi 256 aead rfc4106(gcm(aes)) 0x{key} 128");
                    node.run(&format!("ip xfrm state add {ends} {state}")).exits(0);
                    let way = if from == own { "out" } else { "in" };
                    node.run(&format!("ip xfrm policy add {ends} dir {way} tmpl proto esp"))
                        .exits(0);
                }
            }
        }
        host.assert_open(&[with(OFFICE), with(STRANGER)].concat());
        for (ipsec, open, closed) in [(true, OFFICE, STRANGER), (false, STRANGER, OFFICE)] {
            host.deploy(
                branch(ipsec).allow("esp", "direction: [inbound, outbound], protocol: esp"),
            );
            host.assert_open(&with(open));
            host.assert_closed(&with(closed));
        }
    });
}
