//! No client of the control socket or of the metrics port can stall the daemon, or use it up.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use socket2::{Domain, SockAddr, Socket, Type};

use super::*;

const SOCKET: &str = "/run/fwagent/control.sock";

fn next_line(stream: &UnixStream) -> Value {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    serde_json::from_str(&line).unwrap()
}

/// Makes a request the way that release 0.1.0 does.
fn ask(request: Value) -> UnixStream {
    let mut stream = UnixStream::connect(SOCKET).unwrap();
    assert_eq!(next_line(&stream)["state"], STATE);
    writeln!(stream, "{}", json!({ "by": "test", "request": request })).unwrap();
    stream
}

fn ask_for_a_sync() -> UnixStream {
    ask(json!({ "command": "sync", "provision": false, "require_commit": null }))
}

fn run_with_a_hung_fetch(host: &Host) -> Daemon {
    let_fetches_hang(host);
    host.deploy(with_web());
    write("hang", "");
    host.start_daemon()
}

#[test]
fn silent_and_half_spoken_control_clients_hold_up_nothing() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let clients = Vec::from_iter((0..300).map(|_| UnixStream::connect(SOCKET).unwrap()));
        for mut client in clients.iter().step_by(2) {
            let _ = client.write_all(b"{\"by\":");
        }
        assert_at_work(host);
        assert!(daemon.descriptors() < 100 && daemon.threads() < 10);
        eventually("they are all dropped", || daemon.descriptors() < 30);
    });
}

#[test]
fn a_large_answer_waits_for_its_reader_and_costs_no_thread() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        let reason = "x".repeat(500_000);
        let clients =
            Vec::from_iter((0..10).map(|_| ask(json!({ "command": "hold", "reason": reason }))));
        host.fwagent("resume").exits(0).never_says("going on without it");
        assert!(daemon.threads() < 10);
        assert_eq!(next_line(&clients[9])["hold"]["reason"], reason);
    });
}

#[test]
fn a_request_that_the_daemon_cannot_read_is_refused_and_an_endless_one_is_cut_off() {
    scenario(|host| {
        let _daemon = run_idle_with(host, &with_web());
        let answer = next_line(&ask(json!({ "command": "from-a-later-release" })));
        assert!(answer["error"].as_str().unwrap().contains("restart"));
        assert_eq!(answer["effects"], json!([]));

        assert!(UnixStream::connect(SOCKET).unwrap().write_all(&vec![b' '; 8 << 20]).is_err());
        assert_at_work(host);
    });
}

#[test]
fn commands_behind_a_hung_fetch_are_limited_and_share_the_next_one() {
    scenario(|host| {
        let daemon = run_with_a_hung_fetch(host);
        let clients = Vec::from_iter((0..32).map(|_| ask_for_a_sync()));
        host.fwagent("sync").exits(1).says("too many commands");
        assert!(daemon.threads() < 10);

        let fetches = read("fetches").len();
        fs::remove_file("hang").unwrap();
        assert!(clients.iter().all(|client| next_line(client)["error"].is_null()));
        assert!(read("fetches").len() <= fetches + 2);
    });
}

#[test]
fn a_stopping_daemon_tells_a_waiting_command_that_nothing_was_done() {
    scenario(|host| {
        let daemon = run_with_a_hung_fetch(host);
        let client = ask_for_a_sync();
        assert_at_work(host);
        assert!(daemon.stop(Signal::SIGTERM).success());
        let answer = next_line(&client);
        assert!(answer["error"].is_string() && answer["effects"] == json!([]), "{answer}");
    });
}

#[test]
fn a_command_reports_an_unknown_effect_only_if_the_daemon_read_its_request() {
    scenario(|host| {
        fs::create_dir("/run/fwagent").unwrap();
        let listener = UnixListener::bind(SOCKET).unwrap();
        for (bytes_read, effects) in [(1, json!([])), (4096, json!(["unknown"]))] {
            thread::scope(|scope| {
                scope.spawn(|| {
                    let (mut client, _) = listener.accept().unwrap();
                    writeln!(client, "{}", json!({ "state": STATE })).unwrap();
                    assert!(client.read(&mut vec![0; bytes_read]).unwrap() > 0);
                });
                let report: Value = host.fwagent("hold --json").exits(1).json();
                assert_eq!(report["effects"], effects);
            });
        }
    });
}

#[test]
fn a_command_goes_on_alone_when_a_frozen_daemons_backlog_is_full() {
    scenario(|host| {
        let daemon = run_idle_with(host, &with_web());
        daemon.freeze();
        let connects = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
            socket.set_nonblocking(true).unwrap();
            socket.connect(&SockAddr::unix(SOCKET).unwrap()).is_ok()
        };
        assert!((0..70_000).any(|_| !connects()));
        host.fwagent_under("timeout 60", "hold").exits(0).says("going on without it");
    });
}

#[test]
fn a_daemon_without_descriptors_rests_and_then_takes_its_clients() {
    scenario(|host| {
        host.configure("source.interval", "1h");
        host.configure("metrics.listen", METRICS);
        host.deploy(with_web());
        let daemon = host.start_daemon_under("env FWAGENT_LOG=debug");
        host.sync();
        daemon.limit("nofile", 8);
        let client = UnixStream::connect(SOCKET).unwrap();
        let _scraper = host.enter(|| TcpStream::connect(METRICS).unwrap());

        let (started, failures) =
            (std::time::Instant::now(), || daemon.log().matches("cannot accept").count());
        eventually("accepting has failed", || failures() > 0);
        thread::sleep(Duration::from_secs(1));
        assert!((failures() as f64) < 100.0 * started.elapsed().as_secs_f64(), "it spins");

        daemon.limit("nofile", 1024);
        assert_eq!(next_line(&client)["state"], STATE);
        assert!(scrape(host).contains("fwagent_held"));
    });
}

#[test]
fn idle_connections_to_the_metrics_port_starve_no_scrape() {
    scenario(|host| {
        host.configure("metrics.listen", METRICS);
        let daemon = run_idle_with(host, &with_web());
        let connect = |_| TcpStream::connect(METRICS).unwrap();
        let _idle = host.enter(|| Vec::from_iter((0..300).map(connect)));
        assert!(scrape(host).contains("fwagent_held"));
        assert!(daemon.descriptors() < 100 && daemon.threads() < 10);
        assert_at_work(host);
    });
}

#[test]
fn an_odd_http_request_gets_a_plain_answer_or_none() {
    scenario(|host| {
        host.configure("metrics.listen", METRICS);
        let _daemon = run_idle_with(host, &with_web());
        let answer = |request: &str| {
            let (mut client, mut answer) =
                (host.enter(|| TcpStream::connect(METRICS).unwrap()), String::new());
            let _ = client.write_all(request.as_bytes());
            let _ = client.read_to_string(&mut answer);
            answer
        };
        let no_body = answer("GET / HTTP/1.1\r\nContent-Length: 999999999999999\r\n\r\n");
        assert!(no_body.contains("fwagent_held"));
        let head = answer("HEAD /metrics HTTP/1.0\r\n\r\n");
        assert!(head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"));
        assert!(answer("\0\0\0").starts_with("HTTP/1.1 400"));
        assert_eq!(answer(&format!("GET /{}", "x".repeat(1 << 20))), "");
        assert!(scrape(host).contains("fwagent_held"));
    });
}
