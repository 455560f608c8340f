//! What is known about a packet beyond the fields that a source can match.
//!
//! These are the very bytes that the rule evaluator reads, so that its findings and ours can be compared.

use super::firewall::Firewall;
use crate::policy::{Action, NatKind, Policy, Translation};
use crate::render::Key;
use crate::ruleset::{
    AddressType, Cache, Source, TCP_ACK, TCP_SYN, compile, sendable, sendable_by_header,
    shared_field,
};
use crate::traffic::{Direction, Family, Field, Span, State, Traffic};

/// Who owns the socket that sends a packet.
pub const OWNER: [Field; 2] = [Field::USER, Field::GROUP];
/// `nft`'s tests of an owner fail without one even if negated, and a source's `except` does not.
pub const SOCKETLESS: &str = "whether a packet has a socket";
/// The flags of a client that asks for explicit congestion notification.
const TCP_SYN_WITH_ECN: u8 = TCP_SYN | 0xc0;

/// The packets of one direction that an import is about.
#[derive(Clone)]
pub struct Scope {
    pub direction: Direction,
    /// What a source calls them. For published ones, `direction` is forward.
    pub heading: Direction,
    /// All of them, by the fields that a source can match.
    pub all: Traffic,
    /// Those whose verdict must stay the same: not the baseline, and nothing that cannot be sent.
    pub checked: Traffic,
    /// Those of `checked` that rules are fitted to. A source cannot tell ICMP codes apart.
    pub fitted: Traffic,
    /// The same with the baseline, in which entries of `nat` must not overlap either.
    pub real: Traffic,
    /// Every value that the other fields can have.
    pub possible: Traffic,
    /// The values that the translation assumes for those fields, since a source cannot test them.
    usual: Traffic,
}

/// The first packets of connections.
pub struct Scopes {
    inbound: Scope,
    outbound: Scope,
    pub forward: Scope,
    pub published: Scope,
}

impl Scopes {
    pub fn new(firewall: &Firewall) -> Self {
        let [inbound, outbound, forward] =
            [Direction::Inbound, Direction::Outbound, Direction::Forward].map(|direction| {
                Scope::new(firewall, direction, State::New, &[TCP_SYN, TCP_SYN_WITH_ECN])
            });
        let published = Scope { heading: Direction::Published, ..forward.clone() };
        Self { inbound, outbound, forward, published }
    }

    pub fn dialled(&self) -> [&Scope; 3] {
        [&self.inbound, &self.outbound, &self.forward]
    }

    /// Those that source NAT gets.
    pub fn leaving(&self) -> [&Scope; 3] {
        [&self.forward, &self.published, &self.outbound]
    }
}

impl Scope {
    /// The later packets of connections.
    pub fn following(firewall: &Firewall, direction: Direction) -> Self {
        Self::new(firewall, direction, State::Established, &[TCP_ACK])
    }

    /// Packets from the middle of a connection that conntrack cannot follow.
    pub fn invalid(firewall: &Firewall, direction: Direction) -> Self {
        Self::new(firewall, direction, State::Invalid, &[TCP_ACK])
    }

    /// The first of `flags` are the usual ones.
    fn new(firewall: &Firewall, direction: Direction, state: State, flags: &[u8]) -> Self {
        let all = Traffic::all_of([
            Traffic::going(direction),
            Traffic::in_states(&[state]),
            Traffic::union_of(firewall.families.iter().copied().map(Traffic::of_family)),
            Key::absent_in(direction).map_or(Traffic::EVERYTHING, |key| key.field(None).is(0u8)),
        ]);
        // Loopback is in the baseline, and what comes from it is never forwarded.
        let remote = &all.without_loopback()
            & &if firewall.has_short_names { sendable() } else { sendable_by_header() };
        let icmp = Traffic::union_of(Family::ALL.map(Traffic::icmp));
        let real = &remote - &(&icmp - &icmp_code(Span::one(0u8)));
        let baseline = baseline().new_connections();
        let (checked, fitted) = (&remote - &baseline, &real - &baseline);

        let tests = |fields: &[Field]| firewall.rules().any(|rule| rule.matches.tests(fields));
        let always = Traffic::all_of([
            sender_types(direction, tests(&[shared_field(Source::FROM_TYPE)])),
            Field::unnamed(Source::CT_DIRECTION).is(0u8),
            Field::STATUS.is(0u8),
        ]);
        let (usual_target, any_target) = destination_types(direction);
        let owners = (direction == Direction::Outbound && tests(&[has_socket()])).then(ownerless);
        let possible = Traffic::all_of([
            always.clone(),
            any_target,
            Traffic::union_of(flags.iter().map(|flags| Field::TCP_FLAGS.is(*flags))),
            owners.map_or(Traffic::EVERYTHING, |ownerless| &ownerless | &has_socket().is(true)),
        ]);
        let usual = Traffic::all_of([
            always,
            usual_target,
            Field::TCP_FLAGS.is(flags[0]),
            Field::HAS_ROUTE_BACK.is(true),
            has_socket().is(true),
            !&unusual(),
        ])
        .within_limits();
        Self { direction, heading: direction, all, checked, fitted, real, possible, usual }
    }

    /// What a rule that has `test` is taken to match. A test that may go either way is taken to fail.
    pub fn assumed(&self, test: Traffic) -> Traffic {
        let named = test.possibly();
        if named == test { test } else { &named - &(&(&self.usual & &named) - &test).possibly() }
    }
}

/// Holds whenever any sender is over some limit or count, or is not what it usually is.
pub fn unusual() -> Traffic {
    Traffic::undecided("unusual")
}

