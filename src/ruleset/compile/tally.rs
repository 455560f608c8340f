//! Tallies: chains that decide nothing, and note the flows that come through them in bounded memory.
//!
//! A tally has several pages, each a set that packets fill. A flow goes on the first page that has
//! room for it, and each page keeps less of the flow than the one before. The last never fills up.

use std::time::Duration;

use super::cases::View;
use super::condition::{self, Key};
use super::names::{RECORDER_PREFIX, suffix};
use crate::ruleset::wire::{self, Attrs, abi};
use crate::ruleset::{Element, Expr, Set, Source, Table, Verdict, number};
use crate::traffic::{Direction, Family, Flow, FlowKind, Protocol, Span};

/// How long the kernel keeps a flow after its last packet.
pub const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// The protocols for which `nft` can name the port that a client dialled.
const WITH_DIALLED_PORTS: [u8; 3] = [6, 17, 132];

/// The packets that a tally gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Post {
    /// Those that no rule has decided.
    Default,
    /// Those that a deny rule or a staged item may be about.
    Sieve,
    Invalid,
    /// Those over a limit that is staged.
    Excess,
    /// Like `Sieve`, but those that our NAT is about to send elsewhere, as they were dialled.
    Diverted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    pub direction: Direction,
    pub post: Post,
}

/// One set of a tally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    pub tally: Tally,
    section: Section,
    detail: Detail,
}

/// Each has pages of its own, so that no scan crowds out a flow to a port that listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Section {
    /// The only one of its tally.
    All,
    /// TCP and UDP for which this host has a socket.
    Heard,
    /// The protocols of which the kernel cannot tell that.
    Other,
    Probes,
}

/// What a page keeps of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    /// Both addresses, the protocol, the port and the interface.
    Whole(Family),
    /// The server, its service, and the user and group that dial it. `nft` can name no key of more
    /// than five parts, so an outbound flow is noted here as well.
    Owner(Family),
    Service,
    Peer(Family),
    Protocol,
}

/// One element of a page.
pub struct Note {
    pub flow: Flow,
    /// Tells it from the other elements of its page.
    pub key: Box<[u8]>,
    pub packets: u64,
    /// The time since its last packet.
    pub age: Duration,
}

impl Tally {
    pub fn all() -> impl Iterator<Item = Self> {
        let posts = [Post::Default, Post::Sieve, Post::Invalid, Post::Excess, Post::Diverted];
        Direction::NAMED
            .into_iter()
            .flat_map(move |direction| posts.map(|post| Self { direction, post }))
    }

    /// The chain to jump to.
    pub fn name(self) -> String {
        let post = match self.post {
            Post::Default => "default",
            Post::Sieve => "sieved",
            Post::Invalid => "invalid",
            Post::Excess => "excess",
            Post::Diverted => "diverted",
        };
        format!("{RECORDER_PREFIX}{}_{post}", self.direction)
    }

    pub fn pages(self) -> impl Iterator<Item = Page> {
        self.sections().iter().flat_map(move |&section| {
            let ([v4, v6], page) =
                (Family::ALL, move |detail| Page { tally: self, section, detail });
            let coarse = match page(Detail::Protocol).kind() {
                FlowKind::Connection if section != Section::Other => vec![Detail::Service],
                _ => vec![Detail::Peer(v4), Detail::Peer(v6)],
            };
            let has_owners = self.direction == Direction::Outbound && self.post != Post::Invalid;
            let owners =
                if has_owners { vec![Detail::Owner(v4), Detail::Owner(v6)] } else { Vec::new() };
            [owners, vec![Detail::Whole(v4), Detail::Whole(v6)], coarse, vec![Detail::Protocol]]
                .concat()
                .into_iter()
                .map(page)
        })
    }

    /// Its rules, each with the name of its chain. `set` names the set of each page.
    pub fn rules(self, set: impl Fn(Page) -> String) -> Vec<(String, Vec<Expr>)> {
        let mut rules = Vec::new();
        for &section in self.sections() {
            let test = match section {
                Section::All => continue,
                Section::Heard => condition::has_socket(),
                Section::Other => protocol_is_none_of(&[Protocol::TCP.0, Protocol::UDP.0]),
                Section::Probes => Vec::new(),
            };
            rules.push((self.name(), [test, vec![Expr::goto(&self.chain(section))]].concat()));
        }
        for page in self.pages() {
            for (only_if, sources) in page.keys() {
                let key = Vec::from_iter(sources.into_iter().zip(page.parts()));
                let note = condition::count_by(&key, &set(page));
                let done = (!page.has_owners()).then_some(Expr::Verdict(Verdict::Return));
                let exprs = [only_if, note, Vec::from_iter(done)].concat();
                rules.push((self.chain(page.section), exprs));
            }
        }
        rules
    }

