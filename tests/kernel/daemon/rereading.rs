//! The rules are listed again only when that can tell something new.

use super::*;

const LISTING: &str = "listing the rules of table fwagent\n";
const VERBOSE: &str = "env FWAGENT_LOG=debug";

/// A daemon with no pass of its own to come.
fn start_settled(host: &Host, source: &Source) -> Daemon {
    host.configure("source.interval", "1h");
    host.deploy(source);
    let synced =
        || host.fwagent("status --json").json::<serde_json::Value>()["last_good_sync"].clone();
    let before = synced();
    let daemon = host.start_daemon_under(VERBOSE);
    eventually("it has fetched", || synced() != before);
    host.sync().settled();
    daemon
}

#[test]
fn another_tables_churn_causes_no_second_reading() {
    scenario(|host| {
        host.deploy(with_web());
        host.under_churn(|| {
            host.commit(with_web().allow_each([81]));
            let sync = host.fwagent_under(VERBOSE, "sync").exits(0);
            // Once to plan, and once to read back.
            assert_eq!(sync.output().matches(LISTING).count(), 2);
        });
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn nor_does_a_first_commit_to_another_table_just_ahead_of_ours() {
    scenario(|host| {
        host.deploy(with_web());
        host.commit(with_web().allow_each([81]));
        let mut transactions = 0;
        let sync = host.fwagent_stepwise_under(VERBOSE, "sync", |step| {
            transactions += usize::from(step == Step::Transaction);
            if step == Step::Transaction && transactions == 1 {
                host.nft("add table inet busy");
            }
            Then::Continue
        });
        assert_eq!(sync.exits(0).output().matches(LISTING).count(), 2);
        assert_eq!(transactions, 2);
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn under_churn_the_daemon_lists_the_rules_only_to_read_back() {
    scenario(|host| {
        let daemon = start_settled(host, &with_web());
        let listings = || daemon.log().matches(LISTING).count();
        let (before, started) = (listings(), std::time::Instant::now());
        host.under_churn(|| {
            assert!(!host.sync().settled().changed);
            host.commit(with_web().allow_each([81]));
            assert!(host.sync().settled().changed);
        });
        let scheduled = started.elapsed().as_secs() as usize / 50;
        assert!((1..=1 + scheduled).contains(&(listings() - before)), "{}", daemon.log());
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn g11_a_sync_right_after_a_hand_edit_reports_it() {
    scenario(|host| {
        let source = with_web().set("staff", &[CLIENT]).allow("staff", "port: 81, from: staff");
        let _daemon = start_settled(host, &source);
        host.under_churn(|| {
            host.nft(&format!("add element inet fwagent staff_v4 {{ {} }}", OFFICE.v4));
            host.sync().waits(&["drift"]);
            host.add_by_hand("input tcp dport 9000 accept");
            host.sync().waits(&["drift", "drift"]);
        });
    });
}

#[test]
fn a_removal_is_shown_with_the_packets_since_the_last_reading() {
    scenario(|host| {
        let _daemon = start_settled(host, &with_web());
        host.assert_open(&[inbound(80)]);
        host.commit(Source::closed());
        assert_eq!(host.sync().item("web").evidence["in_use"], true);
    });
}
