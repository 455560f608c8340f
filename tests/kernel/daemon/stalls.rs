//! No storm of events, unread log or lack of threads stalls the daemon.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::thread;
use std::time::Duration;

use nix::libc::O_NONBLOCK;
use nix::sys::signal::Signal;

use super::*;

const JOURNAL: &str = "/run/systemd/journal/socket";

/// Binds a socket, and fills its queue so that the next sender blocks.
fn full_socket(path: &str) -> UnixDatagram {
    let socket = UnixDatagram::bind(path).unwrap();
    let sender = UnixDatagram::unbound().unwrap();
    sender.set_nonblocking(true).unwrap();
    assert!((0..1000).any(|_| sender.send_to(b"", path).is_err()));
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket
}

fn receive_until(socket: &UnixDatagram, text: &str) -> String {
    let mut buffer = [0; 4096];
    let messages = std::iter::repeat_with(|| {
        let length = socket.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    });
    messages.take(1000).find(|message| message.contains(text)).unwrap()
}

#[test]
fn a_storm_of_signals_and_approval_files_behind_a_hung_fetch_costs_one_more_fetch() {
    scenario(|host| {
        let_fetches_hang(host);
        let daemon = run_idle_with(host, &with_web());
        host.sync();
        write("hang", "");
        write("fetches", "");
        for round in 0..200 {
            daemon.signal(Signal::SIGHUP);
            write(format!("{APPROVALS}/notes.txt"), round.to_string());
            thread::sleep(Duration::from_millis(5));
            assert!(daemon.threads() < 12);
        }
        assert_at_work(host);

        fs::remove_file("hang").unwrap();
        host.fwagent("resume").exits(0);
        assert!(read("fetches").len() <= 4);
    });
}

#[test]
fn a_daemon_that_cannot_start_threads_keeps_working_and_recovers() {
    scenario(|host| {
        host.configure("source.interval", "1s");
        host.configure("verify", json!([{ "name": "fine", "command": ["true"] }]));
        host.deploy(Source::closed());
        let alerts = host.record_alerts();
        // Root is exempt from the limit on threads, so this leaves room for only two more stacks.
        let daemon =
            host.start_daemon_under("prlimit --as=1400000000: env RUST_MIN_STACK=500000000");
        status_when(host, "fetches fail", |status| status.alert("source-error").is_some());
        assert_at_work(host);
        assert!(warns(&host.status(), "did not reach the alert command (no thread"));

        daemon.limit("as", "unlimited");
        host.fwagent("resume").exits(0);
        host.commit(with_web());
        eventually("fetches are back on schedule", || host.reaches(inbound(80)));
        alerts.wait_for("held", "resolved");
    });
}

#[test]
fn a_supervisor_that_does_not_read_delays_nothing_and_misses_nothing() {
    scenario(|host| {
        host.deploy(with_web());
        let supervisor = full_socket("full.sock");
        let _daemon = host.start_unheard_daemon(&format!("env NOTIFY_SOCKET={LAB}/full.sock"));
        assert_at_work(host);
        receive_until(&supervisor, "READY=1");
    });
}

#[test]
fn a_journal_that_does_not_read_delays_nothing_and_gets_its_fields_later() {
    scenario(|host| {
        host.deploy(with_web());
        fs::create_dir_all("/run/systemd/journal").unwrap();
        let journal = full_socket(JOURNAL);
        let stderr = File::create("daemon.log").unwrap().metadata().unwrap();
        let as_unit = format!("env JOURNAL_STREAM={}:{}", stderr.dev(), stderr.ino());
        let _daemon = host.start_daemon_under(&as_unit);
        assert_at_work(host);

        let field = |name, value: &str| {
            format!("{name}\n{}\0\0\0\0\0\0\0{value}\n", value.len() as u8 as char)
        };
        let entry = receive_until(&journal, &field("KIND", "held"));
        assert!(
            entry.contains(&field("PRIORITY", "4")) && entry.contains("MESSAGE\n"),
            "{entry:?}"
        );
    });
}

#[test]
fn a_log_pipe_that_is_not_read_delays_nothing_not_even_the_exit() {
    scenario(|host| {
        host.deploy(with_web());
        run("mkfifo pipe");
        let mut options = File::options();
        let mut pipe =
            options.read(true).write(true).custom_flags(O_NONBLOCK).open("pipe").unwrap();
        let mut fill = || while pipe.write(b"\n").is_ok() {};
        fill();
        write_script("to-pipe", "exec \"$@\" 2> pipe");
        let daemon = host.start_daemon_under("./to-pipe");
        assert_at_work(host);
        let log = BufReader::new(File::open("pipe").unwrap());
        assert!(log.lines().any(|line| line.unwrap().contains("hold by")));

        fill();
        assert!(daemon.stop(Signal::SIGTERM).success());
    });
}

#[test]
fn a_suspended_command_raises_an_alert_and_the_daemon_goes_on_after_it() {
    scenario(|host| {
        let alerts = host.record_alerts();
        let _daemon = run_with(host, &with_web());
        let state = std::fs::File::open(STATE).unwrap();
        state.lock().unwrap();

        std::thread::sleep(std::time::Duration::from_secs(45));
        let alert = alerts.wait_for("apply-failed", "firing");
        assert!(alert["message"].as_str().unwrap().contains("suspended"), "{alert}");
        drop(state);
        alerts.wait_for("apply-failed", "resolved");
    });
}