    fn chain(self, section: Section) -> String {
        self.name()
            + match section {
                Section::All => "",
                Section::Heard => "_heard",
                Section::Other => "_other",
                Section::Probes => "_probes",
            }
    }

    fn sections(self) -> &'static [Section] {
        match (self.post, self.direction) {
            (Post::Default | Post::Sieve, Direction::Inbound) => {
                &[Section::Heard, Section::Other, Section::Probes]
            }
            _ => &[Section::All],
        }
    }
}

impl Page {
    /// The pages that `table` has, each with the name of its set.
    pub fn all_in(table: &Table) -> Vec<(Self, String)> {
        if !table.sets.iter().any(|set| set.name.starts_with(RECORDER_PREFIX)) {
            return Vec::new();
        }
        let named = Tally::all()
            .flat_map(Tally::pages)
            .flat_map(|page| page.names().map(|name| (page, name)));
        named.filter(|(page, name)| table.set(name).is_some_and(|set| page.fits(set))).collect()
    }

    /// A page that has filled up is replaced by an empty one with the other name.
    pub fn names(self) -> [String; 2] {
        let detail = match self.detail {
            Detail::Whole(family) => suffix(family).into(),
            Detail::Owner(family) => format!("owners_{}", suffix(family)),
            Detail::Service => "services".into(),
            Detail::Peer(family) => format!("peers_{}", suffix(family)),
            Detail::Protocol => "protocols".into(),
        };
        let name = format!("{}_{detail}", self.tally.chain(self.section));
        [name.clone(), name + "_b"]
    }

    pub fn set(self, name: String) -> Set {
        Key::joined(&self.parts()).dynamic_set(name, self.size(), Some(KEPT_FOR.as_secs()))
    }

    /// How many notes it holds.
    pub fn size(self) -> u32 {
        match (self.detail, self.kind()) {
            (Detail::Whole(_) | Detail::Owner(_), FlowKind::Connection) => 4096,
            _ => 1024,
        }
    }

    /// Whether a note is here because an earlier page was full.
    pub fn is_overflow(self) -> bool {
        !matches!(self.detail, Detail::Whole(_) | Detail::Owner(_))
    }

    /// Whether it only says who has sent the flows of the other pages.
    pub fn has_owners(self) -> bool {
        matches!(self.detail, Detail::Owner(_))
    }

    /// `element` has the attributes of one element of a dump.
    pub fn read(self, element: Attrs<'_>) -> Option<Note> {
        let key = element.nested(abi::element::KEY).get(abi::data::VALUE)?;
        let parts = Key::split(&self.parts(), key)?;
        let address = |family: Family, bytes| Some(family.address(number(bytes)));
        let flow = Flow::new(self.tally.direction, self.kind());
        let flow = match (self.detail, &parts[..]) {
            (Detail::Whole(family), [from, to, [protocol], port, interface]) => Flow {
                from: address(family, from),
                to: address(family, to),
                interface: Some(wire::text(interface)),
                ..serving(flow, *protocol, port)
            },
            (Detail::Owner(family), [to, [protocol], port, user, group]) => Flow {
                to: address(family, to),
                user: (*user).try_into().ok().map(u32::from_ne_bytes),
                group: (*group).try_into().ok().map(u32::from_ne_bytes),
                ..serving(flow, *protocol, port)
            },
            (Detail::Service, [[protocol], port]) => serving(flow, *protocol, port),
            (Detail::Peer(family), [peer]) => flow.with_peer(address(family, peer)),
            (Detail::Protocol, [[protocol]]) => {
                Flow { protocol: Some(Protocol(*protocol)), ..flow }
            }
            _ => return None,
        };
        let left = Duration::from_millis(element.u64(abi::element::EXPIRATION)?);
        let packets = Element::new(None, element.0.into()).packets()?;
        Some(Note { flow, key: key.into(), packets, age: KEPT_FOR.saturating_sub(left) })
    }

