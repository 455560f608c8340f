//! The tap: rules that hand the daemon a copy of this host's DNS queries, and of the replies.
//!
//! A copy holds no packet up, so the DNS works as ever with the daemon slow, stopped or gone.

use super::condition::{self, Key};
use super::names::{RECORDER_PREFIX, plain_chain};
use crate::ruleset::wire::{Writer, abi};
use crate::ruleset::{Chain, Expr, Hook, Source};
use crate::traffic::{Protocol, Span, State};

/// The number of the log group that the copies go to.
pub const GROUP: u16 = 26_231;
pub const PORT: u16 = 53;

/// Each base chain with its one rule. Both see the server's address as the program that asks does:
/// one comes before any DNAT, and the other after it is undone and every filter has had its say.
pub fn rules() -> [(Chain, Vec<Expr>); 2] {
    let chain = |name, number, priority| Chain {
        hook: Some(Hook::filter(number, priority)),
        ..plain_chain(format!("{RECORDER_PREFIX}dns_{name}"))
    };
    let copy = |port, is_reply: bool| {
        let transports = [Protocol::TCP, Protocol::UDP].map(|protocol| Span::one(protocol.0));
        let attrs = Writer::attrs(|out| out.put(abi::log::GROUP, &GROUP.to_be_bytes()));
        [
            condition::among(Source::PROTOCOL, Key::PROTOCOL, &transports),
            condition::equals(port, &PORT.to_be_bytes()),
            condition::in_states(&[State::New, State::Established]),
            condition::equals(Source::CT_DIRECTION, &[is_reply.into()]),
            vec![Expr::Other { name: "log".into(), attrs }],
        ]
        .concat()
    };
    [
        (chain("queries", Hook::OUTPUT, -110), copy(Source::PORT, false)),
        (chain("replies", Hook::INPUT, i32::MAX - 2), copy(Source::SOURCE_PORT, true)),
    ]
}

pub fn is_its_chain(name: &str) -> bool {
    name.strip_prefix(RECORDER_PREFIX).is_some_and(|rest| rest.starts_with("dns_"))
}
