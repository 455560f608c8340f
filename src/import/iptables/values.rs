//! The values of iptables options.

use std::net::IpAddr;

use super::netdb;
use crate::import::facts;
use crate::input::Problem;
use crate::policy::{Account, Limit, NatKind, Period, Translation, catalog};
use crate::render::Key;
use crate::traffic::{Family, Field, Protocol, Span, State, Traffic, largest};

/// iptables' own names, beside those that a source knows: type and code.
#[rustfmt::skip]
const ICMP_NAMES: &[(&str, Family, &str)] = &[
    ("pong", Family::V4, "0"), ("ttl-exceeded", Family::V4, "11"),
    ("network-unreachable", Family::V4, "3/0"), ("host-unreachable", Family::V4, "3/1"),
    ("protocol-unreachable", Family::V4, "3/2"), ("port-unreachable", Family::V4, "3/3"),
    ("fragmentation-needed", Family::V4, "3/4"), ("pong", Family::V6, "129"), ("ttl-exceeded", Family::V6, "3"),
    ("neighbour-solicitation", Family::V6, "135"), ("neighbor-solicitation", Family::V6, "135"),
    ("neighbour-advertisement", Family::V6, "136"), ("neighbor-advertisement", Family::V6, "136"),
];

fn invalid(text: &str, what: &str) -> Problem {
    Problem::new(format!("`{text}` is not {what}"))
}

/// The union of a comma-separated list.
pub fn any_of(
    text: &str,
    one: impl Fn(&str) -> Result<Traffic, Problem>,
) -> Result<Traffic, Problem> {
    text.split(',').map(one).collect::<Result<Vec<_>, _>>().map(Traffic::union_of)
}

/// As C reads it: `0x16` and `026` are both 22.
pub fn number(text: &str) -> Option<u32> {
    match (text.strip_prefix("0x").or(text.strip_prefix("0X")), text.starts_with('0')) {
        (Some(digits), _) => u32::from_str_radix(digits, 16).ok(),
        (None, is_octal) => u32::from_str_radix(text, if is_octal { 8 } else { 10 }).ok(),
    }
}

pub fn protocol_number(text: &str) -> Option<Protocol> {
    let number = match text.to_ascii_lowercase().as_str() {
        "all" | "ip" => 0,
        "ipv6-route" => 43,
        "ipv6-frag" => 44,
        "ipv6-crypt" => 50,
        "ipv6-auth" => 51,
        "ipv6-nonxt" => 59,
        "ipv6-opts" => 60,
        "mh" | "ipv6-mh" => 135,
        name => {
            let numbered = number(name).and_then(|number| u8::try_from(number).ok());
            numbered.or_else(|| Some(Protocol::named(name)?.0)).or_else(|| netdb::protocol(name))?
        }
    };
    Some(Protocol(number))
}

/// To iptables, 0 is any protocol.
pub fn protocol(text: &str) -> Result<Traffic, Problem> {
    let Protocol(number) = protocol_number(text).ok_or_else(|| invalid(text, "a protocol"))?;
    Ok(if number == 0 { Traffic::EVERYTHING } else { Field::PROTOCOL.is(number) })
}

/// An IPv4 address may leave out zeros at its end, as in `10.1/16`.
fn address(text: &str) -> Option<IpAddr> {
    if text.contains(':') {
        return text.parse().ok();
    }
    let mut bytes: Vec<u8> =
        text.split('.').map(|it| number(it)?.try_into().ok()).collect::<Option<_>>()?;
    bytes.resize(bytes.len().max(4), 0);
    <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from)
}

/// Addresses, prefixes and ranges. `None` for a host name, and for a mask with gaps.
pub fn addresses(key: Key, text: &str, family: Family) -> Result<Option<Traffic>, Problem> {
    let value =
        |text: &str| match address(text).map(Family::split) {
            Some((found, number)) if found == family => Ok(number),
            Some(_) => Err(invalid(text, &format!("an {family} address"))
                .hint("give IPv4 and IPv6 as two files")),
            None => Err(invalid(text, "an address")),
        };
    let (all, bits) = (largest(family.address_bytes()), 8 * family.address_bytes() as u32);
    let (start, mask) =
        text.split_once('/').map_or((text, None), |(start, mask)| (start, Some(mask)));
    let is_host_name =
        address(start).is_none() && !start.contains(':') && start.contains(char::is_alphabetic);
    let span = match (mask, text.split_once('-')) {
        (Some("0"), _) => Span::new(0u8, all),
        _ if is_host_name => return Ok(None),
        (Some(mask), _) => {
            let free = match number(mask) {
                Some(length) if length <= bits => all.checked_shr(length).unwrap_or(0),
                Some(_) => return Err(invalid(mask, "a prefix length")),
                None => all & !value(mask)?,
            };
            let span = Span::new(value(start)? & !free, value(start)? | free);
            if free & free.wrapping_add(1) != 0 {
                return Ok(None);
            }
            span
        }
        (None, Some((first, last))) => Span::new(value(first)?, value(last)?),
        (None, None) => Span::one(value(text)?),
    };
    Ok(Some(key.among(&Vec::from_iter((span.first <= span.last).then_some((Some(family), span))))))
}

fn port(text: &str) -> Option<u16> {
    let built_in = || Some(catalog::service(text)?.first()?.ports.first()?.first as u16);
    match number(text) {
        Some(number) => number.try_into().ok(),
        None => netdb::port(text).or_else(built_in),
    }
}

