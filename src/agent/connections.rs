//! Open connections as the rules see them: keeping them, and ending some.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::kernel::conntrack::{self, Connection};
use crate::kernel::sockets::{self, OpenSocket};
use crate::kernel::{self, KernelError};
use crate::plan::Cut;
use crate::plan::records::Resolved;
use crate::ruleset::{Ruleset, diverted};
use crate::text::count;
use crate::traffic::{Direction, Field, Packet, PeerNames, Probe, Protocol, Traffic, Translated};

/// What a rule may test, and a list of connections does not tell. The user is known while the socket is open.
const UNRECORDED: [Field; 6] = [
    Field::IN_INTERFACE,
    Field::OUT_INTERFACE,
    Field::USER,
    Field::GROUP,
    Field::IN_IPSEC,
    Field::OUT_IPSEC,
];

/// A connection that does not stay inside this host.
pub struct Open {
    pub direction: Direction,
    /// As it is [judged](Connection::as_judged).
    connection: Connection,
    /// The transfer itself, if it is one that a helper has let in.
    transfer: Option<Connection>,
    /// The owner of its socket, if it is outbound and that is still there.
    user: Option<u32>,
    names: PeerNames,
    /// If our own NAT has sent it elsewhere, the direction in which it was dialled.
    dialled_as: Option<Direction>,
}

/// The sockets and the connections of one moment. Listing them walks two large tables of the kernel.
pub struct Census {
    pub sockets: Vec<OpenSocket>,
    /// Those that have had a reply.
    pub answered: Result<Vec<Open>, KernelError>,
}

impl Census {
    pub fn take(resolved: &Resolved, tables: &Ruleset) -> Self {
        let sockets = sockets::list();
        let mut answered = list(&sockets, resolved, &diverted(tables));
        answered.iter_mut().for_each(|open| open.retain(|it| it.connection.is_answered));
        Self { sockets, answered }
    }
}

