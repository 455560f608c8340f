//! The expressions that a kernel rule is made of.
//!
//! One that we do not understand in full stays as the kernel's own attributes, and so loses nothing.

use super::wire::{Attrs, abi};
use super::{Chain, Nat, Rule, Set, xt};
use crate::traffic::Family;

/// Netlink attributes or values, as the kernel has them. Most are short, and take no allocation.
pub type Raw = inline_array::InlineArray;

/// A register's number.
pub type Register = u32;
pub const VERDICT_REGISTER: Register = 0;

#[derive(Clone, Debug)]
pub enum Expr {
    Load {
        source: Source,
        into: Register,
    },
    Mask {
        from: Register,
        into: Register,
        mask: Raw,
        xor: Raw,
    },
    Compare {
        register: Register,
        op: Comparison,
        value: Raw,
    },
    Range {
        register: Register,
        negated: bool,
        first: Raw,
        last: Raw,
    },
    /// With `into`, the set is a map. One that loads [`VERDICT_REGISTER`] is a verdict map.
    Lookup {
        register: Register,
        set: SetRef,
        negated: bool,
        into: Option<Register>,
    },
    SetUpdate(Box<SetUpdate>),
    Object {
        kind: u32,
        name: String,
    },
    ObjectMap {
        register: Register,
        set: SetRef,
    },
    Counter {
        packets: u64,
        bytes: u64,
    },
    Limit(RateLimit),
    Log {
        prefix: String,
    },
    Reject {
        kind: u32,
        code: Option<u8>,
    },
    Verdict(Verdict),
    Nat(Box<Nat>),
    Other {
        name: String,
        attrs: Raw,
    },
}

/// Where a load reads from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Meta(u32),
    Payload { base: u32, offset: u32, len: u32 },
    Conntrack { key: u32, direction: Option<u8> },
    Fib { result: u32, flags: u32 },
}

/// The discriminants are the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal = 0,
    NotEqual = 1,
    Less = 2,
    AtMost = 3,
    Greater = 4,
    AtLeast = 5,
}

#[derive(Clone, Debug)]
pub enum SetRef {
    Named(String),
    /// An anonymous set, which lives and dies with its rule.
    Inline(Box<Set>),
}

#[derive(Clone, Debug)]
pub enum ChainRef {
    Named(String),
    /// An anonymous chain, which lives and dies with its rule.
    Inline(Box<Chain>),
}

/// `add @set { key ... }` and its relatives.
#[derive(Clone, Debug)]
pub struct SetUpdate {
    pub set: SetRef,
    pub op: u32,
    pub key: Register,
    pub negated: bool,
    pub exprs: Vec<Expr>,
    pub attrs: Raw,
}

#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    pub count: u64,
    pub seconds: u64,
    pub burst: u32,
    pub kind: u32,
    pub flags: u32,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(ChainRef),
    Goto(ChainRef),
}

impl Rule {
    /// The anonymous chain that this rule holds, if it has that name.
    pub fn anonymous_chain(&self, name: &str) -> Option<&Chain> {
        self.exprs().iter().find_map(|expr| match expr.chain()? {
            ChainRef::Inline(chain) if chain.name == name => Some(&**chain),
            _ => None,
        })
    }
}

impl Expr {
    pub const COUNTER: Self = Self::Counter { packets: 0, bytes: 0 };
    pub const ACCEPT: Self = Self::Verdict(Verdict::Accept);

    pub fn jump(chain: &str) -> Self {
        Self::Verdict(Verdict::Jump(ChainRef::Named(chain.into())))
    }

    pub fn goto(chain: &str) -> Self {
        Self::Verdict(Verdict::Goto(ChainRef::Named(chain.into())))
    }

    pub fn port_unreachable(family: Option<Family>) -> Self {
        match family {
            Some(Family::V4) => Self::Reject { kind: 0, code: Some(3) },
            Some(Family::V6) => Self::Reject { kind: 0, code: Some(4) },
            None => Self::Reject { kind: 2, code: Some(1) },
        }
    }