    fn kind(self) -> FlowKind {
        match (self.tally.post, self.section) {
            (Post::Invalid, _) => FlowKind::Invalid,
            (_, Section::Probes) => FlowKind::Probe,
            _ => FlowKind::Connection,
        }
    }

    fn fits(self, set: &Set) -> bool {
        set.can_stand_for(&self.set(String::new()))
    }

    fn parts(self) -> Vec<Key> {
        match self.detail {
            Detail::Whole(family) => {
                let address = Key::address(family);
                vec![address, address, Key::PROTOCOL, Key::PORT, Key::INTERFACE]
            }
            Detail::Owner(family) => {
                vec![Key::address(family), Key::PROTOCOL, Key::PORT, Key::USER, Key::GROUP]
            }
            Detail::Service => vec![Key::PROTOCOL, Key::PORT],
            Detail::Peer(family) => vec![Key::address(family)],
            Detail::Protocol => vec![Key::PROTOCOL],
        }
    }

    /// The ways to find a packet's key, each with the condition on which it serves.
    fn keys(self) -> Vec<(Vec<Expr>, Vec<Source>)> {
        let direction = self.tally.direction;
        let is_outbound = direction == Direction::Outbound;
        let ends = |family| {
            let view = if direction == Direction::Published {
                View::DialledRequest
            } else {
                View::Request
            };
            [View::Request.addresses(family).0, view.addresses(family).1]
        };
        match self.detail {
            Detail::Whole(family) => {
                let [from, to] = ends(family);
                let interface =
                    if is_outbound { Source::OUT_INTERFACE } else { Source::IN_INTERFACE };
                let whole = |(only_if, port)| {
                    let only_if = [condition::family(family), only_if].concat();
                    (only_if, vec![from, to, Source::PROTOCOL, port, interface])
                };
                ports(direction).into_iter().map(whole).collect()
            }
            Detail::Owner(family) => {
                let owner = |(only_if, port)| {
                    let key =
                        [ends(family)[1], Source::PROTOCOL, port, Source::USER, Source::GROUP];
                    ([condition::family(family), only_if].concat(), key.into())
                };
                ports(direction).into_iter().map(owner).collect()
            }
            Detail::Service => {
                let service = |(only_if, port)| (only_if, vec![Source::PROTOCOL, port]);
                ports(direction).into_iter().map(service).collect()
            }
            Detail::Peer(family) => {
                vec![(condition::family(family), vec![ends(family)[usize::from(is_outbound)]])]
            }
            Detail::Protocol => vec![(Vec::new(), vec![Source::PROTOCOL])],
        }
    }
}

/// Where the port of a key comes from, for which protocols. One without ports gives the first two
/// bytes of its header instead, which for ICMP are the type and the code.
fn ports(direction: Direction) -> Vec<(Vec<Expr>, Source)> {
    if direction != Direction::Published {
        let with_ports =
            condition::among(Source::PROTOCOL, Key::PROTOCOL, &Protocol::WITH_PORTS.map(Span::one));
        return vec![
            (with_ports, Source::PORT),
            (protocol_is_none_of(&Protocol::WITH_PORTS), Source::SOURCE_PORT),
        ];
    }
    // `nft` can read a dialled port back only behind a test for one protocol.
    let dialled = WITH_DIALLED_PORTS
        .map(|protocol| (condition::equals(Source::PROTOCOL, &[protocol]), Source::DIALLED_PORT));
    dialled
        .into_iter()
        .chain([(protocol_is_none_of(&Protocol::WITH_PORTS), Source::SOURCE_PORT)])
        .collect()
}

fn protocol_is_none_of(protocols: &[u8]) -> Vec<Expr> {
    let spans = Vec::from_iter(protocols.iter().copied().map(Span::one));
    condition::not_among(Source::PROTOCOL, Key::PROTOCOL, &spans)
}

fn serving(flow: Flow, protocol: u8, port: &[u8]) -> Flow {
    let protocol = Protocol(protocol);
    Flow {
        protocol: Some(protocol),
        port: protocol.has_ports().then(|| number(port) as u16),
        icmp_type: port.first().copied().filter(|_| protocol.is_icmp()),
        ..flow
    }
}
