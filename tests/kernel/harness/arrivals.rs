//! Servers on every node that tell a client where its connection has arrived, and from whom.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::flow::{Family, Flow};
use super::host::Host;
use super::network::{Address, NEIGHBOUR, SECOND};
use super::probe::{ANSWER, SILENCE};

/// A connection as its server sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub from: IpAddr,
    pub to: IpAddr,
    pub port: u16,
}

pub struct Arrivals<'h> {
    host: &'h Host,
    sent: AtomicU16,
}

impl Arrival {
    pub fn new(family: Family, from: Address, to: Address, port: u16) -> Self {
        Self { from: from.ip(family), to: to.ip(family), port }
    }
}

impl<'h> Arrivals<'h> {
    /// Every node listens on these TCP `ports`, on all of its addresses.
    pub fn on(host: &'h Host, ports: &[u16]) -> Self {
        let network = &host.network;
        for (node, Address { v4, v6, .. }) in
            [(&network.host, SECOND), (&network.inside, NEIGHBOUR)]
        {
            // The kernel does not pick a deprecated address as a sender.
            node.run(&format!("ip addr add {v4}/24 dev eth0")).exits(0);
            node.run(&format!("ip addr add {v6}/64 dev eth0 nodad preferred_lft 0")).exits(0);
        }
        for node in [&network.host, &network.outside, &network.inside] {
            ports.iter().for_each(|port| report(node.listen(*port)));
        }
        Self { host, sent: AtomicU16::new(0) }
    }

    /// In each of its families, `flow` arrives `at` this address and port, `from` this sender.
    #[track_caller]
    pub fn assert(&self, flow: Flow, from: Address, (at, port): (Address, u16)) {
        for flow in flow.each_family() {
            let expected = Arrival::new(flow.family.unwrap(), from, at, port);
            assert_eq!(
                self.dial(flow, ANSWER),
                Some(expected),
                "{flow:?}\n{}",
                self.host.ruleset()
            );
        }
    }

    #[track_caller]
    pub fn assert_none(&self, flow: Flow) {
        for flow in flow.each_family() {
            assert_eq!(self.dial(flow, SILENCE), None, "{flow:?}\n{}", self.host.ruleset());
        }
    }

    /// Where each of `flows`, which are of one family each, arrives. Silence is asked three times.
    pub fn of(&self, flows: &[Flow]) -> Vec<Option<Arrival>> {
        thread::scope(|scope| {
            let start = |&flow| scope.spawn(move || (0..3).find_map(|_| self.dial(flow, SILENCE)));
            Vec::from_iter(flows.iter().map(start))
                .into_iter()
                .map(|it| it.join().unwrap())
                .collect()
        })
    }

    fn dial(&self, flow: Flow, wait: Duration) -> Option<Arrival> {
        let family = flow.family.unwrap();
        // A port used before could ride on that connection's conntrack entry.
        let from = SocketAddr::new(
            flow.from.ip(family),
            15_000 + self.sent.fetch_add(1, Relaxed) % 17_000,
        );
        let open = || Socket::new(Domain::for_address(from), Type::STREAM, None).unwrap();
        let mut socket = self.host.network.node(flow.from.place).enter(open);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.bind(&from.into()).unwrap();
        socket
            .connect_timeout(&SocketAddr::new(flow.to.ip(family), flow.port).into(), wait)
            .ok()?;
        socket.set_read_timeout(Some(ANSWER)).unwrap();
        let mut line = [b' '; LINE];
        socket.read_exact(&mut line).unwrap();
        let mut words = str::from_utf8(&line).unwrap().split_whitespace();
        let [from, to, port] = [(); 3].map(|()| words.next().unwrap());
        Some(Arrival {
            from: from.parse().unwrap(),
            to: to.parse().unwrap(),
            port: port.parse().unwrap(),
        })
    }
}

const LINE: usize = 100;

fn report(listener: TcpListener) {
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (Ok(from), Ok(to)) = (stream.peer_addr(), stream.local_addr()) else { continue };
            let line =
                format!("{} {} {}", from.ip().to_canonical(), to.ip().to_canonical(), to.port());
            let _ = stream.write_all(format!("{line:LINE$}").as_bytes());
            // The client closes first, with a reset, which leaves conntrack no open connection.
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
    });
}
