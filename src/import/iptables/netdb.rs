//! The names of ports and protocols that iptables would look up on this machine.

use std::sync::LazyLock;

static SERVICES: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/etc/services").unwrap_or_default());
static PROTOCOLS: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/etc/protocols").unwrap_or_default());

pub fn port(name: &str) -> Option<u16> {
    entry(&SERVICES, name)?.split('/').next()?.parse().ok()
}

pub fn protocol(name: &str) -> Option<u8> {
    entry(&PROTOCOLS, name)?.parse().ok()
}

/// A line has a name, its value, and other names.
fn entry<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    let mut lines =
        text.lines().filter_map(|line| line.split('#').next()).map(str::split_whitespace);
    lines.find(|words| words.clone().any(|word| word == name))?.nth(1)
}
