//! Sends real packets between the nodes, to echo servers that start on demand.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::flow::{Family, Flow, Protocol};
use super::host::Host;
use super::network::{Address, CLIENT, HOST};

/// An answer that must come gets this long.
pub const ANSWER: Duration = Duration::from_secs(8);
/// Silence for this long counts as a drop. A veth delivers within the sender's system call, so
/// it is ample, and load could only hide a leak, never fail a good test.
pub(super) const SILENCE: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered,
    Dropped,
    Refused,
}

#[derive(Default)]
pub(super) struct Probes {
    servers: Mutex<BTreeSet<(SocketAddr, Protocol)>>,
    seen_open: Mutex<BTreeSet<Flow>>,
    sent: AtomicU16,
}

/// An open exchange with an echo server.
pub struct Connection {
    flow: Flow,
    socket: Socket,
}

impl Host {
    #[track_caller]
    pub fn assert_open(&self, flows: &[Flow]) {
        self.expect(flows, Outcome::Answered);
        self.probes.seen_open.lock().unwrap().extend(each_family(flows));
    }

    /// The packets are dropped in silence. Only flows that this test has seen open may be named.
    #[track_caller]
    pub fn assert_closed(&self, flows: &[Flow]) {
        self.require_control(flows);
        self.expect(flows, Outcome::Dropped);
    }

    /// The sender gets a reset or an ICMP error.
    #[track_caller]
    pub fn assert_refused(&self, flows: &[Flow]) {
        self.require_control(flows);
        self.expect(flows, Outcome::Refused);
    }

    /// The flows that fare otherwise than `expected`. The caller sees to a control.
    pub fn surprises(&self, flows: &[Flow], expected: Outcome) -> Vec<(Flow, Outcome)> {
        let wait = if expected == Outcome::Dropped { SILENCE } else { ANSWER };
        let mut tried = self.try_all(flows, wait);
        tried.retain(|(_, outcome)| *outcome != expected);
        tried
    }

    /// Sends `count` packets of an IP protocol from `CLIENT` in each family. All must arrive.
    pub fn assert_delivers_raw(&self, protocol: i32, count: usize) {
        for family in [Family::V4, Family::V6] {
            let to = SocketAddr::new(HOST.ip(family), 0);
            let open = || {
                Socket::new(
                    Domain::for_address(to),
                    nix::libc::SOCK_RAW.into(),
                    Some(protocol.into()),
                )
            };
            let mut receiver = self.enter(open).unwrap();
            let sender = self.network.outside.enter(open).unwrap();
            receiver.set_read_timeout(Some(ANSWER)).unwrap();
            sender.bind(&SocketAddr::new(CLIENT.ip(family), 0).into()).unwrap();
            for _ in 0..count {
                sender.send_to(&[0; 8], &to.into()).unwrap();
                assert!(receiver.read(&mut [0; 64]).is_ok(), "protocol {protocol} to {to} is lost");
            }
        }
    }

    /// One quick try, for polling. True only if every family answers.
    pub fn reaches(&self, flow: Flow) -> bool {
        self.try_all(&[flow], SILENCE).iter().all(|(_, outcome)| *outcome == Outcome::Answered)
    }

    /// Opens a connection in each family, to be used again later.
    pub fn connect(&self, flow: Flow) -> Vec<Connection> {
        flow.each_family().map(|flow| self.open(flow, ANSWER).unwrap()).collect()
    }

    /// Tries new exchanges without pause during `work`: each of `open` must be answered and none
    /// of `closed`. Use UDP, as TCP would hide a lost packet by sending it again.
    pub fn throughout(&self, open: &[Flow], closed: &[Flow], work: impl FnOnce()) {
        self.every(Duration::from_millis(1), open, closed, work);
    }

    /// The same, with a pause between a flow's tries. Gives the numbers of open and closed tries.
    pub fn every(
        &self,
        pause: Duration,
        open: &[Flow],
        closed: &[Flow],
        work: impl FnOnce(),
    ) -> [usize; 2] {
        self.require_control(closed);
        let done = AtomicBool::new(false);
        let tries = [0, 0].map(AtomicUsize::new);
        let watch = |flow, expected, wait| {
            for _ in (0..4000).take_while(|round| *round == 0 || !done.load(Relaxed)) {
                assert_eq!(self.try_one(flow, wait), expected, "{flow:?}");
                tries[usize::from(expected == Outcome::Dropped)].fetch_add(1, Relaxed);
                thread::sleep(pause);
            }
        };
        thread::scope(|scope| {
            for flow in each_family(open) {
                scope.spawn(move || watch(flow, Outcome::Answered, ANSWER));
            }
            for flow in each_family(closed) {
                scope.spawn(move || watch(flow, Outcome::Dropped, Duration::from_millis(2)));
            }
            work();
            done.store(true, Relaxed);
        });
        tries.map(AtomicUsize::into_inner)
    }

