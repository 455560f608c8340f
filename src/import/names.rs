//! The names that imported rules and sets get.

use std::collections::BTreeSet;

use crate::policy::{Action, Service, catalog};
use crate::render::source::{Draft, Sets};
use crate::render::term::Term;
use crate::render::{Key, Pattern, Value};
use crate::text::{free_name, listing};
use crate::traffic::{Direction, Protocol};

/// Hands out each name once.
#[derive(Default)]
pub struct Names(pub BTreeSet<String>);

impl Names {
    /// A name from the rule's comment, or else from what it matches.
    pub fn for_rule(&mut self, draft: &Draft) -> String {
        let from_comment = draft.comment.as_deref().map(slug).filter(|slug| !slug.is_empty());
        self.unique(&from_comment.unwrap_or_else(|| name_for(draft)))
    }

    fn unique(&mut self, wish: &str) -> String {
        let name = free_name(wish.into(), |name| self.0.contains(name));
        self.0.insert(name.clone());
        name
    }
}

/// A set for each list of addresses that is too long to read within a rule.
pub fn long_lists<'a>(rules: impl IntoIterator<Item = (&'a String, &'a Draft)>) -> Sets {
    const LONGEST_INLINE: usize = 6;
    let (mut sets, mut names) = (Sets::new(), Names::default());
    for (rule, draft) in rules {
        for pattern in std::iter::once(&draft.clause.pattern).chain(&draft.clause.except) {
            for members in [Key::From, Key::To].map(|key| pattern.values(key)) {
                if members.len() > LONGEST_INLINE && sets.iter().all(|(_, known)| known != members)
                {
                    let is_fit = rule.is_ascii() && rule.starts_with(char::is_alphabetic);
                    // An exception's addresses get the opposite of what the rule does.
                    let is_allowed = (draft.action == Action::Allow)
                        == std::ptr::eq(pattern, &draft.clause.pattern);
                    let stem = match (is_fit && draft.comment.is_some(), is_allowed) {
                        (true, _) => rule,
                        (_, true) => "allowed",
                        _ => "blocked",
                    };
                    sets.push((names.unique(&format!("{stem}-addresses")), members.into()));
                }
            }
        }
    }
    sets
}

/// The first words of `text`, in lower case and joined by dashes.
fn slug(text: &str) -> String {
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
fn name_for(draft: &Draft) -> String {
    let (action, pattern) = (draft.action, &draft.clause.pattern);
    let mut words = Vec::from_iter((action != Action::Allow).then(|| action.to_string()));
    words.extend(draft.nat.map(|nat| nat.kind.to_string()));
    if let ([direction], None) = (&draft.directions[..], draft.nat) {
        words.extend((*direction != Direction::Inbound).then(|| direction.to_string()));
    }
    let terms = draft.terms(pattern, None);
    for Term { key, values } in &terms {
        let few = |noun: &str| if values.len() <= 2 { values.join("-") } else { noun.into() };
        words.push(match *key {
            Key::Protocol if pattern.has(Key::Port) || pattern.has(Key::IcmpType) => continue,
            Key::Port => services(pattern).unwrap_or_else(|| {
                format!(
                    "{}-{}",
                    listing(pattern.protocols().iter().map(Protocol::to_string)),
                    few("ports")
                )
            }),
            Key::IcmpType if values == &["echo-request"] => "ping".into(),
            Key::IcmpType => format!("icmp-{}", few("types")),
            Key::SourcePort => format!("from-port-{}", few("list")),
            Key::From | Key::To if values.len() > 1 || values.concat().contains(':') => {
                format!("{}-list", key.name())
            }
            Key::From | Key::To => format!("{}-{}", key.name(), few("")),
            Key::InInterface => format!("on-{}", few("interfaces")),
            Key::OutInterface => format!("to-{}", few("interfaces")),
            Key::Family | Key::Protocol => few("protocols"),
            Key::InIpsec | Key::OutIpsec => {
                if values == &["true"] { "ipsec" } else { "plain" }.into()
            }
            _ => format!("{}-{}", key.name(), few("list")),
        });
    }
    words.extend(terms.is_empty().then(|| "all".into()));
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