/// Whether a packet comes from a socket of this host. A tunnel's own packets do not.
pub fn has_socket() -> Field {
    Field::unnamed("has a socket")
}

/// The packets that have no socket, and so a user and a group that no rule names.
pub fn ownerless() -> Traffic {
    let nobody = OWNER.map(|field| field.is(field.symbol("(none)")));
    Traffic::all_of(nobody.into_iter().chain([has_socket().is(false)]))
}

/// Whether DNAT that is not imported has given a packet its destination.
pub fn is_diverted_by_others() -> Field {
    Field::unnamed("is diverted by others")
}

/// `dialled` packets once DNAT has them go on in `direction`, by any interface.
pub fn rerouted(dialled: &Traffic, direction: Direction) -> Traffic {
    if direction == Direction::Inbound {
        return dialled.clone();
    }
    let has_name = Field::OUT_INTERFACE.byte(0).flag(true);
    (&dialled.for_any(&[Field::OUT_INTERFACE]) & &has_name).without_loopback()
}

/// The packets that this DNAT would not change. The kernel does not count them as translated.
pub fn dialling_the_target(translation: &Translation) -> Option<Traffic> {
    let host = match (translation.kind, translation.address.map(Family::split)) {
        (NatKind::Dnat, Some((family, number))) => {
            Key::To.among(&[(Some(family), Span::one(number))])
        }
        (NatKind::Redirect, _) if translation.is_known => {
            Source::TO_TYPE.is_type(AddressType::Local)
        }
        _ => return None,
    };
    Some(
        &host
            & &translation.ports.map_or(Traffic::EVERYTHING, |ports| Field::PORT.within(&[ports])),
    )
}

pub fn tcp_flag(name: &str) -> Option<u8> {
    let names = ["fin", "syn", "rst", "psh", "ack", "urg", "ecn", "cwr"];
    names.iter().position(|known| known.eq_ignore_ascii_case(name)).map(|bit| 1 << bit)
}

pub fn icmp_code(codes: Span) -> Traffic {
    Field::SOURCE_PORT.byte(1).within(&[codes])
}

pub fn state(name: &str) -> Option<State> {
    State::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(name))
}

/// The bit of [`Field::STATUS`] that has this name.
pub fn status(name: &str) -> Option<u8> {
    let names = ["expected", "seen-reply", "assured", "confirmed", "snat", "dnat"];
    names.iter().position(|known| known.eq_ignore_ascii_case(name)).map(|bit| 1 << bit)
}

/// `of` is [`Source::FROM_TYPE`] or [`Source::TO_TYPE`].
pub fn address_type_named(of: Source, name: &str) -> Option<Traffic> {
    let kind = match name.to_ascii_lowercase().as_str() {
        "unicast" => AddressType::Unicast,
        "local" => AddressType::Local,
        "broadcast" => AddressType::Broadcast,
        "multicast" => AddressType::Multicast,
        _ => return None,
    };
    Some(of.is_type(kind))
}

/// Whom the frame was for, which follows from its destination address.
pub fn packet_type(name: &str) -> Option<Traffic> {
    let to = |kind| Source::TO_TYPE.is_type(kind);
    match name.to_ascii_lowercase().as_str() {
        "unicast" | "host" => Some(&to(AddressType::Local) | &to(AddressType::Unicast)),
        "broadcast" | "bcast" => Some(to(AddressType::Broadcast)),
        "multicast" | "mcast" => Some(to(AddressType::Multicast)),
        _ => None,
    }
}

/// The type of each sender. To the kernel, a DHCP client's 0.0.0.0 is a broadcast address; telling it
/// apart costs time, so that is done only if some rule `asks`.
fn sender_types(direction: Direction, asks: bool) -> Traffic {
    let from = |kind| Source::FROM_TYPE.is_type(kind);
    let unaddressed = Key::From.among(&[(Some(Family::V4), Span::one(0u8))]);
    match direction {
        Direction::Outbound => from(AddressType::Local),
        Direction::Inbound if asks => {
            &(&unaddressed & &from(AddressType::Broadcast))
                | &(&from(AddressType::Unicast) - &unaddressed)
        }
        _ => from(AddressType::Unicast),
    }
}

/// The usual type of each destination, and every possible one: any IPv4 address may be some
/// network's broadcast address.
fn destination_types(direction: Direction) -> (Traffic, Traffic) {
    let to = |kind| Source::TO_TYPE.is_type(kind);
    let ordinary =
        if direction == Direction::Inbound { AddressType::Local } else { AddressType::Unicast };
    let everyone = Key::To.among(&[(Some(Family::V4), Span::one(u32::MAX))]);
    let groups = Key::To.among(&[
        (Some(Family::V4), Span::new(0xe000_0000_u32, 0xefff_ffff_u32)),
        (Some(Family::V6), Span::new(0xff_u128 << 120, u128::MAX)),
    ]);
    let usual = Traffic::union_of([
        &groups & &to(AddressType::Multicast),
        &everyone & &to(AddressType::Broadcast),
        &(&to(ordinary) - &groups) - &everyone,
    ]);
    let directed = &(&Traffic::of_family(Family::V4) - &groups) & &to(AddressType::Broadcast);
    let possible = &usual | &directed;
    (usual, possible)
}

/// What every policy may allow, even one that closes every direction.
fn baseline() -> Traffic {
    let mut closed = Policy::default();
    let defaults = &mut closed.defaults;
    [defaults.outbound, defaults.forward, defaults.published] = [Action::Deny; 3];
    Cache::default().allowed(&compile(Some(&closed), &[])).possibly()
}