    #[track_caller]
    fn require_control(&self, flows: &[Flow]) {
        let seen = self.probes.seen_open.lock().unwrap().clone();
        for flow in each_family(flows) {
            assert!(seen.contains(&flow), "first show that {flow:?} can be open");
        }
    }

    #[track_caller]
    fn expect(&self, flows: &[Flow], expected: Outcome) {
        let wrong = self.surprises(flows, expected);
        assert!(wrong.is_empty(), "expected {expected:?}, but: {wrong:?}\n{}", self.ruleset());
    }

    fn try_all(&self, flows: &[Flow], wait: Duration) -> Vec<(Flow, Outcome)> {
        thread::scope(|scope| {
            let start = |flow| scope.spawn(move || (flow, self.try_one(flow, wait)));
            let tries: Vec<_> = each_family(flows).map(start).collect();
            tries.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn try_one(&self, flow: Flow, wait: Duration) -> Outcome {
        use ErrorKind::{
            ConnectionRefused, HostUnreachable, PermissionDenied, TimedOut, WouldBlock,
        };
        match self.open(flow, wait).map_err(|error| error.kind()) {
            Ok(_) => Outcome::Answered,
            Err(TimedOut | WouldBlock) => Outcome::Dropped,
            // A datagram that the sender's own firewall drops fails with EPERM.
            Err(PermissionDenied) if flow.protocol != Protocol::Tcp => Outcome::Dropped,
            Err(ConnectionRefused | HostUnreachable | PermissionDenied) => Outcome::Refused,
            Err(other) => panic!("{flow:?}: {other}"),
        }
    }

    fn open(&self, flow: Flow, wait: Duration) -> io::Result<Connection> {
        let family = flow.family.unwrap();
        let (server, port) = flow.server.unwrap_or((flow.to, flow.port));
        self.serve(server, family, flow.protocol, port);

        // A port used before could ride on that exchange's conntrack entry.
        let fresh = || 10_000 + self.probes.sent.fetch_add(1, Relaxed) % 50_000;
        let from = SocketAddr::new(flow.from.ip(family), flow.source_port.unwrap_or_else(fresh));
        let (kind, protocol) = match (flow.protocol, family) {
            (Protocol::Tcp, _) => (Type::STREAM, None),
            (Protocol::Udp, _) => (Type::DGRAM, None),
            (Protocol::Ping, Family::V4) => (Type::DGRAM, Some(socket2::Protocol::ICMPV4)),
            (Protocol::Ping, Family::V6) => (Type::DGRAM, Some(socket2::Protocol::ICMPV6)),
        };
        let sender = self.network.node(flow.from.place);
        let socket = sender.enter(|| Socket::new(Domain::for_address(from), kind, protocol))?;
        socket.set_reuse_address(true)?;
        // Closing with a reset leaves no TIME_WAIT behind to block a fixed source port.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&from.into())?;
        socket.connect_timeout(&SocketAddr::new(flow.to.ip(family), flow.port).into(), wait)?;

        // Once a handshake is through, slowness must not pass for a drop.
        socket.set_read_timeout(Some(if kind == Type::STREAM { ANSWER } else { wait }))?;
        let connection = Connection { flow, socket };
        connection.echo()?;
        Ok(connection)
    }

    fn serve(&self, server: Address, family: Family, protocol: Protocol, port: u16) {
        let address = SocketAddr::new(server.ip(family), port);
        let mut servers = self.probes.servers.lock().unwrap();
        if servers.insert((address, protocol)) {
            self.network.node(server.place).enter(|| match protocol {
                Protocol::Tcp => echo_streams(TcpListener::bind(address).unwrap()),
                Protocol::Udp => echo_datagrams(UdpSocket::bind(address).unwrap()),
                Protocol::Ping => {}
            });
        }
    }
}

impl Connection {
    #[track_caller]
    pub fn assert_cut(&self) {
        self.socket.set_read_timeout(Some(SILENCE)).unwrap();
        assert!(self.echo().is_err(), "{:?} still gets answers", self.flow);
    }

    pub fn echo(&self) -> io::Result<()> {
        // Any eight bytes would do for TCP and UDP; these are also an ICMP echo request.
        let mut message = [0; 8];
        message[0] = if self.flow.family == Some(Family::V4) { 8 } else { 128 };
        (&self.socket).write_all(&message)?;
        (&self.socket).read_exact(&mut message)
    }
}

fn each_family(flows: &[Flow]) -> impl Iterator<Item = Flow> {
    flows.iter().flat_map(|flow| flow.each_family())
}

fn echo_streams(listener: TcpListener) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

fn echo_datagrams(socket: UdpSocket) {
    thread::spawn(move || {
        let mut buffer = [0; 64];
        while let Ok((length, sender)) = socket.recv_from(&mut buffer) {
            let _ = socket.send_to(&buffer[..length], sender);
        }
    });
}
