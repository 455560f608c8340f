use etherparse::PacketBuilder;
use simple_dns::rdata::{A, CNAME, RData};
use simple_dns::{CLASS, Label, Name, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use super::*;

const HOST: [u8; 4] = [192, 0, 2, 1];
const RESOLVER: [u8; 4] = [192, 0, 2, 53];
const API: &str = "api.example.com";

fn asking(name: &'static str) -> Packet<'static> {
    let mut packet = Packet::new_query(7);
    let name = Name::new_unchecked(name);
    packet.questions.push(simple_dns::Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));
    packet
}

/// A record's value is the last byte of an address, or else the name that it is an alias of.
fn answering(name: &'static str, records: &[(&'static str, &'static str)]) -> Packet<'static> {
    let mut packet = asking(name);
    packet.set_flags(PacketFlag::RESPONSE);
    for (owner, value) in records {
        let data = match value.parse::<u8>() {
            Ok(last) => RData::A(A { address: u32::from_be_bytes([203, 0, 113, last]) }),
            Err(_) => RData::CNAME(CNAME(Name::new_unchecked(value))),
        };
        packet.answers.push(ResourceRecord::new(Name::new_unchecked(owner), CLASS::IN, 0, data));
    }
    packet
}

/// Sends `message` between this `port` of the host and `server`, and gives what is learnt.
fn pass(exchanges: &mut Exchanges, message: &Packet<'_>, server: [u8; 4], port: u16) -> String {
    let (way, builder) = match message.has_flags(PacketFlag::RESPONSE) {
        false => (Way::Sent, PacketBuilder::ipv4(HOST, server, 64).udp(port, 53)),
        true => (Way::Received, PacketBuilder::ipv4(server, HOST, 64).udp(53, port)),
    };
    let mut packet = Vec::new();
    builder.write(&mut packet, &message.build_bytes_vec_compressed().unwrap()).unwrap();
    words(exchanges.read(way, &packet, &[RESOLVER.into()]))
}

fn words(replies: Vec<Reply>) -> String {
    replies.iter().map(|reply| format!("{} {:?}", reply.name, reply.addresses)).collect()
}

fn exchange(query: &Packet<'_>, reply: &Packet<'_>) -> String {
    let exchanges = &mut Exchanges::default();
    pass(exchanges, query, RESOLVER, 4000) + &pass(exchanges, reply, RESOLVER, 4000)
}

#[test]
fn a_reply_gives_the_name_that_was_asked_the_addresses_at_the_end_of_its_aliases() {
    let records = [
        ("b.cdn.test", "1"),
        ("other.test", "9"),
        (API, "A.cdn.test"),
        ("a.CDN.test", "b.cdn.test"),
    ];
    let learnt = exchange(&asking("API.example.com"), &answering("api.Example.com", &records));
    assert_eq!(learnt, "api.example.com [203.0.113.1]");
    assert_eq!(exchange(&asking(API), &answering(API, &[(API, "a.test"), ("a.test", API)])), "");
}

#[test]
fn only_the_first_true_answer_of_an_own_resolver_counts() {
    let (exchanges, reply) = (&mut Exchanges::default(), answering(API, &[(API, "1")]));
    let (stranger, mut other_id) = ([198, 51, 100, 53], reply.clone());
    other_id.set_id(8);
    assert_eq!(pass(exchanges, &reply, RESOLVER, 4000), "", "nobody has asked");
    pass(exchanges, &asking(API), stranger, 4000);
    pass(exchanges, &asking(API), RESOLVER, 4000);
    let other_name = answering("b.test", &[("b.test", "1"), (API, "1")]);
    for (forged, server, port) in [
        (&reply, stranger, 4000),
        (&reply, RESOLVER, 4001),
        (&other_id, RESOLVER, 4000),
        (&other_name, RESOLVER, 4000),
    ] {
        assert_eq!(pass(exchanges, forged, server, port), "");
    }
    assert_eq!(pass(exchanges, &reply, RESOLVER, 4000), "api.example.com [203.0.113.1]");
    assert_eq!(pass(exchanges, &reply, RESOLVER, 4000), "", "it has been answered");
}

#[test]
fn an_error_and_a_name_that_only_reads_alike_give_nothing() {
    let mut failed = answering(API, &[(API, "1")]);
    *failed.rcode_mut() = RCODE::NameError;
    assert_eq!(exchange(&asking(API), &failed), "");

    let labels = [&b"api.example"[..], b"com"].map(Label::new_unchecked);
    let (mut query, mut reply) = (asking(API), answering(API, &[(API, "1")]));
    query.questions[0].qname = Name::new_with_labels(&labels);
    reply.questions[0].qname = Name::new_with_labels(&labels);
    reply.answers[0].name = Name::new_with_labels(&labels);
    assert_eq!(exchange(&query, &reply), "");
}

#[test]
fn a_message_over_tcp_may_be_cut_anywhere_and_sent_twice() {
    let framed = |message: Packet<'_>| {
        let bytes = message.build_bytes_vec().unwrap();
        [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat()
    };
    let (query, reply) = (framed(asking(API)), framed(answering(API, &[(API, "1")])));
    for size in 1..reply.len() {
        let (mut exchanges, mut learnt) = (Exchanges::default(), String::new());
        for (way, bytes) in [(Way::Sent, &query), (Way::Received, &reply)] {
            let segments = bytes.chunks(size).enumerate().flat_map(|segment| [segment; 2]);
            for (at, payload) in segments {
                let number = (u32::MAX - 9).wrapping_add((at * size) as u32);
                let builder = match way {
                    Way::Sent => PacketBuilder::ipv4(HOST, RESOLVER, 64).tcp(4000, 53, number, 9),
                    Way::Received => {
                        PacketBuilder::ipv4(RESOLVER, HOST, 64).tcp(53, 4000, number, 9)
                    }
                };
                let mut packet = Vec::new();
                builder.write(&mut packet, payload).unwrap();
                learnt += &words(exchanges.read(way, &packet, &[RESOLVER.into()]));
            }
        }
        assert_eq!(learnt, "api.example.com [203.0.113.1]", "segments of {size}");
    }
}

#[test]
fn a_flood_of_queries_pushes_out_only_the_oldest() {
    let (exchanges, reply) = (&mut Exchanges::default(), answering(API, &[(API, "1")]));
    (1..=20_000).for_each(|port| drop(pass(exchanges, &asking(API), RESOLVER, port)));
    let is_learnt = [1, 17_000].map(|port| !pass(exchanges, &reply, RESOLVER, port).is_empty());
    assert_eq!(is_learnt, [false, true]);
}
