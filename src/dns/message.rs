//! One query for a name's addresses, or its reply.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, RCODE, TYPE};

use crate::policy::HostName;
use crate::traffic::Family;

/// How many CNAMEs in a row are followed.
const MOST_ALIASES: usize = 16;
/// How many addresses one reply can give.
const MOST_ADDRESSES: usize = 256;

/// All that a reply must repeat of its query.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Question {
    id: u16,
    name: HostName,
    family: Family,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    /// The name that was asked for. The names that it is an alias of get nothing from this reply.
    pub name: HostName,
    pub addresses: Vec<IpAddr>,
}

pub fn query(bytes: &[u8]) -> Option<Question> {
    question(&Packet::parse(bytes).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?)
}

/// A reply has no addresses if it reports an error. Records about other names are left out.
pub fn reply(bytes: &[u8]) -> Option<(Question, Reply)> {
    let packet = Packet::parse(bytes).ok().filter(|it| it.has_flags(PacketFlag::RESPONSE))?;
    let question = question(&packet)?;
    let records_of = |owner: &Name<'_>| {
        let answers = packet.answers.iter().filter(|_| packet.rcode() == RCODE::NoError);
        let own = answers.filter(|it| it.class == CLASS::IN && is_same(&it.name, owner));
        Vec::from_iter(own.map(|record| &record.rdata))
    };
    let mut records = records_of(&packet.questions.first()?.qname);
    for _ in 0..MOST_ALIASES {
        let Some(RData::CNAME(alias)) = records.iter().find(|it| matches!(it, RData::CNAME(_)))
        else {
            break;
        };
        records = records_of(&alias.0);
    }
    let addresses = records.into_iter().filter_map(|record| match (record, question.family) {
        (RData::A(it), Family::V4) => Some(Ipv4Addr::from_bits(it.address).into()),
        (RData::AAAA(it), Family::V6) => Some(Ipv6Addr::from_bits(it.address).into()),
        _ => None,
    });
    let addresses = addresses.take(MOST_ADDRESSES).collect();
    Some((question.clone(), Reply { name: question.name, addresses }))
}

fn question(packet: &Packet<'_>) -> Option<Question> {
    let [only] = &packet.questions[..] else { return None };
    let family = match (packet.opcode(), only.qclass, only.qtype) {
        (OPCODE::StandardQuery, QCLASS::CLASS(CLASS::IN), QTYPE::TYPE(TYPE::A)) => Family::V4,
        (OPCODE::StandardQuery, QCLASS::CLASS(CLASS::IN), QTYPE::TYPE(TYPE::AAAA)) => Family::V6,
        _ => return None,
    };
    // With a dot inside a label, the name of another zone could read as one that is allowed.
    let label = |bytes| str::from_utf8(bytes).ok().filter(|label| !label.contains('.'));
    let labels: Vec<_> = only.qname.as_bytes().map(label).collect::<Option<_>>()?;
    Some(Question { id: packet.id(), name: labels.join(".").parse().ok()?, family })
}

fn is_same(one: &Name<'_>, other: &Name<'_>) -> bool {
    one.get_labels().len() == other.get_labels().len()
        && one.as_bytes().zip(other.as_bytes()).all(|(a, b)| a.eq_ignore_ascii_case(b))
}
