//! The `match` and `vmap` statements of nft's JSON.

use serde_json::Value;

use super::statements::verdict;
use super::{brief, has_flag, only_entry, text};
use crate::import::facts;
use crate::import::firewall::Rule;
use crate::policy::{Account, catalog};
use crate::render::Key;
use crate::ruleset::Source;
use crate::traffic::{Family, Field, Protocol, Span, State, Traffic, largest};

pub struct Matcher<'a> {
    /// The table's named sets and maps.
    pub sets: Vec<&'a Value>,
    pub helpers: Vec<&'a Value>,
}

/// What the left side of a match reads.
enum Subject {
    Key(Key, Option<Family>),
    /// The same as the client has dialled it.
    Dialled(Key, Option<Family>),
    IcmpCode,
    /// A byte of flags that have names, under a mask. `None` if the kernel's word has further bits.
    Bits(Field, fn(&str) -> Option<u8>, Option<u8>),
    /// A byte that is 0 or not.
    Flag(Field),
    /// Something whose values have names, such as the type of an address.
    Named(fn(&str) -> Option<Traffic>),
    Several(Vec<Subject>),
}

impl Matcher<'_> {
    pub fn require(&self, rule: &mut Rule, test: &Value) {
        rule.require(&implied(&test["left"]), false);
        let (operator, named) = (text(&test["op"]), brief(&test["left"]));
        if named == "ether saddr"
            && test["right"].is_string()
            && !text(&test["right"]).starts_with('@')
        {
            return rule.mac = Some(operator != "==");
        }
        let what = match &*named {
            "meta skuid" | "meta skgid" => facts::SOCKETLESS.into(),
            _ if test["left"]["fib"]["result"] == "oif" => "a reverse path check".into(),
            _ => format!("`{named}`"),
        };
        let subject = subject(&test["left"]);
        match subject.and_then(|subject| self.compare(&subject, operator, &test["right"])) {
            Some(found) => {
                if found.possibly() != found || what == facts::SOCKETLESS {
                    rule.note_unstatable(&what);
                }
                rule.require(&found, operator == "!=");
            }
            None => rule.require_unknown(&what),
        }
    }

    /// A rule for each entry of a verdict map. `rule` is left with what the map does not decide.
    pub fn branches(&self, rule: &mut Rule, map: &Value) -> Option<Vec<Rule>> {
        let subject = subject(&map["key"])?;
        let branch = |entry: &Value| {
            let mut branch = Rule { then: verdict(entry.get(1)?)?, ..rule.clone() };
            branch.require(&(&implied(&map["key"]) & &self.among(&subject, entry.get(0)?)?), false);
            Some(branch)
        };
        let branches = self.members(&map["data"])?.iter().map(branch).collect::<Option<_>>()?;
        rule.matches = Traffic::NOTHING;
        Some(branches)
    }

    fn compare(&self, subject: &Subject, operator: &str, right: &Value) -> Option<Traffic> {
        match (operator, subject) {
            ("in" | "!", Subject::Bits(field, named, mask)) => {
                let none = field.masked_is(mask.unwrap_or(u8::MAX) & bits(*named, right)?, 0);
                Some(if operator == "in" { !&none } else { none })
            }
            ("==" | "!=" | "in", _) => self.among(subject, right),
            (_, Subject::Key(key, family)) => {
                let bound = span(*key, *family, right).filter(|span| span.is_single())?.first;
                let upto = |last: u128| key.among(&[(*family, Span::new(0u8, last))]);
                let below = bound.checked_sub(1).map_or(Traffic::NOTHING, upto);
                match operator {
                    "<" => Some(below),
                    "<=" => Some(upto(bound)),
                    ">" => Some(!&upto(bound)),
                    ">=" => Some(!&below),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    fn among(&self, subject: &Subject, value: &Value) -> Option<Traffic> {
        let is_set = value.get("set").is_some() || text(value).starts_with('@');
        match (subject, is_set) {
            (Subject::Key(key, family), true) => {
                let values = self
                    .members(value)?
                    .iter()
                    .map(|member| Some((*family, span(*key, *family, member)?)));
                Some(key.among(&values.collect::<Option<Vec<_>>>()?))
            }
            (_, true) => {
                let parts = self.members(value)?.iter().map(|member| one(subject, member));
                parts.collect::<Option<Vec<_>>>().map(Traffic::union_of)
            }
            (_, false) => one(subject, value),
        }
    }

    /// `None` for a set that packets or time change.
    fn members<'v>(&'v self, set: &'v Value) -> Option<&'v [Value]> {
        let listed = match text(set).strip_prefix('@') {
            Some(name) => {
                let set = self.sets.iter().find(|set| set["name"] == name)?;
                // nft 1.0.6 does not print `dynamic`, but gives every such set a size.
                let is_volatile =
                    has_flag(set, "dynamic") || has_flag(set, "timeout") || set["size"] == 65535;
                (!is_volatile).then_some(&set["elem"])?
            }
            None => set.get("set")?,
        };
        match listed {
            Value::Null => Some(&[]),
            Value::Array(members) => Some(members),
            only => Some(std::slice::from_ref(only)),
        }
    }
}

fn one(subject: &Subject, value: &Value) -> Option<Traffic> {
    let value = value.pointer("/elem/val").unwrap_or(value);
    match subject {
        Subject::Key(key, family) => Some(key.among(&[(*family, span(*key, *family, value)?)])),
        Subject::IcmpCode => Some(facts::icmp_code(Span::one(u8::try_from(value.as_u64()?).ok()?))),
        Subject::Dialled(key, family) => {
            let pairs = [
                (Field::PORT, Field::DIALLED_PORT),
                (Field::to(Family::V6), Field::dialled(Family::V6)),
            ];
            Some(one(&Subject::Key(*key, *family), value)?.read_from(&pairs))
        }
        Subject::Bits(field, named, mask) => Some(field.masked_is((*mask)?, bits(*named, value)?)),
        Subject::Flag(field) => Some(field.flag(value.as_bool()?)),
        Subject::Named(named) => named(value.as_str()?),
        Subject::Several(subjects) => {
            let values =
                value["concat"].as_array().filter(|values| values.len() == subjects.len())?;
            let parts = subjects.iter().zip(values).map(|(subject, value)| one(subject, value));
            parts.collect::<Option<Vec<_>>>().map(Traffic::all_of)
        }
    }
}

fn subject(left: &Value) -> Option<Subject> {
    let (kind, body) = only_entry(left)?;
    let plain = |key| Subject::Key(key, None);
    let header = text(&body["protocol"]);
    let name = text(body.get("field").or(body.get("key")).unwrap_or(&body["result"]));
    Some(match (kind, name) {
        ("payload", "saddr") => Subject::Key(Key::From, Some(family_of(header)?)),
        ("payload", "daddr") => Subject::Key(Key::To, Some(family_of(header)?)),
        ("payload", "protocol" | "nexthdr") if matches!(header, "ip" | "ip6") => {
            plain(Key::Protocol)
        }
        ("payload", "dport") => plain(Key::Port),
        ("payload", "sport") => plain(Key::SourcePort),
        ("payload", "type") if header.starts_with("icmp") => {
            Subject::Key(Key::IcmpType, family_of(header))
        }
        ("payload", "code") if header.starts_with("icmp") => Subject::IcmpCode,
        ("payload", "flags") if header == "tcp" => {
            Subject::Bits(Field::TCP_FLAGS, facts::tcp_flag, Some(u8::MAX))
        }
        ("meta", "l4proto") => plain(Key::Protocol),
        ("meta", "nfproto" | "protocol") => plain(Key::Family),
        ("meta", "iifname" | "iif") => plain(Key::InInterface),
        ("meta", "oifname" | "oif") => plain(Key::OutInterface),
        ("meta", "pkttype") => Subject::Named(facts::packet_type),
        ("meta", "skuid") => plain(Key::User),
        ("meta", "skgid") => plain(Key::Group),
        ("meta", "ipsec" | "secpath") => Subject::Flag(Field::IN_IPSEC),
        ("rt", "ipsec") => Subject::Flag(Field::OUT_IPSEC),
        ("ct", "state") => {
            Subject::Bits(Field::STATE, |name| Some(facts::state(name)? as u8), Some(u8::MAX))
        }
        ("ct", "status") => Subject::Bits(Field::STATUS, facts::status, None),
        ("ct", "direction") => {
            Subject::Named(|name| Some(Field::unnamed(Source::CT_DIRECTION).flag(name == "reply")))
        }
        ("ct", _) if body["dir"] == "original" => {
            match name.split_once(' ').unwrap_or(("", name)) {
                (_, "proto-src") => plain(Key::SourcePort),
                (_, "proto-dst") => Subject::Dialled(Key::Port, None),
                (family, "saddr") => Subject::Key(Key::From, Some(family_of(family)?)),
                (family, "daddr") => Subject::Dialled(Key::To, Some(family_of(family)?)),
                _ => return None,
            }
        }
        ("fib", "type") if body["flags"] == Value::from(["daddr"]) => {
            Subject::Named(|name| facts::address_type_named(Source::TO_TYPE, name))
        }
        ("fib", "type") if body["flags"] == Value::from(["saddr"]) => {
            Subject::Named(|name| facts::address_type_named(Source::FROM_TYPE, name))
        }
        ("fib", "oif") if has_flag(body, "saddr") => Subject::Flag(Field::HAS_ROUTE_BACK),
        ("&", _) => match subject(body.get(0)?)? {
            Subject::Bits(field, named, mask) => Subject::Bits(
                field,
                named,
                Some(mask.unwrap_or(u8::MAX) & bits(named, body.get(1)?)?),
            ),
            _ => return None,
        },
        ("concat", _) => {
            Subject::Several(body.as_array()?.iter().map(subject).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

/// What nft tests without listing it: `tcp dport != 22` is about TCP alone.
pub fn implied(left: &Value) -> Traffic {
    match only_entry(left) {
        Some(("payload", field)) => {
            let header = text(&field["protocol"]);
            let family = family_of(header).map(Traffic::of_family);
            Traffic::all_of(
                family
                    .into_iter()
                    .chain(Protocol::named(header).map(|it| Field::PROTOCOL.is(it.0))),
            )
        }
        Some(("meta", field)) if field["key"] == "skuid" || field["key"] == "skgid" => {
            facts::has_socket().is(true)
        }
        Some(("ct", field)) if field["key"] != "state" => {
            let family =
                text(&field["key"]).split_once(' ').and_then(|(family, _)| family_of(family));
            &Traffic::in_states(&State::TRACKED)
                & &family.map_or(Traffic::EVERYTHING, Traffic::of_family)
        }
        Some(("&" | "concat", Value::Array(parts))) => Traffic::all_of(parts.iter().map(implied)),
        _ => Traffic::EVERYTHING,
    }
}

fn span(key: Key, family: Option<Family>, value: &Value) -> Option<Span> {
    let value = value.pointer("/elem/val").unwrap_or(value);
    let all = largest(key.field(family).bytes().count());
    let found = match (only_entry(value), key) {
        (Some(("range", ends)), _) => {
            Span::new(span(key, family, ends.get(0)?)?.first, span(key, family, ends.get(1)?)?.last)
        }
        (Some(("prefix", prefix)), Key::From | Key::To) => {
            let length = u32::try_from(prefix["len"].as_u64()?).ok()?;
            Span::prefix(family?, span(key, family, &prefix["addr"])?.first, length)
        }
        (_, Key::From | Key::To) => {
            let (found, number) = Family::split(value.as_str()?.parse().ok()?);
            (family == Some(found)).then(|| Span::one(number))?
        }
        (_, Key::InInterface | Key::OutInterface) => {
            let name = value.as_str().filter(|name| !name.contains('\\'))?;
            Span::interfaces(name.trim_end_matches('*').as_bytes(), name.ends_with('*'))
        }
        (_, Key::Family) => Span::one(family_of(value.as_str()?)? as u8),
        _ if value.is_u64() => Span::one(value.as_u64()?),
        (_, Key::User | Key::Group) => {
            Span::one(key.field(None).symbol(value.as_str()?.parse::<Account>().ok()?.as_str()))
        }
        (_, Key::Protocol) => Span::one(Protocol::named(value.as_str()?)?.0),
        (_, Key::IcmpType) => Span::one(catalog::icmp_type(value.as_str()?, family?.icmp())?),
        _ => return None,
    };
    (found.first <= found.last && found.last <= all).then_some(found)
}

/// The flags that `value` has, by the names that `named` knows.
fn bits(named: fn(&str) -> Option<u8>, value: &Value) -> Option<u8> {
    match value.get("|").unwrap_or(value) {
        Value::Array(parts) => parts.iter().try_fold(0, |all, part| Some(all | bits(named, part)?)),
        Value::String(name) => named(name),
        number => u8::try_from(number.as_u64()?).ok(),
    }
}

pub fn family_of(name: &str) -> Option<Family> {
    match name {
        "ip" | "ipv4" | "icmp" => Some(Family::V4),
        "ip6" | "ipv6" | "icmpv6" => Some(Family::V6),
        _ => None,
    }
}
