//! The values of iptables options.

use std::net::IpAddr;

use crate::import::facts;
use crate::input::Problem;
use crate::policy::{Limit, Period, catalog};
use crate::render::Key;
use crate::traffic::{Family, Field, Protocol, Span, Traffic, largest};

/// iptables' own names, beside those that a source knows: type and code.
#[rustfmt::skip]
const ICMP_NAMES: &[(&str, Family, &str)] = &[
    ("pong", Family::V4, "0"), ("ttl-exceeded", Family::V4, "11"),
    ("network-unreachable", Family::V4, "3/0"), ("host-unreachable", Family::V4, "3/1"),
    ("protocol-unreachable", Family::V4, "3/2"), ("port-unreachable", Family::V4, "3/3"),
    ("fragmentation-needed", Family::V4, "3/4"), ("pong", Family::V6, "129"),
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

pub fn protocol(text: &str) -> Result<Traffic, Problem> {
    match (Protocol::named(text), text.to_ascii_lowercase().as_str()) {
        (Some(named), _) => Ok(Field::PROTOCOL.is(named.0)),
        (_, "all" | "ip" | "0") => Ok(Traffic::EVERYTHING),
        (_, "mh" | "ipv6-mh") => protocol("mobility-header"),
        (_, "ipv6-crypt") => protocol("esp"),
        (_, "ipv6-auth") => protocol("ah"),
        (_, "ipv6-route") => protocol("43"),
        (_, "ipv6-frag") => protocol("44"),
        (_, "ipv6-nonxt") => protocol("59"),
        (_, "ipv6-opts") => protocol("60"),
        _ => text
            .parse::<u8>()
            .map(|number| Field::PROTOCOL.is(number))
            .map_err(|_| invalid(text, "a protocol")),
    }
}

/// Addresses, prefixes and ranges. `None` for a mask with gaps, which no list can state.
pub fn addresses(key: Key, text: &str, family: Family) -> Result<Option<Traffic>, Problem> {
    let number =
        |text: &str| match text.parse::<IpAddr>().map(Family::split) {
            Ok((found, number)) if found == family => Ok(number),
            Ok(_) => Err(invalid(text, &format!("an {family} address"))
                .hint("give IPv4 and IPv6 as two files")),
            Err(_) => Err(invalid(text, "an address").hint("host names are not looked up")),
        };
    let (all, bits) = (largest(family.address_bytes()), 8 * family.address_bytes() as u32);
    let mut values = Vec::new();
    for item in text.split(',') {
        let span = match (item.split_once('-'), item.split_once('/')) {
            (Some((first, last)), _) => Span::new(number(first)?, number(last)?),
            (_, Some(("0", "0"))) => Span::new(0u8, all),
            (_, Some((address, mask))) => {
                let free = match mask.parse::<u32>() {
                    Ok(length) if length <= bits => all.checked_shr(length).unwrap_or(0),
                    _ => all & !number(mask).map_err(|_| invalid(mask, "a prefix length"))?,
                };
                Span::new(number(address)? & !free, number(address)? | free)
            }
            _ => Span::one(number(item)?),
        };
        if item.contains('/') && span.host_bits().is_none() {
            return Ok(None);
        }
        values.extend((span.first <= span.last).then_some((Some(family), span)));
    }
    Ok(Some(key.among(&values)))
}

pub fn ports(field: Field, text: &str) -> Result<Traffic, Problem> {
    let number = |text: &str, unstated: u16| {
        let named = || Some(catalog::service(text)?.first()?.ports.first()?.first as u16);
        let found = if text.is_empty() { Some(unstated) } else { text.parse().ok().or_else(named) };
        found.ok_or_else(|| invalid(text, "a port"))
    };
    any_of(text, |item| {
        let (first, last) = item.split_once(':').unwrap_or((item, item));
        let span = Span::new(number(first, 0)?, number(last, u16::MAX)?);
        if item.is_empty() || span.first > span.last {
            return Err(invalid(item, "a port or a range of ports"));
        }
        Ok(field.within(&[span]))
    })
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
    // To the kernel, type 255 is any type.
    if text == "any" || (text == "255" && family == Family::V4) {
        return Some(Traffic::EVERYTHING);
    }
    let own = ICMP_NAMES.iter().find(|(name, of, _)| *name == text && *of == family);
    let text = own.map_or(text, |(.., numbers)| numbers);
    let (kind, code) = text.split_once('/').map_or((text, None), |(kind, code)| (kind, Some(code)));
    let kind = Field::ICMP_TYPE
        .is(kind.parse().ok().or_else(|| catalog::icmp_type(kind, family.icmp()))?);
    match code {
        Some(code) => Some(&kind & &facts::icmp_code(Span::one(code.parse::<u8>().ok()?))),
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
    let limit = period.zip(positive(count).ok());
    let limit = limit.map(|(period, count)| Limit { count, period, burst: 5, per_source: false });
    limit.ok_or_else(|| invalid(text, "a rate"))
}

pub fn positive(text: &str) -> Result<u32, Problem> {
    text.parse().ok().filter(|number| *number > 0).ok_or_else(|| invalid(text, "a number above 0"))
}
