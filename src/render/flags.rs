//! Traffic as the flags of `allow` and `block`.

use super::pattern::Region;
use super::term::Term;
use super::{Key, Pattern};
use crate::traffic::{Direction, Family, Protocol, Traffic};

/// The flags for `traffic`, if one command can say it.
pub fn of(traffic: &Traffic, direction: Direction) -> Option<String> {
    let regions = Vec::from_iter(Region::all_of(&traffic.new_connections().possibly()).take(2));
    let [Region { pattern, .. }] = &regions[..] else { return None };
    if !can_be_said(pattern) {
        return None;
    }
    let needs_family = pattern.family().is_some() && !pattern.has_addresses();
    let terms = Term::all_of(pattern, direction).into_iter();
    let mut flags: Vec<_> = terms
        .filter(|term| term.key != Key::Family || needs_family)
        .map(|term| format!("--{} {}", term.key.name().replace('_', "-"), term.values.join(",")))
        .collect();
    if direction != Direction::Inbound || flags.is_empty() {
        flags.insert(0, format!("--direction {direction}"));
    }
    Some(flags.join(" "))
}

fn can_be_said(pattern: &Pattern) -> bool {
    let protocols = pattern.protocols();
    let is_offered =
        |key| matches!(key, Key::Family | Key::Protocol | Key::Port) || key.is_address();
    let fits_protocols = match pattern.values(Key::Port) {
        // Beside IPv6, `icmp` would stand for ICMPv6.
        [] => pattern.family() != Some(Family::V6) || !protocols.contains(&Protocol::ICMP),
        ports => {
            !protocols.is_empty()
                && protocols.iter().all(|protocol| protocol.has_ports())
                && ports.iter().all(|(_, span)| span.first > 0)
        }
    };
    fits_protocols
        && pattern.entries().all(|(key, _)| is_offered(key))
        && pattern.values(Key::Protocol).iter().all(|(_, span)| span.is_single())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Field;

    #[test]
    fn only_what_one_command_can_say_gets_flags() {
        let dns = &Field::PROTOCOL.is(Protocol::UDP.0) & &Field::PORT.is(53u8);
        let dns = &dns & &Traffic::going(Direction::Outbound);
        let flags = |traffic| of(&traffic, Direction::Outbound);
        assert_eq!(
            flags(&dns & &Traffic::of_family(Family::V6)).unwrap(),
            "--direction outbound --family ipv6 --protocol udp --port 53"
        );
        assert_eq!(flags(&dns & &Field::SOURCE_PORT.is(53u8)), None);
        assert_eq!(flags(&Traffic::going(Direction::Outbound) - &dns), None);
    }
}