/// `diverted` is what our own NAT sends elsewhere.
fn list(
    open: &[OpenSocket],
    resolved: &Resolved,
    diverted: &Traffic,
) -> Result<Vec<Open>, KernelError> {
    let mut connections = conntrack::list()?;
    let ends = connections
        .iter()
        .flat_map(|known| [(known.client, known.dialled), (known.client, known.server)]);
    let tracked: FxHashSet<_> = ends.collect();
    let is_tracked = |socket: &Connection| {
        tracked.contains(&(socket.client, socket.server))
            || tracked.contains(&(socket.server, socket.client))
    };
    connections.extend(sockets::connections(open).into_iter().filter(|socket| !is_tracked(socket)));

    let own: FxHashSet<_> = sockets::networks().iter().map(ipnet::IpNet::addr).collect();
    let is_own = |address: IpAddr| address.is_loopback() || own.contains(&address);
    // A socket that is closing has no inode, and no owner. One for UDP may be bound to every address.
    let owned = open.iter().filter(|socket| socket.inode != 0);
    let users = FxHashMap::from_iter(owned.map(|it| ((it.protocol, it.local), it.user)));
    let user_of = |Connection { protocol, client, .. }: &Connection| {
        let bound = [client.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        bound.iter().find_map(|ip| users.get(&(*protocol, (*ip, client.port()).into())).copied())
    };
    let flows = connections.into_iter().filter_map(|own| {
        let (connection, transfer) = (own.as_judged(), own.control.is_some().then_some(own));
        let server = connection.server.ip();
        let direction = match (is_own(connection.client.ip()), is_own(server)) {
            (true, true) => return None,
            (true, false) => Direction::Outbound,
            (false, is_ours)
                if is_ours || server.is_multicast() || server == Ipv4Addr::BROADCAST =>
            {
                Direction::Inbound
            }
            _ if connection.is_rewritten => Direction::Published,
            _ => Direction::Forward,
        };
        let user = user_of(&connection).filter(|_| direction == Direction::Outbound);
        let to = if direction == Direction::Published { connection.dialled.ip() } else { server };
        let names =
            PeerNames::new([connection.client.ip(), to].map(Some), |it| resolved.names_for(it));
        let dialled =
            if is_own(connection.dialled.ip()) { Direction::Inbound } else { Direction::Forward };
        let dialled_as =
            Some(dialled).filter(|_| connection.is_rewritten && direction != Direction::Outbound);
        let open = Open { direction, connection, transfer, user, names, dialled_as };
        let is_ours = open.as_dialled().is_some_and(|(_, probe)| probe.may_be_in(diverted));
        Some(Open { dialled_as: dialled_as.filter(|_| is_ours), ..open })
    });
    Ok(flows.collect())
}

impl Open {
    /// Whether `traffic` may hold it, as the rules of its direction see it or as it was dialled.
    pub fn may_be_in(&self, traffic: &Traffic) -> bool {
        self.probes().any(|probe| probe.may_be_in(traffic))
    }

    pub fn probes(&self) -> impl Iterator<Item = Probe> + use<> {
        let own = Probe::new(&self.as_judged());
        let own = own.translated(if self.connection.has_new_sender {
            Translated::Sender
        } else {
            Translated::Not
        });
        [own].into_iter().chain(self.as_dialled().map(|(_, probe)| probe))
    }

    /// Its first packet, as it is recorded.
    pub fn packet(&self) -> Packet {
        self.as_dialled().map_or_else(|| self.as_judged(), |(packet, _)| packet)
    }

    /// Its first packet, as the rules of its direction see it.
    fn as_judged(&self) -> Packet {
        let Connection { dialled, server, .. } = self.connection;
        self.as_packet(
            self.direction,
            if self.direction == Direction::Published { dialled } else { server },
        )
    }

    fn as_dialled(&self) -> Option<(Packet, Probe)> {
        let packet = self.as_packet(self.dialled_as?, self.connection.dialled);
        Some((packet.clone(), Probe::new(&packet).diverted(self.connection.has_new_sender)))
    }

    /// The other party.
    pub fn peer(&self) -> IpAddr {
        if self.direction == Direction::Outbound {
            self.connection.server.ip()
        } else {
            self.connection.client.ip()
        }
    }

    fn itself(&self) -> &Connection {
        self.transfer.as_ref().unwrap_or(&self.connection)
    }

    /// A pin holds for the port that the client dialled.
    fn is_pinned(&self, pinned: &Traffic) -> bool {
        let direction = if self.direction == Direction::Published {
            Direction::Inbound
        } else {
            self.direction
        };
        Probe::new(&self.as_packet(direction, self.connection.dialled)).may_be_in(pinned)
            || self.may_be_in(pinned)
    }

    fn as_packet(&self, direction: Direction, to: std::net::SocketAddr) -> Packet {
        let Connection { protocol, client, icmp_type, .. } = self.connection;
        let port = |port| protocol.has_ports().then_some(port);
        let ends = Packet {
            from: Some(client.ip()),
            to: Some(to.ip()),
            port: port(to.port()),
            source_port: port(client.port()),
            ..Packet::new(direction, protocol)
        };
        Packet {
            icmp_type,
            user: self.user.map(|id| id.to_string()),
            names: self.names.clone(),
            ..ends
        }
    }
}

/// Tells conntrack of this host's TCP connections that it has not seen, such as those that were
/// idle when it started. Their next packets would count as new, and a closed default would drop them.
pub fn track_older() -> Result<(), String> {
    let mut open = sockets::connections(&sockets::list());
    open.retain(|connection| {
        let (client, server) = (connection.client.ip(), connection.server.ip());
        client != server && !client.is_loopback()
    });
    // A host may keep very many connections out of conntrack on purpose, and they must not fill it.
    let limited = conntrack::occupancy().filter(|table| table.limit > 0);
    let room = limited.map_or(u64::MAX, |table| table.limit.saturating_sub(table.entries) / 2);
    let why = match conntrack::track(&open, room) {
        Ok(true) => return Ok(()),
        Ok(false) => "its table has too little room".into(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "conntrack could not be told of every open connection ({why}), so a closed default may cut one that has been idle"
    ))
}

pub fn cut(
    Cut { closed, spared, pinned, diverted }: &Cut,
    resolved: &Resolved,
) -> Result<String, String> {
    let mut flows = list(&sockets::list(), resolved, diverted)
        .map_err(|error| format!("open connections could not be listed: {error}"))?;
    flows.retain(|flow| flow.may_be_in(closed) && !flow.is_pinned(pinned));
    let is_lost = |probe: Probe| probe.may_be_in(closed) && !probe.may_be_in(spared);
    let left: Vec<_> = flows.extract_if(.., |flow| !flow.probes().any(is_lost)).collect();
    let undecided = (&(closed & &spared.for_any(&UNRECORDED)) - spared).without_loopback();
    let in_doubt = left.iter().filter(|flow| flow.may_be_in(&undecided)).count();

    let tcp = flows.iter().filter(|flow| flow.itself().protocol == Protocol::TCP);
    let ours: FxHashSet<_> = tcp
        .filter_map(|flow| {
            let own = flow.itself();
            // In active FTP it is the server that dials.
            let is_reversed = own.client.ip() != flow.connection.client.ip();
            match (flow.direction, is_reversed) {
                (Direction::Inbound, false) | (Direction::Outbound, true) => {
                    Some((own.server, own.client))
                }
                (Direction::Outbound, false) | (Direction::Inbound, true) => {
                    Some((own.client, own.dialled))
                }
                (Direction::Forward | Direction::Published, _) => None,
            }
        })
        .collect();
    let refused = if ours.is_empty() { None } else { kernel::reset(&ours).err() };
    conntrack::forget(flows.iter().map(Open::itself))
        .map_err(|error| format!("open connections could not be cut: {error}"))?;
    let caveat = refused.map_or(String::new(), |errno| format!(" The kernel would not close their sockets ({}), so one whose next packet is allowed can resume.", errno.desc()));
    let cut = format!("Cut {}.{caveat}", count(flows.len(), "open connection"));
    let doubt = format!(
        "Did not reset {} that this may not be about: the kernel does not record a connection's interface, its sender's group or its IPsec.",
        count(in_doubt, "open connection")
    );
    Ok(match (flows.len(), in_doubt) {
        (0, 0) => "There was no open connection to cut.".into(),
        (_, 0) => cut,
        (0, _) => doubt,
        _ => format!("{cut} {doubt}"),
    })
}
