//! Sockets for what an echo server cannot show.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::flow::Family;
use super::host::Host;
use super::network::{Address, HOST};
use super::node::Node;

impl Node {
    /// The local ends of the TCP sockets that listen, as the kernel writes them.
    pub fn listeners(&self) -> Vec<String> {
        let read = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
        let tables = self.enter(|| ["tcp", "tcp6"].map(read)).concat();
        let rows = tables.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let mut listeners: Vec<_> =
            rows.filter(|row| row[3] == "0A").map(|row| row[1].to_owned()).collect();
        listeners.sort();
        listeners
    }

    /// Listens on every address of both families.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.enter(|| TcpListener::bind(("::", port)).unwrap())
    }

    /// A UDP socket that sends through `eth0`, broadcasts included.
    pub fn udp(&self, address: &str, port: u16) -> Socket {
        let address = SocketAddr::new(address.parse().unwrap(), port);
        let socket = self.on_link(Domain::for_address(address), Type::DGRAM, None);
        socket.bind(&address.into()).unwrap();
        socket
    }

    /// A raw socket for the ICMP of `family`, likewise.
    pub fn icmp(&self, family: Family) -> Socket {
        let raw = nix::libc::SOCK_RAW.into();
        match family {
            Family::V4 => self.on_link(Domain::IPV4, raw, Some(socket2::Protocol::ICMPV4)),
            Family::V6 => self.on_link(Domain::IPV6, raw, Some(socket2::Protocol::ICMPV6)),
        }
    }

    fn on_link(&self, domain: Domain, kind: Type, protocol: Option<socket2::Protocol>) -> Socket {
        let socket = self.enter(|| Socket::new(domain, kind, protocol).unwrap());
        setsockopt(&socket, sockopt::BindToDevice, &"eth0".into()).unwrap();
        socket.set_reuse_address(true).unwrap();
        if domain == Domain::IPV6 && kind == Type::DGRAM {
            socket.set_only_v6(true).unwrap();
        }
        socket.set_broadcast(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        socket
    }
}

impl Host {
    /// Gives the client's and the server's end of a new connection to `listener`.
    pub fn accept_from(
        &self,
        listener: &TcpListener,
        client: Address,
        family: Family,
    ) -> [TcpStream; 2] {
        let from = SocketAddr::new(client.ip(family), 0);
        let to = SocketAddr::new(HOST.ip(family), listener.local_addr().unwrap().port());
        let open = || Socket::new(Domain::for_address(from), Type::STREAM, None).unwrap();
        let socket = self.network.node(client.place).enter(open);
        socket.bind(&from.into()).unwrap();
        socket.connect_timeout(&to.into(), Duration::from_secs(8)).unwrap();
        [socket.into(), listener.accept().unwrap().0]
    }

    /// Leaves a connection in each family that conntrack knows, but that has no socket at either end.
    pub fn abandon_connections(&self, listener: &TcpListener, client: Address) {
        for family in [Family::V4, Family::V6] {
            for end in self.accept_from(listener, client, family) {
                // A socket under repair closes without a word.
                setsockopt(&end, sockopt::TcpRepair, &1).unwrap();
            }
        }
    }
}

/// Whether `message` gets from `sender` to `receiver`, within a few tries.
pub fn arrives(message: &[u8], sender: &Socket, to: (&str, u16), mut receiver: &Socket) -> bool {
    let to = SocketAddr::new(to.0.parse::<IpAddr>().unwrap(), to.1).into();
    let mut buffer = vec![0; 1 << 16];
    (0..3).any(|_| {
        // The sender's own firewall may refuse it.
        let _ = sender.send_to(message, &to);
        let mut received = std::iter::from_fn(|| {
            let length = std::io::Read::read(&mut receiver, &mut buffer).ok()?;
            Some(buffer[..length].ends_with(&message[4..]))
        });
        received.any(|is_it| is_it)
    })
}