    /// Whether it only tests the packet, counts it or gives a verdict.
    pub fn only_filters(&self) -> bool {
        match self {
            Self::Load { source, .. } => *source != Source::TIME,
            Self::Mask { .. } | Self::Compare { .. } | Self::Range { .. } | Self::Lookup { .. } => {
                true
            }
            other => matches!(other, Self::Counter { .. } | Self::Verdict(_)),
        }
    }

    pub fn loads(&self, wanted: Source) -> bool {
        matches!(self, Self::Load { source, .. } if *source == wanted)
    }

    pub fn logs(&self) -> bool {
        matches!(self, Self::Log { .. })
            || matches!(self, Self::Other { name, .. } if name == "log")
    }

    /// Whether this is `notrack`, in the form of `nft` or of iptables.
    pub fn stops_tracking(&self) -> bool {
        matches!(self, Self::Other { name, .. } if name == "notrack")
            || self.iptables_target() == Some(xt::Target::StopsTracking)
    }

    /// Whether it writes to a header or hands the packet to a proxy, which later rules would notice.
    pub fn rewrites_packet(&self) -> bool {
        matches!(self, Self::Other { name, .. } if name == "payload" || name == "tproxy")
    }

    /// How many open connections it matches up to, if it is a plain `ct count`.
    pub fn cap(&self) -> Option<u32> {
        let Self::Other { name, attrs } = self else { return None };
        let is_plain = name == "connlimit" && Attrs(attrs).u32(abi::connlimit::FLAGS) == Some(0);
        Attrs(attrs).u32(abi::connlimit::COUNT).filter(|_| is_plain)
    }

    /// Whether it limits the rate of connections, or how many are open.
    pub fn limits(&self) -> bool {
        matches!(self, Self::Limit(_)) || self.cap().is_some()
    }

    /// Whether it loads whether the packet is routed into IPsec.
    pub fn loads_ipsec_route(&self) -> bool {
        matches!(self, Self::Other { name, attrs }
            if name == "rt" && Attrs(attrs).u32(abi::rt::KEY) == Some(abi::ROUTE_IS_IPSEC))
    }

    pub fn iptables_target(&self) -> Option<xt::Target> {
        match self {
            Self::Other { name, attrs } if name == "target" => Some(xt::target(attrs)),
            _ => None,
        }
    }

    pub fn set(&self) -> Option<&SetRef> {
        match self {
            Self::Lookup { set, .. } | Self::ObjectMap { set, .. } => Some(set),
            Self::SetUpdate(update) => Some(&update.set),
            _ => None,
        }
    }

    pub fn chain(&self) -> Option<&ChainRef> {
        match self {
            Self::Verdict(verdict) => verdict.chain(),
            _ => None,
        }
    }
}

impl Verdict {
    pub fn chain(&self) -> Option<&ChainRef> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

impl RateLimit {
    /// Whether it matches packets up to its rate, as opposed to bytes or to what exceeds the rate.
    pub fn is_plain(&self) -> bool {
        self.kind == 0 && self.flags == 0
    }
}

impl SetUpdate {
    pub const ADD: u32 = 0;
    pub const UPDATE: u32 = 1;
    pub const DELETE: u32 = 2;
}

impl Source {
    pub const NETWORK: u32 = 1;
    pub const TRANSPORT: u32 = 2;

    pub const ETHER_TYPE: Self = Self::Meta(1);
    pub const PACKET_TYPE: Self = Self::Meta(19);
    pub const MARK: Self = Self::Meta(3);
    pub const IN_INDEX: Self = Self::Meta(4);
    pub const OUT_INDEX: Self = Self::Meta(5);
    pub const IN_INTERFACE: Self = Self::Meta(6);
    pub const OUT_INTERFACE: Self = Self::Meta(7);
    pub const USER: Self = Self::Meta(10);
    pub const GROUP: Self = Self::Meta(11);
    pub const FAMILY: Self = Self::Meta(15);
    pub const PROTOCOL: Self = Self::Meta(16);
    pub const FROM_IPSEC: Self = Self::Meta(25);
    pub const TIME: Self = Self::Meta(30);

