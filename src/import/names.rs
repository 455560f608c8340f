//! The names that rules get.

use std::collections::BTreeSet;

use super::words::entries;
use crate::input::catalog;
use crate::policy::{Action, Service};
use crate::text::listing;
use crate::traffic::{Direction, Key, Pattern, Protocol, Value};

/// Hands out each name once.
#[derive(Default)]
pub struct Names(pub BTreeSet<String>);

impl Names {
    pub fn unique(&mut self, wish: &str) -> String {
        let mut name = wish.to_owned();
        for number in 2.. {
            if self.0.insert(name.clone()) {
                break;
            }
            name = format!("{wish}-{number}");
        }
        name
    }
}

/// The first words of `text`, in lower case and joined by dashes.
pub fn slug(text: &str) -> String {
    const LONGEST: usize = 48;
    let text = text.to_lowercase();
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '.');
    let mut slug = String::new();
    for word in words.map(|word| word.trim_matches('.')).filter(|word| !word.is_empty()) {
        if slug.len() + word.len() >= LONGEST {
            break;
        }
        slug.extend([if slug.is_empty() { "" } else { "-" }, word]);
    }
    slug
}

/// A name for a rule that has no comment, such as `deny-ssh-from-192.0.2.7`.
pub fn name_for(action: Action, directions: &[Direction], pattern: &Pattern) -> String {
    let mut words = Vec::from_iter((action != Action::Allow).then(|| action.to_string()));
    if let [direction] = directions {
        words.extend((*direction != Direction::Inbound).then(|| direction.to_string()));
    }
    let direction = directions.first().copied().unwrap_or(Direction::Inbound);
    let entries = entries(pattern, direction, None);
    for (key, values) in &entries {
        let few = |noun: &str| if values.len() <= 2 { values.join("-") } else { noun.into() };
        words.push(match *key {
            "protocol" if pattern.has(Key::Port) || pattern.has(Key::IcmpType) => continue,
            "port" => services(pattern).unwrap_or_else(|| {
                format!(
                    "{}-{}",
                    listing(pattern.protocols().iter().map(Protocol::to_string)),
                    few("ports")
                )
            }),
            "icmp_type" if values == &["echo-request"] => "ping".into(),
            "icmp_type" => format!("icmp-{}", few("types")),
            "source_port" => format!("from-port-{}", few("list")),
            "from" | "to" if values.len() > 1 || values.concat().contains(':') => {
                format!("{key}-list")
            }
            "from" | "to" => format!("{key}-{}", few("")),
            "interface" => format!("on-{}", few("interfaces")),
            "out_interface" => format!("to-{}", few("interfaces")),
            _ => few("protocols"),
        });
    }
    words.extend(entries.is_empty().then(|| "all".into()));
    slug(&words.join("-"))
}

/// The built-in names of a few ports, if each has one.
fn services(pattern: &Pattern) -> Option<String> {
    let (ports, protocols) = (pattern.values(Key::Port), pattern.protocols());
    let name = |(_, span): &Value| {
        let fits =
            |service: &Service| service.ports == [*span] && protocols.contains(&service.protocol);
        catalog::service_names()
            .find(|name| catalog::service(name).is_some_and(|all| all.iter().any(fits)))
    };
    let names: Vec<_> = ports.iter().map(name).collect::<Option<_>>()?;
    (names.len() <= 3).then(|| names.join("-"))
}
