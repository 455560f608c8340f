//! The host's resolver: dnsmasq on `CLIENT`, in front of a zone that a test can change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::flow::Family;
use super::host::Host;
use super::network::{Address, CLIENT};
use super::run::{run, write};
use super::servers::start;

/// A CNAME of another name. Nothing else in the zone exists.
pub const API: &str = "api.example.com";

#[derive(Clone, Copy)]
pub enum Zone {
    Fixed(Address),
    /// A new address of `POOL` for every query, from this number on.
    Rotating(u16),
    NoSuchName,
    Dead,
}

/// The outside node answers at all of these.
const POOL: [&str; 2] = ["198.18.0.0/16", "2001:db8:f::/64"];

pub struct Resolver(Arc<Mutex<Zone>>);

impl Resolver {
    pub fn answer(&self, zone: Zone) {
        *self.0.lock().unwrap() = zone;
    }
}

impl Host {
    pub fn start_resolver(&self, zone: Zone) -> Resolver {
        let (outside, zone) = (&self.network.outside, Arc::new(Mutex::new(zone)));
        for prefix in POOL {
            outside.run(&format!("ip route add local {prefix} dev lo")).exits(0);
        }
        let (socket, served) = (outside.enter(|| UdpSocket::bind("127.0.0.1:5353")), zone.clone());
        thread::spawn(move || serve(&socket.unwrap(), &served));
        let flags =
            "--no-daemon --user=root --conf-file=/dev/null --no-resolv --no-hosts --cache-size=0";
        start(outside, 53, &format!("dnsmasq {flags} --server=127.0.0.1#5353"));
        replace(
            "resolv.conf",
            &format!("nameserver {}\noptions timeout:1 attempts:1\n", CLIENT.v4),
        );
        Resolver(zone)
    }

    /// Gives `name` these addresses in /etc/hosts.
    pub fn name_locally(&self, name: &str, Address { v4, v6, .. }: Address) {
        replace("hosts", &format!("127.0.0.1 localhost\n{v4} {name}\n{v6} {name}\n"));
    }
}

fn replace(file: &str, content: &str) {
    write(file, content);
    // A link to a file under /run leads nowhere here.
    let target = std::fs::read_link(format!("/etc/{file}")).unwrap_or(file.into());
    let target = std::path::Path::new("/etc").join(target);
    if !target.exists() {
        write(&target, "");
    }
    run(&format!("mount --bind {file} {}", target.display()));
}

fn serve(socket: &UdpSocket, zone: &Mutex<Zone>) {
    let mut buffer = [0; 1500];
    while let Ok((size, client)) = socket.recv_from(&mut buffer) {
        let query = Packet::parse(&buffer[..size]).unwrap();
        let question = &query.questions[0];
        let family = if question.qtype == QTYPE::TYPE(TYPE::A) { Family::V4 } else { Family::V6 };
        let address = match &mut *zone.lock().unwrap() {
            Zone::Dead => continue,
            Zone::NoSuchName => None,
            _ if question.qname.to_string() != API => None,
            Zone::Fixed(address) => Some(address.ip(family)),
            Zone::Rotating(next) => Some(pooled(family, std::mem::replace(next, *next + 1))),
        };
        socket.send_to(&dns_reply(&query, address), client).unwrap();
    }
}

pub fn pooled(family: Family, number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    match family {
        Family::V4 => Ipv4Addr::new(198, 18, high, low).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, number).into(),
    }
}

/// Without an address it is NXDOMAIN.
pub fn dns_reply(query: &Packet<'_>, address: Option<IpAddr>) -> Vec<u8> {
    let (mut reply, edge) = (Packet::new_reply(query.id()), Name::new("edge.example.net").unwrap());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    reply.questions = query.questions.clone();
    let record =
        |name: &Name<'_>, data| ResourceRecord::new(name.clone().into_owned(), CLASS::IN, 0, data);
    if let Some(address) = address {
        let data = match address {
            IpAddr::V4(v4) => RData::A(v4.into()),
            IpAddr::V6(v6) => RData::AAAA(v6.into()),
        };
        let alias = record(&query.questions[0].qname, RData::CNAME(CNAME(edge.clone())));
        reply.answers = vec![alias, record(&edge, data)];
    } else {
        *reply.rcode_mut() = RCODE::NameError;
    }
    reply.build_bytes_vec().unwrap()
}