pub fn ports(field: Field, text: &str) -> Result<Traffic, Problem> {
    let end = |text: &str, unstated| {
        if text.is_empty() {
            Ok(unstated)
        } else {
            port(text).ok_or_else(|| invalid(text, "a port"))
        }
    };
    any_of(text, |item| {
        let (first, last) = item.split_once(':').unwrap_or((item, item));
        let span = Span::new(end(first, 0)?, end(last, u16::MAX)?);
        if item.is_empty() || span.first > span.last {
            return Err(invalid(item, "a port or a range of ports"));
        }
        Ok(field.within(&[span]))
    })
}

/// `to` is the target's `[address][:port[-port]]`, or for two kinds only the ports.
pub fn translation(kind: NatKind, to: Option<&str>, family: Family) -> Translation {
    let known = || {
        let (host, ports) = match to {
            _ if !kind.needs_address() => (None, to),
            Some(to) if to.starts_with('[') => {
                let (host, rest) = to[1..].split_once(']')?;
                (
                    Some(host),
                    Some(rest).filter(|it| !it.is_empty()).map(|it| it.trim_start_matches(':')),
                )
            }
            Some(to) if family == Family::V4 => {
                to.split_once(':').map_or((Some(to), None), |(a, b)| (Some(a), Some(b)))
            }
            _ => (Some(to?), None),
        };
        let host = host.map_or(Some(None), |it| {
            address(it).filter(|it| Family::split(*it).0 == family).map(Some)
        })?;
        let ports = ports.map_or(Some(None), |ports| {
            let (first, last) =
                ports.split_once('-').filter(|_| port(ports).is_none()).unwrap_or((ports, ports));
            Some(Span::new(port(first)?, port(last)?)).filter(|it| it.first <= it.last).map(Some)
        })?;
        Some(Translation::new(kind, host, ports))
    };
    known().unwrap_or(Translation::unknown(kind))
}

/// An id, a range of ids or a name. `None` for a name that a source cannot state.
pub fn owners(field: Field, text: &str) -> Option<Traffic> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match number(first).zip(number(last)) {
        Some((first, last)) => (first <= last).then(|| field.within(&[Span::new(first, last)])),
        None => text.parse::<Account>().ok().map(|name| field.is(field.symbol(name.as_str()))),
    }
}

/// A conntrack state, or one of the two kinds of NAT. iptables takes the start of a name for it.
pub fn connection(text: &str) -> Result<Traffic, Problem> {
    let names = ["invalid", "new", "established", "related", "untracked", "snat", "dnat"];
    let name = names
        .into_iter()
        .find(|name| !text.is_empty() && name.starts_with(&text.to_ascii_lowercase()));
    let by_status = |name| {
        let bit = facts::status(name)?;
        Some(&Traffic::in_states(&State::TRACKED) & &Field::STATUS.masked_is(bit, bit))
    };
    let found = name.and_then(|name| {
        facts::state(name).map(|it| Traffic::in_states(&[it])).or_else(|| by_status(name))
    });
    found.ok_or_else(|| invalid(text, "a connection state"))
}

pub fn interface(field: Field, text: &str) -> Result<Traffic, Problem> {
    if !(1..=15).contains(&text.len()) {
        return Err(invalid(text, "an interface's name"));
    }
    let stem = text.strip_suffix('+');
    Ok(field.within(&[Span::interfaces(stem.unwrap_or(text).as_bytes(), stem.is_some())]))
}

/// `None` for a name that we do not know.
pub fn icmp_type(text: &str, family: Family) -> Option<Traffic> {
    let (text, byte) = (&*text.to_ascii_lowercase(), |text| u8::try_from(number(text)?).ok());
    // To the kernel, type 255 is any type.
    if text == "any" || (text == "255" && family == Family::V4) {
        return Some(Traffic::EVERYTHING);
    }
    let own = ICMP_NAMES.iter().find(|(name, of, _)| *name == text && *of == family);
    let text = own.map_or(text, |(.., numbers)| numbers);
    let (kind, code) = text.split_once('/').map_or((text, None), |(kind, code)| (kind, Some(code)));
    let kind = Field::ICMP_TYPE.is(byte(kind).or_else(|| catalog::icmp_type(kind, family.icmp()))?);
    match code {
        Some(code) => Some(&kind & &facts::icmp_code(Span::one(byte(code)?))),
        None => Some(kind),
    }
}

pub fn tcp_flags(text: &str) -> Result<u8, Problem> {
    text.split(',').try_fold(0, |flags, name| match name.to_ascii_uppercase().as_str() {
        "ALL" => Ok(flags | 0x3f),
        "NONE" => Ok(flags),
        _ => facts::tcp_flag(name)
            .map(|flag| flags | flag)
            .ok_or_else(|| invalid(name, "a TCP flag")),
    })
}

/// `3/min`, with iptables' usual burst.
pub fn rate(text: &str) -> Result<Limit, Problem> {
    let (count, unit) = text.split_once('/').unwrap_or((text, "second"));
    let unit = unit.to_ascii_lowercase();
    let period =
        Period::ALL.into_iter().find(|period| !unit.is_empty() && period.name().starts_with(&unit));
    let limit = period.zip(count.parse().ok().filter(|count| *count > 0));
    let limit = limit.map(|(period, count)| Limit { count, period, burst: 5, per_source: false });
    limit.ok_or_else(|| invalid(text, "a rate"))
}

pub fn positive(text: &str) -> Result<u32, Problem> {
    number(text).filter(|number| *number > 0).ok_or_else(|| invalid(text, "a number above 0"))
}