    pub const FROM_V4: Self = Self::Payload { base: Self::NETWORK, offset: 12, len: 4 };
    pub const TO_V4: Self = Self::Payload { base: Self::NETWORK, offset: 16, len: 4 };
    pub const FROM_V6: Self = Self::Payload { base: Self::NETWORK, offset: 8, len: 16 };
    pub const TO_V6: Self = Self::Payload { base: Self::NETWORK, offset: 24, len: 16 };
    pub const HOP_LIMIT: Self = Self::Payload { base: Self::NETWORK, offset: 7, len: 1 };
    pub const FRAGMENT_V4: Self = Self::Payload { base: Self::NETWORK, offset: 6, len: 2 };
    pub const SOURCE_PORT: Self = Self::Payload { base: Self::TRANSPORT, offset: 0, len: 2 };
    pub const PORT: Self = Self::Payload { base: Self::TRANSPORT, offset: 2, len: 2 };
    pub const ICMP_TYPE: Self = Self::Payload { base: Self::TRANSPORT, offset: 0, len: 1 };
    pub const ICMP_CODE: Self = Self::Payload { base: Self::TRANSPORT, offset: 1, len: 1 };
    pub const TCP_FLAGS: Self = Self::Payload { base: Self::TRANSPORT, offset: 13, len: 1 };

    pub const CT_STATE: Self = Self::Conntrack { key: 0, direction: None };
    pub const CT_DIRECTION: Self = Self::Conntrack { key: 1, direction: None };
    pub const CT_STATUS: Self = Self::Conntrack { key: 2, direction: None };
    pub const CT_MARK: Self = Self::Conntrack { key: 3, direction: None };
    pub const DIALLED_SOURCE_PORT: Self = Self::dialled(11);
    pub const DIALLED_PORT: Self = Self::dialled(12);
    pub const DIALLED_FROM_V4: Self = Self::dialled(19);
    pub const DIALLED_TO_V4: Self = Self::dialled(20);
    pub const DIALLED_FROM_V6: Self = Self::dialled(21);
    pub const DIALLED_TO_V6: Self = Self::dialled(22);

    pub const FROM_TYPE: Self = Self::Fib { result: 3, flags: 1 };
    pub const TO_TYPE: Self = Self::Fib { result: 3, flags: 2 };

    /// The family, if this is an address.
    pub fn family(self) -> Option<Family> {
        match self {
            Self::FROM_V4 | Self::TO_V4 | Self::DIALLED_FROM_V4 | Self::DIALLED_TO_V4 => {
                Some(Family::V4)
            }
            Self::FROM_V6 | Self::TO_V6 | Self::DIALLED_FROM_V6 | Self::DIALLED_TO_V6 => {
                Some(Family::V6)
            }
            _ => None,
        }
    }

    /// A field of a connection's first packet, before any NAT.
    const fn dialled(key: u32) -> Self {
        Self::Conntrack { key, direction: Some(0) }
    }
}

/// What `fib` says an address is. The discriminants are the kernel's.
#[derive(Clone, Copy)]
pub enum AddressType {
    Unicast = 1,
    Local = 2,
    Broadcast = 3,
    Multicast = 5,
}

pub const TCP_SYN: u8 = 0x02;
pub const TCP_ACK: u8 = 0x10;

/// At most 16 bytes as a big-endian number.
pub fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, byte| number << 8 | u128::from(*byte))
}

/// The low `len` bytes of `number`, big-endian.
pub fn bytes(number: u128, len: usize) -> Raw {
    number.to_be_bytes()[16usize.saturating_sub(len)..].into()
}
