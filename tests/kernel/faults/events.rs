//! The kernel's reports of edits do not reach the daemon.

use std::path::Path;

use nix::sys::signal::Signal;

use super::*;

/// For each socket that listens for nf_tables events, how many it has dropped.
fn drops_by_listener(host: &Host) -> Vec<u64> {
    let sockets = host.enter(|| read("/proc/thread-self/net/netlink"));
    let drops = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "12", _, "00000040", _, _, _, _, drops, _] => drops.parse().ok(),
        _ => None,
    };
    sockets.lines().filter_map(drops).collect()
}

/// Makes `edit` while the daemon's socket is too full to take the news of it.
fn behind_an_overflow(host: &Host, daemon: &Daemon, edit: &str) {
    let drops = || drops_by_listener(host).iter().sum::<u64>();
    let noise = format!("table inet other {{ chain noise {{ {} }}; }}", "counter; ".repeat(500));
    daemon.freeze();
    let before = drops();
    write("noise.nft", format!("{noise}\ndelete table inet other"));
    let overflows = |_| {
        host.run("nft -f noise.nft").exits(0);
        drops() > before
    };
    assert!((0..500).any(overflows), "the socket never overflowed");
    let before = drops();
    host.nft(edit);
    assert!(drops() > before, "the edit was reported after all");
    daemon.signal(Signal::SIGCONT);
}

#[test]
fn g9_edits_that_an_overflow_hides_are_found_at_once() {
    scenario(|host| {
        host.configure("source.interval", "1h");
        let alerts = host.record_alerts();
        host.deploy(with_admin());
        let daemon = host.start_daemon();
        host.sync().settled();

        behind_an_overflow(host, &daemon, "add rule inet fwagent input tcp dport 9000 accept");
        assert!(alerts.wait_for("drift", "firing")["message"].to_string().contains("9000"));
        daemon.wait_for_log("events were lost");
        let before = host.contents();

        behind_an_overflow(host, &daemon, "flush ruleset");
        eventually("the rules are back", || host.contents() == before);
        host.assert_open(&[inbound(22), inbound(8080), inbound(81), inbound(9000)]);
    });
}

/// Has the call that subscribes to the events do nothing.
fn start_deaf_daemon(host: &Host) -> Daemon {
    let strace = "strace -D -o binds -e trace=bind -e signal=none";
    drop(host.start_daemon_under(strace));
    let subscribing = read("binds").lines().position(|call| call.contains("nl_groups=0x000040"));
    let nth = subscribing.unwrap() + 1;
    let daemon = host.start_daemon_under(&format!("{strace} -e inject=bind:retval=0:when={nth}"));
    assert!(drops_by_listener(host).is_empty(), "it still listens");
    daemon
}

#[test]
fn g9_with_no_events_and_a_hung_git_the_scheduled_comparison_finds_every_edit() {
    scenario(|host| {
        let url = format!("file://{REPO}");
        host.configure("source", json!({ "url": url, "interval": "1s", "timeout": "1h" }));
        let alerts = host.record_alerts();
        host.deploy(with_admin());
        let _daemon = start_deaf_daemon(host);
        // A deleted member comes back only while the source is sound, so the last fetch before the
        // hang must be a good one. The first may meet the git of the daemon that was just killed.
        eventually("a fetch succeeds", || host.fwagent("sync").code == Some(0));
        let hang = format!("touch {LAB}/hung; sleep 3600");
        host.before_git(&format!("case \" $* \" in *' fetch '*) {hang} ;; esac"));
        eventually("git hangs", || Path::new("hung").exists());

        host.add_by_hand("input tcp dport 9000 accept");
        assert!(alerts.wait_for("drift", "firing")["message"].to_string().contains("9000"));
        let before = host.contents();
        let member = format!("delete element inet fwagent staff_v4 {{ {} }}", CLIENT.v4);
        for edit in [&member, "flush ruleset"] {
            host.nft(edit);
            eventually(&format!("`{edit}` is undone"), || host.contents() == before);
        }
    });
}
