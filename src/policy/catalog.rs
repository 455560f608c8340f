//! Built-in names. They are never read from `/etc`, so a source means the same on every host.

use std::net::Ipv6Addr;

use super::{Helper, Service, Unpaired};
use crate::traffic::{Protocol, Span};

const TCP: &[Protocol] = &[Protocol::TCP];
const UDP: &[Protocol] = &[Protocol::UDP];
const BOTH: &[Protocol] = &[Protocol::TCP, Protocol::UDP];

#[rustfmt::skip]
const SERVICES: &[(&str, &[Protocol], &[u16])] = &[
    ("alertmanager", TCP, &[9093]), ("amqp", TCP, &[5672]), ("amqps", TCP, &[5671]),
    ("bgp", TCP, &[179]), ("cassandra", TCP, &[9042]), ("cockpit", TCP, &[9090]),
    ("dhcp", UDP, &[67]), ("dhcp-client", UDP, &[68]), ("dhcpv6", UDP, &[547]),
    ("dhcpv6-client", UDP, &[546]), ("dns", BOTH, &[53]), ("dns-over-tls", TCP, &[853]),
    ("domain", BOTH, &[53]), ("elasticsearch", TCP, &[9200]), ("etcd", TCP, &[2379, 2380]),
    ("ftp", TCP, &[21]), ("geneve", UDP, &[6081]), ("git", TCP, &[9418]),
    ("grafana", TCP, &[3000]), ("http", TCP, &[80]), ("http-alt", TCP, &[8080]),
    ("http3", UDP, &[443]), ("https", TCP, &[443]), ("ike", UDP, &[500, 4500]),
    ("imap", TCP, &[143]), ("imaps", TCP, &[993]), ("ipp", TCP, &[631]), ("iscsi", TCP, &[3260]),
    ("kafka", TCP, &[9092]), ("kerberos", BOTH, &[88]), ("kube-apiserver", TCP, &[6443]),
    ("kubelet", TCP, &[10250]), ("ldap", TCP, &[389]), ("ldaps", TCP, &[636]),
    ("mdns", UDP, &[5353]), ("memcached", TCP, &[11211]), ("mongodb", TCP, &[27017]),
    ("mqtt", TCP, &[1883]), ("mqtts", TCP, &[8883]), ("mssql", TCP, &[1433]),
    ("mysql", TCP, &[3306]), ("nats", TCP, &[4222]), ("nfs", TCP, &[2049]),
    ("node-exporter", TCP, &[9100]), ("nrpe", TCP, &[5666]), ("ntp", UDP, &[123]),
    ("openvpn", UDP, &[1194]), ("pop3", TCP, &[110]), ("pop3s", TCP, &[995]),
    ("postgres", TCP, &[5432]), ("postgresql", TCP, &[5432]), ("prometheus", TCP, &[9090]),
    ("radius", UDP, &[1812, 1813]), ("rdp", TCP, &[3389]), ("redis", TCP, &[6379]),
    ("rpcbind", BOTH, &[111]), ("rsync", TCP, &[873]), ("sip", BOTH, &[5060]),
    ("sips", TCP, &[5061]), ("smb", TCP, &[445]), ("smtp", TCP, &[25]), ("smtps", TCP, &[465]),
    ("snmp", UDP, &[161]), ("snmptrap", UDP, &[162]), ("squid", TCP, &[3128]), ("ssh", TCP, &[22]),
    ("submission", TCP, &[587]), ("syslog", UDP, &[514]), ("syslog-tls", TCP, &[6514]),
    ("telnet", TCP, &[23]), ("tftp", UDP, &[69]), ("vault", TCP, &[8200]), ("vnc", TCP, &[5900]),
    ("vxlan", UDP, &[4789]), ("wireguard", UDP, &[51820]), ("zabbix-agent", TCP, &[10050]),
    ("zabbix-server", TCP, &[10051]), ("zookeeper", TCP, &[2181]),
];

/// Each name with its number in ICMP and in ICMPv6. The names are those that `nft` prints.
const ICMP_TYPES: &[(&str, Option<u8>, Option<u8>)] = &[
    ("echo-request", Some(8), Some(128)),
    ("ping", Some(8), Some(128)),
    ("echo-reply", Some(0), Some(129)),
    ("destination-unreachable", Some(3), Some(1)),
    ("time-exceeded", Some(11), Some(3)),
    ("parameter-problem", Some(12), Some(4)),
    ("redirect", Some(5), Some(137)),
    ("router-advertisement", Some(9), Some(134)),
    ("router-solicitation", Some(10), Some(133)),
    ("source-quench", Some(4), None),
    ("timestamp-request", Some(13), None),
    ("timestamp-reply", Some(14), None),
    ("info-request", Some(15), None),
    ("info-reply", Some(16), None),
    ("address-mask-request", Some(17), None),
    ("address-mask-reply", Some(18), None),
    ("packet-too-big", None, Some(2)),
    ("mld-listener-query", None, Some(130)),
    ("mld-listener-report", None, Some(131)),
    ("mld-listener-done", None, Some(132)),
    ("nd-router-solicit", None, Some(133)),
    ("nd-router-advert", None, Some(134)),
    ("nd-neighbor-solicit", None, Some(135)),
    ("nd-neighbor-advert", None, Some(136)),
    ("nd-redirect", None, Some(137)),
    ("router-renumbering", None, Some(138)),
    ("ind-neighbor-solicit", None, Some(141)),
    ("ind-neighbor-advert", None, Some(142)),
    ("mld2-listener-report", None, Some(143)),
];

pub fn service_names<'a>() -> impl Iterator<Item = &'a str> {
    SERVICES.iter().map(|(name, ..)| *name).chain(["ping"])
}

pub fn service(name: &str) -> Option<Vec<Service>> {
    if name == "ping" {
        let echo = |protocol| {
            let icmp_types = vec![Span::one(icmp_type(name, protocol)?)];
            Some(Service { icmp_types, ..Service::of(protocol) })
        };
        return [Protocol::ICMP, Protocol::ICMPV6].into_iter().map(echo).collect();
    }
    let (_, protocols, ports) = SERVICES.iter().find(|(known, ..)| *known == name)?;
    let ports = Span::merged(ports.iter().copied().map(Span::one).collect());
    let has_helper = Helper::ALL.iter().any(|helper| helper.name() == name);
    let on = |&protocol| Service { ports: ports.clone(), has_helper, ..Service::of(protocol) };
    Some(protocols.iter().map(on).collect())
}

pub fn unpaired(service: &str) -> Option<Unpaired> {
    let port = *SERVICES.iter().find(|(known, ..)| *known == service)?.2.first()?;
    match service {
        "geneve" | "vxlan" => Some(Unpaired::Tunnel { port }),
        "mdns" => {
            let v6 = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xfb);
            Some(Unpaired::Multicast { port, groups: [[224, 0, 0, 251].into(), v6.into()] })
        }
        _ => None,
    }
}

pub fn icmp_type_names<'a>() -> impl Iterator<Item = &'a str> {
    ICMP_TYPES.iter().map(|(name, ..)| *name)
}

/// The number of a type in one version of ICMP, if that version has it.
pub fn icmp_type(name: &str, version: Protocol) -> Option<u8> {
    let (_, v4, v6) = ICMP_TYPES.iter().find(|(known, ..)| *known == name)?;
    if version == Protocol::ICMP { *v4 } else { *v6 }
}
