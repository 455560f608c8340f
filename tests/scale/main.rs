//! Rulesets too large for the netlink buffer that an ordinary user usually gets. `make test` runs
//! these where it can, and says so where it cannot.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod crowd;
mod dispatch;
#[allow(dead_code, unused_imports, reason = "the kernel tests use the rest")]
#[path = "../kernel/harness/mod.rs"]
mod harness;
mod parts;
mod pieces;

use std::fmt::Write;

use harness::*;

/// No two are neighbours, so none can be merged.
fn prefix(index: u32) -> String {
    format!("{}/27", std::net::Ipv4Addr::from(0x0a00_0000 + index * 64))
}

/// The first sync, a removal of everything, its rollback and a restore are one transaction each.
/// Another table's churn does not starve one of this size.
fn takes_one_transaction_each(host: &Host, source: &str, assert_live: impl Fn()) {
    host.commit(source);
    assert_eq!(host.transactions(|| host.fwagent("sync --provision").exits(0)), 1);
    assert_live();
    host.assert_untouched(|| host.sync().settled());

    host.commit(Source::closed());
    let report = host.assert_only_watched(|| host.sync());
    assert!(report.staged().suspect);
    assert_eq!(host.transactions(|| host.approve(&report)), 1);
    assert!(!host.ruleset().contains(&prefix(0)));

    assert_eq!(host.transactions(|| host.fwagent("rollback").exits(0)), 1);
    host.reboot();
    assert_eq!(host.transactions(|| host.fwagent("restore").exits(0)), 1);
    assert_live();

    host.nft("flush ruleset");
    host.under_churn(|| host.fwagent("restore").exits(0));
    assert_live();
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn ten_thousand_rules() {
    scenario_with(Privilege::RootIfPossible, |host| {
        let mut source = String::from("rules:\n");
        for index in 0..10_000 {
            let matching = format!("port: {}, from: {}", 20_000 + index, prefix(index));
            writeln!(source, "- {{ name: r{index}, match: {{ {matching} }} }}").unwrap();
        }
        source += "- { name: web, match: { port: 80 } }\n";

        host.assert_open(&[inbound(81)]);
        takes_one_transaction_each(host, &source, || {
            assert_eq!(host.contents().concat().matches("/27").count(), 10_000);
            host.assert_open(&[inbound(22), inbound(80)]);
            host.assert_closed(&[inbound(81)]);
        });
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_hundred_thousand_prefixes() {
    scenario_with(Privilege::RootIfPossible, |host| {
        let prefixes = Vec::from_iter((0..100_000).map(prefix)).join("\n");
        write(
            format!("{REPO}/abusers.txt"),
            format!("{prefixes}\n{}\n{}\n", STRANGER.v4, STRANGER.v6),
        );
        let source = Source::closed().allow("web", "port: 80").deny("block", "from: abusers");
        let source = format!("{source}sets: {{ abusers: {{ file: abusers.txt }} }}");

        host.assert_open(&[inbound(80).from(STRANGER)]);
        takes_one_transaction_each(host, &source, || {
            assert_eq!(host.contents().concat().matches("/27").count(), 100_000);
            host.assert_open(&[inbound(80)]);
            host.assert_closed(&[inbound(80).from(STRANGER)]);
        });
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_small_change_to_many_rules_is_read_back_alone_and_can_be_changed_again() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(80), inbound(81), inbound(82)]);
        let many = Source::closed().allow_each(20_000..21_000);
        host.configure("source.interval", "1h");
        host.deploy(&many);
        host.commit(many.allow("a", "port: [80, 82]"));
        let sync = host.fwagent_under("env FWAGENT_LOG=debug", "sync").exits(0);
        assert_eq!(sync.output().matches("listing the rules of table fwagent\n").count(), 1);

        // The daemon finds these rules by the handles that it was told, and never listed.
        let _daemon = host.start_daemon();
        host.deploy(many.allow("a", "port: [80, 82]").allow("z", "port: 81"));
        host.deploy(
            many.allow("a", "port: [80, 82]").allow("y", "port: 83").allow("z", "port: [81, 84]"),
        );
        host.assert_open(&[inbound(80), inbound(81), inbound(82)]);
        host.deploy(many.allow("y", "port: 83"));
        host.assert_closed(&[inbound(80), inbound(81), inbound(82)]);
        host.plan().settled();

        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(80), inbound(81), inbound(82)]);
    });
}
