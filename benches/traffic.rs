//! Makes the traffic for `benches/flows` and `benches/packets`, which run it in a namespace of their own.

#![expect(clippy::unwrap_used, reason = "a benchmark that fails should stop at once")]

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

const ROUNDS: usize = 201;
const BATCH: u32 = 300;

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["compare", first, first_address, second, address] => {
            compare([(first, first_address), (second, address)])
        }
        ["flood", address, flows] => flood(address.parse().unwrap(), flows.parse().unwrap()),
        ["listen", address] => {
            let socket = UdpSocket::bind(address).unwrap();
            while socket.recv(&mut [0]).is_ok() {}
        }
        _ => eprintln!("benches/flows shows how to run this"),
    }
}

/// One thread plays both ends, so that the kernel does all its work on this thread's time.
fn compare(hosts: [(&str, &str); 2]) {
    let home = File::open("/proc/self/ns/net").unwrap();
    let listeners = hosts.map(|(namespace, address)| {
        setns(File::open(format!("/run/netns/{namespace}")).unwrap(), CloneFlags::CLONE_NEWNET)
            .unwrap();
        TcpListener::bind(address).unwrap()
    });
    setns(home, CloneFlags::CLONE_NEWNET).unwrap();
    let connect = |host: usize| {
        let client = TcpStream::connect(listeners[host].local_addr().unwrap()).unwrap();
        // A reset leaves no TIME_WAIT to use up the ports.
        socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
        (client, listeners[host].accept().unwrap().0)
    };
    report("new", |host| drop(connect(host)));
    let mut open = [0, 1].map(connect);
    report("established", |host| {
        let (client, server) = &mut open[host];
        client.write_all(b"?").and_then(|()| server.read_exact(&mut [0])).unwrap();
        server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).unwrap();
    });
    println!();
}

/// Times `work` for the two hosts in turns, so that a noisy machine slows both alike.
fn report(what: &str, mut work: impl FnMut(usize)) {
    let mut batch = |host| {
        let start = Instant::now();
        (0..BATCH).for_each(|_| work(host));
        start.elapsed().as_secs_f64() * 1e6 / f64::from(BATCH)
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| [batch(0), batch(1)]));
    let median = |of: fn(&[f64; 2]) -> f64| {
        let mut values = Vec::from_iter(rounds.iter().map(of));
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    let extra = median(|[first, second]| 100.0 * (second / first - 1.0));
    print!("  {what} {:5.1} µs {extra:+5.1}%", median(|[first, _]| *first));
}

/// Each datagram has its own sender. Half go to the port of `target`, and half to all ports.
fn flood(target: SocketAddr, flows: u32) {
    for flow in 0..flows {
        let socket = UdpSocket::bind((Ipv4Addr::from_bits(0x0a80_0000 + flow), 0)).unwrap();
        let port = if flow % 2 == 0 { target.port() } else { (flow / 2 % 65_535 + 1) as u16 };
        socket.send_to(b"?", (target.ip(), port)).unwrap();
    }
}
